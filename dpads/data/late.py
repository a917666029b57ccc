"""Late labels: a conversion counts if it comes within its label's window, and is known once it has.

A row's *age* is the time from it to the moment as of which the log is taken. It is public. A row is
*mature* once it is as old as every window, and *young* before that.
"""

import logging
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial

import numpy as np
import pyarrow as pa

from dpads.data.column import Column
from dpads.data.formats import doubts
from dpads.data.formats.block import Block, CellError, refuse_rows
from dpads.data.formats.times import digit_formats, numbers_among, read_times
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError

log = logging.getLogger(__name__)

Moment = str | float | date
_MOST_EARLY = 86_400  # A conversion that is dated by its day alone lies before its row's time.
_MOST_LATE = 100 * 365 * 86_400


def with_delays(rows: Table, block: Block, schema: Schema) -> Table:
    """`rows` are `block` as it was encoded. A conversion after its window becomes a 0."""
    if rows.labels is None or not schema.late_labels:
        return rows
    if lacking := [name for name in schema.late_columns if name not in block.columns]:
        raise InputError(f"{block.locate(0)}: a late label needs the column {lacking[0]}.")
    labels = rows.labels.reshape(len(rows), -1)
    times = np.asarray(rows.times)
    no_time = "the row has no time, which a late label needs."
    block.convert(schema.late_columns[0], lambda _: refuse_rows(np.isnan(times), no_time))
    delays = []
    for label in schema.late_labels:
        own = labels[:, schema.labels.index(label)]
        parse = partial(_delays, label=label, values=own, times=times, schema=schema)
        delays.append(block.convert(str(label.time), parse))
    windows = np.array([label.window_seconds for label in schema.late_labels])
    return _up_to(replace(rows, delays=np.stack(delays, 1)), schema, windows)


def _delays(
    raw: pa.Array, label: Column, values: np.ndarray, times: np.ndarray, schema: Schema
) -> np.ndarray:
    """The conversion's time is read under the settings of the row's."""
    column = replace(schema.time, name=str(label.time))
    doubts.check_times(raw, column, schema)
    delays = read_times(raw, column, schema.missing) - times
    has_converted = values > 0
    refuse_rows(has_converted & np.isnan(delays), f"{label.name} is above 0, and has no time.")
    refuse_rows(
        has_converted & (delays <= -_MOST_EARLY),
        f"the conversion is a day or more before the row's {schema.time.name}. It must be a time, "
        "and not a delay.",
    )
    refuse_rows(
        has_converted & (delays > _MOST_LATE),
        f"the conversion is over a century after {schema.time.name}. Both need the same unit.",
    )
    if label.type == "binary":
        refuse_rows(
            (values == 0) & (delays >= 0) & (delays < label.window_seconds),
            f"it dates a conversion within the window, and {label.name} is 0.",
        )
    return np.where(has_converted, np.maximum(delays, 0), np.nan)


def _up_to(rows: Table, schema: Schema, longest: np.ndarray) -> Table:
    """Without the conversions that took longer, and without the labels that are `given` those."""
    delays = np.asarray(rows.delays[:])
    is_later = delays > longest
    labels = np.array(rows.require_labels()[:])
    for head, label in enumerate(schema.labels):
        chain = (label, *schema.conditions(label))
        causes = [late in chain for late in schema.late_labels]
        labels.reshape(len(rows), -1)[is_later[:, causes].any(1), head] = 0
    return replace(rows, labels=labels, delays=np.where(is_later, np.nan, delays))


def seconds_of(moment: Moment | None, schema: Schema) -> float | None:
    """A time that a user gives: a date, or a cell of the log's time column."""
    if moment is None:
        return None
    if not schema.late_labels:
        raise InputError(
            f"--as-of is about late labels, and the schema {schema.name} has none. Give a label "
            'time = "COLUMN" and window = "30d".'
        )
    cell = pa.array([str(moment)])
    if not (schema.time.format or schema.time.unit) and digit_formats(numbers_among(cell)):
        raise InputError(f"--as-of {moment} may be a date or seconds. Write it like 2024-01-31.")
    try:
        (seconds,) = read_times(cell, schema.time, ())
    except CellError as error:
        raise InputError(f"--as-of: {error}") from None
    if np.isnan(seconds):
        raise InputError(f"--as-of needs a time such as 2024-01-31, not {moment!r}.")
    return float(seconds)


def as_known(rows: Table, schema: Schema, as_of: float) -> Table:
    """The rows until then, with the conversions until then."""
    is_past = np.asarray(rows.times) <= as_of
    if not is_past.any():
        raise InputError(f"Every row is later than --as-of, which is {shown(as_of)}.")
    if not is_past.all():
        log.info(f"{np.count_nonzero(~is_past):,} rows are later than --as-of, and are left out.")
        rows = rows.select(is_past)
    return _up_to(rows, schema, as_of - np.asarray(rows.times)[:, None])


def slowest_label(schema: Schema) -> Column:
    """The late label with the longest window."""
    return max(schema.late_labels, key=lambda label: label.window_seconds)


def is_mature(times: np.ndarray, schema: Schema, as_of: float) -> np.ndarray:
    return as_of - times >= slowest_label(schema).window_seconds


def rows_to_score(rows: Table, schema: Schema, as_of: float | None) -> np.ndarray:
    """A mask of those whose labels are final, by default as of the last row's time."""
    if not schema.late_labels:
        return np.ones(len(rows), bool)
    times = np.asarray(rows.times)
    as_of = float(times.max()) if as_of is None else as_of
    scored = is_mature(times, schema, as_of)
    label = slowest_label(schema)
    if not scored.any():
        raise InputError(
            f"As of {shown(as_of)}, no row to evaluate on is {label.window} old, so {label.name} "
            "is final in none. Evaluate on older rows, as --holdout 0.2 does. If later conversions "
            "are recorded too, give `dpads evaluate` their last day as --as-of."
        )
    if not scored.all():
        log.info(
            f"{scored.sum():,} of {scored.size:,} rows are scored. The others are not yet "
            f"{label.window} old as of {shown(as_of)}."
        )
    return scored


def shown(seconds: float) -> str:
    is_date = 1e8 <= seconds < 1e11
    return (
        f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
        if is_date
        else f"{seconds:.15g}"
    )
