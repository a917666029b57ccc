"""Hybrid training with semi-sensitive features (Chua et al.), and its two ends."""

import logging
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.data.holdout import Split
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError, require_between, require_choice, require_positive
from dpads.privacy.budget import Adjacency, choose_delta, require_delta
from dpads.privacy.events import RandomizedResponse
from dpads.privacy.ledger import Ledger
from dpads.privacy.plans import LabelPlan, SgdPlan
from dpads.privacy.statement import Statement
from dpads.runs.provenance import require_untrained
from dpads.training.checks import require_separate_rows, require_unfitted
from dpads.training.engines import ENGINES
from dpads.training.monitor import Monitor
from dpads.training.phases import DpSgdPhase, LabelDpPhase, Phase
from dpads.training.settings import Optimization, default_clip_norm
from dpads.training.statement import semi_sensitive_statement
from dpads.training.steps import Compiled
from dpads.training.trainer import Trainer

log = logging.getLogger(__name__)

DEFAULT_SPLIT = 0.5


class Hybrid(Trainer):
    """Label DP on the truncated model at epsilon1, then DP-SGD on the whole model at the rest.

    The result is (epsilon, delta)-DP for logs that differ in one row's label and sensitive columns.

    Args:
        model: `TwoTowerMLP`, `FactorizationMachine`, or your own Keras model from the inputs
            [public, sensitive] to a logit or a sigmoid, which then needs `schema`.
        delta: by default the largest power of ten below 1 / rows.
        split: epsilon1 / epsilon.
        freeze: keep the layer named "public_tower" fixed during DP-SGD.
        clip_norm: by default it follows the size of the model's gradients on made-up rows.
        engine: "fast", or "tf-privacy" for layers other than Dense and Embedding.
        label_phase: the `Optimization` of the first phase.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.
        **optimization: the fields of `Optimization` for DP-SGD, such as `epochs`.
    """

    method = "hybrid"

    def __init__(
        self,
        model: tf.keras.Model,
        epsilon: float,
        delta: float | None = None,
        *,
        split: float | None = None,
        freeze: bool = False,
        clip_norm: float | None = None,
        engine: str = "fast",
        label_phase: Optimization | None = None,
        schema: Schema | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        super().__init__(model, schema, seed)
        if split is None and not self.schema.public:
            log.warning("No column is public, so the whole budget goes to DP-SGD.")
            split = 0.0
        split = DEFAULT_SPLIT if split is None else split
        require_positive("epsilon", epsilon)
        require_between("split", split, 0, 1)
        if clip_norm is not None:
            require_positive("clip_norm", clip_norm)
        require_choice("engine", engine, ENGINES)
        if delta is not None:
            require_delta(delta)
        if split > 0 and not self.schema.public:
            raise InputError(
                "Label DP trains on public columns, and the schema has none. Use DP-SGD."
            )
        if freeze and not 0 < split < 1:
            raise InputError(
                "Freezing the public tower needs both phases: one trains it, one keeps it."
            )
        self.epsilon, self.delta, self.split = float(epsilon), delta, float(split)
        self.freeze, self.clip_norm, self.engine = freeze, clip_norm, engine
        self.sgd_phase = Optimization(**optimization)
        self.label_phase = label_phase or Optimization(self.sgd_phase.optimizer)

    @property
    def reads_sensitive(self) -> bool:
        return self.split < 1

    def _plan(
        self, split: Split, scale: float, monitor: Monitor, compiled: Compiled
    ) -> list[Phase]:
        require_untrained(self.model)
        require_unfitted(self.model)
        phases: list[Phase] = []
        if self.split > 0:
            phases.append(self._label_dp(split, scale, compiled))
        if self.split < 1:
            phases.append(self._dp_sgd(split.train, scale, monitor, compiled))
        return phases

    def _describe(self, phases: list[Phase], split: Split) -> tuple[Statement, dict[str, Any]]:
        ledger = Ledger(Adjacency.REPLACE_ONE, tuple(p.event for p in phases if p.event))
        settings: dict[str, Any] = {"epsilon": self.epsilon, "split": self.split}
        if isinstance(last := phases[-1], DpSgdPhase):
            settings.update(freeze=self.freeze, clip_norm=last.plan.clip_norm, engine=self.engine)
        seeded = self._seed is not None
        return semi_sensitive_statement(ledger, self.schema, len(split.train), seeded), settings

    def _label_dp(self, split: Split, scale: float, compiled: Compiled) -> LabelDpPhase:
        plan = LabelPlan(RandomizedResponse(self.split * self.epsilon), split.blank_rate)
        schedule = self.label_phase.plain_schedule(len(split.train), scale)
        return LabelDpPhase(self.model, split.train, plan, schedule, compiled)

    def _dp_sgd(
        self, table: Table, scale: float, monitor: Monitor, compiled: Compiled
    ) -> DpSgdPhase:
        plan = partial(
            SgdPlan.calibrated,
            epsilon=self.epsilon - self.split * self.epsilon,
            delta=choose_delta(self.delta, len(table)),
            rows=len(table),
            clip_norm=self.clip_norm or default_clip_norm(len(table), scale),
        )
        weights = self._trained_weights()
        schedule = self.sgd_phase.noisy_schedule(
            len(table), scale, lambda size, steps: plan(size, steps).mean_noise
        )
        final, every = plan(schedule.batch_size, schedule.steps), monitor.settle_every(schedule)
        return DpSgdPhase(self.model, weights, table, final, schedule, self.engine, every, compiled)

    def _trained_weights(self) -> list[tf.Variable]:
        """The weights that DP-SGD trains, once it is known that clipping bounds a row."""
        require_separate_rows(self.model, self.schema, self.engine)
        frozen = set()
        if self.freeze:
            towers = [m for m in self.model.submodules if m.name == "public_tower"]
            if not towers:
                raise InputError(
                    'Freezing needs a layer named "public_tower", and the model has none.'
                )
            frozen = {weight.ref() for weight in towers[0].weights}
        weights = [weight for weight in self.model.trainable_weights if weight.ref() not in frozen]
        if not weights:
            raise InputError("The model has no weights for DP-SGD to train.")
        return weights


class DPSGD(Hybrid):
    """The whole budget on DP-SGD. It takes the arguments of `Hybrid` that concern that phase."""

    method = "dp-sgd"

    def __init__(
        self, model: tf.keras.Model, epsilon: float, delta: float | None = None, **options: Any
    ) -> None:
        super().__init__(model, epsilon, delta, split=0.0, **options)


class LabelDP(Hybrid):
    """The whole budget on randomized response: (epsilon, 0)-DP, with no sensitive column read."""

    method = "rr"

    def __init__(
        self,
        model: tf.keras.Model,
        epsilon: float,
        *,
        schema: Schema | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        phase = Optimization(**optimization)
        super().__init__(model, epsilon, split=1.0, label_phase=phase, schema=schema, seed=seed)
