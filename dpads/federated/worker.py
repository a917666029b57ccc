"""TFF's runtime, with a worker that cannot outlive this process or hold its output open."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpads.errors import InputError
from dpads.federated.libraries import tff

log = logging.getLogger(__name__)

# Asks Linux to kill this process when its parent dies, even by SIGKILL, then becomes the worker.
_LAUNCHER = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
failed = ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
if not failed and os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""
_START_SECONDS = 60
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2_000_000_000),
    ("grpc.max_send_message_length", 2_000_000_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
]


@contextmanager
def tff_runtime(max_concurrent_calls: int = -1) -> Iterator[None]:
    """Runs the TFF computations inside the block on a worker, which ends with the block.

    The worker listens on every interface without authentication, and has no flag against that.
    """
    import grpc
    import portpicker

    port = portpicker.pick_unused_port()
    log.warning(f"TFF's worker opens port {port} on every interface, without authentication.")
    binary = Path(tff.__file__).parent / "data" / "worker_binary"
    flags = [f"--port={port}", f"--max_concurrent_computation_calls={max_concurrent_calls}"]
    command = [sys.executable, "-I", "-c", _LAUNCHER, str(os.getpid()), str(binary), *flags]
    with (
        tempfile.TemporaryFile() as output,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as worker,
    ):
        try:
            channel = grpc.insecure_channel(f"localhost:{port}", _CHANNEL_OPTIONS)
            stub = tff.framework.RemoteExecutorGrpcStub(channel)
            deadline = time.monotonic() + _START_SECONDS
            while not stub.is_ready:
                if worker.poll() is not None or time.monotonic() > deadline:
                    output.seek(0)
                    said = output.read()[-500:].decode(errors="replace")
                    raise InputError(f"TFF's worker did not start. Use the local runtime. {said}")
                time.sleep(0.05)
            with tff.framework.get_context_stack().install(_context(stub)):
                yield
        finally:
            worker.kill()


def _context(stub: Any) -> Any:
    def executor(cardinalities: dict[Any, int]) -> Any:
        remote = tff.framework.RemoteExecutor(stub)
        remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return remote

    return tff.framework.SyncExecutionContext(
        tff.framework.ResourceManagingExecutorFactory(executor),
        tff.backends.native.desugar_and_transform_to_native,
        transform_args=tff.tensorflow.transform_args,
        transform_result=tff.tensorflow.transform_result,
    )
