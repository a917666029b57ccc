"""Writes predictions as CSV."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

import pandas as pd

from dpads.data.block import Block
from dpads.errors import InputError

COLUMN = "probability"  # The last column, for every task.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?\s*")


def write_predictions(
    file: TextIO, predicted: Iterable[tuple[Block, pd.DataFrame]], keep: Sequence[str]
) -> int:
    """Writes the columns in `keep`, then the predicted ones; returns the number of rows."""
    writer = csv.writer(file, lineterminator="\n")
    rows = 0
    for block, frame in predicted:
        if not rows:
            writer.writerow([*map(as_text, keep), *frame.columns])
        kept = [map(as_text, block.columns[name].to_pylist()) for name in keep]
        own = [column.to_numpy() for _, column in frame.items()]
        texts = [c.astype(str) if c.dtype.kind == "f" else map(as_text, c) for c in own]
        writer.writerows(zip(*kept, *texts, strict=True))
        rows += block.rows
    return rows


def require_replaceable(path: Path, inputs: Sequence[Path]) -> None:
    """Lets predictions replace earlier predictions, and nothing else."""
    if path.is_file() and path.resolve() not in [source.resolve() for source in inputs]:
        with path.open("rb") as file:
            first = file.readline(1 << 16).strip()
        if not first or first.split(b",")[-1] == COLUMN.encode():
            return
    if path.exists():
        raise InputError(
            f"{path} is an input, or holds something other than predictions. Choose another name."
        )


def as_text(value: object) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
