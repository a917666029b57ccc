"""A log that can teach nothing gets a warning, which costs no privacy."""

import json

import numpy as np
import pytest

import dpads
from dpads.methods import job
from dpads.methods.rows import DataOptions
from dpads.methods.teachable import warn_unless_teachable
from dpads.runs import charge
from tests.helpers import EVERY_LABEL, LOTTERY, SCHEMA, make_frame, make_labelled_frame

FRAME, LABELLED, ROW = make_frame(), make_labelled_frame(), np.arange(400)


@pytest.mark.parametrize(
    ("frame", "options", "warnings"),
    [
        (FRAME, {}, []),
        (FRAME[:100], {}, []),
        (LABELLED, {"holdout": "user"}, []),
        (FRAME[:99], {}, ["only 99 rows"]),
        (FRAME.assign(user=ROW % 7), {"user_column": "user"}, ["only 7 users"]),
        (FRAME.assign(click=0), {"holdout": "user"}, ["click has no positives"]),
        (FRAME.assign(click=ROW >= 390), {"holdout": "time"}, ["click has no positives"]),
        (FRAME.assign(click=1), {}, ["click is 1 in all training rows"]),
        (FRAME.assign(click=ROW < 4), {}, ["fewer than 5 positives"]),
        (FRAME.assign(click=ROW > 3), {}, ["fewer than 5 negatives"]),
        (FRAME.iloc[[0] * 400].assign(click=ROW % 2), {}, ["same features"]),
        (LABELLED.assign(value=LABELLED.sale * 99), {}, ["value is 50 in all rows with sale"]),
        (LABELLED.assign(visits=np.nan), {}, ["visits has no value"]),
        (LABELLED.assign(w=1 - LABELLED.sale), {}, ["sale has no positives", "value has no value"]),
    ],
)
def test_the_warning_names_the_cause(caplog, frame, options, warnings):
    schema = EVERY_LABEL if "sale" in frame else SCHEMA
    warn_unless_teachable(DataOptions(**options).read(frame, None, schema, LOTTERY))
    told = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(told) == len(warnings)
    assert all(part in message for part, message in zip(warnings, told, strict=True))


def fit(**options):
    model = dpads.FactorizationMachine(SCHEMA)
    return dpads.LabelDP(model, 1.0, seed=0, epochs=1).fit(
        FRAME.assign(click=0), verbose=False, unit="row", **options
    )


def test_labels_are_looked_at_only_after_the_charge(tmp_path, monkeypatch, caplog):
    def stop(*_):
        raise KeyboardInterrupt

    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(charge.Charge, "pay", stop)
        fit(budget=budget)
    assert "positives" not in caplog.text
    fit(budget=budget)
    assert caplog.text.count("no positives") == 1


@pytest.mark.slow
def test_the_release_is_the_same_without_the_warning(tmp_path, monkeypatch):
    def release(name):
        fit(out=tmp_path / name)
        files = (tmp_path / name / "release").iterdir()
        return {f.name: f.read_bytes() for f in files if f.name != "model.json"}  # Layers' names.

    warned = release("warned")
    monkeypatch.setattr(job, "warn_unless_teachable", lambda *_: None)
    silent = release("silent")
    for files in (warned, silent):
        files["release.json"] = json.loads(files["release.json"])["settings"]
    assert warned == silent
