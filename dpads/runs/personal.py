"""Personal offsets for a released ad model: reads users' history, and adjusts their predictions.

`dpads.linear.offsets` has the formula. Nothing here has noise, so none of it may enter a release.
"""

import logging
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from dpads.data.ads.reader import columns_to_score, read_tables, read_time_column
from dpads.data.column import Column
from dpads.data.formats.header import Wanted
from dpads.data.labels import downsampled_head
from dpads.data.late import as_known
from dpads.data.repeats import row_hashes, share_rows, unexplained_twins
from dpads.data.schema import Schema, name_key
from dpads.data.storage.sources import Data
from dpads.data.table import Table
from dpads.errors import InputError, naming_damage, require_between
from dpads.linear.channel import Channel
from dpads.linear.offsets import History, OffsetRule, drawn_by_features, personal_offsets
from dpads.linear.targets import exact_targets
from dpads.runs.scorer import Scorer

log = logging.getLogger(__name__)

_SECONDS_A_DAY = 86_400


def user_column_of(schema: Schema, settings: Mapping[str, Any]) -> str | None:
    """The column that tells whose a row is: the one that the run protected, or the schema's."""
    declared = schema.find("user")
    return settings.get("user_column") or (declared.name if declared else None)


def offset_names(schema: Schema, user_column: str) -> list[str]:
    """One for each label. None can be taken for a column of the log."""
    names = [f"offset_{label.name}" for label in schema.labels]
    if len(names) == 1:
        names = ["offset"]
    taken = {name_key(user_column), *(name_key(column.name) for column in schema.columns)}
    while not taken.isdisjoint(map(name_key, names)):
        names = [f"personal_{name}" for name in names]
    return names


class Trace(NamedTuple):
    """What tells labelled rows apart: their users, a hash of each, and their times or NaN."""

    users: np.ndarray
    hashes: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, rows: Table, scorer: Scorer) -> "Trace":
        users = np.array(rows.users)
        read = _as_scored(rows, scorer)
        inputs = read.public, read.sensitive
        times = np.full(len(rows), np.nan) if rows.times is None else np.array(rows.times)
        return cls(users, row_hashes([users, rows.require_labels(), *inputs]), times)

    @classmethod
    def joined(cls, traces: Iterable["Trace"]) -> "Trace":
        return cls(*map(np.concatenate, zip(*traces, strict=True)))

    @property
    def is_timed(self) -> bool:
        return bool(np.isfinite(self.times).any())


@dataclass(frozen=True, eq=False)
class Offsets:
    """`values` are [users, labels]. `users` are fingerprints, in the order of their first rows."""

    users: pd.Index
    values: np.ndarray
    _lock: ClassVar = threading.Lock()  # An index makes its hash table when it is first asked.

    def of(self, rows: Table) -> np.ndarray:
        """A row without an id, and a user without history, get 0."""
        places = self._places(rows)
        return np.where(places[:, None] >= 0, self.values[places], 0)

    def knows_any(self, rows: Table) -> bool:
        return bool((self._places(rows) >= 0).any())

    def _places(self, rows: Table) -> np.ndarray:
        with self._lock:
            return self.users.get_indexer(rows.users)


@dataclass(frozen=True, eq=False)
class Past:
    """What users' history says about their next rows.

    Attributes:
        trace: of the history's rows.
    """

    scorer: Scorer
    user_column: str
    offsets: Offsets
    trace: Trace

    @classmethod
    def read(
        cls, history: Data, scorer: Scorer, settings: Mapping[str, Any], negative_rate: float | None
    ) -> Self:
        """Reads `history` once, and keeps a few numbers of each row.

        Args:
            settings: the release's.
            negative_rate: the share of negatives that `history` kept; by default the run's.
        """
        schema = scorer.schema
        user_column = user_column_of(schema, settings)
        if user_column is None:
            raise InputError(
                "Personal offsets need each row's user, and this model names no user column. "
                'Train it with a column of the kind "user" in its schema, or with --user-column.'
            )
        rules = _rules(schema, settings)
        shift = _downsampling_shift(schema, settings, negative_rate)
        wanted = _with_time(columns_to_score(schema, True, scorer.sensitive, user_column), schema)
        as_of = np.nanmax(read_time_column(history, schema)) if schema.late_labels else None
        channels = [Channel.of(c, settings.get("arrivals", {}), as_of) for c in schema.labels]
        traces = []
        blocks = []
        drawn = []
        # As in training, an id such as "(not set)" is refused: it would pool people's labels.
        for rows in read_tables(history, schema, replace(wanted, user=user_column)):
            traces.append(Trace.of(rows, scorer))
            known = rows if as_of is None else as_known(rows, schema, as_of)
            blocks.append(_targets(known, scorer.logits(rows) + shift, schema, channels))
            drawn.append(drawn_by_features(_as_scored(rows, scorer)))
        trace = Trace.joined(traces)
        has_id = trace.users != 0
        if not has_id.any():
            raise InputError(
                f"No row of the history has a value in {user_column}, so it is nobody's history."
            )
        owners, users = pd.factorize(trace.users[has_id])
        times = trace.times[has_id] if trace.is_timed else None
        is_drawn = np.concatenate(drawn)[has_id]
        offsets = np.zeros((users.size, len(rules)), np.float32)
        for head, rule in enumerate(rules):
            targets = np.concatenate([block[:, :, head] for block in blocks], 1)[:, has_id]
            logits, labels, counted = np.ascontiguousarray(targets, float)
            own = History(owners, logits, labels, counted, is_drawn, times)
            offsets[:, head] = personal_offsets(own, rule)
        return cls(scorer, user_column, Offsets(pd.Index(users), offsets), trace)

    def warn_of_other_users(self) -> None:
        log.warning(
            f"No row has a {self.user_column} of the history, so all offsets are 0. Do both spell "
            "the ids alike?"
        )

    def require_apart(self, evaluated: Trace) -> None:
        """Refuses a history that holds rows which were evaluated."""
        self._refuse_repeats(evaluated)
        if self.trace.is_timed:
            self._warn_of_later_history(evaluated)

    def _warn_of_later_history(self, evaluated: Trace) -> None:
        latest = pd.Series(self.trace.times).groupby(self.trace.users).max()
        is_earlier = evaluated.times < latest.reindex(evaluated.users).to_numpy()
        earlier = np.count_nonzero(is_earlier & (evaluated.users != 0))
        if earlier:
            log.warning(
                f"{earlier:,} of the {is_earlier.size:,} evaluated rows are earlier than some of "
                "their user's history, so the figures may overrate what offsets do on new rows. "
                "Give a history that ends before the evaluated rows begin."
            )

    def _refuse_repeats(self, evaluated: Trace) -> None:
        traces = self.trace, evaluated
        past, present = (trace.hashes for trace in traces)
        if self.trace.is_timed and evaluated.is_timed:
            # By the day, so that a copy whose times were rounded is still one.
            past, present = (row_hashes([t.hashes, t.times // _SECONDS_A_DAY]) for t in traces)
        if share_rows([past], [present]):
            raise InputError(
                "The history repeats rows that are evaluated, so their offsets would know their "
                "labels. Give as history only rows from before the evaluated ones."
            )
        if unexplained_twins(past[self.trace.users != 0], present[evaluated.users != 0]):
            log.warning(
                "More evaluated rows equal a row of the history than the history's own repeats "
                "explain. If they are the same events, their offsets know their labels, and the "
                "figures are too good."
            )


def columns_with(past: Past | None, scorer: Scorer, label: bool) -> Wanted:
    """What to read of rows to score. With a past, that is also their users, and times to check."""
    owner = past.user_column if past else None
    wanted = columns_to_score(scorer.schema, label, scorer.sensitive, owner)
    return _with_time(wanted, scorer.schema) if label and past and past.trace.is_timed else wanted


def _as_scored(rows: Table, scorer: Scorer) -> Table:
    """Only what the model reads, so that a store equals its source."""
    read = rows.as_read(scorer.schema)
    return Table(read.public[:], read.sensitive[:][:, : None if scorer.sensitive else 0])


def _with_time(wanted: Wanted, schema: Schema) -> Wanted:
    time = tuple(column.name for column in schema.columns if column.kind == "time")
    return replace(wanted, optional=(*wanted.optional, *time), uncompared=time)


def _targets(
    rows: Table, logits: np.ndarray, schema: Schema, channels: Sequence[Channel | None]
) -> np.ndarray:
    """[3, rows, labels]: the logits, and `exact_targets`. One without a finite logit has zeros."""
    by_label = [exact_targets(rows, schema, n, c, logits[:, n]) for n, c in enumerate(channels)]
    shares, counted = np.stack(by_label, -1)
    return np.where(np.isfinite(logits), [logits, shares, counted], 0).astype(np.float32)


def _downsampling_shift(
    schema: Schema, settings: Mapping[str, Any], negative_rate: float | None
) -> np.ndarray | float:
    """What turns the logits of a whole log into those of the history's rows."""
    if negative_rate is None:
        negative_rate = settings.get("negative_rate") or 1.0
        if negative_rate < 1:
            log.warning(
                f"The history is taken to keep {negative_rate:g} of its negatives, as the run's "
                "log did. For a whole one, pass --history-negative-rate 1."
            )
    require_between("history_negative_rate", negative_rate, 1e-6, 1)
    return -math.log(negative_rate) * downsampled_head(schema) if negative_rate < 1 else 0.0


def _rules(schema: Schema, settings: Mapping[str, Any]) -> Sequence[OffsetRule | None]:
    """For each label, the rule that the release has learned, if any."""

    def rule_of(label: Column) -> OffsetRule | None:
        entry = settings.get("offsets", {}).get(label.name)
        return None if entry is None else OffsetRule(**entry)

    with naming_damage("The rule for personal offsets in release.json", passing=()):
        return [rule_of(label) for label in schema.labels]
