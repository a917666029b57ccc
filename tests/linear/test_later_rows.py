"""The default model is right on later rows: new ids, sessions, drift, and warm starts."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import dpads
from dpads import Column, Schema
from dpads.data.shards import PublicShard
from dpads.data.table import Table
from dpads.linear.model import ColumnTable
from dpads.linear.timeline import PERIODS, Timeline, forecast_shift

FEATURES = (
    Column("ad", "categorical", "public"),
    Column("site", "categorical", "public"),
    Column("x", "numeric"),
    Column("user", "user"),
)
TIMED = Schema((Column("y", "label"), Column("time", "time", "public"), *FEATURES))
UNTIMED = Schema((Column("y", "label"), *FEATURES))


def traffic(rows=25_000, session=1, drift=lambda t, site: 0, seed=0):
    """Ads come and go, and good ones are shown more. A session's rows share their label.

    Returns the earlier rows, and the last fifth with each one's true chance.
    """
    rng = np.random.default_rng(seed)
    count = rows // session
    t = np.arange(count) / count
    quality = rng.normal(0, 0.7, 700)
    offered = (600 * t[:, None] + rng.integers(0, 30, (count, 8))).astype(int)
    ad = offered[np.arange(count), (2 * quality[offered] + rng.gumbel(size=(count, 8))).argmax(1)]
    site, x = rng.integers(0, 8, count), rng.normal(size=count)
    chance = special.expit(-1.8 + quality[ad] + 0.8 * x + site % 2 + drift(t, site))
    user = rng.integers(0, count // 2 if session > 1 else 50, count)
    columns = {"time": np.arange(count), "ad": ad, "site": site, "x": x, "user": user}
    frame = pd.DataFrame({"y": 1 * (rng.random(count) < chance), "chance": chance, **columns})
    frame = frame.loc[frame.index.repeat(session)].reset_index(drop=True)
    return frame[: rows * 4 // 5], frame[rows * 4 // 5 :]


def train(frame, schema=TIMED, epsilon=4.0, seed=0, **options):
    model = dpads.LinearModel(schema)
    trainer = dpads.NonPrivate(model)
    if epsilon < math.inf:
        trainer = dpads.HybridPlus(model, epsilon, 1e-6, seed=seed)
    unit = "user" if "user_column" in options else "row"
    return trainer.fit(frame, verbose=False, unit=unit, **options)


def loss(predicted, later):
    """The expected log loss."""
    return -np.mean(later.chance * np.log(predicted) + (1 - later.chance) * np.log1p(-predicted))


def gain(run, later):
    return loss(later.chance.mean(), later) - loss(run.predict(later), later)


@pytest.mark.parametrize(
    ("schema", "options"),
    [
        pytest.param(TIMED, {}, id="timed"),
        pytest.param(UNTIMED, {}, id="without a time"),
        pytest.param(TIMED, {"user_column": "time"}, id="by user", marks=pytest.mark.slow),
    ],
)
def test_new_ads_are_predicted_at_their_rate(schema, options):
    earlier, later = traffic()
    new = later[~later.ad.isin(earlier.ad)]
    assert len(new) > 0.7 * len(later)
    predicted = train(earlier, schema, **options).predict(new)
    assert predicted.mean() == pytest.approx(new.chance.mean(), rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    "label",
    [Column("y", "label", type="value", max=3), Column("y", "label", type="count", max=3)],
    ids=["value", "count"],
)
def test_new_ads_are_predicted_at_their_mean_amount(label):
    earlier, later = traffic()
    new = later[~later.ad.isin(earlier.ad)]
    schema = replace(TIMED, columns=(label, *TIMED.without_labels))
    predicted = train(earlier.assign(y=2 * earlier.y), schema).predict(new).y
    assert predicted.mean() == pytest.approx(2 * new.chance.mean(), rel=0.15)


def test_a_sessions_rows_are_not_taken_for_independent_evidence():
    earlier, later = traffic(session=8)
    without_users = replace(TIMED, columns=TIMED.columns[:-1])
    fair = gain(train(earlier, without_users, math.inf), later)
    assert gain(train(earlier, TIMED, math.inf), later) > 0.85 * fair > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "drift",
    [lambda t, site: 3 * t**2 - 1, lambda t, site: 2.0 * (site < 4) * np.sign(t - 0.45)],
    ids=["a rising rate", "a changed effect"],
)
def test_old_rows_count_for_less(drift):
    earlier, later = traffic(drift=drift)
    earlier, later = earlier.assign(ad=0), later.assign(ad=0)  # Or the ads would tell the time.
    timed, untimed = (loss(train(earlier, s).predict(later), later) for s in (TIMED, UNTIMED))
    assert timed < untimed - 0.04


@pytest.mark.slow
@pytest.mark.parametrize("schema", [TIMED, UNTIMED], ids=["timed", "without a time"])
@pytest.mark.parametrize("parent", ["weak", "wrong", "of the same rows"])
def test_a_warm_start_is_no_worse_than_a_new_one(parent, schema):
    earlier, later = traffic()
    rows = {"weak": earlier[:300], "wrong": earlier.assign(y=1 - earlier.y)}.get(parent, earlier)
    first = train(rows, schema, 0.1 if parent == "weak" else 4.0, seed=1)
    warm = train(earlier, schema, init_from=first)
    # Over seeds the ratio is 1, with a deviation of up to 0.03.
    assert gain(warm, later) > 0.9 * gain(train(earlier, schema), later)


@pytest.mark.slow
def test_a_warm_start_on_a_few_rows_keeps_what_its_parent_knew():
    earlier, later = traffic()
    first = train(earlier[:-500])
    warm = train(earlier[-500:], epsilon=0.5, init_from=first)
    assert gain(warm, later) > 0.95 * gain(first, later)


@pytest.mark.slow
def test_warm_starts_on_a_growing_log_do_not_fall_behind_a_new_model():
    rng = np.random.default_rng(0)
    rows = 70_000
    user = rng.integers(0, 300, rows)
    chance = special.expit(rng.normal(0, 1.5, 300)[user] - 1)
    columns = {"time": np.arange(rows), "ad": 0, "site": 0, "x": 0, "user": user, "chance": chance}
    frame = pd.DataFrame({"y": 1 * (rng.random(rows) < chance), **columns})
    run = train(frame[:52_000], epsilon=1)
    for week in range(1, 5):
        run = train(frame[: 52_000 + 2000 * week], epsilon=1, seed=week, init_from=run)
    new = train(frame[:60_000], epsilon=1)
    assert gain(run, frame[60_000:]) > 0.98 * gain(new, frame[60_000:])


def test_the_forecast_follows_a_trend_and_not_a_swing_or_noise():
    t = np.linspace(0, 1, PERIODS)
    curvatures = np.full(PERIODS, 1000.0)
    assert 0.4 < forecast_shift(1000 * (t - 0.5), curvatures, 1) < 0.5
    assert abs(forecast_shift(500 * np.cos(2 * np.pi * 4 * t), curvatures, 1)) < 0.12
    for seed in range(5):
        noise = np.random.default_rng(seed).normal(0, 300, (2, PERIODS))
        assert abs(forecast_shift(noise[0], noise[1] + 5, 300)) < 0.15


def shard_of(times):
    return PublicShard(Table(np.zeros((len(times), 0)), None, times=np.array(times, float)), None)


@pytest.mark.parametrize(
    "times",
    [[7] * 100, [np.nan] * 100, [0] * 99 + [1], [0] * 10 + [1] * 90, [np.nan] * 90 + [1] * 10],
)
def test_times_that_do_not_tell_the_latest_rows_are_not_used(times):
    assert Timeline.of(Timeline.tally(shard_of(times))) is None


@pytest.mark.parametrize("seed", range(5))
def test_rows_of_one_time_stay_together_and_later_ones_weigh_more(seed):
    rng = np.random.default_rng(seed)
    times = np.sort(rng.integers(0, rng.integers(5, 500), 2000)).astype(float)
    times[:30], times[30], times[-1] = np.nan, -1e18, 1e18
    shard = shard_of(times)
    timeline = Timeline.of(Timeline.tally(shard))
    is_latest, weights = timeline.is_latest(shard), timeline.weights(shard)
    assert 0.02 <= is_latest.mean() <= 0.3
    assert times[is_latest].min() > np.nanmax(times[~is_latest])
    assert (np.diff(weights) >= 0).all()
    assert 0 < weights[0] < 0.1 < weights[-1] == 1


def test_a_finer_table_gives_the_same_logits():
    rng = np.random.default_rng(0)
    number = replace(ColumnTable.of(0, np.array([2.0, 3.0, 5.0])), weights=rng.normal(size=5))
    ids = replace(ColumnTable.of(7, np.array([1, 4])), weights=rng.normal(size=3))
    values = np.arange(-4, 60, dtype=np.float32)
    for coarse, fine, slots in (
        (number, number.with_edges(np.array([-1, 2.5, 3, 9])), values / 4),
        (ids, ids.with_all_codes(21), np.abs(values)),
    ):
        assert fine.weights.size > coarse.weights.size
        assert (fine.weights[fine.cells(slots)] == coarse.weights[coarse.cells(slots)]).all()
