"""Every benchmark runs, on tiny stand-ins for its data. No timing is judged."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import dpads
from benchmarks.timing import Cost

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]
# These have no command of their own. `app_peers` runs under `--pfl`.
SHARED = {"__init__", "log_peers", "logs", "plots", "stock_models", "timing", "app_peers"}
SCHEMA = """needs_header = true
[columns]
{label} = "label"
site = {{ kind = "categorical", role = "public" }}
group = "categorical"
user = "user"
"""
TIMED_COLUMNS = """article = { kind = "categorical", role = "public" }
time = { kind = "time", role = "public" }
"""
PFL = ["--pfl", sys.executable] if find_spec("pfl") else []
GOOD_AUC = 0.8  # The stand-in's true probabilities reach about 0.87.


def ad_rows(rows, seed):
    rng = np.random.default_rng(seed)
    site = rng.integers(4, size=rows)
    group = rng.integers(2, size=rows)
    click = rng.logistic(size=rows) < 1.5 * site + group - 2.75
    return pd.DataFrame(
        {
            "click": click.astype(int),
            "sale": (click & (rng.random(rows) < 0.5)).astype(int),
            "site": [f"site {number}" for number in site],
            "group": [f"group {number}" for number in group],
            "user": [f"user {number // 3}" for number in range(rows)],
        }
    )


def timed_rows():
    """Twenty weeks, whose last fifth has more clicks, and one article that is new."""
    rows = ad_rows(4000, 2)
    rows["time"] = pd.date_range("2024-01-01", periods=len(rows), freq="3024s")
    is_late = rows.index >= 3200
    rows["article"] = np.where(is_late & (rows.index % 2 == 0), "new", "old")
    rows.loc[is_late & (rows.index % 3 == 0), "click"] = 1
    return rows[~is_late], rows[is_late]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder like that of datasets/real-logs.md, with posts and books."""
    folder = tmp_path_factory.mktemp("data")
    log = folder / "logs" / "adkdd"
    log.mkdir(parents=True)
    ad_rows(3000, 0).to_parquet(log / "train.parquet")
    ad_rows(1000, 1).to_parquet(log / "test.parquet")
    (log / "schema.toml").write_text(SCHEMA.format(label="click"))
    (log / "sale.toml").write_text(SCHEMA.format(label="sale"))
    for name in ("claims", "movielens", "retail"):
        shutil.copytree(log, log.with_name(name))

    timed = log.with_name("ebnerd")
    timed.mkdir()
    for rows, name in zip(timed_rows(), ("train", "test"), strict=True):
        rows.to_parquet(timed / f"{name}.parquet")
    (timed / "schema.toml").write_text(SCHEMA.format(label="click") + TIMED_COLUMNS)

    books = folder / "text" / "public"
    books.mkdir(parents=True)
    (books / "one.txt").write_text("Thank you for your time. I would like to go. " * 50)
    posts = (json.dumps({"user": user, "text": "Thank you for your app."}) for user in range(600))
    (folder / "text" / "startups.jsonl.gz").write_bytes(gzip.compress("\n".join(posts).encode()))
    return folder


@pytest.fixture(autouse=True)
def cheap_graphs(quick, monkeypatch):
    """As under --quick: these graphs run for a moment, so the slow cases too build them cheaply."""
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    stack = tf_stack.extract_stack()
    monkeypatch.setattr(tf_stack, "extract_stack", lambda stacklevel=1: stack)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": quick})


@pytest.fixture
def run(monkeypatch, caplog):
    """Runs a benchmark with other values for its constants, and returns what it printed."""
    monkeypatch.setattr("benchmarks.timing.PAUSE", 0)
    monkeypatch.chdir(ROOT)
    for library in ("dpads", "tensorflow"):  # This restores the levels that a benchmark sets.
        caplog.set_level("ERROR", library)

    def run(name, *arguments, **constants):
        module = import_module(f"benchmarks.{name}")
        for constant, value in constants.items():
            monkeypatch.setattr(module, constant, value)
        result = CliRunner().invoke(module.main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def few_rounds(monkeypatch):
    from dpads.federated import recipes, settings

    def shortened(recipe):
        return lambda *facts: replace(recipe(*facts), rounds=2, clients_per_round=8)

    monkeypatch.setattr("dpads.federated.tasks.apps.app_recipe", shortened(recipes.app_recipe))
    monkeypatch.setattr(recipes, "next_word_recipe", shortened(recipes.next_word_recipe))
    monkeypatch.setitem(settings.DEFAULTS, "ads", replace(settings.DEFAULTS["ads"], rounds=2))


def row(printed, *titles):
    """The other cells of the first row of a table that begins with these."""
    start = f"| {' | '.join(titles)} |"
    lines = [line for line in printed.splitlines() if line.startswith(start)]
    assert lines, printed
    return [cell.strip() for cell in lines[0].removeprefix(start).split("|")[:-1]]


def number(cell):
    return float(re.match(r"[-+\d.,]+", cell)[0].replace(",", ""))


def test_every_benchmark_has_a_case_here_and_a_command_in_the_manual():
    names = {path.stem for path in ROOT.glob("benchmarks/*.py")} - SHARED
    cases = [name for name in globals() if name.startswith("test_")]
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    assert not [name for name in names if not any(c.startswith(f"test_{name}_") for c in cases)]
    assert set(re.findall(r"-m benchmarks\.(\w+)", page)) == names - {"opacus_step"}


@pytest.mark.slow  # So that CI, which leaves out the long tests, sees a name that has gone.
@pytest.mark.needs_tff
def test_every_benchmark_imports():
    names = {path.stem for path in ROOT.glob("benchmarks/*.py")} - {"__init__", "opacus_step"}
    program = "; ".join(f"import benchmarks.{name}" for name in sorted(names))
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_real_logs_scores_against_the_best_reference_and_resumes(run, data, tmp_path):
    results = tmp_path / "results.jsonl"
    methods = ["--method=default", "--method=non-private towers", "--method=LightGBM"]
    arguments = [data, results, "--log=adkdd", *methods, "--epsilon=4"]
    printed = run("real_logs", *arguments, "--repeats=1")
    assert 80 < number(row(printed, "default", "4")[1]) < 120
    assert number(row(printed, "adkdd", "default", "4")[1]) > GOOD_AUC
    assert run("real_logs", *arguments, "--repeats=1") == printed


def test_label_sources_scores_each_source(run, tmp_path):
    names = {"user": "customer", "click": "bulk"}
    for name in ("adkdd", "retail"):
        folder = tmp_path / "logs" / name
        folder.mkdir(parents=True)
        for rows, part in zip(timed_rows(), ("train", "test"), strict=True):
            rows = rows.assign(
                conversion_time=(rows.time + pd.Timedelta("9d")).where(rows.click > 0)
            )
            rows.rename(columns=names if name == "retail" else {}).to_parquet(
                folder / f"{part}.parquet"
            )
    (folder.with_name("adkdd") / "schema.toml").write_text(
        SCHEMA.format(label="click") + TIMED_COLUMNS
    )
    (folder / "schema.toml").write_text(SCHEMA.format(label="bulk").replace("user =", "customer ="))
    given = {"constant_log_loss": 1.0, "best_log_loss": 0.0}
    (tmp_path / "logs" / "reference.json").write_text(json.dumps({"adkdd": given, "retail": given}))
    printed = run(
        "label_sources", tmp_path, "--repeats=1", LATE={"adkdd": (40, "10d")}, TOTALS=["adkdd"]
    )

    def mean(*titles):
        return number(row(printed, *titles)[2])

    assert mean("adkdd", "late, ε 4") > mean("adkdd", "the delay ignored, ε 4")
    assert 0.6 < mean("adkdd", "totals, ε 4") < 1
    assert 0.6 < mean("adkdd", "randomized at ε 2, all columns public") < 1
    assert 0.6 < mean("retail", "any third consents, ε 1") < 1


def test_whole_users_scores_against_both_references_and_resumes(run, data, tmp_path):
    shutil.copytree(data / "logs" / "retail", tmp_path / "logs" / "retail")
    given = {"constant_log_loss": 1.0, "best_log_loss": 0.0, "no_user_log_loss": 0.5}
    (tmp_path / "logs" / "reference.json").write_text(json.dumps({"retail": given}))
    results = tmp_path / "results.jsonl"
    arguments = [tmp_path, results, "--log=retail", "--epsilon=4", "--repeats=1"]
    printed = run("whole_users", *arguments)
    result = json.loads(results.read_text())
    for score, factor in (("with history", 100), ("without", 200)):
        kept = factor * (1 - result[score]["log_loss"])
        assert number(row(printed, score, "4")[1]) == pytest.approx(kept, abs=0.06)
    assert run("whole_users", *arguments) == printed


def test_real_logs_scores_timed_logs_against_the_training_rate(run, tmp_path):
    from benchmarks.logs import TIMED_LOGS

    (tmp_path / "logs").mkdir()
    given = {log: {"best_log_loss": 0.4} for log in TIMED_LOGS}
    (tmp_path / "logs" / "reference.json").write_text(json.dumps(given))
    constant = -0.5 * np.log(0.2) - 0.5 * np.log(0.8)
    shared = {"positive_rate": 0.5, "training_rate": 0.2, "seconds": 1}
    shared |= {"auc": 0.5, "calibration": 1, "calibration_slope": 1}
    results = tmp_path / "results.jsonl"
    with results.open("w") as file:
        for log, boosted in zip(TIMED_LOGS, (0.3, 0.5, 0.5, 0.5), strict=True):
            for method, epsilon, loss in (("default", 1, 0.6), ("LightGBM", None, boosted)):
                cell = {"log": log, "method": method, "epsilon": epsilon, "log_loss": loss}
                print(json.dumps(cell | shared), file=file)
    picture = tmp_path / "plot.png"
    printed = run("real_logs", tmp_path, results, "--plot", picture, run_log=lambda *_: ())
    kept = 100 * (constant - 0.6) / (constant - np.array([0.3, 0.4, 0.4, 0.4]))
    found = list(map(number, row(printed, "default", "1")))
    assert found == pytest.approx([kept.mean(), *kept], abs=0.05)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_real_logs_records_the_mean_for_unseen_ids(run, data, tmp_path):
    from benchmarks.real_logs import Log

    train, test = timed_rows()
    is_new = (test.article == "new").to_numpy()
    ratios = Log(data, "ebnerd").unseen_ratios(np.where(is_new, 0.1, 0.9))
    assert ratios == {"article": pytest.approx(0.1 / test.click[is_new].mean())}

    results = tmp_path / "results.jsonl"
    options = ["--log=ebnerd", "--method=default", "--epsilon=4", "--repeats=1"]
    printed = run("real_logs", data, results, *options)
    result = json.loads(results.read_text())
    assert result["training_rate"] == train.click.mean()
    shown = row(printed, "ebnerd", "article", "default", "4")[0]
    assert number(shown) == round(result["unseen"]["article"], 2)


def test_lightgbm_stops_on_the_latest_tenth_of_a_timed_log(data):
    from benchmarks.log_peers import stopping_rows
    from benchmarks.real_logs import Log

    train, _ = Log(data, "ebnerd").tables
    assert np.flatnonzero(stopping_rows(train)).tolist() == list(range(2880, 3200))


@pytest.mark.filterwarnings("error:.*privacy violation")
@pytest.mark.parametrize("peer, epsilon", [("LightGBM", None), ("DP-EBM", 4)])
def test_each_peer_learns_and_warns_of_no_leak(data, peer, epsilon):
    from benchmarks.log_peers import PACKAGES
    from benchmarks.real_logs import Log

    pytest.importorskip(PACKAGES[peer])
    assert Log(data, "adkdd").run(peer, epsilon)["auc"] > GOOD_AUC


def test_weekly_scores_each_week_with_earlier_rows_only(data):
    from benchmarks.weekly import Replay

    replay = Replay.of(data, "ebnerd", 3, 1.0)
    assert [len(replay.during(week)) for week in range(3)] == [200] * 3
    assert [len(replay.before(week)) for week in range(3)] == [3400, 3600, 3800]
    assert replay.before(1).time.max() < replay.during(1).time.min()


def test_weekly_charges_a_row_once_for_each_run_that_reads_it(run, data):
    from benchmarks.weekly import STRATEGIES
    from dpads.privacy.accounting.loss import gaussian_epsilon, gaussian_mu

    printed = run("weekly", data, "--log=ebnerd", "--weeks=3", "--epsilon=4")
    thrice = gaussian_epsilon(np.sqrt(3) * gaussian_mu(4, 1e-6), 1e-6)
    losses, _, _, totals = zip(*(row(printed, name) for name in STRATEGIES), strict=True)
    assert list(map(number, totals)) == pytest.approx([4, thrice, 4, thrice, 4], rel=0.03)
    assert number(losses[-1]) < number(losses[0])  # The rate has risen since the first model.


def test_real_logs_reports_each_label(run, data, tmp_path):
    options = ["--log=click and sale", "--method=default", "--epsilon=4", "--repeats=1"]
    printed = run("real_logs", data, tmp_path / "results.jsonl", *options)
    assert number(row(printed, "click and sale", "click", "default", "4")[1]) > GOOD_AUC
    assert number(row(printed, "click and sale", "sale", "default", "4")[1]) > 0.65


def test_real_logs_names_the_model_of_every_method():
    from benchmarks.real_logs import METHODS, REFERENCES
    from dpads.methods import catalog

    schema = dpads.Schema.display_ads()
    for name, point in (METHODS | REFERENCES).items():
        assert not catalog.unused(point)
        trainer = catalog.make_trainer(catalog.make_model(schema, point), {**point, "epsilon": 1})
        assert isinstance(trainer.model, dpads.LinearModel) == (name in ("default", "non-private"))


def test_fit_linear_tries_every_constant(run, data):
    from benchmarks.fit_linear import STEPS

    printed = run("fit_linear", data, "--epsilon=4", LOGS=("adkdd", "sale"))
    assert 90 < number(row(printed, "the present constants")[0]) < 110
    assert 90 < number(row(printed, "the other logs' choice")[0]) < 110
    assert re.findall(r"effect of (\w+)", printed) == list(STEPS)


def test_drafts_score_like_the_given_schema(run, data, tmp_path):
    printed = run("drafts", data, tmp_path / "results.jsonl", "--log=adkdd", "--repeats=1")
    assert number(row(printed, "adkdd", "given")[0]) > GOOD_AUC
    assert number(row(printed, "adkdd", "drafted")[0]) > GOOD_AUC


def test_tuning_comes_near_the_best_of_its_grid(run, data):
    grids = {"towers": {"crosses": [0, 2]}}
    printed = run("tuning", data, "adkdd", "--grid=towers", "--repeats=1", GRIDS=grids)
    best, gap = re.search(r"best (\S+);.* gap (\S+)", printed).groups()
    assert float(best) > GOOD_AUC
    assert abs(float(gap)) < 0.05


def test_private_evaluation_finds_that_intervals_cover(run, data):
    printed = run("private_evaluation", data, "--repeats=40", "--epsilon=4", RANDOM_LOGS=("adkdd",))
    exact, covered = re.search(r"adkdd auc: exact (\S+),.* cover (\S+)%\n", printed).groups()
    assert float(exact) > GOOD_AUC
    assert float(covered) >= 85


def test_prepare_compares_with_pandas(run):
    printed = run("prepare", "--rows=500")
    ours, ratio = row(printed, "dpads prepare")
    theirs, _ = row(printed, "pandas")
    assert number(ratio) == pytest.approx(number(ours) / number(theirs), abs=0.06, rel=0.02)


def test_reading_prepares_all_rows_of_every_format(run, cli, tmp_path):
    counts = []

    def in_this_process(*arguments):
        result = cli(*arguments, "--json")
        counts.append(result["rows"])
        return Cost(result, 1.0, 0.0, 0.0)

    printed = run("reading", tmp_path, "--rows=60", PARTS=3, command_cost=in_this_process)
    assert counts[:8] == [60, 600] * 4
    assert set(counts[8:]) == {60, 600}
    assert row(printed, "CSV", "600 rows of 40 columns")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads memory from /proc")
def test_scale_trains_on_every_shape(run, tmp_path):
    sizes = {"ROWS_A_FILE": 2000, "TEST_ROWS": 1000, "WIDE_ROWS": 3000}
    printed = run("scale", tmp_path, "--rows=4000", "--width=4", **sizes)
    used, *_, loss = row(printed, "Display Ads, linear")
    assert used == "4,000"
    assert 0.4 < number(loss) < 0.6
    assert row(printed, "4 columns")[0] == row(printed, "4 tokens")[0] == "3,000"


def test_beside_lightgbm_gives_the_ratio_of_the_times(run, data):
    pytest.importorskip("lightgbm")
    own, other, ratio = row(run("beside_lightgbm", data, "--log=adkdd", "--turns=1"), "adkdd")
    assert float(ratio) == pytest.approx(float(own[:-2]) / float(other[:-2]), rel=0.2)


def test_commands_gives_each_checkout_its_own_release(run, data, tmp_path):
    other = tmp_path / "dpads"
    other.mkdir()
    (other / "__init__.py").touch()
    (other / "__main__.py").write_text(
        "import pathlib, sys\n"
        "if sys.argv[1] == 'train':\n"
        "    release = pathlib.Path(sys.argv[-1], 'release')\n"
        "    release.mkdir(parents=True)\n"
        "    (release / 'mine').write_bytes(bytes(2_000_000))\n"
        "else:\n"
        "    assert pathlib.Path(sys.argv[2], 'release', 'mine').exists()\n"
    )
    printed = run("commands", data, "--log=adkdd", "--turns=1", "--earlier", tmp_path)
    present, earlier, ratios = (
        list(map(number, row(printed, title))) for title in ("present", "earlier", "ratio")
    )
    assert 0 < present[2] < 1
    assert earlier[2] == 2
    assert ratios == pytest.approx(np.divide(present, earlier), rel=0.1, abs=0.01)


def test_commands_times_the_library_and_the_export(run, cli, data, monkeypatch):
    monkeypatch.setattr("benchmarks.commands.Checkout.command", lambda _, *words: cli(*words))
    monkeypatch.setattr("compileall.compile_dir", lambda folder, quiet: None)
    printed = run("commands", data, "--log=adkdd", "--turns=1", "--rates")
    assert re.findall(r"\| (\S+) \| [\d,]+ \|\n", printed) == ["`Run.predict`", "SavedModel"]


@pytest.fixture
def step(monkeypatch):
    """The step's benchmark, with one number and one table on each side."""
    from benchmarks import dp_sgd_step, stock_models

    whole = dpads.Schema.display_ads()
    kept = [column for column in whole.columns if column.name in ("I1", "I2", "C1", "C2")]
    narrow = replace(whole, columns=(*whole.labels, *kept))
    monkeypatch.setattr(dpads.Schema, "display_ads", lambda: narrow)
    for module in (dp_sgd_step, stock_models):
        monkeypatch.setattr(module, "NUMERICS", (1, 1))
        monkeypatch.setattr(module, "TABLES", 1)
    monkeypatch.setattr(dp_sgd_step, "ROWS", 512)
    monkeypatch.setattr(dp_sgd_step, "BATCH", 32)
    return dp_sgd_step


def test_dp_sgd_step_times_the_step_beside_a_fitted_linear_part(step):
    case = step.CASES["users"]
    rows = step.make_data(case, 16)
    phase = step.default_phase(step.make_model(case, rows.schema, 16), rows)
    assert phase.plan.expected_batch_size == pytest.approx(32 / 4)
    assert phase.schedule.preconditioner
    assert np.mean(phase.graphs.linear_logits(phase.table)) == pytest.approx(-1.1, abs=0.5)
    assert step.other_seconds(phase) > 0


def test_dp_sgd_step_compares_models_of_one_size(run, step):
    printed = run("dp_sgd_step", "--model=mlp", "--buckets=16", "--turns=1")
    assert row(printed, "dpads")[1] == "1x"
    assert row(printed, "Keras, not private")
    assert ("TF Privacy" in printed) == (sys.version_info < (3, 12))


@pytest.mark.skipif(not find_spec("opacus"), reason="Opacus is not installed")
def test_opacus_step_has_the_size_of_the_stock_model(capsys):
    from benchmarks import opacus_step, stock_models

    opacus_step.main(16)
    _, size, _ = capsys.readouterr().out.split()
    assert int(size) == stock_models.stock_model("mlp", 16).count_params()


@pytest.mark.skipif(sys.version_info < (3, 12), reason="it needs Keras 3")
def test_own_model_times_and_scores_each_model(run, data):
    known = {"adkdd": {"constant_log_loss": 0.7, "best_log_loss": 0.4}}
    (data / "logs" / "reference.json").write_text(json.dumps(known))
    printed = run("own_model", data, "--turns=1", "--rows=2000")
    assert number(row(printed, "the manual's example")[1]) > 20
    assert number(row(printed, "GRU, ε 4")[1]) < 0.7


def test_serving_times_each_export_and_compares_onnx(run, cli, data):
    (data / "criteo").mkdir(exist_ok=True)
    for name in ("train", "test"):
        cli("synth", "display-ads", "--rows=600", "--out", data / f"criteo/{name}.tsv.gz")
    printed = run("serving", data, "--turns=1", "--log=adkdd")
    assert 0 < number(row(printed, "ONNX, encoded")[0]) < 1000
    assert max(map(float, row(printed, "adkdd"))) < 1e-5


def test_ads_study_scores_every_method_and_size(run, data, tmp_path):
    options = ("--log=adkdd", f"--plot={tmp_path / 'study.png'}")
    small = {"REPEATS": {"adkdd": 1}, "MODELS": ("mlp",), "EPSILONS": (4, 8)}
    sizes = ({"embedding_dim": 2, "buckets": 16}, {})
    printed = run("ads_study", data, tmp_path, *options, **small, SIZES=sizes)
    for method in ("DP-SGD", "Hybrid, split 0.5, frozen", "RR", "not private"):
        assert number(row(printed, "mlp", method)[1]) > GOOD_AUC - 0.05
    assert (tmp_path / "study.png").stat().st_size
    assert (tmp_path / "adkdd" / "report.html").exists()


def test_vocabulary_finds_the_one_unknown_word(run, data):
    printed = run("vocabulary", "words", data, "--repeats=1")
    assert re.search("epsilon 4: 1 real and 0 false.* cover 100.0%", printed)


def test_vocabulary_spends_one_total_on_ids(run, data, few_rounds):
    printed = run("vocabulary", "ids", data, "--repeats=1")
    totals = list(map(float, re.findall(r"total epsilon (\S+),", printed)))
    assert totals == pytest.approx([8, 8, 8], abs=0.1)


def test_gboard_recipe_stays_within_each_epsilon(run, data, few_rounds):
    text = data / "text"
    files = text / "startups.jsonl.gz", text / "public"
    printed = run("gboard_recipe", *files, FEW=16, EPSILONS=(1,), NEXT_WORD_PARTS=("bias",))
    assert 7.9 < number(row(printed, "with 1 discovered words")[0]) <= 8
    assert row(printed, "public vocabulary", "1")
    assert printed.count("(the default)") == 1


def test_gboard_study_states_both_epsilons(run, data, tmp_path):
    text = data / "text"
    options = ["--rounds=5", "--clients-per-round=6", "--plot", tmp_path / "plot.png"]
    printed = run("gboard_study", text / "startups.jsonl.gz", text / "public", *options)
    for name in ("tree", "BLT", "DP-FedAvg"):
        _, own, imitated = row(printed, name)
        assert number(own) > 100 * number(imitated)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs_tff
def test_gboard_round_runs_three_contenders(run, monkeypatch):
    from dpads.models.next_word import PRESETS

    monkeypatch.setitem(PRESETS, "2.4m", (10_000, 4, 4))
    printed = run("gboard_round", "speed", ROUNDS=2, COHORT=2)
    assert row(printed, "stock TFF")[1] == "1.0x"
    assert len(re.findall("--runtime (local|tff)", printed)) == 2
    in_this_process = {"apart": lambda function, *arguments: function(*arguments)}
    printed = run("gboard_round", "memory", MEMORY_RUNS=((2, 3),), **in_this_process)
    assert number(row(printed, "3", "2")[0]) > 100


def test_checkins_finds_each_users_habit(run, tmp_path, few_rounds):
    visits = [
        {"user": user, "place": f"{user} {day % 4 == 3}", "time": 1_600_000_000 + day * 864_000}
        for user in range(40)
        for day in range(20)
    ]
    pd.DataFrame(visits).to_parquet(tmp_path / "checkins.parquet")
    printed = run("checkins", tmp_path / "checkins.parquet", "--repeats=1")
    assert number(row(printed, "central")[0]) > 0.6
    assert 0 <= number(row(printed, "top fine-tuned")[0]) <= 1


@pytest.mark.needs_tff
def test_app_devices_gives_the_peer_the_commands_defaults(run, cli, tmp_path):
    records = tmp_path / "records.parquet"
    cli("synth", "apps", "--rows=40", "--out", records)
    printed = run("app_devices", records, "--cohort=8", *PFL, ROUNDS=2)
    assert "40 devices, 1 requests each" in printed
    assert "cohort=8, epochs=3, batch_size=16" in printed
    assert len(re.findall("--runtime (local|tff)", printed)) == 2


@pytest.mark.needs_tff
def test_app_round_runs_the_papers_model_in_stock_tff(run):
    printed = run("app_round", "--cohort=4", *PFL, ROUNDS=2)
    assert "5,908 parameters, cohort 4" in printed
    assert row(printed, "stock TFF")[1] == "1.0x"
    assert len(re.findall("--runtime (local|tff)", printed)) == 2
