"""The cost of several runs: one that starts from another's weights, or releases side by side.

A statement lists the phases of the runs before it first. Each of those names its `run`, and says
whether the next run's `data` may overlap with all before it ("same") or not ("disjoint"). A
phase with an `id`, such as a sweep's trial or an evaluation, can be in several releases. One
that is `beside` an id ran on the same data as that run, and is no ancestor of it. One that is
`used_as` something, such as a vocabulary, has no ancestors, wherever in the list it stands.
"""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from dpads.errors import InputError
from dpads.privacy.accounting.composition import (
    Phases,
    branches_of,
    by_unit,
    joint_epsilon,
    loss_of,
    period_of,
    plain_total,
    require_one_time_column,
)
from dpads.privacy.accounting.guarantee import Adjacency, warn_of_large_delta
from dpads.privacy.statements.statement import (
    FIRST_WEIGHTS,
    INHERITED,
    NOT_ADAPTIVE,
    SAME_TIMES,
    SEEDED,
    Statement,
    round_up,
)
from dpads.privacy.units import periods_of

log = logging.getLogger(__name__)

RELATIONS = ("same", "disjoint", "public")


def with_total(statement: Statement, phases: Phases, delta: float | None = None) -> Statement:
    """The statement with these phases, and the tighter of their joint and their summed epsilon.

    Args:
        delta: at which to state the total; by default the largest of any one phase.
    """
    if periods_of(statement.unit):
        require_one_time_column(map(period_of, phases))
    epsilon_sum, delta_sum = plain_total(phases)
    at = max((phase["delta"] for phase in phases), default=0.0) if delta is None else delta
    joint = joint_epsilon(phases, at)
    accountant = None
    assumptions = [line for line in statement.assumptions if line not in (NOT_ADAPTIVE, SAME_TIMES)]
    if joint < epsilon_sum * (1 - 1e-9) or (delta is not None and delta < delta_sum):
        if joint == math.inf:
            raise InputError(f"These runs have no epsilon at delta {at:g}. Use a larger delta.")
        accountant = "their privacy loss distributions"
        if loss_of(phases).is_gaussian:
            accountant = "Gaussian differential privacy"
        assumptions.append(NOT_ADAPTIVE)
        if len(by_unit(phases)) > len(branches_of(phases)):
            assumptions.append(SAME_TIMES)
    epsilon, delta = (joint, at) if accountant else (epsilon_sum, delta_sum)
    scope = dict(statement.scope)
    if "formal_statement" in scope:
        scope["formal_statement"] = f"({round_up(epsilon)}, {delta:g})-DP with the other runs."
    return replace(
        statement,
        epsilon=epsilon,
        delta=delta,
        phases=tuple(phases),
        scope=scope,
        assumptions=tuple(assumptions),
        accountant=accountant,
        epsilon_sum=epsilon_sum,
        delta_sum=delta_sum,
    )


def require_composable(earlier: Statement, unit: str, adjacency: str, name: object) -> None:
    if earlier.epsilon is None:
        raise InputError(f"{name} was trained without privacy, so no epsilon bounds the total.")
    if (earlier.unit, earlier.adjacency) != (unit, adjacency):
        raise InputError(
            f"{name} protects one {earlier.unit} ({earlier.adjacency}), and its epsilon cannot be "
            f"added to one for a {unit} ({adjacency})."
        )


def after(
    own: Statement, earlier: Statement, run: str, relation: str | None, taken: str = FIRST_WEIGHTS
) -> Statement:
    """`own`, for a model that has `taken` something of the release `run`.

    Without `relation`, it makes no claim of both.
    """
    older = tuple(line for line in earlier.not_covered if line.startswith(INHERITED))
    if own.epsilon is None:  # A later run may declare this one's data public, but not its parent's.
        spent = _ancestors(earlier) if relation == "public" else earlier
        line = [_left_out(spent, spent.unit, taken)] if spent else []
        return replace(own, not_covered=(*own.not_covered, *older, *line))
    alike = (earlier.unit, earlier.adjacency) == (own.unit, own.adjacency)
    if relation == "public":
        public = f"{taken} come from the run {run}, whose data was declared public."
        own = replace(own, assumptions=(*own.assumptions, public))
        ancestors = _ancestors(earlier)
        if not ancestors:
            return replace(own, not_covered=(*own.not_covered, *older))
        earlier = ancestors
        run = ancestors.phases[-1]["run"]
        relation = "same" if alike else None
    elif relation == "disjoint" and any("run" in phase for phase in earlier.phases):
        log.warning("The earlier run has ancestors. Their data must be disjoint from this too.")
    if relation is None or (relation == "disjoint" and (earlier.epsilon is None or not alike)):
        left_out = _left_out(earlier, own.unit, taken)
        return replace(own, not_covered=(*own.not_covered, *older, left_out))
    return _composed(own, earlier, run, relation, taken)


def using(own: Statement, used: Statement, run: str, role: str) -> Statement:
    """`own`, for a run that uses the release `run`, made from the same data, as its `role`.

    If an ancestor has used that release too, its cost is there already.
    """
    if own.epsilon is None:
        return replace(own, not_covered=(*own.not_covered, _left_out(used, used.unit)))
    require_composable(used.under(own.adjacency), own.unit, own.adjacency, f"The {role} run")
    if any(phase.get("run") == run for phase in own.phases):
        return own
    phases = (
        *(phase for phase in own.phases if "run" in phase),
        *({"run": run, "data": "same", "used_as": role, **phase} for phase in used.phases),
        *(phase for phase in own.phases if "run" not in phase),
    )
    claim = f"The {role} comes from the run {run}. Its cost is included."
    total = with_total(_with_terms(own, used, claim), phases)
    _warn_of_total_delta(total, [own, used])
    return total


def _ancestors(earlier: Statement) -> Statement | None:
    """What still counts when a run's own data is declared public: what its parents spent."""
    own = {phase.get("id") for phase in earlier.phases if "run" not in phase} - {None}
    before = (p for p in earlier.phases if "run" in p and p.get("beside") not in own)
    phases = tuple({**phase, "data": "same"} for phase in before)
    return with_total(earlier, phases) if phases else None


def _composed(own: Statement, earlier: Statement, run: str, relation: str, taken: str) -> Statement:
    try:
        require_composable(earlier, own.unit, own.adjacency, "The earlier run")
    except InputError as error:
        raise InputError(
            f"{error} If its data is public, or it and its ancestors' share no {own.unit} with "
            "this run's, pass --init-data public or disjoint."
        ) from None
    phases = (*({"run": run, "data": relation, **phase} for phase in earlier.phases), *own.phases)
    claim = {
        "same": "Its cost is included.",
        "disjoint": f"No {own.unit} of this run's data is in an earlier run's, as was declared, so "
        "the larger cost holds.",
    }[relation]
    both = _with_terms(own, earlier, f"{taken} come from the run {run}. {claim}")
    total = with_total(both, phases)
    if relation == "same":
        _warn_of_total_delta(total, [own, earlier])
    return total


def _with_terms(own: Statement, earlier: Statement, claim: str) -> Statement:
    """`own` with the earlier run's assumptions and exclusions too."""
    seeded = (line for line in earlier.assumptions if line == SEEDED)
    assumptions = (*seeded, *own.assumptions, *earlier.assumptions, claim)
    return replace(
        own,
        assumptions=tuple(dict.fromkeys(assumptions)),
        not_covered=tuple(dict.fromkeys((*own.not_covered, *earlier.not_covered))),
    )


def side_by_side(
    releases: Sequence[tuple[str, Statement]], delta: float | None = None
) -> Statement:
    """The cost of runs, each given with its id, on data that may overlap.

    A copy of a release counts once, and so does a shared parent. An id follows from the weights,
    which two runs can share, so a run is known by its id and by all that it and its ancestors ran.

    Args:
        delta: at which to state the total; by default the largest of any one mechanism.
    """
    statements = [statement for _, statement in releases]
    first = next((s for s in statements if s.adjacency != Adjacency.EITHER), statements[0])
    by_run: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run, statement in releases:
        narrowed = statement.under(first.adjacency)
        require_composable(narrowed, first.unit, first.adjacency, f"The run {run}")
        ran: list[object] = []
        for (name, own_id), group in groupby(
            statement.phases, lambda phase: (phase.get("run"), phase.get("id"))
        ):
            phases = [{"run": name or run, **phase, "data": "same"} for phase in group]
            steps = [sorted(p for p in phase.items() if p[0] != "used_as") for phase in phases]
            ran += steps
            history = steps if "used_as" in phases[0] else ran
            key = (own_id, "") if own_id else (name or run, json.dumps(history))
            by_run[key] = max(by_run.get(key, []), phases, key=len)
    every = replace(
        Statement.not_private(),
        unit=first.unit,
        adjacency=first.adjacency,
        scope={"protected": "what every one of these runs protects."},
        assumptions=tuple(dict.fromkeys(line for s in statements for line in s.assumptions)),
        not_covered=tuple(dict.fromkeys(line for s in statements for line in s.not_covered)),
    )
    total = with_total(every, [phase for own in by_run.values() for phase in own], delta)
    _warn_of_total_delta(total, statements)
    return total


def _warn_of_total_delta(total: Statement, parts: Sequence[Statement]) -> None:
    units = max(part.units or 0 for part in parts)
    warn_of_large_delta(total.delta or 0, units, "The total delta")


def _left_out(earlier: Statement, unit: str, taken: str = FIRST_WEIGHTS) -> str:
    cost = "without privacy"
    if earlier.epsilon is not None:
        cost = (
            f"at epsilon {round_up(earlier.epsilon)} and delta {earlier.delta:g} for one "
            f"{earlier.unit}"
        )
        if SEEDED in earlier.assumptions:
            cost += ", with a seed that must stay secret"
        if any("consent" in phase for phase in earlier.phases):
            cost += ", and on consenting rows without noise"
        if any("added_by" in phase for phase in earlier.phases):
            cost += ", as far as dpads was told"
    others = "people" if unit == "none" else f"{unit}s"
    return (
        f"{taken}, which come from an earlier run trained {cost}. This guarantee stands "
        f"alone only if that run's data is public or from other {others}."
    )
