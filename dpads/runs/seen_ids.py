"""The ids that a run and its ancestors trained on. They are raw data, so they stay in private/."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Column, Schema
from dpads.data.table import Table
from dpads.files import DAMAGED_ARCHIVE
from dpads.linear.model import slots_of

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_FILE = "seen_ids.npz"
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
    def of(cls, table: Table, schema: Schema) -> Self:
        """Those of the rows that can be learned from, which masked ones cannot."""
        parts = {column: [_NO_IDS] for column in id_columns(schema)}
        for block in table.blocks():
            is_labelled = block.is_labelled()
            for column, own in parts.items():
                own.append(pd.unique(ids_of(block, schema, column)[is_labelled]))
                if sum(map(len, own)) > 2 * len(own[0]):  # So memory follows the distinct ids.
                    own[:] = [pd.unique(np.concatenate(own))]
        return cls({column.name: np.unique(np.concatenate(own)) for column, own in parts.items()})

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
