"""From a Parquet file to a stored model, in whole processes: `dpads train` and LightGBM in turns.

    pip install lightgbm
    python -m benchmarks.beside_lightgbm DATA

dpads has its defaults, by row at epsilon 4. LightGBM has its own defaults and no privacy, and takes
the schema's ids as categories. Both use all cores. An untimed run compiles dpads's loops first.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import click

from benchmarks.timing import machine, median_seconds, print_table

# It is a script, so that LightGBM's process imports nothing of dpads.
LIGHTGBM = """
import sys, tomllib
from pathlib import Path
import lightgbm, pandas

log, out = map(Path, sys.argv[1:])
columns = tomllib.loads((log / "schema.toml").read_text())["columns"]
kinds = {name: own if isinstance(own, str) else own["kind"] for name, own in columns.items()}
kinds = {name: kind for name, kind in kinds.items() if kind not in ("time", "ignored")}
rows = pandas.read_parquet(log / "train.parquet", columns=list(kinds))
labels = rows.pop(next(name for name in kinds if kinds[name] == "label"))
rows = rows.astype({name: "category" for name in rows if kinds[name] != "numeric"})
model = lightgbm.train({"objective": "binary", "verbose": -1}, lightgbm.Dataset(rows, labels))
model.save_model(out)
"""


def run(*arguments: object) -> None:
    """The last argument is a new path."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *map(str, arguments), str(Path(folder, "model"))]
        subprocess.run(command, check=True, capture_output=True)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--log", "logs", multiple=True, default=("adkdd", "globo"), show_default=True)
@click.option("--turns", default=3, show_default=True)
def main(data: Path, logs: tuple[str, ...], turns: int) -> None:
    lines = []
    for name in logs:
        log = data / "logs" / name
        options = "--schema", log / "schema.toml", "--epsilon=4", "--unit=row", "--out"
        contenders = {
            "dpads": partial(run, "-m", "dpads", "train", log / "train.parquet", *options),
            "LightGBM": partial(run, "-c", LIGHTGBM, log),
        }
        contenders["dpads"]()
        own, other = median_seconds(contenders, turns, 1, warm_up=0, skips_first=False).values()
        lines.append([name, f"{own:.1f} s", f"{other:.1f} s", f"{own / other:.2f}"])
    print(f"Medians of {turns}; {machine()}\n")
    print_table(["log", "dpads", "LightGBM", "ratio"], lines)


if __name__ == "__main__":
    main()
