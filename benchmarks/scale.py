"""Time and memory from raw files to a release, at a tenth of Criteo's size and at all of it.

FOLDER gets ten generated files, unless it has them, and needs 20 GB at the default size. Memory is
the peak of what a process allocates, without the mapped store, which the system can evict.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from benchmarks.timing import machine, print_table
from dpads.data.synth.ads import write_log


def measure(*arguments: object) -> tuple[dict, float, float]:
    """A command's result, its seconds, and its peak of anonymous memory in GB."""
    command = [sys.executable, "-m", "dpads", *map(str, arguments), "--json"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(IndexError):  # The process has just ended.
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
            time.sleep(0.05)
        return json.load(process.stdout), time.perf_counter() - start, peak * 1024 / 1e9


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.option("--rows", default=45_000_000, show_default=True)
@click.option("--keep", is_flag=True, help="Leave the generated files.")
def main(folder: Path, rows: int, keep: bool) -> None:
    days = [folder / f"day_{day}.tsv" for day in range(10)]
    for seed, day in enumerate(days):
        if not day.exists():
            write_log("display-ads", day, rows // 10, seed)
    results = []
    for files in (days[:1], days):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            test, store = Path(work, "test.tsv"), Path(work, "store")
            write_log("display-ads", test, 200_000, seed=10)
            made, *preparing = measure("prepare", *files, "--out", store)
            options = ["--epsilon=4", "--split=0.5", "--epochs=1", "--label-epochs=1"]
            run, *training = measure(
                "train", store, *options, "--eval-data", test, "--out", Path(work, "run")
            )
            cells = [f"{seconds:.0f} s, {peak:.1f} GB" for seconds, peak in (preparing, training)]
            total = f"{preparing[0] + training[0]:.0f} s"
            results.append([f"{made['rows']:,}", *cells, total, f"{run['metrics']['auc']:.4f}"])
    print(f"Synthetic rows; {machine()}\n")
    print_table(["rows", "prepare", "train", "in all", "AUC"], results)
    for day in () if keep else days:
        day.unlink()


if __name__ == "__main__":
    main()
