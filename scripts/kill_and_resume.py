"""Kills a seeded run at random moments, and checks that each resumes to the unbroken run."""

import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from dpads.data.synth.ads import write_log
from dpads.runs.checkpoint import OpenRun


def start(log: Path, run: Path, *more: str) -> subprocess.Popen:
    # With a checkpoint after every step, many kills fall inside the writing of one.
    options = ["--epsilon=4", "--split=0.5", "--seed=1", "--checkpoint-every=0", "--json", *more]
    command = [sys.executable, "-m", "dpads", "train", str(log), "--out", str(run), *options]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def outcome(process: subprocess.Popen, run: Path) -> tuple[float, bytes]:
    epsilon = json.loads(process.communicate()[0])["privacy"]["epsilon"]
    with np.load(run / "release" / "weights.npz") as weights:
        return epsilon, b"".join(array.tobytes() for array in weights.values())


def wait_for(path: Path, process: subprocess.Popen) -> None:
    while not path.exists() and process.poll() is None:
        time.sleep(0.005)


def place(run: Path) -> str:
    if (run / "release").exists():
        return "after the release"
    saved = OpenRun(run, {}).load()
    writing = ", while writing" * any(run.glob("**/.*"))
    return f"after step {saved.progress['steps']}{writing}" if saved else "before any checkpoint"


@click.command(help=__doc__)
@click.option("--kills", default=20, show_default=True)
@click.option("--rows", default=4000, show_default=True)
def main(kills: int, rows: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, failures = Path(name), 0
        write_log("display-ads", log := folder / "log.tsv", rows)
        process = start(log, run := folder / "unbroken")
        wait_for(run / "private", process)
        began = time.monotonic()
        expected, seconds = outcome(process, run), time.monotonic() - began
        for number in range(kills):
            process = start(log, run := folder / str(number))
            wait_for(run / "private", process)
            time.sleep(delay := (number + random.random()) / kills * seconds)
            process.kill()
            process.communicate()
            where = place(run) if process.returncode == -signal.SIGKILL else "too late"
            same = outcome(start(log, run, "--resume"), run) == expected
            failures += not same
            click.echo(f"killed at {delay:4.1f} s, {where}: {'identical' if same else 'DIFFERENT'}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
