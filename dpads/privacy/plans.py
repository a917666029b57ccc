"""The plan of DP-SGD. One plan gives the draws and their accounting, so they agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from dpads.errors import InputError, require_count, require_positive
from dpads.privacy.accounting.events import GaussianSumsAndSgd, SampledGaussian
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.randomness import Key, on_grid
from dpads.privacy.samplers import PoissonBatchSampler


@dataclass(frozen=True)
class SgdPlan:
    """DP-SGD over a public number of units: the sampler, the clip, the noise and the account.

    `rows` counts the units. Some of the event's steps may be set aside to sum other vectors than
    gradients, through `noisy_sum`: for counts, for a shift of the logits, and for their slope.
    """

    event: SampledGaussian
    rows: int
    clip_norm: float
    counting_steps: int = 0
    calibrating_steps: int = 0
    sloping_steps: int = 0

    def __post_init__(self) -> None:
        require_count("rows", self.rows)
        require_positive("clip_norm", self.clip_norm)
        require_count("The number of training steps", len(self.training))

    @classmethod
    def calibrated(
        cls,
        batch_size: int,
        steps: int,
        *,
        epsilon: float,
        delta: float,
        rows: int,
        clip_norm: float,
        counting: float = 0.0,
        calibrating: float = 0.0,
        sloping: float = 0.0,
        gaussian_mu: float = 0.0,
    ) -> "SgdPlan":
        """A plan with `steps` of training, and these shares of that number beside them.

        Args:
            gaussian_mu: of other releases that `epsilon` must cover too; see `GaussianSumsAndSgd`.
        """
        rate = min(1.0, batch_size / rows)
        more = [math.ceil(steps * share) for share in (counting, calibrating)]
        more.append(max(math.ceil(steps * sloping), 2) if sloping else 0)  # It takes two sums.
        steps += sum(more)
        if gaussian_mu:
            event = GaussianSumsAndSgd.calibrated(gaussian_mu, epsilon, rate, steps, delta).sgd
        else:
            event = SampledGaussian.calibrated(epsilon, rate, steps, delta, Adjacency.REPLACE_ONE)
        return cls(event, rows, clip_norm, *more)

    @property
    def training(self) -> range:
        return range(
            self.event.steps - self.counting_steps - self.calibrating_steps - self.sloping_steps
        )

    @property
    def counting(self) -> range:
        return range(self.training.stop, self.training.stop + self.counting_steps)

    @property
    def calibrating(self) -> range:
        return range(self.counting.stop, self.counting.stop + self.calibrating_steps)

    @property
    def sloping(self) -> range:
        return range(self.calibrating.stop, self.event.steps)

    @property
    def expected_batch_size(self) -> float:
        """The divisor of a noisy sum. The realised size would give the sample away."""
        return self.rows * self.event.sampling_rate

    @property
    def mean_noise(self) -> float:
        """The deviation of the noise in each coordinate of a mean gradient."""
        return self.event.noise_multiplier * self.clip_norm / self.expected_batch_size

    @property
    def sampler(self) -> PoissonBatchSampler:
        return PoissonBatchSampler(self.event.sampling_rate, self.event.steps)

    def sample(self, key: Key, step: int) -> np.ndarray:
        """The units of one step."""
        return self.sampler.sample(key, self.rows, step)

    def noise(self, key: Key, step: int, shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """The Gaussian noise for one step's sum of clipped gradients."""
        stddev = self.event.noise_multiplier * self.clip_norm
        return self._key(key, "noise", step).normals(shapes, stddev)

    def normals(self, key: Key, step: int, purpose: str, shape: Sequence[int]) -> np.ndarray:
        """Standard normals, which a `LazyNoiseState` scales to the noise that rows are owed."""
        return self._key(key, purpose, step).normals([shape], 1.0)[0]

    def noisy_sum(self, key: Key, step: int, vectors: Any, bound: float) -> np.ndarray:
        """Clips each row of a dense or sparse array to `bound`, sums, and adds a step's noise."""
        if step in self.training:
            raise InputError(f"Step {step} was paid for as a gradient.")
        if not sparse.issparse(vectors):
            vectors = np.where(np.isfinite(vectors).all(1, keepdims=True), vectors, 0.0)
        norms = np.sqrt((vectors * vectors).sum(1))
        total = vectors.T @ (bound / np.maximum(norms, bound))
        stddev = self.event.noise_multiplier * bound
        return on_grid(total + self._key(key, "noise", step).normal(total.size, stddev), stddev)

    def _key(self, key: Key, purpose: str, step: int) -> Key:
        if not 0 <= step < self.event.steps:
            raise InputError(f"Step {step} is outside the {self.event.steps} that were paid for.")
        return key.derive(purpose, step)
