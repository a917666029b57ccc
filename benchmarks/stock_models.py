"""dpads's ad models again, from stock Keras layers, as TF Privacy's layer registry needs them.

Each has a table for every column, and takes ids and bins that are ready to be looked up. They have
less to do than dpads's: one bin for a number, and no rows for frequent ids.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import tensorflow as tf

from dpads.compat.keras import keras, keras_of

DIM = 16
UNITS = 128
CROSS_RANK = 16
# The public and the sensitive side each have 13 tables.
NUMERICS = (7, 6)
TABLES = 13
BINS = 32

layers = keras.layers
Side = tuple[tf.Tensor, list[tf.Tensor]]  # Its numbers, and its columns' embeddings.


def stock_model(
    name: str,
    buckets: int,
    heads: int = 1,
    make: Callable[..., keras.Model] | None = None,
    version: ModuleType = keras,
) -> keras.Model:
    """Only the MLP can be of Keras 3."""
    layers = version.layers
    inputs = []
    sides = []
    width = DIM + heads * (name == "fm")
    for count in NUMERICS:
        numbers = layers.Input((count,))
        sizes = [buckets] * TABLES + [BINS] * count
        ids = [layers.Input((1,), dtype="int32") for _ in sizes]
        tables = (layers.Embedding(size, width) for size in sizes)
        sides.append((numbers, [table(x) for table, x in zip(tables, ids, strict=True)]))
        inputs += [numbers, *ids]
    return (make or version.Model)(inputs=inputs, outputs=_BODIES[name](sides, heads))


def stock_inputs(public: tf.Tensor, sensitive: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """From dpads's two inputs."""
    inputs = []
    for side, count in zip((public, sensitive), NUMERICS, strict=True):
        ids = tf.cast(tf.concat([side[:, count:], 1.5 * side[:, :count]], 1), tf.int32)
        inputs += [side[:, :count] / 8, *tf.split(ids, TABLES + count, 1)]
    return tuple(inputs)


def own_model(buckets: int, version: ModuleType = keras) -> keras.Model:
    """The stock MLP as a user would hand it to a trainer."""
    sides = [version.Input((count + TABLES,)) for count in NUMERICS]
    inputs = version.layers.Lambda(lambda x: stock_inputs(x[0] % buckets, x[1] % buckets))(sides)
    return version.Model(sides, stock_model("mlp", buckets, version=version)(list(inputs)))


def _mlp(sides: Sequence[Side], heads: int) -> tf.Tensor:
    layers = keras_of(sides[0][0]).layers
    towers = [
        layers.Dense(UNITS, "relu")(layers.Concatenate()([*map(_flat, embedded), numbers]))
        for numbers, embedded in sides
    ]
    return layers.Dense(heads)(_common(layers.Concatenate()(towers), "relu"))


def _fm(sides: Sequence[Side], heads: int) -> tf.Tensor:
    fields = layers.Concatenate(axis=1)([each for _, embedded in sides for each in embedded])
    total = tf.reduce_sum(fields, 1)
    pairs = (tf.square(total) - tf.reduce_sum(tf.square(fields), 1))[:, :-heads] / 2
    return total[:, -heads:] + tf.reduce_sum(pairs, 1, keepdims=True) / fields.shape[1] ** 0.5


def _dcn(sides: Sequence[Side], heads: int) -> tf.Tensor:
    crossed = first = layers.Concatenate()([_flat(x) for _, embedded in sides for x in embedded])
    for _ in range(2):
        inner = layers.Dense(CROSS_RANK, use_bias=False)(crossed)
        crossed += first * layers.Dense(first.shape[1])(inner)
    return layers.Dense(heads)(layers.Concatenate()([crossed, _common(first, "elu")]))


def _common(hidden: tf.Tensor, activation: str) -> tf.Tensor:
    layers = keras_of(hidden).layers
    return layers.Dense(UNITS, activation)(layers.Dense(UNITS, activation)(hidden))


def _flat(embedded: tf.Tensor) -> tf.Tensor:
    return keras_of(embedded).layers.Flatten()(embedded)


_BODIES = {"mlp": _mlp, "fm": _fm, "dcn": _dcn}
