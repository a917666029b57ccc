"""Composition: the cost of several mechanisms together.

A `Ledger` holds the events of one run. A statement holds them as phases, beside those of the runs
before it. Phases on disjoint data or on separate periods share no unit, so the total is that of the
unit which they cost most.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from dpads.errors import InputError, naming_damage
from dpads.privacy.accounting.blt import Blt
from dpads.privacy.accounting.events import (
    OUTSIDE_MECHANISMS,
    Event,
    GaussianSums,
    GaussianSumsAndSgd,
    KaryRandomizedResponse,
    LaplaceSums,
    OutsideNoise,
    RandomizedResponse,
    SampledGaussian,
    TrieSums,
)
from dpads.privacy.accounting.filter import Tuning
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss
from dpads.privacy.accounting.tree import Tree
from dpads.privacy.accounting.zcdp import Independent, ScheduledGaussian

# Between these sizes lie small counts or YYYYMMDD, and Unix seconds, milliseconds and so on.
_UNIT_BOUNDS = (1e8, 1e11, 1e14, 1e17)

Phases = Sequence[Mapping[str, Any]]


def compose(events: Iterable[Mapping[str, Any]]) -> tuple[float, float]:
    """The total epsilon and delta, by basic composition: each is the sum.

    The phases of one run are added here. Several runs cost less by their `loss_of`.

    Args:
        events: as `Event.describe` gives them, under one adjacency. A whole statement will do too.
    """
    epsilon = delta = 0.0
    for event in events:
        epsilon += event["epsilon"]
        delta += event["delta"]
    return epsilon, delta


def loss_of(events: Iterable[Mapping[str, Any]]) -> PrivacyLoss:
    """The joint privacy loss of events, as `Event.describe` gives them."""
    return sum((event_of(event).loss for event in events), PrivacyLoss())


def event_of(described: Mapping[str, Any]) -> Event:
    """The inverse of `Event.describe`."""
    with naming_damage("The record of a mechanism"):
        return _event_of(described)


def _event_of(described: Mapping[str, Any]) -> Event:
    name = described["mechanism"]
    if name == "randomized-response":
        return RandomizedResponse(described["epsilon"], described.get("labels", 1))
    if name == "k-ary-randomized-response":
        answers = tuple(described["answers"])
        return KaryRandomizedResponse(described["epsilon"], described["labels"], answers)
    if name == "laplace-sums":
        return LaplaceSums(described["epsilon"])
    if name in OUTSIDE_MECHANISMS:
        return OutsideNoise(name, described["epsilon"], described["added_by"])
    if name == "gaussian-sums":
        return GaussianSums(described["mu"], described["delta"])
    if name == "prefix-trie":
        return TrieSums(described["mu"], described["delta"])
    if name == "tuning":
        return Tuning(*(described[key] for key in ("mu", "pure_epsilon", "runs", "delta")))
    noise = described["noise_multiplier"]
    delta = described["delta"]
    if name == "poisson-gaussian":
        sampling = described["sampling_rate"], described["steps"]
        return SampledGaussian(noise, *sampling, delta, Adjacency(described["adjacency"]))
    if name == "gaussian-sums-and-poisson-gaussian":
        sampling = described["sampling_rate"], described["steps"]
        return GaussianSumsAndSgd(described["mu"], SampledGaussian(noise, *sampling, delta))
    strategies: dict[str, Any] = {"gaussian": Independent(), "tree": Tree()}
    if name == "blt":
        strategies[name] = Blt(tuple(described["buffer_decay"]), tuple(described["output_scale"]))
    if name not in strategies:
        raise InputError(f"The mechanism {name!r} is not known to this dpads.")
    segments = tuple(described["rounds_between_restarts"])
    limits = described["min_separation"], described["max_participation"]
    return ScheduledGaussian(noise, strategies[name], segments, *limits, delta)


@dataclass(frozen=True)
class Ledger:
    """Events over the same data, under one adjacency."""

    adjacency: Adjacency
    events: tuple[Event, ...] = ()

    def __post_init__(self) -> None:
        for event in self.events:
            if event.adjacency != self.adjacency:
                raise InputError(
                    f"An epsilon under {event.adjacency} adjacency cannot be added to one under "
                    f"{self.adjacency}: they compare different neighbours."
                )

    @property
    def epsilon(self) -> float:
        return compose(event.describe() for event in self.events)[0]

    @property
    def delta(self) -> float:
        return compose(event.describe() for event in self.events)[1]


class Period(NamedTuple):
    """The first and the last value of a public time column, both included."""

    column: str
    start: float
    end: float

    @property
    def clock(self) -> tuple[str, int]:
        """Periods can be compared only if this is equal: the column, and its likely unit."""
        return self.column, sum(abs(self.end) >= bound for bound in _UNIT_BOUNDS)

    def __str__(self) -> str:
        def show(time: float) -> str:
            if not _UNIT_BOUNDS[0] <= time < _UNIT_BOUNDS[1]:
                return f"{time:.15g}"
            return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}"

        return f"{show(self.start)} to {show(self.end)}"


def overlapping(periods: Sequence[Period | None]) -> list[tuple[int, ...]]:
    """The sets of runs, by index, that one unit can be in. Any other such set is within one.

    A run without a period, or on another clock than the first period's, can hold every row.
    """
    clock = next((period.clock for period in periods if period), None)
    timed = {n: period for n, period in enumerate(periods) if period and period.clock == clock}

    def covering(time: float) -> tuple[int, ...]:
        every = range(len(periods))
        return tuple(n for n in every if n not in timed or timed[n].start <= time <= timed[n].end)

    return list(dict.fromkeys(map(covering, [period.start for period in timed.values()] or [0])))


def require_one_time_column(periods: Iterable[Period | None]) -> None:
    """For runs whose unit is a user's period: another time would make other units of the rows."""
    columns = sorted({period.column for period in periods if period})
    if len(columns) > 1:
        raise InputError(
            f"These runs cut users' periods by different time columns, {' and '.join(columns)}, so "
            "their epsilons cannot be composed. Use the same column, under the same name."
        )


def plain_total(phases: Phases) -> tuple[float, float]:
    """Epsilon and delta: sums over data that may overlap, and the larger over disjoint data."""
    sums = [compose(branch) for branch in branches_of(phases)]
    return max(epsilon for epsilon, _ in sums), max(delta for _, delta in sums)


def joint_epsilon(phases: Phases, delta: float) -> float:
    """The epsilon at `delta` of the unit that the phases cost most."""
    return max(_epsilon(own, delta) for own in by_unit(phases))


def true_positive_rates(phases: Phases, false_positive_rates: Iterable[float]) -> np.ndarray:
    """What the best attack on one unit can reach, by the whole privacy curve."""
    alphas = np.array(list(false_positive_rates))
    losses = dict.fromkeys(map(loss_of, by_unit(phases)))
    return np.max([loss.true_positive_rates(alphas) for loss in losses], axis=0)


def by_unit(phases: Phases) -> list[Phases]:
    """The sets of phases that can have read one and the same unit."""
    return [
        [branch[index] for index in indices]
        for branch in branches_of(phases)
        for indices in overlapping([period_of(phase) for phase in branch])
    ]


def is_evaluation(phase: Mapping[str, Any]) -> bool:
    return phase.get("stage") == "evaluation"


def period_of(phase: Mapping[str, Any]) -> Period | None:
    return Period(*phase["period"]) if "period" in phase else None


def branches_of(phases: Phases) -> list[list[Mapping[str, Any]]]:
    """A run on data that was declared disjoint from all before it starts a new branch.

    No such declaration is about an evaluation's rows, so an evaluation is in every branch.
    """
    branches: list[list[Mapping[str, Any]]] = [[]]
    relation = "same"
    training = (phase for phase in phases if not is_evaluation(phase))
    for (_, following), group in groupby(training, lambda p: (p.get("run"), p.get("data"))):
        own = list(group)
        branches = [*branches, own] if relation == "disjoint" else [b + own for b in branches]
        relation = following
    return [[*branch, *filter(is_evaluation, phases)] for branch in branches]


def _epsilon(phases: Phases, delta: float) -> float:
    epsilon_sum, delta_sum = compose(phases)
    summed = epsilon_sum if delta_sum <= delta else np.inf
    if len(phases) == 1 and delta_sum == delta:
        return summed
    return min(summed, loss_of(phases).epsilon(delta))
