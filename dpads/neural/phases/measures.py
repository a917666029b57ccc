"""Two statistics that DP-SGD takes beside its gradients, in steps of its own budget.

Each of those steps is like any other: a fresh Poisson sample, a sum of one bounded vector for each
unit, and noise in proportion to the bound. So the plan's one event accounts for them all.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import sparse, special

from dpads.models.objectives import Objective
from dpads.neural.batches import Batch
from dpads.neural.graph_cache import GraphCache
from dpads.neural.lookups import Lookups
from dpads.neural.preconditioner import Counts, reads_by_unit
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key

Sample = Callable[[int], Batch]

_USUAL_OFFSET = 0.5


def noisy_counts(
    plan: SgdPlan,
    key: Key,
    sample: Sample,
    objective: Objective,
    lookups: Lookups | None,
    rows_a_unit: float | None,
) -> tuple[dict[int, Counts], np.ndarray]:
    """The units that read each row of the tables with sensitive ids, and the labels' means.

    Args:
        lookups: None for the labels alone.
        rows_a_unit: their mean number. With None, a unit's vector is the mean of its rows' own, so
            its bound is that of one row.
    """
    sizes = lookups.sensitive_sizes if lookups else {}
    numbers = list(sizes)
    starts = np.cumsum([0, *sizes.values()])
    total: Any = 0.0
    for step in plan.counting:
        batch = sample(step)
        every = lookups.ids(batch) if lookups else []
        units = _units(batch)
        own = (every[number] + start for number, start in zip(numbers, starts, strict=False))
        ids = np.hstack([np.empty((units.size, 0), int), *own])
        shares, counted = (x.numpy() for x in objective.targets(batch.labels, batch.weights))
        parts = [shares * counted, *([] if counts_whole(objective, batch.weights) else [counted])]
        labels = batch.by_unit(np.hstack(parts)) / np.maximum(np.bincount(units), 1)[:, None]
        reads = (reads_by_unit if rows_a_unit else _mean_reads)(ids, units, starts[-1])
        vectors = sparse.hstack([reads, labels])
        bound = math.sqrt(ids.shape[1] * (rows_a_unit or 1) + labels.shape[1])
        total += plan.noisy_sum(key, step, sparse.csr_array(vectors), bound)
    visits = len(plan.counting) * plan.event.sampling_rate
    stddev = plan.event.noise_multiplier * bound * math.sqrt(len(plan.counting)) / visits
    *parts, sums = np.split(total / visits, starts[1:] if numbers else [])
    counts = {
        n: Counts(part, every[n].shape[1], stddev) for n, part in zip(numbers, parts, strict=True)
    }
    positives, *measured = sums.reshape(-1, objective.bounds.size)
    seen = np.maximum(measured[0], stddev) if measured else plan.rows
    errors = objective.errors()
    return counts, bounded_rate(errors.debiased(positives / seen), stddev / seen / errors.gain)


def bounded_rate(rate: Any, noise: Any) -> np.ndarray:
    """A noisy rate, kept as far from 0 and 1 as its noise is large."""
    least = np.clip(noise, 1e-4, 0.25)
    return np.clip(rate, least, 1 - least)


def calibrating_offsets(
    plan: SgdPlan,
    key: Key,
    sample: Sample,
    graphs: GraphCache,
    most_rows: int,
    rows: float,
    is_whole: bool,
) -> np.ndarray:
    """What to add to each label's logits so that their mean prediction is the labels' mean.

    It comes near from any distance, even where heavy users' residuals are clipped.

    Args:
        most_rows: a unit's sum is clipped to the longest that so many rows can have.
        rows: the total weight of the log's rows. Unless `is_whole`, that is measured instead.
    """
    steps = plan.calibrating
    objective = graphs.objective
    heads = graphs.objective.bounds.size
    total: Any = 0.0
    for step in steps:
        batch = sample(step)
        logits = graphs.logits(batch.public, batch.sensitive)
        p = tf.sigmoid(objective.by_head(logits)).numpy()
        labels = objective.posterior(logits, batch.labels, batch.arrived)
        shares, counted = (x.numpy() for x in objective.targets(labels, batch.weights))
        parts = [shares - p, p / 2, p * (1 - p)]
        if not is_whole:
            parts.append(np.full_like(p, 0.5))
        # The squares of the first three add up to 1.25 at most, at p = 1.
        bound = math.sqrt((0.5 + 0.25 * len(parts)) * heads) * most_rows
        by_unit = batch.by_unit(np.hstack([counted * part for part in parts]).astype(float))
        total += plan.noisy_sum(key, step, by_unit, bound)
    stddev = plan.event.noise_multiplier * bound * math.sqrt(len(steps))
    gap, half, slope, *measured = total.reshape(-1, heads)
    seen = len(steps) * plan.event.sampling_rate * rows
    if measured:
        seen = np.maximum(2 * measured[0], 2 * stddev)
    noise, gap, half, slope = (each / seen for each in (stddev, gap, half, slope))
    mean = bounded_rate(2 * half, noise)
    rate = bounded_rate(2 * half + gap, noise)
    # Spread-out predictions move less than one prediction at their mean would.
    response = np.clip(slope / (mean * (1 - mean)), 0.5, 1)
    offset = (special.logit(rate) - special.logit(mean)) / response
    doubt = noise / (rate * (1 - rate) * response)
    return offset * _USUAL_OFFSET**2 / (_USUAL_OFFSET**2 + doubt**2)


def counts_whole(objective: Objective, weights: Any) -> bool:
    """Whether every row counts once. If not, how much the rows count is private, and measured."""
    return objective.schema.is_binary and weights is None


def _mean_reads(ids: np.ndarray, units: np.ndarray, size: int) -> sparse.csr_array:
    """For each unit, the share of its rows that read each of the `size` table rows."""
    rows = np.arange(units.size)
    shape = (units.max(initial=-1) + 1, rows.size)
    means = sparse.csr_array((1 / np.bincount(units)[units], (units, rows)), shape)
    return means @ reads_by_unit(ids, rows, size)


def _units(batch: Batch) -> np.ndarray:
    return np.arange(len(batch.labels)) if batch.units is None else batch.units.numpy()
