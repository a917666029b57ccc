import json

import farmhash
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import dpads
from dpads.data.ads import store
from dpads.data.ads.reader import read_table
from dpads.data.encoding import plain_fingerprints
from dpads.mapped import Mapped
from dpads.runs.checkpoint import open_run
from dpads.workers import Workers
from tests.helpers import SCHEMA, make_frame

FRAME = make_frame(300)


@given(st.data(), st.integers(8, 32), st.integers(0, 2))
def test_whole_columns_hash_as_farmhash_does(data, length, offset):
    letters = st.characters(min_codepoint=ord("0"), max_codepoint=126, exclude_characters="\\")
    token = st.text(letters, min_size=length, max_size=length)
    cells = [
        *data.draw(st.lists(token | st.sampled_from(["", None]), min_size=2)),
        data.draw(token),
    ]
    expected = [farmhash.Fingerprint64(cell) if cell else 0 for cell in cells[offset:]]
    assert plain_fingerprints(pa.array(cells)[offset:]).tolist() == expected


@pytest.mark.parametrize("other", ["1234567 ", "123456.0", "123456é", "1234567"])
def test_cells_that_need_tidying_take_the_slow_path(other):
    assert plain_fingerprints(pa.array(["12345678", other])) is None


def test_a_store_of_several_files_holds_their_rows_and_is_mapped(tmp_path):
    for number, part in enumerate((FRAME[:100], FRAME[100:])):
        part.to_csv(tmp_path / f"{number}.csv", index=False)
    assert dpads.prepare(sorted(tmp_path.iterdir()), tmp_path / "store", SCHEMA) == 300
    stored, direct = read_table(tmp_path / "store", SCHEMA), read_table(FRAME, SCHEMA)
    assert Mapped.behind(stored.public)
    for name, array in direct.fields.items():
        np.testing.assert_array_equal(stored.fields[name], array)
    np.testing.assert_array_equal(stored.times, FRAME.when)


def test_a_large_log_goes_to_disk_by_itself_and_leaves_no_file(tmp_path, monkeypatch):
    frames = [FRAME, *(FRAME.assign(age=FRAME.age + more) for more in (1, 2))]
    expected = read_table(frames, SCHEMA).digest()
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 20_000)
    table = read_table(frames, SCHEMA, workers=Workers(tmp_path))
    assert Mapped.behind(table.sensitive)
    assert table.digest() == expected
    assert not list(tmp_path.iterdir())


def rewrite(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: rewrite(path / "dpads-store.json", format_version=3), "Upgrade"),
        (lambda path: rewrite(path / "dpads-store.json", rows=299), "damaged"),
        (lambda path: (path / "public.bin").write_bytes(b"1234"), "cut short"),
        (lambda path: (path / "labels.bin").unlink(), "damaged"),
        (lambda path: (path / "labels.bin").write_bytes(b"\1" * 1200), "labels"),
    ],
)
def test_a_damaged_or_newer_store_is_refused(tmp_path, damage, message):
    dpads.prepare(FRAME, tmp_path / "store", SCHEMA)
    damage(tmp_path / "store")
    with pytest.raises(dpads.InputError, match=message):
        read_table(tmp_path / "store", SCHEMA)


def test_a_bad_row_leaves_no_store_and_another_schema_cannot_read_one(tmp_path):
    with pytest.raises(dpads.InputError, match="click"):
        dpads.prepare([FRAME, FRAME.assign(click=3)], tmp_path / "store", SCHEMA)
    assert not list(tmp_path.iterdir())
    dpads.prepare(FRAME, tmp_path / "store", SCHEMA)
    with pytest.raises(dpads.InputError, match="another schema"):
        read_table(tmp_path / "store", dpads.Schema.display_ads())


@pytest.mark.long
def test_every_command_takes_a_store_for_its_log(cli, tmp_path):
    log, prepared, run = tmp_path / "log.tsv", tmp_path / "store", tmp_path / "run"
    cli("synth", "sponsored-search", "--rows", 600, "--out", log)
    assert cli("prepare", log, "--out", prepared, "--json")["rows"] == 600
    options = ["--epsilon=4", "--model=fm", "--epochs=1", "--seed=0", "--holdout=time", "--json"]
    stored = cli("train", prepared, *options, "--out", run)
    assert stored["metrics"] == cli("train", log, *options, "--out", tmp_path / "raw")["metrics"]
    for command in (["inspect"], ["evaluate", run], ["predict", run]):
        assert cli(*command, prepared).stdout == cli(*command, log).stdout
    assert "raw files" in cli("predict", run, prepared, "--keep=user_id", code=2).stderr


def test_a_folder_never_gives_its_rows_twice_or_a_runs_files(tmp_path):
    FRAME.to_csv(tmp_path / "log.csv", index=False)
    with open_run(tmp_path / "run"):
        assert len(read_table(tmp_path, SCHEMA)) == 300
    dpads.prepare(tmp_path, tmp_path / "store", SCHEMA)
    with pytest.raises(dpads.InputError, match="same rows"):
        read_table(tmp_path, SCHEMA)
