"""The features of a fit, and the matrix between them and the patterns of `design`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from dpads.data.schema import Schema
from dpads.data.shards import Shard
from dpads.linear.columns import AnyShard
from dpads.linear.design import Design, to_the
from dpads.linear.features import KeptTerm
from dpads.workers import Shared

_PRECISIONS = {1: np.float32, 2: np.float64}  # Of a `Dot`, by its power.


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
        by_pattern = (to_the(self.matrix, power) @ by_feature).astype(_PRECISIONS[power])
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
