"""Towers beside a linear part leave out the latest rows, which decide how much they count."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import dpads
from dpads import Column, Schema
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.linear.forward_blend import forward_blend
from dpads.linear.model import ColumnTable, Fitted, Head
from dpads.linear.sums import Sums
from dpads.methods import linear_stages
from dpads.methods.towers import Towers
from dpads.privacy.randomness import GaussianBudget, Key
from tests.helpers import SCHEMA, flat, make_frame

ONE_NUMBER = Schema((Column("y", "label"), Column("x", "numeric")))
HEAD = Head([ColumnTable.of(0, np.zeros(0))], (), -2.0)
FRAME = make_frame(12_000)


def blended(x, y, budget):
    """The towers' logit is the sensitive number."""
    table = Table(np.zeros((len(x), 0), "f"), np.float32(x)[:, None], np.float32(y))
    sums = Sums(Shards.of(table), budget, ONE_NUMBER, 0)
    return forward_blend(sums, HEAD, lambda rows: rows.sensitive[:, 0])


@pytest.mark.parametrize("mu", [0.2, math.inf])
@pytest.mark.parametrize("offset", [0.0, -2.0])
@pytest.mark.parametrize(("spread", "truth"), [(0.4, 1.0), (2.0, 0.8), (1.0, 0.0)])
def test_the_factor_is_found_and_the_heads_level_is_kept(mu, offset, spread, truth):
    rng = np.random.default_rng(0)
    x = rng.normal(0, spread, 40_000)
    y = rng.random(x.size) < special.expit(-2.3 + truth * x)
    head, factor = blended(x + offset, y, GaussianBudget(mu, Key.new(0)))
    assert factor == pytest.approx(truth, abs=0.2 if truth else 0.05)
    mean = special.expit(head.intercept + factor * (x + offset)).mean()
    assert mean == pytest.approx(special.expit(HEAD.intercept), rel=0.05)


def test_towers_that_the_noise_hides_leave_the_head_as_it_is():
    x = np.random.default_rng(0).normal(-1, 1, 1000)
    for seed in range(20):
        head, factor = blended(x, x > 0, GaussianBudget(0.001, Key.new(seed)))
        assert factor < 0.15
        assert head.intercept == pytest.approx(HEAD.intercept, abs=0.2)


class Replay(GaussianBudget):
    """Answers as an earlier one did, and records how far each sum moved over its sensitivity."""

    def __init__(self, calls=()):
        super().__init__(2.0, Key.new(0))
        self.earlier = list(calls)
        self.calls = []
        self.distances = []

    def release(self, sums, sensitivity, share):
        answer = super().release(sums, sensitivity, share)
        if self.earlier:
            other, answer = self.earlier.pop(0)
            self.distances.append(np.linalg.norm(sums - other) / sensitivity)
        self.calls.append((sums, answer))
        return answer


def test_a_neighbour_moves_no_sum_of_the_blend_past_its_sensitivity_and_nothing_else():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    y = 1.0 * (rng.random(x.size) < special.expit(x - 2))
    x[0] = -1.8
    y[0] = 1
    first = Replay()
    expected = blended(x, y, first)
    assert expected.factor > 0.3
    assert first.remaining == pytest.approx(0, abs=1e-9)
    largest = 0
    for x[0] in (-1e9, 0.0, 1.8, 1e9):
        for y[0] in (0, 1, np.nan):
            second = Replay(first.calls)
            head, factor = blended(x, y, second)
            assert (head.intercept, factor) == (expected.head.intercept, expected.factor)
            largest = max(largest, *second.distances)
    assert 0.6 < largest <= 1 + 1e-9


def test_a_row_moves_the_predictions_sum_by_at_most_its_sensitivity():
    def release(logit, calls=()):
        table = Table(np.zeros((1, 0), "f"), np.float32([[logit]]), np.ones(1, "f"))
        sums = Sums(Shards.of(table), Replay(calls), ONE_NUMBER, 0, lambda r: r.sensitive[:, 0])
        sums.after(Fitted(HEAD)).moved_predictions(lambda r: -2 * r.sensitive[:, 0], 1.0)
        return sums.budget

    first = release(40).calls
    distances = [release(logit, first).distances[0] for logit in (-40, -2, 0, 2)]
    assert 0.98 < max(distances) <= 1


def train(frame=FRAME, schema=SCHEMA, epsilon=8.0, **options):
    model = dpads.TwoTowerMLP(schema)
    trainer = dpads.NonPrivate(model, seed=0, epochs=1)
    if epsilon < math.inf:
        trainer = dpads.HybridPlus(model, epsilon, 1e-6, seed=0, epochs=1)
    return trainer.fit(frame, verbose=False, unit="row", **options)


@pytest.fixture
def seen(monkeypatch):
    """The table and the key of each stage of the towers."""
    found = []
    steps = Towers.steps

    def watched(self, name, key, *more):
        found.append((self.phase(name).table, key))
        return steps(self, name, key, *more)

    monkeypatch.setattr(Towers, "steps", watched)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [8.0, math.inf])
def test_the_towers_and_the_blend_share_no_row(epsilon, seen, monkeypatch, tmp_path):
    times = []

    def watched(sums, *more):
        times.extend(sums._shards.sum(lambda shard: list(shard.public.times)))
        return forward_blend(sums, *more)

    monkeypatch.setattr(linear_stages, "forward_blend", watched)
    run = train(FRAME.sample(frac=1, random_state=0), epsilon=epsilon, out=tmp_path / "run")
    table, _ = seen[0]
    assert sorted(table.times[table.is_labelled()]) == list(range(10_800))
    assert sorted(times) == list(range(10_800, 12_000))
    assert list(run.settings["phases"])[-1] == "forward-blend"
    assert run.predict(FRAME).mean() == pytest.approx(FRAME.click.mean(), rel=0.1)
    text = (tmp_path / "run/release/release.json").read_text()
    json.loads(text, parse_constant=pytest.fail)
    if epsilon < math.inf:
        assert len(table) == len(FRAME)  # As many as DP-SGD is accounted for.
        assert run.privacy.epsilon == pytest.approx(epsilon, rel=0.01)


@pytest.mark.slow
def test_a_sensitive_time_is_not_read(tmp_path):
    columns = [replace(c, role="sensitive") if c.kind == "time" else c for c in SCHEMA.columns]
    schema = replace(SCHEMA, columns=tuple(columns))
    runs = []
    for number, times in enumerate((FRAME.when, FRAME.when.to_numpy()[::-1])):
        dpads.prepare(FRAME.assign(when=times), tmp_path / f"{number}", schema)
        runs.append(train(tmp_path / f"{number}", schema))
    assert list(runs[0].settings["phases"])[-1] == "blend"
    np.testing.assert_array_equal(*(flat(run.model.get_weights()) for run in runs))


@pytest.mark.slow
def test_under_a_seed_other_times_give_the_towers_other_noise(seen):
    """The same rows are the latest, but the head differs, and so do the towers' gradients."""
    train()
    train(FRAME.assign(when=FRAME.when.where(FRAME.when >= 10_000, 9999 - FRAME.when)))
    (one, key), (other, other_key) = seen
    assert one.digest() == other.digest()
    assert key.secret != other_key.secret


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_model_and_can_be_continued(monkeypatch, tmp_path):
    def stop(*_):
        raise KeyboardInterrupt

    expected = train().predict(FRAME)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(linear_stages, "forward_blend", stop)
        train(out=tmp_path / "run", checkpoint_seconds=0)
    resumed = train(out=tmp_path / "run", resume=True)
    np.testing.assert_allclose(resumed.predict(FRAME), expected, atol=1e-6)

    later = make_frame(12_000, seed=1).assign(when=FRAME.when + 12_000)
    child = train(later, init_from=tmp_path / "run", init_data="disjoint")
    assert list(child.settings["phases"])[-1] == "forward-blend"
    truth = special.expit(1.5 * (FRAME.site.str[1].astype(int) % 2) + 2.0 * (FRAME.age > 30) - 2.5)
    assert np.abs(child.predict(FRAME) - truth).mean() < np.abs(expected - truth).mean() + 0.005


@pytest.mark.slow
@pytest.mark.parametrize("lasts", [True, False], ids=["lasting tastes", "tastes that change"])
def test_towers_count_as_far_as_what_they_learn_lasts(lasts):
    rng = np.random.default_rng(0)
    rows = 60_000
    user, ad = rng.integers(0, 100, (2, rows))
    time = np.arange(rows)
    tastes = rng.normal(size=(100, 2))
    kinds = rng.normal(size=(2, 100, 2))[0 if lasts else 1 * (time > 0.65 * rows), ad]
    y = 1 * (rng.random(rows) < special.expit((tastes[user] * kinds).sum(1) - 1))
    frame = pd.DataFrame({"y": y, "time": time, "user": user, "ad": ad})
    ids = (Column("ad", "categorical", "public"), Column("user", "user"))
    schema = Schema((Column("y", "label"), Column("time", "time", "public"), *ids))

    def loss(model, **options):
        run = dpads.NonPrivate(model, seed=0, **options).fit(frame[:48_000], verbose=False)
        p = run.predict(frame[48_000:])
        return -np.log(np.where(y[48_000:], p, 1 - p)).mean()

    options = {"epochs": 10, "optimizer": "adam", "learning_rate": 0.02, "wide_share": 0.5}
    gain = loss(dpads.LinearModel(schema)) - loss(dpads.FactorizationMachine(schema), **options)
    assert gain > (0.08 if lasts else -0.002)


@pytest.mark.long
@pytest.mark.parametrize("calibrate", [None, False])
def test_towers_that_a_parent_rejected_do_not_come_back_in_a_small_warm_start(calibrate):
    parent = train()
    parent.model.linear_parts[0].tower_factor.assign(0.0)
    for weight in parent.model.trainable_weights:  # So that they would do harm.
        weight.assign_add(np.random.default_rng(0).normal(0, 0.3, weight.shape))
    parent = dpads.Run(parent.model, SCHEMA, parent.privacy, parent.settings)
    trainer = dpads.HybridPlus(None, 1.0, schema=SCHEMA, calibrate=calibrate, seed=0)
    child = trainer.fit(make_frame(2500, 2), init_from=parent, init_data="public", verbose=False)
    assert np.abs(child.predict(FRAME) - parent.predict(FRAME)).mean() < 0.05
