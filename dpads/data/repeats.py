"""Finds rows that DATA holds twice. A row that counts twice has twice the epsilon.

Rows are compared as they are encoded, by a 64-bit hash of each, so names, formats and codecs make
no difference. A repeat is one of these:

- two files, folders or stores have the same rows, in any order;
- one of them has the same rows as all the others together, in any order;
- a file starts inside another, and they agree row by row until either ends;
- all rows of a file stand elsewhere too, and most of them just once, as a sample's do.

A file that a store was prepared from counts as a file. Equal rows within one source are normal.
So are sources that are short or uniform enough to agree by chance: see `_bits`.
"""

import io
import math
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import pandas as pd

from dpads.data.formats.block import Block
from dpads.errors import InputError

_FALSE_ALARMS = 1e-4  # The share of honest logs that may be refused, at worst.
_OPENING_ROWS = 32  # By so many first rows, a file is looked for in the others. A power of 2.
_MOST_FINDS = 8  # Of one opening.
_PROBES = 32  # Rows of a source, by which it is suspected to be a sample.
_MOST_SUSPECTS = 8  # Each takes a pass over all hashes.
_CHUNK_ROWS = 1 << 18
_PIECE_ROWS = 64  # See `share_hashes`.


class Origin(NamedTuple):
    """A file that a store was prepared from."""

    name: str
    rows: int


class _Span(NamedTuple):
    """Some rows, by their numbers among all rows."""

    name: str
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class SeenRows:
    """The sources of the rows read so far. While they are compared, a file has each row's hash.

    Attributes:
        origins: the files that the rows first came from, in order.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self.origins: list[Origin] = []
        self._file = file
        self._sources: list[_Span] = []
        self._stored: list[_Span] = []  # The origins within stores.
        self._last_line = 0

    @contextmanager
    def refusing_repeats(self, scratch: Path | None = None) -> Iterator[Self]:
        """Compares the rows that the block adds, and refuses a repeat at its end."""
        with tempfile.TemporaryFile(dir=scratch) as self._file:
            yield self
            repeat = self.repeat()
        if repeat:
            raise InputError(
                f"{repeat}, as a copy does. That would count each of them twice, which the "
                "guarantee does not cover. Leave one out. If they are other rows that only look "
                "alike, save both as one file."
            )

    def add_block(self, block: Block, arrays: Sequence[np.ndarray] = ()) -> None:
        """The next rows of files or frames: `arrays` of them, or else `add_hashes` follows."""
        for name, lines in block.sources:
            # Frames have one name, so only their rows' numbers tell them apart.
            goes_on = self._sources and self._sources[-1].name == name
            if not (goes_on and lines[0] > self._last_line):
                self.add_source(name, 0)
            source = self._sources[-1]
            self._sources[-1] = source._replace(stop=source.stop + len(lines))
            self.origins[-1] = Origin(name, self._sources[-1].rows)
            self._last_line = lines[-1]
        if arrays:
            self.add_rows(arrays)

    def extend(self, later: "SeenRows") -> None:
        """Adds the files that another has seen, which kept any hashes in memory."""
        for source in later._sources:
            self.add_source(source.name, source.rows)
        self._last_line = sys.maxsize
        if isinstance(later._file, io.BytesIO):
            self.add_hashes(np.frombuffer(later._file.getbuffer(), np.uint64))

    def add_source(self, name: str, rows: int, origins: Sequence[Origin] = ()) -> None:
        """Announces a whole source, whose rows follow by `add_rows` or `add_hashes`."""
        start = self._sources[-1].stop if self._sources else 0
        self._sources.append(_Span(name, start, start + rows))
        self.origins += origins or [Origin(name, rows)]
        for origin in origins:
            title = f"{name} (prepared from {origin.name})" if origin.name else name
            self._stored.append(_Span(title, start, start + origin.rows))
            start += origin.rows

    def add_rows(self, arrays: Sequence[np.ndarray]) -> None:
        for start in range(0, len(arrays[0]), _CHUNK_ROWS) if self._file else ():
            self.add_hashes(row_hashes([array[start : start + _CHUNK_ROWS] for array in arrays]))

    def add_hashes(self, hashes: np.ndarray | None) -> None:
        if self._file is not None and hashes is not None:
            self._file.write(hashes.data)

    def repeat(self) -> str | None:
        """A clause that names two sources with the same rows, if there are any."""
        if self._file is None or len(self._sources) < 2 or not self._file.tell():
            return None
        self._file.flush()
        hashes = np.asarray(np.memmap(self._file, np.uint64, "r"))
        ends = np.array([source.stop for source in self._sources])
        files = [*self._sources, *self._stored]
        return (
            _equal_spans(hashes, [*files, *_folders(self._sources)], ends)
            or _shared_run(hashes, files, self._sources, ends)
            or _sample(hashes, self._sources, ends)
        )


def share_rows(one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> bool:
    """`share_hashes` of two logs in memory, each as its arrays."""
    return share_hashes([row_hashes(one)], [row_hashes(other)])


def share_hashes(
    one: Iterable[np.ndarray], other: Iterable[np.ndarray], scratch: Path | None = None
) -> bool:
    """Whether two logs share a long run of rows, or one is in the other. Each comes in blocks."""
    with tempfile.TemporaryFile(dir=scratch) as file:
        seen = SeenRows(file)
        rows = [sum(file.write(hashes.data) for hashes in log) // 8 for log in (one, other)]
        seen.add_source("one", rows[0])
        seen.add_source("other", rows[1], pieces(rows[1], _PIECE_ROWS))
        return seen.repeat() is not None


def unexplained_twins(one: np.ndarray, other: np.ndarray) -> int:
    """How many of the hashes `other` are among `one`, if that is too many for chance; or else 0.

    Of two separate parts of a log, a row of the second is no likelier to equal a row of the first
    than a row of the first is to equal another of its own.
    """
    if not (one.size and other.size):
        return 0
    twins = int(pd.Index(other).isin(one).sum())
    expected = pd.Index(one).duplicated(keep=False).mean() * other.size
    return twins if twins > 1.5 * expected + 4 * math.sqrt(expected + 1) else 0


def pieces(rows: int, size: int) -> list[Origin]:
    """Stand-ins for origins that are not known. Any run of 2 * `size` rows holds one of them."""
    return [Origin("", min(size, rows - start)) for start in range(0, rows, size)]


def row_hashes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """A hash of each row. Zeros at the end of an array's row, as padding, do not change it."""
    hashes = np.ones(len(arrays[0]), np.uint64)
    for array in arrays:
        cells = np.ascontiguousarray(array).reshape(len(array), array.size // len(array))
        words = cells.view(f"u{min(cells.itemsize, 4)}")
        factors = pd.util.hash_array(np.arange(1, words.shape[1] + 1))
        hashes = pd.util.hash_array(hashes + np.einsum("ij,j->i", words, factors))
    return hashes


def _folders(sources: Sequence[_Span]) -> Iterator[_Span]:
    """Each folder with several sources, at any depth."""
    paths = [source.name.split("/")[:-1] for source in sources]
    for depth in range(1, max(map(len, paths)) + 1):
        folders = ("/".join(path[:depth]) for path in paths)
        for folder, group in groupby(zip(folders, sources, strict=True), itemgetter(0)):
            inside = [source for _, source in group]
            if folder and len(inside) > 1:
                yield _Span(f"{folder}/", inside[0].start, inside[-1].stop)


def _equal_spans(hashes: np.ndarray, spans: Sequence[_Span], ends: np.ndarray) -> str | None:
    """Compares sums of hashes, which do not depend on order. Sources stop at `ends`."""
    needed = _bits_needed(math.comb(len(spans), 2))
    firsts: dict[tuple[int, int], _Span] = {}
    halves = []
    total = int(hashes.sum())
    for span in spans:
        own = hashes[span.start : span.stop]
        own_sum = int(own.sum())
        first = firsts.setdefault((span.rows, own_sum), span)
        if first is not span and _source_of(first.start, ends) != _source_of(span.start, ends):
            in_order = np.array_equal(own, hashes[first.start : first.stop])
            if _bits(own, in_order) >= needed:
                return f"{span.name} holds the same rows as {first.name}"
        if 2 * span.rows == len(hashes) and 2 * own_sum % 2**64 == total:
            halves.append(span)
    for span in halves:
        is_whole = span.stop in ends and (span.start == 0 or span.start in ends)
        if is_whole and _bits(hashes[span.start : span.stop], in_order=False) >= needed:
            return f"{span.name} holds the same rows as the rest of the data"
    return None


def _shared_run(
    hashes: np.ndarray, files: Sequence[_Span], sources: Sequence[_Span], ends: np.ndarray
) -> str | None:
    """Looks for each file's opening in the other sources, and compares the rows from there on."""
    files = [file for file in files if file.rows >= _OPENING_ROWS]
    if not files:
        return None
    needed = _bits_needed(len(files) * len(hashes))
    starts = np.array([file.start for file in files])
    openings = _window_hashes(hashes[starts + np.arange(_OPENING_ROWS)[:, None]])[0]
    finds = _finds(hashes, openings, ends)
    for file, opening in zip(files, openings.tolist(), strict=True):
        for start in finds.get(opening, ()):
            host = sources[_source_of(start, ends)]
            if host.start <= file.start < host.stop:
                continue
            run = hashes[start : min(start + file.rows, host.stop)]
            agrees = np.array_equal(run, hashes[file.start : file.start + len(run)])
            if agrees and _bits(run, in_order=True) >= needed:
                return f"{host.name} holds {len(run):,} of the same rows as {file.name}"
    return None


def _finds(hashes: np.ndarray, openings: np.ndarray, ends: np.ndarray) -> dict[int, list[int]]:
    """The first rows at which each opening stands, if there are several.

    An opening that comes twice in one source is left out: that is a pattern, and no sign of a copy.
    """
    sought = pd.Index(np.unique(openings))
    counts = np.zeros(len(sought), int)
    chunks = []
    for start in range(0, len(hashes) - _OPENING_ROWS + 1, _CHUNK_ROWS):
        windows = _window_hashes(hashes[start : start + _CHUNK_ROWS + _OPENING_ROWS - 1])
        which = sought.get_indexer(windows)
        rows = np.flatnonzero((which >= 0) & (counts[which] < _MOST_FINDS))
        found = pd.DataFrame({"opening": windows[rows], "row": start + rows})
        chunks.append(found.groupby("opening").head(_MOST_FINDS))
        counts += np.bincount(which[rows], minlength=len(sought))
    found = pd.concat(chunks)
    found["source"] = np.searchsorted(ends, found.row, "right")
    patterns = found.opening[found.duplicated(["opening", "source"])]
    found = found[found.opening.duplicated(keep=False) & ~found.opening.isin(patterns)]
    return found.groupby("opening").row.agg(list).to_dict()


def _window_hashes(hashes: np.ndarray) -> np.ndarray:
    """Along the first axis, a hash of each `_OPENING_ROWS` rows that follow one another."""
    width = 1
    while width < _OPENING_ROWS:
        factor = np.uint64(pow(0x9E3779B97F4A7C15, width, 2**64))
        hashes = hashes[:-width] * factor + hashes[width:]
        width *= 2
    return hashes


def _sample(hashes: np.ndarray, sources: Sequence[_Span], ends: np.ndarray) -> str | None:
    """Finds a source whose rows all stand in the others.

    A uniform log has such sources by chance, but its rows then stand there many times. An
    independent row has exactly one twin with a probability of at most about 1/e, so a source is
    suspected only if three quarters of its probes have.
    """
    long = [source for source in sources if source.rows >= _PROBES]
    probes = np.array([np.linspace(each.start, each.stop - 1, _PROBES) for each in long], int)
    counts = _counts(hashes[probes.ravel()], hashes).reshape(-1, _PROBES)
    is_suspect = (counts.min(1) >= 2) & ((counts == 2).mean(1) >= 3 / 4)
    for number in np.flatnonzero(is_suspect)[:_MOST_SUSPECTS]:
        source = long[number]
        own = hashes[source.start : source.stop][:_CHUNK_ROWS]
        elsewhere = _counts(own, hashes[: source.start]) + _counts(own, hashes[source.stop :])
        if elsewhere.all():
            holders = (sources[_source_of(row, ends)] for row in np.flatnonzero(hashes == own[0]))
            other = next(holder for holder in holders if holder is not source)
            return f"{source.name} holds the same rows as parts of {other.name} or of others"
    return None


def _counts(sought: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """How often each of `sought` is among `hashes`."""
    places, distinct = pd.factorize(sought)
    index = pd.Index(distinct)
    counts = np.zeros(len(index), int)
    for start in range(0, len(hashes), _CHUNK_ROWS):
        which = index.get_indexer(hashes[start : start + _CHUNK_ROWS])
        np.add.at(counts, which[which >= 0], 1)
    return counts[places]


def _source_of(row: int, ends: np.ndarray) -> int:
    return int(np.searchsorted(ends, row, "right"))


def _bits(hashes: np.ndarray, in_order: bool) -> float:
    """How unlikely it is that other rows equal these by chance, as -log2 of the probability.

    Of n rows, c_i are the i-th of d distinct ones. Whatever distribution n independent rows have,
    by Stirling's formula they have these counts with a probability of at most

        sqrt(2 pi n) / prod_i sqrt(2 pi c_i).

    A file may be sorted, so its order tells something only where a row differs from the one
    before. Such a change could tell log2(d) bits. It is taken for half of that, and at least 1.
    """
    hashes = hashes[:_CHUNK_ROWS]
    if len(hashes) < 2:
        return 0.0
    counts = np.unique(hashes, return_counts=True)[1]
    of_counts = (np.log2(2 * np.pi * counts).sum() - math.log2(2 * np.pi * len(hashes))) / 2
    changes = np.count_nonzero(np.diff(hashes)) if in_order else 0
    return max(of_counts, changes * max(math.log2(len(counts)) / 2, 1))


def _bits_needed(comparisons: int) -> float:
    return math.log2(comparisons / _FALSE_ALARMS)
