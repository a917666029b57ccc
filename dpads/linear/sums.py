"""Every sum that the linear fit takes over the rows, with its sensitivity.

Raw rows exist only inside a query. A query on a `Shard` goes straight to `GaussianBudget.release`,
which adds the noise. A query on a `PublicShard` cannot reach a label or a sensitive column, and is
exact. Neighbouring logs share their public shards, and differ in the rest of one unit's rows.

For a row with the label y and the prediction p, both from 0 to 1, that counts for c from 0 to 1:

    residual  r = c w(p) (y - p)      which lies in [-a, 1 - a]
    curvature h = c w(p) p (1 - p)    which lies in [0, a (1 - a)]
    w(p) = min((1 - a) / (1 - p), a / p)

c is at most the row's public weight u, and so a row moves a sum by at most u times the stated
sensitivity. `Sums.by_time` relies on that.

Below, k is the most that a unit's rows weigh together. It is 1 here, where a unit is a row.
`user_sums` has what differs for users. docs/privacy.md has the arguments in full.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse, special

from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard, Shards
from dpads.data.table import Table
from dpads.linear.design import AnyShard, Design
from dpads.linear.features import Features, KeptTerm, Tally, Term, cross_shape
from dpads.linear.model import ColumnTable, Fitted, Head, Parts, log_exposures
from dpads.linear.targets import targets_of
from dpads.linear.timeline import PERIODS, Timeline
from dpads.privacy.randomness import GaussianBudget

T = TypeVar("T")
Logits = Callable[[Table], np.ndarray]  # For each row, from that row alone.
# Each row's logit less a constant, as the part that calibration scales and the part that it keeps.
Split = Callable[[Shard], tuple[np.ndarray, np.ndarray]]
# For each row, some signed numbers that a check fits factors to.
Directions = Callable[[Table], np.ndarray]

LARGEST_LOGIT = 15
_DIRECTIONS_NORM = 2.0


@dataclass(frozen=True)
class Residuals:
    """The weight w(p) that keeps a residual in [-a, 1 - a].

    It does not depend on the label. So a residual has the mean zero where the prediction is right,
    which a clipped one would not, and the fitted probabilities are not overconfident.

    Attributes:
        bounded: if false, as without privacy, the weight is 1.
    """

    a: float
    bounded: bool = True

    @classmethod
    def around(cls, base_logit: float, bounded: bool = True) -> "Residuals":
        """With rare positives the interval is lopsided: their residuals are the large ones."""
        return cls(1 / (1 + math.exp(-base_logit / 2)), bounded)

    def weights(self, p: np.ndarray) -> np.ndarray:
        if not self.bounded:
            return np.ones_like(p)
        return np.minimum((1 - self.a) / (1 - p), self.a / p)

    @property
    def largest(self) -> float:
        return max(self.a, 1 - self.a)

    @property
    def most_curvature(self) -> float:
        return self.a * (1 - self.a)

    @property
    def sensitive_room(self) -> float:
        """The largest squared norm of a single row's sensitive features."""
        return min(1 / (2 * self.largest**2), 1.0)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-np.clip(logits, -LARGEST_LOGIT, LARGEST_LOGIT)))


@dataclass(frozen=True, eq=False)
class Point:
    """A model on the way: logit = constant + exposure + the start's logit + features · weights."""

    features: Features
    weights: np.ndarray
    constant: float
    residuals: Residuals


@dataclass(frozen=True, eq=False)
class Gains:
    """Each feature's gain, with the clip that bounds a unit's part of a sum under them.

    Attributes:
        scale: multiplies a user's gradient before its clip.
    """

    features: Features
    values: np.ndarray
    residuals: Residuals
    scale: float = 1.0


@dataclass(frozen=True)
class Chance:
    """The deviation of a cell's summed residuals, by how much its rows count."""

    variance: float
    noise: float

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        return np.sqrt(self.variance * counts + self.noise**2)

    @property
    def steepest(self) -> float:
        """Its slope in an empty cell. Without noise nothing needs that bound."""
        return self.variance / (2 * self.noise) if self.noise else 0.0


class Noisy(NamedTuple):
    value: np.ndarray
    stddev: float


class ByTime(NamedTuple):
    """A log's sums in three parts: see `Sums.by_time`."""

    earlier: "Sums"
    latest: "Sums"
    recent: "Sums"


class Sums:
    """The sums for one label. Each `share` is of `budget`.

    Args:
        head: the label's number.
        towers: what trained towers add to that label's logit.

    Attributes:
        rows, units: their numbers.
        weight, square_weight: the sum of the rows' public weights in a gradient, and of their
            squares. Any other sum is scaled to that weight once it has its noise.
        start: the model that the sums' logits are added to, if there is one.
    """

    def __init__(
        self,
        shards: Shards,
        budget: GaussianBudget,
        schema: Schema,
        head: int,
        towers: Logits | None = None,
    ) -> None:
        self._shards = shards
        self.budget = budget
        self.schema = schema
        self.label = schema.labels[head]
        self._design = Design(schema)
        self.towers = towers
        self.start: Fitted | None = None
        self.rows = self._exact(len)
        self.units = self._exact(lambda shard: int(shard.owners[-1]) + 1)
        self.weight = float(self._exact(lambda shard: self._gradient_weights(shard).sum()))
        self.square_weight = float(
            self._exact(lambda s: np.square(self._gradient_weights(s)).sum())
        )
        self._growth = self._growth_needed()

    @property
    def most_weight(self) -> float:
        """k."""
        if self.units < self.rows:
            raise RuntimeError("These sums bound a row, and a unit has several.")
        return 1.0

    def stddev(self, of_a_row: float, share: float) -> float:
        """Of the noise in a sum that one row can move by so much."""
        return self._growth * self.budget.stddev(of_a_row * self.most_weight, share)

    def balanced(self) -> Self:
        """The same sums, with weights under which a mean is that of the rows."""
        return self

    def after(self, start: Fitted | None) -> Self:
        """The sums of what this model leaves unexplained, on the same budget."""
        other = copy.copy(self)
        other.start = start
        return other

    def take(self, share: float) -> Self:
        """The same sums, with `share` as a budget of their own."""
        other = copy.copy(self)
        other.budget = self.budget.take(share)
        return other

    def by_time(self, timeline: Timeline, earlier: float, latest: float) -> ByTime:
        """Spends the rest of the budget on the earlier rows, the latest, and then all by recency.

        A row is among the earlier ones or the latest, by its public time. With the weight u in the
        last part, it pays u² of that part's share. So each row pays

            earlier + u² recent = 1    with u² ≤ (1 - earlier) / recent, or
            latest + recent = 1.

        Args:
            earlier, latest: the first two parts' shares of the rest.
        """
        recent = 1 - latest
        ceiling = math.sqrt(min((1 - earlier) / recent, 1))
        budgets = self._parts([earlier, latest, recent])
        head = self.schema.labels.index(self.label)

        def part(number: int, weigh: Callable[[PublicShard], np.ndarray]) -> Sums:
            shards = self._shards.weighted(weigh)
            return type(self)(shards, budgets[number], self.schema, head, self.towers)

        def by_recency(shard: PublicShard) -> np.ndarray:
            return timeline.weights(shard) * np.where(timeline.is_latest(shard), 1, ceiling)

        return ByTime(
            part(0, lambda shard: 1.0 * ~timeline.is_latest(shard)),
            part(1, lambda shard: 1.0 * timeline.is_latest(shard)),
            part(2, by_recency),
        )

    def _parts(self, shares: Sequence[float]) -> list[GaussianBudget]:
        return self.budget.in_parallel(self.budget.remaining, shares)

    def _weights(self, shard: PublicShard) -> np.ndarray:
        """Each row's u."""
        return shard.weights

    def _gradient_weights(self, shard: PublicShard) -> np.ndarray:
        return shard.weights

    def _growth_needed(self) -> float:
        return self.weight / self._exact(lambda shard: self._weights(shard).sum())

    def _exact(self, query: Callable[[PublicShard], T]) -> T:
        return self._shards.sum(lambda shard: query(shard.public))

    def _released(
        self, query: Callable[[Shard], np.ndarray], sensitivity: float, share: float
    ) -> Noisy:
        noisy = self.budget.release(self._shards.sum(query), sensitivity, share)
        return Noisy(noisy, self.budget.stddev(sensitivity, share))

    def _noisy(
        self, query: Callable[[Shard], np.ndarray], sensitivity: float, share: float
    ) -> Noisy:
        value, stddev = self._released(query, sensitivity, share)
        return Noisy(self._growth * value, self._growth * stddev)

    # Exact sums, of public columns

    def timeline(self) -> Timeline | None:
        """None unless a public time tells the latest rows from the others."""
        return Timeline.of(self._exact(Timeline.tally))

    def public_values(self, column: int) -> Tally:
        return self._exact(lambda shard: Tally.of(self._design.slots(shard, column)))

    def public_cell_counts(self, column: int, table: ColumnTable) -> np.ndarray:
        def query(shard: PublicShard) -> np.ndarray:
            cells = table.cells(self._design.slots(shard, column))
            return np.bincount(cells.ravel(), minlength=table.weights.size)

        return self._exact(query)

    def public_feature_counts(self, term: Term) -> list[np.ndarray]:
        """For each basis, the sum of the rows' features times their public weights."""

        def query(shard: PublicShard) -> np.ndarray:
            patterns = self._design.patterns(shard, term)
            return patterns.cells.T @ patterns.rows_by_pattern(self._gradient_weights(shard))

        by_cell = self._exact(query)
        return [basis.T @ by_cell for basis in term.bases]

    def public_costs(self, kept: KeptTerm) -> np.ndarray:
        """For each feature, its mean square in a row."""

        def query(shard: PublicShard) -> np.ndarray:
            counts = self._design.patterns(shard, kept.term).rows_by_pattern(np.ones(len(shard)))
            return self._design.matrix(shard, kept).power(2).T @ counts

        return self._exact(query) / self.rows

    def public_exposures(self) -> float:
        """Like `exposures`, of a public column."""
        return self._growth * self._exact(lambda s: self._weights(s) @ self._public_exposures(s))

    def public_mean_prediction(self, point: Point, shift: float) -> float:
        """The weighted mean of p, with `shift` in place of all that is sensitive in the logit."""
        features = point.features

        def query(shard: PublicShard) -> float:
            logits = point.constant + shift + self._public_exposures(shard)
            for kept, own in zip(features.terms, features.by_term(point.weights), strict=True):
                if kept.term.public:
                    by_pattern = self._design.matrix(shard, kept) @ own
                    logits += by_pattern[self._design.patterns(shard, kept.term).of_row]
            return self._weights(shard) @ special.expit(logits)

        return self._growth * self._exact(query) / self.weight

    def repeats(self, kept: KeptTerm) -> np.ndarray:
        """For each feature, how much larger its gradient's square is for being summed by unit."""
        return np.ones(kept.mass.size)

    # Noisy sums, of labels and sensitive columns

    def total(self, of_label: Callable[[np.ndarray], np.ndarray], share: float) -> Noisy:
        """The sum of c f(y), where f lies in [0, 1]. Sensitivity: k."""

        def query(shard: Shard) -> np.ndarray:
            target = self._target(shard)
            return target.counted @ np.clip(of_label(target.labels), 0, 1)

        return self._noisy(query, self.most_weight, share)

    def by_period(self, timeline: Timeline, residuals: Residuals, share: float) -> Noisy:
        """For each period, the sums of r and of h at the start's logit.

        Sensitivity: √(1 + a² (1 - a)²) k, since a row stays in its period.
        """

        def query(shard: Shard) -> np.ndarray:
            logits = self._target(shard).fixed_logits
            periods = timeline.periods(shard.public)
            by_row = (
                each(shard, residuals, logits) for each in (self._residuals, self._curvatures)
            )
            return np.stack([np.bincount(periods, each, PERIODS) for each in by_row])

        return self._noisy(query, math.hypot(1, residuals.most_curvature) * self.most_weight, share)

    def squared_errors(self, rate: float, share: float) -> Noisy:
        """The sum of (c (y - rate))². Sensitivity: k max(rate, 1 - rate)²."""

        def query(shard: Shard) -> np.ndarray:
            target = self._target(shard)
            return np.square(target.counted * (target.labels - rate)).sum()

        return self._noisy(query, self.most_weight * max(rate, 1 - rate) ** 2, share)

    def exposures(self, share: float) -> Noisy:
        """The sum of u times the exposure's logarithm, clipped to ±15. Sensitivity: 30 k."""

        def query(shard: Shard) -> np.ndarray:
            clipped = np.clip(self._target(shard).exposures, -LARGEST_LOGIT, LARGEST_LOGIT)
            return self._weights(shard.public) @ clipped

        return self._noisy(query, 2 * LARGEST_LOGIT * self.most_weight, share)

    def sensitive_mean(self, point: Point, share: float) -> float:
        """The weighted mean of what the sensitive features add to a row's logit.

        That is scaled to [0, 1] by the least and the largest weights of cells. Sensitivity: k.
        """
        features = point.features
        weights = point.weights * ~features.public
        by_term = zip(features.terms, features.by_term(weights), strict=True)
        by_cell = [kept.matrix @ own for kept, own in by_term]
        least = sum(own.min() for own in by_cell)
        width = sum(own.max() for own in by_cell) - least

        def query(shard: Shard) -> np.ndarray:
            added = self._design.logits(shard, features, weights)
            scaled = np.clip((added - least) / max(width, 1e-9), 0, 1)
            return self._weights(shard.public) @ scaled

        mean = self._noisy(query, self.most_weight, share).value / self.weight
        return least + width * float(np.clip(mean, 0, 1))

    def histogram(self, column: int, knots: np.ndarray, share: float) -> Noisy:
        """The sum of c between each two knots of a number.

        Sensitivity: √2 k, since a row leaves one bin and joins another.
        """

        def query(shard: Shard) -> np.ndarray:
            slots = self._design.slots(shard, column)[:, 0]
            bins = np.searchsorted(knots[1:-1], slots, "right")
            return np.bincount(bins, self._target(shard).counted * (slots != 0), knots.size - 1)

        return self._noisy(query, math.sqrt(2) * self.most_weight, share)

    def feature_counts(self, term: Term, basis: sparse.csr_array, share: float) -> Noisy:
        """The sum of c times a row's features in one basis, which are clipped to the norm 1.

        Sensitivity: √2 k, since a row leaves one such vector and joins another, and none is
        negative. Only a repeated token needs the clip.
        """

        def query(shard: Shard) -> np.ndarray:
            patterns = self._design.patterns(shard, term)
            features = patterns.cells @ basis
            norms = np.sqrt(features.power(2).sum(1))
            counts = patterns.rows_by_pattern(self._target(shard).counted)
            return features.T @ (counts / np.maximum(norms, 1))

        return self._noisy(query, math.sqrt(2) * self.most_weight, share)

    def gradient(self, point: Point, gains: Gains, share: float) -> Noisy:
        """The sum of r times a row's clipped features, times the gains' roots.

        Sensitivity: k, by the clip in `_clip_factors`.
        """

        def query(shard: Shard) -> np.ndarray:
            residuals = self._residuals(shard, point.residuals, self._logits(shard, point))
            return self._clipped_sum(shard, gains, residuals)

        return self._noisy(query, self.most_weight, share)

    def curvatures(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Like `gradient`, with h for r.

        Sensitivity: a (1 - a) √(2 s) k, where s bounds the squared norm of the sensitive features.
        """

        def query(shard: Shard) -> np.ndarray:
            curvatures = self._curvatures(shard, point.residuals, self._logits(shard, point))
            return self._clipped_sum(shard, gains, curvatures)

        residuals = point.residuals
        sensitivity = residuals.most_curvature * math.sqrt(2 * residuals.sensitive_room)
        return self._noisy(query, sensitivity * self.most_weight, share)

    def total_curvature(self, point: Point, share: float) -> Noisy:
        """The sum of h. Sensitivity: a (1 - a) k."""

        def query(shard: Shard) -> np.ndarray:
            return self._curvatures(shard, point.residuals, self._logits(shard, point)).sum()

        return self._noisy(query, point.residuals.most_curvature * self.most_weight, share)

    def cross_scores(
        self,
        point: Point,
        tables: Sequence[ColumnTable],
        candidates: Sequence[Parts],
        chance: Chance,
        share: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each of m crosses, the sum over its cells of max(|sum of r| - chance(sum of c), 0).

        A row changes the sums of two cells, and moves their thresholds in opposite directions. So
        it moves a score by at most 2 max(a, 1 - a) + chance.steepest. In a cross of public columns
        it stays in its cell, and 1 takes the first term's place. Each score is divided by its
        bound. Sensitivity: √m k.

        Returns:
            The noisy scores, and the deviation of each one's noise.
        """

        def score(parts: Parts) -> float:
            own = [tables[column] for column, _ in parts]
            size = math.prod(cross_shape(parts, own))

            def query(shard: Shard) -> np.ndarray:
                cells = self._design.cross_cells(shard, parts, own)
                residuals = shard.cached(
                    point,
                    lambda: self._residuals(shard, point.residuals, self._logits(shard, point)),
                )
                by_row = (residuals, self._target(shard).counted)
                return np.stack([np.bincount(cells, each, size) for each in by_row])

            residuals, counts = self._shards.sum(query)
            return np.maximum(np.abs(residuals) - chance(counts), 0).sum()

        columns = self.schema.features
        is_public = [all(columns[n].role == "public" for n, _ in parts) for parts in candidates]
        bounds = np.where(is_public, 1, 2 * point.residuals.largest) + chance.steepest
        scaled = np.array(list(map(score, candidates))) / bounds
        sensitivity = self.most_weight * math.sqrt(len(candidates))
        scores = self.budget.release(scaled, sensitivity, share)
        return bounds * scores, bounds * self.budget.stddev(sensitivity, share)

    def along(
        self, directions: Directions, change: np.ndarray, residuals: Residuals, share: float
    ) -> tuple[Noisy, Noisy]:
        """The sums of f r z and of f h z zᵀ, at the start's logit plus z · change.

        z is a row's directions, and f = min(1, N² / |z|²) with N = 2. So |f z| ≤ N, and f z zᵀ has
        a norm of at most N². Sensitivities: 2 max(a, 1 - a) N k, and √2 a (1 - a) N² k, since two
        such matrices never point away from each other.
        """
        norm = _DIRECTIONS_NORM

        def prepared(shard: Shard) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            z = shard.cached(directions, lambda: directions(shard.rows))
            factors = norm**2 / np.maximum(np.einsum("ij,ij->i", z, z), norm**2)
            return z, factors, self._target(shard).fixed_logits + z @ change

        def gradient(shard: Shard) -> np.ndarray:
            z, factors, logits = prepared(shard)
            return (factors * self._residuals(shard, residuals, logits)) @ z

        def hessian(shard: Shard) -> np.ndarray:
            z, factors, logits = prepared(shard)
            return (z.T * factors * self._curvatures(shard, residuals, logits)) @ z

        of_gradient = 2 * residuals.largest * norm * self.most_weight
        of_hessian = math.sqrt(2) * residuals.most_curvature * norm**2 * self.most_weight
        return (
            self._noisy(gradient, of_gradient, share * 0.6),
            self._noisy(hessian, of_hessian, share * 0.4),
        )

    def probed_residuals(
        self,
        split: Split,
        constant: float,
        factor: float,
        residuals: Residuals,
        width: float,
        share: float,
    ) -> Noisy:
        """The sums of r times each of `probes(part, width)`, with the part times `factor`.

        Sensitivity: √1.25 k, since one probe is 1 and the other lies within ±½.
        """

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            logits = constant + factor * part + rest
            return probes(part, width) @ self._residuals(shard, residuals, logits)

        return self._noisy(query, self.most_weight * math.sqrt(1.25), share)

    def moved_predictions(self, change: Logits, share: float) -> Noisy:
        """The sums of c (q - p) and c q (1 - q), where `change` turns the start's p into q.

        Sensitivity: √(4 + 1/16) k, since one lies within ±1 and the other from 0 to ¼.
        """

        def query(shard: Shard) -> np.ndarray:
            target = self._target(shard)
            p = probabilities(target.fixed_logits)
            q = probabilities(target.fixed_logits + change(shard.rows))
            return np.stack([q - p, q * (1 - q)]) @ target.counted

        return self._noisy(query, self.most_weight * math.sqrt(4 + 1 / 16), share)

    def logit_histogram(
        self, split: Split, width: float, sides: tuple[int, int], share: float
    ) -> Noisy:
        """The sum of c by the rounded `rest` and `part / width`, each cut off at its side.

        Sensitivity: √2 k, since a row leaves one bin and joins another.
        """
        shape = [2 * side + 1 for side in sides]

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            places = [
                np.clip(np.round(values), -side, side).astype(int) + side
                for values, side in zip((rest, part / width), sides, strict=True)
            ]
            bins = np.ravel_multi_index(places, shape)
            return np.bincount(bins, self._target(shard).counted, math.prod(shape))

        return self._noisy(query, self.most_weight * math.sqrt(2), share)

    # Splits of the logit, for those last two sums

    def without_own_pull(
        self, point: Point, influence: np.ndarray, base_logit: float, usual_exposure: float
    ) -> Split:
        """Each row's logit as if it were new: less about its own pull on the weights.

        Args:
            influence: how far a unit of gradient moves each weight.
        """

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            pull = np.zeros(len(shard))
            for kept, own in zip(
                point.features.terms, point.features.by_term(influence), strict=True
            ):
                by_pattern = self._design.matrix(shard, kept).power(2) @ own
                pull += by_pattern[self._design.patterns(shard, kept.term).of_row]
            logits = self._logits(shard, point)
            logits -= np.minimum(pull, 2) * self._residuals(shard, point.residuals, logits)
            rest = self._target(shard).exposures - usual_exposure
            return logits - base_logit - rest, rest

        return _once_a_shard(split)

    def of_start(self, base_logit: float, usual_exposure: float) -> Split:
        """The start's whole logit is scaled, and an exposure is kept."""

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            target = self._target(shard)
            rest = target.exposures - usual_exposure
            return target.fixed_logits - base_logit - rest, rest

        return split

    def beside_towers(self, head: Head, towers: Logits) -> Split:
        """The towers' logit is scaled, and the head's, less its intercept, is kept."""

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            rest = head.logits(shard.rows, self.schema) - head.intercept
            return bounded_logits(towers, shard.rows), rest + self._target(shard).exposures

        return _once_a_shard(split)

    # What the queries are made of

    def _target(self, shard: Shard) -> "_Target":
        return shard.cached(self, lambda: _Target.of(shard, self))

    def _public_exposures(self, shard: PublicShard) -> np.ndarray:
        """Their logarithms, or 0 unless the label has a public exposure."""
        by_label = log_exposures(Table(shard.inputs, None), self.schema, sensitive=False)
        return by_label[:, self.schema.labels.index(self.label)]

    def _logits(self, shard: Shard, point: Point) -> np.ndarray:
        fitted = self._design.logits(shard, point.features, point.weights)
        return point.constant + self._target(shard).fixed_logits + fitted

    def _residuals(self, shard: Shard, residuals: Residuals, logits: np.ndarray) -> np.ndarray:
        target = self._target(shard)
        p = probabilities(logits)
        return target.counted * residuals.weights(p) * (target.labels - p)

    def _curvatures(self, shard: Shard, residuals: Residuals, logits: np.ndarray) -> np.ndarray:
        p = probabilities(logits)
        return self._target(shard).counted * residuals.weights(p) * p * (1 - p)

    def _clipped_sum(self, shard: Shard, gains: Gains, by_row: np.ndarray) -> np.ndarray:
        public, sensitive = shard.cached(gains, lambda: self._clip_factors(shard, gains))
        total = self._design.sum(shard, gains.features, public * by_row, sensitive * by_row)
        return np.sqrt(gains.values) * total

    def _clip_factors(self, shard: Shard, gains: Gains) -> tuple[np.ndarray, np.ndarray]:
        """Each row's factors for its public features and for its sensitive ones."""
        if not gains.residuals.bounded:
            return np.ones(len(shard)), np.ones(len(shard))
        public = self._squared_norms(shard.public, gains, public=True)
        sensitive = self._squared_norms(shard, gains, public=False)
        public, sensitive = row_clip(public, sensitive, gains.residuals.sensitive_room)
        return np.sqrt(public), np.sqrt(sensitive)

    def _squared_norms(self, shard: AnyShard, gains: Gains, public: bool) -> np.ndarray:
        """Of each row's public features, or of its sensitive ones, under the gains."""
        total = np.zeros(len(shard))
        features = gains.features
        for kept, own in zip(features.terms, features.by_term(gains.values), strict=True):
            if kept.term.public == public:
                by_pattern = self._design.matrix(shard, kept).power(2) @ own
                total += by_pattern[self._design.patterns(shard, kept.term).of_row]
        return total


def row_clip(
    public: np.ndarray, sensitive: np.ndarray, room: float
) -> tuple[np.ndarray, np.ndarray]:
    """From the squared norms P² and S² of rows' two kinds of features to their squared factors.

    They leave P² + S² ≤ 1 and S² ≤ room. The sensitive features are first cut to their part, and
    then all are scaled together.
    """
    cut = sensitive
    if room < 1:
        cut = np.minimum(sensitive, room * np.maximum(public / (1 - room), 1))
    common = 1 / np.maximum(public + cut, 1)
    return common, common * cut / np.maximum(sensitive, 1e-300)


def bounded_logits(towers: Logits, rows: Table) -> np.ndarray:
    """Towers may answer with any number, or with none."""
    return np.clip(np.nan_to_num(towers(rows)), -1e6, 1e6).astype(float)


def probes(part: np.ndarray, width: float) -> np.ndarray:
    """What calibration sums the residuals against: 1, and the scaled logit within ±½."""
    return np.stack([np.ones_like(part), np.clip(part / (8 * width), -0.5, 0.5)])


def _once_a_shard(split: Split) -> Split:
    return lambda shard: shard.cached(split, lambda: split(shard))


class _Target(NamedTuple):
    """For each row: y, c, its exposure's logarithm, and that plus the start's logit."""

    labels: np.ndarray
    counted: np.ndarray
    exposures: np.ndarray
    fixed_logits: np.ndarray

    @classmethod
    def of(cls, shard: Shard, sums: Sums) -> "_Target":
        rows = shard.rows
        schema = sums.schema
        head = schema.labels.index(sums.label)
        shares, counted = targets_of(rows, schema, head)
        counted = counted * sums._weights(shard.public)
        exposures = log_exposures(rows, schema)[:, head]
        fixed = exposures
        if sums.start:
            fixed = fixed + sums.start.head.logits(rows, schema)
        if sums.start and sums.towers:
            fixed = fixed + sums.start.factor * bounded_logits(sums.towers, rows)
        return cls(shares, counted, exposures, fixed)
