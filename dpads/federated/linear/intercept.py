"""Where a linear model's intercept starts and ends, from the devices' noisy `Totals`.

In a gradient, a device with many rows counts for less than its rows do. So where heavy users differ
from light ones, the mean prediction would miss the rate. Totals come by class of size, which lets
the server count each row the same, as far as the noise on the few heavy devices allows.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dpads.federated.linear.messages import CLASS_ROWS, Multipliers, Totals

_LEAST_ROWS = 3.0  # In deviations of their noise. A class with fewer is taken to be empty.
_USUAL_SHIFT = 0.15  # By which the logit of the rate differs from one limit to the next.


class Start(NamedTuple):
    """What the counting rounds tell of each label.

    Attributes:
        intercept: with it, the mean prediction is the rate.
        predicted: the mean prediction without it.
        curvature: of a row's loss at that rate.
        classes: [classes, labels], 1 for those that have devices and else 0.
    """

    intercept: tf.Tensor
    predicted: tf.Tensor
    curvature: tf.Tensor
    classes: tf.Tensor


def start_from(sums: tf.Tensor, noise: tf.Tensor) -> Start:
    """`sums` are the [classes, totals, labels] of counting rounds, with this deviation of noise."""
    sent_rows = sums[:, 0]
    is_largest = sent_rows >= tf.reduce_max(sent_rows, 0)
    classes = tf.cast(is_largest | (sent_rows > _LEAST_ROWS * noise), tf.float32)
    totals, noises = _pooled(sums, noise, classes, Multipliers.counting())
    rows = tf.maximum(totals.rows, noises + 1e-9)
    errors = tf.clip_by_value(noises / rows, 1e-6, 0.5)
    rates = tf.clip_by_value(totals.labels / rows, errors, 1 - errors)
    predicted = tf.clip_by_value((totals.labels + totals.residuals) / rows, errors, 1 - errors)
    # Too low a curvature would give too long steps, so take the highest that is clear.
    curvatures = rates * (1 - rates)
    curvature = tf.maximum(curvatures[0], tf.reduce_max(curvatures - 2 * errors, 0))
    return Start(_logit(rates[0]) - _logit(predicted[0]), predicted[0], curvature, classes)


def last_shift(sums: tf.Tensor, noise: float, classes: tf.Tensor) -> tf.Tensor:
    """Newton's step for the intercept. Each higher limit corrects it, by less if it is noisy."""
    totals, noises = _pooled(sums, noise, classes, Multipliers.calibrating())
    curvatures = tf.maximum(totals.curvatures, 0)
    shifts = tf.math.divide_no_nan(-totals.residuals, curvatures)
    trusts = tf.math.divide_no_nan(curvatures**2, curvatures**2 + (noises / _USUAL_SHIFT) ** 2)
    shift = tf.zeros_like(shifts[0])
    for limit in range(CLASS_ROWS.size):
        # A limit above all devices only repeats the one before it.
        is_new = tf.reduce_max(classes[limit:], 0)
        shift += is_new * trusts[limit] * (shifts[limit] - shift)
    return tf.clip_by_value(shift, -1, 1)


def _pooled(
    sums: tf.Tensor, noise: tf.Tensor | float, classes: tf.Tensor, times: Multipliers
) -> tuple[Totals, tf.Tensor]:
    """The totals of all classes as [limits, labels], and the deviations of their noise.

    Each limit is the rows of one class. A larger device counts as about that many rows.
    """
    weights = np.minimum(CLASS_ROWS[:, None], CLASS_ROWS) / times.totals.max(1)
    weights = weights.astype(np.float32)
    pooled = tf.tensordot(weights, sums * classes[:, None], 1)
    return Totals(*tf.unstack(pooled, axis=1)), noise * tf.sqrt(tf.matmul(weights**2, classes))


def _logit(rates: tf.Tensor) -> tf.Tensor:
    return tf.math.log(rates) - tf.math.log1p(-rates)
