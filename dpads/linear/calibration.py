"""A slope and a shift for a logit, from two noisy sums."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from dpads.linear.by_row import Logits, Residuals, probabilities
from dpads.linear.labels import Labels
from dpads.linear.model import Fitted, Head
from dpads.linear.sums import Noisy, Split, Sums, probes

_HISTOGRAM_SHARE = 0.2
_WARM_DOUBT = 2.0  # Against another factor for the towers than the earlier run found.


@dataclass(frozen=True)
class Expected:
    """What a calibration expects before any evidence.

    Attributes:
        shift: the deviation of the shift.
        factor, spread: the mean and the deviation of the factor, which stays if that is 0.
        width: of a bin of the logit that the factor multiplies.
        doubt: the log odds against any change.
        most: the largest factor.
    """

    shift: float
    factor: float
    spread: float
    width: float = 0.5
    doubt: float = -math.inf
    most: float = 3.0


class Bins(NamedTuple):
    """How much the rows count whose logit is about base + rest + part."""

    base: float
    rest: np.ndarray
    part: np.ndarray
    counts: np.ndarray


# The towers were trained on the same rows, which flatter them. So they never count more than once.
_OF_TOWERS = Expected(shift=0.2, factor=0.5, spread=0.5, width=0.1, most=1.0)


def calibration_share(sums: Sums, labels: Labels, is_of_others: bool = False) -> float:
    """Enough of the budget for the mean prediction to be within about 4%, within bounds.

    Users get more, since this alone undoes the weights that favour light ones. After a
    model of other people, the level is what little evidence can best tell.
    """
    error, most = (0.04, 0.04) if sums.units == sums.rows else (0.015, 0.08)
    most = 0.4 if is_of_others else most
    rarer_labels = min(labels.rate, 1 - labels.rate) * labels.count
    wanted = sums.balanced().stddev(1 / (error * rarer_labels), 1) ** 2
    return float(np.clip(wanted, 0.015, most))


def calibrate(
    sums: Sums, split: Split, labels: Labels, expected: Expected, has_rest: bool
) -> tuple[float, float]:
    """The shift and the factor that calibrate the logit base + shift + rest + factor part.

    It spends what is left of the budget, on two releases. The first sums the residuals against two
    probes, and would be zero for a calibrated model. The second is a histogram, which tells how
    those sums would answer to a change.
    """
    sums = sums.balanced()
    share = sums.budget.remaining
    base = labels.base_logit
    residuals = Residuals.around(base, bounded=sums.budget.mu < math.inf)
    width = expected.width
    sides = (8 if has_rest else 0, 16)
    own_share = share * (1 - _HISTOGRAM_SHARE)
    probed = sums.probed_residuals(split, base, expected.factor, residuals, width, own_share)
    histogram = sums.logit_histogram(split, width, sides, share * _HISTOGRAM_SHARE)

    rest, part = np.mgrid[-sides[0] : sides[0] + 1, -sides[1] : sides[1] + 1].reshape(2, -1)
    # Noise alone seldom fills a bin this far. The other rows are taken to be near the centre.
    least = histogram.stddev * np.sqrt(2 * np.log(10 * histogram.value.size))
    counts = np.where(histogram.value > least, histogram.value, 0)
    counts *= labels.count / max(counts.sum(), labels.count)
    near = np.exp(-(rest**2 + (part / 2) ** 2) / 2)
    counts += (labels.count - counts.sum()) * near / near.sum()

    bins = Bins(base, rest, part * width, counts * labels.information)
    return most_likely(probed, bins, residuals, expected, labels.dispersion)


def most_likely(
    probed: Noisy, bins: Bins, residuals: Residuals, expected: Expected, dispersion: float
) -> tuple[float, float]:
    """The shift and the factor that best explain the residuals' sums against the two `probes`.

    It is the most likely change under normal priors, times the chance that there is any.
    """
    base, rest, part, counts = bins
    before = probabilities(base + rest + expected.factor * part)
    weighted = probes(part, expected.width) * residuals.weights(before)
    chance = dispersion * (weighted**2 * counts) @ (before * (1 - before))
    stddevs = np.sqrt(probed.stddev**2 + chance + 1e-9)
    used = 2 if expected.spread else 1

    def shift_and_factor(change: np.ndarray) -> tuple[float, float]:
        factor = np.clip(expected.factor + expected.spread * change[1], 0, expected.most)
        return float(expected.shift * change[0]), float(factor)

    def misfit(change: np.ndarray) -> np.ndarray:
        shift, factor = shift_and_factor(change)
        after = probabilities(base + shift + rest + factor * part)
        unexplained = (probed.value - (weighted * counts) @ (after - before)) / stddevs
        return np.append(unexplained[:used], change)

    nothing = np.zeros(2)
    best = optimize.least_squares(misfit, nothing, bounds=(-12, 12))
    evidence = np.square(misfit(nothing)).sum() / 2 - best.cost
    return shift_and_factor(best.x * special.expit(evidence - expected.doubt))


def calibrated(model: Fitted, labels: Labels, shift: float, slope: float) -> Fitted:
    """The model whose logit is centre + shift + slope (logit - centre), before any exposure."""
    centre = labels.base_logit - labels.exposure
    head = model.head.scaled(slope, shift + (1 - slope) * (centre - model.head.intercept))
    return Fitted(head, slope * model.factor)


def blend(sums: Sums, head: Head, towers: Logits, earlier_factor: float | None) -> Fitted:
    """Corrects the head's mean beside the towers, and finds how much their logit should count.

    Args:
        earlier_factor: that of the run which this one started from, if any.
    """
    rate = float(probabilities(np.array(head.intercept)))
    labels = Labels(sums.weight, rate, information=sums.information(rate))
    expected = _OF_TOWERS
    if earlier_factor is not None:
        expected = replace(
            expected, factor=min(earlier_factor, 2), most=max(earlier_factor, 1), doubt=_WARM_DOUBT
        )
    split = sums.beside_towers(head, towers)
    shift, factor = calibrate(sums, split, labels, expected, has_rest=True)
    return Fitted(head.scaled(1, shift), factor)
