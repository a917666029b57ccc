"""Where a model's weights come from, so that a new statement cannot forget an earlier cost."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from dpads.data.table import digest_of
from dpads.errors import InputError, require_choice
from dpads.privacy import lineage
from dpads.privacy.randomness import Key
from dpads.privacy.statement import Statement
from dpads.runs.folder import Release

log = logging.getLogger(__name__)

_MARK, _PIN = "_dpads_trained", "_dpads_weights"
_RUNNING = ("built", "stop_training", "history")


def seed_keras(seed: int | None) -> None:
    """Derives Keras's seed, so that released weights that were never trained do not show ours."""
    if seed is not None:
        tf.keras.utils.set_random_seed(
            int(Key.new(seed).derive("keras").generator().integers(2**31))
        )


@dataclass(frozen=True)
class Parent:
    """The release that a run starts from, and how its data relates to the run's, if declared."""

    release: Release
    relation: str | None

    @classmethod
    def open(cls, path: Path, relation: str | None) -> "Parent":
        if relation is not None:
            require_choice("init_data", relation, lineage.RELATIONS)
        return cls(Release.open(path), relation)

    def carry(self, own: Statement) -> Statement:
        return lineage.after(own, self.release.privacy, self.release.id, self.relation)


def mark_trained(model: tf.keras.Model, trained: bool = True) -> None:
    for weight in model.weights:
        setattr(weight, _MARK, trained)


class Stated(Protocol):
    model: Any
    privacy: Statement


def pin(result: Stated) -> None:
    """Ties a statement to the weights that its model has now, unless it is tied already."""
    if not hasattr(result, _PIN):
        mark_trained(result.model)
        setattr(result, _PIN, digest_of(result.model.get_weights()))


def statement_for(result: Stated) -> Statement:
    """What may be written beside the model, which may have been trained further since `pin`."""
    pinned = getattr(result, _PIN, None)
    if pinned is None or pinned == digest_of(result.model.get_weights()):
        return result.privacy
    log.warning(
        "The weights have changed since their statement was made, so they are written without a "
        "guarantee. Save a run before its model is used again."
    )
    return lineage.after(Statement.not_private(), result.privacy, "", None)


def model_digest(model: tf.keras.Model) -> str:
    return architecture_digest(model) + digest_of(model.get_weights())


def architecture_digest(model: tf.keras.Model) -> str:
    """Tells models apart by their layers' settings and sizes, but not by their names."""

    def describe(value: object) -> object:
        return value if isinstance(value, int | float) else getattr(value, "__name__", None)

    layers = [
        (
            type(layer).__name__,
            getattr(layer, "trainable", None),
            [(k, describe(v)) for k, v in vars(layer).items() if k[0] != "_" and k not in _RUNNING],
        )
        for layer in (model, *model.submodules)
    ]
    shapes = [tuple(weight.shape) for weight in model.weights]
    return hashlib.sha256(repr((layers, shapes)).encode()).hexdigest()


def graph_digest(function: Any) -> str:
    """Tells concrete functions apart by their ops and constants, but not by their names."""
    parts = (
        node.op.encode() + node.attr["value"].SerializeToString() * (node.op == "Const")
        for node in _nodes(function)
        if node.attr["dtype"].type != tf.string.as_datatype_enum
    )
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def draws_at_random(function: Any) -> bool:
    return any("Random" in node.op or "Normal" in node.op for node in _nodes(function))


def _nodes(function: Any) -> list[Any]:
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def is_trained(model: tf.keras.Model) -> bool:
    iterations = getattr(getattr(model, "optimizer", None), "iterations", 0)
    return int(iterations) > 0 or any(getattr(weight, _MARK, False) for weight in model.weights)


def require_untrained(model: tf.keras.Model) -> None:
    if is_trained(model):
        raise InputError(
            "This model has been trained before, and a new statement would leave that cost out. "
            "Start from a new model, and pass the earlier run as init_from."
        )
