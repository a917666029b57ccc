"""A user's model gets the raw columns that it asks for, in training, in `predict` and exported."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, strategies as st

import dpads
from dpads import Column
from dpads.audit.verify import verify
from dpads.data.ads.reader import read_table
from dpads.data.column import ModelInput
from dpads.models.inputs import model_inputs
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.privacy.plans import SgdPlan
from dpads.serving.encoding import Encoder, cells_of_vectors
from tests.own_layers import own

# Later Pythons, which have both versions of Keras, count these among their quick tests.
pytestmark = [pytest.mark.slow] * (sys.version_info < (3, 12))

SCHEMA = dpads.Schema(
    (
        Column("y", "label"),
        Column("site", "categorical", "public"),
        Column("price", "numeric", "public"),
        Column("ad", "categorical"),
        Column("age", "numeric"),
        Column("seen", "tokens", max_tokens=3),
    )
)
SITES = ["True", "café", "007", "a b", "https://example.com/" + "long/" * 12]
ADS = [-5, 3, 2**24 + 1, 2**62 + 1]


def make_log(rows=600):
    rng = np.random.default_rng(0)
    site, ad = rng.integers(0, len(SITES), rows), rng.integers(0, len(ADS), rows)
    age = rng.integers(10, 70, rows)
    chance = 1 / (1 + np.exp(3 - 2 * (site % 2) - 2 * (ad % 2) - 2 * (age > 30)))
    return pd.DataFrame(
        {
            "y": (rng.random(rows) < chance).astype(int),
            "site": np.take(SITES, site),
            "price": rng.normal(0, 100, rows).astype(np.float32),
            "ad": np.take(ADS, ad),
            "age": age,
            "seen": [" ".join(rng.choice(list("abc"), rng.integers(0, 4))) for _ in range(rows)],
        }
    )


LOG = make_log()
RAW = {
    "site": tf.constant(list(LOG.site)),
    "price": tf.constant(LOG.price),
    "ad": tf.constant(LOG.ad),
    "age": tf.constant(LOG.age, tf.float32),
    "seen": tf.constant([[*words.split(), "", "", ""][:3] for words in LOG.seen]),
}


def dict_model(keras):
    layers = keras.layers

    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.sites = layers.StringLookup(vocabulary=SITES, output_mode="one_hot")
            self.ads = layers.IntegerLookup(vocabulary=ADS)
            self.ad_table = layers.Embedding(5, 2)
            self.ages = layers.Discretization([18, 30.5, 50], output_mode="one_hot")
            self.prices = layers.Normalization(axis=None, mean=0.0, variance=1e4)
            self.words = layers.Hashing(32, mask_value="", salt=7)
            self.word_table = layers.Embedding(32, 2)
            self.head = layers.Dense(1, "sigmoid")

        def call(self, x):
            words = tf.reduce_sum(self.word_table(self.words(x["seen"])), 1)
            parts = [self.sites(x["site"]), self.ages(x["age"]), self.prices(x["price"])[:, None]]
            parts += [self.ad_table(self.ads(x["ad"])), words]
            return self.head(tf.concat([tf.cast(part, tf.float32) for part in parts], 1))

    return Ranker()


def inputs_of(keras):
    return {
        name: keras.Input(x.shape[1:], name=name, dtype=x.dtype.name) for name, x in RAW.items()
    }


def model_with(keras, hidden):
    inputs = inputs_of(keras)
    parts = [*tf.nest.flatten(hidden(keras.layers, inputs)), inputs["price"]]
    flat = own(keras, lambda x: tf.concat([as_floats(part) for part in x], 1))(parts)
    used = own(keras, lambda x: x[0] / 100)([flat, *inputs.values()])
    return keras.Model(inputs, keras.layers.Dense(1)(used))


def as_floats(tensor):
    return tf.reshape(tf.cast(tensor, tf.float32), (-1, tensor.shape[1:].num_elements()))


def fit(model, log=LOG, schema=SCHEMA, **options):
    return dpads.DPSGD(model, 8.0, schema=schema, epochs=1).fit(log, verbose=False, **options)


def served(run, path, log=LOG):
    run.export(path)
    texts = {name: tf.constant(log[name].astype(str).tolist()) for name in ("site", "ad", "seen")}
    numbers = {name: tf.constant(log[name], tf.float32) for name in ("price", "age")}
    signature = tf.saved_model.load(path).signatures["serving_default"]
    return signature(**texts, **numbers)["probability"]


def test_a_subclassed_model_gets_a_dict_of_raw_columns_and_keeps_lazy_noise(
    keras, tmp_path, monkeypatch
):
    lazy, steps = [], DpSgdPhase.steps
    monkeypatch.setattr(
        DpSgdPhase, "steps", lambda own, *a: lazy.append(len(own.step.tables)) or steps(own, *a)
    )
    model = dict_model(keras)
    run = dpads.DPSGD(model, 8.0, schema=SCHEMA, seed=0).fit(LOG, LOG, verbose=False)
    forms = {each.name: each.form for each in run.schema.inputs}
    assert forms == dict(site="text", price="number", ad="integer", age="number", seen="text")  # noqa: C408
    assert lazy == [2]
    assert run.metrics["auc"] > 0.75
    predicted = run.predict(LOG)
    np.testing.assert_allclose(predicted, model(RAW)[:, 0], atol=1e-5)
    np.testing.assert_allclose(served(run, tmp_path / "served"), predicted, atol=1e-5)
    run.save(tmp_path / "run")
    np.testing.assert_array_equal(
        dpads.load(tmp_path / "run", dict_model(keras)).predict(LOG), predicted
    )
    with pytest.raises(dpads.InputError, match="takes site raw"):
        run.export(tmp_path / "lite", "tflite")


def adapted(layer, column):
    layer.adapt(RAW[column])
    return layer


def test_what_is_adapted_to_public_columns_is_released_with_the_model(keras, tmp_path):
    def hidden(layers, x, rows=LOG):
        sites = layers.StringLookup(output_mode="one_hot")
        sites.adapt(list(rows.site))
        prices = layers.Normalization(axis=None)
        prices.adapt(rows.price.to_numpy())
        bins = layers.Discretization(num_bins=4)
        bins.adapt(rows.price.to_numpy())
        return [sites(x["site"]), prices(x["price"]), bins(x["price"])]

    inputs = inputs_of(keras)
    inputs = {name: inputs[name] for name in ("site", "price")}

    def make(rows):
        sites, *numbers = hidden(keras.layers, inputs, rows)
        columns = [keras.layers.Reshape((1,))(keras.layers.Rescaling(1.0)(x)) for x in numbers]
        joined = keras.layers.Concatenate()([keras.layers.Rescaling(1.0)(sites), *columns])
        return keras.Model(inputs, keras.layers.Dense(1)(joined))

    run = dpads.HybridPlus(make(LOG), 8.0, schema=SCHEMA).fit(LOG, out=tmp_path / "run")
    predicted = run.predict(LOG)
    np.testing.assert_allclose(dpads.load(tmp_path / "run").predict(LOG), predicted, atol=1e-6)
    assert not any(verify(tmp_path / "run").values())
    others = dpads.load(tmp_path / "run", make(LOG[:40]))
    np.testing.assert_allclose(others.predict(LOG), predicted, atol=1e-6)
    later = dpads.HybridPlus(None, 1.0, schema=SCHEMA).fit(LOG, init_from=tmp_path / "run")
    assert later.schema.inputs == run.schema.inputs


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (lambda k, x: adapted(k.IntegerLookup(), "ad")(x["ad"]), "reads ad.*Use Hashing"),
        (lambda k, x: adapted(k.StringLookup(), "seen")(x["seen"]), "reads seen.*Use Hashing"),
        (lambda k, x: adapted(k.Normalization(axis=None), "age")(x["age"]), "reads age.*log1p"),
        (lambda k, x: adapted(k.Discretization(num_bins=3), "age")(x["age"]), "reads age.*log1p"),
        (
            lambda k, x: adapted(k.Normalization(axis=None), "age")(x["price"] + x["age"]),
            "reads age",
        ),
    ],
)
def test_what_is_adapted_to_a_sensitive_column_is_refused(keras, hidden, message):
    """Privacy rule 7."""
    with pytest.raises(dpads.InputError, match=f"adapted to data and {message}.*privately"):
        fit(model_with(keras, hidden))


def test_an_adapted_layer_is_found_in_a_lambda_and_after_a_reload(keras, tmp_path):
    def hidden(layers, x):
        lookup = adapted(layers.IntegerLookup(), "ad")
        return layers.Lambda(lambda ids: lookup(ids), output_shape=())(x["ad"])

    ad = keras.Input((1,), name="ad", dtype="int64")
    ads = adapted(keras.layers.IntegerLookup(output_mode="multi_hot"), "ad")(ad)
    keras.Model(ad, keras.layers.Dense(1)(ads)).save(tmp_path / "model.keras")
    for model in (model_with(keras, hidden), keras.models.load_model(tmp_path / "model.keras")):
        with pytest.raises(dpads.InputError, match="adapted to data and reads ad"):
            fit(model)


def own_table(keras, words):
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(words, [1] * len(words)), 0
    )
    return own(keras, table.lookup)


@pytest.mark.parametrize(
    "known",
    [
        lambda keras, x: keras.layers.StringLookup(vocabulary=SITES)(x["site"]),
        lambda keras, x: own_table(keras, SITES)(x["site"]),
        lambda keras, x: own(keras, lambda ids: ids // 10)(x["ad"]),
    ],
)
def test_rows_that_meet_behind_a_vocabulary_are_refused(keras, known):
    """Made-up words would all be unknown, and so look alike."""

    def rank(x):
        is_known = tf.cast(x > 0, tf.float32)[:, None]
        return is_known * tf.reduce_sum(is_known)

    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        fit(model_with(keras, lambda _, x: own(keras, rank)(known(keras, x))))


def test_a_model_that_keeps_what_it_sees_is_refused_before_it_sees_a_row(keras):
    def keep(x, largest):
        largest.assign(tf.maximum(largest, tf.reduce_max(x)))
        return x

    keeper = own(keras, keep, (), trainable=False)
    with pytest.raises(dpads.InputError, match="updates weights"):
        fit(model_with(keras, lambda _, x: keeper(x["age"])), LOG.assign(age=12345))
    assert keeper.get_weights()[0] < 100


@pytest.mark.slow
def test_under_one_seed_other_words_or_another_constraint_get_other_noise(keras, monkeypatch):
    """Privacy rule 8."""
    keys, noise = set(), SgdPlan.noise
    monkeypatch.setattr(SgdPlan, "noise", lambda p, k, *a: keys.add(k.secret) or noise(p, k, *a))
    counts = []
    for words, norm in [(SITES[:2], 1), (SITES[:2], 1), (SITES[2:4], 1), (SITES[:2], 2)]:
        keras.utils.set_random_seed(0)
        site = keras.Input((1,), name="site", dtype="string")
        head = keras.layers.Dense(1, kernel_constraint=keras.constraints.MaxNorm(norm))
        model = keras.Model(site, head(own(keras, as_floats)(own_table(keras, words)(site))))
        dpads.DPSGD(model, 8.0, schema=SCHEMA, epochs=1, seed=0).fit(LOG, verbose=False)
        counts.append(len(keys))
    assert counts == [1, 1, 2, 3]


def test_a_hidden_column_is_hidden_in_its_raw_form_too(keras):
    """The label phase reads no sensitive value, and a run by user no user's id."""
    schema = replace(
        SCHEMA, columns=(*SCHEMA.columns[:3], Column("ad", "user"), *SCHEMA.columns[4:])
    )
    log = LOG.assign(ad=np.arange(len(LOG)))
    other = log.assign(ad=ADS[1], age=99)
    run = dpads.LabelDP(dict_model(keras), 8.0, schema=schema, seed=0).fit(log, unit="row")
    np.testing.assert_array_equal(run.predict(log), run.predict(other))
    run = fit(dict_model(keras), log, schema)
    with_ids = (read_table(each, run.schema) for each in (log, log.assign(ad=ADS[1])))
    np.testing.assert_array_equal(*map(run._scorer(public_only=False), with_ids))
    assert not np.array_equal(run.predict(log), run.predict(other))


@pytest.mark.parametrize(
    ("hidden", "log", "message"),
    [
        (lambda k, x: k.Embedding(9, 2)(x["ad"]), LOG.assign(ad=9), "cannot take a value.*9"),
        (
            lambda k, x: adapted(k.StringLookup(output_mode="tf_idf"), "site")(x["site"][:, None]),
            LOG,
            "idf_weights=",
        ),
        (lambda k, x: [], LOG.assign(ad="x"), "row 1, column ad: 'x' is no integer"),
        (lambda k, x: [], LOG.assign(ad=str(2**63)), "no integer of 64 bits"),
        (
            lambda k, x: k.StringLookup(vocabulary=SITES, num_oov_indices=0)(x["site"]),
            LOG,
            "also where they are missing",
        ),
        (
            lambda k, x: k.Lambda(tf.strings.length, output_shape=(), dtype="int32")(x["site"]),
            LOG,
            "reads the text of site.*max_bytes",
        ),
    ],
)
def test_a_value_that_the_model_cannot_take_is_refused_before_anything_is_spent(
    keras, hidden, log, message, tmp_path
):
    budget = dpads.Budget.create(tmp_path / "budget", 10.0, 1e-5)
    with pytest.raises(dpads.InputError, match=f"(?s){message}"):
        fit(model_with(keras, hidden), log, budget=budget)
    assert budget.spent == 0


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (lambda k, x: k.IntegerLookup(vocabulary=[1, 2], name="it")(x[:, 0]), "lookup vocabulary"),
        (
            lambda k, x: k.Lambda(lambda x: tf.one_hot(tf.cast(x[:, 0], "int32"), 3), name="it")(x),
            "modulo",
        ),
        (lambda k, x: k.Discretization([18, 30, 50], name="it")(x), "constants for raw numbers"),
        (lambda k, x: k.Normalization(mean=40, variance=99, name="it")(x[:, 1:2]), "Rescaling"),
    ],
)
def test_a_layer_for_raw_values_is_refused_on_an_encoded_matrix(keras, hidden, message):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    flat = own(keras, lambda x: as_floats(x[0]))([hidden(keras.layers, inputs[1]), inputs[0]])
    with pytest.raises(dpads.InputError, match=f"The layer it .*{message}"):
        fit(keras.Model(inputs, keras.layers.Dense(1)(flat)))


def test_an_input_that_a_tower_reads_stays_encoded_and_a_float_id_is_raw_where_it_is_looked_up(
    keras,
):
    layers = keras.layers
    price, ad = keras.Input((1,), name="price"), keras.Input((), name="ad")
    age, public = keras.Input((1,), name="age"), keras.Input((2,), name="public")
    ads = layers.Embedding(3, 2)(layers.IntegerLookup(vocabulary=ADS[:2])(ad))
    towers = [dpads.Tower([SCHEMA.named("price")])(price), dpads.Tower(SCHEMA.public)(public)]
    model = keras.Model(
        [price, ad, age, public], layers.Dense(1)(layers.Concatenate()([ads, age, *towers]))
    )
    forms = [each.form for each in dpads.DPSGD(model, 1.0, schema=SCHEMA).schema.inputs]
    assert forms == ["encoded", "integer", "number", "encoded"]


def round_trip(form, values, max_bytes=0):
    """What a model gets for these cells: from the reader, and from an export."""
    inputs = (ModelInput("ad", form, True, max_bytes),)
    schema = replace(SCHEMA, inputs=inputs, strict=False)
    table = read_table(LOG[: len(values)].assign(ad=values), schema)
    cells = cells_of_vectors({SCHEMA.named("ad"): tf.constant(values)}, schema)
    subclassed = object()
    sides = ((table.public, table.sensitive), ENCODERS.setdefault(inputs, Encoder(schema))(cells))
    return [model_inputs(subclassed, schema, *own)["ad"].numpy().tolist() for own in sides]


ENCODERS = {}


@given(st.lists(st.text("aZ9é語😀/ ", max_size=6).map("x{}x".format), min_size=1, max_size=9))
def test_strings_arrive_as_written_and_long_ones_stay_apart(texts):
    read, exported = round_trip("text", [*texts, "", " y "], max_bytes=10)
    assert read == exported
    assert read[-2:] == [b"", b"y"]
    assert len(set(read[:-2])) == len(set(texts))
    for text, found in zip(map(str.encode, texts), read, strict=False):
        assert found == text if len(text) <= 10 else found.startswith(text[:10] + b"#")


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=9))
def test_integers_arrive_whole(numbers):
    assert round_trip("integer", [*map(str, numbers), "", "7.0"]) == [[*numbers, 0, 7]] * 2


def test_a_store_serves_a_model_if_it_was_prepared_for_it(keras, tmp_path):
    trainer = dpads.LabelDP(dict_model(keras), 8.0, schema=SCHEMA)
    dpads.prepare(LOG, tmp_path / "plain", SCHEMA)
    dpads.prepare(LOG, tmp_path / "raw", trainer.schema)
    with pytest.raises(dpads.InputError, match=r"schema=trainer\.schema"):
        trainer.fit(tmp_path / "plain")
    run = trainer.fit(tmp_path / "raw")
    np.testing.assert_array_equal(run.predict(tmp_path / "raw"), run.predict(LOG))
