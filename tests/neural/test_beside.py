"""A linear part beside a user's own model."""

import sys

import numpy as np
import pytest
from scipy import special

import dpads
from dpads import federated as fed
from dpads.compat.keras import keras as keras_2
from dpads.models import linear_parts
from tests.helpers import SCHEMA, labelled_schema, make_labelled_frame

FRAME, TEST = make_labelled_frame(4000), make_labelled_frame(2000, seed=1)

# Later Pythons, which have both versions of Keras, count these among their quick tests.
pytestmark = [pytest.mark.slow] * (sys.version_info < (3, 12))


def blind(keras, schema=SCHEMA):
    """It reads the price alone, which tells nothing."""
    inputs = [keras.Input((width,)) for width in schema.widths]
    price = keras.layers.Concatenate()(inputs)[:, :1]
    return keras.Model(inputs, keras.layers.Dense(len(schema.labels))(price))


def fit(model, schema=SCHEMA, frame=FRAME, epsilon=4.0, wide_share=None, **options):
    trainer = dpads.HybridPlus(model, epsilon, schema=schema, seed=0, wide_share=wide_share)
    return trainer.fit(frame, TEST, verbose=False, unit="row", **options)


def test_any_model_does_as_well_as_the_linear_one_and_stays_as_keras_made_it(
    keras, tmp_path, caplog
):
    model = blind(keras)
    run = fit(model, out=tmp_path / "run")
    assert run.metrics["log_loss"] < fit(dpads.LinearModel(SCHEMA)).metrics["log_loss"] + 0.01
    assert run.metrics["calibration"] == pytest.approx(1, abs=0.08)
    assert run.title.endswith("beside a linear part")
    assert len(model.weights) == 2
    assert "predicts nothing by itself" in caplog.text
    for loaded in (dpads.load(tmp_path / "run"), dpads.load(tmp_path / "run", blind(keras))):
        assert loaded.evaluate(TEST) == run.metrics
    other = TEST.assign(age=99, interests="")
    np.testing.assert_array_equal(run.predict(TEST, True), run.predict(other, True))

    linear_parts(model)[0].intercept.assign_add(1.0)
    run.save(tmp_path / "changed")
    assert dpads.load(tmp_path / "changed").privacy.epsilon is None


def test_it_refuses_to_predict_or_be_saved_without_its_linear_part(keras, tmp_path):
    inputs = list(SCHEMA.encode(TEST[:5]).values())
    model = blind(keras)
    whole = tmp_path / "watched.keras"
    watching = keras.callbacks.LambdaCallback(on_train_end=lambda _: model.save(whole))
    fit(model, out=tmp_path / "run", callbacks=[watching])
    assert whole.exists()
    fit(holder := blind(keras), wide_share=1)
    for own in (model, dpads.load(tmp_path / "run").model, holder):
        for name in ("predict", "predict_on_batch", "evaluate", "test_on_batch"):
            with pytest.raises(dpads.InputError, match=f"model.{name} would leave out"):
                getattr(own, name)(inputs)
        for name in ("save", "export"):
            with pytest.raises(dpads.InputError, match=r"run\.export"):
                getattr(own, name)(tmp_path / "alone.keras")

    run = fit(alone := blind(keras), wide_share=0)
    logits = alone.predict(inputs, verbose=0)[:, 0]
    np.testing.assert_allclose(special.expit(logits), run.predict(TEST[:5]), rtol=1e-5)


def test_each_label_has_its_part_and_an_exposure_counts_once(keras):
    schema = labelled_schema("click", "visits")
    metrics = fit(blind(keras, schema), schema, epsilon=8.0).metrics
    assert metrics["click"]["auc"] > 0.72
    assert metrics["visits"]["calibration"] == pytest.approx(1, abs=0.15)


def test_it_goes_on_from_a_linear_run_and_then_from_its_own(keras):
    first = fit(dpads.LinearModel(SCHEMA))
    second = fit(blind(keras), frame=FRAME[:200], epsilon=0.5, init_from=first)
    third = fit(blind(keras), frame=FRAME[:200], epsilon=0.5, init_from=second)
    assert min(second.metrics["auc"], third.metrics["auc"]) > first.metrics["auc"] - 0.02
    assert third.privacy.epsilon_sum == pytest.approx(5, abs=0.01)


def test_with_a_share_of_1_it_holds_a_linear_model_and_counts_as_trained(keras):
    run = fit(model := blind(keras), wide_share=1)
    assert isinstance(run.model, dpads.LinearModel)
    with pytest.raises(dpads.InputError, match="trained before"):
        fit(model)


def test_a_refresh_corrects_its_slope_too(keras):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    age = keras.layers.Concatenate()(inputs[::-1])[:, :1]
    model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False)(age - 4.4))
    model.set_weights([np.float32([[4.0]])])
    run = dpads.Run(model, SCHEMA, dpads.Statement.not_private(), {})
    refreshed = dpads.calibrate(run, FRAME, 8.0, init_data="public", unit="row", seed=0)
    assert refreshed.evaluate(TEST)["log_loss"] < run.evaluate(TEST)["log_loss"] - 0.05
    assert float(linear_parts(refreshed.model)[0].tower_factor) < 0.7


def test_a_linear_run_does_not_excuse_an_adapted_layer_on_devices():
    """Privacy rule 7. It replaces none of the model's layers."""
    (scaler := keras_2.layers.Normalization(axis=None)).adapt(FRAME.age.to_numpy())
    model = blind(keras_2)
    task = fed.AdsTask(keras_2.Model(model.inputs, scaler(model.output)), schema=SCHEMA)
    trainer = fed.FederatedTrainer(task, fed.FederatedSettings(epsilon=1.0))
    with pytest.raises(dpads.InputError, match="adapted to data"):
        trainer.fit(FRAME, init_from=fit(dpads.LinearModel(SCHEMA)), init_data="public")


@pytest.mark.slow
def test_devices_go_on_with_it():
    central = dpads.HybridPlus(blind(keras_2), 4.0, schema=SCHEMA, seed=0).fit(FRAME)
    settings = fed.FederatedSettings(noise_multiplier=1.0, rounds=2, clients_per_round=200)
    trainer = fed.FederatedTrainer(fed.AdsTask(), settings)
    run = trainer.fit(FRAME, TEST, init_from=central, init_data="public", verbose=False)
    assert run.metrics["auc"] > 0.72
