"""A dense layer: an example's squared gradient norm is (|input|² + 1) |output gradient|².

The input is kept as the pieces that it was put together from. A kernel's product with [c x, y] is x
times c times its first rows, plus y times the others. The scaled and joined input, and its
gradient, then never have to be formed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dpads.compat.keras import keras, variable_of
from dpads.neural.clipping.rules.base import (
    Gradient,
    Record,
    Users,
    by_position,
    merge_positions,
    square_of_sum,
    sum_of_squares,
    sum_positions,
    without_dropped,
)

_MOST_PIECES = 2  # Each one costs a pass over the layer's output.
_RECORDED = "dpads_recorded"


class Piece(NamedTuple):
    """It stands for `scale` times `tensor`."""

    tensor: tf.Tensor
    scale: float = 1.0


def keep_whole(tensor: tf.Tensor) -> None:
    """Marks a tensor whose gradient a rule needs, so that no dense layer reads past it."""
    tensor.graph.add_to_collection(_RECORDED, tensor.op)


def pieces_of(inputs: tf.Tensor) -> list[Piece]:
    """The pieces that give a traced tensor when they are joined on its last axis."""
    op = inputs.op.inputs[0].op if _is_plain(inputs.op, "EnsureShape") else inputs.op
    if _is_plain(op, "ConcatV2"):
        *parts, axis = op.inputs
        is_last = tf.get_static_value(axis) in (-1, 1)
        are_matrices = all(part.shape.rank == 2 and part.shape[1] is not None for part in parts)
        if is_last and are_matrices:
            parts = [part for part in parts if part.shape[1]]
            if 0 < len(parts) <= _MOST_PIECES:
                return list(map(_unscaled, parts))
    return [Piece(inputs)]


def _is_plain(op: tf.Operation, kind: str) -> bool:
    return op.type == kind and op not in op.graph.get_collection(_RECORDED)


def _unscaled(part: tf.Tensor) -> Piece:
    if _is_plain(part.op, "Mul"):
        tensor, factor = part.op.inputs
        if factor.op.type == "Const" and factor.shape.rank == 0:
            return Piece(tensor, float(tf.get_static_value(factor)))
    return Piece(part)


class KernelGradients(NamedTuple):
    """An example's gradient is the sum, over its positions, of input times output gradient.

    `sums` gives the kernel's value, and then a bias's.
    """

    inputs: Sequence[Piece]
    grads: tf.Tensor

    def squared_norms(self) -> tf.Tensor:
        def at_one_position() -> tf.Tensor:
            return self._of_inputs(sum_of_squares) * sum_of_squares(self.grads)

        positions = self.inputs[0].tensor.shape[1]
        if positions is None:
            return tf.cond(tf.shape(self.grads)[1] == 1, at_one_position, self._by_less_work)
        if positions == 1:
            return at_one_position()
        return self._by_gram_matrices() if positions <= self._short else self._by_gradients()

    def user_squared_norms(self, users: Users) -> tf.Tensor:
        inputs = [Piece(users.joined(tensor), scale) for tensor, scale in self.inputs]
        return KernelGradients(inputs, users.joined_grads(self.grads))._by_less_work()

    def sums(self, factors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        grads = merge_positions(without_dropped(self.grads, factors) * factors[:, None, None])
        parts = [
            scale * tf.matmul(merge_positions(without_dropped(x, factors)), grads, transpose_a=True)
            for x, scale in self.inputs
        ]
        return tf.concat(parts, 0), tf.reduce_sum(grads, 0)

    @property
    def _short(self) -> int:
        """The most positions at which Gram matrices are less work than the gradients."""
        given = sum(piece.tensor.shape[-1] for piece in self.inputs)
        returned = self.grads.shape[-1]
        return given * returned // (given + returned)

    def _by_less_work(self) -> tf.Tensor:
        """So the cost is linear in the positions (Bu et al., 2022, mixed ghost clipping)."""
        is_short = tf.shape(self.grads)[1] <= self._short
        return tf.cond(is_short, self._by_gram_matrices, self._by_gradients)

    def _by_gram_matrices(self) -> tf.Tensor:
        return tf.abs(sum_positions(self._of_inputs(_gram) * _gram(self.grads)))

    def _by_gradients(self) -> tf.Tensor:
        return self._of_inputs(lambda x: sum_of_squares(tf.matmul(x, self.grads, transpose_a=True)))

    def _of_inputs(self, products: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Inner products of whole inputs, which are sums over their pieces."""
        return tf.add_n([scale**2 * products(tensor) for tensor, scale in self.inputs])


class DenseRule:
    def __init__(
        self, layer: keras.layers.Dense, inputs: Sequence[tf.Tensor], grads: Sequence[tf.Tensor]
    ) -> None:
        self.layer = layer
        if len(inputs) == 1 and inputs[0].shape.rank == 2:
            pieces = [Piece(tf.expand_dims(x, 1), scale) for x, scale in pieces_of(inputs[0])]
        else:
            pieces = [Piece(by_position(inputs, layer.kernel.shape[0]))]
        self.kernel = KernelGradients(pieces, by_position(grads, layer.units))

    @staticmethod
    def call(layer: keras.layers.Dense, record: Record, inputs: tf.Tensor) -> tf.Tensor:
        kernel = variable_of(layer.kernel)
        inputs = tf.cast(inputs, kernel.dtype)
        pieces = pieces_of(inputs)
        kernels = [kernel]
        if len(pieces) > 1:
            kernels = tf.split(kernel, [piece.tensor.shape[1] for piece in pieces])
        linear, *others = (x @ (scale * k) for (x, scale), k in zip(pieces, kernels, strict=True))
        if layer.use_bias:
            linear = tf.nn.bias_add(linear, variable_of(layer.bias))
        linear = sum(others, linear)
        record(inputs, linear)
        return layer.activation(linear)

    def squared_norms(self) -> dict[object, tf.Tensor]:
        return self._by_weight(self.kernel.squared_norms(), square_of_sum(self.kernel.grads))

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        of_bias = square_of_sum(users.joined_grads(self.kernel.grads))
        return self._by_weight(self.kernel.user_squared_norms(users), of_bias)

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        return self._by_weight(*self.kernel.sums(factors))

    def _by_weight(self, kernel: tf.Tensor, bias: tf.Tensor) -> dict[object, tf.Tensor]:
        biases = {variable_of(self.layer.bias).ref(): bias} if self.layer.use_bias else {}
        return {variable_of(self.layer.kernel).ref(): kernel, **biases}


def _gram(tensor: tf.Tensor) -> tf.Tensor:
    # In float64, because the cross terms can cancel.
    wide = tf.cast(tensor, tf.float64)
    return tf.matmul(wide, wide, transpose_b=True)
