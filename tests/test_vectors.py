"""A column of vectors: how it is read, learned, protected and served."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

import dpads
from dpads import Column, federated as fed
from dpads.data.ads.reader import read_table
from dpads.data.formats.tf_dataset import read_dataset
from dpads.data.shards import Shards
from dpads.linear import vectors
from dpads.linear.fit import fit_head
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums
from dpads.models import vectors as in_tensorflow
from dpads.privacy.randomness import Key
from tests.linear.test_privacy import SHORT, Transcript, contents, distances

SMALL = dpads.Schema((Column("y", "label"), Column("v", "vector", size=3)), missing=("-1",))
VALUES = [[0.5, -1.0, 2e-5], None, [3.0, 0.0, -4.0]]
EXPECTED = np.float32([each or [0, 0, 0] for each in VALUES])
SCHEMA = dpads.Schema(
    (
        Column("y", "label"),
        Column("site", "categorical", "public"),
        Column("ad", "vector", "public", size=12),
        Column("taste", "vector", size=6),
        Column("age", "numeric"),
        Column("user", "user"),
    )
)


def make_log(rows, seed=0):
    """The ad's direction and the taste's length tell the label. They have very different units."""
    rng = np.random.default_rng(seed)
    ads, tastes = rng.normal(size=(rows, 12)), rng.normal(size=(rows, 6))
    tastes *= (is_keen := rng.random((rows, 1)) < 0.5) * 3 + 1
    logits = ads[:, :4].sum(1) / 1.5 + np.tanh(tastes[:, 0]) + is_keen[:, 0] - 1.5
    return pd.DataFrame(
        {
            "y": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
            "site": rng.choice(list("abc"), rows),
            "ad": list(np.float32(ads * 0.01)),
            "taste": [None, *np.float32(tastes[1:] * 100)],
            "age": rng.integers(1, 80, rows),
            "user": np.arange(rows) // 2,
        }
    )


LOG, TEST = make_log(6000), make_log(1000, seed=1)


def example(**features):
    record = tf.train.Example()
    for name, values in features.items():
        own = record.features.feature[name]
        if values and isinstance(values[0], bytes):
            own.bytes_list.value.extend(values)
        elif values is not None:
            own.float_list.value.extend(values)
    return record.SerializeToString()


def saved(form, path):
    frame = pd.DataFrame({"y": [0, 1, 0], "v": VALUES})
    if form in ("list", "fixed", "doubles"):
        kinds = {"list": pa.list_(pa.float32()), "doubles": pa.large_list(pa.float64())}
        column = pa.array(VALUES, kinds.get(form, pa.list_(pa.float32(), 3)))
        if form == "fixed":
            return pa.table({"y": frame.y, "v": column})
        pq.write_table(pa.table({"y": frame.y, "v": column}), path)
    elif form == "jsonl":
        rows = [{"y": 0, "v": [0.5, -1, 2e-5]}, {"y": 1}, {"y": 0, "v": [3, 0, -4]}]
        path.write_text("\n".join(map(json.dumps, rows)))
    elif form == "tfrecord":
        with tf.io.TFRecordWriter(str(path)) as writer:
            for y, v in zip(frame.y, VALUES, strict=True):
                writer.write(example(y=[y], v=v))
    elif form == "dataset":
        dataset = tf.data.Dataset.from_tensor_slices({"y": frame.y, "v": EXPECTED})
        return read_dataset(dataset, SMALL)[0]
    elif form == "arrays":
        return frame.assign(v=[each and np.array(each) for each in VALUES])
    elif form == "csv":
        frame.to_csv(path, index=False)
    else:
        return frame
    return path


@pytest.mark.parametrize(
    "form", ["frame", "arrays", "list", "fixed", "doubles", "jsonl", "tfrecord", "dataset", "csv"]
)
def test_every_format_gives_the_same_numbers(form, tmp_path):
    np.testing.assert_array_equal(
        read_table(saved(form, tmp_path / "log"), SMALL).sensitive, EXPECTED
    )


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("[ 5.e-01 -1.e+00\n  2.e-05]", {}),
        ("{0.5,-1,0.00002}", {}),
        ("(0.5; -1; 2E-5)", {}),
        ("0.5|-1|2e-5", {}),
        ("0,5 -1 0,00002", {"decimal": ","}),
    ],
)
def test_a_vector_in_text_is_read_however_it_was_printed(cell, settings):
    frame = pd.DataFrame({"y": 0, "v": [cell, "NULL", "[]", "-1", "[1 nan 2]"]})
    table = read_table(frame, replace(SMALL, **settings))
    np.testing.assert_array_equal(table.sensitive, [EXPECTED[0], *np.zeros((3, 3)), [1, 0, 2]])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([1.0, 2.0], "has 2 numbers, and the column's size is 3"),
        ("0,5 1,5 2", "has 5 numbers"),
        ("[1 ... 3]", "'...' is not a number"),
        ([1.0, np.inf, 2.0], "is infinite"),
    ],
)
def test_a_bad_vector_is_named_with_its_row(cell, message):
    good = "1 2 3" if isinstance(cell, str) else [1.0, 2.0, 3.0]
    with pytest.raises(dpads.InputError, match=f"row 3, column v: .*{message}"):
        read_table(pd.DataFrame({"y": 0, "v": [None, good, cell]}), SMALL)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "needs its size"), ({"size": 10**6}, "between 1 and 4096"), ({"size": 2.5}, "whole")],
)
def test_a_vector_needs_a_size_within_the_limit(settings, message):
    with pytest.raises(dpads.InputError, match=message):
        Column("v", "vector", **settings)


@given(
    arrays(
        "f4",
        (4, 3),
        elements=st.floats(allow_subnormal=False, allow_infinity=False, allow_nan=False, width=32),
    )
)
def test_its_features_are_bounded_never_negative_and_alike_in_tensorflow(rows):
    column = SMALL.named("v")
    weights = np.sin(np.arange(1 + vectors.code_count(column)))
    codes, values = vectors.codes_and_values(rows, column)
    assert values.min() >= 0
    assert np.square(values).sum(1).max() <= 4 + 1e-5
    theirs, their_values = map(np.array, in_tensorflow.codes_and_values(tf.constant(rows), column))
    logits = (weights[theirs.astype(int)] * their_values).sum(1)
    np.testing.assert_allclose(logits, (weights[codes] * values).sum(1), atol=1e-4)


@pytest.mark.parametrize("by_user", [False, True], ids=["rows", "users"])
def test_a_neighbours_vector_moves_no_sum_past_its_sensitivity(by_user):
    """Privacy rules 1 and 7. The first row's vector is missing, and the others' point anywhere."""
    table = read_table(LOG[:1500], SCHEMA)

    def fitted(rows, transcript):
        with transcript.budget() as budget:
            shards = Shards.of(rows, by_user, key=Key.new(0))
            sums = (UserSums if by_user else Sums)(shards, budget, SCHEMA, 0)
            return contents(fit_head(sums, SHORT, 1.0).head)

    head, largest = fitted(table, first := Transcript()), 0
    for row, flips in [(0, False), (2, False), (4, True), (6, True)]:
        other = table.with_each(np.copy)
        own = slice(row, row + 1 + by_user)
        other.sensitive[own, :6] = -1e30 * table.sensitive[own, :6] if row else [9, 0, 0, 0, 0, 0]
        other.labels[own] = np.abs(flips - table.labels[own])
        np.testing.assert_array_equal(fitted(other, second := Transcript(first)), head)
        largest = max(largest, *distances(first, second))
    assert 0.5 < largest <= 1 + 1e-6


@pytest.mark.parametrize(
    "make",
    [
        lambda: dpads.HybridPlus(dpads.LinearModel(SCHEMA), 4.0, seed=0),
        lambda: dpads.DPSGD(dpads.TwoTowerMLP(SCHEMA), 4.0, seed=0),
        pytest.param(
            lambda: dpads.DPSGD(dpads.DeepFM(SCHEMA), 4.0, seed=0), marks=pytest.mark.slow
        ),
    ],
    ids=["linear", "mlp", "deepfm"],
)
@pytest.mark.slow
def test_a_model_learns_from_vectors_and_its_exports_agree(make, tmp_path):
    run = make().fit(LOG, TEST, verbose=False, unit="row", out=tmp_path / "run")
    assert run.metrics["auc"] > 0.76
    rows = TEST[:20]
    predicted = dpads.load(tmp_path / "run").predict(rows)
    np.testing.assert_allclose(predicted, run.predict(rows), atol=1e-6)
    table = read_table(rows, SCHEMA)

    run.export(tmp_path / "served")
    signatures = tf.saved_model.load(tmp_path / "served").signatures
    columns = {name: tf.constant(rows[name].astype(str).tolist()) for name in ("site", "user")}
    columns |= {"ad": table.public[:, 1:], "taste": table.sensitive[:, :6]}
    found = signatures["serving_default"](**columns, age=tf.constant(rows.age, tf.float32))
    np.testing.assert_allclose(found["probability"], predicted, atol=1e-5)
    records = [
        example(
            site=[row.site.encode()],
            user=[str(row.user).encode()],
            age=[row.age],
            ad=list(row.ad),
            taste=None if row.taste is None else list(row.taste),
        )
        for row in rows.itertuples()
    ]
    found = signatures["examples"](examples=tf.constant(records))
    np.testing.assert_allclose(found["probability"], predicted, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not hold the 12 numbers"):
        signatures["examples"](examples=tf.constant([example(ad=[1.0, 2.0])]))

    run.export(tmp_path / "lite", "tflite")
    lite = tf.lite.Interpreter(str(tmp_path / "lite")).get_signature_runner()
    (found,) = lite(public=table.public, sensitive=table.sensitive).values()
    np.testing.assert_allclose(found, predicted, atol=1e-5)


@pytest.mark.slow
def test_devices_learn_from_vectors():
    trainer = fed.FederatedTrainer(fed.AdsTask(schema=SCHEMA), fed.FederatedSettings(epsilon=8.0))
    assert trainer.fit(LOG, TEST, verbose=False).metrics["auc"] > 0.76
