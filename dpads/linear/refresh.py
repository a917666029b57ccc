"""A cheap refresh of a trained model on fresh rows, from a few noisy sums."""

import math
from dataclasses import replace

import numpy as np

from dpads.linear.calibration import Expected, calibrate, calibrated
from dpads.linear.carry import blank_head, without_unread
from dpads.linear.check import check, evidence
from dpads.linear.labels import measure_labels
from dpads.linear.model import Fitted, Head
from dpads.linear.sums import Sums

_LEAST_EVIDENCE = 1000  # For a check of every term.
_CHECK_SHARE = 0.7
_CHANGE = Expected(shift=0.7, factor=1.0, spread=0.25, doubt=4.0)


def refresh(sums: Sums, head: Head | None, is_warm: bool = False) -> Fitted:
    """Spends all of the sums' budget to correct one label's logit, the head's plus the towers'.

    Enough rows `check` every term. Then a slope and a shift are fitted, unless noise or chance
    explains the residuals.

    Args:
        head: None for a model that can only be shifted. The result's intercept is then the shift.
        is_warm: the model may have been fitted on these very rows, so no weight may grow.
    """
    labels = measure_labels(sums, None)
    most = 1.0 if is_warm else math.inf
    head = head and without_unread(head, sums.schema)
    model = Fitted(head or blank_head(sums.schema.features))
    if head and evidence(sums) >= _LEAST_EVIDENCE:
        found = check(sums.take(_CHECK_SHARE), model, model, labels)
        if is_warm:  # Their unknown ids are then rare ones, and not new ones.
            found = replace(found, unknown={})
        scaled = head.scaled(np.minimum(found.factors, most))
        model = Fitted(found.shifted(scaled), min(found.towers, most))
    sums = sums.after(model)
    split = sums.of_start(labels.base_logit, labels.exposure)
    expected = _CHANGE if head else replace(_CHANGE, spread=0.0)
    shift, slope = calibrate(sums, split, labels, expected, sums.label.exposure is not None)
    return calibrated(model, labels, shift, min(slope, most))
