"""Reads rows and scores them, on this machine's threads or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dpads.data.ads.scan import Found, Scan
from dpads.data.formats.block import Block
from dpads.data.formats.header import Wanted
from dpads.data.storage.sources import Data
from dpads.data.table import Table
from dpads.runs.personal import Offsets, Past, Trace
from dpads.runs.scorer import Scorer
from dpads.workers import Workers


class Scored(NamedTuple):
    """A block of rows without their features, their predictions, and what else was asked for."""

    rows: Table
    predictions: np.ndarray
    more: Any


def scored_blocks(
    data: Data,
    scorer: Scorer,
    wanted: Wanted,
    past: Past | None = None,
    workers: Workers | None = None,
    *,
    more: Callable[[Table, Block | None], Any] | None = None,
    also: Sequence[str] = (),
    user_column: str | None = None,
    checks: bool = True,
) -> Iterator[Scored]:
    """In order. With the labels, a `past` that holds these rows is refused at the end.

    Args:
        more, also, user_column: as the `work`, `also` and `user_column` of `Scan`.
        checks: whether a prediction of NaN is refused.
    """
    traces = past is not None and scorer.schema.labels[0].name in wanted.names
    work = partial(_scored, scorer, past.offsets if past else None, more, checks, traces)
    scan = Scan(scorer.schema, wanted, user_column, work, also=also)
    evaluated = []
    is_met = False
    for scored, trace in scan.results(Found.find(data), workers):
        evaluated.append(trace)
        is_met = is_met or (past is not None and past.offsets.knows_any(scored.rows))
        yield scored
    if past and traces:
        past.require_apart(Trace.joined(evaluated))
    if past and not is_met:
        past.warn_of_other_users()


def _scored(
    scorer: Scorer,
    offsets: Offsets | None,
    more: Callable[[Table, Block | None], Any] | None,
    checks: bool,
    traces: bool,
    rows: Table,
    block: Block | None,
) -> tuple[Scored, Trace | None]:
    predict = scorer if checks else scorer.unchecked
    predictions = predict(rows, offsets.of(rows) if offsets else None)
    trace = Trace.of(rows, scorer) if traces else None
    return Scored(rows.thin(), predictions, more and more(rows, block)), trace
