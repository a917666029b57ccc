"""A default run at epsilon 4 from a store to a release, on synthetic logs of several shapes.

FOLDER gets the stores, unless it has them. With its scratch files, a run of 45M rows needs 15 GB.
Memory is the peak of the process's resident set, mapped files included.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from scipy import special

import dpads
from benchmarks.timing import command_cost, machine, print_table
from dpads import Column, Schema
from dpads.data.ads.reader import columns_for, read_tables
from dpads.data.ads.store import write_store
from dpads.data.repeats import SeenRows
from dpads.data.synth.ads import write_log
from dpads.data.table import Table

ROWS_A_FILE = 4_500_000
TEST_ROWS = 500_000
WIDE_ROWS = 250_000
IDS = 10_000  # Of a wide log's column.


def display_ads(rows: int, first_seed: int, folder: Path) -> Iterator[Table]:
    schema = Schema.display_ads()
    for seed, start in enumerate(range(0, rows, ROWS_A_FILE), first_seed):
        with tempfile.TemporaryDirectory(dir=folder) as work:
            write_log("display-ads", Path(work, "log.tsv"), min(rows - start, ROWS_A_FILE), seed)
            yield from read_tables(Path(work, "log.tsv"), schema, columns_for(schema))


def wide_schema(width: int, kind: str) -> Schema:
    """Half of the ids are public. As tokens, each half is one list."""
    roles = "public", "sensitive"
    if kind == "tokens":
        features = [Column(role, "tokens", role, max_tokens=width // 2) for role in roles]
    else:
        features = [Column(f"{r}{n}", "categorical", r) for r in roles for n in range(width // 2)]
    return Schema((Column("click", "label"), *features))


def wide_rows(width: int) -> Iterator[Table]:
    rng = np.random.default_rng(0)
    effects = rng.normal(size=IDS + 1) / np.sqrt(width)
    for start in range(0, WIDE_ROWS, 50_000):
        ids = (IDS ** rng.random((min(WIDE_ROWS - start, 50_000), width))).astype(int)
        labels = rng.random(len(ids)) < special.expit(effects[ids].sum(1) - 2)
        yield Table(*np.hsplit(ids.astype("f4"), 2), labels.astype("f4"))


def stored(path: Path, schema: Schema, tables: Iterator[Table]) -> Path:
    if not path.exists():
        write_store(path, schema, tables, SeenRows())
    return path


def measured(store: Path, test: Path | None, *options: str) -> list[str]:
    with tempfile.TemporaryDirectory(dir=store.parent) as work:
        cost = command_cost("train", store, "--epsilon=4", *options, f"--out={work}/run")
        loss = f"{dpads.load(f'{work}/run').evaluate(test)['log_loss']:.4f}" if test else ""
    figures = f"{cost.seconds:.0f} s", f"{cost.peak_gb:.2f} GB", f"{cost.written_gb:.1f} GB"
    return [f"{cost.result['rows_used']:,}", *figures, loss]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--rows", "sizes", type=int, multiple=True, help="Of a Display Ads log.")
@click.option("--towers", type=int, multiple=True, help="Likewise, with --model mlp.")
@click.option("--width", "widths", type=int, multiple=True, help="Columns, and then tokens.")
def main(
    folder: Path, sizes: tuple[int, ...], towers: tuple[int, ...], widths: tuple[int, ...]
) -> None:
    def lines() -> Iterator[list[str]]:
        schema = Schema.display_ads()
        for model, own in (("linear", sizes), ("mlp", towers)):
            for rows in own:
                test = stored(folder / "test", schema, display_ads(TEST_ROWS, 1000, folder))
                store = stored(folder / f"rows-{rows}", schema, display_ads(rows, 0, folder))
                yield [f"Display Ads, {model}", *measured(store, test, f"--model={model}")]
        for kind in ("columns", "tokens"):
            for width in widths:
                store = stored(
                    folder / f"{kind}-{width}", wide_schema(width, kind), wide_rows(width)
                )
                yield [f"{width} {kind}", *measured(store, None)]

    print(f"Synthetic rows; {machine()}\n")
    print_table(["log", "rows used", "time", "memory", "written", "test log loss"], lines())


if __name__ == "__main__":
    main()
