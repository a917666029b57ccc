"""Reads a finite `tf.data.Dataset` once, into a DataFrame. It does not import TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from dpads.data.schema import Schema, name_key
from dpads.errors import InputError

_INFINITE = -1  # As a data set's cardinality.
_BATCH_ROWS = 8192


def is_dataset(data: Any) -> bool:
    return hasattr(data, "element_spec")


def read_dataset(data: Any, schema: Schema) -> tuple[Any, np.ndarray | None]:
    """The rows and any sample weights. Other kinds of DATA are returned as they are.

    An element, or a batch of them, is a dict of raw columns, or Keras's (columns, labels) or
    (columns, labels, weights).
    """
    if not is_dataset(data):
        return data, None
    if data.cardinality() == _INFINITE or _repeats(data):
        raise InputError(
            "The Dataset repeats its rows, so each would count many times. Drop repeat(): it is "
            "read once, and dpads draws the batches."
        )
    specs, _ = _named(data.element_spec, schema)
    if any(spec.shape.rank == 0 for spec in specs.values()):
        data = data.ragged_batch(_BATCH_ROWS)
    frames = []
    weights = []
    for element in data:
        columns, own = _named(element, schema)
        cells = {name: _cells(name, each, schema) for name, each in columns.items()}
        frames.append(pd.DataFrame(cells))
        if own is not None:
            weights.append(np.ravel(own))
    if not frames:
        raise InputError("The Dataset has no rows.")
    return pd.concat(frames, ignore_index=True), np.concatenate(weights) if weights else None


def _named(element: Any, schema: Schema) -> tuple[dict[str, Any], Any]:
    """An element's columns, with the labels among them, and its weights."""
    columns, *rest = element if isinstance(element, tuple) else (element,)
    labels = rest[0] if rest else {}
    weights = rest[1] if len(rest) > 1 else None
    if not isinstance(columns, Mapping):
        raise InputError(
            "A Dataset must give dicts of raw columns by name, alone or as (columns, labels)."
        )
    if not isinstance(labels, Mapping):
        if len(schema.labels) > 1:
            raise InputError("With several labels, a Dataset must give them as a dict by name.")
        labels = {schema.label.name: labels}
    return {**columns, **labels}, weights


def _cells(name: str, tensor: Any, schema: Schema) -> Any:
    """A cell for each row. A row's several strings are a list of tokens."""
    values = tensor.numpy()
    if tensor.shape.rank == 1:
        return values
    if tensor.shape.rank == 2 and tensor.dtype.name == "string":
        marks = {name_key(column.name): column.separator for column in schema.columns}
        separator = (marks.get(name_key(name)) or " ").encode()
        return [separator.join(row) for row in values]
    column = schema.named(name)
    if tensor.shape.rank == 2 and column and column.kind == "vector":
        return list(values)
    if values.size != len(values) or values.dtype == object:
        raise InputError(f"The Dataset's column {name} must have one number for each row.")
    return values.ravel()


def _repeats(dataset: Any) -> bool:
    inputs = dataset._inputs()
    return "Repeat" in type(dataset).__name__ or any(map(_repeats, inputs))
