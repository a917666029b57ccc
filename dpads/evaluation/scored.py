"""A log's rows with a model's predictions, and their metrics without noise."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from dpads.data.ads.reader import encode_wanted, read_blocks, read_tables
from dpads.data.ads.units import require_units, with_unit_columns
from dpads.data.encoding import fingerprints
from dpads.data.formats.cells import to_tokens
from dpads.data.repeats import SeenRows
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, has_store
from dpads.data.table import Table, digest_of
from dpads.errors import InputError
from dpads.evaluation.balance import Balance
from dpads.metrics import metrics_of
from dpads.privacy.units import Unit
from dpads.runs.personal import Past, columns_with, offsets_from
from dpads.runs.scorer import Scorer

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
) -> ScoredRows:
    """Reads and predicts. If `private`, a prediction of NaN raises nothing, as that would tell."""
    wanted = columns_with(past, scorer, label=True)
    wanted = replace(wanted, optional=(*wanted.optional, *optional))
    user_column = unit.user_column if unit else None
    if unit:
        wanted = with_unit_columns(wanted, unit, schema)
    spelling: Any = {"missing": schema.markers, "rules": schema.token_rules}
    indices: dict[str, int] = {}
    slices: list[np.ndarray] = []

    def sliced(by: str, seen: SeenRows) -> Iterator[Table]:
        if has_store(data):
            raise InputError("A prepared store holds no text to slice by. Give the raw files.")
        needed = dict.fromkeys([*wanted.required, by, *filter(None, [user_column])])
        more = tuple(name for name in wanted.optional if name not in needed)
        with_by = replace(wanted, required=tuple(needed), optional=more, user=user_column)
        for block in read_blocks(data, schema, with_by):
            texts = block.convert(by, partial(to_tokens, **spelling))
            texts = texts.dictionary_encode()
            own = [indices.setdefault(text, len(indices)) for text in texts.dictionary.to_pylist()]
            if len(indices) > MOST_SLICES:
                raise InputError(
                    f"{by} has more than {MOST_SLICES} values. Slice by a coarser column."
                )
            slices.append(np.array(own, np.uint8)[texts.indices.to_numpy()])
            table = encode_wanted(block, schema, wanted)
            seen.add_block(block, list(table.fields.values()))
            if user_column:
                users = block.convert(user_column, partial(fingerprints, **spelling))
                table = replace(table, users=users)
            yield table

    tables = []
    predictions = []
    parts = []
    with SeenRows().refusing_repeats() as seen, offsets_from(past) as offsets_of:
        read = sliced(by, seen) if by else read_tables(data, schema, wanted, user_column)
        predict = scorer.unchecked if private else scorer
        for table in past.apart_from(read) if past else read:
            predictions.append(predict(table, offsets_of(table)))
            parts.append(id_parts(table))
            none = np.empty((len(table), 0), np.float32)
            tables.append(replace(table, public=none, sensitive=none))
    of_rows = np.concatenate(slices) if by else None
    whole = Table.concatenate(tables)
    if unit:
        require_units(whole, unit, data, schema)
    scores = np.concatenate(predictions)
    return ScoredRows(whole, scores, of_rows, (*indices,), np.concatenate(parts))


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
