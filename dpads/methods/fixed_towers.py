"""A released Keras model whose logits are only scaled and shifted. It needs TensorFlow."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.table import Table
from dpads.errors import InputError
from dpads.linear.by_row import Logits
from dpads.linear.carry import blank_head, carried
from dpads.linear.model import Head, log_exposures
from dpads.methods.learner import Learner
from dpads.models import storage
from dpads.models.ads import is_built_in
from dpads.models.inputs import input_specs
from dpads.models.logits import logits_of, public_logits_of
from dpads.models.probe import OutputBias
from dpads.neural.clipping.checks import require_separate_rows
from dpads.runs import digests
from dpads.runs.checkpoint import Checkpoint
from dpads.runs.folder import Release
from dpads.runs.provenance import mark_trained
from dpads.runs.scorer import BATCH_ROWS, Scorer


class FixedTowers(Learner):
    """A built-in model takes its correction in its linear parts, which are blank if it had none.

    A user's own model has no heads. It takes a shift in its output bias.

    Args:
        model: a newly made one, for a release whose layers have code of their own.
    """

    def __init__(self, release: Release, model: Any = None) -> None:
        stored = release.model
        if model is None and storage.bind_classes(stored.architecture) != []:
            raise InputError(
                "This run's model has layers with code of their own, which a release never holds. "
                "Build a new one in Python and pass it: dpads.calibrate(run, data, model=model)."
            )
        schema = release.schema()
        super().__init__(storage.load_model(stored, model, schema), schema)
        mark_trained(self.model)
        self._sensitive = release.settings.get("reads_sensitive", True)
        self._by_range = release.settings.get("probability_by_range", True)
        self._bias = OutputBias(self.model, schema, self._by_range)
        self._has_heads = is_built_in(self.model)

    @property
    def heads(self) -> Sequence[Head]:
        return [part.read() for part in self.model.linear_parts] if self._has_heads else ()

    def start_from(self, parent: Release) -> None:
        if not self._has_heads:
            self._bias.require()
            require_separate_rows(self.model, self.schema, "tf-privacy")  # It needs no sums.
            return
        features = self.schema.features
        self.model.add_linear_parts()
        heads = [head or blank_head(features) for head in self.heads]
        if not self._sensitive:  # Its predictions leave out the sensitive terms.
            public = self.schema.public
            heads = [carried(carried(head, features, public), public, features) for head in heads]
        self.assign(heads, np.ones(len(heads)))

    def assign(self, heads: Sequence[Head], scales: Any) -> None:
        if self._has_heads:
            factors = [float(part.tower_factor) for part in self.model.linear_parts]
            self.model.assign_heads(heads, np.multiply(factors, scales))
        else:
            self.shift(np.array([head.intercept for head in heads]))

    def shift(self, offsets: np.ndarray) -> None:
        self._bias.shift(offsets)

    def tower_logits(self, label: int) -> Logits:
        function = self._function()

        def logits(rows: Table) -> np.ndarray:
            inputs = ((b.public, b.sensitive) for b in rows.blocks(BATCH_ROWS))
            found = np.concatenate([function(*map(tf.constant, own)) for own in inputs])
            found = found.reshape(len(rows), -1)
            if not self._has_heads:
                found = found - log_exposures(rows, self.schema)
            return found[:, label]

        return logits

    def identity(self) -> dict[str, str]:
        """All that decides the logits, beside the weights."""
        graph = digests.graph_digest(self._function())
        return {"model": repr((graph, self._sensitive, self._by_range))}

    def first_state(self) -> list[str]:
        return [digests.model_digest(self.model)]

    def state(self) -> Checkpoint:
        weights, named = storage.arrays_of(self.model)
        return Checkpoint({}, b"", weights, [], {"losses": [], "scale": 1.0}, named)

    def restore(self, saved: Checkpoint) -> None:
        storage.assign_arrays(self.model, saved.arrays, saved.named)

    def finish(self, sensitive: bool) -> Scorer:
        return Scorer(self.model, self.schema, self._sensitive, self._by_range)

    def _function(self) -> Any:
        return tf.function(self._logits).get_concrete_function(*input_specs(self.schema.widths))

    def _logits(self, public: tf.Tensor, sensitive: tf.Tensor) -> tf.Tensor:
        """Of a built-in model's towers, or of all of a user's model with the exposures."""
        model = self.model
        if self._has_heads:
            return model.logits(public, sensitive if self._sensitive else None, linear=0.0)
        if self._sensitive:
            return logits_of(model, self.schema, public, sensitive, by_range=self._by_range)
        return public_logits_of(model, self.schema, public, by_range=self._by_range)
