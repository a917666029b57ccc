"""The wide part as NumPy tables. `layer.WideLayer` computes the same logits in TensorFlow.

An encoded value has a *code*: a number's point on a grid, or a token's id modulo a size. Code 0 is
a missing value. Each code that a column knows has a *cell*, and cell 0 is for all other codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from dpads.data.schema import Column, Schema
from dpads.data.table import Table

VIEWS = 3  # Ways in which a cross can group a column's cells.
MOST_CROSSED = 3  # Columns in one cross.


@dataclass(frozen=True)
class Coding:
    """From encoded values to codes below `size`. Only numbers have a `scale`."""

    size: int
    low: float = 0.0
    scale: float = 0.0

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        if not self.scale:
            return slots.astype(np.int32) % self.size
        points = np.floor((slots - np.float32(self.low)) * np.float32(self.scale))
        return np.where(slots == 0, 0, 1 + np.clip(points, 0, self.size - 2)).astype(np.int32)


@dataclass(frozen=True)
class ColumnTable:
    """One column's weights. A token list adds its tokens' over the root of their number.

    Attributes:
        codes: rising; `codes[i]` has the cell i + 1.
        weights: of each cell.
        groups: [VIEWS, cells], each cell's group in each view.
    """

    coding: Coding
    codes: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    @classmethod
    def empty(cls, coding: Coding) -> "ColumnTable":
        return cls(coding, np.zeros(0, np.int32), np.zeros(1), np.zeros((VIEWS, 1), np.int32))

    def cells(self, slots: np.ndarray) -> np.ndarray:
        return self._cells_of(self.coding(slots))

    def with_codes(self, codes: np.ndarray) -> "ColumnTable":
        """Gives these codes cells of their own too, which changes no logit."""
        codes = np.union1d(self.codes, codes).astype(np.int32)
        before = np.append(0, self._cells_of(codes))
        return replace(
            self, codes=codes, weights=self.weights[before], groups=self.groups[:, before]
        )

    def _cells_of(self, codes: np.ndarray) -> np.ndarray:
        if self.codes.size == self.coding.size:
            return codes + 1
        return (self._index.get_indexer(codes.ravel()) + 1).astype(np.int32).reshape(codes.shape)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.codes)


@dataclass(frozen=True)
class Cross:
    """A weight for each combination of some columns' groups. A token list gives its first token.

    Attributes:
        parts: (column, view) pairs. Columns are numbered as in `columns_of`.
        weights: with an axis for each part.
    """

    parts: tuple[tuple[int, int], ...]
    weights: np.ndarray


@dataclass(frozen=True)
class WideTables:
    """The wide part: its logit is `intercept`, plus the weights of a row's cells and crosses."""

    columns: Sequence[ColumnTable]
    crosses: Sequence[Cross] = ()
    intercept: float = 0.0

    def logits(self, block: Table, schema: Schema) -> np.ndarray:
        """For each row. It is several times quicker than the layer."""
        total, first_cells = np.full(len(block), self.intercept), []
        by_column = zip(columns_of(schema), self.columns, slots_of(block, schema), strict=True)
        for column, own, slots in by_column:
            cells = own.cells(slots)
            first_cells.append(cells[:, 0])
            if column.kind == "tokens":
                lengths = np.maximum(np.count_nonzero(slots, 1), 1)
                total += own.weights.take(cells).sum(1, where=slots > 0) / np.sqrt(lengths)
            else:
                total += own.weights.take(first_cells[-1])
        for cross in self.crosses:
            groups = (self.columns[n].groups[view].take(first_cells[n]) for n, view in cross.parts)
            total += cross.weights[tuple(groups)]
        return total


def columns_of(schema: Schema) -> list[Column]:
    """The features in the order of a model's inputs."""
    return [*schema.public, *schema.sensitive]


def slots_of(table: Table, schema: Schema) -> list[np.ndarray]:
    """For each of `columns_of`, its [rows, width] part of the inputs."""
    slots = []
    for inputs, columns in ((table.public, schema.public), (table.sensitive, schema.sensitive)):
        ends = np.cumsum([column.width for column in columns], dtype=int)
        slots += [inputs[:, end - c.width : end] for c, end in zip(columns, ends, strict=True)]
    return slots
