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
from dataclasses import replace

import numpy as np

from dpads.data.shards import PublicShard, Shard
from dpads.data.tally import Tally
from dpads.linear.by_row import (
    ByRow,
    Clip,
    Gains,
    OfRows,
    Point,
    Residuals,
    probabilities,
    user_sizes,
)
from dpads.linear.layout import Layout
from dpads.linear.offsets import History, drawn_by_state, foresight, likeness
from dpads.linear.sums import Noisy, Split, Sums, probes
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

    def _first_cap(self) -> UserCap:
        self.sizes = self._exact(lambda shard: Tally.of(np.ceil(user_sizes(shard))))
        return _cap_for(self.sizes, self.budget.mu, *_TO_FIT)

    def balanced(self) -> "UserSums":
        other = copy.copy(self)
        capped = _cap_for(self.sizes, self.budget.mu, *_TO_CALIBRATE)
        other._by_row = replace(self._by_row, cap=capped.balanced(self.sizes))
        other._growth = other._growth_needed()
        return other

    @property
    def most_weight(self) -> float:
        assert self._by_row.cap
        return self._by_row.cap.rows

    def _parts(self, shares: Sequence[float]) -> list[GaussianBudget]:
        """A user may have rows in every part, and so pays for all."""
        return super()._parts([share / sum(shares) for share in shares])

    def repeats(self, layout: Layout, is_public: np.ndarray) -> np.ndarray:
        """A sensitive feature is taken to be the same in all rows of a user."""
        by_row = self._by_row

        def query(shard: PublicShard) -> tuple:
            weights = by_row.gradient_weights(shard)
            unclipped = np.ones(is_public.size), (math.inf, math.inf)
            by_user = clipped_by_user(
                layout, shard, _starts(shard), weights, *unclipped, True, True
            )
            by_pattern = np.zeros(layout.matrix.shape[0])
            for design, own in layout.places(public=True):
                design.encoded(shard).add_by_pattern(weights**2, by_pattern[own], power=2)
            of_sensitive = np.square(shard.by_unit(weights)).sum(), weights @ weights
            return by_user.total, by_pattern, *of_sensitive

        together, by_pattern, *of_sensitive = self._exact(query)
        of_public = together / np.maximum(layout.matrix.power(2).T @ by_pattern, 1e-300)
        ratios = np.where(is_public, of_public, np.divide(*of_sensitive))
        return 1 + _CORRELATION * np.maximum(ratios - 1, 0)

    def gradient(self, point: Point, gains: Gains, share: float) -> Noisy:
        """The sum of the users' gradients, each clipped by `radii`. Sensitivity: 1."""
        if not gains.residuals.bounded:
            return super().gradient(point, gains, share)
        gradients = self._gradients(point, gains)
        return self._released(self._total(lambda shard: gradients(shard).total), 1.0, share)

    def curvatures(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Like `gradient`, with h for r and a clip to the norm a (1 - a).

        Sensitivity: √2 a (1 - a), since no coordinate is negative.
        """
        if not gains.residuals.bounded:
            return super().curvatures(point, gains, share)
        radius = point.residuals.most_curvature
        clipped = self._clipped(gains, self._by_row.curvatures_at(point), (radius, radius))
        total = self._total(lambda shard: clipped(shard).total)
        return self._released(total, math.sqrt(2) * radius, share)

    def mean_log_size(self, point: Point, gains: Gains, share: float) -> Noisy:
        """Of the users' gradients before the clip, where a size of 1 just fits."""
        gradients = self._gradients(point, gains)

        def by_user(shard: Shard) -> np.ndarray:
            return 0.5 + np.log(gradients(shard).sizes + 1e-9) / (2 * _LOG_SIZES)

        value, stddev = self._mean(by_user, share)
        return Noisy(2 * _LOG_SIZES * (value - 0.5), 2 * _LOG_SIZES * stddev)

    def mean_clip_factor(self, point: Point, gains: Gains, share: float) -> Noisy:
        """What the clips leave of the users' gradients."""
        gradients = self._gradients(point, gains)
        clip = gains.clip

        def by_user(shard: Shard) -> np.ndarray:
            return _feature_factors(shard, clip) / np.maximum(gradients(shard).sizes, 1)

        return self._mean(by_user, share)

    def _mean(self, by_user: Callable[[Shard], np.ndarray], share: float) -> Noisy:
        """The weighted mean of a number from 0 to 1 for each user. Its sum's sensitivity: k."""
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            weights = shard.public.by_unit(by_row.weights(shard.public))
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
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            part, rest = split(shard)
            logits = constant + factor * part + rest
            probed = probes(part, width) * by_row.residuals(shard, residuals, logits)
            by_user = np.stack([shard.public.by_unit(each) for each in probed], 1)
            return _clipped_sum(by_user, radius)

        return self._noisy(query, 2 * radius, share)

    def foresight(self, ridges: Sequence[float], timeline: Timeline | None, share: float) -> Noisy:
        """[2, ridges, 2]: sums of each user's `foresight` beside the start, clipped to a radius.

        The first sum is of the users whose held rows are of other sessions, as far as a time or
        their sensitive inputs tell. The second is of the others. Sensitivity: twice the radius,
        also for a user who changes sides.
        """
        radius = _FORESIGHT_RADIUS * math.sqrt(len(ridges))
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            history, is_parted = _history(shard, by_row)
            periods = timeline.periods(shard.public) if timeline else None
            by_user = foresight(history, ridges, periods).reshape(is_parted.size, -1)
            is_apart = is_parted | (timeline is not None)
            sides = [_clipped_sum(by_user[side], radius) for side in (is_apart, ~is_apart)]
            return np.reshape(sides, (2, -1, 2))

        return self._released(self._total(query), 2 * radius, share)

    def likeness(self, most_light: float, share: float) -> Noisy:
        """[2, 2]: the sums of `likeness` of the users up to a size, and of the others.

        A user stays on their side, since sizes are public. Their likeness is clipped to ±1, and
        their mean curvature lies from 0 to ¼. Sensitivity: √(4 + 1/16).
        """
        by_row = self._by_row

        def query(shard: Shard) -> np.ndarray:
            by_user = np.clip(likeness(_history(shard, by_row)[0]), -1, 1)
            is_light = np.ceil(user_sizes(shard.public)) <= most_light
            return np.stack([is_light, ~is_light]) @ by_user

        return self._released(self._total(query), math.sqrt(4 + 1 / 16), share)

    def _gradients(self, point: Point, gains: Gains) -> Callable[[Shard], Clipped]:
        return self._clipped(gains, self._by_row.residuals_at(point), radii(point.residuals))

    def _clipped(
        self, gains: Gains, of_rows: OfRows, radii: tuple[float, float]
    ) -> Callable[[Shard], Clipped]:
        """`of_rows` has the weights of the other sums, and gets those of the gradient here."""
        by_row = self._by_row
        clip = gains.clip
        scale = gains.scale

        def factors(shard: Shard) -> list[np.ndarray]:
            public = shard.public
            weights = by_row.gradient_weights(public) / by_row.weights(public)
            return [scale * weights * _feature_factors(shard, clip)[public.owners]]

        def clipped(shard: Shard) -> Clipped:
            scaled = of_rows(shard) * shard.cached(clip, lambda: factors(shard))[0]
            starts = _starts(shard.public)
            return clipped_by_user(clip.layout, shard, starts, scaled, clip.roots, radii)

        return clipped


def _feature_factors(shard: Shard, clip: Clip) -> np.ndarray:
    """Scale each user's features to a mean squared norm of at most 1.

    No label enters them. They spare a user with few rows the clip, which would bias the fit.
    """
    public = shard.public
    squares = clip.public(public) + clip.sensitive(shard)
    means = public.by_unit(squares * public.weights) / user_sizes(public)
    return 1 / np.sqrt(np.maximum(means, 1))


def _history(shard: Shard, by_row: ByRow) -> tuple[History, np.ndarray]:
    """Beside the start, and without the cap. Also the users that `drawn_by_state` parts."""
    labels, counted = by_row.target(shard)
    owners = shard.public.owners
    counted = counted / by_row.weights(shard.public)
    logits = by_row.start.logits(shard)
    if by_row.channel:
        errors = by_row.errors(shard.public)
        labels, counted = errors.as_exact(labels, counted, probabilities(logits))
    drawn, is_parted = drawn_by_state(shard.rows, owners)
    return History(owners, logits, labels, counted, drawn), is_parted


def radii(residuals: Residuals) -> tuple[float, float]:
    """A and B of a gradient's clip: in proportion to a residual's ends, with A² + B² = ½."""
    width = math.sqrt(2) * math.hypot(1 - residuals.a, residuals.a)
    return (1 - residuals.a) / width, residuals.a / width


def _cap_for(sizes: Tally, mu: float, ample: float, share: float) -> UserCap:
    return UserCap.leaving(sizes, min(ample / mu, share * sizes.counts.sum()))


def _clipped_sum(by_user: np.ndarray, radius: float) -> np.ndarray:
    return radius / np.maximum(np.linalg.norm(by_user, axis=1), radius) @ by_user


def _starts(shard: PublicShard) -> np.ndarray:
    """Each user's first row, and then the number of rows."""
    return shard.cached(_starts, lambda: [np.append(0, np.bincount(shard.owners).cumsum())])[0]
