"""The noisy sums of a fit so far, in a file, from which a killed fit goes on.

All else that a fit holds follows from those sums and from public columns. So it resumes by running
again, with the journal's answers in place of passes over the rows, until the journal ends.

The file has a line with its version and its fit's name. Then each sum has a `_HEAD`, its shape and
its values. A sum that is cut short or damaged ends the journal.
"""

import math
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

FORMAT_VERSION = 1
# The checksum of the rest, the sensitivity, the noise's deviation, the axes and the values' count.
_HEAD = struct.Struct("<IddIQ")


class Journal:
    """Without a file, it keeps nothing."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file

    def recall(self, sensitivity: float, stddev: float) -> np.ndarray | None:
        """The next sum, if it cost just what this one would. If not, the rest is dropped."""
        if self._file is None:
            return None
        start = self._file.tell()
        found = _read(self._file)
        if found and all(map(math.isclose, found[:2], (sensitivity, stddev))):
            return found[2]
        self._file.truncate(self._file.seek(start))
        return None

    def add(self, sensitivity: float, stddev: float, noisy: np.ndarray) -> None:
        if self._file is None:
            return
        noisy = np.asarray(noisy, "<f8")
        body = np.array(noisy.shape, "<u8").tobytes() + noisy.tobytes()
        facts = sensitivity, stddev, noisy.ndim, noisy.size
        self._file.write(_HEAD.pack(_checksum(facts, body), *facts))
        self._file.write(body)
        self._file.flush()


@contextmanager
def open_journal(path: Path | None, name: str) -> Iterator[Journal]:
    """Another fit's journal is emptied. `name` must tell the key and the algorithm."""
    if path is None:
        yield Journal()
        return
    title = f"dpads journal {FORMAT_VERSION} {name}\n".encode()
    path.touch()
    with path.open("r+b") as file:
        if file.read(len(title)) != title:
            file.truncate(file.seek(0))
            file.write(title)
        yield Journal(file)


def _read(file: IO[bytes]) -> tuple[float, float, np.ndarray] | None:
    head = file.read(_HEAD.size)
    if len(head) < _HEAD.size:
        return None
    checksum, *facts = _HEAD.unpack(head)
    sensitivity, stddev, axes, count = facts
    start = file.tell()
    left = file.seek(0, 2) - start
    file.seek(start)
    body = file.read(min(8 * (axes + count), left))
    if checksum != _checksum(facts, body):
        return None
    values = np.frombuffer(body, "<f8", offset=8 * axes)
    return sensitivity, stddev, values.reshape(np.frombuffer(body, "<u8", axes)).copy()


def _checksum(facts: tuple | list, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(_HEAD.pack(0, *facts)))
