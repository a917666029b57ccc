"""A linear model's `Head` for a SavedModel, where a request must be quick.

A `LinearPart` can change its head, and runs in TensorFlow Lite. This has constants, a hash table
and a search instead. It works on [slots, rows], since TensorFlow gathers whole lines far faster
than single numbers.
"""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from dpads.data.schema import Schema
from dpads.linear.model import MOST_CROSSED, VIEWS, Cross, Head
from dpads.models.vectors import codes_and_values

_CODE_BITS = 24


class ServedHead:
    """From a model's two inputs to the head's logit, of shape [rows, 1]."""

    def __init__(self, schema: Schema, head: Head) -> None:
        self._schema = schema
        self._head = head
        self._arrays = head.arrays()
        counts = self._arrays["cell_counts"]
        self._firsts = np.cumsum(counts, dtype=np.int32) - counts
        codes = [t.keys[: None if t.modulus else 0].astype(np.int64) for t in head.columns]
        keys = np.concatenate([[-1], *(own + (n << _CODE_BITS) for n, own in enumerate(codes))])
        cells = np.concatenate([[0], *(1 + np.arange(own.size) for own in codes)], dtype=np.int32)
        self._ids = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, cells), 0)

    def __call__(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        """Without `sensitive`, it leaves out every term that reads a sensitive column."""
        sides = [public] if sensitive is None else [public, sensitive]
        lines = tf.concat([tf.transpose(side, (1, 0)) for side in sides], 0)
        terms = [tf.reduce_sum(term, 0) for term in self._terms(lines, sensitive is not None)]
        return tf.add_n(terms)[:, None] + self._head.intercept

    def _terms(self, lines: tf.Tensor, sensitive: bool) -> Iterator[tf.Tensor]:
        columns = self._schema.features if sensitive else self._schema.public
        owners = np.repeat(np.arange(len(columns)), [column.width for column in columns])
        weights = tf.constant(self._arrays["weights"])
        found: list[tf.Tensor] = []
        found_owners: list[int] = []
        for kinds in (("numeric",), ("categorical", "user")):
            own = [number for number, column in enumerate(columns) if column.kind in kinds]
            if own:
                found.append(self._cells(tf.gather(lines, np.searchsorted(owners, own)), own))
                found_owners += own
                yield tf.gather(weights, found[-1])

        for number, column in enumerate(columns):
            if column.kind not in ("tokens", "vector"):
                continue
            codes = tf.gather(lines, np.flatnonzero(owners == number))
            if column.kind == "vector":
                codes, values = map(tf.transpose, codes_and_values(tf.transpose(codes), column))
            else:
                values = tf.cast(codes > 0, tf.float32)
                values *= tf.math.rsqrt(tf.maximum(tf.reduce_sum(values, 0), 1))
            cells = self._cells(codes, [number])
            found.append(cells[:1])
            found_owners.append(number)
            yield tf.gather(weights, cells) * values

        if crosses := self._head.crosses_within(len(columns)):
            yield self._of_crosses(crosses, tf.concat(found, 0), found_owners)

    def _cells(self, values: tf.Tensor, owners: list[int]) -> tf.Tensor:
        """Among those of all columns. Each line has an owner, or one owns them all."""
        numbers = np.array(owners, np.int64)[:, None]
        moduli = self._arrays["moduli"][numbers]
        if moduli.all():
            codes = tf.cast(tf.cast(values, tf.int32) % moduli, tf.int64)
            return self._ids.lookup(codes + (numbers << _CODE_BITS)) + self._firsts[numbers]
        edges = [self._head.columns[number].keys for number in owners]
        most = max(own.size for own in edges) + 1
        padded = [np.pad(own, (0, most - own.size), constant_values=np.inf) for own in edges]
        below = tf.searchsorted(np.array(padded), values, "right")
        return (1 + below) * tf.cast(values != 0, tf.int32) + self._firsts[numbers]

    def _of_crosses(self, crosses: list[Cross], cells: tf.Tensor, owners: list[int]) -> tf.Tensor:
        crossed = sorted({column for cross in crosses for column, _ in cross.parts})
        groups = tf.gather(
            self._arrays["groups"], tf.gather(cells, list(map(owners.index, crossed)))
        )
        groups = tf.reshape(tf.transpose(groups, (0, 2, 1)), (len(crossed) * VIEWS, -1))
        lines, strides = np.zeros((2, len(crosses), MOST_CROSSED), np.int32)
        for number, cross in enumerate(crosses):
            for axis, (column, view) in enumerate(cross.parts):
                lines[number, axis] = crossed.index(column) * VIEWS + view
                strides[number, axis] = math.prod(cross.weights.shape[axis + 1 :])
        starts = np.cumsum([0, *(cross.weights.size for cross in crosses[:-1])], dtype=np.int32)
        by_axis = (tf.gather(groups, lines[:, n]) * strides[:, [n]] for n in range(MOST_CROSSED))
        weights = np.concatenate([cross.weights.ravel() for cross in crosses], dtype=np.float32)
        return tf.gather(weights, tf.add_n(list(by_axis)) + starts[:, None])
