"""User-level privacy: all of a user's rows move a step by no more than is accounted."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special, stats

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.data.selection import bound_users
from dpads.data.users import UserRows
from dpads.neural.batches import Batch
from dpads.neural.clipping.engines import FastEngine
from dpads.neural.clipping.rules import RULES
from dpads.neural.clipping.rules.dense import DenseRule
from dpads.neural.graph_cache import GraphCache
from dpads.neural.phases import dp_sgd
from dpads.neural.phases.dp_sgd import FLUSH_EVERY, DpSgdPhase
from dpads.neural.phases.measures import noisy_counts
from dpads.neural.schedule import Schedule
from dpads.neural.user_weights import UserWeights
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from tests.helpers import EVERY_LABEL, LOTTERY, SCHEMA, flat, make_frame, make_labelled_frame
from tests.neural.test_engines import BATCH, make, row_gradients, summer

FRAME = make_frame(240).assign(user=[f"u{i % 12 if i < 120 else i}" for i in range(240)])
UNITS = np.repeat(np.int32([0, 1, 3, 4, 5, 7, 8, 9, 10]), [1, 2, 4, 3, 1, 33, 9, 1, 16])


def with_a_heavy_user(rows, make=make_frame):
    """300 users with three rows each, and the user "heavy" with `rows` more."""
    frame = make(900).assign(user=np.arange(900) // 3).astype({"user": str})
    return pd.concat([frame, frame.sample(rows, replace=True, random_state=0).assign(user="heavy")])


def grouped(sizes):
    """Users whose rows lie scattered; and each row's user."""
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return UserRows(np.argsort(owners), np.cumsum([0, *sizes]), max(sizes)), owners


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ("fast", "mlp"),
        ("fast", "fm"),
        ("fast", "shared"),
        pytest.param("tf-privacy", "fm", marks=pytest.mark.needs_tf_privacy),
    ],
)
def test_the_sum_equals_a_plain_loop_over_users(engine, name):
    model, weights = make(name)
    by_user = np.equal.outer(np.unique(UNITS), UNITS) @ row_gradients(model, weights)
    norms = np.linalg.norm(by_user, axis=1)
    clip_norm, batch = float(np.median(norms)), BATCH._replace(units=UNITS)
    total = summer(engine, model, weights, clip_norm, batch)
    expected = np.minimum(1, clip_norm / norms) @ by_user
    np.testing.assert_allclose(total(batch), expected, rtol=2e-3, atol=3e-4)
    if name == "mlp":  # One bad row silences its whole user.
        public, others = BATCH.public.copy(), batch.map(lambda array: array[UNITS[5] != UNITS])
        public[5, 0] = np.nan
        np.testing.assert_allclose(total(batch._replace(public=public)), total(others), atol=1e-5)
    assert not total(batch.map(lambda array: array[:0])).any()


@pytest.mark.parametrize("width", [64, 4096])
def test_rounding_never_hides_what_is_left_when_a_users_gradients_nearly_cancel(width):
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(width,))])
    clip_norm, rng = 1e-6, np.random.default_rng(0)
    engine = FastEngine(model, model.weights, lambda b: b.labels * model(b.public)[:, 0], clip_norm)
    clipped_sum = tf.function(lambda batch: engine.clipped_sum(batch)[0])
    signs, units, lengths = np.float32([1, -1]), np.zeros(2, np.int32), []
    for gap in np.geomspace(1e-5, 1, 200):
        # Equal entries round alike, so that their errors add up.
        for row in np.full(width, rng.uniform(1, 2)), rng.normal(size=width):
            rows = np.float32([row, row * (1 + gap)])
            batch = Batch(rows, rows, signs, units=units).map(tf.constant)
            lengths.append(np.linalg.norm(flat(clipped_sum(batch))) / clip_norm)
    assert 0.999 < max(lengths) < 1.0001


@pytest.mark.parametrize("make_model", [dpads.TwoTowerMLP, dpads.FactorizationMachine])
def test_replacing_a_whole_user_moves_the_clipped_sum_by_at_most_twice_the_clip(
    make_model, monkeypatch
):
    monkeypatch.setattr(Key, "normal", lambda _, size, stddev: np.zeros(size, np.float32))
    model = make_model(SCHEMA, buckets=16)
    model.build_for()
    first, graphs, own = model.get_weights(), GraphCache(model, SCHEMA), FRAME.user == "u3"

    def clipped_sum(**values):
        frame = FRAME.copy()
        for name, value in values.items():
            frame.loc[own, name] = value
        whole = read_table(frame, SCHEMA)
        kept, users = bound_users(whole, 6, LOTTERY)
        table = whole.select(kept)
        plan = SgdPlan(SampledGaussian(1.0, 1.0, 1, 1e-5), len(users), clip_norm=0.05)
        schedule = Schedule("sgd", len(users), 0.0, len(users), 1, 1)
        model.set_weights(first)
        phase = DpSgdPhase(graphs, model.weights, table, plan, schedule, "fast", 1, users)
        list(phase.steps(Key.new(0)))
        return flat(model.get_weights())

    start = clipped_sum(click=0)
    changes = [{}, {"age": 79, "interests": "x y z"}, {"age": 1, "user": "someone else"}]
    moves = [np.linalg.norm(clipped_sum(click=1, **change) - start) for change in changes]
    assert 0.09 < max(moves) <= 0.1 * 1.0001


def test_a_registered_rule_without_a_users_norm_is_not_used_for_users(monkeypatch):
    class RowsOnly:
        call = DenseRule.call

    monkeypatch.setitem(RULES, keras.layers.Dense, RowsOnly)
    model = keras.Sequential([keras.layers.Dense(1, input_shape=(3,))])
    engine = FastEngine(model, model.weights, lambda batch: model(batch.public)[:, 0], 0.1)
    rows = np.ones((5, 3), np.float32)
    batch = Batch(rows, rows, rows[:, 0], units=np.zeros(5, np.int32)).map(tf.constant)
    total = tf.function(lambda batch: engine.clipped_sum(batch)[0])(batch)
    assert np.linalg.norm(flat(total)) == pytest.approx(0.1, rel=1e-3)


def test_a_user_with_10000_rows_moves_no_sum_by_more_than_twice_its_bound(monkeypatch):
    monkeypatch.setattr(Key, "normal", lambda _, size, stddev: np.zeros(size, np.float32))
    measured, noisy_sum = [], SgdPlan.noisy_sum

    def recorded(plan, key, step, vectors, bound):
        total = noisy_sum(plan, key, step, vectors, bound)
        measured.append(total / bound)
        return np.ones_like(total)  # So that both logs go on to the same queries.

    monkeypatch.setattr(SgdPlan, "noisy_sum", recorded)
    model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
    model.build_for()
    first, graphs, frame = model.get_weights(), GraphCache(model, SCHEMA), with_a_heavy_user(10_000)
    is_heavy = frame.user == "heavy"

    def sums(click, age):
        """Of gradients, of counts and of a calibration, each in units of its bound."""
        changed = frame.assign(
            click=frame.click.mask(is_heavy, click), age=frame.age.mask(is_heavy, age)
        )
        table = read_table(changed, SCHEMA)
        users = bound_users(table, None, LOTTERY)[1]
        plan = SgdPlan(SampledGaussian(1.0, 1.0, 5, 1e-5), len(users), 0.05, 1, 1, 2)
        weights = replace(UserWeights.of(users.sizes, len(users)), full=10_000)
        schedule = Schedule("sgd", len(users), 0.0, len(users), 1, 1, user_weights=weights)
        model.set_weights(first)
        phase = DpSgdPhase(graphs, model.weights, table, plan, schedule, "fast", FLUSH_EVERY, users)
        measured.clear()
        key = Key.new(0)
        sample = partial(phase._sample, key)
        noisy_counts(plan, key, sample, graphs.objective, phase.step.lookups, None)
        phase._calibrate(key)
        model.set_weights(first)
        phase.plan = SgdPlan(replace(plan.event, steps=1), len(users), plan.clip_norm)
        list(phase.steps(key))
        return [flat(model.get_weights()) / plan.clip_norm, *measured]

    gradient, counts, shift, logits, residuals = (
        np.linalg.norm(one - other) for one, other in zip(sums(0, 1), sums(1, 79), strict=True)
    )
    assert 1 < gradient <= 2.01
    assert 0.3 < counts <= 2.001
    assert 1 < shift <= 2.001
    assert 1 < residuals <= 2.001
    assert logits <= 2.001


def test_no_bound_and_no_batch_grows_with_the_heaviest_user():
    sizes = np.random.default_rng(0).geometric(0.02, 5000)
    plans = {UserWeights.of(np.append(sizes, most), 500) for most in (2000, 10_000, 10**7)}
    assert len(plans) == 1
    assert UserWeights.of(np.full(10**6, 500), 16_000).drawn == 8
    assert UserWeights.of(np.ones(100, int), 10) == UserWeights(128, 1, 1, 1)


def test_a_heavy_users_rows_are_drawn_evenly_and_light_users_come_whole():
    users, owners = grouped([3, 50, 1, 8, 9])
    weights = UserWeights(drawn=8, typical=4, full=50, bound=20)
    draws = [weights.draw(users, np.array([0, 1, 3, 4]), Key.new(step)) for step in range(1000)]
    for rows, units in draws:
        assert len(set(rows)) == len(rows) == 3 + 8 + 8 + 8
        np.testing.assert_array_equal(owners[rows], np.array([0, 1, 3, 4])[units])
    seen = np.bincount(np.concatenate([rows for rows, _ in draws]), minlength=owners.size)
    assert stats.chisquare(seen[owners == 1]).pvalue > 1e-5
    # In a calibration, each row of each user counts once on average.
    counted = seen / 1000 * weights.in_calibration(users.sizes)[owners]
    np.testing.assert_allclose(counted[owners != 2], 1, atol=0.3)


@pytest.mark.slow
def test_every_step_draws_other_rows_of_a_bot(monkeypatch):
    batches, take = [], dp_sgd.take_batch
    monkeypatch.setattr(dp_sgd, "take_batch", lambda *a: batches.append(a[1]) or take(*a))
    model = dpads.FactorizationMachine(EVERY_LABEL, 2, 16)
    trainer = dpads.HybridPlus(model, 4, wide_share=0, epochs=5, batch_size=301)
    run = trainer.fit(
        with_a_heavy_user(100_000, make_labelled_frame), user_column="user", verbose=False
    )
    assert run.settings["rows"] == 100_900
    assert {rows.size for rows in batches} == {900 + 128}
    assert np.unique(batches).size > 900 + 0.95 * 128 * len(batches)
    assert "all of their rows" in run.privacy.scope["users"]


def test_randomized_response_answers_for_eight_rows_of_a_user_which_stand_for_all():
    frame = make_frame(12_000).assign(
        user=[n // 2 if n < 2000 else n // 50 + 999 for n in range(12_000)]
    )
    frame["click"] = (frame.index < 2000).astype(int)  # Light users click, and heavy ones do not.
    model = dpads.FactorizationMachine(SCHEMA, 2, 16)
    run = dpads.LabelDP(model, 16).fit(frame, user_column="user", verbose=False)
    assert run.noisy_labels.size == 2000 + 200 * 8
    labels, sums = run.privacy.phases
    assert labels["keep_probability"] == special.expit(labels["epsilon"] / 8)
    assert labels["epsilon"] + sums["epsilon"] == 16
    assert "Randomized response answers for at most 8" in run.privacy.scope["users"]
    assert run.predict(frame).mean() == pytest.approx(1 / 6, abs=0.07)  # Unweighted, it is 0.56.


@pytest.mark.slow
def test_the_mean_prediction_is_that_of_rows_and_not_of_users(monkeypatch):
    sizes = np.repeat([2, 200], [2000, 200])
    frame = make_frame(400).sample(sizes.sum(), replace=True, random_state=0)
    rates = np.repeat(np.where(sizes > 2, 0.2, 0.7), sizes)
    clicks = np.random.default_rng(0).binomial(1, rates)
    frame = frame.assign(user=np.repeat(np.arange(sizes.size), sizes), click=clicks)
    steps, noisy_sum = [], SgdPlan.noisy_sum
    monkeypatch.setattr(SgdPlan, "noisy_sum", lambda *a: steps.append(a[2]) or noisy_sum(*a))
    trainer = dpads.DPSGD(dpads.FactorizationMachine(SCHEMA, 2, 16), 8, seed=0)
    run = trainer.fit(frame, user_column="user", verbose=False)
    assert len(set(steps)) == len(steps) == 5 + 7 + 20  # No step's noise serves two sums.
    assert run.predict(frame).mean() == pytest.approx(clicks.mean(), rel=0.15)


@pytest.mark.slow
@pytest.mark.needs_tf_privacy
def test_both_phases_train_several_weighted_labels_on_heavy_users_with_tf_privacy():
    frame = make_labelled_frame(3000).assign(user=np.minimum(np.arange(3000) // 3, 100))
    model = dpads.FactorizationMachine(EVERY_LABEL, 2, 16)
    trainer = dpads.Hybrid(model, 8, split=0.5, engine="tf-privacy", epochs=2, batch_size=101)
    run = trainer.fit(frame, user_column="user", verbose=False)
    assert run.noisy_labels.shape == (300 + 8, len(EVERY_LABEL.labels))
    assert run.settings["phases"]["dp-sgd"]["user_weights"]["drawn"] == 128
    assert run.privacy.epsilon == pytest.approx(8, rel=0.01)
    assert np.isfinite(run.predict(frame)).all(axis=None)


def test_both_phases_are_accounted_for_a_user(monkeypatch):
    batches, take = [], dp_sgd.take_batch
    monkeypatch.setattr(dp_sgd, "take_batch", lambda *a: batches.append(a[:3]) or take(*a))
    frame = make_frame(4000).assign(account=np.arange(4000) // 5)
    trainer = dpads.HybridPlus(dpads.FactorizationMachine(SCHEMA), 8, split=0.5, epochs=4)
    run = trainer.fit(frame, user_column="account", max_rows_per_user=4, verbose=False)
    labels, sgd = run.privacy.phases
    assert (run.privacy.unit, run.privacy.delta, run.settings["rows"]) == ("user", 1e-3, 3200)
    assert (labels["epsilon"], labels["keep_probability"]) == (4, special.expit(1))
    table = batches[0][0]
    kept = int(np.sum(run.noisy_labels == table.labels))
    assert stats.binomtest(kept, 3200, special.expit(1)).pvalue > 1e-5
    assert len(batches) == sgd["steps"]
    for _, rows, units in batches:  # A user comes with all four rows, as one unit.
        assert (table.users[rows][::4] == table.users[rows].reshape(-1, 4).T).all()
        np.testing.assert_array_equal(units, np.arange(rows.size) // 4)
    assert np.mean([rows.size / 4 for _, rows, _ in batches]) == pytest.approx(
        800 * sgd["sampling_rate"], rel=0.1
    )
    assert "Which rows belong to one user (by account)" in " ".join(run.privacy.not_covered)


def test_workers_slices_keep_users_whole():
    batch = Batch(*map(tf.constant, BATCH[:3]), tf.constant(UNITS))
    parts = [set(batch.part(index, 3).units.numpy()) for index in range(3)]
    assert sorted(unit for part in parts for unit in part) == sorted(set(UNITS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"user_column": "click"}, "label cannot"),
        ({"user_column": "nobody"}, "no column named nobody"),
        ({"max_rows_per_user": 0}, "max_rows_per_user"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(dpads.InputError, match=message):
        dpads.DPSGD(dpads.FactorizationMachine(SCHEMA), 1).fit(FRAME, **options)
