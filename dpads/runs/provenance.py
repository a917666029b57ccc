"""Where a model's weights come from, so that a new statement cannot forget an earlier cost."""

import hashlib
from pathlib import Path
from typing import Any

import tensorflow as tf

from dpads.data.table import digest_of
from dpads.errors import InputError
from dpads.privacy.randomness import Key
from dpads.privacy.statement import SEEDED, round_up
from dpads.runs.folder import Release

FIRST_WEIGHTS = "The first weights"
_MARK = "_dpads_trained"
_RUNNING = ("built", "stop_training", "history")


def seed_keras(seed: int | None) -> None:
    """Derives Keras's seed, so that released weights that were never trained do not show ours."""
    if seed is not None:
        tf.keras.utils.set_random_seed(
            int(Key.new(seed).derive("keras").generator().integers(2**31))
        )


def inherited(parent: Path | None) -> tuple[str, list[str]]:
    """For a run that starts from `parent`: a digest of its weights, and what is not covered."""
    if parent is None:
        return "", []
    release = Release.open(parent)
    cost = "without privacy"
    if (epsilon := release.privacy.epsilon) is not None:
        delta, unit = release.privacy.delta, release.privacy.unit
        cost = f"at epsilon {round_up(epsilon)} and delta {delta:g} for one {unit}"
        if SEEDED in release.privacy.assumptions:
            cost += ", with a seed that must stay secret"
    older = [line for line in release.privacy.not_covered if line.startswith(FIRST_WEIGHTS)]
    sentence = (
        f"{FIRST_WEIGHTS}, which come from an earlier run trained {cost}. This guarantee stands "
        "alone only if that run's data is public or from other devices."
    )
    return hashlib.sha256((release.path / "weights.npz").read_bytes()).hexdigest(), [
        *older,
        sentence,
    ]


def mark_trained(model: tf.keras.Model) -> None:
    for weight in model.weights:
        setattr(weight, _MARK, True)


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
    graph = function.graph.as_graph_def()
    nodes = [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
    parts = (
        node.op.encode() + node.attr["value"].SerializeToString() * (node.op == "Const")
        for node in nodes
        if node.attr["dtype"].type != tf.string.as_datatype_enum
    )
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def is_trained(model: tf.keras.Model) -> bool:
    iterations = getattr(getattr(model, "optimizer", None), "iterations", 0)
    return int(iterations) > 0 or any(getattr(weight, _MARK, False) for weight in model.weights)


def require_untrained(model: tf.keras.Model) -> None:
    if is_trained(model):
        raise InputError(
            "This model has been trained before, and a new statement would leave that cost out. "
            "Start from a new model."
        )
