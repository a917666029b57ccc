"""DP-SGD (Abadi et al., 2016, "Deep Learning with Differential Privacy").

A step takes a Poisson sample of units, with a gradient g for each, and gives the optimizer

    (sum of g * clip_norm / max(|g|, clip_norm) + noise) / expected_batch_size,

where each coordinate of the noise has the deviation noise_multiplier * clip_norm. With
`Schedule.clips_for_any_label`, a row's gradient may be shortened further.

`DpSgdPhase.steps` takes the steps, and `DpSgdStep` is the compiled part of one. The clipping is in
`dpads.neural.clipping.engines`, and the noise in `dpads.neural.noise`. The `SgdPlan` gives the
sampler, the clip norm, the noise's scale and their accounting.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import tensorflow as tf

from dpads.compat.keras import classes, keras, layers_of, weights_of
from dpads.compat.tensorflow import as_written, call_unchecked
from dpads.data.table import Table
from dpads.data.users import UserRows
from dpads.neural.batches import Batch, batch_spec, take_batch
from dpads.neural.calibration import InSgdSteps, calibrate
from dpads.neural.clipping.engines import FastEngine, TfPrivacyEngine
from dpads.neural.clipping.rules.embedding import ReadRows
from dpads.neural.graph_cache import GraphCache
from dpads.neural.lookups import Lookups
from dpads.neural.noise import CaughtUp, Draws, LazyTable, Noise, StepNoise
from dpads.neural.optimizer import Optimizer, Penalty
from dpads.neural.phases.base import Phase, StepLosses
from dpads.neural.phases.measures import calibrating_offsets, counts_whole, noisy_counts
from dpads.neural.preconditioner import Counts, Preconditioner, exact_counts
from dpads.neural.schedule import Schedule, label_information
from dpads.neural.user_weights import UserWeights
from dpads.prefetch import prefetched
from dpads.privacy.accounting.events import Event
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from dpads.runs import digests
from dpads.runs.identity import identity_text

log = logging.getLogger(__name__)

FLUSH_EVERY = 4096
_STEEPEST = 1.5  # Of a calibration's slopes. The noise keeps a model from learning rows by heart.


@dataclass
class DpSgdPhase(Phase):
    """DP-SGD on `weights`. A unit is a row or, given `users`, a user.

    With `schedule.user_weights`, those say which rows of a user a step reads, and their weights.

    The embedding rows' noise is lazy where that is exact. The weights are then private after every
    `flush_every` steps and at the end, and nothing may look at them in between.
    """

    graphs: GraphCache
    weights: Sequence[tf.Variable]
    table: Table
    plan: SgdPlan
    schedule: Schedule
    engine: str = "fast"
    flush_every: int = FLUSH_EVERY
    users: UserRows | None = None
    starts_untrained: bool = True
    lazy_noise: bool = True

    name = "dp-sgd"
    adds_noise_to_sums = True

    def __post_init__(self) -> None:
        self.event: Event | None = self.plan.event
        schedule = self.schedule
        lazy = self._can_be_lazy()
        spec = batch_spec(self.table, self.users is not None, self.graphs.has_linear_logits)
        if schedule.user_weights:
            spec = spec._replace(weights=tf.TensorSpec([None]))
        trained = tuple(weight.ref() for weight in self.weights)
        self.step = step = self.graphs.get(
            (self.name, schedule.graph_settings, self.engine, lazy, trained, spec),
            partial(DpSgdStep, self.graphs, self.weights, spec, schedule, self.engine, lazy),
        )
        if lazy:
            _report_dense_tables(self.graphs.model, step.dense)
        self._horizon = min(self.flush_every, len(self.plan.training))
        self.noise = Noise(
            self.plan, step.dense, step.tables, step.lookups, schedule.momentum, self._horizon
        )
        self._linear: np.ndarray | None = None
        averaged = self.weights if schedule.averaged_steps else ()
        self._weight_sums = [np.zeros(weight.shape, np.float32) for weight in averaged]

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> StepLosses:
        plan = self.plan
        last = len(self.plan.training)
        is_flushed = self._flushes_after(done)
        try:
            self._restore(state)
            self.step.clip_norm.assign(plan.clip_norm)
            self._linear = self.graphs.linear_logits(self.table)
            rate_factor = self._precondition(key, self.starts_untrained and not done)
            draws = prefetched(self._draw(key, index) for index in range(done, last))
            for index, (batch, drawn) in enumerate(draws, done):
                is_flushed = False
                rate = rate_factor * self.schedule.rate(index)
                noise = self.noise.take(drawn, rate)
                loss = self.step(batch, rate, plan.expected_batch_size, noise)
                if self._flushes_after(index + 1):
                    self.noise.flush(key, index)
                    is_flushed = True
                if index + 1 in self.schedule.averaged_steps:
                    self._average(is_last=index + 1 == last)
                if index + 1 == last:
                    self._calibrate(key)
                yield float(loss)
        finally:
            self._linear = None
            if not is_flushed:  # Rows that lack their noise must not outlive an interruption.
                for table in self.step.tables:
                    table.weight.assign(tf.zeros_like(table.weight))

    def draws_at_random(self) -> bool:
        if self.engine == "fast":
            return super().draws_at_random()
        # TF Privacy's optimizer draws noise of its own, and multiplies it by zero.
        losses = tf.function(self.graphs.losses).get_concrete_function(batch_spec(self.table))
        return digests.draws_at_random(losses)

    def settings(self) -> str:
        shapes, lazy = self.trained
        users = self.users and self.users.digest()
        # Both engines take the same sums and so share a seed's noise, but not under dropout.
        engine = self.engine if self.draws_at_random() else None
        return identity_text((self.plan, self.schedule, shapes, engine, lazy, users))

    @property
    def trained(self) -> tuple[list, tuple[int, int]]:
        """The weights' shapes; and how many have lazy noise, with the steps between its flushes."""
        shapes = [tuple(weight.shape) for weight in self.weights]
        return shapes, (len(self.step.tables), self._horizon)

    def state(self) -> list[np.ndarray]:
        return [*super().state(), *self.noise.state, *self._weight_sums]

    def _restore(self, state: Sequence[np.ndarray]) -> None:
        super()._restore(state)
        arrays = [*self.noise.state, *self._weight_sums]
        for array, value in zip(arrays, state[len(self.step.state) :], strict=False):
            array[...] = value

    def _sample(self, key: Key, index: int) -> Batch:
        """The rows of a step's Poisson sample of units."""
        rows = self.plan.sample(key, index)
        units = None
        if self.users and self.schedule.user_weights:
            return self._weighted(self.users, self.schedule.user_weights, rows, key, index)
        if self.users:
            rows, units = self.users.rows_of(rows)
        kept = self.table.is_labelled(rows)  # A masked row adds nothing.
        units = None if units is None else units[kept]
        return take_batch(self.table, rows[kept], units, self._linear)

    def _weighted(
        self, users: UserRows, weights: UserWeights, sampled: np.ndarray, key: Key, index: int
    ) -> Batch:
        """The rows that a step draws of the `sampled` users, with their weights in its sum."""
        rows, units = weights.draw(users, sampled, key.derive("drawn rows", index))
        kept = self.table.is_labelled(rows)
        batch = take_batch(self.table, rows[kept], units[kept], self._linear)
        if index in self.plan.counting:  # It takes the mean of each user's rows.
            return batch
        weigh = weights.in_gradient if index in self.plan.training else weights.in_calibration
        own = tf.constant(weigh(users.sizes_of(sampled))[units[kept]], tf.float32)
        return batch._replace(weights=own if batch.weights is None else own * batch.weights)

    def _draw(self, key: Key, index: int) -> tuple[Batch, Draws]:
        """A step's batch and random numbers, which do not depend on the weights."""
        batch = self._sample(key, index)
        return batch, self.noise.draw(key, index, batch)

    def _flushes_after(self, done: int) -> bool:
        fixed = done % self._horizon == 0 or done == len(self.plan.training)
        return fixed or done in self.schedule.averaged_steps

    def _average(self, is_last: bool) -> None:
        """Averages weights that have all their noise, which is post-processing."""
        for total, weight in zip(self._weight_sums, self.weights, strict=True):
            total += weight.numpy()
            if is_last:
                weight.assign(total / len(self.schedule.averaged_steps))

    def _precondition(self, key: Key, sets_bias: bool) -> float:
        """Sets the bias and the preconditioner, from noisy counts. Returns the rate's factor."""
        if not self.plan.counting:
            return 1.0
        settings = self.schedule.preconditioner
        lookups = self.step.lookups
        each = len(self.table) / self.plan.rows
        counts, rate = noisy_counts(
            self.plan,
            key,
            partial(self._sample, key),
            self.graphs.objective,
            lookups if settings else None,
            None if self.schedule.user_weights else each,
        )
        if sets_bias:
            self.graphs.bias.start_at(rate)
        if settings is None:
            return self.schedule.boost(label_information(rate), is_noisy=True)
        # From here on, all is counted in rows.
        counts = {n: Counts(c.values * each, c.reads, c.stddev * each) for n, c in counts.items()}
        if self.schedule.user_weights:  # A table has more rows than there are users to fill it.
            counts = {n: c.denoised(len(self.table)) for n, c in counts.items()}
        settings = replace(settings, count_threshold=settings.count_threshold * each)
        counts |= exact_counts(self.table, lookups, lookups.is_public, key)
        return self.step.preconditioner.assign(settings.at(rate), counts, len(self.table))

    def _calibrate(self, key: Key) -> None:
        most_rows = self.users.most_rows if self.users else 1
        rows = len(self.table)
        growth = 1.0
        weights = self.schedule.user_weights
        if self.users and weights:
            most_rows = weights.bound
            rows = np.minimum(self.users.sizes, weights.full).sum()
            growth = rows / np.minimum(self.users.sizes, most_rows).sum()
        plan = self.plan
        sample = partial(self._sample, key)
        if plan.calibrating:
            is_whole = counts_whole(self.graphs.objective, self.table.weights)
            shift = calibrating_offsets(plan, key, sample, self.graphs, most_rows, rows, is_whole)
            self.graphs.bias.shift(shift)
        if plan.sloping:
            measure = InSgdSteps(self.graphs, plan, key, sample, most_rows, growth)
            calibrate(measure, self.graphs, _STEEPEST)

    def _can_be_lazy(self) -> bool:
        obstacles = {
            f"the optimizer {self.schedule.optimizer}": self.schedule.optimizer != "sgd",
            "the settings that the run began with": not self.lazy_noise,
            "weights that are read after every step": self.flush_every == 1,
        }
        reasons = " and ".join(reason for reason, holds in obstacles.items() if holds)
        if reasons:
            log.info(f"With {reasons}, every embedding row is noised in every step, which is slow.")
        return not reasons


def _report_dense_tables(model: keras.Model, dense: Sequence[tf.Variable]) -> None:
    """Names the tables whose noise cannot be lazy, such as tied ones, unless they have one row."""
    large = {weight.ref() for weight in dense if weight.shape[:1] != (1,)}
    for layer in layers_of(model):
        is_table = isinstance(layer, classes("layers.Embedding"))
        if is_table and large & {weight.ref() for weight in weights_of(layer)}:
            log.info(
                f"The table {layer.name} is not just looked up and decayed, so it gets dense noise."
            )


class DpSgdStep:
    """The compiled step. The clip norm, the rate and the noise are inputs, so it serves many runs.

    Attributes:
        dense: the weights that take their noise in the step.
        tables: the embedding tables whose rows take theirs just before they are read.
    """

    def __init__(
        self,
        graphs: GraphCache,
        weights: Sequence[tf.Variable],
        spec: Batch,
        schedule: Schedule,
        engine: str,
        lazy: bool,
    ) -> None:
        model = graphs.model
        scaled = weights if schedule.preconditioner else ()
        self._weights = weights
        self._workers = graphs.workers
        self.clip_norm = tf.Variable(1.0, trainable=False)
        self._penalty = penalty = Penalty(model, weights, schedule.weight_decay)
        self.lookups = Lookups(model, weights if lazy else scaled, graphs.losses, spec)
        self.preconditioner = Preconditioner(scaled, self.lookups)
        gains = self.preconditioner.gains
        kind = FastEngine if engine == "fast" else TfPrivacyEngine
        with_headroom = graphs.losses_with_headroom if schedule.clips_for_any_label else None
        self._engine = kind(model, weights, graphs.losses, self.clip_norm, gains, with_headroom)
        tables = [t for t in self.lookups.tables if lazy and t.ref() not in penalty.entangled]
        self.tables = [LazyTable(t, gains.get(t.ref()), penalty.decays[t.ref()]) for t in tables]
        self.dense = [w for w in weights if w.ref() not in {table.ref() for table in tables}]
        self._optimizer = Optimizer(schedule, self.dense)
        self.state = [*self._optimizer.state, *(table.velocity for table in self.tables)]
        numbers = list(map(self.lookups.number_of, tables))
        scalar = tf.TensorSpec(())
        self._lazy_layers = [self.lookups.layers[number] for number in numbers]
        noise = StepNoise(
            [tf.TensorSpec(weight.shape) for weight in self.dense],
            [table.spec for table in self.tables],
            tuple(tf.TensorSpec((None, self.lookups.widths[n]), tf.int32) for n in numbers),
        )
        self.run = tf.function(self._run).get_concrete_function(spec, scalar, scalar, noise)

    def __call__(self, batch: Batch, rate: float, size: float, noise: StepNoise) -> tf.Tensor:
        """Returns the mean loss. `size` is the expected one."""
        return call_unchecked(self.run, batch, np.float32(rate), np.float32(size), noise)

    def reset(self) -> None:
        self._optimizer.reset()
        for table in self.tables:
            table.velocity.assign(tf.zeros_like(table.velocity))

    @as_written
    def _run(
        self, batch: Batch, rate: tf.Tensor, expected_size: tf.Tensor, noise: StepNoise
    ) -> tf.Tensor:
        rows = list(map(LazyTable.catch_up, self.tables, noise.pending))
        if isinstance(self._engine, FastEngine):
            own_part = partial(self._clipped_sums, rows)
        else:
            for table, owed, own in zip(self.tables, noise.pending, rows, strict=True):
                table.store(owed.rows, own.weights, own.velocities)
            own_part = partial(self._whole_sums, [owed.rows for owed in noise.pending])
        batch = batch._replace(places=noise.places)
        dense_sums, row_sums, loss = self._workers.all_reduce(own_part, batch)
        noisy_sums = map(_add_noise, dense_sums, noise.dense)
        scaled = map(self.preconditioner.scale, self.dense, noisy_sums)
        means = [total / expected_size for total in scaled]
        self._optimizer.apply(
            self._penalty.added_to(means, self.dense, self.preconditioner.gains), rate
        )
        for table, owed, own, total in zip(self.tables, noise.pending, rows, row_sums, strict=True):
            table.store(owed.rows, own.weights, own.velocities - rate / expected_size * total)
        return loss / batch.size()

    def _clipped_sums(self, rows: list[CaughtUp], batch: Batch) -> tuple[list, list, tf.Tensor]:
        """The sums for the dense weights and for the tables' rows that were read, and the loss."""
        read = {
            layer: ReadRows(own.weights, own.gains, places)
            for layer, own, places in zip(self._lazy_layers, rows, batch.places, strict=True)
        }
        totals, losses = self._engine.clipped_sum(batch, read)
        sums = {weight.ref(): total for weight, total in zip(self._weights, totals, strict=True)}
        row_sums = [
            sums[table.weight.ref()].sum_by_row(tf.shape(own.weights)[0])
            for table, own in zip(self.tables, rows, strict=True)
        ]
        return [sums[weight.ref()] for weight in self.dense], row_sums, tf.reduce_sum(losses)

    def _whole_sums(self, rows: list[tf.Tensor], batch: Batch) -> tuple[list, list, tf.Tensor]:
        """The same, from an engine that reads the tables themselves, and sums for every row."""
        totals, losses = self._engine.clipped_sum(batch)
        sums = {weight.ref(): total for weight, total in zip(self._weights, totals, strict=True)}
        row_sums = list(map(tf.gather, (sums[table.weight.ref()] for table in self.tables), rows))
        return [sums[weight.ref()] for weight in self.dense], row_sums, tf.reduce_sum(losses)


def _add_noise(total: tf.Tensor | tf.IndexedSlices, noise: tf.Tensor) -> tf.Tensor:
    """Noise for every coordinate, including the embedding rows that no example touched."""
    if isinstance(total, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(noise, total.indices[:, None], total.values)
    return noise + total
