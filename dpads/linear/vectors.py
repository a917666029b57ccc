"""A vector as the linear model reads it: by its direction, and by its length.

With r the root of the mean square of x's numbers, and codes that count from 1:

- each number x_j has two codes, for above zero and for below. One of them gets |x_j| / r;
- log2(r / scale) is shared between the two knots around it, each of which has a code.

The logit gains each code's weight times what the code gets. So no unit has to be known or measured,
and no feature is negative, which the sensitivities of `sums` rest on. A vector of zeros is missing,
and adds nothing. `dpads.models.vectors` computes the same in TensorFlow.
"""

import math

import numpy as np

from dpads.data.column import Column

LENGTHS = (-16, 24)  # The range of log2(r / scale).
KNOTS_PER_UNIT = 2
KNOTS = (LENGTHS[1] - LENGTHS[0]) * KNOTS_PER_UNIT + 1
_WORTH_COLUMNS = 16


def code_count(column: Column) -> int:
    return 2 * column.width + KNOTS


def direction_scale(column: Column) -> float:
    """A weight's expected size, over a category's. A vector tells no more than some columns."""
    return min(math.sqrt(_WORTH_COLUMNS / column.width), 1.0)


def codes_and_values(vectors: np.ndarray, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Both are [rows, size + 2]. A row's values have a squared norm of at most size + 1."""
    roots = np.sqrt(np.square(vectors, dtype=float).mean(1, keepdims=True))
    is_present = roots > 0
    roots = np.where(is_present, roots, 1.0)
    places = (np.clip(np.log2(roots / column.scale), *LENGTHS) - LENGTHS[0]) * KNOTS_PER_UNIT
    left = np.minimum(np.floor(places), KNOTS - 2)
    of_numbers = 1 + 2 * np.arange(column.width) + (vectors < 0)
    codes = np.hstack([of_numbers, 1 + 2 * column.width + left + [0, 1]])
    values = np.hstack([np.abs(vectors) / roots, 1 + left - places, places - left]) * is_present
    return codes.astype(np.int32), values.astype(np.float32)
