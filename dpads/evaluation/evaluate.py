"""`dpads.evaluate`, and the statement of a private evaluation."""

import copy
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dpads.cluster import ClusterSource, open_workers
from dpads.data.formats.tf_dataset import read_dataset
from dpads.data.late import Moment, rows_to_score, seconds_of
from dpads.data.randomized import schema_to_score
from dpads.data.schema import Schema, name_key
from dpads.data.selection import Lottery, bound_users
from dpads.data.storage.sources import Data, find_sources
from dpads.data.table import digest_of
from dpads.errors import InputError, require_positive
from dpads.evaluation.balance import Balance
from dpads.evaluation.breakdowns import Breakdown, KnownIds, by_period, times_of
from dpads.evaluation.noisy import private_figures
from dpads.evaluation.scored import ScoredRows, exact_figures, metrics_if_any, score
from dpads.privacy.accounting.composition import Ledger
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.accounting.guarantee import choose_delta, warn_of_large_delta
from dpads.privacy.randomness import Key
from dpads.privacy.statements import lineage
from dpads.privacy.statements.lineage import with_total
from dpads.privacy.statements.statement import BUDGET_TERMS, EVALUATION, SEEDED, Statement
from dpads.privacy.units import Unit
from dpads.runs.budget import Budget, BudgetSource, open_budget
from dpads.runs.charge import Charge, marked, period_charged, public_time
from dpads.runs.personal import Past
from dpads.runs.released.ad_model import Run
from dpads.runs.tables import flattened
from dpads.workers import Workers

_SAME_UNIT = "The private evaluation's rows may overlap with the training rows, so it is composed."
_OTHER_FIGURES = "Training losses, and evaluations without an epsilon: they have no noise."
_OWN_HISTORY = (
    "each user's predictions have an offset from that user's own history. Neighbours may differ in "
    "that user's history too, so its labels and sensitive columns are protected alike."
)
# Of mu squared, for all breakdowns of a private evaluation together.
_BREAKDOWN_SHARE = 0.25
# Rows times mu, over a unit's rows: about 20,000 rows at epsilon 1. With less, noise drowns a part.
_LEAST_FOR_BREAKDOWNS = 5000


@dataclass(frozen=True)
class Evaluation:
    """The figures of `dpads.evaluate`. They may be shared if `privacy` is set, and else not.

    Attributes:
        metrics: by name or, unless there is one binary label, by label and name.
        intervals: for each metric, [low, high] at 95%, for the sampling of rows and any noise.
        noise_intervals: of private metrics, for the exact figure on these very rows.
        slices: for each `value` of the column `by`, its own `metrics` and `intervals`.
        ids: for each `column` that has both, the `metrics` of the rows whose `ids` are "seen" in
            training and of those that are "unseen"; or, by the release alone, that have their "own
            weight" and that have "no own weight".
        periods: for each `period`, its first and last times `start` and `end`, and its `metrics`.
        notes: on what `ids` and `periods` leave out, and why.
        with_history: True if the predictions had personal offsets.
    """

    run: Run = field(repr=False)
    metrics: dict[str, Any]
    intervals: dict[str, Any]
    reliability: Any = field(default=None, repr=False)
    noise_intervals: dict[str, Any] | None = field(default=None, repr=False)
    by: str | None = None
    slices: list[dict[str, Any]] | None = None
    privacy: Statement | None = field(default=None, repr=False)
    ids: list[dict[str, Any]] | None = field(default=None, repr=False)
    periods: list[dict[str, Any]] | None = field(default=None, repr=False)
    notes: list[str] | None = field(default=None, repr=False)
    with_history: bool | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k != "run" and v is not None}
        return own | ({"privacy": self.privacy.to_dict()} if self.privacy else {})

    def rows(self) -> list[dict[str, Any]]:
        """A table: all rows, then each slice, with a metric's interval in two more columns."""
        table = []
        for own in [vars(self), *(self.slices or ())]:
            row = {"by": self.by, "value": own["value"]} if "value" in own else {}
            intervals = flattened(own["intervals"])
            for name, value in flattened(own["metrics"]).items():
                row[name] = value
                if name in intervals:
                    row[f"{name}_low"], row[f"{name}_high"] = intervals[name] or (None, None)
            table.append(row)
        return table

    def released(self) -> Run:
        """The run with these private metrics in its release, and a statement that covers both."""
        if self.privacy is None:
            raise InputError("Only a private evaluation can go into a release. Give it an epsilon.")
        both = copy.copy(self.run)
        both.privacy = with_evaluation(self.run._statement(), self.privacy)
        figures = self.to_dict() | {"privacy": self.privacy.phases[0]}
        both.private_metrics = (*self.run.private_metrics, figures)
        return both


def evaluate(
    run: Run,
    data: Data,
    *,
    by: str | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    budget: BudgetSource | None = None,
    public_only: bool = False,
    seed: int | None = None,
    history: Data | None = None,
    history_negative_rate: float | None = None,
    cluster: ClusterSource = None,
    as_of: Moment | None = None,
    true_labels: bool = False,
) -> Evaluation:
    """Scores an ad model on labelled rows, with an interval for every metric.

    It also scores seen and unseen ids apart, and each of five periods of the schema's time.

    Args:
        by: also score the rows of each value of this column. With `epsilon` it must be public.
        epsilon: make the figures differentially private, for the unit that `run` protects.
        delta: by default the budget's; or the model's, if that is below 1 / rows.
        budget: a `Budget`, or its file, to charge. If it plans its runs, `epsilon` may be left out.
        public_only: predict without the sensitive columns.
        seed: makes the noise repeatable. The guarantee then rests on the seed staying secret.
        history, history_negative_rate: as in `Run.predict`. It must not repeat the rows of `data`.
        cluster: as in `Run.predict`. Its workers read and predict, and any noise is added here.
        as_of: a late label's conversions are known until then; by default the last row's time.
            Only the rows that are then as old as its window are scored.
        true_labels: these labels are not randomized, although the run's were.
    """
    if not isinstance(run, Run):
        raise InputError(f"Slices and intervals are for ad models, not a {type(run).__name__}.")
    data = find_sources(read_dataset(data, run.schema)[0], stores=True)
    by = by if by is None else _spelled(by, run.schema)
    budget = open_budget(budget)
    is_private = epsilon is not None or budget is not None
    if is_private and history is not None:
        _require_whole_users(run)
    past = run._past(history, public_only, history_negative_rate)
    if not is_private and (delta, seed) != (None, None):
        raise InputError("A delta or a seed applies only to a private evaluation, with an epsilon.")
    if is_private and not true_labels and any(label.randomized for label in run.schema.labels):
        raise InputError(
            "A private evaluation does not correct for randomized labels. Give it true ones, with "
            "--true-labels, or leave out the epsilon."
        )
    until = seconds_of(as_of, run.schema)
    with open_workers(cluster) as workers:
        if is_private:
            terms = epsilon, delta, budget, seed
            return _private(run, data, by, public_only, *terms, past, workers, until)
        scorer = run._scorer(public_only)
        known = KnownIds.of_training(run)
        rows = score(data, run.schema, scorer, known.parts, by, past=past, workers=workers)
        times, notes = times_of(data, run.schema, len(rows), workers)
    if run.schema.late_labels:
        rows = rows.take(np.flatnonzero(rows_to_score(rows.table, run.schema, until)))
        times = rows.table.times
    schema = schema_to_score(rows.table, run.schema, true_labels)
    breakdowns = [*known.breakdowns(rows.id_parts), *by_period(times)]

    def of_slice(_: str, own: ScoredRows) -> dict[str, Any]:
        if own.table.weights is not None and not own.table.weights.any():
            return {"metrics": {"rows": 0}, "intervals": {}}
        return exact_figures(schema, own)

    def of_part(_: str, own: ScoredRows) -> dict[str, Any]:
        return {"metrics": metrics_if_any(schema, own)}

    return Evaluation(
        run,
        **exact_figures(schema, rows),
        **_sliced(rows, by, of_slice),
        **_broken_down(rows, breakdowns, of_part),
        notes=[*known.notes, *notes] or None,
        with_history=True if past else None,
    )


def _private(
    run: Run,
    data: Data,
    by: str | None,
    public_only: bool,
    epsilon: float | None,
    delta: float | None,
    budget: Budget | None,
    seed: int | None,
    past: Past | None,
    workers: Workers,
    as_of: float | None,
) -> Evaluation:
    schema = run.schema
    unit = Unit.of(run.settings)
    user = unit.user_column
    key = Key.new(seed)
    _require_protectable(run, by)
    scorer = run._scorer(public_only)
    scorer.require_separate_rows()
    allowance = budget.share() if budget and epsilon is None else None
    if epsilon is not None:
        require_positive("epsilon", epsilon)
    times = public_time(schema) if unit.periods or (budget and not user) else ()
    known = KnownIds.of_release(run, "A private evaluation does not read which ids training saw.")
    rows = score(data, schema, scorer, known.parts, by, unit, times, True, past, workers)
    if public_time(schema) and not times:
        # The note could put a file's name in a release.
        rows = rows.at(times_of(data, schema, len(rows), workers)[0])
    if schema.late_labels:
        rows = rows.take(np.flatnonzero(rows_to_score(rows.table, schema, as_of)))
    bound = run.settings.get("max_rows_per_user")
    users = None
    if user:
        kept, users = bound_users(rows.table, bound, Lottery(key.derive("rows")), unit.periods)
        rows = rows.take(np.flatnonzero(kept))
    units = len(users or rows)
    chosen = choose_delta(budget.delta if budget and delta is None else delta, units)
    if delta is None and not budget:  # A short log's default must not weaken the model's.
        chosen = min(chosen, run.privacy.delta or choose_delta(None, run.privacy.units or 1))

    def plan(epsilon: float) -> tuple[GaussianSums, Any]:
        event = GaussianSums.calibrated(epsilon, chosen)
        return event, event.loss

    event = allowance.fill(plan)[1] if allowance else plan(epsilon or 0)[0]
    privacy = evaluation_statement(event, schema, len(rows), unit, seed is not None)
    if past:
        privacy = replace(privacy, scope={**privacy.scope, "history": _OWN_HISTORY})
    period = period_charged(unit, schema, rows.table.times) if times else None
    privacy = marked(privacy, budget, period)
    if budget:
        budget.require_charged(run.privacy, "The model")
        charge = Charge(budget, privacy, "evaluate", user, allowance is not None, schema)
        charge.pay()
        privacy = charge.stated(privacy)
    most_rows: float = 1
    if users:  # Once for all parts, since a user's bound is on their rows in all of them together.
        balance = Balance.of(users, math.inf if bound else event.mu / math.sqrt(len(schema.labels)))
        rows = replace(rows, balance=balance)
        most_rows = balance.most_rows
    breakdowns, notes = _private_breakdowns(rows, known, event.mu / most_rows)
    if seed is not None:  # Other inputs must get other noise, or it cancels.
        # A history enters the sums through the predictions alone, which the digest has.
        key = key.derive(rows.digest(), repr((event, most_rows, schema.labels)))
        key = key.derive(digest_of(each.parts for each in breakdowns)) if breakdowns else key
    # A row is in the whole, in one slice, and in one part of each breakdown.
    rest = event.mu * math.sqrt(1 - _BREAKDOWN_SHARE) if breakdowns else event.mu
    mu = rest / math.sqrt(2) if by else rest

    def figures(name: str, own: ScoredRows) -> dict[str, Any]:
        return private_figures(schema, own, mu, key.derive(name), most_rows)

    def of_part(name: str, own: ScoredRows) -> dict[str, Any]:
        own_mu = event.mu * math.sqrt(_BREAKDOWN_SHARE / len(breakdowns))
        found = private_figures(schema, own, own_mu, key.derive(name), most_rows)
        return {"metrics": found["metrics"], "intervals": found["intervals"]}

    return Evaluation(
        run,
        **figures("whole", rows),
        **_sliced(rows, by, lambda value, own: figures(f"slice {value}", own)),
        **_broken_down(rows, breakdowns, of_part),
        notes=notes or None,
        privacy=privacy,
        with_history=True if past else None,
    )


def _private_breakdowns(
    rows: ScoredRows, known: KnownIds, mu_per_row: float
) -> tuple[list[Breakdown], list[str]]:
    """With their notes. Public columns and the release decide them, so their sizes are free."""
    time = known.schema.find("time")
    breakdowns = known.breakdowns(rows.id_parts)
    notes = list(known.notes)
    if time and time.role == "public":
        breakdowns += by_period(rows.table.times)
    elif time:
        notes.append(f"There are no private figures over time, since {time.name} is sensitive.")
    if breakdowns and len(rows) * mu_per_row < _LEAST_FOR_BREAKDOWNS:
        return [], ["At this epsilon, the rows are too few for figures by id or over time."]
    return breakdowns, notes


def _broken_down(
    rows: ScoredRows,
    breakdowns: Sequence[Breakdown],
    figures: Callable[[str, ScoredRows], dict[str, Any]],
) -> dict[str, Any]:
    """The fields `ids` and `periods`. `figures` gets another name for each part."""
    # Sorted once, the rows of each part are quick to rank.
    order = np.argsort(rows.predictions.reshape(len(rows), -1)[:, 0])
    rising = ScoredRows(rows.table, rows.predictions, balance=rows.balance).take(order)
    fields: dict[str, Any] = {}
    for number, each in enumerate(breakdowns):
        parts = each.parts[order]
        for part, heading in enumerate(each.headings):
            own = rising.take(np.flatnonzero(parts == part))
            found = figures(f"breakdown {number} part {part}", own)
            fields.setdefault(each.field, []).append(heading | found)
    return fields


def _sliced(
    rows: ScoredRows, by: str | None, figures: Callable[[str, ScoredRows], dict[str, Any]]
) -> dict[str, Any]:
    slices = [{"value": value, **figures(value, own)} for value, own in rows.by_slice()]
    return {"by": by, "slices": slices} if by else {}


def _spelled(name: str, schema: Schema) -> str:
    """The column's name as the schema spells it, or else as it was given."""
    if not str(name).strip():
        raise InputError("The name of the column to slice by is empty.")
    return next((c.name for c in schema.columns if name_key(c.name) == name_key(name)), name)


def _require_protectable(run: Run, by: str | None) -> None:
    if run.privacy.unit == "device":
        raise InputError(
            "A private evaluation protects a log's rows or users, and this model protects devices."
        )
    # An ignored column is in no statement's and no budget's list of public ones.
    public = (c.name for c in run.schema.columns if c.role == "public" and c.kind != "ignored")
    if by and by not in public:
        raise InputError(
            f"A private evaluation can be sliced only by a public column that is not ignored, "
            f"and {by} is none: its values and their counts would be shown without noise."
        )


def _require_whole_users(run: Run) -> None:
    """One row of a history moves all of its user's predictions, and nobody else's."""
    if Unit.of(run.settings).name != "user":
        raise InputError(
            "A private evaluation takes a history only for a model that protects whole users. One "
            "row of history moves all of its user's predictions, which noise for a smaller unit "
            "does not hide. Leave out the history or the epsilon, or train with --unit user."
        )


def evaluation_statement(
    event: GaussianSums, schema: Schema, rows: int, unit: Unit, seeded: bool
) -> Statement:
    names = ", ".join(column.name for column in (*schema.labels, *schema.sensitive))
    statement = Statement.of(
        Ledger(event.adjacency, (event,)),
        unit=unit.name,
        scope={
            "setting": "central differential privacy with semi-sensitive features.",
            "neighbours": f"two logs of {rows:,} rows that differ in the labels and sensitive "
            f"columns of {unit.rows}.",
            "protected": f"{names}.",
            "output": "this evaluation's metrics, intervals and reliability curves.",
        },
        assumptions=[
            "The model is taken as given. If it read these rows, its cost comes on top.",
            *unit.assumptions(),
        ],
        not_covered=[
            "The public columns, the presence of a row, and the number of rows.",
            *unit.not_covered(),
        ],
        seeded=seeded,
    )
    phase = {**statement.phases[0], "stage": "evaluation", "id": secrets.token_hex(8)}
    return replace(statement, phases=(phase,))


def with_evaluation(model: Statement, evaluation: Statement) -> Statement:
    """The statement of a release that holds both."""
    lineage.require_composable(model, evaluation.unit, evaluation.adjacency, "The model")
    seeded = [line for line in evaluation.assumptions if line == SEEDED]
    share_budget = (
        model.budget and evaluation.budget and model.budget["id"] == evaluation.budget["id"]
    )
    of_budget = [line for line in evaluation.assumptions if share_budget and line in BUDGET_TERMS]
    assumptions = tuple(dict.fromkeys([*seeded, *model.assumptions, *of_budget, _SAME_UNIT]))
    both = replace(
        model,
        assumptions=assumptions,
        not_covered=tuple(_OTHER_FIGURES if x == EVALUATION else x for x in model.not_covered),
        budget=evaluation.budget if share_budget else None,
    )
    total = with_total(both, (*model.phases, *evaluation.phases))
    warn_of_large_delta(total.delta or 0, model.units, "The total delta")
    return total
