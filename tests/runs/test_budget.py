"""A budget is never passed, and charges each run exactly once."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import dpads
from dpads import Budget, InputError
from dpads.linear.sums import Sums
from dpads.privacy.accounting.events import GaussianSums, RandomizedResponse
from dpads.privacy.statements.statement import (
    BUDGET_PERIODS,
    ONE_BUDGET_FILE,
    SAME_COLUMNS,
    UNRECORDED_COLUMNS,
)
from dpads.runs import charge
from dpads.runs.checkpoint import OpenRun
from tests.helpers import SCHEMA, make_frame
from tests.runs import doomed

FRAME = make_frame(300)


def fit(
    budget, epsilon=None, frame=FRAME, kind=dpads.HybridPlus, more=(), schema=SCHEMA, **options
):
    is_default = kind is dpads.HybridPlus
    model = dpads.LinearModel(schema) if is_default else dpads.TwoTowerMLP(schema, buckets=16)
    trainer = kind(model, epsilon, **dict(more))
    unit = "user" if "user_column" in options else "row"
    return trainer.fit(frame, budget=budget, verbose=False, unit=unit, **options)


def entries(budget):
    return budget.to_dict()["entries"]


def pay(budget, name, epsilon=1.0, **marks):
    phases = [GaussianSums.calibrated(epsilon, 1e-6).describe() | marks]
    return budget.add([budget.entry(str(name), phases, "row (replace-one)", "")])


@pytest.fixture
def budget(tmp_path):
    return Budget.create(tmp_path / "it's a; budget.db", 8, 1e-6)


def test_52_planned_runs_fit_and_the_53rd_does_not(tmp_path):
    budget = Budget.create(tmp_path / "b", 8, 1e-6, runs=52)
    run = fit(budget)
    assert (run.privacy.epsilon, run.privacy.delta) == (pytest.approx(0.886, abs=1e-3), 1e-6)
    same = charge.Charge(budget, run.privacy, "", is_share=True)
    for number in range(51):
        replace(same, id=str(number)).pay()
    assert 7.99 < budget.spent <= 8
    for epsilon, message in [(None, "All 52 planned runs"), (0.5, "past its limit")]:
        with pytest.raises(InputError, match=message):
            fit(budget, epsilon, out=tmp_path / "run")
    assert (len(entries(budget)), (tmp_path / "run").exists()) == (52, False)


@pytest.mark.parametrize(
    ("kind", "least", "spent"), [(dpads.DPSGD, 0.85, 7.9), (dpads.LabelDP, 0.16, 7.5)]
)
@pytest.mark.slow
def test_each_method_gets_a_share_of_which_52_fit(tmp_path, kind, least, spent):
    budget = Budget.create(tmp_path / "b", 8, 1e-6, runs=52)
    run = fit(budget, kind=kind, more={"epochs": 1, "batch_size": 150})
    for _ in range(51):
        budget.charge(run.privacy)
    assert run.privacy.epsilon > least
    assert spent < budget.spent <= 8  # The Rényi filter counts randomized response for less.


def test_one_run_may_take_the_whole_budget(budget):
    assert pay(budget, "all", 8) == pytest.approx(8, rel=1e-3)
    with pytest.raises(InputError, match="past its limit"):
        pay(budget, "more", 0.01)


@pytest.mark.parametrize("first", [GaussianSums.calibrated(5, 1e-6), RandomizedResponse(2.0)])
def test_what_show_says_still_fits_does_and_no_more(budget, first):
    budget.add([budget.entry("first", [first.describe()], "row (replace-one)", "")])
    largest = budget.to_dict()["next_run"]
    with pytest.raises(InputError, match="past its limit"):
        pay(budget, "second", largest * 1.01)
    assert 7.99 < pay(budget, "second", largest) <= 8


def test_a_year_of_four_week_windows_costs_four_runs(budget, tmp_path):
    days = FRAME.assign(when=np.arange(300) % 28)
    runs = [fit(budget, 1, days.assign(when=days.when + 7 * week)) for week in (0, 1)]
    assert [run.privacy.phases[0]["period"] for run in runs] == [["when", 0, 27], ["when", 7, 34]]
    for week in range(2, 52):
        pay(budget, week, period=["when", 7 * week, 7 * week + 27])
    four = Budget.create(tmp_path / "four", 8, 1e-6)
    assert budget.spent == pytest.approx(max(pay(four, n) for n in range(4)))
    assert 2.1 < budget.spent < 2.15


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        (FRAME.assign(when=FRAME.when.mask(FRAME.index == 7)), {}),
        (FRAME.drop(columns="when"), {}),
        (FRAME, {"user_column": "user"}),
    ],
    ids=["a row without a time", "no time column", "whole users"],
)
def test_a_run_without_a_sure_period_is_charged_to_all(budget, frame, options):
    fit(budget, 1, frame, **options)
    assert entries(budget)[0]["period"] is None


def test_a_sensitive_time_gives_no_period():
    hidden = (replace(c, role="sensitive") if c.kind == "time" else c for c in SCHEMA.columns)
    assert charge.period_covered(replace(SCHEMA, columns=tuple(hidden)), np.arange(3.0)) is None


def test_a_run_is_charged_before_it_uses_a_label_and_once_if_resumed(budget, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    for target, charged in [((charge.Charge, "pay"), 0), ((Sums, "positives"), 1)]:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*target, stop)
            fit(budget, 1, out=tmp_path / "run", resume=bool(charged))
        assert len(entries(budget)) == charged
    for other in (None, Budget.create(tmp_path / "other", 8, 1e-6)):
        with pytest.raises(InputError, match=f"began with the budget {budget.id}"):
            fit(other, 1, more={"delta": 1e-6}, out=tmp_path / "run", resume=True)
    run = fit(budget, 1, out=tmp_path / "run", resume=True)
    assert len(entries(budget)) == 1
    assert run.privacy.budget["spent"] == budget.spent == pytest.approx(1, rel=1e-3)


def test_a_run_that_loses_a_race_leaves_nothing(budget, tmp_path, monkeypatch):
    save = OpenRun.save
    monkeypatch.setattr(OpenRun, "save", lambda *given: (save(*given), pay(budget, "first", 8)))
    with pytest.raises(InputError, match="Nothing was spent"):
        fit(budget, 1, out=tmp_path / "run")
    assert (len(entries(budget)), (tmp_path / "run").exists()) == (1, False)


@pytest.mark.slow
def test_a_refused_model_can_still_be_trained(budget):
    model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
    with pytest.raises(InputError, match="Nothing was spent"):
        dpads.HybridPlus(model, 9).fit(FRAME, budget=budget, unit="row")
    assert dpads.HybridPlus(model, 1).fit(FRAME, budget=budget, unit="row").privacy.epsilon <= 1


def test_a_charged_evaluation_does_not_put_its_model_within_the_budget(budget):
    found = dpads.evaluate(fit(None, 20), FRAME[:5], epsilon=1, budget=budget)
    assert (found.privacy.budget["id"], found.released().privacy.budget) == (budget.id, None)
    assert dpads.evaluate(found.run, FRAME[:5], epsilon=1).released().privacy.delta == 1e-3


def test_an_ancestor_is_charged_once(budget):
    outside = fit(None, 1, more={"delta": 1e-6})
    child = fit(budget, 1, init_from=outside)
    fit(budget, 1, init_from=child)
    assert [entry["note"].split()[0] for entry in entries(budget)] == [
        "the",
        *["HybridPlus.fit"] * 2,
    ]
    assert budget.spent == pytest.approx(1.83, abs=0.02)


def changed(name, /, **settings):
    columns = (replace(c, **settings) if c.name == name else c for c in SCHEMA.columns)
    return replace(SCHEMA, columns=tuple(columns))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("age", {"role": "public"}),
        ("site", {"role": "sensitive"}),
        ("when", {"role": "sensitive"}),
        ("age", {"role": "public", "name": "AGE"}),
    ],
)
def test_a_column_has_one_role_in_all_runs_of_a_budget(budget, name, settings):
    other = changed(name, **settings)
    fit(budget, 1)
    with pytest.raises(InputError, match=f"(?i)The column {name} is {settings['role']} here"):
        fit(budget, 1, schema=other)
    with pytest.raises(InputError, match=f"(?i)The column {name} "):
        dpads.evaluate(fit(None, 1, schema=other), FRAME, epsilon=1, budget=budget)
    fit(budget, 1, schema=changed(name, kind="ignored"))
    assert len(entries(budget)) == 2


def test_a_statement_says_what_its_budget_rests_on(budget):
    first = fit(budget, 1).privacy
    assert {ONE_BUDGET_FILE, BUDGET_PERIODS, SAME_COLUMNS} <= set(first.assumptions)
    assert "if a row's time is the same in each" in " ".join(first.summary().split())
    pay(budget, "a run whose columns are not known")
    second = fit(budget, 1).privacy
    assert UNRECORDED_COLUMNS in second.assumptions
    assert "all protect these columns" in " ".join(second.summary().split())


@pytest.mark.parametrize("later_runs", [0, 2])
def test_a_restored_copy_that_lacks_the_parents_charge_is_refused(budget, tmp_path, later_runs):
    shutil.copy(budget.path, tmp_path / "backup")
    parent = fit(budget, 1)
    shutil.copy(tmp_path / "backup", budget.path)
    for number in range(later_runs):
        pay(budget, number)
    with pytest.raises(InputError, match="an older copy"):
        fit(budget, 1, init_from=parent)
    with pytest.raises(InputError, match="an older copy"):
        dpads.evaluate(parent, FRAME, epsilon=1, budget=budget)
    assert len(entries(budget)) == later_runs


def test_a_budgeted_run_is_continued_outside_its_budget_only_if_asked(cli, budget, tmp_path):
    FRAME.to_csv(log := tmp_path / "log.csv")
    fit(budget, 1, out=tmp_path / "parent")
    line = [
        "train",
        log,
        "--epsilon=1",
        "--init-from",
        tmp_path / "parent",
        "--out",
        tmp_path / "b",
    ]
    assert f"the budget {budget.id}" in cli(*line, code=2).stderr
    assert "budget" not in cli(*line, "--budget=none", "--json")["privacy"]
    assert len(entries(budget)) == 1


def test_a_new_budget_shows_the_share_of_each_planned_run(cli, tmp_path):
    said = cli("budget", "init", tmp_path / "b", "--epsilon=8", "--delta=1e-6", "--runs=52").stdout
    assert "52, each with epsilon 0.886" in said


def test_what_cannot_be_charged_is_refused_at_no_cost(budget, tmp_path):
    pay(budget, "rows")
    with pytest.raises(InputError, match="protects one row"):
        fit(budget, 1, user_column="user")
    with pytest.raises(InputError, match="plans no number of runs"):
        fit(budget)
    with pytest.raises(InputError, match="needs an epsilon"):
        fit(None)
    with pytest.raises(InputError, match="without privacy"):
        dpads.NonPrivate(dpads.TwoTowerMLP(SCHEMA)).fit(FRAME, budget=budget)
    with pytest.raises(InputError, match="column click"):
        fit(budget, 1, FRAME.assign(click="maybe"))
    assert len(entries(budget)) == 1


def test_only_a_budget_of_a_known_version_opens(cli, budget, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("not a database " * 20)
    for name in ("absent", "empty", "text", "."):
        cli("budget", "show", tmp_path / name, code=2)
    assert not (tmp_path / "absent").exists()
    init = ["budget", "init", "--epsilon=1", "--delta=1e-6"]
    assert "already exists" in cli(*init, budget.path, code=2).stderr
    for bad in ("--epsilon=nan", "--delta=0", "--runs=0"):
        cli(*init, tmp_path / "new", bad, code=2)
    with contextlib.closing(sqlite3.connect(budget.path)) as db:
        db.execute("PRAGMA user_version = 4")
    assert "Upgrade dpads" in cli("budget", "show", budget.path, code=2).stderr


@pytest.mark.slow
def test_a_federated_run_takes_its_share(cli, tmp_path):
    cli("budget", "init", file := tmp_path / "b", "--epsilon=8", "--delta=1e-5", "--runs=1")
    cli("synth", "attribution", "--rows=300", "--out", log := tmp_path / "log.tsv")
    line = ["federated", "ads", log, "--model=fm", "--rounds=2", "--clients-per-round=9"]
    privacy = cli(*line, "--budget", file, "--out", tmp_path / "a", "--json")["privacy"]
    assert 7.9 < privacy["epsilon"] == pytest.approx(cli("budget", "show", file, "--json")["spent"])
    assert "planned runs" in cli(*line, "--budget", file, "--out", tmp_path / "b2", code=2).stderr
    assert not (tmp_path / "b2").exists()
    cli("budget", "init", small := tmp_path / "small", "--epsilon=2", "--delta=1e-5")
    child = [*line[:3], *line[4:], "--epsilon=1", "--init-from", tmp_path / "a", "--budget", small]
    assert "past its limit" in cli(*child, "--out", tmp_path / "c", code=2).stderr


@pytest.mark.slow
def test_twenty_kills_leave_the_budget_exactly_right(cli, budget, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("synth", "attribution", "--rows=300", "--out=log.tsv")
    charged_when_killed = set()
    for kill in range(1, 21):
        line = ["train", "log.tsv", "--epsilon=1", f"--budget={budget.path}", f"--out={kill}"]
        assert doomed.run(kill, line) == -9
        charged = len(entries(budget)) - (kill - 1)
        assert charged == 1 if (tmp_path / "drawn").exists() else charged in (0, 1)
        (tmp_path / "drawn").unlink(missing_ok=True)
        charged_when_killed.add(charged)
        cli(*line, *["--resume"] * (tmp_path / f"{kill}/private/checkpoint.npz").exists())
        assert len(entries(budget)) == kill
    assert charged_when_killed == {0, 1}
    runs = cli("account", "runs", *range(1, 21), "--json")
    assert budget.spent == pytest.approx(runs["epsilon"], rel=0.01)


@pytest.mark.slow
def test_of_eight_racing_commands_just_those_that_fit_are_run(cli, tmp_path):
    budget = Budget.create(tmp_path / "b", 2.2, 1e-6)
    cli("synth", "attribution", "--rows=300", "--out", log := tmp_path / "log.tsv")
    line = [sys.executable, "-m", "dpads", "train", log, "--epsilon=1", "--budget", budget.path]
    quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    racing = [
        subprocess.Popen([*line, "--json", "--out", tmp_path / str(n)], **quiet) for n in range(8)
    ]
    printed = [process.communicate()[0] for process in racing]
    assert sorted(process.returncode for process in racing) == [0] * 4 + [2] * 4
    totals = sorted(json.loads(text)["privacy"]["budget"]["spent"] for text in printed if text)
    assert totals == [entry["spent"] for entry in entries(budget)]
    assert sum((tmp_path / str(n)).exists() for n in range(8)) == 4


@pytest.mark.parametrize(
    ("delta", "protects", "role", "refusal"),
    [
        (1e-3, "user by uid (add-remove)", "sensitive", "smaller epsilon or delta"),
        (1e-6, "row (replace-one)", "sensitive", "other users"),
        (1e-6, "user by uid (add-remove)", "public", "price is public here"),
    ],
)
def test_an_entry_must_cover_the_run_that_resumes_it(tmp_path, delta, protects, role, refusal):
    budget = Budget.create(tmp_path / "budget.db", 8, 1e-6)

    def charge(delta, protects, role):
        phases = [GaussianSums.calibrated(2, delta).describe()]
        return budget.add([budget.entry("run", phases, protects, "", {"price": role})])

    first = 1e-6, "user by uid (add-remove)", "sensitive"
    assert charge(*first) == charge(*first)
    with pytest.raises(InputError, match=refusal):
        charge(delta, protects, role)
