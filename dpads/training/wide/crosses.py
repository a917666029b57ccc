"""Crosses of columns: how a column's cells are grouped, and which crosses are worth adding."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from dpads.models.wide.tables import MOST_CROSSED, VIEWS, ColumnTable
from dpads.privacy.statistics import GaussianBudget
from dpads.training.wide.descent import Descent
from dpads.training.wide.rows import Residuals
from dpads.training.wide.terms import Term

Part = tuple[int, int]  # A column and a view.
Parts = tuple[Part, ...]

# The views of a column: a few or many groups by the cells' effects, and a group for each value.
COARSE, FINE, FULL = range(VIEWS)
_GROUPS = {COARSE: 4, FINE: 16}
_MOST_COLUMNS = 10  # That are tried: those with the largest effects.
_LEAST_GROUPED = 30  # A rarer feature's weight would tell a cross the row's own label.
_LEAST_SCORE = 2.0  # Of a chosen cross, in deviations of the scores' noise.


def group_cells(
    terms: Sequence[Term], is_single_id: Sequence[bool], known: np.ndarray, rows: float
) -> dict[int, np.ndarray]:
    """By column, the groups of its cells in each view. They follow from released weights alone."""
    effects = {n: _effects(term, known[term.span], rows) for n, term in enumerate(terms)}
    groups = {}
    for number in sorted(effects, key=lambda n: -effects[n][1])[:_MOST_COLUMNS]:
        term, quantiles = terms[number], special.ndtr(effects[number][0] / effects[number][1])
        own = groups[number] = np.zeros((VIEWS, quantiles.size), np.int32)
        for view, count in _GROUPS.items():
            own[view] = np.minimum(quantiles * count, count - 1)
        if is_single_id[number]:
            bases = known["basis"][term.span]
            is_value = bases == bases.max(initial=0)
            own[FULL] = np.round(term.kept @ (np.cumsum(is_value) * is_value))
            for view, count in _GROUPS.items():
                if is_value.sum() < 1.5 * count:
                    own[view] = own[FULL]
    return groups


def _effects(term: Term, known: np.ndarray, rows: float) -> tuple[np.ndarray, float]:
    """Each cell's effect on the logit, about the mean; and the effects' deviation over the rows."""
    weights = known["weight"] * (known["size"] >= _LEAST_GROUPED)
    total, first, second = (
        np.bincount(known["basis"], known["mass"] * weights**k) for k in range(3)
    )
    mean, square = first / np.maximum(total, rows), second / np.maximum(total, rows)
    return term.kept @ weights - mean.sum(), np.sqrt(np.maximum(square - mean**2, 0)).sum() + 1e-9


class Crosser:
    """Finds the rows' cells in a cross, and chooses crosses.

    Args:
        tables, slots: by column. A token list gives its first token.
    """

    def __init__(self, tables: Sequence[ColumnTable], slots: Sequence[np.ndarray]) -> None:
        self._sizes: dict[Part, int] = {}
        self._rows: dict[Part, np.ndarray] = {}
        groups = [table.groups for table in tables]
        for column in (number for number, views in enumerate(groups) if views.any()):
            cells = tables[column].cells(slots[column][:, 0])
            for view, own in enumerate(groups[column]):
                if own.any():
                    self._sizes[column, view] = int(own.max()) + 1
                    self._rows[column, view] = own.astype(np.min_scalar_type(own.max()))[cells]
        # A view that repeats a coarser one would give the same crosses again.
        self._same_as = {
            (column, view): next(
                (column, v)
                for v in range(VIEWS)
                if np.array_equal(groups[column][v], groups[column][view])
            )
            for column, view in self._sizes
        }

    def shape(self, parts: Parts) -> tuple[int, ...]:
        return tuple(self._sizes[part] for part in parts)

    def cells(self, parts: Parts) -> np.ndarray:
        cells = self._rows[parts[0]].astype(np.intp)
        for part in parts[1:]:
            cells *= self._sizes[part]
            cells += self._rows[part]
        return cells

    def choose(
        self,
        most: int,
        taken: Sequence[Parts],
        descent: Descent,
        residuals: Residuals,
        budget: GaussianBudget,
        share: float,
        terms: int,
    ) -> list[Parts]:
        """Scores a cross by how far its cells' summed residuals exceed chance and later noise."""
        if not (candidates := self._candidates(taken)):
            return []
        rows, by_row = residuals.rows, residuals.at(descent.logits)
        noise = budget.stddev(math.sqrt(rows.most_rows), 1 / terms)

        def chance(counts: np.ndarray | float) -> np.ndarray:
            return np.sqrt(rows.dispersion * descent.mean_curvature * counts + noise**2)

        def score(parts: Parts) -> float:
            cells = self.cells(parts)
            excess = np.abs(np.bincount(cells, by_row)) - chance(np.bincount(cells, rows.counted))
            return np.maximum(excess, 0).sum()

        # A row changes the sums of two cells, and moves their thresholds in opposite directions.
        each = rows.most_rows * (2 * residuals.largest + float(chance(1) - chance(0)))
        sensitivity = each * math.sqrt(len(candidates))
        scores = budget.release(np.array(list(map(score, candidates))), sensitivity, share)
        chosen: dict[frozenset[int], Parts] = {}
        for number in np.argsort(-scores):
            if len(chosen) < most and scores[number] > _LEAST_SCORE * budget.stddev(
                sensitivity, share
            ):
                columns = frozenset(column for column, _ in candidates[number])
                chosen.setdefault(columns, candidates[number])
        return list(chosen.values())

    def _candidates(self, taken: Sequence[Parts]) -> list[Parts]:
        """Pairs of columns, and the crosses so far with one more column."""
        columns = sorted({column for column, _ in self._sizes})
        views = ((COARSE, COARSE), (FINE, FINE), (FULL, COARSE), (COARSE, FULL))
        found: list[Parts] = [
            ((one, a), (other, b))
            for one, other in itertools.combinations(columns, 2)
            for a, b in views
        ]
        for parts in taken:
            if len(parts) < MOST_CROSSED and all(view != FULL for _, view in parts):
                others = set(columns) - {column for column, _ in parts}
                found += [(*parts, (column, COARSE)) for column in sorted(others)]
        usable = (parts for parts in found if all(part in self._sizes for part in parts))
        distinct = dict.fromkeys(tuple(sorted(map(self._same_as.__getitem__, p))) for p in usable)
        return [parts for parts in distinct if parts not in taken]
