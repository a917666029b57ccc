"""Privacy filters: limits that hold even if each run is chosen from earlier runs' results.

Composing privacy loss distributions is not valid then. Adding the squares of Gaussian DP's mu up to
a fixed limit is (Smith and Thakurta, 2022, "Fully Adaptive Composition for Gaussian Differential
Privacy"). So is adding epsilons that have no delta, and adding Rényi divergences of a fixed order.

Under a budget's `PrivacyFilter`, runs go on while any one of several such filters holds. Each has a
share of delta, so by the union bound the limit holds whichever of them the runs end in. The shares
are settled by the first run's settings, before there is any result. docs/budgets.md has the
argument. `Tuning` is one filter for trials, their scores and the last run.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, TypeVar

from scipy import optimize, special

from dpads.errors import InputError
from dpads.privacy.accounting import renyi
from dpads.privacy.accounting.calibration import Allowance, rounded_down
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_epsilon, gaussian_mu
from dpads.privacy.accounting.pld import MIN_DELTA

T = TypeVar("T")

# Shares of delta: for the Gaussian filter, for the mixed and the Rényi filters together, and for
# sampled runs' slack. A Rényi filter that is alone has all three.
_GAUSSIAN = 0.9
_MIXED_AND_RENYI = 0.08
_SLACK = 0.02
_RENYI_BESIDE = 0.02
_RENYI_ALONE = 1.0
RENYI_SHARES = (0.0, _RENYI_BESIDE, _RENYI_ALONE)

_RENYI_SLACK = 0.05  # The part of the Rényi filter's own share that is for tunings' slack.
_MIXED_FILTERS = 16
_MOST_SAMPLED_RUNS = 1000
_CLEAR_GAIN = 1.1  # In epsilon. The Rényi filter alone costs Gaussian runs about 6% of theirs.


@dataclass(frozen=True)
class Cost:
    """A run as the filters see it.

    Attributes:
        mu, pure, slack: it is mu-GDP except with the chance `slack`, beside the epsilons `pure`.
        divergence, divergence_slack: all of it has this Rényi divergence at the filter's order,
            except with that chance.
    """

    mu: float
    pure: tuple[float, ...]
    slack: float
    divergence: float = math.inf
    divergence_slack: float = 0.0

    @classmethod
    def of(cls, loss: PrivacyLoss, slack: float) -> "Cost":
        """`slack` is used only if the loss has sampled steps, which are not exactly Gaussian."""
        if not loss.sampled:
            return cls(loss.mu, loss.pure, loss.slack)
        mu = PrivacyLoss(loss.mu, (), loss.sampled).gaussian_bound(slack)
        return cls(mu, loss.pure, loss.slack + slack)


@dataclass(frozen=True)
class PrivacyFilter:
    """A union of filters within (epsilon, delta).

    Attributes:
        renyi_share: the Rényi filter's share of delta, one of `RENYI_SHARES`. It must not change
            once a run has had a result.
    """

    epsilon: float
    delta: float
    renyi_share: float = _RENYI_BESIDE

    @functools.cached_property
    def order(self) -> float:
        return renyi.best_order(self.epsilon, self.delta)

    @property
    def is_renyi_alone(self) -> bool:
        return self.renyi_share == _RENYI_ALONE

    def cost_of(self, loss: PrivacyLoss) -> Cost:
        return replace(
            Cost.of(loss, sampled_slack(self.delta)),
            divergence=renyi.divergence(loss, self.order),
            divergence_slack=loss.slack,
        )

    def spent(self, costs: Sequence[Cost]) -> float:
        """The epsilon that these runs take up. They may go ahead if it is within the limit."""
        by_renyi = self._spent_by_renyi(costs)
        if not self.is_renyi_alone:
            return min(by_renyi, self._spent_by_others(costs))
        if by_renyi > self.epsilon:
            return by_renyi
        # The order suits a full budget. Other bounds admit nothing, but describe a few runs better.
        return min(by_renyi, PrivacyFilter(self.epsilon, self.delta)._spent_by_others(costs))

    def settled_by(self, first: PrivacyLoss, runs: int | None) -> "PrivacyFilter":
        """The filter of a budget whose first run is this, as one of so many planned `runs` or not.

        It is the Rényi filter alone if that admits clearly more of such runs than the others do.
        """
        if not first.sampled:
            return self
        alone = replace(self, renyi_share=_RENYI_ALONE)
        cost = self.cost_of(first)
        fitting = math.floor(alone._renyi_room / cost.divergence)
        copies = runs or min(fitting, _MOST_SAMPLED_RUNS)
        by_others = self._spent_by_others([cost] * copies)
        return alone if copies <= fitting and by_others > _CLEAR_GAIN * self.epsilon else self

    def share(self, runs: int) -> Allowance:
        """For each of so many runs. One kind of filter measures them, so that any mix fits."""
        if runs == 1:  # A unit's only run needs no filter.
            guess = PrivacyFilter(self.epsilon, self.delta).gaussian_share(1)
            return Allowance(guess, self.delta, lambda own: own.epsilon(self.delta) / self.epsilon)

        def by_renyi(loss: PrivacyLoss) -> float:
            if not self._has_room_for_slack(runs * loss.slack):
                return math.inf
            divergence = runs * renyi.divergence(loss, self.order)
            return math.sqrt(divergence / self._renyi_room) * (1 + 1e-9)

        def by_others(loss: PrivacyLoss) -> float:
            costs = [Cost.of(loss, sampled_slack(self.delta))] * runs
            return self._spent_by_others(costs) / self.epsilon * (1 + 1e-9)

        load = by_renyi if self.is_renyi_alone else by_others
        return Allowance(self.gaussian_share(runs), self.delta, load)

    def first_share(self, runs: int) -> Allowance:
        """For a budget's first run: its `share` of the filter that it will settle."""
        usual = self.share(runs)
        return (
            usual if runs == 1 else _FirstShare(usual.epsilon, self.delta, usual.load, self, runs)
        )

    def largest_next(self, costs: Sequence[Cost]) -> float:
        """An epsilon that one more Gaussian run can have, at the limit's delta."""

        def excess(mu: float) -> float:
            return min(self.spent([*costs, self.cost_of(PrivacyLoss(mu))]) - self.epsilon, 1.0)

        if excess(1e-9) > 0:
            return 0.0
        mu = optimize.bisect(excess, 1e-9, 2 * gaussian_mu(self.epsilon, self.delta))
        return gaussian_epsilon(mu * (1 - 1e-6), self.delta)

    @property
    def most_sampled_runs(self) -> int:
        """How many runs with sampling the Gaussian and mixed filters have the slack for."""
        return math.floor(_SLACK * self.delta / sampled_slack(self.delta) + 1e-6)

    def gaussian_share(self, runs: int) -> float:
        """The epsilon of each of so many equal Gaussian runs."""
        if self.is_renyi_alone:
            mu = math.sqrt(2 * self._renyi_room / self.order)
        else:
            mu = gaussian_mu(self.epsilon, _GAUSSIAN * self.delta)
        return gaussian_epsilon(mu / math.sqrt(runs), self.delta)

    def _spent_by_others(self, costs: Sequence[Cost]) -> float:
        """By the best of the Gaussian, the mixed and the pure filters."""
        mu = math.hypot(*(cost.mu for cost in costs))
        pure = [epsilon for cost in costs for epsilon in cost.pure]
        if math.fsum(cost.slack for cost in costs) > _SLACK * self.delta * (1 + 1e-9):
            return math.inf
        as_gaussian = gaussian_epsilon(
            math.hypot(mu, *map(_mu_of_pure, pure)), _GAUSSIAN * self.delta
        )
        mixed = math.fsum(pure)
        if mu:  # The filter that sets aside the least whole number of parts for the pure epsilons.
            part = self.epsilon / _MIXED_FILTERS
            mixed = math.ceil(mixed / part) * part
            of_mixed = _MIXED_AND_RENYI - self.renyi_share
            mixed += gaussian_epsilon(mu, of_mixed * self.delta / _MIXED_FILTERS)
        return min(as_gaussian, mixed)

    def _spent_by_renyi(self, costs: Sequence[Cost]) -> float:
        slack = math.fsum(cost.divergence_slack for cost in costs)
        if not (self.renyi_share and self._has_room_for_slack(slack)):
            return math.inf
        return max(math.fsum(cost.divergence for cost in costs) + self._conversion, 0.0)

    def _has_room_for_slack(self, slack: float) -> bool:
        return slack <= _RENYI_SLACK * self.renyi_share * self.delta

    @property
    def _conversion(self) -> float:
        return renyi.conversion(self.order, (1 - _RENYI_SLACK) * self.renyi_share * self.delta)

    @property
    def _renyi_room(self) -> float:
        """The most that the divergences may add up to."""
        return self.epsilon - self._conversion


@dataclass(frozen=True)
class _FirstShare(Allowance):
    """Fills each filter's share apart, so that a resume finds the same plan in the settled one."""

    limit: PrivacyFilter
    runs: int

    def fill(self, plan: Callable[[float], tuple[T, PrivacyLoss]]) -> tuple[float, T]:
        plan = functools.cache(plan)
        _, loss = plan(rounded_down(self.epsilon))
        if loss.sampled and self.load(loss) > _CLEAR_GAIN:
            alone = replace(self.limit, renyi_share=_RENYI_ALONE)
            with suppress(InputError):  # If nothing fits there, the other filters may have room.
                epsilon, planned = alone.share(self.runs).fill(plan)
                if self.limit.settled_by(plan(epsilon)[1], self.runs).is_renyi_alone:
                    return epsilon, planned
        return super().fill(plan)


def sampled_slack(delta: float) -> float:
    """The part of `delta` that one sampled run takes to count as Gaussian."""
    return max(_SLACK * delta / _MOST_SAMPLED_RUNS, MIN_DELTA)


def _mu_of_pure(epsilon: float) -> float:
    """Every epsilon-DP mechanism is mu-GDP with mu = -2 Φ⁻¹(1 / (1 + e^epsilon))."""
    return float(-2 * special.ndtri_exp(special.log_expit(-epsilon)))


@dataclass(frozen=True)
class Tuning:
    """At most `runs` runs that are together mu-GDP, beside label phases within `pure_epsilon`.

    The last run's settings depend on the trials' scores, so this is a privacy filter, and the
    runs' own privacy loss distributions must not be composed.
    """

    mu: float
    pure_epsilon: float
    runs: int
    delta: float
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    @classmethod
    def calibrated(cls, epsilon: float, delta: float, runs: int, label_share: float) -> "Tuning":
        """The event that spends `epsilon`, and sets this share of it aside for label phases."""
        epsilon = min(epsilon, 1e9)  # As for `GaussianSums`.
        pure = label_share * epsilon
        left = delta - runs * sampled_slack(delta)
        return cls(gaussian_mu(epsilon - pure, left) * (1 - 1e-6), pure, runs, delta)

    @property
    def loss(self) -> PrivacyLoss:
        pure = (self.pure_epsilon,) if self.pure_epsilon else ()
        return PrivacyLoss(self.mu, pure, slack=self.runs * sampled_slack(self.delta))

    @property
    def epsilon(self) -> float:
        return self.pure_epsilon + gaussian_epsilon(self.mu, self.delta - self.loss.slack)

    def load(self, losses: Iterable[PrivacyLoss]) -> float:
        """The larger share, of mu and of the pure epsilon, that these runs take together."""
        costs = [Cost.of(loss, sampled_slack(self.delta)) for loss in losses]
        pure = math.fsum(epsilon for cost in costs for epsilon in cost.pure)
        of_pure = pure and (pure / self.pure_epsilon if self.pure_epsilon else math.inf)
        return max(math.hypot(*(cost.mu for cost in costs)) / self.mu, of_pure)

    def allowance(self, share: float, pure_share: float) -> Allowance:
        """For one run that gets these shares of mu squared and of the pure epsilon."""
        own = Tuning(self.mu * math.sqrt(share), self.pure_epsilon * pure_share, 1, self.delta)
        # At a delta near mu, even an epsilon of 0 would stand for more than this share.
        delta = min(self.delta, max(own.mu / 100, 1e-6))
        epsilon = replace(own, delta=delta).epsilon
        return Allowance(max(epsilon, 1e-3), delta, lambda loss: own.load([loss]))

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "tuning",
            "epsilon": self.epsilon,
            **asdict(self),
            "adjacency": self.adjacency,
            "accountant": "Gaussian differential privacy filter",
        }
