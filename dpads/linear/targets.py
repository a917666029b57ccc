"""What a row's label is to the linear fit and to personal offsets, and how much it counts."""

import numpy as np
from scipy import special

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.linear.channel import Channel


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


def exact_targets(
    rows: Table, schema: Schema, head: int, channel: Channel | None, logits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`targets_of`, for a small change to these logits: see `Errors.as_exact`."""
    labels, counted = targets_of(rows, schema, head)
    if channel is None:
        return labels, counted
    p = np.clip(special.expit(logits.astype(float)), 1e-7, 1 - 1e-7)
    return channel.errors(rows.times).as_exact(labels, counted, p)
