"""Predictions for encoded rows. Only those of a Keras model need TensorFlow."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dpads.data.randomized import schema_to_score
from dpads.data.schema import Schema
from dpads.data.table import BLOCK_ROWS, LONG_BLOCK_ROWS, Table, made_up_rows
from dpads.errors import DivergedError, InputError
from dpads.linear.model import LinearModel, expected_labels, log_exposures
from dpads.metrics import metrics_of
from dpads.workers import Workers

BATCH_ROWS = 16_384
_KERAS_LOCK = threading.RLock()  # A Keras model is traced and called by one thread at a time.
_LARGEST_WEIGHT = 1e9  # Products of a few such weights overflow, and predictions become NaN.


def require_sound_weights(weights: Iterable[Any]) -> None:
    if not all((np.abs(weight) < _LARGEST_WEIGHT).all() for weight in weights):
        raise DivergedError("the weights are not finite, or about to overflow")


@dataclass(frozen=True, eq=False)
class Scorer:
    """A linear or a Keras model's predictions, with its sensitive input or without.

    Attributes:
        by_range: as in `dpads.models.logits.logits_of`.
    """

    model: Any
    schema: Schema
    sensitive: bool
    by_range: bool = True

    def __reduce__(self) -> tuple:
        """For a cluster. A Keras model goes as it is stored."""
        model = self.model
        if not isinstance(model, LinearModel):
            from dpads.models import storage

            model = storage.stored_form(model)
        return _rebuilt, (model, self.schema, self.sensitive, self.by_range)

    def __call__(self, table: Table, offsets: np.ndarray | None = None) -> np.ndarray:
        scores = self.unchecked(table, offsets)
        if np.isnan(scores).any():
            raise self._cause_of_nan()
        return scores

    @cached_property
    def function(self) -> Any:
        """The same as a TensorFlow function of the two inputs."""
        from dpads.models.logits import compiled_predictions

        return compiled_predictions(self.model, self.schema, self.sensitive, self.by_range)

    @cached_property
    def _logit_function(self) -> Any:
        from dpads.models.logits import compiled_logits

        return compiled_logits(self.model, self.schema, self.sensitive, self.by_range)

    def for_export(self, is_lite: bool = False) -> Any:
        """A TensorFlow function of the two inputs and the offsets, with the weights of now."""
        from dpads.models.logits import predictions_with_offsets

        settings = self.sensitive, self.by_range, is_lite
        return predictions_with_offsets(self.model, self.schema, *settings)

    def logits(self, table: Table) -> np.ndarray:
        """[rows, labels], with exposures."""

        def of(block: Table) -> np.ndarray:
            if isinstance(self.model, LinearModel):
                exposures = log_exposures(block, self.schema, self.sensitive)
                return self.model.logits(block, self.sensitive) + exposures
            return _called(self._logit_function, block).reshape(len(block), -1)

        return np.concatenate(list(map(of, self._blocks(table))))

    def unchecked(self, table: Table, offsets: np.ndarray | None = None) -> np.ndarray:
        """Predictions that may be NaN. `offsets` are added to the `logits`."""
        if offsets is not None:
            return expected_labels(self.logits(table) + offsets, self.schema)
        blocks = self._blocks(table)
        if isinstance(self.model, LinearModel):
            return np.concatenate([self.model.predict(block, self.sensitive) for block in blocks])
        return np.concatenate([_called(self.function, block) for block in blocks])

    def _blocks(self, table: Table) -> Iterator[Table]:
        is_linear = isinstance(self.model, LinearModel)
        return table.as_read(self.schema).blocks(BLOCK_ROWS if is_linear else BATCH_ROWS)

    def evaluate(self, table: Table, workers: Workers | None = None) -> dict[str, Any]:
        """A Keras model stays in this process, whatever the workers."""
        schema = schema_to_score(table, self.schema)
        if workers is None or not isinstance(self.model, LinearModel):
            return metrics_of(schema, ((block, self(block)) for block in table.blocks()))
        size = LONG_BLOCK_ROWS if workers.is_cluster else BLOCK_ROWS
        scores = workers.map(self, list(table.windows(size)))
        return metrics_of(schema, zip(table.thin().blocks(size), scores, strict=True))

    def require_numbers(self) -> None:
        """Refuses a Keras model that would predict NaN. It is judged without any data."""
        require_sound_weights(self.model.trainable_weights)
        inputs = made_up_rows(self.schema, 64)
        for own in inputs:
            own[0] = 0  # A row in which every value is missing.
        self(Table(*inputs))

    def require_separate_rows(self) -> None:
        """Refuses a model whose prediction for one made-up row depends on the others."""
        rows = Table(*made_up_rows(self.schema, 8))
        if self.schema.raw_inputs:
            from dpads.models.made_up import probe_rows

            rows = Table(*probe_rows(self.model, self.schema, 8))
        alone = np.concatenate([self.unchecked(row) for row in rows.blocks(1)])
        if not np.allclose(alone, self.unchecked(rows), rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                "The model's prediction for one row depends on the other rows of its batch, or on "
                "chance, so no noise would hide a row."
            )

    def _cause_of_nan(self) -> InputError:
        full = made_up_rows(self.schema, 1)
        with_values = self.unchecked(Table(*full))
        without = self.unchecked(Table(*map(np.zeros_like, full)))
        if np.isfinite(with_values).all() and np.isnan(without).any():
            return InputError(
                "The model predicts NaN where values are missing. A masked mean of an empty list "
                "does that: divide by at least 1, or use dpads.Tower."
            )
        return DivergedError("the model predicts NaN")


def logits_by_block(function: Any, label: int, rows: Table) -> np.ndarray:
    """One label's column of what a TensorFlow function of the two inputs gives for `rows`."""
    return np.concatenate([_called(function, block) for block in rows.blocks(BATCH_ROWS)])[:, label]


def _called(function: Any, rows: Table) -> np.ndarray:
    from dpads.models.logits import naming_bad_values

    with _KERAS_LOCK, naming_bad_values():
        return function(rows.public, rows.sensitive).numpy()


def _rebuilt(model: Any, schema: Schema, sensitive: bool, by_range: bool) -> Scorer:
    if not isinstance(model, LinearModel):
        from dpads.models import storage

        model = storage.load_model(model, schema=schema)
    return Scorer(model, schema, sensitive, by_range)
