"""A Keras model in training: how it is built, checked, stepped and saved. It needs TensorFlow."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import (
    keras,
    layers_of,
    require_model,
    trainable_weights,
    weights_of,
)
from dpads.data.ads.schema_difference import schema_difference
from dpads.data.late import is_mature
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.linear.by_row import Logits
from dpads.linear.channel import Channel, arrivals_by_row
from dpads.linear.model import Head
from dpads.methods.learner import Learner, Watching
from dpads.methods.plan import (
    DelaysStage,
    ForwardBlendStage,
    LabelStage,
    LinearStage,
    Method,
    Plan,
    SgdStage,
    TowerFacts,
    TowerStage,
)
from dpads.methods.rows import TrainingData
from dpads.methods.warm_start import carried_heads, keeps_towers
from dpads.models import linear_parts, storage
from dpads.models.ads import TwoTowerMLP, TwoTowerModel, is_built_in
from dpads.models.beside import (
    assign_heads,
    parts_beside,
    reset_tower_factors,
    tower_factors,
    tower_weights,
)
from dpads.models.logits import build, tower_logits, training_graph
from dpads.models.own_inputs import with_inputs_of
from dpads.models.reading import Reading
from dpads.models.stored import LINEAR_CLASS, heads_of
from dpads.neural import input_checks, own_model
from dpads.neural.clipping.checks import require_separate_rows
from dpads.neural.clipping.rules import rule_of
from dpads.neural.clipping.rules.recurrent import RecurrentRule
from dpads.neural.graph_cache import GraphCache
from dpads.neural.monitor import Monitor
from dpads.neural.phases.base import Phase
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.neural.phases.label_dp import LabelDpPhase
from dpads.neural.phases.plain import PlainPhase
from dpads.neural.user_weights import rows_for_labels
from dpads.privacy.randomness import Key
from dpads.runs import digests, migrations
from dpads.runs.checkpoint import Checkpoint
from dpads.runs.folder import Release
from dpads.runs.provenance import (
    count_training,
    is_trained,
    mark_trained,
    require_untrained,
    seed_keras,
)
from dpads.runs.released.ad_model import require_new_towers
from dpads.runs.run import Start
from dpads.runs.scorer import Scorer, logits_by_block

log = logging.getLogger(__name__)


def trainable_schema(
    model: keras.Model, schema: Schema | None, seed: int | None, needs_linear_part: bool
) -> Schema | None:
    """The model's own schema, or else the given one with the inputs that the model asks for."""
    require_model(model)
    if isinstance(model, TwoTowerModel):
        schema = model.schema
    elif schema:
        seed_keras(seed)  # A subclassed model makes its weights now.
        schema = with_inputs_of(model, schema)
    if schema and needs_linear_part and own_model.compiled_loss(model, schema):
        raise InputError("A linear part needs dpads's own loss. Leave the model uncompiled.")
    return schema


def _with_schema(model: keras.Model, schema: Schema) -> keras.Model:
    """A built-in model of the same kind and size, made anew if it has other columns."""
    if not (is_built_in(model) and schema_difference(model.schema, schema)):
        return model
    names = {column.name for column in schema.features}
    ids = {name: own for name, own in model.frequent_ids.items() if name in names}
    changed = {"schema": schema, "frequent_ids": ids, "edges": None}
    return type(model)(**{**model.get_config(), **changed})


def _build(model: TwoTowerModel, rows: TrainingData, start: Start) -> None:
    """What the model leaves open is as in the towers that it goes on from, or suits the rows."""
    parent = start.parent and start.parent.release
    goes_on = parent and keeps_towers(parent, rows.schema)
    if parent and goes_on:
        model.fill_open_settings(parent.model.settings)
    if start.is_upgraded:
        model.fill_open_settings(migrations.FIRST_TOWERS)
    if goes_on or start.is_upgraded:
        model.build_for(len(rows.train))
    else:
        model.adapt(rows.train)


class Towers(Learner):
    """Builds the trainer's model, the earlier run's, or else the default MLP.

    Args:
        began: the names of a resumed run's stages, which it keeps.
    """

    def __init__(
        self,
        trainer: Method,
        rows: TrainingData,
        start: Start,
        watching: Watching,
        began: Sequence[str] | None = None,
    ) -> None:
        seed_keras(trainer.seed)
        stored = start.parent.release.model if start.parent else None
        has_stored_towers = stored is not None and stored.class_name != LINEAR_CLASS
        model = trainer.model
        if model is None and stored and has_stored_towers:
            model = _with_schema(storage.load_architecture(stored), rows.schema)
        if model is None:
            model = TwoTowerMLP(rows.schema)
        super().__init__(model, rows.schema)
        if isinstance(model, TwoTowerModel):
            if trainer.private and not start.parent:  # A refused model keeps what it reads.
                require_untrained(is_trained(model))
            model.use_token_rules(rows.schema.token_rules)
            model.leave_unread(rows.schema.unread)
            _build(model, rows, start)
        self._graphs = watching.graphs or GraphCache(model, rows.schema, watching.workers)
        self._monitor = Monitor(model, watching.callbacks, rows.held_out, trainer.private)
        if start.parent and stored and keeps_towers(start.parent.release, rows.schema):
            storage.load_vocabularies(model, stored)
        build(model, rows.schema)
        own_model.require_float32(model, not trainer.reads_sensitive)
        own_model.warn_of_unused_parts(model)
        if not is_built_in(model):
            self._require_usable_inputs(trainer)
        self._rows = rows
        self._start = start
        self._reads_sensitive = trainer.reads_sensitive
        self._is_seeded = trainer.seed is not None
        self._began = began
        self._towers_are_trained = (
            keeps_towers(start.parent.release, rows.schema) if start.parent else is_trained(model)
        )
        self._earlier_factors: list[float] = []
        self._first_step = 1  # Of the towers, if the sums of a linear part come before.
        self._phases: dict[str, Phase] = {}

    @property
    def is_trained(self) -> bool:
        return is_trained(self.model)

    @property
    def history(self) -> Sequence[dict[str, Any]]:
        return self._monitor.history

    @property
    def heads(self) -> Sequence[Head]:
        return heads_of(self.model)

    def assign(self, heads: Sequence[Head], scales: Sequence[float]) -> None:
        factors = tower_factors(self.model)
        if self._towers_are_trained:
            factors = list(np.multiply(factors, scales))
        assign_heads(self.model, self.schema, heads, factors)

    def start_from(self, parent: Release) -> None:
        if keeps_towers(parent, self.schema):
            mark_trained(self.model)  # First, so that no failure leaves these weights as new.
            storage.load_weights(self.model, parent.model, self.schema)
            self._earlier_factors = tower_factors(self.model)
            if not is_built_in(self.model):  # It may have got a vocabulary or a linear part.
                self._graphs.forget()
        else:
            self._take_linear_part(parent)

    def shift(self, offsets: np.ndarray) -> None:
        self._graphs.bias.shift(offsets)

    def tower_logits(self, label: int) -> Logits | None:
        if not self._towers_are_trained:
            return None
        function = self._graphs.get("towers", partial(tower_logits, self.model, self.schema))
        return partial(logits_by_block, function, label)

    def earlier_factor(self, label: int) -> float | None:
        return self._earlier_factors[label] if self._earlier_factors else None

    def facts(self) -> TowerFacts:
        """Defaults follow from the first weights' gradient scale, so a resume keeps that."""
        reset_tower_factors(self.model)
        saved = self._start.saved
        self._scale = saved.progress["scale"] if saved else self._graphs.gradient_scale()
        if not (saved or self._graphs.workers.alone):
            # Other rows would have given tables of other sizes.
            self._graphs.workers.require_agreement({"data": self._rows.train.digest()})
            first = self._graphs.workers.chiefs_checkpoint(self.state())
            self.restore(first)
            self._scale = first.progress["scale"]
        # Towers that were trained alone hold what a linear part would, so it must build on them.
        can_stand_back = bool(self.heads) or not self._towers_are_trained
        may_blend_forward = can_stand_back and self._may_have(ForwardBlendStage.name)
        return TowerFacts(
            self._scale,
            takes_linear_part=self._may_have(LinearStage.name) and not self._graphs.compiled_loss,
            has_bias=is_built_in(self.model) or self._graphs.bias.exists,
            has_own_loss=self._graphs.compiled_loss is not None,
            latest_share=float(self._rows.is_latest().mean()) if may_blend_forward else 0.0,
        )

    def prepare(self, plan: Plan) -> None:
        if plan.has(LinearStage):
            self._graphs.add_linear_parts()
        self._first_step += plan.has(DelaysStage)
        if (self._rows.options.negative_rate or 1) < 1:
            self._graphs.bias.require()
        if self.schema.inexact_labels and self._graphs.compiled_loss:
            raise InputError("A label that is late or randomized needs dpads's own loss.")
        is_new = not (self._start.parent or self.is_trained or plan.has(LinearStage))
        table = self._rows.without_latest() if plan.blends_forward else self._rows.train
        for stage in plan.stages:
            if isinstance(stage, TowerStage):
                starts_untrained = is_new and not self._phases
                self._phases[stage.name] = self._phase(stage, table, starts_untrained)
        if self.schema.raw_inputs:
            self._require_readable_rows()

    def phase(self, name: str) -> Phase:
        return self._phases[name]

    def steps(
        self,
        name: str,
        key: Key,
        done: int,
        saved: Checkpoint | None,
        channels: Sequence[Channel | None],
    ) -> Iterator[None]:
        phase = self._phases[name]
        if phase.table.delays is not None:
            phase.table = replace(phase.table, arrived=arrivals_by_row(channels, phase.table.times))
        state = saved.arrays[self._weight_count :] if saved and done else []
        scorer = self._graphs.scorer(phase.reads_sensitive)
        with closing(phase.steps(key, done, state)) as losses:
            yield from self._monitor.watch(phase, losses, scorer, done)
        self._towers_are_trained = True

    def identity(self) -> dict[str, str]:
        sgd = self._phases.get(SgdStage.name)
        trained = [sgd.trained] if isinstance(sgd, DpSgdPhase) else []
        return {"model": self._digest, "trained weights": json.dumps(trained)}

    def first_state(self) -> list[str]:
        """The first weights, whether they are an earlier run's, and a user's model's code."""
        state = [digests.model_digest(self.model)]
        if self._start.parent:
            state.append("warm start")
        if not is_built_in(self.model):
            state.append(digests.graph_digest(training_graph(self.model, self.schema)))
            state += own_model.constraint_digests(self.model)
        if RecurrentRule in map(rule_of, layers_of(self.model)):  # It draws its own dropout.
            state.append("recurrent rule")
        return state

    def state(self) -> Checkpoint:
        weights, named = storage.arrays_of(self.model)
        progress = {"losses": self._monitor.losses, "scale": self._scale}
        return Checkpoint({}, b"", weights, self._monitor.history, progress, named)

    def restore(self, saved: Checkpoint) -> None:
        storage.assign_arrays(
            self.model, self.schema, saved.arrays[: self._weight_count], saved.named
        )

    @contextmanager
    def training(self, saved: Checkpoint | None) -> Iterator[None]:
        if saved:
            self._require_repeatable_steps()
            self._monitor.history = saved.history
            self._monitor.losses = saved.progress["losses"]
        with self._monitor.training([phase.schedule for phase in self._phases.values()]):
            if saved:  # Only now: a callback must not see rows that are owed noise.
                mark_trained(self.model, self.is_trained or saved.progress["steps"] > 0)
                self.restore(saved)
                self._towers_are_trained |= saved.progress["steps"] > self._first_step
            yield

    def begin(self) -> None:
        count_training(self.model)

    def finish(self, sensitive: bool) -> Scorer:
        if is_built_in(self.model):
            self.model.erase_unread()
        if parts_beside(self.model):
            log.warning(
                "Your model has learned what a linear part beside it leaves unexplained, so it "
                "predicts nothing by itself. Use run.predict or run.export, or pass wide_share=0."
            )
        scorer = self._graphs.scorer(sensitive)
        scorer.require_numbers()
        return scorer

    @property
    def _weight_count(self) -> int:
        return len(tower_weights(self.model))

    @cached_property
    def _digest(self) -> str:
        """Of the model's architecture, and of what it computes."""
        phases = list(self._phases.values())
        sensitive = phases[-1].reads_sensitive if phases else True
        function = self._graphs.scorer(sensitive).function.get_concrete_function()
        own = own_model.own_digest(self.model, self.schema, function)
        return digests.architecture_digest(self.model) + digests.ops_digest(function) + own

    def _require_usable_inputs(self, trainer: Method) -> None:
        reading = Reading.of(self.model, self.schema)
        input_checks.require_right_forms(reading, self.schema)
        if trainer.private:
            input_checks.require_unfitted(self.model, reading, self.schema)
        self._graphs.scorer(trainer.reads_sensitive).require_numbers()

    def _require_readable_rows(self) -> None:
        """Last of all checks: a model that keeps what it is called on must not see a row."""
        reading = Reading.of(self.model, self.schema)
        scorer = self._graphs.scorer(self._reads_sensitive)
        for table in filter(None, (self._rows.train, self._rows.held_out)):
            input_checks.require_readable_rows(reading, scorer, table)

    def _may_have(self, stage: str) -> bool:
        return not self._began or stage in self._began

    def _take_linear_part(self, parent: Release) -> None:
        """The towers stay new, and count for nothing until they are trained."""
        require_new_towers(parent, self.model)
        if self._graphs.compiled_loss:
            raise InputError(
                f"All that {parent.path} can pass on is linear, and a linear part needs dpads's "
                "own loss. Leave the model uncompiled."
            )
        if parent.model.class_name != LINEAR_CLASS:
            log.warning("The features have changed. The linear part is kept; the towers are new.")
        heads = carried_heads(parent, self.schema)
        self._graphs.add_linear_parts()
        for part in linear_parts(self.model):
            mark_trained(part)
        assign_heads(self.model, self.schema, heads, [0.0] * len(heads))

    def _require_repeatable_steps(self) -> None:
        noised = (phase for phase in self._phases.values() if phase.adds_noise_to_sums)
        is_seen_twice = self._monitor.watched or self._is_seeded
        if is_seen_twice and any(phase.draws_at_random() for phase in noised):
            raise InputError(
                "A model with dropout or other random layers cannot resume under callbacks or "
                "a seed: its steps could be seen twice, with one noise on two sums."
            )

    def _phase(self, stage: TowerStage, table: Table, starts_untrained: bool) -> Phase:
        rows = self._rows
        phase: Phase
        if isinstance(stage, LabelStage):
            weights = table.weights if rows.weights_are_public else None
            if rows.as_of is not None:  # Randomized response leaves no budget for the delays.
                is_final = is_mature(np.asarray(table.times), rows.schema, rows.as_of)
                weights = is_final * (np.float32(1) if weights is None else weights)
            if rows.users and rows.user_sizes is not None:
                table, weights = rows_for_labels(table, weights, rows.users, rows.lottery)
            phase = LabelDpPhase(
                self._graphs, table, stage.plan, stage.schedule, weights, stage.laplace
            )
        elif isinstance(stage, SgdStage):
            phase = DpSgdPhase(
                self._graphs,
                self._clipped_weights(stage),
                table,
                stage.plan,
                stage.schedule,
                stage.engine,
                self._monitor.flush_every(stage.schedule),
                rows.users,
                lazy_noise=stage.lazy_noise,
            )
        else:
            if stage.consenting:
                table = table.select(table.consents & table.is_labelled())
            elif rows.masked_rate or table is not rows.train:
                table = table.select(table.is_labelled())
            phase = PlainPhase(self._graphs, table, stage.schedule)
        phase.starts_untrained = starts_untrained
        return phase

    def _clipped_weights(self, stage: SgdStage) -> list[tf.Variable]:
        """The weights that DP-SGD trains, once it is known that clipping bounds a row."""
        require_separate_rows(self.model, self.schema, stage.engine)
        frozen = set()
        if stage.freezes:
            towers = [layer for layer in layers_of(self.model) if layer.name == "public_tower"]
            if not towers:
                raise InputError(
                    'Freezing needs a layer named "public_tower", and the model has none.'
                )
            frozen = {weight.ref() for weight in weights_of(towers[0])}
        weights = [weight for weight in trainable_weights(self.model) if weight.ref() not in frozen]
        if not weights:
            raise InputError("The model has no weights for DP-SGD to train.")
        return weights
