"""Whatever `predict` reads, a SavedModel encodes alike or refuses."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from dpads import Column, Schema, Statement
from dpads.data.ads.reader import columns_for, read_tables
from dpads.serving.ads import export_ads
from tests.data.spelled import ARRAYS, LISTS, SPELLINGS

SCHEMA = Schema(
    (
        Column("click", "label"),
        Column("ad_id", "categorical", "public"),
        Column("Straße", "tokens", "public", max_tokens=3, separator="|"),
        Column("age", "numeric", scale=2.0),
        Column("class", "tokens", max_tokens=4),
        Column("Город", "user"),
        Column("tags", "tokens", max_tokens=2, array=True),
    ),
    missing=("-1", "-999.9", "2147483647", "n/a", "café"),
    null_words=True,
    strict=False,  # So that the reader refuses no cell.
)
KEYS = {
    "tags": ["tags"],
    "ad_id": ["ad_id", "AD_ID", "adId", " Ad-Id "],
    "Straße": ["Straße", "STRASSE", "straße:"],
    "age": ["age", "Age", "AGE\n"],
    "class": ["class", "Class", "__class__"],
    "Город": ["Город", "ГОРОД", "город"],
}
INPUTS = {name: name for name in KEYS} | {"Straße": "Stra_e", "class": "class_", "Город": "x_____"}
WORDS = [
    *(cell for cell, _ in ARRAYS),
    *(cell for token, others in SPELLINGS.items() for cell in (token, *others)),
    *(cell for cell, _, _ in LISTS),
]
PIECES = [
    *"ab1{}[]'\",| \t\n\x02\\\u00a0\u2003\u0301\u212b\U0001f600",
    *["café", "cafe\u0301", "\u1112\u1161\u11ab", "-1", "\N{MINUS SIGN}1", "n/a", "None", "\\N"],
    *[r"\n", r"\t", r"\u00e9", r"\u0301", r"\xe9", r"\ud83d", r"\ude00", r"\U0001f600", r"\u007c"],
]
INTEGERS = [0, 1, -1, 60, 2147483647, 2147483646, 2**63 - 1]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, 12.5, 1e-5, 2.0**-20, -999.9, 100_000.0, math.nan]


def text(rng):
    def word():
        return "".join(rng.choices(PIECES, k=rng.randrange(5)))

    items = [word() for _ in range(rng.randrange(4))]
    forms = [word(), f"[{word()}]", json.dumps(items), str(items), ascii(items), rng.choice(WORDS)]
    return rng.choice([*forms, "{" + ",".join(items) + "}"])


def example(features):
    """Each value is a list of str, of int or of float. An empty one is of floats."""
    record = tf.train.Example()
    for key, values in features.items():
        feature = record.features.feature[key]
        feature.float_list.SetInParent()
        for value in values:
            if isinstance(value, str):
                feature.bytes_list.value.append(value.encode())
            else:
                kind = feature.int64_list if isinstance(value, int) else feature.float_list
                kind.value.append(value)
    return record.SerializeToString()


def read(data, schema):
    tables = read_tables(data, schema, columns_for(schema, label=False))
    return np.concatenate([np.hstack([table.public, table.sensitive]) for table in tables])


def read_examples(records, schema, folder):
    with tf.io.TFRecordWriter(str(folder / "log.tfrecord")) as writer:
        for record in records:
            writer.write(record)
    return read(folder / "log.tfrecord", schema)


@pytest.fixture(scope="module", params=[2, pytest.param(1, marks=pytest.mark.slow)])
def schema(request):
    return replace(SCHEMA, token_rules=request.param, strict=False)


@pytest.fixture(scope="module")
def signatures(schema, tmp_path_factory):
    """Of a model that answers with its own encoded inputs."""
    path = tmp_path_factory.mktemp("served") / "model"
    privacy = Statement.not_private()
    export_ads(path, "saved-model", lambda a, b, _: tf.concat([a, b], 1), schema, True, privacy)
    model = tf.saved_model.load(str(path))
    yield model.signatures


def served(signatures, records):
    return signatures["examples"](examples=tf.constant(records, tf.string))["probability"].numpy()


def test_vectors_are_encoded_as_a_table_of_them_is(signatures, schema):
    rng = random.Random(0)
    columns = {name: [text(rng) for _ in range(2000)] for name in INPUTS}
    columns["age"] = np.float32(rng.choices(FLOATS + INTEGERS, k=2000))
    vectors = {INPUTS[name]: tf.constant(cells) for name, cells in columns.items()}
    found = signatures["serving_default"](**vectors)["probability"]
    np.testing.assert_array_equal(found, read(pd.DataFrame(columns), schema))


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_column_of_one_value_stands_for_all_rows(signatures, schema, rows):
    rng = random.Random(rows)
    columns = {name: [text(rng) for _ in range(5)] for name in INPUTS}
    frame = pd.DataFrame(columns | {"age": np.float32([3, -1, 7, 0, 9])})
    for single in (["age"], ["class", "Город"], [name for name in INPUTS if name != "age"]):
        vectors = {
            INPUTS[name]: tf.constant(cells.to_numpy())[: 1 if name in single else rows]
            for name, cells in frame.items()
        }
        expected = read(frame.assign(**frame.loc[0, single]), schema)[:rows]
        found = signatures["serving_default"](**vectors)["probability"]
        np.testing.assert_array_equal(found, expected)


def test_columns_of_two_lengths_fail_their_request(signatures):
    vectors = {name: tf.constant(["a"] * 3) for name in INPUTS.values()}
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"age.*one for each of.*3"):
        signatures["serving_default"](**vectors | {"age": tf.ones(2)})


@pytest.mark.parametrize("seed", range(12))
def test_examples_are_encoded_as_their_file_is_or_refused(signatures, schema, tmp_path, seed):
    """A file spells a key in one way, and holds one type or several under it."""
    rng = random.Random(seed)
    makers = [text, lambda rng: rng.choice(INTEGERS), lambda rng: rng.choice(FLOATS)]
    numbers = [lambda rng: rng.choice(["60", " -1.0", "1e3", "", "n/a", "2.5"]), *makers[1:]]
    rows = [{"other": ["x", "y"]} for _ in range(40)]
    for column in (*schema.public, *schema.sensitive):
        key = rng.choice(KEYS[column.name])
        kinds = rng.sample(numbers if column.kind == "numeric" else makers, 1 + (seed % 3 == 0))
        for row in rows[rng.randrange(5) :]:
            make = rng.choice(kinds)
            count = rng.choice([0, 1, 1, 2, 5] if column.kind == "tokens" else [0, 1, 1, 1])
            row[key] = [make(rng) for _ in range(count)]
    records = list(map(example, rows))
    accepted = {}
    for place, (record, expected) in enumerate(
        zip(records, read_examples(records, schema, tmp_path), strict=True)
    ):
        try:
            found = served(signatures, [record])[0]
        except tf.errors.InvalidArgumentError as error:
            assert ("brackets" if schema.token_rules > 1 else "float") in error.message
            continue
        np.testing.assert_array_equal(found, expected, str(rows[place]))
        accepted[record] = expected
    assert len(accepted) > (30 if schema.token_rules > 1 else 0)
    np.testing.assert_array_equal(served(signatures, list(accepted)), list(accepted.values()))


def test_records_that_were_joined_are_merged_as_protobuf_does(signatures, schema, tmp_path):
    whole = example({name: [7] for name in INPUTS})
    records = [whole + example({"age": [30.0], "class": []}), b""]
    expected = read_examples(records, schema, tmp_path)
    np.testing.assert_array_equal(served(signatures, records), expected)
    np.testing.assert_array_equal(served(signatures, [b""]), expected[1:])
    assert served(signatures, []).shape == (0, sum(schema.widths))


@pytest.mark.parametrize("items", [["[boots]", ""], ["[a", "b]"], ["[a]", "[b]"], ["a|", "|b c"]])
def test_the_items_of_an_example_are_those_of_a_typed_list(signatures, schema, items):
    lists = {"Straße": items, "class": items}
    frame = pd.DataFrame({name: [lists.get(name)] for name in INPUTS})
    np.testing.assert_array_equal(served(signatures, [example(lists)]), read(frame, schema))


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"age": ["1,5"]}, "age.*no plain number"),
        ({"age": [1, 2]}, "age.*several values"),
        ({"AD ID": ["a", "b"]}, "ad_id.*several values"),
        ({"ad_id": [1e10]}, "ad_id.*a float cannot"),
        ({"log.age": [1.0], "log.other": [1.0]}, r"log\.age.*name of a table"),
        ({"class": ["[boots]"]}, "class.*a list or one item"),
    ],
)
@pytest.mark.parametrize("schema", [2], indirect=True)
def test_a_record_that_may_be_misread_fails_its_request(signatures, features, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        served(signatures, [example({"age": [1.0]}), example(features)])
