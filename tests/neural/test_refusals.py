"""What would make the statement untrue is refused."""

import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras as keras_2
from tests.helpers import SCHEMA, make_frame
from tests.own_layers import own

FRAME = make_frame(100)


def counting_rarely(x, count):
    tf.cond(tf.shape(x)[0] > 100, lambda: count.assign_add(1.0) * 0, lambda: 0.0)
    return x


def counting_in_python(x, count):
    tf.py_function(lambda: count.assign_add(1.0), [], tf.float32)
    return x


def running_sum(x, total):
    total.assign_add(tf.reduce_mean(x))
    return x


def with_state(function):
    return lambda keras, x: own(keras, function, (), trainable=False)(x)


def noting_ids(keras, x):
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def note(x):
        table.insert(tf.zeros_like(x[:, 0], tf.int64), x[:, 0])
        return x

    return own(keras, note)(x)


def adapted(keras, x):
    layer = keras.layers.Normalization(axis=None)
    layer.adapt(FRAME.age.to_numpy())
    return layer(x)


def folded(keras, x):
    column = keras.layers.Dense(1)(own(keras, lambda x: tf.reshape(x, (-1, 1)))(x))
    return own(keras, lambda x: tf.reshape(x, (-1, 4)))(column)


def adding_loss(keras, x):
    class Spread(keras.layers.Layer):
        def call(self, x):
            self.add_loss(tf.math.reduce_std(x))
            return x

    return Spread()(x)


def centred_in_service(keras):
    class Centred(keras.layers.Layer):
        def call(self, x, training=None):
            return x if training else x - tf.reduce_max(x, 0)

    return Centred()


def around(keras, middle):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    hidden = middle(keras, keras.layers.Dense(4)(keras.layers.Concatenate()(inputs)))
    return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="zeros")(hidden))


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda k, x: k.layers.BatchNormalization()(x), "batch normalization"),
        (lambda k, x: own(k, lambda x: x - tf.reduce_mean(x, 0))(x), "depends on the other rows"),
        (lambda k, x: own(k, lambda x: x + tf.random.normal(tf.shape(x)))(x), "on randomness"),
        (with_state(running_sum), "updates weights"),
        (with_state(counting_in_python), "updates weights"),
        (with_state(counting_rarely), "updates weights"),
        (noting_ids, "updates weights"),
        (lambda k, x: k.layers.Dense(2, activity_regularizer="l2")(x), "regularizers"),
        (adding_loss, "added losses"),
        (lambda k, x: k.layers.Dense(2, dtype="mixed_float16")(x), "mixed precision"),
        (lambda k, x: k.layers.Dense(2, dtype="float64")(x), "is float64"),
        (folded, "first axis"),
        (adapted, "adapted to data"),
    ],
)
def test_a_model_that_clipping_cannot_bound_is_refused(keras, middle, message):
    """Privacy rule 1."""
    with pytest.raises(dpads.InputError, match=message):
        dpads.DPSGD(around(keras, middle), 1.0, schema=SCHEMA).fit(FRAME)


def test_a_metric_is_no_update_of_a_weight():
    class Watched(keras_2.layers.Layer):
        def call(self, inputs):
            self.add_metric(tf.reduce_mean(inputs), "mean")
            return inputs

    model = around(keras_2, lambda _, x: Watched()(x))
    run = dpads.DPSGD(model, 1.0, schema=SCHEMA, epochs=1).fit(FRAME)
    assert len(run.model.get_weights()) == 4


def test_a_model_that_mixes_rows_only_where_it_predicts_is_refused(keras):
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    numbers = keras.layers.Concatenate()([side[:, :1] for side in inputs])
    model = keras.Model(inputs, keras.layers.Dense(1)(centred_in_service(keras)(numbers)))
    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        dpads.DPSGD(model, 1.0, schema=SCHEMA).fit(FRAME)
    run = dpads.NonPrivate(model, schema=SCHEMA, epochs=1, wide_share=0).fit(FRAME)
    with pytest.raises(dpads.InputError, match="depends on the other rows"):
        dpads.evaluate(run, FRAME, epsilon=1)


def stopper(callbacks):
    class Stopper(callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = True

    return Stopper()


def nudger(callbacks):
    class Nudger(callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.weights[-1].assign_add([logs["loss"]])

    return Nudger()


def restorer(callbacks):
    class Restorer(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.best = self.model.get_weights()

        def on_train_end(self, logs):
            self.model.set_weights(self.best)

    return Restorer()


@pytest.mark.parametrize(
    "make",
    [
        lambda callbacks: callbacks.EarlyStopping(),
        lambda callbacks: callbacks.ModelCheckpoint("x.keras", save_best_only=True),
        stopper,
        restorer,
        nudger,
    ],
)
def test_a_callback_cannot_choose_the_release(keras, make):
    """Privacy rule 7."""
    trainer = dpads.LabelDP(around(keras, lambda _, x: x), 1.0, schema=SCHEMA)
    with pytest.raises(dpads.InputError, match="decide what is released"):
        trainer.fit(FRAME, FRAME, [make(keras.callbacks)])


def test_without_privacy_a_callback_may_stop_training(keras):
    run = dpads.NonPrivate(dpads.FactorizationMachine(SCHEMA)).fit(
        FRAME, callbacks=[stopper(keras.callbacks)]
    )
    assert len(run.history) == 1
    assert run.privacy.epsilon is None


def test_an_interrupted_run_counts_as_training():
    model = dpads.FactorizationMachine(SCHEMA)
    with pytest.raises(ZeroDivisionError):
        dpads.NonPrivate(model).fit(
            FRAME, callbacks=[keras_2.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)]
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
