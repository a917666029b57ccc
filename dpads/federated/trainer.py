"""Federated training from raw data to a released model.

The settings are resolved, the task is prepared, and both give a `FederatedPlan`: the rounds, their
statement, and how to release their result.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

from dpads.compat.preprocessing import is_adapted
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.federated.clients.algorithms import LocalOnly
from dpads.federated.clients.base import ClientUpdate, LocalSGD, LocalWork, Personalized
from dpads.federated.population import Population
from dpads.federated.rounds import Rounds, restore_model
from dpads.federated.scores import PersonalAdScorer, PersonalScorer
from dpads.federated.servers import server_optimizer
from dpads.federated.settings import DEFAULTS, FederatedSettings, Workers
from dpads.federated.simulation import History, RoundsStage, Runtime
from dpads.federated.task import Algorithm, Metrics, Prepared, Setup, Task, train_centrally
from dpads.federated.tasks.ads import AdsTask
from dpads.metrics import warn_unless_informative
from dpads.models.stored import LINEAR_CLASS
from dpads.privacy.accounting.loss import PrivacyLoss
from dpads.privacy.randomness import Key
from dpads.privacy.round_plan import RoundPlan
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import Budget, BudgetSource, open_budget
from dpads.runs.checkpoint import OpenRun
from dpads.runs.parent import Parent, ParentSource, unit_sample
from dpads.runs.released.ad_model import Run
from dpads.runs.released.base import ReleasedModel
from dpads.runs.run import Job, RunOptions, Start, run
from dpads.runs.seen_ids import SeenIds

log = logging.getLogger(__name__)

_CENTRAL_BATCH_SIZE = 256


@dataclass(frozen=True)
class FederatedPlan:
    """A run that is ready for its first round.

    Attributes:
        identity: what a resumed run must share with its first start, beside the rounds' own.
    """

    prepared: Prepared
    rounds: Rounds
    parent: Parent | None
    identity: dict[str, str]

    def statement(self, budget: Budget | None) -> Statement:
        rounds = self.rounds
        sends_nothing = type(rounds.client) is LocalOnly and rounds.plan.strategy is None
        if sends_nothing and not (rounds.inherits or rounds.task.vocabularies):
            return Statement.nothing_sent()
        return rounds.statement(self.prepared.assumptions, (), self.parent, budget)

    def evaluator(self) -> Callable[[], Metrics] | None:
        """A function that scores the model as it is then; None if nothing was held out."""
        prepared = self.prepared
        held_out = prepared.devices.held_out
        if held_out is None:
            return None
        if not isinstance(held_out, Population):
            return prepared.evaluate and partial(prepared.evaluate, held_out)
        client: Any = self.rounds.client
        rate = client.learning_rate if prepared.fine_tune is True else prepared.fine_tune
        scorer = PersonalAdScorer if isinstance(self.rounds.task, AdsTask) else PersonalScorer
        fine_tune = LocalSGD(rate) if rate else None
        return scorer(self.rounds, held_out, fine_tune) if held_out.sizes.any() else None

    def release(
        self,
        privacy: Statement,
        settings: dict[str, Any],
        history: History,
        evaluate: Callable[[], Metrics] | None,
    ) -> ReleasedModel:
        """The trained model, with the figures from raw data that go into `private/`."""
        prepared = self.prepared
        released = prepared.release(privacy, settings)
        if evaluate:
            released.metrics = evaluate()
            if prepared.baselines:
                released.metrics |= prepared.baselines(prepared.devices.held_out)
        warn_unless_informative(released.metrics)
        released.history = [
            {name: value for name, value in row.items() if value is None or math.isfinite(value)}
            for row in history.rounds
        ]
        if history.rounds:
            released.training_metrics = {"clients_per_second": history.clients_per_second}
            if self.rounds.plan.adaptive_clip:
                released.training_metrics["clip_norm"] = history.rounds[-1]["clip_norm"]
        earlier = filter(None, [self.parent, *self.rounds.task.vocabularies])
        inherited = (digest for each in earlier for digest in each.inherited_digests())
        users = unit_sample([prepared.devices.population.ids])
        released._data_digests = (prepared.devices.digest, *users, *inherited)
        if isinstance(released, Run):
            seen = SeenIds.of(Table(*prepared.devices.population.examples[:3]), released.schema)
            released._seen_ids = seen.after(self.parent.seen_ids) if self.parent else seen
        return released


class FederatedTrainer:
    """Trains a task's model in place, with a guarantee for each device.

    Args:
        task: `NextWordTask`, `AppTask`, `AdsTask`, `ImageTask`, or a `Task` of your own.
        settings: what they leave out takes the task's default.
        client: the local training; by default `LocalSGD` at the settings' client learning rate.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.

    Attributes:
        rounds: the `Rounds` of the last `fit` or `prepare`, which hold the devices' own state.
    """

    _takes_recipes = True

    def __init__(
        self,
        task: Task,
        settings: FederatedSettings | None = None,
        client: ClientUpdate | Personalized | None = None,
        seed: int | None = None,
    ) -> None:
        Key.new(seed)  # Refuses a bad seed now, before any data is read.
        self.task = task
        self.client = client
        self._seed = seed
        self.settings = settings or FederatedSettings()
        self._scripted: FederatedPlan | None = None
        if isinstance(client, LocalOnly) and self.settings.mechanism is None:
            self.settings = replace(self.settings, mechanism="none")
        # Refuses settings that contradict each other. A budget may still give the epsilon.
        self.settings.with_defaults(replace(self._usual_settings, epsilon=1.0))
        if self.settings.adapts_clip and hasattr(client, "clip_norm"):
            raise InputError(
                f"{type(client).__name__} steers updates to a fixed clip norm, not an adaptive one."
            )

    def fit(
        self,
        data: Any,
        validation_data: Any = None,
        *,
        holdout: float | None = None,
        out: str | PathLike[str] | OpenRun | None = None,
        resume: bool = False,
        init_from: ParentSource | None = None,
        init_data: str | None = None,
        evaluate_every: int = 0,
        runtime: str = "local",
        workers: Workers = 1,
        allow_open_port: bool = False,
        central_epochs: float | None = None,
        checkpoint_seconds: float | None = None,
        verbose: bool = True,
        budget: BudgetSource | None = None,
    ) -> ReleasedModel:
        """Trains on what the task reads (files, a folder or a DataFrame), or on a `Population`.

        Args:
            validation_data: other devices' data, for the result's `metrics`.
            holdout: or the share of `data` to evaluate on; for files, by default the task's own.
            out: a run folder, which gets checkpoints on the way and the release at the end.
            resume: go on from the last checkpoint in `out`.
            init_from: a released model, or its folder, to start from.
            init_data: "same" adds that run's cost; "disjoint" and "public" declare its data so.
                By default it is "same" under a budget; else that run is listed as not covered.
            evaluate_every: add the metrics to the result's `history` after this many rounds.
            runtime, workers, allow_open_port: see `simulate`.
            central_epochs: train centrally instead, without privacy, as a baseline. It needs the
                mechanism none.
            budget: a `Budget`, or its file, to charge the run to. It sets the default delta and,
                if it plans its runs, the default epsilon.
        """
        place = Runtime(runtime, workers, allow_open_port)
        is_central = central_epochs is not None
        if is_central and self.settings.mechanism != "none":
            raise InputError('Central training is not private. Pass the mechanism "none".')
        if is_central and self.client is not None:
            raise InputError("Central training takes no client.")
        self._scripted = None
        init_data = init_data or ("same" if open_budget(budget) else None)
        note = f"federated {self.task.name}"
        options = RunOptions(
            out, resume, checkpoint_seconds, budget, init_from, init_data, verbose, note
        )

        def prepare(start: Start) -> Job[ReleasedModel]:
            for vocabulary in self.task.vocabularies:
                vocabulary.require_budget(budget)
            plan = self._plan(data, validation_data, holdout, start, verbose, is_central)
            statement = plan.statement(start.budget)
            evaluate = plan.evaluator()
            if central_epochs is not None:
                release = partial(self._train_centrally, plan, central_epochs, verbose)
                return Job(statement, (), 0, release)
            folder = start.folder and replace(start.folder, identity=plan.identity)
            stage = RoundsStage(plan.rounds, place, evaluate, evaluate_every, folder)
            return Job(
                statement,
                [stage],
                stage.resumed_at,
                lambda paid: plan.release(paid, plan.rounds.settings(), stage.finish(), evaluate),
                is_share=bool(start.budget and self.settings.takes_share(start.budget)),
            )

        return run(prepare, options)

    def _train_centrally(
        self, plan: FederatedPlan, epochs: float, verbose: bool, statement: Statement
    ) -> ReleasedModel:
        examples = plan.rounds.population.examples
        train_centrally(
            self.task, examples, epochs, _CENTRAL_BATCH_SIZE, seed=self._seed, verbose=verbose
        )
        settings = {"central_epochs": epochs}
        return plan.release(statement, settings, History([], None), plan.evaluator())

    def prepare(self, data: Any, verbose: bool = True) -> Rounds:
        """All that `fit` does before the first round, for a script that runs the rounds itself."""
        self._scripted = self._plan(data, None, 0.0, Start(Key.new()), verbose)
        return self.rounds

    def release(self) -> ReleasedModel:
        """The model as it is now, once a script has run the rounds of `prepare`."""
        plan = self._scripted
        if plan is None:
            raise InputError("`release` follows `prepare`. After `fit`, use what it returned.")
        if not plan.rounds.is_last_training:
            raise InputError(
                "The rounds have not run, or the model was trained after them, so their statement "
                "does not hold for it."
            )
        return plan.release(plan.statement(None), plan.rounds.settings(), History([], None), None)

    def _plan(
        self,
        data: Any,
        validation_data: Any,
        holdout: float | None,
        start: Start,
        verbose: bool,
        is_central: bool = False,
    ) -> FederatedPlan:
        """Reads the data, makes the model and plans the rounds."""
        parent = start.parent
        saved = start.saved
        budget = start.budget
        if validation_data is not None and holdout:
            raise InputError("Give either evaluation data or a holdout, not both.")
        usual = self.settings.resolve(self._usual_settings, budget)
        resumed = saved.identity if saved else {}
        may_choose = self._takes_recipes and (saved is None or bool(resumed.get("recipe")))
        setup = Setup(
            data,
            validation_data,
            holdout,
            usual,
            parent.release if parent else None,
            resumed,
            self._seed,
            wants_recipe=may_choose and self.settings.leaves_recipe_open,
            sends_nothing=type(self.client) is LocalOnly and usual.mechanism == "none",
            is_upgraded=start.is_upgraded,
            wants_local_sgd=is_central or self.client is not None or self.settings.wants_local_sgd,
        )
        prepared = self._prepare(setup)
        _require_start(self.task, prepared, parent)
        settings: Any = self.settings.resolve(prepared.defaults, budget)
        round_plan = self._round_plan(settings, setup, prepared, start)
        if saved:
            restore_model(self.task, saved)
        elif prepared.pretrain:
            prepared.pretrain(verbose)
        algorithm = self._algorithm(settings, prepared, round_plan)
        self.rounds = Rounds(
            self.task,
            algorithm.population,
            round_plan,
            client=algorithm.client,
            server=algorithm.server,
            work=LocalWork(settings.local_epochs, settings.local_batch_size, settings.max_examples),
            seed=self._seed,
        )
        identity = {"first weights": parent.release.digest if parent else "", **prepared.identity}
        identity["vocabulary runs"] = " ".join(each.release.id for each in self.task.vocabularies)
        identity["recipe"] = "chosen" if setup.wants_recipe else ""
        return FederatedPlan(prepared, self.rounds, parent, identity)

    def _algorithm(self, settings: Any, prepared: Prepared, plan: RoundPlan) -> Algorithm:
        if prepared.algorithm:
            return prepared.algorithm(plan)
        client = self._client(settings, prepared)
        server = server_optimizer(
            settings.server_optimizer, settings.server_learning_rate, settings.server_momentum
        )
        return Algorithm(prepared.devices.population, client, server)

    def _round_plan(
        self, settings: FederatedSettings, setup: Setup, prepared: Prepared, start: Start
    ) -> RoundPlan:
        if settings.samples_by_poisson and not setup.settings.samples_by_poisson:
            raise InputError(
                "The task's defaults turn to Poisson sampling after the exact number of devices "
                'was used. Give the mechanism "gaussian" in the settings instead.'
            )
        count = setup.stated_count(prepared.devices)
        if settings.samples_by_poisson and settings.mechanism != "none" and not settings.population:
            log.warning(
                f"The sampling rate in the statement is based on {count:,} devices, their number "
                "rounded up. To reveal nothing of that number, give a published figure as "
                "--population."
            )

        def with_loss(epsilon: float) -> tuple[RoundPlan, PrivacyLoss]:
            plan = replace(settings, epsilon=epsilon).plan(count)
            return plan, plan.event.loss

        if start.budget and self.settings.takes_share(start.budget):
            has_ancestors = start.has_ancestors or bool(self.task.vocabularies)
            return start.budget.share(has_ancestors=has_ancestors).fill(with_loss)[1]
        return settings.plan(count)

    # `PersonalTrainer` has its own answers to these three.

    @property
    def _usual_settings(self) -> FederatedSettings:
        """The defaults as far as they are known before the data is read."""
        return DEFAULTS[self.task.name]

    def _prepare(self, setup: Setup) -> Prepared:
        return self.task.prepare(setup)

    def _client(self, settings: Any, prepared: Prepared) -> ClientUpdate | Personalized:
        return self.client or LocalSGD(settings.client_learning_rate)


def _require_start(task: Task, prepared: Prepared, parent: Parent | None) -> None:
    """Refuses first weights that owe more to the devices' data than the statement would say."""
    if parent is None or parent.release.model.class_name == LINEAR_CLASS:  # It replaces no layer.
        for layer in filter(is_adapted, task.model.submodules):
            raise InputError(
                f"The layer {layer.name} was adapted to data, and would be released without "
                "noise. Give it public values in its constructor, such as mean= and variance=."
            )
    if parent and parent.relation == "disjoint":
        parent.require_relation([prepared.devices.digest, prepared.devices.population.digest()])
        parent.require_other_units([prepared.devices.population.ids])
        if task.vocabularies:
            raise InputError(
                "A vocabulary may come from the earlier run's devices as well as from this one's, "
                "so the two runs do not count as disjoint. Pass --init-data same."
            )
