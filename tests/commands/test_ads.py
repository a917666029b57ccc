import csv
import json
import subprocess
import sys

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score


@pytest.fixture(scope="module")
def log(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("ads") / "clicks.csv"
    cli("synth", "display-ads", "--rows", 4000, "--out", path)
    return path


@pytest.fixture(scope="module")
def run(cli, log):
    cli("train", log, "--epsilon", 4, "--epochs", 2, "--out", log.with_name("run"))
    return log.with_name("run")


@pytest.mark.parametrize(
    ("method", "model", "mechanisms"),
    [
        ("hybrid-plus", "linear", ["gaussian-sums"]),
        ("hybrid-plus", "fm", ["gaussian-sums-and-poisson-gaussian"]),
        ("hybrid", "fm", ["randomized-response", "poisson-gaussian"]),
        ("dp-sgd", "mlp", ["poisson-gaussian"]),
        ("rr", "fm", ["randomized-response", "laplace-sums"]),
        ("rr", "mlp", ["randomized-response", "laplace-sums"]),
        ("non-private", "fm", []),
    ],
)
@pytest.mark.slow
def test_every_method_learns(cli, log, tmp_path, model, method, mechanisms):
    budget = ["--epsilon", 8] if mechanisms else []
    budget += ["--split", 0.5] * (method == "hybrid")
    result = cli("train", log, "--out", tmp_path / "run", "--method", method, "--model", model,
                 "--holdout", 0.25, "--seed", 0, *budget, "--json")  # fmt: skip
    assert result["metrics"]["auc"] > 0.6
    assert [phase["mechanism"] for phase in result["privacy"]["phases"]] == mechanisms
    assert result["privacy"] == json.loads((tmp_path / "run/release/privacy.json").read_text())


@pytest.mark.parametrize("model", ["mlp", "fm"])
@pytest.mark.long
def test_the_defaults_reach_the_target_on_real_rows(cli, real_data, tmp_path, model):
    train, test = (real_data / "criteo" / f"{name}.tsv.gz" for name in ("train", "test"))
    result = cli("train", train, "--eval-data", test, "--epsilon", 4, "--model", model, "--seed", 0,
                 "--out", tmp_path / "run", "--json")  # fmt: skip
    assert result["metrics"]["auc"] > 0.74
    assert result["metrics"]["calibration"] == pytest.approx(1, abs=0.05)


def test_predict_keeps_order_and_text_and_agrees_with_evaluate(cli, log, run, tmp_path):
    frame = pd.read_csv(log, dtype=str)
    notes = ["007", "=1+1", 'a,"b"\nc', "-5", *map(str, range(4, 4000))]
    frame.drop(columns="label").assign(Note=notes).to_csv(tmp_path / "new.csv", index=False)
    cli("predict", run, tmp_path / "new.csv", "--keep", "note", "--out", tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["note", "probability"]
    assert [row[0] for row in rows] == ["007", "'=1+1", *notes[2:]]
    auc = roc_auc_score(frame.label.astype(int), [float(row[1]) for row in rows])
    assert cli("evaluate", run / "release", log, "--json")["metrics"]["auc"] == pytest.approx(auc)
    assert cli("predict", run, log).stdout.split() == ["probability", *(row[1] for row in rows)]


def test_a_failed_prediction_loses_nothing(cli, log, run, tmp_path):
    (tmp_path / "bad.csv").write_text(log.read_text() + "1,2,3\n")
    (tmp_path / "p.csv").write_text("probability\n0.5\n")
    assert (
        "line 4002"
        in cli("predict", run, tmp_path / "bad.csv", "--out", tmp_path / "p.csv", code=2).stderr
    )
    assert (tmp_path / "p.csv").read_text() == "probability\n0.5\n"
    assert "is an input" in cli("predict", run, log, "--out", log, code=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "p.csv"]


def test_export_keeps_the_columns_names(cli, run, tmp_path):
    import tensorflow as tf

    cli("export", run, "--public-only", "--out", tmp_path / "model")
    signature = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    assert {"I1", "C2"} == {"I1", "I2", "C1", "C2"} & set(signature.structured_input_signature[1])


def test_a_config_file_gives_defaults_that_flags_override(cli, log, tmp_path):
    (tmp_path / "c.toml").write_text('method = "rr"\nepsilon = 1\ntower-units = [4, 3]\nepochs = 1')
    result = cli(
        "train",
        log,
        "--config",
        tmp_path / "c.toml",
        "--epsilon",
        2,
        "--out",
        tmp_path / "r",
        "--json",
    )
    assert result["privacy"]["epsilon"] == 2
    assert json.loads((tmp_path / "r/release/model.json").read_text())["config"]["tower_units"] == [
        4,
        3,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a budget"),
        (["--epsilon", "nan"], "epsilon must be"),
        (["--epsilon", 1, "--method", "non-private"], "--epsilon does not apply"),
        (["--epsilon", 1, "--method", "dp-sgd", "--split", 0.5], "--split does not apply"),
        (["--epsilon", 1, "--schema", "nope"], "neither a file nor"),
        (["--epsilon", 1, "--eval-data", "nope.tsv"], "nope.tsv does not exist"),
        (["--epsilon", 1, "--holdout", "time"], "no time column"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(cli, log, tmp_path, arguments, message):
    result = cli("train", log, "--out", tmp_path / "run", *arguments, code=2)
    assert message in result.stderr
    assert not result.stdout
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(cli, log, run):
    assert "already exists" in cli("train", log, "--epsilon", 1, "--out", run, code=2).stderr
    assert "already exists" in cli("synth", "display-ads", "--out", log, code=2).stderr


def test_account_sgd_goes_both_ways(cli):
    setting = ["account", "sgd", "--sampling-rate", 0.1, "--steps", 200, "--delta", 1e-5, "--json"]
    assert cli(*setting, "--noise-multiplier", 3)["epsilon"] == pytest.approx(4.0745, rel=0.002)
    found = cli(*setting, "--epsilon", 2.0037, "--adjacency", "add-remove")
    assert found["noise_multiplier"] == pytest.approx(3, rel=0.002)
    assert "either" in cli(*setting, code=2).stderr


def test_light_commands_load_no_tensorflow(log, tmp_path):
    script = f"""
import sys
from dpads.commands import main
main(["--help"], standalone_mode=False)
assert "numpy" not in sys.modules
for line in ("inspect {log}", "synth attribution --rows 9 --out {tmp_path}/a.tsv",
             "account sgd --noise-multiplier 1 --sampling-rate 1 --steps 1 --delta 1e-5"):
    main(line.split(), standalone_mode=False)
assert "tensorflow" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_the_demo_prints_one_object_and_no_library_noise(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    command = [sys.executable, "-m", "dpads", "demo", "--rows", "3000", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert 3.9 < json.loads(result.stdout)["privacy"]["epsilon"] <= 4
    assert "tensorflow" not in result.stderr.lower()
    assert "left" in result.stderr
