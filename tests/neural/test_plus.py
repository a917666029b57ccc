"""The preconditioner and calibration stay inside DP-SGD's guarantee, and do their work."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse, special

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.neural.clipping.engines import FastEngine
from dpads.neural.graph_cache import GraphCache
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.neural.preconditioner import Counts, Preconditioner
from dpads.neural.schedule import PreconditionerSettings, Schedule
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from tests.helpers import SCHEMA, assert_noise, flat, make_frame

FRAME = make_frame(400)
PLAN = SgdPlan(SampledGaussian(2.0, 1.0, 3, 1e-5), 400, 0.05, 1, 1)


@given(arrays(float, (4, 3), elements=st.floats(width=32)), st.booleans())
def test_a_unit_moves_a_noisy_sum_by_at_most_its_bound(vectors, as_sparse):
    kind = sparse.csr_array if as_sparse and np.isfinite(vectors).all() else np.asarray
    whole, rest = (PLAN.noisy_sum(Key.new(0), 1, kind(v), 0.7) for v in (vectors, vectors[1:]))
    assert np.linalg.norm(whole - rest) <= 0.7 + 3**0.5 * 1.4 / 4096  # With the grid's rounding.


def test_a_noisy_sum_has_the_events_noise_and_a_step_of_its_own():
    one, other = (PLAN.noisy_sum(Key.new(0), step, np.zeros((0, 5000)), 0.7) for step in (1, 2))
    assert_noise(one, 2 * 0.7)
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.06
    for step in (0, 3):
        with pytest.raises(dpads.InputError, match="paid for"):
            PLAN.noisy_sum(Key.new(0), step, np.zeros((0, 1)), 1)


@pytest.mark.parametrize("flush_every", [1, 9])
def test_a_step_is_dp_sgd_on_the_weights_over_their_gains(flush_every, monkeypatch):
    rng = np.random.default_rng(0)
    model = dpads.TwoTowerMLP(SCHEMA, buckets=300)
    model.build_for()
    model.set_weights(first := [rng.normal(0, 0.05, weight.shape) for weight in model.weights])
    graphs, first = GraphCache(model, SCHEMA), flat(first)

    def any_gains(gains, *_):
        for gain in gains.gains.values():
            gain.assign(np.exp(np.random.default_rng(1).normal(size=gain.shape) + 0.5))
        return 1.0

    def moved(label):
        frame = FRAME.assign(click=[label, *FRAME.click[1:]])
        plan = SgdPlan(SampledGaussian(2.0, 1.0, 2, 1e-5), 400, 0.05, counting_steps=1)
        schedule = Schedule("sgd", 800.0, 0.0, 400, 1, 1, PreconditionerSettings(10, True))
        table, before = read_table(frame, SCHEMA), model.get_weights()
        phase = DpSgdPhase(graphs, model.weights, table, plan, schedule, "fast", flush_every)
        phase.starts_untrained = False
        list(phase.steps(Key.new(0)))
        gains = flat(
            np.broadcast_to(phase.step.preconditioner.gains[w.ref()], w.shape)
            for w in model.weights
        )
        after = flat(model.get_weights())
        model.set_weights(before)
        return (after - first) / gains

    monkeypatch.setattr(Preconditioner, "assign", any_gains)
    one, other = moved(0), moved(1)
    assert np.linalg.norm(one - other) == pytest.approx(2 * 0.05, rel=0.03)
    assert_noise(one[np.abs(one) < 1][-3000:], 2 * 0.05)


def test_the_release_is_the_mean_of_weights_that_have_all_their_noise(monkeypatch):
    monkeypatch.setattr(Preconditioner, "assign", lambda *_: 1.0)
    model = dpads.FactorizationMachine(SCHEMA, buckets=2000)
    model.build_for()
    plan = SgdPlan(SampledGaussian(2.0, 0.05, 65, 1e-5), 400, 1.0, counting_steps=1)
    schedule = Schedule("sgd", 0.2, 0.0, 20, 64, 20, PreconditionerSettings(10, True))
    table = read_table(FRAME, SCHEMA)
    list(
        DpSgdPhase(GraphCache(model, SCHEMA), model.weights, table, plan, schedule).steps(
            Key.new(0)
        )
    )
    shares = [np.mean(np.arange(20, 65, 4) > step) for step in range(64)]
    untouched = np.delete(
        model.sensitive_tower.list_tables[0].get_weights()[0],
        (table.sensitive[:, 1:4].astype(int) - 1) % 1999 + 1,
        0,
    )
    assert_noise(untouched, 0.1 * 2.0 / 20 * np.linalg.norm(shares))


def test_protected_values_reach_the_model_through_noisy_sums_alone(monkeypatch):
    """Privacy rule 7: with every sum emptied, labels and sensitive columns change nothing."""
    noisy_sum, clipped_sum = SgdPlan.noisy_sum, FastEngine.clipped_sum
    monkeypatch.setattr(Key, "new", lambda seed=None: Key(bytes(32)))
    monkeypatch.setattr("dpads.neural.monitor.FLUSH_EVERY", 1)
    monkeypatch.setattr(SgdPlan, "noisy_sum", lambda p, k, s, v, b: noisy_sum(p, k, s, 0 * v, b))

    def of_no_rows(engine, batch, _):
        return clipped_sum(engine, batch.map(lambda tensor: tensor[:0]))

    monkeypatch.setattr(FastEngine, "clipped_sum", of_no_rows)
    weights = []
    for frame in (FRAME, FRAME.assign(click=1, age=3, user="x", interests="")):
        keras.utils.set_random_seed(0)
        run = dpads.HybridPlus(dpads.TwoTowerMLP(SCHEMA), 1.0, wide_share=0, epochs=1).fit(
            frame, unit="row"
        )
        weights.append(flat(run.model.get_weights()))
    np.testing.assert_array_equal(*weights)


def test_counting_and_calibrating_take_fresh_steps_of_the_stated_event(monkeypatch):
    steps, sample = [], SgdPlan.sample
    monkeypatch.setattr(SgdPlan, "sample", lambda *a: steps.append(a[2]) or sample(*a))
    run = dpads.HybridPlus(dpads.FactorizationMachine(SCHEMA), 2, wide_share=0, epochs=3).fit(
        FRAME, unit="row"
    )
    (phase,) = run.privacy.phases
    assert sorted(steps) == list(range(phase["steps"]))
    assert (
        "30 sum gradients, 3 count labels or sensitive values and 3" in run.privacy.scope["steps"]
    )
    event = SampledGaussian(phase["noise_multiplier"], 0.1, 36, 1e-3)
    assert run.privacy.epsilon == event.epsilon <= 2


@pytest.mark.long
def test_hybrid_plus_beats_hybrid_on_skewed_ids():
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.zipf(1.2, (30_000, 6)), 2000)
    logits = rng.normal(0, 0.8, (2001, 6))[ids, np.arange(6)].sum(1) - 1
    frame = pd.DataFrame(ids.astype(str), columns=list("abcdef"))
    frame["y"] = (rng.random(len(ids)) < special.expit(logits)).astype(int)
    roles = zip("abcdef", ["public", "sensitive"] * 3, strict=True)
    columns = [dpads.Column(name, "categorical", role) for name, role in roles]
    schema = dpads.Schema((dpads.Column("y", "label"), *columns))
    plain, plus = (
        method(dpads.TwoTowerMLP(schema), 2, seed=0)
        .fit(frame, holdout=0.3, verbose=False, unit="row")
        .metrics
        for method in (dpads.Hybrid, dpads.HybridPlus)
    )
    assert plus["auc"] > plain["auc"] + 0.005


@pytest.mark.slow
def test_calibration_undoes_the_bias_of_a_tight_clip():
    frame = make_frame(30_000)
    frame["click"] *= np.arange(30_000) % 3 == 0
    found = [
        dpads.DPSGD(
            dpads.FactorizationMachine(SCHEMA), 4, clip_norm=0.7, epochs=6, calibrate=on, seed=0
        )
        .fit(frame, holdout=0.3, verbose=False, unit="row")
        .metrics["calibration"]
        for on in (False, True)
    ]
    assert found[0] < 0.7
    assert found[1] == pytest.approx(1, abs=0.12)


def test_a_model_without_tables_or_a_bias_trains_and_cannot_be_asked_to_calibrate():
    def bare():
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        return keras.Model(inputs, keras.layers.Dense(1, use_bias=False)(inputs[1][:, :1]))

    alone = {"schema": SCHEMA, "wide_share": 0}
    run = dpads.HybridPlus(bare(), 2, batch_size=1, epochs=0.1, **alone).fit(FRAME, unit="row")
    assert not run.settings["calibrate"]
    with pytest.raises(dpads.InputError, match="ends in a bias"):
        dpads.HybridPlus(bare(), 2, calibrate=True, **alone).fit(FRAME, unit="row")


def test_counts_that_noise_alone_could_give_share_the_rows_that_clear_counts_leave():
    true = np.zeros(30_000)
    true[:2] = 6000, 3000
    noisy = Counts(true + np.random.default_rng(0).normal(0, 100, true.size), 1, 100)
    values = noisy.denoised(10_000).values
    assert values.sum() == pytest.approx(10_000)
    np.testing.assert_allclose(values, true, atol=300)
    assert np.median(values) == pytest.approx(1000 / 30_000, rel=0.5)
