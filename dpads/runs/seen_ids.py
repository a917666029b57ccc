"""The ids that a run and its ancestors trained on. They are raw data, so they stay in private/."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Column, Schema
from dpads.data.shards import sum_by_blocks
from dpads.data.table import Table
from dpads.data.tally import Tally
from dpads.files import DAMAGED_ARCHIVE
from dpads.linear.model import slots_of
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

        def query(columns: Sequence[Column], rows: Table) -> tuple[Tally, ...]:
            is_labelled = rows.is_labelled()
            rows = rows if is_labelled.all() else rows.take(is_labelled)
            return tuple(Tally.of(ids_of(rows, schema, column)) for column in columns)

        columns = id_columns(schema)
        by_column: dict[str, np.ndarray] = {}
        for start in range(0, len(columns), _COLUMNS_A_PASS):
            own = columns[start : start + _COLUMNS_A_PASS]
            tallies = sum_by_blocks(table, partial(query, own), workers or Workers())
            by_column |= {c.name: tally.values for c, tally in zip(own, tallies, strict=True)}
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
