"""Two searches: the least noise for an epsilon, and the largest epsilon for a share of a total."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from scipy import optimize

from dpads.errors import InputError, require_positive
from dpads.privacy.accounting.loss import PrivacyLoss

NOISE_RANGE = (0.005, 100_000.0)
_TOLERANCE = 1e-4

T = TypeVar("T")

_FULL_ENOUGH = 0.99
_MOST_TRIES = 12


def calibrate(epsilon_of: Callable[[float], float], epsilon: float) -> float:
    """Returns a noise multiplier z, within 0.1% of the least, with epsilon_of(z) <= epsilon."""
    require_positive("epsilon", epsilon)
    epsilon_of = functools.cache(epsilon_of)
    least, most = NOISE_RANGE
    low = high = 1.0
    while epsilon_of(high) > epsilon:
        if high == most:
            raise InputError(f"epsilon {epsilon:g} needs a noise multiplier above {most:g}.")
        low = high
        high = min(high * 4, most)
    while epsilon_of(low) <= epsilon:
        if low == least:
            return least
        low, high = max(low / 1.5, least), low

    def excess(noise: float) -> float:
        # Nearly linear in the noise, so the search takes few steps.
        return 1 - epsilon / max(epsilon_of(noise), 1e-9 * epsilon)

    noise = optimize.brentq(excess, low, high, rtol=_TOLERANCE)
    scale = 10 ** (4 - math.floor(math.log10(noise)))
    noise = math.ceil(noise * scale) / scale
    while epsilon_of(noise) > epsilon:
        noise = round(noise * scale + 1) / scale
    return float(noise)


@dataclass(frozen=True)
class Allowance:
    """A run's epsilon does not settle what it takes of a total: its mechanisms matter too.

    Attributes:
        epsilon, delta: a first guess of the run's, and the delta to state it at.
        load: the share of the allowance that a loss takes. It fits if that is at most 1.
    """

    epsilon: float
    delta: float
    load: Callable[[PrivacyLoss], float]

    def fill(self, plan: Callable[[float], tuple[T, PrivacyLoss]]) -> tuple[float, T]:
        """The largest epsilon, within about 1%, whose plan fits; and that plan."""
        fitting = None
        too_large = math.inf
        epsilon = rounded_down(self.epsilon)
        for _ in range(_MOST_TRIES):
            planned, loss = plan(epsilon)
            load = self.load(loss)
            if load <= 1:
                fitting = epsilon, planned
            else:
                too_large = epsilon
            low = fitting[0] if fitting else 0.0
            if _FULL_ENOUGH <= load <= 1 or low >= _FULL_ENOUGH * too_large:
                break
            epsilon *= 0.997 / min(max(load, 0.1), 10)
            epsilon = rounded_down(epsilon if low < epsilon < too_large else (low + too_large) / 2)
        if fitting is None:
            raise InputError(
                "No epsilon fits this run's share. Its delta is too small for so many runs with "
                "sampling; use a larger delta, or fewer runs."
            )
        return fitting


def rounded_down(epsilon: float) -> float:
    """Rounds to four digits, so that a resume on another machine finds the same one."""
    scale = 10 ** (3 - math.floor(math.log10(epsilon)))
    return math.floor(epsilon * scale) / scale
