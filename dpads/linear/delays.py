"""Measures when a late label's conversions arrive, from one noisy histogram.

Young rows show only their quick conversions, so the delays that are seen are too short. Among the
rows of at least the age d, though, all conversions up to d are seen. Those give the ratio of the
arrivals at d to the arrivals at the edge before it, whatever the rows' rate is. The arrivals are
the product of such ratios, from the window down (Lynden-Bell, 1971).

That takes young rows to convert at the pace of older ones, which they may not: an afternoon's are
quicker than a night's. So where they show more conversions than the mature rows' rate gives, or
fewer, part of that is put down to their pace. The part is large where few have arrived.
"""

import numpy as np

from dpads.data.tally import Tally
from dpads.linear.channel import Arrivals
from dpads.linear.sums import Noisy, Sums

_BINS = 10
# The deviations that are expected before any evidence.
_OF_A_RATIO = 0.1
_OF_AN_EARLIER_RATIO = 0.02
_OF_THE_PACE = 0.8  # Of the arrivals' logarithm, as a part of it.
_OF_THE_RATE = 0.15  # Of its logarithm, from the mature rows' to young ones'.


def measure_arrivals(sums: Sums, as_of: float, earlier: Arrivals | None) -> Arrivals:
    """Spends all of the sums' budget. Where no row is old enough, the `earlier` ratios stay."""
    edges = _edges(sums.ages(as_of), sums.label.window_seconds, earlier)
    noisy = sums.delay_histogram(edges, as_of, 1.0)
    shares = _usual_shares(noisy, edges, earlier)
    arrived = sums.by_age(edges, as_of, Arrivals(edges.tolist(), shares.tolist()))
    return Arrivals(edges.tolist(), _at_own_pace(shares, noisy, arrived).tolist())


def _edges(ages: Tally, window: float, earlier: Arrivals | None) -> np.ndarray:
    """0, ages of young rows that lie closer where they are small, and the window."""
    is_young = ages.values < window
    edges = [0, min(ages.values[-1], window), window]
    if is_young.any():
        ranks = np.cumsum(ages.counts[is_young]) / ages.counts[is_young].sum()
        edges += list(ages.values[np.searchsorted(ranks, (np.arange(1, _BINS) / _BINS) ** 2)])
    if earlier:
        edges += [age for age in earlier.ages if age > ages.values[-1]]
    return np.unique(edges)


def _usual_shares(noisy: Noisy, edges: np.ndarray, earlier: Arrivals | None) -> np.ndarray:
    # For each edge, of the rows that are so old: the conversions in each bin of the delay.
    counts = np.tril(noisy.value[::-1].cumsum(0)[::-1])
    totals = np.maximum(counts.sum(1), 1e-9)[1:]
    lasts = counts.diagonal()[1:]

    usual = earlier(edges) if earlier else np.sqrt(edges + edges[1] / 4)
    expected = np.maximum(1 - usual[:-1] / usual[1:], 0.001)
    delays = np.arange(1, edges.size)
    cells = (edges.size - delays) * (expected**2 * delays + (1 - expected) ** 2)
    variance = totals * expected * (1 - expected) + noisy.stddev**2 * cells
    spread = _OF_AN_EARLIER_RATIO if earlier else _OF_A_RATIO
    trust = 1 / (1 + variance / (totals * spread) ** 2)
    ratios = 1 - np.clip(expected + trust * (lasts / totals - expected), 0, 0.95)
    return np.append(np.cumprod(ratios[::-1])[::-1], 1)


def _at_own_pace(shares: np.ndarray, noisy: Noisy, arrived: np.ndarray) -> np.ndarray:
    """`arrived` has each age's rows, each counted by its share."""
    seen = np.tril(noisy.value, 1).sum(1)
    if not arrived[-1]:  # No row is mature.
        return shares
    expected = np.maximum(arrived * seen[-1] / arrived[-1], 1e-9)
    errors = (noisy.stddev**2 * (np.arange(seen.size) + 2) + expected) / expected**2
    of_pace = (_OF_THE_PACE * np.log(np.append((shares[1:] + shares[:-1]) / 2, 1))) ** 2
    trust = of_pace / (of_pace + _OF_THE_RATE**2 + errors + errors[-1])
    factors = 1 + trust * (np.clip(seen / expected, 0.2, 5) - 1)
    at_edges = np.append((np.append(factors[0], factors[:-2]) + factors[:-1]) / 2, 1)
    return np.minimum(shares * at_edges, 1)
