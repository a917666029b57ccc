import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.metrics import streamed_metrics
from tests.helpers import SCHEMA, make_frame

SEED = 918_273_645
FRAME = make_frame(300)
ODD = pd.DataFrame(
    {
        "price": [np.nan, -1, 0, 1e30, -3.5, 16_777_217],
        "site": ["", "-1", " s1 ", "260.0", "é金", "x" * 300],
        "title": ["", "a a a a a b", " b\tc ", "-1 7.0", "é\xa0b", "a"],
        "age": [1, 2, 3, 4, 5, 6.5],
        "interests": "a b",
        "user": "u1",
    }
)


@pytest.fixture(scope="module", params=[dpads.TwoTowerMLP, dpads.FactorizationMachine])
def saved(request, tmp_path_factory):
    model = request.param(replace(SCHEMA, missing=("-1",)))
    run = dpads.Hybrid(model, 4, epochs=2, seed=SEED).fit(FRAME, holdout=0.2, unit="row")
    folder = tmp_path_factory.mktemp("saved") / "run"
    run.save(folder)
    return run, folder


def test_a_release_alone_predicts_the_same(saved, tmp_path):
    run, folder = saved
    loaded = dpads.load(shutil.copytree(folder / "release", tmp_path / "shared"))
    np.testing.assert_array_equal(loaded.predict(FRAME.drop(columns="click")), run.predict(FRAME))
    assert loaded.privacy == run.privacy
    with pytest.raises(dpads.InputError, match="already exists"):
        run.save(folder)


def test_a_release_holds_no_seed_and_no_figure_from_raw_data(saved):
    """Privacy rule 8."""
    _, folder = saved
    texts = {f.name: f.read_text() for f in (folder / "release").iterdir() if f.suffix != ".npz"}
    assert set(texts) == {
        "release.json",
        "privacy.json",
        "PRIVACY.txt",
        "schema.json",
        "model.json",
    }
    assert not any(str(SEED) in text for text in texts.values())
    settings = json.loads(texts["release.json"])["settings"]
    assert set(settings) == {
        "negative_rate", "calibrate", "split_reason", "max_rows_per_user", "user_column",
        "method", "rows", "holdout", "reads_sensitive", "epsilon", "split", "freeze", "clip_norm",
        "engine", "phases", "model", "unit", "period",
    }  # fmt: skip
    assert (folder / "private").stat().st_mode & 0o777 == 0o700
    assert json.loads((folder / "private" / "figures.json").read_text())["metrics"]["rows"] == 60


def test_the_statement_says_what_it_leaves_out(saved):
    """Privacy rule 12."""
    text = " ".join(
        (saved[1] / "release" / "PRIVACY.txt").read_text().split("Not covered")[1].split()
    )
    for phrase in ("Evaluation figures", "Tuning", "several rows", "when, price, site, title",
                   "presence of a row", "downsampling"):  # fmt: skip
        assert phrase in text


SERVE = """
import json, sys
sys.modules["dpads"] = None
import tensorflow as tf
signatures = tf.saved_model.load(sys.argv[1]).signatures
columns = json.load(sys.stdin)
examples = [tf.train.Example() for _ in columns["site"]]
for name, values in columns.items():
    for example, value in zip(examples, values):
        if isinstance(value, str) and value:
            parts = value.split() if name == "title" else [value]
            example.features.feature[name].bytes_list.value.extend(map(str.encode, parts))
        elif value == value != "":
            example.features.feature[name].float_list.value.append(value)
results = [
    signatures["serving_default"](**{name: tf.constant(v) for name, v in columns.items()}),
    signatures["examples"](examples=tf.constant([e.SerializeToString() for e in examples])),
]
print(json.dumps([result["probability"].numpy().tolist() for result in results]))
"""


@pytest.mark.slow
def test_the_saved_model_encodes_raw_columns_without_dpads(saved, tmp_path):
    run, folder = saved
    frame = pd.concat([ODD, FRAME[ODD.columns]])
    dpads.load(folder).export(tmp_path / "model")
    served = subprocess.run(
        [sys.executable, "-c", SERVE, tmp_path / "model"],
        input=json.dumps(frame.to_dict("list")),
        capture_output=True,
        text=True,
    )
    assert served.returncode == 0, served.stderr
    for scores in json.loads(served.stdout):
        np.testing.assert_allclose(scores, run.predict(frame), atol=1e-6, rtol=0)


@pytest.mark.slow
def test_any_column_name_can_be_exported(tmp_path):
    names = {"site": "Ad Size", "user": "città"}
    schema = dpads.Schema(tuple(replace(c, name=names.get(c.name, c.name)) for c in SCHEMA.columns))
    run = dpads.NonPrivate(dpads.FactorizationMachine(schema)).fit(FRAME.rename(columns=names))
    run.export(tmp_path / "model")
    signature = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"]
    assert {"Ad_Size", "citt_"} < set(signature.structured_input_signature[1])


def test_the_lite_model_takes_encoded_inputs(saved, tmp_path):
    run, _ = saved
    run.export(tmp_path / "model.tflite", "tflite")
    table = read_table(FRAME, run.schema)
    lite = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()
    (scores,) = lite(public=table.public, sensitive=table.sensitive).values()
    np.testing.assert_allclose(scores, run.predict(FRAME), atol=1e-5)


def test_traffic_without_sensitive_columns_is_scored_only_on_request(saved):
    run, _ = saved
    public = FRAME[["price", "site", "title"]]
    with pytest.raises(dpads.InputError, match="--public-only"):
        run.predict(public)
    np.testing.assert_array_equal(run.predict(public, public_only=True), run.predict(FRAME, True))


def test_a_model_of_stock_layers_loads_by_itself_and_a_lambda_is_never_run(tmp_path):
    schema = dpads.Schema(SCHEMA.columns[:3] + SCHEMA.columns[5:6])
    inputs = [keras.Input((1,)), keras.Input((1,))]
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(SEED))
    model = keras.Model(inputs, dense(tf.concat([inputs[0][:, :1] * 0.5, inputs[1]], 1)))
    run = dpads.DPSGD(model, 4, schema=schema, epochs=1).fit(FRAME, unit="row")
    run.save(tmp_path / "run")
    np.testing.assert_array_equal(dpads.load(tmp_path / "run").predict(FRAME), run.predict(FRAME))
    path = tmp_path / "run" / "release" / "model.json"
    text = path.read_text()
    assert str(SEED) not in text
    for old, new in [
        ('"Dense"', '"Lambda"'),
        ('"keras.layers"', '"os"'),
        ('"Dense"', "1"),
        ('"registered_name": null', '"registered_name": "Lambda"'),
        ('"trainable": true', '"trainable": ' + "[" * 600 + "]" * 600),
        ('"math.multiply"', '"io.write_file"'),
    ]:
        assert old in text
        path.write_text(text.replace(old, new))
        with pytest.raises(dpads.InputError, match="code of their own"):
            dpads.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("release.json", '{"format_version": 99}', "Upgrade dpads"),
        ("privacy.json", "{", "not valid JSON"),
        ("weights.npz", "", "damaged"),
    ],
)
def test_a_damaged_release_is_explained(saved, tmp_path, name, content, message):
    copy = shutil.copytree(saved[1] / "release", tmp_path / "copy")
    (copy / name).write_text(content)
    with pytest.raises(dpads.InputError, match=message):
        dpads.load(copy)


@pytest.mark.parametrize("built", [True, False])
@pytest.mark.parametrize("units", [[10**6, 10**6], [1] * 2000])
def test_an_architecture_beyond_its_weights_is_not_built(tmp_path, units, built):
    (model := dpads.TwoTowerMLP(SCHEMA)).build_for(100)
    dpads.Run(model, SCHEMA, dpads.Statement.not_private(), {}).save(tmp_path / "run")
    stored = json.loads((path := tmp_path / "run/release/model.json").read_text())
    stored["config"]["common_units"] = units
    if not built:
        del stored["build_config"]
    path.write_text(json.dumps(stored))
    with pytest.raises(dpads.InputError, match="more weights than"):
        dpads.load(tmp_path / "run")


def test_weights_that_changed_after_their_statement_get_no_guarantee(saved, tmp_path, caplog):
    run = dpads.load(saved[1])
    dpads.NonPrivate(run.model, epochs=1).fit(FRAME)
    run.save(tmp_path / "changed")
    assert dpads.load(tmp_path / "changed").privacy.epsilon is None
    assert "weights have changed" in caplog.text
    dpads.Run(run.model, run.schema, run.privacy, run.settings).save(tmp_path / "vouched")
    assert dpads.load(tmp_path / "vouched").privacy == run.privacy


def test_metrics_on_a_case_worked_by_hand():
    found = streamed_metrics([(np.array([0, 0, 1, 1]), np.array([0.1, 0.4, 0.35, 0.8]))])
    assert found["auc"] == 0.75
    assert found["log_loss"] == pytest.approx(-np.log(0.9 * 0.6 * 0.35 * 0.8) / 4)
    assert found["calibration"] == pytest.approx(0.825)
    assert streamed_metrics([(np.zeros(3), np.full(3, 0.5))])["auc"] is None
