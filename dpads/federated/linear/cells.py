"""The weights that devices train for a linear model, and the heads that those make.

Ids are hashed and numbers fall into fixed bins, so no cell depends on the devices' data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.linear import vectors
from dpads.linear.carry import blank_head
from dpads.linear.model import ColumnTable, Head, log_exposures, slots_of

INTERCEPT = 0  # Its cell.
NO_CELL = -1  # Pads a token list.

# An encoded number is binned at several widths, and has a weight at each.
_BINS_PER_UNIT = np.array([1, 4, 16, 64])
_LOWEST_NUMBER = -8
_NUMBER_RANGE = 32

# A release knows an id by its code. A frequent id shares its cell only with the ids of its code.
_CODES_PER_BUCKET = 8

# The size that a weight is expected to have.
_SCALE = 0.5
_FINER_SCALE = 0.7  # A factor for each narrower width of bins.


class _NumberCells:
    """For each width, a cell for a missing value and one for each bin."""

    _bins = _NUMBER_RANGE * _BINS_PER_UNIT
    scales = np.repeat(_SCALE * _FINER_SCALE ** np.arange(_bins.size), _bins + 1)

    def cells(self, slots: np.ndarray) -> np.ndarray:
        """From [rows, 1] to [rows, widths]."""
        slots = np.nan_to_num(slots)  # A user's own arrays may have NaN for a missing value.
        bins = np.floor((slots.astype(float) - _LOWEST_NUMBER) * _BINS_PER_UNIT)
        bins = bins.clip(0, self._bins - 1).astype(np.int32)
        missing = np.cumsum(self._bins + 1) - (self._bins + 1)
        return missing + (1 + bins) * (slots != 0)

    def added(self, weights: np.ndarray, table: ColumnTable) -> ColumnTable:
        edges = _LOWEST_NUMBER + np.arange(1, self._bins[-1]) / _BINS_PER_UNIT[-1]
        table = table.with_edges(edges)
        # A value in each of the table's cells. 0 stands for a missing one, so it is not used twice.
        lowest = np.append(_LOWEST_NUMBER, table.keys)
        values = np.append(0, np.where(lowest == 0, 1e-9, lowest))
        return replace(table, weights=table.weights + weights[self.cells(values[:, None])].sum(1))


@dataclass(frozen=True)
class _IdCells:
    """A cell for each bucket, of which there are a power of 2, and one for each frequent id."""

    buckets: int
    frequent: Sequence[int]

    @property
    def scales(self) -> np.ndarray:
        return np.full(self.buckets + len(self.frequent), _SCALE)

    @property
    def _codes(self) -> int:
        return self.buckets * (_CODES_PER_BUCKET if len(self.frequent) else 1)

    def cells(self, slots: np.ndarray) -> np.ndarray:
        by_code = np.arange(self._codes) % self.buckets
        frequent_codes = np.array(self.frequent, int) % self._codes
        by_code[frequent_codes] = self.buckets + np.arange(frequent_codes.size)
        return by_code[np.nan_to_num(slots, posinf=0, neginf=0).astype(np.int32) % self._codes]

    def added(self, weights: np.ndarray, table: ColumnTable) -> ColumnTable:
        if table.is_blank:
            table = ColumnTable.of(self._codes, np.zeros(0))
        table = table.with_all_codes(max(table.modulus, self._codes))
        changes = np.append(0, weights[self.cells(table.keys)])
        return replace(table, weights=table.weights + changes).pruned()


@dataclass(frozen=True)
class _VectorCells:
    """A cell for each of a vector's codes."""

    column: Column

    @property
    def scales(self) -> np.ndarray:
        of_direction = np.full(2 * self.column.width, vectors.direction_scale(self.column) / 2)
        return _SCALE * np.append(of_direction, np.ones(vectors.KNOTS))

    def cells(self, slots: np.ndarray) -> np.ndarray:
        return vectors.codes_and_values(np.nan_to_num(slots), self.column)[0] - 1

    def added(self, weights: np.ndarray, table: ColumnTable) -> ColumnTable:
        count = vectors.code_count(self.column)
        table = table.with_codes(1 + np.arange(count))
        return replace(table, weights=table.weights + np.append(0, weights[:count])).pruned()


class Cells:
    """A row's logit is that of the start, plus the weights of its cells times their features.

    Args:
        buckets: the cells that a column's ids are hashed to; a power of 2.
        frequent_ids: by column, encoded ids that get cells of their own.
        start: the heads that an earlier `Cells` made.

    Attributes:
        scales: for each cell, the size that its weight is expected to have.
    """

    def __init__(
        self,
        schema: Schema,
        buckets: int,
        frequent_ids: Mapping[str, Sequence[int]],
        start: Sequence[Head] = (),
    ) -> None:
        self.schema = schema
        self._start = start
        self._columns: dict[int, tuple[int, Any]] = {}  # Each with its first cell.
        scales = [np.array([_SCALE])]
        for number, column in enumerate(schema.features):
            if column.name in schema.unread:
                continue
            own: Any = _IdCells(buckets, frequent_ids.get(column.name, ()))
            if not column.holds_ids:
                own = _VectorCells(column) if column.kind == "vector" else _NumberCells()
            self._columns[number] = sum(map(len, scales)), own
            scales.append(own.scales)
        self.scales = np.concatenate(scales, dtype=np.float32)

    def of_rows(self, rows: Table) -> tuple[np.ndarray, np.ndarray]:
        """[rows, places]: each row's cells, the intercept's first; and their features.

        A feature is 1 for a single value, and 1 over the root of its length for a list.
        """
        parts = [np.full((len(rows), 1), INTERCEPT, np.int32)]
        features = [np.ones((len(rows), 1), np.float32)]
        for number, (first, own) in self._columns.items():
            column = self.schema.features[number]
            slots = slots_of(rows, self.schema, number)
            cells = (first + own.cells(slots)).astype(np.int32)
            values = np.ones(cells.shape, np.float32)
            if column.kind == "tokens":
                values = (slots != 0) / np.sqrt(np.maximum((slots != 0).sum(1, keepdims=True), 1))
            elif column.kind == "vector":
                values = vectors.codes_and_values(np.nan_to_num(slots), column)[1]
            parts.append(np.where(values > 0, cells, NO_CELL))
            features.append(values)
        return np.hstack(parts, dtype=np.int32), np.hstack(features, dtype=np.float32)

    @property
    def starts_even(self) -> list[bool]:
        """For each label, whether all of `start_logits` are 0."""
        return [not (self._start or label.exposure) for label in self.schema.labels]

    def start_logits(self, rows: Table) -> np.ndarray:
        """[rows, labels], with the exposures."""
        logits = log_exposures(rows, self.schema)
        for label, head in enumerate(self._start):
            logits[:, label] += head.logits(rows, self.schema)
        return logits.astype(np.float32)

    def heads(self, weights: np.ndarray) -> list[Head]:
        """The start's, with `weights` of shape [cells, labels] added."""
        heads = []
        for label, own_weights in enumerate(weights.T):
            start = self._start[label] if self._start else blank_head(self.schema.features)
            tables = list(start.columns)
            for number, (first, own) in self._columns.items():
                table = replace(tables[number], support=None)  # It was of other weights.
                tables[number] = own.added(own_weights[first:], table)
            heads.append(Head(tables, start.crosses, start.intercept + own_weights[INTERCEPT]))
        return heads
