"""The graphs that are traced for a model once, and shared by all runs that train it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.models import linear_parts
from dpads.models.beside import add_linear_parts
from dpads.models.logits import compiled_logits, logits_of, outputs_of
from dpads.models.objectives import headroom, objective_for
from dpads.models.probe import OutputBias, gradient_scaler
from dpads.neural.batches import Batch
from dpads.neural.own_model import compiled_loss
from dpads.neural.workers import WorkerGroup
from dpads.runs.scorer import BATCH_ROWS, Scorer
from dpads.workers import Workers

T = TypeVar("T")


class GraphCache:
    """A model with its schema, its objective and its workers, and what has been traced for them."""

    def __init__(
        self, model: keras.Model, schema: Schema, workers: WorkerGroup | None = None
    ) -> None:
        self.model = model
        self.schema = schema
        self.workers = workers or WorkerGroup()
        self.objective = objective_for(schema)
        self.compiled_loss = compiled_loss(model, schema)
        self._made: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` returned the first time that this key was asked for."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def add_linear_parts(self) -> None:
        """Gives the model linear parts. What was traced without them is forgotten."""
        if not linear_parts(self.model):
            add_linear_parts(self.model, self.schema)
            self.forget()

    def forget(self) -> None:
        """For a model that has changed in more than its weights."""
        self._made.clear()

    @property
    def has_linear_logits(self) -> bool:
        """Whether a step takes the linear parts' logits as an input, since it cannot move them."""
        return bool(linear_parts(self.model)) and not self.compiled_loss

    def linear_logits(self, table: Table) -> np.ndarray | None:
        """The linear parts' logits, of shape [rows, labels], for `Batch.linear`."""
        if not self.has_linear_logits:
            return None
        logits = np.empty((len(table), len(self.schema.labels)), np.float32)
        for column, part in zip(logits.T, linear_parts(self.model), strict=True):
            head = part.read()
            if head:
                of_blocks = partial(head.logits, schema=self.schema)
                np.concatenate(list(Workers().map(of_blocks, table.blocks(BATCH_ROWS))), out=column)
            else:
                column[:] = part.intercept.numpy()
        return logits

    def losses(self, batch: Batch) -> tf.Tensor:
        """Each row's training loss."""
        inputs = self.model, self.schema, batch.public, batch.sensitive
        if self.compiled_loss:
            (output,) = outputs_of(*inputs, training=True)
            column = output if output.shape.rank == 2 else tf.reshape(output, (-1, 1))
            losses = self.compiled_loss(batch.labels[:, None], column)
            return losses if batch.weights is None else losses * batch.weights
        return self.objective.losses(*self._scored(batch))

    def losses_with_headroom(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's loss, and its `headroom`. The label must be one binary one."""
        rows = self._scored(batch)
        return self.objective.losses(*rows), headroom(*rows)

    def _scored(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The logits, the labels and the weights."""
        inputs = self.model, self.schema, batch.public, batch.sensitive
        logits = logits_of(*inputs, training=True, linear=batch.linear)
        return logits, self.objective.posterior(logits, batch.labels, batch.arrived), batch.weights

    def logits(self, public: Any, sensitive: Any, reads_sensitive: bool = True) -> tf.Tensor:
        """The model's logits as it predicts, without dropout."""
        make = partial(compiled_logits, self.model, self.schema, reads_sensitive, by_range=True)
        return self.get(("logits", reads_sensitive), make)(public, sensitive)

    def scorer(self, sensitive: bool) -> Scorer:
        make = partial(Scorer, self.model, self.schema, sensitive)
        return self.get(("scorer", sensitive), make)

    def gradient_scale(self) -> float:
        return self.get("scale", partial(gradient_scaler, self.model, self.schema))()

    @property
    def bias(self) -> OutputBias:
        return self.get("bias", partial(OutputBias, self.model, self.schema))
