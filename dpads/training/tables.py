"""Embedding tables whose rows get their noise just before they are read.

Until every row has caught up, such a table is not private. See `dpads.privacy.deferred`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from dpads.training.engines import Batch, Losses, recording
from dpads.training.rules import ScaledSlices


class Due(NamedTuple):
    """Distinct rows, the coefficients of their catch-up, and a normal for each coordinate."""

    rows: tf.Tensor
    coefficients: tf.Tensor
    normals: tf.Tensor


class DeferredTable:
    def __init__(self, weight: tf.Variable) -> None:
        self.weight = weight
        self.velocity = tf.Variable(tf.zeros_like(weight), trainable=False)
        self._places = tf.Variable(tf.zeros(weight.shape[0], tf.int32), trainable=False)
        shapes = ((4, None), (None, weight.shape[1]))
        self.spec = Due(tf.TensorSpec([None], tf.int32), *map(tf.TensorSpec, shapes))
        self.settle = tf.function(self._settle, input_signature=[self.spec], autograph=False)

    def catch_up(self, due: Due) -> tf.Tensor:
        """Brings the rows' weights up to date. Returns their velocities, to `keep`."""
        a, b, c, d = tf.unstack(due.coefficients[..., None])
        velocity = tf.gather(self.velocity, due.rows)
        moved = tf.gather(self.weight, due.rows) + a * velocity + b * due.normals
        self.weight.scatter_update(tf.IndexedSlices(moved, due.rows))
        self._places.scatter_update(tf.IndexedSlices(tf.range(tf.size(due.rows)), due.rows))
        return c * velocity + d * due.normals

    def total(self, rows: tf.Tensor, gradient: ScaledSlices) -> tf.Tensor:
        """The gradient of each of the rows that have just caught up."""
        return gradient.totals(tf.gather(self._places, gradient.indices), tf.size(rows))

    def keep(self, rows: tf.Tensor, velocity: tf.Tensor) -> None:
        """Stores velocities, which reach the weights at the next catch-up, with their noise."""
        self.velocity.scatter_update(tf.IndexedSlices(velocity, rows))

    def _settle(self, due: Due) -> None:
        self.keep(due.rows, self.catch_up(due))


def find_tables(
    model: tf.keras.Model, weights: Sequence[tf.Variable], losses: Losses, spec: Batch
) -> tuple[list[DeferredTable], Callable[[Batch], list[tf.Tensor]]]:
    """The tables whose noise can wait, and a function from a batch to the rows it reads in each.

    A table qualifies if only its own layer reads it, at ids that follow from the batch alone.
    """
    trained = {weight.ref() for weight in weights if weight.constraint is None}
    layers = [
        layer
        for layer in model.submodules
        if isinstance(layer, tf.keras.layers.Embedding)
        and layer.built
        and layer.embeddings.ref() in trained
    ]
    read: dict[tf.keras.layers.Embedding, tf.Tensor] = {}

    def trace(*batch: tf.Tensor) -> None:
        with tf.GradientTape() as tape, recording(layers, tape) as calls:
            losses(Batch(*batch))
        handles = {id(outer): inner for outer, inner in tf.compat.v1.get_default_graph().captures}
        for layer, made in calls.items():
            ids = tf.concat([tf.reshape(ids, [-1]) for ids, _ in made], 0)
            readers = handles[id(layer.embeddings.handle)].consumers()
            if len(readers) == len(made) and _is_stateless(ids):
                read[layer] = tf.unique(ids).y

    traced = tf.compat.v1.wrap_function(trace, list(spec))
    if not read:
        return [], lambda _: []
    rows_of = traced.prune(traced.inputs[: len(spec)], list(read.values()))
    return [DeferredTable(layer.embeddings) for layer in read], lambda batch: rows_of(*batch)


def _is_stateless(tensor: tf.Tensor) -> bool:
    """Whether no weight and no random draw goes into `tensor`."""
    seen, waiting = set(), [tensor.op]
    while waiting:
        if (op := waiting.pop()) not in seen:
            if op.op_def.is_stateful:
                return False
            seen.add(op)
            waiting += [source.op for source in op.inputs]
    return True
