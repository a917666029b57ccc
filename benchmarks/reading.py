"""Time and memory of `dpads prepare` for each format, by the log's length and by its parts.

FOLDER gets the generated files for a while, and needs 6 GB at the default size. Longer logs repeat
the rows of the shortest, with another I1 each time, because dpads refuses copies.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import tensorflow as tf
from deltalake import write_deltalake

from benchmarks.timing import command_cost, machine, print_table
from dpads.data.synth.ads import generate

PARTS = 10_000
NARROW = """[columns]
label = "label"
I1 = "numeric"
C1 = "categorical"
"""


def varied(table: pa.Table, times: int) -> list[pa.Table]:
    place = table.column_names.index("I1")
    return [table.set_column(place, "I1", pc.add(table["I1"], n)) for n in range(times)]


def write_text(table: pa.Table, path: Path, times: int = 1) -> None:
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    with pyarrow.csv.CSVWriter(path, table.schema, write_options=options) as writer:
        for part in varied(table, times):
            writer.write_table(part)


def write_parquet(table: pa.Table, path: Path, times: int = 1) -> None:
    pq.write_table(pa.concat_tables(varied(table, times)), path)


def write_delta(table: pa.Table, path: Path, times: int) -> None:
    for part in varied(table, times):
        write_deltalake(path, part, mode="append")


def as_examples(table: pa.Table) -> list[bytes]:
    records = []
    for batch in table.to_batches(10_000):
        for row in batch.to_pylist():
            example = tf.train.Example()
            features = example.features.feature
            for name, value in row.items():
                if isinstance(value, str):
                    features[name].bytes_list.value.append(value.encode())
                elif value is not None:
                    features[name].int64_list.value.append(value)
            records.append(example.SerializeToString())
    return records


def write_tfrecord(records: list[bytes], path: Path, times: int) -> None:
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records * times:
            writer.write(record)


def write_parts(write: Callable[..., None], table: pa.Table, path: Path) -> None:
    path.mkdir()
    rows = len(table) // PARTS
    for number in range(PARTS):
        write(table.slice(number * rows, rows), path / f"part-{number}")


def prepared(folder: Path, write: Callable[[Path], None], schema: str) -> tuple[float, float]:
    """The seconds and the peak GB of the whole command."""
    with tempfile.TemporaryDirectory(dir=folder) as work:
        log = Path(work, "log")
        store = Path(work, "store")
        write(log)
        cost = command_cost("prepare", log, "--schema", schema, "--out", store)
    return cost.seconds, cost.peak_gb


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, path_type=Path))
@click.option("--rows", default=1_000_000, show_default=True, help="Of the shortest log.")
def main(folder: Path, rows: int) -> None:
    table = pa.concat_tables(map(pa.table, generate("display-ads", rows))).combine_chunks()
    toml = folder / "narrow.toml"
    toml.write_text(NARROW)
    logs = {40: (table, "display-ads"), 3: (table.select(["label", "I1", "C1"]), str(toml))}
    print(f"Synthetic Display Ads rows; {machine()}\n")

    lengths = []
    alone = {}
    for name, write, columns in [
        ("CSV", write_text, 40),
        ("Parquet", write_parquet, 40),
        ("Delta", write_delta, 40),
        ("TFRecord", write_tfrecord, 3),  # With 40, the longer log would take ten minutes.
    ]:
        log, schema = logs[columns]
        written = partial(write, as_examples(log) if name == "TFRecord" else log)
        found = [prepared(folder, partial(written, times=n), schema) for n in (1, 10)]
        alone[name, columns, 1], alone[name, columns, 10] = (seconds for seconds, _ in found)
        lengths.append([name, str(columns), *(f"{s:.1f} s, {peak:.2f} GB" for s, peak in found)])
        click.echo(lengths[-1], err=True)
    print_table(["", "columns", f"{rows:,} rows", f"{10 * rows:,} rows"], lengths)

    parts = []
    for columns, times in [(3, 1), (40, 1), (40, 10)]:
        log, schema = logs[columns]
        log = pa.concat_tables(varied(log, times))
        for name, write in {"Parquet": write_parquet, "CSV": write_text}.items():
            one = alone.get((name, columns, times))
            one = one or prepared(folder, partial(write, log), schema)[0]
            many, _ = prepared(folder, partial(write_parts, write, log), schema)
            size = f"{len(log):,} rows of {columns} columns"
            parts.append([name, size, f"{one:.1f} s", f"{many:.1f} s", f"{many / one:.1f}x"])
            click.echo(parts[-1], err=True)
    print_table(["", "", "one file", f"{PARTS:,} files", "ratio"], parts)
    toml.unlink()


if __name__ == "__main__":
    main()
