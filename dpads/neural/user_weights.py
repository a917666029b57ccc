"""How much each user's rows count in the towers' training, where no bound on them was given.

A user's number of rows n is public, so all of this may depend on it. No guarantee rests on these
weights: a user's sum is clipped after them. It needs no TensorFlow.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dpads.data.partition import places_within
from dpads.data.selection import Lottery, bound_users
from dpads.data.table import Table
from dpads.data.users import UserRows
from dpads.privacy.randomness import Key

LABEL_ROWS = 8  # Of a user, whose labels share the epsilon of randomized response.
_MOST_DRAWN = 128
_LEAST_DRAWN = 8
_BATCH_ROWS = 1 << 17  # What a step's memory allows, on average.
_USUAL_CALIBRATION_NORM = 0.25  # Of a row's vector, as a share of the largest.


@dataclass(frozen=True)
class UserWeights:
    """The rows that a step of DP-SGD reads of a user, and their weights.

    A step draws d = min(n, drawn) of the user's rows afresh. The mean over those estimates the mean
    over all n without bias. The user's vector is that mean times

        sqrt(typical * d)   in a gradient,
        min(n, full)        in a calibration.

    Residuals partly cancel, so a mean gradient's norm falls as 1 / sqrt(d), and every user fills
    about the same clip. The calibration then gives heavy users their weight back.

    Attributes:
        typical: such that the users' weights in a gradient add up to this many rows for each.
        full: see `full_size`.
        bound: a calibration clips a user's sum to the longest that so many rows can have.
    """

    drawn: int
    typical: float
    full: int
    bound: int

    @classmethod
    def of(cls, sizes: np.ndarray, batch_size: int) -> "UserWeights":
        """For users with these numbers of rows, of whom a step samples about `batch_size`."""
        drawn = _MOST_DRAWN
        while drawn > _LEAST_DRAWN and batch_size * np.minimum(sizes, drawn).mean() > _BATCH_ROWS:
            drawn //= 2
        typical = np.sqrt(np.minimum(sizes, drawn)).mean() ** 2
        full = full_size(sizes)
        bound = np.clip(2 * np.minimum(sizes, full).mean(), _USUAL_CALIBRATION_NORM * full, full)
        return cls(drawn, float(f"{typical:.3g}"), full, math.ceil(bound))

    def draw(self, users: UserRows, sampled: np.ndarray, key: Key) -> tuple[np.ndarray, np.ndarray]:
        """Like `users.rows_of`, with a uniform sample of a heavy user's rows. Give a fresh key."""
        sizes = users.sizes_of(sampled)
        counts = np.minimum(sizes, self.drawn)
        places = places_within(counts)
        coins = key.generator()
        is_heavy = sizes > self.drawn
        for size, end in zip(sizes[is_heavy], np.cumsum(counts)[is_heavy], strict=True):
            places[end - self.drawn : end] = coins.choice(size, self.drawn, replace=False)
        owners = np.repeat(np.arange(sampled.size, dtype=np.int32), counts)
        return users.rows[users.starts[sampled][owners] + places], owners

    def in_gradient(self, sizes: np.ndarray) -> np.ndarray:
        """For users of these sizes, the weight of each drawn row."""
        return np.sqrt(self.typical / np.minimum(sizes, self.drawn))

    def in_calibration(self, sizes: np.ndarray) -> np.ndarray:
        return np.minimum(sizes, self.full) / np.minimum(sizes, self.drawn)


def full_size(sizes: np.ndarray) -> int:
    """The most rows that a user counts for in a mean. One user in a hundred has more."""
    return int(np.quantile(sizes, 0.99, method="lower"))


def rows_for_labels(
    table: Table, weights: np.ndarray | None, users: UserRows, lottery: Lottery
) -> tuple[Table, np.ndarray | None]:
    """At most `LABEL_ROWS` of each user, with weights by which they stand for the others too.

    Args:
        weights: the rows' own, if they are public.
    """
    sizes = users.sizes
    if sizes.max() <= LABEL_ROWS:
        return table, weights
    owners = np.empty(len(table), int)
    owners[users.rows] = np.repeat(np.arange(len(users)), sizes)
    kept, _ = bound_users(replace(table, users=owners + 1), LABEL_ROWS, lottery)  # 0 is no user.
    stands_for = np.maximum(np.minimum(sizes, full_size(sizes)) / LABEL_ROWS, 1)
    own = (stands_for / stands_for.max()).astype(np.float32)[owners[kept]]
    return table.select(kept), own if weights is None else own * weights[kept]
