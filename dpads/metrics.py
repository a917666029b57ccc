"""How good predictions are, for each type of label, in memory that does not grow with the rows.

Every type has `deviance_explained`, which is 0 for a constant prediction and 1 at best.
scikit-learn has the AUC and the slope too, but loading it would add a second to every command.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from scipy import optimize, special

from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError

log = logging.getLogger(__name__)

_CALIBRATION_GROUPS = 10
MOST_EXACT_ROWS = 1 << 22
_DROPPED_BITS = 10  # Of a float32's 23, so pooled probabilities agree to about one part in 8,000.


class BinaryMetrics(dict[str, Any]):
    """Numbers by name, with the reliability curve beside them.

    Attributes:
        reliability: the mean prediction and the observed rate in each of ten equally large groups
            of rows, ordered by prediction.
    """

    reliability: list[dict[str, float]]


def streamed_metrics(blocks: Iterable[tuple], flip_chance: float = 0.0) -> BinaryMetrics:
    """The `BinaryTally` of blocks of (labels, probabilities), or of those and weights."""
    tally = BinaryTally(flip_chance)
    for block in blocks:
        tally.add(*block)
    return tally.result()


class BinaryTally:
    """AUC, log loss and calibration.

    A metric that needs both labels is None without them. `calibration` is the mean prediction over
    the observed rate. `calibration_slope` is the slope of a logistic regression of the labels on
    the logits: below 1, the model is overconfident. `calibration_error` is the mean gap along the
    reliability curve. Past `MOST_EXACT_ROWS`, nearly equal predictions are pooled, and count as
    ties in the AUC.

    Args:
        flip_chance: of randomized labels. The metrics are then estimates for the true ones.
    """

    def __init__(self, flip_chance: float = 0.0) -> None:
        self.rows, self._loss = 0, 0.0
        self._flip_chance = flip_chance
        self._kept: list[np.ndarray] = []  # Columns of (label, probability, weight).

    def add(
        self, labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        weights = np.ones(len(labels)) if weights is None else weights
        columns = np.array([labels, probabilities, weights], np.float64)[:, weights > 0]
        bounded = np.clip(columns[1], 1e-7, 1 - 1e-7)
        own = np.where(columns[0], bounded, 1 - bounded)
        logs = np.log(own)
        if self._flip_chance:
            logs += (self._debiased(1.0) - 1) * special.logit(own)
        self._loss -= (logs * columns[2]).sum()
        self.rows += columns.shape[1]
        self._kept.append(columns)
        if sum(part.shape[1] for part in self._kept) > MOST_EXACT_ROWS:
            self._kept = [_pooled(np.hstack(self._kept))]

    def result(self) -> Any:
        if not self.rows:
            raise InputError("Every row to evaluate on has a weight of zero.")
        joined = np.hstack(self._kept)
        labels, probabilities, counts = joined[:, np.argsort(joined[1])]
        labels = self._debiased(labels)
        total = counts.sum()
        rate = float(np.clip(labels @ counts / total, 0, 1))
        mean = float(probabilities @ counts / total)
        predicted, observed = (_group_means(values, counts) for values in (probabilities, labels))
        both = labels.min() < labels.max() and 0 < rate < 1
        metrics = BinaryMetrics(
            rows=self.rows,
            auc=_auc(labels, probabilities, counts) if both else None,
            log_loss=float(self._loss / total),
            calibration=mean / rate if rate else None,
            calibration_slope=_slope(_pooled(joined), self._debiased) if both else None,
            calibration_error=float(np.abs(predicted - observed).mean()),
            mean_prediction=mean,
            positive_rate=rate,
        )
        metrics.reliability = [
            {"predicted": one, "observed": other}
            for one, other in zip(predicted.tolist(), observed.tolist(), strict=True)
        ]
        return metrics

    def _debiased(self, labels: Any) -> Any:
        return (labels - self._flip_chance) / (1 - 2 * self._flip_chance)


def _auc(labels: np.ndarray, rising: np.ndarray, counts: np.ndarray) -> float:
    """The chance that a positive row is predicted above a negative one. A tie counts half."""
    firsts = np.flatnonzero(np.diff(rising, prepend=-np.inf))
    positives, negatives = (np.add.reduceat(counts * x, firsts) for x in (labels, 1 - labels))
    below = np.cumsum(negatives) - negatives / 2
    return float(np.clip(positives @ below / (positives.sum() * negatives.sum()), 0, 1))


def _group_means(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    edges = np.linspace(0, counts.sum(), _CALIBRATION_GROUPS + 1)
    totals = np.interp(
        edges, np.append(0, np.cumsum(counts)), np.append(0, np.cumsum(values * counts))
    )
    return np.diff(totals) / np.diff(edges)


def _slope(columns: np.ndarray, debiased: Callable[[np.ndarray], np.ndarray]) -> float | None:
    """None where the predictions are constant or separate the labels, so that it has no value."""
    labels, probabilities, counts = columns
    logits = special.logit(np.clip(probabilities, 1e-7, 1 - 1e-7))
    negative, positive = logits[labels == 0], logits[labels == 1]
    if negative.max() <= positive.min() or positive.max() <= negative.min():
        return None
    labels = debiased(labels)
    shares, scale = counts / counts.sum(), logits.std()
    design = np.stack([(logits - logits.mean()) / scale, np.ones_like(logits)])

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        z = line @ design
        gradient = design @ (shares * (special.expit(z) - labels))
        return shares @ (np.logaddexp(0, z) - labels * z), gradient

    def hessian(line: np.ndarray) -> np.ndarray:
        p = special.expit(line @ design)
        return (design * (shares * p * (1 - p))) @ design.T

    found = optimize.minimize(loss, [0, 0], jac=True, hess=hessian, method="trust-exact", tol=1e-9)
    return float(found.x[0] / scale)


def warn_unless_informative(metrics: Mapping[str, Any] | None) -> None:
    """Warns if an evaluation is no better than that of a model that always predicts the same."""
    if shortfall := _shortfall(metrics or {}):
        log.warning(
            f"The model is no better than a constant prediction: {shortfall}. Check any learning "
            "rate or clip norm that you set; otherwise it needs more data or a larger epsilon."
        )


def _shortfall(metrics: Mapping[str, Any]) -> str | None:
    if by_label := {name: own for name, own in metrics.items() if isinstance(own, Mapping)}:
        poor = [name for name, own in by_label.items() if (own.get("deviance_explained") or 1) < 0]
        return f"it explains none of the deviance of {', '.join(poor)}" if poor else None
    if (auc := metrics.get("auc")) is not None:
        loss, rate = metrics["log_loss"], metrics["positive_rate"]
        constant = special.entr([rate, 1 - rate]).sum()
        if loss >= constant or auc <= 0.5:
            return f"its log loss is {loss:.4f} against {constant:.4f}, and its AUC is {auc:.3f}"
    accuracy, constant = metrics.get("accuracy"), metrics.get("constant_accuracy")
    if accuracy is not None and constant is not None and accuracy <= constant:
        return f"its accuracy is {accuracy:.4f} against {constant:.4f}"
    return None


def constant_accuracy(classes: np.ndarray) -> float | None:
    """The accuracy of always predicting the most frequent of these classes."""
    return float(np.bincount(classes).max() / classes.size) if classes.size else None


def _pooled(columns: np.ndarray) -> np.ndarray:
    labels, probabilities, counts = columns
    bins = probabilities.astype(np.float32).view(np.int32) >> _DROPPED_BITS
    bins -= bins.min()
    rows, positives = np.bincount(bins, counts), np.bincount(bins, counts * labels)
    means = np.bincount(bins, counts * probabilities) / np.where(rows > 0, rows, 1)
    negatives = np.bincount(bins, counts * (1 - labels))
    pooled = np.hstack([[0 * rows, means, negatives], [0 * rows + 1, means, positives]])
    return pooled[:, pooled[2] > 0]


class _Probabilities(BinaryTally):
    def result(self) -> dict[str, Any]:
        metrics = super().result()
        constant = special.entr([metrics["positive_rate"], 1 - metrics["positive_rate"]]).sum()
        return {**metrics, "deviance_explained": _explained(metrics["log_loss"], constant)}


class _Amounts:
    """Weighted sums, from which the metrics of values and of counts follow."""

    def __init__(self) -> None:
        self.rows, self._sums = 0, np.zeros(7)

    def add(self, labels: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None) -> None:
        y, p = labels.astype(float), np.maximum(predictions.astype(float), 1e-12)
        terms = (y**0, y, p, y**2, (y - p) ** 2, special.xlogy(y, y), special.kl_div(y, p))
        self._sums += np.stack(terms) @ (y**0 if weights is None else weights)
        self.rows += y.size

    def result(self) -> dict[str, Any]:
        _, mean, predicted, *moments = (self._sums / self._sums[0]).tolist()
        return {
            "rows": self.rows,
            **self._errors(mean, *moments),
            "calibration": predicted / mean if mean else None,
            "mean_prediction": predicted,
            "mean_label": mean,
        }

    def _errors(
        self, mean: float, square: float, error: float, entropy: float, divergence: float
    ) -> dict[str, Any]:
        raise NotImplementedError


class _Values(_Amounts):
    def _errors(
        self, mean: float, square: float, error: float, entropy: float, divergence: float
    ) -> dict[str, Any]:
        r2 = _explained(error, square - mean**2)
        return {"rmse": error**0.5, "r2": r2, "deviance_explained": r2}


class _Counts(_Amounts):
    def _errors(
        self, mean: float, square: float, error: float, entropy: float, divergence: float
    ) -> dict[str, Any]:
        explained = _explained(divergence, entropy - special.xlogy(mean, mean))
        return {"poisson_deviance": 2 * divergence, "deviance_explained": explained}


# By type of label.
TALLIES: dict[str, Any] = {"binary": _Probabilities, "value": _Values, "count": _Counts}


def metrics_of(schema: Schema, blocks: Iterable[tuple[Table, np.ndarray]]) -> dict[str, Any]:
    """The metrics of blocks of rows and predictions; by label, unless there is one binary label.

    Each label is scored on the rows that have it and whose weight is not zero.
    """
    if schema.is_binary:
        triples = ((rows.require_labels(), p, rows.weights) for rows, p in blocks)
        return streamed_metrics(triples, schema.label.flip_chance)
    labels = schema.labels
    tallies = [_Probabilities(c.flip_chance) if c.randomized else TALLIES[c.type]() for c in labels]
    for rows, predictions in blocks:
        columns = (array.reshape(len(rows), -1).T for array in (rows.require_labels(), predictions))
        for tally, own, predicted in zip(tallies, *columns, strict=True):
            known = np.isfinite(own) & (rows.weights is None or rows.weights > 0)
            weights = None if rows.weights is None else rows.weights[known]
            tally.add(own[known], predicted[known], weights)
    return {
        label.name: tally.result() if tally.rows else {"rows": 0}
        for label, tally in zip(labels, tallies, strict=True)
    }


def mean_explained(metrics: Mapping[str, Mapping[str, Any]]) -> float:
    """One score for all labels: their mean `deviance_explained`."""
    return float(np.mean([own.get("deviance_explained") or 0.0 for own in metrics.values()]))


def _explained(loss: float, constant: float) -> float | None:
    return float(1 - loss / constant) if constant > 1e-12 else None
