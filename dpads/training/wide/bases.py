"""A column's cells, and its bases from coarse to fine. Each is a [cells, features] matrix.

Those of a public column follow its exact values. Those of a sensitive column depend on nothing but
the number of rows.
"""

import math

import numpy as np
import pandas as pd
from scipy import sparse

from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Column
from dpads.models.wide.tables import Coding, ColumnTable

_PUBLIC_GRID, _SENSITIVE_GRID = 4096, 8192
_SENSITIVE_RANGE = (-7.0, 25.0)  # Of encoded numbers: -400 to 2.6e10 times the column's scale.
_MOST_BUCKETS = 2**18 - 1
_PUBLIC_PIECES = (1, 4, 16, 64)  # Between quantiles.
_SENSITIVE_PIECES = (8, 32, 128, 512)
_POPULARITY_PIECES, _LEAST_POPULARITY_VALUES = 4, 64


def column_table(column: Column, slots: np.ndarray, start: ColumnTable | None) -> ColumnTable:
    """`start`, or else an empty table, with a cell for every code that can be learned."""
    table = start or ColumnTable.empty(_coding(column, slots))
    if column.kind == "numeric" or column.role != "public":
        return table.with_codes(np.arange(table.coding.size))
    counts = pd.Series(table.coding(slots).ravel()).value_counts(sort=False)
    return table.with_codes(counts.index[counts > 1].to_numpy())


def bases_of(column: Column, table: ColumnTable, seen: np.ndarray) -> list[sparse.csr_array]:
    """The last has a feature for each cell. The others are piecewise linear functions.

    Args:
        seen: the rows' cells.
    """
    cells = table.weights.size
    exact = sparse.csr_array(sparse.eye(cells, cells - 1, -1))
    is_missing = np.append(True, table.codes == 0)
    if column.role != "public":
        pieces = _SENSITIVE_PIECES if column.kind == "numeric" else ()
        return [*(_hats(np.linspace(0, 1, cells), is_missing, n) for n in pieces), exact]
    counts = np.bincount(seen.ravel(), minlength=cells)
    if column.kind == "numeric":
        counts[is_missing] = 0
        ranks = (np.cumsum(counts) - counts / 2) / max(counts.sum(), 1)
        useful = [n for n in _PUBLIC_PIECES if n <= np.count_nonzero(counts)]
        return [*(_hats(ranks, is_missing, n) for n in useful), exact]
    if column.kind != "tokens" and cells + counts[0] > _LEAST_POPULARITY_VALUES:
        # Rare values cannot be learned one by one, but share what their rarity tells.
        counts[0] = 1
        popularity = np.log(np.maximum(counts, 1)) / math.log(len(seen) + 1)
        return [_hats(popularity, np.zeros(cells, bool), _POPULARITY_PIECES), exact]
    return [exact]


def _coding(column: Column, slots: np.ndarray) -> Coding:
    is_public = column.role == "public"
    if column.kind != "numeric":
        return Coding(ID_COUNT + 1 if is_public else min(len(slots) // 2 | 1, _MOST_BUCKETS) + 2)
    size, (low, high) = _SENSITIVE_GRID, _SENSITIVE_RANGE
    if is_public and (present := slots[slots != 0]).size and present.min() < present.max():
        size, low, high = _PUBLIC_GRID, float(present.min()), float(present.max())
    return Coding(size, low, float(np.float32((size - 2) / (high - low))))


def _hats(positions: np.ndarray, is_missing: np.ndarray, pieces: int) -> sparse.csr_array:
    """The weights of the two knots around each position in [0, 1]. Missing has its own knot."""
    left = np.where(is_missing, pieces + 1, np.minimum(positions * pieces, pieces - 1).astype(int))
    past = np.where(is_missing, 0, positions * pieces - left)
    knots, values = np.stack([left, left + 1], 1), np.stack([1 - past, past], 1)
    used = np.nonzero(values)
    return sparse.csr_array((values[used], (used[0], knots[used])), (positions.size, pieces + 2))
