"""How good predicted probabilities are."""

from typing import Any

import numpy as np
from sklearn import metrics

_CALIBRATION_BINS = 10


def binary_metrics(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """AUC, log loss and calibration. A figure that needs both labels is None without them.

    `calibration` is the mean prediction over the observed rate, so 1 is best. `calibration_error`
    is the mean gap between the two within ten equally large groups of rows, ordered by prediction.
    """
    labels, probabilities = labels.astype(np.float64), probabilities.astype(np.float64)
    rate, mean = float(labels.mean()), float(probabilities.mean())
    groups = np.array_split((probabilities - labels)[np.argsort(probabilities)], _CALIBRATION_BINS)
    bounded = np.clip(probabilities, 1e-7, 1 - 1e-7)
    return {
        "rows": labels.size,
        "auc": float(metrics.roc_auc_score(labels, probabilities)) if 0 < rate < 1 else None,
        "log_loss": float(metrics.log_loss(labels, bounded, labels=(0, 1))),
        "calibration": mean / rate if rate else None,
        "calibration_error": float(sum(abs(group.sum()) for group in groups) / labels.size),
        "mean_prediction": mean,
        "positive_rate": rate,
    }
