"""A task: a Keras model and its loss, as a function of weights that are passed in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from dpads.errors import InputError


class Task:
    """What the devices learn. The model's trainable weights are trained; the rest are not sent.

    Args:
        loss: a Keras loss, or a function from (labels, outputs) to each example's loss. Examples
            are then (inputs, labels) pairs, or dictionaries with "x" and "y". For anything else,
            override `batch_loss`.
    """

    def __init__(self, model: tf.keras.Model, loss: Callable[..., tf.Tensor] | None = None) -> None:
        for layer in model.submodules:
            if isinstance(layer, tf.keras.layers.BatchNormalization):
                raise InputError(
                    f"The layer {layer.name} is batch normalization, whose statistics would leave "
                    "a device unclipped. Use LayerNormalization or GroupNormalization."
                )
        self.model = model
        self.loss = loss.call if isinstance(loss, tf.keras.losses.Loss) else loss

    def batch_loss(self, examples: Any, mask: tf.Tensor) -> tf.Tensor:
        """The mean loss over the examples whose `mask` is 1; the others are padding."""
        if self.loss is None:
            raise InputError("A task needs a loss, or its own batch_loss.")
        inputs, labels = (
            (examples["x"], examples["y"]) if isinstance(examples, Mapping) else examples
        )
        losses = self.loss(labels, self.model(inputs, training=True))
        if losses.shape.rank == 0:
            raise InputError("The loss must give one value for each example, not their mean.")
        return masked_mean(tf.reduce_mean(losses, list(range(1, losses.shape.rank))), mask)

    def loss_at(self, weights: Sequence[tf.Tensor], examples: Any, mask: tf.Tensor) -> tf.Tensor:
        """`batch_loss` with `weights` in place of the model's trainable ones."""
        with tf.init_scope():
            frozen = [(weight, weight.numpy()) for weight in self.model.non_trainable_weights]
        values = {id(weight): tf.constant(value) for weight, value in frozen}
        values.update(zip(map(id, self.model.trainable_weights), weights, strict=True))
        with _substituted(self.model, values):
            loss = self.batch_loss(examples, mask)
        if self.model.losses:
            raise InputError("The model has regularizers or added losses; put them in batch_loss.")
        return loss


def masked_mean(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values * mask) / tf.maximum(tf.reduce_sum(mask), 1)


@contextmanager
def _substituted(model: tf.keras.Model, values: Mapping[int, tf.Tensor]) -> Iterator[None]:
    """Puts tensors where the layers keep their variables, which Keras 2 has no call for."""

    def substitute(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(id(item) in values for item in value):
            return [values.get(id(item), item) for item in value]
        return values.get(id(value), value)

    originals = [
        (vars(layer), name, value)
        for layer in (model, *model.submodules)
        for name, value in vars(layer).items()
        if not name.startswith(("_self_", "_trainable_", "_non_trainable_"))
        and substitute(value) is not value
    ]
    for attributes, name, value in originals:
        attributes[name] = substitute(value)
    try:
        yield
    finally:
        for attributes, name, value in originals:
            attributes[name] = value
