"""Warns of a log that can teach nothing.

This looks at raw labels, so call it only once a run has been charged. It changes nothing, and its
warnings are for whoever holds the log: none of them is stored.
"""

import logging
from collections.abc import Iterator

import numpy as np

from dpads.data.column import Column
from dpads.data.late import shown
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.methods.rows import TrainingData

log = logging.getLogger(__name__)

_FEWEST_UNITS, _FEWEST_OF_A_CLASS = 100, 5
_MISSED = 20  # Conversions.
_ROUNDING = 86_400  # They may be dated by their day.


def warn_unless_teachable(data: TrainingData) -> None:
    schema = data.schema
    if data.units < _FEWEST_UNITS:
        counted = data.unit.counted(data.units)
        remedy = ", or pass --unit row to protect single rows" if data.user_column else ""
        log.warning(f"Training has only {counted}: too few to learn from. Add more data{remedy}.")
    for index, label in enumerate(schema.labels):
        if problem := _problem(label, _counted(data.train, schema, index)):
            log.warning(
                f"The label {label.name} {problem}, so it can teach little or nothing. Check the "
                "label's column, and any filter that made the log. This warning is not private."
            )
    if data.as_of is not None and (end := _early_end(data.train, data.as_of)):
        log.warning(
            f"The conversions stop at {shown(end)}, and --as-of says that they are known until "
            f"{shown(data.as_of)}. If the log was exported earlier, the model predicts too "
            "little: give that time. This warning is not private."
        )
    if len(data.train) > 1 and _rows_are_alike(data.train):
        log.warning(
            "Every row has the same features, so only an average can be learned. Check the "
            "schema's columns. This warning is not private."
        )


def _early_end(table: Table, as_of: float) -> float | None:
    """The log's last time, if so long a silence after it would not have come about earlier."""
    times = np.asarray(table.times)[:, None]
    conversions = times + table.delays[:]
    end = np.nanmax(conversions, initial=times.max())
    gap = min(as_of - end - _ROUNDING, np.ptp(times) / 2)
    earlier = (times <= times.max() - gap - _ROUNDING) & (conversions > end - gap)
    return end if gap > 0 and np.count_nonzero(earlier) >= _MISSED else None


def _counted(table: Table, schema: Schema, index: int) -> Iterator[np.ndarray]:
    """Blocks of one label's values, in the rows that it is learned from."""
    given = [schema.labels.index(each) for each in schema.conditions(schema.labels[index])]
    for block in table.thin().blocks():
        labels = block.require_labels().reshape(len(block), -1)
        counts = ~np.isnan(labels[:, index]) & (labels[:, given] != 0).all(1)
        yield labels[counts if block.weights is None else counts & (block.weights > 0), index]


def _problem(label: Column, blocks: Iterator[np.ndarray]) -> str | None:
    rows, positives, least, most = 0, 0, np.inf, -np.inf
    for values in blocks:
        rows, positives = rows + values.size, positives + np.count_nonzero(values)
        least, most = values.min(initial=least), values.max(initial=most)
    where = f"rows with {label.given}" if label.given else "training rows"
    if not rows:
        return f"has no value with a weight above 0 in the {where}"
    if not positives:
        return f"has no positives in the {where}"
    if least == most:
        return f"is {least:g} in all {where}"
    if positives < _FEWEST_OF_A_CLASS:
        return f"has fewer than {_FEWEST_OF_A_CLASS} positives"
    if label.type == "binary" and rows - positives < _FEWEST_OF_A_CLASS:
        return f"has fewer than {_FEWEST_OF_A_CLASS} negatives"
    return None


def _rows_are_alike(table: Table) -> bool:
    first = table.take(slice(1))
    return all(
        (block.public == first.public).all() and (block.sensitive == first.sensitive).all()
        for block in table.blocks(4096)
    )
