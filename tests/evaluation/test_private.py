"""Private metrics: what a neighbour can change, how much noise there is, and how good they are."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import special
from sklearn.metrics import log_loss, roc_auc_score

from dpads.data.selection import bound_users
from dpads.data.table import Table
from dpads.evaluation.balance import Balance
from dpads.evaluation.noisy import private_figures
from dpads.evaluation.scored import ScoredRows, exact_figures
from dpads.metrics import metrics_of
from dpads.privacy.accounting.loss import gaussian_mu
from dpads.privacy.randomness import GaussianBudget, Key
from dpads.privacy.score_histogram import release_histogram
from tests.helpers import LOTTERY, SCHEMA


def scored(rows, seed=0, mean=-1.5, spread=1.2, squeeze=1.0, levels=None, users=None):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, spread, rows) if levels is None else rng.choice(levels, rows)
    labels = (rng.random(rows) < special.expit(mean + logits)).astype(np.float32)
    none = np.empty((rows, 0))
    return ScoredRows(Table(none, none, labels, users), special.expit(mean + squeeze * logits))


class Replayed(GaussianBudget):
    """Gives a neighbour the first run's answers, so that both ask for the same sums."""

    def __init__(self, seed, answers=None):
        super().__init__(1.0, Key.new(seed))
        self.asked, self.answers, self._earlier = [], [], answers

    def release(self, sums, sensitivity, share):
        self.asked.append((np.array(sums), sensitivity, share))
        own = super().release(sums, sensitivity, share)
        self.answers.append(self._earlier[len(self.answers)] if self._earlier else own)
        return self.answers[-1]


value = st.sampled_from([0, 1, 0.3, 1e-9, 1 - 1e-9, -5, 9, math.nan, math.inf])
row = st.tuples(value, value, st.sampled_from([1, 1, 0, 0.4]))


@given(st.integers(1, 3).flatmap(lambda k: st.lists(row, min_size=2 * k, max_size=2 * k)))
def test_a_neighbour_moves_no_sum_past_its_sensitivity_and_nothing_else(changed):
    rows, most, found = scored(500), len(changed) // 2, []
    budgets = [Replayed(0)]
    for own in (changed[:most], changed[most:]):
        columns = np.array([rows.table.labels, rows.predictions, np.ones(500)])
        columns[:, :most] = np.transpose(own)
        found.append(release_histogram(budgets[-1], *columns, most))
        budgets.append(Replayed(0, budgets[0].answers))
    for (one, *terms), (other, *same) in zip(budgets[0].asked, budgets[1].asked, strict=True):
        assert terms == same
        assert np.linalg.norm(one - other) <= terms[0] * (1 + 1e-9)
    assert sum(share for *_, share in budgets[0].asked) == pytest.approx(1)
    assert repr(found[0]) == repr(found[1])


@pytest.mark.parametrize(
    "shape",
    [{}, {"squeeze": 0.002}, {"squeeze": 1.5, "mean": 0}, {"levels": [-1, 0, 0, 0, 2]}],
    ids=["usual", "nearly constant", "overconfident", "ties"],
)
def test_private_metrics_are_near_the_exact_ones_and_their_intervals_cover(shape):
    rows, mu = scored(20_000, **shape), gaussian_mu(1, 1e-5)
    labels, predictions = rows.table.labels, rows.predictions
    exact = {
        "auc": roc_auc_score(labels, predictions),
        "log_loss": log_loss(labels, predictions),
        "calibration": predictions.mean() / labels.mean(),
    }
    found = [private_figures(SCHEMA, rows, mu, Key.new(seed), 1) for seed in range(100)]
    assert 0.0002 < np.mean([abs(each["metrics"]["auc"] - exact["auc"]) for each in found]) < 0.003
    for name, value in exact.items():
        for kind in ("noise_intervals", "intervals"):
            low, high = np.transpose([each[kind][name] for each in found])
            assert np.mean((low <= value) & (value <= high)) > 0.88, (name, kind)
        errors = [each["metrics"][name] - value for each in found]
        assert np.mean(
            np.diff([each["noise_intervals"][name] for each in found])
        ) < 0.02 + 6 * np.std(errors)
    curve = exact_figures(SCHEMA, rows)["reliability"]
    if "levels" not in shape:
        points = [[list(point.values()) for point in each["reliability"]] for each in found]
        gaps = np.abs(np.array(points) - [list(point.values()) for point in curve])
        assert np.median(gaps.max((1, 2))) < 0.06
    assert all(float(f"{value:.6g}") == value for value in found[0]["metrics"].values())


def test_figures_by_user_do_not_lean_towards_light_users():
    rng = np.random.default_rng(0)
    sizes = np.ceil(rng.lognormal(1.5, 1.3, 4000)).astype(int)
    users = np.repeat(np.arange(1, 4001, dtype=np.uint64), sizes)
    rates = np.repeat(0.5 - 0.07 * np.log(sizes).clip(max=6), sizes)
    rows = scored(users.size, users=users)
    rows.table.labels[:] = rng.random(users.size) < rates
    grouped = bound_users(rows.table, None, LOTTERY)[1]
    rough, fine, exact = (Balance.of(grouped, mu) for mu in (1, 4, math.inf))
    assert 8 < rough.most_rows < fine.most_rows <= exact.most_rows == sizes.max()
    assert (exact.factors == 1).all()
    assert rough.factors.sum() == pytest.approx(users.size)
    assert np.bincount(rough.owners, rough.factors).max() == pytest.approx(rough.most_rows)
    balanced = replace(rows, balance=rough)
    found = [private_figures(SCHEMA, balanced, 1, Key.new(n), rough.most_rows) for n in range(30)]
    rate = rows.table.labels.mean()
    mean = np.mean([each["metrics"]["positive_rate"] for each in found])
    of_eight = np.average(rows.table.labels, weights=np.repeat(np.minimum(8 / sizes, 1), sizes))
    assert abs(mean - rate) < abs(of_eight - rate) / 3
    low, high = np.transpose([each["noise_intervals"]["positive_rate"] for each in found])
    assert np.mean((low <= rate) & (rate <= high)) > 0.85


def test_what_the_noise_drowns_is_not_shown():
    found = private_figures(SCHEMA, scored(20_000, mean=-8), 0.25, Key.new(0), 1)
    assert (found["metrics"]["auc"], found["intervals"]["calibration"]) == (None, None)
    assert found["metrics"]["log_loss"] < 0.02


@pytest.mark.slow
def test_exact_intervals_cover_the_populations_figures_as_they_claim():
    truth = metrics_of(SCHEMA, scored(400_000, 99).blocks())
    found = [exact_figures(SCHEMA, scored(1500, seed))["intervals"] for seed in range(40)]
    assert set(found[0]) == set(truth) - {"rows"}
    names = [name for name in found[0] if name != "calibration_error"]
    covered = [each[n][0] <= truth[n] <= each[n][1] for each in found for n in names]
    assert 0.9 < np.mean(covered) < 0.995


def test_a_users_repeated_rows_do_not_narrow_an_interval():
    users = np.random.default_rng(0).integers(1, 2**64, 500, np.uint64)
    once = scored(500, users=users)
    repeated = once.take(np.tile(np.arange(500), 9))
    one, other = (exact_figures(SCHEMA, r)["intervals"] for r in (once, repeated))
    assert one["auc"] == pytest.approx(other["auc"])
