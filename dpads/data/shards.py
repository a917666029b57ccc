"""A log in parts that are only ever summed over, so that a fit never holds its rows."""

import copy
import functools
import math
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from dpads.data.table import Table
from dpads.data.users import UserRows

T = TypeVar("T")

SHARD_ROWS = 1 << 16


@dataclass(frozen=True, eq=False)
class PublicShard:
    """What neighbouring logs share of some rows.

    Attributes:
        inputs: the public features, encoded.
        units: at user level, each row's user. They are in order, from 0 within the shard.
        times: only if the time column is public.
        weights: from 0 to 1, by which a fit counts each row for its time.
    """

    inputs: np.ndarray
    units: np.ndarray | None
    times: np.ndarray | None
    weights: np.ndarray
    _made: WeakKeyDictionary = field(default_factory=WeakKeyDictionary, repr=False)

    def __len__(self) -> int:
        return len(self.inputs)

    @property
    def owners(self) -> np.ndarray:
        """Each row's unit."""
        return np.arange(len(self)) if self.units is None else self.units

    def by_unit(self, by_row: np.ndarray) -> np.ndarray:
        """Each unit's sum."""
        return np.bincount(self.owners, by_row)

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """What `make` returned the first time, for as long as `key` lives."""
        return _cached(self._made, key, make)


@dataclass(frozen=True, eq=False)
class Shard:
    """Some raw rows. All rows of a user are in one shard."""

    rows: Table
    public: PublicShard
    _made: WeakKeyDictionary = field(default_factory=WeakKeyDictionary, repr=False)

    def __len__(self) -> int:
        return len(self.rows)

    def weighted(self, weights: np.ndarray) -> "Shard":
        """The rows whose weight is above 0."""
        public = self.public
        if weights.all():
            return Shard(self.rows, PublicShard(public.inputs, public.units, public.times, weights))
        kept = np.flatnonzero(weights)
        rows = self.rows.take(kept)
        units = None if public.units is None else pd.factorize(public.units[kept])[0]
        times = None if public.times is None else public.times[kept]
        return Shard(rows, PublicShard(rows.public, units, times, weights[kept]))

    def cached(self, key: object, make: Callable[[], T]) -> T:
        """What `make` returned the first time, for as long as `key` lives."""
        return _cached(self._made, key, make)


class Shards(Protocol):
    def sum(self, query: Callable[[Shard], T]) -> T:
        """The sum of the query's answers for all shards."""

    def weighted(self, weigh: Callable[[PublicShard], np.ndarray]) -> Self:
        """The same rows with other weights, and without those whose weight is 0."""


class LocalShards:
    """Shards in this process's memory. Their sizes do not depend on the machine.

    Args:
        users: at user level, which rows belong together.
        units: the numbers of the rows, or of the users, to take; by default all.
        times: the rows' times, if those are public.
    """

    def __init__(
        self,
        table: Table,
        users: UserRows | None = None,
        units: np.ndarray | None = None,
        times: np.ndarray | None = None,
        shard_rows: int = SHARD_ROWS,
    ) -> None:
        all_units = len(users or table)
        units = np.arange(all_units) if units is None else units
        count = math.ceil(len(table) * units.size / all_units / shard_rows)
        self._shards = []
        for own in np.array_split(units, min(count, units.size)):
            numbers, owners = users.rows_of(own) if users else (own, None)
            rows = table.take(numbers)
            own_times = None if times is None else times[numbers]
            public = PublicShard(rows.public, owners, own_times, np.ones(len(rows)))
            self._shards.append(Shard(rows, public))

    def sum(self, query: Callable[[Shard], T]) -> T:
        if len(self._shards) == 1:
            return query(self._shards[0])
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return functools.reduce(operator.add, pool.map(query, self._shards))

    def weighted(self, weigh: Callable[[PublicShard], np.ndarray]) -> Self:
        weights = ((shard, weigh(shard.public)) for shard in self._shards)
        other = copy.copy(self)
        other._shards = [shard.weighted(own) for shard, own in weights if own.any()]
        return other


def _cached(made: WeakKeyDictionary, key: object, make: Callable[[], Any]) -> Any:
    if key not in made:
        made[key] = make()
    return made[key]
