"""Learns how personal offsets are made, from a few noisy sums over the users."""

import math

import numpy as np
from scipy import special

from dpads.linear.offsets import USUAL_RIDGE, OffsetRule
from dpads.linear.user_sums import UserSums

_RIDGES = (0.5, USUAL_RIDGE, 8.0, 32.0)
_CHOICE_SHARE = 0.4
_FOR_SIZES = 300  # The users times mu with which their sizes can tell sessions.
_DOUBT = 4.0  # The log odds that are asked of a sign of sessions.
_LIKENESS_SPREAD = 0.4  # From one user to the next.
_TRUST_SPREAD = 0.6  # The deviation that is expected before any evidence.
_FIRM_TRUST = 0.6  # Less is cut further: it gains little, and may not hold on later rows.
_UNKNOWN = OffsetRule(USUAL_RIDGE, 0.0)


def offsets_share(users: int, mu: float, is_timed: bool) -> float:
    """Of the budget: enough to tell a trust to about 0.05, within bounds.

    Without a time it includes `_lasting_part`, where that is cheap.
    """
    for_trust = float(np.clip((150 / (users * mu)) ** 2, 0.005, 0.04))
    for_sizes = (_FOR_SIZES / (users * mu)) ** 2
    return for_trust if is_timed or for_sizes > 0.02 else for_trust + for_sizes


def learn_offset_rule(sums: UserSums, earlier: OffsetRule | None) -> OffsetRule:
    """Spends all of the sums' budget. The offsets are for the sums' start.

    One sum chooses the ridge, and the next measures the trust with it. Without evidence the rule
    stays the `earlier` run's, and else it makes no offsets.

    Rows of one session share their labels, and so held rows that share sessions with the others
    overrate an offset. Users with such rows count only while the others tell too little. Without a
    time no rows are surely of other sessions, so only the lasting part of the trust is kept.
    """
    earlier = earlier or _UNKNOWN
    timeline = sums.timeline()
    lasting = 1.0 if timeline else _lasting_part(sums)
    left = sums.budget.remaining
    sides = 1 if timeline else 2

    ridges = sorted({*_RIDGES, earlier.ridge})
    noisy = sums.foresight(ridges, timeline, _CHOICE_SHARE * left)
    slopes, falls = noisy.value[:sides].T
    trusts = _trusts(slopes, falls, noisy.stddev, earlier.trust)
    by_side = trusts[:, None] * slopes - trusts[:, None] ** 2 * falls / 2
    gains = by_side.sum(1, where=falls > noisy.stddev)  # A side without users is noise alone.
    gains[ridges.index(earlier.ridge)] += 2 * noisy.stddev  # Another must be clearly better.
    ridge = ridges[gains.argmax()]

    noisy = sums.foresight([ridge], timeline, (1 - _CHOICE_SHARE) * left)
    slopes, falls = noisy.value[:sides, 0].T
    stddev = math.sqrt(noisy.stddev**2 + sums.units)  # With the users' own chance.
    of_all = _trusts(slopes, falls, stddev, earlier.trust)
    of_apart = _trusts(slopes[:1], falls[:1], stddev, earlier.trust)
    trust = lasting * float(of_all + _chance(falls[0] / stddev) * (of_apart - of_all))
    return OffsetRule(ridge, trust * min(trust / _FIRM_TRUST, 1))


def _lasting_part(sums: UserSums) -> float:
    """Of what a usual row's user shows, the part that will hold in their next session.

    A user's own rate makes any two of their rows alike. A session does so only for its own rows,
    which are ever fewer of the pairs as the user's number of rows n grows:

        likeness / curvature = lasting + passing / n

    The lighter half of the users and the heavier one give two points of that line. Where all users
    have one size, or noise could explain the difference, all is taken to last.
    """
    has_pairs = sums.sizes.values > 1
    sizes = sums.sizes.values[has_pairs]
    counts = sums.sizes.counts[has_pairs]
    share = max((_FOR_SIZES / (sums.units * sums.budget.mu)) ** 2, 0.01)
    if sizes.size < 2 or share > 0.9:
        return 1.0
    most_light = sizes[np.abs(counts.cumsum()[:-1] - counts.sum() / 2).argmin()]
    halves = np.stack([sizes <= most_light, sizes > most_light])
    users = halves @ counts
    inverse_sizes = halves @ (counts / sizes) / users

    noisy = sums.likeness(most_light, share)
    alike, curvatures = noisy.value.T
    curvatures = _curvatures(curvatures, users, noisy.stddev)
    light, heavy = alike / curvatures
    error = math.hypot(*np.sqrt(noisy.stddev**2 + _LIKENESS_SPREAD**2 * users) / curvatures)
    if light <= max(heavy, 0):
        return 1.0
    passing = (light - heavy) / (inverse_sizes[0] - inverse_sizes[1])
    lasting = max(heavy - passing * inverse_sizes[1], 0)
    part = lasting / (lasting + passing * counts.sum() / (counts @ sizes))
    return float(1 - _chance((light - heavy) / error) * (1 - part))


def _chance(deviations: float) -> float:
    """That a sum which lies so far above 0 is more than noise."""
    return float(special.expit(max(deviations, 0) ** 2 / 2 - _DOUBT))


def _curvatures(noisy: np.ndarray, users: np.ndarray, stddev: float) -> np.ndarray:
    """Each half's sum. As far as it is noise, it is its part of both halves' sum."""
    pooled = max(noisy.sum(), stddev, 1e-12) * users / users.sum()
    trust = 1 / (1 + (4 * stddev / pooled) ** 2)
    return np.maximum(pooled + trust * (noisy - pooled), pooled / 100)


def _trusts(slopes: np.ndarray, falls: np.ndarray, stddev: float, expected: float) -> np.ndarray:
    """The most likely trust, if each slope of the last axis is that times its fall, plus noise."""
    falls = np.maximum(falls - stddev, 0)
    doubt = (stddev / _TRUST_SPREAD) ** 2 + 1e-12
    found = (slopes * falls).sum(-1) + doubt * expected
    return np.clip(found / (np.square(falls).sum(-1) + doubt), 0, 1)
