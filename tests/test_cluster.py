"""Reading, training and scoring on a real local Dask cluster."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import dpads
from dpads import InputError, dask_workers
from dpads.cluster import open_workers
from dpads.data.ads.reader import summarize
from dpads.data.formats.parquet import Parquet
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.linear import fit
from dpads.privacy.randomness import GaussianBudget, Key
from tests.helpers import SCHEMA, make_frame
from tests.linear.test_privacy import FRAME, contents

pytestmark = pytest.mark.slow


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip for each in sockets if each.status == "LISTEN"}


def assert_all_end(processes):
    deadline = time.monotonic() + 30
    while alive := [each for each in processes if is_running(each)]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.1)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **settings) as cluster, Client(cluster) as client:
        yield client
        workers = list(map(psutil.Process, client.run(os.getpid).values()))
    assert_all_end(workers)


@pytest.fixture
def days(tmp_path, monkeypatch):
    """Each has rows of all users, and one has none. They make several shards."""
    monkeypatch.setattr("dpads.data.shards._MOST_ROWS", 800)
    monkeypatch.chdir(tmp_path)  # The workers have another folder.
    Path("days").mkdir()
    for day, (start, stop) in enumerate([(0, 1000), (1000, 1000), (1000, 2200), (2200, 3000)]):
        FRAME[start:stop].to_parquet(f"days/{day}.parquet")
    return "days"


def train(data, **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA, crosses=3), 8, 1e-6, seed=0)
    return trainer.fit(data, verbose=False, **options)


def assert_same_model(one, other):
    np.testing.assert_allclose(*(contents(run.model.heads[0]) for run in (one, other)), atol=1e-5)


def test_two_workers_give_the_model_of_one_process_and_read_the_files(client, days, monkeypatch):
    monkeypatch.setattr(fit, "_LONG_ROWS", 0)  # So there is a sample too.
    monkeypatch.setattr(fit, "_SAMPLE_EVIDENCE", 0)
    monkeypatch.setattr(fit, "_AMPLE_EVIDENCE", 0)
    monkeypatch.setattr(fit, "_LONG_EARLIER_STEPS", (2, 3))
    alone = train(days, unit="row", holdout="time:0.1")
    monkeypatch.setattr(Parquet, "batches", None)  # In this process.
    shared = train(days, unit="row", holdout="time:0.1", cluster=client, out="run")
    assert_same_model(shared, alone)
    assert shared.metrics["auc"] == pytest.approx(alone.metrics["auc"])
    assert names_in("run/private") == ["checkpoint.npz", "figures.json", "lock", "seen_ids.npz"]


def test_a_worker_killed_in_mid_pass_changes_nothing_and_is_charged_once(client, days, monkeypatch):
    alone = train(days)
    first_workers = set(client.run(os.getpid).values())
    mark, clipped, releases = Path("killed").absolute(), Shards.sum, []
    release = GaussianBudget.release

    def with_a_kill(shards, query):
        is_due = len(releases) == 30

        def killing(shard):
            if is_due and not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return query(shard)

        return clipped(shards, killing if is_due else query)

    def counted(budget, sums, sensitivity, share):
        releases.append((sensitivity / budget.stddev(sensitivity, share)) ** 2)
        return release(budget, sums, sensitivity, share)

    monkeypatch.setattr(Shards, "sum", with_a_kill)
    monkeypatch.setattr(GaussianBudget, "release", counted)
    budget = dpads.Budget.create("budget.db", 20, 1e-6)
    shared = train(days, cluster=client, budget=budget, out="run")
    assert_same_model(shared, alone)
    assert sum(releases) == pytest.approx(shared.privacy.phases[0]["mu"] ** 2)
    assert len(budget._entries()) == 1
    client.wait_for_workers(2)
    assert first_workers - set(client.run(os.getpid).values())


def test_a_key_is_never_sent(client):
    rows = np.ones((9, 1), "f4")
    with open_workers(client) as workers:
        shards = Shards.of(Table(rows, rows), workers=workers)
        budget = GaussianBudget(1, Key.new())
        with pytest.raises(RuntimeError, match="must not leave the driver"):
            shards.sum(lambda _: budget.mu)


def test_adding_answers_again_gives_the_same_sum(client, monkeypatch):
    """Dask may run that task twice, on the very same arrays."""
    answers = [np.ones(2), np.ones(2)]
    for _ in range(2):
        assert dask_workers._total(answers).tolist() == [2, 2]
    monkeypatch.setattr(dask_workers, "_FAN_IN", 2)
    with open_workers(client) as workers:
        assert workers.sum(lambda lane, _: np.eye(5)[lane], range(5)).tolist() == [1] * 5


def test_files_with_keys_may_lack_a_column_as_in_one_process(client, tmp_path, caplog):
    for number, lacking in enumerate([[], ["site"], ["when"]]):
        part = make_frame(200, number).drop(columns=lacking)
        part.to_json(tmp_path / f"{number}.jsonl", orient="records", lines=True)
    expected = summarize(tmp_path, SCHEMA)
    caplog.clear()
    dpads.prepare(tmp_path, tmp_path / ".stores", SCHEMA, cluster=client)
    assert summarize(tmp_path / ".stores", SCHEMA) == expected
    assert "1.jsonl has site" in caplog.text
    shutil.rmtree(min((tmp_path / ".stores").iterdir()))
    with pytest.raises(dpads.InputError, match="only 2 of the 3 stores"):
        summarize(tmp_path / ".stores", SCHEMA)


def test_stores_predictions_and_figures_are_those_of_one_process(client, days):
    run, history = train(days), make_frame(500, seed=1).assign(when=-1)
    assert dpads.prepare(days, "stores", SCHEMA, cluster=client) == len(FRAME)
    assert len(names_in("stores")) > 1
    assert summarize("stores", SCHEMA) == summarize(days, SCHEMA)
    for data in (days, "stores"):
        found = run.predict(data, history=history, cluster=client)
        np.testing.assert_array_equal(found, run.predict(days, history=history))
    for options in ({"by": "site"}, {"epsilon": 4, "seed": 0}):
        one, other = (dpads.evaluate(run, days, cluster=c, **options) for c in (client, None))
        assert one.to_dict() | {"privacy": None} == other.to_dict() | {"privacy": None}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (FRAME[:1000], "holds the same rows as"),
        (make_frame(50, 1).assign(user=lambda log: log.user.str.upper()), "two ids"),
        (make_frame(50, 1).assign(click=7), r"9\.parquet, row 1, column click"),
    ],
)
def test_what_one_process_refuses_is_refused_across_workers(client, days, other, message):
    other.to_parquet("days/9.parquet")
    with pytest.raises(InputError, match=message):
        train(days, cluster=client, out="run")
    with pytest.raises(InputError, match=message):
        dpads.prepare(days, "stores", SCHEMA, cluster=client)
    assert names_in(".") == ["days"]


@pytest.mark.parametrize("cluster", [0, "-1", "--5", 1.5, True, 10_000, "nonsense://here"])
def test_a_bad_cluster_is_refused(cluster):
    with pytest.raises(InputError), open_workers(cluster):
        pass


@contextmanager
def command(*arguments):
    line = [sys.executable, "-m", "dpads", *arguments, "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_killed_driver_leaves_no_process_and_resumes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dpads.prepare(FRAME, "store", SCHEMA)
    cli("budget", "init", "budget.db", "--epsilon=20", "--delta=1e-6")
    line = "train", "store", "--epsilon=8", "--delta=1e-6", "--seed=0", "--crosses=0"
    cli(*line, "--out=alone")
    line += "--budget=budget.db", "--cluster=2", "--out=run"
    journal = tmp_path / "run/private/sums.journal"
    with command(*line) as first:
        while not (journal.exists() and journal.stat().st_size > 30_000):
            assert first.poll() is None
            time.sleep(0.02)
        family = [psutil.Process(first.pid), *psutil.Process(first.pid).children(recursive=True)]
        assert len(family) >= 3
        assert listening(family) == {"127.0.0.1"}
    assert_all_end(family)
    assert journal.exists()
    with command(*line, "--resume") as second:
        while not (family := psutil.Process(second.pid).children(recursive=True))[2:]:
            time.sleep(0.02)
        assert json.load(second.stdout)["rows_used"] == len(FRAME)
    assert_all_end(family)
    assert_same_model(dpads.load("run"), dpads.load("alone"))
    assert len(dpads.Budget("budget.db")._entries()) == 1
    assert not [name for name in names_in("run/private") if name.startswith(".")]
