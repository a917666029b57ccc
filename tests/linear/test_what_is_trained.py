"""A model is what it is called, and the linear one needs no TensorFlow."""

import json
import subprocess
import sys

import numpy as np
import pytest

import dpads
from dpads import InputError
from tests.helpers import EVERY_LABEL, SCHEMA, make_frame, make_labelled_frame

FRAME = make_frame(300)
WITHOUT_TENSORFLOW = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf_keras"]))  # Importing them fails.
from click.testing import CliRunner
from dpads.commands import main

for code, line in [
    (0, "budget init b.db --epsilon 8 --delta 1e-6"),
    (0, "train log.tsv --epsilon 1 --holdout 0.2 --budget b.db --out one"),
    (0, "train log.tsv --epsilon 1 --init-from one --budget b.db --out two"),
    (0, "train log.tsv --method non-private --user-column uid --out three"),
    (0, "predict two log.tsv --out scores.csv"),
    (0, "evaluate two log.tsv --by campaign"),
    (0, "evaluate two log.tsv --epsilon 1 --out evaluated"),
    (0, "tune log.tsv --model linear --epsilon 2 --out tuned"),
    (0, "sweep log.tsv --epsilon 1 --out sweep"),
    (0, "verify tuned"),
    (0, "report evaluated --out card.html"),
    (2, "export one --out served"),
    (2, "train log.tsv --model mlp --epsilon 1 --out towers"),
]:
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == code, (line, result.output)
    assert not code or "needs TensorFlow" in result.output, result.output
"""


@pytest.fixture
def log(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("synth", "attribution", "--rows=150", "--out=log.tsv")
    return "log.tsv"


def test_a_linear_model_lives_its_whole_life_without_tensorflow(log):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert dpads.load("tuned").predict(log).shape == (150,)


@pytest.mark.parametrize(
    ("options", "model", "stages"),
    [
        ("", "linear", "linear"),
        ("--crosses 2", "linear", "linear"),
        ("--model fm --wide-share 1", "linear", "linear"),
        ("--model mlp", "mlp", "linear dp-sgd blend"),
        ("--momentum 0.5 --epochs 1", "mlp", "linear dp-sgd blend"),
        ("--method dp-sgd --model fm --epochs 1", "fm", "dp-sgd"),
    ],
)
@pytest.mark.slow
def test_the_run_the_release_and_the_card_say_what_was_trained(
    cli, log, tmp_path, options, model, stages
):
    line = ["train", log, "--epsilon=4", *options.split(), "--out=run"]
    said = cli(*line).stdout
    settings = json.loads((tmp_path / "run/release/release.json").read_text())["settings"]
    assert (settings["model"], list(settings["phases"])) == (model, stages.split())
    assert set(settings["phases"].get("linear", ())) <= {"mu", "calibrates", "most_new_crosses"}
    title = {"linear": "a linear model,", "mlp": "MLP beside a linear part", "fm": "machine,"}[
        model
    ]
    cli("report", "run", "--out=card.html")
    assert title in said
    assert title in (tmp_path / "card.html").read_text()
    with np.load("run/release/weights.npz") as arrays:
        assert ("arr_0" in arrays) == (model != "linear")
    if model == "linear":
        assert cli(*line, "--resume", "--json")["model"] == model


def test_a_keras_model_with_a_share_of_one_predicts_as_the_linear_release_does():
    model = dpads.TwoTowerMLP(EVERY_LABEL, buckets=16)
    frame = make_labelled_frame(500)
    run = dpads.HybridPlus(model, 8, wide_share=1).fit(frame, verbose=False)
    in_keras = dpads.Run(model, EVERY_LABEL, run.privacy, {})
    assert isinstance(run.model, dpads.LinearModel)
    for public_only in (False, True):
        found, own = (each.predict(frame, public_only) for each in (in_keras, run))
        np.testing.assert_allclose(found, own, rtol=1e-4)


def test_what_only_towers_can_do_is_refused_for_a_linear_model():
    model = dpads.LinearModel(SCHEMA)
    for kind, settings in [(dpads.Hybrid, {}), (dpads.HybridPlus, {"epochs": 2})]:
        with pytest.raises(InputError, match="a linear model has none"):
            kind(model, 1, **settings)
    with pytest.raises(InputError, match="a linear model has none"):
        dpads.HybridPlus(model, 1).fit(FRAME, callbacks=[object()])
    dpads.HybridPlus(model, 1).fit(FRAME, verbose=False)
    with pytest.raises(InputError, match="has been trained before"):
        dpads.HybridPlus(model, 1).fit(FRAME)


def test_a_refused_parent_names_the_column_that_differs():
    parent = dpads.HybridPlus(dpads.LinearModel(SCHEMA), 1).fit(FRAME, verbose=False)
    price = dpads.Column("price", "numeric", "public", scale=10)
    scaled = dpads.Schema([price if c.name == "price" else c for c in SCHEMA.columns])
    with pytest.raises(InputError, match="another schema: its column price has scale"):
        dpads.HybridPlus(dpads.LinearModel(scaled), 1).fit(FRAME, init_from=parent)


def test_a_linear_models_guarantee_covers_no_trained_towers(tmp_path):
    run = tmp_path / "run"
    dpads.HybridPlus(dpads.LinearModel(SCHEMA), 1).fit(FRAME, verbose=False, out=run)
    model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
    small = dpads.Budget.create(tmp_path / "budget.db", 1.5, 1e-6)
    with pytest.raises(InputError, match="past its limit"):
        dpads.DPSGD(model, 2, epochs=1).fit(FRAME, init_from=run, budget=small)
    with pytest.raises(InputError, match="has been trained before"):  # It holds the linear part.
        dpads.DPSGD(model, 2, epochs=1).fit(FRAME)
    dpads.NonPrivate(model, epochs=1).fit(FRAME, init_from=run, verbose=False)
    for attempt in (
        lambda: dpads.DPSGD(model, 0.1, epochs=1).fit(FRAME, init_from=run, verbose=False),
        lambda: dpads.load(run, model=model),
    ):
        with pytest.raises(InputError, match="towers have been trained before"):
            attempt()


def test_a_parents_towers_are_never_dropped():
    model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
    parent = dpads.DPSGD(model, 2, epochs=1).fit(FRAME, verbose=False)
    with pytest.raises(InputError, match="has towers, which a linear model would lose"):
        dpads.HybridPlus(dpads.LinearModel(SCHEMA), 1).fit(FRAME, init_from=parent)
    trainer = dpads.HybridPlus(None, 1, schema=SCHEMA, wide_share=1)
    child = trainer.fit(FRAME, init_from=parent, verbose=False)
    assert (child.settings["model"], list(child.settings["phases"])) == ("mlp", ["linear"])
    np.testing.assert_array_equal(child.model.get_weights()[0], model.get_weights()[0])
