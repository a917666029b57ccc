"""Accounted tuning: cheap trials, a private score for each, and one run with the best settings."""

import logging
import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, TypeAlias

from dpads.data.ads.reader import choose_schema
from dpads.data.late import Moment
from dpads.data.schema import Schema
from dpads.data.selection import Holdout, Lottery, bound_users
from dpads.data.storage.sources import Data, find_sources
from dpads.data.table import Table
from dpads.data.users import UserRows
from dpads.errors import (
    DivergedError,
    InputError,
    needing_tensorflow,
    require_between,
    require_choice,
    require_positive,
)
from dpads.evaluation.balance import Balance
from dpads.evaluation.noisy import private_score
from dpads.evaluation.scored import ScoredRows
from dpads.methods.catalog import LABEL_SETTINGS, TUNABLE
from dpads.methods.hybrid import LABEL_SHARE, TwoPhases
from dpads.methods.job import LINEAR_ALGORITHM
from dpads.methods.plan import PublicFacts
from dpads.methods.rows import DataOptions, TrainingData
from dpads.methods.statement import semi_sensitive_statement
from dpads.methods.unit_choice import settled
from dpads.privacy.accounting.composition import Ledger
from dpads.privacy.accounting.filter import Tuning
from dpads.privacy.accounting.guarantee import choose_delta
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import Statement
from dpads.runs.budget import Budget, BudgetSource, open_budget
from dpads.runs.charge import marked, period_charged
from dpads.runs.checkpoint import Checkpoint, seed_check
from dpads.runs.identity import identity_text
from dpads.runs.migrations import as_started
from dpads.runs.released.ad_model import Run
from dpads.runs.run import Job, RunOptions, Start, run
from dpads.runs.token_rules import following_inputs
from dpads.sweeps.ads import AdsRuns, private_points
from dpads.sweeps.holdout import SHARE, default_holdout
from dpads.sweeps.record import Point, flags, name_of

log = logging.getLogger(__name__)

Grid: TypeAlias = Mapping[str, Sequence[Any]]

MOST_CANDIDATES = 64
# The model of `dpads train`, and three kinds of towers beside a linear part.
_DEFAULT_GRIDS: tuple[Grid, ...] = (
    {"method": ["hybrid-plus"]},
    {"method": ["hybrid-plus"], "model": ["mlp", "fm", "dcn"], "wide_share": [0.75]},
)
_LINEAR_GRID: Grid = {"model": ["linear"], "crosses": [0, 8, 16]}

# Shares of mu squared: for one candidate, and at most for all. The last run gets the rest.
TRIAL_SHARE, _ALL_TRIALS = 0.05, 0.35
_SCORE_SHARE, _ALL_SCORES = 0.02, 0.15


@needing_tensorflow()
def tune(
    data: Data,
    epsilon: float | None = None,
    delta: float | None = None,
    *,
    grid: Grid | None = None,
    schema: Schema | str | PathLike[str] | None = None,
    validation_data: Data | None = None,
    holdout: str | float | None = None,
    unit: str | None = None,
    period: str | None = None,
    user_column: str | None = None,
    max_rows_per_user: int | None = None,
    negative_rate: float | None = None,
    as_of: Moment | None = None,
    budget: BudgetSource | None = None,
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    seed: int | None = None,
) -> Run:
    """Chooses an ad model's settings and trains it. `epsilon` covers the trials and the choice too.

    The result's `settings["tuning"]` has each trial's private score. The arguments that are not
    listed here are those of a trainer's `fit`.

    Args:
        epsilon: may be left out if `budget` plans its runs.
        grid: lists of values by the names of `dpads train`'s options, such as
            {"model": ["mlp", "dcn"], "epochs": [2, 8]}. Every combination is tried.
        validation_data: rows to score the trials on. They are protected like `data`.
        holdout: or this part of `data`, by default "time:0.2" if it has a public time, and else
            0.2. The last run trains on all of `data`.
    """
    root = Key.new(seed)
    if epsilon is not None:
        require_positive("epsilon", epsilon)
    elif open_budget(budget) is None:
        raise InputError("Tuning needs an epsilon, or a budget that plans its runs.")
    data = find_sources(data, stores=True)
    latest = following_inputs(choose_schema(data, schema), data)
    points = _candidates(latest, grid)
    asked = DataOptions(
        None, user_column, max_rows_per_user, negative_rate, period, unit, as_of=as_of
    )

    def prepare(start: Start) -> Job[Run]:
        chosen = as_started(latest, start.identity, start.is_upgraded)
        key = start.key if seed is None else root
        lottery = Lottery(key.derive("rows"))
        timed = start.budget is not None
        held = holdout
        if holdout is None and validation_data is None:
            began = start.identity.get("settings", "")
            held = SHARE if start.is_upgraded else default_holdout(data, chosen, began)
        options = settled(
            replace(asked, keeps_features=start.is_upgraded),
            chosen,
            begun=start.begun,
            budget=start.budget,
        )
        rows = _Rows.read(data, validation_data, held, chosen, options, lottery, timed)
        rows.whole.announce_unit()
        event = _event(epsilon, delta, start.budget, rows.whole, points)
        ledger = Ledger(event.adjacency, (event,))
        statement = semi_sensitive_statement(ledger, rows.whole, None, seed is not None)
        identity = {
            "schema": identity_text(chosen),
            "data": rows.whole.train.digest(),
            "times": rows.whole.times_digest + rows.trials.times_digest,
            "rows for the trials": rows.trials.train.digest(),
            "evaluation data": rows.validation.digest(),
            "settings": repr((event, points, rows.trials.options, rows.users_digest)),
            "seed": seed_check(seed),
        }
        if start.saved:
            start.saved.require_same(identity, out)
        elif seed is not None:  # Other inputs must get other noise, or it cancels.
            key = root.derive("tune", LINEAR_ALGORITHM, *identity.values())
        first = start.saved or Checkpoint(
            identity, key.secret, [], [], {"unit": options.unit_record()}
        )
        trials = _Trials(rows, points, event, first)
        return Job(
            marked(statement, start.budget, rows.whole.period),
            [trials],
            len(first.history),
            trials.last_run,
            is_share=epsilon is None,
            user_column=rows.whole.user_column,
            schema=chosen,
        )

    seconds = None if out is None else 0
    return run(prepare, RunOptions(out, resume, seconds, budget, verbose=False, note="tune"))


def _candidates(schema: Schema, grid: Grid | None) -> list[Point]:
    """Every combination of the lists, or the default ones where those leave no choice."""
    for name, values in (grid or {}).items():
        require_choice("An option of the grid", name, TUNABLE)
        if not (isinstance(values, list | tuple) and values):
            raise InputError(f"The grid needs a list of values for {name}, not {values!r}.")
    if "non-private" in (grid or {}).get("method", ()):
        raise InputError("A run without privacy cannot be part of an accounted tuning.")
    if grid and {name: list(values) for name, values in grid.items()} == {"model": ["linear"]}:
        grid = _LINEAR_GRID
    found = (p for own in ([grid] if grid else _DEFAULT_GRIDS) for p in private_points(schema, own))
    return _require_choice(list({name_of(point): point for point in found}.values()))


def _require_choice(points: list[Point]) -> list[Point]:
    if len(points) < 2:
        raise InputError("These lists leave nothing to choose. Use `dpads train`.")
    if len(points) > MOST_CANDIDATES:
        raise InputError(
            f"These lists make {len(points):,} settings, past the limit of {MOST_CANDIDATES}. Each "
            "takes a part of the budget, so try fewer."
        )
    return points


def _asked_label_share(points: Sequence[Point]) -> float:
    """The share of epsilon to set aside for the randomized response that the settings ask for."""

    def own(point: Point) -> float:
        asked = any(point.get(name) for name in ("freeze", *LABEL_SETTINGS))
        return 1.0 if point["method"] == "rr" else point.get("split", LABEL_SHARE * asked)

    shares = list(map(own, points))
    return min(max(shares), 0.8 if min(shares) == 1 else 0.5)


def _starts_with_labels(points: Sequence[Point], rows: TrainingData, epsilon: float) -> bool:
    """Whether `--split auto` would give every one of these settings a label phase, if alone.

    The last run then gets that phase whole, and the trials do without.
    """
    facts = PublicFacts(
        rows.schema, len(rows.train), rows.units, rows.most_rows, user_sizes=rows.user_sizes
    )

    def would(point: Point) -> bool:
        is_plus = point["method"] == "hybrid-plus" and point.get("wide_share") == 0
        has_choice = (is_plus or point["method"] == "hybrid") and "split" not in point
        phases = TwoPhases(clip_norm=1.0, preconditioned=is_plus)  # So that DP-SGD is wanted.
        return has_choice and phases.choose_split(facts, epsilon, is_share=False)[0] > 0

    can_use = rows.train.weights is None or rows.weights_are_public
    return can_use and not _asked_label_share(points) and all(map(would, points))


@dataclass(frozen=True)
class _Rows:
    """For the last run, for the trials, and for their scores.

    A user may have rows in all three, each time up to any bound. Their costs are added.
    """

    whole: TrainingData
    trials: TrainingData
    validation: Table
    validation_users: UserRows | None

    @classmethod
    def read(
        cls,
        data: Data,
        validation_data: Data | None,
        holdout: str | float | None,
        schema: Schema,
        options: DataOptions,
        lottery: Lottery,
        timed: bool,
    ) -> "_Rows":
        if validation_data is not None and holdout is not None:
            raise InputError("Give either evaluation data or a holdout, not both.")
        if holdout is not None and Holdout.parse(holdout).by == "user":
            raise InputError(
                "Tuning holds out a fraction or the latest rows, whose number is public; not users."
            )
        whole = options.read(data, None, schema, lottery, timed=timed)
        if validation_data is not None:
            own = replace(options, as_of=None)
            other = own.read(validation_data, None, schema, lottery, timed=timed, to_score=True)
            times = whole.train.times, other.train.times
            period = whole.period and other.period and period_charged(whole.unit, schema, *times)
            last = replace(whole, held_out=other.train, period=period)
            return cls(last, whole, other.train, other.users)
        trials: Any = replace(options, holdout=holdout).read(data, None, schema, lottery)
        held = trials.held_out
        users = None
        if trials.user_column:
            kept, users = bound_users(held, options.max_rows_per_user, lottery, whole.unit.periods)
            held = held.select(kept)
        return cls(whole, replace(trials, held_out=None), held, users)

    @property
    def users_digest(self) -> list[str]:
        every = (self.whole.users, self.trials.users, self.validation_users)
        return [users.digest() for users in every if users]


@dataclass
class _Trials:
    """The trials as a `Stage` of the training loop. A lost one is repeated with the same noise."""

    rows: _Rows
    points: Sequence[Point]
    event: Tuning
    start: Checkpoint
    results: list[dict[str, Any]] = field(init=False)

    name = "trials"

    def __post_init__(self) -> None:
        self.length, self.results = len(self.points), list(self.start.history)
        self._key = Key(self.start.secret)
        self._trial_share = min(TRIAL_SHARE, _ALL_TRIALS / self.length)
        self._score_share = min(_SCORE_SHARE, _ALL_SCORES / self.length)
        self._runs = AdsRuns(self.rows.trials)
        self._trial_pure_share = self._trial_share if _asked_label_share(self.points) else 0.0
        self._allowance = self.event.allowance(self._trial_share, self._trial_pure_share)

    def steps(self, done: int) -> Generator[None, None, None]:
        for number, point in enumerate(self.points[done:], done):
            log.info(f"Trial {number + 1} of {self.length}: {' '.join(flags(point))}")
            self.results.append({"settings": point, **self._trial(point, self._key.derive(number))})
            yield

    def checkpoint(self, done: int) -> Checkpoint:
        return replace(self.start, history=self.results)

    def last_run(self, statement: Statement) -> Run:
        scored = [n for n, result in enumerate(self.results) if result["score"] is not None]
        if not scored:
            raise DivergedError("no trial has finite weights")
        best = self.points[max(scored, key=lambda n: self.results[n]["score"])]
        log.info(f"Training with the best: {' '.join(flags(best))}")
        share = 1 - self.length * (self._trial_share + self._score_share)
        allowance = self.event.allowance(share, 1 - self.length * self._trial_pure_share)
        settings = dict(best)
        if self.event.pure_epsilon and not self._trial_pure_share:  # See `_starts_with_labels`.
            settings["split"] = self.event.pure_epsilon / allowance.epsilon
        options = RunOptions(verbose=False, key=self._key.derive("last"))
        run = AdsRuns(self.rows.whole).train(settings, allowance=allowance, options=options)
        run.settings["tuning"] = {
            "chosen": best,
            "trials": self.results,
            "score_mu": self._score_mu,
            "last_run": run.privacy.phases,
        }
        run.privacy = replace(statement, scope=_scope(statement, run.privacy))
        return run

    @property
    def _score_mu(self) -> float:
        return self.event.mu * math.sqrt(self._score_share)

    def _trial(self, point: Point, key: Key) -> dict[str, Any]:
        try:
            options = RunOptions(verbose=False, key=key.derive("run"))
            run = self._runs.train(point, allowance=self._allowance, options=options)
        except DivergedError as error:  # The weights show that, so it is as private as they are.
            log.warning(error)
            return {"score": None, "phases": error.privacy.phases}
        table = self.rows.validation
        scored = ScoredRows(table, run._scorer(public_only=False).unchecked(table))
        most_rows: float = 1
        if self.rows.validation_users:
            mu = self._score_mu / math.sqrt(len(run.schema.labels))
            is_bounded = self.rows.whole.options.max_rows_per_user is not None
            balance = Balance.of(self.rows.validation_users, math.inf if is_bounded else mu)
            scored = replace(scored, balance=balance)
            most_rows = balance.most_rows
        score = private_score(run.schema, scored, self._score_mu, key.derive("score"), most_rows)
        return {"score": score, "phases": run.privacy.phases}


def _event(
    epsilon: float | None,
    delta: float | None,
    budget: Budget | None,
    rows: TrainingData,
    points: Sequence[Point],
) -> Tuning:
    chosen = choose_delta(budget.delta if budget and delta is None else delta, rows.units)
    require_between("For tuning, delta", chosen, 1e-10, 1)

    def plan(epsilon: float) -> tuple[Tuning, Any]:
        is_auto = _starts_with_labels(points, rows, epsilon)
        of_labels = LABEL_SHARE if is_auto else _asked_label_share(points)
        event = Tuning.calibrated(epsilon, chosen, len(points) + 1, of_labels)
        return event, event.loss

    return budget.share().fill(plan)[1] if budget and epsilon is None else plan(epsilon or 0)[0]


def _scope(tuned: Statement, last_run: Statement) -> Mapping[str, str]:
    return {
        **last_run.scope,
        **tuned.scope,
        "output": "the release, with every trial's score and the choice among them. The rows that "
        "the trials were scored on are protected alike.",
        "composition": "the trials, their scores and the last run stay within one mu and one pure "
        "epsilon, which were fixed beforehand. That holds although the last run was chosen from "
        "the scores.",
    }
