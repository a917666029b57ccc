"""The first run settles a budget's filter for good, and every planned run still fits."""

import contextlib
import functools
import shutil
import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest

import dpads
from dpads import Budget, InputError
from dpads.audit.verify import verify
from dpads.privacy.accounting.composition import Period
from dpads.privacy.accounting.events import GaussianSums, SampledGaussian
from dpads.privacy.accounting.loss import PrivacyLoss
from tests.helpers import SCHEMA, make_frame

DELTA = 1e-8
LONG_LOG = SampledGaussian(0.78686, 0.0007, 2800, DELTA)  # Its epsilon is 1.
PRICED = {}  # Pricing a sampled run takes a second.
STORED = Path(__file__).parents[1] / "stored" / "6f25934"


def linear(epsilon):
    event = GaussianSums.calibrated(epsilon, DELTA)
    return event, event.loss


@functools.cache
def dp_sgd(epsilon):
    """Its noise falls with `epsilon` much as calibrated noise would, without the search."""
    event = replace(LONG_LOG, noise_multiplier=0.78686 * epsilon**-0.2)
    return event, event.loss


def entries(budget, event, count, name="", **fields):
    key = event, budget.epsilon, budget.delta
    if key not in PRICED:
        PRICED[key] = budget.entry("", [event.describe()], "row (replace-one)", "")
    return [replace(PRICED[key], id=f"{name}{n}", **fields) for n in range(count)]


@pytest.fixture
def budget(tmp_path):
    return Budget.create(tmp_path / "budget", 8, DELTA)


@pytest.mark.slow
def test_123_runs_fit_in_each_period_and_show_says_what_is_left(cli, budget):
    for start in (0, 7):
        runs = entries(budget, LONG_LOG, 124, f"{start}-", period=Period("day", start, start + 6))
        budget.add(runs[:123])
        with pytest.raises(InputError, match="past its limit"):
            Budget(budget.path).add(runs[123:])
    assert "Renyi" in cli("budget", "show", budget.path).stdout
    largest = budget.to_dict()["next_run"]
    with pytest.raises(InputError, match="past its limit"):
        budget.add(entries(budget, linear(largest * 1.01)[0], 1))
    assert 7.999 < budget.add(entries(budget, linear(largest)[0], 1)) <= 8


def test_after_another_first_run_the_union_still_admits_most_of_them(budget):
    budget.add(entries(budget, LONG_LOG, 1), dry_run=True)
    assert budget.to_dict()["filter"] is None
    budget.add(entries(budget, linear(0.01)[0], 1, "first"))
    budget.add(entries(budget, LONG_LOG, 99))
    with pytest.raises(InputError, match="past its limit"):
        budget.add(entries(budget, LONG_LOG, 2, "more"))
    assert budget.to_dict()["filter"] == "union"


def test_an_ancestors_result_was_seen_so_nothing_is_chosen_after_it(budget):
    ancestor, child = entries(budget, LONG_LOG, 2)
    budget.add([replace(ancestor, is_ancestor=True), child])
    assert budget.to_dict()["filter"] == "union"


def test_an_ancestor_that_is_charged_later_brings_the_union_back(budget):
    *runs, last = entries(budget, LONG_LOG, 110)  # The union has room for 100.
    budget.add(runs[:1])
    assert budget.add([*runs, last], dry_run=True) <= 8
    with pytest.raises(InputError, match="past its limit"):
        budget.add([*runs, replace(last, is_ancestor=True)])
    assert budget.add([replace(last, is_ancestor=True)]) <= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "shares"), [((dp_sgd, linear), (2.35, 0.897)), ((linear, dp_sgd), (0.939, 0.5))]
)
def test_any_mix_of_planned_runs_fits_and_a_resume_finds_its_share(tmp_path, methods, shares):
    budget = Budget.create(tmp_path / "budget", 8, DELTA, runs=52)
    first = budget.share().fill(methods[0])
    planned = entries(budget, first[1], 26, "first", is_share=True)
    second = budget.share(planned).fill(methods[1])
    budget.add(planned)
    assert [budget.share().fill(method) for method in methods] == [first, second]
    assert (first[1].epsilon, second[1].epsilon) == pytest.approx(shares, rel=0.03)
    assert budget.add(entries(budget, second[1], 26, "second", is_share=True)) <= 8
    assert sum([first[1].loss, second[1].loss] * 26, PrivacyLoss()).epsilon(DELTA) < 8
    of_linear = (first, second)[methods.index(linear)]
    assert budget.to_dict()["share"] == pytest.approx(of_linear[0], rel=1e-3)


@pytest.mark.slow
def test_dp_sgd_on_small_batches_settles_the_filter_unless_it_has_a_parent(tmp_path):
    def fit(budget, **options):
        model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
        trainer = dpads.DPSGD(model, epochs=0.1, batch_size=4)
        return trainer.fit(make_frame(1000), budget=budget, unit="row", verbose=False, **options)

    budgets = [Budget.create(tmp_path / name, 8, 1e-6, runs=20) for name in "ab"]
    parent = fit(budgets[0], out=tmp_path / "run")
    child = fit(budgets[1], init_from=parent)
    assert [budget.to_dict()["filter"] for budget in budgets] == ["renyi", "union"]
    assert parent.privacy.epsilon > 1.5 * child.privacy.phases[-1]["epsilon"]
    assert not any(verify(tmp_path / "run" / "release").values())


def test_a_stored_budget_keeps_its_filters(tmp_path):
    budget = Budget(shutil.copy(STORED / "later-budget", tmp_path))
    shown = budget.to_dict()
    assert budget.spent == pytest.approx(max(entry["spent"] for entry in shown["entries"]))
    runs = [
        replace(e, protects=shown["entries"][0]["protects"]) for e in entries(budget, LONG_LOG, 30)
    ]
    assert budget.add(runs[:3], dry_run=True) < 8
    with pytest.raises(InputError, match="past its limit"):
        budget.add(runs)


@pytest.mark.parametrize("damage", ["DELETE FROM filter", "UPDATE filter SET renyi_share = 0.5"])
def test_a_damaged_filter_is_refused_and_not_settled_again(budget, damage):
    budget.add(entries(budget, linear(1)[0], 1))
    with contextlib.closing(sqlite3.connect(budget.path)) as db, db:
        db.execute(damage)
    with pytest.raises(InputError, match=r"The filter of .* is damaged"):
        budget.add(entries(budget, LONG_LOG, 1, "next"))
