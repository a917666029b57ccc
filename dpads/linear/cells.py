"""Finds the cell of each encoded value of a column."""

from functools import cached_property

import numpy as np

from dpads.compiled import compiled
from dpads.mapped import read_only

MANY_VALUES = 1 << 15  # For fewer, the compiled loop is not worth numba's import.
_SQUARES_A_KEY = 4


class Cells:
    """The arguments are those of a `ColumnTable`."""

    def __init__(self, modulus: int, keys: np.ndarray) -> None:
        self._modulus = modulus
        self._has_all_codes = bool(modulus) and keys.size == modulus
        self._keys = keys[: 0 if self._has_all_codes else None]

    def __call__(self, slots: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(slots, np.float32)
        if values.size < MANY_VALUES:
            return self._searched(values)
        cells = np.empty(values.shape, np.uint32)
        column = self._modulus, self._has_all_codes
        compiled(_look_up)(read_only(values.ravel()), *column, *self._grid, cells.ravel())
        return cells

    def _searched(self, values: np.ndarray) -> np.ndarray:
        if not self._modulus:
            cells = (1 + np.searchsorted(self._keys, values, "right")) * (values != 0)
            return cells.astype(np.uint32)
        codes = (values.astype(np.int32) % self._modulus).astype(np.float32)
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
    values: np.ndarray,
    modulus: int,
    has_all_codes: bool,
    padded: np.ndarray,
    low: float,
    scale: float,
    before: np.ndarray,
    cells: np.ndarray,
) -> None:
    last = float(before.size - 2)
    one = np.uint32(1)
    for row in range(values.size):
        value = values[row]
        if modulus:
            code = np.uint32(np.int32(value))
            if has_all_codes:
                cells[row] = code % np.uint32(modulus) + one
                continue
            value = np.float32(code % np.uint32(modulus) if code >= modulus else code)
        place = (value - low) * scale
        square = np.uint32(min(place, last) if place > 0 else 0)
        # The number of keys at or below the value. Most squares have one key or none.
        count = np.uint64(before[square])
        count += np.uint64(value >= padded[count + one])
        if value >= padded[count + one]:
            crowd = padded[count + one : before[square + one] + one]
            count += np.uint64(np.searchsorted(crowd, value, "right"))
        if modulus:
            cells[row] = count * np.uint64(padded[count] == value)
        else:
            cells[row] = (count + one) * np.uint64(value != 0)
