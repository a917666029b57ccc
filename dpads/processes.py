"""Child processes that cannot outlive this one, or hold its output open."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

# Asks Linux to kill this process when its parent dies, even by SIGKILL, then becomes the command.
_LAUNCHER = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
failed = ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
if not failed and os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@contextmanager
def child(
    command: Sequence[str],
    output: IO[str] | int = subprocess.DEVNULL,
    errors: IO[str] | int = subprocess.DEVNULL,
) -> Iterator[subprocess.Popen]:
    """Runs `command` until the block ends."""
    launch = [sys.executable, "-I", "-c", _LAUNCHER, str(os.getpid()), *command]
    with subprocess.Popen(
        launch, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
    ) as process:
        try:
            yield process
        finally:
            process.kill()
