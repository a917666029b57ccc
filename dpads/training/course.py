"""Takes a model through its phases, from the start or from a checkpoint."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.privacy.randomness import Key
from dpads.runs.checkpoint import Checkpoint, OpenRun
from dpads.runs.scorer import Scorer
from dpads.training.monitor import Monitor
from dpads.training.phases import Phase

_SECONDS_BETWEEN_CHECKPOINTS = 30.0
_TRAINING_PER_SAVING = 20  # A large model is saved less often, so that saving stays cheap.


def first_checkpoint(model: tf.keras.Model, key: Key, scale: float) -> Checkpoint:
    """`scale` is kept because defaults follow from it, and it follows from the first weights."""
    progress = {"steps": 0, "losses": [], "scale": scale}
    return Checkpoint({}, key.secret, model.get_weights(), [], progress)


@dataclass
class Course:
    """Every draw is a function of the key and the step, so a resumed run repeats the unbroken one.

    Steps that a kill lost are taken again with the same sample and the same noise, which releases
    nothing new.
    """

    model: tf.keras.Model
    phases: Sequence[Phase]
    monitor: Monitor
    identity: Mapping[str, str]
    folder: OpenRun | None = None
    checkpoint_seconds: float | None = None

    def run(self, start: Checkpoint, keys: Sequence[Key], scorer: Callable[[bool], Scorer]) -> None:
        count, done = len(self.model.weights), start.progress["steps"]
        self.monitor.history, self.monitor.losses = start.history, start.progress["losses"]
        self._start, self._due, before = start, 0.0, 0
        with self.monitor.training([phase.schedule for phase in self.phases]):
            # Only now, because a callback must not see rows that a checkpoint still owes noise.
            self.model.set_weights(start.arrays[:count])
            if not start.identity:  # The key is stored before anything is drawn from it.
                self._save(0, [])
            for phase, key in zip(self.phases, keys, strict=True):
                own = max(done - before, 0)
                if own < phase.schedule.steps:
                    state = start.arrays[count:] if own else []
                    after_step = partial(self._after_step, phase, before)
                    with closing(phase.steps(key, own, state)) as steps:
                        self.monitor.run(
                            phase, steps, scorer(phase.reads_sensitive), own, after_step
                        )
                before += phase.schedule.steps

    def _after_step(self, phase: Phase, before: int, done: int) -> None:
        if done == phase.schedule.steps:
            self._save(before + done, [])
        elif self.folder and time.monotonic() >= self._due:
            self._save(before + done, phase.state())

    def _save(self, steps: int, state: list[Any]) -> None:
        if self.folder is None:
            return
        began = time.monotonic()
        progress = {
            **self._start.progress,
            "steps": steps,
            "losses": self.monitor.losses,
            "ledger": [phase.event.describe() for phase in self.phases if phase.event],
        }
        arrays = [*self.model.get_weights(), *state]
        history = self.monitor.history
        self.folder.save(Checkpoint(self.identity, self._start.secret, arrays, history, progress))
        ended = time.monotonic()
        wait = max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING * (ended - began))
        self._due = ended + (wait if self.checkpoint_seconds is None else self.checkpoint_seconds)
