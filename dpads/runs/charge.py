"""One run's charge to a budget, which is paid exactly once however often the run is resumed."""

import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np

from dpads.data.formats.times import is_one_clock
from dpads.data.schema import Schema, name_key
from dpads.errors import InputError
from dpads.privacy.accounting.composition import Period
from dpads.privacy.statements.statement import Statement
from dpads.privacy.units import Unit
from dpads.runs.budget import Budget, Entry, OverspendError, protected_unit
from dpads.runs.checkpoint import Checkpoint, OpenRun

log = logging.getLogger(__name__)


@dataclass
class Charge:
    """The cost of `statement`: the run's own phases, and those of ancestors not yet charged.

    Attributes:
        note: says what the run is, in the budget's list.
        is_share: the run takes one of the budget's planned runs.
        schema: of a run on a log, whose columns' roles the budget holds its other runs to.
        id: of its entry. A checkpoint keeps it, so that a resume finds that entry.
    """

    budget: Budget
    statement: Statement
    note: str
    user_column: str | None = None
    is_share: bool = False
    schema: Schema | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    def entries(self) -> Iterator[Entry]:
        protects = protected_unit(self.statement, self.user_column)
        phases = self.statement.phases
        columns = self.schema.columns if self.schema else ()
        roles = {column.name: column.role for column in columns if column.kind != "ignored"}
        roles |= dict.fromkeys(self.schema.conversion_times if self.schema else (), "sensitive")
        roles |= dict.fromkeys(self.statement.once_public, "public")
        for (run, own_id), group in groupby(phases, lambda p: (p.get("run"), p.get("id"))):
            own = [{k: v for k, v in p.items() if k not in ("run", "data")} for p in group]
            if run is None:
                entry = self.budget.entry(self.id, own, protects, self.note, roles)
                yield replace(entry, is_share=self.is_share)
            elif own[0].get("budget") != self.budget.id:
                name = json.dumps([own_id or run, own], sort_keys=True).encode()
                id = hashlib.sha256(name).hexdigest()[:32]
                entry = self.budget.entry(id, own, protects, f"the earlier run {run}", roles)
                yield replace(entry, is_ancestor=True)

    def pay(self) -> None:
        self._spent = self.budget.add(list(self.entries()))

    def stated(self, statement: Statement) -> Statement:
        """`statement` with this entry, the budget's limit, and its total when this was paid."""
        limit = {name: getattr(self.budget, name) for name in ("id", "epsilon", "delta")}
        phases = (
            each if "run" in each else {**each, "entry": self.id} for each in statement.phases
        )
        assumptions = dict.fromkeys([*statement.assumptions, *self.budget.assumptions()])
        return replace(
            statement,
            phases=tuple(phases),
            assumptions=tuple(assumptions),
            budget={**limit, "spent": self._spent},
        )


def marked(statement: Statement, budget: Budget | None, period: Period | None = None) -> Statement:
    """A run's own statement, whose phases say what budget and what period they are charged to."""
    marks: dict[str, Any] = {}
    if budget:
        protected_unit(statement, None)  # Refuses a run without privacy.
        marks["budget"] = budget.id
    if period:
        marks["period"] = list(period)
    return replace(statement, phases=tuple({**phase, **marks} for phase in statement.phases))


def public_time(schema: Schema) -> tuple[str, ...]:
    """The name of the time column, if a period can be taken from it."""
    column = schema.find("time")
    return (column.name,) if column and column.role == "public" else ()


def period_charged(unit: Unit, schema: Schema, *times: Any) -> Period | None:
    """The stretch of time that holds every unit with a row at one of these times; None for all.

    A run that reads a part of a user's week spends on that whole week, so that another run, which
    reads the rest of it, is composed with this one.
    """
    if not unit.periods:
        return None if unit.user_column else period_covered(schema, *times)
    start = min(own.min() for own in times)
    end = max(own.max() for own in times)
    return Period(name_key(public_time(schema)[0]), *unit.periods.widened(start, end))


def period_covered(schema: Schema, *times: np.ndarray | None) -> Period | None:
    """Of the rows with these times, for a row-level guarantee."""
    if not (names := public_time(schema)):
        return None
    known = [own for own in times if own is not None and np.isfinite(own).all()]
    if len(known) < len(times):
        log.warning(f"Some rows have no {names[0]}, so this is charged to every period.")
        return None
    start, end = min(own.min() for own in known), max(own.max() for own in known)
    if not all(is_one_clock(own, schema.named(names[0])) for own in known):
        log.warning(
            f"{names[0]} holds dates in digits, or numbers in several units, so this is charged "
            "to every period. Set the column's format or unit, and prepare any store again."
        )
        return None
    return Period(name_key(names[0]), float(start), float(end))


def begin(folder: OpenRun | None, charge: Charge | None, first: Callable[[], Checkpoint]) -> None:
    """Stores a new run's first checkpoint, then pays. Nothing may be drawn before this returns.

    In that order, a run that was charged can always be resumed, and one that is resumed pays
    unless it has. Save each later checkpoint through `recorded`.
    """
    saved = folder.load() if folder else None
    is_new = saved is None
    if folder and saved:
        _continue(charge, saved.progress.get("charge"), folder)
    if folder and not (saved and saved.identity):
        if charge:
            charge.budget.add(list(charge.entries()), dry_run=True)
        folder.save(recorded(first(), charge))
    try:
        if charge:
            charge.pay()
    except OverspendError:  # Another run came first.
        if folder and is_new:
            folder.discard_checkpoint()
        raise


def recorded(checkpoint: Checkpoint, charge: Charge | None) -> Checkpoint:
    if charge is None:
        return checkpoint
    record = {"budget": charge.budget.id, "id": charge.id}
    return replace(checkpoint, progress={**checkpoint.progress, "charge": record})


def _continue(charge: Charge | None, record: Mapping[str, Any] | None, folder: OpenRun) -> None:
    if (charge and charge.budget.id) != (record and record["budget"]):
        began = f"with the budget {record['budget']}" if record else "without a budget"
        raise InputError(f"{folder.path} began {began}. Repeat its first command with --resume.")
    if charge and record:
        charge.id = record["id"]
