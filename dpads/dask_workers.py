"""`Workers` on a Dask cluster.

A task is a pure function of files and of what it is sent, so Dask may run it again anywhere. It is
never sent a key: its answer has no noise, and the driver adds that once, to the whole sum.
"""

import copy
import io
import logging
import pickle
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import cached_property
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker, LocalCluster, get_worker
from distributed.comm import CommClosedError

import dpads
from dpads.errors import InputError, require_between, require_count
from dpads.interrupts import starting_processes
from dpads.mapped import SharedFolder
from dpads.privacy.randomness import Key
from dpads.workers import Shared, Workers, cores, in_order, total

log = logging.getLogger(__name__)

A = TypeVar("A")
T = TypeVar("T")

MOST_LOCAL_WORKERS = 256
_SECONDS_TO_WAIT = 60  # For a worker, while there is none.
_SECONDS_BETWEEN_LOOKS = 5
_SMALL_BYTES = 1 << 20  # So much goes with each task. More is passed from worker to worker.
_NOISY_LOGGERS = ("distributed", "distributed.client", "tornado.application", "asyncio")
_FAN_IN = 8  # Answers that one task adds.
# By default, Dask has each freed array given back to the system, which slows a pass.
_LOCAL_SETTINGS = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


@contextmanager
def dask_workers(cluster: Any, scratch: Path | None) -> Iterator["DaskWorkers"]:
    with ExitStack() as closing:
        workers = DaskWorkers(_client(cluster, scratch, closing), scratch, closing)
        try:
            yield workers
        except KilledWorker:
            raise InputError(
                "Several workers died in the same task, most likely for lack of memory. Give each "
                "2 GB and 0.3 GB more for every thread, and see their logs."
            ) from None
        except (CancelledError, CommClosedError) as error:
            raise InputError(f"The cluster was lost: {error}") from None
        finally:
            workers.forget()


def _client(cluster: Any, scratch: Path | None, closing: ExitStack) -> Client:
    if isinstance(cluster, Client):
        if cluster.status != "running":
            raise InputError(f"The Dask client is {cluster.status}. Pass one that is running.")
        return cluster
    for logger in map(logging.getLogger, _NOISY_LOGGERS):
        closing.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
    if isinstance(cluster, str) and not cluster.removeprefix("-").isdecimal():
        try:
            client = closing.enter_context(Client(cluster, set_as_default=False))
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"The scheduler at {cluster} cannot be reached: {error}") from None
        if not client.scheduler.address.startswith(("tls:", "wss:")):
            log.warning(
                "The cluster has no TLS, and carries rows and sums without noise. Use it only on a "
                "network that you trust as much as the log."
            )
        return client
    count = int(cluster) if isinstance(cluster, str) else cluster
    require_count("cluster, unless it is a Client or an address,", count)
    require_between("The number of local workers", count, 1, MOST_LOCAL_WORKERS)
    with dask.config.set(_LOCAL_SETTINGS), starting_processes():
        try:
            local = LocalCluster(
                n_workers=count,
                threads_per_worker=max(cores() // count, 1),
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                security=True,  # With keys of its own, since any user of this machine can connect.
                local_directory=str(closing.enter_context(_new_folder(scratch))),
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            raise InputError(
                f"The local workers did not start: {error} Each imports your script, so put the "
                'call under `if __name__ == "__main__":`.'
            ) from None
        return closing.enter_context(Client(closing.enter_context(local), set_as_default=False))


@contextmanager
def _new_folder(within: Path | None) -> Iterator[Path]:
    """It is named as a draft, so a resume removes one that a kill has left."""
    folder = Path(tempfile.mkdtemp(prefix=f".{secrets.token_hex(4)}.dpads-", dir=within))
    try:
        yield folder.absolute()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class DaskWorkers(Workers):
    """There is a lane for each worker that the cluster has at the start."""

    is_cluster = True

    def __init__(self, client: Client, scratch: Path | None, closing: ExitStack) -> None:
        super().__init__(scratch)
        self._client = client
        self._closing = closing
        self._parcels: WeakKeyDictionary[Shared, _Parcel] = WeakKeyDictionary()
        self._homes: dict[int, tuple[str, Future]] = {}
        self._warned: set[str] = set()
        self._require_a_worker()
        self._require_same_dpads()
        threads = client.nthreads()
        self.lanes = len(threads)
        self._ahead = 2 * sum(threads.values())

    def map(self, work: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        sent = self._submit(bytes, _Packer.whole(work))
        futures = (self._submit(_do, sent, _Packer.whole(item)) for item in items)
        for result, messages, refusal in in_order(futures, self._ahead, self._result):
            for message in messages:
                if message not in self._warned:
                    self._warned.add(message)
                    log.warning(message)
            if refusal:
                raise InputError(refusal)
            yield result

    def sum(self, work: Callable[[A, Workers], T], by_lane: Sequence[A]) -> T:
        self._settle(len(by_lane))
        sent, needs = self._packed(work)
        work_sent = self._submit(bytes, sent) if len(sent) > _SMALL_BYTES else sent
        living = [parcel.name for parcel in self._parcels.values()]
        futures = []
        for number, item in enumerate(by_lane):
            sent, more = self._packed(item)
            address, memory = self._homes[number]
            parts = memory, work_sent, sent, needs | more, living
            futures.append(self._submit(_do_lane, *parts, at=address))
        while len(futures) > _FAN_IN:
            runs = (futures[n : n + _FAN_IN] for n in range(0, len(futures), _FAN_IN))
            futures = [self._submit(_total, run) for run in runs]
        return total(map(self._result, futures))

    def keeper(self) -> SharedFolder:
        return self._scratch_folder

    def new_file(self) -> Path:
        return self._scratch_folder.new_path()

    def shared_folder(self, path: Path | None = None) -> SharedFolder:
        return self._scratch_folder if path is None else self._seen_by_all(path.absolute())

    def forget(self) -> None:
        """Frees what the workers hold."""
        self._parcels.clear()
        self._homes.clear()

    @cached_property
    def _scratch_folder(self) -> SharedFolder:
        return self._seen_by_all(self._closing.enter_context(_new_folder(self.scratch)))

    def _seen_by_all(self, folder: Path) -> SharedFolder:
        for address, is_seen in self._client.run(folder.is_dir).items():
            if not is_seen:
                raise InputError(
                    f"The worker {address} cannot see {folder.parent}. Put --out on a disk that "
                    "all workers have under the same path, and run them as the same user."
                )
        return SharedFolder(folder)

    def _result(self, future: Future) -> Any:
        while not future.done():
            try:
                return future.result(_SECONDS_BETWEEN_LOOKS)
            except TimeoutError:
                self._require_a_worker()
        return future.result()

    def _require_a_worker(self) -> None:
        try:
            self._client.wait_for_workers(1, _SECONDS_TO_WAIT)
        except TimeoutError:
            raise InputError(f"The cluster had no worker for {_SECONDS_TO_WAIT} seconds.") from None

    def _require_same_dpads(self) -> None:
        versions = self._client.run(lambda: __import__("dpads").__version__, on_error="return")
        for address, version in versions.items():
            if version != dpads.__version__:
                has = f"dpads {version}" if isinstance(version, str) else f"no dpads ({version})"
                raise InputError(
                    f"The worker {address} has {has}. Install dpads {dpads.__version__} on all."
                )

    def _settle(self, lanes: int) -> None:
        """A lane stays with its worker, which has its caches, while no other worker is idle."""
        alive = list(self._client.nthreads())
        idle = [each for each in alive if all(each != own for own, _ in self._homes.values())]
        taken = set()
        for lane in range(lanes):
            address = self._homes[lane][0] if lane in self._homes else ""
            if address not in alive or (address in taken and idle):
                address = idle.pop(0) if idle else alive[lane % len(alive)] if alive else ""
                self._homes[lane] = address, self._submit(_Memory, at=address)
            taken.add(address)

    def _packed(self, value: object) -> tuple[bytes, dict[str, Future]]:
        """Without the `Shared` objects in it, whose parcels it needs."""
        needs: dict[str, Future] = {}

        def name_of(shared: Shared) -> str | None:
            if shared not in self._parcels:
                self._parcels[shared] = self._parcel(shared)
            needs.update(self._parcels[shared].needs)
            return self._parcels[shared].name

        return _Packer(name_of).packed(value), needs

    def _parcel(self, shared: Shared) -> "_Parcel":
        sent, needs = self._packed((type(shared), vars(shared)))
        name = secrets.token_hex(8)
        return _Parcel(name, needs | {name: self._submit(bytes, sent)})

    def _submit(self, function: Callable, *arguments: Any, at: str = "") -> Future:
        place = {"workers": [at], "allow_other_workers": True} if at else {}
        with warnings.catch_warnings():
            # Dask's advice is to scatter, but what is scattered is lost with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, pure=False, **place)


class _Parcel(NamedTuple):
    """A `Shared` object on the cluster. `needs` has its bytes, and those of the ones in it."""

    name: str
    needs: Mapping[str, Future]


class _Packer(cloudpickle.Pickler):
    def __init__(self, name_of: Callable[[Shared], str | None]) -> None:
        self._file = io.BytesIO()
        self._name_of = name_of
        super().__init__(self._file, protocol=5)

    @classmethod
    def whole(cls, value: object) -> bytes:
        return cls(lambda _: None).packed(value)

    def packed(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: object) -> str | None:
        if isinstance(value, Key):
            raise RuntimeError("A key must not leave the driver.")
        return self._name_of(value) if isinstance(value, Shared) else None


# The rest runs on the workers.


class _Memory:
    """The `Shared` objects that a lane has unpacked. It goes with its future, and moves empty."""

    def __init__(self) -> None:
        self.objects: dict[str, Shared] = {}

    def __reduce__(self) -> tuple:
        return _Memory, ()

    def unpacked(self, sent: bytes, parcels: Mapping[str, bytes]) -> Any:
        def shared(name: str) -> Shared:
            if name not in self.objects:
                kind, attributes = self.unpacked(parcels[name], parcels)
                self.objects[name] = made = object.__new__(kind)
                vars(made).update(attributes)
            return self.objects[name]

        class Unpacker(pickle.Unpickler):
            persistent_load = staticmethod(shared)

        return Unpacker(io.BytesIO(sent)).load()


def _do_lane(
    memory: _Memory, work: bytes, item: bytes, parcels: Mapping[str, bytes], living: Sequence[str]
) -> Any:
    for name in memory.objects.keys() - {*living, *parcels}:
        del memory.objects[name]
    worker = get_worker()
    threads = Workers(Path(worker.local_directory), worker.state.nthreads)
    return memory.unpacked(work, parcels)(memory.unpacked(item, parcels), threads)


def _total(answers: Sequence[Any]) -> Any:
    """Of copies: `total` adds in place, and Dask may give the same answers to this task again."""
    return total(map(copy.deepcopy, answers))


def _do(work: bytes, item: bytes) -> tuple[Any, list[str], str | None]:
    """The result, the warnings on the way, and the message of a refusal."""
    heard = BufferingHandler(capacity=1 << 30)
    heard.setLevel(logging.WARNING)
    logger = logging.getLogger("dpads")
    logger.addHandler(heard)
    result = refusal = None
    try:
        result = pickle.loads(work)(pickle.loads(item))
    except InputError as error:
        refusal = str(error)
    finally:
        logger.removeHandler(heard)
    return result, [record.getMessage() for record in heard.buffer], refusal
