"""What made-up rows show of a model, without any data: its gradient's scale and its output bias."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from dpads.compat.keras import keras
from dpads.compat.tensorflow import as_written
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models.ads import linear_parts
from dpads.models.inputs import input_specs
from dpads.models.logits import logits_of

# A weight, and an array of its shape that is 1 at the bias and 0 elsewhere.
Entry = tuple[tf.Variable, np.ndarray]


def gradient_scale(model: keras.Model, schema: Schema) -> float:
    """The typical norm of the gradient of one row's logit.

    A row's loss gradient is this times its error, so it is the natural unit of the clip norm and
    of the learning rate, whatever the model's size.
    """
    return gradient_scaler(model, schema)()


def gradient_scaler(model: keras.Model, schema: Schema) -> Callable[[], float]:
    """A function that gives `gradient_scale` at the weights of the moment, and is traced once."""

    @tf.function(input_signature=input_specs(schema.widths))
    @as_written
    def norm(public: tf.Tensor, sensitive: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logit = logits_of(model, schema, public, sensitive)
        grads = tape.gradient(logit, model.trainable_weights)
        return tf.linalg.global_norm([grad for grad in grads if grad is not None])

    def measure() -> float:
        rows = zip(*made_up_rows(schema, 9), strict=True)
        scale = float(np.median([norm(public[None], hidden[None]) for public, hidden in rows]))
        return scale if 0 < scale < math.inf else 1.0

    return measure


class OutputBias:
    """A model's output bias for each label. A user's own model may have none.

    Args:
        by_range: as in `logits_of`.
    """

    def __init__(self, model: keras.Model, schema: Schema, by_range: bool = True) -> None:
        self._by_range = by_range
        self._model = model
        self._schema = schema

    @property
    def exists(self) -> bool:
        return bool(self._shifted)

    def require(self) -> list[Entry]:
        if not self._shifted:
            raise InputError("Correcting predictions needs a model whose logit ends in a bias.")
        return self._shifted

    def shift(self, offsets: Any) -> None:
        """Adds to each label's logits."""
        if np.any(offsets):
            for (weight, place), offset in zip(self.require(), np.ravel(offsets), strict=True):
                weight.assign_add(place * np.float32(offset))

    def start_at(self, rates: Any) -> None:
        """Makes an untrained model predict these rates, unless someone has set its bias."""
        if not any((weight.numpy() * place).any() for weight, place in self._entries):
            for (weight, place), rate in zip(self._entries, np.ravel(rates), strict=False):
                weight.assign_add(place * np.float32(special.logit(rate)))

    @property
    def _shifted(self) -> list[Entry]:
        """Beside linear parts, the towers' own bias is scaled, so their intercepts stand in."""
        intercepts = [
            (part.intercept, np.ones((), np.float32)) for part in linear_parts(self._model)
        ]
        return intercepts or self._entries

    @cached_property
    def _entries(self) -> list[Entry]:
        """Found by moving each number of the smallest weights, and watching made-up rows."""
        heads = len(self._schema.labels)
        inputs = made_up_rows(self._schema, 7)
        logits = tf.function(partial(logits_of, self._model, self._schema, by_range=self._by_range))
        before = logits(*inputs)
        found = {}
        for weight in self._model.trainable_weights:
            size = weight.shape.num_elements()
            if size > heads:
                continue
            for place in np.eye(size, dtype=np.float32).reshape(size, *weight.shape):
                value = weight.numpy()
                weight.assign(value + 3 * place)
                moved = np.reshape(logits(*inputs) - before, (-1, heads))
                weight.assign(value)
                for head, alone in enumerate(3 * np.eye(heads)):
                    if np.allclose(moved, alone, atol=1e-3):
                        found[head] = weight, place
        return [found[head] for head in range(heads)] if len(found) == heads else []
