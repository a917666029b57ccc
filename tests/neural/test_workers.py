"""Two worker processes on loopback train what one process does."""

import json
import os
import subprocess
import sys

import numpy as np
import portpicker
import pytest

import dpads
from tests.helpers import assert_noise, flat


def on_two_workers(folder, *arguments):
    """Each worker's exit code, output and errors."""
    cluster = {"worker": [f"localhost:{portpicker.pick_unused_port()}" for _ in range(2)]}
    processes = []
    try:
        for index, own in enumerate(arguments):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            with (
                (folder / f"{index}.out").open("w") as out,
                (folder / f"{index}.err").open("w") as err,
            ):
                command = [sys.executable, "-m", "dpads", *map(str, own)]
                environment = {**os.environ, "TF_CONFIG": config}
                processes.append(subprocess.Popen(command, stdout=out, stderr=err, env=environment))
        return [
            (process.wait(240), *((folder / f"{i}.{end}").read_text() for end in ("out", "err")))
            for i, process in enumerate(processes)
        ]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_two_workers_are_charged_once_and_refused_together(cli, tmp_path):
    cli("synth", "attribution", "--rows", 300, "--out", log := tmp_path / "log.tsv")
    budget = dpads.Budget.create(tmp_path / "b", 1.2, 1e-6)
    for name, code in [("first", 0), ("second", 2)]:
        train = ["train", log, "--epsilon=1", "--budget", budget.path, "--out", tmp_path / name]
        for found, _, errors in on_two_workers(tmp_path, train, train):
            assert (found, "Nothing was spent" in errors) == (code, bool(code)), errors
    assert len(budget.to_dict()["entries"]) == 1


@pytest.mark.slow
def test_two_workers_add_the_noise_once_and_spend_what_one_does(cli, tmp_path):
    cli("synth", "display-ads", "--rows", 400, "--out", log := tmp_path / "log.tsv")
    train = ["train", log, "--model=fm", "--buckets=2000", "--epsilon=4", "--split=0.5", "--json"]
    train += ["--epochs=1", "--momentum=0", "--holdout=0.2", "--method=hybrid", "--seed=1"]
    train += ["--no-calibrate", "--out"]  # Which would scale the tables.
    alone = cli(*train, tmp_path / "one")
    results = on_two_workers(tmp_path, [*train, tmp_path / "two"], [*train, tmp_path / "unused"])
    for code, output, errors in results:
        assert code == 0, errors
        assert json.loads(output)["privacy"] == alone["privacy"]
        assert "every interface" in errors
    assert json.loads(results[0][1])["metrics"] == json.loads(results[1][1])["metrics"]
    assert not (tmp_path / "unused").exists()

    for run in (dpads.load(tmp_path / name) for name in ("one", "two")):
        event, schedule = run.privacy.phases[-1], run.settings["phases"]["dp-sgd"]
        rates = schedule["learning_rate"] * (1 + np.cos(np.pi * np.arange(10) / 10)) / 2
        noise = event["noise_multiplier"] * run.settings["clip_norm"] / schedule["batch_size"]
        table = run.model.sensitive_tower.table.get_weights()[0]
        assert_noise(table[8000:10000], noise * np.linalg.norm(rates))  # C9 has three values.


@pytest.mark.slow
def test_two_workers_sum_the_gradients_that_one_does(cli, tmp_path):
    """With whole batches and next to no noise, so that the keys do not matter."""
    cli("synth", "attribution", "--rows", 300, "--out", log := tmp_path / "log.tsv")
    train = ["train", log, "--method=hybrid", "--epsilon=1e4", "--split=0.5", "--user-column=cat2"]
    train += ["--epochs=2", "--batch-size=999", "--label-batch-size=999", "--seed=1", "--out"]
    cli(*train, tmp_path / "one")
    assert [code for code, *_ in on_two_workers(tmp_path, *[[*train, tmp_path / "two"]] * 2)] == [
        0,
        0,
    ]
    one, two = (dpads.load(tmp_path / name).model.sensitive_tower.table for name in ("one", "two"))
    one, two = (flat(table.get_weights()) for table in (one, two))
    large = np.argsort(np.abs(one))[-6:]
    np.testing.assert_allclose(two[large], one[large], rtol=0.3)


@pytest.mark.slow
def test_workers_with_different_data_all_stop(cli, tmp_path):
    for seed in (0, 1):
        cli("synth", "display-ads", "--rows", 99, "--seed", seed, "--out", tmp_path / f"{seed}.tsv")
    train = ["train", "--model=fm", "--method=rr", "--epsilon=1", "--out", tmp_path / "run"]
    for code, _, errors in on_two_workers(
        tmp_path, *([*train, tmp_path / f"{i}.tsv"] for i in "01")
    ):
        assert code == 2
        assert "differ in their data" in errors
