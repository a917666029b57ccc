"""Writes predictions as CSV."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from dpads.data.block import Block
from dpads.errors import InputError

COLUMN = "probability"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?\s*")


def write_predictions(
    file: TextIO, scored: Iterable[tuple[Block, np.ndarray]], keep: Sequence[str]
) -> int:
    """Writes the columns in `keep` and the probability; returns the number of rows."""
    writer = csv.writer(file, lineterminator="\n")
    rows = 0
    for block, scores in scored:
        if not rows:
            writer.writerow([*map(as_text, keep), COLUMN])
        kept = [map(as_text, block.columns[name].to_pylist()) for name in keep]
        writer.writerows(zip(*kept, scores.astype(str), strict=True))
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
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
