"""Made-up rows that a user's own model tells apart, for the checks that it keeps rows apart."""

from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from dpads.data.column import ROLES
from dpads.data.raw import value_slots
from dpads.data.schema import RawInput, Schema
from dpads.data.table import made_up_rows
from dpads.models.inputs import model_inputs
from dpads.models.reading import Reading

# Made-up ids are of the widest of these ranges that a model takes, or else 0 and 1.
_ID_RANGES = [np.geomspace(1, most, 64).astype(int) for most in (1e6, 999, 29)]


def probe_rows(model: Any, schema: Schema, rows: int) -> list[np.ndarray]:
    """Made-up rows, of which the later ones have missing values and lists of any length.

    Raw columns hold what the model's vocabularies and bins tell apart.
    """
    rng = np.random.default_rng(1)
    inputs = made_up_rows(schema, rows)
    for slots, width in zip(inputs, schema.widths, strict=True):
        slots[3:, :width][rng.random(slots[3:, :width].shape) < 1 / 3] = 0
    reading = Reading.of(model, schema) if schema.raw_inputs else Reading((), frozenset())
    for raw in schema.raw_inputs:
        given = raw.input
        known = reading.known_values(given.name)
        known = [value for value in known if isinstance(value, str) == (given.form == "text")]
        choices = [known] if known else _ID_RANGES if given.form == "integer" else []
        tries = (
            _with_values(inputs, raw, rng.choice(own, (rows, raw.column.width)), schema)
            for own in choices
        )
        inputs = next((each for each in tries if _can_take(model, schema, each)), inputs)
    for given, column, span in schema.raw_inputs:
        slots = inputs[ROLES.index(column.role)]
        is_present = slots[:, schema.spans[schema.features.index(column)]] != 0
        slots[:, span] *= np.repeat(is_present, given.slots, 1)
    for slots in inputs:
        slots[-1] = 0
    return inputs


def _with_values(
    inputs: list[np.ndarray], raw: RawInput, values: np.ndarray, schema: Schema
) -> list[np.ndarray]:
    """A copy of made-up rows, with these [rows, width] values in one raw column."""
    copy = [slots.copy() for slots in inputs]
    if raw.input.form != "number":
        values = value_slots(pa.array(values.ravel()), raw.input, schema).reshape(len(values), -1)
    copy[ROLES.index(raw.column.role)][:, raw.span] = values
    return copy


def _can_take(model: Any, schema: Schema, inputs: list[np.ndarray]) -> bool:
    try:
        model(model_inputs(model, schema, *inputs))
    except tf.errors.InvalidArgumentError:  # An id is past its table.
        return False
    return True
