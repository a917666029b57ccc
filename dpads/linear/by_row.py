"""What each row of a shard adds to a sum: its weight, its residual and its clip.

For a row with the label y and the prediction p, both from 0 to 1, that counts for c from 0 to 1:

    residual  r = c w(p) (y - p)      which lies in [-a, 1 - a]
    curvature h = c w(p) p (1 - p)    which lies in [0, a (1 - a)]
    w(p) = min((1 - a) / (1 - p), a / p)

Of a late or a randomized label, y is its posterior, and h is smaller: see `channel`.

c is at most the row's public weight u. All of this may be sent to a cluster, so it holds no key.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dpads.compiled import compiled
from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard
from dpads.data.table import Table
from dpads.linear.channel import Channel, Errors
from dpads.linear.layout import Dot, Features, Layout
from dpads.linear.model import Fitted, log_exposures
from dpads.linear.targets import targets_of
from dpads.linear.user_cap import UserCap
from dpads.workers import Shared

Logits = Callable[[Table], np.ndarray]  # For each row, from that row alone.
OfRows = Callable[[Shard], np.ndarray]  # Likewise.

LARGEST_LOGIT = 15
_RUN_ROWS = 1 << 15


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


def _weigh(odds: np.ndarray, labels: np.ndarray, a: float) -> None:
    """Turns the odds against a positive label into w(p) (y - p), in one loop."""
    for row in range(odds.size):
        p = 1 / (1 + odds[row])
        odds[row] = (labels[row] - p) * min((1 - a) / (1 - p), a / p)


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

    @cached_property
    def clip(self) -> "Clip":
        layout = self.features.layout
        public, sensitive = (layout.dot(self.values, side, power=2) for side in (True, False))
        return Clip(layout, np.sqrt(self.values), public, sensitive, self.residuals)


@dataclass(frozen=True, eq=False)
class Clip(Shared):
    """What a shard needs of `Gains`.

    Attributes:
        roots: of the gains.
        public, sensitive: give the squared norms of a row's two kinds of features, under the gains.
    """

    layout: Layout
    roots: np.ndarray
    public: Dot
    sensitive: Dot
    residuals: Residuals

    def by_pattern(self, shard: Shard, by_row: np.ndarray) -> np.ndarray:
        """The sum of `by_row` times each row's clipped patterns."""
        if not self.residuals.bounded:
            return self.layout.by_pattern(shard, by_row, by_row)
        public, sensitive = shard.cached(self, lambda: self._factors(shard))
        return self.layout.by_pattern(shard, public * by_row, sensitive * by_row)

    def by_feature(self, by_pattern: np.ndarray) -> np.ndarray:
        """From the sum of `by_pattern`, that of the clipped features times the gains' roots."""
        return self.roots * (self.layout.matrix.T @ by_pattern)

    def _factors(self, shard: Shard) -> Iterator[np.ndarray]:
        squares = self.public(shard.public), self.sensitive(shard)
        for factors in row_clip(*squares, self.residuals.sensitive_room):
            yield np.sqrt(factors)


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


@dataclass(frozen=True, eq=False)
class Start(Shared):
    """What is fixed of one label's logit: its exposure, and any `model` that the fit adds to.

    Attributes:
        head: the label's number.
        towers: what trained towers add to that label's logit.
    """

    schema: Schema
    head: int
    towers: Logits | None = None
    model: Fitted | None = None

    def exposures(self, rows: Table, sensitive: bool = True) -> np.ndarray:
        """Their logarithms, or 0."""
        return log_exposures(rows, self.schema, sensitive)[:, self.head]

    def logits(self, shard: Shard) -> np.ndarray:
        def make() -> Iterator[np.ndarray]:
            yield _compact(np.concatenate([self.logits_of(rows) for rows in blocks(shard)]))

        return shard.cached(self, make)[0]

    def logits_of(self, rows: Table) -> np.ndarray:
        logits = self.exposures(rows)
        if self.model:
            logits = logits + self.model.head.logits(rows, self.schema)
        if self.model and self.towers:
            logits = logits + self.model.factor * bounded_logits(self.towers, rows)
        return logits


class Target(NamedTuple):
    """y and c of each row."""

    labels: np.ndarray
    counted: np.ndarray


@dataclass(frozen=True, eq=False)
class ByRow(Shared):
    """The rows as the sums of one label see them.

    Attributes:
        cap: if the unit is a user.
        channel: if the label is late or randomized.
    """

    start: Start
    cap: UserCap | None = None
    channel: Channel | None = None

    def weights(self, shard: PublicShard) -> np.ndarray:
        """Each row's u."""
        if self.cap is None:
            return shard.weights
        return shard.weights * self.cap.factors(user_sizes(shard))[shard.owners]

    def gradient_weights(self, shard: PublicShard) -> np.ndarray:
        """Residuals that cancel grow as the root of their number."""
        if self.cap is None:
            return shard.weights
        return shard.weights * np.sqrt(self.cap.factors(user_sizes(shard)))[shard.owners]

    def target(self, shard: Shard) -> Target:
        def make() -> Iterator[np.ndarray]:
            labels, counted = targets_of(shard.rows, self.start.schema, self.start.head)
            yield labels.astype(np.float32)
            yield _compact(counted * self.weights(shard.public))

        return Target(*shard.cached(self, make))

    def errors(self, shard: PublicShard) -> Errors:
        channel = self.channel or Channel()
        if channel.arrivals is None:
            return channel.errors(None)
        (arrived,) = shard.cached(self, lambda: [channel.errors(shard.times).true])
        return Errors(0.0, arrived, channel.arrivals.haste, channel.arrivals.centre)

    def logits_at(self, point: Point) -> OfRows:
        start = self.start
        constant = point.constant
        dot = point.features.layout.dot(point.weights)

        def logits(shard: Shard) -> np.ndarray:
            out = dot(shard)
            out += constant
            out += start.logits(shard)
            return out

        return logits

    def residuals_at(self, point: Point) -> OfRows:
        logits, residuals = self.logits_at(point), point.residuals
        return lambda shard: self.residuals(shard, residuals, logits(shard))

    def curvatures_at(self, point: Point) -> OfRows:
        logits, residuals = self.logits_at(point), point.residuals
        return lambda shard: self.curvatures(shard, residuals, logits(shard))

    def residuals(self, shard: Shard, residuals: Residuals, logits: np.ndarray) -> np.ndarray:
        labels, counted = self.target(shard)
        if self.channel:
            labels = self.errors(shard.public).posterior(labels, probabilities(logits))
        if not residuals.bounded:
            return counted * (labels - probabilities(logits))
        out = np.clip(logits, -LARGEST_LOGIT, LARGEST_LOGIT, dtype=float)
        compiled(_weigh)(np.exp(np.negative(out, out), out), labels, residuals.a)
        return np.multiply(out, counted, out)

    def curvatures(self, shard: Shard, residuals: Residuals, logits: np.ndarray) -> np.ndarray:
        p = probabilities(logits)
        exact = self.target(shard).counted * residuals.weights(p) * p * (1 - p)
        return exact * self.errors(shard.public).information(p) if self.channel else exact


def user_sizes(shard: PublicShard) -> np.ndarray:
    """See `user_cap`."""
    return shard.cached(user_sizes, lambda: [shard.by_unit(shard.weights)])[0]


def blocks(shard: Shard) -> Iterator[Table]:
    """Its rows in runs that are short enough for the processor's cache."""
    return shard.rows.blocks(_RUN_ROWS)


def bounded_logits(towers: Logits, rows: Table) -> np.ndarray:
    """Towers may answer with any number, or with none."""
    return np.clip(np.nan_to_num(towers(rows)), -1e6, 1e6).astype(float)


def _compact(values: np.ndarray) -> np.ndarray:
    """Equal values take no room."""
    return np.broadcast_to(values[0], values.size) if (values == values[0]).all() else values
