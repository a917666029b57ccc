"""Checks a model on rows that it was not fitted on, and corrects it.

The check is a small logistic regression on top of the model. It fits

- a factor for each column, each cross and any towers: how far to trust them;
- a weight for each id column's unknown ids;
- a shift.

Those are a row's *directions*. The regression takes Newton's steps, from noisy sums.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from dpads.data.table import Table
from dpads.linear.by_row import Residuals, bounded_logits
from dpads.linear.labels import Labels
from dpads.linear.model import Fitted, Head, column_major
from dpads.linear.sums import Noisy, Sums

_STEP_SHARES = (0.25, 0.75)
_LONGEST_STEP = 1.5
_MOST_FACTOR = 1.5
_MOST_DIRECTIONS = 64  # Of each kind. Beyond that, several terms share one.
# The deviations that are expected before any evidence.
_OF_A_FACTOR = 0.3
_OF_UNKNOWN_IDS = 0.25
_OF_THE_SHIFT = 0.5
ROWS_A_SESSION = 4  # Rows come in sessions, so this many are taken to be one piece of evidence.


@dataclass(frozen=True)
class Correction:
    """What a check found.

    Attributes:
        factors: for each of `Head.terms`.
        towers: the factor for those.
        unknown: by the number of each id column, what its unknown ids need.
    """

    factors: np.ndarray
    towers: float
    unknown: dict[int, float]
    shift: float

    def shifted(self, head: Head) -> Head:
        """With the shift and the unknown ids' weights, but not the factors."""
        columns = list(head.columns)
        for number, change in self.unknown.items():
            columns[number] = columns[number].with_unknown(change)
        return Head(columns, head.crosses, head.intercept + self.shift)


def evidence(sums: Sums) -> float:
    return evidence_of(sums.units, sums.budget.mu)


def evidence_of(units: int, mu: float) -> float:
    """How far the rows can rise above the noise: the units times mu, up to where noise ends."""
    return units * min(mu, 4)


def check(sums: Sums, model: Fitted, doubted: Fitted, labels: Labels) -> Correction:
    """Spends all of the sums' budget.

    Args:
        doubted: the part of the model that gets factors. It may be all of it.
    """
    sums = sums.after(model)
    head = doubted.head
    layout = _Layout.of(model.head)
    residuals = Residuals.around(labels.base_logit, bounded=sums.budget.mu < math.inf)
    unknown = Head([table.with_unknown(1) for table in model.head.scaled(0).columns])

    schema, towers = sums.schema, sums.towers

    def directions(rows: Table) -> np.ndarray:
        rows = Table(column_major(rows.public), column_major(rows.sensitive))
        z = np.zeros((layout.size, len(rows)))
        for place, term in zip(layout.terms, head.terms(rows, schema), strict=True):
            z[place] += term
        for number, term in enumerate(unknown.terms(rows, schema)):
            if number in layout.unknown:
                z[layout.unknown[number]] += term
        if towers and doubted.factor:
            z[layout.towers] = doubted.factor * bounded_logits(towers, rows)
        z[layout.shift] = 1
        return z.T

    is_factor = np.arange(layout.size) <= layout.towers
    spreads = np.where(is_factor, _OF_A_FACTOR, _OF_UNKNOWN_IDS)
    spreads[layout.shift] = _OF_THE_SHIFT
    change = np.zeros(layout.size)
    whole = sums.budget.remaining
    for share in _STEP_SHARES:
        gradient, hessian = sums.along(directions, change, residuals, share * whole)
        low = np.where(is_factor, -1, change - _LONGEST_STEP)
        high = np.where(is_factor, _MOST_FACTOR - 1, change + _LONGEST_STEP)
        dispersion = ROWS_A_SESSION * labels.dispersion
        change = _step(change, gradient, hessian, dispersion, spreads, (low, high))

    return Correction(
        factors=1 + change[layout.terms],
        towers=float(1 + change[layout.towers]),
        unknown={number: float(change[place]) for number, place in layout.unknown.items()},
        shift=float(change[layout.shift]),
    )


@dataclass(frozen=True)
class _Layout:
    """Places among the directions: the terms', the towers', the unknown ids', and the shift's.

    Attributes:
        unknown: by the number of each id column.
    """

    terms: np.ndarray
    towers: int
    unknown: dict[int, int]
    shift: int

    @classmethod
    def of(cls, head: Head) -> "_Layout":
        terms = np.arange(len(head.columns) + len(head.crosses)) % _MOST_DIRECTIONS
        towers = int(terms.max()) + 1
        # Where a table knows no id, all are unknown, and the shift covers that.
        ids = [n for n, table in enumerate(head.columns) if table.modulus and table.keys.size]
        unknown = {column: towers + 1 + n % _MOST_DIRECTIONS for n, column in enumerate(ids)}
        return cls(terms, towers, unknown, max(unknown.values(), default=towers) + 1)

    @property
    def size(self) -> int:
        return self.shift + 1


def _step(
    change: np.ndarray,
    gradient: Noisy,
    hessian: Noisy,
    dispersion: float,
    spreads: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
) -> np.ndarray:
    """The most likely change within the bounds, under normal priors around no change.

    Along an eigenvector of the Hessian with the eigenvalue λ, Newton's step measures the best
    change with the variance dispersion / λ + noise² / λ². A direction or an eigenvalue that the
    Hessian's own noise could explain measures nothing.
    """
    is_seen = hessian.value.diagonal() > 3 * hessian.stddev
    symmetric = (hessian.value + hessian.value.T) / 2 * np.outer(is_seen, is_seen)
    values, vectors = np.linalg.eigh(symmetric)
    is_clear = values > hessian.stddev * (math.sqrt(2 * is_seen.sum()) + 2) + 1e-6
    values = values[is_clear]
    vectors = vectors[:, is_clear].T
    measured = vectors @ change + vectors @ gradient.value / values
    errors = np.sqrt(dispersion / values + (gradient.stddev / values) ** 2)
    design = np.vstack([vectors / errors[:, None], np.diag(1 / spreads)])
    targets = np.append(measured / errors, np.zeros(change.size))
    return np.clip(optimize.lsq_linear(design, targets, bounds, method="bvls").x, *bounds)
