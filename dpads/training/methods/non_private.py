"""Training without privacy, to measure what privacy costs."""

import math
from typing import Any

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.privacy.statements.statement import Statement
from dpads.runs.provenance import is_trained
from dpads.training.context import FitContext
from dpads.training.data import TrainingData
from dpads.training.methods.wide_share import choose_wide_share, require_wide_share
from dpads.training.phases.base import Phase
from dpads.training.phases.plain import PlainPhase
from dpads.training.phases.wide import WidePhase
from dpads.training.trainer import Trainer


class NonPrivate(Trainer):
    """Ordinary training on all columns. `optimization` takes the fields of `Optimization`.

    With SGD and no learning rate of your own, it has the wide part and the preconditioner of
    `HybridPlus`, so that it is a fair reference for it.

    Args:
        wide_share: 0 for no wide part, 1 for that alone, and anything between for both it and the
            towers. By default it is chosen as for `HybridPlus`.
    """

    method = "non-private"
    private = False

    def __init__(
        self,
        model: keras.Model,
        *,
        schema: Schema | None = None,
        seed: int | None = None,
        wide_share: float | None = None,
        **optimization: Any,
    ) -> None:
        super().__init__(model, schema, seed)
        self.optimization = self._optimization(optimization)
        require_wide_share(wide_share, model)
        if wide_share == 1 and self.optimization._is_set:
            raise InputError(
                "With a wide share of 1, the towers are not trained, so they take no settings."
            )
        self.wide_share = wide_share

    @property
    def _is_preconditioned(self) -> bool:
        return self.optimization.optimizer == "sgd" and self.optimization.learning_rate is None

    @property
    def _takes_steps(self) -> bool:
        return self._share != 1

    def _extend(self, context: FitContext) -> None:
        self._share = self.wide_share
        if self._share is None and self._is_preconditioned:
            self._share = choose_wide_share(context, self.optimization._is_set)
        if self._share:
            context.graphs.add_wide()
        if self._takes_steps:
            super()._extend(context)

    def _plan(self, context: FitContext, scale: float) -> list[Phase]:
        phases: list[Phase] = []
        if self._share:
            phases.append(
                WidePhase(context.graphs, context.data, math.inf, towers_follow=self._share < 1)
            )
        if self._takes_steps:
            table = context.data.train
            if context.data.masked_rate:
                table = table.select(table.is_labelled())
            schedule = self.optimization.plain_schedule(len(table), scale, self._is_preconditioned)
            phases.append(PlainPhase(context.graphs, table, schedule))
        is_untrained = not (context.parent or is_trained(self.model))
        for phase in phases:
            phase.starts_untrained = is_untrained and phase is phases[0]
        return phases

    def _describe(
        self, phases: list[Phase], rows: TrainingData
    ) -> tuple[Statement, dict[str, Any]]:
        return Statement.not_private(), {}
