"""What was stored under the first token rules goes on under them, also where a token changed."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from click.testing import CliRunner

import dpads
from dpads import Column, InputError, Schema
from dpads.commands import main
from dpads.data.ads.reader import read_table, summarize
from dpads.runs.checkpoint import OpenRun, read_header
from dpads.runs.folder import Release
from dpads.runs.identity import identity_text
from dpads.runs.token_rules import following_inputs
from dpads.sweeps.record import Sweep

STORED = Path(__file__).parents[1] / "stored" / "06e364e"
NEW = Schema(
    (Column("y", "label"), Column("x", "categorical", "public"), Column("who", "user")), "log"
)
OLD = replace(NEW, token_rules=1, strict=False)
TOML = '[columns]\ny = "label"\nx = { kind = "categorical", role = "public" }\nwho = "user"\n'
# Two tokens under the first rules, and one since.
FRAME = pd.DataFrame({"y": [1, 0] * 30, "x": ["True", "true"] * 30, "who": np.arange(60) // 2})


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("log.csv", index=False)
    Path("log.toml").write_text(TOML)


def fit(schema, data="log.csv", **options):
    model = dpads.FactorizationMachine(schema, embedding_dim=2, buckets=64)
    return dpads.DPSGD(model, epsilon=8.0, epochs=2, seed=0).fit(
        data, verbose=False, unit="row", **options
    )


def command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def tells_apart(run):
    run = dpads.load(run) if isinstance(run, str) else run
    assert run.model.schema.token_rules == run.schema.token_rules
    return bool(np.ptp(run.predict(FRAME[:2])))


def test_a_written_schema_has_the_latest_rules_and_a_stored_one_its_own():
    Path("versioned.toml").write_text(f"version = 1\n{TOML}")
    Path("pinned.toml").write_text(f"token_rules = 1\n{TOML}")
    by_hand = {"version": 1, "columns": {"y": "label", "x": "categorical"}}
    written = [Schema.load("versioned.toml"), Schema.from_dict(by_hand), Schema.attribution()]
    assert [schema.token_rules for schema in written] == [2, 2, 2]
    released = json.loads((STORED / "ads-fm/release/schema.json").read_text())
    assert Schema.from_dict(released).token_rules == Schema.load("pinned.toml").token_rules == 1
    assert Schema.from_dict(NEW.to_dict()).token_rules == 2


def test_only_the_later_rules_are_stored_so_that_an_older_dpads_refuses_them():
    released = json.loads((STORED / "ads-fm/release/schema.json").read_text())
    assert OLD.to_dict().keys() == released.keys() < NEW.to_dict().keys()
    assert identity_text(NEW) == identity_text(OLD)[:-1] + ", token_rules=2)"
    with pytest.raises(InputError, match="newer dpads"):
        Schema.from_dict({**NEW.to_dict(), "token_rules": 3})


def test_stores_of_two_rules_are_not_one_log():
    dpads.prepare(FRAME, "old", OLD)
    dpads.prepare(FRAME[:10], "new", NEW)
    with pytest.raises(InputError, match=r"old was prepared with token_rules = 1.*Prepare"):
        read_table(["new", "old"], NEW)


def test_a_store_of_other_rules_than_the_model_or_the_parent_is_refused():
    dpads.prepare(FRAME, "new", NEW)
    with pytest.raises(InputError, match="with token_rules = 1 in a TOML schema"):
        read_table("new", OLD)
    assert following_inputs(OLD, "new").token_rules == 2
    assert following_inputs(NEW, "new", Release.open(STORED / "ads-fm")).token_rules == 1
    assert summarize("new", OLD) == summarize(FRAME, NEW)


def test_a_store_that_is_prepared_from_an_old_one_has_its_rules(caplog):
    dpads.prepare(FRAME, "old", OLD)
    dpads.prepare(["old", FRAME[:2]], "longer", NEW)
    assert np.unique(read_table("longer", OLD).public[-4:]).size == 2
    assert not caplog.text


@pytest.mark.slow
def test_an_old_release_predicts_exports_and_is_a_parent_under_its_rules():
    fit(OLD, out="old")
    assert "token_rules" not in "".join(p.read_text() for p in Path("old/release").glob("*.json"))
    assert tells_apart("old")
    (run := dpads.load("old")).export("served")
    model = tf.saved_model.load("served")
    served = model.signatures["serving_default"](
        x=tf.constant(FRAME.x[:2]), who=tf.constant(["0"] * 2)
    )
    np.testing.assert_allclose(served["probability"], run.predict(FRAME[:2]), rtol=1e-6)
    assert tells_apart(fit(NEW, init_from="old"))


@pytest.mark.slow
def test_a_model_predicts_by_the_rules_of_the_store_that_it_was_trained_on():
    dpads.prepare(FRAME, "store", OLD)
    fit(NEW, "store", out="run")
    assert tells_apart("run")


@pytest.fixture
def killed_once(monkeypatch):
    """Ends a run just after its second checkpoint."""
    save, saves = OpenRun.save, []

    def save_and_die(run, checkpoint):
        save(run, checkpoint)
        saves.append(checkpoint)
        if len(saves) == 2:
            raise InterruptedError

    monkeypatch.setattr(OpenRun, "save", save_and_die)


@pytest.mark.slow
def test_an_old_checkpoint_resumes_under_its_rules(killed_once):
    with pytest.raises(InterruptedError):
        fit(OLD, out="run", checkpoint_seconds=0)
    assert "token_rules" not in read_header(Path("run"))["identity"]["schema"]
    shutil.copytree("run", "copy")
    resumed, expected = fit(NEW, out="run", resume=True), fit(OLD, out="copy", resume=True)
    np.testing.assert_array_equal(resumed.predict(FRAME), expected.predict(FRAME))
    assert tells_apart("run")


def as_version_1_began_it(path):
    """Marks a checkpoint as reading one of version 1 does."""
    folder = OpenRun(Path(path), {}, is_upgraded=True)
    saved = folder.load()
    folder.save(replace(saved, identity={**saved.identity, "data": None}))  # It had another digest.


def test_a_run_that_an_earlier_release_began_keeps_its_reading_to_the_end(killed_once):
    FRAME.assign(x=["NA", "1,200"] * 30).to_csv("log.csv", index=False)

    def train(schema, **options):
        trainer = dpads.HybridPlus(dpads.LinearModel(schema), epsilon=8.0, seed=0)
        return trainer.fit("log.csv", out="run", verbose=False, unit="row", **options)

    with pytest.raises(InterruptedError):
        train(replace(NEW, strict=False))
    today = replace(NEW, null_words=True)
    with pytest.raises(InputError, match="thousands"):
        train(today, resume=True)
    as_version_1_began_it("run")
    assert not train(today, resume=True).schema.null_words
    assert read_header(Path("run"))["is_upgraded"]


def test_what_an_earlier_release_stored_is_known_as_such_also_once_it_is_saved_again():
    assert OpenRun(STORED / "interrupted-ads", {}).load().is_upgraded
    Sweep.read(Path(shutil.copytree(STORED / "sweep", "sweep"))).save()
    assert Sweep.read(Path("sweep")).is_upgraded


@pytest.mark.slow
def test_an_old_federated_checkpoint_resumes_under_its_rules(killed_once):
    from dpads.federated import AdsTask, FederatedSettings, FederatedTrainer

    def train(schema, **options):
        task = AdsTask(dpads.FactorizationMachine(schema, embedding_dim=2, buckets=64))
        settings = FederatedSettings(rounds=3, clients_per_round=5, epsilon=8.0)
        trainer = FederatedTrainer(task, settings, seed=0)
        trainer.fit("log.csv", holdout=0, out="run", checkpoint_seconds=0, verbose=False, **options)

    with pytest.raises(InterruptedError):
        train(OLD)
    train(NEW, resume=True)
    assert tells_apart("run")


@pytest.mark.slow
def test_an_old_sweep_goes_on_under_its_rules():
    line = "sweep log.csv --schema log.toml --model fm --method non-private --epochs 1 --out sweep"
    Path("log.toml").write_text(f"token_rules = 1\n{TOML}")
    command(line)
    Path("log.toml").write_text(TOML)
    command(line)
