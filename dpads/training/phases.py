"""The phases of training. Each yields the loss of one step at a time, and can go on from any."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.table import Table
from dpads.models.logits import input_specs
from dpads.prefetch import prefetched
from dpads.privacy.deferred import Backlog
from dpads.privacy.events import Event
from dpads.privacy.plans import LabelPlan, SgdPlan
from dpads.privacy.randomness import Key
from dpads.training.engines import Batch
from dpads.training.losses import cross_entropy, noisy_cross_entropy
from dpads.training.settings import Schedule
from dpads.training.steps import Compiled, PlainStep, PrivateStep
from dpads.training.tables import Due

log = logging.getLogger(__name__)

Steps = Generator[float, None, None]

SETTLE_EVERY = 4096
_SETTLED_FLOATS = 1 << 22  # At a time.


class Phase:
    """`steps(key, done, state)` goes on from the `state()` that there was after `done` steps."""

    name: str
    table: Table
    schedule: Schedule
    step: Any
    event: Event | None = None
    reads_sensitive = True

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> Steps:
        raise NotImplementedError

    def settings(self) -> str:
        """All that decides the phase's course, beside its table, its key and the first weights."""
        return repr(self.schedule)

    def state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.step.state]

    def _restore(self, state: Sequence[np.ndarray]) -> None:
        self.step.reset()
        for variable, value in zip(self.step.state, state, strict=False):
            variable.assign(value)


class PlainPhase(Phase):
    """Shuffled batches, without clipping or noise."""

    name = "training"
    agreement = 1.0

    def __init__(
        self, model: tf.keras.Model, table: Table, schedule: Schedule, compiled: Compiled
    ) -> None:
        width = table.sensitive.shape[1]

        def losses(agreement: tf.Tensor, batch: Batch) -> tf.Tensor:
            if self.reads_sensitive:
                return cross_entropy(model)(batch)
            return noisy_cross_entropy(model, width, agreement, batch)

        if not self.reads_sensitive:
            table = Table(table.public, np.empty((len(table), 0), np.float32), table.labels)
        self.table, self.schedule = table, schedule
        self.step = compiled.get(
            (self.name, schedule.optimizer, schedule.momentum),
            partial(PlainStep, model, losses, _batch_spec(table), schedule, compiled.team),
        )

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> Steps:
        self._restore(state)
        batches = prefetched(self._batches(self._labelled(key), key, done))
        for index, batch in enumerate(batches, done):
            yield float(self.step.run(batch, self.schedule.rate(index), self.agreement))

    def _labelled(self, key: Key) -> Table:
        return self.table

    def _batches(self, table: Table, key: Key, done: int) -> Iterator[Batch]:
        for index in range(done, self.schedule.steps):
            epoch, place = divmod(index, self.schedule.steps_per_epoch)
            if index == done or not place:
                order = key.derive("shuffle", epoch).generator().permutation(len(table))
                parts = np.array_split(order, self.schedule.steps_per_epoch)
            yield _batch(table, np.sort(parts[place]))


class LabelDpPhase(PlainPhase):
    """Trains the truncated model on noisy labels, which are the same for every use of a key."""

    name = "label-dp"
    reads_sensitive = False

    def __init__(
        self,
        model: tf.keras.Model,
        table: Table,
        plan: LabelPlan,
        schedule: Schedule,
        compiled: Compiled,
    ) -> None:
        super().__init__(model, table, schedule, compiled)
        self.plan, self.event, self.agreement = plan, plan.event, plan.agreement

    def settings(self) -> str:
        return repr((self.plan, self.schedule))

    def noisy_labels(self, key: Key) -> np.ndarray:
        return self.plan.randomize(key, self.table.require_labels())

    def _labelled(self, key: Key) -> Table:
        return replace(self.table, labels=self.noisy_labels(key))


class DpSgdPhase(Phase):
    """Samples, clips each row, sums, adds noise, and divides by the expected size.

    The embedding rows' noise is deferred where that is exact. The weights are then private after
    every `settle_every` steps and at the end, and nothing may look at them in between.
    """

    name = "dp-sgd"

    def __init__(
        self,
        model: tf.keras.Model,
        weights: Sequence[tf.Variable],
        table: Table,
        plan: SgdPlan,
        schedule: Schedule,
        engine: str = "fast",
        settle_every: int = SETTLE_EVERY,
        compiled: Compiled | None = None,
    ) -> None:
        self.table, self.plan, self.schedule, self.event = table, plan, schedule, plan.event
        self.settle_every = min(settle_every, plan.event.steps)
        obstacles = {
            f"the optimizer {schedule.optimizer}": schedule.optimizer != "sgd",
            f"the engine {engine}": engine != "fast",
            "weights that are read after every step": settle_every == 1,
        }
        if reasons := " and ".join(reason for reason, holds in obstacles.items() if holds):
            log.info(
                f"With {reasons}, every embedding row is noised in every step: that is slower."
            )
        compiled = compiled or Compiled()
        trained = tuple(weight.ref() for weight in weights)
        arguments = (cross_entropy(model), _batch_spec(table), schedule, compiled.team, engine)
        self.step = compiled.get(
            (self.name, schedule.optimizer, schedule.momentum, engine, trained, not reasons),
            partial(PrivateStep, model, weights, *arguments, defers=not reasons),
        )
        self._shapes = [tuple(weight.shape) for weight in weights]
        self._backlogs = [
            Backlog(deferred.weight.shape[0], schedule.momentum, self.settle_every)
            for deferred in self.step.tables
        ]

    def settings(self) -> str:
        deferral = (len(self._backlogs), self.settle_every)
        return repr((self.plan, self.schedule, self._shapes, deferral))

    def state(self) -> list[np.ndarray]:
        return [*super().state(), *self._owed()]

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> Steps:
        plan, last = self.plan, self.plan.event.steps
        self._restore(state)
        for array, value in zip(self._owed(), state[len(self.step.state) :], strict=False):
            array[...] = value
        self.step.clip_norm.assign(plan.clip_norm)
        draws = prefetched(self._draw(key, index) for index in range(done, last))
        settled = done % self.settle_every == 0
        try:
            for index, (batch, noise, reads) in enumerate(draws, done):
                settled, rate = False, self.schedule.rate(index)
                dues = [
                    Due(rows, backlog.collect(rows.numpy()), normals)
                    for backlog, (rows, normals) in zip(self._backlogs, reads, strict=True)
                ]
                loss = self.step.run(batch, rate, plan.expected_batch_size, noise, dues)
                for backlog in self._backlogs:
                    backlog.advance(rate * plan.mean_noise)
                if (index + 1) % self.settle_every == 0 or index + 1 == last:
                    self._settle(key, index)
                    settled = True
                yield float(loss)
        finally:
            if not settled:  # Rows that lack their noise must not outlive an interruption.
                for table in self.step.tables:
                    table.weight.assign(tf.zeros_like(table.weight))

    def _draw(self, key: Key, index: int) -> tuple[Batch, list[tf.Tensor], list[tuple]]:
        """All that a step needs and that does not depend on the weights."""
        chosen = self.plan.sample(key, index)
        chosen = chosen[~np.isnan(self.table.require_labels()[chosen])]  # A blank adds nothing.
        batch = _batch(self.table, chosen)
        noise = self.plan.noise(key, index, [weight.shape for weight in self.step.dense])
        reads = [
            (rows, tf.constant(self._normals(key, index, number, len(rows), "read")))
            for number, rows in enumerate(self.step.rows_of(batch))
        ]
        return batch, list(map(tf.constant, noise)), reads

    def _settle(self, key: Key, index: int) -> None:
        for number, (table, backlog) in enumerate(
            zip(self.step.tables, self._backlogs, strict=True)
        ):
            size, width = table.weight.shape
            stride = max(_SETTLED_FLOATS // width, 1)
            for start in range(0, size, stride):
                rows = np.arange(start, min(start + stride, size), dtype=np.int32)
                normals = self._normals(key, index, number, len(rows), f"settle {start}")
                table.settle(Due(rows, backlog.collect(rows), normals))
            backlog.restart()

    def _normals(self, key: Key, index: int, table: int, rows: int, use: str) -> np.ndarray:
        width = self.step.tables[table].weight.shape[1]
        return self.plan.normals(key, index, f"table {table} {use}", (rows, width))

    def _owed(self) -> list[np.ndarray]:
        return [array for backlog in self._backlogs for array in backlog.arrays]


def _batch(table: Table, rows: np.ndarray) -> Batch:
    arrays = (table.public, table.sensitive, table.require_labels())
    return Batch(*(tf.constant(array.take(rows, axis=0)) for array in arrays))


def _batch_spec(table: Table) -> Batch:
    widths = table.public.shape[1], table.sensitive.shape[1]
    return Batch._make([*input_specs(widths), tf.TensorSpec([None])])
