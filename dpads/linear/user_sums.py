"""The linear fit's sums where the unit is a user, all of whose rows count.

A user's rows are weighted so that together they weigh at most k, their `UserCap`. So every sum of
`Sums` has its stated sensitivity.

That bound is for rows that all pull one way. In the sums of this module they mostly cancel, and
each user's own sum is clipped instead. Whatever is computed before that clip, from that user's rows
and from earlier releases, cannot change the sensitivity.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import sparse

from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard, Shards
from dpads.linear.features import KeptTerm, Tally
from dpads.linear.offsets import History, drawn_by_state, foresight, likeness
from dpads.linear.sums import (
    Gains,
    Logits,
    Noisy,
    Point,
    Residuals,
    Split,
    Sums,
    probabilities,
    probes,
)
from dpads.linear.timeline import Timeline
from dpads.linear.user_cap import UserCap
from dpads.linear.user_clip import Clipped, clipped_by_user
from dpads.privacy.randomness import GaussianBudget

# The cap leaves the weight of so many users over mu, or of this share of them if that is less.
_TO_FIT = (3000, 0.6)
_TO_CALIBRATE = (1000, 0.25)
_CORRELATION = 0.25  # That is expected of two residuals of one user.
_PROBES_RADIUS = 2.5  # In expected deviations of a user's summed residuals.
_LOG_SIZES = 2.0  # The logarithm of a gradient's size is clipped to ± this.
_FORESIGHT_RADIUS = 1.5  # For each ridge.


class UserSums(Sums):
    """The arguments are those of `Sums`. The shards must have their units.

    Attributes:
        sizes: the users' numbers of rows, which are public.
    """

    def __init__(
        self,
        shards: Shards,
        budget: GaussianBudget,
        schema: Schema,
        head: int,
        towers: Logits | None = None,
    ) -> None:
        self.sizes = shards.sum(lambda shard: Tally.of(np.ceil(_sizes(shard.public))))
        self._cap = _cap_for(self.sizes, budget.mu, *_TO_FIT)
        super().__init__(shards, budget, schema, head, towers)

    def balanced(self) -> "UserSums":
        other = copy.copy(self)
        capped = _cap_for(self.sizes, self.budget.mu, *_TO_CALIBRATE)
        other._cap = capped.balanced(self.sizes)
        other._growth = other._growth_needed()
        return other

    @property
    def most_weight(self) -> float:
        return self._cap.rows

    def _parts(self, shares: Sequence[float]) -> list[GaussianBudget]:
        """A user may have rows in every part, and so pays for all."""
        return super()._parts([share / sum(shares) for share in shares])

    def _weights(self, shard: PublicShard) -> np.ndarray:
        return shard.weights * self._cap.factors(_sizes(shard))[shard.owners]

    def _gradient_weights(self, shard: PublicShard) -> np.ndarray:
        """Residuals that cancel grow as the root of their number."""
        return shard.weights * np.sqrt(self._cap.factors(_sizes(shard)))[shard.owners]

    def repeats(self, kept: KeptTerm) -> np.ndarray:
        """A sensitive feature is taken to be the same in all rows of a user."""

        def of_sensitive(shard: PublicShard) -> np.ndarray:
            weights = self._gradient_weights(shard)
            return np.array([np.square(shard.by_unit(weights)).sum(), weights @ weights])

        def of_public(shard: PublicShard) -> np.ndarray:
            weights = self._gradient_weights(shard)
            matrix = self._design.matrix(shard, kept)
            patterns = self._design.patterns(shard, kept.term)
            by_user = sparse.csr_array((weights, (shard.owners, patterns.of_row))) @ matrix
            apart = matrix.power(2).T @ patterns.rows_by_pattern(weights**2)
            return np.stack([by_user.power(2).sum(0), apart])

        together, apart = self._exact(of_public if kept.term.public else of_sensitive)
        others = np.maximum(together / np.maximum(apart, 1e-300) - 1, 0)
        return np.broadcast_to(1 + _CORRELATION * others, kept.mass.shape)

    def gradient(self, point: Point, gains: Gains, share: float) -> Noisy:
        """The sum of the users' gradients, each clipped by `radii`. Sensitivity: 1."""
        if not gains.residuals.bounded:
            return super().gradient(point, gains, share)
        return self._released(lambda shard: self._gradients(shard, point, gains).total, 1.0, share)

    def curvatures(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Like `gradient`, with h for r and a clip to the norm a (1 - a).

        Sensitivity: √2 a (1 - a), since no coordinate is negative.
        """
        if not gains.residuals.bounded:
            return super().curvatures(point, gains, share)
        radius = point.residuals.most_curvature

        def query(shard: Shard) -> np.ndarray:
            curvatures = self._curvatures(shard, point.residuals, self._logits(shard, point))
            return self._clipped(shard, gains, curvatures, (radius, radius)).total

        return self._released(query, math.sqrt(2) * radius, share)

    def mean_log_size(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Of the users' gradients before the clip, where a size of 1 just fits."""

        def by_user(shard: Shard) -> np.ndarray:
            sizes = self._gradients(shard, point, gains).sizes
            return 0.5 + np.log(sizes + 1e-9) / (2 * _LOG_SIZES)

        value, stddev = self._mean(by_user, share)
        return Noisy(2 * _LOG_SIZES * (value - 0.5), 2 * _LOG_SIZES * stddev)

    def mean_clip_factor(self, point: Point, gains: Gains, share: float) -> Noisy:
        """What the clips leave of the users' gradients."""

        def by_user(shard: Shard) -> np.ndarray:
            sizes = self._gradients(shard, point, gains).sizes
            return self._feature_factors(shard, gains) / np.maximum(sizes, 1)

        return self._mean(by_user, share)

    def _mean(self, by_user: Callable[[Shard], np.ndarray], share: float) -> Noisy:
        """The weighted mean of a number from 0 to 1 for each user. Its sum's sensitivity: k."""

        def query(shard: Shard) -> np.ndarray:
            weights = shard.public.by_unit(self._weights(shard.public))
            return weights @ np.clip(by_user(shard), 0, 1)

        value, stddev = self._noisy(query, self.most_weight, share)
        return Noisy(value / self.weight, stddev / self.weight)

    def probed_residuals(
        self,
        split: Split,
        constant: float,
        factor: float,
        residuals: Residuals,
        width: float,
        share: float,
    ) -> Noisy:
        """Each user's two sums are clipped to a radius, if that gives less noise than k does.

        Sensitivity: twice the radius.
        """
        p = probabilities(np.array(constant))
        curvature = self.most_weight * float(residuals.weights(p) * p * (1 - p))
        # Chance, and a user's own rate that is off by 1 in the logit.
        radius = _PROBES_RADIUS * math.sqrt(curvature + curvature**2)
        if 2 * radius >= self.most_weight or not residuals.bounded:
            return super().probed_residuals(split, constant, factor, residuals, width, share)

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            logits = constant + factor * part + rest
            by_row = probes(part, width) * self._residuals(shard, residuals, logits)
            by_user = np.stack([shard.public.by_unit(each) for each in by_row], 1)
            return _clipped_sum(by_user, radius)

        return self._noisy(query, 2 * radius, share)

    def foresight(self, ridges: Sequence[float], timeline: Timeline | None, share: float) -> Noisy:
        """[2, ridges, 2]: sums of each user's `foresight` beside the start, clipped to a radius.

        The first sum is of the users whose held rows are of other sessions, as far as a time or
        their sensitive inputs tell. The second is of the others. Sensitivity: twice the radius,
        also for a user who changes sides.
        """
        radius = _FORESIGHT_RADIUS * math.sqrt(len(ridges))

        def query(shard: Shard) -> np.ndarray:
            history, is_parted = self._history(shard)
            periods = timeline.periods(shard.public) if timeline else None
            by_user = foresight(history, ridges, periods).reshape(is_parted.size, -1)
            is_apart = is_parted | (timeline is not None)
            sides = [_clipped_sum(by_user[side], radius) for side in (is_apart, ~is_apart)]
            return np.reshape(sides, (2, -1, 2))

        return self._released(query, 2 * radius, share)

    def likeness(self, most_light: float, share: float) -> Noisy:
        """[2, 2]: the sums of `likeness` of the users up to a size, and of the others.

        A user stays on their side, since sizes are public. Their likeness is clipped to ±1, and
        their mean curvature lies from 0 to ¼. Sensitivity: √(4 + 1/16).
        """

        def query(shard: Shard) -> np.ndarray:
            by_user = np.clip(likeness(self._history(shard)[0]), -1, 1)
            is_light = np.ceil(_sizes(shard.public)) <= most_light
            return np.stack([is_light, ~is_light]) @ by_user

        return self._released(query, math.sqrt(4 + 1 / 16), share)

    def _history(self, shard: Shard) -> tuple[History, np.ndarray]:
        """Beside the start, and without the cap. Also the users that `drawn_by_state` parts."""
        target = self._target(shard)
        owners = shard.public.owners
        counted = target.counted / self._weights(shard.public)
        drawn, is_parted = drawn_by_state(shard.rows, owners)
        return History(owners, target.fixed_logits, target.labels, counted, drawn), is_parted

    def _gradients(self, shard: Shard, point: Point, gains: Gains) -> Clipped:
        residuals = self._residuals(shard, point.residuals, self._logits(shard, point))
        return self._clipped(shard, gains, residuals, radii(point.residuals))

    def _clipped(
        self, shard: Shard, gains: Gains, by_row: np.ndarray, radii: tuple[float, float]
    ) -> Clipped:
        """`by_row` has the weights of the other sums, and gets those of the gradient here."""
        public = shard.public

        def factors() -> np.ndarray:
            weights = self._gradient_weights(public) / self._weights(public)
            return gains.scale * weights * self._feature_factors(shard, gains)[public.owners]

        stacked = self._design.stacked(shard, gains.features)
        scaled = by_row * shard.cached(gains, factors)
        return clipped_by_user(stacked, _starts(public), scaled, np.sqrt(gains.values), radii)

    def _feature_factors(self, shard: Shard, gains: Gains) -> np.ndarray:
        """Scale each user's features to a mean squared norm of at most 1.

        No label enters them. They spare a user with few rows the clip, which would bias the fit.
        """
        public = shard.public
        squares = partial(self._squared_norms, gains=gains)
        by_row = squares(public, public=True) + squares(shard, public=False)
        means = public.by_unit(by_row * public.weights) / _sizes(public)
        return 1 / np.sqrt(np.maximum(means, 1))


def radii(residuals: Residuals) -> tuple[float, float]:
    """A and B of a gradient's clip: in proportion to a residual's ends, with A² + B² = ½."""
    width = math.sqrt(2) * math.hypot(1 - residuals.a, residuals.a)
    return (1 - residuals.a) / width, residuals.a / width


def _cap_for(sizes: Tally, mu: float, ample: float, share: float) -> UserCap:
    return UserCap.leaving(sizes, min(ample / mu, share * sizes.counts.sum()))


def _clipped_sum(by_user: np.ndarray, radius: float) -> np.ndarray:
    return radius / np.maximum(np.linalg.norm(by_user, axis=1), radius) @ by_user


def _sizes(shard: PublicShard) -> np.ndarray:
    return shard.cached(_sizes, lambda: shard.by_unit(shard.weights))


def _starts(shard: PublicShard) -> np.ndarray:
    """Each user's first row, and then the number of rows."""
    return shard.cached(_starts, lambda: np.append(0, np.cumsum(np.bincount(shard.owners))))
