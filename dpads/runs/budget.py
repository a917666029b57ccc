"""A standing privacy budget: a SQLite file that every run on the same data is charged to."""

import json
import logging
import math
import secrets
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias

from dpads.data.column import ROLES
from dpads.data.schema import name_key
from dpads.errors import InputError, naming_damage, require_between, require_choice, require_count
from dpads.files import new_output
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.composition import (
    Period,
    Phases,
    compose,
    is_evaluation,
    loss_of,
    overlapping,
    period_of,
    require_one_time_column,
)
from dpads.privacy.accounting.events import OUTSIDE_MECHANISMS
from dpads.privacy.accounting.filter import RENYI_SHARES, Cost, PrivacyFilter
from dpads.privacy.statements.statement import (
    BUDGET_CONSENT,
    BUDGET_PERIODS,
    BUDGET_TOLD,
    ONE_BUDGET_FILE,
    SAME_COLUMNS,
    UNRECORDED_COLUMNS,
    Statement,
    round_up,
)
from dpads.privacy.units import Unit, periods_of
from dpads.runs import migrations
from dpads.runs.database import Database

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
NO_BUDGET = "none"  # In place of a budget: the run is meant to be outside its parent's.
MOST_PLANNED_RUNS = 10_000
_ROUNDING = 1.001  # Another machine may calibrate the same run a little differently.
_KIND = b"dpbu"
_TABLES = (
    "limits (id TEXT NOT NULL, epsilon REAL NOT NULL, delta REAL NOT NULL, runs INTEGER)",
    "entries (id TEXT PRIMARY KEY, entry TEXT NOT NULL)",
    "filter (renyi_share REAL NOT NULL)",  # The first charge writes its one row.
)


class OverspendError(InputError):
    """A run was refused by its budget, and spent nothing."""


@dataclass(frozen=True)
class Entry:
    """One charge.

    Attributes:
        protects: the unit, the adjacency and any user column. All entries of a budget share it.
        epsilon, delta: as the run states them.
        alone: its epsilon at the budget's delta, if it has one.
        roles: by name, whether each column of the run's schema is public or sensitive. It is empty
            if the run has no columns, or if they were not recorded.
        is_share: it takes one of the planned runs.
        is_ancestor: it is charged after its result was seen, because a run builds on it.
        spent: the budget's total once it was charged.
    """

    id: str
    note: str
    protects: str
    epsilon: float
    delta: float
    alone: float | None
    cost: Cost
    period: Period | None
    phases: Phases
    roles: Mapping[str, str]
    is_share: bool = False
    is_ancestor: bool = False
    time: str = ""
    spent: float = 0.0

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        period = None if stored["period"] is None else Period(*stored["period"])
        entry = cls(**stored | {"cost": (cost := Cost(**stored["cost"])), "period": period})
        # SQLite has no checksums, so a damaged value must be noticed here.
        bounds = [bound for bound in (cost.mu, cost.divergence) if bound != math.inf]
        alone = 0 if entry.alone is None else entry.alone
        for amount in (*bounds, cost.slack, cost.divergence_slack, *cost.pure, alone):
            require_between("its cost", amount, 0, 1e100)
        for role in entry.roles.values():
            require_choice("a column's role", role, ROLES)
        if period:
            require_between("its period's start", period.start, -1e300, period.end)
            require_between("its period's end", period.end, period.start, 1e300)
        return entry


class Budget:
    """A limit on the total epsilon of all runs that are given it, however they are chosen.

    Opens the file that `Budget.create` or `dpads budget init` wrote.

    Attributes:
        epsilon, delta: the limit.
        runs: the planned number of equal shares, if any.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        if not self.path.is_file() or not self.path.stat().st_size:
            raise InputError(f"{path} is no budget. `dpads budget init` makes one.")
        self._database = Database(self.path, _KIND, FORMAT_VERSION, (), migrations.upgrade_budget)
        with self._database.transaction() as db:
            limits = db.execute("SELECT id, epsilon, delta, runs FROM limits").fetchone()
        self.id, self.epsilon, self.delta, self.runs = limits
        self._unsettled = PrivacyFilter(self.epsilon, self.delta)

    @classmethod
    def create(
        cls, path: str | PathLike[str], epsilon: float, delta: float, runs: int | None = None
    ) -> Self:
        """Writes a new budget. With `runs`, a run that gives no epsilon gets an equal share."""
        require_between("epsilon", epsilon, 0.01, 1e6)
        require_between("delta", delta, 1e-15, 0.1)
        if runs is not None:
            require_count("runs", runs)
            require_between("runs", runs, 1, MOST_PLANNED_RUNS)
        planned = PrivacyFilter(epsilon, delta)
        if runs and planned.gaussian_share(runs) < 1e-3:
            raise InputError(f"Each of {runs:,} runs would get an epsilon below 0.001. Plan fewer.")
        if planned.most_sampled_runs < (runs or 100):
            log.warning(
                f"At delta {delta:g}, only the Renyi filter admits more than "
                f"{planned.most_sampled_runs} runs with sampling (DP-SGD, Poisson rounds) on the "
                "same rows. For planned shares of those, make one of them the first run."
            )
        limits = (secrets.token_hex(8), float(epsilon), float(delta), runs and int(runs))
        with new_output(Path(path)) as draft:
            try:
                with Database(draft, _KIND, FORMAT_VERSION, _TABLES).transaction() as db:
                    db.execute("INSERT INTO limits VALUES (?, ?, ?, ?)", limits)
            finally:
                Path(f"{draft}-journal").unlink(missing_ok=True)
        return cls(path)

    @property
    def spent(self) -> float:
        """The total so far: with a time column, the worst period's."""
        return _spent(*self._state())

    @property
    def remaining(self) -> float:
        """The limit less `spent`. One more run can usually have a larger epsilon than this."""
        return self.epsilon - self.spent

    @property
    def unit(self) -> Unit | None:
        """What its runs on logs protect. None before its first run, and if that was federated."""
        entries = self._entries()
        return Unit.parse(entries[0].protects.rpartition(" (")[0]) if entries else None

    def to_dict(self) -> dict[str, Any]:
        """What `dpads budget show` prints.

        `share` is the epsilon of each planned run of the default method, and `next_run` the most
        that one more run can have. `filter` is None until the first run has settled it.
        """
        settled, entries = self._state()
        limit = settled or self._unsettled
        spent = _spent(settled, entries)
        groups = _sharing_rows(entries)
        largest = (
            each.largest_next([entry.cost for entry in group])
            for each in _binding(limit, entries)
            for group in groups
        )
        return {
            "id": self.id,
            "epsilon": self.epsilon,
            "delta": self.delta,
            "runs": self.runs,
            "filter": settled and ("renyi" if settled.is_renyi_alone else "union"),
            "share": self.runs and limit.gaussian_share(self.runs),
            "spent": spent,
            "remaining": self.epsilon - spent,
            "next_run": min(largest) if entries else self.epsilon,
            "entries": [
                {name: getattr(entry, name) for name in _SHOWN}
                | {"period": entry.period and entry.period._asdict()}
                for entry in entries
            ],
        }

    def charge(self, statement: Statement, note: str = "") -> None:
        """Charges a run that dpads does not start itself, such as a TFF script's, before it runs.

        Raises `InputError`, and charges nothing, if the run does not fit.
        """
        protects = protected_unit(statement, None)
        entry = self.entry(secrets.token_hex(16), statement.phases, protects, note)
        self.add([replace(entry, is_ancestor=any("run" in phase for phase in statement.phases))])

    def require_charged(self, earlier: Statement, name: object) -> None:
        """Refuses a file that lacks a charge which `earlier` shows: it is an older copy."""
        entries = self._entries()
        charged = [phase for phase in earlier.phases if phase.get("budget") == self.id]
        runs = {phase.get("id") or phase.get("run") for phase in charged}
        named = {phase["entry"] for phase in charged if "entry" in phase}
        stated = (
            earlier.budget["spent"] if earlier.budget and earlier.budget["id"] == self.id else 0
        )
        most_spent = max((entry.spent for entry in entries), default=0)
        if named - {e.id for e in entries} or len(runs) > len(entries) or stated > most_spent:
            raise InputError(
                f"{name} was charged to the budget {self.path}, but this file lacks that charge. "
                "It is an older copy, and may have forgotten other runs too. Use the newest copy."
            )

    def assumptions(self) -> tuple[str, ...]:
        """What the limit rests on, for the statement of a run that was charged."""
        entries = self._entries()
        lines = [ONE_BUDGET_FILE]
        if entries[0].protects.startswith("row") or entries[0].period:
            lines.append(BUDGET_PERIODS)
        if not entries[0].protects.startswith("device"):
            lines.append(SAME_COLUMNS if all(e.roles for e in entries) else UNRECORDED_COLUMNS)
        phases = [phase for entry in entries for phase in entry.phases]
        if any("consent" in phase for phase in phases):
            lines.append(BUDGET_CONSENT)
        if any(phase["mechanism"] in OUTSIDE_MECHANISMS for phase in phases):
            lines.append(BUDGET_TOLD)
        return tuple(lines)

    def entry(
        self,
        id: str,
        phases: Phases,
        protects: str,
        note: str,
        roles: Mapping[str, str] | None = None,
    ) -> Entry:
        """What these phases would be charged."""
        loss, (epsilon, delta) = loss_of(phases), compose(phases)
        periods = set(map(period_of, phases))
        period = periods.pop() if len(periods) == 1 else None
        alone = min(loss.epsilon(self.delta), epsilon if delta <= self.delta else float("inf"))
        if alone < epsilon and self.delta < delta:  # As for a campaign, whose stages are joint.
            epsilon, delta = alone, self.delta
        cost = self._unsettled.cost_of(loss)
        finite = alone if alone < float("inf") else None
        return Entry(id, note, protects, epsilon, delta, finite, cost, period, phases, roles or {})

    def add(self, new: Sequence[Entry], dry_run: bool = False) -> float:
        """Charges all of these or none. One that was charged before is not charged again.

        Returns:
            The total just after the last of them was charged.
        """
        with self._database.transaction() as db:
            limit, charged = self._read(db)
            entries = {entry.id: entry for entry in charged}
            for entry in new:
                if entry.id in entries:
                    _require_paid_for(entry, entries[entry.id])
                    self._require_same_roles(list(entries.values()), entry)
                    continue
                if limit is None:
                    limit = self._settled_by(new)
                    if not dry_run:
                        db.execute("INSERT INTO filter VALUES (?)", (limit.renyi_share,))
                spent = self._require_room(limit, list(entries.values()), entry)
                now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
                entries[entry.id] = paid = replace(entry, time=now, spent=spent)
                if not dry_run:
                    row = entry.id, json.dumps(asdict(paid))
                    db.execute("INSERT INTO entries VALUES (?, ?)", row)
        return entries[new[-1].id].spent if new else 0.0

    def share(self, pending: Sequence[Entry] = (), has_ancestors: bool = False) -> Allowance:
        """What a run that gives no epsilon may spend: as much as each of the planned runs can.

        Args:
            pending: entries that will be charged before that run.
            has_ancestors: the run builds on earlier ones, whose cost it carries.
        """
        if self.runs is None:
            raise InputError(
                f"{self.path} plans no number of runs, so this one needs its own epsilon, such as "
                "--epsilon 1."
            )
        limit, _ = self._state()
        if limit is None and pending:
            limit = self._settled_by(pending)
        if limit is None and not has_ancestors:
            return self._unsettled.first_share(self.runs)
        return (limit or self._unsettled).share(self.runs)

    def _settled_by(self, new: Sequence[Entry]) -> PrivacyFilter:
        """The filter of a budget that begins with these entries."""
        if any(entry.is_ancestor for entry in new):  # A choice now would come after a result.
            return self._unsettled
        first = new[0]
        runs = self.runs if first.is_share else None
        return self._unsettled.settled_by(loss_of(first.phases), runs)

    def _require_room(self, limit: PrivacyFilter, entries: list[Entry], new: Entry) -> float:
        if entries and entries[0].protects != new.protects:
            raise InputError(
                f"{self.path} protects one {entries[0].protects}, and this run one "
                f"{new.protects}. Their epsilons cannot be composed: use a budget for each."
            )
        self._require_same_roles(entries, new)
        after = [*entries, new]
        if periods_of(new.protects.partition(" by ")[0]):
            require_one_time_column([entry.period for entry in after])
        if self.runs and any(sum(e.is_share for e in g) > self.runs for g in _sharing_rows(after)):
            raise OverspendError(
                f"All {self.runs} planned runs of the budget {self.path} have been used on these "
                "rows. Nothing was spent."
            )
        if (spent := _spent(limit, after)) > self.epsilon:
            total = f"epsilon {round_up(spent)}" if spent < float("inf") else "more than its delta"
            raise OverspendError(
                f"This would take the budget {self.path} to {total}, past its limit of epsilon "
                f"{self.epsilon:g}. Nothing was spent. `dpads budget show` says what still fits."
            )
        return spent

    def _require_same_roles(self, entries: Sequence[Entry], new: Entry) -> None:
        """A column that one run may reveal is protected by no total that includes that run."""
        earlier = {name_key(name): role for e in entries for name, role in e.roles.items()}
        for name, role in new.roles.items():
            if earlier.get(name_key(name), role) != role:
                raise InputError(
                    f"The column {name} is {role} here, and was {earlier[name_key(name)]} in an "
                    f"earlier run of the budget {self.path}. One limit cannot hold for both. Give "
                    "it that role again, or leave it out of the schema. Nothing was spent."
                )

    def _entries(self) -> list[Entry]:
        return self._state()[1]

    def _state(self) -> tuple[PrivacyFilter | None, list[Entry]]:
        with self._database.transaction() as db:
            return self._read(db)

    def _read(self, db: sqlite3.Connection) -> tuple[PrivacyFilter | None, list[Entry]]:
        """The filter, once it is settled, and the entries."""
        rows = db.execute("SELECT entry FROM entries ORDER BY rowid").fetchall()
        shares = db.execute("SELECT renyi_share FROM filter").fetchall()
        with naming_damage(f"An entry of {self.path}", passing=()):
            entries = [Entry.from_json(text) for (text,) in rows]
        if not (shares or entries):
            return None, []
        with naming_damage(f"The filter of {self.path}", passing=()):
            [(share,)] = shares
            if share not in RENYI_SHARES:
                raise ValueError(f"{share!r} is no share of delta")
        return replace(self._unsettled, renyi_share=share), entries


BudgetSource: TypeAlias = Budget | str | PathLike[str]
_SHOWN = ("id", "time", "note", "protects", "epsilon", "delta", "spent")


def open_budget(source: BudgetSource | None) -> Budget | None:
    if source is None or isinstance(source, Budget):
        return source
    if source == NO_BUDGET:
        return None
    if not isinstance(source, str | PathLike):
        raise InputError(f"budget takes a Budget or its file, not {source!r}.")
    return Budget(source)


def require_continued(earlier: Statement, name: object, source: BudgetSource | None) -> None:
    """A run that builds on `earlier` is charged to a budget if that was, unless it opts out."""
    budget = open_budget(source)
    if budget:
        budget.require_charged(earlier, name)
    own = (phase for phase in earlier.phases if "run" not in phase and not is_evaluation(phase))
    budgets = [phase["budget"] for phase in own if "budget" in phase]
    if budgets and source is None:
        raise InputError(
            f"{name} was charged to the budget {budgets[0]}, and this run builds on it. Pass that "
            f"budget's file as --budget, or --budget {NO_BUDGET} to spend outside its limit."
        )


def protected_unit(statement: Statement, user_column: str | None) -> str:
    if statement.epsilon is None:
        raise InputError("A run without privacy has no epsilon to charge to a budget.")
    return f"{statement.unit}{f' by {user_column}' if user_column else ''} ({statement.adjacency})"


def _binding(limit: PrivacyFilter, entries: Sequence[Entry]) -> list[PrivacyFilter]:
    """The filters that must all hold.

    The first run, which settled `limit`, may have been chosen from the result of an ancestor that
    was charged later. A total with that ancestor therefore needs the filter that nobody chose.
    """
    if limit.is_renyi_alone and any(entry.is_ancestor for entry in entries):
        return [limit, PrivacyFilter(limit.epsilon, limit.delta)]
    return [limit]


def _spent(limit: PrivacyFilter | None, entries: Sequence[Entry]) -> float:
    if limit is None:
        return 0.0

    def of_group(group: list[Entry]) -> float:
        filtered = max(each.spent([e.cost for e in group]) for each in _binding(limit, entries))
        # A first run cannot have been chosen from results on its rows, so it needs no filter.
        alone = group[0].alone if len(group) == 1 else None
        return filtered if alone is None else min(alone, filtered)

    return max(map(of_group, _sharing_rows(entries)))


def _sharing_rows(entries: Sequence[Entry]) -> list[list[Entry]]:
    return [[entries[n] for n in own] for own in overlapping([e.period for e in entries])]


def _require_paid_for(entry: Entry, charged: Entry) -> None:
    """A resumed run keeps its entry, which must cover it in every way that a total is computed."""

    def amounts(each: Entry) -> list[float]:
        alone = math.inf if each.alone is None else each.alone
        cost = each.cost
        bounds = [cost.mu, cost.slack, cost.divergence, cost.divergence_slack]
        return [each.epsilon, alone, *bounds, *sorted(cost.pure)[::-1]]

    pairs = zip_longest(amounts(entry), amounts(charged), fillvalue=0.0)
    costs_more = any(now > paid * _ROUNDING for now, paid in pairs)
    has_other_rows = charged.period not in (None, entry.period)
    if costs_more or has_other_rows or charged.protects != entry.protects:
        raise InputError(
            "This run was charged for a smaller epsilon or delta, other users or another period "
            "than it now has. Repeat its first command, or start a new run with another --out."
        )
