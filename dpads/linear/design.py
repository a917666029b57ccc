"""A shard's rows as the patterns of their terms, which the queries of `sums` add up by.

A *pattern* is a cell that has a feature; all other cells of a term are its pattern 0. A pass turns
the weights into one number for each pattern, sums those by row, and sums the rows' residuals by
pattern. Nothing here crosses from one unit to another.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from dpads.compiled import compiled
from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.shards import Shard
from dpads.linear import loops
from dpads.linear.cells import Cells
from dpads.linear.columns import AnyShard, Columns, View
from dpads.linear.features import Term
from dpads.linear.model import tokens_of
from dpads.linear.vectors import codes_and_values
from dpads.mapped import read_only
from dpads.workers import Shared


@dataclass(frozen=True)
class _Source:
    """How a term's patterns are found: from a `column`'s `cells`, or from a cross's `views`.

    Attributes:
        patterns: of each cell. With None, every cell is a pattern.
    """

    column: int | None
    cells: Cells | None
    views: Sequence[tuple[View, int]]
    patterns: np.ndarray | None
    size: int
    is_list: bool
    vector: Column | None = None

    @classmethod
    def of(cls, term: Term, patterns: np.ndarray | None, schema: Schema) -> Self:
        size = term.bases[0].shape[0] if patterns is None else int(patterns.max()) + 1
        if term.column is None:
            views = list(zip(map(View.of, term.parts, term.tables), term.shape, strict=True))
            return cls(None, None, views, patterns, size, False)
        column = schema.features[term.column]
        is_list = column.kind in ("tokens", "vector")
        vector = column if column.kind == "vector" else None
        return cls(term.column, term.tables[0].cells, (), patterns, size, is_list, vector)

    @property
    def columns(self) -> list[int]:
        return [view.column for view, _ in self.views] if self.column is None else [self.column]

    def of_rows(self, columns: Columns, rows: int) -> np.ndarray:
        if self.cells and self.column is not None:
            return self._as_patterns(self.cells(columns.slots(self.column)[:, 0]))
        cells = np.zeros(rows, np.uint32)
        for view, size in self.views:
            cells *= size
            cells += columns.groups(view)
        return self._as_patterns(cells)

    def of_lists(self, columns: Columns) -> sparse.csr_array:
        """[rows, patterns]. Each token adds one over the root of its list's length.

        A vector is a list of codes with values of their own. No entry is negative.
        """
        assert self.cells and self.column is not None
        slots = columns.slots(self.column)
        if self.vector:
            tokens, values = map(np.ravel, codes_and_values(slots, self.vector))
            lengths = np.full(len(slots), self.vector.width + 2)
        else:
            tokens, lengths = tokens_of(slots)
            values = np.repeat((1 / np.sqrt(np.maximum(lengths, 1))).astype(np.float32), lengths)
        patterns = self._as_patterns(self.cells(tokens)).astype(np.int32)
        firsts = np.append(0, lengths.cumsum()).astype(np.int32)
        matrix = sparse.csr_array((values, patterns, firsts), (lengths.size, self.size))
        matrix.sum_duplicates()
        return matrix

    def _as_patterns(self, cells: np.ndarray) -> np.ndarray:
        return cells if self.patterns is None else self.patterns.take(cells)


class Encoded(NamedTuple):
    """A shard's patterns in a design's terms.

    Attributes:
        blocks: as in `loops`, with their `firsts`.
        lists: each token list's [rows, patterns], with the place of its first pattern.
    """

    blocks: Sequence[tuple[np.ndarray, tuple]]
    lists: Sequence[tuple[sparse.csr_array, int]]

    def add_by_row(self, by_pattern: np.ndarray, out: np.ndarray, power: int = 1) -> None:
        """`power` is that of the tokens' values."""
        for block, firsts in self.blocks:
            compiled(loops.add_by_row)(block, firsts, read_only(by_pattern), out)
        for matrix, first in self.lists:
            out += to_the(matrix, power) @ by_pattern[first : first + matrix.shape[1]]

    def add_by_pattern(self, by_row: np.ndarray, out: np.ndarray, power: int = 1) -> None:
        by_row = read_only(np.ascontiguousarray(by_row, float))
        for block, firsts in self.blocks:
            compiled(loops.add_by_pattern)(block, firsts, by_row, out)
        for matrix, first in self.lists:
            out[first : first + matrix.shape[1]] += to_the(matrix, power).T @ by_row

    def with_short_lists(self) -> "Encoded":
        """Each list is scaled to a norm of at most 1. A repeated token or a vector needs that."""

        def clipped(matrix: sparse.csr_array) -> sparse.csr_array:
            norms = np.sqrt(to_the(matrix, 2) @ np.ones(matrix.shape[1]))
            factors = np.repeat(1 / np.maximum(norms, 1), np.diff(matrix.indptr))
            return _with_values(matrix, factors * matrix.data)

        return Encoded(self.blocks, [(clipped(matrix), first) for matrix, first in self.lists])


def to_the(matrix: sparse.csr_array, power: int) -> sparse.csr_array:
    """Each entry, in float64."""
    return matrix if power == 1 else _with_values(matrix, matrix.data.astype(float) ** power)


def _with_values(matrix: sparse.csr_array, values: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)


class Design(Shared):
    """Terms that are all public or all sensitive, with their patterns end to end.

    Args:
        patterns: for each term, those of its cells. By default every cell is one.
    """

    def __init__(
        self, schema: Schema, terms: Sequence[Term], patterns: Sequence[np.ndarray] | None = None
    ) -> None:
        self.public = all(term.public for term in terms)
        self._schema = schema
        own = [None] * len(terms) if patterns is None else patterns
        self._sources = [_Source.of(*each, schema) for each in zip(terms, own, strict=True)]
        self._firsts = np.cumsum([0, *(source.size for source in self._sources)])
        self.size = int(self._firsts[-1])
        self._lists = [n for n, source in enumerate(self._sources) if source.is_list]
        self._blocks: dict[type, list[int]] = {}
        for number, source in enumerate(self._sources):
            if not source.is_list:
                kind = np.uint16 if source.size <= 1 << 16 else np.uint32
                self._blocks.setdefault(kind, []).append(number)

    def by_term(self, by_pattern: np.ndarray) -> list[np.ndarray]:
        return np.split(by_pattern, self._firsts[1:-1], -1)

    def encoded(self, shard: AnyShard, keep: bool = True) -> Encoded:
        """Public terms are read from the public shard alone."""
        own = shard.public if self.public and isinstance(shard, Shard) else shard
        arrays = iter(own.cached(self, lambda: self._encode(own)) if keep else self._encode(own))
        blocks = []
        for numbers in self._blocks.values():
            terms, firsts = read_only(next(arrays)), self._firsts[numbers].astype(np.uint32)
            count = math.ceil(len(numbers) / loops.MOST_TERMS)
            cuts = pairwise(n * len(numbers) // count for n in range(count + 1))
            blocks += [(terms[start:stop], tuple(firsts[start:stop])) for start, stop in cuts]
        lists = []
        for number in self._lists:
            parts = next(arrays), next(arrays), next(arrays)
            shape = len(shard), self._sources[number].size
            lists.append((sparse.csr_array(parts, shape), self._firsts[number]))
        return Encoded(blocks, lists)

    def _encode(self, shard: AnyShard) -> Iterator[np.ndarray]:
        columns = Columns(shard, self._schema, (n for each in self._sources for n in each.columns))
        for kind, numbers in self._blocks.items():
            block: np.ndarray = np.empty((len(numbers), len(shard)), kind)
            for row, number in zip(block, numbers, strict=True):
                row[:] = self._sources[number].of_rows(columns, len(shard))
            yield block
        for number in self._lists:
            matrix = self._sources[number].of_lists(columns)
            yield from (matrix.data, matrix.indices, matrix.indptr)
