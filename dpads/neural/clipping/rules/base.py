"""What a clipping rule is, and the arithmetic that rules share.

A layer may be used at several positions of one example: the tokens of a list, or two calls. Tensors
here are [batch, positions, width], and the cross terms between positions are counted. A user's rows
are likewise taken as the positions of one example.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from dpads.compat.keras import keras

Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices
Record = Callable[[tf.Tensor, tf.Tensor], None]


class Users(NamedTuple):
    """Some users' examples, padded to one length. Both tensors are [users, length].

    Attributes:
        examples: their numbers in the batch. The padding repeats one of the same user's.
        is_real: 1 for an example, and 0 for padding.
    """

    examples: tf.Tensor
    is_real: tf.Tensor

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """From [batch, positions, width] to [users, length * positions, width]."""
        return by_position([tf.gather(tensor, self.examples)], tensor.shape[-1])

    def joined_grads(self, grads: tf.Tensor) -> tf.Tensor:
        """Like `joined`, with zeros for the padding."""
        padded = tf.gather(grads, self.examples) * self.is_real[..., None, None]
        return by_position([padded], grads.shape[-1])


class Norms(Protocol):
    """Some weights' per-example gradient norms, and their summed gradient."""

    def squared_norms(self) -> dict[object, tf.Tensor]:
        """By weight reference, each example's squared gradient norm."""

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        """By weight reference, the squared norm of the sum of each user's gradients."""

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        """By weight reference, the sum of the examples' gradients times `factors`.

        An example whose factor is 0 adds nothing, even if its gradient is not finite.
        """


class Rule(Norms, Protocol):
    """A layer's `Norms`, found without per-example gradients.

    It is made from the layer, the inputs of its calls, and the gradients at their outputs.
    """

    def __init__(
        self, layer: keras.layers.Layer, inputs: Sequence[tf.Tensor], grads: Sequence[tf.Tensor]
    ) -> None: ...

    @staticmethod
    def call(layer: keras.layers.Layer, record: Record, inputs: tf.Tensor) -> tf.Tensor:
        """Does what the layer does, recording its input and its linear output."""


def by_position(tensors: Sequence[tf.Tensor], width: int) -> tf.Tensor:
    """Joins tensors of shape [batch, ..., width] as [batch, positions, width]."""
    parts = []
    for tensor in tensors:
        positions = tensor.shape[1:-1].num_elements()
        if positions is None:
            positions = tf.reduce_prod(tf.shape(tensor)[1:-1])
        parts.append(tf.reshape(tensor, (tf.shape(tensor)[0], positions, width)))
    return tf.concat(parts, 1)


def merge_positions(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in the shape [batch * positions, width]."""
    return tf.reshape(tensor, (-1, tensor.shape[-1]))


def without_dropped(tensor: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Zero for the examples whose factor is 0, which may hold NaN.

    Usually there is none, and a CPU skips the pass. A GPU would have to tell the host first.
    """

    def zeroed() -> tf.Tensor:
        return tf.where(factors[:, None, None] > 0, tensor, 0.0)

    if tf.config.get_visible_devices("GPU"):
        return zeroed()
    return tf.cond(tf.reduce_all(factors > 0), lambda: tensor, zeroed)


def sum_of_squares(tensor: tf.Tensor) -> tf.Tensor:
    """For each example, the sum of squares over its positions and its width."""
    return tf.square(tf.math.reduce_euclidean_norm(tensor, (1, 2)))  # In one pass.


def square_of_sum(tensor: tf.Tensor) -> tf.Tensor:
    """For each example, the squared norm of the sum over its positions."""
    return sum_of_squares(tensor if tensor.shape[1] == 1 else tf.reduce_sum(tensor, 1, True))


def sum_positions(tensor: tf.Tensor) -> tf.Tensor:
    """For each example, the sum over its last two axes, in float32."""
    return tf.cast(tf.reduce_sum(tensor, (1, 2)), tf.float32)


class ExplicitGradients:
    """From each weight's gradients, of shape [batch, *weight.shape], by weight reference."""

    def __init__(self, gradients: Mapping[object, tf.Tensor]) -> None:
        self._shapes = {ref: ref.deref().shape for ref in gradients}  # type: ignore[attr-defined]
        self._flat = {
            ref: tf.reshape(each, (-1, 1, self._shapes[ref].num_elements()))
            for ref, each in gradients.items()
        }

    def squared_norms(self) -> dict[object, tf.Tensor]:
        return {ref: sum_of_squares(each) for ref, each in self._flat.items()}

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        return {ref: square_of_sum(users.joined_grads(each)) for ref, each in self._flat.items()}

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        return {
            ref: tf.reshape(factors[None] @ without_dropped(each, factors)[:, 0], self._shapes[ref])
            for ref, each in self._flat.items()
        }


class WithGains(NamedTuple):
    """`gains` has one number for a weight, by reference. A weight without one stays as it is."""

    rule: Norms
    gains: Mapping[object, tf.Variable]

    def squared_norms(self) -> dict[object, tf.Tensor]:
        return self._scaled(self.rule.squared_norms(), power=2)

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        return self._scaled(self.rule.user_squared_norms(users), power=2)

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        return self._scaled(self.rule.sums(factors), power=1)

    def _scaled(self, values: dict[object, Gradient], power: int) -> dict[object, Gradient]:
        return {
            ref: tf.scalar_mul(self.gains[ref] ** power, value) if ref in self.gains else value
            for ref, value in values.items()
        }
