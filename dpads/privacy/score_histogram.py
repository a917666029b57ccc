"""Releases how labels are spread over a model's predictions: enough for AUC and reliability."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from dpads.privacy.randomness import GaussianBudget

LEAST_PROBABILITY = 1e-4  # In the log loss, whose terms it bounds.
_LARGEST_LOGIT = 16.0
_EDGE_ROUNDS = 3
_EDGE_CELLS = 32
# Shares of mu squared. The rest is parted between the labels' histogram and the AUC's own sum.
_EDGE_SHARE = 0.1
_POSITION_SHARE = 0.06
_LOSS_SHARE = 0.14
_HISTOGRAM_PART = 0.4
# The number of bins grows at these numbers of rows for each deviation of the noise.
_MORE_BINS = (500, 7000, 70_000)


@dataclass(frozen=True)
class Noisy:
    """Sums, and the deviation of the noise in each.

    Attributes:
        direction, shrinkage: a unit vector along which the noise is smaller, and by what share.
    """

    sums: np.ndarray
    stddev: float
    direction: np.ndarray | None = None
    shrinkage: float = 0.0

    def redrawn(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The sums with such noise once more, for a parametric bootstrap."""
        noise = rng.normal(0, self.stddev, (draws, *np.shape(self.sums)))
        if self.direction is not None:
            along = np.tensordot(noise, self.direction, self.direction.ndim)
            noise -= self.shrinkage * np.multiply.outer(along, self.direction)
        return self.sums + noise


@dataclass(frozen=True)
class ScoreHistogram:
    """Noisy sums over bins of the prediction, which hold about equally many rows.

    Attributes:
        edges: of the bins, from 0 to 1. Their number is a multiple of ten.
        labels: for each bin, the sum of the labels, and in a second row the sum of 1 - label.
        positions: for each bin, the sum of the predictions' places in it, from -1/2 to 1/2.
        loss: the sum of the log losses.
    """

    edges: np.ndarray
    labels: Noisy
    positions: Noisy | None = None
    loss: Noisy | None = None


def release_histogram(
    budget: GaussianBudget,
    labels: np.ndarray,
    predictions: np.ndarray,
    weights: np.ndarray,
    most_rows: float = 1,
    ranking_only: bool = False,
    factors: np.ndarray | None = None,
) -> ScoreHistogram:
    """Spends all of `budget`. The number of rows is public, and all else may differ for a unit.

    Args:
        labels, predictions, weights: from 0 to 1. A row whose label is NaN counts for nothing.
        most_rows: of one unit, each counted by its factor.
        ranking_only: leave out what AUC does not need.
        factors: public, and not negative. By default all are 1.
    """
    weights = np.where(np.isnan(labels), 0, _within_unit(weights))
    factors = np.ones(labels.size) if factors is None else factors
    weights = weights * factors
    labels = _within_unit(labels)
    predictions = _within_unit(predictions)

    def noisy(sums: np.ndarray, sensitivity: float, share: float) -> Noisy:
        bound = sensitivity * most_rows
        return Noisy(budget.release(sums, bound, share), budget.stddev(bound, share))

    signal = factors.sum() / budget.stddev(math.sqrt(2) * most_rows, 0.35)
    count = 10 << sum(signal > least for least in _MORE_BINS)
    logits = special.logit(predictions)
    edges = np.linspace(-_LARGEST_LOGIT, _LARGEST_LOGIT, _EDGE_CELLS + 1)
    for cells in [*[_EDGE_CELLS] * (_EDGE_ROUNDS - 1), count]:  # Each round zooms in on the rows.
        counts = np.bincount(_bins(logits, edges), weights, edges.size - 1)
        edges = _equalized(edges, noisy(counts, math.sqrt(2), _EDGE_SHARE / _EDGE_ROUNDS), cells)
    bins = _bins(logits, edges)
    bounds = np.array([0, *special.expit(edges[1:-1]), 1])

    positions = loss = None
    if not ranking_only:
        places = (predictions - bounds[bins]) / np.maximum(np.diff(bounds), 1e-300)[bins]
        sums = np.bincount(bins, weights * (places.clip(0, 1) - 0.5), count)
        positions = noisy(sums, 1, _POSITION_SHARE)
        total = np.array(weights @ log_losses(labels, predictions))
        loss = noisy(total, -math.log(LEAST_PROBABILITY), _LOSS_SHARE)
    # A row's two parts are not negative and add up to at most 1, so it moves them by at most √2.
    both = np.array([np.bincount(bins, weights * part, count) for part in (labels, 1 - labels)])
    rough = noisy(both, math.sqrt(2), _HISTOGRAM_PART * budget.remaining)
    # Noise in every bin adds up in the AUC, so the one sum that moves it is measured again. A row
    # adds to that sum a weighted mean of 0 and the direction's entries.
    direction = _auc_direction(rough.sums)
    width = max(direction.max(), 0) - min(direction.min(), 0)
    again = noisy(np.array((direction * both).sum()), width, budget.remaining)
    trust = rough.stddev**2 / (rough.stddev**2 + again.stddev**2)
    sums = rough.sums + trust * direction * (again.sums - (direction * rough.sums).sum())
    sharpened = Noisy(sums, rough.stddev, direction, 1 - math.sqrt(1 - trust))
    return ScoreHistogram(bounds, sharpened, positions, loss)


def binned_auc(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The AUC of `ScoreHistogram.labels`, and the size of its correction for pairs in one bin.

    Counting those as ties costs about four times as much with half the bins, so a third of the
    difference is added back (Richardson extrapolation). The sums may have a first axis of draws.
    """

    def with_ties(width: int) -> np.ndarray:
        merged = labels.reshape(*labels.shape[:-1], -1, width).sum(-1)
        up = merged[..., 0, :]
        down = merged[..., 1, :]
        above = (up * (down.cumsum(-1) - down / 2)).sum(-1)
        return above / np.maximum(up.sum(-1) * down.sum(-1), 1e-9)

    correction = (with_ties(1) - with_ties(2)) / 3
    return with_ties(1) + correction, np.abs(correction)


def _auc_direction(labels: np.ndarray) -> np.ndarray:
    """The AUC's gradient at these sums, as a unit vector."""
    steps = 1e-3 * np.eye(labels.size).reshape(-1, *labels.shape)
    gradient = binned_auc(labels + steps)[0] - binned_auc(labels - steps)[0]
    gradient = gradient if gradient.any() else np.ones(labels.size)
    return (gradient / np.linalg.norm(gradient)).reshape(labels.shape)


def log_losses(labels: np.ndarray | float, predictions: np.ndarray) -> np.ndarray:
    bounded = predictions.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    return -labels * np.log(bounded) - (1 - labels) * np.log1p(-bounded)


def _within_unit(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.asarray(values, float)).clip(0, 1)


def _bins(logits: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges[1:-1], logits, side="right")


def _equalized(edges: np.ndarray, counts: Noisy, cells: int) -> np.ndarray:
    """The edges of so many cells with equal counts, if rows lie evenly within the old ones."""
    mass = np.append(0, np.cumsum(np.maximum(counts.sums - counts.stddev / 2, 1e-6)))
    return np.interp(np.linspace(0, mass[-1], cells + 1), mass, edges)
