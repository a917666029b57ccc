"""A round of the linear fit: noisy, preconditioned gradient descent, with learned ridges."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from dpads.linear.by_row import Gains, Point, Residuals, probabilities
from dpads.linear.labels import Labels
from dpads.linear.layout import Features
from dpads.linear.settings import LinearSettings
from dpads.linear.steps import LongSteps, Steps
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums, radii

CURVATURE_SHARE = 0.01  # Of the budget, in each round but the first.
_OVERLAP_LEFT = 0.2  # Of the overlap, beside the shift of all logits: see `LongSteps`.
_SESSIONS = np.geomspace(1, 32, 6)
_USERS_CLIP_SHARE = 0.025  # Of a round's, to fit users' gradients to their clip.
_USUALLY_LEFT = (0.8, 0.15)  # By that clip: the mean and the deviation that are expected.


@dataclass(frozen=True)
class State:
    """The fit between two rounds.

    Attributes:
        estimate: each weight without shrinkage, from the rounds so far.
        precision: one over the variance of the noise in those rounds' gradient.
        influence: how far a unit of gradient moves each weight.
        variance: of each weight, by noise and by chance.
        pull: the share of its estimate that each weight has taken.
        scales: for each basis, the size of its weights.
        sessions: for each basis, how many rows are one piece of evidence.
        mean_curvature: of the rows' losses.
        has_slowed: `LongSteps` were too long for this log.
    """

    point: Point
    estimate: np.ndarray
    precision: np.ndarray
    influence: np.ndarray
    variance: np.ndarray
    pull: np.ndarray
    scales: np.ndarray
    sessions: np.ndarray
    mean_curvature: float
    has_slowed: bool = False

    @classmethod
    def first(cls, sums: Sums, labels: Labels) -> "State":
        """Without features. A new model predicts the labels' mean."""
        residuals = Residuals.around(labels.base_logit, bounded=sums.budget.mu < math.inf)
        constant = 0.0 if sums.start else labels.base_logit - labels.exposure
        nothing = np.zeros(0)
        point = Point(Features.none(), nothing, constant, residuals)
        curvature = _base_curvature(labels, residuals)
        return cls(point, nothing, nothing, nothing, nothing, nothing, nothing, nothing, curvature)

    def with_scales_up_to(self, ceilings: np.ndarray) -> "State":
        return replace(self, scales=np.minimum(self.scales, ceilings))

    def with_features(self, features: Features) -> "State":
        """With more features after these, whose weights are zero."""

        def padded(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.zeros(len(features) - values.size))

        return replace(
            self,
            point=replace(self.point, features=features, weights=padded(self.point.weights)),
            estimate=padded(self.estimate),
            precision=padded(self.precision),
            influence=padded(self.influence),
            variance=padded(self.variance),
            pull=padded(self.pull),
            scales=np.append(self.scales, features.priors[self.scales.size :]),
            sessions=np.append(self.sessions, np.ones(features.priors.size - self.scales.size)),
        )


def descend(
    state: State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    steps: int,
    share: float,
    is_first: bool,
) -> State:
    """One round, which spends `share` on gradients. For each feature, with

        g(w)       the noisy sum of its residuals at the weights w, with the variance v
        curvature  the sum of its rows' curvatures
        scale      the size of its basis's weights
        dispersion that of the labels, times its basis's rows a session

    it looks for the weights w at which the gradient equals the ridge's pull:

        gradient = trust g(w) + (1 - trust) curvature (estimate - w)
        ridge    = (dispersion + noise_ridge trust v / curvature) / scale²
        step     = (gradient - ridge w) / ((curvature + ridge) (overlap + damping))

    `estimate` stands for the earlier rounds' gradients, and `trust` weighs the two by their
    precision. `overlap` is how many features a row has that are free to move. The `Steps` have
    momentum. The result is their mean, which averages their noise, and a last step
    along their mean gradient.
    """
    point = state.point
    features = point.features
    clips_users = isinstance(sums, UserSums) and point.residuals.bounded
    clip_share = clips_users * _USERS_CLIP_SHARE * share
    share -= clip_share
    stddev = sums.budget.stddev(1, share)
    mean_curvature = state.mean_curvature
    if not is_first:
        mean_curvature = _mean_curvature(state, sums, labels)
    curvature = features.size * mean_curvature
    gains = _gains(state, sums, labels, settings, curvature, stddev)
    left = _clip_factors(gains, labels)
    if isinstance(sums, UserSums) and clip_share:
        gains, left = _fitted_to_users(gains, point, sums, mean_curvature, clip_share)
    unit = 1 / (np.sqrt(gains.values) * left)  # Undoes both.
    if not is_first:
        # Where positives are rare, some features' losses curve far more than the mean.
        noisy = sums.curvatures(point, gains, CURVATURE_SHARE * 3 / 4)
        error = noisy.stddev * unit / curvature
        curvature = curvature + np.maximum(noisy.value * unit - curvature, 0) / (1 + 2 * error**2)

    trust = 1 / (1 + settings.memory * state.precision * (stddev * unit) ** 2)
    variance = trust * (stddev * unit) ** 2
    scale = state.scales[features.basis]
    # What is sensitive is mostly a user's own, so their many rows tell little of it for others.
    alike = np.where(features.public, 1, np.sqrt(features.repeats)) if settings.is_for_others else 1
    dispersion = labels.dispersion * alike * state.sessions[features.basis]
    ridge = (dispersion + settings.noise_ridge * variance / curvature) / scale**2
    influence = 1 / (curvature + ridge)
    overlap = features.mass @ (curvature * influence) / labels.count
    rate = influence / (overlap + settings.damping)
    moves = Steps(rate)
    if settings.is_long:
        left = 1 if state.has_slowed else _OVERLAP_LEFT
        speed = (overlap + settings.damping) / (left * overlap + settings.damping)
        by_feature = curvature * features.mass / features.size
        moves = LongSteps(rate, speed, by_feature, labels.count * mean_curvature)

    weights = point.weights
    mean_weights = np.zeros(len(features))
    mean_gradient = np.zeros(len(features))
    for part in moves.shares(steps):
        measured = sums.gradient(replace(point, weights=weights), gains, part * share).value * unit
        sums.bar(sums.passes(1))
        gradient = trust * measured + (1 - trust) * curvature * (state.estimate - weights)
        mean_weights += part * weights
        mean_gradient += part * gradient
        weights = weights + moves.step(gradient - ridge * weights)

    estimate = mean_weights + mean_gradient / curvature
    chance = labels.dispersion * alike / curvature
    scales, sessions = _scales(
        features, estimate, chance, variance / curvature**2, settings.is_timed
    )
    return State(
        replace(point, weights=mean_weights + moves.last(mean_gradient - ridge * mean_weights)),
        estimate,
        1 / variance if stddev else np.zeros(len(features)),
        influence,
        influence**2 * (variance + dispersion * curvature),
        influence * curvature,
        scales,
        sessions,
        mean_curvature,
        state.has_slowed or moves.has_slowed,
    )


def _base_curvature(labels: Labels, residuals: Residuals) -> float:
    p = probabilities(np.array(labels.base_logit))
    return float(residuals.weights(p) * p * (1 - p)) * labels.information


def _mean_curvature(state: State, sums: Sums, labels: Labels) -> float:
    """Measured anew. Where the noise is as large as the last value, that is the better guess."""
    residuals = state.point.residuals
    noisy = sums.total_curvature(state.point, CURVATURE_SHARE / 4)
    last = state.mean_curvature
    error = noisy.stddev / (labels.count * last)
    found = last + (float(noisy.value) / labels.count - last) / (1 + (2 * error) ** 2)
    return min(max(found, _base_curvature(labels, residuals) / 20), residuals.most_curvature)


def _gains(
    state: State,
    sums: Sums,
    labels: Labels,
    settings: LinearSettings,
    curvature: np.ndarray,
    stddev: float,
) -> Gains:
    """Gives all features that can be learned the same loss to noise, and the others little.

        signal = curvature scale² / dispersion
        own    = height / √repeats
        gain   = stddev² k own / curvature / (1 + (own signal) ** -gain_power)

    The height is the one at which a unit's mean squared norm, sum(cost repeats gain), is `fill`.
    """
    features = state.point.features
    if not stddev:
        return Gains(features, np.ones(len(features)), state.point.residuals)
    signal = curvature * (state.scales**2 / state.sessions)[features.basis] / labels.dispersion
    variance = stddev**2 * sums.most_weight

    def at(log_height: float) -> np.ndarray:
        own = math.exp(log_height) / np.sqrt(features.repeats)
        return variance * own / curvature / (1 + (own * signal) ** -settings.gain_power)

    cost = features.cost * features.repeats
    # As arguments, since SciPy holds the function in a cycle that only a collection would free.
    given = at, cost, settings.fill
    values = at(
        optimize.brentq(lambda x, at, cost, fill: cost @ at(x) - fill, -60, 60, given, 0.01)
    )
    return Gains(features, values, state.point.residuals)


def _fitted_to_users(
    gains: Gains, point: Point, sums: UserSums, mean_curvature: float, share: float
) -> tuple[Gains, float]:
    """Scales the gains so that a usual user's gradient just fits the clip.

    Returns:
        Those gains, and about what their scale and the clip make of a gradient.
    """
    values = gains.values / (gains.features.cost @ gains.values)
    most = radii(point.residuals)[0] / (1 - point.residuals.a)  # No single row is ever clipped.
    guess = min(0.5 / math.sqrt(sums.most_weight * mean_curvature), most)
    gains = replace(gains, values=values, scale=guess)
    size = sums.mean_log_size(point, gains, share / 2)
    excess = float(size.value) / (1 + size.stddev**2)
    gains = replace(gains, scale=min(guess / math.exp(excess), most))
    left = sums.mean_clip_factor(point, gains, share / 2)
    usual, spread = _USUALLY_LEFT
    found = usual + (float(left.value) - usual) / (1 + (left.stddev / spread) ** 2)
    return gains, gains.scale * min(max(found, 0.1), 1)


def _clip_factors(gains: Gains, labels: Labels) -> np.ndarray | float:
    """About what the clip leaves of each feature. A row that has it is usual in the other bases."""
    if not gains.residuals.bounded:
        return 1.0
    features = gains.features
    squares = features.cost * gains.values
    others = squares.sum() - np.bincount(features.basis, squares)[features.basis]
    own = gains.values * np.minimum(features.cost * labels.count / features.mass, 1)
    return 1 / np.sqrt(np.maximum(others + own, 1))


def _scales(
    features: Features, estimate: np.ndarray, chance: np.ndarray, noise: np.ndarray, is_timed: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Empirical Bayes: each basis's scale and its rows a session, under log-normal priors.

    Each estimate is taken to be normal, with the variance scale² + session chance + noise. Chance
    falls with a feature's rows and the scale does not, which tells the two apart. Without a time,
    the rows to predict may be of the same sessions, so a session is 1.
    """
    scales = np.geomspace(0.01, 3, 20)
    sessions = _SESSIONS if is_timed else _SESSIONS[:1]
    log_odds = -(np.log(scales[:, None] / features.priors) ** 2) / 2
    log_odds = log_odds - np.log(sessions)[:, None, None] ** 2 / 2
    is_real = (features.mass / features.size).astype("f4")  # The chance that any row has it.
    squares = np.square(estimate, dtype="f4")
    bases, firsts = np.unique(features.basis, return_index=True)
    for plane, session in zip(log_odds, sessions, strict=True):
        errors = (session * chance + noise).astype("f4")
        for row, scale in zip(plane, scales, strict=True):
            variances = errors + np.float32(scale**2)
            misfit = (np.log(variances) + squares / variances) * is_real
            row[bases] -= np.add.reduceat(misfit, firsts, dtype=float) / 2
    posterior = special.softmax(log_odds, axis=(0, 1))
    return scales @ posterior.sum(0), np.exp(np.log(sessions) @ posterior.sum(1))
