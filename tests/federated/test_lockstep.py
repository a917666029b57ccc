import numpy as np
import pytest
import tensorflow as tf

from dpads import federated as fed
from dpads.federated.aggregation.mechanism import flatten
from dpads.federated.clients import lockstep
from tests.federated.helpers import X, Y, make_model

WORK, RATE = fed.LocalWork(epochs=2, batch_size=4), 0.1
SIZES = [9, 4, 1, 13, 5, 8, 3, 5]  # In no order, with and without a short last batch.
DEVICES = list(zip(*(np.split(array, np.cumsum(SIZES)[:-1]) for array in (X, Y)), strict=True))


def centred(y, output):
    """A loss that padding, or another device's row in the batch, would change."""
    return tf.square(y - tf.reduce_mean(y) / 2 - output)


def alone(x, y):
    model, losses = make_model(), []
    for first in list(range(0, len(x), WORK.batch_size)) * WORK.epochs:
        rows = slice(first, first + WORK.batch_size)
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean(centred(y[rows], model(x[rows]))))
        gradients = tape.gradient(losses[-1], model.weights)
        for weight, gradient in zip(model.weights, gradients, strict=True):
            weight.assign_sub(RATE * gradient)
    return [*flatten(model.weights).numpy(), np.mean(losses)]


@pytest.fixture(scope="module")
def together():
    """From devices to a row for each: its weights, then its loss."""
    task = fed.Task(make_model(), centred)
    examples = tf.TensorSpec((None, 3)), tf.TensorSpec((None, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lockstep, "_STEP_EXAMPLES", 12)  # So that a turn takes several steps.
        graph = tf.function(lockstep.Lockstep(task, WORK, RATE).train).get_concrete_function(
            tf.TensorSpec([21]), examples, tf.TensorSpec([None], tf.int32)
        )

    def train(devices):
        arrays = tuple(tf.concat(parts, 0) for parts in zip(*devices, strict=True))
        sizes = tf.constant([len(x) for x, _ in devices])
        return np.column_stack(graph(flatten(task.model.weights), arrays, sizes))

    return train


def test_each_device_gets_the_weights_and_the_loss_of_training_alone(together):
    np.testing.assert_allclose(together(DEVICES), [alone(*own) for own in DEVICES], atol=1e-5)


@pytest.mark.parametrize(
    "other",
    [(X[:1], Y[:1]), (X[:30], -Y[:30]), (np.nan * X[:6], Y[:6])],
    ids=["smaller", "larger", "not finite"],
)
def test_no_device_depends_on_the_data_of_another(together, other):
    """Privacy rules 1 and 4."""
    before, after = together(DEVICES), together([*DEVICES[:3], other, *DEVICES[4:]])
    np.testing.assert_allclose(np.delete(after, 3, 0), np.delete(before, 3, 0), atol=1e-6)
    assert not np.allclose(after[3], before[3], atol=0.01)
