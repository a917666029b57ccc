"""The phases of training. Each yields the loss of one step at a time."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

import numpy as np
import tensorflow as tf

from dpads.data.table import Table
from dpads.models.logits import input_specs, logits_of, public_logits_of
from dpads.privacy.plans import LabelPlan, SgdPlan
from dpads.privacy.randomness import Key
from dpads.training.engines import ENGINES, Batch, Losses
from dpads.training.rules import Gradient
from dpads.training.settings import Schedule

T = TypeVar("T")


def cross_entropy(model: tf.keras.Model) -> Losses:
    def losses(batch: Batch) -> tf.Tensor:
        logits = logits_of(model, batch.public, batch.sensitive, training=True)
        return tf.nn.softplus(logits) - batch.labels * logits

    return losses


def noisy_cross_entropy(model: tf.keras.Model, sensitive_width: int, agreement: float) -> Losses:
    """The truncated model's loss on labels that equal the true ones with chance `agreement`.

    It is the likelihood of the noisy label, so it is least at the true probability, and unlike the
    unbiased estimate of the clean loss it is bounded below.
    """

    def losses(batch: Batch) -> tf.Tensor:
        logits = public_logits_of(model, batch.public, sensitive_width, training=True)
        log_match = tf.math.log_sigmoid(logits * (2 * batch.labels - 1))
        if agreement == 1:
            return -log_match
        return -tf.math.log((1 - agreement) + (2 * agreement - 1) * tf.exp(log_match))

    return losses


def shuffled_steps(
    model: tf.keras.Model, losses: Losses, table: Table, schedule: Schedule, key: Key
) -> Iterator[float]:
    """Ordinary training, for data that needs no (further) protection."""
    optimizer = schedule.make_optimizer()

    @tf.function(input_signature=[_batch_spec(table)])
    def step(batch: Batch) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(losses(batch))
        weights = model.trainable_weights
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        optimizer.apply_gradients([(grad, weight) for grad, weight in pairs if grad is not None])
        return loss

    rng = key.generator()
    for index in range(schedule.steps):
        if index % schedule.steps_per_epoch == 0:
            batches = np.array_split(rng.permutation(len(table)), schedule.steps_per_epoch)
        yield float(step(_batch(table, batches[index % schedule.steps_per_epoch])))


class LabelDpPhase:
    """Draws the noisy labels once, then trains the truncated model on them."""

    name = "label-dp"

    def __init__(
        self, model: tf.keras.Model, table: Table, plan: LabelPlan, schedule: Schedule
    ) -> None:
        self.model, self.plan, self.schedule = model, plan, schedule
        self.losses = noisy_cross_entropy(model, table.sensitive.shape[1], plan.agreement)
        self.table = Table(table.public, table.sensitive[:, :0], table.labels)  # Nothing sensitive.
        self.noisy_labels: np.ndarray | None = None

    def steps(self, key: Key) -> Iterator[float]:
        self.noisy_labels = self.plan.randomize(key, self.table.require_labels())
        noisy = replace(self.table, labels=self.noisy_labels)
        return shuffled_steps(self.model, self.losses, noisy, self.schedule, key.derive("shuffle"))


class DpSgdPhase:
    """Samples, clips each row, sums, adds noise, and divides by the expected size."""

    name = "dp-sgd"

    def __init__(
        self,
        model: tf.keras.Model,
        weights: Sequence[tf.Variable],
        table: Table,
        plan: SgdPlan,
        schedule: Schedule,
        engine: str = "fast",
    ) -> None:
        self.weights, self.table, self.plan, self.schedule = weights, table, plan, schedule
        self.engine = ENGINES[engine](model, weights, cross_entropy(model), plan.clip_norm)

    def steps(self, key: Key) -> Iterator[float]:
        plan, weights = self.plan, self.weights
        optimizer = self.schedule.make_optimizer()
        shapes = [weight.shape for weight in weights]

        @tf.function(input_signature=[_batch_spec(self.table), list(map(tf.TensorSpec, shapes))])
        def step(batch: Batch, noise: list[tf.Tensor]) -> tf.Tensor:
            sums, losses = self.engine.clipped_sum(batch)
            means = [
                _add(n, s) / plan.expected_batch_size for n, s in zip(noise, sums, strict=True)
            ]
            optimizer.apply_gradients(zip(means, weights, strict=True))
            return tf.reduce_mean(losses)

        def draw(index: int) -> tuple[Batch, list[np.ndarray]]:
            rows = plan.sample(key, index)
            rows = rows[~np.isnan(self.table.require_labels()[rows])]  # A blank's gradient is zero.
            return _batch(self.table, rows), plan.noise(key, index, shapes)

        for batch, noise in _prefetched(draw, plan.event.steps):
            yield float(step(batch, noise))


def _add(noise: tf.Tensor, gradient: Gradient) -> tf.Tensor:
    """Noise for every coordinate, including the embedding rows that no example touched."""
    if isinstance(gradient, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(noise, gradient.indices[:, None], gradient.values)
    return noise + gradient


def _batch(table: Table, rows: np.ndarray) -> Batch:
    arrays = (table.public, table.sensitive, table.require_labels())
    return Batch(*(array.take(rows, axis=0) for array in arrays))


def _batch_spec(table: Table) -> Batch:
    widths = table.public.shape[1], table.sensitive.shape[1]
    return Batch._make([*input_specs(widths), tf.TensorSpec([None])])


def _prefetched(make: Callable[[int], T], count: int) -> Iterator[T]:
    """Yields make(0), make(1), ..., preparing each while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(make, 0)
        for index in range(1, count + 1):
            ready = upcoming.result()
            if index < count:
                upcoming = pool.submit(make, index)
            yield ready
