"""Whether a model's weights have been trained, so that no statement forgets an earlier cost."""

from collections.abc import Sequence
from typing import Any

from dpads.errors import InputError
from dpads.privacy.randomness import Key

_MARK, _RUNS = "_dpads_trained", "_dpads_runs"


def seed_keras(seed: int | None) -> None:
    """Derives Keras's seed, so that released weights that were never trained do not show ours."""
    from dpads.compat.keras import keras

    if seed is not None:
        keras.utils.set_random_seed(int(Key.new(seed).derive("keras").generator().integers(2**31)))


def mark_trained(model: Any, trained: bool = True) -> None:
    for weight in _weights(model):
        setattr(weight, _MARK, trained)


def count_training(model: Any) -> None:
    """Marks the model as trained, and counts one more run that trains it on private data."""
    mark_trained(model)
    for weight in _weights(model):
        setattr(weight, _RUNS, getattr(weight, _RUNS, 0) + 1)


def trainings(model: Any) -> int:
    """A number that grows whenever dpads or Keras's `fit` trains the model on private data."""
    iterations = getattr(getattr(model, "optimizer", None), "iterations", 0)
    return int(iterations) + max((getattr(w, _RUNS, 0) for w in _weights(model)), default=0)


def is_trained(model: Any, apart_from: Sequence[Any] = ()) -> bool:
    """`apart_from` are layers that do not count."""
    iterations = getattr(getattr(model, "optimizer", None), "iterations", 0)
    others = {id(weight) for layer in apart_from for weight in layer.weights}
    weights = (weight for weight in _weights(model) if id(weight) not in others)
    return int(iterations) > 0 or any(getattr(weight, _MARK, False) for weight in weights)


def _weights(model: Any) -> list[Any]:
    from dpads.models.beside import all_weights

    return all_weights(model)


def require_untrained(has_been_trained: bool) -> None:
    if has_been_trained:
        raise InputError(
            "This model has been trained before, and a new statement would leave that cost out. "
            "Start from a new model, and pass the earlier run as init_from."
        )
