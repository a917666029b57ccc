"""Builds an ONNX graph from Python's operators, and looks values up in constant tables.

`search` and `pick` take [slots, rows], with a *line* for each slot. Runtimes broadcast a constant
along a line several times as fast as across lines.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

OPSET = 18
_ROWS = "rows"
_SQUARES_AN_EDGE = 4


class Graph:
    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._nodes: list[onnx.NodeProto] = []

    def input(self, name: str, shape: Sequence[int]) -> "Tensor":
        """Of float32, with `shape` for each row."""
        self._inputs.append(_declared(name, shape))
        return Tensor(self, name, np.float32)

    def constant(self, values: Any, dtype: DTypeLike = None) -> "Tensor":
        array = np.asarray(values, dtype)
        name = f"dpads/constant_{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return Tensor(self, name, array.dtype)

    def add(self, op: str, inputs: Sequence["Tensor"], dtype: DTypeLike, **more: Any) -> "Tensor":
        name = f"dpads/{op}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(op, [each.name for each in inputs], [name], **more))
        return Tensor(self, name, dtype)

    def model(self, outputs: Mapping[str, "Tensor"]) -> onnx.ModelProto:
        """Each output has one float32 for each row."""
        named = [helper.make_node("Identity", [own.name], [name]) for name, own in outputs.items()]
        declared = [_declared(name, ()) for name in outputs]
        nodes = [*self._nodes, *named]
        used = {name for node in nodes for name in node.input}
        constants = [each for each in self._constants if each.name in used]
        graph = helper.make_graph(nodes, "dpads", self._inputs, declared, constants)
        return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])


def _declared(name: str, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [_ROWS, *shape])


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. A number or an array that it meets becomes a constant of its type."""

    graph: Graph
    name: str
    dtype: DTypeLike

    def op(self, op: str, *others: Any, dtype: DTypeLike = None, **attributes: Any) -> "Tensor":
        inputs = [self, *map(self._like, others)]
        return self.graph.add(op, inputs, dtype or self.dtype, **attributes)

    def _like(self, other: Any) -> "Tensor":
        return other if isinstance(other, Tensor) else self.graph.constant(other, self.dtype)

    def _integers(self, values: Any) -> "Tensor":
        return self.graph.constant(values, np.int64)

    def __add__(self, other: Any) -> "Tensor":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self.op("Div", other)

    def __mod__(self, other: Any) -> "Tensor":
        return self.op("Mod", other)

    def __matmul__(self, other: Any) -> "Tensor":
        return self.op("MatMul", other)

    def __le__(self, other: Any) -> "Tensor":
        return self.op("LessOrEqual", other, dtype=bool)

    def __gt__(self, other: Any) -> "Tensor":
        return self.op("Greater", other, dtype=bool)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return self.op("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def clip(self, low: Any, high: Any) -> "Tensor":
        return self.op("Max", low).op("Min", high)

    @property
    def T(self) -> "Tensor":
        return self.op("Transpose")

    def take(self, places: Any, axis: int) -> "Tensor":
        return self.op("Gather", self._integers(places), axis=axis)

    def columns(self, places: Any) -> "Tensor":
        return self.T.take(places, 0).T

    def reshape(self, *shape: int) -> "Tensor":
        """Gives each row this shape."""
        return self.op("Reshape", self._integers([0, *shape]))

    def sum(self, axis: int = 1, keepdims: bool = True) -> "Tensor":
        return self.op("ReduceSum", self._integers([axis]), keepdims=int(keepdims))

    def zeros(self, *shape: int) -> "Tensor":
        """With this shape for each row."""
        rows = self.op("Shape", dtype=np.int64, end=1)
        zero = numpy_helper.from_array(np.zeros(1, self.dtype))
        return concat([rows, self._integers(shape)], 0).op(
            "ConstantOfShape", dtype=self.dtype, value=zero
        )

    def flat(self) -> "Tensor":
        return self.op("Reshape", self._integers([-1]))

    def shaped_like(self, other: "Tensor") -> "Tensor":
        return self.op("Reshape", other.op("Shape", dtype=np.int64), allowzero=1)

    def look_up(self, table: np.ndarray) -> "Tensor":
        """`table[self]`. For single numbers, GatherElements is several times as fast as Gather."""
        if table.ndim > 1:
            return self.graph.constant(table).op("Gather", self)
        return self.graph.constant(table).op("GatherElements", self.flat()).shaped_like(self)


def concat(tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
    first, *others = tensors
    return first.op("Concat", *others, axis=axis) if others else first


def pick(indices: Tensor, tables: Sequence[np.ndarray]) -> Tensor:
    """Each line of `indices` reads its own table. One that serves several is stored once."""
    distinct, own = _distinct(tables)
    return (indices + _starts(distinct)[own, None]).look_up(np.concatenate(distinct))


def search(values: Tensor, edges: Sequence[np.ndarray]) -> Tensor:
    """For each value, how many of its line's rising float32 edges are at or below it.

    Even squares over the edges' range tell where to start, so a binary search needs only as many
    steps as the fullest square does.
    """
    distinct, own = _distinct(edges)
    lows, scales, lasts, counts = zip(*map(_squares, distinct), strict=True)
    depth = max(int(each.max()) for each in counts).bit_length()
    padded = [np.concatenate([[np.nan], each, np.full(1 << depth, np.nan)]) for each in distinct]
    starts = _starts(padded)
    before = [start + each.cumsum() - each for start, each in zip(starts, counts, strict=True)]

    low, scale, last, first = np.array([lows, scales, lasts, _starts(before)])[:, own, None]
    squares = ((values - low) * scale).clip(0, last).astype(np.int32) + first
    places = squares.flat().look_up(np.concatenate(before, dtype=np.int32))
    all_edges = values.graph.constant(np.concatenate(padded), np.float32)
    flat = values.flat()
    for bit in reversed(range(depth)):
        is_past = all_edges.op("GatherElements", places + (1 << bit)) <= flat
        places += is_past.astype(np.int32) * (1 << bit)
    return places.shaped_like(values) - starts[own, None]


def _squares(edges: np.ndarray) -> tuple[np.float32, np.float32, int, np.ndarray]:
    """Their start, how many are in one unit, the last one, and the number of edges in each.

    An edge finds its square by the same float32 arithmetic as a value, which keeps their order.
    """
    low, high = edges[[0, -1]] if edges.size else np.zeros(2, np.float32)
    last = _SQUARES_AN_EDGE * edges.size
    scale = np.float32(last / max(high - low, 1e-6))
    squares = np.minimum((edges - low) * scale, last).astype(int)
    return low, scale, last, np.bincount(squares, minlength=last + 1)


def _distinct(arrays: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
    by_id = {id(array): array for array in arrays}
    places = {key: place for place, key in enumerate(by_id)}
    return list(by_id.values()), [places[id(array)] for array in arrays]


def _starts(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.cumsum([0, *map(len, arrays)])[:-1]
