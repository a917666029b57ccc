"""A linear model, term by term: how much each one matters, and what it does to the logit.

A term's *effect* on a row is what it adds to the logit, less its mean over the training rows. Its
*importance* is the deviation of that effect. All of it follows from the head alone.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dpads.data.column import Column
from dpads.data.encoding import decoded_numbers, encoded_numbers
from dpads.data.schema import Schema
from dpads.linear.model import ColumnTable, Cross, Head, Support
from dpads.linear.vectors import KNOTS, KNOTS_PER_UNIT, LENGTHS

MISSING = "(missing)"
_STRONGEST = 10
_LEAST_STRENGTH = 0.01  # Beside the strongest, of a value that is shown and is not `_COMMON`.
_COMMON = 0.05
_LEVELS = np.linspace(0.01, 0.99, 99)  # The quantiles at which a curve is given.
NEARLY_ALL = 0.9  # Of a group's rows, for one member to stand for it.
# The variance of the root of a list's length, which no sum measures. Where the length is fixed, the
# intercept takes up the tokens' mean weight, and this hardly counts.
_OF_LENGTHS = 0.5
_MEAN_SIZE = math.sqrt(2 / math.pi)  # Of a standard normal number.

Names = Mapping[int, Mapping[int, str]]  # By a column's number and a cell, its value.


class Point(NamedTuple):
    """A value of a term, its effect, that effect's standard error, and its share of the rows."""

    value: float | str
    effect: float
    error: float | None
    share: float | None


@dataclass(frozen=True, eq=False)
class Effects:
    """One term of a head. Without a `support`, all cells that have a weight count alike."""

    name: str
    numbers: tuple[int, ...]  # Of its columns.
    weights: np.ndarray
    support: Support | None

    kind = "column"

    @cached_property
    def shares(self) -> np.ndarray:
        if self.support:
            return self.support.shares.ravel() / max(self.support.shares.sum(), 1e-12)
        return (self.weights != 0) / max(np.count_nonzero(self.weights), 1)

    @cached_property
    def mean(self) -> float:
        """What the term adds to an average row."""
        return float((self.support.shares.ravel() if self.support else self.shares) @ self.weights)

    @property
    def effects(self) -> np.ndarray:
        return self.weights - self.mean

    @property
    def importance(self) -> float:
        return math.sqrt(self.shares @ self.effects**2)

    @property
    def noise(self) -> float | None:
        """The part of `importance` that errors of the usual size would make up by themselves."""
        return math.sqrt(self.shares @ self.support.errors.ravel() ** 2) if self.support else None

    def strongest(self) -> np.ndarray:
        """The cells that add most to the importance, from the highest effect to the lowest."""
        strengths = self.shares * self.effects**2
        cells = np.argsort(-strengths, kind="stable")[:_STRONGEST]
        matters = strengths[cells] > _LEAST_STRENGTH * strengths.max()
        cells = cells[matters | (self.shares[cells] > _COMMON)]
        return cells[np.argsort(-self.effects[cells], kind="stable")]

    def shown(self) -> dict[int, list[int]]:
        """By column, the cells of ids that `values` would like names for."""
        return {}

    def values(self, names: Names) -> list[Point]:
        return [self._point(self._title(cell, names), cell) for cell in self.strongest()]

    def curve(self) -> list[Point]:
        return []

    def _title(self, cell: int, names: Names) -> str:
        raise NotImplementedError

    def _point(self, value: float | str, cell: int) -> Point:
        effect = float(self.effects[cell])
        if not self.support:
            return Point(value, effect, None, None)
        return Point(value, effect, float(self.support.errors.flat[cell]), float(self.shares[cell]))

    def to_dict(self, names: Names) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "importance": self.importance,
            "noise": self.noise,
            "values": [point._asdict() for point in self.values(names)],
            "curve": [point._asdict() for point in self.curve()],
        }


@dataclass(frozen=True, eq=False)
class OfColumn(Effects):
    column: Column
    table: ColumnTable

    def shown(self) -> dict[int, list[int]]:
        return {self.numbers[0]: self.strongest().tolist()}

    def _title(self, cell: int, names: Names) -> str:
        if not cell:
            return "(rare or new)"
        code = int(self.table.keys[cell - 1])
        return names.get(self.numbers[0], {}).get(cell, f"#{code}" if code else MISSING)

    def members(self, view: int, group: int) -> tuple[np.ndarray, bool]:
        """The cells that stand for a group, and whether it has many rows in others."""
        shares = np.where(self.table.groups[view] == group, self.shares + 1e-12, 0)
        parts = self._parts(self.table.groups[view])
        by_part = np.bincount(parts, shares)
        cells = np.flatnonzero(parts == by_part.argmax())
        return cells, by_part.max() < NEARLY_ALL * by_part.sum()

    def _parts(self, groups: np.ndarray) -> np.ndarray:
        return np.arange(groups.size)

    def title_of(self, cells: np.ndarray, names: Names) -> str:
        return self._title(cells[0], names)


class OfList(OfColumn):
    """Its shares are of the tokens, and a token's effect is that in a list of one."""

    @property
    def effects(self) -> np.ndarray:
        return self.weights

    @property
    def importance(self) -> float:
        """A row gets about the tokens' mean weight times the root of its list's length."""
        usual = self.shares @ self.weights
        return math.sqrt(self.shares @ (self.weights - usual) ** 2 + _OF_LENGTHS * usual**2)


class OfNumber(OfColumn):
    def shown(self) -> dict[int, list[int]]:
        return {}

    def values(self, names: Names) -> list[Point]:
        return [self._point(MISSING, 0)] if self.shares[0] > _LEVELS[0] else []

    def curve(self) -> list[Point]:
        """Its points are at even steps of the rows, so they have no shares."""
        cells = np.unique(self._quantiles(np.arange(1, self.weights.size), _LEVELS))
        return [self._point(self._number_in(cell), cell)._replace(share=None) for cell in cells]

    def _quantiles(self, cells: np.ndarray, levels: np.ndarray) -> np.ndarray:
        below = self.shares[cells].cumsum()
        if not (self.table.keys.size and below[-1]):
            return cells[:0]
        return cells[np.searchsorted(below, levels * below[-1])]

    def _number_in(self, cell: int) -> float:
        """The one with the fewest digits, which is what a column of counts holds."""
        edges = self.table.keys[np.clip([cell - 2, cell - 1], 0, self.table.keys.size - 1)]
        low, high = decoded_numbers(edges, self.column) * (np.abs(edges) > 1)
        tried = np.array([0, *(float(f"{(low + high) / 2:.{n}e}") for n in range(7))])
        is_inside = self.table.cells(encoded_numbers(tried, self.column)) == cell
        return float(tried[is_inside][0] if is_inside.any() else f"{low:.6g}")

    def _parts(self, groups: np.ndarray) -> np.ndarray:
        """Runs of cells in one group. The missing number is a run of its own."""
        return np.cumsum(np.append([0, 1], np.diff(groups[1:]) != 0))

    def title_of(self, cells: np.ndarray, names: Names) -> str:
        ends = self._quantiles(cells, _LEVELS[[0, -1]]) if cells[0] else ()
        return " to ".join(dict.fromkeys(f"{self._number_in(c):.3g}" for c in ends)) or MISSING


class OfVector(OfColumn):
    """Its numbers are taken to be independent and normal. Their cells have no shares of rows."""

    def shown(self) -> dict[int, list[int]]:
        return {}

    @cached_property
    def _codes(self) -> np.ndarray:
        return np.append(-1, self.table.keys.astype(int) - 1)

    @cached_property
    def _is_knot(self) -> np.ndarray:
        return self._codes >= 2 * self.column.width

    @cached_property
    def shares(self) -> np.ndarray:
        """Of a knot, its share of the rows; of a number's sign, the mean square of its value."""
        of_knots = super().shares * self._is_knot
        return np.where(
            self._is_knot, of_knots / max(of_knots.sum(), 1e-12), (self._codes >= 0) / 2
        )

    @cached_property
    def mean(self) -> float:
        if self.support:
            return super().mean
        return float(self.shares @ (self.weights * np.where(self._is_knot, 1, _MEAN_SIZE)))

    @property
    def effects(self) -> np.ndarray:
        return self.weights - self._is_knot * (self._is_knot * self.shares @ self.weights)

    @property
    def importance(self) -> float:
        of_numbers = ~self._is_knot & (self._codes >= 0)
        means = np.bincount(self._codes[of_numbers] // 2, self.weights[of_numbers] * _MEAN_SIZE / 2)
        return math.sqrt(max(self.shares @ self.effects**2 - means @ means, 0))

    def values(self, names: Names) -> list[Point]:
        return [point._replace(share=None) for point in super().values(names)]

    def _title(self, cell: int, names: Names) -> str:
        place, is_negative = divmod(self._codes[cell], 2)
        if not self._is_knot[cell]:
            return f"number {place + 1}, {'below' if is_negative else 'above'} 0"
        knot = min(self._codes[cell] - 2 * self.column.width, KNOTS - 1)
        return (
            f"numbers of about {self.column.scale * 2 ** (LENGTHS[0] + knot / KNOTS_PER_UNIT):.2g}"
        )


@dataclass(frozen=True, eq=False)
class OfCross(Effects):
    cross: Cross
    columns: tuple[OfColumn, ...]

    kind = "cross"

    def _members(self, cell: int) -> Iterator[tuple[OfColumn, np.ndarray, bool]]:
        groups = np.unravel_index(cell, self.cross.weights.shape)
        for column, (_, view), group in zip(self.columns, self.cross.parts, groups, strict=True):
            yield column, *column.members(view, int(group))

    def shown(self) -> dict[int, list[int]]:
        cells: dict[int, list[int]] = {}
        for cell in self.strongest():
            for column, members, _ in self._members(cell):
                if column.column.holds_ids:
                    cells.setdefault(column.numbers[0], []).append(int(members[0]))
        return cells

    def _title(self, cell: int, names: Names) -> str:
        return " * ".join(
            column.title_of(members, names) + ", …" * bool(has_others)
            for column, members, has_others in self._members(cell)
        )


_OF_KINDS = {"numeric": OfNumber, "tokens": OfList, "vector": OfVector}


def effects_of(head: Head, schema: Schema) -> list[Effects]:
    """In the order of `Head.terms`. A cross is named like "site * age"."""
    columns = [
        _OF_KINDS.get(column.kind, OfColumn)(
            column.name, (number,), table.weights, table.support, column, table
        )
        for number, (column, table) in enumerate(zip(schema.features, head.columns, strict=True))
    ]
    terms: list[Effects] = [*columns]
    seen = Counter(column.name for column in columns)
    for cross in head.crosses:
        numbers = tuple(number for number, _ in cross.parts)
        own = tuple(columns[number] for number in numbers)
        name = " * ".join(column.name for column in own)
        seen[name] += 1
        name += f" ({seen[name]})" * (seen[name] > 1)
        terms.append(OfCross(name, numbers, cross.weights.ravel(), cross.support, cross, own))
    return terms
