"""A linear model's `Head` as a Keras layer, to stand beside the towers and to be exported."""

from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.partition import places_within
from dpads.data.schema import Schema
from dpads.linear.model import MOST_CROSSED, MOST_EDGES, VIEWS, ColumnTable, Head
from dpads.models.vectors import codes_and_values

# A code's bucket is (code + column * _SPACING) modulo a number of buckets that is at least the
# number of columns and no multiple of this prime. So a code and its bucket tell the column.
_SPACING = 8209

# The shapes of `Head.arrays`, whose sizes depend on the data, and of the ids' hash table.
_SHAPES = {
    "intercept": (),
    "moduli": (None,),
    "cell_counts": (None,),
    "keys": (None,),
    "weights": (None,),
    "groups": (None, VIEWS),
    "crosses": (None, MOST_CROSSED, 3),
    "cross_weights": (None,),
    "buckets": (None, None),
}


class LinearPart(keras.layers.Layer):
    """From a model's two inputs to a head's logit, of shape [batch, 1].

    Its variables change size when `assign` gives it another head, so a graph that was traced before
    stays valid. No gradient step trains them.

    Attributes:
        tower_factor: multiplies the towers' logit.
    """

    def __init__(self, schema: Schema, name: str = "linear", **kwargs: Any) -> None:
        super().__init__(name=name, trainable=False, **kwargs)
        self._columns = lambda: schema.features  # Keras would track a tuple.
        # A vector's slots give way to its codes.
        widths = np.array([c.width + 2 * (c.kind == "vector") for c in schema.features], np.int32)
        kinds = np.repeat([column.kind for column in schema.features], widths)
        self._public_columns = len(schema.public)
        self._sensitive_width = schema.widths[1]
        self._column_of_slot = np.repeat(np.arange(widths.size, dtype=np.int32), widths)
        self._first_slots = np.cumsum(widths, dtype=np.int32) - widths
        self._is_list = kinds == "tokens"
        self._is_number = kinds == "numeric"
        self._tables = [
            tf.Variable(array, False, shape=tf.TensorShape(_SHAPES[name]), name=name)
            for name, array in _with_buckets(self._empty_head()).items()
        ]
        self._support: np.ndarray | None = None  # No graph reads it.
        self.tower_factor = tf.Variable(1.0, trainable=False, name="tower_factor")

    @property
    def intercept(self) -> tf.Variable:
        return self._tables[0]

    def assign(self, head: Head | None) -> None:
        arrays = _with_buckets(head or self._empty_head())
        for name, variable in zip(_SHAPES, self._tables, strict=True):
            variable.assign(arrays[name])
        self._support = arrays.get("support")

    def scale(self, slope: float) -> None:
        """Multiplies its own logit, and leaves `tower_factor` as it is."""
        if head := self.read():
            self.assign(head.scaled(slope, (slope - 1) * head.intercept))
        else:
            self.intercept.assign(slope * self.intercept)

    def read(self) -> Head | None:
        """The head that it was given, if any."""
        arrays = {name: v.numpy() for name, v in zip(_SHAPES, self._tables, strict=True)}
        # Keras may have set other weights since.
        size = arrays["weights"].size + arrays["cross_weights"].size - 1
        if self._support is not None and self._support.shape[1] == size:
            arrays["support"] = self._support
        return None if (arrays["moduli"] == 1).all() else Head.from_arrays(arrays)

    def call(self, public: tf.Tensor, sensitive: tf.Tensor | None = None) -> tf.Tensor:
        """Without `sensitive`, it leaves out every term that reads a sensitive column."""
        tables = dict(zip(_SHAPES, map(tf.convert_to_tensor, self._tables), strict=True))
        known_columns = self._first_slots.size
        if sensitive is None:
            sensitive = tf.zeros((tf.shape(public)[0], self._sensitive_width))
            known_columns = self._public_columns
        slots, values = self._with_codes(tf.concat([public, sensitive], 1))
        cells = self._cells(slots, tables)
        terms = tf.gather(tables["weights"], cells) * self._slot_factors(slots)
        if values is not None:
            terms *= values
        total = tf.reduce_sum(terms * (self._column_of_slot < known_columns).astype(np.float32), 1)
        is_known = tf.reduce_max(tables["crosses"][..., 0], 1) < known_columns
        total += tf.reduce_sum(self._cross_terms(cells, tables) * tf.cast(is_known, tf.float32), 1)
        return tf.ensure_shape(tf.reshape(total + tables["intercept"], (-1, 1)), (None, 1))

    def _with_codes(self, slots: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """With each vector's codes in its place; and, if there are any, each slot's value."""
        columns = self._columns()
        if not any(column.kind == "vector" for column in columns):
            return slots, None
        parts = tf.split(slots, [column.width for column in columns], 1)
        pairs = [
            codes_and_values(part, column)
            if column.kind == "vector"
            else (part, tf.ones_like(part))
            for column, part in zip(columns, parts, strict=True)
        ]
        codes, values = (tf.concat(each, 1) for each in zip(*pairs, strict=True))
        return codes, values

    def _empty_head(self) -> Head:
        return Head([ColumnTable.of(1, np.zeros(0)) for _ in self._first_slots])

    def _cells(self, slots: tf.Tensor, tables: dict[str, tf.Tensor]) -> tf.Tensor:
        """Each slot's cell among those of all columns, as `ColumnTable.cells` finds it."""
        parts = []
        order: list[int] = []
        for is_own, find in ((self._is_number, _number_cells), (~self._is_number, _id_cells)):
            if is_own.any():
                own = np.flatnonzero(is_own)
                parts.append(find(tf.gather(slots, own, axis=1), self._column_of_slot[own], tables))
                order.extend(own)
        return tf.gather(tf.concat(parts, 1), np.argsort(order), axis=1)

    def _slot_factors(self, slots: tf.Tensor) -> tf.Tensor | float:
        """1 for a single value; for a list, 1 over the root of its length, and 0 for padding."""
        if not self._is_list.any():
            return 1.0
        counted = tf.maximum(tf.cast(slots > 0, tf.float32), (~self._is_list).astype(np.float32))
        same_list = (self._column_of_slot[:, None] == self._column_of_slot) & self._is_list
        lengths = tf.matmul(counted, same_list.astype(np.float32))
        return counted * tf.math.rsqrt(tf.maximum(lengths, 1))

    def _cross_terms(self, cells: tf.Tensor, tables: dict[str, tf.Tensor]) -> tf.Tensor:
        columns, views, sizes = tf.unstack(tables["crosses"], 3, axis=2)
        own = tf.gather(cells, tf.gather(self._first_slots, columns), axis=1)
        groups = tf.gather(tf.reshape(tables["groups"], [-1]), own * VIEWS + views)
        index = tf.zeros_like(groups[..., 0])
        for part in range(MOST_CROSSED):
            index = index * sizes[:, part] + tf.minimum(groups[..., part], sizes[:, part] - 1)
        starts = tf.cumsum(tf.reduce_prod(sizes, 1), exclusive=True)
        return tf.gather(tables["cross_weights"], index + starts)


def _number_cells(slots: tf.Tensor, columns: np.ndarray, tables: dict[str, tf.Tensor]) -> tf.Tensor:
    """The last cell whose edge is at or below the value, by a search that TensorFlow Lite runs."""
    first = tf.gather(tf.cumsum(tables["cell_counts"], exclusive=True), columns)
    last = first + tf.gather(tables["cell_counts"], columns) - 1
    cells = tf.zeros_like(slots, tf.int32) + first
    for bit in reversed(range((MOST_EDGES + 1).bit_length())):
        tried = tf.minimum(cells + (1 << bit), last)
        cells += (tried - cells) * tf.cast(tf.gather(tables["keys"], tried) <= slots, tf.int32)
    return first + (cells - first) * tf.cast(tf.not_equal(slots, 0), tf.int32)


def _id_cells(slots: tf.Tensor, columns: np.ndarray, tables: dict[str, tf.Tensor]) -> tf.Tensor:
    first = tf.gather(tf.cumsum(tables["cell_counts"], exclusive=True), columns)
    codes = tf.cast(slots, tf.int32) % tf.gather(tables["moduli"], columns)
    bucket = (codes + columns * _SPACING) % tf.shape(tables["buckets"])[0]
    candidates = tf.gather(tables["buckets"], bucket)
    wanted = tf.expand_dims(tf.cast(codes, tf.float32), -1)
    matches = tf.equal(tf.gather(tables["keys"], candidates), wanted)
    return tf.maximum(tf.reduce_max(candidates * tf.cast(matches, tf.int32), -1), first)


def _with_buckets(head: Head) -> dict[str, np.ndarray]:
    """The head's arrays, and the cells of its ids by bucket, padded with 0."""
    arrays = head.arrays()
    columns = np.repeat(np.arange(len(head.columns)), arrays["cell_counts"])
    cells = np.flatnonzero((arrays["keys"] >= 0) & (arrays["moduli"][columns] > 0))
    count = cells.size + len(head.columns)
    if count % _SPACING == 0:
        count += 1
    buckets = (arrays["keys"][cells].astype(int) + columns[cells] * _SPACING) % count
    order = np.argsort(buckets, kind="stable")
    loads = np.bincount(buckets, minlength=count)
    table = np.zeros((count, max(loads.max(), 1)), np.int32)
    table[buckets[order], places_within(loads)] = cells[order]
    return {**arrays, "buckets": table}
