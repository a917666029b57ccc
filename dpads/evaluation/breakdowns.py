"""Parts of an evaluation's rows that are scored apart: known and new ids, and periods of time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from dpads.data.ads.reader import read_time_column
from dpads.data.column import Column
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.models.stored import heads_of
from dpads.runs.released.ad_model import Run
from dpads.runs.seen_ids import id_columns, ids_of
from dpads.workers import Workers

PERIODS = 5
_STRAY_TIMES = 0.001  # At each end, this share of the rows does not stretch the periods.
_DATES = 1e8, 1e10  # Unix seconds from 1973 to 2286. Other times are shown as numbers.
_NO_PART = -1


class Breakdown(NamedTuple):
    """Parts that share no row.

    Attributes:
        field: of `Evaluation`, which lists these parts.
        headings: what that list says of each part, beside its figures.
        parts: each row's index in `headings`, or -1.
    """

    field: str
    headings: list[dict[str, Any]]
    parts: np.ndarray


@dataclass(frozen=True)
class KnownIds:
    """Tells the ids that a model knows from the others.

    Attributes:
        bits: for each column, a bit for every encoded id, which is set if it is known.
        names: of the rows with a known id, and of those with another.
        notes: on what cannot be told, and why.
    """

    schema: Schema
    bits: Mapping[Column, np.ndarray]
    names: tuple[str, str]
    notes: Sequence[str] = ()

    @classmethod
    def of_training(cls, run: Run) -> "KnownIds":
        """The ids that training had, or else `of_release`."""
        seen = run._seen_ids
        if seen is None:
            return cls.of_release(run, "The ids that training saw are not in the run's private/.")
        columns = [column for column in id_columns(run.schema) if column.name in seen.by_column]
        bits = {column: _bits(seen.by_column[column.name]) for column in columns}
        lack = "An earlier run's ids were not in its private/, so those alone count as unseen."
        return cls(run.schema, bits, ("seen", "unseen"), [] if seen.is_whole else [lack])

    @classmethod
    def of_release(cls, run: Run, reason: str) -> "KnownIds":
        """The ids of public columns that have a weight of their own in a linear head.

        In any other table, all ids have a weight, which they share with others.
        """
        schema = run.schema
        heads = heads_of(run.model)
        bits = {}
        for column in id_columns(schema):
            tables = [head.columns[schema.features.index(column)] for head in heads]
            keys = [table.pruned().keys for table in tables if table.modulus > ID_COUNT]
            if keys and column.role == "public":
                bits[column] = _bits(np.unique(np.concatenate(keys)).astype(np.int32))
        instead = "This model's release does not tell new ids either."
        if bits:
            instead = "Public ids are split by whether the release has a weight for them."
        notes = [f"{reason} {instead}"] if id_columns(schema) else []
        return cls(schema, bits, ("own weight", "no own weight"), notes)

    def parts(self, rows: Table) -> np.ndarray:
        """[rows, columns]: 0 for a known id, 1 for another, and -1 where there is none."""
        parts = np.empty((len(rows), len(self.bits)), np.int8)
        for number, (column, bits) in enumerate(self.bits.items()):
            ids = ids_of(rows, self.schema, column)
            is_known = (bits[ids >> 3] >> (ids & 7)) & 1
            parts[:, number] = np.where(ids == 0, _NO_PART, 1 - is_known)
        return parts

    def breakdowns(self, parts: np.ndarray) -> list[Breakdown]:
        """One for each column that has both kinds of id among these `parts`."""
        return [
            Breakdown("ids", [{"column": column.name, "ids": name} for name in self.names], own)
            for column, own in zip(self.bits, parts.T, strict=True)
            if (own == 0).any() and (own == 1).any()
        ]


def _bits(distinct: np.ndarray) -> np.ndarray:
    bits = np.zeros((ID_COUNT + 1) // 8, np.uint8)
    np.add.at(bits, distinct >> 3, (1 << (distinct & 7)).astype(np.uint8))
    return bits


def times_of(
    data: Data, schema: Schema, rows: int, workers: Workers
) -> tuple[np.ndarray | None, list[str]]:
    """The times of the `rows` that were scored, or a note on why there are none."""
    if schema.find("time") is None:
        return None, []
    try:
        times = read_time_column(data, schema, workers)
    except InputError as error:
        return None, [f"There are no figures over time. {error}"]
    if len(times) != rows:
        return None, ["There are no figures over time. The data changed while it was read."]
    return times, []


def by_period(times: np.ndarray | None) -> list[Breakdown]:
    """Periods of equal length, without the empty ones. There is none unless the times differ."""
    if times is None or not np.isfinite(times).any():
        return []
    is_timed = np.isfinite(times)
    first = np.quantile(times[is_timed], _STRAY_TIMES, method="lower")
    last = np.quantile(times[is_timed], 1 - _STRAY_TIMES, method="higher")
    periods = np.searchsorted(np.linspace(first, last, PERIODS + 1)[1:-1], times, "right")
    parts = np.full(len(times), _NO_PART, np.int8)
    headings: list[dict[str, Any]] = []
    for period in range(PERIODS):
        is_within = is_timed & (periods == period)
        if is_within.any():
            parts[is_within] = len(headings)
            start = float(times[is_within].min())
            end = float(times[is_within].max())
            name = _shown(start) if start == end else f"{_shown(start)} to {_shown(end)}"
            headings.append({"period": name, "start": start, "end": end})
    return [Breakdown("periods", headings, parts)] if len(headings) > 1 else []


def _shown(time: float) -> str:
    if not _DATES[0] <= time < _DATES[1]:
        return f"{time:.15g}"
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}".removesuffix(" 00:00")
