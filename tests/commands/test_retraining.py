"""Privacy rule 9: weights from an earlier run bring their cost along."""

import math

import numpy as np
import pandas as pd
import pytest

import dpads
from dpads.privacy.accounting.loss import gaussian_epsilon, gaussian_mu
from tests.helpers import flat

QUICK = ["--epochs=1", "--json"]


def joint(*epsilons):
    """Of runs that are nearly Gaussian mechanisms."""
    mu = math.hypot(*(gaussian_mu(epsilon, 1e-4) for epsilon in epsilons))
    return pytest.approx(gaussian_epsilon(mu, 1e-4), rel=0.02)


@pytest.fixture(scope="module")
def folder(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retraining")
    cli("synth", "attribution", "--rows", 2000, "--out", log := folder / "log.tsv")
    cli("synth", "attribution", "--rows", 2000, "--seed=1", "--out", folder / "other.tsv")
    cli(
        "train",
        log,
        "--model=fm",
        "--epsilon=3",
        "--seed=1",
        "--unit=row",
        *QUICK,
        "--out",
        folder / "first",
    )
    cli(
        "train",
        log,
        "--init-from",
        folder / "first",
        "--epsilon=1",
        *QUICK,
        "--out",
        folder / "second",
    )
    return folder


def retrain(cli, folder, parent, out, *more, code=0, log="log.tsv"):
    arguments = ["train", folder / log, "--init-from", folder / parent, "--out", out]
    return cli(*arguments, *QUICK, *more, code=code)


def test_a_child_starts_from_its_parent_and_adds_its_cost(cli, folder, tmp_path):
    more = ["--epsilon=0.5", "--learning-rate=1e-9", "--no-calibrate"]
    privacy = retrain(cli, folder, "second", tmp_path / "third", *more)["privacy"]
    assert privacy["epsilon"] == joint(3, 1, 0.5)
    assert (privacy["delta"], privacy["delta_sum"]) == pytest.approx((1e-4, 3e-4))
    assert privacy["epsilon_sum"] == pytest.approx(4.5, rel=1e-3)
    assert cli("verify", tmp_path / "third", "--json")["verified"]
    assert "seed is secret" in privacy["assumptions"][0]
    ends = [
        flat(dpads.load(run).model.get_weights()) for run in (folder / "second", tmp_path / "third")
    ]
    np.testing.assert_allclose(ends[0][:-1], ends[1][:-1], atol=1e-5)
    assert ends[1][-1] == 1  # The towers' factor, which training them restores.


@pytest.mark.parametrize(("relation", "runs"), [("disjoint", (3, 1)), ("public", (3, 2))])
@pytest.mark.slow
def test_declared_data_costs_less(cli, folder, tmp_path, relation, runs):
    more = ["--epsilon=2", "--init-data", relation]
    result = retrain(cli, folder, "second", tmp_path / "run", *more, log="other.tsv")
    assert result["privacy"]["epsilon"] == joint(*runs)
    assert "declared" in " ".join(result["privacy"]["assumptions"])


def test_a_run_without_privacy_on_public_data_hides_no_ancestor(cli, folder, tmp_path):
    retrain(cli, folder, "second", tmp_path / "open", "--method=non-private", "--init-data=public")
    last = retrain(
        cli, folder, tmp_path / "open", tmp_path / "last", "--epsilon=1", "--init-data=public"
    )
    assert "earlier run trained at epsilon 3" in last["privacy"]["not_covered"][-1]


def test_account_runs_counts_each_run_once(cli, folder, tmp_path):
    retrain(
        cli,
        folder,
        "first",
        tmp_path / "sibling",
        "--epsilon=2",
        "--init-data=disjoint",
        log="other.tsv",
    )
    runs = [folder / "second", tmp_path / "sibling/release", folder / "first", folder / "second"]
    total = cli("account", "runs", *runs, "--json")
    assert (total["epsilon_sum"], total["delta_sum"]) == pytest.approx((6, 3e-4), rel=1e-3)
    assert total["epsilon"] == joint(3, 1, 2)


def test_costs_that_cannot_be_added_are_refused(cli, folder, tmp_path):
    by_user = ["--epsilon=1", "--user-column=uid"]
    assert (
        "cannot be added" in retrain(cli, folder, "first", tmp_path / "a", *by_user, code=2).stderr
    )
    assert not (tmp_path / "a").exists()
    retrain(cli, folder, "first", tmp_path / "open", "--method=non-private")
    refused = retrain(cli, folder, tmp_path / "open", tmp_path / "b", "--epsilon=1", code=2)
    assert "without privacy" in refused.stderr
    public = retrain(
        cli, folder, tmp_path / "open", tmp_path / "c", "--epsilon=1", "--init-data=public"
    )
    assert "earlier run trained at epsilon 3" in public["privacy"]["not_covered"][-1]
    assert (
        "without privacy"
        in cli("account", "runs", folder / "first", tmp_path / "open", code=2).stderr
    )


@pytest.mark.long
def test_a_downsampled_log_predicts_the_whole_logs_rate(cli, tmp_path):
    cli("synth", "display-ads", "--rows", 20_000, "--out", whole := tmp_path / "whole.csv")
    frame = pd.read_csv(whole, dtype=str)
    frame[(frame.label == "1") | (frame.index % 4 == 0)].to_csv(tmp_path / "kept.csv", index=False)
    options = [
        "--model=fm",
        "--epsilon=8",
        "--epochs=4",
        "--negative-rate=0.25",
        "--eval-data",
        whole,
    ]
    for out, more in {"a": options, "b": [*options[1:], "--init-from", tmp_path / "a"]}.items():
        result = cli(
            "train", tmp_path / "kept.csv", *more, "--seed=0", "--out", tmp_path / out, "--json"
        )
        assert result["metrics"]["calibration"] == pytest.approx(1, abs=0.15)
    assert "odds of a positive label by 4" in " ".join(result["privacy"]["not_covered"])
    more = ["--init-from", tmp_path / "a", "--epsilon=1", "--learning-rate=1e-9", "--holdout=0.5"]
    result = cli("train", whole, *more, *QUICK, "--out", tmp_path / "c")
    assert result["metrics"]["calibration"] == pytest.approx(1, abs=0.15)


def test_a_refused_start_does_not_leave_the_parents_weights_as_new(folder, tmp_path):
    model = dpads.FactorizationMachine(dpads.Schema.attribution())
    budget = dpads.Budget.create(tmp_path / "budget", 0.1, 1e-6)
    with pytest.raises(dpads.InputError, match="past its limit"):
        dpads.DPSGD(model, 1).fit(folder / "log.tsv", init_from=folder / "first", budget=budget)
    with pytest.raises(dpads.InputError, match="trained before"):
        dpads.DPSGD(model, 1).fit(folder / "log.tsv")


@pytest.mark.parametrize("more", [[], ["--holdout=0.2"], ["--method=rr"]], ids=str)
def test_the_parents_very_data_cannot_be_declared_disjoint(cli, folder, tmp_path, more):
    more = ["--epsilon=1", "--init-data=disjoint", *more]
    assert "not disjoint" in retrain(cli, folder, "first", tmp_path / "a", *more, code=2).stderr
    assert not (tmp_path / "a").exists()


def test_a_run_can_be_the_parent_and_knows_its_ancestors_data(folder, tmp_path):
    def fit(log, **options):
        trainer = dpads.DPSGD(dpads.FactorizationMachine(dpads.Schema.attribution()), 1, epochs=1)
        return trainer.fit(folder / log, verbose=False, unit="row", **options)

    child = fit("other.tsv", init_from=dpads.load(folder / "first"), init_data="disjoint")
    assert child.privacy.epsilon == pytest.approx(3, rel=1e-3)
    child.save(tmp_path / "child")
    for parent in (child, tmp_path / "child"):
        with pytest.raises(dpads.InputError, match="not disjoint"):
            fit("log.tsv", init_from=parent, init_data="disjoint")
    by_object, by_folder = (fit("log.tsv", init_from=p) for p in (child, tmp_path / "child"))
    assert by_object.privacy == by_folder.privacy
    assert by_object.privacy.epsilon == joint(3, 1)


def test_an_evaluation_may_overlap_with_every_run_before_it(cli, folder, tmp_path):
    more = ["--epsilon=1", "--init-data=disjoint"]
    retrain(cli, folder, "first", child := tmp_path / "child", *more, log="other.tsv")
    line = ["evaluate", child, folder / "log.tsv", "--epsilon=2", "--out", tmp_path / "both"]
    assert cli(*line, "--json")["release_privacy"]["epsilon"] == joint(3, 2)


def test_a_total_delta_warns_as_a_given_one_does(cli, folder):
    runs = ["account", "runs", folder / "second"]
    assert "not below" not in cli(*runs).stderr
    assert "total delta 0.001 is not below 1 / 2,000" in cli(*runs, "--delta=1e-3").stderr
