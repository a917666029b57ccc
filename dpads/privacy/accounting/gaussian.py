"""Gaussian releases of sums over all rows or devices, alone or together with DP-SGD."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from dpads.errors import require_positive
from dpads.privacy.accounting.budget import Adjacency, require_delta
from dpads.privacy.accounting.calibration import calibrate
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_epsilon, gaussian_mu
from dpads.privacy.accounting.pld import sampled_gaussian_epsilon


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
