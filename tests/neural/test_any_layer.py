"""Privacy rules 1 and 4 for the op rules, the general path, several heads and weights."""

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import trainable_weights
from dpads.data.ads.reader import read_table
from dpads.neural.batches import batch_spec, take_batch
from dpads.neural.clipping.checks import require_separate_rows
from dpads.neural.clipping.coverage import Coverage
from dpads.neural.clipping.engines import FastEngine
from dpads.neural.graph_cache import GraphCache
from tests.helpers import EVERY_LABEL, SCHEMA, flat, make_labelled_frame
from tests.own_layers import own

ROWS = 12


def twice(layer):
    return lambda x: layer(layer(x))


def cross(x, w, b):
    x = tf.reshape(x, (-1, 12))
    return x * (x @ w + b) + x


def masked(keras, layer, x):
    """Some steps are left out, also in the middle of a row."""
    return layer(x, mask=own(keras, lambda x: x[..., 0] > x[..., 1])(x))


def with_state(keras, x):
    first, *states = keras.layers.LSTM(4, return_sequences=True, return_state=True)(x)
    return keras.layers.LSTM(4, use_bias=False)(first, initial_state=states)


def with_positions(keras, x):
    class Positions(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = keras.layers.Embedding(5, 4)

        def call(self, x):
            return x + self.table(tf.range(3))

    return Positions()(x)


def long(keras, x):
    return own(keras, lambda x: tf.tile(x, (1, 12, 1)) / 4)(x)


def with_lora(keras, x):
    return keras.layers.Dense(3, **({"lora_rank": 2} if hasattr(keras, "ops") else {}))(x)


# From Keras and [rows, 3, 4] on.
RULED = {
    "layer norm": lambda k, x: twice(k.layers.LayerNormalization())(x),
    "attention": lambda k, x: k.layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
    "positions": with_positions,
    "einsum": lambda k, x: k.layers.EinsumDense("abc,dcb->ad", [5], bias_axes="d")(x),
    "cross": lambda k, x: own(k, cross, (12, 12), (12,))(x),
    "tensordot": lambda k, x: own(k, lambda x, w: tf.tensordot(x, w, 1), (4,))(x),
    "transposed": lambda k, x: own(k, lambda x, w: tf.matmul(x, w, False, True), (2, 4))(x),
    "broadcasts": lambda k, x: own(k, lambda x, a, b, c: a * x - b + c, (), (3, 1), (1, 1, 4))(x),
    "gather": lambda k, x: own(k, lambda x, w: tf.gather(w, tf.cast(x > 0, tf.int32)), (2, 3))(x),
    "table": lambda k, x: k.layers.Embedding(2, 3)(own(k, lambda x: tf.cast(x > 0, tf.int32))(x)),
    "gru": lambda k, x: twice(k.layers.GRU(4, return_sequences=True))(x),
    "first gru": lambda k, x: masked(k, k.layers.GRU(3, reset_after=False, go_backwards=True), x),
    "lstm": with_state,
    "both ways": lambda k, x: masked(
        k, k.layers.Bidirectional(k.layers.SimpleRNN(2, return_sequences=True)), x
    ),
    "long gru": lambda k, x: masked(k, k.layers.GRU(2, return_sequences=True), long(k, x)),
}
GENERAL = {
    "two kinds": lambda k, x: twice(own(k, lambda x, w: x @ w + w[0], (4, 4)))(x),
    "low rank": lambda k, x: own(k, lambda x, u, v: x @ (u @ v), (4, 2), (2, 4))(x),
    "convolution": lambda k, x: k.layers.PReLU()(k.layers.Conv1D(2, 2)(x)),
    "stacked cells": lambda k, x: k.layers.RNN([k.layers.SimpleRNNCell(2)])(x),
    "wrapped": lambda k, x: k.layers.TimeDistributed(k.layers.Dense(2))(x),
}
MIDDLES = {**RULED, **GENERAL, "lora": with_lora}
BUILT_IN = {"dcn": dpads.DeepCrossNetwork, "deepfm": dpads.DeepFM, "mlp": dpads.TwoTowerMLP}


def own_model(keras, middle):
    public, sensitive = (keras.Input((width,)) for width in SCHEMA.widths)
    hidden = dpads.Tower(SCHEMA.public, 4, 7, flatten=False)(public) + sensitive[:, :1, None] / 4
    flat = own(keras, lambda x: tf.reshape(x, (-1, x.shape[1:].num_elements())))
    return keras.Model([public, sensitive], keras.layers.Dense(1)(flat(middle(keras, hidden))))


@pytest.mark.parametrize("name", [*MIDDLES, *BUILT_IN])
def test_the_clipped_sum_is_brute_forces_and_a_unit_moves_it_by_the_clip_norm(keras, name):
    if name in BUILT_IN and hasattr(keras, "ops"):
        pytest.skip("the built-in models are Keras 2")
    schema = SCHEMA if name in MIDDLES else EVERY_LABEL
    model = own_model(keras, MIDDLES[name]) if name in MIDDLES else BUILT_IN[name](schema, 3, 7)
    table, rng = read_table(make_labelled_frame(ROWS), schema), np.random.default_rng(0)
    model([table.public, table.sensitive])
    model.set_weights([rng.normal(0, 0.4, weight.shape) for weight in model.weights])
    weights, losses = trainable_weights(model), GraphCache(model, schema).losses
    require_separate_rows(model, schema, "fast")
    if name in RULED or name in GENERAL:
        cover = Coverage.of(model, weights, losses, take_batch(table, np.arange(2)))
        assert bool(cover.general) == (name in GENERAL)

    def gradient(batch):
        with tf.GradientTape() as tape:
            loss = losses(batch)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, weights, None, "zero")))

    gradient = tf.function(gradient).get_concrete_function(batch_spec(table))
    gains = rng.uniform(0.5, 2)
    by_row = gains * np.stack([flat(gradient(take_batch(table, [row]))) for row in range(ROWS)])
    clip_norm = float(np.median(np.linalg.norm(by_row, axis=1)))
    engine = FastEngine(model, weights, losses, clip_norm)
    engine.gains = {weight.ref(): tf.Variable(gains, dtype=tf.float32) for weight in weights}
    function = tf.function(
        lambda batch: list(map(tf.convert_to_tensor, engine.clipped_sum(batch)[0]))
    )
    by_units = function.get_concrete_function(batch_spec(table, units=True))

    def total(units, rows=ROWS):
        return flat(by_units(take_batch(table, np.arange(rows), np.int32(units[:rows]))))

    def assert_clipped(found, by_unit):
        factors = clip_norm / np.maximum(np.linalg.norm(by_unit, axis=1), clip_norm)
        np.testing.assert_allclose(found, factors @ by_unit, atol=1e-4 * clip_norm)

    if name in RULED:  # A rule has other code for rows that are no users'.
        assert_clipped(flat(function(take_batch(table, np.arange(ROWS)))), by_row)
    for units in (np.arange(ROWS), np.arange(ROWS) // 3):
        assert_clipped(total(units), np.stack([by_row[units == u].sum(0) for u in set(units)]))
    others = total(units, ROWS - 3)
    assert np.linalg.norm(total(units) - others) <= clip_norm * (1 + 1e-4)
    if name != "convolution":  # TensorFlow's own op fails on an empty batch.
        assert not total(units, 0).any()
    if name in MIDDLES and name not in ("gather", "table"):  # Whose comparison would hide the NaN.
        table.sensitive[-1, 0] = np.nan
        np.testing.assert_allclose(total(units), others, atol=1e-5 * clip_norm)


def time_major(x, w):
    return tf.transpose(tf.transpose(x, (1, 0, 2)) @ w, (1, 0, 2))


def stacked_fields(x, b):
    return tf.add_n(tf.split(tf.concat(tf.unstack(x, axis=1), 0) + b, 3))


@pytest.mark.parametrize(("function", "shape"), [(time_major, (4, 4)), (stacked_fields, (4,))])
def test_rows_that_are_not_on_the_first_axis_are_refused(keras, function, shape):
    with pytest.raises(dpads.InputError, match="first axis"):
        require_separate_rows(
            own_model(keras, lambda k, x: own(k, function, shape)(x)), SCHEMA, "fast"
        )


def test_rows_that_meet_only_where_a_value_is_missing_are_refused(keras):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    filled = own(keras, lambda x: tf.where(x > 0, x, tf.reduce_mean(x, 0)))(
        keras.layers.Concatenate()(inputs)
    )
    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        require_separate_rows(keras.Model(inputs, keras.layers.Dense(1)(filled)), SCHEMA, "fast")
