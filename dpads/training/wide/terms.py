"""The terms of a wide part, their features, and the noisy counts that decide which are kept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from dpads.privacy.statistics import GaussianBudget
from dpads.training.wide.rows import Residuals, Rows

# What is known of each feature. All of it follows from public columns and from releases.
FEATURE = np.dtype(
    [
        ("basis", int),  # Its number among the bases of all terms.
        ("public", bool),
        ("mass", float),  # The expected sum of the feature over the rows.
        ("size", float),  # The same, given that some row has it.
        ("cost", float),  # What a gain of 1 adds to a unit's mean squared norm.
        ("weight", float),
        ("estimate", float),  # The weight without shrinkage, from the rounds so far.
        ("precision", float),  # One over the variance of the noise in those rounds' gradient.
    ]
)
_LEAST_COUNT = 1.0  # Of a kept sensitive feature, in deviations of the counts' noise.
_FIRST_COUNT_SHARE = 0.3


@dataclass
class Term:
    """A column or a cross. Rows with the same cells share a *pattern*, which only saves time.

    Attributes:
        bases: [cells, features] each, and `priors` the expected size of each one's weights.
        patterns: [patterns, cells], what each pattern adds of each cell. It is raw data.
        pattern_of_row: raw data too.
        kept: [cells, kept features], of all bases together.
        design: [patterns, kept features].
        unit_squares: at user level, the squares of each user's summed features.
        span: where its kept features are among those of all terms.
    """

    public: bool
    bases: Sequence[sparse.csr_array]
    priors: np.ndarray
    patterns: sparse.csr_array
    pattern_of_row: np.ndarray
    kept: sparse.csr_array = field(init=False)
    design: sparse.csr_array = field(init=False)
    unit_squares: sparse.csr_array = field(init=False)
    span: slice = field(init=False)

    @classmethod
    def of_cells(
        cls,
        cells: np.ndarray,
        present: np.ndarray | None,
        public: bool,
        bases: Sequence[sparse.csr_array],
        priors: np.ndarray,
    ) -> "Term":
        """From each row's [width] cells and, for a token list, which of them are `present`."""
        size, pattern_of_row = bases[0].shape[0], np.zeros(len(cells), np.int64)
        marked = cells if present is None else np.where(present, cells, size)[:, present.any(0)]
        for slot in marked.T:
            pattern_of_row = pd.factorize(pattern_of_row * (size + 1) + slot)[0]
        example = np.zeros(pattern_of_row.max() + 1, int)
        example[pattern_of_row] = np.arange(len(cells))
        used = np.ones((example.size, 1), bool) if present is None else present[example]
        patterns, slots = np.nonzero(used)
        values = 1 / np.sqrt(used.sum(1)[patterns])
        matrix = sparse.csr_array(
            (values, (patterns, cells[example][patterns, slots])), (example.size, size)
        )
        return cls(
            public, bases, priors, matrix, pattern_of_row.astype(np.min_scalar_type(example.size))
        )

    def rows_by_pattern(self, counted: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(self.pattern_of_row, counted, self.patterns.shape[0]).astype(float)


class Features:
    """The kept features of all terms so far.

    Attributes:
        known: a `FEATURE` record for each.
        priors, scales: for each basis, the expected size of a weight before and after evidence.
    """

    def __init__(self, residuals: Residuals, budget: GaussianBudget) -> None:
        self._residuals, self._rows, self._budget = residuals, residuals.rows, budget
        self.terms: list[Term] = []
        self.known: np.ndarray = np.zeros(0, FEATURE)
        self.priors = self.scales = np.zeros(0)

    def add(self, terms: Sequence[Term], share: float) -> None:
        """Keeps the features that are frequent enough to learn. Public terms spend no `share`."""
        hidden = [_bounded_counts(t, b, self._rows) for t in terms if not t.public for b in t.bases]
        noisy = iter(self._release_counts(hidden, share) if hidden else ())
        for term in terms:
            if term.public:
                by_cell = term.patterns.T @ term.rows_by_pattern() * (1 - self._rows.masked_rate)
                self._keep(term, [(basis.T @ by_cell, 0.0) for basis in term.bases])
            else:
                self._keep(term, [next(noisy) for _ in term.bases])

    def _release_counts(
        self, counts: list[np.ndarray], share: float
    ) -> list[tuple[np.ndarray, float]]:
        """Noisy counts with their deviations. A second release goes where the first is unclear."""
        # A row leaves features of norm at most 1 and joins others, and none is negative.
        budget, sensitivity = self._budget, math.sqrt(2) * self._rows.most_rows

        def release(shares: np.ndarray) -> list[np.ndarray]:
            return [budget.release(c, sensitivity, s) for c, s in zip(counts, shares, strict=True)]

        even = np.full(len(counts), _FIRST_COUNT_SHARE * share / len(counts))
        first, clear = release(even), 8 * budget.stddev(sensitivity, even[0])
        unclear = [1 - each[each > clear].sum() / self._rows.expected_count for each in first]
        needs = np.clip(unclear, 0.03, 1)
        uneven = (1 - _FIRST_COUNT_SHARE) * share * needs / needs.sum()
        return [
            ((a * one + b * other) / (a + b), budget.stddev(sensitivity, a + b))
            for a, one, b, other in zip(even, first, uneven, release(uneven), strict=True)
        ]

    def _keep(self, term: Term, counts: Sequence[tuple[np.ndarray, float]]) -> None:
        parts, columns = [], []
        for number, (basis, (seen, stddev)) in enumerate(zip(term.bases, counts, strict=True)):
            mass, size = _denoised(seen, stddev)
            least = max(1.5, 1 / self._budget.mu, _LEAST_COUNT * stddev)
            is_intercept = basis.shape == (1, 1)
            kept = np.flatnonzero(((size > least) & (mass > size / 50)) | is_intercept)
            part = np.zeros(kept.size, FEATURE)
            part["basis"], part["public"] = self.priors.size + number, term.public
            part["mass"], part["size"] = mass[kept], size[kept]
            parts.append(part)
            columns.append(basis[:, kept])
        own = np.concatenate(parts)
        term.kept = sparse.csr_array(sparse.hstack(columns, format="csr"))
        term.design = term.patterns @ term.kept
        term.span = slice(self.known.size, self.known.size + own.size)
        own["cost"] = self._costs(term, own["mass"])
        self.known = np.concatenate([self.known, own])
        self.priors, self.scales = (np.append(x, term.priors) for x in (self.priors, self.scales))
        self.terms.append(term)

    def _costs(self, term: Term, mass: np.ndarray) -> np.ndarray:
        """Exact for a public term; else an estimate that takes a user's rows to be alike."""
        rows, units = self._rows, self._rows.unit_sizes.size
        if rows.units is not None:
            entries = np.ones(len(rows)), (rows.units, term.pattern_of_row)
            visits = sparse.csr_array(entries, (units, term.patterns.shape[0]))
            term.unit_squares = (visits @ term.design).power(2)
        if not term.public:
            alike = (rows.unit_sizes**2).sum() / rows.expected_count
            return mass / units * alike * self._residuals.sensitive_cost
        if rows.units is not None:
            return term.unit_squares.sum(0) / units
        return term.design.power(2).T @ term.rows_by_pattern() / units


def _bounded_counts(term: Term, basis: sparse.csr_array, rows: Rows) -> np.ndarray:
    """The sum of the rows' features, each row's clipped to norm 1. A repeated token exceeds it."""
    features = term.patterns @ basis
    norms = np.sqrt(features.power(2).sum(1))
    return features.T @ (term.rows_by_pattern(rows.counted) / np.maximum(norms, 1))


def _denoised(counts: np.ndarray, stddev: float) -> tuple[np.ndarray, np.ndarray]:
    """E[n] and E[n²] / E[n] given each noisy count, under a prior that is fitted to them all."""
    if not stddev:
        return counts, counts
    truths, grid = np.append(0, np.geomspace(0.1, 12, 16)), np.arange(-40, 81) / 8  # In deviations.
    points = np.clip(np.round(counts / stddev * 8) + 40, 0, grid.size - 1).astype(int)
    histogram = np.bincount(points, minlength=grid.size)
    likelihood, prior = np.exp(-((grid[:, None] - truths) ** 2) / 2), np.ones(truths.size)
    for _ in range(60):  # Expectation-maximization.
        prior = prior * (likelihood.T @ (histogram / (likelihood @ prior))) + 0.05
    total, first, second = (likelihood @ (prior * truths**power) for power in range(3))
    mass, size = (first / total)[points] * stddev, (second / first)[points] * stddev
    is_clear = counts > 6 * stddev
    return np.where(is_clear, counts, mass), np.where(is_clear, counts, size)
