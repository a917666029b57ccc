"""The building block of every model."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self, cast

import numpy as np
import tensorflow as tf

from dpads.compat.bridge import UsableInKeras3
from dpads.compat.keras import keras
from dpads.data.column import Column
from dpads.errors import InputError, refuse_keywords, require_between, require_count
from dpads.models.table_rows import GRIDS, UNSTATED_GRIDS, IdRows, NumberRows
from dpads.models.vectors import polar

_LEAST_RELU_INPUT = 1e-6  # At zero a ReLU has no gradient, so its layer would never learn.
LENGTH_SCALE = 0.125  # Of a vector's log2(r / scale).
NUMBER_SCALE = 0.125  # Brings encoded counts to about [0, 1] for a dense layer.

# What Keras's own constructors take, beside a name.
KERAS_KEYWORDS = (
    "name",
    "trainable",
    "dtype",
    "dynamic",
    "autocast",
    "activity_regularizer",
    "input_shape",
    "input_dim",
    "batch_input_shape",
    "batch_size",
    "weights",
)


@keras.utils.register_keras_serializable("dpads")
class DisjointEmbedding(keras.layers.Embedding):
    """Several columns' tables in one. The ids along the last axis never share a row.

    Args:
        fields: for each of those ids, the embedding that it adds to; by default each has its own.
            They count up from 0, and then repeat the last few.
    """

    def __init__(self, *args: Any, fields: Sequence[int] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        is_summed = fields is not None and len(set(fields)) < len(fields)
        self._fields = np.array(fields, np.int32) if is_summed else None

    @property
    def fields(self) -> np.ndarray | None:
        """None unless some ids are summed."""
        return self._fields

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self.summed(super().call(inputs))

    def summed(self, rows: tf.Tensor) -> tf.Tensor:
        """From [..., ids, width] to [..., fields, width]."""
        if self._fields is None:
            return rows
        counts = np.bincount(self._fields)
        shared = int(np.sum(counts > 1))
        alone, *parts = tf.split(rows, [counts.size - shared, *[shared] * counts.max()], -2)
        return tf.concat([alone, tf.add_n(parts)], -2)


class Reads(NamedTuple):
    """How a tower gets from its slots to its embeddings, for a writer of another format.

    Attributes:
        ids, numbers: their slots.
        offsets: where in `Tower.table` each id's rows start, and then each grid's of each number.
        lists: each one's table and rows, with its first slot and its end.
        vectors: each one's projection, with its column and its first slot.
    """

    width: int
    gain: float
    ids: np.ndarray
    id_rows: IdRows
    numbers: np.ndarray
    number_rows: NumberRows
    offsets: np.ndarray
    lists: list[tuple]
    vectors: list[tuple]


@keras.utils.register_keras_serializable("dpads")
class Tower(UsableInKeras3, keras.layers.Layer):
    """Embeds encoded columns, then applies optional dense layers.

    The input's last axis has the slots of `columns`; any axes before it are kept. A token list is
    the mean of its tokens' embeddings, and a number the sum of a coarse bin's and a fine one's. A
    vector's is a linear function of its direction and of its length's logarithm.

    Args:
        columns: such as `schema.public`.
        embedding_dim: the size of each column's embedding.
        buckets: the rows in the table of each categorical column. Row 0 is for missing values, and
            ids below `buckets` keep a row of their own.
        units: the widths of the dense layers.
        bin_numbers: also embed each number by its bins.
        flatten: if false, return the embeddings as [..., columns, embedding_dim], and nothing else.
        gain: multiplies the flattened embeddings. A larger one gives them more of a row's
            gradient, and so of its clipping budget, than the dense layers.
        initial_scale: the deviation of the first embeddings. With 0, the first output is 0.
        frequent_ids: by column name, encoded ids that get rows of their own, beside the `buckets`.
        grids: the bins for each unit of a number's logarithm, from coarse to fine.
        edges: by column name, rising encoded numbers between which its bins lie instead.
            Like `frequent_ids`, they must not come from sensitive values.
    """

    def __init__(
        self,
        columns: Sequence[Column | dict[str, Any]],
        embedding_dim: int = 8,
        buckets: int = 1024,
        units: Sequence[int] = (),
        activation: str = "elu",
        bin_numbers: bool = True,
        flatten: bool = True,
        gain: float = 1.0,
        initial_scale: float = 0.01,
        frequent_ids: Mapping[str, Sequence[int]] | None = None,
        grids: Sequence[float] = GRIDS,
        edges: Mapping[str, Sequence[float]] | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_keywords(type(self).__name__, kwargs, KERAS_KEYWORDS)
        super().__init__(**kwargs)
        require_count("embedding_dim", embedding_dim)
        require_count("buckets", buckets, least=2)
        require_between("buckets", buckets, 2, 2**24)
        for width in units:
            require_count("A layer's width", width)
        if units and not flatten:
            raise InputError("A tower with dense layers must flatten its embeddings.")
        parsed = [c if isinstance(c, Column) else Column(**c) for c in columns]
        frequent = [list((frequent_ids or {}).get(column.name, ())) for column in parsed]
        named = {column.name: ids for column, ids in zip(parsed, frequent, strict=True) if ids}
        binned = [c.name for c in parsed if c.kind == "numeric" and bin_numbers]
        cut = {name: list(own) for name, own in (edges or {}).items() if name in binned}
        self._config = lambda: {
            "columns": [column.to_dict() for column in parsed],
            "embedding_dim": embedding_dim,
            "buckets": buckets,
            "units": list(units),
            "activation": activation,
            "bin_numbers": bin_numbers,
            "flatten": flatten,
            "gain": gain,
            "initial_scale": initial_scale,
            "grids": list(grids),
            **({"frequent_ids": named} if named else {}),
            **({"edges": cut} if cut else {}),
        }
        self._dim = embedding_dim
        self._flat = flatten
        self._gain = gain
        self._bin_numbers = bin_numbers
        self._starts_at_zero = initial_scale == 0

        starts = np.cumsum([0, *(column.width for column in parsed)])
        kinds = np.array([column.kind for column in parsed], str)
        names = np.array([column.name for column in parsed], str)
        self._width = int(starts[-1])
        self._numbers = starts[:-1][kinds == "numeric"]
        is_id = np.isin(kinds, ["categorical", "user"])
        self._ids = starts[:-1][is_id]
        self._lists = np.stack([starts[:-1], starts[1:]], axis=1)[kinds == "tokens"]
        self._id_rows = IdRows(buckets, list(compress(frequent, is_id)))
        self._list_rows = [IdRows(buckets, [ids]) for ids in compress(frequent, kinds == "tokens")]
        self._number_rows = NumberRows(grids, [cut.get(name, ()) for name in binned])
        sizes = self._id_rows.sizes + self._number_rows.sizes.ravel().tolist()
        self._offsets = np.cumsum([0, *sizes], dtype=np.int32)[:-1]
        self._table_names = np.array([*names[is_id], *binned * len(grids)], str)
        self._missing_rows = [0] * self._ids.size + self._number_rows.missing.ravel().tolist()
        self._list_names = names[kinds == "tokens"]

        initializer = partial(keras.initializers.RandomNormal, stddev=initial_scale / gain)

        def table(cls: type, rows: int, name: str, **more: Any) -> keras.layers.Embedding:
            return cls(rows, embedding_dim, embeddings_initializer=initializer(), name=name, **more)

        of_numbers = list(range(self._ids.size, self._ids.size + len(binned)))
        fields = [*range(self._ids.size), *of_numbers * len(grids)]
        self.table = table(DisjointEmbedding, sum(sizes), "table", fields=fields) if sizes else None
        self.list_tables = [
            table(keras.layers.Embedding, rows.sizes[0], f"list_{i}")
            for i, rows in enumerate(self._list_rows)
        ]
        vectors = [(c, start) for c, start in zip(parsed, starts, strict=False) if c.size]
        self._vectors = lambda: vectors  # Keras would track a list.
        self._projections = [
            keras.layers.Dense(
                embedding_dim, use_bias=False, kernel_initializer=initializer(), name=f"vector_{i}"
            )
            for i in range(len(vectors))
        ]
        self.dense_layers = dense_layers(units if parsed else (), activation, "dense")
        if self._starts_at_zero and activation == "relu":
            for layer in self.dense_layers:
                layer.bias_initializer = keras.initializers.Constant(_LEAST_RELU_INPUT)

    @property
    def field_count(self) -> int:
        """How many embeddings a row has."""
        of_lists = len(self._lists) + len(self._projections)
        return self._ids.size + self._number_rows.sizes.shape[1] + of_lists

    @property
    def fine_rows(self) -> int:
        """How many rows at the end of `table` belong to other grids than the first."""
        return int(self._number_rows.sizes[1:].sum())

    @property
    def output_width(self) -> int:
        return self.dense_layers[-1].units if self.dense_layers else self._flat_width

    def reads(self) -> Reads:
        singles = self._ids, self._id_rows, self._numbers, self._number_rows, self._offsets
        lists = zip(self.list_tables, self._list_rows, self._lists, strict=True)
        vectors = zip(self._projections, self._vectors(), strict=True)
        return Reads(self._dim, self._gain, *singles, list(lists), list(vectors))

    @property
    def _flat_width(self) -> int:
        return self.field_count * self._dim + self._numbers.size

    def build(self, input_shape: tf.TensorShape) -> None:
        if input_shape[-1] != self._width:
            raise InputError(f"{self.name} takes {self._width} slots, not {input_shape[-1]}.")
        if self.dense_layers and self._starts_at_zero and self._numbers.size:
            first = self.dense_layers[0]
            with tf.init_scope(), tf.name_scope(first.name):
                first.build((None, self._flat_width))
                first.kernel[-self._numbers.size :].assign(
                    tf.zeros((self._numbers.size, first.units))
                )

    def call(self, slots: tf.Tensor) -> tf.Tensor:
        only_numbers = self._numbers.size == self._width
        numbers = slots if only_numbers else tf.gather(slots, self._numbers, axis=-1)
        if not self._flat:
            return self._embed(slots, numbers)
        hidden = numbers * NUMBER_SCALE
        if self.field_count:
            shape = tf.concat([tf.shape(slots)[:-1], [self.field_count * self._dim]], 0)
            embeddings = tf.reshape(self._embed(slots, numbers), shape)
            hidden = tf.concat(
                [embeddings * self._gain if self._gain != 1 else embeddings, hidden], -1
            )
            hidden = tf.ensure_shape(hidden, slots.shape[:-1].concatenate([self._flat_width]))
        for layer in self.dense_layers:
            hidden = layer(hidden)
        return hidden

    def erase(self, names: Sequence[str]) -> None:
        """Gives every value of these columns the embedding that a missing one has."""
        for place in np.flatnonzero(np.isin(self._table_names, names)):
            weight = cast(keras.layers.Embedding, self.table).embeddings
            values = weight.numpy()
            own = np.split(values, self._offsets[1:])[place]
            own[:] = own[self._missing_rows[place]]
            weight.assign(values)
        for table in compress(self.list_tables, np.isin(self._list_names, names)):
            table.embeddings.assign(tf.zeros_like(table.embeddings))

    def scale_embeddings(self, factors: np.ndarray) -> None:
        """Multiplies each coordinate of every embedding by its factor."""
        for table in filter(None, [self.table, *self.list_tables]):
            table.embeddings.assign(table.embeddings * factors)
        for projection in self._projections:
            projection.kernel.assign(projection.kernel * factors)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._config()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(**{"grids": UNSTATED_GRIDS, **config})

    def _embed(self, slots: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        parts = []
        if self.table:
            rows = [self._id_rows(tf.gather(slots, self._ids, axis=-1))]
            if self._bin_numbers and self._numbers.size:
                rows += self._number_rows(numbers)
            parts.append(self.table(tf.concat(rows, -1) + self._offsets))
        lists = zip(self.list_tables, self._list_rows, self._lists, strict=True)
        for table, rows_of, (start, end) in lists:
            with tf.device("CPU"):  # A GPU would send the slots back for int32 arithmetic.
                rows = rows_of(slots[..., start:end])
            present = tf.cast(rows > 0, slots.dtype)
            weights = present / tf.maximum(tf.reduce_sum(present, -1, keepdims=True), 1)
            parts.append(tf.reduce_sum(table(rows) * weights[..., None], -2, keepdims=True))
        for projection, (column, start) in zip(self._projections, self._vectors(), strict=True):
            directions, lengths, is_present = polar(
                slots[..., start : start + column.width], column
            )
            # Of about the norm 1, like the row of a table that an id reads.
            given = [directions / math.sqrt(column.width), lengths * is_present * LENGTH_SCALE]
            parts.append(projection(tf.concat(given, -1))[..., None, :])
        if not parts:
            return tf.zeros(tf.concat([tf.shape(slots)[:-1], [0, self._dim]], 0))
        return tf.concat(parts, -2)


def dense_layers(
    units: Sequence[int], activation: str | None, name: str
) -> list[keras.layers.Dense]:
    """A layer for each width, named name_0, name_1 and so on."""
    for width in units:
        require_count("A layer's width", width)
    return [keras.layers.Dense(w, activation, name=f"{name}_{i}") for i, w in enumerate(units)]


def side_by_side(public: tf.Tensor, sensitive: tf.Tensor | None, tower: Tower) -> tf.Tensor:
    """Two towers' [batch, columns, width] as one row each. None stands for zeros from `tower`."""
    if sensitive is None:
        sensitive = tf.zeros((tf.shape(public)[0], tower.field_count, public.shape[-1]))
    fields = tf.concat([public, sensitive], 1)
    return tf.reshape(fields, (-1, fields.shape[1] * fields.shape[2]))
