"""Personal offsets: from a history to predictions, a feature store's table and the exports."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from scipy import special

import dpads
from dpads import Column, InputError, Schema
from dpads.data.ads.reader import read_table
from dpads.linear.offsets import History, personal_offsets
from dpads.runs import personal
from dpads.runs.folder import Release
from tests.helpers import (
    EVERY_LABEL,
    HABITS,
    SOME_RULE,
    fit_by_user,
    make_habits,
    make_labelled_frame,
)

PAST = make_habits(seed=1)
NEXT = make_habits(300, seed=2, start=10_000)


@pytest.fixture(scope="module")
def run():
    return fit_by_user(HABITS, make_habits())


@pytest.fixture(scope="module")
def labelled():
    return fit_by_user(EVERY_LABEL, make_labelled_frame())


@pytest.fixture(scope="module")
def folder(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("personal")
    run.save(folder / "run")
    PAST.to_csv(folder / "past.csv", index=False)
    NEXT.to_csv(folder / "next.csv", index=False)
    return folder


@pytest.fixture
def given(monkeypatch):
    """The history and the rule of each call of the formula on real rows."""
    calls = []

    def recorded(history, rule):
        if history.owners.size > 1:
            calls.append((history, rule))
        return personal_offsets(history, rule)

    monkeypatch.setattr(personal, "personal_offsets", recorded)
    return calls


def with_settings(run, **settings):
    return replace(run, settings=run.settings | settings)


def added(run, rows, **options):
    """What the history adds to each row's logit."""
    without = run.predict(rows, options.get("public_only", False))
    return special.logit(run.predict(rows, **options)) - special.logit(without)


@pytest.mark.parametrize("public_only", [False, True])
def test_a_users_logits_move_by_the_offset_of_their_own_rows(run, public_only):
    past = PAST.drop(columns="age") if public_only else PAST
    found = added(run, NEXT, history=past, public_only=public_only)
    for user in NEXT.user[:3]:
        own = PAST[PAST.user == user]
        logits = special.logit(run.predict(own, public_only).astype(float))
        numbers = (
            own.click.to_numpy(float),
            np.ones(len(own)),
            own.click < 0,
            own.when.to_numpy(float),
        )
        (expected,) = personal_offsets(
            History(np.zeros(len(own), int), logits, *numbers), SOME_RULE
        )
        assert abs(expected) > 1e-3
        np.testing.assert_allclose(found[NEXT.user == user], expected, atol=1e-5)


def test_whether_another_user_has_times_changes_nothing_of_mine():
    """Also without a rule, where each user's own rows are split by time if they have any."""
    rng = np.random.default_rng(0)
    owners = np.arange(400) // 100
    rows = owners, np.zeros(400), 1.0 * (rng.random(400) < 0.8), np.ones(400), rng.random(400) < 0.3
    untimed = personal_offsets(History(*rows), None)
    timed = personal_offsets(History(*rows, np.where(owners, np.nan, 1e4 * np.arange(400))), None)
    assert timed[0] != untimed[0]
    assert untimed.all()
    np.testing.assert_array_equal(timed[1:], untimed[1:])


def test_another_users_history_changes_nothing_of_mine(run):
    is_mine = PAST.user == "u3"
    others = PAST[~is_mine].assign(click=1, age=5, when=lambda rows: 1000 * rows.when)
    mine = NEXT[NEXT.user == "u3"]
    expected = run.predict(mine, history=PAST)
    assert (expected != run.predict(mine)).all()
    for history in (pd.concat([others, PAST[is_mine]]), PAST[is_mine]):
        np.testing.assert_allclose(run.predict(mine, history=history), expected, rtol=1e-6)


def test_users_whose_encoded_ids_collide_keep_their_own_offsets(run):
    many = make_habits(20_000).assign(user=[f"v{n}" for n in range(20_000)])
    codes = pd.Series(read_table(many, HABITS).sensitive[:, -1])
    one, other = many.user[codes == codes[codes.duplicated()].iloc[0]]
    found = added(run, NEXT[:2].assign(user=[one, other]), history=PAST.assign(user=one, click=1))
    assert found[0] > 0
    assert found[1] == 0


def test_rows_without_an_id_and_new_users_get_no_offset(run, caplog):
    rows = NEXT[:3].assign(user=[None, "", "new"])
    assert not added(run, rows, history=PAST.assign(user=PAST.user.where(PAST.click == 0))).any()
    assert "all offsets are 0" in caplog.text
    with pytest.raises(InputError, match="nobody's history"):
        run.personalize(PAST.assign(user=None))


def test_an_id_that_stands_for_many_people_is_refused(run):
    with pytest.raises(InputError, match="stand for no user"):
        run.predict(NEXT, history=PAST.assign(user=PAST.user.replace("u3", "(not set)")))


def test_each_label_counts_rows_as_training_does(labelled, given):
    past = make_labelled_frame(seed=3)
    run = with_settings(labelled, offsets={"sale": asdict(SOME_RULE)})
    predicted = run.predict(past)
    table = run.personalize(past)
    assert list(table) == ["user", "offset_click", "offset_sale", "offset_value", "offset_visits"]
    assert [rule for _, rule in given] == [None, SOME_RULE, None, None]
    expected = [
        (past.click, past.click >= 0, predicted.click),
        (past.sale, past.click == 1, predicted.sale / predicted.click),
        (past.value / 50, past.sale == 1, predicted.value / predicted.sale / 50),
        (past.visits / 8, past.visits.notna(), predicted.visits / 8),
    ]
    for (history, _), (shares, counts, chances) in zip(given, expected, strict=True):
        np.testing.assert_allclose(history.counted, counts * past.w / 4)
        np.testing.assert_allclose(history.labels[counts], shares[counts].clip(0, 1), rtol=1e-6)
        np.testing.assert_allclose(special.expit(history.logits[counts]), chances[counts], 1e-5)
        np.testing.assert_array_equal(history.times, past.when)
        np.testing.assert_array_equal(table.user[history.owners], past.user)


def test_a_history_needs_no_time(run, given):
    run.predict(NEXT, history=PAST.drop(columns="when"))
    assert given[0][0].times is None


def test_a_history_is_as_downsampled_as_the_runs_log_unless_told(run, given, caplog):
    downsampled = with_settings(run, negative_rate=0.25)
    downsampled.predict(NEXT, history=PAST)
    assert "--history-negative-rate 1" in caplog.text
    downsampled.predict(NEXT, history=PAST, history_negative_rate=1)
    p = run.predict(PAST)
    kept, whole = (special.expit(history.logits) for history, _ in given)
    np.testing.assert_allclose(kept, p / (p + 0.25 * (1 - p)), rtol=1e-5)
    np.testing.assert_allclose(whole, p, rtol=1e-5)


def test_stores_and_several_files_give_the_same(cli, run, folder, tmp_path):
    dpads.prepare(PAST[:500], tmp_path / "early", HABITS)
    dpads.prepare(NEXT, tmp_path / "next", HABITS)
    PAST[500:].to_parquet(tmp_path / "late.parquet")
    history = ["--history", tmp_path / "early", "--history", tmp_path / "late.parquet"]
    for data in (folder / "next.csv", tmp_path / "next"):
        lines = cli("predict", folder / "run", data, *history).stdout.split()
        np.testing.assert_array_equal(np.float32(lines[1:]), run.predict(NEXT, history=PAST))
    with pytest.raises(InputError, match="only fingerprints"):
        run.personalize(tmp_path / "early")


@pytest.mark.parametrize("kind", [None, "categorical"])
def test_the_user_is_the_column_that_the_run_protected(kind, run, tmp_path):
    more = [Column("home", kind)] if kind else []
    schema = Schema((*HABITS.columns, *more))
    past, rows = (log.assign(home=log.user, user="same") for log in (PAST, NEXT))
    by_home = fit_by_user(schema, past, "home")
    offsets = by_home.personalize(past).set_index("home").offset
    np.testing.assert_allclose(added(by_home, rows, history=past), offsets[rows.home], atol=1e-5)
    dpads.prepare(past, tmp_path / "store", schema)
    with pytest.raises(InputError, match="users by home"):
        by_home.predict(rows, history=tmp_path / "store")


def test_a_release_without_a_unit_or_a_rule_takes_the_schemas_user(run, given):
    older = replace(run, settings={}, schema=HABITS)
    assert added(older, NEXT, history=PAST.assign(when=1000 * PAST.when)).any()
    assert not added(older, NEXT, history=PAST).any()  # Under a day may be one session.
    assert given[0][1] is None
    nobodys = replace(older, schema=Schema(HABITS.columns[:-1]))
    with pytest.raises(InputError, match="names no user column"):
        nobodys.predict(NEXT, history=PAST)


@pytest.mark.parametrize(
    "stored",
    [[], {"click": 3}, {"click": {"other": 1}}]
    + [{"click": dict.fromkeys(asdict(SOME_RULE), value)} for value in ("x", np.nan)],
)
def test_a_damaged_rule_is_named(run, stored):
    with pytest.raises(InputError, match=r"rule for personal offsets .* damaged"):
        with_settings(run, offsets=stored).predict(NEXT, history=PAST)


def test_only_a_history_makes_the_users_id_needed(cli, run, folder, tmp_path):
    nameless = NEXT.drop(columns="user")
    nameless.to_csv(tmp_path / "rows.csv", index=False)
    lines = cli("predict", folder / "run", tmp_path / "rows.csv", "--keep", "site").stdout.split()
    assert [np.float32(line.split(",")[1]) for line in lines[1:]] == list(run.predict(NEXT))
    assert run.evaluate(nameless) == run.evaluate(NEXT)
    assert dpads.evaluate(run, nameless, by="site").metrics == run.evaluate(NEXT)
    with pytest.raises(InputError, match="need each row's user"):
        run.predict(nameless, history=PAST)


def test_the_file_has_each_users_offset_and_is_private(cli, run, folder, tmp_path):
    out = tmp_path / "offsets.parquet"
    said = cli("personalize", folder / "run", folder / "past.csv", "--out", out, "--json")
    offsets = pd.read_parquet(out).set_index("user").offset
    assert list(offsets.index) == list(PAST.user.unique())
    np.testing.assert_allclose(offsets[NEXT.user], added(run, NEXT, history=PAST), atol=1e-5)
    release = Release.open(folder / "run").id
    about = json.loads(pq.read_schema(out).metadata[b"dpads"])
    assert about == {"format_version": 1, "release": release, "public_only": False}
    assert (said["users"], said["release"]) == (len(offsets), release)
    assert out.stat().st_mode & 0o777 == 0o600
    again = cli("personalize", folder / "run", folder / "next.csv", "--out", out, code=2)
    assert "already exists" in again.stderr
    assert pd.read_parquet(out).offset.tolist() == offsets.tolist()


def test_ids_keep_their_type_and_their_text(cli, run, folder, tmp_path):
    numbered = PAST.assign(user=PAST.user.str[1:].astype(int))
    assert run.personalize(numbered).user.tolist() == numbered.user.unique().tolist()
    mixed = run.personalize([numbered[:30], numbered[30:].astype({"user": str})])
    assert mixed.user.tolist() == numbered.user.astype(str).unique().tolist()
    PAST[:3].assign(user=[" 007", "=1+1", "a,b"]).to_parquet(tmp_path / "odd.parquet")
    cli("personalize", folder / "run", tmp_path / "odd.parquet", "--out", tmp_path / "odd.csv")
    assert pd.read_csv(tmp_path / "odd.csv").user.tolist() == ["007", "'=1+1", "a,b"]


def test_offsets_are_not_written_into_a_release(cli, folder, tmp_path):
    (tmp_path / "link").symlink_to(folder / "run/release")
    before = sorted(folder.rglob("*"))
    past = folder / "past.csv"
    for place in (folder / "run/release", folder / "run/release/new", tmp_path / "link"):
        for words in (["personalize", past], ["predict", folder / "next.csv", "--history", past]):
            said = cli(words[0], folder / "run", *words[1:], "--out", place / "o.csv", code=2)
            assert "inside a release" in said.stderr
    assert sorted(folder.rglob("*")) == before


@pytest.mark.slow
def test_a_linear_models_offsets_need_no_tensorflow(folder, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")
    words = ["personalize", folder / "run", folder / "past.csv", "--out", tmp_path / "o.parquet"]
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-m", "dpads", *words], env=environment, check=True)
    assert len(pd.read_parquet(tmp_path / "o.parquet")) == PAST.user.nunique()


def assert_exports_agree(run, past, rows, folder, public_only=False):
    """Some user of `rows` must have no history, and so gets NaN as an offset."""
    plain = pd.DataFrame(run.predict(rows, public_only)).to_numpy()
    expected = pd.DataFrame(run.predict(rows, public_only, history=past)).to_numpy()
    assert not np.allclose(plain, expected, rtol=1e-3)
    table = run.personalize(past, public_only).set_index("user").reindex(rows.user)
    assert table.isna().any(axis=None)
    offsets = {name: tf.constant(column) for name, column in table.items()}
    columns = run.schema.public if public_only else run.schema.features
    vectors = {
        c.name: tf.constant(rows[c.name], tf.float32 if c.kind == "numeric" else tf.string)
        for c in columns
    }
    examples = [tf.train.Example() for _ in range(len(rows))]
    for name in vectors:
        for example, cell in zip(examples, rows[name], strict=True):
            text = "" if pd.isna(cell) else str(cell)
            example.features.feature[name].bytes_list.value.append(text.encode())
    records = {"examples": tf.constant([example.SerializeToString() for example in examples])}
    run.export(folder / "served", public_only=public_only)
    signatures = tf.saved_model.load(str(folder / "served")).signatures
    for name, inputs, wanted in (
        ("serving_default", vectors, plain),
        ("examples", records, plain),
        ("personal", vectors | offsets, expected),
        ("personal_examples", records | offsets, expected),
    ):
        found = signatures[name](**inputs)
        found = np.stack([found[output] for output in run.schema.output_names], 1)
        np.testing.assert_allclose(found, wanted, rtol=1e-4)
    run.export(folder / "lite", "tflite", public_only, with_offset=True)
    encoded = read_table(rows, run.schema)
    offset = table.to_numpy().reshape(len(rows), *run.schema.label_shape)
    runner = tf.lite.Interpreter(str(folder / "lite")).get_signature_runner()
    found = runner(public=encoded.public, sensitive=encoded.sensitive, offset=offset)["output_0"]
    np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=1e-4)


@pytest.mark.slow
def test_the_exports_agree_with_predict_and_a_session_needs_no_id(tmp_path):
    """Also where a feature is called offset."""
    schema = Schema((*HABITS.columns[:2], Column("offset", "numeric"), HABITS.columns[-1]))
    past, rows = (log.assign(offset=log.age) for log in (PAST, NEXT))
    run = fit_by_user(schema, past)
    assert_exports_agree(run, past[past.user != rows.user[0]], rows, tmp_path)
    names = json.loads((tmp_path / "served/assets.extra/names.json").read_text())
    assert list(names["offsets"]) == ["personal_offset"]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "served"))
        signature = graph.signature_def["serving_default"]
        assert list(signature.defaults) == ["user"]
        feed = {signature.inputs["offset"].name: rows.offset}
        found = session.run(signature.outputs["probability"].name, feed)
    np.testing.assert_allclose(found, run.predict(rows), rtol=1e-4)


@pytest.mark.slow
def test_a_keras_model_of_several_labels_agrees_with_its_exports(labelled, tmp_path):
    model = dpads.FactorizationMachine(labelled.schema, 2, 16)
    model.build_for()
    run = replace(labelled, model=model)
    rows = make_labelled_frame(50, seed=4)
    past = make_labelled_frame(30, seed=3)
    assert_exports_agree(run, past, rows, tmp_path, public_only=True)
