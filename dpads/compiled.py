"""Loops that numba compiles. Only a run that takes one waits for its import."""

import functools
import sys
from collections.abc import Callable
from typing import Any


@functools.cache
def compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    """It releases the GIL, and its machine code is kept for later processes."""
    import numba

    try:
        return numba.njit(loop, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # There is no folder that it may write its cache to.
        return numba.njit(loop, nogil=True, error_model="numpy")


def is_loaded() -> bool:
    return "numba" in sys.modules
