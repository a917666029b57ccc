"""The clip of each user's summed vector, compiled.

A vector v is split into its positive coordinates v⁺ and its negative ones v⁻, and is scaled so that

    size(v)² = |v⁺|² / A² + |v⁻|² / B² ≤ 1.

Two such vectors are at most √(2 (A² + B²)) apart. With A = B it is the usual clip to a norm. Where
positive labels are rare their residuals are the large ones, and a larger A leaves them more room.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dpads.compiled import compiled
from dpads.linear.columns import AnyShard
from dpads.linear.layout import Layout
from dpads.mapped import read_only


class Clipped(NamedTuple):
    """The sum of the users' clipped vectors, and each one's size before the clip."""

    total: np.ndarray
    sizes: np.ndarray


def clipped_by_user(
    layout: Layout,
    shard: AnyShard,
    starts: np.ndarray,
    by_row: np.ndarray,
    by_feature: np.ndarray,
    radii: tuple[float, float],
    public: bool | None = None,
    squared: bool = False,
) -> Clipped:
    """A user's vector is the sum of their rows' features times `by_row`, times `by_feature`.

    Args:
        starts: each user's first row, and then the number of rows.
        radii: A and B.
        public: as in `Layout.places`.
        squared: the total is of the clipped vectors' squares.
    """
    matrix = layout.matrix
    features = _arrays(matrix, matrix.data * by_feature[matrix.indices])
    block, lists = _patterns(layout, shard, public)
    out = Clipped(np.zeros(matrix.shape[1]), np.zeros(starts.size - 1))
    rows = read_only(starts), read_only(np.ascontiguousarray(by_row))
    compiled(_add)(block, _arrays(lists, lists.data), features, *rows, radii, squared, *out)
    return out


def _patterns(
    layout: Layout, shard: AnyShard, public: bool | None
) -> tuple[np.ndarray, sparse.csr_array]:
    """One block of all terms but the token lists, and those lists as [rows, patterns]."""
    encoded = [(design.encoded(shard), own.start) for design, own in layout.places(public)]
    terms = [
        (patterns, before + first)
        for own, before in encoded
        for block, firsts in own.blocks
        for patterns, first in zip(block, firsts, strict=True)
    ]
    block = np.empty((len(terms), len(shard)), np.uint32)
    for out, (patterns, first) in zip(block, terms, strict=True):
        np.add(patterns, first, out, dtype=np.uint32, casting="unsafe")
    shape = len(shard), layout.matrix.shape[0]
    lists = [
        sparse.csr_array((matrix.data, matrix.indices + (before + first), matrix.indptr), shape)
        for own, before in encoded
        for matrix, first in own.lists
    ]
    return block, sum(lists[1:], lists[0]) if lists else sparse.csr_array(shape)


def _arrays(matrix: sparse.csr_array, values: np.ndarray) -> tuple[np.ndarray, ...]:
    return matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), values.astype(float)


def _add(
    block: np.ndarray,
    lists: tuple[np.ndarray, np.ndarray, np.ndarray],
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    starts: np.ndarray,
    by_row: np.ndarray,
    radii: tuple[float, float],
    squared: bool,
    total: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Sums a user's rows by pattern and then by feature, and visits only those that they have."""
    first_tokens, tokens, token_values = lists
    firsts, features, values = matrix
    by_pattern = np.zeros(firsts.size - 1)
    by_feature = np.zeros(total.size)
    pattern_owners = np.full(by_pattern.size, -1, np.int32)
    feature_owners = np.full(total.size, -1, np.int32)
    own_patterns = np.empty(by_pattern.size + 1, np.uint32)
    own_features = np.empty(total.size + 1, np.uint32)
    for user in range(sizes.size):
        patterns = np.uint64(0)
        for row in range(np.uint64(starts[user]), np.uint64(starts[user + 1])):
            for term in range(len(block)):
                pattern = block[term, row]
                own_patterns[patterns] = pattern  # It stays only if it is new: no branch.
                patterns += np.uint64(pattern_owners[pattern] != user)
                pattern_owners[pattern] = user
                by_pattern[pattern] += by_row[row]
            for place in range(first_tokens[row], first_tokens[row + np.uint64(1)]):
                pattern = tokens[place]
                own_patterns[patterns] = pattern
                patterns += np.uint64(pattern_owners[pattern] != user)
                pattern_owners[pattern] = user
                by_pattern[pattern] += token_values[place] * by_row[row]
        count = np.uint64(0)
        for pattern in own_patterns[:patterns]:
            for place in range(firsts[pattern], firsts[pattern + np.uint32(1)]):
                feature = features[place]
                own_features[count] = feature
                count += np.uint64(feature_owners[feature] != user)
                feature_owners[feature] = user
                by_feature[feature] += values[place] * by_pattern[pattern]
            by_pattern[pattern] = 0
        above = 0.0
        below = 0.0
        for feature in own_features[:count]:
            above += max(by_feature[feature], 0) ** 2
            below += min(by_feature[feature], 0) ** 2
        sizes[user] = np.sqrt(above / radii[0] ** 2 + below / radii[1] ** 2)
        factor = 1 / max(sizes[user], 1)
        for feature in own_features[:count]:
            value = factor * by_feature[feature]
            total[feature] += value**2 if squared else value
            by_feature[feature] = 0
