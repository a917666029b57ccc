"""What a log's public columns tell a model's tables: which ids get a row, and where bins lie.

Neighbouring logs share these columns, so this costs no privacy in a central run. In a federated run
no column is public.
"""

from typing import Any

import numpy as np

from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.data.tally import Tally

MOST_FREQUENT_IDS = 65_536  # Of all columns. A device builds no model with more.
_QUANTILES = 64
_BLOCK_ROWS = 1 << 20


def public_settings(rows: Table, schema: Schema, most_ids: int) -> dict[str, Any]:
    """The `frequent_ids` and `edges` of a `Tower`. They do not depend on the order of the rows."""
    id_columns = sum(column.holds_ids for column in schema.public)
    most_ids = min(most_ids, MOST_FREQUENT_IDS // max(id_columns, 1))
    frequent_ids = {}
    edges = {}
    for column, tally in _tallies(rows, schema).items():
        if column.kind == "numeric":
            edges[column.name] = _edges(tally).tolist()
        else:
            frequent_ids[column.name] = tally.commonest(most_ids).astype(int).tolist()
    return {
        "frequent_ids": {name: own for name, own in frequent_ids.items() if own},
        "edges": {name: own for name, own in edges.items() if own},
    }


def _tallies(rows: Table, schema: Schema) -> dict[Column, Tally]:
    """For each public column that is read, the values that are not missing."""
    spans = dict(zip(schema.public, schema.spans, strict=False))
    read = (c for c in spans if c.name not in schema.unread and c.kind != "vector")
    tallies = {column: Tally.of(np.zeros(0)) for column in read}
    for block in rows.blocks(_BLOCK_ROWS):
        for column in tallies:
            slots = block.public[:, spans[column]]
            tallies[column] += Tally.of(slots[slots != 0])
    return tallies


def _edges(tally: Tally) -> np.ndarray:
    """Each value if they are few, and else the quantiles. The least value needs no edge."""
    if tally.values.size <= _QUANTILES:
        return tally.values[1:]
    return np.setdiff1d(tally.quantiles(_QUANTILES), tally.values[:1])
