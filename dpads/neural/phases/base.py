"""What all phases share."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from dpads.data.table import Table
from dpads.neural.schedule import Schedule
from dpads.privacy.accounting.events import Event
from dpads.privacy.randomness import Key
from dpads.runs import digests
from dpads.runs.identity import identity_text

StepLosses = Generator[float, None, None]


class Phase:
    """One stretch of training, with one mechanism. It can go on from any step.

    Attributes:
        step: the compiled step, with its variables as `state`.
        event: what the phase costs; None without privacy.
        starts_untrained: whether the model is untrained when this phase begins.
        adds_noise_to_sums: that depend on the weights, which a resume must therefore repeat.
    """

    name: str
    table: Table
    schedule: Schedule
    step: Any
    event: Event | None = None
    reads_sensitive = True
    starts_untrained = True
    adds_noise_to_sums = False

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> StepLosses:
        """Trains on from the `state()` that there was after `done` steps. Yields each loss."""
        raise NotImplementedError

    def draws_at_random(self) -> bool:
        """Whether a step's gradients depend on chance, as under dropout."""
        return digests.draws_at_random(self.step.run)

    def settings(self) -> str:
        """All settings that decide its sums. Under a seed, they enter the noise key."""
        return identity_text(self.schedule)

    def state(self) -> list[np.ndarray]:
        """What a checkpoint holds beside the model's weights."""
        return [variable.numpy() for variable in self.step.state]

    def _restore(self, state: Sequence[np.ndarray]) -> None:
        self.step.reset()
        for variable, value in zip(self.step.state, state, strict=False):
            variable.assign(value)
