"""A shard's rows as the patterns of their terms, which the queries of `sums` add up by.

A *pattern* is a cell that has a feature; all other cells of a term are its pattern 0. A pass turns
the weights into one number for each pattern, sums those by row, and sums the rows' residuals by
pattern. Nothing here crosses from one unit to another.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from dpads.compiled import compiled
from dpads.data.schema import Schema
from dpads.data.shards import PublicShard, Shard
from dpads.linear import loops
from dpads.linear.cells import Cells
from dpads.linear.features import KeptTerm, Term, cross_shape
from dpads.linear.model import MOST_CROSSED, ColumnTable, Part, Parts, tokens_of
from dpads.mapped import read_only
from dpads.workers import Shared

AnyShard = Shard | PublicShard

_PRECISIONS = {1: np.float32, 2: np.float64}  # Of a `Dot`, by its power.


class Columns:
    """Some of a shard's columns, each with its values side by side.

    A public shard has only public ones.
    """

    def __init__(self, shard: AnyShard, schema: Schema, columns: Iterable[int]) -> None:
        self._slots: dict[int, np.ndarray] = {}
        self._first_cells: dict[tuple[int, Cells], np.ndarray] = {}
        for role, numbers in groupby(sorted(set(columns)), lambda n: schema.features[n].role):
            spans = {number: np.r_[schema.spans[number]] for number in numbers}
            slots = np.concatenate(list(spans.values()))
            inputs = read_only(np.ascontiguousarray(_inputs(shard, role), np.float32))
            copy = np.empty((slots.size, len(shard)), np.float32)
            compiled(loops.transpose)(inputs, slots, copy)
            ends = np.cumsum([span.size for span in spans.values()])
            self._slots |= zip(spans, np.split(copy.T, ends[:-1], 1), strict=True)

    def slots(self, column: int) -> np.ndarray:
        """[rows, width]."""
        return self._slots[column]

    def groups(self, view: "View") -> np.ndarray:
        """Each row's, by the column's first slot."""
        key = view.column, view.cells
        if key not in self._first_cells:
            self._first_cells[key] = view.cells(self.slots(view.column)[:, 0]).astype(np.intp)
        return view.groups.take(self._first_cells[key])


def _inputs(shard: AnyShard, role: str) -> np.ndarray:
    if isinstance(shard, Shard):
        return shard.public.inputs if role == "public" else shard.rows.sensitive
    if role != "public":
        raise RuntimeError("An exact sum cannot read a sensitive column.")
    return shard.inputs


class View(NamedTuple):
    """One part of a cross: a column's cells, and each cell's group."""

    column: int
    cells: Cells
    groups: np.ndarray

    @classmethod
    def of(cls, part: Part, table: ColumnTable) -> Self:
        return cls(part[0], table.cells, table.groups[part[1]].astype(np.uint32))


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

    @classmethod
    def of(cls, term: Term, patterns: np.ndarray | None, schema: Schema) -> Self:
        size = term.bases[0].shape[0] if patterns is None else int(patterns.max()) + 1
        if term.column is None:
            views = list(zip(map(View.of, term.parts, term.tables), term.shape, strict=True))
            return cls(None, None, views, patterns, size, False)
        is_list = schema.features[term.column].kind == "tokens"
        return cls(term.column, term.tables[0].cells, (), patterns, size, is_list)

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
        """[rows, patterns]. Each token adds one over the root of its list's length."""
        assert self.cells and self.column is not None
        tokens, lengths = tokens_of(columns.slots(self.column))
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
            out += _to_the(matrix, power) @ by_pattern[first : first + matrix.shape[1]]

    def add_by_pattern(self, by_row: np.ndarray, out: np.ndarray, power: int = 1) -> None:
        by_row = read_only(np.ascontiguousarray(by_row, float))
        for block, firsts in self.blocks:
            compiled(loops.add_by_pattern)(block, firsts, by_row, out)
        for matrix, first in self.lists:
            out[first : first + matrix.shape[1]] += _to_the(matrix, power).T @ by_row

    def with_short_lists(self) -> "Encoded":
        """Each list is scaled to a norm of at most 1. Only a repeated token needs that."""

        def clipped(matrix: sparse.csr_array) -> sparse.csr_array:
            norms = np.sqrt(_to_the(matrix, 2) @ np.ones(matrix.shape[1]))
            factors = np.repeat(1 / np.maximum(norms, 1), np.diff(matrix.indptr))
            return _with_values(matrix, factors * matrix.data)

        return Encoded(self.blocks, [(clipped(matrix), first) for matrix, first in self.lists])


def _to_the(matrix: sparse.csr_array, power: int) -> sparse.csr_array:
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


@dataclass(frozen=True, eq=False)
class Layout(Shared):
    """The designs of the public terms and of the others, with their patterns end to end.

    Attributes:
        matrix: [patterns, features].
    """

    designs: tuple[Design, ...]
    matrix: sparse.csr_array

    @classmethod
    def empty(cls) -> Self:
        return cls((), sparse.csr_array((0, 0)))

    @classmethod
    def of(cls, schema: Schema, terms: Sequence[KeptTerm]) -> Self:
        """Its features are those of the terms, in order."""
        ends = np.cumsum([kept.mass.size for kept in terms], dtype=int)
        designs = []
        matrices = [sparse.csr_array((0, ends[-1]))]
        for public in (True, False):
            own = [n for n, k in enumerate(terms) if k.term.public == public and k.mass.size]
            patterns = []
            for number in own:
                of_cells, matrix = _patterns(terms[number])
                features = matrix.indices + (ends[number] - matrix.shape[1])
                shape = matrix.shape[0], ends[-1]
                matrices.append(sparse.csr_array((matrix.data, features, matrix.indptr), shape))
                patterns.append(of_cells)
            if own:
                designs.append(Design(schema, [terms[n].term for n in own], patterns))
        return cls(tuple(designs), sparse.csr_array(sparse.vstack(matrices, format="csr")))

    def places(self, public: bool | None = None) -> list[tuple[Design, slice]]:
        """The designs with their patterns' places: the public ones, the others, or all."""
        ends = np.cumsum([design.size for design in self.designs])
        return [
            (design, slice(end - design.size, end))
            for design, end in zip(self.designs, ends, strict=True)
            if public in (None, design.public)
        ]

    def dot(self, by_feature: np.ndarray, public: bool | None = None, power: int = 1) -> "Dot":
        """`power` is that of the rows' features. Clips rest on squares, so those are exact."""
        by_pattern = (_to_the(self.matrix, power) @ by_feature).astype(_PRECISIONS[power])
        return Dot([(design, by_pattern[own]) for design, own in self.places(public)], power)

    def by_pattern(self, shard: Shard, public: np.ndarray, sensitive: np.ndarray) -> np.ndarray:
        """The sums of `public` by the rows' public patterns, and of `sensitive` by their others."""
        out = np.zeros(self.matrix.shape[0])
        for design, own in self.places():
            design.encoded(shard).add_by_pattern(public if design.public else sensitive, out[own])
        return out


def _patterns(kept: KeptTerm) -> tuple[np.ndarray, sparse.csr_array]:
    """Each cell's pattern, and [patterns, features]. Frequent ones lie together, for the cache."""
    matrix = kept.matrix
    cells = np.flatnonzero(np.diff(matrix.indptr))
    finest = kept.mass[np.maximum.reduceat(matrix.indices, matrix.indptr[cells])]
    cells = cells[np.argsort(-finest, kind="stable")]
    patterns = np.zeros(matrix.shape[0], np.min_scalar_type(cells.size))
    patterns[cells] = 1 + np.arange(cells.size)
    own = matrix[cells]
    shape = 1 + cells.size, matrix.shape[1]
    return patterns, sparse.csr_array((own.data, own.indices, np.append(0, own.indptr)), shape)


@dataclass(frozen=True)
class Dot:
    """Gives each row the product of its features with a vector, from that vector by pattern."""

    tables: Iterable[tuple[Design, np.ndarray]]
    power: int

    def __call__(self, shard: AnyShard) -> np.ndarray:
        out = np.zeros(len(shard), _PRECISIONS[self.power])
        for design, by_pattern in self.tables:
            design.encoded(shard).add_by_row(by_pattern, out, self.power)
        return out.astype(float, copy=False)


@dataclass(frozen=True, eq=False)
class Features:
    """The kept features of all terms, end to end.

    Attributes:
        cost: for each feature, what a gain of 1 adds to a row's mean squared norm.
        repeats: see `Sums.repeats`.
    """

    terms: tuple[KeptTerm, ...]
    layout: Layout
    cost: np.ndarray
    repeats: np.ndarray

    @classmethod
    def none(cls) -> Self:
        return cls((), Layout.empty(), np.zeros(0), np.zeros(0))

    def __len__(self) -> int:
        return self.cost.size

    def by_term(self, by_feature: np.ndarray) -> list[np.ndarray]:
        return np.split(by_feature, np.cumsum([kept.mass.size for kept in self.terms])[:-1])

    def by_basis(self, by_term: Sequence[float] | np.ndarray) -> np.ndarray:
        """Each term's value, for each of its bases."""
        return np.repeat(by_term, [kept.term.priors.size for kept in self.terms])

    @cached_property
    def priors(self) -> np.ndarray:
        """For each basis of all terms."""
        return np.concatenate([kept.term.priors for kept in self.terms])

    @cached_property
    def basis(self) -> np.ndarray:
        """Each feature's place in `priors`."""
        firsts = np.cumsum([0, *(kept.term.priors.size for kept in self.terms)])
        return np.concatenate([kept.basis + firsts[n] for n, kept in enumerate(self.terms)])

    @cached_property
    def public(self) -> np.ndarray:
        return np.concatenate([np.full(kept.mass.size, kept.term.public) for kept in self.terms])

    @cached_property
    def mass(self) -> np.ndarray:
        return np.concatenate([kept.mass for kept in self.terms])

    @cached_property
    def size(self) -> np.ndarray:
        return np.concatenate([kept.size for kept in self.terms])


class Crosses:
    """Candidates for a cross, with their cells end to end."""

    def __init__(
        self, schema: Schema, tables: Sequence[ColumnTable], candidates: Sequence[Parts]
    ) -> None:
        used = sorted({part for parts in candidates for part in parts})
        self._schema = schema
        self._views = [View.of(part, tables[part[0]]) for part in used]
        self._parts = np.zeros((len(candidates), MOST_CROSSED), np.int64)
        self._steps = np.zeros((len(candidates), MOST_CROSSED), np.uint32)
        sizes = []
        for number, parts in enumerate(candidates):
            shape = cross_shape(parts, [tables[column] for column, _ in parts])
            self._parts[number, : len(parts)] = list(map(used.index, parts))
            self._steps[number, : len(parts)] = np.cumprod([1, *shape[:-1]])
            sizes.append(math.prod(shape))
        self.firsts = np.cumsum([0, *sizes], dtype=np.uint32)

    def by_cell(self, shard: Shard, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """[cells, 2]: the sums of two numbers of each row."""
        columns = Columns(shard, self._schema, (view.column for view in self._views))
        groups = np.stack([columns.groups(view) for view in self._views])
        out = np.zeros((self.firsts[-1], 2))
        pairs = np.stack([one, other], 1).view(complex).ravel()
        crosses = self._parts, self._steps, self.firsts
        compiled(loops.add_by_cross_cell)(groups, *crosses, pairs, out.view(complex).ravel())
        return out
