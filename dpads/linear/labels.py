"""The first sums of every fit: the labels' mean and their spread."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from dpads.linear.by_row import LARGEST_LOGIT
from dpads.linear.sums import Sums

_RATE_SHARE = 0.01
_MOMENT_SHARE = 0.002  # For each of the rows' weights, the labels' spread and the exposures.


@dataclass(frozen=True)
class Labels:
    """What has been released of the labels.

    Attributes:
        count: the sum of how much each row counts.
        rate: the labels' mean, as a share of their `max`.
        dispersion: a residual's variance over its curvature. It is 1 for plain binary labels.
        exposure: the mean logarithm of an exposure.
        information: what a row tells, beside one whose label is neither late nor randomized.
    """

    count: float
    rate: float
    dispersion: float = 1.0
    exposure: float = 0.0
    information: float = 1.0

    @property
    def base_logit(self) -> float:
        return float(special.logit(self.rate))


def measure_labels(sums: Sums, labelled: float | None) -> Labels:
    """`labelled` is the share of the rows with a label, if that is public and the label plain."""
    is_plain = labelled is not None
    count = sums.weight * (labelled or 0)
    if not is_plain:
        noisy = sums.count(_MOMENT_SHARE)
        count = min(max(float(noisy.value), noisy.stddev, 1e-3), sums.weight)
    positives = sums.positives(_RATE_SHARE)
    margin = min(positives.stddev + (1 if is_plain else 1e-6), count / 2)
    rate = float(np.clip(positives.value, margin, count - margin)) / count
    labels = Labels(
        count, rate, sums.square_weight / sums.weight, information=sums.information(rate)
    )
    if not is_plain:
        squares = sums.squared_errors(rate, _MOMENT_SHARE)
        dispersion = (max(float(squares.value), 0) + squares.stddev) / (count * rate * (1 - rate))
        labels = replace(labels, dispersion=float(np.clip(dispersion, 1e-3, 1)))
    exposure = sums.schema.exposure(sums.label)
    if exposure:
        is_public = exposure.role == "public"
        total = sums.public_exposures() if is_public else sums.exposures(_MOMENT_SHARE).value
        mean = total / sums.weight
        labels = replace(labels, exposure=float(np.clip(mean, -LARGEST_LOGIT, LARGEST_LOGIT)))
    return labels
