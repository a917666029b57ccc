"""How much towers should count beside a head, by the latest rows, which they did not train on.

The head's level is a forecast, and the towers' is that of the earlier rows. So only the towers'
factor is fitted to the labels. The shift takes their mean out again:

    logit = head + factor (towers - centre)

Both follow from `Sums.along` the centred towers' logit and a constant, in Newton's steps.
A last sum corrects the shift, so that the mean prediction stays the head's.
"""

import math
from functools import partial

import numpy as np

from dpads.data.table import Table
from dpads.linear.by_row import Logits, Residuals, bounded_logits
from dpads.linear.check import ROWS_A_SESSION
from dpads.linear.model import Fitted, Head
from dpads.linear.sums import Sums

_STEP_SHARES = (0.15, 0.15, 0.5)  # The first step only finds the centre.
_OF_THE_FACTOR = 0.4  # The deviation around 0 that is expected before any evidence.
_MOST_FACTOR = 1.5
_LEAST_VARIANCE = 0.1  # Of the towers' logit, when that is scaled to fill a sum's bound.


def forward_blend(latest: Sums, head: Head, towers: Logits) -> Fitted:
    """Spends all of the sums' budget. Without evidence for the towers, the result is the head."""
    sums = latest.after(Fitted(head, 0.0))
    factor, centre, variance = _regress(sums, towers, head.intercept)

    def added(rows: Table) -> np.ndarray:
        return factor * (bounded_logits(towers, rows) - centre)

    # A centred logit still moves the mean prediction, by up to about its variance.
    noisy = sums.moved_predictions(added, sums.budget.remaining)
    moved, curvature = noisy.value
    curvature = max(curvature, noisy.stddev + 1e-9)
    expected = (factor**2 * variance * curvature) ** 2
    excess = moved / curvature * expected / (expected + noisy.stddev**2 + 1e-9)
    return Fitted(head.scaled(1, -factor * centre - float(np.clip(excess, -1, 1))), factor)


def _regress(sums: Sums, towers: Logits, base_logit: float) -> tuple[float, float, float]:
    """The towers' factor, and the mean and the variance of their logit, weighted by curvature."""
    residuals = Residuals.around(base_logit, bounded=sums.budget.mu < math.inf)
    centre = 0.0
    variance = 1.0
    factor = 0.0
    for number, share in enumerate(_STEP_SHARES):
        unit = math.sqrt(variance + _LEAST_VARIANCE)
        directions = partial(_directions, towers, centre, unit)
        gradient, hessian = sums.along(directions, np.array([factor * unit, 0]), residuals, share)
        (squares, mixed), (_, total) = (hessian.value + hessian.value.T) / 2
        least = hessian.stddev + 1e-9
        total = max(total, 3 * least)
        mean = mixed / total
        spread = max(squares - mean * mixed, least)
        variance = unit**2 * spread / total
        centre += unit * mean
        if number:
            slope = gradient.value @ [1, -mean]
            error = ROWS_A_SESSION * spread + gradient.stddev**2 * (1 + mean**2)
            precision = (unit * spread) ** 2 / error
            measured = factor + slope / (unit * spread)
            factor = measured * precision / (precision + _OF_THE_FACTOR**-2)
            factor = float(np.clip(factor, 0, _MOST_FACTOR))
    return factor, centre, variance


def _directions(towers: Logits, centre: float, unit: float, rows: Table) -> np.ndarray:
    standardized = (bounded_logits(towers, rows) - centre) / unit
    return np.stack([standardized, np.ones(len(rows))], 1)
