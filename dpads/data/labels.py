"""Reads a block's labels, and its rows' weights and consent.

A table's labels are in their own units, at most their `max`, and NaN where they are missing. With
one label they have the shape [rows], and otherwise [rows, labels].
"""

import logging
from functools import partial

import numpy as np
import pyarrow as pa

from dpads.data.column import Column
from dpads.data.formats import cells
from dpads.data.formats.block import Block, CellError, refuse_rows
from dpads.data.schema import Schema
from dpads.errors import InputError

log = logging.getLogger(__name__)


def read_labels(block: Block, schema: Schema) -> np.ndarray | None:
    """None unless the block has every label."""
    if not all(label.name in block.columns for label in schema.labels):
        return None
    if schema.is_binary:
        return block.convert(schema.label.name, cells.to_labels)
    found: dict[Column, np.ndarray] = {}
    for label in sorted(schema.labels, key=lambda label: len(schema.conditions(label))):
        given = schema.conditions(label)
        ruled_out = found[given[0]] == 0 if given else np.zeros(block.rows, bool)
        parse = partial(_labels, label=label, schema=schema, ruled_out=ruled_out)
        found[label] = block.convert(label.name, parse)
    columns = [found[label] for label in schema.labels]
    return np.stack(columns, 1).reshape(block.rows, *schema.label_shape)


def read_weights(block: Block, schema: Schema) -> np.ndarray | None:
    """Each row's weight as a share of the column's `max`; None if the block has none."""
    column = schema.find("weight")
    if column is None or column.name not in block.columns:
        return None
    return block.convert(column.name, partial(_weights, column=column, schema=schema))


def read_consents(block: Block, schema: Schema) -> np.ndarray | None:
    """None if the block has none. A row that does not say has not consented."""
    column = schema.find("consent")
    if column is None or column.name not in block.columns:
        return None
    return block.convert(column.name, partial(_consents, schema=schema))


def require_exposures(block: Block, schema: Schema) -> None:
    """Refuses a negative exposure."""
    for column in filter(None, map(schema.exposure, schema.labels)):
        if column.name in block.columns:
            block.convert(column.name, partial(_amounts, column=column, schema=schema))


def are_possible(labels: np.ndarray, schema: Schema) -> bool:
    """Whether `read_labels` could have returned these."""
    if schema.is_binary:
        return bool(((labels == 0) | (labels == 1)).all())
    bounds = np.array([label.bound for label in schema.labels], np.float32)
    return not ((labels < 0) | (labels > bounds)).any()


def downsampled_head(schema: Schema) -> np.ndarray:
    """1 for the label whose negatives `negative_rate` is about, and 0 for the others."""
    if schema.inexact_labels:
        raise InputError("negative_rate cannot correct a label that is late or randomized.")
    first = [label for label in schema.labels if label.given is None]
    if [label.type for label in first] != ["binary"]:
        raise InputError("negative_rate needs a binary label that every other label is given.")
    return np.array([label in first for label in schema.labels], float)


def warn_of_low_bounds(schema: Schema, positives: np.ndarray, at_max: np.ndarray) -> None:
    """Both count rows by label: those above 0, and those at the label's `max` or beyond."""
    for label, above_zero, cut in zip(schema.labels, positives, at_max, strict=True):
        is_amount = label.type == "value" or label.bound > 1
        if is_amount and cut > 0.9 * above_zero:
            log.warning(
                f"Of the {above_zero:,} rows in which {label.name} is above 0, {cut:,} reach its "
                f"max of {label.bound:g} and count as that. Is the max in another unit than the "
                "amounts, such as euros for cents?"
            )


def _labels(raw: pa.Array, label: Column, schema: Schema, ruled_out: np.ndarray) -> np.ndarray:
    values = _amounts(raw, label, schema)
    if label.randomized:
        refuse_rows(np.isnan(values), "a randomized label cannot be missing: that is not hidden.")
    if label.type != "value":
        refuse_rows(values % 1 > 0, f"a {label.type} label must be a whole number.")
    if label.type == "binary":
        refuse_rows(values > 1, 'a binary label is 0 or 1. Others need type = "count" or "value".')
    refuse_rows(
        ruled_out & (values > 0),
        f"it is above 0 where {label.given} is 0, although the schema has it given {label.given}.",
    )
    return np.where(ruled_out, 0, np.minimum(values, label.bound)).astype(np.float32)


def _weights(raw: pa.Array, column: Column, schema: Schema) -> np.ndarray:
    values = _amounts(raw, column, schema)
    refuse_rows(np.isnan(values), "the row has no weight.")
    return np.minimum(values / column.bound, 1).astype(np.float32)


def _consents(raw: pa.Array, schema: Schema) -> np.ndarray:
    cause = "consent is 0 or 1, true or false, yes or no, or empty."
    try:
        values = cells.to_numbers(raw, schema.markers)
    except CellError as error:
        raise CellError(error.row, cause) from None
    refuse_rows(~np.isin(values, (0, 1)) & ~np.isnan(values), cause)
    return values == 1


def _amounts(raw: pa.Array, column: Column, schema: Schema) -> np.ndarray:
    values = cells.to_numbers(raw, schema.missing, schema.decimal, column.whole)
    name = "an exposure" if column.kind == "numeric" else f"a {column.kind}"
    refuse_rows(values < 0, f"{name} cannot be negative.")
    return values
