"""What a log's public columns tell a model's tables: which ids get a row, and where bins lie.

Neighbouring logs share these columns, so this costs no privacy in a central run. In a federated run
no column is public.
"""

import functools
import operator
from typing import Any

import numpy as np

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.linear.features import Tally

MOST_FREQUENT_IDS = 65_536  # Of all columns. A device builds no model with more.
_QUANTILES = 64
_BLOCK_ROWS = 1 << 22


def public_settings(rows: Table, schema: Schema, most_ids: int) -> dict[str, Any]:
    """The `frequent_ids` and `edges` of a `Tower`. They do not depend on the order of the rows."""
    id_columns = sum(column.kind != "numeric" for column in schema.public)
    most_ids = min(most_ids, MOST_FREQUENT_IDS // max(id_columns, 1))
    frequent_ids = {}
    edges = {}
    for column, span in zip(schema.public, schema.spans, strict=False):
        if column.name in schema.unread:
            continue
        tally = _tally(rows.public[:, span])
        if column.kind == "numeric":
            edges[column.name] = _edges(tally).tolist()
        else:
            frequent_ids[column.name] = _frequent(tally, most_ids).astype(int).tolist()
    return {
        "frequent_ids": {name: own for name, own in frequent_ids.items() if own},
        "edges": {name: own for name, own in edges.items() if own},
    }


def _tally(slots: np.ndarray) -> Tally:
    """Of the values that are not missing."""
    blocks = (slots[start : start + _BLOCK_ROWS] for start in range(0, len(slots), _BLOCK_ROWS))
    return functools.reduce(operator.add, (Tally.of(block[block != 0]) for block in blocks))


def _frequent(tally: Tally, most: int) -> np.ndarray:
    """The `most` commonest ids, of those that occur twice or more."""
    commonest = np.argsort(-tally.counts, kind="stable")[:most]
    return np.sort(tally.values[commonest[tally.counts[commonest] > 1]])


def _edges(tally: Tally) -> np.ndarray:
    """The quantiles, and the value after each, so that a frequent value has a bin to itself."""
    if tally.values.size <= _QUANTILES:
        return tally.values[1:]
    shares = np.cumsum(tally.counts) / tally.counts.sum()
    places = np.searchsorted(shares, np.arange(1, _QUANTILES) / _QUANTILES)
    return np.unique(tally.values[np.clip([places, places + 1], 1, tally.values.size - 1)])
