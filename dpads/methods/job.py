"""Turns a method and its rows into the stages of a run: which model, which keys, what is saved."""

import json
import logging
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from dpads.data.labels import downsampled_head
from dpads.data.late import is_mature
from dpads.errors import InputError
from dpads.linear.journal import open_journal
from dpads.linear.model import LinearModel
from dpads.methods.label_sources import require_mature_rows, require_protected_rows
from dpads.methods.learner import Learner, Watching
from dpads.methods.linear_stages import LinearStages
from dpads.methods.plan import (
    DelaysStage,
    LabelStage,
    LinearStage,
    Method,
    Plan,
    PublicFacts,
    SumsStage,
)
from dpads.methods.rows import TrainingData
from dpads.methods.statement import semi_sensitive_statement
from dpads.methods.teachable import warn_unless_teachable
from dpads.methods.warm_start import (
    keeps_towers,
    require_continuable,
    with_dropped_columns,
)
from dpads.metrics import warn_unless_informative
from dpads.models import model_name, model_title
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import Statement
from dpads.runs import migrations
from dpads.runs.charge import marked
from dpads.runs.checkpoint import Checkpoint, seed_check
from dpads.runs.identity import identity_text, stored_dict
from dpads.runs.parent import unit_sample
from dpads.runs.provenance import mark_trained, require_untrained
from dpads.runs.released.ad_model import Run, linear_model_of
from dpads.runs.run import Job, SimpleStage, Start
from dpads.runs.seen_ids import SeenIds

log = logging.getLogger(__name__)

# Part of a seeded key. Raise it when the linear fit's sums change, so that one seed never adds the
# same noise to other sums.
LINEAR_ALGORITHM = 7
_JOURNAL = "sums.journal"


def central_job(
    trainer: Method,
    rows: TrainingData,
    start: Start,
    allowance: Allowance | None = None,
    watching: Watching | None = None,
    learner: Learner | None = None,
) -> Job[Run]:
    """Builds the model and plans all stages, so that bad settings are refused at no cost.

    Args:
        learner: by default the one that the trainer's model and the earlier run call for.
    """
    watching = watching or Watching()
    if start.saved and "scale" not in start.saved.progress:
        raise InputError("This run is federated, or a tuning. Resume it with its own command.")
    if start.parent:
        _require_parent(start, rows)
    learner = learner or _learner(trainer, rows, start, watching)
    if start.parent:
        learner.start_from(start.parent.release)
        _shift_for_downsampling(learner, rows, sign=-1)  # A release predicts a whole log's rate.
    elif trainer.private:
        require_untrained(learner.is_trained)
    if trainer.private:
        require_protected_rows(rows.train, rows.schema)
    knows_delays = start.parent and start.parent.release.settings.get("arrivals")
    if rows.as_of is not None and not (knows_delays and trainer.reads_sensitive):
        require_mature_rows(rows.train, rows.schema, rows.as_of)
    facts = _public_facts(trainer, rows, start, learner)
    plan = trainer.plan(facts, allowance)
    first_stages = migrations.first_stages(start.saved.progress if start.saved else start.kept)
    if first_stages and facts.towers:
        plan = plan.as_begun(first_stages, facts)
        log.warning("An earlier dpads began this run. Its schedule goes before today's settings.")
    learner.prepare(plan)
    has_linear_part = bool(learner.heads) or plan.has(LinearStage)
    title = model_title(model_name(type(learner.model).__name__), has_linear_part)
    log.info(f"The model is {title}.")

    statement = Statement.not_private()
    if trainer.private or plan.outside:
        is_seeded, has_labels = trainer.seed is not None, plan.has(LabelStage)
        statement = semi_sensitive_statement(plan.ledger, rows, plan.sgd, is_seeded, has_labels)
        statement = marked(statement, start.budget, rows.period)
    if start.parent:
        statement = start.parent.carry(statement)
        statement = with_dropped_columns(statement, start.parent.release, rows.schema)
    progress = _Progress(trainer, rows, start, plan, learner, watching)
    return Job(
        statement,
        progress.stages(),
        start.saved.progress["steps"] if start.saved else 0,
        progress.release,
        is_share=allowance is not None,
        user_column=rows.user_column,
        schema=rows.schema,
        training=partial(learner.training, start.saved),
        paying=progress.paying,
    )


def _learner(trainer: Method, rows: TrainingData, start: Start, watching: Watching) -> Learner:
    """A resumed run goes on with the kind of model that it began with."""
    model = trainer.model
    parent = start.parent and start.parent.release
    stages = json.loads(start.saved.identity["settings"])["stages"] if start.saved else ()
    began = [name for name in stages if name != DelaysStage.name]
    parent_has_towers = parent and parent.model.class_name != LINEAR_CLASS
    if (parent and keeps_towers(parent, rows.schema)) or (start.saved and start.saved.arrays):
        if isinstance(model, LinearModel):
            raise InputError("The run to go on from has towers, which a linear model would lose.")
        is_linear = False
    elif isinstance(model, LinearModel) or trainer.wide_share == 1:
        is_linear = True
    elif parent_has_towers:
        is_linear = False
    elif began == [LinearStage.name]:
        is_linear = not trainer.wants_towers
    else:
        is_linear = model is None and not (began or trainer.wants_towers)
    if not is_linear:
        from dpads.methods.towers import Towers

        return Towers(trainer, rows, start, watching, began)
    if watching.callbacks:
        raise InputError("Keras callbacks watch the towers' epochs, and a linear model has none.")
    if not isinstance(model, LinearModel):
        model = linear_model_of(parent) if parent else LinearModel(rows.schema)
    model.schema = rows.schema  # Its token rules are the data's, the parent's or the checkpoint's.
    return Learner(model, rows.schema)


def _require_parent(start: Start, rows: TrainingData) -> None:
    parent: Any = start.parent
    require_continuable(parent.release, rows.schema)
    users = parent.release.settings.get("user_column")
    if users and rows.user_column and users != rows.user_column:
        raise InputError(
            f"The users of {parent.release.path} are by {users}, not {rows.user_column}."
        )
    if parent.relation == "disjoint":
        parent.require_relation([*rows.source_digests, rows.train.digest()])
        parent.require_other_units(rows.unit_fingerprints())


def _public_facts(
    trainer: Method, rows: TrainingData, start: Start, learner: Learner
) -> PublicFacts:
    towers = learner.facts()
    facts = PublicFacts(
        rows.schema,
        rows=len(rows.train) if trainer.private else rows.labelled,
        units=rows.units,
        most_rows=rows.most_rows,
        masked_rate=rows.masked_rate,
        has_private_weights=rows.train.weights is not None and not rows.weights_are_public,
        is_warm=start.parent is not None,
        is_new=not (start.parent or learner.is_trained),
        delta=start.budget.delta if start.budget else None,
        towers=towers,
        user_sizes=rows.user_sizes if towers else None,
        has_young_rows=rows.as_of is not None
        and not is_mature(np.asarray(rows.train.times), rows.schema, rows.as_of).all(),
        consenting_rows=len(rows.consenting.train) if trainer.private and rows.consenting else 0,
    )
    is_linear = isinstance(learner.model, LinearModel)
    return replace(facts, crosses=learner.model.crosses) if is_linear else facts


def _shift_for_downsampling(learner: Learner, rows: TrainingData, sign: int) -> None:
    """With the sign 1, it turns the logits of the training rows into those of the whole log."""
    offset = math.log(rows.options.negative_rate or 1)
    if offset:
        learner.shift(sign * offset * downsampled_head(rows.schema))


class _Progress:
    """Runs a plan's stages on the learner, each with a key of its own."""

    def __init__(
        self,
        trainer: Method,
        rows: TrainingData,
        start: Start,
        plan: Plan,
        learner: Learner,
        watching: Watching,
    ) -> None:
        self._trainer = trainer
        self._rows = rows
        self._start = start
        self._plan = plan
        self._learner = learner
        self._workers = watching.workers
        self._looks_at_labels = watching.warns
        reads_times = rows.unit.periods or rows.schema.late_labels or plan.has(SumsStage)
        self._times_digest = rows.times_digest if reads_times else ""
        self._identity = self._identify(bool(watching.callbacks))
        self._secret = start.key
        self._kept = dict(start.saved.progress) if start.saved else dict(start.kept)
        self._kept["unit"] = rows.options.unit_record()
        earlier = start.parent.release.settings if start.parent else {}
        if trainer.seed is not None and not start.saved:
            rules = (repr(earlier[name]) for name in ("arrivals", "offsets") if name in earlier)
            self._secret = Key.new(trainer.seed).derive(*learner.first_state(), *rules)
            self._kept["seed inputs"] = self._seed_inputs()
        self._keys = self._stage_keys()
        self._linear = LinearStages(rows, plan, learner, earlier, self._kept, start.verbose)

    def stages(self) -> list[SimpleStage]:
        stages = []
        before = 0
        for stage in self._plan.stages:
            length = 1 if isinstance(stage, SumsStage) else stage.schedule.steps
            checkpoint = partial(self._checkpoint, stage.name, before, length)
            stages.append(SimpleStage(stage.name, length, partial(self._steps, stage), checkpoint))
            before += length
        return stages

    def _steps(self, stage: Any, done: int) -> Generator[None, None, None]:
        key = self._keys[stage.name]
        if isinstance(stage, SumsStage):
            key = key.derive(self._times_digest)  # Other times give other sums.
            path = self._start.scratch and self._start.scratch / _JOURNAL
            name = key.derive("journal", LINEAR_ALGORITHM).secret.hex()
            # BLAS's own threads would only spin beside those that sum the shards.
            with open_journal(path, name) as journal, threadpool_limits(1, "blas"):
                self._linear.run(stage, key, journal)
            if self._workers:  # Other processors may round differently, and choose other crosses.
                self._learner.restore(self._workers.chiefs_checkpoint(self._learner.state()))
            yield
            if path:  # The stage's checkpoint has been saved.
                path.unlink()
        else:
            channels = self._linear.channels()
            yield from self._learner.steps(stage.name, key, done, self._start.saved, channels)

    @contextmanager
    def paying(self) -> Iterator[None]:
        """A new model that its budget refuses stays untrained, and can be used again."""
        with self._workers.following_chief() if self._workers else nullcontext():
            yield
        self._learner.begin()
        if self._looks_at_labels:
            warn_unless_teachable(self._rows)

    def release(self, statement: Statement) -> Run:
        """Corrects for downsampling, and evaluates."""
        rows = self._rows
        learner = self._learner
        schema = rows.schema
        if self._linear.consenting_ids is not None:
            unread = tuple(name for name in schema.unread if name != rows.user_column)
            schema = learner.schema = learner.model.schema = replace(schema, unread=unread)
        last = self._plan.stages[-1].name
        scorer = learner.finish(sensitive=last != "label-dp")
        metrics = None
        # A holdout is as downsampled as its log. Other evaluation data is taken to be whole.
        if rows.held_out and rows.options.holdout is not None:
            metrics = scorer.evaluate(rows.held_out, rows.workers)
        _shift_for_downsampling(learner, rows, sign=1)
        if rows.held_out and rows.options.holdout is None:
            metrics = scorer.evaluate(rows.held_out, rows.workers)
        warn_unless_informative(metrics)
        if self._trainer.model not in (None, learner.model):  # A Keras model with a share of 1.
            from dpads.models.beside import take_linear_model

            take_linear_model(self._trainer.model, learner.model)
            mark_trained(self._trainer.model)

        settings = {
            "method": self._trainer.method,
            "rows": len(rows.train),
            "reads_sensitive": scorer.sensitive,
            **stored_dict(rows.options),
            **rows.unit.settings(),
            **self._plan.settings(),
            **self._linear.settings(),
        }
        run = Run(learner.model, schema, statement, settings, metrics, list(learner.history))
        if "label-dp" in self._keys:
            run.noisy_labels = learner.phase("label-dp").noisy_labels(self._keys["label-dp"])
        run.rows_used = rows.labelled
        inherited = self._start.parent.inherited_digests() if self._start.parent else ()
        run._data_digests = (
            *rows.source_digests,
            *unit_sample(rows.unit_fingerprints()),
            *inherited,
        )
        seen = SeenIds.of(rows.train, rows.schema, rows.workers)
        run._seen_ids = seen.after(self._start.parent.seen_ids) if self._start.parent else seen
        return run

    def _checkpoint(self, name: str, before: int, length: int, done: int) -> Checkpoint:
        state = self._learner.state()
        within = self._learner.phase(name).state() if 0 < done < length else []
        return replace(
            state,
            identity=self._identity,
            secret=self._secret.secret,
            arrays=[*state.arrays, *within],
            progress={**self._kept, **state.progress, "steps": before + done},
        )

    @cached_property
    def _data_digest(self) -> str:
        """A run that began under version 1 has a digest of the rows in one piece."""
        return self._rows.train.digest() if self._start.is_upgraded else self._rows.digest

    def _identify(self, is_watched: bool) -> dict[str, str]:
        """What a resumed run shares with its first start, and a worker with the others."""
        start = self._start
        rows = self._rows
        if not (start.folder or self._workers):
            return {}
        parent = start.parent and (start.parent.release.id, start.parent.relation)
        identity = {
            "schema": identity_text(rows.schema),
            "data": self._data_digest,
            "first weights": repr(parent),
            "seed": seed_check(self._trainer.seed),
            "number of workers": str(self._workers.size if self._workers else 1),
            "callbacks": repr(is_watched),
            "holdout, users or downsampling": json.dumps(stored_dict(rows.options), sort_keys=True),
            "users": rows.users.digest() if start.is_upgraded and rows.users else "",
            "times": self._times_digest,
            "settings": json.dumps(self._plan.identity(), sort_keys=True),
            **self._learner.identity(),
        }
        if self._workers:
            self._workers.require_agreement(identity)
        if start.saved:
            start.saved.require_same(identity, start.folder.path if start.folder else "the run")
        return identity

    def _seed_inputs(self) -> list[str]:
        """The model, and each stage's settings."""
        inputs = [self._learner.identity()["model"]]
        for stage in self._plan.stages:
            if isinstance(stage, SumsStage):
                own = LINEAR_ALGORITHM, stage, LinearStage(0).settings, self._rows.schema
                text = identity_text((*own, self._rows.masked_rate, self._rows.unit))
                # The times decide the head, and so the towers' sums too.
                inputs.append(text + self._times_digest + "forward" * self._plan.blends_forward)
            else:
                inexact = self._rows.schema.inexact_labels
                sources = identity_text(inexact) + self._times_digest if inexact else ""
                inputs.append(self._learner.phase(stage.name).settings() + sources)
        return inputs

    def _stage_keys(self) -> dict[str, Key]:
        """Under a seed, a stage's key depends on all that its sums do.

        The same noise on two different sums would cancel when one is taken from the other.
        """
        stages = self._plan.stages
        if self._trainer.seed is None:
            return {stage.name: self._secret.derive(stage.name) for stage in stages}
        model, *settings = self._kept["seed inputs"]
        key = self._secret.derive(model, self._workers.size if self._workers else 1)
        keys = {}
        for stage, own in zip(stages, settings, strict=True):
            is_sums = isinstance(stage, SumsStage)
            data = self._data_digest if is_sums else self._learner.phase(stage.name).table.digest()
            key = key.derive("inputs", data, own)
            keys[stage.name] = key.derive(stage.name)
            if is_sums:  # A checkpoint's seed inputs may be those of an earlier algorithm.
                keys[stage.name] = keys[stage.name].derive(LINEAR_ALGORITHM)
        return keys
