import csv
import io
import json
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from click.testing import CliRunner

import dpads
from dpads import federated as fed
from dpads.federated import trainer
from dpads.runs.released.app_model import Decider
from tests.helpers import flat


@pytest.fixture(scope="module")
def files(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("apps")
    cli("synth", "apps", "--rows", 30_000, "--out", folder / "old.parquet")
    cli("synth", "apps", "--rows", 3000, "--seed", 1, "--day", 365, "--out", folder / "new.jsonl")
    cli(
        "synth",
        "apps",
        "--rows",
        3000,
        "--seed",
        2,
        "--day",
        365,
        "--out",
        folder / "public.parquet",
    )
    return folder


@pytest.fixture(scope="module")
def trained(cli, files):
    return cli("federated", "apps", files / "old.parquet", "--rounds", 120, "--seed", 0,
               "--server-learning-rate", 0.01, "--out", files / "run", "--json")  # fmt: skip


def test_the_defaults_are_the_papers_and_beat_the_most_used_app(trained):
    privacy, metrics = trained["privacy"], trained["metrics"]
    assert (privacy["delta"], privacy["adjacency"]) == (1e-6, "add-remove")
    assert 1.99 < privacy["epsilon"] <= 2
    assert metrics["accuracy"] > metrics["most_used_accuracy"] + 0.02


def test_fine_tuning_the_top_leaves_the_rest_and_sets_thresholds_on_public_data(
    cli, files, trained, tmp_path
):
    result = cli("federated", "apps", files / "new.jsonl", "--init-from", files / "run",
                 "--fine-tune", "top", "--mechanism", "tree", "--rounds", 3,
                 "--local-epochs", 1,
                 "--clients-per-round", 500, "--public-data", files / "public.parquet",
                 "--disambiguation-rate", 0.3, "--out", tmp_path / "run", "--json")  # fmt: skip
    old, new = (dpads.load(folder / "run") for folder in (files, tmp_path))
    pairs = zip(old.model.layers, new.model.layers, strict=True)
    moved = [
        a.name for a, b in pairs if not np.array_equal(flat(a.get_weights()), flat(b.get_weights()))
    ]
    assert moved == ["mixer", "top"]
    assert new.evaluate(files / "public.parquet")["disambiguation_rate"] == pytest.approx(
        0.3, abs=0.002
    )
    assert "earlier run" in result["privacy"]["not_covered"][-1]


def test_the_central_baseline_is_not_private_and_takes_no_budget(cli, files, tmp_path):
    command = [
        "federated",
        "apps",
        files / "old.parquet",
        "--central",
        2,
        "--out",
        tmp_path / "run",
    ]
    assert "--epsilon does not apply" in cli(*command, "--epsilon", 1, code=2).stderr
    result = cli(*command, "--json")
    assert result["privacy"]["epsilon"] is None
    assert result["metrics"]["accuracy"] > result["metrics"]["most_used_accuracy"]


def test_thresholds_are_never_set_on_the_private_records(cli, files, tmp_path):
    command = [
        "federated",
        "apps",
        files / "new.jsonl",
        "--disambiguation-rate",
        0.1,
        "--out",
        tmp_path / "r",
    ]
    assert "go together" in cli(*command, code=2).stderr
    assert (
        "both private and public"
        in cli(*command, "--public-data", files / "new.jsonl", code=2).stderr
    )


def test_predict_names_an_action_and_its_apps(cli, files, trained):
    printed = cli("predict", files / "run", files / "new.jsonl", "--keep", "choice").stdout
    rows = list(csv.DictReader(io.StringIO(printed)))
    sizes = {(row["action"], min(len(json.loads(row["apps"])), 2)) for row in rows}
    assert sizes == {("launch", 1), ("list", 2), ("ask", 0)}
    direct = np.mean(
        [row["action"] == "launch" and json.loads(row["apps"]) == [row["choice"]] for row in rows]
    )
    assert (
        direct == cli("evaluate", files / "run", files / "new.jsonl", "--json")["metrics"]["cder"]
    )


def test_the_lite_model_goes_from_raw_signals_to_the_same_actions(cli, files, trained):
    cli("export", files / "run", "--format", "tflite", "--out", files / "model.tflite")
    requests = fed.read_requests(files / "new.jsonl").requests.take(slice(300))
    expected = Decider(dpads.load(files / "run").model)(requests)
    lite = tf.lite.Interpreter(str(files / "model.tflite")).get_signature_runner()
    found = lite(context=requests.context, candidates=requests.candidates, present=requests.present)
    np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-4)
    for name in ("action", "leader", "offered"):
        np.testing.assert_array_equal(found[name], expected[name])


def test_a_usage_log_converts_and_trains(cli, tmp_path):
    rng = np.random.default_rng(0)
    log = {
        "user": rng.integers(0, 60, 900),
        "time": rng.integers(0, 10**6, 900),
        "app": rng.choice(list("abc"), 900),
    }
    pd.DataFrame(log).to_csv(tmp_path / "log.csv")
    assert (
        cli("convert", tmp_path / "log.csv", "--out", tmp_path / "a.parquet", "--json")["rows"]
        == 900
    )
    result = cli("federated", "apps", tmp_path / "a.parquet", "--mechanism", "blt", "--rounds", 2,
                 "--clients-per-round", 10, "--local-epochs", 1, "--max-examples", 8,
                 "--out", tmp_path / "run", "--json")  # fmt: skip
    assert result["metrics"]["requests"] > 0


@pytest.mark.long
def test_the_script_makes_the_papers_tables_and_figures(tmp_path, monkeypatch):
    # Its nine runs compile faster with one epoch and a plain loop.
    monkeypatch.setattr(trainer, "LocalWork", lambda *_: fed.LocalWork(1))
    monkeypatch.setattr(trainer, "Rounds", partial(fed.Rounds, vectorize=False))
    script = runpy.run_path(str(Path(__file__).parents[2] / "federated" / "app_selection.py"))
    result = CliRunner().invoke(
        script["main"],
        ["--scale=0.002", "--rounds=2", f"--plots={tmp_path}"],
        catch_exceptions=False,
    )
    assert "high budget, tree" in result.stdout
    assert "top fine-tuned" in result.stdout
    assert len(list(tmp_path.glob("*.png"))) == 2
