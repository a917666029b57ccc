"""What a user waits for on real logs: `dpads train` with and without privacy, and predictions.

    python -m benchmarks.commands DATA

The commands take turns, and each figure is a median. Training includes evaluation.
"""

from benchmarks.timing import machine, median_seconds, print_table  # isort: skip

import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd

import dpads
from benchmarks.logs import open_log

PRIVATE, PLAIN = "--epsilon=4", "--method=non-private"
SERVED_BATCH = 16_384


def command(*arguments: object, checkout: Path | None = None) -> None:
    words = [sys.executable, "-m", "dpads", *map(str, arguments)]
    subprocess.run(words, cwd=checkout, check=True, capture_output=True)


def train(data: Path, log: str, out: Path, option: str, checkout: Path | None = None) -> None:
    rows, test, _ = open_log(data, log)
    shutil.rmtree(out, ignore_errors=True)
    options = ["--schema", rows.with_name("schema.toml"), "--eval-data", test, "--out", out]
    command("train", rows, option, *options, checkout=checkout)


def predictions_a_second(data: Path, log: str, run: Path, turns: int) -> list[float]:
    """For the training rows: by the command, by `Run.predict`, and by the SavedModel."""
    import tensorflow as tf

    file, _, schema = open_log(data, log)
    command("export", run, "--out", run / "export")
    loaded, frame = dpads.load(run), pd.read_parquet(file)
    served = tf.saved_model.load(str(run / "export"))
    columns = {
        column.name: frame[column.name].to_numpy(np.float32, na_value=np.nan)
        if column.kind == "numeric"
        else frame[column.name].astype("string").fillna("").to_numpy(object)
        for column in (*schema.public, *schema.sensitive)
    }
    batches = [
        {name: tf.constant(x[start : start + SERVED_BATCH]) for name, x in columns.items()}
        for start in range(0, len(frame), SERVED_BATCH)
    ]
    contenders = {
        "command": partial(command, "predict", run, file),
        "library": partial(loaded.predict, file),
        "served": lambda: [served.signatures["serving_default"](**batch) for batch in batches],
    }
    seconds = median_seconds(contenders, turns, calls=1, warm_up=0, skips_first=False)
    return [len(frame) / each for each in seconds.values()]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--turns", default=3, show_default=True)
@click.option(
    "--earlier", type=Path, help="Another checkout, whose non-private run on adkdd is timed."
)
def main(data: Path, turns: int, earlier: Path | None) -> None:
    rows = []
    for log in ("adkdd", "movielens"):
        with tempfile.TemporaryDirectory() as work:
            run = Path(work, "run")
            given = {"plain": (PLAIN,), "private": (PRIVATE,)}
            given = ({"earlier": (PLAIN, earlier)} if earlier and log == "adkdd" else {}) | given
            runs = {name: partial(train, data, log, run, *own) for name, own in given.items()}
            seconds = median_seconds(runs, turns, calls=1, warm_up=0, skips_first=False)
            times = (f"{seconds.get(name, np.nan):.1f}" for name in ("private", "plain", "earlier"))
            rates = (f"{rate:,.0f}" for rate in predictions_a_second(data, log, run, turns))
            rows.append([log, *times, *rates])
    print(f"{machine()}\n")
    training = ["ε 4, s", "non-private, s", "earlier non-private, s"]
    print_table(["", *training, "`dpads predict`, rows/s", "`Run.predict`", "SavedModel"], rows)


if __name__ == "__main__":
    main()
