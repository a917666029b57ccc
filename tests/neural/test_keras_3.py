"""What is particular to a Keras 3 model. Most tests of own models run under both versions."""

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads import federated as fed
from dpads.compat.keras import keras as keras_2, keras_3 as keras
from dpads.data.ads.reader import read_table
from dpads.privacy.plans import SgdPlan
from tests.helpers import SCHEMA, flat, make_frame

pytestmark = pytest.mark.skipif(not keras, reason="Keras 3 comes with Python 3.12 and later")

FRAME = make_frame(600)
TABLE = read_table(FRAME, SCHEMA)
SIDES = [TABLE.public, TABLE.sensitive]


def ranker(dropout=0.0, seed=None):
    import keras_rs

    keras.utils.set_random_seed(0)
    layers = keras.layers
    site, age = keras.Input((), name="site", dtype="string"), keras.Input((1,), name="age")
    interests = keras.Input((3,), name="interests", dtype="string")
    words = layers.Embedding(9, 4, mask_zero=True)(layers.Hashing(9, mask_value="")(interests))
    sites = layers.Embedding(64, 4)(layers.Hashing(64)(site))
    hidden = layers.Concatenate()([sites, layers.GRU(2)(words), keras.ops.log1p(age) - 3.0])
    hidden = layers.LayerNormalization()(keras_rs.layers.FeatureCross()(hidden))
    hidden = layers.Dropout(dropout, seed=seed)(hidden)
    return keras.Model([site, age, interests], layers.Dense(1, "sigmoid")(hidden))


def fit(model, trainer=dpads.DPSGD, **options):
    return trainer(model, 8.0, schema=SCHEMA, seed=0).fit(
        FRAME, verbose=False, unit="row", **options
    )


@pytest.mark.parametrize("trainer", [dpads.HybridPlus, dpads.DPSGD, dpads.LabelDP])
def test_a_trainer_trains_it_and_its_release_opens_and_verifies(trainer, cli, tmp_path):
    run = fit(ranker(0.1), trainer, validation_data=FRAME, out=tmp_path / "run")
    assert run.metrics["auc"] > 0.6
    loaded = dpads.load(tmp_path / "run")
    assert isinstance(loaded.model, keras.Model)
    assert loaded.evaluate(FRAME) == run.metrics
    assert cli("verify", tmp_path / "run", "--json")["verified"]
    with pytest.raises(dpads.InputError, match="trained before"):
        fit(loaded.model)


def test_an_interrupted_run_goes_on_to_the_same_model(tmp_path):
    def stop(epoch, logs):
        if stops and epoch == 0:
            raise KeyboardInterrupt

    def run(**options):
        watcher = keras.callbacks.LambdaCallback(on_epoch_end=stop)
        return fit(ranker(), dpads.HybridPlus, callbacks=[watcher], **options)

    stops = False
    whole = run()
    stops = True
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "run", checkpoint_seconds=0)
    stops = False
    resumed = run(out=tmp_path / "run", resume=True)
    np.testing.assert_allclose(resumed.predict(FRAME), whole.predict(FRAME), atol=1e-6)


def test_keras_own_callbacks_watch_either_version_and_leave_the_noise_lazy(tmp_path, caplog):
    caplog.set_level("INFO", "dpads")
    for name, model in {"own": ranker(), "built-in": dpads.TwoTowerMLP(SCHEMA, 2, 8)}.items():
        history = keras.callbacks.History()
        saving = keras.callbacks.ModelCheckpoint(
            tmp_path / f"{name}.weights.h5", save_weights_only=True
        )
        table = keras.callbacks.CSVLogger(tmp_path / f"{name}.csv")
        run = fit(model, validation_data=FRAME, callbacks=[history, saving, table])
        assert history.history["val_auc"] == [epoch["val_auc"] for epoch in run.history]
        assert (tmp_path / f"{name}.weights.h5").exists()
        assert len((tmp_path / f"{name}.csv").read_text().split()) == 1 + len(run.history)
    assert "noised in every step" not in caplog.text


def test_under_one_seed_another_dropout_gets_other_noise(monkeypatch):
    """Privacy rule 8. Keras 3 keeps the seed of its dropout in a variable, and not in the graph."""
    keys, noise = set(), SgdPlan.noise
    monkeypatch.setattr(SgdPlan, "noise", lambda p, k, *a: keys.add(k.secret) or noise(p, k, *a))
    counts = []
    for seed in (1, 1, 2):
        fit(ranker(0.5, seed))
        counts.append(len(keys))
    assert counts == [1, 1, 2]


def with_towers():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = dpads.FactorizationMachine(SCHEMA, 2, 8)
            self.towers = {"public": dpads.Tower(SCHEMA.public, 2, 8, (3,))}
            self.head = keras.layers.Dense(1, "sigmoid", kernel_constraint="non_neg", name="head")

        def call(self, inputs):
            parts = [self.inner(inputs), self.towers["public"](inputs[0])]
            return self.head(keras.ops.concatenate(parts, 1))

    return Own()


def functional_with_towers():
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    tower = dpads.Tower(SCHEMA.public, 2, 8, name="public_tower").for_keras_3()
    parts = [keras.Sequential([tower])(inputs[0]), dpads.TwoTowerMLP(SCHEMA, 2, 8)(inputs)]
    head = keras.layers.Dense(1, "sigmoid", kernel_constraint="non_neg", name="head")
    return keras.Model(inputs, head(keras.layers.Concatenate()(parts)))


@pytest.mark.parametrize("make", [with_towers, functional_with_towers])
def test_our_layers_and_models_are_parts_like_any_other(make, tmp_path):
    """Keras itself trains and saves their weights, and so does dpads."""
    model = make()
    model(SIDES)
    before = model.get_weights()
    assert len(before) > 8
    model.compile("adam", "binary_crossentropy")
    model.fit(SIDES, TABLE.labels, epochs=2, verbose=0)
    assert np.mean(list(map(np.array_equal, before, model.get_weights()))) < 0.3
    model.save_weights(tmp_path / "own.weights.h5")
    (copy := make())(SIDES)
    copy.load_weights(tmp_path / "own.weights.h5")
    np.testing.assert_array_equal(flat(copy.get_weights()), flat(model.get_weights()))

    run = fit(make(), out=tmp_path / "run")
    assert run.model.get_layer("head").kernel.numpy().min() >= 0
    loaded = dpads.load(tmp_path / "run", make() if make is with_towers else None)
    np.testing.assert_allclose(loaded.predict(FRAME), run.model(SIDES)[:, 0], atol=1e-6)


def test_a_release_names_no_layer_that_would_read_a_file_or_run_code(tmp_path):
    fit(ranker(), dpads.LabelDP, out=tmp_path / "run")
    path = tmp_path / "run/release/model.json"
    text = path.read_text()
    for name in ("TFSMLayer", "TorchModuleWrapper", "Lambda"):
        path.write_text(text.replace('"Dropout"', f'"{name}"'))
        with pytest.raises(dpads.InputError, match="code of their own"):
            dpads.load(tmp_path / "run")


def test_the_weights_of_one_version_do_not_go_into_the_other(tmp_path):
    def make(version):
        inputs = [version.Input((width,)) for width in SCHEMA.widths]
        return version.Model(
            inputs,
            version.layers.Dense(1)(version.layers.Concatenate()([x[:, :1] for x in inputs])),
        )

    for one, other, remedy in ((keras, keras_2, "package keras"), (keras_2, keras, "LEGACY")):
        fit(make(one), dpads.LabelDP, out=tmp_path / remedy)
        with pytest.raises(dpads.InputError, match=remedy):
            dpads.load(tmp_path / remedy, make(other))


def test_another_back_end_and_federated_training_say_what_they_need(monkeypatch):
    model = ranker()
    with pytest.raises(dpads.InputError, match=r"(?s)federated training takes Keras 2.*LEGACY"):
        fed.Task(model, tf.keras.losses.mse)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(dpads.InputError, match=r"runs on jax.*KERAS_BACKEND"):
        dpads.DPSGD(model, 1.0, schema=SCHEMA)
