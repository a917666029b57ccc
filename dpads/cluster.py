"""Opens the workers that `cluster=` asks for. Only `dask_workers` needs Dask."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from dpads.errors import InputError
from dpads.workers import Workers

# A `distributed.Client`, a scheduler's address, a number of local workers, or None for no cluster.
ClusterSource: TypeAlias = Any


@contextmanager
def open_workers(cluster: ClusterSource, scratch: Path | None = None) -> Iterator[Workers]:
    """A cluster that this starts ends with the block. A client that was given stays open."""
    if cluster is None:
        yield Workers(scratch)
        return
    if not find_spec("distributed"):
        raise InputError('A cluster needs Dask. In a clone of dpads, run: pip install ".[cluster]"')
    from dpads.dask_workers import dask_workers

    with dask_workers(cluster, scratch) as workers:
        yield workers
