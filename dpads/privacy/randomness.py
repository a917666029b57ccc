"""Secret randomness, and the sums that are released with it.

Every draw is a pure function of a key, a purpose and a step.
"""

import hashlib
import hmac
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import special

from dpads.errors import require_count

_CHUNK = 1 << 15  # Pairs of normals made at a time; the work arrays stay in cache.
_KEPT_BITS = 12  # Of a noisy sum, below the noise's deviation.
_ZEROS = memoryview(bytes(8 * _CHUNK))


@dataclass(frozen=True)
class Key:
    """A 256-bit secret. Equal keys give equal draws, so derive a new one for every use."""

    secret: bytes = field(repr=False)

    @classmethod
    def new(cls, seed: int | None = None) -> Self:
        """A key from the operating system or, for a repeatable run, from `seed`."""
        if seed is None:
            return cls(secrets.token_bytes(32))
        require_count("seed", seed, least=0)
        return cls(hashlib.sha256(f"dpads seed {seed}".encode()).digest())

    def derive(self, *purpose: str | int) -> "Key":
        """An independent key for `purpose`, from which this one cannot be recovered."""
        secret = self.secret
        for part in purpose:
            secret = hmac.digest(secret, str(part).encode(), "sha256")
        return Key(secret)

    def uniform(self, size: int) -> np.ndarray:
        """Float64 draws from [0, 1)."""
        return _Stream(self).uniform(size)

    def normal(self, size: int, stddev: float = 1.0) -> np.ndarray:
        """Float32 Gaussian draws by Box-Muller, with tails that reach past 9 sigma."""
        stream = _Stream(self)
        out = np.empty(size + size % 2, np.float32)
        for start in range(0, out.size, 2 * _CHUNK):
            _box_muller(stream, stddev, out[start : start + 2 * _CHUNK].reshape(2, -1))
        return out[:size]

    def noisy(self, sums: np.ndarray | float, stddev: float) -> np.ndarray:
        """Float64 `sums` with Gaussian noise of 64 bits a draw, `on_grid`."""
        noise = stddev * self._fine_normal(np.size(sums)).reshape(np.shape(sums))
        return on_grid(sums + noise, stddev)

    def whole_normal(self, size: int, stddev: float) -> np.ndarray:
        """Gaussian draws rounded to integers, from 64 bits each, so no residue is favoured."""
        draws = self._fine_normal(size)
        return (np.floor(np.abs(draws) * stddev + 0.5) * np.sign(draws)).astype(np.int64)

    def whole_laplace(self, size: int, scale: float) -> np.ndarray:
        """Integers k with a chance in proportion to exp(-|k| / scale), out to 36 scales."""
        geometric = np.floor(-scale * np.log1p(-self.uniform(2 * size))).reshape(2, size)
        return geometric[0] - geometric[1]

    def normals(self, shapes: Sequence[Sequence[int]], stddev: float) -> list[np.ndarray]:
        """An independent Gaussian array for each shape."""
        return [
            self.derive(index).normal(math.prod(shape), stddev).reshape(shape)
            for index, shape in enumerate(shapes)
        ]

    def subset(self, population: int, rate: float) -> np.ndarray:
        """A Poisson sample: each index below `population` by its own coin, in order.

        It draws the geometric gaps between members, so the cost follows the sample's size.
        """
        if rate == 1:
            return np.arange(population)
        stream = _Stream(self)
        expected = population * rate
        parts = []
        last = -1.0
        while last < population:
            uniform = stream.uniform(int(expected + 4 * math.sqrt(expected)) + 16)
            parts.append(last + np.cumsum(np.floor(np.log1p(-uniform) / math.log1p(-rate)) + 1))
            last = parts[-1][-1]
        members = np.concatenate(parts)
        return members[members < population].astype(np.int64)

    def generator(self) -> np.random.Generator:
        """NumPy's generator, for draws that no guarantee rests on, such as a shuffle."""
        return np.random.default_rng(int.from_bytes(self.derive("numpy").secret))

    def _fine_normal(self, size: int) -> np.ndarray:
        """Float64 standard normals, by the inverse of their distribution function."""
        words = _Stream(self).read(size, "<i8")
        sizes = -special.ndtri(((words ^ (words >> 63)) + 0.5) * 2.0**-64)
        return np.where(words < 0, -sizes, sizes)


def on_grid(noisy: np.ndarray, stddev: float) -> np.ndarray:
    """Rounds noisy sums to a grid that is far finer than the noise, and coarser than its bits.

    Noise with fewer bits than its sum leaves the sum's last bits readable (Mironov, 2012, "On
    significance of the least significant bits for differential privacy").
    """
    step = 2.0 ** (math.floor(math.log2(stddev)) - _KEPT_BITS)
    return np.round(noisy / step) * step


class _Stream:
    """The AES-256-CTR key stream of a key."""

    def __init__(self, key: Key) -> None:
        self._cipher = Cipher(algorithms.AES(key.secret), modes.CTR(bytes(16))).encryptor()

    def read(self, count: int, dtype: str) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        zeros = _ZEROS[:size] if size <= len(_ZEROS) else bytes(size)
        return np.frombuffer(self._cipher.update(zeros), dtype)

    def uniform(self, size: int) -> np.ndarray:
        return (self.read(size, "<u8") >> np.uint64(11)) * 2.0**-53


def _box_muller(stream: _Stream, stddev: float, out: np.ndarray) -> None:
    """Fills the two rows of `out` with independent normals."""
    words = stream.read(out.size, "<i4").reshape(2, -1)
    radius = np.abs(words[0].astype(np.float32))
    # Small words make the tail, where whole numbers are too coarse: give them 53 more bits.
    tail = np.flatnonzero(radius < 2**16)
    radius[tail] = (words[0, tail] ^ (words[0, tail] >> 31)) + (1 - stream.uniform(tail.size))
    radius *= np.float32(2.0**-31)
    np.log(radius, out=radius)
    radius *= np.float32(-2)
    np.sqrt(radius, out=radius)
    radius *= np.float32(stddev)
    angle = words[1].astype(np.float32)
    angle *= np.float32(math.pi * 2.0**-31)
    np.cos(angle, out=out[0])
    np.sin(angle, out=out[1])
    out *= radius


class GaussianBudget:
    """Releases that are together one Gaussian mechanism with the parameter `mu`.

    A release that takes the share s is (mu √s)-GDP, and the squares of those parameters add. That
    holds even where a later sum, or its share, is chosen from earlier releases, as long as the
    shares never pass 1 (Smith and Thakurta, 2022). A `mu` of infinity adds no noise.

    Args:
        key: a fresh one. The n-th release draws from the key derived with n.
    """

    def __init__(self, mu: float, key: Key) -> None:
        self.mu = mu
        self.remaining = 1.0
        self._key = key
        self._count = 0

    def take(self, share: float) -> "GaussianBudget":
        """Spends `share` on a budget of its own."""
        return self.in_parallel(share, [1.0])[0]

    def in_parallel(self, share: float, parts: Sequence[float]) -> list["GaussianBudget"]:
        """Spends `share` on several budgets, each with its part of it.

        The parts may add up to more than 1. The caller must see to it that no unit pays for more.
        """
        key = self.spend(share)
        return [
            type(self)(self.mu * math.sqrt(share * part), key.derive("part", number))
            for number, part in enumerate(parts)
        ]

    def stddev(self, sensitivity: float, share: float) -> float:
        """The deviation of the noise in each coordinate of a release."""
        return sensitivity / (self.mu * math.sqrt(share))

    def release(self, sums: np.ndarray, sensitivity: float, share: float) -> np.ndarray:
        """`sums` with noise. Neighbours must move them by at most `sensitivity` in the L2 norm."""
        key = self.spend(share)
        if self.mu == math.inf:
            return np.asarray(sums, float)
        return key.noisy(sums, self.stddev(sensitivity, share))

    def next_key(self) -> Key:
        """A fresh one, which costs nothing."""
        self._count += 1
        return self._key.derive(self._count)

    def spend(self, share: float) -> Key:
        """Returns the key of the next release."""
        if not 0 < share <= self.remaining + 1e-12:
            raise RuntimeError(f"A share of {share} is past the {self.remaining} that is left.")
        self.remaining -= share
        return self.next_key()


class NoiselessBudget(GaussianBudget):
    """For rows that need no protection: a fit does all as it would under noise, and gets none."""

    def release(self, sums: np.ndarray, sensitivity: float, share: float) -> np.ndarray:
        self.spend(share)
        return np.asarray(sums, float)
