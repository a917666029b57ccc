"""Remembers which weights have seen data, so that a second statement cannot forget the first."""

import tensorflow as tf

from dpads.errors import InputError

_MARK = "_dpads_trained"


def mark_trained(model: tf.keras.Model) -> None:
    for weight in model.weights:
        setattr(weight, _MARK, True)


def require_untrained(model: tf.keras.Model) -> None:
    iterations = getattr(getattr(model, "optimizer", None), "iterations", 0)
    if int(iterations) or any(getattr(weight, _MARK, False) for weight in model.weights):
        raise InputError(
            "This model has been trained before, and a new statement would leave that cost out. "
            "Start from a new model."
        )
