"""Training without privacy, to measure what privacy costs."""

from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.holdout import Split
from dpads.data.schema import Schema
from dpads.models.probe import gradient_scale
from dpads.privacy.randomness import Key
from dpads.privacy.statement import Statement
from dpads.runs.provenance import mark_trained
from dpads.training import phases
from dpads.training.monitor import Monitor
from dpads.training.settings import Optimization
from dpads.training.trainer import Outcome, Trainer


class NonPrivate(Trainer):
    """Ordinary training on all columns. `optimization` takes the fields of `Optimization`."""

    method = "non-private"
    private = False

    def __init__(
        self,
        model: tf.keras.Model,
        *,
        schema: Schema | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        super().__init__(model, schema, seed)
        self.optimization = Optimization(**optimization)

    def _train(self, split: Split, key: Key, monitor: Monitor) -> Outcome:
        table = split.train
        if split.blank_rate:
            table = table.take(~np.isnan(table.require_labels()))
        schedule = self.optimization.plain_schedule(
            len(table), gradient_scale(self.model, self.schema)
        )
        losses = phases.cross_entropy(self.model)
        mark_trained(self.model)
        with monitor.training([schedule]):
            steps = phases.shuffled_steps(self.model, losses, table, schedule, key)
            monitor.run("training", steps, schedule, self._scorer(sensitive=True))
        return Outcome(Statement.not_private(), {"training": schedule})
