"""A diagonal preconditioner by frequency. Its entries are called gains.

A weight's gain sets how much of the clip norm, and of the learning rate, that weight gets.

An embedding row that half of all examples read is learned well with a sliver of the clip norm, and
one that ten examples read drowns in the noise whatever it gets. Training with the gain g trains
w / g in place of w: the gradient is multiplied by g before clipping, and the noisy sum by g again
after. That is ordinary DP-SGD on other parameters, so it is private if the gains are. They come
from public columns, which are counted exactly, and from noisy counts of the sensitive ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import sparse

from dpads.data.table import Table
from dpads.neural.batches import take_batch
from dpads.neural.lookups import Lookups
from dpads.neural.schedule import PreconditionerSettings
from dpads.privacy.randomness import Key

_MOST_COUNTED_ROWS = 1 << 19


@dataclass(frozen=True)
class Counts:
    """How often each row of a table is read, with noise; an example has `reads` of them."""

    values: np.ndarray
    reads: float
    stddev: float = 0.0

    def denoised(self, rows: int) -> "Counts":
        """The counts that noise alone could give share evenly what the others leave of `rows`."""
        is_clear = self.values > self.stddev * math.sqrt(2 * math.log(self.values.size))
        left = max(rows * self.reads - self.values[is_clear].sum(), 0)
        values = np.where(is_clear, self.values, left / max(int(np.sum(~is_clear)), 1))
        return replace(self, values=values)


class Preconditioner:
    """`gains` has a variable for each weight: a column for a table's rows, or else one number."""

    def __init__(self, weights: Sequence[tf.Variable], lookups: Lookups) -> None:
        self._tables = [table.ref() for table in lookups.tables]
        self._lookups = lookups
        self.gains = {
            w.ref(): tf.Variable(tf.ones((w.shape[0], 1) if w.ref() in self._tables else ()), False)
            for w in weights
        }

    def scale(self, weight: tf.Variable, gradient: Any, power: int = 1) -> Any:
        gains = self.gains.get(weight.ref())
        if gradient is None or gains is None:
            return gradient
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient * gains**power
        own = tf.gather(gains, gradient.indices) if gains.shape.rank else gains
        return tf.IndexedSlices(
            gradient.values * own**power, gradient.indices, gradient.dense_shape
        )

    def assign(
        self, settings: PreconditionerSettings, counts: Mapping[int, Counts], rows: int
    ) -> float:
        """Sets gains that leave a typical gradient's norm as it was. Returns the rate's factor."""
        mean = self._mean_square(settings, counts, rows)
        by_table = {self._tables[number]: table for number, table in counts.items()}
        for ref, gain in self.gains.items():
            table = by_table.get(ref)
            if table and table.values.size > 1:
                square = settings.square(table.values, table.stddev)[:, None]
            else:
                square = np.full(gain.shape, settings.square(rows) * settings.dense)
            gain.assign(np.sqrt(square / mean).astype(np.float32))
        return mean

    def _mean_square(
        self, settings: PreconditionerSettings, counts: Mapping[int, Counts], rows: int
    ) -> float:
        """The mean over the columns of all rows. A list of tokens counts as one column."""
        total = columns = 0.0
        for number, table in counts.items():
            n = table.values
            s = table.stddev
            square = settings.square
            # Noise raises a count and its gain together. Stein's identity takes that part out.
            slope = s * (square(n + s / 2, s) - square(n - s / 2, s))
            own = table.reads if self._lookups.is_disjoint[number] else 1
            total += float(np.sum(n * square(n, s) - slope)) / rows / table.reads * own
            columns += own
        # Where the noise swamps the counts, this could be anything, so it is kept in range.
        least = min(settings.square(rows), settings.square(1))
        return float(np.clip(total / columns, least, 1) if columns else settings.square(rows))


def exact_counts(
    table: Table, lookups: Lookups, wanted: Sequence[bool], key: Key
) -> dict[int, Counts]:
    """The counts of the `wanted` tables, from a secret sample of the rows if the log is long."""
    rows = key.derive("counted rows").subset(len(table), min(_MOST_COUNTED_ROWS / len(table), 1))
    totals = {n: np.zeros(lookups.tables[n].shape[0]) for n in np.flatnonzero(wanted)}
    for part in np.array_split(rows, -(-rows.size // 65_536)) if totals else ():
        ids = lookups.ids(take_batch(table, part))
        for number, total in totals.items():
            total += np.bincount(ids[number].ravel(), minlength=total.size)
    return {
        number: Counts(total * len(table) / rows.size, total.sum() / rows.size)
        for number, total in totals.items()
    }


def reads_by_unit(ids: np.ndarray, units: np.ndarray, size: int) -> sparse.csr_array:
    """A row for each unit, with a one for each of the `size` table rows that it reads."""
    places = (np.repeat(units, ids.shape[1]), ids.ravel())
    shape = (units.max(initial=-1) + 1, size)
    return sparse.csr_array((np.ones(ids.size), places), shape).minimum(1)
