"""A cheap refresh of a trained model on fresh rows: a slope and a shift, from a few noisy sums.

Like `fit`, it sees the rows only through `Sums`, so all that it computes is post-processing.
"""

from dataclasses import replace

import numpy as np
from scipy import optimize, special

from dpads.data.shards import Shard
from dpads.data.table import Table
from dpads.linear.carry import blank_head
from dpads.linear.fit import Labels, measure_labels
from dpads.linear.model import Head
from dpads.linear.sums import Logits, Residuals, Split, Sums, probabilities, probes

_WIDTH = 0.5  # Of a bin of the logit.
_HISTOGRAM_SHARE = 0.2
_USUAL_CHANGE = np.array([0.7, 0.25])  # Of the shift, and of the slope.
_DOUBT = 4.0  # The log odds against any change, before the evidence.


def refresh(sums: Sums, head: Head | None, towers: Logits | None) -> tuple[Head, float]:
    """Spends all of the sums' budget to correct one label's logit, the head's plus the towers':

        new logit = centre + shift + slope (logit - centre)

    The centre is the logit of the labels' mean. An exposure is not scaled.

    Args:
        head: None for a model that can only be shifted. The result's intercept is then the shift.

    Returns:
        The new head, and the factor on the towers' logit.
    """
    schema = sums.schema
    blank = blank_head(schema.features)
    earlier = head or blank
    labels = measure_labels(sums, None)
    centre = labels.base_logit - labels.exposure

    def logits(rows: Table) -> np.ndarray:
        return earlier.logits(rows, schema) + (towers(rows) if towers else 0) - centre

    whole = sums.beside_towers(blank, logits)

    def split(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
        part, exposures = whole(shard)
        return part, exposures - labels.exposure

    shift, slope = _shift_and_slope(sums, split, labels, has_slope=head is not None)
    return (
        Head(
            [replace(table, weights=slope * table.weights) for table in earlier.columns],
            [replace(cross, weights=slope * cross.weights) for cross in earlier.crosses],
            centre + shift + slope * (earlier.intercept - centre),
        ),
        slope,
    )


def _shift_and_slope(
    sums: Sums, split: Split, labels: Labels, has_slope: bool
) -> tuple[float, float]:
    """The most likely change under normal priors, times the chance that anything has changed.

    The probed residuals would be zero for a calibrated model, and the histogram tells how they
    would answer to a change. Where noise or chance explains them, the model stays as it is.
    """
    share = sums.budget.remaining
    base = labels.base_logit
    residuals = Residuals.around(base)
    sides = (8 if sums.label.exposure else 0, 16)
    probed = sums.probed_residuals(split, base, residuals, _WIDTH, share * (1 - _HISTOGRAM_SHARE))
    histogram = sums.logit_histogram(split, _WIDTH, sides, share * _HISTOGRAM_SHARE)

    rest, part = np.mgrid[-sides[0] : sides[0] + 1, -sides[1] : sides[1] + 1].reshape(2, -1)
    part = part * _WIDTH
    # Noise alone seldom fills a bin this far. The other rows are taken to be near the centre.
    least = histogram.stddev * np.sqrt(2 * np.log(10 * histogram.value.size))
    counts = np.where(histogram.value > least, histogram.value, 0)
    counts *= labels.count / max(counts.sum(), labels.count)
    near = np.exp(-(rest**2 + part**2) / 2)
    counts += (labels.count - counts.sum()) * near / near.sum()

    before = probabilities(base + rest + part)
    weighted = probes(part, _WIDTH) * residuals.weights(before)
    chance = labels.dispersion * (weighted**2 * counts) @ (before * (1 - before))
    stddevs = np.sqrt(probed.stddev**2 + chance)
    used = 2 if has_slope else 1

    def misfit(change: np.ndarray) -> np.ndarray:
        after = probabilities(base + rest + part + change[0] + has_slope * change[1] * part)
        unexplained = (probed.value - (weighted * counts) @ (after - before)) / stddevs
        return np.append(unexplained[:used], change / _USUAL_CHANGE)

    nothing = np.zeros(2)
    best = optimize.least_squares(misfit, nothing, bounds=([-8, -1], [8, 2]))
    evidence = np.square(misfit(nothing)).sum() / 2 - best.cost
    shift, steepening = best.x * special.expit(evidence - _DOUBT)
    return float(shift), 1 + has_slope * float(steepening)
