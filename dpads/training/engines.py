"""Two ways to compute the sum of per-example gradients, each clipped over all trained weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, Protocol

import tensorflow as tf

from dpads.errors import InputError
from dpads.training.rules import RULES, Gradient


class Batch(NamedTuple):
    public: tf.Tensor
    sensitive: tf.Tensor
    labels: tf.Tensor

    def part(self, index: tf.Tensor, count: int) -> "Batch":
        """One of `count` slices, which together hold each row once."""
        return Batch(*(tensor[index::count] for tensor in self))


Losses = Callable[[Batch], tf.Tensor]
Calls = dict[tf.keras.layers.Layer, list[tuple[tf.Tensor, tf.Tensor]]]


class Engine(Protocol):
    def __init__(
        self,
        model: tf.keras.Model,
        weights: Sequence[tf.Variable],
        losses: Losses,
        clip_norm: float,
    ) -> None: ...

    def clipped_sum(self, batch: Batch) -> tuple[list[Gradient], tf.Tensor]:
        """The sum for each of `weights`, without noise, and each example's loss.

        An example whose gradient is not finite counts as zero. Call it in a `tf.function`.
        """


class FastEngine:
    """Clips in one backward pass, by the rules of `dpads.training.rules`."""

    def __init__(
        self,
        model: tf.keras.Model,
        weights: Sequence[tf.Variable],
        losses: Losses,
        clip_norm: float,
    ) -> None:
        self.weights, self.losses, self.clip_norm = weights, losses, clip_norm
        trained = {weight.ref() for weight in weights}
        self.layers = [
            layer
            for layer in model.submodules
            if type(layer) in RULES and trained & {weight.ref() for weight in layer.weights}
        ]
        covered = [weight.ref() for layer in self.layers for weight in layer.weights]
        for weight in weights:
            if covered.count(weight.ref()) != 1:
                raise InputError(
                    f"The fast engine clips Dense and Embedding layers, and has no rule for the "
                    f'weight {weight.name}. Use engine="tf-privacy".'
                )

    def clipped_sum(self, batch: Batch) -> tuple[list[Gradient], tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            with recording(self.layers, tape) as calls:
                losses = self.losses(batch)
            total = tf.reduce_sum(losses)
        outputs = [[output for _, output in made] for made in calls.values()]
        grads = tape.gradient(total, outputs, unconnected_gradients="zero")
        rules = [
            RULES[type(layer)](layer, [x for x, _ in made], [tf.convert_to_tensor(g) for g in grad])
            for (layer, made), grad in zip(calls.items(), grads, strict=True)
        ]
        squares = {ref: square for rule in rules for ref, square in rule.squared_norms().items()}
        refs = [weight.ref() for weight in self.weights]
        norms = tf.sqrt(sum((squares[r] for r in refs if r in squares), tf.zeros_like(losses)))
        factors = tf.where(
            tf.math.is_finite(norms), self.clip_norm / tf.maximum(norms, self.clip_norm), 0.0
        )
        sums = {ref: value for rule in rules for ref, value in rule.sums(factors).items()}
        return [
            sums[w.ref()] if w.ref() in sums else tf.zeros_like(w) for w in self.weights
        ], losses


class TfPrivacyEngine:
    """Clips with TF Privacy's DP-Keras optimizer, which forms every example's gradient.

    That serves any layer, but takes memory, so a batch goes through in chunks. The optimizer is
    given no noise: it would add some to every chunk.
    """

    _CHUNK_FLOATS, _CHUNK_ROWS = 2**25, 64

    def __init__(
        self,
        model: tf.keras.Model,
        weights: Sequence[tf.Variable],
        losses: Losses,
        clip_norm: float,
    ) -> None:
        from tensorflow_privacy import DPKerasSGDOptimizer  # Takes seconds to import.

        self.weights, self.losses = list(weights), losses
        self.optimizer = DPKerasSGDOptimizer(l2_norm_clip=clip_norm, noise_multiplier=0.0)
        size = sum(weight.shape.num_elements() for weight in weights)
        self.chunk = max(1, min(self._CHUNK_ROWS, self._CHUNK_FLOATS // size))

    def clipped_sum(self, batch: Batch) -> tuple[list[Gradient], tf.Tensor]:
        rows = tf.shape(batch.labels)[0]
        sums = [tf.zeros_like(weight) for weight in self.weights]
        # One bad example spoils the gradients of its whole chunk, so such a chunk is redone one
        # example at a time, up to `careful_until`.
        start = careful_until = tf.constant(0)
        while start < rows:
            end = tf.minimum(start + (1 if start < careful_until else self.chunk), rows)
            part = self._chunk_sum(Batch(*(tensor[start:end] for tensor in batch)))
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(grad)) for grad in part])
            sums = [s + tf.where(finite, grad, 0.0) for s, grad in zip(sums, part, strict=True)]
            if finite or end == start + 1:
                start = end
            else:
                careful_until = end
        return sums, self.losses(batch)

    def _chunk_sum(self, chunk: Batch) -> list[tf.Tensor]:
        means = self.optimizer._compute_gradients(partial(self.losses, chunk), self.weights)
        rows = tf.cast(tf.shape(chunk.labels)[0], tf.float32)
        return [tf.ensure_shape(mean * rows, weight.shape) for mean, weight in means]


ENGINES: dict[str, type[Engine]] = {"fast": FastEngine, "tf-privacy": TfPrivacyEngine}


@contextmanager
def recording(layers: Sequence[tf.keras.layers.Layer], tape: tf.GradientTape) -> Iterator[Calls]:
    """Routes the layers' calls through their rules, and has `tape` watch their linear outputs."""
    calls: Calls = {}

    def record(layer: tf.keras.layers.Layer, inputs: tf.Tensor, output: tf.Tensor) -> None:
        tape.watch(output)
        calls.setdefault(layer, []).append((inputs, output))

    for layer in layers:
        layer.call = partial(RULES[type(layer)].call, layer, partial(record, layer))
    try:
        yield calls
    finally:
        for layer in layers:
            del layer.call
