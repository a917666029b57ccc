"""Which row of a column's embedding table an id reads."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dpads.data.partition import places_within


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
        self._buckets, self._cells = buckets, counts + 1
        self._first_cells = np.cumsum(self._cells, dtype=np.int32) - self._cells
        ids = np.array([id for own in frequent for id in own], np.int32)
        columns = np.repeat(np.arange(counts.size), counts)
        cells = self._first_cells[columns] + ids % self._cells[columns]
        order, loads = np.argsort(cells), np.bincount(cells, minlength=self._cells.sum())
        self._ids, self._rows = np.zeros((2, loads.size, loads.max(initial=0)), np.int32)
        places = cells[order], places_within(loads)
        self._ids[places], self._rows[places] = ids[order], buckets + places_within(counts)[order]

    def __call__(self, slots: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(slots, tf.int32)
        shared = tf.where(ids > 0, (ids - 1) % (self._buckets - 1) + 1, 0)
        if not self._ids.size:
            return shared
        cells = ids % self._cells + self._first_cells
        matches = tf.cast(tf.equal(tf.gather(self._ids, cells), ids[..., None]), tf.int32)
        return tf.maximum(shared, tf.reduce_max(tf.gather(self._rows, cells) * matches, -1))
