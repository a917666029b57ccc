"""On few rows, few users or few positives, the linear fit falls back to a private constant."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from dpads import Column, Schema
from dpads.data.ads.reader import read_table
from dpads.data.shards import Shards
from dpads.linear.by_row import Point, Residuals
from dpads.linear.features import KeptTerm
from dpads.linear.fit import fit_head
from dpads.linear.labels import Labels
from dpads.linear.layout import Features, Layout
from dpads.linear.level import measure_level
from dpads.linear.model import ColumnTable, log_exposures
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.linear.terms import column_term
from dpads.linear.user_sums import UserSums
from dpads.privacy.randomness import GaussianBudget, Key
from tests.linear.test_privacy import FRAME, Transcript, contents, distances, fitted, neighbours
from tests.linear.test_users import shards_of

MU = 0.237  # Of epsilon 1.
SETTINGS = LinearSettings(round_steps=(4, 4), crosses=0)
COLUMNS = Column("ad", "categorical", "public"), Column("os", "categorical"), Column("user", "user")
SCHEMA = Schema((Column("y", "label"), *COLUMNS), unread=("user",))


def flat_log(units, rows_each, rate):
    """No column tells anything."""
    rng = np.random.default_rng(0)
    rows = units * rows_each
    labels = 1 * (rng.permutation(rows) < rate * rows)
    ads, systems = rng.integers(0, [[5], [2]], (2, rows))
    users = np.arange(rows) // rows_each
    return pd.DataFrame({"y": labels, "ad": ads, "os": systems, "user": users})


def excess_loss(rate, predictions):
    """Over the loss of the true rate."""
    divergence = special.rel_entr(rate, predictions) + special.rel_entr(1 - rate, 1 - predictions)
    return divergence.mean()


@pytest.mark.parametrize(
    ("units", "rows_each", "rate", "labelled"),
    [(30, 20, 0.3, 1.0), (200, 1, 0.1, 1.0), (200, 1, 0.1, None), (1000, 1, 0.005, 1.0)],
    ids=["users", "rows", "rows of a hidden number", "positives"],
)
def test_a_fit_with_nothing_to_learn_is_about_as_good_as_a_private_constant(
    units, rows_each, rate, labelled
):
    log = flat_log(units, rows_each, rate)
    table = read_table(log, SCHEMA)
    kind = UserSums if rows_each > 1 else Sums
    shards = shards_of(log, SCHEMA) if rows_each > 1 else Shards.of(table)
    losses = []
    for seed in range(24):
        sums = kind(shards, GaussianBudget(MU, Key.new(seed)), SCHEMA, 0)
        head, _ = fit_head(sums, SETTINGS, labelled)
        losses.append(excess_loss(rate, special.expit(head.logits(table, SCHEMA))))

    noise = 1 / (MU * units)
    constants = stats.norm.ppf(np.linspace(0.005, 0.995, 100), rate, noise)
    of_constant = excess_loss(rate, constants.clip(noise, 1 - noise))
    assert np.mean(losses) < 2 * of_constant


def test_the_level_allows_for_a_public_exposure():
    label = Column("y", "label", type="count", max=1, exposure="days")
    schema = replace(SCHEMA, columns=(label, Column("days", "numeric", "public"), *COLUMNS))
    table = read_table(flat_log(300, 1, 0.2).assign(days=50), schema)
    means = []
    for seed in range(8):
        sums = Sums(Shards.of(table), GaussianBudget(MU, Key.new(seed)), schema, 0)
        head, _ = fit_head(sums, SETTINGS, None)
        logits = head.logits(table, schema) + log_exposures(table, schema)[:, 0]
        means.append(special.expit(logits).mean())
    np.testing.assert_allclose(means, 0.2, atol=0.1)


def test_a_log_of_ordinary_size_pays_nothing_for_its_level():
    shards = Shards.of(read_table(flat_log(5000, 1, 0.1), SCHEMA))
    sums = Sums(shards, GaussianBudget(MU, Key.new(0)), SCHEMA, 0)
    assert measure_level(sums, Labels(5000, 0.1), 1.0) is None
    assert sums.budget.remaining == 1


@pytest.mark.parametrize("by_user", [False, True], ids=["rows", "users"])
def test_a_neighbour_moves_no_sum_of_the_level_past_its_sensitivity(by_user, monkeypatch):
    """Privacy rules 1 and 7, with a tolerance at which even these rows are too few."""
    monkeypatch.setattr("dpads.linear.level._TOLERANCE", 1e-7 if by_user else 5e-8)
    first = Transcript()
    head = fitted(FRAME, first, by_user, None)
    assert 0.99 < first.costs.sum() <= 1 + 1e-9
    moved = []
    for frame in neighbours(3 if by_user else 1, range(3)):
        second = Transcript(first)
        replayed = fitted(frame, second, by_user, None)
        np.testing.assert_allclose(contents(replayed), contents(head), atol=1e-6)
        moved.append(distances(first, second))
    assert np.max(moved) <= 1 + 1e-5
    # The last two sums calibrate. Before them comes the sensitive features' mean.
    assert np.ndim(first.calls[-3][0]) == 0
    assert np.max(moved, 0)[-3] > 0.1


def test_a_long_list_moves_the_sensitive_features_mean_by_its_sensitivity_at_most():
    schema = Schema((Column("y", "label"), Column("tags", "tokens", max_tokens=9)))

    def transcript(tags):
        rows = read_table(pd.DataFrame({"y": [1], "tags": [" ".join(tags * 9)]}), schema)
        table = ColumnTable.of(
            2**24, np.sort(schema.encode(pd.DataFrame({"tags": ["a b"]}))["sensitive"][0, :2])
        )
        term = column_term(schema, 0, table, None, SETTINGS)
        kept = (KeptTerm.of(term, [(np.full(2, 9.0), 0)], np.inf),)
        features = Features(kept, Layout.of(schema, kept), np.ones(2), np.ones(2))
        with (heard := Transcript()).budget() as budget:
            point = Point(features, np.array([1.0, -1.0]), 0, Residuals.around(0))
            Sums(Shards.of(rows), budget, schema, 0).sensitive_mean(point, 1)
        return heard

    assert distances(transcript("a"), transcript("b")) == [pytest.approx(1)]
