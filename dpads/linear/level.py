"""The level of a fit on few rows, few users or few positives.

There the usual shares leave the mean prediction mostly noise, and that costs more than all weights
gain. So such a fit first buys the labels' rate, with a share that rises from nothing to nine tenths
of the budget as the evidence falls. It fits the weights with the rest, and then moves the intercept
towards that rate. With no evidence the result is a constant.

Every choice here follows from public numbers and from earlier releases.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize, special

from dpads.linear.by_row import LARGEST_LOGIT, Point
from dpads.linear.labels import Labels
from dpads.linear.sums import Noisy, Sums

SENSITIVE_MEAN_SHARE = 0.1  # Of what the rate leaves.
_MOST_SHARE = 0.9
_PILOT_PART = 0.25  # Of the rate's share. It tells how much more is needed.
_COUNT_PART = 0.2  # Of each release, where the number of labelled rows is not public.

# The share for a rate that is as exact as the level which the gradients find: see `_fits_worth`.
_LEAST_WORTH = 0.05
_MOST_WORTH = 0.5
_WORTH_OF_A_ROW = 0.01

_TOLERANCE = 0.003  # What the rate's noise may add to the loss, over the loss of a constant.
_CAP_BIAS = 0.4  # By which users' cap is expected to move the rate's logit.
_MOST_DISSENT = 1.5  # Between the gradients' level and the rate's, in the logit.
_SENSITIVE_RANGE = 6.0  # Of the sensitive features' part of the logit, in its deviations.
_MARGIN = 0.8  # In deviations of the rate's noise.
_RATES = np.sin(np.linspace(0, math.pi / 2, 8192)[1:-1]) ** 2  # Dense near 0 and 1.
_LOG_PRIOR = np.log(_RATES * (1 - _RATES)) / 4  # Beta(¾, ¾): between Jeffreys' and the uniform.


@dataclass(frozen=True)
class Level:
    """The labels' rate, measured with a share of its own.

    Attributes:
        labels: with that rate.
        error: the deviation of its logit.
        trust: from 0 to 1, how far it counts beside the level that the gradients find.
    """

    labels: Labels
    error: float
    trust: float

    def imposed_on(self, point: Point, sums: Sums) -> Point:
        """The point, with its mean prediction moved towards the rate.

        Public features count row by row, which costs nothing. Sensitive ones count by their noisy
        mean, and shrink where that noise would cost more than they can gain.
        """
        sums = sums.balanced()
        sensitive = sums.sensitive_mean(point, SENSITIVE_MEAN_SHARE)
        noise = sums.stddev(1, SENSITIVE_MEAN_SHARE) / sums.weight
        kept = 1 / (1 + (_SENSITIVE_RANGE * noise) ** 2)

        def excess(shift: float) -> float:
            return sums.public_mean_prediction(point, shift) - self.labels.rate

        reach = 4 * LARGEST_LOGIT + np.abs(point.weights).sum()
        shift = optimize.brentq(excess, -reach, reach, xtol=1e-4) - kept * sensitive
        factors = np.where(point.features.public, 1, 1 - self.trust * (1 - kept))
        # The gradients' level may be far out, where the rate has left them little budget.
        left = (1 - self.trust) * np.clip(shift, -_MOST_DISSENT, _MOST_DISSENT)
        constant = point.constant + float(shift - left)
        return replace(point, weights=factors * point.weights, constant=constant)

    def doubt_of(self, usual: float) -> float:
        """The deviation of the shift that is then left to find, from that of a usual fit."""
        return math.hypot(self.trust * self.error, (1 - self.trust) * usual)


def measure_level(sums: Sums, labels: Labels, labelled: float | None) -> Level | None:
    """None, at no cost, where the usual shares are enough. `labelled` is as in `measure_labels`.

    It is None too where the rate does not tell the intercept: beside an earlier model, and with a
    sensitive exposure.
    """
    exposure = sums.schema.exposure(sums.label)
    pilot_share = _PILOT_PART * _wanted_share(sums, labels)
    if not pilot_share or sums.start or (exposure and exposure.role != "public"):
        return None
    count, mean = _mean_label(sums, labels, labelled, pilot_share)
    labels = replace(labels, count=count, rate=_expected_rate(mean)[0])

    spent = max(_wanted_share(sums, labels), 2 * pilot_share)
    bias = _CAP_BIAS * labels.rate * (1 - labels.rate)
    capped_share = np.clip(_best_capped_share(sums, labels, bias), pilot_share, spent)
    if capped_share > pilot_share:
        count, more = _mean_label(sums, labels, labelled, capped_share - pilot_share)
        mean = _pooled(mean, more)
    if spent > capped_share:
        count, more = _mean_label(sums.balanced(), labels, labelled, spent - capped_share)
        mean = _pooled(Noisy(mean.value, math.hypot(mean.stddev, bias)), more)

    rate, stddev = _expected_rate(mean)
    return Level(
        replace(labels, count=count, rate=rate),
        error=stddev / (rate * (1 - rate)),
        trust=spent / (spent + _fits_worth(sums) * (1 - spent)),
    )


def _wanted_share(sums: Sums, labels: Labels) -> float:
    """The share that keeps the loss to the rate's noise within the tolerance, less a usual fit's.

        loss = noise² / (2 rate (1 - rate) share)

    Users with many rows can teach more at the same noise, so their tolerance is higher. Undoing
    their cap takes a larger share, and gets it as far as the gradients can spare it.
    """
    rate = labels.rate
    entropy = special.entr([rate, 1 - rate]).sum()
    tolerance = _TOLERANCE * entropy * (sums.rows / sums.units) ** (2 / 3)
    capped, balanced = _noises(sums, labels) ** 2 / (2 * rate * (1 - rate) * tolerance)
    wanted = max(capped, min(balanced, _MOST_SHARE - _fits_worth(sums)))
    return float(np.clip(wanted - _LEAST_WORTH, 0, _MOST_SHARE))


def _fits_worth(sums: Sums) -> float:
    """The gradients tell the level better the more of a user's residuals cancel."""
    return float(np.clip(_WORTH_OF_A_ROW * sums.rows / sums.units, _LEAST_WORTH, _MOST_WORTH))


def _noises(sums: Sums, labels: Labels) -> np.ndarray:
    """Of the rate from the whole budget: under users' cap, and with that undone."""
    return np.array([sums.stddev(1, 1), sums.balanced().stddev(1, 1)]) / labels.count


def _best_capped_share(sums: Sums, labels: Labels, bias: float) -> float:
    """Beyond this share, the cap's bias makes the noisier, balanced sums the better buy.

    It is the s that maximizes the precision 1 / (capped² / s + bias²) + (all - s) / balanced².
    """
    capped, balanced = _noises(sums, labels)
    return capped * (balanced - capped) / bias**2 if balanced > capped else math.inf


def _mean_label(
    sums: Sums, labels: Labels, labelled: float | None, share: float
) -> tuple[float, Noisy]:
    """How much the rows count together, and their labels' mean."""
    count = labels.count
    of_count = 0.0
    if labelled is None:
        noisy = sums.count(_COUNT_PART * share)
        count = min(max(float(noisy.value), noisy.stddev, 1e-3), sums.weight)
        of_count = labels.rate * noisy.stddev
        share *= 1 - _COUNT_PART
    positives = sums.positives(share)
    return count, Noisy(positives.value / count, math.hypot(positives.stddev, of_count) / count)


def _pooled(one: Noisy, other: Noisy) -> Noisy:
    trust = other.stddev**2 / (one.stddev**2 + other.stddev**2)
    return Noisy(trust * one.value + (1 - trust) * other.value, one.stddev * math.sqrt(trust))


def _expected_rate(mean: Noisy) -> tuple[float, float]:
    """The mean and the deviation of the rate's posterior.

    The mean keeps a margin from 0 and 1, where a wild draw of the noise would cost most.
    """
    chances = special.softmax(_LOG_PRIOR - ((_RATES - mean.value) / mean.stddev) ** 2 / 2)
    margin = min(_MARGIN * mean.stddev, 0.5)
    rate = float(np.clip(chances @ _RATES, margin, 1 - margin))
    return rate, math.sqrt(chances @ (_RATES - rate) ** 2)
