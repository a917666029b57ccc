"""How the towers are optimized: the user's settings, and the schedule that completes them.

The defaults follow from the number of rows, the noise and the model's gradient scale. They were
tuned for log loss on validation rows of the benchmark's real logs. It needs no TensorFlow.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpads.errors import require_between, require_choice, require_count, require_positive
from dpads.neural import OPTIMIZERS
from dpads.neural.user_weights import UserWeights

# From the batch size and the number of steps to the noise in a mean gradient, and the clip norm.
NoiseEstimate = Callable[[int, int], tuple[float, float]]

_SMALL_LOG = 20_000


@dataclass(frozen=True)
class PowerLaw:
    """A default that is `at_20k_rows` times (rows / 20,000) ** exponent, kept within bounds."""

    at_20k_rows: float
    exponent: float
    low: float
    high: float

    def __call__(self, rows: int) -> float:
        value = self.at_20k_rows * (rows / _SMALL_LOG) ** self.exponent
        return min(max(value, self.low), self.high)


# Training without gradient noise. A total step size is the step size times the number of steps.
PLAIN_EPOCHS = PowerLaw(3, exponent=-0.15, low=1, high=5)
PLAIN_COUNT_THRESHOLD = PowerLaw(540, exponent=0.25, low=10, high=3000)
PLAIN_TOTAL_STEP_SIZE = PowerLaw(1350, exponent=0.28, low=500, high=8000)
PLAIN_LARGEST_STEP_SIZE = 30
# Without a preconditioner. Stopping at a total step size of this times the rows acts as a prior.
LOGIT_VARIANCE = 0.7
STABLE_STEP_SIZE = 80

# DP-SGD.
NOISY_BATCH_FACTOR = 10  # Times the root of the rows.
NOISY_EPOCHS = PowerLaw(20, exponent=-0.35, low=2, high=20)


@dataclass(frozen=True)
class Pace:
    """How large the steps of DP-SGD may be, without a preconditioner.

    Attributes:
        drift: how far the noise alone may move a logit over the whole phase.
        share: of that drift, what is taken.
        largest_boost: see `Schedule.boost`.
    """

    drift: PowerLaw
    largest_step_size: float
    largest_boost: float = 1.0
    share: float = 1.0


USUAL_PACE = Pace(PowerLaw(0.35, exponent=-0.15, low=0.1, high=0.35), STABLE_STEP_SIZE)
# Where the clip has no bias, or a calibration undoes it, a longer training does no harm.
CALIBRATED_PACE = Pace(PowerLaw(0.4, exponent=0.15, low=0.3, high=0.65), 350, largest_boost=3.0)
DRIFT_BESIDE_A_LINEAR_PART = 0.5  # As a share. Less is left to learn there.

# In units of the model's gradient scale. The clip is looser where nothing undoes its bias.
CLIP_NORM = PowerLaw(0.9, exponent=0.2, low=0.9, high=2)
CALIBRATED_CLIP_NORM = PowerLaw(0.42, exponent=0.11, low=0.4, high=0.8)

# DP-SGD with a preconditioner. Its count threshold is a floor, plus a part for each example's worth
# of noise. Clipped steps cannot run away, so they may be larger.
NOISY_COUNT_FLOOR = PowerLaw(72, exponent=0.72, low=5, high=4000)
NOISY_COUNT_PER_NOISE = PowerLaw(42, exponent=0.15, low=20, high=100)
NOISY_TOTAL_STEP_SIZE = PowerLaw(1760, exponent=0.4, low=500, high=20_000)
NOISY_DENSE_FACTOR = PowerLaw(4, exponent=0.3, low=4, high=16)
NOISY_LARGEST_STEP_SIZE = 50

# DP-SGD's steps for counting, and again for calibration, for each step of training.
MEASURING_SHARE = PowerLaw(0.1, exponent=-0.25, low=0.02, high=0.1)

# p (1 - p) for the logs on which these were tuned.
USUAL_LABEL_INFORMATION = 0.18


def label_information(rate: Any, agreement: Any = 1.0) -> float:
    """A label's Fisher information about its logit; of several labels, the largest.

    Args:
        rate: of positives.
        agreement: the chance that a label is the true one.
    """
    signal = 2 * agreement - 1
    noisy_rate = 1 - agreement + signal * rate
    return float(np.max((signal * rate * (1 - rate)) ** 2 / (noisy_rate * (1 - noisy_rate))))


def default_clip_norm(rows: int, scale: float, calibrated: bool = False) -> float:
    law = CALIBRATED_CLIP_NORM if calibrated else CLIP_NORM
    return float(f"{law(rows) * scale:.2g}")


@dataclass(frozen=True)
class Optimization:
    """The settings of one phase. What is left as None is chosen for the size of the data.

    Attributes:
        optimizer: sgd (with momentum), adam or adagrad.
        learning_rate: the first step's; it falls to zero along a cosine.
        batch_size: under Poisson sampling, the expected size.
        weight_decay: this times each kernel and table is added to its gradient, as by L2.
    """

    optimizer: str = "sgd"
    learning_rate: float | None = None
    epochs: float | None = None
    batch_size: int | None = None
    momentum: float = 0.9
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZERS)
        require_between("momentum", self.momentum, 0, 0.999)
        require_between("weight_decay", self.weight_decay, 0, 10)
        for name in ("learning_rate", "epochs"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)

    @property
    def is_set(self) -> bool:
        """Whether the user has chosen how this phase trains."""
        return any((self.epochs, self.batch_size, self.learning_rate, self.weight_decay))

    @property
    def _follows_labels(self) -> bool:
        """Whether the learning rate is ours to raise, and depends on the gradients' size."""
        return self.optimizer == "sgd" and self.learning_rate is None

    def plain_schedule(self, rows: int, scale: float, weighted: bool = False) -> "Schedule":
        """The schedule of a phase without gradient noise.

        Args:
            scale: the model's `gradient_scale`.
            weighted: with a preconditioner.
        """
        batch_size = min(max(round(2 * math.sqrt(rows)), 32), 8192)
        epochs = PLAIN_EPOCHS(rows)
        if weighted:
            draft = self._schedule(rows, batch_size, epochs, 1.0)
            settings = PreconditionerSettings(round(PLAIN_COUNT_THRESHOLD(rows)), noisy=False)
            step = min(PLAIN_TOTAL_STEP_SIZE(rows) / draft.steps, PLAIN_LARGEST_STEP_SIZE)
            return self._preconditioned(draft, rows, scale, step, settings)
        rates = {
            "sgd": STABLE_STEP_SIZE * (1 - self.momentum) / scale**2,
            "adam": 0.015 / scale,
            "adagrad": 0.3 / scale,
        }
        schedule = self._schedule(rows, batch_size, epochs, rates[self.optimizer])
        if self._follows_labels:
            boost = LOGIT_VARIANCE * rows / (STABLE_STEP_SIZE * schedule.steps / 2)
            schedule = replace(schedule, largest_boost=max(round(boost, 1), 1))
        return schedule

    def noisy_batch_size(self, rows: int) -> int:
        usual = min(max(rows // 10, 1), round(NOISY_BATCH_FACTOR * math.sqrt(rows)), 32_768)
        return min(self.batch_size or usual, rows)

    def noisy_schedule(
        self,
        rows: int,
        scale: float,
        noise: NoiseEstimate,
        weighted: bool = False,
        each: float = 1.0,
        pace: Pace = USUAL_PACE,
    ) -> "Schedule":
        """The schedule of DP-SGD, whose steps shrink as the noise in a mean gradient grows.

        Args:
            rows: the number of units.
            each: the examples that a unit is worth.
        """
        batch_size = self.noisy_batch_size(rows)
        epochs = NOISY_EPOCHS(rows)
        draft = self._schedule(rows, batch_size, epochs, 1.0)
        deviation, clip_norm = noise(draft.batch_size, draft.steps)
        if weighted:
            # The noise of the whole phase, in clipped gradients of single examples.
            examples = deviation / clip_norm * rows / math.sqrt(draft.steps) * math.sqrt(each)
            worth = round(rows * each)
            floor = NOISY_COUNT_FLOOR(worth)
            threshold = floor + examples * NOISY_COUNT_PER_NOISE(worth)
            total = NOISY_TOTAL_STEP_SIZE(worth) * (floor / threshold) ** 0.6
            step = min(total / draft.steps, NOISY_LARGEST_STEP_SIZE)
            dense = round(NOISY_DENSE_FACTOR(worth))
            settings = PreconditionerSettings(max(round(threshold / each), 1), True, dense)
            return self._preconditioned(draft, rows, scale, step, settings)
        # The rate at which noise alone would move a logit by `drift` over the whole phase.
        drift = pace.share * pace.drift(rows)
        drift *= each**0.25  # A user's `scale` overstates how far the noise moves one row's logit.
        adaptive = drift / (scale * math.sqrt(draft.steps * 3 / 8))
        rates = {
            "sgd": (1 - self.momentum)
            * min(adaptive / deviation, pace.largest_step_size / scale**2),
            "adam": adaptive,
            "adagrad": adaptive * math.sqrt(draft.steps / 4),
        }
        schedule = self._schedule(rows, batch_size, epochs, rates[self.optimizer])
        return replace(schedule, largest_boost=pace.largest_boost if self._follows_labels else 1.0)

    def _preconditioned(
        self,
        draft: "Schedule",
        rows: int,
        scale: float,
        step: float,
        settings: "PreconditionerSettings",
    ) -> "Schedule":
        """`step` is the step size of the table rows that are read more often than the threshold."""
        step *= max(rows / settings.count_threshold, 1)
        rate = self.learning_rate or float(f"{(1 - self.momentum) * step / scale**2:.2g}")
        return replace(draft, learning_rate=rate, preconditioner=settings)

    def _schedule(self, rows: int, batch_size: int, epochs: float, rate: float) -> "Schedule":
        batch_size = min(self.batch_size or batch_size, rows)
        return Schedule(
            self.optimizer,
            self.learning_rate or float(f"{rate:.2g}"),
            self.momentum,
            batch_size,
            steps=math.ceil((self.epochs or epochs) * math.ceil(rows / batch_size)),
            steps_per_epoch=math.ceil(rows / batch_size),
            weight_decay=self.weight_decay,
        )


@dataclass(frozen=True)
class PreconditionerSettings:
    """How a weight's gain in the preconditioner depends on the number of examples that read it.

    Attributes:
        count_threshold: above it the squared gain falls as 1 / count, so those weights learn alike.
        noisy: below it the gain falls too, because those rows would mostly learn the noise.
        dense: multiplies the squared gain of the weights that every example reads.
    """

    count_threshold: float
    noisy: bool
    dense: float = 4.0

    def at(self, rate: Any, agreement: Any = 1.0) -> "PreconditionerSettings":
        """The less a label tells, the more of them a row needs. See `label_information`."""
        threshold = (
            self.count_threshold * USUAL_LABEL_INFORMATION / label_information(rate, agreement)
        )
        return replace(self, count_threshold=threshold)

    def square(self, counts: np.ndarray | float, stddev: float = 0.0) -> np.ndarray:
        """The squared gain of rows with these counts, which have noise of this deviation."""
        # A row whose count is lost in the noise is taken to have a small one, not none.
        x = np.maximum(np.subtract(counts, stddev), max(stddev / 4, 1.0)) / self.count_threshold
        return x / (1 + x**2) if self.noisy else 1 / (1 + x)


@dataclass(frozen=True)
class Schedule:
    """An `Optimization` with every choice made.

    Attributes:
        user_weights: for DP-SGD on all of each user's rows. Without them, every row weighs 1.
        clips_for_any_label: DP-SGD shortens a row's gradient as its worse label would need.
        starts_at_rate: plain training of a new model sets its bias first, by the labels' mean.
        largest_boost: see `boost`.
    """

    optimizer: str
    learning_rate: float
    momentum: float
    batch_size: int
    steps: int
    steps_per_epoch: int
    preconditioner: PreconditionerSettings | None = None
    weight_decay: float = 0.0
    user_weights: UserWeights | None = None
    clips_for_any_label: bool = False
    starts_at_rate: bool = False
    largest_boost: float = 1.0

    @property
    def graph_settings(self) -> tuple:
        """What a compiled step depends on."""
        is_plain = self.preconditioner is None
        return self.optimizer, self.momentum, is_plain, self.weight_decay, self.clips_for_any_label

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    @property
    def averaged_steps(self) -> range:
        """Preconditioned DP-SGD releases the mean of the weights after these numbers of steps."""
        if not (self.preconditioner and self.preconditioner.noisy):
            return range(0)
        return range(self.steps, self.steps * 3 // 10, -max(self.steps // 16, 1))

    def boost(self, information: float, is_noisy: bool) -> float:
        """The learning rate's factor for labels that tell little, whose gradients are small.

        Steps may grow as the loss gets flatter. Noise grows with them, so in DP-SGD they grow less.
        """
        flatness = USUAL_LABEL_INFORMATION / information
        return min(max((flatness / 2) ** 0.3 if is_noisy else flatness, 1), self.largest_boost)

    def rate(self, step: int) -> float:
        if self.averaged_steps:  # Averaging does what a falling rate would, and forgets less.
            return self.learning_rate / 2
        return self.learning_rate * (1 + math.cos(math.pi * step / self.steps)) / 2
