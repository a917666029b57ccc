"""A log in parts that are only ever summed over, so that a fit never holds its rows.

A shard's rows stay in their file until a query reads them. What a query derives from them can be
`cached`: in memory while the process has room, and on disk after that.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from dpads.data.ads.store import collect
from dpads.data.shuffle import grouped_by_unit
from dpads.data.table import Table
from dpads.mapped import MOST_KEPT_BYTES, Mapped, Spool
from dpads.privacy.randomness import Key
from dpads.privacy.units import Periods
from dpads.workers import Shared, Workers, total

T = TypeVar("T")
Weigh = Callable[["PublicShard"], np.ndarray]

_SHARDS = 32  # Where their sizes allow.
_LEAST_VALUES = 1 << 20
_MOST_VALUES = 1 << 24
_MOST_ROWS = 1 << 19

_spools: WeakValueDictionary[tuple[int, Path | None], Spool] = WeakValueDictionary()


class _Caching:
    def __init__(self, table: Table, scratch: Path | None) -> None:
        self._table = table
        self._scratch = scratch
        self._made: WeakKeyDictionary[object, tuple[Spool, list[Any]]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return len(self._table)

    def cached(self, key: object, make: Callable[[], Iterable[np.ndarray]]) -> list[np.ndarray]:
        """The arrays that `make` returned the first time, for as long as `key` lives.

        On a cluster, only a key that is `Shared` lives from one query to the next.
        """
        if key not in self._made:
            spool = _spools.setdefault((id(key), self._scratch), Spool(self._scratch))
            self._made[key] = spool, [spool.keep(array) for array in make()]
        return [array[:] for array in self._made[key][1]]


class PublicShard(_Caching):
    """What neighbouring logs share of some rows."""

    @property
    def inputs(self) -> np.ndarray:
        """The public features, encoded."""
        return self._table.public[:]

    @property
    def times(self) -> np.ndarray | None:
        """Only if the time column is public."""
        return None if self._table.times is None else self._table.times[:]

    @property
    def weights(self) -> np.ndarray:
        """From 0 to 1, by which a fit counts each row for its time."""
        weights = self._table.weights
        return np.broadcast_to(1.0, len(self)) if weights is None else weights[:]

    @property
    def owners(self) -> np.ndarray:
        """Each row's unit. They are in order, from 0 within the shard."""
        return np.arange(len(self)) if self._table.users is None else self._table.users[:]

    @property
    def units(self) -> int:
        return len(self) if self._table.users is None else int(self.owners[-1]) + 1

    def by_unit(self, by_row: np.ndarray) -> np.ndarray:
        """Each unit's sum."""
        return np.bincount(self.owners, by_row)


class Shard(_Caching):
    """Some raw rows. All rows of a user are in one shard.

    Args:
        table: whose `users`, if any, are as `PublicShard.owners`.
        weights: as `PublicShard.weights`.
    """

    def __init__(self, table: Table, spool: Spool, weights: Any = None) -> None:
        def at_hand(array: Any) -> Any:
            return array if isinstance(array, np.ndarray | Mapped) else spool.keep(array[:])

        table = table.with_each(at_hand)
        super().__init__(table, spool.folder)
        shared = Table(table.public, None, users=table.users, times=table.times, weights=weights)
        self.public = PublicShard(shared, spool.folder)

    @property
    def rows(self) -> Table:
        return self._table.read()

    def weighted(self, weights: np.ndarray, spool: Spool) -> "Shard | None":
        """The rows whose weight is above 0, if there are any."""
        kept = np.flatnonzero(weights)
        if not kept.size:
            return None
        if kept[-1] - kept[0] < kept.size:
            table = self._table.window(kept[0], kept[-1] + 1)
        else:
            table = self.rows.take(kept).with_each(spool.keep)
        if table.users is not None:
            owners = table.users[:]
            owners = np.cumsum(np.diff(owners, prepend=owners[0]) > 0, dtype=np.int32)
            table = replace(table, users=spool.keep(owners))
        own = None if (weights[kept] == 1).all() else spool.keep(weights[kept])
        return Shard(table, spool, own)


@dataclass(frozen=True, eq=False)
class Shards:
    """A log's shards. Their sizes follow from its shape, and not from any machine."""

    _tables: Sequence[Table]
    _lanes: Sequence["_Lane"]
    workers: Workers
    _weighings: tuple[Weigh, ...] = ()

    @classmethod
    def of(
        cls,
        table: Table,
        by_user: bool = False,
        periods: Periods | None = None,
        workers: Workers | None = None,
        key: Key | None = None,
        shard_rows: int | None = None,
    ) -> Self:
        """Of a table whose `times`, if it has any, are public.

        Args:
            key: decides which shard a user is in, so that a run can be repeated.
        """
        workers = workers or Workers()
        count = math.ceil(len(table) / (shard_rows or _shard_rows(table)))
        if by_user:
            salt = int.from_bytes((key or Key.new()).derive("shards").secret[:8])
            tables = grouped_by_unit(table, periods, count, salt, workers)
        else:
            tables = list(replace(table, users=None).windows(math.ceil(len(table) / count)))
        lanes = [_Lane(partial(_whole, own)) for own in _by_lane(tables, workers)]
        return cls(tables, lanes, workers)

    def sum(self, query: Callable[[Shard], T]) -> T:
        """The sum of the query's answers for all shards. Tuples are added place by place."""
        return self.workers.sum(partial(_answer, query), self._lanes)

    def weighted(self, weigh: Weigh) -> Self:
        """The same rows with other weights, and without those whose weight is 0."""
        lanes = [_Lane(partial(_weighted, lane, weigh)) for lane in self._lanes]
        return replace(self, _lanes=lanes, _weighings=(*self._weighings, weigh))

    def sample(self, rate: float, key: Key) -> "Shards":
        """Each unit by a secret coin of its own, in shards of this process."""
        tables = self._tables
        coins = (key.derive(n).subset(len(table), rate) for n, table in enumerate(tables))
        parts = self.workers.map(_drawn, zip(tables, coins, strict=True))
        here = Workers(self.workers.scratch)
        drawn = collect(_numbered(parts), here, MOST_KEPT_BYTES // 4)
        sample = Shards.of(drawn, drawn.users is not None, workers=here, key=key)
        return reduce(Shards.weighted, self._weighings, sample)


class _Lane(Shared):
    """The shards of one process, which makes them when it first needs them."""

    def __init__(self, make: Callable[[Workers], Iterable[Shard | None]]) -> None:
        self._make = make
        self._shards: list[Shard] | None = None

    def shards(self, threads: Workers) -> list[Shard]:
        if self._shards is None:
            self._shards = [shard for shard in self._make(threads) if shard is not None]
        return self._shards


def _whole(tables: Sequence[Table], threads: Workers) -> Iterator[Shard]:
    return threads.map(partial(Shard, spool=Spool(threads.scratch)), tables)


def _weighted(lane: _Lane, weigh: Weigh, threads: Workers) -> Iterator[Shard | None]:
    spool = Spool(threads.scratch)
    return threads.map(lambda own: own.weighted(weigh(own.public), spool), lane.shards(threads))


def sum_by_blocks(table: Table, query: Callable[[Table], T], workers: Workers) -> T:
    """Like `Shards.sum`, for one query that needs neither units nor caches."""

    def answer(windows: Sequence[Table], threads: Workers) -> T:
        return total(threads.map(lambda window: query(window.read()), windows))

    windows = list(table.windows(math.ceil(_shard_rows(table))))
    return workers.sum(answer, _by_lane(windows, workers))


def _by_lane(tables: Sequence[Table], workers: Workers) -> list[list[Table]]:
    shares = np.array_split(np.arange(len(tables)), min(workers.lanes, len(tables)))
    return [[tables[number] for number in own] for own in shares]


def _answer(query: Callable[[Shard], T], lane: _Lane, threads: Workers) -> T:
    return total(threads.map(query, lane.shards(threads)))


def _shard_rows(table: Table) -> float:
    """Each shard's answer has a number for every feature, so a long log has long shards."""
    width = max(table.public.shape[1] + table.sensitive.shape[1], 1)
    values = np.clip(len(table) * width / _SHARDS, _LEAST_VALUES, _MOST_VALUES)
    return min(values / width, _MOST_ROWS)


def _drawn(table_and_rows: tuple[Table, np.ndarray]) -> Table:
    """The units whose first row is one of these."""
    table, rows = table_and_rows
    if table.users is not None:
        owners = table.users[:]
        is_first = np.diff(owners, prepend=-1) > 0
        rows = np.flatnonzero(np.isin(owners, owners[rows[is_first[rows]]]))
    return table.take(rows)


def _numbered(tables: Iterable[Table]) -> Iterator[Table]:
    """With ids in which no two tables' units agree."""
    for number, table in enumerate(tables, 1):
        ids = None if table.users is None else table.users.astype(np.uint64) + (number << 32)
        yield replace(table, users=ids)
