"""Finds the cell of each encoded value of a column."""

from functools import cached_property

import numpy as np

from dpads.compiled import compiled, is_loaded
from dpads.data.encoding import ID_COUNT
from dpads.mapped import read_only

_MOST_SEARCHED = 1 << 24  # In a process. Fewer values are not worth numba's import.
_TILE = 2048
_SQUARES_A_KEY = 4


class Cells:
    """The arguments are those of a `ColumnTable`."""

    _searched_values = 0

    def __init__(self, modulus: int, keys: np.ndarray) -> None:
        self._modulus = modulus
        self._has_all_codes = bool(modulus) and keys.size == modulus
        self._keys = keys[: 0 if self._has_all_codes else None]

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(slots, np.float32)
        if Cells._searched_values < _MOST_SEARCHED and not is_loaded():
            Cells._searched_values += values.size
            return self._searched(values)
        cells = np.empty(values.shape, np.uint32)
        column = self._modulus, self._has_all_codes
        compiled(_look_up)(read_only(values.ravel()), *column, *self._grid, cells.ravel())
        return cells

    def _searched(self, values: np.ndarray) -> np.ndarray:
        if not self._modulus:
            cells = (1 + np.searchsorted(self._keys, values, "right")) * (values != 0)
            return cells.astype(np.uint32)
        codes = ((values.astype(np.int32) & ID_COUNT) % self._modulus).astype(np.float32)
        if self._has_all_codes:
            return codes.astype(np.uint32) + 1
        cells = np.searchsorted(self._keys, codes, "right")
        is_known = self._keys.take(cells - 1) == codes if self._keys.size else False
        return (cells * is_known).astype(np.uint32)

    @cached_property
    def _grid(self) -> tuple[np.ndarray, float, float, np.ndarray]:
        """Even squares over the keys' range, which tell where to look.

        Returns:
            The keys between NaNs, the range's start, the squares in one unit, and for each square
            the number of keys in earlier ones.
        """
        keys = self._keys.astype(float)
        low, high = keys[[0, -1]] if keys.size else (0.0, 0.0)
        squares = _SQUARES_A_KEY * keys.size + 1
        scale = (squares - 1) / max(high - low, 1e-6)
        counts = np.bincount(((keys - low) * scale).astype(int), minlength=squares)
        padded = np.concatenate([[np.nan], keys, [np.nan]]).astype(np.float32)
        return padded, float(low), float(scale), np.append(0, counts.cumsum()).astype(np.uint32)


def _look_up(
    encoded: np.ndarray,
    modulus: int,
    has_all_codes: bool,
    padded: np.ndarray,
    low: float,
    scale: float,
    before: np.ndarray,
    out: np.ndarray,
) -> None:
    """It takes a tile through one short loop after another, so that the reads of many overlap."""
    last = float(before.size - 2)
    one = np.uint32(1)
    inverse = 1 / max(modulus, 1)
    values = np.empty(_TILE, np.float32)
    squares = np.empty(_TILE, np.uint32)
    for start in range(0, out.size, _TILE):
        cells = out[start : start + _TILE]
        given = encoded[start : start + _TILE]
        for n in range(cells.size):
            values[n] = given[n]
        if modulus:  # Processors multiply many numbers at once, and divide integers one by one.
            for n in range(cells.size):
                code = np.int32(np.int32(given[n]) & ID_COUNT)
                values[n] = np.int32(code - modulus * np.int32((code + 0.5) * inverse))
        if has_all_codes:
            for n in range(cells.size):
                cells[n] = np.int32(values[n]) + 1
            continue
        for n in range(cells.size):
            place = (values[n] - low) * scale
            squares[n] = np.int32(min(place, last) if place > 0 else 0.0)
        # The number of keys at or below each value. Few squares have more than two.
        for n in range(cells.size):
            cells[n] = before[squares[n]]
        for _ in range(2):
            for n in range(cells.size):
                cells[n] += np.uint32(values[n] >= padded[cells[n] + one])
        for n in range(cells.size):
            if values[n] >= padded[cells[n] + one]:
                count, more = cells[n], before[squares[n] + one] - cells[n]
                while more > one:
                    half = more >> one
                    count += half * np.uint32(values[n] >= padded[count + half + one])
                    more -= half
                cells[n] = count + one
        if modulus:
            for n in range(cells.size):
                cells[n] *= np.uint32(padded[cells[n]] == values[n])
        else:
            for n in range(cells.size):
                cells[n] = (cells[n] + one) * np.uint32(values[n] != 0)
