"""From columns to features: a column's cells, its bases, and the features that are worth a weight.

Everything here follows from public columns and from released sums.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dpads.data.column import Column
from dpads.data.tally import Tally
from dpads.linear.model import MOST_EDGES, ColumnTable, Parts

_PUBLIC_PIECES = (1, 4, 16, 64)  # Of a number's curves, from coarse to fine.
_SENSITIVE_PIECES = (8, 32, 128, 512)
_POPULARITY_PIECES = 4
_LEAST_POPULARITY_VALUES = 64

_EVEN_EDGES = 4094  # Of a public number, between its least and its largest value.
_QUANTILES = 256

_USUAL_RANGE = (-7, 25)  # Of encoded numbers: -400 to 2.6e10 times the column's scale.
_FIRST_KNOTS = np.array([-90, *range(-32, 33), 90], float)
ZOOMS = 4  # Histograms of one sensitive number, at most.
_ZOOM_FACTOR = 32
# The least share of a sensitive number's cells that its rows are spread over: one unit's worth.
_MEASURED_SHARE = 1 / 32


def public_edges(tally: Tally) -> np.ndarray:
    """Even steps over a public number's range, and its quantiles, which no outlier can spread."""
    is_present = tally.values != 0
    values = tally.values[is_present]
    if values.size < 2:
        return _edges_at(_FIRST_KNOTS, np.zeros(_FIRST_KNOTS.size - 1))
    quantiles = Tally(values, tally.counts[is_present]).quantiles(_QUANTILES)
    even = np.linspace(values[0], values[-1], _EVEN_EDGES + 1, dtype=np.float32)[1:]
    return np.union1d(even, quantiles)


def sensitive_edges(
    histogram: Callable[[np.ndarray], np.ndarray], stddev: float, rows: float
) -> np.ndarray:
    """Edges that are dense where a sensitive number's values are, at whatever scale.

    A first histogram covers all encoded values. Each next one splits the bins that are crowded.

    Args:
        histogram: from knots to the noisy counts between them. It is called at most `ZOOMS` times.
        stddev: of those counts' noise.
    """
    knots = _FIRST_KNOTS
    counts = histogram(knots)
    mass = np.where(counts > 4 * stddev, counts, 0)
    for _ in range(ZOOMS - 1):
        is_crowded = mass > max(rows / 8, 8 * stddev)
        if not is_crowded.any():
            break
        pieces = np.where(is_crowded, _ZOOM_FACTOR, 1)
        parents = np.repeat(np.arange(mass.size), pieces)
        places = np.append(0, np.cumsum(1 / pieces[parents]))
        knots = np.interp(places, np.arange(knots.size), knots)
        counts = histogram(knots)
        clear = np.where(is_crowded[parents] & (counts > 4 * stddev), counts, 0)
        unplaced = np.maximum(mass - np.bincount(parents, clear), 0)
        mass = clear + (unplaced / pieces)[parents]
    return _edges_at(knots, _MEASURED_SHARE * mass / max(mass.sum(), rows))


def _edges_at(knots: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Even edges over the usual range, but with at least these shares between the knots."""
    usual = np.diff(np.interp(knots, _USUAL_RANGE, (0, 1)))
    below = np.cumsum([0, *np.maximum(usual, shares)])
    below /= below[-1]
    return np.interp(np.arange(1, MOST_EDGES + 1) / (MOST_EDGES + 1), below, knots)


def bases_of(
    column: Column, table: ColumnTable, counts: np.ndarray | None, by_count: bool
) -> list[sparse.csr_array]:
    """A column's bases, each [cells, features]: curves from coarse to fine, and then each cell.

    Args:
        counts: of a public column, the values in each cell.
        by_count: whether a public id gets a curve over how often it occurs.
    """
    cells = table.weights.size
    is_number = column.kind == "numeric"
    is_missing = (np.arange(cells) == 0) & is_number
    # An unknown id has no weight of its own, and a missing number has.
    exact = sparse.csr_array(sparse.eye(cells) if is_number else sparse.eye(cells, cells - 1, -1))
    if counts is None:
        pieces = _SENSITIVE_PIECES if is_number else ()
        return [*(_hats(np.linspace(0, 1, cells), is_missing, n) for n in pieces), exact]
    if is_number:
        counts = np.where(is_missing, 0, counts)
        ranks = (np.cumsum(counts) - counts / 2) / max(counts.sum(), 1)
        useful = [n for n in _PUBLIC_PIECES if n <= np.count_nonzero(counts)]
        return [*(_hats(ranks, is_missing, n) for n in useful), exact]
    if by_count and column.kind != "tokens" and cells + counts[0] > _LEAST_POPULARITY_VALUES:
        # Rare values cannot be learned one by one, but share what their rarity tells.
        popularity = np.log(np.maximum(counts, 1)) / math.log(counts.sum() + 1)
        popularity[0] = 0
        return [_hats(popularity, is_missing, _POPULARITY_PIECES), exact]
    return [exact]


def _hats(positions: np.ndarray, is_missing: np.ndarray, pieces: int) -> sparse.csr_array:
    """The weights of the two knots around each position in [0, 1]. Missing has its own knot."""
    left = np.where(is_missing, pieces + 1, np.minimum(positions * pieces, pieces - 1).astype(int))
    past = np.where(is_missing, 0, positions * pieces - left)
    knots = np.stack([left, left + 1], 1)
    values = np.stack([1 - past, past], 1)
    used = np.nonzero(values)
    return sparse.csr_array((values[used], (used[0], knots[used])), (positions.size, pieces + 2))


@dataclass(frozen=True, eq=False)
class Term:
    """A column, a cross, or the intercept, which is the cross of no columns.

    Attributes:
        column: its number among `Schema.features`; None for a cross.
        parts: of a cross.
        tables: of the column, or of each part.
        priors: for each basis, the expected size of a weight before any evidence.
    """

    column: int | None
    parts: Parts
    tables: Sequence[ColumnTable]
    public: bool
    bases: Sequence[sparse.csr_array]
    priors: np.ndarray

    @property
    def key(self) -> int | Parts:
        """What tells it from a head's other terms."""
        return self.parts if self.column is None else self.column

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a cross's cells."""
        return cross_shape(self.parts, self.tables)


def cross_shape(parts: Parts, tables: Sequence[ColumnTable]) -> tuple[int, ...]:
    views = (view for _, view in parts)
    return tuple(int(t.groups[view].max()) + 1 for t, view in zip(tables, views, strict=True))


@dataclass(frozen=True, eq=False)
class KeptTerm:
    """The features of a term that are frequent enough to be learned.

    Attributes:
        matrix: [cells, features].
        basis: the number of each feature's basis in the term.
        mass: the expected sum of each feature over the rows.
        size: the same, given that some row has it.
    """

    term: Term
    matrix: sparse.csr_array
    basis: np.ndarray
    mass: np.ndarray
    size: np.ndarray

    @classmethod
    def of(cls, term: Term, counts: Sequence[tuple[np.ndarray, float]], mu: float) -> "KeptTerm":
        """From each basis's counts by feature, with the deviation of their noise."""
        matrices = []
        facts = []
        for number, (basis, (seen, stddev)) in enumerate(zip(term.bases, counts, strict=True)):
            mass, size = _denoised(seen, stddev)
            is_frequent = (size > max(1.5, 1 / mu, stddev)) & (mass > size / 50)
            is_intercept = basis.shape == (1, 1)
            kept = np.flatnonzero(is_frequent | is_intercept)
            matrices.append(basis[:, kept])
            facts.append((np.full(kept.size, number), mass[kept], size[kept]))
        matrix = sparse.csr_array(sparse.hstack(matrices, format="csr"))
        return cls(term, matrix, *map(np.concatenate, zip(*facts, strict=True)))


def _denoised(counts: np.ndarray, stddev: float) -> tuple[np.ndarray, np.ndarray]:
    """E[n] and E[n²] / E[n] given each noisy count, under a prior that is fitted to them all."""
    if not stddev:
        return counts, counts
    # The true counts and the noisy ones that are considered, in deviations.
    truths = np.append(0, np.geomspace(0.1, 12, 16))
    grid = np.arange(-40, 81) / 8
    points = np.clip(np.round(counts / stddev * 8) + 40, 0, grid.size - 1).astype(int)
    histogram = np.bincount(points, minlength=grid.size)
    likelihood = np.exp(-((grid[:, None] - truths) ** 2) / 2)
    prior = np.ones(truths.size)
    for _ in range(60):  # Expectation-maximization.
        prior = prior * (likelihood.T @ (histogram / (likelihood @ prior))) + 0.05
    total, first, second = (likelihood @ (prior * truths**power) for power in range(3))
    is_clear = counts > 6 * stddev
    mass = np.where(is_clear, counts, (first / total)[points] * stddev)
    size = np.where(is_clear, counts, (second / first)[points] * stddev)
    return mass, size
