"""An ONNX file gives what `predict` gives, on the matrices of `Schema.encode`."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import farmhash
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dpads
from dpads import Column, Schema, Statement
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.onnx.graph import Graph, search
from tests.helpers import EVERY_LABEL, HABITS, SCHEMA, fit_by_user, make_habits, make_labelled_frame

EVERYTHING = replace(
    EVERY_LABEL,
    columns=(*EVERY_LABEL.columns, Column("look", "vector", size=3), Column("city", "categorical")),
)


def make_log(rows, seed):
    log, rng = make_labelled_frame(rows, seed), np.random.default_rng(seed)
    looks = rng.normal(size=(rows, 3)) * rng.choice([0, 1e-9, 1, 1e20], (rows, 1))
    log["click"] |= (log.site < "s3") ^ (log.age > 50)  # For a cross.
    return log.assign(look=list(looks), city=rng.choice(["Oslo", "Rome", None], rows))


LOG = make_log(3000, 0)
LATER = make_log(300, 1).assign(age=lambda log: log.age**5 * np.resize([1, -1, 0, np.nan], 300))
LATER.loc[::3, ["site", "days"]] = "new", np.nan


def served(run, tmp_path, rows, public_only=False, **more):
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx"
    run.export(path, "onnx", public_only, with_offset=bool(more))
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert [own.name for own in session.get_outputs()] == run.schema.output_names
    inputs = run.schema.encode(rows, public_only) | more
    assert session.run(None, {name: own[:0] for name, own in inputs.items()})[0].shape == (0,)
    return np.squeeze(np.stack(session.run(None, inputs), 1))


def assert_agrees(run, tmp_path, rows):
    for public_only in (False, True)[: 1 + bool(run.schema.public)]:
        expected = np.squeeze(run.predict(rows, public_only))
        found = served(run, tmp_path, rows, public_only)
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def test_a_linear_model_of_every_kind_of_column_and_label_agrees(tmp_path):
    run = dpads.HybridPlus(dpads.LinearModel(EVERYTHING), 20, seed=0).fit(LOG, unit="row")
    assert run.model.heads[0].crosses
    assert_agrees(run, tmp_path, LATER)
    for public_only, is_lite in product([False, True], repeat=2):  # So do TensorFlow's graphs.
        graph = run._scorer(public_only).for_export(is_lite)
        found = graph(*run.schema.encode(LATER).values(), 0.0)
        np.testing.assert_allclose(found, run.predict(LATER, public_only), rtol=2e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("make", "schema"),
    [
        (dpads.TwoTowerMLP, EVERYTHING),
        (dpads.DeepFM, EVERYTHING),
        (dpads.FactorizationMachine, SCHEMA),
        (dpads.DeepCrossNetwork, replace(SCHEMA, unread=("user",))),
        (lambda s: dpads.TwoTowerMLP(s, activation="gelu", bin_numbers=False), SCHEMA),
        (dpads.TwoTowerMLP, Schema((SCHEMA.label, Column("age", "numeric")))),
        (dpads.DeepFM, Schema((SCHEMA.label, SCHEMA.named("site")))),
    ],
)
def test_towers_agree(make, schema, tmp_path):
    model, rng = make(schema), np.random.default_rng(0)
    model.adapt(read_table(LOG, schema))
    model.set_weights([rng.normal(0, 0.05, weight.shape) for weight in model.weights])
    assert_agrees(dpads.Run(model, schema, Statement.not_private(), {}), tmp_path, LATER)


def test_towers_beside_a_linear_part_agree(tmp_path):
    linear = dpads.HybridPlus(dpads.LinearModel(SCHEMA), 4, seed=0).fit(LOG)
    linear.save(tmp_path / "run")
    run = dpads.load(tmp_path / "run", model=dpads.TwoTowerMLP(SCHEMA))
    run.model.wide.tower_factor.assign(3)
    assert np.abs(run.predict(LATER) - linear.predict(LATER)).max() > 1e-3
    assert_agrees(run, tmp_path, LATER)


def test_it_takes_offsets_and_holds_its_statement(cli, tmp_path):
    past, later = make_habits(2000), make_habits(50, 1, 2000)
    run = fit_by_user(HABITS, past)
    offsets = later.merge(run.personalize(past[past.user != later.user[0]]), "left").offset
    assert offsets.isna().any() and offsets.any()
    found = served(run, tmp_path, later.drop(columns="user"), offset=offsets.to_numpy(np.float32))
    expected = run.predict(later, history=past[past.user != later.user[0]])
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    run.save(tmp_path / "run")
    cli("export", tmp_path / "run", "--format", "onnx", "--out", tmp_path / "m.onnx")
    about = {p.key: json.loads(p.value) for p in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert Statement.from_dict(about["privacy"]).epsilon == run.privacy.epsilon
    assert Schema.from_dict(about["schema"]) == HABITS


def test_what_cannot_be_written_is_refused(tmp_path):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    own = keras.Model(inputs, keras.layers.Dense(1)(inputs[0]))
    (odd := dpads.TwoTowerMLP(SCHEMA, activation="softsign")).build_for(1)
    for model, cause in ((own, "your own model as a SavedModel"), (odd, "activation softsign")):
        with pytest.raises(dpads.InputError, match=cause):
            dpads.Run(model, SCHEMA, Statement.not_private(), {}).export(tmp_path / "m", "onnx")
    assert not list(tmp_path.iterdir())


floats = st.floats(-100, 100, width=32)


@given(st.lists(st.lists(floats, max_size=40), min_size=1, max_size=3), st.lists(floats))
def test_the_search_counts_the_edges_at_or_below_a_value(columns, more):
    edges = [np.unique(np.float32(own)) for own in columns]
    values = np.concatenate([*edges, more], dtype=np.float32)
    values = np.concatenate([values, np.nextafter(values, -np.inf, dtype=np.float32)])
    graph = Graph()
    found = search(graph.input("x", [len(edges)]).T, edges).T.astype(np.float32)
    outputs = {str(place): found.columns([place]).flat() for place in range(len(edges))}
    session = onnxruntime.InferenceSession(graph.model(outputs).SerializeToString())
    counts = session.run(None, {"x": np.repeat(values[:, None], len(edges), 1)})
    np.testing.assert_array_equal(counts, [np.searchsorted(own, values, "right") for own in edges])


def test_the_manuals_vectors_are_what_its_recipe_and_the_encoder_give():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text("utf-8")
    ids = re.findall(r"^\| `(\".*\")` \| `(\".*\")` \| (\d+) \| (\d+) \|$", page, re.M)
    numbers = re.findall(r"^\| (\S+) \| ([\d.]+) \| (-?[\d.]+) \|$", page, re.M)
    assert min(len(ids), len(numbers)) >= 6

    def encoded(value, column):
        return Schema((SCHEMA.label, column)).encode(pd.DataFrame({"x": [value]}))["sensitive"][
            0, 0
        ]

    for cell, token, fingerprint, slot in ids:
        cell, token = json.loads(cell), json.loads(token)
        assert farmhash.Fingerprint64(token) == int(fingerprint)
        assert (
            1 + int(fingerprint) % 16_777_215
            == int(slot)
            == encoded(cell, Column("x", "categorical"))
        )
    for number, scale, slot in numbers:
        assert np.float32(slot) == encoded(
            float(number), Column("x", "numeric", scale=float(scale))
        )


@pytest.mark.slow
def test_a_linear_model_is_written_and_served_without_tensorflow(tmp_path):
    LOG.to_parquet(tmp_path / "log.parquet")
    dpads.HybridPlus(dpads.LinearModel(SCHEMA), 4).fit(LOG, out=tmp_path / "run")
    program = (
        "import sys, dpads; sys.modules['tensorflow'] = None; run = dpads.load('run');"
        "run.export('m', 'onnx'); run.schema.encode('log.parquet'); dpads.explain('run', 'p.html')"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert onnx.load(tmp_path / "m").producer_name == "dpads"
