"""The ids that a run and its ancestors trained on. They are raw data, so they stay in private/."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Self

import numpy as np

from dpads.compiled import compiled
from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema
from dpads.data.shards import sum_by_blocks
from dpads.data.table import Table
from dpads.files import DAMAGED_ARCHIVE
from dpads.linear.model import slots_of
from dpads.mapped import read_only
from dpads.workers import Workers

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE = "seen_ids.npz"
_COLUMNS_A_PASS = 8
_NO_IDS = np.zeros(0, np.int32)


def id_columns(schema: Schema) -> list[Column]:
    """The features that hold one id a row."""
    return [column for column in schema.features if column.kind in ("categorical", "user")]


def ids_of(rows: Table, schema: Schema, column: Column) -> np.ndarray:
    """Each row's encoded id, which is 0 where it has none."""
    return slots_of(rows, schema, schema.features.index(column))[:, 0].astype(np.int32)


@dataclass(frozen=True)
class _Marks:
    """For each of some columns, a bit for every encoded id."""

    bits: np.ndarray

    def __iadd__(self, other: "_Marks") -> Self:
        np.bitwise_or(self.bits, other.bits, self.bits)
        return self

    def ids(self) -> Iterator[np.ndarray]:
        for bits in self.bits:
            used = np.flatnonzero(bits != 0)
            places = np.flatnonzero(np.unpackbits(bits[used], bitorder="little"))
            yield (used[places >> 3] << 3 | places & 7).astype(np.int32)


def _mark(inputs: np.ndarray, slots: np.ndarray, counts: np.ndarray, bits: np.ndarray) -> None:
    for row in range(len(inputs)):
        for column in range(slots.size if counts[row] else 0):
            code = np.int32(inputs[row, slots[column]]) & ID_COUNT
            bits[column, code >> 3] |= 1 << (code & 7)


@dataclass(frozen=True)
class SeenIds:
    """By a column's name, its distinct encoded ids in rising order.

    Attributes:
        is_whole: no ancestor's ids are lacking.
    """

    by_column: Mapping[str, np.ndarray]
    is_whole: bool = True

    @classmethod
    def of(cls, table: Table, schema: Schema, workers: Workers | None = None) -> Self:
        """Those of the rows that can be learned from, which masked ones cannot."""

        def query(columns: Sequence[Column], rows: Table) -> _Marks:
            marks = _Marks(np.zeros((len(columns), (ID_COUNT + 1) // 8), np.uint8))
            inputs = rows.public if columns[0].role == "public" else rows.sensitive
            slots = np.array([schema.spans[schema.features.index(c)].start for c in columns])
            inputs = read_only(np.ascontiguousarray(inputs, np.float32))
            compiled(_mark)(inputs, slots, rows.is_labelled(), marks.bits)
            return marks

        by_column: dict[str, np.ndarray] = {}
        for _, same_role in groupby(id_columns(schema), lambda column: column.role):
            while own := list(islice(same_role, _COLUMNS_A_PASS)):
                marks = sum_by_blocks(table, partial(query, own), workers or Workers())
                by_column |= zip((column.name for column in own), marks.ids(), strict=True)
        return cls(by_column)

    def after(self, parent: "SeenIds | None") -> "SeenIds":
        """With the ids of the run that this one started from; None if those are not at hand."""
        if parent is None:
            return SeenIds(self.by_column, is_whole=False)
        joined = dict(parent.by_column)
        for name, ids in self.by_column.items():
            joined[name] = np.union1d(ids, joined.get(name, _NO_IDS))
        return SeenIds(joined, parent.is_whole)

    def write(self, private: Path) -> None:
        """Stores the gaps between ids, which compress to one or two bytes each."""
        gaps = [np.diff(ids, prepend=0) for ids in self.by_column.values()]
        np.savez_compressed(
            private / _FILE,
            *(own.astype(np.min_scalar_type(own.max(initial=0))) for own in gaps),
            format_version=FORMAT_VERSION,
            columns=np.array(list(self.by_column), str),
            is_whole=self.is_whole,
        )

    @classmethod
    def read(cls, private: Path) -> Self | None:
        """None unless the file is there and can be read: the model is usable without it."""
        path = private / _FILE
        try:
            with np.load(path) as stored:
                if stored["format_version"] != FORMAT_VERSION:
                    raise ValueError("another version")
                names = stored["columns"].tolist()
                sums = [np.cumsum(stored[f"arr_{n}"], dtype=np.int32) for n in range(len(names))]
                if any(((ids < 0) | (ids > ID_COUNT)).any() for ids in sums):
                    raise ValueError("an id is out of range")
                return cls(dict(zip(names, sums, strict=True)), bool(stored["is_whole"]))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except DAMAGED_ARCHIVE:
            log.warning(f"{path} is damaged, or needs a newer dpads, so it is not used.")
            return None
