"""The update of a training step: its optimizer, weight decay and Keras's weight regularizers.

A penalty depends on the weights alone, never on a row. So its gradient is added after the clipping
and the noise, and costs no privacy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dpads.compat.keras import (
    classes,
    create_optimizer_state,
    fused_optimizers,
    keras,
    layers_of,
    variable_of,
    weight_penalties,
)
from dpads.neural.schedule import Schedule

_FIRST_ADAGRAD_ACCUMULATOR = 1e-3


class Optimizer:
    """A Keras optimizer whose `state` can be listed and reset, and whose rate is an input."""

    def __init__(self, schedule: Schedule, weights: Sequence[tf.Variable]) -> None:
        kinds = fused_optimizers()
        self._rate = tf.Variable(0.0, trainable=False)
        self._first_value = 0.0
        if schedule.optimizer == "adagrad":
            self._first_value = _FIRST_ADAGRAD_ACCUMULATOR
            self._optimizer = kinds.Adagrad(self._rate, self._first_value)
        elif schedule.optimizer == "adam":
            self._optimizer = kinds.Adam(self._rate, beta_1=schedule.momentum)
        else:
            self._optimizer = kinds.SGD(self._rate, schedule.momentum)
        self.weights = weights
        self.state = create_optimizer_state(self._optimizer, weights)

    def reset(self) -> None:
        for variable in self.state:
            first = self._first_value if variable.dtype.is_floating else 0
            variable.assign(tf.fill(variable.shape, tf.cast(first, variable.dtype)))

    def apply(
        self, gradients: Sequence[tf.Tensor | tf.IndexedSlices | None], rate: tf.Tensor
    ) -> None:
        """One update, with a gradient or None for each weight."""
        self._rate.assign(rate)
        pairs = [pair for pair in zip(gradients, self.weights, strict=True) if pair[0] is not None]
        if pairs:
            self._optimizer.apply_gradients(pairs)


class Penalty:
    """The penalties on `weights`.

    Args:
        weight_decay: adds this times each kernel and table to its gradient.

    Attributes:
        decays: by weight, the factor of a gradient that is a multiple of the weight itself.
        entangled: the weights that any other penalty reads. Their noise cannot be lazy.
    """

    def __init__(
        self, model: keras.Model, weights: Sequence[tf.Variable], weight_decay: float = 0.0
    ) -> None:
        self.decays = {
            w.ref(): weight_decay * (w.shape.rank > 1 and w.shape[0] > 1) for w in weights
        }
        self.entangled: set[object] = set()
        self._others: list[Callable[[], tf.Tensor]] = []
        for layer in (model, *layers_of(model)):
            penalties = weight_penalties(layer)
            l2 = _table_l2(layer)
            if len(penalties) == 1 and l2 is not None:
                if variable_of(layer.embeddings).ref() in self.decays:
                    self.decays[variable_of(layer.embeddings).ref()] += 2 * l2
                continue
            for penalty in penalties:
                with tf.GradientTape() as tape:
                    penalty()
                self.entangled |= {weight.ref() for weight in tape.watched_variables()}
                self._others.append(penalty)

    def added_to(
        self, gradients: Sequence[Any], weights: Sequence[tf.Variable], gains: dict[object, Any]
    ) -> list[Any]:
        """Preconditioned gradients, each with its penalty's. A gradient of None stays so.

        A table with a gain for each row takes its penalty without them, as lazy noise needs.
        """
        with tf.GradientTape() as tape:
            total = sum((tf.reduce_sum(penalty()) for penalty in self._others), tf.zeros(()))
        own = tape.gradient(total, list(weights)) if self._others else [None] * len(weights)
        result = []
        for gradient, weight, pull in zip(gradients, weights, own, strict=True):
            decay = self.decays[weight.ref()]
            if decay:
                pull = decay * weight + (0 if pull is None else pull)
            if gradient is not None and pull is not None:
                gain = gains.get(weight.ref())
                square = 1 if gain is None or gain.shape.rank else gain**2
                gradient = tf.convert_to_tensor(gradient) + square * tf.convert_to_tensor(pull)
            result.append(gradient)
        return result


def _table_l2(layer: Any) -> float | None:
    """The factor of an embedding layer's regularizer, if that is plain L2."""
    given: Any = (
        layer.embeddings_regularizer if isinstance(layer, classes("layers.Embedding")) else None
    )
    if type(given) in classes("regularizers.L2", "regularizers.L1L2"):
        return None if getattr(given, "l1", 0) else float(given.l2)
    return None
