"""Training without privacy, to measure what privacy costs."""

from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.holdout import Split
from dpads.data.schema import Schema
from dpads.privacy.statement import Statement
from dpads.training.monitor import Monitor
from dpads.training.phases import Phase, PlainPhase
from dpads.training.settings import Optimization
from dpads.training.steps import Compiled
from dpads.training.trainer import Trainer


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

    def _plan(
        self, split: Split, scale: float, monitor: Monitor, compiled: Compiled
    ) -> list[Phase]:
        table = split.train
        if split.blank_rate:
            table = table.select(~np.isnan(table.require_labels()))
        schedule = self.optimization.plain_schedule(len(table), scale)
        return [PlainPhase(self.model, table, schedule, compiled)]

    def _describe(self, phases: list[Phase], split: Split) -> tuple[Statement, dict[str, Any]]:
        return Statement.not_private(), {}
