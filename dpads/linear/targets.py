"""What a row's label is to the linear fit and to personal offsets, and how much it counts."""

import numpy as np

from dpads.data.schema import Schema
from dpads.data.table import Table


def targets_of(rows: Table, schema: Schema, head: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's label as a share of its bound, and how much the row counts.

    A row counts by its weight, if it has the label and meets that label's condition. Otherwise both
    numbers are 0.

    Args:
        head: the label's number.
    """
    label = schema.labels[head]
    labels = rows.require_labels().reshape(len(rows), -1).astype(float)
    counts = np.isfinite(labels[:, head])
    for given in schema.conditions(label)[:1]:
        counts &= labels[:, schema.labels.index(given)] == 1
    shares = np.where(counts, np.minimum(labels[:, head] / label.bound, 1), 0)
    return shares, np.where(counts, 1.0 if rows.weights is None else rows.weights, 0.0)
