"""A refresh corrects what has changed, leaves the rest, and reads rows only through its sums."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from dpads import Column, Schema
from dpads.data.ads.reader import read_table
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.linear.carry import blank_head
from dpads.linear.refresh import refresh
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.randomness import GaussianBudget, Key
from tests.helpers import SCHEMA
from tests.linear.test_privacy import (
    FRAME,
    VALUES,
    Transcript,
    contents,
    distances,
    fitted,
    neighbours,
)

ONE_NUMBER = Schema((Column("y", "label"), Column("x", "numeric", "public")))
LOGITS = np.random.default_rng(0).normal(-3, 1, 40_000)


def refreshed(true_logits, epsilon, seed=0, has_slope=True):
    """The new logits of a model that says `LOGITS`, for labels that follow `true_logits`."""
    labels = np.random.default_rng(seed).random(LOGITS.size) < special.expit(true_logits)
    table = Table(LOGITS[:, None], np.zeros((LOGITS.size, 0)), labels.astype("f"))
    budget = GaussianBudget(GaussianSums.calibrated(epsilon, 1e-6).mu, Key.new(seed))
    sums = Sums(Shards.of(table), budget, ONE_NUMBER, 0, lambda rows: rows.public[:, 0])
    head = blank_head(ONE_NUMBER.features) if has_slope else None
    head, factor = refresh(sums, head)
    assert budget.remaining == pytest.approx(0, abs=1e-9)
    return head.intercept + factor * LOGITS


@pytest.mark.parametrize("has_slope", [True, False])
@pytest.mark.parametrize("odds", [0.1, 0.5, 2, 10])
def test_a_changed_rate_is_corrected(odds, has_slope):
    truth = LOGITS + math.log(odds)
    found = refreshed(truth, 1, has_slope=has_slope)
    assert special.expit(found).mean() == pytest.approx(special.expit(truth).mean(), rel=0.1)
    assert has_slope or np.ptp(found - LOGITS) < 1e-9


@pytest.mark.parametrize("slope", [0.5, 1.5])
def test_a_changed_slope_is_corrected(slope):
    assert refreshed(slope * (LOGITS + 3) - 3, 1).std() == pytest.approx(slope, abs=0.08)


@pytest.mark.parametrize("epsilon", [1e-4, 0.003, 0.03])
def test_a_tiny_epsilon_does_no_harm(epsilon):
    errors = [np.abs(refreshed(LOGITS, epsilon, seed) - LOGITS).mean() for seed in range(8)]
    assert np.mean(errors) < 0.02


@pytest.mark.parametrize(
    ("by_user", "schema"),
    [
        pytest.param(False, SCHEMA, id="rows"),
        pytest.param(True, VALUES, id="users' weighted values"),
        pytest.param(True, SCHEMA, id="users", marks=pytest.mark.slow),
        pytest.param(False, VALUES, id="weighted values", marks=pytest.mark.slow),
    ],
)
def test_a_neighbour_moves_no_sum_past_its_sensitivity_and_nothing_else(start, by_user, schema):
    """Privacy rules 1 and 7: given the same noisy sums, a neighbour gives the very same model."""

    def towers(rows):  # Some ages give a huge logit, and a missing one no number.
        ages = rows.sensitive[:, 0]
        return np.where(ages == 0, np.nan, (ages - 4.0) ** 3)

    def result(frame, transcript):
        table = read_table(frame.assign(click=0), SCHEMA)
        table = replace(table, labels=frame.click.to_numpy(np.float32))
        if schema is VALUES:
            table = replace(table, weights=np.minimum(frame.age.fillna(0).to_numpy() / 20, 1))
        table = replace(table, users=np.arange(900, dtype=np.uint64) // 3 + 1)
        with transcript.budget() as budget:
            sums = (UserSums if by_user else Sums)(
                Shards.of(table, by_user), budget, schema, 0, towers
            )
            head, factor = refresh(sums, start)
        return np.append(contents(head), factor)

    first = Transcript()
    expected = result(FRAME[:900], first)
    assert any(call[0].ndim == 2 for call in first.calls)  # Every term was checked.
    largest = 0
    for frame in neighbours(3 if by_user else 1):
        second = Transcript(first)
        np.testing.assert_array_equal(result(frame[:900], second), expected)
        largest = max(largest, *distances(first, second))
    assert 0.6 < largest <= 1 + 1e-9


@pytest.fixture(scope="module")
def start():
    return fitted(FRAME[::-1], Transcript(), False, None)
