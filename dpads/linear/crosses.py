"""Crosses of columns: how a column's cells are grouped, and which crosses are tried."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from dpads.data.column import Column
from dpads.linear.features import KeptTerm
from dpads.linear.model import MOST_CROSSED, VIEWS, ColumnTable, Part, Parts

# The views of a column: a few or many groups by the cells' effects, and a group for each value.
COARSE, FINE, FULL = range(VIEWS)
_GROUPS = {COARSE: 4, FINE: 16}
_MOST_COLUMNS = 10  # That are tried: those with the largest effects.
_LEAST_GROUPED = 30  # A rarer feature's weight would tell a cross the row's own label.


def grouped(
    columns: Sequence[Column],
    terms: Sequence[KeptTerm],
    weights: Sequence[np.ndarray],
    rows: float,
    usable: Sequence[int],
) -> list[ColumnTable]:
    """The columns' tables, with groups for the `usable` ones of the largest effects."""
    effects = [_effects(kept, own, rows) for kept, own in zip(terms, weights, strict=True)]
    strongest = sorted(usable, key=lambda number: -effects[number][1])[:_MOST_COLUMNS]
    tables = []
    for number, (column, kept) in enumerate(zip(columns, terms, strict=True)):
        (table,) = kept.term.tables
        groups = np.zeros_like(table.groups)
        if number in strongest:
            by_cell, spread = effects[number]
            for view, count in _GROUPS.items():
                groups[view] = np.minimum(special.ndtr(by_cell / spread) * count, count - 1)
            if column.kind in ("categorical", "user"):
                is_value = kept.basis == len(kept.term.bases) - 1
                groups[FULL] = np.round(kept.matrix @ (np.cumsum(is_value) * is_value))
                for view, count in _GROUPS.items():
                    if is_value.sum() < 1.5 * count:
                        groups[view] = groups[FULL]
        tables.append(replace(table, groups=groups))
    return tables


def _effects(kept: KeptTerm, weights: np.ndarray, rows: float) -> tuple[np.ndarray, float]:
    """Each cell's effect on the logit, about the mean; and the effects' deviation over the rows."""
    weights = (weights + _as_features(kept)) * (kept.size >= _LEAST_GROUPED)
    total, first, second = (np.bincount(kept.basis, kept.mass * weights**k) for k in range(3))
    mean = first / np.maximum(total, rows)
    variance = np.maximum(second / np.maximum(total, rows) - mean**2, 0)
    return kept.matrix @ weights - mean.sum(), np.sqrt(variance).sum() + 1e-9


def _as_features(kept: KeptTerm) -> np.ndarray:
    """About the weights that a warm start's table has already, in the finest well-filled basis."""
    masses = np.bincount(kept.basis, kept.mass, minlength=1)
    is_chosen = kept.basis == np.flatnonzero(masses >= 0.8 * masses.max())[-1]
    totals = kept.matrix.T @ kept.term.tables[0].weights
    return is_chosen * totals / np.maximum(kept.matrix.sum(0), 1e-9)


def candidates(tables: Sequence[ColumnTable], taken: Sequence[Parts]) -> list[Parts]:
    """Pairs of grouped columns, and the crosses so far with one more column."""
    usable = _distinct_views(tables)
    columns = sorted({column for column, _ in usable})
    views = ((COARSE, COARSE), (FINE, FINE), (FULL, COARSE), (COARSE, FULL))
    found: list[Parts] = [
        ((one, view), (other, other_view))
        for one, other in itertools.combinations(columns, 2)
        for view, other_view in views
    ]
    for parts in taken:
        if len(parts) < MOST_CROSSED and all(view != FULL for _, view in parts):
            others = set(columns) - {column for column, _ in parts}
            found += [(*parts, (column, view)) for column in sorted(others) for view in _GROUPS]
    distinct = dict.fromkeys(
        tuple(sorted(usable[part] for part in parts))
        for parts in found
        if all(part in usable for part in parts)
    )
    return [parts for parts in distinct if parts not in taken]


def _distinct_views(tables: Sequence[ColumnTable]) -> dict[Part, Part]:
    """Each view that has groups, and the coarsest view that has the very same."""
    return {
        (column, view): next(
            (column, coarser)
            for coarser in range(VIEWS)
            if np.array_equal(table.groups[coarser], groups)
        )
        for column, table in enumerate(tables)
        for view, groups in enumerate(table.groups)
        if groups.any()
    }


def best(tried: Sequence[Parts], scores: np.ndarray, least: np.ndarray, most: int) -> list[Parts]:
    """The best crosses that pass their `least` score, with at most one for any set of columns."""
    chosen: dict[frozenset[int], Parts] = {}
    for number in np.argsort(-scores):
        if len(chosen) < most and scores[number] > least[number]:
            chosen.setdefault(frozenset(column for column, _ in tried[number]), tried[number])
    return list(chosen.values())
