"""Differentially private metrics. All but `histograms` is post-processing of its noisy sums."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.evaluation.scored import CONFIDENCE, ScoredRows
from dpads.privacy.randomness import GaussianBudget, Key
from dpads.privacy.score_histogram import ScoreHistogram, binned_auc, log_losses, release_histogram

_DRAWS = 2000
_GROUPS = 10  # Of the reliability curve.


def histograms(
    schema: Schema, rows: ScoredRows, mu: float, key: Key, most_rows: float, ranking_only: bool
) -> Iterator[tuple[Column, ScoreHistogram]]:
    """A histogram for each label. Together they are `mu`-GDP for a unit of `most_rows` rows.

    With a balance, it is their factors that must add up to no more.
    """
    factors = rows.balance.factors if rows.balance else None
    weights = np.ones(len(rows)) if rows.table.weights is None else rows.table.weights
    labels = rows.table.require_labels().reshape(len(rows), -1)
    predictions = rows.predictions.reshape(len(rows), -1)
    for head, label in enumerate(schema.labels):
        budget = GaussianBudget(mu / math.sqrt(len(schema.labels)), key.derive("label", head))
        shares = labels[:, head] / label.bound
        predicted = predictions[:, head] / label.bound
        histogram = release_histogram(
            budget, shares, predicted, weights, most_rows, ranking_only, factors
        )
        yield label, histogram


def private_score(schema: Schema, rows: ScoredRows, mu: float, key: Key, most_rows: float) -> float:
    """The mean AUC of the labels, where a value or a count is a positive by its share of `max`."""
    released = histograms(schema, rows, mu, key, most_rows, ranking_only=True)
    aucs = [binned_auc(histogram.labels.sums)[0].clip(0, 1) for _, histogram in released]
    return _rounded(float(np.mean(aucs)))


def private_figures(
    schema: Schema, rows: ScoredRows, mu: float, key: Key, most_rows: float
) -> dict[str, Any]:
    """`metrics`, `reliability`, and two kinds of interval from a parametric bootstrap.

    `noise_intervals` are for the exact figure of these rows. `intervals` add their sampling.
    """
    by_label = {
        label.name: _figures(label, histogram, rows)
        for label, histogram in histograms(schema, rows, mu, key, most_rows, ranking_only=False)
    }
    by_label = _rounded(by_label)
    first = by_label[schema.label.name]
    if schema.is_binary:
        return first
    return {part: {name: own[part] for name, own in by_label.items()} for part in first}


def _rounded(figures: Any) -> Any:
    """To six digits, which is far finer than the noise, and shows nothing of the arithmetic."""
    if isinstance(figures, dict):
        return {name: _rounded(each) for name, each in figures.items()}
    if isinstance(figures, list):
        return [_rounded(each) for each in figures]
    return float(f"{figures:.6g}") if isinstance(figures, float) else figures


def _figures(label: Column, histogram: ScoreHistogram, rows: ScoredRows) -> dict[str, Any]:
    parts: Any = histogram.labels, histogram.positions, histogram.loss
    sums = [part.sums for part in parts]
    found = _metrics(label, histogram.edges, *sums)
    rng = np.random.default_rng(0)
    redrawn = [part.redrawn(rng, _DRAWS) for part in parts]
    of_sampling, of_balance = rows.balance.variances() if rows.balance else (1.0, 0.0)
    errors = _sampling_errors(histogram.edges, sums[0], sums[1], rng)
    # A sum of labels that the noise could have made from nothing supports no ratio to it.
    is_clear = sums[0].sum(1) > 5 * parts[0].stddev * math.sqrt(sums[0].shape[1])
    unclear = {"auc": not is_clear.all(), "calibration": not is_clear[0]}
    known = [name for name in found if is_clear.any() and not unclear.get(name)]

    def intervals(variance: float) -> dict[str, Any]:
        draws = [a + math.sqrt(variance) * b for a, b in zip(redrawn, errors, strict=True)]
        spread = _metrics(label, histogram.edges, *draws)
        bounds = dict.fromkeys(found)
        for name in known:
            low, high = np.quantile(spread[name], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
            margin, most = (binned_auc(sums[0])[1], 1.0) if name == "auc" else (0.0, math.inf)
            bounds[name] = [max(float(low - margin), 0.0), min(float(high + margin), most)]
        return bounds

    return {
        "metrics": {"rows": len(rows)}
        | {n: float(found[n]) if n in known else None for n in found},
        "intervals": intervals(max(of_sampling, of_balance)),
        "noise_intervals": intervals(of_balance),
        "reliability": _reliability(label, histogram.edges, sums[0], sums[1]) if known else [],
    }


def _metrics(
    label: Column, edges: np.ndarray, labels: np.ndarray, positions: np.ndarray, loss: np.ndarray
) -> dict[str, np.ndarray]:
    """The sums may have a first axis of draws."""
    positives = labels[..., 0, :]
    negatives = labels[..., 1, :]
    total = np.maximum(labels.sum((-2, -1)), 1e-9)
    mean = (positives.sum(-1) / total).clip(1e-12, 1) * label.bound
    predicted = _predicted(edges, positives + negatives, positions).sum(-1) / total
    predicted = predicted.clip(0, 1) * label.bound
    shared = {"calibration": predicted / mean, "mean_prediction": predicted}
    if label.type != "binary":
        return {**shared, "mean_label": mean}
    auc = binned_auc(labels)[0].clip(0, 1)
    log_loss = np.maximum(loss / total, 0)
    return {"auc": auc, "log_loss": log_loss, **shared, "positive_rate": mean}


def _predicted(edges: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Each bin's sum of predictions."""
    return counts * (edges[:-1] + edges[1:]) / 2 + positions * np.diff(edges)


def _mean_predictions(edges: np.ndarray, counts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return (_predicted(edges, counts, positions) / np.maximum(counts, 1e-9)).clip(
        edges[:-1], edges[1:]
    )


def _reliability(
    label: Column, edges: np.ndarray, labels: np.ndarray, positions: np.ndarray
) -> list[dict[str, float]]:
    counts = labels.sum(0)
    sums = (counts, _predicted(edges, counts, positions), labels[0])
    rows, predicted, observed = (each.reshape(_GROUPS, -1).sum(1) for each in sums)
    bounds = edges[:: counts.size // _GROUPS]
    rows = np.maximum(rows, 1e-9)
    points = (predicted / rows).clip(bounds[:-1], bounds[1:]), (observed / rows).clip(0, 1)
    return [
        {"predicted": x, "observed": y} for x, y in (label.bound * np.transpose(points)).tolist()
    ]


def _sampling_errors(
    edges: np.ndarray,
    labels: np.ndarray,
    positions: np.ndarray,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Draws of how the three sums would differ on other rows, if those are independent."""
    errors = rng.normal(0, np.sqrt(np.maximum(labels, 0)), (_DRAWS, *labels.shape))
    means = _mean_predictions(edges, labels.sum(0), positions)
    places = (means - edges[:-1]) / np.maximum(np.diff(edges), 1e-300) - 0.5
    losses = np.array([log_losses(1, means), log_losses(0, means)])
    return [errors, errors.sum(1) * places, (errors * losses).sum((1, 2))]
