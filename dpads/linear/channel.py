"""Labels that are read with errors of a known chance, because they are late or were randomized.

    the mean of the label as it is read = false (1 - p) + true p

A randomized label has `false` = 1 - `true`. A late one has `false` = 0, and `true` is the share of
conversions that have arrived by the row's age.

The gradient of such a label's likelihood is the usual one, with the `posterior` for the label. That
lies from 0 to 1, and follows from the row alone, so every bound on a row's part of a sum stays. The
likelihood is bounded, too. That of a debiased label is not, and a fit of it can run away.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dpads.data.column import Column

_LEAST_ARRIVED = 1e-4


class Errors(NamedTuple):
    """The chances that a 0 and that a 1 are read as 1. All are numbers, arrays or tensors.

    Attributes:
        haste, centre: as in `Arrivals`. `true` is for the prediction `centre`.
    """

    false: Any
    true: Any
    haste: Any = 0.0
    centre: Any = 0.0

    @property
    def gain(self) -> Any:
        return self.true - self.false

    def of(self, rows: slice) -> "Errors":
        return Errors(*(each[rows] if np.ndim(each) else each for each in self))

    def at(self, p: Any) -> "Errors":
        """Of rows with this prediction, which lies within (0, 1)."""
        odds = self.true * math.e ** (self.haste * (p - self.centre))
        return Errors(self.false, odds / (odds + (1 - self.true)))

    def posterior(self, labels: Any, p: Any) -> Any:
        """The true label's mean, given the one that was read."""
        if_one, if_zero = self.at(p)._posteriors(p)
        return labels * if_one + (1 - labels) * if_zero

    def information(self, p: Any) -> Any:
        """From 0 to 1: what such a label tells of the logit, beside what a true one does."""
        own = self.at(p)
        if_one, if_zero = own._posteriors(p)
        return own.gain * abs(if_one - if_zero)

    def debiased(self, labels: Any) -> Any:
        """What has the true label's mean."""
        return (labels - self.false) / self.gain

    def as_exact(self, labels: Any, counted: Any, p: Any) -> tuple[Any, Any]:
        """Labels and weights that, taken as exact, give the same gradient and curvature."""
        return self.at(p).debiased(labels), counted * self.information(p)

    def _posteriors(self, p: Any) -> tuple[Any, Any]:
        found, missed = self.true * p, (1 - self.true) * p
        if_one = found / (found + self.false * (1 - p))
        return if_one, missed / (missed + (1 - self.false) * (1 - p))


@dataclass(frozen=True)
class Arrivals:
    """The `shares` of a label's conversions that have come by these `ages`, in seconds.

    Likelier conversions may come sooner. For a row with the prediction p, a share's odds are
    exp(haste (p - centre)) times as large.
    """

    ages: list[float]
    shares: list[float]
    haste: float = 0.0
    centre: float = 0.0

    def __call__(self, ages: np.ndarray) -> np.ndarray:
        return np.clip(np.interp(ages, self.ages, self.shares), _LEAST_ARRIVED, 1)


@dataclass(frozen=True)
class Channel:
    """How one label reaches the log, as of a moment. It follows from public times and releases."""

    flip: float = 0.0
    arrivals: Arrivals | None = None
    as_of: float = 0.0

    @classmethod
    def of(cls, label: Column, arrivals: dict[str, Any], as_of: float | None) -> "Channel | None":
        """None for a label that is read as it is. `arrivals` are as a release holds them."""
        if label.time and as_of is not None:
            # Where nothing was measured, only a mature row counts.
            mature: Any = {
                "ages": [label.window_seconds - 1, label.window_seconds],
                "shares": [0, 1],
            }
            return cls(arrivals=Arrivals(**arrivals.get(label.name, mature)), as_of=as_of)
        return cls(label.flip_chance) if label.randomized else None

    def errors(self, times: np.ndarray | None) -> Errors:
        """Of the rows with these times."""
        if self.arrivals is None:
            return Errors(self.flip, 1 - self.flip)
        arrivals = self.arrivals
        return Errors(
            0.0, arrivals(self.as_of - np.asarray(times)), arrivals.haste, arrivals.centre
        )


def arrivals_by_row(channels: Sequence[Channel | None], times: Any) -> np.ndarray:
    """`Table.arrived`, from each label's channel."""
    arrived = np.zeros((len(times), 3, len(channels)), np.float32)
    for head, channel in enumerate(channels):
        errors = channel.errors(times) if channel and channel.arrivals else Errors(0, 1)
        for place, each in enumerate(errors[1:]):
            arrived[:, place, head] = each
    return arrived
