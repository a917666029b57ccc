"""What a log must hold for its rows to be grouped into users, or into users' periods."""

import logging
from dataclasses import replace

import numpy as np

from dpads.data.ads.scan import Found
from dpads.data.column import Column
from dpads.data.formats.header import Wanted
from dpads.data.formats.times import are_unix_seconds
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data
from dpads.data.table import Table, blocks_of
from dpads.errors import InputError
from dpads.privacy.units import Unit

log = logging.getLogger(__name__)


def with_unit_columns(wanted: Wanted, unit: Unit, schema: Schema) -> Wanted:
    """`wanted`, for a read by `unit.user_column`."""
    times = (_time_column(schema).name,) if unit.periods else ()
    required = tuple(dict.fromkeys((*wanted.required, *times)))
    return replace(wanted, required=required, allows_no_user=True)


def require_units(table: Table, unit: Unit, data: Data, schema: Schema) -> None:
    """Refuses rows, which were read from `data`, that cannot be grouped into such units."""
    if not unit.user_column:
        return
    without_id = sum(np.count_nonzero(users == 0) for users in blocks_of(table.users))
    if without_id == len(table):
        raise InputError(
            f"No row has a value in {unit.user_column}, so users cannot be told apart. Name "
            "another --user-column, or train with --unit row to protect single rows."
        )
    if without_id:
        log.warning(
            f"{without_id:,} of {len(table):,} rows ({without_id / len(table):.1%}) have no "
            f"{unit.user_column}. Each is protected as a unit of its own, so a person with several "
            "of them gets less protection."
        )
    if unit.periods:
        _require_periods(np.asarray(table.times), data, schema)


def _time_column(schema: Schema) -> Column:
    column = schema.find("time")
    if column is None:
        raise InputError(
            f"--period needs a time column, and the schema {schema.name} has none. Give a column "
            'kind = "time" and role = "public", or leave out --period.'
        )
    if column.role != "public":
        raise InputError(
            f"--period needs {column.name} to be public, since it decides which rows belong "
            "together. Mark it public, or leave out --period."
        )
    return column


def _require_periods(times: np.ndarray, data: Data, schema: Schema) -> None:
    name = _time_column(schema).name
    missing = np.count_nonzero(np.isnan(times))
    if missing:
        raise InputError(
            f"{missing:,} of {times.size:,} rows have no {name}, so they are in no period. Remove "
            "them, or leave out --period to protect whole users."
        )
    require_seconds(times, data, schema, "--period")


def require_seconds(times: np.ndarray, data: Data, schema: Schema, needed_by: str) -> None:
    """Times in a finer unit would make a period or a window shorter than it is said to be."""
    sources, stores = Found.find(data, warn=False)
    read_under = [store.schema for store in stores]
    if len(stores) < len(sources):
        read_under.append(schema)
    if not are_unix_seconds(times, [each.time for each in read_under]):
        raise InputError(
            f"{needed_by} needs to know the unit of {schema.time.name}, whose values do not look "
            'like Unix seconds. In the schema, give that column unit = "s" (also for dates), "ms", '
            '"us" or "ns", or a format, and prepare any store again.'
        )
