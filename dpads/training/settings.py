"""How a phase is optimized, and the defaults, which follow from the number of rows alone."""

import math
from dataclasses import dataclass, replace

import tensorflow as tf

from dpads.errors import require_between, require_choice, require_count, require_positive

OPTIMIZERS = ("sgd", "adam", "adagrad")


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

    def schedule(self, rows: int, noisy: bool) -> "Schedule":
        """Fills in the defaults for DP-SGD (`noisy`) or for a phase without gradient noise."""
        if noisy:
            batch_size = min(max(rows // 10, 1), round(16 * math.sqrt(rows)), 32_768)
            epochs = min(max(20 * (20_000 / rows) ** 0.3, 2), 20)
        else:
            batch_size = min(max(round(2 * math.sqrt(rows)), 32), 8192)
            epochs = min(max(3 * (20_000 / rows) ** 0.15, 1), 5)
        batch_size = min(self.batch_size or batch_size, rows)
        steps = math.ceil((self.epochs or epochs) * rows / batch_size)
        rate = self.learning_rate or _LEARNING_RATES[self.optimizer][noisy]
        return Schedule(self.optimizer, rate, self.momentum, batch_size, steps, math.ceil(rows / batch_size))


_LEARNING_RATES = {"sgd": (0.05, 0.05), "adam": (0.003, 0.01), "adagrad": (0.05, 0.05)}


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

    def make_optimizer(self) -> tf.keras.optimizers.legacy.Optimizer:
        # The legacy optimizers have fused kernels, and update only the rows that a batch touched.
        optimizers = tf.keras.optimizers.legacy
        rate = tf.keras.optimizers.schedules.CosineDecay(self.learning_rate, self.steps)
        if self.optimizer == "sgd":
            return optimizers.SGD(rate, self.momentum)
        if self.optimizer == "adam":
            return optimizers.Adam(rate, self.momentum)
        return optimizers.Adagrad(rate, initial_accumulator_value=1e-3)
