"""The two halves of a pass over a shard, and what prepares them, as loops for `compiled`.

A *block* is [terms, rows]: each row's pattern in a few terms. `firsts` has the place of each term's
first pattern in a table of all. It is a tuple, so the loop over it is unrolled. With few terms,
their parts of the table stay in the processor's cache; with several, their reads overlap.
"""

import numpy as np

MOST_TERMS = 8  # Of a block.
_TILE = 2048  # Rows.


def add_by_row(block: np.ndarray, firsts: tuple, table: np.ndarray, out: np.ndarray) -> None:
    """Adds to each row's number those of its patterns."""
    for row in range(out.size):
        total = out[row]
        for term in range(len(firsts)):
            total += table[firsts[term] + block[term, row]]
        out[row] = total


def add_by_pattern(block: np.ndarray, firsts: tuple, by_row: np.ndarray, out: np.ndarray) -> None:
    """Adds to each pattern's number those of its rows."""
    for row in range(by_row.size):
        value = by_row[row]
        for term in range(len(firsts)):
            out[firsts[term] + block[term, row]] += value


def add_by_cross_cell(
    groups: np.ndarray,
    parts: np.ndarray,
    steps: np.ndarray,
    firsts: np.ndarray,
    by_row: np.ndarray,
    out: np.ndarray,
) -> None:
    """Adds the rows' numbers to their cells in many crosses. A complex number carries two.

    Args:
        groups: [parts, rows], each row's group in each view of a column that is used.
        parts, steps: [crosses, 3], which of those a cross has, and what a group adds to its cell.
    """
    cells = np.empty((4, _TILE), np.uint32)
    for first in range(0, len(parts), 4):
        crosses = min(len(parts) - first, 4)
        for start in range(0, by_row.size, _TILE):
            values = by_row[start : start + _TILE]
            for n in range(crosses):
                own = parts[first + n]
                a, b, c = groups[own[0], start:], groups[own[1], start:], groups[own[2], start:]
                of_a, of_b, of_c = steps[first + n]
                for row in range(values.size):
                    cells[n, row] = (
                        firsts[first + n] + a[row] * of_a + b[row] * of_b + c[row] * of_c
                    )
            for row in range(values.size):
                for n in range(crosses):
                    out[cells[n, row]] += values[row]


def transpose(inputs: np.ndarray, slots: np.ndarray, out: np.ndarray) -> None:
    """Copies these slots of [rows, slots] inputs to the rows of `out`."""
    for start in range(0, len(inputs), _TILE // 8):
        tile = inputs[start : start + _TILE // 8]
        for n, slot in enumerate(slots):
            own, copy = tile[:, slot], out[n, start:]
            for row in range(own.size):
                copy[row] = own[row]
