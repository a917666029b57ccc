"""How a phase is optimized, and the defaults, which follow from the number of rows alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from dpads.errors import require_between, require_choice, require_count, require_positive

OPTIMIZERS = ("sgd", "adam", "adagrad")
_SMALL_LOG = 20_000  # The defaults were tuned at this size, and drift slowly away from it.

# From the batch size and the number of steps to the deviation of the noise in a mean gradient.
Noise = Callable[[int, int], float]


@dataclass(frozen=True)
class Optimization:
    """The settings of one phase. What is left as None is chosen for the size of the data.

    Attributes:
        optimizer: sgd (with momentum), adam or adagrad.
        learning_rate: the first step's; it falls to zero along a cosine.
        batch_size: under Poisson sampling, the expected size.
    """

    optimizer: str = "sgd"
    learning_rate: float | None = None
    epochs: float | None = None
    batch_size: int | None = None
    momentum: float = 0.9

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, OPTIMIZERS)
        require_between("momentum", self.momentum, 0, 0.999)
        for name in ("learning_rate", "epochs"):
            if getattr(self, name) is not None:
                require_positive(name, getattr(self, name))
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)

    def plain_schedule(self, rows: int, scale: float) -> "Schedule":
        """The schedule of a phase without gradient noise. `scale` is the `gradient_scale`."""
        batch_size = min(max(round(2 * math.sqrt(rows)), 32), 8192)
        epochs = _by_size(rows, 3, power=-0.15, least=1, most=5)
        rates = {
            "sgd": 80 * (1 - self.momentum) / scale**2,
            "adam": 0.015 / scale,
            "adagrad": 0.3 / scale,
        }
        return self._schedule(rows, batch_size, epochs, rates[self.optimizer])

    def noisy_schedule(self, rows: int, scale: float, noise: Noise) -> "Schedule":
        """The schedule of DP-SGD, whose steps shrink as the noise in a mean gradient grows."""
        batch_size = min(max(rows // 10, 1), round(16 * math.sqrt(rows)), 32_768)
        epochs = _by_size(rows, 20, power=-0.3, least=2, most=20)
        draft = self._schedule(rows, batch_size, epochs, 1.0)
        deviation = noise(draft.batch_size, draft.steps)
        # The rate at which noise alone would move a logit by `drift` over the whole phase.
        drift = _by_size(rows, 0.35, power=-0.15, least=0.1, most=0.35)
        adaptive = drift / (scale * math.sqrt(draft.steps * 3 / 8))
        rates = {
            "sgd": (1 - self.momentum) * min(adaptive / deviation, 80 / scale**2),
            "adam": adaptive,
            "adagrad": adaptive * math.sqrt(draft.steps / 4),
        }
        return self._schedule(rows, batch_size, epochs, rates[self.optimizer])

    def _schedule(self, rows: int, batch_size: int, epochs: float, rate: float) -> "Schedule":
        batch_size = min(self.batch_size or batch_size, rows)
        return Schedule(
            self.optimizer,
            self.learning_rate or float(f"{rate:.2g}"),
            self.momentum,
            batch_size,
            steps=math.ceil((self.epochs or epochs) * math.ceil(rows / batch_size)),
            steps_per_epoch=math.ceil(rows / batch_size),
        )


def default_clip_norm(rows: int, scale: float) -> float:
    """Clipping biases the predicted rate, so it is loosened as more rows dilute the noise."""
    return float(f"{_by_size(rows, 0.9, power=0.2, least=0.9, most=2) * scale:.2g}")


def _by_size(rows: int, value: float, power: float, least: float, most: float) -> float:
    return min(max(value * (rows / _SMALL_LOG) ** power, least), most)


@dataclass(frozen=True)
class Schedule:
    """An `Optimization` with every choice made."""

    optimizer: str
    learning_rate: float
    momentum: float
    batch_size: int
    steps: int
    steps_per_epoch: int

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def rate(self, step: int) -> float:
        return self.learning_rate * (1 + math.cos(math.pi * step / self.steps)) / 2
