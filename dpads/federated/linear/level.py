"""The intercept of a run on few devices.

There the noise drowns the classes of `intercept`, and a wrong intercept costs more than all weights
gain. So such a run sets a share of its rounds aside, which rises as the devices get fewer:

- *Sizing* rounds count the devices of each class, and so choose a cap on a device's rows.
- *Levelling* rounds find the rate before the first step.
- More *calibrating* rounds correct the mean prediction after the last.

In the last two, all devices add to the same totals, and one above the cap counts as the cap's rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dpads.federated.linear.messages import CLASS_ROWS, Multipliers, Totals

# Of the devices times mu.
_AMPLE = 4000
_LEFT_BY_THE_CAP = 40  # Or this share of them, if that is less:
_MOST_LEFT = 0.6

_SCARCITY_SLOPE = 0.16
_MOST_SCARCITY = 0.9
_LEAST_DEVICES = 2.5  # In deviations of their noise. A class with fewer is taken to be empty.
_USUAL_ROWS = np.maximum(CLASS_ROWS / 2, 1)  # Of a device in each class.
_CAPS = np.geomspace(1, _USUAL_ROWS[-1], 23, dtype=np.float32)

# The sizes that are expected before any evidence.
_FIRST_RESIDUAL = 0.35  # Of the mean residual at the start.
_DRIFT = 0.6  # Of the mean logit's move in the steps, if they have all rounds.


class Level(NamedTuple):
    """What the levelling rounds tell of each label.

    Attributes:
        intercept: with it, the mean prediction is the rate.
        doubt: the deviation of its noise.
        curvature: of a row's loss at that rate.
    """

    intercept: tf.Tensor
    doubt: tf.Tensor
    curvature: tf.Tensor


def scarcity_of(noise: float) -> float:
    """The share of the rounds to set aside.

    Args:
        noise: the deviation in the mean of all rounds, which is about 1 / (devices mu).
    """
    return min(_SCARCITY_SLOPE * math.log(max(_AMPLE * noise, 1)), _MOST_SCARCITY)


def cap_from(sums: tf.Tensor, noise: float, of_run: float) -> tf.Tensor:
    """The highest cap that leaves enough weight, and that some devices reach.

    Args:
        sums: the [classes, totals, labels] of sizing rounds, with this deviation of `noise`.
        of_run: the noise of `scarcity_of`.
    """
    devices = tf.reduce_mean(sums[:, 0], 1)
    is_real = (devices >= tf.reduce_max(devices)) | (devices > _LEAST_DEVICES * noise)
    devices = tf.where(is_real, tf.maximum(devices, 1e-9), 0.0)
    left = tf.linalg.matvec(np.minimum(_USUAL_ROWS / _CAPS[:, None], 1), devices)
    is_enough = left >= min(_LEFT_BY_THE_CAP * of_run, _MOST_LEFT) * tf.reduce_sum(devices)
    highest = tf.reduce_max(tf.where(is_enough, _CAPS, 1.0))
    return tf.minimum(highest, tf.reduce_max(tf.where(is_real, _USUAL_ROWS, 1.0)))


def level_from(
    sums: tf.Tensor, noise: float, predicted: tf.Tensor, is_even: Sequence[bool]
) -> Level:
    """The rate is the mean prediction less the mean residual.

    Args:
        sums: the [totals, labels] of levelling rounds, with this deviation of `noise`.
        predicted: the mean prediction, as the counting rounds found it.
        is_even: for each label, whether that is known to be ½.
    """
    totals = Totals(*tf.unstack(sums))
    times = Totals(*Multipliers.levelling().totals[0])
    ratio = times.residuals / times.rows
    rows = ratio * tf.maximum(totals.rows, noise + 1e-9)
    measured = tf.clip_by_value(totals.residuals / rows, -0.5, 0.5)
    error = noise / rows * tf.sqrt(1 + (ratio * measured) ** 2)
    trust = 1 / (1 + (error / _FIRST_RESIDUAL) ** 2)

    margin = tf.clip_by_value(error * tf.sqrt(trust), 1e-6, 0.5)
    predicted = tf.clip_by_value(tf.where(is_even, 0.5, predicted), margin, 1 - margin)
    rate = tf.clip_by_value(predicted - trust * measured, margin, 1 - margin)
    curvature = rate * (1 - rate)
    intercept = tf.math.log(rate * (1 - predicted) / (predicted * (1 - rate)))
    return Level(intercept, margin / curvature, curvature)


def shift_from(sums: tf.Tensor, noise: float, doubt: tf.Tensor, scarcity: float) -> tf.Tensor:
    """Newton's step for the intercept, from the [totals, labels] of calibrating rounds."""
    totals = Totals(*tf.unstack(sums))
    curvatures = tf.maximum(totals.curvatures, 0)
    expected = doubt**2 + (_DRIFT * (1 - scarcity)) ** 2
    shift = -totals.residuals * curvatures / (curvatures**2 + noise**2 / expected + 1e-18)
    return tf.clip_by_value(shift, -1, 1)
