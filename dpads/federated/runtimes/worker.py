"""TFF's runtime, with workers that cannot outlive this process or hold its output open."""

import logging
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dpads.compat.tff import WORKER_BINARY, tff
from dpads.errors import InputError, require_count
from dpads.federated.settings import Workers
from dpads.processes import child

log = logging.getLogger(__name__)


_START_SECONDS = 60
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2_000_000_000),
    ("grpc.max_send_message_length", 2_000_000_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


@contextmanager
def tff_runtime(max_concurrent_calls: int = -1, workers: Workers = 1) -> Iterator[None]:
    """Runs the TFF computations inside the block on workers, which share each round's clients.

    `workers` is a number of them to start here, which end with the block, or the "host:port" of
    each one that `dpads federated worker` runs. A worker listens on every interface without
    authentication, and has no flag against that.
    """
    with connections(workers, max_concurrent_calls) as stubs:
        if len(stubs) == 1:
            context = _context(tff.framework.SyncExecutionContext, stubs[0])
        else:
            context = tff.backends.native.create_mergeable_comp_execution_context(
                [_context(tff.framework.AsyncExecutionContext, stub) for stub in stubs]
            )
        with tff.framework.get_context_stack().install(context):
            yield


@contextmanager
def connections(workers: Workers, max_concurrent_calls: int = -1) -> Iterator[list[Any]]:
    """A stub for each of `workers`, which are as for `tff_runtime`."""
    import portpicker

    with ExitStack() as stack:
        if isinstance(workers, int):
            require_count("workers", workers)
            ports = [portpicker.pick_unused_port() for _ in range(workers)]
            own = [stack.enter_context(worker(port, max_concurrent_calls)) for port in ports]
            stubs = [_connect(f"localhost:{p}", w) for p, w in zip(ports, own, strict=True)]
        else:
            require_count("The number of workers", len(workers))
            log.warning("The workers get the devices' data and the noise's key, unencrypted.")
            stubs = [_connect(address) for address in workers]
        yield stubs


@contextmanager
def worker(port: int, max_concurrent_calls: int = -1) -> Iterator[subprocess.Popen]:
    log.warning(f"TFF's worker opens port {port} on every interface, without authentication.")
    flags = [f"--port={port}", f"--max_concurrent_computation_calls={max_concurrent_calls}"]
    with child([str(WORKER_BINARY), *flags]) as process:
        yield process


def _connect(address: str, own: subprocess.Popen | None = None) -> Any:
    import grpc

    if not re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):[0-9]{1,5}", address):
        raise InputError(f"A worker's address looks like host:port, not {address!r}.")
    stub = tff.framework.RemoteExecutorGrpcStub(grpc.insecure_channel(address, _CHANNEL_OPTIONS))
    deadline = time.monotonic() + _START_SECONDS
    while not stub.is_ready:
        if own and own.poll() is not None:
            raise InputError(f"TFF's worker ended with code {own.poll()}. Use the local runtime.")
        if time.monotonic() > deadline:
            raise InputError(f"No TFF worker answers at {address}.")
        time.sleep(0.05)
    return stub


def _context(kind: Any, stub: Any) -> Any:
    def executor(cardinalities: dict[Any, int]) -> Any:
        remote = tff.framework.RemoteExecutor(stub)
        remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return remote

    return kind(
        tff.framework.ResourceManagingExecutorFactory(executor),
        tff.backends.native.desugar_and_transform_to_native,
        transform_args=tff.tensorflow.transform_args,
        transform_result=tff.tensorflow.transform_result,
    )
