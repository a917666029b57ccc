"""Loops that numba compiles. Only a run that takes one waits for its import."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock


@functools.cache
def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    """It releases the GIL, and its machine code is kept for later processes."""
    import numba

    jit = functools.partial(numba.njit, loop, nogil=True, error_model="numpy")
    try:
        function: Any = jit(cache=True)
    except RuntimeError:  # There is no folder that it may write its cache to.
        return jit()
    # Two processes that compile for different types at once could mix up the cache's files.
    function.compile = FileLock(Path(function.stats.cache_path, "numba.lock"))(function.compile)
    return function


def is_loaded() -> bool:
    return "numba" in sys.modules
