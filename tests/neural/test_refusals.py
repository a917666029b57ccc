"""What would make the statement untrue is refused."""

import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from tests.helpers import SCHEMA, make_frame

FRAME = make_frame(100)
layers, callbacks = keras.layers, keras.callbacks


class RunningMean(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight("mean", (), initializer="zeros", trainable=False)

    def call(self, inputs):
        self.mean.assign_add(tf.reduce_mean(inputs))
        return inputs


class RareCount(RunningMean):
    def call(self, inputs):
        if tf.shape(inputs)[0] > 100:
            self.mean.assign_add(1.0)
        return inputs


class HiddenSum(RunningMean):
    def call(self, inputs):
        tf.py_function(lambda: self.mean.assign_add(1.0), [], tf.float32)
        return inputs


class Watched(layers.Layer):
    def call(self, inputs):
        self.add_metric(tf.reduce_mean(inputs), "mean")
        return inputs


def test_a_metric_is_no_update_of_a_weight():
    inputs = [layers.Input((width,)) for width in SCHEMA.widths]
    model = keras.Model(inputs, layers.Dense(1)(Watched()(inputs[1])))
    run = dpads.DPSGD(model, 1.0, schema=SCHEMA, epochs=1).fit(FRAME)
    assert len(run.model.get_weights()) == 2


def adapted(x):
    layer = layers.Normalization(axis=None)
    layer.adapt(FRAME.age)
    return layer(x)


def folded(x):
    return tf.reshape(layers.Dense(1)(tf.reshape(x, (-1, 1))), (-1, 4))


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda x: layers.BatchNormalization()(x), "batch normalization"),
        (lambda x: x - tf.reduce_mean(x, 0), "depends on the other rows"),
        (lambda x: RunningMean()(x), "updates weights"),
        (lambda x: HiddenSum()(x), "updates weights"),
        (lambda x: RareCount()(x), "updates weights"),
        (lambda x: layers.Dense(2, activity_regularizer="l2")(x), "regularizers"),
        (folded, "first axis"),
        (adapted, "adapted to data"),
    ],
)
def test_a_model_that_clipping_cannot_bound_is_refused(middle, message):
    """Privacy rule 1."""
    inputs = [layers.Input((width,)) for width in SCHEMA.widths]
    hidden = middle(layers.Dense(4)(layers.Concatenate()(inputs)))
    model = keras.Model(inputs, layers.Dense(1, kernel_initializer="zeros")(hidden))
    with pytest.raises(dpads.InputError, match=message):
        dpads.DPSGD(model, 1.0, schema=SCHEMA).fit(FRAME)


class CentredInService(layers.Layer):
    def call(self, inputs, training=None):
        return inputs if training else inputs - tf.reduce_max(inputs, 0)


def test_a_model_that_mixes_rows_only_where_it_predicts_is_refused():
    inputs = [layers.Input((width,)) for width in SCHEMA.widths]
    model = keras.Model(inputs, layers.Dense(1)(CentredInService()(inputs[1])))
    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        dpads.DPSGD(model, 1.0, schema=SCHEMA).fit(FRAME)
    run = dpads.NonPrivate(model, schema=SCHEMA, epochs=1).fit(FRAME)
    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        dpads.evaluate(run, FRAME, epsilon=1)


class Stopper(callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = True


class Nudger(callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        self.model.bias.embeddings.assign_add([[logs["loss"]]])


class Restorer(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.best = self.model.get_weights()

    def on_train_end(self, logs):
        self.model.set_weights(self.best)


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.EarlyStopping(),
        callbacks.ModelCheckpoint("x", save_best_only=True),
        Stopper(),
        Restorer(),
        Nudger(),
    ],
)
def test_a_callback_cannot_choose_the_release(callback):
    """Privacy rule 7."""
    with pytest.raises(dpads.InputError, match="decide what is released"):
        dpads.LabelDP(dpads.FactorizationMachine(SCHEMA), 1.0).fit(FRAME, FRAME, [callback])


def test_without_privacy_a_callback_may_stop_training():
    run = dpads.NonPrivate(dpads.FactorizationMachine(SCHEMA)).fit(FRAME, callbacks=[Stopper()])
    assert len(run.history) == 1
    assert run.privacy.epsilon is None


def test_an_interrupted_run_counts_as_training():
    model = dpads.FactorizationMachine(SCHEMA)
    with pytest.raises(ZeroDivisionError):
        dpads.NonPrivate(model).fit(
            FRAME, callbacks=[callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)]
        )
    with pytest.raises(dpads.InputError, match="trained before"):
        dpads.DPSGD(model, 1.0).fit(FRAME)


def test_a_trained_model_gets_no_second_statement(tmp_path):
    trainer = dpads.LabelDP(dpads.FactorizationMachine(SCHEMA), 1.0)
    trainer.fit(FRAME).save(tmp_path / "run")
    for again in (trainer, dpads.DPSGD(dpads.load(tmp_path / "run").model, 1.0)):
        with pytest.raises(dpads.InputError, match="trained before"):
            again.fit(FRAME)


@pytest.mark.parametrize(
    "options",
    [{"epsilon": 0}, {"epsilon": float("inf")}, {"split": 1.5}, {"delta": 1}, {"clip_norm": -1},
     {"epochs": 0}, {"engine": "slow"}, {"seed": -1}, {"split": 0, "freeze": True}],
)  # fmt: skip
def test_bad_settings_are_refused_before_any_data_is_read(options):
    with pytest.raises(dpads.InputError):
        dpads.Hybrid(dpads.TwoTowerMLP(SCHEMA), **{"epsilon": 1.0, **options})
