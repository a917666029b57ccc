"""The clip of each user's summed vector, compiled.

A vector v is split into its positive coordinates v⁺ and its negative ones v⁻, and is scaled so that

    size(v)² = |v⁺|² / A² + |v⁻|² / B² ≤ 1.

Two such vectors are at most √(2 (A² + B²)) apart. With A = B it is the usual clip to a norm. Where
positive labels are rare their residuals are the large ones, and a larger A leaves them more room.
"""

from typing import NamedTuple

import numpy as np

from dpads.compiled import compiled
from dpads.linear.design import Stacked


class Clipped(NamedTuple):
    """The sum of the users' clipped vectors, and each one's size before the clip."""

    total: np.ndarray
    sizes: np.ndarray


def clipped_by_user(
    stacked: Stacked,
    starts: np.ndarray,
    by_row: np.ndarray,
    by_feature: np.ndarray,
    radii: tuple[float, float],
) -> Clipped:
    """A user's vector is the sum of their rows' features times `by_row`, times `by_feature`.

    Args:
        starts: each user's first row, and then the number of rows.
        radii: A and B.
    """
    design = stacked.design
    values = design.data * by_feature[design.indices]
    total = np.zeros(design.shape[1])
    sizes = np.zeros(starts.size - 1)
    patterns = stacked.public.patterns, stacked.sensitive.patterns
    matrix = design.indptr, design.indices, values
    compiled(_add)(patterns, matrix, starts, by_row, radii, total, sizes)
    return Clipped(total, sizes)


def _add(
    sides: tuple[np.ndarray, np.ndarray],
    matrix: tuple[np.ndarray, np.ndarray, np.ndarray],
    starts: np.ndarray,
    by_row: np.ndarray,
    radii: tuple[float, float],
    total: np.ndarray,
    sizes: np.ndarray,
) -> None:
    """Sums a user's rows by pattern and then by feature, and visits only those that they have."""
    firsts, features, values = matrix
    by_pattern = np.zeros(firsts.size - 1)
    by_feature = np.zeros(total.size)
    pattern_owners = np.full(by_pattern.size, -1, np.int32)
    feature_owners = np.full(total.size, -1, np.int32)
    own_patterns = np.empty(by_pattern.size + 1, np.int32)
    own_features = np.empty(total.size + 1, np.int32)
    for user in range(sizes.size):
        patterns = 0
        for side in sides:
            for row in range(starts[user], starts[user + 1]):
                for term in range(side.shape[1]):
                    pattern = side[row, term]
                    own_patterns[patterns] = pattern  # It stays only if it is new: no branch.
                    patterns += pattern_owners[pattern] != user
                    pattern_owners[pattern] = user
                    by_pattern[pattern] += by_row[row]
        count = 0
        for pattern in own_patterns[:patterns]:
            for place in range(firsts[pattern], firsts[pattern + 1]):
                feature = features[place]
                own_features[count] = feature
                count += feature_owners[feature] != user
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
            total[feature] += factor * by_feature[feature]
            by_feature[feature] = 0
