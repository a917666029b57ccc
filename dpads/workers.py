"""Who does the work on a log's parts: this process's threads, or a cluster's workers."""

import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from dpads.interrupts import raise_if_interrupted
from dpads.mapped import Keeper, Nameless, SharedFolder, Spool

A = TypeVar("A")
T = TypeVar("T")


class Shared:
    """Something that never changes. A cluster's worker gets it once, and knows it again later."""


class Workers:
    """Threads, by default one for each core.

    Attributes:
        scratch: where arrays go that do not fit in memory; by default the system's folder.
        lanes: the number of processes.
    """

    lanes = 1
    is_cluster = False

    def __init__(self, scratch: Path | None = None, threads: int | None = None) -> None:
        self.scratch = scratch
        self._threads = threads or cores()

    def map(self, work: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        """The results in order. Only a few are made ahead of their use."""
        if self._threads == 1 or (isinstance(items, Sequence) and len(items) < 2):
            yield from map(work, items)
            return
        with ThreadPoolExecutor(self._threads) as pool:
            futures = (pool.submit(work, item) for item in items)
            yield from in_order(futures, self._threads + 1, Future.result)

    def sum(self, work: Callable[[A, "Workers"], T], by_lane: Sequence[A]) -> T:
        """The `total` of the results. Each lane's process does its item, with its own threads."""
        return total(work(item, self) for item in by_lane)

    def keeper(self) -> Keeper:
        """For arrays that all workers must be able to read."""
        return Spool(self.scratch)

    def new_file(self) -> Path | Nameless:
        """Likewise."""
        return Nameless(self.scratch)

    def shared_folder(self, path: Path | None = None) -> SharedFolder:
        """A folder that all of a cluster's workers see: this one, or one for scratch files."""
        raise NotImplementedError


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(futures: Iterator[Any], ahead: int, result: Callable[[Any], Any]) -> Iterator[Any]:
    """Their results, with so many of them under way. An error in making one waits for its turn."""
    pending: deque[Any] = deque()
    while True:
        try:
            pending.extend(islice(futures, ahead - len(pending)))
        except Exception:
            yield from map(result, pending)
            raise
        if not pending:
            return
        yield result(pending.popleft())
        raise_if_interrupted()


def total(answers: Iterable[Any]) -> Any:
    """Adds them in order: tuples place by place, and arrays in place. None is nothing.

    Where sums grow, as tallies do, small ones are added to each other first.
    """
    partial: list[Any] = []
    for answer in answers:
        partial += [] if answer is None else [answer]
        while len(partial) > 1 and 2 * _bytes(partial[-1]) >= _bytes(partial[-2]):
            partial[-2:] = [_added(*partial[-2:])]
    while len(partial) > 1:
        partial[-2:] = [_added(*partial[-2:])]
    return partial[0] if partial else None


def _added(one: Any, other: Any) -> Any:
    return tuple(map(_added, one, other)) if isinstance(one, tuple) else operator.iadd(one, other)


def _bytes(answer: Any) -> int:
    return sum(map(_bytes, answer)) if isinstance(answer, tuple) else getattr(answer, "nbytes", 0)
