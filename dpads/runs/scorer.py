"""Predictions for encoded rows."""

from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.autograph import as_written
from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.errors import DivergedError, InputError
from dpads.models.inputs import input_specs
from dpads.models.logits import logits_of, public_logits_of
from dpads.models.objectives import objective_for
from dpads.models.probe import made_up_rows

BATCH_ROWS = 16_384


class Scorer:
    """A model compiled for prediction, with its sensitive input or without."""

    def __init__(
        self, model: keras.Model, schema: Schema, sensitive: bool, by_range: bool = True
    ) -> None:
        self.objective = objective_for(schema)

        @as_written
        def score(public: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
            if sensitive:
                logits = logits_of(model, schema, public, hidden, by_range=by_range)
            else:
                logits = public_logits_of(model, schema, public, by_range=by_range)
            return self.objective.predict(logits)

        self.sensitive = sensitive
        self.function = tf.function(score, input_signature=input_specs(schema.widths))

    def __call__(self, table: Table) -> np.ndarray:
        if np.isnan(scores := self.unchecked(table)).any():
            raise self._cause_of_nan()
        return scores

    def unchecked(self, table: Table) -> np.ndarray:
        """Predictions that may be NaN."""
        batches = table.blocks(BATCH_ROWS)
        return np.concatenate([self.function(b.public, b.sensitive).numpy() for b in batches])

    def evaluate(self, table: Table) -> dict[str, Any]:
        return self.objective.metrics((block, self(block)) for block in table.blocks())

    def _cause_of_nan(self) -> InputError:
        full = made_up_rows(self.objective.schema, 1)
        with_values, without = self.function(*full), self.function(*map(np.zeros_like, full))
        if np.isfinite(with_values).all() and np.isnan(without).any():
            return InputError(
                "The model predicts NaN where values are missing. A masked mean of an empty list "
                "does that: divide by at least 1, or use dpads.Tower."
            )
        return DivergedError("the model predicts NaN")
