"""Hybrid training with semi-sensitive features (Chua et al.), and its two ends."""

import logging
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.data.holdout import Split
from dpads.data.schema import Schema
from dpads.data.table import Table, digest_of
from dpads.errors import InputError, require_between, require_choice, require_positive
from dpads.models.probe import gradient_scale
from dpads.privacy.budget import Adjacency, choose_delta, require_delta
from dpads.privacy.events import RandomizedResponse
from dpads.privacy.ledger import Ledger
from dpads.privacy.plans import LabelPlan, SgdPlan
from dpads.privacy.randomness import Key
from dpads.runs.provenance import mark_trained, model_digest, require_untrained
from dpads.training.checks import require_separate_rows, require_unfitted
from dpads.training.engines import ENGINES
from dpads.training.monitor import Monitor
from dpads.training.phases import DpSgdPhase, LabelDpPhase
from dpads.training.settings import Optimization, default_clip_norm
from dpads.training.statement import semi_sensitive_statement
from dpads.training.trainer import Outcome, Trainer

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

    def _train(self, split: Split, key: Key, monitor: Monitor) -> Outcome:
        require_untrained(self.model)
        require_unfitted(self.model)
        table, scale = split.train, gradient_scale(self.model, self.schema)
        # Both phases are planned first, so that bad settings are refused before anything is spent.
        first = self._label_dp(split, scale) if self.split > 0 else None
        second = self._dp_sgd(table, scale) if self.split < 1 else None
        planned = [phase for phase in (first, second) if phase]
        ledger = Ledger(Adjacency.REPLACE_ONE)
        mark_trained(self.model)
        with monitor.training([phase.schedule for phase in planned]):
            for phase in planned:
                ledger = ledger.record(phase.plan.event)
                steps = phase.steps(self._key(key, phase))
                monitor.run(phase.name, steps, phase.schedule, self._scorer(phase is second))

        settings: dict[str, Any] = {"epsilon": self.epsilon, "split": self.split}
        if second:
            settings.update(freeze=self.freeze, clip_norm=second.plan.clip_norm, engine=self.engine)
        return Outcome(
            semi_sensitive_statement(ledger, self.schema, len(table), self._seed is not None),
            {phase.name: phase.schedule for phase in planned},
            settings,
            first.noisy_labels if first else None,
        )

    def _label_dp(self, split: Split, scale: float) -> LabelDpPhase:
        plan = LabelPlan(RandomizedResponse(self.split * self.epsilon), split.blank_rate)
        schedule = self.label_phase.plain_schedule(len(split.train), scale)
        return LabelDpPhase(self.model, split.train, plan, schedule)

    def _dp_sgd(self, table: Table, scale: float) -> DpSgdPhase:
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
        final = plan(schedule.batch_size, schedule.steps)
        return DpSgdPhase(self.model, weights, table, final, schedule, self.engine)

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

    def _key(self, key: Key, phase: LabelDpPhase | DpSgdPhase) -> Key:
        """A seed must not give the same noise to other inputs, where it would cancel."""
        key = key.derive(phase.name)
        if self._seed is None:
            return key
        table = phase.table
        inputs = [table.public, table.sensitive, table.require_labels()]
        settings = repr((phase.plan, phase.schedule, self.freeze))
        return key.derive(digest_of(inputs), model_digest(self.model), settings)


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
