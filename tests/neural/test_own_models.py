"""A user's own Keras model: its inputs, outputs, losses and classes."""

import json
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.models.logits import value_range
from dpads.neural.batches import take_batch
from dpads.neural.graph_cache import GraphCache
from dpads.neural.own_model import own_digest
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import Statement
from tests.helpers import SCHEMA, flat, labelled_schema, make_labelled_frame

layers = keras.layers
FRAME = make_labelled_frame(600)
TABLE = read_table(FRAME, SCHEMA)
AGE, PRICE = TABLE.sensitive[:, :1], TABLE.public[:, :1]


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def sigmoid(hidden, **options):
    return layers.Dense(1, "sigmoid", **options)(hidden)


def on_numbers(head, schema=SCHEMA):
    inputs = [keras.Input((width,)) for width in schema.widths]
    return keras.Model(inputs, head(layers.Concatenate()([side[:, :1] for side in inputs])))


def fit(model, schema=SCHEMA, calibrate=None, **options):
    trainer = dpads.DPSGD(model, 8.0, calibrate=calibrate, schema=schema, seed=0, epochs=1)
    return trainer.fit(FRAME, verbose=False, unit="row", **options)


class Cross(layers.Layer):
    def __init__(self, l2, **kwargs):
        super().__init__(**kwargs)
        self.l2 = l2

    def build(self, shape):
        penalty = keras.regularizers.L2(self.l2)
        self.kernel = self.add_weight("kernel", (shape[-1], shape[-1]), regularizer=penalty)
        self.bias = self.add_weight("bias", shape[-1:], initializer="zeros")

    def call(self, x):
        return x * (x @ self.kernel + self.bias) + x

    def get_config(self):
        return {**super().get_config(), "l2": self.l2}


@pytest.mark.slow
def test_the_default_method_trains_own_layers_and_their_classes_load_the_run(cli, tmp_path):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    sides = zip((SCHEMA.public, SCHEMA.sensitive), inputs, strict=True)
    hidden = layers.Concatenate()([dpads.Tower(c, 4, 32, gain=8)(x) for c, x in sides])
    hidden = layers.Dropout(0.1)(layers.LayerNormalization()(Cross(1e-4)(hidden)))
    frame, model = make_labelled_frame(5000), keras.Model(inputs, sigmoid(hidden))
    trainer = dpads.HybridPlus(model, 8, schema=SCHEMA, seed=0, epochs=8)
    run = trainer.fit(frame, FRAME, out=tmp_path / "run", unit="row")
    assert run.metrics["auc"] > 0.75
    with pytest.raises(dpads.InputError, match=r'custom_objects=."Cross": Cross.'):
        dpads.load(tmp_path / "run")
    loaded = dpads.load(tmp_path / "run", custom_objects={"Cross": Cross})
    assert loaded.evaluate(FRAME) == run.metrics
    assert cli("verify", tmp_path / "run", "--json")["verified"]


@pytest.mark.parametrize(
    "head",
    [
        lambda x: layers.Multiply()([sigmoid(x), sigmoid(x)]),
        lambda x: 1 - (1 - sigmoid(x)) * (1 - sigmoid(x)),
        lambda x: layers.Average()([sigmoid(x), sigmoid(x)]),
        lambda x: tf.clip_by_value(sigmoid(x), 1e-7, 1 - 1e-7),
        lambda x: layers.Dense(2, "softmax")(x)[:, 1:],
    ],
    ids=["product", "either", "average", "clipped", "softmax"],
)
def test_a_probability_is_not_taken_for_a_logit(head):
    predicted = fit(model := on_numbers(head)).predict(FRAME)
    np.testing.assert_allclose(predicted, model([TABLE.public, TABLE.sensitive])[:, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (lambda p, x: p**2.5, (0, 1)),
        (lambda p, x: tf.sqrt(p * tf.square(p)), (0, 1)),
        (lambda p, x: tf.where(x > 0, p, 1 - p), (0, 1)),
        (lambda p, x: layers.Dot(1)([p[:, :1], p[:, 1:2]]), (0, 1)),
        (lambda p, x: tf.add_n([p, p]) / 2, (0, 1)),
        (lambda p, x: layers.Dot(1)([p, p]), (0, np.inf)),
        (lambda p, x: layers.Dot(1)([p, x]), (-np.inf, np.inf)),
        (lambda p, x: tf.where(p > 0.5, p, x), (-np.inf, np.inf)),
    ],
)
def test_what_is_made_of_probabilities_has_a_known_range(combine, expected):
    function = tf.function(lambda x: combine(tf.sigmoid(x), x), autograph=False)
    (output,) = function.get_concrete_function(tf.TensorSpec((None, 3))).outputs
    low, high = value_range(output)
    assert (low, high if high <= 1 else np.inf) == expected


@pytest.mark.parametrize("form", ["dict", "swapped list", "columns", "dict of columns"])
def test_inputs_are_matched_by_name(form):
    names, given = ("sensitive", "public"), (TABLE.sensitive, TABLE.public)
    if form == "dict":
        names = ("private", "public")
    elif "columns" in form:
        names, given = ("age", "price"), (AGE, PRICE)
    inputs = [keras.Input(x.shape[1:], name=name) for name, x in zip(names, given, strict=True)]
    output = sigmoid(layers.Concatenate()([side[:, :1] for side in inputs]))
    pack = (lambda parts: dict(zip(names, parts, strict=True))) if "dict" in form else list
    model = keras.Model(pack(inputs), output)
    np.testing.assert_allclose(fit(model).predict(FRAME), model(pack(given))[:, 0], atol=1e-5)


def test_outputs_are_matched_by_name():
    schema = labelled_schema("spend", "click")
    model = on_numbers(lambda x: {"click": sigmoid(x), "spend": layers.Dense(1)(x)}, schema)
    trainer = dpads.HybridPlus(model, 8.0, schema=schema, seed=0, epochs=1, wide_share=0)
    predicted, table = trainer.fit(FRAME, unit="row").predict(FRAME), read_table(FRAME, schema)
    outputs = model([table.public, table.sensitive])
    np.testing.assert_allclose(predicted.click, outputs["click"][:, 0], atol=1e-5)
    np.testing.assert_allclose(predicted.spend, 50 * tf.sigmoid(outputs["spend"])[:, 0], rtol=1e-4)


def compiled(loss):
    model = on_numbers(lambda x: sigmoid(x, kernel_initializer="zeros"))
    model.compile("adam", loss)
    return model


def test_a_compiled_loss_is_used_with_its_own_noise_and_the_optimizer_is_not(caplog, monkeypatch):
    keys, noise = set(), SgdPlan.noise
    monkeypatch.setattr(SgdPlan, "noise", lambda p, k, *a: keys.add(k.secret) or noise(p, k, *a))
    wary = keras.losses.BinaryFocalCrossentropy(True, alpha=0.02)
    losses = (None, "binary_crossentropy", wary)
    plain, same, low = (fit(compiled(loss), calibrate=False).predict(FRAME) for loss in losses)
    np.testing.assert_array_equal(plain, same)
    assert low.mean() < plain.mean() - 0.1
    assert len(keys) == 2
    assert "compiled with is not used" in caplog.text


@pytest.mark.parametrize(
    "loss", [keras.losses.CosineSimilarity(axis=0), lambda y, p: tf.reduce_mean(y - p) ** 2]
)
def test_no_compiled_loss_can_mix_rows(loss):
    (model := on_numbers(sigmoid)).compile(loss=loss)
    losses = tf.function(GraphCache(model, SCHEMA).losses)
    whole, part, none = (losses(take_batch(TABLE, np.arange(rows))) for rows in (40, 7, 0))
    np.testing.assert_allclose(whole[:7], part, rtol=1e-5)
    assert none.shape == (0,)


def test_a_regularizers_place_and_an_inputs_name_are_part_of_a_runs_identity():
    """Or a seed would add one noise to other sums, and a resume would take another model."""

    def digest(names, penalties):
        inputs = [keras.Input((1,), name=name) for name in names]
        parts = [
            layers.Dense(1, kernel_regularizer=p)(x) for p, x in zip(penalties, inputs, strict=True)
        ]
        model = keras.Model(inputs, parts[0] - parts[1])
        scorer = GraphCache(model, SCHEMA).scorer(True).function.get_concrete_function()
        return own_digest(model, SCHEMA, scorer)

    names, penalties = ("age", "price"), ("l2", None)
    assert digest(names, penalties) == digest(names, penalties)
    assert digest(names[::-1], penalties) != digest(names, penalties)
    assert digest(names, penalties[::-1]) != digest(names, penalties)


def test_dropout_by_position_and_a_wrapped_table_train():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.TimeDistributed(layers.Embedding(5, 2))
            self.dropout, self.head = layers.Dropout(0.5), layers.Dense(1)

        def call(self, inputs, training=None):
            rows = self.table(inputs[0][:, 2:, None] % 5)
            return self.head(self.dropout(tf.reshape(rows, (-1, 8)), training))

    assert np.ptp(fit(Own()).predict(FRAME)) > 0


@pytest.mark.parametrize("private", [False, True])
def test_regularizers_and_weight_decay_give_keras_own_steps(private, monkeypatch):
    """With full batches, no noise and no clipping, against `model.fit`."""
    monkeypatch.setattr(Key, "normal", lambda _, size, stddev: np.zeros(size, np.float32))

    def make(extra):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        table = layers.Embedding(9, 2, embeddings_regularizer=keras.regularizers.L2(0.2 + extra))
        hidden = table(tf.math.floormod(inputs[0][:, 1], 9))
        return keras.Model(
            inputs, sigmoid(hidden, kernel_regularizer=keras.regularizers.L1L2(0.05, extra))
        )

    ours, theirs = make(0.0), make(0.15)
    options = {"epochs": 5, "batch_size": 600, "learning_rate": 0.3, "weight_decay": 0.3}
    as_in_the_paper = partial(dpads.DPSGD, epsilon=50, clip_norm=9, calibrate=False)
    trainer = as_in_the_paper if private else dpads.NonPrivate
    trainer(ours, schema=SCHEMA, **options).fit(FRAME, verbose=False, unit="row")
    rate = keras.optimizers.schedules.CosineDecay(0.3, 5)
    theirs.compile(keras.optimizers.legacy.SGD(rate, 0.9), "binary_crossentropy")
    theirs.fit([TABLE.public, TABLE.sensitive], TABLE.labels, 600, epochs=5, verbose=0)
    np.testing.assert_allclose(flat(ours.get_weights()), flat(theirs.get_weights()), atol=2e-4)


def table_too_small():
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    sites = layers.Embedding(100, 4, name="site_table")(inputs[0][:, 1])
    return keras.Model(inputs, sigmoid(sites))


def with_inputs(**types):
    inputs = {name: keras.Input((1,), dtype=dtype) for name, dtype in types.items()}
    return keras.Model(inputs, sigmoid(inputs["price"]))


def masked_mean():
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    words = layers.Embedding(50, 4, mask_zero=True)(tf.math.floormod(inputs[0][:, 2:], 50))
    return keras.Model(inputs, sigmoid(layers.GlobalAveragePooling1D()(words)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: on_numbers(layers.Dense(1, "softplus")), "never negative"),
        (lambda: on_numbers(layers.Dense(2)), "of which the schema has 1"),
        (lambda: on_numbers(layers.Dense(1, dtype="mixed_float16")), "mixed precision"),
        (lambda: on_numbers(layers.Dense(1, dtype="float64")), "kernel:0 is float64"),
        (table_too_small, "(?s)too small.*site_table"),
        (lambda: with_inputs(price="float32", age="string"), "age takes strings.*numeric"),
        (lambda: with_inputs(price="float32", colour="float32"), "inputs are colour, price"),
        (masked_mean, "masked mean of an empty list"),
    ],
)
def test_a_model_that_cannot_work_is_told_why(make, message):
    with pytest.raises(dpads.InputError, match=message):
        fit(make()).predict(FRAME)


def test_a_checkpoint_that_keras_cannot_write_is_refused_before_training(tmp_path):
    callback = keras.callbacks.ModelCheckpoint(f"{tmp_path}/model.h5")
    with pytest.raises(dpads.InputError, match="HDF5"):
        fit(dpads.FactorizationMachine(SCHEMA), callbacks=[callback])


def test_a_release_that_was_trained_with_a_product_as_its_logit_still_predicts_so(tmp_path):
    model = on_numbers(lambda hidden: layers.Multiply()([sigmoid(hidden), sigmoid(hidden)]))
    dpads.Run(model, SCHEMA, Statement.not_private(), {}).save(tmp_path / "run")
    product = np.ravel(model([TABLE.public, TABLE.sensitive]))
    np.testing.assert_allclose(dpads.load(tmp_path / "run").predict(FRAME), product, atol=1e-5)
    manifest = json.loads((path := tmp_path / "run/release/release.json").read_text())
    path.write_text(json.dumps({**manifest, "settings": {}, "format_version": 1}))
    dpads.load(tmp_path / "run").save(tmp_path / "copy")
    predicted = dpads.load(tmp_path / "copy").predict(FRAME)
    np.testing.assert_allclose(predicted, tf.sigmoid(product), atol=1e-5)
