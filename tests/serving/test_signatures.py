"""The names and the positions of an export's tensors."""

import json

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated

import dpads
from dpads import Column, Schema, Statement, federated as fed
from dpads.compat.keras import keras
from dpads.runs.released.keras_models import KerasModel
from dpads.serving.ads import export_ads, tensor_names

PRIVACY = Statement.not_private()
ODD_NAMES = [
    *["class", "from", "self", "None", "True", "lambda", "name", "args", "kwargs", "unknown"],
    *[
        "unknown_0",
        "given",
        "Identity",
        "1st",
        "a.b",
        "c-d",
        "_e",
        ".f",
        "Ad Size",
        "città",
        "citt_",
    ],
    *["地区", "来源", "é.g", "è-g", "probability", "x/y", "z:0", "%"],
]


def test_every_column_reaches_its_slot_under_its_recorded_name(tmp_path):
    labels = [Column(name, "label") for name in ("点击", "购买")]
    schema = Schema((*labels, *(Column(name, "numeric", "public") for name in ODD_NAMES)))
    weights = np.float32([np.arange(len(ODD_NAMES)), np.arange(len(ODD_NAMES)) ** 2]).T
    export_ads(tmp_path / "m", "saved-model", lambda x, *_: x @ weights, schema, True, PRIVACY)
    names = json.loads((tmp_path / "m/assets.extra/names.json").read_text())
    assert list(names["inputs"].values()) == ODD_NAMES
    signature = tf.saved_model.load(str(tmp_path / "m")).signatures["serving_default"]
    for name, row in zip(names["inputs"], weights, strict=True):
        given = {each: tf.constant([0.0 if each == name else np.nan]) for each in names["inputs"]}
        found = {names["outputs"][k]: v.numpy()[0] for k, v in signature(**given).items()}
        assert found == {"点击": row[0], "购买": row[1]}


def test_a_column_whose_name_will_do_keeps_it():
    assert tensor_names(["città", "citt_", "from"]) == {
        "citt__": "città",
        "citt_": "citt_",
        "from_": "from",
    }


def test_the_command_prints_what_it_renamed(cli, tmp_path):
    schema = Schema((Column("y", "label"), Column("Größe", "numeric"), Column("age", "numeric")))
    (model := dpads.FactorizationMachine(schema, 2, 4)).build_for()
    dpads.Run(model, schema, PRIVACY, {}).save(tmp_path / "run")
    said = cli("export", tmp_path / "run", "--out", tmp_path / "served").stdout
    assert said.splitlines()[-1].split() == ["input", "Gr__e", "Größe"]


def positions(path):
    """The names of the default signature's inputs and of its outputs, by position."""
    lite = tf.lite.Interpreter(str(path))
    runner = lite.get_signature_runner("serving_default")
    graph = runner._subgraph_index
    subgraph = schema_py_generated.Model.GetRootAs(path.read_bytes()).Subgraphs(graph)
    assert graph == 0 or len(lite.get_signature_list()) > 1
    found = []
    for named, order in (
        (runner.get_input_details(), subgraph.InputsAsNumpy()),
        (runner.get_output_details(), subgraph.OutputsAsNumpy()),
    ):
        names = {details["index"]: name for name, details in named.items()}
        found.append([names[index] for index in order])
    return found


@pytest.mark.parametrize("score", [lambda a, b, _: a[:, 0] - b[:, 0], lambda a, *_: -a[:, 0]])
def test_an_ad_models_lite_inputs_are_public_and_then_sensitive(score, tmp_path):
    schema = Schema((Column("y", "label"), Column("b", "numeric"), Column("a", "user", "public")))
    export_ads(tmp_path / "lite", "tflite", score, schema, True, PRIVACY)
    assert positions(tmp_path / "lite") == [["public", "sensitive"], ["output_0"]]


def test_an_app_models_lite_tensors_are_in_the_manuals_order(tmp_path):
    dpads.AppModel(fed.AppSelector(4), PRIVACY, {}).export(tmp_path / "lite")
    assert positions(tmp_path / "lite") == [
        ["context", "candidates", "present"],
        ["action", "leader", "offered", "probabilities", "epistemic", "aleatoric"],
    ]


@pytest.mark.parametrize("all_signatures", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_keyboards_lite_tensors_are_in_the_manuals_order(all_signatures, tmp_path):
    words = fed.Vocabulary.from_public([["a", "b", "c"]], 7)
    keyboard = dpads.LanguageModel(fed.NextWordLSTM(len(words), 2, 2), words, PRIVACY, {})
    keyboard.export(tmp_path / "lite", all_signatures=all_signatures)
    expected = [["token", "memory", "output"], ["logits", "memory", "output"]]
    assert positions(tmp_path / "lite") == expected


def test_an_own_models_inputs_keep_their_order_and_are_recorded(tmp_path):
    inputs = [keras.Input((1,), name=name) for name in ("width", "age", "height")]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(inputs)))
    released = KerasModel(model, PRIVACY, {})
    released.export(tmp_path / "lite", "tflite")
    released.export(tmp_path / "saved")
    assert positions(tmp_path / "lite")[0] == ["inputs", "inputs_1", "inputs_2"]
    names = json.loads((tmp_path / "saved/assets.extra/names.json").read_text())
    assert names["inputs"] == {"inputs": "width", "inputs_1": "age", "inputs_2": "height"}
