"""Runs phases under Keras callbacks, which may watch private training but not steer it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dpads.compat.keras import classes, declared_inputs, has_batch_hooks, keras
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.metrics import mean_explained
from dpads.models.beside import usable_alone
from dpads.models.storage import arrays_of
from dpads.models.stored import StoredModel
from dpads.neural.phases.base import Phase
from dpads.neural.phases.dp_sgd import FLUSH_EVERY
from dpads.neural.schedule import Schedule
from dpads.runs.scorer import Scorer
from dpads.runs.tables import flattened

_STEERING = (
    "would let figures from raw data decide what is released, which the guarantee does not cover."
)


class Monitor:
    """Reports steps and epochs. Epochs are numbered through all phases."""

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback],
        validation: Table | None,
        private: bool,
    ) -> None:
        for callback in callbacks:
            _require_usable(callback, model, private)
        self.model = model
        self.validation = validation
        self.watched = bool(callbacks)
        self.guarded = private and self.watched
        self.callbacks = list(callbacks)
        for callback in callbacks:
            callback.set_model(model)
        self._of_batches = list(filter(has_batch_hooks, callbacks))
        self.history: list[dict[str, Any]] = []
        self.losses: list[float] = []  # Of the epoch under way.

    @contextmanager
    def training(self, schedules: Sequence[Schedule]) -> Iterator[None]:
        epochs = sum(schedule.epochs for schedule in schedules)
        for callback in self.callbacks:
            callback.set_params({"epochs": epochs, "steps": None, "verbose": 0})
        self.model.stop_training = False
        self._call("train_begin")
        yield
        self._call("train_end")

    def flush_every(self, schedule: Schedule) -> int:
        """The steps between two moments at which a callback can read the weights."""
        if self._of_batches:
            return 1
        return schedule.steps_per_epoch if self.watched else FLUSH_EVERY

    def watch(
        self, phase: Phase, losses: Iterator[float], scorer: Scorer, done: int
    ) -> Iterator[None]:
        """Takes a phase's remaining steps from `losses` between the callbacks' hooks."""
        last = phase.schedule.steps
        per_epoch = phase.schedule.steps_per_epoch
        for index in range(done, last):
            # An epoch that a resume finds half done is not begun again: noise may be owed.
            batch = index % per_epoch
            if batch == 0:
                if self.model.stop_training:
                    break
                self._call("epoch_begin", len(self.history))
            self._call("train_batch_begin", batch)
            loss = next(losses)
            if math.isfinite(loss):
                self.losses.append(loss)
            self._call("train_batch_end", batch, logs={"loss": loss})
            if batch + 1 == per_epoch or index + 1 == last:
                self._end_epoch(phase.name, scorer)
            yield

    def _end_epoch(self, phase: str, scorer: Scorer) -> None:
        logs = {"loss": float(np.mean(self.losses))} if self.losses else {}
        self.losses = []
        if self.validation is not None and self.watched:
            metrics = scorer.evaluate(self.validation)
            flat = flattened(metrics, "_")
            logs |= {f"val_{name}": value for name, value in flat.items() if value is not None}
            is_binary = scorer.schema.is_binary
            logs["val_loss"] = flat["log_loss"] if is_binary else 1 - mean_explained(metrics)
        self.history.append({"phase": phase, **logs})
        self._call("epoch_end", len(self.history) - 1, logs=logs)

    def _call(self, hook: str, *number: int, logs: dict[str, Any] | None = None) -> None:
        called = self._of_batches if "batch" in hook else self.callbacks
        if not called:
            return
        before = self._fingerprint()
        logs = logs or {}
        with usable_alone(self.model):
            for callback in called:
                getattr(callback, f"on_{hook}")(*number, logs)
        if self.guarded and (self.model.stop_training or self._fingerprint() != before):
            raise InputError(
                f"A callback stopped training or changed the weights. That {_STEERING}"
            )

    def _fingerprint(self) -> str:
        return StoredModel(None, *arrays_of(self.model)).digest() if self.guarded else ""


def _require_usable(callback: keras.callbacks.Callback, model: keras.Model, private: bool) -> None:
    def is_a(*names: str) -> bool:
        return isinstance(callback, classes(*(f"callbacks.{name}" for name in names)))

    name = type(callback).__name__
    if not is_a("Callback"):
        raise InputError(f"A callback must be a keras.callbacks.Callback, not {name}.")
    if is_a("LearningRateScheduler", "ReduceLROnPlateau"):
        raise InputError(f"{name} has no effect: dpads sets the schedule. Pass learning_rate.")
    if is_a("BackupAndRestore"):
        raise InputError(f"{name} would restore weights without the record of what they cost.")
    is_whole_h5 = is_a("ModelCheckpoint") and (
        str(callback.filepath).endswith((".h5", ".hdf5")) and not callback.save_weights_only
    )
    if (
        is_whole_h5
        and declared_inputs(model) is None
        and not isinstance(model, classes("Sequential"))
    ):
        raise InputError(
            f"{name} cannot write a subclassed model as HDF5. Pass save_weights_only=True, or a "
            "name that does not end in .h5."
        )
    chooses = is_a("EarlyStopping", "TerminateOnNaN")
    if private and (chooses or getattr(callback, "save_best_only", False)):
        raise InputError(f"{name} {_STEERING}")
