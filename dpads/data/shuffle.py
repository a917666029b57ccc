"""Brings each unit's rows together, in two steps of which neither holds more than a shard.

First each run of the log is sorted by the shard that a hash of the unit names. Then each shard
collects its piece of every run. Which shard a unit is in changes only how a sum is rounded. The
hash has a secret salt, so that even this tells nothing of a user's id.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from dpads.data.repeats import row_hashes
from dpads.data.table import Table
from dpads.mapped import Keeper, discard
from dpads.privacy.units import Periods
from dpads.workers import Workers

# Some rows by their shard, with the first row of each shard there and then the number of rows.
_Run = tuple[Table, np.ndarray]


def grouped_by_unit(
    table: Table, periods: Periods | None, count: int, salt: int, workers: Workers
) -> list[Table]:
    """At most `count` tables, whose `users` number their units in order from 0.

    A unit is a user, or a user's period. A row without a user's id is a unit of its own.
    """
    size = math.ceil(len(table) / count)
    numbered = zip(range(0, len(table), size), table.windows(size), strict=True)
    runs = list(workers.map(partial(_run, periods, count, salt, workers.keeper()), numbered))
    shards = workers.map(partial(_shard, runs, workers.keeper()), range(count))
    tables = [shard for shard in shards if shard is not None]
    for run, _ in runs:
        run.with_each(discard)
    return tables


def _run(
    periods: Periods | None, count: int, salt: int, keeper: Keeper, numbered: tuple[int, Table]
) -> _Run:
    start, table = numbered
    rows = table.read()
    users = np.asarray(rows.users)
    ids = row_hashes([users, periods.numbers(np.asarray(rows.times))]) if periods else users
    ids = np.where(users == 0, ~np.arange(start, start + len(rows), dtype=np.uint64), ids)
    ids = pd.util.hash_array(pd.util.hash_array(ids) ^ np.uint64(salt))
    shards = (ids % np.uint64(count)).astype(np.min_scalar_type(count))
    run = replace(rows, users=ids).take(np.argsort(shards, kind="stable"))
    return run.with_each(keeper.keep), np.append(0, np.bincount(shards, minlength=count).cumsum())


def _shard(runs: Sequence[_Run], keeper: Keeper, number: int) -> Table | None:
    pieces = (run.window(*firsts[number : number + 2]) for run, firsts in runs)
    rows = Table.concatenate(piece.with_each(lambda array: array[:].copy()) for piece in pieces)
    if not len(rows):
        return None
    owners = pd.factorize(rows.users)[0].astype(np.int32)
    grouped = replace(rows, users=owners).take(np.argsort(owners, kind="stable"))
    return grouped.with_each(keeper.keep)
