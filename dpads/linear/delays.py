"""Measures when a late label's conversions arrive, from a noisy histogram of delays by age.

Young rows show only their quick conversions, so the delays that are seen are too short. Among the
rows of at least the age d, though, all conversions up to d are seen. Those give the ratio of the
arrivals at d to the arrivals at the edge before it, whatever the rows' rate is. The arrivals are
the product of such ratios, from the window down (Lynden-Bell, 1971).

That takes young rows to convert at the pace of older ones, which they may not: an afternoon's are
quicker than a night's. So where they show more conversions than the mature rows' rate gives, or
fewer, part of that is put down to their pace. The part is large where few have arrived.

Where conversions are frequent, the likeliest may also be the quickest, as a regular's next visit
is. A rough model of the mature rows tells by how much.
"""

import numpy as np
from scipy import special

from dpads.data.tally import Tally
from dpads.linear.channel import Arrivals
from dpads.linear.fit import fit_roughly
from dpads.linear.sums import Noisy, Sums

_BINS = 10
_FREQUENT = 0.1  # A rate.
_FEWEST_MATURE = 1000
# Of the budget here.
_RATE_SHARE = 0.02
_HASTE_SHARE = 0.45
_MODEL_PART = 0.5  # Of that.
# The deviations that are expected before any evidence.
_OF_A_RATIO = 0.1
_OF_AN_EARLIER_RATIO = 0.02
_OF_THE_PACE = 0.8  # Of the arrivals' logarithm, as a part of it.
_OF_THE_RATE = 0.15  # Of its logarithm, from the mature rows' to young ones'.
_OF_THE_HASTE = 0.8


def measure_arrivals(sums: Sums, as_of: float, earlier: Arrivals | None) -> Arrivals:
    """Spends all of the sums' budget. What no row is old enough for stays as it was `earlier`."""
    window = sums.label.window_seconds
    ages = sums.ages(as_of)
    edges = _edges(ages, window, earlier)
    mature_rows = ages.counts[ages.values > 1.001 * window].sum()  # A tally may round them up.
    mature = sums.until(as_of - window) if mature_rows >= _FEWEST_MATURE else None
    rate = float(mature.positives(_RATE_SHARE).value) / mature.weight if mature else -np.inf
    tells_haste = rate > _FREQUENT
    noisy = sums.delay_histogram(edges, as_of, sums.budget.remaining - tells_haste * _HASTE_SHARE)
    usual = Arrivals(edges.tolist(), _usual_shares(noisy, edges, earlier).tolist())
    shares = _at_own_pace(np.array(usual.shares), noisy, sums.by_age(edges, as_of, usual))
    haste = (earlier.haste, earlier.centre) if earlier else (0.0, 0.0)
    if mature and tells_haste:
        haste = _haste(mature.take(sums.budget.remaining), usual, rate)
    return Arrivals(usual.ages, shares.tolist(), *haste)


def _haste(mature: Sums, usual: Arrivals, rate: float) -> tuple[float, float]:
    """With its centre. With s times the odds, a delay's mean share is about ½ - ln s / 6."""
    model = fit_roughly(mature.take(_MODEL_PART))
    cuts = special.logit(np.clip(rate, 0.01, 0.99)) + np.array([-0.5, 0.5])
    noisy = mature.after(model).delays_by_logit(cuts, usual, mature.budget.remaining)
    rows, conversions, lateness = noisy.value
    conversions = np.maximum(conversions, 1)
    doubt = 3 * noisy.stddev + 1  # A bin that is mostly noise has the usual rate.
    rates = np.clip((conversions + doubt * rate) / (np.maximum(rows, 0) + doubt), 0, 1)
    precisions = conversions**2 / (noisy.stddev**2 + conversions)
    gaps = rates - np.average(rates, weights=precisions)
    measured = -3 * (precisions * gaps) @ (lateness / conversions)
    haste = measured / (precisions @ gaps**2 + (3 / _OF_THE_HASTE) ** 2)
    return float(np.clip(haste, -3, 3)), float(np.average(rates, weights=conversions))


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
