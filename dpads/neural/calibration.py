"""A slope and a shift for a trained model's logits, from two noisy sums for each label.

The first is a histogram of the logits. The second sums the residuals against two probes, and would
be zero for a calibrated model. `dpads.linear.calibration.most_likely` finds the change that
explains them. DP-SGD takes the sums in steps of its own. Randomized response has no delta to spend,
and takes them with Laplace noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import ndimage, sparse, special

from dpads.data.table import Table
from dpads.linear.by_row import Residuals, probabilities
from dpads.linear.calibration import Bins, Expected, most_likely
from dpads.linear.model import log_exposures
from dpads.linear.sums import Noisy, probes
from dpads.neural.batches import Batch
from dpads.neural.graph_cache import GraphCache
from dpads.privacy.accounting.events import LaplaceSums
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from dpads.runs.scorer import BATCH_ROWS

_CHANGE = Expected(shift=1.0, factor=1.0, spread=0.25)
_LEAST_SLOPE = 0.05
_KNOTS = np.arange(-32, 33) * _CHANGE.width
_EXPOSURE_KNOTS = np.arange(-8.0, 9.0)
_HISTOGRAM_SHARE = 0.25
_GRID = 2**16  # Steps to a unit, in a sum with Laplace noise.


class Scored(NamedTuple):
    """By row and label: the logit without its exposure, that, the label's share, and its count.

    Attributes:
        information: as in `Errors`.
    """

    logits: np.ndarray
    exposures: np.ndarray
    shares: np.ndarray
    counted: np.ndarray
    information: np.ndarray | float = 1.0

    @classmethod
    def of(cls, rows: Table, graphs: GraphCache, sensitive: bool) -> "Scored":
        """Each row's values depend on that row alone, and are finite."""
        logits = graphs.logits(rows.public, rows.sensitive, sensitive).numpy().astype(float)
        exposures = log_exposures(rows, graphs.schema, sensitive)
        logits = np.clip(np.nan_to_num(logits.reshape(exposures.shape) - exposures), -1e3, 1e3)
        targets = graphs.objective.targets(rows.require_labels(), rows.weights)
        shares, counted = (each.numpy().astype(float) for each in targets)
        if not graphs.schema.inexact_labels:
            return cls(logits, exposures, shares, counted)
        errors, p = graphs.objective.errors(rows.arrived), probabilities(logits + exposures)
        return cls(logits, exposures, errors.posterior(shares, p), counted, errors.information(p))


class Query(NamedTuple):
    """A vector for each row, which is its weight times one within these bounds.

    Attributes:
        norm: the largest L2 norm.
        change: the most that the row's labels can change it, in L1 norm.
    """

    vectors: Callable[[Scored], Any]
    norm: float
    change: float


class Measure(Protocol):
    """Noisy sums over a log. `histogram` and `residuals` may each be called once."""

    def histogram(self, query: Query) -> Noisy: ...

    def residuals(self, query: Query) -> Noisy: ...


def calibrate(measure: Measure, graphs: GraphCache, steepest: float) -> None:
    """Corrects the model's weights. If its logits cannot be scaled, they are only shifted.

    Args:
        steepest: the largest slope. Rows that a model has learned by heart speak for a steep one.
    """
    labels = graphs.schema.labels
    rests = _EXPOSURE_KNOTS if any(label.exposure for label in labels) else np.zeros(1)
    histogram = measure.histogram(_histogram(rests, len(labels)))
    grids = histogram.value.reshape(len(labels), rests.size, _KNOTS.size)
    bins = [_bins(grid, histogram.stddev, rests) for grid in grids]
    centres = np.array([centre for centre, _ in bins])
    residuals = [Residuals.around(own.base) for _, own in bins]
    probed = measure.residuals(_residuals(centres, residuals))

    spread = _CHANGE.spread if graphs.bias.can_scale() else 0.0
    expected = replace(_CHANGE, spread=spread, most=steepest)
    changes = []
    for sums, (_, own), weights in zip(probed.value.reshape(-1, 2), bins, residuals, strict=True):
        changes.append(most_likely(Noisy(sums, probed.stddev), own, weights, expected, 1.0))
    shifts, slopes = np.transpose(changes)
    slopes = np.maximum(slopes, _LEAST_SLOPE)
    graphs.bias.scale(slopes)
    graphs.bias.shift(shifts + (1 - slopes) * centres)


def _histogram(rests: np.ndarray, heads: int) -> Query:
    """A row is shared between the two knots around its logit, at its rounded exposure."""

    def vectors(rows: Scored) -> sparse.csr_array:
        places = np.interp(rows.logits, _KNOTS, np.arange(_KNOTS.size))
        left = np.minimum(places.astype(int), _KNOTS.size - 2)
        past = places - left
        rest = np.clip(np.round(rows.exposures - rests[0]), 0, rests.size - 1).astype(int)
        first = (np.arange(heads) * rests.size + rest) * _KNOTS.size + left
        columns = np.hstack([first, first + 1])
        counted = rows.counted * rows.information
        values = np.hstack([counted * (1 - past), counted * past])
        starts = np.arange(len(columns) + 1) * 2 * heads
        shape = (len(columns), heads * rests.size * _KNOTS.size)
        return sparse.csr_array((values.ravel(), columns.ravel(), starts), shape)

    return Query(vectors, math.sqrt(heads), heads)


def _bins(grid: np.ndarray, stddev: float, rests: np.ndarray) -> tuple[float, Bins]:
    """The centre of the logits, and the bins that stand out of the noise, with their neighbours."""
    is_clear = grid > stddev * math.sqrt(2 * math.log(100 * grid.size))
    counts = np.where(ndimage.binary_dilation(is_clear), np.maximum(grid, 0), 0).ravel()
    rest, logit = (each.ravel() for each in np.meshgrid(rests, _KNOTS, indexing="ij"))
    if not counts.any():  # Then no change explains anything, and none is made.
        return 0.0, Bins(0.0, rest, logit, counts)
    p = probabilities(logit + rest)
    base = float(special.logit(np.average(p, weights=counts)))
    centre = float(np.average(logit, weights=counts * p * (1 - p)))
    return centre, Bins(base, centre + rest - base, logit - centre, counts)


def _residuals(centres: np.ndarray, residuals: list[Residuals]) -> Query:
    """A residual lies in an interval of length 1 around 0. One probe is 1, the other within ±½."""

    def vectors(rows: Scored) -> np.ndarray:
        columns = []
        for head, (centre, own) in enumerate(zip(centres, residuals, strict=True)):
            logits, exposures, shares, counted = (each[:, head] for each in rows[:4])
            p = probabilities(logits + exposures)
            weighted = counted * own.weights(p) * (shares - p)
            columns.extend(weighted * probes(logits - centre, _CHANGE.width))
        return np.stack(columns, 1)

    norm = math.sqrt(1.25 * sum(own.largest**2 for own in residuals))
    return Query(vectors, norm, 1.5 * len(residuals))


@dataclass(frozen=True)
class InSgdSteps:
    """Takes the sums in the plan's `sloping` steps, which are sampled and noised like any other.

    Attributes:
        sample: gives a step's batch.
        most_rows: a unit's sum is clipped to the longest that so many rows can have.
        growth: the rows' total weight over what is left of it if no unit has more than that.
    """

    graphs: GraphCache
    plan: SgdPlan
    key: Key
    sample: Callable[[int], Batch]
    most_rows: int
    growth: float = 1.0

    def histogram(self, query: Query) -> Noisy:
        """A heavy user's rows do not cancel here. They are cut down, and the total is put back."""
        most = query.change * self.most_rows

        def capped(by_unit: Any) -> Any:
            return by_unit * (most / np.maximum(by_unit.sum(1), most))[:, None]

        value, stddev = self._sum(query, self.plan.sloping[: self._histogram_steps], capped)
        return Noisy(self.growth * value, self.growth * stddev)

    def residuals(self, query: Query) -> Noisy:
        return self._sum(query, self.plan.sloping[self._histogram_steps :], lambda sums: sums)

    @property
    def _histogram_steps(self) -> int:
        return math.ceil(len(self.plan.sloping) * _HISTOGRAM_SHARE)

    def _sum(self, query: Query, steps: range, adjust: Callable[[Any], Any]) -> Noisy:
        """Scaled to the whole log."""
        bound = query.norm * self.most_rows
        total: Any = 0.0
        for step in steps:
            batch = self.sample(step)
            vectors = query.vectors(Scored.of(batch.table(), self.graphs, sensitive=True))
            total += self.plan.noisy_sum(self.key, step, adjust(batch.by_unit(vectors)), bound)
        visits = len(steps) * self.plan.event.sampling_rate
        stddev = self.plan.event.noise_multiplier * bound * math.sqrt(len(steps))
        return Noisy(total / visits, stddev / visits)


@dataclass(frozen=True)
class WithLaplaceNoise:
    """Takes the sums over all rows, for a model that reads the public columns alone.

    Attributes:
        rows: with public weights of at most 1, if any.
        most_rows: of one unit.
        counts_are_public: every row has its label, and counts by its weight whatever that is.
    """

    graphs: GraphCache
    event: LaplaceSums
    key: Key
    rows: Table
    most_rows: int
    counts_are_public: bool

    def histogram(self, query: Query) -> Noisy:
        if self.counts_are_public:
            return Noisy(self._whole_sum(query) / _GRID, 0.0)
        return self._noisy_sum(query, "histogram", _HISTOGRAM_SHARE)

    def residuals(self, query: Query) -> Noisy:
        share = 1.0 if self.counts_are_public else 1 - _HISTOGRAM_SHARE
        return self._noisy_sum(query, "residuals", share)

    def _noisy_sum(self, query: Query, purpose: str, share: float) -> Noisy:
        total = self._whole_sum(query)
        # Rounding can add a step to the change in each of a label's two coordinates.
        change = query.change * _GRID + 2 * len(self.graphs.schema.labels)
        scale = self.most_rows * change / (share * self.event.epsilon)
        noisy = total + self.key.derive(purpose).whole_laplace(total.size, scale)
        return Noisy(noisy / _GRID, math.sqrt(2) * scale / _GRID)

    def _whole_sum(self, query: Query) -> np.ndarray:
        """In steps of the grid. Each row is rounded by itself, so the sum is exact."""
        total: Any = 0.0
        for block in self.rows.blocks(BATCH_ROWS):
            vectors = query.vectors(Scored.of(block, self.graphs, sensitive=False))
            total += np.rint(vectors * _GRID).sum(0)
        return total
