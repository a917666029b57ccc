"""An earlier run's head for other columns. Tables go with their columns' names."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema, name_key
from dpads.linear.model import ColumnTable, Cross, Head


def carried(head: Head, before: Sequence[Column], after: Sequence[Column]) -> Head:
    """The head of the features `before`, for the features `after`.

    A dropped column takes its crosses with it, and a new one gets a blank table.
    """
    places = {name_key(column.name): number for number, column in enumerate(after)}
    moves = [places.get(name_key(column.name)) for column in before]
    moved = {old: new for old, new in enumerate(moves) if new is not None}
    tables = list(blank_head(after).columns)
    for old, new in moved.items():
        tables[new] = head.columns[old]
    crosses = []
    for cross in head.crosses:
        if all(column in moved for column, _ in cross.parts):
            parts = [(moved[column], view) for column, view in cross.parts]
            turned = partial(np.transpose, axes=np.argsort([column for column, _ in parts]))
            support = cross.support and cross.support.with_each(turned)
            crosses.append(Cross(tuple(sorted(parts)), turned(cross.weights), support))
    return Head(tables, crosses, head.intercept)


def without_unread(head: Head, schema: Schema) -> Head:
    """Without what an earlier run learned of the features that this one does not read."""
    read = [column for column in schema.features if column.name not in schema.unread]
    return carried(carried(head, schema.features, read), read, schema.features)


def blank_head(features: Sequence[Column]) -> Head:
    """A head whose logit is 0. A fit that starts from it makes every table anew."""
    moduli = [0 if column.kind == "numeric" else ID_COUNT + 1 for column in features]
    return Head([ColumnTable.of(modulus, np.zeros(0)) for modulus in moduli])
