"""Tells labels that cannot have been randomized as their schema says."""

import logging
import math
from dataclasses import replace

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError

log = logging.getLogger(__name__)

_FAR_OUT = 5  # Deviations.


def require_randomized(rows: Table, schema: Schema) -> None:
    """It reads nothing but those labels."""
    if sign := _sign_of_true_labels(rows, schema):
        raise InputError(f"{sign} Correct `randomized` in the schema, or give the right column.")


def schema_to_score(rows: Table, schema: Schema, true_labels: bool = False) -> Schema:
    """Without `randomized`, if the labels of these rows are said to be true, or must be."""
    sign = None if true_labels else _sign_of_true_labels(rows, schema)
    if sign:
        log.warning(f"{sign} They are scored as true labels.")
    if sign or true_labels:
        return replace(schema, columns=tuple(replace(c, randomized=None) for c in schema.columns))
    if any(label.randomized for label in schema.labels):
        log.info("The labels are taken to be randomized, and the figures are corrected for that.")
    return schema


def _sign_of_true_labels(rows: Table, schema: Schema) -> str | None:
    for head, label in enumerate(schema.labels):
        if flips := label.flip_chance:
            rate = rows.require_labels().reshape(len(rows), -1)[:, head].mean(dtype=float)
            if min(rate, 1 - rate) < flips - _FAR_OUT * math.sqrt(flips * (1 - flips) / len(rows)):
                return (
                    f"{label.name} is 1 in {rate:.1%} of the rows, and randomized response at "
                    f"epsilon {label.randomized:g} flips {flips:.1%} of all labels, so these were "
                    "not randomized like that."
                )
    return None
