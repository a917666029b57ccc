"""A shard's raw columns as a query reads them: as values, as groups, and as cells of crosses."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from dpads.compiled import compiled
from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard
from dpads.linear import loops
from dpads.linear.cells import Cells
from dpads.linear.features import cross_shape
from dpads.linear.model import MOST_CROSSED, ColumnTable, Part, Parts
from dpads.mapped import read_only

AnyShard = Shard | PublicShard


class Columns:
    """Some of a shard's columns, each with its values side by side.

    A public shard has only public ones.
    """

    def __init__(self, shard: AnyShard, schema: Schema, columns: Iterable[int]) -> None:
        self._slots: dict[int, np.ndarray] = {}
        self._first_cells: dict[tuple[int, Cells], np.ndarray] = {}
        for role, numbers in groupby(sorted(set(columns)), lambda n: schema.features[n].role):
            spans = {number: np.r_[schema.spans[number]] for number in numbers}
            slots = np.concatenate(list(spans.values()))
            inputs = read_only(np.ascontiguousarray(_inputs(shard, role), np.float32))
            copy = np.empty((slots.size, len(shard)), np.float32)
            compiled(loops.transpose)(inputs, slots, copy)
            ends = np.cumsum([span.size for span in spans.values()])
            self._slots |= zip(spans, np.split(copy.T, ends[:-1], 1), strict=True)

    def slots(self, column: int) -> np.ndarray:
        """[rows, width]."""
        return self._slots[column]

    def groups(self, view: "View") -> np.ndarray:
        """Each row's, by the column's first slot."""
        key = view.column, view.cells
        if key not in self._first_cells:
            self._first_cells[key] = view.cells(self.slots(view.column)[:, 0]).astype(np.intp)
        return view.groups.take(self._first_cells[key])


def _inputs(shard: AnyShard, role: str) -> np.ndarray:
    if isinstance(shard, Shard):
        return shard.public.inputs if role == "public" else shard.rows.sensitive
    if role != "public":
        raise RuntimeError("An exact sum cannot read a sensitive column.")
    return shard.inputs


class View(NamedTuple):
    """One part of a cross: a column's cells, and each cell's group."""

    column: int
    cells: Cells
    groups: np.ndarray

    @classmethod
    def of(cls, part: Part, table: ColumnTable) -> Self:
        return cls(part[0], table.cells, table.groups[part[1]].astype(np.uint32))


class Crosses:
    """Candidates for a cross, with their cells end to end."""

    def __init__(
        self, schema: Schema, tables: Sequence[ColumnTable], candidates: Sequence[Parts]
    ) -> None:
        used = sorted({part for parts in candidates for part in parts})
        self._schema = schema
        self._views = [View.of(part, tables[part[0]]) for part in used]
        self._parts = np.zeros((len(candidates), MOST_CROSSED), np.int64)
        self._steps = np.zeros((len(candidates), MOST_CROSSED), np.uint32)
        sizes = []
        for number, parts in enumerate(candidates):
            shape = cross_shape(parts, [tables[column] for column, _ in parts])
            self._parts[number, : len(parts)] = list(map(used.index, parts))
            self._steps[number, : len(parts)] = np.cumprod([1, *shape[:-1]])
            sizes.append(math.prod(shape))
        self.firsts = np.cumsum([0, *sizes], dtype=np.uint32)

    def by_cell(self, shard: Shard, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """[cells, 2]: the sums of two numbers of each row."""
        columns = Columns(shard, self._schema, (view.column for view in self._views))
        groups = np.stack([columns.groups(view) for view in self._views])
        out = np.zeros((self.firsts[-1], 2))
        pairs = np.stack([one, other], 1).view(complex).ravel()
        crosses = self._parts, self._steps, self.firsts
        compiled(loops.add_by_cross_cell)(groups, *crosses, pairs, out.view(complex).ravel())
        return out
