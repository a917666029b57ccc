"""A file on disk or in an object store, and its bytes."""

import hashlib
import io
import os
import re
import tarfile
import zlib
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from posixpath import splitext
from typing import Any, Self, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from dpads.data.storage.locations import UNREADABLE, Location
from dpads.errors import InputError

T = TypeVar("T")

SMALL_BYTES = 1 << 22  # A smaller file is fetched whole, and a larger one in pieces of this size.
_FETCHED_AHEAD = 16
_HEAD_BYTES = 4096
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# By suffix, with pyarrow's names. Its gzip also reads zlib, which is Hive's .deflate.
_CODECS = {
    **dict.fromkeys([".gz", ".gzip", ".tgz", ".deflate", ".zlib", ".zz"], "gzip"),
    **dict.fromkeys([".bz2", ".tbz2"], "bz2"),
    **dict.fromkeys([".zst", ".zstd"], "zstd"),
    ".lz4": "lz4",
}
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2)$", re.IGNORECASE)
_DAMAGE = (OSError, EOFError, ValueError, pa.ArrowException, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class File:
    """`partition` has the values of columns that the file need not hold itself."""

    location: Location
    size: int
    partition: Mapping[str, Any] = field(default_factory=dict)
    content: pa.Buffer | None = None

    @classmethod
    def at(cls, location: Location, size: int) -> "File":
        """A file of a listing, with the partition columns that its path gives."""
        if size == UNREADABLE:
            raise InputError(
                f"{location} is not a regular file that can be read. If it is a link, check its "
                "target."
            )
        return cls(location, size, partition_in(location.path.rpartition("/")[0]))

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_streamed(self) -> bool:
        """Whether reading it takes requests to an object store."""
        return bool(self.location.scheme) and self.content is None

    def absolute(self) -> Self:
        if self.location.scheme:
            return self
        return replace(self, location=Location(str(Path(self.location.path).absolute())))

    def on_disk(self) -> Path:
        """For a reader that takes only a path."""
        if self.location.scheme:
            raise InputError(f"{self} can only be read from disk. Copy it there.")
        return Path(self.location.path)

    def open(self, seekable: bool = True) -> pa.NativeFile:
        """The bytes as they are stored."""
        path = self.location.path
        filesystem = self.location.filesystem
        if self.content is not None:
            return pa.BufferReader(self.content)
        if not filesystem:
            return pa.OSFile(os.fsencode(path))
        if seekable:
            return filesystem.open_input_file(path)
        return filesystem.open_input_stream(path, compression=None)

    @cached_property
    def magic(self) -> bytes:
        """The first bytes as they are stored."""
        if self.content is not None:
            return self.content[:_HEAD_BYTES].to_pybytes()
        with self.reporting_damage(), self.open(seekable=False) as file:
            return file.read(_HEAD_BYTES)

    @property
    def is_parquet(self) -> bool:
        return self.magic.startswith(b"PAR1")

    @cached_property
    def head(self) -> bytes:
        """The first bytes of `unpacked`."""
        if self.is_parquet or not (self._codec or self._is_archive):  # As in log.parquet.gzip.
            return self.magic
        with self.unpacked() as stream:
            return stream.read(_HEAD_BYTES)

    @cached_property
    def digest(self) -> bytes:
        """Of the bytes as they are stored."""
        with self.reporting_damage(), self.open(seekable=False) as file:
            return hashlib.file_digest(file, "sha256").digest()

    @property
    def is_blank(self) -> bool:
        return len(self.head) < _HEAD_BYTES and not self.head.removeprefix(BOM_UTF8).strip()

    @contextmanager
    def unpacked(self) -> Iterator[Any]:
        """A stream of the content. The suffix says if it is compressed, or in a tar archive."""
        damaged = "damaged or cut short"
        if self._codec or self._is_archive:
            damaged += ", or not packed as its suffix says"
        with self.reporting_damage(damaged):
            if not self._is_archive:
                buffer_size = SMALL_BYTES if self.is_streamed else None
                with pa.input_stream(self.open(seekable=False), self._codec, buffer_size) as stream:
                    yield stream
                return
            with tarfile.open(fileobj=io.BufferedReader(self.open(), SMALL_BYTES)) as archive:
                visible = (m for m in archive if m.isfile() and Path(m.name).name[:1] != ".")
                members = list(islice(visible, 2))
                if len(members) != 1:
                    raise InputError(
                        f"{self} is a tar archive of several files. Unpack it with `tar xf`."
                    )
                yield archive.extractfile(members[0])

    @contextmanager
    def reporting_damage(self, damaged: str = "damaged or cut short") -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (PermissionError, FileNotFoundError) as error:
            cause = os.strerror(error.errno) if error.errno else "It does not exist"
            raise InputError(f"{self} cannot be read: {cause}.") from None
        except _DAMAGE as error:
            if self.is_streamed:
                damaged += ", or its download failed and can be tried again"
            raise InputError(f"{self} is {damaged}: {str(error).rstrip('. ')}.") from None

    @property
    def _codec(self) -> str | None:
        return _CODECS.get(splitext(self.location.path)[1].lower())

    @property
    def _is_archive(self) -> bool:
        return _ARCHIVE.search(self.location.path) is not None


def fetched(sources: Iterable[T]) -> Iterator[T]:
    """The sources in order, each small file with its content. Downloads overlap."""
    with ThreadPoolExecutor(_FETCHED_AHEAD) as pool:
        downloads: deque[Future[T]] = deque()
        for source in sources:
            is_remote = isinstance(source, File) and source.location.filesystem
            if is_remote:
                downloads.append(pool.submit(_with_content, source))
            while len(downloads) > (_FETCHED_AHEAD if is_remote else 0):
                yield downloads.popleft().result()
            if not is_remote:
                yield _with_content(source)
        yield from (download.result() for download in downloads)


def contents(
    root: Location, sizes: Mapping[str, int], names: Sequence[str]
) -> Iterator[tuple[str, bytes]]:
    """Some small files of a listing, each with its name."""
    files = fetched(File.at(root / name, sizes[name]) for name in names)
    for name, file in zip(names, files, strict=True):
        with file.unpacked() as stream:
            yield name, stream.read()


@lru_cache(maxsize=64)
def partition_in(folder: str) -> dict[str, str | None]:
    """The columns of a path like day=3/site=a%2Fb. Values are text, so 007 stays 007."""
    pairs = re.findall(r"(?:^|/)([^/=]+)=([^/]*)", folder)
    return {unquote(k): None if value == _NO_VALUE else unquote(value) for k, value in pairs}


def _with_content(source: Any) -> Any:
    if not isinstance(source, File) or source.size > SMALL_BYTES:
        return source
    with source.reporting_damage(), source.open(seekable=False) as file:
        content = file.read_buffer(source.size + 1)
    if len(content) != source.size:
        raise InputError(
            f"{source} was listed with {source.size:,} bytes, and has another size now. Read it "
            "again when nothing writes to it."
        )
    return replace(source, content=content)
