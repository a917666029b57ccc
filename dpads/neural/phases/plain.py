"""Ordinary training: shuffled batches, without clipping or noise."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import trainable_weights
from dpads.compat.tensorflow import as_written
from dpads.data.table import Table
from dpads.neural.batches import Batch, batch_spec, take_batch
from dpads.neural.graph_cache import GraphCache
from dpads.neural.lookups import Lookups
from dpads.neural.optimizer import Optimizer, Penalty
from dpads.neural.phases.base import Phase, StepLosses
from dpads.neural.phases.measures import bounded_rate
from dpads.neural.preconditioner import Preconditioner, exact_counts
from dpads.neural.schedule import Schedule, label_information
from dpads.prefetch import prefetched
from dpads.privacy.randomness import Key
from dpads.privacy.samplers import ShuffleBatchSampler


class PlainPhase(Phase):
    """Training for data that needs no protection, or no further one."""

    name = "training"

    def __init__(self, graphs: GraphCache, table: Table, schedule: Schedule) -> None:
        self.table = table
        self.schedule = schedule
        self._graphs = graphs
        spec = batch_spec(table, linear=graphs.has_linear_logits and self.reads_sensitive)
        self.step = graphs.get(
            (self.name, schedule.graph_settings, spec),
            partial(PlainStep, graphs, self._losses, spec, schedule),
        )

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> StepLosses:
        self._restore(state)
        table = self._labelled(key)
        schedule = self.schedule
        if table.weights is not None:  # So that the default rates suit any `max`.
            table = replace(table, weights=table.weights / max(table.weights.mean(), 1e-9))
        agreement = self._agreement(table)
        rate_factor = self._precondition(key, table, agreement, self.starts_untrained and not done)
        given = tf.constant(agreement, tf.float32)
        sampler = ShuffleBatchSampler(schedule.steps_per_epoch, schedule.steps)
        linear = self._graphs.linear_logits(table) if self.reads_sensitive else None
        samples = sampler.samples(key, len(table), done)
        batches = (take_batch(table, rows, linear=linear) for rows in samples)
        for index, batch in enumerate(prefetched(batches), done):
            yield float(self.step.run(batch, rate_factor * schedule.rate(index), given))

    def _losses(self, agreement: tf.Tensor, batch: Batch) -> tf.Tensor:
        return self._graphs.losses(batch)

    def _labelled(self, key: Key) -> Table:
        """The rows with the labels to train on."""
        return self.table

    def _agreement(self, table: Table) -> Any:
        """The chance that one of these labels is the true one."""
        return 1.0

    def _rates(self, table: Table, agreement: Any) -> np.ndarray:
        """For each label, the mean share that its head should predict."""
        targets = self._graphs.objective.targets(table.require_labels(), table.weights)
        shares, counted = (np.asarray(each, float) for each in targets)
        rates = (shares * counted).sum(0) / np.maximum(counted.sum(0), 1e-9)
        return bounded_rate(self._graphs.objective.errors().debiased(rates), 0.0)

    def _precondition(self, key: Key, table: Table, agreement: Any, sets_bias: bool) -> float:
        """Sets the bias, and the preconditioner from exact counts. Returns the rate's factor."""
        settings = self.schedule.preconditioner
        rates = self._rates(table, agreement)
        starts_at_rate = self.schedule.starts_at_rate or not self._graphs.schema.is_binary
        if sets_bias and (settings or starts_at_rate):
            self._graphs.bias.start_at(rates)
        if settings is None:
            return self.schedule.boost(label_information(rates, agreement), is_noisy=False)
        counts = exact_counts(table, self.step.lookups, [True] * len(self.step.lookups.tables), key)
        return self.step.preconditioner.assign(settings.at(rates, agreement), counts, len(table))


class PlainStep:
    """The compiled step. The rate and the labels' agreement are inputs, so it serves many runs."""

    def __init__(
        self,
        graphs: GraphCache,
        losses: Callable[[tf.Tensor, Batch], tf.Tensor],
        spec: Batch,
        schedule: Schedule,
    ) -> None:
        self._losses = losses
        self._workers = graphs.workers
        weights = trainable_weights(graphs.model)
        scaled = weights if schedule.preconditioner else ()
        self.lookups = Lookups(graphs.model, scaled, partial(losses, 1.0), spec)
        self.preconditioner = Preconditioner(scaled, self.lookups)
        self._penalty = Penalty(graphs.model, weights, schedule.weight_decay)
        self._optimizer = Optimizer(schedule, weights)
        self.state = self._optimizer.state
        self.reset = self._optimizer.reset
        scalar = tf.TensorSpec(())
        self.run = tf.function(self._run).get_concrete_function(spec, scalar, tf.TensorSpec(None))

    @as_written
    def _run(self, batch: Batch, rate: tf.Tensor, agreement: tf.Tensor) -> tf.Tensor:
        own_part = partial(self._gradients, agreement, batch.size())
        gradients, loss = self._workers.all_reduce(own_part, batch)
        scale = partial(self.preconditioner.scale, power=2)
        weights = self._optimizer.weights
        gains = self.preconditioner.gains
        scaled = list(map(scale, weights, gradients))
        self._optimizer.apply(self._penalty.added_to(scaled, weights, gains), rate)
        return loss

    def _gradients(
        self, agreement: tf.Tensor, size: tf.Tensor, batch: Batch
    ) -> tuple[list, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self._losses(agreement, batch)) / size
        return tape.gradient(loss, self._optimizer.weights), loss
