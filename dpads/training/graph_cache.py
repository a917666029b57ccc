"""The graphs that are traced for a model once, and shared by all runs that train it."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.models.inputs import input_specs
from dpads.models.logits import logits_of, outputs_of
from dpads.models.objectives import objective_for
from dpads.models.output_bias import OutputBias
from dpads.models.probe import gradient_scaler
from dpads.models.wide.layer import wide_parts
from dpads.runs.scorer import BATCH_ROWS, Scorer
from dpads.training.batches import Batch
from dpads.training.clipping.coverage import rerouted
from dpads.training.own_model import compiled_loss
from dpads.training.workers import WorkerGroup

T = TypeVar("T")


class GraphCache:
    """A model with its schema, its objective and its workers, and what has been traced for them."""

    def __init__(
        self, model: keras.Model, schema: Schema, workers: WorkerGroup | None = None
    ) -> None:
        self.model, self.schema, self.workers = model, schema, workers or WorkerGroup()
        self.objective = objective_for(schema)
        self.compiled_loss = compiled_loss(model, schema)
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned the first time that this key was asked for."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def add_wide(self) -> None:
        """Gives the model a wide part. What was traced without one is forgotten."""
        if self.model.wide is None:
            self.model.add_wide()
            self._made.clear()

    @property
    def has_wide(self) -> bool:
        return bool(wide_parts(self.model))

    def wide_logits(self, table: Table) -> np.ndarray | None:
        """[rows, labels], for `Batch.wide`. No gradient step changes them."""
        if not self.has_wide:
            return None
        logits = np.empty((len(table), len(self.schema.labels)), np.float32)
        for column, part in zip(logits.T, wide_parts(self.model), strict=True):
            if (tables := part.read()) is None:
                column[:] = part.intercept.numpy()
                continue
            for start in range(0, len(table), BATCH_ROWS):
                rows = slice(start, start + BATCH_ROWS)
                column[rows] = tables.logits(table.take(rows), self.schema)
        return logits

    def losses(self, batch: Batch) -> tf.Tensor:
        """Each row's training loss."""
        columns = [] if batch.wide is None else tf.split(batch.wide, batch.wide.shape[1], 1)
        known = zip(wide_parts(self.model), columns, strict=False)
        with rerouted({part: lambda *_, column=column: column for part, column in known}):
            return self._losses(batch)

    def _losses(self, batch: Batch) -> tf.Tensor:
        if self.compiled_loss:
            (output,) = outputs_of(self.model, self.schema, batch.public, batch.sensitive, True)
            column = output if output.shape.rank == 2 else tf.reshape(output, (-1, 1))
            losses = self.compiled_loss(batch.labels[:, None], column)
            return losses if batch.weights is None else losses * batch.weights
        logits = logits_of(self.model, self.schema, batch.public, batch.sensitive, training=True)
        return self.objective.losses(logits, batch.labels, batch.weights)

    def logits(self, public: tf.Tensor, sensitive: tf.Tensor) -> tf.Tensor:
        """At inference."""
        function, specs = (
            partial(logits_of, self.model, self.schema),
            input_specs(self.schema.widths),
        )
        compiled = self.get("logits", lambda: tf.function(function).get_concrete_function(*specs))
        return compiled(tf.constant(public), tf.constant(sensitive))

    def scorer(self, sensitive: bool) -> Scorer:
        make = partial(Scorer, self.model, self.schema, sensitive)
        return self.get(("scorer", sensitive), make)

    def gradient_scale(self) -> float:
        return self.get("scale", partial(gradient_scaler, self.model, self.schema))()

    @cached_property
    def bias(self) -> OutputBias:
        return OutputBias(self.model, self.schema)
