"""Measures when a late label's conversions arrive, from one noisy histogram.

Young rows show only their quick conversions, so the delays that are seen are too short. Among the
rows of at least the age d, though, all conversions up to d are seen. Those give the ratio of the
arrivals at d to the arrivals at the edge before it, whatever the rows' rate is. The arrivals are
the product of such ratios, from the window down (Lynden-Bell, 1971).
"""

from typing import Any

import numpy as np

from dpads.data.tally import Tally
from dpads.linear.channel import Arrivals
from dpads.linear.sums import Sums

_BINS = 12
_RATIO_SPREAD = 0.1  # The deviation that is expected of a ratio,
_EARLIER_SPREAD = 0.02  # and around an earlier run's.


def measure_arrivals(sums: Sums, as_of: float, earlier: Arrivals | None) -> Arrivals:
    """Spends all of the sums' budget. Where no row is old enough, the `earlier` ratios stay."""
    window = sums.label.window_seconds
    edges = _edges(sums.ages(as_of), window, earlier)
    noisy = sums.balanced().delay_histogram(edges, as_of, 1.0)
    # For each edge, of the rows that are so old: the conversions in each bin, and the cells summed.
    counts = np.tril(noisy.value[::-1].cumsum(0)[::-1])
    cells = np.arange(edges.size, 0, -1)
    totals = np.maximum(counts.sum(1), 1e-9)[1:]
    lasts = counts.diagonal()[1:]

    usual = earlier(edges) if earlier else np.sqrt((edges + edges[1] / 4) / window)
    expected = 1 - usual[:-1] / usual[1:]
    others = expected**2 * np.arange(1, edges.size) + (1 - expected) ** 2
    variance = totals * expected * (1 - expected) + noisy.stddev**2 * cells[1:] * others
    spread = _EARLIER_SPREAD if earlier else _RATIO_SPREAD
    trust = 1 / (1 + variance / (totals * spread) ** 2)
    ratios = 1 - np.clip(expected + trust * (lasts / totals - expected), 0, 0.95)
    return Arrivals(edges.tolist(), np.append(np.cumprod(ratios[::-1])[::-1], 1).tolist())


def _edges(ages: Tally, window: float, earlier: Arrivals | None) -> np.ndarray:
    """0, ages of young rows that lie closer where they are small, and the window."""
    is_young = ages.values < window
    young = ages.values[is_young]
    ranks = np.cumsum(ages.counts[is_young]) / ages.counts[is_young].sum()
    own: Any = (
        young[np.searchsorted(ranks, (np.arange(1, _BINS) / _BINS) ** 2)] if young.size else []
    )
    beyond = [age for age in earlier.ages if age > ages.values[-1]] if earlier else []
    return np.unique([0, *own, min(ages.values[-1], window), *beyond, window])
