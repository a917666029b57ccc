"""Public weights for users' rows, which follow from how many rows each user has.

Noise is scaled to the most that one user may add. If that is what the heaviest user adds, all
others drown. If it is what a light one adds, the model is that of light users, who behave
differently. So rows count alike up to a *cap*, which rises as far as the noise allows.

A user's *size* is the sum of their rows' weights before that, which is usually their number.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize

from dpads.data.tally import Tally

_MOST_POWER = 4.0


@dataclass(frozen=True)
class UserCap:
    """All rows of a user of the size n weigh rows min(n / rows, 1)^power together."""

    rows: float
    power: float = 1.0

    @classmethod
    def leaving(cls, sizes: Tally, users: float) -> Self:
        """With the highest cap under which all users weigh as much as so many at the cap."""

        def excess(cap: float) -> float:
            return np.minimum(sizes.values / cap, 1) @ sizes.counts - users

        least, most = sizes.values[[0, -1]].astype(float)
        return cls(most if excess(most) >= 0 else optimize.brentq(excess, least, most))

    def balanced(self, sizes: Tally) -> Self:
        """Makes up for the cap, by giving light users less too.

        The weighted mean of log n is then that of the rows, and so is that of whatever changes
        evenly with log n.
        """
        logs = np.log(sizes.values / self.rows)
        wanted = np.average(logs, weights=sizes.values * sizes.counts)

        def excess(power: float) -> float:
            weights = sizes.counts * np.exp(power * np.minimum(logs, 0))
            return np.average(logs, weights=weights) - wanted

        if excess(1) >= -1e-9:
            return self
        if excess(_MOST_POWER) <= 0:
            return type(self)(self.rows, _MOST_POWER)
        return type(self)(self.rows, optimize.brentq(excess, 1, _MOST_POWER))

    def factors(self, sizes: np.ndarray) -> np.ndarray:
        """For each user, what multiplies their rows' weights. It is at most 1, and rows / n."""
        return self.rows / sizes * np.minimum(sizes / self.rows, 1) ** self.power
