"""A model that protects users predicts the same for any id, wherever it is called."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.data.table import made_up_rows
from tests.helpers import SCHEMA, make_frame

FRAME = make_frame(200)
STRANGERS = FRAME.assign(user=[f"stranger {number}" for number in range(200)])
QUICK = {"epochs": 1, "batch_size": 25}


def inputs_of(frame):
    table = read_table(frame, SCHEMA)
    return [table.public, table.sensitive]


def built_in(schema=SCHEMA):
    return dpads.FactorizationMachine(schema, 2, 16)


def own():
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    return keras.Model(inputs, keras.layers.Dense(1)(dpads.Tower(SCHEMA.sensitive)(inputs[1])))


def by_user(model, **options):
    trainer = dpads.DPSGD(model, 4, schema=SCHEMA, calibrate=False, **QUICK)
    return trainer.fit(FRAME, user_column="user", verbose=False, **options)


def assert_blind(predict):
    assert np.ptp(predict(FRAME)) > 0
    np.testing.assert_array_equal(predict(FRAME), predict(STRANGERS))


@pytest.mark.parametrize("name", ["user", "site", "title", "price"])
def test_an_unread_feature_of_any_kind_is_missing_and_its_erased_table_says_the_same(name):
    model = dpads.FactorizationMachine(SCHEMA, 2, 16)
    model.build_for()
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.3, weight.shape) for weight in model.weights])
    inputs = inputs_of(FRAME)
    read = model(inputs)
    missing = model(inputs_of(FRAME.assign(**{name: None})))
    assert np.abs(read - missing).max() > 0.01
    model.leave_unread([name])
    np.testing.assert_array_equal(model(inputs), missing)
    np.testing.assert_array_equal(type(model).from_config(model.get_config()).schema.unread, [name])
    model.erase_unread()
    model.leave_unread([])
    np.testing.assert_array_equal(model(inputs), missing)


@pytest.mark.slow
@pytest.mark.parametrize("make_model", [built_in, own])
def test_callbacks_releases_calibrations_and_exports_ignore_the_id(make_model, tmp_path):
    run = by_user(
        make_model(),
        validation_data=STRANGERS,
        callbacks=[keras.callbacks.Callback()],
        out=tmp_path / "run",
    )
    assert run.history[-1]["val_loss"] == pytest.approx(run.evaluate(FRAME)["log_loss"], rel=1e-6)
    loaded = dpads.load(tmp_path / "run")
    calibrated = dpads.calibrate(tmp_path / "run", FRAME, 1, verbose=False)
    for each in (run, loaded, calibrated):
        assert_blind(each.predict)
        if make_model is built_in:
            assert_blind(lambda frame, model=each.model: model(inputs_of(frame)).numpy())

    loaded.export(tmp_path / "saved")
    saved = tf.saved_model.load(str(tmp_path / "saved"))
    columns = {
        c.name: tf.constant(FRAME[c.name], tf.float32 if c.kind == "numeric" else tf.string)
        for c in SCHEMA.features
    }
    served = saved.signatures["serving_default"](**columns | {"user": tf.constant(STRANGERS.user)})
    np.testing.assert_allclose(*served.values(), run.predict(FRAME), atol=1e-5)

    loaded.export(tmp_path / "lite", "tflite")
    lite = tf.lite.Interpreter(str(tmp_path / "lite")).get_signature_runner()
    public, sensitive = inputs_of(STRANGERS)
    np.testing.assert_allclose(
        lite(public=public, sensitive=sensitive)["output_0"], run.predict(FRAME), atol=1e-5
    )


@pytest.mark.slow
def test_a_warm_start_by_user_forgets_the_ids_that_an_earlier_release_read(tmp_path):
    stored = Path(__file__).parents[1] / "stored/6f25934"
    parent = dpads.load(shutil.copytree(stored / "ads-fm", tmp_path / "parent"))
    schema = parent.schema
    inputs = made_up_rows(schema, 20)
    others = [inputs[0], inputs[1] + np.float32([c.name == "uid" for c in schema.sensitive])]
    assert (parent.model(inputs) != parent.model(others)).numpy().all()
    trainer = dpads.DPSGD(None, 1, schema=schema, **QUICK)
    run = trainer.fit(
        stored / "data/log.tsv", user_column="uid", init_from=tmp_path / "parent", verbose=False
    )
    assert run.schema.unread == run.model.schema.unread == ("uid",)
    run.model.leave_unread([])  # The weights themselves tell no id from another.
    np.testing.assert_array_equal(run.model(inputs), run.model(others))


@pytest.mark.slow
def test_a_run_by_row_reads_the_id_again_and_a_refused_run_changes_nothing():
    first = by_user(built_in())
    model = built_in(first.schema)
    trainer = dpads.DPSGD(model, 4, **QUICK)
    run = trainer.fit(FRAME, init_from=first, init_data="public", unit="row", verbose=False)
    assert run.schema.unread == model.schema.unread == ()
    predicted = model(inputs_of(FRAME)).numpy()
    assert (predicted != model(inputs_of(STRANGERS)).numpy()).mean() > 0.5
    with pytest.raises(dpads.InputError, match="trained"):
        by_user(model)
    np.testing.assert_array_equal(model(inputs_of(FRAME)), predicted)


def test_towers_that_get_only_a_linear_part_take_over_what_it_leaves_unread():
    model = built_in()
    dpads.HybridPlus(model, 4, wide_share=1).fit(FRAME, user_column="user", verbose=False)
    assert model.get_config()["schema"]["unread"] == ("user",)
