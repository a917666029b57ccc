"""The default method's predictions, on synthetic logs whose true probabilities are known."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import dpads
from dpads import Column, federated as fed
from dpads.data.ads.reader import read_table
from dpads.linear.model import slots_of

SCHEMA = dpads.Schema(
    (
        Column("y", "label"),
        Column("item", "categorical", "public"),
        Column("words", "tokens", "public", max_tokens=3),
        Column("share", "numeric", "public"),
        Column("age", "numeric"),
        Column("user", "user"),
    )
)


def make_log(rows, seed=0, base=-1.0, drift=0.0):
    """A narrow number, a sharp age, skewed ids and an interaction. `truth` is the probability."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.6, (2, 4000))
    item, user = np.minimum(rng.zipf(1.3, rows), 3999), rng.integers(0, max(rows // 4, 1), rows)
    share, age = rng.random(rows), rng.integers(18, 70, rows)
    logits = base + effects[0, item] + drift * effects[1, item] + np.sin(9 * share)
    logits += 1.0 * ((age > 33) & (age < 40)) + 1.5 * ((share > 0.5) & (age > 50))
    truth = special.expit(logits)
    words = [" ".join(["a", "b", "a"][: n % 4]) for n in item]
    columns = {"item": item, "words": words, "share": share, "age": age, "user": user}
    return pd.DataFrame({"y": (rng.random(rows) < truth).astype(int), **columns, "truth": truth})


def fit(log, epsilon=1.0, options=None, **settings):
    """The model of `dpads train`: a linear one, unless the settings are for towers."""
    trainer = dpads.HybridPlus(None, epsilon, seed=0, schema=SCHEMA, **settings)
    return trainer.fit(log, verbose=False, **options or {"unit": "row"})


def kept(run, log):
    """The share of the true probabilities' gain in expected log loss over a constant."""

    def loss(p):
        return -np.mean(log.truth * np.log(p) + (1 - log.truth) * np.log(1 - p))

    constant = loss(log.truth.mean())
    return (constant - loss(run.predict(log))) / (constant - loss(log.truth))


TRAIN, TEST = make_log(40_000), make_log(20_000, seed=1)


@pytest.fixture(scope="module")
def run():
    return fit(TRAIN)


@pytest.mark.slow
def test_the_default_gives_true_probabilities_and_beats_the_towers_alone(run):
    metrics = run.evaluate(TEST)
    assert metrics["calibration_slope"] == pytest.approx(1, abs=0.1)
    assert metrics["calibration"] == pytest.approx(1, abs=0.05)
    assert kept(run, TEST) > max(0.75, kept(fit(TRAIN, wide_share=0, epochs=5), TEST) + 0.05)


def test_the_mean_of_a_rare_label_is_right():
    test, run = make_log(20_000, 1, base=-6.3), fit(make_log(80_000, base=-6.3))
    assert run.predict(test).mean() / test.truth.mean() == pytest.approx(1, abs=0.2)
    assert kept(run, test) > 0


@pytest.mark.parametrize("options", [{"max_rows_per_user": 4}, {"holdout": "user:0.3"}], ids=str)
def test_whole_users_and_masked_rows_get_the_same_method(options):
    assert kept(fit(TRAIN, 4.0, options), TEST) > 0.75


def test_a_prediction_adds_up_the_tables(run):
    (tables,), table = run.model.heads, read_table(TEST[:500].assign(item=range(500)), SCHEMA)
    assert tables.crosses
    by_column = [slots_of(table, SCHEMA, number) for number in range(len(tables.columns))]
    cells = [own.cells(slots) for own, slots in zip(tables.columns, by_column, strict=True)]
    terms = {}
    for number, (column, slots) in enumerate(zip(SCHEMA.features, by_column, strict=True)):
        present = slots > 0 if column.kind == "tokens" else np.ones(slots.shape)
        total = (tables.columns[number].weights[cells[number]] * present).sum(1)
        terms[(number, None),] = total / np.sqrt(np.maximum(present.sum(1), 1))
    for cross in tables.crosses:
        groups = (tables.columns[n].groups[view, cells[n][:, 0]] for n, view in cross.parts)
        terms[cross.parts] = cross.weights[tuple(groups)]
    public = sum(term for parts, term in terms.items() if max(n for n, _ in parts) < 3)
    for public_only, logits in ((False, sum(terms.values())), (True, public)):
        found = run.predict(TEST[:500].assign(item=range(500)), public_only)
        np.testing.assert_allclose(found, special.expit(tables.intercept + logits), atol=1e-5)


def test_a_release_and_both_exports_predict_alike(run, tmp_path):
    rows, expected = TEST[:300], run.predict(TEST[:300])
    run.save(tmp_path / "run")
    np.testing.assert_array_equal(dpads.load(tmp_path / "run").predict(rows), expected)
    in_keras = dpads.load(tmp_path / "run", dpads.TwoTowerMLP(SCHEMA, buckets=16))
    for public_only in (False, True):
        found, own = (each.predict(rows, public_only) for each in (in_keras, run))
        np.testing.assert_allclose(found, own, atol=1e-6)
    run.export(tmp_path / "saved")
    served = tf.saved_model.load(str(tmp_path / "saved")).signatures["serving_default"]
    inputs = {name: tf.constant(rows[name].astype(str)) for name in ("item", "words", "user")}
    inputs |= {name: tf.constant(rows[name], tf.float32) for name in ("share", "age")}
    np.testing.assert_allclose(served(**inputs)["probability"], expected, atol=1e-5)
    run.export(tmp_path / "model.tflite", "tflite")
    table, lite = read_table(rows, SCHEMA), tf.lite.Interpreter(str(tmp_path / "model.tflite"))
    (found,) = lite.get_signature_runner()(public=table.public, sensitive=table.sensitive).values()
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_retraining_keeps_what_was_learned_follows_a_drift_and_keeps_its_crosses(run):
    week, test = make_log(8000, 2, drift=0.7), make_log(20_000, 3, drift=0.7)
    child = fit(week, options={"init_from": run, "init_data": "disjoint"})
    assert kept(child, test) > max(kept(run, test), kept(fit(week), test)) + 0.01
    crosses = [[cross.parts for cross in each.model.heads[0].crosses] for each in (run, child)]
    assert crosses[0] == crosses[1][: len(crosses[0])]
    assert len(crosses[1]) <= run.model.crosses


@pytest.mark.parametrize(
    "make",
    [
        partial(dpads.HybridPlus, epsilon=4.0, epochs=1),
        partial(dpads.DPSGD, epsilon=4.0, epochs=1),
        partial(dpads.NonPrivate, epochs=1),
    ],
    ids=["hybrid-plus", "dp-sgd", "non-private"],
)
@pytest.mark.slow
def test_a_child_trains_the_towers_that_its_parent_left_out(run, make):
    trainer = make(dpads.TwoTowerMLP(SCHEMA), seed=0)
    child = trainer.fit(make_log(8000, 2), init_from=run, init_data="disjoint", verbose=False)
    assert child.model.sensitive_tower(np.ones((1, 2), "f")).numpy().any()  # It starts at zero.
    assert child.model.wide.tower_factor > 0
    assert kept(child, TEST) > kept(run, TEST) - 0.15


@pytest.mark.slow
def test_keras_and_federated_training_reach_the_towers_too(run, tmp_path):
    run.save(tmp_path / "run")
    table, model = (
        read_table(TRAIN[:256], SCHEMA),
        dpads.load(tmp_path / "run", dpads.TwoTowerMLP(SCHEMA, buckets=16)).model,
    )
    model.compile("sgd", "binary_crossentropy")
    model.fit([table.public, table.sensitive], table.labels, verbose=0)
    settings = fed.FederatedSettings(rounds=1, clients_per_round=4, noise_multiplier=1e-3)
    child = fed.FederatedTrainer(fed.AdsTask(), settings).fit(
        make_log(400, 2), init_from=tmp_path / "run", verbose=False
    )
    for trained in (model, child.model):
        assert trained.wide.tower_factor == 1
        assert trained.sensitive_tower(np.ones((1, 2), "f")).numpy().any()


def test_downsampled_negatives_are_corrected_for():
    log = TRAIN[(TRAIN.y == 1) | (np.arange(len(TRAIN)) % 4 == 0)]
    found = fit(log, 4.0, {"negative_rate": 0.25}).predict(TEST)
    assert found.mean() / TEST.truth.mean() == pytest.approx(1, abs=0.07)


@pytest.mark.slow
def test_a_budget_too_small_to_learn_from_gives_nearly_a_constant():
    for seed in range(4):
        trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA), 0.01, seed=seed)
        assert special.logit(trainer.fit(TRAIN[:3000], verbose=False).predict(TEST)).std() < 0.5


@pytest.mark.slow
def test_towers_that_were_asked_for_are_trained_and_do_no_harm(run):
    both = fit(TRAIN, epochs=2)
    assert list(both.settings["phases"]) == ["linear", "dp-sgd", "blend"]
    assert both.model.wide.tower_factor > 0
    assert kept(both, TEST) > kept(run, TEST) - 0.03


STEPS = np.arange(6000) % 10
SCALES = {
    "small rates": 1e-4 * (1 + STEPS),
    "small numbers of both signs": 1e-5 * (STEPS - 4.5),
    "negative amounts": -500.0 * 2**STEPS,
    "huge amounts": 1e13 * (1 + STEPS),
    "years": 2015.0 + STEPS,
    "latitudes": 40.7 + STEPS / 100,
    "one outlier": np.append(1e30, 1e-3 * STEPS[1:]),
    "a frequent sentinel": np.where(np.arange(6000) % 7 == 0, 1e9, 1e-4 * STEPS),
}


@pytest.mark.parametrize("role", ["public", "sensitive"])
@pytest.mark.parametrize("scale", SCALES)
def test_a_number_that_decides_the_label_is_learned_at_any_scale(scale, role):
    truth = 0.05 + 0.8 * (STEPS % 5 > 2)
    log = pd.DataFrame({"x": SCALES[scale], "y": np.random.default_rng(0).binomial(1, truth)})
    schema = dpads.Schema((Column("y", "label"), Column("x", "numeric", role)))
    run = dpads.HybridPlus(dpads.LinearModel(schema), 4, seed=0).fit(log, verbose=False)
    assert np.median(np.abs(run.predict(log) - truth)) < 0.05


@pytest.mark.parametrize(
    ("columns", "rows", "epsilon"),
    [("item share words", 500, 1), ("age user", 500, 1), ("words age", 1, 0.01), ("item", 9, 1e12)],
)
def test_odd_logs_give_finite_predictions(columns, rows, epsilon):
    schema = dpads.Schema([c for c in SCHEMA.columns if c.name in f"y {columns}".split()])
    log = TRAIN[:rows].assign(y=0, words="", share=np.nan)
    run = dpads.HybridPlus(dpads.LinearModel(schema), epsilon).fit(log, verbose=False)
    assert np.isfinite(run.predict(TEST[:100])).all()
