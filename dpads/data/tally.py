"""How often each value occurs, in a form that adds up over a log's parts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

MOST_NUMBERS = 1 << 18
_USUAL_VALUES = 1 << 14


@dataclass(frozen=True)
class Tally:
    """Distinct values in rising order, and how often each occurs.

    A sum of tallies does not depend on their order, nor on how the values were parted.

    Attributes:
        bits: of a tally `of_numbers`, those of a mantissa that it tells apart.
    """

    values: np.ndarray
    counts: np.ndarray
    bits: int | None = None

    @classmethod
    def of(cls, values: np.ndarray) -> "Tally":
        """An exact one, of values that are not NaN."""
        whole = values.ravel().view(f"i{values.itemsize}")  # They hash more quickly.
        places, bits = pd.factorize(whole, size_hint=_USUAL_VALUES)
        distinct = bits.view(values.dtype)
        order = np.argsort(distinct)
        return cls(distinct[order], np.bincount(places, minlength=order.size)[order])._distinct()

    @classmethod
    def of_numbers(cls, values: np.ndarray) -> "Tally":
        """Where there are more than `MOST_NUMBERS`, all are rounded up until they are so few."""
        exact = cls.of(values)
        return cls(exact.values, exact.counts, np.finfo(values.dtype).nmant + 1)._bounded()

    def __add__(self, other: "Tally") -> "Tally":
        bits = self.bits and other.bits and min(self.bits, other.bits)
        values = np.append(self.values, other.values)
        order = np.argsort(values, kind="stable")  # It merges the two runs.
        both = Tally(values[order], np.append(self.counts, other.counts)[order], bits)
        return (both if self.bits == other.bits else both._rounded(bits))._distinct()._bounded()

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.counts.nbytes

    def quantiles(self, pieces: int) -> np.ndarray:
        """Those between so many pieces, and the value after each.

        As edges, they give a frequent value a cell to itself.
        """
        shares = np.cumsum(self.counts) / self.counts.sum()
        places = np.searchsorted(shares, np.arange(1, pieces) / pieces)
        return np.unique(self.values[np.minimum([places, places + 1], self.values.size - 1)])

    def commonest(self, most: int, least_count: float = 2) -> np.ndarray:
        """At most so many values, of those that occur so often. They are in rising order."""
        common = np.flatnonzero(self.counts >= least_count)
        order = np.argsort(-self.counts[common], kind="stable")[:most]
        return self.values[np.sort(common[order])]

    def _bounded(self) -> "Tally":
        tally = self
        while tally.bits and tally.values.size > MOST_NUMBERS:
            tally = tally._rounded(tally.bits - 1)._distinct()
        return tally

    def _rounded(self, bits: int | None) -> "Tally":
        if bits is None:
            return self
        mantissas, exponents = np.frexp(self.values)
        values = np.ldexp(np.ceil(np.ldexp(mantissas, bits)), exponents - bits)
        return Tally(values, self.counts, bits)

    def _distinct(self) -> "Tally":
        is_first = np.ones(self.values.size, bool)
        is_first[1:] = self.values[1:] != self.values[:-1]
        is_last = np.roll(is_first, -1)
        counts = np.diff(np.cumsum(self.counts)[is_last], prepend=0)
        return Tally(self.values[is_first], counts, self.bits)
