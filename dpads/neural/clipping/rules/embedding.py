"""An embedding table: an example's gradient is the output gradients at the rows that it reads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dpads.compat.keras import is_keras_3, keras, variable_of
from dpads.models.tower import DisjointEmbedding
from dpads.neural.clipping.rules.base import (
    Gradient,
    Record,
    Users,
    by_position,
    merge_positions,
    without_dropped,
)


class ScaledSlices(tf.IndexedSlices):
    """Gradients of table rows: for each id, the one of `grads` at its source, times its factor.

    A graph that only calls `sum_by_row` never forms the products, which is several times faster.
    """

    def __init__(
        self,
        grads: tf.Tensor,
        sources: tf.Tensor,
        factors: tf.Tensor,
        ids: tf.Tensor,
        shape: tf.Tensor,
    ) -> None:
        super().__init__(tf.gather(grads, sources) * factors[:, None], ids, shape)
        self._grads = grads
        self._sources = sources
        self._factors = factors

    def sum_by_row(self, rows: tf.Tensor) -> tf.Tensor:
        """The slices summed into [rows, width], where `rows` is more than every index."""
        return _sparse_product(self.indices, self._sources, self._factors, rows, self._grads)


def _sparse_product(
    rows: tf.Tensor, columns: tf.Tensor, values: tf.Tensor, height: tf.Tensor, dense: tf.Tensor
) -> tf.Tensor:
    """The matrix of this height with these entries, times `dense`."""
    width = tf.shape(dense)[0]
    with tf.device("CPU"):  # Where a GPU's kernels read sizes.
        shape = tf.cast(tf.stack([height, width]), tf.int64)
    # The pairs as the halves of one number, which is quicker than stacking them.
    pairs = tf.cast(rows, tf.int64) + tf.cast(columns, tf.int64) * 2**32
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.bitcast(pairs, tf.int32), a_values=values, a_shape=shape, b=dense
    )


def _fields_of(layer: keras.layers.Layer) -> np.ndarray | None:
    return layer.fields if isinstance(layer, DisjointEmbedding) else None


def _outputs_of(fields: np.ndarray, examples: tf.Tensor) -> tf.Tensor:
    """For each id of all examples in turn, the number of the output that it adds to."""
    return tf.reshape(tf.range(examples)[:, None] * (int(fields.max()) + 1) + fields, [-1])


class EmbeddingRule:
    """`gains`, if given, is a column with a factor for each row's gradient."""

    def __init__(
        self,
        layer: keras.layers.Embedding,
        inputs: Sequence[tf.Tensor],
        grads: Sequence[tf.Tensor],
        gains: tf.Tensor | None = None,
    ) -> None:
        self.table = variable_of(layer.embeddings)
        self.ids = by_position([ids[..., None] for ids in inputs], 1)[..., 0]
        # On a sequence, even a table of disjoint columns can be read twice at one row.
        once = len(inputs) == 1 and inputs[0].shape.rank <= 2
        self.disjoint = self.ids.shape[1] == 1 or (once and isinstance(layer, DisjointEmbedding))
        # Ids that are summed have the same gradient. `grads` repeats it, and `_outputs` need not.
        self._fields = _fields_of(layer)
        by_id = grads
        if self._fields is not None:
            by_id = [tf.gather(each, self._fields, axis=-2) for each in grads]
        self.grads = by_position(by_id, layer.output_dim)
        self._outputs = by_position(grads, layer.output_dim) if once else self.grads
        if not once:
            self._fields = None
        self.gains = tf.ones_like(self.ids, tf.float32)
        if gains is not None:
            self.gains = tf.squeeze(tf.gather(gains, self.ids), 2)

    @staticmethod
    def call(layer: keras.layers.Embedding, record: Record, inputs: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(inputs, tf.int32)
        if is_keras_3(layer):  # It counts negative ids from the end.
            ids = tf.where(ids < 0, ids + layer.input_dim, ids)
        rows = tf.gather(variable_of(layer.embeddings), ids)
        if isinstance(layer, DisjointEmbedding):
            rows = layer.summed(rows)
        record(ids, rows)
        return rows

    def squared_norms(self) -> dict[object, tf.Tensor]:
        if self.disjoint:
            shares = tf.square(tf.math.reduce_euclidean_norm(self._outputs, 2))
            if self._fields is not None:
                shares = tf.transpose(tf.gather(tf.transpose(shares), self._fields))
        else:
            same_row = tf.cast(self.ids[:, :, None] == self.ids[:, None, :], tf.float32)
            # Each position meets its row's total gradient; a row read k times counts 1 / k each.
            totals = tf.matmul(same_row, self.grads)
            shares = tf.reduce_sum(tf.square(totals), 2) / tf.reduce_sum(same_row, 2)
        return {self.table.ref(): tf.reduce_sum(tf.square(self.gains) * shares, 1)}

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        """Sums the gradients for each pair of a user and a row of the table."""
        count = tf.shape(users.examples, tf.int64)[0]
        ids = tf.cast(tf.gather(self.ids, users.examples), tf.int64)
        pairs, places = tf.unique(tf.reshape(ids * count + tf.range(count)[:, None, None], [-1]))
        gains = users.joined(self.gains[..., None])
        grads = merge_positions(users.joined_grads(self.grads) * gains)
        totals = tf.math.unsorted_segment_sum(grads, places, tf.size(pairs))
        squares = tf.cast(tf.reduce_sum(tf.square(totals), 1), tf.float64)
        by_user = tf.math.unsorted_segment_sum(squares, pairs % count, count)
        return {self.table.ref(): tf.cast(by_user, tf.float32)}

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        each, ids = (tf.reshape(x, [-1]) for x in (factors[:, None] * self.gains, self.ids))
        grads = merge_positions(without_dropped(self._outputs, factors))
        sources = tf.range(tf.size(ids))
        if self._fields is not None:
            sources = _outputs_of(self._fields, tf.size(factors))
        return {self.table.ref(): ScaledSlices(grads, sources, each, ids, tf.shape(self.table))}


class ReadRows(NamedTuple):
    """The distinct rows that a batch reads of a table. A step reads these in the table's place.

    Attributes:
        places: [batch, positions], where among them the ids of the layer's calls are, in turn.
    """

    weights: tf.Tensor
    gains: tf.Tensor | None
    places: tf.Tensor

    def reader(self, layer: keras.layers.Layer, record: Record) -> Callable[[tf.Tensor], tf.Tensor]:
        """What stands in for the layer's `call`. It uses no more than the shape of its ids."""
        start = 0

        def call(inputs: tf.Tensor) -> tf.Tensor:
            nonlocal start
            end = start + inputs.shape[1:].num_elements()
            places = tf.reshape(self.places[:, start:end], (-1, *inputs.shape[1:]))
            start = end
            rows = self._read(places, _fields_of(layer))
            record(places, rows)
            return rows

        return call

    def _read(self, places: tf.Tensor, fields: np.ndarray | None) -> tf.Tensor:
        if fields is None:
            return tf.gather(self.weights, places)
        count = int(fields.max()) + 1
        flat = tf.reshape(places, [-1])
        examples = tf.size(flat) // fields.size
        ones = tf.ones_like(flat, tf.float32)
        rows = _sparse_product(
            _outputs_of(fields, examples), flat, ones, examples * count, self.weights
        )
        return tf.reshape(rows, (-1, *places.shape[1:-1], count, self.weights.shape[1]))
