"""What a fit knows of each cell beside its weight: its share of the rows, and its standard error.

Both follow from the fit's public counts and noisy sums, so they cost no epsilon.
"""

import numpy as np

from dpads.data.schema import Schema
from dpads.linear.descent import State
from dpads.linear.features import KeptTerm, Term
from dpads.linear.model import Head, Support

_SWEEPS = 4
_CLEARLY_THERE = 0.8  # The chance that any row has the feature.


def supports(
    state: State, factors: np.ndarray | float, rows: float, start: Head | None, schema: Schema
) -> list[Support]:
    """For each term, that of the start plus the weights times their `factors`.

    Features are taken to err independently. As far as a ridge holds a feature back, its cells keep
    the start's errors.
    """
    features = state.point.features
    variances = features.by_term(factors**2 * state.variance)
    held = features.by_term(np.log(np.clip(1 - factors * state.pull, 1e-6, 1)))
    found = []
    for kept, variance, log in zip(features.terms, variances, held, strict=True):
        left = np.exp(kept.matrix @ log) * _earlier_errors(kept.term, start)
        errors = np.sqrt(kept.matrix.power(2) @ variance + left**2)
        counts, column = _counts(kept, rows), kept.term.column
        has_many = column is not None and schema.features[column].kind in ("tokens", "vector")
        found.append(Support(counts / (rows if has_many else counts.sum()), errors))
    return found


def _earlier_errors(term: Term, start: Head | None) -> np.ndarray | float:
    if term.column is not None:
        support = term.tables[0].support
        return support.errors if support else 0.0
    for cross in start.crosses if start else ():
        if cross.parts == term.parts and cross.support:
            return cross.support.errors[tuple(map(slice, term.shape))].ravel()
    return 0.0


def _counts(kept: KeptTerm, rows: float) -> np.ndarray:
    """Counts of the cells that give each feature its mass, by iterative scaling.

    Only a feature that is clearly there counts. The rows that those leave are one more feature.
    """
    counts = np.full(kept.matrix.shape[0], rows / kept.matrix.shape[0])
    by_basis = []
    for basis in np.unique(kept.basis):
        own = (kept.basis == basis) & (kept.mass > _CLEARLY_THERE * kept.size)
        matrix, mass = kept.matrix[:, own], kept.mass[own]
        by_basis.append((matrix, mass, np.maximum(1 - matrix.sum(1), 0)))
    for matrix, mass, rest in by_basis * (_SWEEPS if by_basis[1:] else 1):
        of_rest = max(rows - mass.sum(), 1e-6 * rows) / (rest @ counts + 1e-30)
        counts *= matrix @ (mass / (matrix.T @ counts + 1e-30)) + rest * of_rest
    return counts
