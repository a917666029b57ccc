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

from dpads.compat.keras import keras, require_keras_2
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
from dpads.methods.warm_start import carried_heads, has_same_inputs
from dpads.models import storage
from dpads.models.ads import TwoTowerMLP, TwoTowerModel, is_built_in, linear_parts
from dpads.models.inputs import input_specs
from dpads.models.logits import build, training_graph
from dpads.models.stored import LINEAR_CLASS
from dpads.neural import own_model
from dpads.neural.clipping.checks import require_separate_rows, require_unfitted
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
from dpads.runs.scorer import BATCH_ROWS, Scorer

log = logging.getLogger(__name__)


def require_trainable(model: keras.Model, needs_linear_part: bool) -> Schema | None:
    """Returns the model's own schema, if it has one."""
    require_keras_2(model)
    if needs_linear_part and not _takes_linear_part(model):
        raise InputError("Only dpads's own models, with its own loss, can have a linear part.")
    return model.schema if isinstance(model, TwoTowerModel) else None


def _takes_linear_part(model: keras.Model) -> bool:
    return is_built_in(model) and own_model.compiled_loss(model, model.schema) is None


def _keeps_towers(parent: Release, schema: Schema) -> bool:
    return parent.model.class_name != LINEAR_CLASS and has_same_inputs(parent, schema)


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
    keeps_towers = parent and _keeps_towers(parent, rows.schema)
    if parent and keeps_towers:
        model.fill_open_settings(parent.model.settings)
    if start.is_upgraded:
        model.fill_open_settings(migrations.FIRST_TOWERS)
    if keeps_towers or start.is_upgraded:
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
        model = model or TwoTowerMLP(rows.schema)
        super().__init__(model, rows.schema)
        if isinstance(model, TwoTowerModel):
            if trainer.private and not start.parent:  # A refused model keeps what it reads.
                require_untrained(is_trained(model))
            model.use_token_rules(rows.schema.token_rules)
            model.leave_unread(rows.schema.unread)
            _build(model, rows, start)
        self._graphs = watching.graphs or GraphCache(model, rows.schema, watching.workers)
        self._monitor = Monitor(model, watching.callbacks, rows.held_out, trainer.private)
        build(model, rows.schema)
        own_model.require_float32(model, not trainer.reads_sensitive)
        own_model.require_no_raw_inputs(model, rows.schema)
        own_model.warn_of_unused_parts(model)
        if trainer.private:
            require_unfitted(model)
        if not is_built_in(model):
            self._graphs.scorer(trainer.reads_sensitive).require_numbers()
        self._rows = rows
        self._start = start
        self._is_seeded = trainer.seed is not None
        self._began = began
        self._towers_are_trained = (
            _keeps_towers(start.parent.release, rows.schema) if start.parent else is_trained(model)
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
        return [head for part in linear_parts(self.model) if (head := part.read())]

    def assign(self, heads: Sequence[Head], scales: Sequence[float]) -> None:
        factors = [float(part.tower_factor) for part in self.model.linear_parts]
        if self._towers_are_trained:
            factors = list(np.multiply(factors, scales))
        self.model.assign_heads(heads, factors)

    def start_from(self, parent: Release) -> None:
        if _keeps_towers(parent, self.schema):
            mark_trained(self.model)  # First, so that no failure leaves these weights as new.
            storage.load_weights(self.model, parent.model)
            self._earlier_factors = [float(part.tower_factor) for part in linear_parts(self.model)]
        else:
            self._take_linear_part(parent)

    def shift(self, offsets: np.ndarray) -> None:
        self._graphs.bias.shift(offsets)

    def tower_logits(self, label: int) -> Logits | None:
        if not self._towers_are_trained:
            return None
        function = tf.function(partial(self.model.logits, linear=0.0))
        specs = input_specs(self.schema.widths)
        compiled = self._graphs.get("towers", partial(function.get_concrete_function, *specs))

        def logits(rows: Table) -> np.ndarray:
            inputs = ((b.public, b.sensitive) for b in rows.blocks(BATCH_ROWS))
            return np.concatenate([compiled(*map(tf.constant, own)) for own in inputs])[:, label]

        return logits

    def earlier_factor(self, label: int) -> float | None:
        return self._earlier_factors[label] if self._earlier_factors else None

    def facts(self) -> TowerFacts:
        """Defaults follow from the first weights' gradient scale, so a resume keeps that."""
        if isinstance(self.model, TwoTowerModel):
            self.model.reset_tower_factors()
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
            takes_linear_part=self._may_have(LinearStage.name) and _takes_linear_part(self.model),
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
        return state

    def state(self) -> Checkpoint:
        weights, named = storage.arrays_of(self.model)
        progress = {"losses": self._monitor.losses, "scale": self._scale}
        return Checkpoint({}, b"", weights, self._monitor.history, progress, named)

    def restore(self, saved: Checkpoint) -> None:
        storage.assign_arrays(self.model, saved.arrays[: self._weight_count], saved.named)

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
        scorer = self._graphs.scorer(sensitive)
        scorer.require_numbers()
        return scorer

    @property
    def _weight_count(self) -> int:
        parts = linear_parts(self.model)
        return len(self.model.weights) - sum(len(part.weights) for part in parts)

    @cached_property
    def _digest(self) -> str:
        """Of the model's architecture, and of what it computes."""
        phases = list(self._phases.values())
        sensitive = phases[-1].reads_sensitive if phases else True
        function = self._graphs.scorer(sensitive).function.get_concrete_function()
        own = own_model.own_digest(self.model, self.schema, function)
        return digests.architecture_digest(self.model) + digests.ops_digest(function) + own

    def _may_have(self, stage: str) -> bool:
        return not self._began or stage in self._began

    def _take_linear_part(self, parent: Release) -> None:
        """The towers stay new, and count for nothing until they are trained."""
        require_new_towers(parent, self.model)
        if not isinstance(self.model, TwoTowerModel):
            raise InputError(
                f"All that {parent.path} can pass on is linear, and only dpads's own models can "
                "have a linear part."
            )
        if parent.model.class_name != LINEAR_CLASS:
            log.warning("The features have changed. The linear part is kept; the towers are new.")
        heads = carried_heads(parent, self.schema)
        self._graphs.add_linear_parts()
        for part in linear_parts(self.model):
            mark_trained(part)
        self.model.assign_heads(heads, [0.0] * len(heads))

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
            towers = [layer for layer in self.model.submodules if layer.name == "public_tower"]
            if not towers:
                raise InputError(
                    'Freezing needs a layer named "public_tower", and the model has none.'
                )
            frozen = {weight.ref() for weight in towers[0].weights}
        weights = [weight for weight in self.model.trainable_weights if weight.ref() not in frozen]
        if not weights:
            raise InputError("The model has no weights for DP-SGD to train.")
        return weights
