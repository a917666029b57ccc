"""A shard's rows as sparse matrices of features, which the queries of `sums` multiply by.

Nothing here crosses from one unit to another, and all of it stays in its shard.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard
from dpads.data.table import Table
from dpads.linear.features import Features, KeptTerm, Term, cross_shape
from dpads.linear.model import ColumnTable, Parts, slots_of

AnyShard = Shard | PublicShard


@dataclass(frozen=True)
class Design:
    """Makes the matrices of a shard, each once."""

    schema: Schema

    def logits(self, shard: Shard, features: Features, weights: np.ndarray) -> np.ndarray:
        """Each row's features times the weights."""
        stacked = self.stacked(shard, features)
        by_pattern = (stacked.design @ weights).astype(np.float32)
        return stacked.public.by_row(by_pattern) + stacked.sensitive.by_row(by_pattern)

    def sum(
        self, shard: Shard, features: Features, public: np.ndarray, sensitive: np.ndarray
    ) -> np.ndarray:
        """The sum of each row's public features times `public`, and others times `sensitive`."""
        stacked = self.stacked(shard, features)
        by_pattern = stacked.public.by_pattern(public) + stacked.sensitive.by_pattern(sensitive)
        return stacked.design.T @ by_pattern

    def stacked(self, shard: Shard, features: Features) -> "Stacked":
        def make() -> Stacked:
            designs = [self.matrix(shard, kept) for kept in features.terms]
            firsts = np.cumsum([0, *(design.shape[0] for design in designs)], dtype=np.int32)
            sides: dict[bool, list[np.ndarray]] = {True: [], False: []}
            for kept, first in zip(features.terms, firsts, strict=False):
                of_row = self.patterns(shard, kept.term).of_row
                sides[kept.term.public].append(of_row.astype(np.int32) + first)
            return Stacked(
                sparse.csr_array(sparse.block_diag(designs, format="csr")),
                Incidence(sides[True], len(shard), firsts[-1]),
                Incidence(sides[False], len(shard), firsts[-1]),
            )

        return shard.cached(features, make)

    def matrix(self, shard: AnyShard, kept: KeptTerm) -> sparse.csr_array:
        """[patterns, kept features]."""
        source = _source(shard, kept.term)
        return source.cached(kept, lambda: self.patterns(source, kept.term).cells @ kept.matrix)

    def patterns(self, shard: AnyShard, term: Term) -> "Patterns":
        source = _source(shard, term)

        def make() -> Patterns:
            size = term.bases[0].shape[0]
            if term.column is None:
                cells = self.cross_cells(source, term.parts, term.tables)
                return Patterns.of(cells[:, None], None, size)
            slots = self.slots(source, term.column)
            is_list = self.schema.features[term.column].kind == "tokens"
            return Patterns.of(term.tables[0].cells(slots), slots > 0 if is_list else None, size)

        return source.cached(term, make)

    def cross_cells(
        self, shard: AnyShard, parts: Parts, tables: Sequence[ColumnTable]
    ) -> np.ndarray:
        cells = np.zeros(len(shard), np.intp)
        for (column, view), table, size in zip(
            parts, tables, cross_shape(parts, tables), strict=True
        ):
            cells *= size
            cells += shard.cached(table, functools.partial(self._groups, shard, column, table))[
                view
            ]
        return cells

    def _groups(self, shard: AnyShard, column: int, table: ColumnTable) -> list:
        """For each view, the rows' groups."""
        cells = table.cells(self.slots(shard, column)[:, 0])
        return [groups.astype(np.min_scalar_type(groups.max()))[cells] for groups in table.groups]

    def slots(self, shard: AnyShard, column: int) -> np.ndarray:
        rows = shard.rows if isinstance(shard, Shard) else Table(shard.inputs, None)
        return slots_of(rows, self.schema, column)


def public_part(shard: AnyShard) -> PublicShard:
    return shard.public if isinstance(shard, Shard) else shard


def _source(shard: AnyShard, term: Term) -> AnyShard:
    """A public term is read from the public shard alone."""
    return public_part(shard) if term.public else shard


class Patterns(NamedTuple):
    """Rows with the same cells in a term share a pattern, which only saves time.

    Attributes:
        cells: [patterns, cells], what each pattern adds of each cell.
    """

    cells: sparse.csr_array
    of_row: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray, present: np.ndarray | None, size: int) -> "Patterns":
        """From each row's [width] cells and, for a token list, which of them are `present`."""
        marked = cells if present is None else np.where(present, cells, size)[:, present.any(0)]
        of_row = np.zeros(len(cells), np.int64)
        for slot in marked.T:
            of_row = pd.factorize(of_row * (size + 1) + slot)[0]
        example = np.zeros(of_row.max() + 1, int)
        example[of_row] = np.arange(len(cells))
        used = np.ones((example.size, 1), bool) if present is None else present[example]
        patterns, slots = np.nonzero(used)
        values = 1 / np.sqrt(used.sum(1)[patterns])
        places = patterns, cells[example][patterns, slots]
        matrix = sparse.csr_array((values, places), (example.size, size))
        return cls(matrix, of_row.astype(np.min_scalar_type(example.size)))

    def rows_by_pattern(self, counted: np.ndarray) -> np.ndarray:
        return np.bincount(self.of_row, counted, self.cells.shape[0]).astype(float)


class Incidence:
    """[rows, the patterns of all terms], with a one for each row's pattern in some of the terms."""

    def __init__(self, patterns: Sequence[np.ndarray], rows: int, size: int) -> None:
        places = np.stack(patterns, 1).ravel() if patterns else np.zeros(0, np.int32)
        self.patterns = places.reshape(rows, len(patterns))
        firsts = np.arange(rows + 1, dtype=np.int32) * np.int32(len(patterns))
        # SciPy converts a matrix to its vector's type in every product, so there is one of each.
        self._single = sparse.csr_array((_ones(places.size, "f4"), places, firsts), (rows, size))
        self._double = sparse.csr_array((_ones(places.size, "f8"), places, firsts), (rows, size)).T

    def by_row(self, by_pattern: np.ndarray) -> np.ndarray:
        """Each row's sum of its patterns' float32 values."""
        return self._single @ by_pattern

    def by_pattern(self, by_row: np.ndarray) -> np.ndarray:
        """Each pattern's sum of its rows' values, in float64."""
        return self._double @ by_row


def _ones(size: int, dtype: str) -> np.ndarray:
    """All shards share them."""
    return _shared_ones(1 << max(size - 1, 0).bit_length(), dtype)[:size]


@functools.lru_cache(maxsize=8)
def _shared_ones(size: int, dtype: str) -> np.ndarray:
    return np.ones(size, dtype)


class Stacked(NamedTuple):
    """All terms side by side. `design` is [the patterns of all terms, features]."""

    design: sparse.csr_array
    public: Incidence
    sensitive: Incidence
