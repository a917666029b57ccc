"""How much each row counts in a private evaluation by user, so that all rows can count.

The noise grows with the most that one user counts for. Dropping or shrinking the heavy users' rows
would tilt every figure towards the light users. Instead, the users with more than T rows share
their rows out equally: each counts for K rows, the mean of their sizes, so a row of a user with n
rows has the factor K / n. All other rows have the factor 1. The heavy users keep their true share
of the log, and the only bias is in how they differ among themselves.

The factors follow from the users' sizes, which neighbouring logs share.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpads.data.users import UserRows

# A sum's noise is about K / mu rows, and a row that is moved to another user errs by about
# 1 / _NOISE_PER_MOVED_ROW as much as a row of that noise.
_NOISE_PER_MOVED_ROW = 150.0
# How far the users who give up rows differ on average from those who take them, in a row's standard
# deviations. Both numbers were set on the training rows of real logs.
_TREND = 0.15


@dataclass(frozen=True, eq=False)
class Balance:
    """The factors of some rows.

    Attributes:
        owners, factors: each row's unit, and how much the row counts.
        most_rows: K, the most that one unit's factors add up to.
    """

    owners: np.ndarray
    factors: np.ndarray
    most_rows: float

    @classmethod
    def of(cls, users: UserRows, mu: float) -> Self:
        """With the T that makes noise and bias least together. With an infinite mu, none moves."""
        sizes = np.diff(users.starts)
        owners = np.empty(users.rows.size, np.int64)
        owners[users.rows] = np.repeat(np.arange(sizes.size), sizes)
        least, most_rows = _heavy_users(sizes, mu)
        factors = np.where(sizes >= least, most_rows / sizes, 1.0)
        return cls(owners, factors[owners], most_rows)

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, owners=self.owners[rows], factors=self.factors[rows])

    def variances(self) -> tuple[float, float]:
        """Of a sum over these rows, in those of independent rows, if a user's rows are all alike.

        Returns:
            That of its difference from the sum on other users; and that of its difference from
            the sum on these users without factors. Both allow for a trend with the users' size.
        """
        counted = np.bincount(self.owners, self.factors)
        moved = counted - np.bincount(self.owners)
        of_trend = (_TREND * np.abs(moved).sum() / 2) ** 2
        total = counted.sum()
        return (counted @ counted + of_trend) / total, (moved @ moved + of_trend) / total


def _heavy_users(sizes: np.ndarray, mu: float) -> tuple[int, float]:
    """The least size of a heavy user, and the mean of their sizes."""
    values, counts = np.unique(sizes, return_counts=True)
    users_from = np.append(np.cumsum(counts[::-1])[::-1], 0)
    rows_from = np.append(np.cumsum((values * counts)[::-1])[::-1], 0)
    means = rows_from[:-1] / users_from[:-1]
    above = np.searchsorted(values, means, "right")
    moved = rows_from[above] - means * users_from[above]
    noise = _NOISE_PER_MOVED_ROW * means / mu
    best = np.hypot(noise, moved).argmin()
    return int(values[best]), float(means[best])
