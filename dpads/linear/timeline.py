"""A log's public times: the latest rows, the weights of older ones, and a forecast of the level.

A row's *age* is the share of the rows that came after it. That needs no unit of time, and no stray
date can stretch it. A row without a time is the oldest.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from dpads.data.shards import PublicShard
from dpads.data.tally import Tally

PERIODS = 40  # Of about equally many rows.
_LATEST = 0.1  # The share of the rows that a fit checks itself on.
_LEAST_LATEST = 0.02
_MOST_LATEST = 0.5
_LEAST_WEIGHT = 0.05  # A row with less is left out, which saves time.

_HALF_LIFE = 0.25  # Of a row's weight.

# For the forecast of the shift.
_HALF_LIVES = np.geomspace(0.02, 3, 12)
_LOG_PRIOR = -((np.log(_HALF_LIVES / 0.5) / 1.5) ** 2) / 2
_USUAL_SHIFT = 0.3
_HORIZON = 8  # The periods that a forecast is for.
_FORECASTS = 6  # What all the overlapping ones are worth as independent evidence.


@dataclass(frozen=True, eq=False)
class Timeline:
    """Quantiles of the times. Rows of one time always stay together.

    Attributes:
        ends: the last time of each period but the last.
        cut: the latest rows are those after it.
    """

    ends: np.ndarray
    cut: float

    @staticmethod
    def tally(shard: PublicShard) -> Tally:
        return Tally.of_numbers(_times(shard))

    @classmethod
    def of(cls, times: Tally) -> "Timeline | None":
        """None if no time has a useful share of the rows after it."""
        ages = 1 - np.cumsum(times.counts) / times.counts.sum()
        is_useful = (ages >= _LEAST_LATEST) & (ages <= _MOST_LATEST) & np.isfinite(times.values)
        if not is_useful.any():
            return None
        cut = times.values[is_useful][np.abs(ages[is_useful] - _LATEST).argmin()]
        ends = times.values[np.searchsorted(1 - ages, np.arange(1, PERIODS) / PERIODS)]
        return cls(ends, float(cut))

    def is_latest(self, shard: PublicShard) -> np.ndarray:
        return _times(shard) > self.cut

    def periods(self, shard: PublicShard) -> np.ndarray:
        return np.searchsorted(self.ends, _times(shard))

    def weights(self, shard: PublicShard) -> np.ndarray:
        """From 0 to 1. They halve with each `_HALF_LIFE` of age."""
        last_periods = np.searchsorted(self.ends, _times(shard), "right")
        weights = 0.5 ** ((PERIODS - 1 - last_periods) / PERIODS / _HALF_LIFE)
        return weights * (weights >= _LEAST_WEIGHT)


def forecast_shift(residuals: np.ndarray, curvatures: np.ndarray, stddev: float) -> float:
    """The shift that the next rows will need, from each period's noisy sums.

    It is a mean over the periods, with a half-life that is chosen by how it would have done: after
    each period, the mean so far forecasts that of the next ones. So a trend is followed, and a
    weekly swing, a season or noise is not.
    """

    def means(now: int) -> np.ndarray:
        """For each half-life, shrunk as far as noise and chance could explain it."""
        weights = 0.5 ** (np.arange(now)[::-1] / PERIODS / _HALF_LIVES[:, None])
        total = np.maximum(weights @ curvatures[:now], 1)
        noise = stddev**2 * np.square(weights).sum(1) / total
        return weights @ residuals[:now] / (total + (1 + noise) / _USUAL_SHIFT**2)

    errors = np.full(_HALF_LIVES.size, 1e-12)
    for now in range(PERIODS // 4, PERIODS):
        ahead = slice(now, now + _HORIZON)
        total = max(curvatures[ahead].sum(), 1)
        errors += (residuals[ahead].sum() - means(now) * total) ** 2 / total
    log_odds = -_FORECASTS / 2 * np.log(errors) + _LOG_PRIOR
    return float(np.clip(special.softmax(log_odds) @ means(PERIODS), -2, 2))


def _times(shard: PublicShard) -> np.ndarray:
    if shard.times is None:
        return np.full(len(shard), -np.inf)
    return oldest_if_missing(shard.times)


def oldest_if_missing(times: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(times), -np.inf, times)
