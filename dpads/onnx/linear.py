"""A linear model's `Head` in ONNX. Like `Head.logits`, it sums in float64."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from dpads.data.column import Column
from dpads.linear.model import ColumnTable, Cross, Head
from dpads.linear.vectors import KNOTS, KNOTS_PER_UNIT, LENGTHS, code_count
from dpads.onnx.graph import Tensor, concat, pick, search

_AROUND_MISSING = np.array([0, 0.5], np.float32)  # No number is encoded between these.


class _Ranges(NamedTuple):
    """A table as a step function of a number, or of an id's code."""

    edges: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    @classmethod
    def of(cls, table: ColumnTable) -> "_Ranges":
        edges = np.union1d(table.keys, table.keys + 1 if table.modulus else _AROUND_MISSING)
        cells = table.cells(np.append(0 if table.modulus else -np.inf, edges))
        weights, groups = table.weights[cells], table.groups[:, cells]
        is_step = np.diff(np.vstack([weights, groups])).any(0)
        kept = np.append(True, is_step)
        return cls(edges[is_step], weights[kept], groups[:, kept])


def head_logits(head: Head, slots: Tensor, columns: Sequence[Column]) -> Tensor:
    """[rows, 1], from the slots of the head's first `columns`. Other terms are left out."""
    terms = _terms(head, slots.T, columns)
    return (reduce(add, (term.sum(0) for term in terms)) + head.intercept).T


def _terms(head: Head, slots: Tensor, columns: Sequence[Column]) -> Iterator[Tensor]:
    """From [slots, rows], lines that add up to the logits. Like columns share their operators."""
    owners = np.repeat(np.arange(len(columns)), [column.width for column in columns])
    ranges = [_Ranges.of(table) for table in head.columns]
    found = []
    found_owners: list[int] = []
    for kinds in (("numeric",), ("categorical", "user"), ("tokens",)):
        places = np.flatnonzero([columns[number].kind in kinds for number in owners])
        if not places.size:
            continue
        own = owners[places]
        values = given = slots.take(places, 0)
        if kinds != ("numeric",):
            moduli = [[head.columns[number].modulus] for number in own]
            values = (given.astype(np.int32) % moduli).astype(np.float32)
        found.append(search(values, [ranges[number].edges for number in own]))
        found_owners.extend(own)
        weights = pick(found[-1], [ranges[number].weights for number in own])
        yield _over_lists(weights.T, given.T, own).T if kinds == ("tokens",) else weights

    for number, column in enumerate(columns):
        if column.kind == "vector":
            vectors = slots.take(np.flatnonzero(owners == number), 0).T
            yield _of_vectors(vectors, column, head.columns[number]).T
    if crosses := head.crosses_within(len(columns)):
        yield _of_crosses(crosses, concat(found, 0), found_owners, ranges)


def _over_lists(weights: Tensor, tokens: Tensor, owners: np.ndarray) -> Tensor:
    is_present = (tokens > 0).astype(float)
    by_list = owners[:, None] == np.unique(owners)
    return (weights * is_present) @ by_list / (is_present @ by_list).op("Max", 1).op("Sqrt")


def _of_crosses(
    crosses: Sequence[Cross], found: Tensor, owners: list[int], ranges: Sequence[_Ranges]
) -> Tensor:
    """`found` has each slot's range, and `owners` its column."""

    def steps(cross: Cross, axis: int) -> tuple[int, np.ndarray]:
        """A part's slot, and how far each of its ranges moves in the weights, if at all."""
        column, view = cross.parts[min(axis, len(cross.parts) - 1)]
        stride = math.prod(cross.weights.shape[axis + 1 :]) * (axis < len(cross.parts))
        return owners.index(column), (stride * ranges[column].groups[view]).astype(np.int32)

    def along(axis: int) -> Tensor:
        places, tables = zip(*(steps(cross, axis) for cross in crosses), strict=True)
        return pick(found.take(places, 0), tables)

    cells = reduce(add, map(along, range(max(len(cross.parts) for cross in crosses))))
    return pick(cells, [cross.weights.ravel() for cross in crosses])


def _of_vectors(vectors: Tensor, column: Column, table: ColumnTable) -> Tensor:
    weights = table.weights[table.cells(1 + np.arange(code_count(column)))]
    above, below = weights[:-KNOTS].reshape(-1, 2).T
    of_knots = weights[-KNOTS:]
    directions, lengths, is_present = polar(vectors, column)
    places = (lengths - LENGTHS[0]) * KNOTS_PER_UNIT
    left = places.op("Floor").op("Min", KNOTS - 2)
    knots = left.astype(np.int32)
    of_lengths = knots.look_up(of_knots) + (places - left) * knots.look_up(np.diff(of_knots))
    of_numbers = directions.op("Max", 0) * above - directions.op("Min", 0) * below
    return concat([of_numbers, of_lengths * is_present])


def polar(vectors: Tensor, column: Column) -> tuple[Tensor, Tensor, Tensor]:
    """As `dpads.models.vectors.polar`, in float64."""
    vectors = vectors.astype(float)
    squares = (vectors * vectors).sum() / column.width
    is_present = (squares > 0).astype(float)
    roots = (squares + (squares <= 0).astype(float)).op("Sqrt")
    lengths = (roots / column.scale).op("Log") / math.log(2)
    return vectors / roots, lengths.clip(*LENGTHS), is_present
