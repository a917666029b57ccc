"""Checksums, and several stores as one log."""

import json
import os
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest

import dpads
from dpads import Column, InputError, files
from dpads.data.ads.reader import choose_schema, columns_for, read_table, summarize
from dpads.data.ads.store import Store
from dpads.data.table import Joined
from tests.helpers import EVERY_LABEL, SCHEMA, flat, make_frame, make_labelled_frame

FRAME = make_frame(300)
DAYS = FRAME[:70], FRAME[70:71], FRAME[71:]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def days(tmp_path):
    paths = [tmp_path / "days" / f"day_{number}" for number in range(len(DAYS))]
    for rows, path in zip(DAYS, paths, strict=True):
        dpads.prepare(rows, path, SCHEMA)
    return paths


def as_version_1(store):
    manifest = json.loads((store / "dpads-store.json").read_text())
    for name in ("checksum", "checksums", "parts", "origins"):
        del manifest[name]
    (store / "dpads-store.json").write_text(json.dumps(manifest | {"format_version": 1}))


def changed(name, /, **settings):
    columns = [replace(c, **settings) if c.name == name else c for c in SCHEMA.columns]
    return replace(SCHEMA, columns=columns)


def test_a_changed_bit_in_any_file_is_damage(tmp_path):
    dpads.prepare(make_labelled_frame(50), store := tmp_path / "store", EVERY_LABEL)
    written = json.loads((store / "dpads-store.json").read_text())["checksums"]
    assert written == {file.stem: zlib.crc32(file.read_bytes()) for file in store.glob("*.bin")}
    assert len(written) == 6
    for file in store.glob("*.bin"):
        whole = file.read_bytes()
        file.write_bytes(whole[:-4] + bytes([whole[-4] ^ 1]) + whole[-3:])
        for read in (read_table, summarize, lambda data, schema: dpads.prepare(data, "again")):
            with pytest.raises(InputError, match=f"damaged: {file.name}"):
                read(store, EVERY_LABEL)
        file.write_bytes(whole)
    assert len(read_table(store, EVERY_LABEL)) == 50


def test_any_changed_byte_of_the_manifest_is_damage(days):
    whole = (file := days[0] / "dpads-store.json").read_bytes()
    with file.open("r+b", buffering=0) as opened:
        for place, byte in enumerate(whole):
            other = 0 if chr(byte).isspace() else byte ^ 3  # That turns the version into 1.
            os.pwrite(opened.fileno(), bytes([other]), place)
            with pytest.raises(InputError, match="damaged"):
                Store.open(days[0])
            os.pwrite(opened.fileno(), bytes([byte]), place)


def test_a_store_is_checked_once_and_again_when_it_has_changed(days, monkeypatch):
    read, real = [], files._crc
    monkeypatch.setattr(files, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(files, "_crc", lambda path: read.append(path) or real(path))
    for _ in range(2):
        read_table(days[0], choose_schema(days[0], None))
    assert sorted(read) == sorted(days[0].glob("*.bin"))
    (days[0] / "times.bin").write_bytes(bytes(8 * 70))
    os.utime(days[0] / "times.bin", (0, 0))
    with pytest.raises(InputError, match="damaged"):
        read_table(days[0], SCHEMA)


def test_a_store_without_checksums_is_read_and_its_labels_are_still_checked(days):
    as_version_1(days[0])
    assert summarize(days, SCHEMA) == summarize(FRAME, SCHEMA)
    (days[0] / "labels.bin").write_bytes(np.full(70, 2, "<f4").tobytes())
    with pytest.raises(InputError, match="labels are out of range"):
        read_table(days, SCHEMA)


@pytest.mark.parametrize("open_files", [1024, 4])
def test_days_are_the_whole_log_and_stay_in_place(days, monkeypatch, open_files):
    monkeypatch.setattr(os, "sysconf", lambda name: open_files)
    joined = read_table(days[0].parent, SCHEMA)
    whole = read_table(FRAME, SCHEMA, columns_for(SCHEMA, also=["when"]))
    assert isinstance(joined.public, Joined)
    assert joined.digest() == whole.digest()
    some = np.arange(300) % 3 == 1
    for rows in (np.array([299, 70, 0, 70, 69, 71]), np.zeros(0, int), some, slice(60, 400)):
        np.testing.assert_equal(joined.take(rows).fields, whole.take(rows).fields)
    assert joined.select(some).digest() == whole.take(some).digest()


@pytest.mark.slow
def test_days_train_to_the_weights_of_the_whole_log(days):
    def weights(data):
        trainer = dpads.DPSGD(dpads.FactorizationMachine(SCHEMA), 4.0, seed=0, epochs=1)
        run = trainer.fit(data, holdout="time", user_column="user", verbose=False)
        return flat(run.model.get_weights())

    np.testing.assert_array_equal(weights(days), weights(FRAME))


def test_how_a_days_text_was_read_makes_no_difference(days):
    label, *others = changed("age", name="Age", whole=True).columns
    others = [replace(c, dayfirst=True) if c.kind == "time" else c for c in others]
    others = [replace(c, separator=" ") if c.kind == "tokens" else c for c in others]
    columns = (Column("note", "ignored"), *others, label)
    abroad = dpads.Schema(columns, "abroad", (), True, True, ",", "cp1252")
    DAYS[2].assign(note="é").to_csv("2.csv", sep=";", decimal=",", encoding="cp1252", index=False)
    dpads.prepare("2.csv", "abroad", abroad)
    for data in ([*days[:2], "abroad"], [days[0], DAYS[1], "abroad"]):
        assert summarize(data, choose_schema(data, None)) == summarize(FRAME, SCHEMA)


@pytest.mark.parametrize(
    ("schema", "difference"),
    [
        (changed("age", scale=2), "column age has scale = 2, not 1.0"),
        (changed("age", role="public"), "column age has role = 'public', not 'sensitive'"),
        (changed("user", kind="categorical"), "column user has kind = 'categorical', not 'user'"),
        (changed("site", kind="ignored"), "lacks the column site"),
        (replace(SCHEMA, columns=[*SCHEMA.columns, Column("x", "numeric")]), "extra column x"),
        (replace(SCHEMA, columns=SCHEMA.columns[::-1]), "order, with title before price"),
        (replace(SCHEMA, missing=["s1"]), r"missing = \['s1'\], not \[\]"),
    ],
)
def test_a_real_difference_is_named(schema, difference):
    dpads.prepare(DAYS[0], "monday", SCHEMA)
    dpads.prepare(DAYS[2].assign(x=1), "tuesday", schema)
    with pytest.raises(InputError, match=f"tuesday .* than monday: .*{difference}"):
        read_table(["monday", "tuesday"], SCHEMA)


def test_no_rows_are_counted_twice(days, tmp_path):
    shutil.copytree(days[0], "copy")
    as_version_1(shutil.copytree(days[0], tmp_path / "old"))
    dpads.prepare(DAYS[0], "again", replace(SCHEMA, name="other"))
    dpads.prepare(days[:2], "week")
    dpads.prepare(["week", days[2]], "month")
    for other in ("copy", "old", "again", "week", "month"):
        for data in ([days[0], other], [days[0], DAYS[2], other]):
            with pytest.raises(InputError, match=f"{other} .*the same rows as .*day_0"):
                read_table(data, SCHEMA)
    assert summarize(["week", days[2]], SCHEMA) == summarize("month", SCHEMA)


def test_a_file_without_the_time_leaves_the_others_theirs():
    wanted = replace(columns_for(SCHEMA), optional=("when",))
    bare = DAYS[0].drop(columns="when")
    times = read_table([bare, DAYS[2]], SCHEMA, wanted).times
    np.testing.assert_array_equal(times, [*[np.nan] * 70, *DAYS[2].when])
    assert read_table(bare, SCHEMA, wanted).times is None


def test_a_folder_that_has_lost_a_part_is_refused():
    for number in (0, 2):
        dpads.prepare(DAYS[number], f"log/part-00000{number // 2}-of-2", SCHEMA)
    assert len(read_table("log/part-000000-of-2", SCHEMA)) == 70
    shutil.rmtree("log/part-000001-of-2")
    with pytest.raises(InputError, match="only 1 of the 2 stores"):
        read_table("log", SCHEMA)


@pytest.mark.parametrize(("kind", "name"), [("label", "click"), ("time", "when")])
def test_a_column_that_one_day_lacks_is_not_lost_in_silence(days, kind, name):
    dpads.prepare(bare := DAYS[2].drop(columns=name), "bare", SCHEMA)
    for data in ([days[0], "bare"], ["bare", days[0]]):
        with pytest.raises(InputError, match=f"bare .* without the {kind} {name}, which .*day_0"):
            dpads.prepare(data, "both")
        assert len(read_table(data, SCHEMA, columns_for(SCHEMA, label=False))) == 299
    for data in ([bare, days[0]], [DAYS[0], bare]):
        with pytest.raises(InputError, match=f"Only some of the files have {kind}s"):
            dpads.prepare(data, "both", SCHEMA)
