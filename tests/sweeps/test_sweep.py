import csv
import re
import shlex

import pytest
from matplotlib.text import Text

import dpads
from dpads.neural.phases.dp_sgd import DpSgdStep
from dpads.sweeps.ads import AdsSweep
from dpads.sweeps.figures import figures
from dpads.sweeps.record import Sweep
from dpads.sweeps.summary import Summary
from tests.helpers import make_frame


@pytest.fixture(scope="module")
def log(cli, tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "<b>clicks & co.tsv"
    cli("synth", "display-ads", "--rows", 1500, "--out", path)
    return path


@pytest.mark.slow
def test_a_sweep_resumes_shares_its_steps_and_reports(cli, log, tmp_path, monkeypatch):
    arguments = ["sweep", log, "--model=fm", "--method=hybrid,rr", "--epsilon=1,4", "--split=0,0.5"]
    arguments += ["--epochs=1", "--repeats=2", "--seed=0", "--out", tmp_path / "sweep"]
    calls, traced, train, trace = [], [], AdsSweep.__call__, DpSgdStep.__init__

    def fail_once(runs, *arguments):
        calls.append(arguments)
        return 1 / 0 if len(calls) == 3 else train(runs, *arguments)

    monkeypatch.setattr(AdsSweep, "__call__", fail_once)
    monkeypatch.setattr(DpSgdStep, "__init__", lambda *a: traced.append(1) or trace(*a))
    with pytest.raises(ZeroDivisionError):
        cli(*arguments)
    result = cli(*arguments, "--json")
    assert (len(result["runs"]), len(calls), len(traced)) == (14, 15, 1)
    assert len({seed for *_, seed in calls}) == 14
    assert len({run["auc"] for run in result["runs"]}) == 14
    assert result["privacy"]["epsilon_sum"] == pytest.approx(2 * 3 * (1 + 4), rel=1e-3)
    assert 15 < result["privacy"]["epsilon"] < 25
    total = cli("account", "runs", tmp_path / "sweep", "--json")
    assert total["epsilon"] == result["privacy"]["epsilon"]

    with (tmp_path / "sweep/results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    reference = sum(float(row["auc"]) for row in rows if row["method"] == "non-private") / 2
    loss = ((1 - float(rows[-1]["auc"])) - (1 - reference)) / (1 - reference)
    assert float(rows[-1]["relative_auc_loss"]) == pytest.approx(loss)
    page = (tmp_path / "sweep/report.html").read_text("utf-8")
    assert re.findall('<img alt="(.*?)"', page) == [
        "What privacy costs",
        "The effect of --method",
        "The effect of --split",
        "From DP-SGD to randomized response",
        "Calibration",
        "Calibration slope",
        "Reliability",
    ]
    assert re.findall("<h2>(.*?)</h2>", page)[:2] == ["Conclusion", "The data"]
    assert "Public columns, not protected</dt><dd>I1, I3" in page
    assert "<b>clicks" not in page
    assert not re.search('(src|href)="(?!data:)', page)

    monkeypatch.chdir(tmp_path)
    best = cli(*shlex.split(result["best"][-1]["command"])[1:], "--json")
    assert best["privacy"]["epsilon"] == pytest.approx(4, rel=1e-3)
    assert "other data" in cli(*arguments, "--holdout=0.3", code=2).stderr


@pytest.mark.long
def test_a_sweep_under_a_budget_keeps_its_best_model_at_its_whole_cost(
    cli, log, tmp_path, monkeypatch
):
    budget, out = dpads.Budget.create(tmp_path / "b", 3, 1e-5), tmp_path / "sweep"
    line = ["sweep", log, "--buckets=16,32", "--keep-best", "--budget", budget.path, "--out", out]
    assert "Nothing was spent" in cli(*line, "--epsilon=2.5", code=2).stderr
    assert (budget.spent, out.exists()) == (0, False)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(dpads.Run, "write_release", lambda *_: 1 / 0)  # After the first charge.
        cli(*line, "--epsilon=1")
    result = cli(*line, "--epsilon=1", "--json")
    assert len(budget.to_dict()["entries"]) == 2

    best, cost = dpads.load(out / "best"), pytest.approx(result["privacy"]["epsilon"])
    assert 1.4 < best.privacy.epsilon == cost
    assert "chosen on" in best.privacy.summary()
    assert best.model.get_config()["buckets"] == result["best"][0]["settings"]["buckets"]
    assert cli("verify", out / "best", "--json")["verified"]
    assert cli("account", "runs", out, out / "best", "--json")["epsilon"] == cost
    assert "beyond the grid&#x27;s edge" in (out / "report.html").read_text("utf-8")
    more = ["--init-from", out / "best", "--init-data=public", "--out", tmp_path / "child"]
    more.append("--budget=none")
    assert cli("train", log, "--epsilon=1", *more, "--json")["privacy"]["epsilon"] <= 1


def test_charts_name_only_methods_that_ran():
    def result(method, epsilon, share, auc):
        point = {"method": method, "model": "fm"} | ({"epsilon": epsilon} if epsilon else {})
        ran = {"settings": point, "repeat": 0, "seconds": 1, "facts": {"label_share": share}}
        return ran | {"metrics": {"auc": auc}, "privacy": {"epsilon": epsilon, "delta": 0}}

    runs = [("non-private", None, None, 0.8), ("dp-sgd", 1, 0, 0.7), ("rr", 1, 1, 0.6)]
    summary = Summary(Sweep(None, "train", [], {}, [result(*run) for run in runs]))
    texts = [t.get_text() for _, figure in figures(summary) for t in figure.findobj(Text)]
    assert {"dp-sgd", "rr"} <= set(texts)
    assert not [text for text in texts if "hybrid" in text]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "needs budgets"),
        (["--freeze", "--epsilon", "1,x"], "not a valid float"),
        (["--epsilon=1", "--split=0.5,2"], "split must be"),
        (["--epsilon=1", "--model=fm", "--tower-units=8x4"], "applies to none"),
    ],
)
def test_bad_lists_are_refused_before_any_run(cli, log, tmp_path, more, message):
    assert message in cli("sweep", log, "--out", tmp_path / "s", *more, code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_federated_sweep_feeds_the_plan(cli, tmp_path):
    cli("synth", "apps", "--rows", 3000, "--out", records := tmp_path / "records.parquet")
    lists = ["--mechanism=tree", "--noise-multiplier=0.01,300", "--clients-per-round=100"]
    more = [
        "--rounds=25",
        "--local-epochs=1",
        "--server-optimizer=sgd",
        "--server-learning-rate=10",
    ]
    result = cli(
        "federated",
        "sweep",
        "apps",
        records,
        *lists,
        *more,
        "--seed=0",
        "--out",
        tmp_path / "s",
        "--json",
    )
    assert result["privacy"]["epsilon_sum"] == sum(run["spent_epsilon"] for run in result["runs"])
    assert "Noise against utility" in (tmp_path / "s/report.html").read_text("utf-8")
    plan = ["plan", "--population=1000000", "--rounds=25", "--clients-per-round=1000", "--json"]
    for tolerance, noise in ((0.01, 0.1), (1, 3000)):
        found = cli(*plan, "--from-sweep", tmp_path / "s", "--tolerance", tolerance)
        assert found["tree"]["noise_multiplier"] == pytest.approx(noise)


def test_a_sweep_keeps_its_holdout_and_a_deleted_records_key_is_not_used_again(cli, tmp_path):
    """The same key would give other rows the same noise, and take their charge for paid."""
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    (schema := tmp_path / "schema.toml").write_text('[columns]\nclick = "label"\nage = "numeric"')
    make_frame(300).to_csv(log := tmp_path / "log.csv")
    line = ["sweep", log, "--schema", schema, "--budget", budget.path, "--out", tmp_path / "sweep"]
    for epsilons, charged in [("1", 1), ("1", 1), ("1,2", 2)]:
        cli(*line, "--epsilon", epsilons)
        assert len(budget.to_dict()["entries"]) == charged
    (tmp_path / "sweep/sweep.json").unlink()
    cli(*line, "--epsilon", "1", "--seed", 0)
    (tmp_path / "sweep/sweep.json").unlink()
    cli(*line, "--epsilon", "1", "--seed", 0)
    assert len(budget.to_dict()["entries"]) == 4
