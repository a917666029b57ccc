"""What a device sends for a linear model."""

import math
from typing import Any

import tensorflow as tf

from dpads.federated.aggregation.mechanism import SparseUpdates
from dpads.federated.linear.cells import NO_CELL, Cells
from dpads.federated.linear.messages import (
    CLASS_ROWS,
    ROWS_PER_CLASS,
    Multipliers,
    Phases,
    Totals,
    table_shape,
    usual_residual,
)
from dpads.models.objectives import Objective

_MOST_SAY = 0.15  # Of one cell in a device's vector, over the root of the device's rows.


class LinearGradient:
    """A device's summed gradient over all its rows. For each label and cell, with n rows in all:

        count    = the sum of the rows' features, which are 1 for a single value
        gradient = the sum of the features times the rows' residuals
        factor   = min(gain, max(1, most_say √n) / count)
        length   = max(1, ‖factor count‖), over the device's cells

    It sends the gradient and the count, times factor / (length usual_residual(n) √labels) and the
    round's `Multipliers`. That fills the clip norm and seldom passes it, and a label has no part in
    its own factors. The limit on `factor` keeps a rare value that all of a device's rows share,
    such as its postcode, from taking all the length.
    """

    def __init__(self, cells: Cells, phases: Phases) -> None:
        self._cells = cells
        self._phases = phases
        self._objective = Objective(cells.schema)

    def updates(
        self, broadcast: tf.Tensor, round_index: tf.Tensor, examples: Any, sizes: tf.Tensor
    ) -> tuple[SparseUpdates, tf.Tensor]:
        """What each device sends, before the clip, and its mean loss.

        Args:
            examples: the rows' cells, features, start logits, labels and any weights, by device.
        """
        row_cells, row_features, start_logits, *targets = examples
        table_rows, _, labels = table_shape(self._cells)
        table = tf.reshape(broadcast, (table_rows, 2 * labels))
        devices = tf.size(sizes)
        row_owners = tf.repeat(tf.range(devices), sizes)

        # An entry is one cell of one row, and a pair is one cell of one device.
        places = tf.where(tf.not_equal(row_cells, NO_CELL))
        rows = places[:, 0]
        features = tf.gather_nd(row_features, places)[:, None]
        keys = tf.cast(row_owners, tf.int64)[:, None] * table_rows + tf.cast(row_cells, tf.int64)
        pairs, pair_of_entry = tf.unique(tf.gather_nd(keys, places))
        owners = tf.cast(pairs // table_rows, tf.int32)
        cells = tf.cast(pairs % table_rows, tf.int32)
        weights, gains = tf.split(tf.gather(table, cells), 2, 1)

        terms = features * tf.gather(weights, pair_of_entry)
        logits = start_logits + tf.math.segment_sum(terms, rows)
        shares, counted = self._objective.targets(*targets)
        chances = tf.sigmoid(logits)
        by_row = Totals(
            rows=counted,
            labels=counted * shares,
            residuals=counted * (chances - shares),
            curvatures=counted * chances * (1 - chances),
        )

        # The rows' own weights stay out of the factors, which would undo them.
        is_counted = tf.sign(counted)
        by_entry = features * tf.gather(tf.concat([by_row.residuals, counted, is_counted], 1), rows)
        by_pair = tf.math.unsorted_segment_sum(by_entry, pair_of_entry, tf.size(pairs))
        gradients, counts, plain_counts = tf.split(by_pair, 3, 1)
        own_rows = tf.maximum(tf.math.segment_sum(is_counted, row_owners), 1)
        factors = _factors(gains, plain_counts, owners, own_rows) / math.sqrt(labels)

        times = Multipliers.of_phase(self._phases.number(round_index))
        values = [times.gradients * factors * gradients, times.counts * factors * counts]
        of_cells = SparseUpdates(devices, owners, cells, tf.concat(values, 1))
        totals = tf.math.segment_sum(tf.stack(by_row, 1), row_owners)
        losses = tf.math.segment_mean(self._objective.losses(logits, *targets), row_owners)
        of_totals = self._of_totals(totals, sizes, times, round_index, cap=table[-1, 0])
        return of_cells.joined(of_totals), losses

    def _of_totals(
        self,
        totals: tf.Tensor,
        sizes: tf.Tensor,
        times: Multipliers,
        round_index: tf.Tensor,
        cap: tf.Tensor,
    ) -> SparseUpdates:
        """Each device's [totals, labels] over its class's rows, in that class's table rows.

        With few devices, the server's cap takes the place of those rows after the counting. After
        the sizing, all send to the first class.
        """
        labels = totals.shape[-1]
        phases = self._phases
        rows = tf.cast(sizes, tf.float32)
        classes = tf.searchsorted(CLASS_ROWS[:-1], rows)
        limits = tf.gather(CLASS_ROWS, classes)
        multipliers = tf.gather(times.totals, classes)
        if phases.sizing:
            limits = tf.where(round_index < phases.counting, limits, cap)
            classes = tf.where(round_index < phases.counting + phases.sizing, classes, 0)
        factors = multipliers / (tf.maximum(limits, rows) * math.sqrt(labels))[:, None]
        first_rows = self._cells.scales.size + ROWS_PER_CLASS * classes
        return SparseUpdates(
            devices=tf.size(sizes),
            owners=tf.repeat(tf.range(tf.size(sizes)), ROWS_PER_CLASS),
            rows=tf.reshape(first_rows[:, None] + tf.range(ROWS_PER_CLASS), [-1]),
            values=tf.reshape(totals * factors[:, :, None], (-1, 2 * labels)),
        )


def _factors(gains: tf.Tensor, counts: tf.Tensor, owners: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """factor / (length usual_residual), for each pair. `rows` are by device."""
    most_say = tf.maximum(_MOST_SAY * tf.sqrt(rows), 1)
    factors = tf.minimum(gains, tf.math.divide_no_nan(tf.gather(most_say, owners), counts))
    squares = tf.math.unsorted_segment_sum(tf.square(factors * counts), owners, tf.shape(rows)[0])
    lengths = tf.sqrt(tf.maximum(squares, 1))
    return factors / tf.gather(lengths * usual_residual(rows), owners)
