"""Every sum that the linear fit takes over the rows, with its sensitivity.

Raw rows exist only inside a query. A query on a `Shard` goes to `GaussianBudget.release`, which
adds the noise. A query on a `PublicShard` cannot reach a label or a sensitive column, and is exact.
Neighbouring logs share their public shards, and differ in the rest of one unit's rows.

A query may run on another machine, so it never refers to a `Sums`, which holds the key.

`by_row` defines a row's residual r, its curvature h, and c, by which it counts. c is at most the
row's public weight u, and so a row moves a sum by at most u times the stated sensitivity.
`Sums.by_time` relies on that.

Below, k is the most that a unit's rows weigh together. It is 1 here, where a unit is a row.
`user_sums` has what differs for users. docs/privacy.md has the arguments in full.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from scipy import sparse, special

from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard, Shards
from dpads.data.table import Table
from dpads.data.tally import Tally
from dpads.linear.by_row import (
    LARGEST_LOGIT,
    ByRow,
    Gains,
    Logits,
    OfRows,
    Point,
    Residuals,
    Start,
    blocks,
    bounded_logits,
    probabilities,
)
from dpads.linear.channel import Arrivals, Channel, Errors
from dpads.linear.columns import Columns, Crosses
from dpads.linear.design import Design
from dpads.linear.features import Term, cross_shape
from dpads.linear.journal import Journal
from dpads.linear.layout import Layout
from dpads.linear.model import ColumnTable, Fitted, Head, Parts
from dpads.linear.timeline import PERIODS, Timeline
from dpads.linear.user_cap import UserCap
from dpads.privacy.randomness import GaussianBudget
from dpads.progress import Bar

T = TypeVar("T")
# Each row's logit less a constant, as the part that calibration scales and the part that it keeps.
Split = Callable[[Shard], tuple[np.ndarray, np.ndarray]]
# For each row, some signed numbers that a check fits factors to.
Directions = Callable[[Table], np.ndarray]

_DIRECTIONS_NORM = 2.0
_COLUMNS_A_PASS = 8  # Whose values are tallied.
_CELLS_A_PASS = 1 << 20  # Of the crosses that are scored.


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
        journal: keeps each noisy sum, and answers for those that it has already.
        bar: counts the gradients' passes over the rows.
        channel: of a label that is late or randomized.

    Attributes:
        rows, units: their numbers.
        weight, square_weight: the sum of the rows' public weights in a gradient, and of their
            squares. Any other sum is scaled to that weight once it has its noise.
    """

    def __init__(
        self,
        shards: Shards,
        budget: GaussianBudget,
        schema: Schema,
        head: int,
        towers: Logits | None = None,
        journal: Journal | None = None,
        bar: Bar | None = None,
        channel: Channel | None = None,
    ) -> None:
        self.budget = budget
        self.schema = schema
        self.label = schema.labels[head]
        self.towers = towers
        self.bar = bar or Bar()
        self._channel = channel
        self._journal = journal or Journal()
        self._measure(shards, Start(schema, head, towers))
        self._rows_of_a_pass = self.rows

    def _measure(self, shards: Shards, start: Start) -> None:
        self._shards = shards
        self._by_row = by_row = ByRow(start, self._first_cap(), self._channel)

        def query(shard: PublicShard) -> tuple:
            weights = by_row.gradient_weights(shard)
            return len(shard), shard.units, float(weights.sum()), float(np.square(weights).sum())

        self.rows, self.units, self.weight, self.square_weight = self._exact(query)
        self._growth = self._growth_needed()

    def _first_cap(self) -> UserCap | None:
        return None

    @property
    def start(self) -> Fitted | None:
        """The model that the sums' logits are added to, if there is one."""
        return self._by_row.start.model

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
        if start is not self.start:
            other._by_row = replace(self._by_row, start=replace(self._by_row.start, model=start))
        return other

    def take(self, share: float) -> Self:
        """The same sums, with `share` as a budget of their own."""
        other = copy.copy(self)
        other.budget = self.budget.take(share)
        return other

    def sample(self, rate: float) -> Self:
        """The sums of a secret sample of the units, on the same budget.

        Every unit pays as if it were in the sample. If that is empty, all units are taken.
        """
        if rate >= 1:
            return self
        shards = self._shards.sample(rate, self.budget.next_key())
        return self._over(shards, self.budget) if shards.sum(len) else self

    def until(self, time: float) -> Self:
        """The sums of the rows up to this public time, on the same budget. There must be some."""
        shards = self._shards.weighted(lambda shard: 1.0 * (np.asarray(shard.times) <= time))
        return self._over(shards, self.budget)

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

        def part(number: int, weigh: Callable[[PublicShard], np.ndarray]) -> Sums:
            return self.after(None)._over(self._shards.weighted(weigh), budgets[number])

        def by_recency(shard: PublicShard) -> np.ndarray:
            return timeline.weights(shard) * np.where(timeline.is_latest(shard), 1, ceiling)

        return ByTime(
            part(0, lambda shard: 1.0 * ~timeline.is_latest(shard)),
            part(1, lambda shard: 1.0 * timeline.is_latest(shard)),
            part(2, by_recency),
        )

    def _parts(self, shares: Sequence[float]) -> list[GaussianBudget]:
        return self.budget.in_parallel(self.budget.remaining, shares)

    def _over(self, shards: Shards, budget: GaussianBudget) -> Self:
        other = copy.copy(self)
        other.budget = budget
        other._measure(shards, self._by_row.start)
        return other

    def passes(self, steps: int) -> float:
        """So many gradients of these rows, in passes over the whole log."""
        return steps * self.rows / self._rows_of_a_pass

    def _growth_needed(self) -> float:
        by_row = self._by_row
        return self.weight / self._exact(lambda shard: by_row.weights(shard).sum())

    def _exact(self, query: Callable[[PublicShard], T]) -> T:
        return self._shards.sum(lambda shard: query(shard.public))

    def _total(self, query: Callable[[Shard], Any]) -> Callable[[], Any]:
        """The sum without noise, for `_released` alone. It is taken when it is first needed."""
        return cache(partial(self._shards.sum, query))

    def _released(self, total: Callable[[], Any], sensitivity: float, share: float) -> Noisy:
        stddev = self.budget.stddev(sensitivity, share)
        noisy = self._journal.recall(sensitivity, stddev)
        if noisy is None:
            noisy = self.budget.release(total(), sensitivity, share)
            self._journal.add(sensitivity, stddev, noisy)
        else:
            self.budget.spend(share)
        return Noisy(noisy, stddev)

    def _grown(self, total: Callable[[], Any], sensitivity: float, share: float) -> Noisy:
        value, stddev = self._released(total, sensitivity, share)
        return Noisy(self._growth * value, self._growth * stddev)

    def _noisy(self, query: OfRows, sensitivity: float, share: float) -> Noisy:
        return self._grown(self._total(query), sensitivity, share)

    # Exact sums, of public columns

    def timeline(self) -> Timeline | None:
        """None unless a public time tells the latest rows from the others.

        A young row of a late label counts there by the share of conversions that have arrived.
        """
        times = self._exact(Timeline.tally)
        if self._channel and self._channel.arrivals:
            times = replace(times, counts=times.counts * self._channel.errors(times.values).true)
        return Timeline.of(times)

    def ages(self, as_of: float) -> Tally:
        """Of the rows of a late label."""
        return self._exact(lambda shard: Tally.of_numbers(as_of - np.asarray(shard.times)))

    def by_age(self, edges: np.ndarray, as_of: float, arrivals: Arrivals) -> np.ndarray:
        """The sum of u times the arrivals, by the last edge that a row's age has reached."""
        by_row = self._by_row

        def query(shard: PublicShard) -> np.ndarray:
            ages = as_of - np.asarray(shard.times)
            bins = np.searchsorted(edges[1:], ages, "right")
            return np.bincount(bins, by_row.weights(shard) * arrivals(ages), edges.size)

        return self._growth * self._exact(query)

    def information(self, rate: float) -> float:
        """The rows' mean `Errors.information` at this prediction. It is 1 for an exact label."""
        return self._mean_of_errors(lambda errors: errors.information(rate))

    def _mean_of_errors(self, of: Callable[[Errors], Any]) -> float:
        if self._channel is None:
            return 1.0
        by_row = self._by_row
        total = self._exact(lambda shard: (by_row.weights(shard) * of(by_row.errors(shard))).sum())
        return self._growth * total / self.weight

    def public_values(self, columns: Sequence[int]) -> Iterator[Tally]:
        """Of each of these columns in turn."""
        schema = self.schema

        def query(numbers: Sequence[int], shard: PublicShard) -> tuple[Tally, ...]:
            slots = Columns(shard, schema, numbers).slots
            are_ids = (schema.features[number].kind != "numeric" for number in numbers)
            kinds = (Tally.of if is_id else Tally.of_numbers for is_id in are_ids)
            return tuple(of(slots(n).T) for of, n in zip(kinds, numbers, strict=True))

        for start in range(0, len(columns), _COLUMNS_A_PASS):
            yield from self._exact(partial(query, columns[start : start + _COLUMNS_A_PASS]))

    def public_counts(self, terms: Sequence[Term]) -> list[np.ndarray]:
        """For each term, [2, cells]: the sum of the rows' weights, and a row's mean square."""
        design = Design(self.schema, terms)
        by_row = self._by_row

        def query(shard: PublicShard) -> np.ndarray:
            encoded = design.encoded(shard, keep=False)
            out = np.zeros((2, design.size))
            encoded.add_by_pattern(by_row.gradient_weights(shard), out[0])
            encoded.add_by_pattern(np.ones(len(shard)), out[1], power=2)
            return out

        return design.by_term(self._exact(query) / [[1], [self.rows]])

    def public_exposures(self) -> float:
        """Like `exposures`, of a public column."""
        by_row = self._by_row
        total = self._exact(lambda s: by_row.weights(s) @ _public_exposures(by_row.start, s))
        return self._growth * total

    def public_mean_prediction(self, point: Point, shift: float) -> float:
        """The weighted mean of p, with `shift` in place of all that is sensitive in the logit."""
        by_row = self._by_row
        constant = point.constant + shift
        dot = point.features.layout.dot(point.weights, public=True)

        def query(shard: PublicShard) -> float:
            logits = constant + _public_exposures(by_row.start, shard) + dot(shard)
            return by_row.weights(shard) @ special.expit(logits)

        return self._growth * self._exact(query) / self.weight

    def repeats(self, layout: Layout, is_public: np.ndarray) -> np.ndarray:
        """For each feature, how much larger its gradient's square is for being summed by unit."""
        return np.ones(is_public.size)

    # Noisy sums, of labels and sensitive columns

    def count(self, share: float) -> Noisy:
        """The sum of c. Sensitivity: k."""
        by_row = self._by_row
        return self._noisy(lambda s: by_row.target(s).counted.sum(), self.most_weight, share)

    def positives(self, share: float) -> Noisy:
        """The sum of c y, from that of c (the label as it is read - `Errors.false`).

        Sensitivity: k, since that lies in an interval of length 1 around 0.
        """
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            labels, counted = by_row.target(shard)
            return counted @ (
                np.clip(labels, 0, 1, dtype=float) - by_row.errors(shard.public).false
            )

        value, stddev = self._noisy(query, self.most_weight, share)
        gain = self._mean_of_errors(lambda errors: errors.gain)
        return Noisy(value / gain, stddev / gain)

    def delay_histogram(self, edges: np.ndarray, as_of: float, share: float) -> Noisy:
        """The sum of c y, by the last edge that a row's age has reached and its delay's next edge.

        Sensitivity: √2 k, since a row leaves one cell and joins another.
        """
        by_row = self._by_row
        late = self.schema.late_labels.index(self.label)

        def query(shard: Shard) -> np.ndarray:
            labels, counted = by_row.target(shard)
            ages = np.searchsorted(edges[1:], as_of - np.asarray(shard.public.times), "right")
            delays = np.searchsorted(edges[:-1], shard.rows.delays[:, late])
            cells = np.bincount(ages * edges.size + delays, counted * labels, edges.size**2)
            return cells.reshape(edges.size, -1)

        return self._noisy(query, math.sqrt(2) * self.most_weight, share)

    def delays_by_logit(self, cuts: np.ndarray, arrivals: Arrivals, share: float) -> Noisy:
        """[3, bins of the start's logit]: the sums of c, c y and c y (2 arrivals(delay) - 1).

        Sensitivity: √6 k, since three numbers within ±1 leave one bin and join another.
        """
        by_row = self._by_row
        late = self.schema.late_labels.index(self.label)

        def query(shard: Shard) -> np.ndarray:
            labels, counted = by_row.target(shard)
            bins = np.searchsorted(cuts, by_row.start.logits(shard))
            lateness = 2 * arrivals(np.nan_to_num(shard.rows.delays[:, late])) - 1
            by_row_sums = counted, counted * labels, counted * labels * lateness
            return np.stack([np.bincount(bins, each, cuts.size + 1) for each in by_row_sums])

        return self._noisy(query, math.sqrt(6) * self.most_weight, share)

    def by_period(self, timeline: Timeline, residuals: Residuals, share: float) -> Noisy:
        """For each period, the sums of r and of h at the start's logit.

        Sensitivity: √(1 + a² (1 - a)²) k, since a row stays in its period.
        """
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            logits = by_row.start.logits(shard)
            periods = timeline.periods(shard.public)
            both = (of(shard, residuals, logits) for of in (by_row.residuals, by_row.curvatures))
            return np.stack([np.bincount(periods, each, PERIODS) for each in both])

        return self._noisy(query, math.hypot(1, residuals.most_curvature) * self.most_weight, share)

    def squared_errors(self, rate: float, share: float) -> Noisy:
        """The sum of (c (y - rate))². Sensitivity: k max(rate, 1 - rate)²."""
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            labels, counted = by_row.target(shard)
            return np.square(counted * (labels.astype(float) - rate)).sum()

        return self._noisy(query, self.most_weight * max(rate, 1 - rate) ** 2, share)

    def exposures(self, share: float) -> Noisy:
        """The sum of u times the exposure's logarithm, clipped to ±15. Sensitivity: 30 k."""
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            clipped = np.clip(by_row.start.exposures(shard.rows), -LARGEST_LOGIT, LARGEST_LOGIT)
            return by_row.weights(shard.public) @ clipped

        return self._noisy(query, 2 * LARGEST_LOGIT * self.most_weight, share)

    def sensitive_mean(self, point: Point, share: float) -> float:
        """The weighted mean of what the sensitive features add to a row's logit.

        That is scaled to [0, 1] by the least and the largest weights of cells. Sensitivity: k.
        """
        by_row = self._by_row
        features = point.features
        weights = point.weights * ~features.public
        by_term = zip(features.terms, features.by_term(weights), strict=True)
        by_cell = [kept.matrix @ own for kept, own in by_term]
        for number, column in enumerate(self.schema.features):
            if column.size:  # A vector has many cells at once.
                reach = math.sqrt(column.size + 1) * np.linalg.norm(by_cell[number])
                by_cell[number] = np.array([-reach, reach])
        least = sum(own.min() for own in by_cell)
        width = sum(own.max() for own in by_cell) - least
        dot = features.layout.dot(weights, public=False)

        def query(shard: Shard) -> np.ndarray:
            scaled = np.clip((dot(shard) - least) / max(width, 1e-9), 0, 1)
            return by_row.weights(shard.public) @ scaled

        mean = self._noisy(query, self.most_weight, share).value / self.weight
        return least + width * float(np.clip(mean, 0, 1))

    def histogram(self, column: int, knots: np.ndarray, share: float) -> Noisy:
        """The sum of c between each two knots of a number.

        Sensitivity: √2 k, since a row leaves one bin and joins another.
        """
        by_row = self._by_row
        table = ColumnTable.of(0, knots[1:-1])

        def query(shard: Shard) -> np.ndarray:
            cells = table.cells(Columns(shard, by_row.start.schema, [column]).slots(column)[:, 0])
            return np.bincount(cells, by_row.target(shard).counted, knots.size)[1:]

        return self._noisy(query, math.sqrt(2) * self.most_weight, share)

    def feature_counts(self, terms: Sequence[Term]) -> Callable[[int, int, float], Noisy]:
        """Returns a function of a term's number, the number of one of its bases, and a share.

        That gives the sum of c times a row's features in the basis, which are clipped to the norm
        1. Sensitivity: √2 k, since a row leaves one such vector and joins another, and none is
        negative.
        """
        design = Design(self.schema, terms)
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            encoded = design.encoded(shard, keep=False).with_short_lists()
            out = np.zeros(design.size)
            encoded.add_by_pattern(by_row.target(shard).counted, out)
            return out

        by_cell = self._total(query)

        def counts(term: int, basis: int, share: float) -> Noisy:
            def total() -> np.ndarray:
                return _in_basis(terms[term].bases[basis], design.by_term(by_cell())[term])

            return self._grown(total, math.sqrt(2) * self.most_weight, share)

        return counts

    def gradient(self, point: Point, gains: Gains, share: float) -> Noisy:
        """The sum of r times a row's clipped features, times the gains' roots.

        Sensitivity: k, by `row_clip`.
        """
        total = self._clipped_total(gains, self._by_row.residuals_at(point))
        return self._grown(total, self.most_weight, share)

    def curvatures(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Like `gradient`, with h for r.

        Sensitivity: a (1 - a) √(2 s) k, where s bounds the squared norm of the sensitive features.
        """
        total = self._clipped_total(gains, self._by_row.curvatures_at(point))
        residuals = point.residuals
        sensitivity = residuals.most_curvature * math.sqrt(2 * residuals.sensitive_room)
        return self._grown(total, sensitivity * self.most_weight, share)

    def _clipped_total(self, gains: Gains, of_rows: OfRows) -> Callable[[], np.ndarray]:
        clip = gains.clip
        by_pattern = self._total(lambda shard: clip.by_pattern(shard, of_rows(shard)))
        return lambda: clip.by_feature(by_pattern())

    def total_curvature(self, point: Point, share: float) -> Noisy:
        """The sum of h. Sensitivity: a (1 - a) k."""
        curvatures = self._by_row.curvatures_at(point)
        sensitivity = point.residuals.most_curvature * self.most_weight
        return self._noisy(lambda shard: curvatures(shard).sum(), sensitivity, share)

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
        by_row = self._by_row
        residuals = by_row.residuals_at(point)

        def scores(some: Sequence[Parts]) -> np.ndarray:
            crosses = Crosses(self.schema, tables, some)
            totals, counts = self._shards.sum(
                lambda shard: crosses.by_cell(shard, residuals(shard), by_row.target(shard).counted)
            ).T
            excess = np.maximum(np.abs(totals) - chance(counts), 0)
            return np.add.reduceat(excess, crosses.firsts[:-1].astype(int))

        columns = self.schema.features
        is_public = [all(columns[n].role == "public" for n, _ in parts) for parts in candidates]
        bounds = np.where(is_public, 1, 2 * point.residuals.largest) + chance.steepest

        def total() -> np.ndarray:
            return np.concatenate(list(map(scores, _in_passes(candidates, tables)))) / bounds

        value, stddev = self._released(total, self.most_weight * math.sqrt(len(candidates)), share)
        return bounds * value, bounds * stddev

    def along(
        self, directions: Directions, change: np.ndarray, residuals: Residuals, share: float
    ) -> tuple[Noisy, Noisy]:
        """The sums of f r z and of f h z zᵀ, at the start's logit plus z · change.

        z is a row's directions, and f = min(1, N² / |z|²) with N = 2. So |f z| ≤ N, and f z zᵀ has
        a norm of at most N². Sensitivities: 2 max(a, 1 - a) N k, and √2 a (1 - a) N² k, since two
        such matrices never point away from each other.
        """
        norm = _DIRECTIONS_NORM
        by_row = self._by_row

        def query(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            gradient, hessian = np.zeros(change.size), np.zeros((change.size, change.size))
            labels, counted = by_row.target(shard)
            logits = by_row.start.logits(shard)
            errors = by_row.errors(shard.public)
            own = slice(0, 0)
            for rows in blocks(shard):
                own = slice(own.stop, own.stop + len(rows))
                z = directions(rows)
                p = probabilities(logits[own] + z @ change)
                factors = norm**2 / np.maximum(np.einsum("ij,ij->i", z, z), norm**2)
                factors *= counted[own] * residuals.weights(p)
                y, curvatures = labels[own], factors * p * (1 - p)
                if by_row.channel:
                    y = errors.of(own).posterior(y, p)
                    curvatures *= errors.of(own).information(p)
                gradient += (factors * (y - p)) @ z
                scaled = z * np.sqrt(curvatures)[:, None]
                hessian += scaled.T @ scaled
            return gradient, hessian

        both = self._total(query)
        of_gradient = 2 * residuals.largest * norm * self.most_weight
        of_hessian = math.sqrt(2) * residuals.most_curvature * norm**2 * self.most_weight
        return (
            self._grown(lambda: both()[0], of_gradient, share * 0.6),
            self._grown(lambda: both()[1], of_hessian, share * 0.4),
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
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            logits = constant + factor * part + rest
            return probes(part, width) @ by_row.residuals(shard, residuals, logits)

        return self._noisy(query, self.most_weight * math.sqrt(1.25), share)

    def moved_predictions(self, change: Logits, share: float) -> Noisy:
        """The sums of c (q - p) and c q (1 - q), where `change` turns the start's p into q.

        Sensitivity: √(4 + 1/16) k, since one lies within ±1 and the other from 0 to ¼.
        """
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            logits = by_row.start.logits(shard)
            p = probabilities(logits)
            q = probabilities(logits + change(shard.rows))
            return np.stack([q - p, q * (1 - q)]) @ by_row.target(shard).counted

        return self._noisy(query, self.most_weight * math.sqrt(4 + 1 / 16), share)

    def logit_histogram(
        self, split: Split, width: float, sides: tuple[int, int], share: float
    ) -> Noisy:
        """The sum of c by the rounded `rest` and `part / width`, each cut off at its side.

        Sensitivity: √2 k, since a row leaves one bin and joins another.
        """
        by_row = self._by_row
        shape = [2 * side + 1 for side in sides]

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            places = [
                np.clip(np.round(values), -side, side).astype(int) + side
                for values, side in zip((rest, part / width), sides, strict=True)
            ]
            bins = np.ravel_multi_index(places, shape)
            return np.bincount(bins, by_row.target(shard).counted, math.prod(shape))

        return self._noisy(query, self.most_weight * math.sqrt(2), share)

    # Splits of the logit, for those last two sums

    def without_own_pull(
        self, point: Point, influence: np.ndarray, base_logit: float, usual_exposure: float
    ) -> Split:
        """Each row's logit as if it were new: less about its own pull on the weights.

        Args:
            influence: how far a unit of gradient moves each weight.
        """
        by_row = self._by_row
        residuals = point.residuals
        logits_of = by_row.logits_at(point)
        pull = point.features.layout.dot(influence, power=2)

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            logits = logits_of(shard)
            logits -= np.minimum(pull(shard), 2) * by_row.residuals(shard, residuals, logits)
            rest = by_row.start.exposures(shard.rows) - usual_exposure
            return logits - base_logit - rest, rest

        return split

    def of_start(self, base_logit: float, usual_exposure: float) -> Split:
        """The start's whole logit is scaled, and an exposure is kept."""
        start = self._by_row.start

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            rest = start.exposures(shard.rows) - usual_exposure
            return start.logits(shard) - base_logit - rest, rest

        return split

    def beside_towers(self, head: Head, towers: Logits) -> Split:
        """The towers' logit is scaled, and the head's, less its intercept, is kept."""
        kept = replace(self._by_row.start, towers=None, model=Fitted(head))

        def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
            (part,) = shard.cached(split, lambda: [bounded_logits(towers, shard.rows)])
            return part, kept.logits(shard) - head.intercept

        return split


def _public_exposures(start: Start, shard: PublicShard) -> np.ndarray:
    return start.exposures(Table(shard.inputs, None), sensitive=False)


def _in_basis(basis: sparse.csr_array, by_cell: np.ndarray) -> np.ndarray:
    """Each cell's features are scaled to a norm of at most 1. Those of a list are its cells."""
    squares = basis.power(2) @ np.ones(basis.shape[1])
    return basis.T @ (by_cell if squares.max() <= 1 else by_cell / np.sqrt(np.maximum(squares, 1)))


def _in_passes(candidates: Sequence[Parts], tables: Sequence[ColumnTable]) -> Iterator[list[Parts]]:
    """Runs of the candidates whose cells are few enough to be summed together."""
    run: list[Parts] = []
    cells = 0
    for parts in candidates:
        own = math.prod(cross_shape(parts, [tables[column] for column, _ in parts]))
        if run and cells + own > _CELLS_A_PASS:
            yield run
            run, cells = [], 0
        run.append(parts)
        cells += own
    yield run


def probes(part: np.ndarray, width: float) -> np.ndarray:
    """What calibration sums the residuals against: 1, and the scaled logit within ±½."""
    return np.stack([np.ones_like(part), np.clip(part / (8 * width), -0.5, 0.5)])
