"""The rows that `tune` and `sweep` hold out by default."""

import json
from dataclasses import replace

import numpy as np
import pytest

import dpads
from dpads.sweeps import tuning
from dpads.sweeps.holdout import default_holdout
from tests.helpers import SCHEMA, make_frame

FRAME = make_frame(200).sample(frac=1, random_state=0)
GRID = {"model": ["linear"], "crosses": [0, 1]}


@pytest.mark.parametrize(
    ("times", "holdout"),
    [
        (FRAME.when, "time:0.2"),
        (FRAME.when // 100, "time:0.2"),
        (FRAME.when.where(FRAME.when % 3 > 0), "time:0.2"),
        (7, 0.2),
        (np.nan, 0.2),
        ("3/4/2024", 0.2),
        (FRAME.when.clip(upper=10), 0.2),
        (FRAME.when.where(FRAME.when < 3), 0.2),
    ],
    ids=["all", "two", "gaps", "one", "none", "ambiguous", "mostly the last", "hardly any"],
)
def test_the_latest_rows_are_held_out_if_the_times_tell_them(times, holdout, tmp_path):
    FRAME.assign(when=times).to_csv(tmp_path / "log.csv", index=False)
    assert default_holdout(tmp_path / "log.csv", SCHEMA) == holdout


def test_an_absent_or_a_sensitive_time_is_not_used(tmp_path):
    untimed = FRAME.drop(columns="when")
    dpads.prepare(untimed, tmp_path / "untimed", SCHEMA)
    dpads.prepare(FRAME, tmp_path / "timed", SCHEMA)
    assert default_holdout(tmp_path / "timed", SCHEMA) == "time:0.2"
    for data in (untimed, tmp_path / "untimed", [make_frame(50, 1), untimed]):
        assert default_holdout(data, SCHEMA) == 0.2
    columns = [replace(c, role="sensitive") if c.kind == "time" else c for c in SCHEMA.columns]
    assert default_holdout(FRAME, replace(SCHEMA, columns=columns)) == 0.2


@pytest.fixture
def tuning_rows(monkeypatch):
    """Starts a tuning, and stops it at its first trial."""

    def stop(trials, *_):
        raise StopAsyncIteration(trials.rows)

    def start(**given):
        with pytest.raises(StopAsyncIteration) as stopped:
            dpads.tune(FRAME, 4, grid=GRID, schema=SCHEMA, **given)
        return stopped.value.args[0]

    monkeypatch.setattr(tuning._Trials, "_trial", stop)
    return start


def test_trials_are_scored_on_the_latest_rows_and_the_last_run_has_all(tuning_rows):
    rows = tuning_rows()
    assert sorted(rows.validation.times) == list(range(160, 200))
    assert (len(rows.trials.train), len(rows.whole.train)) == (160, 200)


def test_a_user_is_bounded_on_each_side_of_the_cut(tuning_rows):
    rows = tuning_rows(user_column="user", max_rows_per_user=2)
    late = FRAME.when >= 160
    for table, own in ((rows.validation, FRAME[late]), (rows.trials.train, FRAME[~late])):
        kept = np.unique(table.users, return_counts=True)[1]
        assert sorted(kept) == sorted(own.user.value_counts().clip(upper=2))


@pytest.mark.parametrize("first", [0.2, "time:0.2"])
def test_a_resumed_tuning_keeps_its_holdout(tuning_rows, tmp_path, first):
    began = tuning_rows(holdout=first, out=tmp_path / "run")
    resumed = tuning_rows(out=tmp_path / "run", resume=True)
    assert resumed.validation.digest() == began.validation.digest()


@pytest.mark.slow
@pytest.mark.parametrize(("first", "holdout"), [([], "time:0.2"), (["--holdout=0.2"], "0.2")])
def test_a_sweep_names_its_holdout_and_keeps_it(cli, tmp_path, first, holdout):
    cli("synth", "attribution", "--rows=400", "--out", tmp_path / "log.tsv")
    line = ["sweep", tmp_path / "log.tsv", "--model=linear", "--out", tmp_path / "sweep"]
    cli(*line, "--epsilon=1", *first)
    assert len(cli(*line, "--epsilon=1,2", "--json")["runs"]) == 3
    command = json.loads((tmp_path / "sweep/sweep.json").read_text())["command"]
    assert command[-2:] == ["--holdout", holdout]
