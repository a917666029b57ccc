"""`dpads.linear.vectors` in TensorFlow, with ops that TensorFlow Lite can run."""

import math

import numpy as np
import tensorflow as tf

from dpads.data.column import Column
from dpads.linear.vectors import KNOTS, KNOTS_PER_UNIT, LENGTHS


def polar(vectors: tf.Tensor, column: Column) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """x / r; and, with a last axis of 1, log2(r / scale) and whether the vector is present."""
    largest = tf.reduce_max(tf.abs(vectors), -1, keepdims=True)  # So that no square overflows.
    is_present = tf.cast(largest > 0, tf.float32)
    largest += 1 - is_present
    shrunk = vectors / largest
    roots = tf.sqrt(tf.reduce_mean(tf.square(shrunk), -1, keepdims=True) + (1 - is_present))
    lengths = (tf.math.log(largest) + tf.math.log(roots) - math.log(column.scale)) / math.log(2)
    return shrunk / roots, tf.clip_by_value(lengths, *map(float, LENGTHS)), is_present


def codes_and_values(vectors: tf.Tensor, column: Column) -> tuple[tf.Tensor, tf.Tensor]:
    directions, lengths, is_present = polar(vectors, column)
    places = (lengths - LENGTHS[0]) * KNOTS_PER_UNIT
    left = tf.minimum(tf.floor(places), KNOTS - 2)
    of_numbers = 1 + 2 * np.arange(column.width, dtype="f4") + tf.cast(vectors < 0, tf.float32)
    codes = tf.concat([of_numbers, left + 2 * column.width + [1.0, 2.0]], -1)
    values = tf.concat([tf.abs(directions), 1 + left - places, places - left], -1)
    return codes, values * is_present
