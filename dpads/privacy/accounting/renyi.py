"""Rényi divergences at one order, and the epsilon that a bound on them gives.

    D(P, Q) = log E_Q[(P / Q)^order] / (order - 1)

Each mechanism is a post-processing of its dominating pair, so that pair's divergence bounds its
own. Divergences add, also if each mechanism is chosen from earlier results (Feldman and Zrnic,
2021, "Individual Privacy Accounting via a Rényi Filter", https://arxiv.org/abs/2008.11193).
"""

import math

import numpy as np
from scipy import special

from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss

# A budget stores divergences at `best_order`. To change that is to change the budget's format.
_ORDERS = 1 + 2 ** (np.arange(-160, 321) / 16)
_TAIL_SIGMAS = 15
_MOST_POINTS = 200_000
_ROUNDING = 1e-13  # Added to a step's log moment. It is far above the error of the sum.


def divergence(loss: PrivacyLoss, order: float) -> float:
    """An upper bound in both directions, except with the chance `loss.slack`."""
    log_moments = [
        order * (order - 1) * loss.mu**2 / 2,
        *(_pure_log_moment(epsilon, order) for epsilon in loss.pure),
        *(steps * _step_log_moment(z, q, kind, order) for z, q, kind, steps in loss.sampled),
    ]
    return math.fsum(log_moments) / (order - 1)


def conversion(order: float, delta: float) -> float:
    """A mechanism with the divergence D is (D + this, delta)-DP.

    That is because 1 - exp(epsilon - L) <= delta exp((order - 1) (L - D)) at every privacy loss L,
    and the right side has a mean of at most delta.
    """
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


def best_order(epsilon: float, delta: float) -> float:
    """The order at which most small Gaussian runs fit within (epsilon, delta).

    Budgets store divergences of this order, so a change to it needs a migration.
    """
    return float(max(_ORDERS, key=lambda order: (epsilon - conversion(order, delta)) / order))


def _pure_log_moment(epsilon: float, order: float) -> float:
    """Of randomized response, which dominates every mechanism with this epsilon and no delta."""
    losses = np.array([epsilon, -epsilon])
    return float(special.logsumexp(special.log_expit(losses) + (order - 1) * losses)) + _ROUNDING


def _step_log_moment(z: float, q: float, adjacency: Adjacency, order: float) -> float:
    """Of (1-q) N(0, z²) + q N(1, z²), against the same with -1 (replace-one) or 0 for the 1.

    In units of z, the integrand is analytic within π z of the real line, has no peak narrower than
    twice the spacing, and falls like a Gaussian beyond the grid. The trapezoid rule's error is then
    below the rounding's.
    """
    other = -1 if adjacency == Adjacency.REPLACE_ONE else 0
    with np.errstate(divide="ignore"):
        log_rest = np.log1p(-q)
    spacing = min(z / 8, 0.5 / math.sqrt(1 + order / z**2))
    reach = 2 * order / z + _TAIL_SIGMAS
    if 2 * reach / spacing > _MOST_POINTS:  # The moment is jointly convex, which gives a bound.
        unsampled = order * (order - 1) * ((1 - other) / z) ** 2 / 2
        return float(np.logaddexp(log_rest, math.log(q) + unsampled))
    points = math.ceil(reach / spacing)
    sigmas = np.arange(-points, points + 1) * spacing
    log_weights = special.log_softmax(-(sigmas**2) / 2)

    def log_ratio(shift: float) -> np.ndarray:
        return np.logaddexp(log_rest, math.log(q) + shift / z * (sigmas - shift / z / 2))

    pair = log_ratio(1), log_ratio(other)
    both_directions = [
        special.logsumexp(log_weights + second + order * (first - second))
        for first, second in (pair, pair[::-1])
    ]
    return float(max(both_directions)) * (1 + 1e-9) + _ROUNDING
