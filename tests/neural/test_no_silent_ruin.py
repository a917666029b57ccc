"""A run that has gone wrong, or that is not the one that was asked for, says so."""

import pytest

import dpads
from dpads import federated as fed
from dpads.compat.keras import keras
from tests.helpers import SCHEMA, flat, make_frame


@pytest.mark.slow
def test_a_learning_rate_that_switches_the_method_and_ruins_the_model_says_both(cli, tmp_path):
    cli("synth", "display-ads", "--rows", 10_000, "--out", log := tmp_path / "log.tsv")
    line = ["train", log, "--model=fm", "--epsilon=8", "--holdout=0.3", "--seed=0", "--out"]
    usual = cli(*line, tmp_path / "usual").stderr
    assert "method is hybrid-plus" in usual
    assert "Warning" not in usual
    options = "--learning-rate=10", "--epochs=1", "--no-calibrate"  # A calibration flattens it.
    ruined = cli(*line, tmp_path / "ruined", *options).stderr
    assert "method is hybrid, not the default hybrid-plus, because of --learning-rate" in ruined
    assert "no better than a constant" in ruined
    assert "no better than a constant" in cli("evaluate", tmp_path / "ruined", log).stderr


MODEL = dpads.FactorizationMachine(SCHEMA)
CALLS = {
    "HybridPlus": lambda: dpads.HybridPlus(MODEL, 1, epoch=3),
    "DPSGD": lambda: dpads.DPSGD(MODEL, 1, split=0.5),
    "LabelDP": lambda: dpads.LabelDP(MODEL, 1, delta=1e-5),
    "NonPrivate": lambda: dpads.NonPrivate(MODEL, epsilon=1),
    "Hybrid.fit": lambda: dpads.Hybrid(MODEL, 1).fit(make_frame(), epochs=3),
    "TwoTowerMLP": lambda: dpads.TwoTowerMLP(SCHEMA, units=3),
    "Tower": lambda: dpads.Tower(SCHEMA.public, width=3),
    "AppSelector": lambda: fed.AppSelector(layers=3),
    "NextWordLSTM": lambda: fed.NextWordLSTM(layers=3),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_unknown_keyword_names_what_was_called(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument"):
        CALLS[name]()


def test_a_seed_gives_a_model_with_other_wiring_other_noise():
    """Privacy rule 8. The two models have the same layers, weights and ops."""

    def noise(order):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        parts = [keras.layers.Dense(1, kernel_initializer="zeros")(x[:, :1]) for x in inputs]
        joined = keras.layers.Lambda(lambda both: both[order] - both[1 - order])(parts)
        model = keras.Model(inputs, joined)
        dpads.DPSGD(model, 0.01, schema=SCHEMA, epochs=0.1, seed=0).fit(
            make_frame(), verbose=False, unit="row"
        )
        return flat(model.get_weights())

    assert noise(0) == pytest.approx(noise(0))
    assert noise(0) != pytest.approx(noise(1), rel=0.3)


@pytest.mark.parametrize("rate", [1e12, 1e30])
def test_weights_that_would_overflow_are_not_released(rate, tmp_path):
    trainer = dpads.DPSGD(dpads.FactorizationMachine(SCHEMA), 1, learning_rate=rate, epochs=1)
    with pytest.raises(dpads.InputError, match="diverged"):
        trainer.fit(make_frame(200), out=tmp_path / "run", verbose=False, unit="row")
    assert not (tmp_path / "run/release").exists()
