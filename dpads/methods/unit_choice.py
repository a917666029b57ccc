"""Which unit a run protects: the one asked for, that of what it continues, or else the user."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dpads.data.schema import Schema, name_key
from dpads.errors import InputError
from dpads.methods.rows import DataOptions
from dpads.privacy.units import Periods, Unit
from dpads.runs.budget import Budget
from dpads.runs.parent import Parent


class _Earlier(NamedTuple):
    """Something that a run continues.

    Attributes:
        refusal: why the run may not have another unit, and the remedy. None if it may.
    """

    name: str
    unit: Unit
    refusal: str | None


def settled(
    options: DataOptions,
    schema: Schema,
    *,
    private: bool = True,
    begun: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    parent: Parent | None = None,
) -> DataOptions:
    """`options` with the unit spelled out. A run without privacy is by row unless it is told.

    Args:
        begun: the `unit_record` of the checkpoint or the sweep that the run goes on from.
    """
    begun = begun or {}
    continued = list(_continued(begun, budget, parent) if private else _continued(begun))
    declared = schema.find("user")
    usual = Unit(declared.name if declared and private else None)
    unit = _chosen(options, schema, continued[0].unit if continued else usual)
    for earlier in continued:
        if earlier.refusal and _key(earlier.unit) != _key(unit):
            raise InputError(
                f"{earlier.name} protects one {earlier.unit}, and this run one {unit}. "
                f"{earlier.refusal}"
            )
    most_rows = options.max_rows_per_user or begun.get("max_rows_per_user")
    return replace(options, **unit.settings(), max_rows_per_user=most_rows)


def _chosen(options: DataOptions, schema: Schema, usual: Unit) -> Unit:
    """What was asked for, and `usual` for the rest."""
    if options.unit == "row":
        return Unit()
    period = options.period
    if period is None and options.unit != "user":  # Which by itself asks for whole users.
        period = usual.settings()["period"]
    user_column = options.user_column or usual.user_column
    return replace(options, user_column=user_column, period=period).unit_in(schema)


def _continued(
    begun: Mapping[str, Any], budget: Budget | None = None, parent: Parent | None = None
) -> Iterator[_Earlier]:
    keep = "Leave out --unit, --user-column and --period to keep that unit"
    if begun:
        refusal = f"{keep}, or start anew with another --out."
        yield _Earlier("What was begun in --out", Unit.of(begun), refusal)
    of_budget = budget.unit if budget else None
    if budget and of_budget:
        refusal = "Their epsilons cannot be composed: use a budget for each."
        yield _Earlier(str(budget.path), of_budget, refusal)
    if parent and _has_a_unit_to_keep(parent):
        refusal = (
            f"Their epsilons cannot be added. {keep}. If the earlier run's data is public, or "
            "shares no one with this run's, pass --init-data public or disjoint."
        )
        name = f"The earlier run {parent.release.id}"
        is_composed = parent.relation == "same"
        yield _Earlier(name, Unit.of(parent.release.settings), refusal if is_composed else None)


def _has_a_unit_to_keep(parent: Parent) -> bool:
    """A parent whose data is declared public still carries the cost of its own ancestors."""
    privacy = parent.release.privacy
    is_central = Unit.of(parent.release.settings).name == privacy.unit
    has_ancestors = any("run" in phase for phase in privacy.phases)
    return is_central and (parent.relation != "public" or has_ancestors)


def _key(unit: Unit) -> tuple[str | None, Periods | None]:
    return unit.user_column and name_key(unit.user_column), unit.periods
