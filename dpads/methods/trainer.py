"""What all training methods share: their model, their budget, and `fit`."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from os import PathLike
from typing import Any, ClassVar, Never

from dpads.cluster import ClusterSource, open_workers
from dpads.data.formats.tf_dataset import is_dataset, read_dataset
from dpads.data.late import Moment
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources
from dpads.errors import InputError, needing_tensorflow, refuse_keywords, require_positive
from dpads.linear.model import LinearModel
from dpads.methods.job import central_job
from dpads.methods.learner import Watching
from dpads.methods.plan import Plan, PublicFacts
from dpads.methods.rows import DataOptions, RowWeights, TrainingData
from dpads.methods.unit_choice import settled
from dpads.methods.warm_start import keeps_towers, with_inputs_after
from dpads.neural.schedule import Optimization
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.guarantee import choose_delta, require_delta
from dpads.privacy.accounting.loss import PrivacyLoss
from dpads.privacy.randomness import Key
from dpads.runs import migrations
from dpads.runs.budget import BudgetSource
from dpads.runs.checkpoint import OpenRun
from dpads.runs.folder import Release
from dpads.runs.parent import ParentSource
from dpads.runs.released.ad_model import Run
from dpads.runs.run import Job, RunOptions, Start, run
from dpads.runs.token_rules import following_inputs

log = logging.getLogger(__name__)


class Trainer:
    """Trains an ad model in place. A subclass says how to plan; nothing changes it afterwards.

    Args:
        model: a `LinearModel` or a Keras model. None stands for that of `dpads train`: the earlier
            run's, or else a linear one, unless towers are wanted.
        wants_towers: the method or its settings need a Keras model.
    """

    method: ClassVar[str]
    private: ClassVar[bool] = True
    keeps_features: ClassVar[bool] = False  # See `DataOptions`.

    def __init__(
        self,
        model: Any,
        schema: Schema | None,
        seed: int | None,
        epsilon: float | None = None,
        delta: float | None = None,
        wants_towers: bool = False,
        reads_sensitive: bool = True,
        wide_share: float | None = None,
    ) -> None:
        Key.new(seed)  # Refuses a bad seed now, before any data is read.
        own = None
        if isinstance(model, LinearModel):
            own = model.schema
            if wants_towers:
                raise InputError(
                    f"{self.method} with these settings trains towers, and a linear model has "
                    "none. Choose another model, such as mlp, or leave out the towers' settings."
                )
        elif model is not None:
            from dpads.methods.towers import trainable_schema

            own = trainable_schema(model, schema, seed, needs_linear_part=bool(wide_share))
        chosen = own or schema
        if chosen is None:
            raise InputError("Your own Keras model needs schema=, to say what its inputs hold.")
        if schema not in (None, chosen):
            raise InputError("The model was made for another schema.")
        if epsilon is not None:
            require_positive("epsilon", epsilon)
        if delta is not None:
            require_delta(delta)
        self.model = model
        self.schema = chosen
        self.seed = seed
        self.epsilon = epsilon and float(epsilon)
        self.delta = delta
        self.wants_towers = wants_towers
        self.reads_sensitive = reads_sensitive
        self.wide_share = wide_share

    def plan(self, facts: PublicFacts, allowance: Allowance | None = None) -> Plan:
        """The plan that spends this trainer's epsilon, or else the one that fills `allowance`."""
        if not allowance and (randomized := self.plan_for_randomized(facts)):
            return randomized
        if not (allowance or self.epsilon):
            raise InputError(
                "The labels are randomized already, but the sensitive columns, private weights or "
                "a holdout by user need an epsilon of their own, such as --epsilon 4. With "
                "--method rr, only the public columns are read."
            )
        delta = 0.0
        if self.reads_sensitive:  # Randomized response alone needs no delta.
            delta = choose_delta(self.delta or (allowance or facts).delta, facts.units)

        def with_loss(epsilon: float) -> tuple[Plan, PrivacyLoss]:
            plan = self.plan_at(facts, epsilon, delta, is_share=True)
            return plan, plan.loss

        if allowance:
            plan = allowance.fill(with_loss)[1]
        else:
            plan = self.plan_at(facts, self.epsilon or 0, delta, is_share=False)
        if "split_reason" in plan.choices:
            log.info(f"Split {plan.choices['split']:g}: {plan.choices['split_reason']}.")
        return plan

    def plan_for_randomized(self, facts: PublicFacts) -> Plan | None:
        """A plan without noise, if the labels' own is within epsilon and nothing else needs any."""
        reads = (c for c in facts.schema.sensitive if c.name not in facts.schema.unread)
        outside = facts.outside_noise(facts.most_rows)
        if any(reads) or not outside or outside.epsilon > (self.epsilon or math.inf):
            return None
        return replace(self.plan_without_noise(facts), outside=outside)

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        raise NotImplementedError

    def plan_at(self, facts: PublicFacts, epsilon: float, delta: float, is_share: bool) -> Plan:
        """With `is_share`, the run is one of several within a total."""
        raise NotImplementedError

    @needing_tensorflow()
    def fit(
        self,
        data: Data,
        validation_data: Data | None = None,
        callbacks: Sequence[Any] | None = None,
        holdout: str | float | None = None,
        verbose: bool = True,
        *,
        unit: str | None = None,
        period: str | None = None,
        user_column: str | None = None,
        max_rows_per_user: int | None = None,
        negative_rate: float | None = None,
        as_of: Moment | None = None,
        init_from: ParentSource | None = None,
        init_data: str = "same",
        out: str | PathLike[str] | OpenRun | None = None,
        resume: bool = False,
        checkpoint_seconds: float | None = None,
        strategy: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        max_weight: float | None = None,
        budget: BudgetSource | None = None,
        cluster: ClusterSource = None,
        **unknown: Never,
    ) -> Run:
        """Trains on a file, several files, a folder, a store, a DataFrame or a `tf.data.Dataset`.

        Args:
            validation_data: rows for `run.metrics`, and for the callbacks after each epoch.
            callbacks: Keras's, which may watch the towers' training but not steer it.
            holdout: take those rows from `data` instead: 0.1, "time:0.1" or "user:0.1".
            verbose: show a progress bar on standard error.
            unit: "user" or "row". By default it is that of the checkpoint, the budget or the
                earlier run; and else, for a private run, the user if the schema declares one.
            period: protect one user's rows within one period: "7d", "12h" or "7d@2024-01-07".
            user_column: tells the users apart; by default the schema's `user` column.
            max_rows_per_user: keep at most this many rows of each; by default all.
            negative_rate: the share of negatives that `data` kept. Predictions are corrected.
            as_of: a late label's conversions are known until then; by default the last row's time.
            init_from: a `Run`, or its folder, to start from. The statement carries its cost.
            init_data: "same" if that run's data may overlap with `data`, "public" if it is public,
                or "disjoint" if it and its ancestors' share no row (or user) with `data`.
            out: a run folder, which gets checkpoints on the way and the release at the end.
            resume: go on from the last checkpoint in `out`.
            checkpoint_seconds: between checkpoints; by default 30, or more if saving is slow.
            strategy: a `MultiWorkerMirroredStrategy`. Only its chief writes to `out`.
            sample_weight: a weight for each row of `data`. It is protected like the label.
            class_weight: the weights of the labels 0 and 1.
            max_weight: a larger sample weight counts as this, and noise grows with it. By
                default it is 10, and a larger weight is refused.
            budget: a `Budget`, or its file, to charge the run to. It sets the default delta.
                With "none", the run may build on one that was charged to a budget, outside it.
            cluster: a `distributed.Client`, a scheduler's address, or a number of local workers.
                They read the rows and take the linear fit's sums, and must be able to see `out`.
        """
        refuse_keywords(f"{type(self).__name__}.fit", unknown)
        reading = DataOptions(
            holdout, user_column, max_rows_per_user, negative_rate, period, unit, as_of=as_of
        )
        if is_dataset(data) and sample_weight is not None:
            raise InputError("A Dataset brings its own weights, as (columns, labels, weights).")
        data, of_dataset = read_dataset(data, self.schema)
        data = find_sources(data, stores=True)
        validation_data, _ = read_dataset(validation_data, self.schema)
        sample_weight = sample_weight if of_dataset is None else of_dataset
        weights = RowWeights(sample_weight, class_weight, max_weight)
        workers = None
        if strategy is not None:
            if cluster is not None:
                raise InputError("Give either a Dask cluster or TensorFlow's workers, not both.")
            from dpads.neural.workers import WorkerGroup

            workers = WorkerGroup(strategy)
        options = RunOptions(
            out,
            resume,
            checkpoint_seconds,
            budget,
            init_from,
            init_data,
            verbose,
            note=self._note(has_folder=bool(out)),
            is_chief=workers is None or workers.is_chief,
            reopens_finished=True,
        )

        def prepare(start: Start) -> Job[Run]:
            allowance = self._allowance(start)
            if workers:
                key, saved = workers.chiefs_start(start.key, start.saved)
                start = replace(start, key=key, saved=saved)
            parent = start.parent.release if start.parent else None
            latest = following_inputs(self._schema_after(parent), data, parent)
            schema = migrations.as_started(latest, start.identity, start.is_upgraded)
            coins = (start.key if self.seed is None else Key.new(self.seed)).derive("rows")
            lottery = migrations.lottery_of(start.saved.progress if start.saved else {}, coins)
            chosen = settled(
                replace(reading, keeps_features=self.keeps_features or start.is_upgraded),
                schema,
                private=self.private,
                begun=start.begun,
                budget=start.budget,
                parent=start.parent,
            )
            rows = chosen.read(
                data,
                validation_data,
                schema,
                lottery,
                self.reads_sensitive,
                start.closing.enter_context(open_workers(cluster, start.scratch)),
                weights,
                timed=start.budget is not None,
            )
            if self.private:
                rows.announce_unit()
            watching = Watching(callbacks or (), workers, warns=True)
            return self._job(rows, start, allowance, watching)

        with workers.together() if workers else nullcontext():
            return run(prepare, options)

    def _schema_after(self, parent: Release | None) -> Schema:
        """The schema with the inputs of the model that is trained, which may be the parent's."""
        if parent and keeps_towers(parent, self.schema):
            return with_inputs_after(parent, self.schema, is_new_model=self.model is not None)
        is_linear = isinstance(self.model, LinearModel | None) or self.wide_share == 1
        return replace(self.schema, inputs=()) if is_linear else self.schema

    def _note(self, has_folder: bool) -> str:
        """What the run is, in its budget's list."""
        return "train" if has_folder else f"{type(self).__name__}.fit"

    def _job(
        self, rows: TrainingData, start: Start, allowance: Allowance | None, watching: Watching
    ) -> Job[Run]:
        return central_job(self, rows, start, allowance, watching)

    def _allowance(self, start: Start) -> Allowance | None:
        """The budget's planned share, for a private run that has no epsilon of its own."""
        if start.budget and not self.private:
            raise InputError("A run without privacy has no epsilon to charge to a budget.")
        if self.epsilon or not self.private:
            return None
        if self.schema.is_randomized and not (start.budget and start.budget.runs):
            return None
        if start.budget is None:
            raise InputError("Private training needs an epsilon, or a budget that plans its runs.")
        return start.budget.share(has_ancestors=start.has_ancestors)


def optimization_of(trainer: Trainer, keywords: Mapping[str, Any]) -> Optimization:
    """The `Optimization` of a constructor's remaining keywords."""
    known = [field.name for field in fields(Optimization)]
    refuse_keywords(type(trainer).__name__, keywords, known)
    return Optimization(**keywords)
