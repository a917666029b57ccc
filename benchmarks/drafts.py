"""Test AUC under a drafted schema, beside that under each real log's own schema.

    python -m benchmarks.drafts DATA results.jsonl

DATA is as for real_logs.py. A draft is told the label and the public columns, and is made again
without the columns that its advice names. The log is also drafted as CSV, and trained if that gives
other kinds. Runs use the default method at epsilon 4, and are unseeded. Finished ones are kept in
the results file, so the command can be started again.
"""

from benchmarks.timing import print_table  # isort: skip

import json
import logging
import tempfile
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

from benchmarks.logs import RANDOM_LOGS, open_log, read_rows
from benchmarks.real_logs import DELTA, METHODS, shown
from dpads import Schema
from dpads.data.ads.draft import Choices, make_draft
from dpads.sweeps.ads import AdsRuns

SETTINGS = {**METHODS["default"], "epsilon": 4.0, "delta": DELTA}


def advised_draft(log: Path, given: Schema) -> Schema:
    choices = Choices(given.label.name, tuple(column.name for column in given.public))
    suspects = make_draft(log, choices).suspects
    return Schema.from_dict(tomllib.loads(make_draft(log, replace(choices, ignore=suspects)).text))


def forms(data: Path, name: str, scratch: Path) -> Iterator[tuple[str, Path, Path, Schema]]:
    """Each schema to train under, with its training file and its test file."""
    train, test, given = open_log(data, name)
    yield "given", train, test, given
    drafted = advised_draft(train, given)
    yield "drafted", train, test, drafted
    as_text = scratch / "train.csv", scratch / "test.csv"
    for source, target in zip((train, test), as_text, strict=True):
        pd.read_parquet(source).to_csv(target, index=False)
    from_text = advised_draft(as_text[0], given)
    if from_text != drafted:
        yield "drafted from CSV", *as_text, from_text


def differences(schema: Schema, given: Schema) -> str:
    """The features that `schema` reads otherwise, and the columns that it drops."""
    kinds = {column.name: column.kind for column in given.columns}
    found = (c for c in schema.columns if c.kind not in (kinds.get(c.name), "time"))
    return ", ".join(f"{column.name}: {column.kind}" for column in found)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("results", type=click.Path(path_type=Path))
@click.option("--log", "logs", type=click.Choice(RANDOM_LOGS), multiple=True, default=RANDOM_LOGS)
@click.option("--repeats", default=3, show_default=True)
def main(data: Path, results: Path, logs: tuple[str, ...], repeats: int) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    results.touch()
    done = [json.loads(line) for line in results.read_text().splitlines()]
    lines = []
    for log in logs:
        with tempfile.TemporaryDirectory() as scratch:
            for form, train, test, schema in forms(data, log, Path(scratch)):
                aucs = [r["auc"] for r in done if (r["log"], r["schema"]) == (log, form)]
                if len(aucs) < repeats:
                    runs = AdsRuns(read_rows(train, test, schema))
                for repeat in range(len(aucs), repeats):
                    aucs.append(runs.train(SETTINGS, repeat).metrics["auc"])
                    with results.open("a") as file:
                        print(json.dumps({"log": log, "schema": form, "auc": aucs[-1]}), file=file)
                if form == "given":
                    given = schema
                    target = np.mean(aucs)
                gap = "" if form == "given" else f"{np.mean(aucs) - target:+.4f}"
                lines.append([log, form, shown(aucs, ".4f"), gap, differences(schema, given)])
    print_table(["log", "schema", "AUC", "difference", "other kinds"], lines)


if __name__ == "__main__":
    main()
