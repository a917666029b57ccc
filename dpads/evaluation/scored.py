"""A log's rows with a model's predictions, and their metrics without noise."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from dpads.data.ads.units import require_units, with_unit_columns
from dpads.data.formats.block import Block
from dpads.data.formats.cells import to_tokens
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, has_store
from dpads.data.table import Table, digest_of
from dpads.errors import InputError
from dpads.evaluation.balance import Balance
from dpads.metrics import metrics_of
from dpads.privacy.units import Unit
from dpads.runs.personal import Past, columns_with
from dpads.runs.scorer import Scorer
from dpads.runs.scoring import scored_blocks
from dpads.workers import Workers

MOST_SLICES = 200

CONFIDENCE = 0.95
_GROUPS = 20
_FEWEST_GROUPS = 5
_MOST_ROWS = 200_000  # Of a longer log, the spread is measured on a sample and scaled.
_UP_TO_ONE = ("auc", "positive_rate", "deviance_explained", "r2")
_SIGNED = ("calibration_slope", "deviance_explained", "r2")


@dataclass(frozen=True)
class ScoredRows:
    """`slices` holds each row's index in `values`, and `id_parts` its `KnownIds.parts`.

    With a `balance`, private figures count the rows as that says.
    """

    table: Table
    predictions: np.ndarray
    slices: np.ndarray | None = None
    values: tuple[str, ...] = ()
    id_parts: Any = None
    balance: Balance | None = None

    def __len__(self) -> int:
        return len(self.predictions)

    def take(self, rows: np.ndarray) -> "ScoredRows":
        slices = None if self.slices is None else self.slices[rows]
        id_parts = None if self.id_parts is None else self.id_parts[rows]
        table = self.table.take(rows)
        balance = self.balance.take(rows) if self.balance else None
        return ScoredRows(table, self.predictions[rows], slices, self.values, id_parts, balance)

    def at(self, times: np.ndarray | None) -> "ScoredRows":
        """With these times, if there are any."""
        return self if times is None else replace(self, table=replace(self.table, times=times))

    def digest(self) -> str:
        arrays = [self.predictions, self.slices, *self.table.fields.values()]
        if self.balance:
            arrays += [self.balance.owners, self.balance.factors]
        return digest_of(a for a in arrays if a is not None and a.size) + repr(self.values)

    def blocks(self) -> Iterator[tuple[Table, np.ndarray]]:
        start = 0
        for block in self.table.blocks():
            yield block, self.predictions[start : start + len(block)]
            start += len(block)

    def by_slice(self) -> Iterator[tuple[str, "ScoredRows"]]:
        """In the order of the values' text. A slice without rows is left out."""
        for value in sorted(self.values):
            rows = np.flatnonzero(self.slices == self.values.index(value))
            if rows.size:
                yield value, self.take(rows)


def score(
    data: Data,
    schema: Schema,
    scorer: Scorer,
    id_parts: Callable[[Table], np.ndarray],
    by: str | None = None,
    unit: Unit | None = None,
    optional: tuple[str, ...] = (),
    private: bool = False,
    past: Past | None = None,
    workers: Workers | None = None,
) -> ScoredRows:
    """Reads and predicts. If `private`, a prediction of NaN raises nothing, as that would tell."""
    wanted = columns_with(past, scorer, label=True)
    wanted = replace(wanted, optional=(*wanted.optional, *optional))
    user_column = unit.user_column if unit else None
    if unit:
        wanted = with_unit_columns(wanted, unit, schema)
    if by and has_store(data):
        raise InputError("A prepared store holds no text to slice by. Give the raw files.")

    def more(rows: Table, block: Block | None) -> tuple[np.ndarray, Any]:
        tokens = partial(to_tokens, missing=schema.markers, rules=schema.token_rules)
        texts = block.convert(by, tokens).dictionary_encode() if block and by else None
        return id_parts(rows), texts

    reading: Any = {"also": [by] if by else [], "user_column": user_column, "checks": not private}
    indices: dict[str, int] = {}
    blocks = []
    for rows, predictions, (parts, texts) in scored_blocks(
        data, scorer, wanted, past, workers, more=more, **reading
    ):
        blocks.append((rows, predictions, parts, _numbered(texts, indices, by) if by else None))
    tables, scores, all_parts, slices = zip(*blocks, strict=True)
    whole = Table.concatenate(tables)
    if unit:
        require_units(whole, unit, data, schema)
    of_rows = np.concatenate(slices) if by else None
    return ScoredRows(
        whole, np.concatenate(scores), of_rows, (*indices,), np.concatenate(all_parts)
    )


def _numbered(texts: Any, indices: dict[str, int], by: str) -> np.ndarray:
    """Each row's slice. `indices` gets the texts that are new."""
    own = [indices.setdefault(text, len(indices)) for text in texts.dictionary.to_pylist()]
    if len(indices) > MOST_SLICES:
        raise InputError(f"{by} has more than {MOST_SLICES} values. Slice by a coarser column.")
    return np.array(own, np.uint8)[texts.indices.to_numpy()]


def exact_figures(schema: Schema, rows: ScoredRows) -> dict[str, Any]:
    """`metrics` and their `intervals`, by the delete-a-group jackknife.

    A user's rows are in one group. An interval is None if the metric needs one group's rows.
    """
    metrics = metrics_of(schema, rows.blocks())
    places = np.random.default_rng(0).random(len(rows))
    users = rows.table.users
    if users is not None:
        places = np.where(users == 0, places, users * 2.0**-64)
    share = min(_MOST_ROWS / len(rows), 1)
    chosen = np.flatnonzero(places <= share)
    groups = np.minimum(places[chosen] / share * _GROUPS, _GROUPS - 1).astype(int)
    replicates = [metrics_if_any(schema, rows.take(chosen[groups != g])) for g in np.unique(groups)]
    figures = {"metrics": metrics, "intervals": _intervals(metrics, replicates, share)}
    curve = getattr(metrics, "reliability", None)
    if curve:
        figures["reliability"] = curve
    return figures


def metrics_if_any(schema: Schema, rows: ScoredRows) -> Mapping[str, Any]:
    try:
        return metrics_of(schema, rows.blocks())
    except InputError:  # No row counts.
        return {"rows": 0}


def _intervals(
    metrics: Mapping[str, Any], replicates: Sequence[Mapping[str, Any]], share: float
) -> dict[str, Any]:
    intervals: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            intervals[name] = _intervals(value, [each.get(name, {}) for each in replicates], share)
        elif name != "rows":
            others: Any = [each.get(name) for each in replicates]
            intervals[name] = None
            if len(others) >= _FEWEST_GROUPS and None not in (value, *others):
                error = math.sqrt((len(others) - 1) * np.var(others) * share)
                half = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(others) - 1) * error)
                low = value - half if name in _SIGNED else max(value - half, 0.0)
                intervals[name] = [low, min(value + half, 1.0 if name in _UP_TO_ONE else math.inf)]
    return intervals
