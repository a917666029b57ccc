"""Which pattern each row has in each of some terms, as a sparse matrix of ones."""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse

from dpads.training.wide.terms import Term

_BLOCKS = 16  # Of rows. They share their ones, and their number does not depend on the machine.


class Incidence:
    """[rows, the patterns of all `terms`], with ones only for the terms that are `chosen`."""

    def __init__(self, terms: Sequence[Term], chosen: np.ndarray) -> None:
        starts = np.cumsum([0, *(term.design.shape[0] for term in terms)], dtype=np.int32)
        numbers, rows = np.flatnonzero(chosen), terms[0].pattern_of_row.size
        size = -(-rows // _BLOCKS)
        self._spans = [slice(first, min(first + size, rows)) for first in range(0, rows, size)]
        ones = [np.ones(size * numbers.size, dtype) for dtype in (np.float32, np.float64)]
        firsts = np.arange(size + 1, dtype=np.int32) * np.int32(numbers.size)
        self._blocks = []
        for span in self._spans:
            count = span.stop - span.start
            patterns = np.empty((numbers.size, count), np.int32)
            for own, number in zip(patterns, numbers, strict=True):
                own[:] = terms[number].pattern_of_row[span]
                own += starts[number]
            places = patterns.T.ravel(), firsts[: count + 1]
            single, double = (
                sparse.csr_array((x[: patterns.size], *places), (count, starts[-1])) for x in ones
            )
            self._blocks.append((single, double.T))

    def by_row(self, by_pattern: np.ndarray) -> np.ndarray:
        """Each row's sum of its patterns' float32 values."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return np.concatenate(list(pool.map(lambda b: b[0] @ by_pattern, self._blocks)))

    def by_pattern(self, by_row: np.ndarray) -> np.ndarray:
        """Each pattern's sum of its rows' values, in float64."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            sums = pool.map(lambda b, span: b[1] @ by_row[span], self._blocks, self._spans)
            return functools.reduce(np.add, sums)
