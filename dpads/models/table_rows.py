"""Which rows of a tower's tables an encoded value reads.

All of it is arithmetic and lookups in constants, which TensorFlow Lite and `tf.vectorized_map` can
run.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dpads.data.partition import places_within
from dpads.errors import InputError, require_between, require_count

# Bins for each unit of an encoded number. The first grid has about one for each doubling.
GRIDS = (1.5, 48.0)
UNSTATED_GRIDS = GRIDS[:1]  # Of a stored configuration that names none.
# The first grid ends at these bins. Negative numbers get a few, and "missing" has its own.
LOWEST_BIN = -6
HIGHEST_BIN = 25
_BINS = HIGHEST_BIN - LOWEST_BIN + 1
FINE_BINS = 256  # A finer grid wraps around after so many.


class NumberRows:
    """A number reads one row in each of several grids, from coarse to fine.

    Its embedding is their sum. So neighbouring values share what a coarse bin has learned, and a
    frequent value can still differ from them. A column with edges has those as its finest grid,
    and runs of them as the coarser ones.

    Args:
        grids: bins for each unit of an encoded number.
        edges: for each column along the numbers' last axis; none for one that uses `grids`.

    Attributes:
        sizes: [grids, columns], the number of rows.
        missing: likewise, the row of a missing number.
        rows: by grid, column and the number of edges at or below a number, its row.
    """

    def __init__(self, grids: Sequence[float], edges: Sequence[Sequence[float]]) -> None:
        require_count("The number of grids", len(grids))
        for grid in grids:
            require_between("A grid", grid, 1e-3, 1e6)
        if not all(np.all(np.diff(own) > 0) for own in edges):
            raise InputError("A column's edges must rise.")
        self.grids = tuple(grids)
        counts = np.array([len(own) for own in edges], np.int32)
        self.edges = [np.array(own, np.float32) for own in edges]
        self._has_edges = counts > 0
        cells = counts + 1
        powers = np.arange(1, len(grids) + 1)[:, None] / len(grids)
        groups = np.round(cells**powers).astype(np.int32)
        usual = np.array([_BINS, *[FINE_BINS] * (len(grids) - 1)])
        self.sizes = np.where(self._has_edges, groups + 1, usual[:, None])
        self.missing = np.zeros_like(self.sizes)
        self.missing[0, ~self._has_edges] = -LOWEST_BIN
        self._depth = int(counts.max(initial=0)).bit_length()
        self._edges = np.full((counts.size, 1 << self._depth), np.finfo(np.float32).max, np.float32)
        for padded, own in zip(self._edges, edges, strict=True):
            padded[1 : len(own) + 1] = own
        places = np.minimum(np.arange(1 << self._depth), counts[:, None])
        self.rows = (1 + places * groups[..., None] // cells[:, None]).astype(np.int32)

    def __call__(self, numbers: tf.Tensor) -> list[tf.Tensor]:
        """For each grid, the rows in the shape of `numbers`."""
        if not self._has_edges.any():
            return self._on_grids(numbers)
        between = self._between_edges(numbers)
        if self._has_edges.all():
            return between
        pairs = zip(between, self._on_grids(numbers), strict=True)
        return [tf.where(self._has_edges, *pair) for pair in pairs]

    def _on_grids(self, numbers: tf.Tensor) -> list[tf.Tensor]:
        first, *finer = (tf.cast(tf.floor(numbers * grid), tf.int32) for grid in self.grids)
        first = tf.clip_by_value(first, LOWEST_BIN, HIGHEST_BIN) - LOWEST_BIN
        return [first, *(bins % FINE_BINS for bins in finer)]

    def _between_edges(self, numbers: tf.Tensor) -> list[tf.Tensor]:
        """By a binary search. Row 0 is for a missing number."""
        starts = np.arange(len(self._edges), dtype=np.int32) << self._depth
        edges = tf.constant(self._edges.ravel())
        places = tf.zeros_like(numbers, tf.int32) + starts
        for bit in reversed(range(self._depth)):
            tried = places + (1 << bit)
            places = tf.where(tf.gather(edges, tried) <= numbers, tried, places)
        is_present = tf.cast(tf.not_equal(numbers, 0), tf.int32)
        return [is_present * tf.gather(rows.ravel(), places) for rows in self.rows]


class IdRows:
    """Row 0 is for a missing id, and ids share the others below `buckets`. Frequent ids come after.

    The search is a small hash table of constants, which TensorFlow Lite and `tf.vectorized_map`
    can run.

    Args:
        frequent: for each column along the ids' last axis, the ids that have rows of their own.
    """

    def __init__(self, buckets: int, frequent: Sequence[Sequence[int]]) -> None:
        counts = np.array([len(ids) for ids in frequent], np.int32)
        self.sizes: list[int] = (buckets + counts).tolist()
        self.buckets = buckets
        self.frequent = [np.array(ids, np.int32) for ids in frequent]
        self._cells = counts + 1
        self._first_cells = np.cumsum(self._cells, dtype=np.int32) - self._cells
        ids = np.array([id for own in frequent for id in own], np.int32)
        columns = np.repeat(np.arange(counts.size), counts)
        cells = self._first_cells[columns] + ids % self._cells[columns]
        order = np.argsort(cells)
        loads = np.bincount(cells, minlength=self._cells.sum())
        self._ids, self._rows = np.zeros((2, loads.size, loads.max(initial=0)), np.int32)
        places = cells[order], places_within(loads)
        self._ids[places] = ids[order]
        self._rows[places] = buckets + places_within(counts)[order]

    def __call__(self, slots: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(slots, tf.int32)
        shared = tf.where(ids > 0, (ids - 1) % (self.buckets - 1) + 1, 0)
        if not self._ids.size:
            return shared
        cells = ids % self._cells + self._first_cells
        matches = tf.cast(tf.equal(tf.gather(self._ids, cells), ids[..., None]), tf.int32)
        return tf.maximum(shared, tf.reduce_max(tf.gather(self._rows, cells) * matches, -1))
