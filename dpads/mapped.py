"""Arrays in files, so that a process's memory does not grow with the log."""

import math
import mmap
import os
import secrets
import tempfile
import threading
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Protocol, Self

import numpy as np

MOST_KEPT_BYTES = 1 << 28  # That all spools of a process hold in memory.


class Nameless:
    """A temporary file that goes with this object, and with the process, however that ends."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def open(self, mode: str) -> IO[bytes]:
        """As `Path.open`, but all that it returns share one position."""
        return open(self._file.fileno(), mode, closefd=False)


class _Mapping(mmap.mmap):
    of: "Mapped"


@dataclass(frozen=True)
class Mapped:
    """An array in a file. Its pages count as this process's only while a result of `map` lives.

    With a path, it can be sent to another process that sees the file.
    """

    file: Path | Nameless
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @classmethod
    def behind(cls, array: np.ndarray) -> "Mapped | None":
        """The place of an array that `map` returned, or of a run of its rows."""
        whole = array.base if isinstance(array.base, np.ndarray) else array
        if not (isinstance(whole.base, _Mapping) and array.flags.c_contiguous):
            return None
        of = whole.base.of
        offset = of.offset + array.ctypes.data - whole.ctypes.data
        return cls(of.file, offset, array.dtype, array.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.map()[rows]

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return self.map().take(rows, axis)

    def window(self, start: int, stop: int) -> Self:
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def map(self) -> np.ndarray:
        """It cannot be written to, and holds the file open."""
        size = math.prod(self.shape) * self.dtype.itemsize
        if not size:
            return read_only(np.empty(self.shape, self.dtype))
        before = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            start = self.offset - before
            mapping = _Mapping(file.fileno(), before + size, access=mmap.ACCESS_READ, offset=start)
        mapping.of = self
        return np.ndarray(self.shape, self.dtype, mapping, before)


class Keeper(Protocol):
    def keep(self, array: np.ndarray) -> Any:
        """The array, or its `Mapped` copy. `[:]` reads either."""


class Spool:
    """Keeps arrays in memory while the process has room, and then in a `Nameless` file."""

    _lock = threading.RLock()
    _kept_bytes = 0

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._file: Nameless | None = None
        self._size = 0

    def keep(self, array: np.ndarray) -> Any:
        if not any(array.strides):  # One value, repeated.
            return array
        array = read_only(np.ascontiguousarray(array))
        with Spool._lock:
            if Spool._kept_bytes + array.nbytes <= MOST_KEPT_BYTES:
                Spool._count(array.nbytes)
                weakref.finalize(array, Spool._count, -array.nbytes)
                return array
            self._file = self._file or Nameless(self.folder)
            kept = Mapped(self._file, self._size, array.dtype, array.shape)
            self._size += array.nbytes + -array.nbytes % mmap.PAGESIZE
        data = array.reshape(-1).view(np.uint8)
        written = 0
        with self._file.open("wb") as file:
            while written < data.size:
                written += os.pwrite(file.fileno(), data[written:].data, kept.offset + written)
        return kept

    @classmethod
    def _count(cls, size: int) -> None:
        with cls._lock:
            cls._kept_bytes += size


@dataclass(frozen=True)
class SharedFolder:
    """Keeps each array in a file of its own, for other machines to read."""

    path: Path

    def new_path(self) -> Path:
        return self.path / secrets.token_hex(8)

    def keep(self, array: np.ndarray) -> Mapped:
        path = self.new_path()
        path.write_bytes(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return Mapped(path, 0, array.dtype, array.shape)


def discard(array: Any) -> None:
    """Frees what a `Keeper` has kept. Only a file with a name needs that."""
    if isinstance(array, Mapped) and isinstance(array.file, Path):
        array.file.unlink()


def window(array: Any, start: int, stop: int) -> Any:
    """A run of an array's rows. Those in a file are not read until `[:]` asks for them."""
    if not isinstance(array, np.ndarray):
        return array.window(start, stop)
    return Mapped.behind(array[start:stop]) or array[start:stop]


def read_only(array: np.ndarray) -> np.ndarray:
    """A view, of the type that a mapped array has. A loop is then compiled once for both."""
    view = array.view()
    view.flags.writeable = False
    return view
