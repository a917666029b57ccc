"""Overlaps the making of items with their use."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Yields `items`, each made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, items, None)
        while (ready := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield ready
