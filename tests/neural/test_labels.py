"""Several labels, values, counts and weights, through every method and every command."""

import json

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn import metrics as sklearn

import dpads
from dpads.data.ads.reader import read_table
from dpads.models.objectives import objective_for
from tests.helpers import EVERY_LABEL, SCHEMA, labelled_schema, make_labelled_frame

FRAME, TEST = make_labelled_frame(12_000), make_labelled_frame(12_000, seed=5)
NAMES = ["click", "sale", "value", "visits"]


def write_schema(path, schema):
    lines = ["[columns]"]
    for name, entry in schema.to_dict()["columns"].items():
        lines.append(
            f"{name} = {{ {', '.join(f'{k} = {json.dumps(v)}' for k, v in entry.items())} }}"
        )
    path.write_text("\n".join(lines))
    return path


@pytest.fixture(scope="module")
def folder(cli, tmp_path_factory):
    """A default run on every type of label, from a store."""
    path = tmp_path_factory.mktemp("labels")
    FRAME.to_csv(path / "log.csv", index=False)
    TEST.to_parquet(path / "test.parquet")
    schema = write_schema(path / "schema.toml", EVERY_LABEL)
    cli("prepare", path / "log.csv", "--schema", schema, "--out", path / "store")
    options = ("--epsilon", 8, "--seed", 0, "--eval-data", path / "test.parquet", "--json")
    printed = cli("train", path / "store", "--unit=row", "--out", path / "run", *options)
    (path / "printed.json").write_text(json.dumps(printed))
    return path


def test_a_loss_counts_a_head_only_where_its_label_is_known_and_its_condition_holds():
    labels = np.array([[1, 1, 10, 2], [1, 0, 0, np.nan], [0, 0, 0, 8], [np.nan] * 4], np.float32)
    logits, weights = np.float32(np.arange(16).reshape(4, 4) / 5 - 1), np.float32([1, 0.5, 1, 1])
    p, shares = 1 / (1 + np.exp(-logits)), np.nan_to_num(labels / [1, 1, 50, 8])
    each = -shares * np.log(p) - (1 - shares) * np.log(1 - p)
    counted = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]])
    objective = objective_for(EVERY_LABEL)
    losses = objective.losses(logits, labels, weights)
    np.testing.assert_allclose(losses, (each * counted).sum(1) * weights, rtol=1e-5)
    chained = np.hstack([np.cumprod(p[:, :3], 1), p[:, 3:]]) * [1, 1, 50, 8]
    np.testing.assert_allclose(objective.predict(logits), chained, rtol=1e-5)


def test_the_default_learns_every_label_and_reports_scikit_learns_metrics(cli, folder):
    printed = json.loads((folder / "printed.json").read_text())
    cli("predict", folder / "run", folder / "test.parquet", "--out", folder / "p.csv")
    cli("predict", folder / "run", folder / "test.parquet", "--out", folder / "p.csv")
    predicted, found = pd.read_csv(folder / "p.csv"), printed["metrics"]
    assert list(predicted) == list(found) == NAMES
    for name in NAMES:
        assert found[name]["deviance_explained"] > 0.05
        # The heavy-tailed value's mean differs by 8% between these training and test rows.
        assert found[name]["calibration"] == pytest.approx(1, abs=0.2 if name == "value" else 0.08)
    known = TEST.visits.notna()
    expected = [
        sklearn.log_loss(TEST.sale, predicted.sale, sample_weight=TEST.w),
        sklearn.roc_auc_score(TEST.click, predicted.click, sample_weight=TEST.w),
        sklearn.r2_score(TEST.value.clip(upper=50), predicted.value, sample_weight=TEST.w),
        sklearn.mean_poisson_deviance(
            TEST.visits[known].clip(upper=8), predicted.visits[known], sample_weight=TEST.w[known]
        ),
    ]
    ours = found["sale"]["log_loss"], found["click"]["auc"], found["value"]["r2"]
    np.testing.assert_allclose([*ours, found["visits"]["poisson_deviance"]], expected, rtol=1e-4)
    assert printed["privacy"]["epsilon"] <= 8
    assert "click, sale, value, visits, age" in printed["privacy"]["scope"]["protected"]
    assert cli("verify", folder / "run", "--json")["verified"]
    assert "Poisson deviance" in cli("evaluate", folder / "run", folder / "log.csv").stdout


def test_predictions_replace_no_log_and_repeat_no_name(cli, folder):
    start = "predict", folder / "run", folder / "test.parquet"
    assert "other than predictions" in cli(*start, "--out", folder / "log.csv", code=2).stderr
    assert "sale cannot be kept" in cli(*start, "--keep", "sale", code=2).stderr


@pytest.mark.slow
def test_keras_and_both_exports_predict_as_the_run_does(folder):
    run, rows = dpads.load(folder / "run"), TEST[:50].drop(columns=[*NAMES, "w"])
    expected, table = run.predict(rows), read_table(TEST[:50], EVERY_LABEL)
    np.testing.assert_allclose(run.model([table.public, table.sensitive]), expected, rtol=1e-4)
    run.export(folder / "served")
    columns = {
        c.name: tf.constant(rows[c.name], tf.float32 if c.kind == "numeric" else tf.string)
        for c in (*EVERY_LABEL.public, *EVERY_LABEL.sensitive)
    }
    served = tf.saved_model.load(str(folder / "served")).signatures["serving_default"](**columns)
    np.testing.assert_allclose(np.stack([served[name] for name in NAMES], 1), expected, rtol=1e-4)
    run.export(folder / "lite", "tflite")
    lite = tf.lite.Interpreter(str(folder / "lite")).get_signature_runner()
    (scores,) = lite(public=table.public, sensitive=table.sensitive).values()
    np.testing.assert_allclose(scores, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("trainer", "model", "options"),
    [
        (dpads.LabelDP, dpads.DeepFM, {"epsilon": 20}),
        (dpads.Hybrid, dpads.DeepCrossNetwork, {"epsilon": 30, "split": 0.5, "calibrate": True}),
        (dpads.HybridPlus, dpads.TwoTowerMLP, {"epsilon": 8, "wide_share": 0, "epochs": 5}),
        (dpads.HybridPlus, dpads.FactorizationMachine, {"epsilon": 8, "epochs": 1}),
        (dpads.NonPrivate, dpads.TwoTowerMLP, {"wide_share": 0}),
    ],
)
@pytest.mark.long
def test_every_method_and_model_learns_every_type(cli, tmp_path, trainer, model, options):
    schema = labelled_schema("click", "sale", "spend", "visits")
    run = trainer(model(schema), seed=0, **options).fit(
        FRAME, TEST, out=tmp_path / "run", unit="row"
    )
    for own in run.metrics.values():
        assert own["deviance_explained"] > 0.03
        assert own["calibration"] == pytest.approx(1, abs=0.2)
    assert cli("verify", tmp_path / "run", "--json")["verified"]
    pd.testing.assert_frame_equal(dpads.load(tmp_path / "run").predict(TEST), run.predict(TEST))


def test_one_count_is_in_proportion_to_its_exposure_also_by_user_and_retrained():
    schema = labelled_schema("visits")
    by_user = {"max_rows_per_user": 4, "holdout": "user:0.2", "verbose": False}
    extreme = FRAME.assign(days=[3.4e38, 0, *FRAME.days[2:]])
    first = dpads.HybridPlus(dpads.LinearModel(schema), 8, seed=0).fit(extreme, **by_user)
    trainer = dpads.HybridPlus(dpads.LinearModel(schema), 8, seed=1)
    for run in (first, trainer.fit(FRAME, init_from=first, **by_user)):
        assert run.metrics["visits"]["deviance_explained"] > 0.3
        short, long = (run.predict(TEST.assign(days=days)).visits.mean() for days in (0.1, 0.5))
        assert long / short == pytest.approx(5, rel=0.2)


@pytest.mark.parametrize(
    ("form", "wide_share"),
    [("column", 1), ("column", 0), ("sample_weight", 1), ("class_weight", 1), ("dataset", 1)],
)
@pytest.mark.slow
def test_weights_give_the_weighted_rate(form, wide_share):
    frame = FRAME.assign(w=np.where(FRAME.click, 4, 1))
    schema, data, given = labelled_schema("click"), frame, {}
    if form == "column":
        schema = labelled_schema("click", "w")
    elif form == "class_weight":
        given = {form: {1: 4}}
    elif form == "sample_weight":
        given = {form: frame.w, "max_weight": 4}
    else:
        columns = {c.name: frame[c.name] for c in schema.without_labels}
        data = tf.data.Dataset.from_tensor_slices((columns, frame.click, frame.w)).batch(1000)
    trainer = dpads.HybridPlus(dpads.TwoTowerMLP(schema), 20, wide_share=wide_share, seed=0)
    predicted = trainer.fit(data, verbose=False, unit="row", **given).predict(frame)
    rates = (np.average(each, weights=frame.w) for each in (predicted, frame.click))
    assert next(rates) == pytest.approx(next(rates), abs=0.02)


@pytest.mark.parametrize(
    ("trainer", "given", "message"),
    [
        (dpads.DPSGD, {"sample_weight": [1, 2]}, "one number for each of the 50 rows"),
        (dpads.DPSGD, {"sample_weight": [1] * 49 + [-1]}, "at row 50"),
        (dpads.DPSGD, {"class_weight": {2: 1}}, "keys 0 and 1"),
        (dpads.DPSGD, {"max_weight": 2}, "not given"),
        (dpads.DPSGD, {"sample_weight": [1] * 49 + [11]}, "above 10, the default bound"),
        (dpads.LabelDP, {"class_weight": {1: 2}}, "cannot use weights that are not public"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(trainer, given, message):
    with pytest.raises(dpads.InputError, match=message):
        trainer(dpads.FactorizationMachine(SCHEMA), 1).fit(FRAME[:50], **given)


def test_a_dataset_reads_as_its_frame_does_and_may_not_repeat():
    from dpads.data.formats.tf_dataset import read_dataset

    frame = FRAME[:70]
    columns = {column.name: frame[column.name] for column in SCHEMA.columns}
    whole = tf.data.Dataset.from_tensor_slices(columns)
    lists = whole.map(lambda row: {**row, "title": tf.strings.split(row["title"])})
    for data in (whole, lists, whole.batch(32).map(lambda b: (b, b["click"][:, None]))):
        read = read_table(read_dataset(data, SCHEMA)[0], SCHEMA)
        assert read.digest() == read_table(frame, SCHEMA).digest()
    for data in (whole.repeat(), whole.repeat(2).batch(5)):
        with pytest.raises(dpads.InputError, match="repeats its rows"):
            read_dataset(data, SCHEMA)


@pytest.mark.slow
def test_a_sweep_ranks_by_the_deviance_explained(cli, folder):
    lists = "--epsilon", "0.1,8", "--holdout", 0.2, "--json"
    printed = cli("sweep", folder / "store", "--out", folder / "sweep", *lists)
    low, high = (best["deviance_explained"] for best in printed["best"])
    assert low < high
    assert "value.r2" in printed["runs"][0]
    assert "visits.poisson deviance" in (folder / "sweep/report.html").read_text()


@pytest.mark.slow
def test_federated_ads_take_them(cli, folder):
    options = "--rounds", 20, "--clients-per-round", 100, "--epsilon", 50, "--seed", 0, "--json"
    data = folder / "log.csv", "--schema", folder / "schema.toml", "--eval-every", 10
    printed = cli("federated", "ads", *data, "--out", folder / "federated", *options)
    assert list(printed["metrics"]) == NAMES
    assert printed["metrics"]["click"]["auc"] > 0.65
    assert "sale.auc" in (folder / "federated/private/rounds.csv").read_text()


def test_a_run_shows_as_a_short_summary_with_its_text_escaped(capsys, monkeypatch):
    from rich import console

    from dpads import progress

    monkeypatch.setattr(console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(progress, "_NOTEBOOK_SECONDS", 0)
    schema = dpads.Schema((dpads.Column("<b>", "label"), *SCHEMA.without_labels))
    frame = FRAME[:500].rename(columns={"click": "<b>"})
    run = dpads.LabelDP(dpads.FactorizationMachine(schema), 3).fit(frame, frame, unit="row")
    assert "left\r" in capsys.readouterr().err
    assert repr(run).count("\n") == 2
    assert "for &lt;b&gt;, by rr on 500 rows" in run._repr_html_()
    assert "epsilon = 3" in repr(run)
