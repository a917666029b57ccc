"""The wide part from start to end: a base rate, counts, rounds of descent, crosses, calibration."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse, special

from dpads.data.schema import Column
from dpads.models.wide.tables import ColumnTable, Cross, WideTables
from dpads.privacy.statistics import GaussianBudget
from dpads.training.wide import calibration
from dpads.training.wide.bases import bases_of, column_table
from dpads.training.wide.crosses import Crosser, Parts, group_cells
from dpads.training.wide.descent import CURVATURE_SHARE, Descent
from dpads.training.wide.moments import mean_offset, measure_labels
from dpads.training.wide.rows import Residuals, Rows
from dpads.training.wide.settings import WideSettings
from dpads.training.wide.terms import Features, Term

_INTERCEPT_SCALE = 3.0


class WideFit:
    """One fit, which spends all of `budget`.

    Args:
        start: an earlier run's tables. Their crosses are fitted again, and no others are added.
        first_logits: that run's model's for these rows, its towers included.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        rows: Rows,
        budget: GaussianBudget,
        settings: WideSettings,
        start: WideTables | None = None,
        first_logits: np.ndarray | None = None,
    ) -> None:
        self._columns, self._rows, self._budget, self._settings = columns, rows, budget, settings
        self._start, self._first_logits = start, first_logits
        earlier = start.columns if start else [None] * len(columns)
        self._tables = list(map(column_table, columns, rows.slots, earlier))
        self._crosses = [cross.parts for cross in start.crosses] if start else []

    def run(self, calibrates: bool = True) -> tuple[WideTables, float]:
        """The tables, and the calibration's slope, which must multiply the towers' logit too."""
        budget, (rows, rate) = self._budget, measure_labels(self._rows, self._budget)
        self._rows, base = rows, float(special.logit(rate))
        usual_offset = mean_offset(rows, budget)
        offsets = None if rows.offsets is None else rows.offsets - usual_offset
        residuals = Residuals.around(rows, base, bounded=budget.mu < math.inf)
        self._features = Features(residuals, budget)
        columns = [self._column_term(number) for number in range(len(self._columns))]
        self._crosser = self._make_crosser()
        terms = [*columns, self._cross_term(()), *map(self._cross_term, self._crosses)]
        self._features.add(terms, self._settings.count_share)
        constant = np.full(len(rows), base) + (0 if offsets is None else offsets)
        first = constant if self._first_logits is None else self._first_logits
        descent = Descent(self._features, residuals, budget, self._settings, base, first)
        rarer = min(rate, 1 - rate) * rows.expected_count
        reserve = calibration.calibration_share(budget, rows.most_rows, rarer) if calibrates else 0
        self._descend(descent, residuals, reserve)
        shift, slope = 0.0, 1.0
        if calibrates:
            part = descent.leave_one_out_logits() - constant
            shift, slope = calibration.calibrate(
                residuals, budget, base, part, calibration.SLOPE, offsets
            )
        return self._result(base - usual_offset, shift, slope), slope

    def _descend(self, descent: Descent, residuals: Residuals, reserve: float) -> None:
        """Runs the rounds, and leaves the share `reserve` of the budget."""
        settings, budget = self._settings, self._budget
        steps = settings.round_steps
        additions = (0,) * len(steps) if self._crosses else settings.round_crosses
        for number, most in enumerate(additions):
            if most:
                self._add_crosses(most, descent, residuals)
            later = reserve + CURVATURE_SHARE * (len(steps) - max(number, 1))
            later += 1.5 * settings.choice_share * np.count_nonzero(additions[number + 1 :])
            share = (budget.remaining - later) * steps[number] / sum(steps[number:])
            descent.round(steps[number], share, measures_curvature=number > 0)

    def _add_crosses(self, most: int, descent: Descent, residuals: Residuals) -> None:
        features, share = self._features, self._settings.choice_share
        if not self._crosses:
            is_single_id = [column.kind in ("categorical", "user") for column in self._columns]
            columns, count = features.terms[: len(self._columns)], self._rows.expected_count
            found = group_cells(columns, is_single_id, features.known, count)
            self._tables = [
                replace(table, groups=found.get(number, 0 * table.groups))
                for number, table in enumerate(self._tables)
            ]
            self._crosser = self._make_crosser()
        chosen = self._crosser.choose(
            most, self._crosses, descent, residuals, self._budget, share, len(features.terms)
        )
        self._crosses += chosen
        features.add([self._cross_term(parts) for parts in chosen], share / 2)

    def _make_crosser(self) -> Crosser:
        return Crosser(self._tables, self._rows.slots)

    def _column_term(self, number: int) -> Term:
        column, table, slots = self._columns[number], self._tables[number], self._rows.slots[number]
        bases = bases_of(column, table, cells := table.cells(slots))
        fall = self._settings.finer_scale if column.kind == "numeric" else 1.0
        priors = self._settings.prior_scale * fall ** np.arange(len(bases))
        present = slots > 0 if column.kind == "tokens" else None
        return Term.of_cells(cells, present, column.role == "public", bases, priors)

    def _cross_term(self, parts: Parts) -> Term:
        """The cross of no columns is the intercept."""
        cells = self._crosser.cells(parts) if parts else np.zeros(len(self._rows), np.int32)
        basis = sparse.csr_array(sparse.eye(math.prod(self._crosser.shape(parts))))
        public = all(self._columns[column].role == "public" for column, _ in parts)
        prior = self._settings.cross_scale if parts else _INTERCEPT_SCALE
        return Term.of_cells(cells[:, None], None, public, [basis], np.array([prior]))

    def _result(self, base: float, shift: float, slope: float) -> WideTables:
        """Folds the features' weights and the calibration into the tables."""
        weights, count = self._features.known["weight"], len(self._columns)
        changes = [term.kept @ weights[term.span] for term in self._features.terms]
        columns = [
            _pruned(replace(table, weights=slope * (table.weights + change)), bool(self._crosses))
            for table, change in zip(self._tables, changes, strict=False)
        ]
        earlier = {c.parts: c.weights for c in self._start.crosses} if self._start else {}
        crosses = [
            Cross(
                parts, slope * (earlier.get(parts, 0) + change.reshape(self._crosser.shape(parts)))
            )
            for parts, change in zip(self._crosses, changes[count + 1 :], strict=True)
        ]
        first = base if self._first_logits is None else self._start.intercept if self._start else 0
        intercept = base + shift + slope * (first + changes[count][0] - base)
        return WideTables(columns, crosses, float(intercept))


def _pruned(table: ColumnTable, is_crossed: bool) -> ColumnTable:
    """Without the ids that do just what an unknown one does. A number keeps its whole grid."""
    groups = table.groups if is_crossed else 0 * table.groups
    if table.coding.scale:
        return replace(table, groups=groups)
    differs = (table.weights != table.weights[0]) | (groups != groups[:, :1]).any(0)
    kept = np.append(0, np.flatnonzero(differs))
    return ColumnTable(
        table.coding, table.codes[kept[1:] - 1], table.weights[kept], groups[:, kept]
    )
