"""`dpads tune`: one epsilon for the trials, the choice and the last run."""

import json
import math

import pytest

import dpads
from dpads.methods import hybrid
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.privacy.accounting.loss import gaussian_mu
from dpads.privacy.randomness import GaussianBudget
from dpads.sweeps import tuning
from tests.helpers import SCHEMA, make_frame

FRAME = make_frame(3000)
SMALL = {"model": ["fm"], "buckets": [16]}


@pytest.mark.slow
def test_it_chooses_the_good_setting_and_all_that_ran_is_within_epsilon(cli, tmp_path, monkeypatch):
    squares, plans, keys = [], [], []
    release, steps, last_run = GaussianBudget.release, DpSgdPhase.steps, tuning._Trials.last_run

    def releasing(budget, sums, sensitivity, share):
        squares.append(budget.mu**2 * share)
        return release(budget, sums, sensitivity, share)

    def stepping(phase, key, *rest):
        plans.append(phase.plan), keys.append(key.secret)
        return steps(phase, key, *rest)

    monkeypatch.setattr(GaussianBudget, "release", releasing)
    monkeypatch.setattr(DpSgdPhase, "steps", stepping)
    monkeypatch.setattr(tuning._Trials, "last_run", lambda *_: 1 / 0)
    budget = dpads.Budget.create(tmp_path / "b", 8, 1e-5)
    grid = {**SMALL, "method": ["dp-sgd"], "epochs": [3], "learning_rate": [1e-9, 0.1, 1e38]}
    given = {"grid": grid, "schema": SCHEMA, "budget": budget, "out": tmp_path / "run"}
    frame = make_frame(15_000)  # Enough for the scores' noise never to choose a bad setting.
    with pytest.raises(ZeroDivisionError):
        dpads.tune(frame, 4, unit="row", **given)
    monkeypatch.setattr(tuning._Trials, "last_run", last_run)
    with pytest.raises(dpads.InputError, match="other settings"):
        dpads.tune(frame, 3, resume=True, unit="row", **given)
    run = dpads.tune(frame, 4, resume=True, unit="row", **given)

    assert run.settings["tuning"]["chosen"]["learning_rate"] == 0.1
    assert run.evaluate(make_frame(2000, 1))["auc"] > 0.7
    assert ([plan.rows for plan in plans], len(set(keys))) == ([12_000] * 3 + [15_000], 4)
    # With this much noise, the central limit theorem gives DP-SGD's mu (Bu et al., 2020).
    squares += [
        (2 * p.event.sampling_rate / p.event.noise_multiplier) ** 2 * p.event.steps for p in plans
    ]
    # The diverged trial has no score, and batches this large are a little short of that limit.
    assert 0.9 < math.sqrt(sum(squares)) / gaussian_mu(4, 1e-5) <= 1.001
    assert 3.99 < run.privacy.epsilon <= 4
    assert [entry["epsilon"] for entry in budget.to_dict()["entries"]] == [run.privacy.epsilon]
    assert cli("verify", tmp_path / "run", "--json")["verified"]
    cli("report", tmp_path / "run", "--out", tmp_path / "card.html")

    manifest = json.loads((path := tmp_path / "run/release/release.json").read_text())
    manifest["settings"]["tuning"]["score_mu"] *= 3
    path.write_text(json.dumps(manifest))
    assert "past the tuning's limit" in cli("verify", tmp_path / "run", code=1).output


@pytest.mark.long
def test_whole_users_and_randomized_response_fit_too(cli, tmp_path):
    grid = {**SMALL, "method": ["rr", "hybrid-plus"]}
    users = {"user_column": "user", "max_rows_per_user": 2, "seed": 0}
    other = make_frame(500, 1)
    run = dpads.tune(FRAME, 4, grid=grid, schema=SCHEMA, validation_data=other, **users)
    run.save(tmp_path / "run")
    assert (run.privacy.unit, run.privacy.phases[0]["pure_epsilon"]) == ("user", 2)
    assert "seed is secret" in run.privacy.summary()
    assert cli("verify", tmp_path / "run", "--json")["verified"]


@pytest.mark.slow
def test_a_label_phase_that_the_auto_split_would_give_goes_to_the_last_run(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setitem(hybrid._LEAST_WORTH, False, 100)
    grid = {**SMALL, "method": ["hybrid"], "epochs": [0.5, 1]}
    run = dpads.tune(FRAME, 4, grid=grid, schema=SCHEMA, out=tmp_path / "run", unit="row")
    found = run.settings["tuning"]
    assert [len(trial["phases"]) for trial in found["trials"]] == [1, 1]
    # Both phases shrink until DP-SGD fits its share of mu, so some of the 1 stays unspent.
    assert found["last_run"][0]["mechanism"] == "randomized-response"
    assert 0.6 < found["last_run"][0]["epsilon"] <= run.privacy.phases[0]["pure_epsilon"] == 1
    assert cli("verify", tmp_path / "run", "--json")["verified"]


def test_without_lists_there_is_a_default_grid():
    points = tuning._candidates(SCHEMA, None)
    assert [point.get("model") for point in points] == ["linear", "mlp", "fm", "dcn"]
    assert [p["crosses"] for p in tuning._candidates(SCHEMA, {"model": ["linear"]})] == [0, 8, 16]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--epochs 1,2", "needs an epsilon"),
        ("--epsilon 4 --epochs 1", "nothing to choose"),
        ("--epsilon 4 --method rr,non-private", "without privacy"),
        ("--epsilon 4 --epochs 1,2 --holdout user", "not users"),
        ("--epsilon 4 --epochs 1,2 --delta 1e-12", "For tuning, delta"),
        (f"--epsilon 4 --epochs {','.join(map(str, range(1, 66)))}", "limit of 64"),
    ],
    ids=range(6),
)
def test_bad_settings_are_refused_and_leave_nothing(cli, tmp_path, more, message):
    cli("synth", "attribution", "--rows=200", "--out", log := tmp_path / "log.tsv")
    assert message in cli("tune", log, *more.split(), "--out", tmp_path / "run", code=2).stderr
    assert list(tmp_path.iterdir()) == [log]
