"""Immutable descriptions of what ran. Each knows its own epsilon."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from scipy import special

from dpads.errors import require_between, require_choice, require_count, require_positive
from dpads.privacy.accounting.calibration import NOISE_RANGE, calibrate
from dpads.privacy.accounting.guarantee import Adjacency, require_delta
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_epsilon, gaussian_mu
from dpads.privacy.accounting.pld import SampledSteps, sampled_gaussian_epsilon

RANDOMIZED_LABELS, NOISY_TOTALS = OUTSIDE_MECHANISMS = ("randomized-labels", "noisy-totals")


class Event(Protocol):
    @property
    def epsilon(self) -> float: ...

    @property
    def delta(self) -> float: ...

    @property
    def adjacency(self) -> Adjacency: ...

    @property
    def loss(self) -> PrivacyLoss: ...

    def describe(self) -> dict[str, Any]:
        """The mechanism's name, its epsilon and all that is needed to recompute it."""


@dataclass(frozen=True)
class RandomizedResponse:
    """Every row's binary label, reported once. A unit's `labels` share `epsilon` equally.

    A label is kept with the chance 1 / (1 + exp(-epsilon / labels)) (Warner, 1965, "Randomized
    Response: A Survey Technique for Eliminating Evasive Answer Bias").
    """

    epsilon: float
    labels: int = 1
    delta: ClassVar[float] = 0.0
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_count("labels", self.labels)

    @property
    def keep_probability(self) -> float:
        return float(special.expit(self.epsilon / self.labels))

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(pure=(self.epsilon,))

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "randomized-response",
            "epsilon": self.epsilon,
            "delta": self.delta,
            "keep_probability": self.keep_probability,
            **({"labels": self.labels} if self.labels > 1 else {}),
        }


@dataclass(frozen=True)
class KaryRandomizedResponse:
    """Each label of every row, reported once as one of its `answers`.

    A unit's `labels` share `epsilon` equally. The true answer is exp(epsilon / labels) times as
    likely as any other (Kairouz, Bonawitz and Ramage, 2016, "Discrete Distribution Estimation under
    Local Privacy").
    """

    epsilon: float
    labels: int
    answers: tuple[int, ...]
    delta: ClassVar[float] = 0.0
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_count("labels", self.labels, least=len(self.answers))
        for count in self.answers:
            require_count("The number of answers", count, least=2)

    @property
    def random_probabilities(self) -> np.ndarray:
        """For each label, the chance that its answer is drawn evenly from all, whatever is true."""
        counts = np.array(self.answers)
        odds = np.exp(-self.epsilon / self.labels)
        return counts * odds / (1 + (counts - 1) * odds)

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(pure=(self.epsilon,))

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "k-ary-randomized-response",
            "epsilon": self.epsilon,
            "delta": self.delta,
            "labels": self.labels,
            "answers": list(self.answers),
            "least_random_probability": float(self.random_probabilities.min()),
        }


@dataclass(frozen=True)
class LaplaceSums:
    """Sums with discrete Laplace noise, whose epsilons add up to `epsilon`.

    Ghosh, Roughgarden and Sundararajan, 2012, "Universally Utility-Maximizing Privacy Mechanisms".
    """

    epsilon: float
    delta: ClassVar[float] = 0.0
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(pure=(self.epsilon,))

    def describe(self) -> dict[str, Any]:
        return {"mechanism": "laplace-sums", "epsilon": self.epsilon, "delta": self.delta}


@dataclass(frozen=True)
class OutsideNoise:
    """Noise that someone else added before dpads read the labels. Its epsilon is as they told it.

    Attributes:
        mechanism: one of `OUTSIDE_MECHANISMS`.
    """

    mechanism: str
    epsilon: float
    added_by: str
    delta: ClassVar[float] = 0.0
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_choice("mechanism", self.mechanism, OUTSIDE_MECHANISMS)
        require_positive("epsilon", self.epsilon)

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(pure=(self.epsilon,))

    def describe(self) -> dict[str, Any]:
        return {**asdict(self), "delta": self.delta, "checked": "no"}


@dataclass(frozen=True)
class SampledGaussian:
    """`steps` noisy sums of clipped contributions, each over a fresh Poisson sample."""

    noise_multiplier: float
    sampling_rate: float
    steps: int
    delta: float
    adjacency: Adjacency = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_between("noise_multiplier", self.noise_multiplier, *NOISE_RANGE)
        require_between("sampling_rate", self.sampling_rate, 1e-9, 1)
        require_count("steps", self.steps)
        require_between("steps", self.steps, 1, 1e7)
        require_delta(self.delta)
        require_choice("adjacency", self.adjacency, (Adjacency.REPLACE_ONE, Adjacency.ADD_REMOVE))

    @classmethod
    def calibrated(
        cls, epsilon: float, sampling_rate: float, steps: int, delta: float, adjacency: Adjacency
    ) -> "SampledGaussian":
        """The event with the least noise that spends at most `epsilon`."""
        rest = (sampling_rate, steps, delta, adjacency)
        return cls(calibrate(lambda noise: cls(noise, *rest).epsilon, epsilon), *rest)

    @property
    def epsilon(self) -> float:
        return sampled_gaussian_epsilon(
            self.noise_multiplier, self.sampling_rate, self.steps, self.delta, self.adjacency
        )

    @property
    def loss(self) -> PrivacyLoss:
        steps = SampledSteps(self.noise_multiplier, self.sampling_rate, self.adjacency, self.steps)
        return PrivacyLoss(sampled=(steps,))

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "poisson-gaussian",
            "epsilon": self.epsilon,
            **asdict(self),
            "accountant": "privacy loss distribution",
        }


@dataclass(frozen=True)
class GaussianSums:
    """Releases that are together `mu`-GDP: one Gaussian mechanism whose noise is 1 / mu."""

    mu: float
    delta: float
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    def __post_init__(self) -> None:
        require_positive("mu", self.mu)
        require_delta(self.delta)

    @classmethod
    def calibrated(cls, epsilon: float, delta: float) -> Self:
        """The event with the largest mu, to five digits, that spends at most `epsilon`."""
        epsilon = min(epsilon, 1e9)  # There the noise is below the sums' rounding already.
        return cls(float(f"{gaussian_mu(epsilon, delta) * (1 - 1e-4):.5g}"), delta)

    @property
    def epsilon(self) -> float:
        return gaussian_epsilon(self.mu, self.delta)

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(self.mu)

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "gaussian-sums",
            "epsilon": self.epsilon,
            "mu": self.mu,
            "delta": self.delta,
            "adjacency": self.adjacency,
            "accountant": "Gaussian differential privacy",
        }


@dataclass(frozen=True)
class TrieSums(GaussianSums):
    """The sums of a `PrefixTrie`. A device that is absent and one that sends zeros are alike."""

    adjacency: ClassVar[Adjacency] = Adjacency.EITHER

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "mechanism": "prefix-trie"}


@dataclass(frozen=True)
class GaussianSumsAndSgd:
    """Releases that are together `mu`-GDP, and DP-SGD, composed by their privacy losses.

    That is valid because `mu` and DP-SGD's settings are fixed before any release.
    """

    mu: float
    sgd: SampledGaussian
    adjacency: ClassVar[Adjacency] = Adjacency.REPLACE_ONE

    @classmethod
    def calibrated(
        cls, mu: float, epsilon: float, sampling_rate: float, steps: int, delta: float
    ) -> "GaussianSumsAndSgd":
        """The event whose DP-SGD has the least noise with which both spend at most `epsilon`."""

        def event(noise: float) -> GaussianSumsAndSgd:
            return cls(mu, SampledGaussian(noise, sampling_rate, steps, delta))

        return event(calibrate(lambda noise: event(noise).epsilon, epsilon))

    @property
    def delta(self) -> float:
        return self.sgd.delta

    @property
    def epsilon(self) -> float:
        sgd = self.sgd
        sampling = sgd.noise_multiplier, sgd.sampling_rate, sgd.steps
        return sampled_gaussian_epsilon(*sampling, self.delta, self.adjacency, self.mu)

    @property
    def loss(self) -> PrivacyLoss:
        return PrivacyLoss(self.mu) + self.sgd.loss

    def describe(self) -> dict[str, Any]:
        return {
            "mechanism": "gaussian-sums-and-poisson-gaussian",
            "epsilon": self.epsilon,
            "mu": self.mu,
            **vars(self.sgd),
            "accountant": "privacy loss distribution",
        }
