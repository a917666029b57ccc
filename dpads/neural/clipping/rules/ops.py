"""Rules for the ops that read a weight, whichever layer owns it.

They serve LayerNormalization, EinsumDense, attention, and most layers that call `add_weight`. A
weight has such a rule if every op that reads it combines it with the batch in one and the same way.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dpads.neural.clipping.rules.base import ExplicitGradients, Gradient, Norms, Users
from dpads.neural.clipping.rules.dense import KernelGradients, Piece
from dpads.neural.clipping.rules.embedding import EmbeddingRule

_VIEWS = ("ReadVariableOp", "Identity", "Reshape", "ExpandDims", "Squeeze")


class Use(NamedTuple):
    """An op that reads a weight, or a reshaped view of it, as its input number `place`."""

    op: tf.Operation
    place: int

    @property
    def view(self) -> tf.Tensor:
        return self.op.inputs[self.place]

    @property
    def other(self) -> tf.Tensor:
        return self.op.inputs[1 - self.place]

    @property
    def output(self) -> tf.Tensor:
        return self.op.outputs[0]


@dataclass(frozen=True)
class Broadcast:
    """The weight is added to, or multiplies, each row."""

    @classmethod
    def of(cls, use: Use) -> "Broadcast | None":
        view = use.view.shape
        rank = use.output.shape.rank
        if use.op.type == "BiasAdd" and (use.place, use.op.get_attr("data_format")) != (1, b"NHWC"):
            return None
        if not (rank and view.is_fully_defined()) or (view.rank == rank and view[0] != 1):
            return None
        return cls()

    def rule(self, weight: tf.Variable, uses: Sequence[Use], grads: list, rows: tf.Tensor) -> Norms:
        return ExplicitGradients({weight.ref(): self.by_row(uses, grads, rows)})

    def by_row(self, uses: Sequence[Use], grads: list, rows: tf.Tensor) -> tf.Tensor:
        """Each row's gradient, as [rows, size], from the gradients at the uses' outputs."""
        parts = []
        for use, grad in zip(uses, grads, strict=True):
            if use.op.type == "Mul":
                grad = grad * use.other
            elif use.op.type == "Sub" and use.place:
                grad = -grad
            sizes = [1] * (grad.shape.rank - use.view.shape.rank) + list(use.view.shape)
            spread = [axis for axis, size in enumerate(sizes) if axis and size == 1]
            summed = _by_row(tf.reduce_sum(grad, spread), rows, math.prod(sizes))
            parts.append(tf.reduce_sum(summed, 1))
        return tf.add_n(parts)


@dataclass(frozen=True)
class Product:
    """The weight is a kernel: some of its axes are summed with the rows', and the rest are kept.

    Attributes:
        shape: of the weight, as the op sees it.
        order: those axes, with the `summed` ones first.
    """

    shape: tuple[int, ...]
    order: tuple[int, ...]
    summed: int

    @classmethod
    def of(cls, use: Use) -> "Product | None":
        axes = _axes(use)
        if not (axes and use.view.shape.is_fully_defined()):
            return None
        kernel, given, output = axes
        summed = [a for a in kernel if a in given]
        kept = [a for a in kernel if a in output]
        rest = [axis for axis in given if axis not in kernel]
        is_plain = (
            sorted(summed + kept) == sorted(set(kernel)) == sorted(kernel)
            and len(set(given)) == len(given)
            and sorted(rest + kept) == sorted(output)
            and rest
            and given[0] == output[0] == rest[0]
        )
        order = tuple(map(kernel.index, summed + kept))
        return cls(tuple(use.view.shape), order, len(summed)) if is_plain else None

    def rule(self, weight: tf.Variable, uses: Sequence[Use], grads: list, rows: tf.Tensor) -> Norms:
        sizes = [self.shape[axis] for axis in self.order]
        inputs: list[tf.Tensor] = []
        outputs: list[tf.Tensor] = []
        for use, grad in zip(uses, grads, strict=True):
            kernel, given, output = _axes(use) or ([], [], [])
            rest = [axis for axis in given if axis not in kernel]
            for parts, tensor, axes in ((inputs, use.other, given), (outputs, grad, output)):
                own = [axis for axis in kernel if axis in axes]
                width = math.prod(self.shape[kernel.index(axis)] for axis in own)
                ordered = tf.transpose(tensor, list(map(axes.index, rest + own)))
                parts.append(_by_row(ordered, rows, width))

        def restore(total: tf.Tensor) -> tf.Tensor:
            return tf.reshape(
                tf.transpose(tf.reshape(total, sizes), np.argsort(self.order)), weight.shape
            )

        gradients = KernelGradients([Piece(tf.concat(inputs, 1))], tf.concat(outputs, 1))
        return _Kernel(weight, gradients, restore)


@dataclass(frozen=True)
class Lookup:
    """The weight is a table whose rows are gathered."""

    @classmethod
    def of(cls, use: Use) -> "Lookup | None":
        is_matrix = use.output.shape.rank == (use.other.shape.rank or 0) + 1 > 1
        if use.op.type == "GatherV2":  # Of a table that is read whole, as Keras 3 does.
            is_whole = not use.place and use.view.op.type == "ReadVariableOp"
            is_matrix &= is_whole and tf.get_static_value(use.op.inputs[2]) == 0
        return cls() if is_matrix and not use.op.get_attr("batch_dims") else None

    def rule(self, weight: tf.Variable, uses: Sequence[Use], grads: list, rows: tf.Tensor) -> Norms:
        table: Any = SimpleNamespace(embeddings=weight, output_dim=weight.shape[1])
        return EmbeddingRule(table, [tf.cast(use.other, tf.int32) for use in uses], grads)


# By type of op.
OP_RULES: dict[str, Any] = {
    **dict.fromkeys(("AddV2", "Add", "BiasAdd", "Sub", "Mul"), Broadcast),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "Einsum"), Product),
    **dict.fromkeys(("ResourceGather", "GatherV2"), Lookup),
}


def uses_of(weight: tf.Variable, ops: Sequence[tf.Operation]) -> list[Use]:
    """The ops among `ops`, which are in the order of their tracing, that read `weight`."""
    captures = ops[0].graph.captures if ops else ()
    return uses_of_tensors([inner for outer, inner in captures if outer is weight.handle], ops)


def uses_of_tensors(tensors: Sequence[tf.Tensor], ops: Sequence[tf.Operation]) -> list[Use]:
    views = list(tensors)
    uses = []
    for op in ops:
        for index, given in enumerate(op.inputs):
            if any(given is view for view in views) and op.type != "Shape":
                if op.type in _VIEWS:
                    views.append(op.outputs[0])
                else:
                    uses.append(Use(op, index))
    return uses


def common_rule(uses: Sequence[Use], of_batch: set[tf.Operation]) -> Any:
    """The one rule of all these uses, or None. `of_batch` are the ops that depend on the batch."""
    found = set()
    for use in uses:
        fits = use.op.type in OP_RULES and use.place < 2 and use.other.op in of_batch
        found.add(OP_RULES[use.op.type].of(use) if fits else None)
    return found.pop() if len(found) == 1 else None


@dataclass
class _Kernel:
    weight: tf.Variable
    gradients: KernelGradients
    restore: Callable[[tf.Tensor], tf.Tensor]

    def squared_norms(self) -> dict[object, tf.Tensor]:
        return {self.weight.ref(): self.gradients.squared_norms()}

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        return {self.weight.ref(): self.gradients.user_squared_norms(users)}

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        return {self.weight.ref(): self.restore(self.gradients.sums(factors)[0])}


def _axes(use: Use) -> tuple[list, list, list] | None:
    """Names for the axes of a product's kernel, of its other input and of its output."""
    ranks = [tensor.shape.rank for tensor in (use.view, use.other, use.output)]
    if None in ranks:
        return None
    if use.op.type == "Einsum":
        *sides, output = use.op.get_attr("equation").decode().replace("->", ",").split(",")
        terms = sides[use.place], sides[1 - use.place], output
    else:
        flips = ("transpose_a", "transpose_b") if use.op.type == "MatMul" else ("adj_x", "adj_y")
        first, second = map(use.op.get_attr, flips)
        if first or not use.place or ranks[0] != 2:
            return None
        terms = "ji" if second else "ij", "...i", "...j"
    kernel, given, output = map(_expanded, terms, ranks)
    return kernel, given, output


def _expanded(term: str, rank: int) -> list:
    """An einsum's term, with a number for each axis of its ellipsis."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(len(before) + len(after) - rank, 0)), *after]


def _by_row(tensor: tf.Tensor, rows: tf.Tensor, width: int) -> tf.Tensor:
    """The tensor as [rows, positions, width]. `tf.tensordot` merges the first two of those."""
    return tf.reshape(tensor, (rows, tf.size(tensor) // tf.maximum(rows * width, 1), width))
