"""Scores the devices' own ad models with the metrics of any ad model."""

from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from dpads.data.table import Table
from dpads.federated.clients.personal_scores import PersonalScorer, finite_mean
from dpads.models.logits import logits_of
from dpads.models.objectives import objective_for

_TARGETS = ("labels", "weights")  # They follow an example's two inputs.


class PersonalAdScorer(PersonalScorer):
    """The metrics are over all held-out rows, each predicted by its own device's model.

    A model that only knows how often its user says yes does well on those. So a binary label also
    gets `auc_within_devices`: the mean AUC of the devices that have both kinds of row.
    """

    def _outputs(self, examples: Any) -> dict[str, tf.Tensor]:
        task: Any = self.rounds.task
        public, sensitive, *targets = examples
        logits = logits_of(task.model, task.schema, public, sensitive)
        predictions = objective_for(task.schema).predict(logits)
        return {"predictions": predictions, **dict(zip(_TARGETS, targets, strict=False))}

    def _metrics(self, devices: list[dict[str, np.ndarray]]) -> dict[str, Any]:
        task: Any = self.rounds.task
        rows = {name: np.concatenate([each[name] for each in devices]) for name in devices[0]}
        predictions = rows.pop("predictions")
        if diverged := sum(np.isnan(each["predictions"]).any() for each in devices):
            return {"devices_diverged": int(diverged)}
        no_inputs = np.zeros((len(predictions), 0), np.float32)
        table = Table(no_inputs, no_inputs, **rows)
        metrics = objective_for(task.schema).metrics([(table, predictions)])
        if task.schema.is_binary:
            mixed = [each for each in devices if np.ptp(each["labels"])]
            aucs = [_auc(each["labels"] > 0, each["predictions"]) for each in mixed]
            metrics["auc_within_devices"] = finite_mean(aucs)
        return metrics


def _auc(positive: np.ndarray, predictions: np.ndarray) -> float:
    mean_rank = stats.rankdata(predictions)[positive].mean()
    return float((mean_rank - (positive.sum() + 1) / 2) / (~positive).sum())
