"""Which rows of which embedding tables a batch reads, found without running the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras, variable_of
from dpads.compat.tensorflow import prunable_function, pruned, sources_of
from dpads.compiled import compiled
from dpads.models.tower import DisjointEmbedding
from dpads.neural.batches import Batch, Losses
from dpads.neural.clipping.coverage import recording, unwrapped_layers
from dpads.neural.clipping.rules import rule_of
from dpads.neural.clipping.rules.base import by_position
from dpads.neural.clipping.rules.embedding import EmbeddingRule


class Read(NamedTuple):
    """The distinct rows of a table that a batch reads, and each of its ids' place among them."""

    rows: np.ndarray
    places: np.ndarray


class Lookups:
    """The tables among `weights` that only their own layer reads, at ids from the batch alone.

    Attributes:
        widths: for each table, the number of ids that a row reads.
        is_public: for each table, whether its ids follow from the public input alone.
    """

    def __init__(
        self, model: keras.Model, weights: Sequence[tf.Variable], losses: Losses, spec: Batch
    ) -> None:
        trained = {weight.ref() for weight in weights if weight.constraint is None}
        layers = [
            layer
            for layer in unwrapped_layers(model)
            if rule_of(layer) is EmbeddingRule
            and layer.built
            and variable_of(layer.embeddings).ref() in trained
        ]
        self.layers: list[keras.layers.Layer] = []
        self.is_public: list[bool] = []
        self.is_disjoint: list[bool] = []
        found = []

        def trace(*inputs: tf.Tensor) -> None:
            with tf.GradientTape() as tape, recording(layers, tape) as calls:
                losses(Batch(*inputs))
            handles = {id(outer): inner for outer, inner in inputs[0].graph.captures}
            for layer, made in calls.items():
                if not all(map(_is_by_row, (ids for ids, _ in made))):
                    continue
                ids = by_position([ids[..., None] for ids, _ in made], 1)[..., 0]
                readers = handles[id(variable_of(layer.embeddings).handle)].consumers()
                sources = sources_of([ids])
                fixed = ids.shape[1] and not any(map(_has_state, sources))
                if fixed and len(readers) == len(made):
                    found.append(ids)
                    self.layers.append(layer)
                    self.is_public.append(inputs[1].op not in sources)
                    self.is_disjoint.append(isinstance(layer, DisjointEmbedding))

        with tf.device("CPU"):  # The host needs the ids, to find what noise their rows are owed.
            traced = prunable_function(trace, spec[:3]) if layers else None
            self._ids: Any = pruned(traced, found, spec[:3]) if found else None
        self.tables: list[tf.Variable] = [variable_of(layer.embeddings) for layer in self.layers]
        self.widths: list[int] = [ids.shape[1] for ids in found]
        self._marks = [np.zeros(table.shape[0], np.int32) for table in self.tables]

    @property
    def sensitive_sizes(self) -> dict[int, int]:
        """By number, the rows of each table whose ids are not public."""
        return {n: table.shape[0] for n, table in enumerate(self.tables) if not self.is_public[n]}

    def ids(self, batch: Batch) -> list[np.ndarray]:
        """For each table, a matrix with the ids that each row of the batch reads."""
        with tf.device("CPU"):
            return [ids.numpy() for ids in self._ids(*batch[:3])] if self.tables else []

    def distinct(self, batch: Batch, tables: Sequence[tf.Variable]) -> list[Read]:
        """For each of `tables`, what the batch reads. It takes no time for other rows."""
        found = []
        every = self.ids(batch) if tables else []
        for number in map(self.number_of, tables):
            ids = every[number].astype(np.int32, copy=False)
            rows, places = compiled(_distinct)(ids.ravel(), self._marks[number])
            found.append(Read(rows, places.reshape(ids.shape)))
        return found

    def number_of(self, table: tf.Variable) -> int:
        return next(number for number, known in enumerate(self.tables) if known is table)


def _distinct(ids: np.ndarray, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids by their last occurrence, and each id's place among them.

    Args:
        marks: room for one number for each row of the table.
    """
    if ids.size and (ids.min() < 0 or ids.max() >= marks.size):
        raise IndexError("An id lies outside its embedding table.")
    for place in range(ids.size):
        marks[ids[place]] = place
    rows = np.empty(ids.size, np.int32)
    count = 0
    for place in range(ids.size):
        rows[count] = ids[place]
        count += marks[ids[place]] == place
    for place in range(count):
        marks[rows[place]] = place
    return rows[:count], marks[ids]


def _is_by_row(ids: Any) -> bool:
    return isinstance(ids, tf.Tensor) and bool(ids.shape.rank) and ids.shape[0] is None


def _has_state(op: tf.Operation) -> bool:
    """A vocabulary has none: a model that writes to one is refused."""
    return op.op_def.is_stateful and op.type != "LookupTableFindV2"
