"""Synthetic columns, and the hidden model that turns them into labels.

The hidden model is a function of column names and values alone, so files made with different seeds
are samples of one population.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


@dataclass(frozen=True)
class Field:
    """A column's cells, and the level behind each: an id's rank or a count's size, -1 if none."""

    name: str
    levels: np.ndarray
    cells: pa.Array

    def effect(self, purpose: str = "main") -> np.ndarray:
        """A fixed standard normal value for each level."""
        bits = _scramble(self.levels, f"{self.name} {purpose}") >> np.uint64(11)
        return special.ndtri((bits + 0.5) / 2.0**53)


@dataclass(frozen=True)
class Count(Field):
    center: float = 0.0

    def effect(self, purpose: str = "main") -> np.ndarray:
        """A trend in the count's logarithm, with a little that no trend explains."""
        sign = 1 if zlib.crc32(f"{self.name} {purpose}".encode()) % 2 else -1
        trend = np.where(self.levels < 0, 0, np.tanh(self.levels / 2 - self.center))
        return 1.3 * sign * trend + 0.3 * super().effect(purpose)


def ranks(rng: np.random.Generator, rows: int, size: int, skew: float) -> np.ndarray:
    """Ranks below `size` from a power law."""
    power = 1 - skew
    draws = (1 + rng.random(rows) * ((size + 1) ** power - 1)) ** (1 / power)
    return np.minimum(draws.astype(np.int64), size) - 1


def ids(name: str, levels: np.ndarray, digits: int, absent: np.ndarray | None = None) -> Field:
    """Tokens of `digits` hex digits, or decimal ids if `digits` is 0."""
    if absent is not None:
        levels = np.where(absent, -1, levels)
    if digits:
        words = [_scramble(levels, f"{name} {part}") for part in range(-(-digits // 16))]
        octets = np.stack(words, axis=1).view(np.uint8)[:, : digits // 2]
        text = _HEX[np.stack([octets >> 4, octets & 15], axis=2)].tobytes()
        cells = pa.Array.from_buffers(pa.binary(digits), len(levels), [None, pa.py_buffer(text)])
    else:
        cells = pa.array(_scramble(levels, name) % np.uint64(2**25))
    return Field(name, levels, pc.if_else(levels < 0, None, cells.cast(pa.string())))


def counts(name: str, values: np.ndarray, center: float, absent: np.ndarray) -> Count:
    levels = np.where(absent, -1, (2 * np.log1p(np.maximum(values, 0))).astype(np.int64))
    return Count(name, levels, pa.array(values.astype(np.int64), mask=absent), center)


def lognormal(rng: np.random.Generator, rows: int, mean: float, spread: float) -> np.ndarray:
    """Counts x for which log(1 + x) is roughly normal."""
    return np.round(np.expm1(np.clip(rng.normal(mean, spread, rows), 0, 16)))


def labels(
    rng: np.random.Generator,
    public: Sequence[Field],
    sensitive: Sequence[Field],
    bias: float | np.ndarray,
) -> np.ndarray:
    """Draws labels whose logit has a public part, a sensitive part and their interaction."""

    def total(effects: list[np.ndarray]) -> np.ndarray:
        return np.sum(effects, axis=0) / np.sqrt(len(effects))

    pairs = zip(public[:6], sensitive[:6], strict=False)
    logits = (
        bias
        + 1.5 * total([field.effect() for field in public])
        + 1.2 * total([field.effect() for field in sensitive])
        + 0.7 * total([a.effect("pair") * b.effect("pair") for a, b in pairs])
    )
    return (rng.random(logits.size) < special.expit(logits)).astype(np.int64)


def _scramble(levels: np.ndarray, salt: str) -> np.ndarray:
    """SplitMix64's output function."""
    x = levels.astype(np.uint64) + np.uint64(zlib.crc32(salt.encode()) << 32)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))
