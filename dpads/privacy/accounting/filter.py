"""Privacy filters: limits that hold even if each run is chosen from earlier runs' results.

Composing privacy loss distributions is not valid then. Adding the squares of Gaussian DP's mu up to
a fixed limit is (Smith and Thakurta, 2022, "Fully Adaptive Composition for Gaussian Differential
Privacy"), and so is adding epsilons that have no delta.

Under a budget's `PrivacyFilter`, runs go on while any one of several such filters holds. Each has a
share of delta, so by the union bound the limit holds whichever of them the runs end in.
docs/budgets.md has the argument. `Tuning` is one filter for trials, their scores and the last run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from scipy import optimize, special

from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_epsilon, gaussian_mu
from dpads.privacy.accounting.pld import MIN_DELTA

# Shares of delta: for the Gaussian filter, for all mixed filters, and for sampled runs' slack.
_GAUSSIAN = 0.9
_MIXED = 0.08
_SLACK = 0.02
_MIXED_FILTERS = 16
_MOST_SAMPLED_RUNS = 1000


@dataclass(frozen=True)
class Cost:
    """A run as a filter sees it: mu-GDP except with the chance `slack`, and epsilons `pure`."""

    mu: float
    pure: tuple[float, ...]
    slack: float

    @classmethod
    def of(cls, loss: PrivacyLoss, slack: float) -> "Cost":
        """`slack` is used only if the loss has sampled steps, which are not exactly Gaussian."""
        if not loss.sampled:
            return cls(loss.mu, loss.pure, loss.slack)
        mu = PrivacyLoss(loss.mu, (), loss.sampled).gaussian_bound(slack)
        return cls(mu, loss.pure, loss.slack + slack)


@dataclass(frozen=True)
class PrivacyFilter:
    epsilon: float
    delta: float

    def cost_of(self, loss: PrivacyLoss) -> Cost:
        return Cost.of(loss, sampled_slack(self.delta))

    def spent(self, costs: Sequence[Cost]) -> float:
        """The epsilon that these runs take up. They may go ahead if it is within the limit."""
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
            mixed += gaussian_epsilon(mu, _MIXED * self.delta / _MIXED_FILTERS)
        return min(as_gaussian, mixed)

    def largest_next(self, costs: Sequence[Cost]) -> float:
        """An epsilon that one more Gaussian run can have, at the limit's delta."""

        def excess(mu: float) -> float:
            return min(self.spent([*costs, Cost(mu, (), 0.0)]) - self.epsilon, 1.0)

        if excess(1e-9) > 0:
            return 0.0
        mu = optimize.bisect(excess, 1e-9, 2 * self._mu)
        return gaussian_epsilon(mu * (1 - 1e-6), self.delta)

    @property
    def most_sampled_runs(self) -> int:
        """How many runs with sampling may read one unit. Each takes its slack out of delta."""
        return math.floor(_SLACK * self.delta / sampled_slack(self.delta) + 1e-6)

    def gaussian_share(self, runs: int) -> float:
        """The epsilon of each of so many equal Gaussian runs."""
        return gaussian_epsilon(self._mu / math.sqrt(runs), self.delta)

    @property
    def _mu(self) -> float:
        return gaussian_mu(self.epsilon, _GAUSSIAN * self.delta)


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
