"""What the benchmarks share."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

PAUSE = 0.3  # Seconds, in which background work ends before the next turn.


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    turns: int,
    calls: int,
    warm_up: int = 2,
    skips_first: bool = True,
) -> dict[str, float]:
    """Each contender's seconds a call. They take turns, so that a slow spell hits all alike.

    Args:
        skips_first: adds an untimed call to each turn, so that no work prepared meanwhile is free.
    """
    for call in contenders.values():
        for _ in range(warm_up):
            call()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, call in contenders.items():
            if skips_first:
                call()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append((time.perf_counter() - start) / calls)
            time.sleep(PAUSE)
    return {name: statistics.median(values) for name, values in samples.items()}


class Cost(NamedTuple):
    result: dict[str, Any]
    seconds: float
    peak_gb: float
    written_gb: float


def command_cost(*arguments: object) -> Cost:
    """Runs a dpads command in a process of its own. Needs Linux."""
    line = [sys.executable, "-m", "dpads", *map(str, arguments), "--json"]
    start = time.perf_counter()
    peak = written = 0
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(IndexError, OSError):  # The process has just ended.
                peak = 1024 * _status(process, "status", "VmHWM:")
                written = _status(process, "io", "wchar:")
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        return Cost(json.load(process.stdout), seconds, peak / 1e9, written / 1e9)


def _status(process: subprocess.Popen, file: str, name: str) -> int:
    return int(Path(f"/proc/{process.pid}/{file}").read_text().split(name)[1].split()[0])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def machine() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
