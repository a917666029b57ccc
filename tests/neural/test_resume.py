"""Privacy rule 9: a resumed run is the unbroken run, and nothing else may continue it."""

import errno
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import dpads
from dpads.compat.keras import keras
from dpads.runs.checkpoint import Checkpoint, OpenRun, open_run
from tests.helpers import EVERY_LABEL, SCHEMA, flat, make_frame, make_labelled_frame

FRAME = make_frame(300)


def fit(out, frame=FRAME, seed=None, resume=False, schema=SCHEMA, **options):
    model = dpads.FactorizationMachine(schema, buckets=options.pop("buckets", 64))
    settings = {"epsilon": 4, "split": 0.5, "epochs": 2, **options}
    kind = dpads.Hybrid if options.get("optimizer") == "adam" else dpads.HybridPlus
    label_phase = None if settings["split"] == "auto" else dpads.Optimization(epochs=2)
    trainer = kind(model, label_phase=label_phase, seed=seed, **settings)
    return trainer.fit(
        frame, verbose=False, out=out, resume=resume, checkpoint_seconds=0, unit="row"
    )


def fit_with_copies(folder, steps, monkeypatch, **options):
    """An unseeded run, and a copy of its folder as it was after each of `steps`."""
    save = OpenRun.save

    def save_and_copy(run, checkpoint):
        save(run, checkpoint)
        if (step := checkpoint.progress["steps"]) in steps:
            shutil.copytree(run.path, folder / str(step))

    with monkeypatch.context() as patch:
        patch.setattr(OpenRun, "save", save_and_copy)
        return fit(folder / "whole", **options)


@pytest.mark.parametrize(("optimizer", "steps"), [("sgd", (0, 11, 18, 25, 38)), ("adam", (25,))])
def test_a_resume_ends_where_the_unbroken_run_did(tmp_path, monkeypatch, optimizer, steps):
    whole = fit_with_copies(tmp_path, steps, monkeypatch, optimizer=optimizer)
    assert [phase["steps"] for phase in whole.settings["phases"].values()] == [18, 20]
    for step in steps:
        resumed = fit(tmp_path / str(step), resume=True, optimizer=optimizer)
        released = dpads.load(tmp_path / str(step))
        np.testing.assert_array_equal(*(flat(r.model.get_weights()) for r in (released, whole)))
        np.testing.assert_array_equal(resumed.noisy_labels, whole.noisy_labels)
        assert (resumed.privacy, resumed.history) == (whole.privacy, whole.history)


@pytest.mark.parametrize(("options", "step"), [({"split": 0.5}, 5), ({"weight_decay": 0.01}, 9)])
@pytest.mark.long
def test_several_weighted_labels_resume_too(tmp_path, monkeypatch, options, step):
    frame = make_labelled_frame(300)
    options = {"frame": frame, "schema": EVERY_LABEL, "split": "auto", **options}
    whole = fit_with_copies(tmp_path, [step], monkeypatch, **options)
    with pytest.raises(dpads.InputError, match="with other data"):
        fit(tmp_path / str(step), resume=True, **options | {"frame": frame.assign(w=1)})
    resumed = fit(tmp_path / str(step), resume=True, **options)
    np.testing.assert_array_equal(*(flat(r.model.get_weights()) for r in (resumed, whole)))


def test_other_data_or_settings_cannot_continue_a_run(tmp_path, monkeypatch):
    fit_with_copies(tmp_path, [25], monkeypatch)
    before = (tmp_path / "25/private/checkpoint.npz").read_bytes()
    for name, change in [
        ("data", {"frame": FRAME.assign(age=[99, *FRAME.age[1:]])}),
        ("settings", {"epsilon": 5}),
        ("settings", {"epochs": 3}),
        ("model", {"buckets": 65}),
        ("seed", {"seed": 1}),
    ]:
        with pytest.raises(dpads.InputError, match=f"with other {name}"):
            fit(tmp_path / "25", resume=True, **change)
    with pytest.raises(dpads.InputError, match="unfinished"):
        fit(tmp_path / "25")
    assert (tmp_path / "25/private/checkpoint.npz").read_bytes() == before


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    whole, write = fit(tmp_path / "whole", seed=3), Checkpoint.write

    def fill_up(checkpoint, file):
        if checkpoint.progress["steps"] < 30:
            return write(checkpoint, file)
        file.write(b"PK half a file")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Checkpoint, "write", fill_up)
        fit(tmp_path / "run", seed=3)
    assert OpenRun(tmp_path / "run", {}).load().progress["steps"] == 29
    resumed = fit(tmp_path / "run", seed=3, resume=True)
    np.testing.assert_array_equal(*(flat(r.model.get_weights()) for r in (resumed, whole)))


def test_two_processes_cannot_write_one_run_and_bad_input_leaves_no_folder(tmp_path):
    with open_run(tmp_path / "run"):
        for resume in (False, True):
            with pytest.raises(dpads.InputError, match="Another process"):
                fit(tmp_path / "run", resume=resume)
    with pytest.raises(dpads.InputError, match="click"):
        fit(tmp_path / "bad", FRAME.assign(click=2))
    assert not (tmp_path / "bad").exists()


@pytest.mark.usefixtures("optimized_graphs")
@pytest.mark.slow
def test_a_killed_command_resumes(cli, tmp_path):
    cli("synth", "display-ads", "--rows", 2000, "--out", log := tmp_path / "log.tsv")
    train = [
        "train",
        log,
        "--epsilon=4",
        "--seed=1",
        "--epochs=5",
        "--model=fm",
        "--checkpoint-every=0",
    ]
    train += ["--json", "--out"]
    whole, run = cli(*train, tmp_path / "whole"), OpenRun(tmp_path / "run", {})
    command = [sys.executable, "-m", "dpads", *map(str, train), str(run.path)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (
            (saved := run.load()) and saved.progress["steps"] > 19
        ):
            time.sleep(0.02)
        process.kill()
    assert not run.is_finished
    for _ in range(2):  # The second time, it has finished, and only prints.
        assert cli(*train, run.path, "--resume")["privacy"] == whole["privacy"]
    ends = [flat(dpads.load(tmp_path / name).model.get_weights()) for name in ("whole", "run")]
    np.testing.assert_array_equal(*ends)
    assert dpads.load(run.path).privacy.to_dict() == whole["privacy"]


@pytest.mark.parametrize("method", [dpads.DPSGD, dpads.LabelDP])
def test_a_model_is_told_by_its_graph_and_random_layers_are_not_replayed_in_view(tmp_path, method):
    def fit_own(factor, resume):
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        hidden = keras.layers.Dropout(0.5)(inputs[0][:, :1] * factor)
        model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
        failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
        trainer = method(model, 1, schema=SCHEMA)
        trainer.fit(FRAME, callbacks=[failing], out=tmp_path / "run", resume=resume, unit="row")

    with pytest.raises(ZeroDivisionError):
        fit_own(2.0, False)
    for factor, message in ((3.0, "other model"), (2.0, "one noise on two sums")):
        with pytest.raises(dpads.InputError, match=message):
            fit_own(factor, True)
