"""Learns how personal offsets are made, from two noisy sums over the users."""

import numpy as np

from dpads.linear.offsets import USUAL_RIDGE, OffsetRule
from dpads.linear.user_sums import UserSums

_RIDGES = (0.5, USUAL_RIDGE, 8.0, 32.0)
_CHOICE_SHARE = 0.4
_TRUST_SPREAD = 0.6  # The deviation that is expected before any evidence.
_FIRM_TRUST = 0.6  # Less is cut further: it gains little, and may not hold on later rows.
_UNKNOWN = OffsetRule(USUAL_RIDGE, 0.0)


def offsets_share(users: int, mu: float) -> float:
    """Of the budget: enough to tell a trust to about 0.05, within bounds."""
    return float(np.clip((150 / (users * mu)) ** 2, 0.005, 0.04))


def learn_offset_rule(sums: UserSums, earlier: OffsetRule | None) -> OffsetRule:
    """Spends all of the sums' budget. The offsets are for the sums' start.

    The first sum chooses the ridge, and the second measures the trust with it. Without evidence the
    rule stays the `earlier` run's, and else it makes no offsets.
    """
    earlier = earlier or _UNKNOWN
    timeline = sums.timeline()
    ridges = sorted({*_RIDGES, earlier.ridge})
    noisy = sums.foresight(ridges, timeline, _CHOICE_SHARE)
    slopes, falls = noisy.value.T
    trusts = _trusts(slopes, falls, noisy.stddev, earlier.trust)
    gains = trusts * slopes - trusts**2 * falls / 2
    gains[ridges.index(earlier.ridge)] += 2 * noisy.stddev  # Another must be clearly better.
    ridge = ridges[gains.argmax()]

    noisy = sums.foresight([ridge], timeline, 1 - _CHOICE_SHARE)
    slope, fall = noisy.value[0]
    stddev = np.sqrt(noisy.stddev**2 + sums.units)  # With the users' own chance.
    trust = float(_trusts(slope, fall, stddev, earlier.trust))
    return OffsetRule(ridge, trust * min(trust / _FIRM_TRUST, 1))


def _trusts(slopes: np.ndarray, falls: np.ndarray, stddev: float, expected: float) -> np.ndarray:
    """The most likely trust, if a slope is the trust times its fall, plus noise."""
    falls = np.maximum(falls - stddev, 0)
    doubt = (stddev / _TRUST_SPREAD) ** 2 + 1e-12
    return np.clip((slopes * falls + doubt * expected) / (falls**2 + doubt), 0, 1)
