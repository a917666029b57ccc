"""A released Keras model whose logits are only scaled and shifted. It needs TensorFlow."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dpads.errors import InputError
from dpads.linear.by_row import Logits
from dpads.linear.carry import blank_head, carried
from dpads.linear.model import Head
from dpads.methods.learner import Learner
from dpads.models import linear_parts, storage
from dpads.models.beside import add_linear_parts, assign_heads, tower_factors
from dpads.models.logits import tower_logits
from dpads.models.probe import OutputBias
from dpads.neural.clipping.checks import require_separate_rows
from dpads.runs import digests
from dpads.runs.checkpoint import Checkpoint
from dpads.runs.folder import Release
from dpads.runs.provenance import mark_trained
from dpads.runs.scorer import Scorer, logits_by_block


class FixedTowers(Learner):
    """It takes its correction in its linear parts, which are blank if it had none.

    Args:
        model: a newly made one, for a release whose layers have code of their own.
    """

    def __init__(self, release: Release, model: Any = None) -> None:
        stored = release.model
        if model is None and storage.bind_classes(stored) != []:
            raise InputError(
                "This run's model has layers with code of their own, which a release never holds. "
                "Build a new one in Python and pass it: dpads.calibrate(run, data, model=model)."
            )
        schema = release.schema()
        super().__init__(storage.load_model(stored, model, schema), schema)
        mark_trained(self.model)
        self._sensitive = release.settings.get("reads_sensitive", True)
        self._by_range = release.settings.get("probability_by_range", True)

    @property
    def heads(self) -> Sequence[Head]:
        return [part.read() for part in linear_parts(self.model)]

    def start_from(self, parent: Release) -> None:
        require_separate_rows(self.model, self.schema, "tf-privacy")  # It needs no sums.
        features = self.schema.features
        add_linear_parts(self.model, self.schema)
        heads = [head or blank_head(features) for head in self.heads]
        if not self._sensitive:  # Its predictions leave out the sensitive terms.
            public = self.schema.public
            heads = [carried(carried(head, features, public), public, features) for head in heads]
        self.assign(heads, np.ones(len(heads)))

    def assign(self, heads: Sequence[Head], scales: Any) -> None:
        factors = list(np.multiply(tower_factors(self.model), scales))
        assign_heads(self.model, self.schema, heads, factors)

    def shift(self, offsets: np.ndarray) -> None:
        OutputBias(self.model, self.schema, self._by_range).shift(offsets)

    def tower_logits(self, label: int) -> Logits:
        return partial(logits_by_block, self._function(), label)

    def identity(self) -> dict[str, str]:
        """All that decides the logits, beside the weights."""
        graph = digests.graph_digest(self._function().get_concrete_function())
        return {"model": repr((graph, self._sensitive, self._by_range))}

    def first_state(self) -> list[str]:
        return [digests.model_digest(self.model)]

    def state(self) -> Checkpoint:
        weights, named = storage.arrays_of(self.model)
        return Checkpoint({}, b"", weights, [], {"losses": [], "scale": 1.0}, named)

    def restore(self, saved: Checkpoint) -> None:
        storage.assign_arrays(self.model, self.schema, saved.arrays, saved.named)

    def finish(self, sensitive: bool) -> Scorer:
        return Scorer(self.model, self.schema, self._sensitive, self._by_range)

    def _function(self) -> Any:
        return tower_logits(self.model, self.schema, self._sensitive, self._by_range)
