"""What the server and the devices send each other in a linear model's rounds.

Both send a table of shape [rows, 2, labels], with a row for each cell and then some for `Totals`.
The server's holds each cell's weight and gain, and then the cap of `level`. A device's holds its
gradient and its count, and is clipped and noised as one vector, like any update.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras
from dpads.federated.linear.cells import Cells

CLIP_NORM = 1.0

# A device's totals go to the first of these classes that has at least its number of rows.
CLASS_ROWS = 4.0 ** np.arange(7, dtype=np.float32)

_LEAST_RESIDUAL = 0.3
_LEAST_MEAN_RESIDUAL = 0.5  # A device's residuals cancel less in their mean than cell by cell.

# Shares of the rounds.
_COUNTING_PART = 0.2
_CALIBRATING_PART = 0.1
# Shares of those that are set aside for the intercept. The rest of them calibrate.
_SIZING_PART = 0.1
_LEVELLING_PART = 0.3
_LEAST_ASIDE = 3  # One round for each.

# Shares of a vector's squared length.
_MAIN_SHARE = 0.9
_LATER_COUNT_SHARE = 0.1


class Totals(NamedTuple):
    """Sums over rows, for each label."""

    rows: tf.Tensor
    labels: tf.Tensor
    residuals: tf.Tensor
    curvatures: tf.Tensor


ROWS_PER_CLASS = len(Totals._fields) // 2
TOTALS_ROWS = CLASS_ROWS.size * ROWS_PER_CLASS


def table_shape(cells: Cells) -> tuple[int, int, int]:
    return cells.scales.size + TOTALS_ROWS, 2, len(cells.schema.labels)


class Broadcast(keras.Model):
    """The server's table, as the model of the rounds."""

    def __init__(self, cells: Cells) -> None:
        super().__init__(name="linear")
        first = np.zeros(table_shape(cells), np.float32)
        first[:, 1] = 1
        self.table = tf.Variable(first, name="table")
        self.built = True

    def cell_weights(self) -> np.ndarray:
        return self.table.numpy()[:-TOTALS_ROWS, 0]


class Phases(NamedTuple):
    """The number of rounds in each phase. Weights move only while descending.

    Only a run on few devices has sizing and levelling rounds: see `level`.
    """

    counting: int
    sizing: int
    levelling: int
    descending: int
    calibrating: int

    @classmethod
    def of(cls, rounds: int, scarcity: float = 0.0) -> Self:
        """`scarcity` is the share of the rounds to set aside for the intercept."""
        aside = min(round(scarcity * rounds), rounds - 1)
        aside *= aside >= _LEAST_ASIDE
        sizing = math.ceil(_SIZING_PART * aside)
        levelling = math.ceil(_LEVELLING_PART * aside)
        others = rounds - aside
        counting = math.ceil(_COUNTING_PART * others)
        descending = others - counting - math.floor(_CALIBRATING_PART * others)
        calibrating = rounds - counting - sizing - levelling - descending
        return cls(counting, sizing, levelling, descending, calibrating)

    @property
    def first_step(self) -> int:
        """The index of the first round that descends."""
        return self.counting + self.sizing + self.levelling

    def number(self, round_index: tf.Tensor) -> tf.Tensor:
        """Of the round's phase, from 0."""
        starts = np.cumsum(self[:-1]).tolist()
        return tf.reduce_sum(tf.cast(round_index >= starts, tf.int32))


def usual_residual(rows: tf.Tensor | np.ndarray) -> tf.Tensor:
    """What a device's residuals seldom pass on the whole. One can be 1, but many mostly cancel."""
    return _LEAST_RESIDUAL + (1 - _LEAST_RESIDUAL) * rows**-0.5


class Multipliers(NamedTuple):
    """What a device multiplies each part of its table by, so that all fit within the clip norm.

    Attributes:
        totals: [classes, totals].
    """

    gradients: float
    counts: float
    totals: np.ndarray

    @classmethod
    def counting(cls) -> Self:
        """The totals take the length that the counts leave, which is more on a small device."""
        counts = math.sqrt(_MAIN_SHARE) * _LEAST_RESIDUAL
        left = 1 - (counts / usual_residual(CLASS_ROWS)) ** 2
        return cls(0.0, counts, np.outer(np.sqrt(left / 3), Totals(1, 1, 1, 0)))

    @classmethod
    def sizing(cls) -> Self:
        return cls(0.0, 0.0, np.tile(Totals(1.0, 0, 0, 0), (CLASS_ROWS.size, 1)))

    @classmethod
    def levelling(cls) -> Self:
        """A new model predicts ½, so that no residual is larger."""
        return cls(0.0, 0.0, np.tile(Totals(0.6, 0, 1.6, 0), (CLASS_ROWS.size, 1)))

    @classmethod
    def descending(cls) -> Self:
        counts = math.sqrt(_LATER_COUNT_SHARE) * _LEAST_RESIDUAL
        return cls(math.sqrt(_MAIN_SHARE), counts, np.zeros((CLASS_ROWS.size, len(Totals._fields))))

    @classmethod
    def calibrating(cls) -> Self:
        residuals = np.maximum(usual_residual(CLASS_ROWS), _LEAST_MEAN_RESIDUAL)
        return cls(0.0, 0.0, np.outer(1 / residuals, Totals(0, 0, 1, 1)))

    @classmethod
    def of_phase(cls, number: tf.Tensor) -> Self:
        by_phase = [getattr(cls, name)() for name in Phases._fields]
        parts = zip(*by_phase, strict=True)
        return cls(*(tf.gather(np.array(part, np.float32), number) for part in parts))
