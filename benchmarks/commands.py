"""What a user waits for on real logs: `dpads train` at epsilon 4, and `dpads predict`.

    python -m benchmarks.commands DATA --log adkdd --earlier OTHER_CHECKOUT

The commands take turns, and each figure is a median. Training includes evaluation, and predictions
are for the training rows. Each checkout predicts with the release that it trained.
"""

from benchmarks.timing import machine, median_seconds, print_table  # isort: skip

import compileall
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import pandas as pd

import dpads
from benchmarks.logs import RANDOM_LOGS, open_log

SERVED_BATCH = 16_384


@dataclass(frozen=True)
class Checkout:
    """A compiled copy of a checkout's package, so that a read-only one starts as quickly."""

    folder: Path

    @classmethod
    def copy(cls, source: Path, folder: Path) -> "Checkout":
        shutil.copytree(source / "dpads", folder / "dpads")
        compileall.compile_dir(folder, quiet=1)
        return cls(folder)

    @property
    def run(self) -> Path:
        return self.folder / "run"

    def command(self, *arguments: object) -> None:
        words = [sys.executable, "-m", "dpads", *map(str, arguments)]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise click.ClickException(f"The {self.folder.name} checkout failed:\n{done.stderr}")

    def train(self, rows: Path, test: Path) -> None:
        shutil.rmtree(self.run, ignore_errors=True)
        files = ["--schema", rows.with_name("schema.toml"), "--eval-data", test, "--out", self.run]
        # A checkout that cannot be told the unit trains by row too.
        unit = ["--unit=row"] if (self.folder / "dpads/privacy/units.py").exists() else []
        self.command("train", rows, "--epsilon=4", *unit, *files)

    def release_bytes(self) -> int:
        files = (path for path in (self.run / "release").rglob("*") if path.is_file())
        return sum(file.stat().st_size for file in files)


def in_turns(contenders: dict, turns: int) -> dict[str, float]:
    return median_seconds(contenders, turns, calls=1, warm_up=0, skips_first=False)


def print_commands(data: Path, log: str, checkouts: dict[str, Checkout], turns: int) -> None:
    rows, test, _ = open_log(data, log)
    training = {name: partial(own.train, rows, test) for name, own in checkouts.items()}
    predicting = {
        name: partial(own.command, "predict", own.run, rows) for name, own in checkouts.items()
    }
    figures = {
        "`train`, s": in_turns(training, turns),
        "`predict`, s": in_turns(predicting, turns),
        "release, MB": {name: own.release_bytes() / 1e6 for name, own in checkouts.items()},
    }
    lines = [[name, *(f"{own[name]:.3f}" for own in figures.values())] for name in checkouts]
    if "earlier" in checkouts:
        ratios = (own["present"] / own["earlier"] for own in figures.values())
        lines.append(["ratio", *(f"{ratio:.2f}" for ratio in ratios)])
    print()
    print_table([log, *figures], lines)


def print_rates(data: Path, log: str, checkout: Checkout, turns: int) -> None:
    """`Run.predict` reads the file too. The SavedModel gets ready tensors of raw columns."""
    import tensorflow as tf

    file, _, schema = open_log(data, log)
    run = checkout.run
    checkout.command("export", run, "--out", run / "export")
    loaded = dpads.load(run)
    frame = pd.read_parquet(file)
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
        "`Run.predict`": partial(loaded.predict, file),
        "SavedModel": lambda: [served.signatures["serving_default"](**batch) for batch in batches],
    }
    seconds = in_turns(contenders, turns)
    print()
    print_table(
        [log, "rows a second"], ([name, f"{len(frame) / s:,.0f}"] for name, s in seconds.items())
    )


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--log", "logs", type=click.Choice(RANDOM_LOGS), multiple=True, default=("adkdd", "movielens")
)
@click.option("--turns", default=3, show_default=True)
@click.option("--earlier", type=click.Path(exists=True, path_type=Path), help="Another checkout.")
@click.option("--rates", is_flag=True, help="Also time `Run.predict` and the SavedModel.")
def main(data: Path, logs: tuple[str, ...], turns: int, earlier: Path | None, rates: bool) -> None:
    sources = {"present": Path(dpads.__file__).parents[1]}
    if earlier:
        sources["earlier"] = earlier
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        checkouts = {name: Checkout.copy(path, Path(work, name)) for name, path in sources.items()}
        for log in logs:
            print_commands(data, log, checkouts, turns)
            if rates:
                print_rates(data, log, checkouts["present"], turns)


if __name__ == "__main__":
    main()
