"""Hybrid training with semi-sensitive features (Chua et al.), and its two ends."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.holdout import Split
from dpads.data.schema import Schema
from dpads.data.table import Table, digest_of
from dpads.errors import InputError, require_between, require_choice, require_positive
from dpads.privacy.budget import Adjacency, choose_delta, require_delta
from dpads.privacy.events import RandomizedResponse
from dpads.privacy.ledger import Ledger
from dpads.privacy.plans import LabelPlan, SgdPlan
from dpads.privacy.randomness import Key
from dpads.runs.provenance import mark_trained, require_untrained
from dpads.training import phases
from dpads.training.checks import require_separate_rows
from dpads.training.engines import ENGINES
from dpads.training.monitor import Monitor
from dpads.training.settings import Optimization, Schedule
from dpads.training.statement import semi_sensitive_statement
from dpads.training.trainer import Outcome, Trainer

log = logging.getLogger(__name__)

DEFAULT_SPLIT = 0.25
DEFAULT_CLIP_NORM = 3.0


class Hybrid(Trainer):
    """Label DP on the truncated model at epsilon1, then DP-SGD on the whole model at the rest.

    The result is (epsilon, delta)-DP for logs that differ in one row's label and sensitive columns.

    Args:
        model: `TwoTowerMLP`, `FactorizationMachine`, or your own Keras model from the inputs
            [public, sensitive] to a logit or a sigmoid, which then needs `schema`.
        delta: by default the largest power of ten below 1 / rows.
        split: epsilon1 / epsilon.
        freeze: keep the layer named "public_tower" fixed during DP-SGD.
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
        clip_norm: float = DEFAULT_CLIP_NORM,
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
        require_positive("clip_norm", clip_norm)
        require_choice("engine", engine, ENGINES)
        if delta is not None:
            require_delta(delta)
        if split > 0 and not self.schema.public:
            raise InputError("Label DP trains on public columns, and the schema has none. Use DP-SGD.")
        if freeze and not 0 < split < 1:
            raise InputError("Freezing the public tower needs both phases: one trains it, one keeps it.")
        self.epsilon, self.delta, self.split = float(epsilon), delta, float(split)
        self.freeze, self.clip_norm, self.engine = freeze, float(clip_norm), engine
        self.sgd_phase = Optimization(**optimization)
        self.label_phase = label_phase or Optimization(self.sgd_phase.optimizer)

    @property
    def reads_sensitive(self) -> bool:
        return self.split < 1

    def _train(self, split: Split, key: Key, monitor: Monitor) -> Outcome:
        model, table = self.model, split.train
        require_untrained(model)
        ledger, schedules, noisy_labels = Ledger(Adjacency.REPLACE_ONE), {}, None
        if self.split > 0:
            schedules["label-dp"] = first = self.label_phase.schedule(len(table), noisy=False)
            label_plan = LabelPlan(RandomizedResponse(self.split * self.epsilon), split.blank_rate)
        if self.split < 1:
            schedules["dp-sgd"] = second = self.sgd_phase.schedule(len(table), noisy=True)
            sgd_plan, weights = self._plan(len(table), second), self._trained_weights()
        key = key.derive(repr((self.epsilon, self.delta, self.engine, self.split, self.clip_norm, self.freeze, schedules)))
        mark_trained(model)

        with monitor.training(list(schedules.values())):
            if self.split > 0:
                # This phase is never given the sensitive columns.
                seen = Table(table.public, np.empty((len(table), 0), np.float32), table.labels)
                label_key = self._phase_key(key, "label-dp", seen)
                noisy_labels = label_plan.randomize(label_key, table.require_labels())
                ledger = ledger.record(label_plan.event)
                losses = phases.noisy_cross_entropy(model, self.schema.widths[1], label_plan.agreement)
                noisy = replace(seen, labels=noisy_labels)
                steps = phases.shuffled_steps(model, losses, noisy, first, key.derive("shuffle"))
                monitor.run("label-dp", steps, first, self._scorer(sensitive=False))
            if self.split < 1:
                sgd_key = self._phase_key(key, "dp-sgd", table)
                ledger = ledger.record(sgd_plan.event)
                steps = phases.dp_sgd_steps(model, weights, table, sgd_plan, second, sgd_key, self.engine)
                monitor.run("dp-sgd", steps, second, self._scorer(sensitive=True))

        privacy = semi_sensitive_statement(ledger, self.schema, len(table), self._seed is not None)
        settings: dict[str, Any] = {"epsilon": self.epsilon, "split": self.split}
        if self.split < 1:
            settings |= {"freeze": self.freeze, "clip_norm": self.clip_norm, "engine": self.engine}
        return Outcome(privacy, schedules, settings, noisy_labels)

    def _plan(self, rows: int, schedule: Schedule) -> SgdPlan:
        return SgdPlan.calibrated(
            epsilon=self.epsilon - self.split * self.epsilon,
            delta=choose_delta(self.delta, rows),
            rows=rows,
            batch_size=schedule.batch_size,
            steps=schedule.steps,
            clip_norm=self.clip_norm,
        )

    def _trained_weights(self) -> list[tf.Variable]:
        """The weights that DP-SGD trains, once it is known that the engine can clip them."""
        require_separate_rows(self.model, self.schema, self.engine)
        frozen = set()
        if self.freeze:
            towers = [m for m in self.model.submodules if m.name == "public_tower"]
            if not towers:
                raise InputError('Freezing needs a layer named "public_tower", and the model has none.')
            frozen = {weight.ref() for weight in towers[0].weights}
        weights = [weight for weight in self.model.trainable_weights if weight.ref() not in frozen]
        if not weights:
            raise InputError("The model has no weights for DP-SGD to train.")
        ENGINES[self.engine](self.model, weights, phases.cross_entropy(self.model), self.clip_norm)
        return weights

    def _phase_key(self, key: Key, phase: str, table: Table) -> Key:
        """A seed must not give the same noise to other inputs, where it would cancel."""
        if self._seed is None:
            return key.derive(phase)
        inputs = [table.public, table.sensitive, table.require_labels(), *self.model.get_weights()]
        return key.derive(phase, digest_of(inputs))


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
