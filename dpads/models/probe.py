"""What made-up rows show of a model, without any data: its gradient's scale and its last layer."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from dpads.compat.keras import classes, keras, layers_of, trainable_weights, variable_of, weights_of
from dpads.compat.tensorflow import as_written
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models import linear_parts
from dpads.models.ads import is_built_in
from dpads.models.inputs import input_specs, log_exposures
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

    @tf.function(input_signature=input_specs(schema.row_widths))
    @as_written
    def norm(public: tf.Tensor, sensitive: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logit = logits_of(model, schema, public, sensitive)
        grads = tape.gradient(logit, trainable_weights(model))
        return tf.linalg.global_norm([grad for grad in grads if grad is not None])

    def measure() -> float:
        rows = zip(*made_up_rows(schema, 9), strict=True)
        scale = float(np.median([norm(public[None], hidden[None]) for public, hidden in rows]))
        return scale if 0 < scale < math.inf else 1.0

    return measure


class OutputBias:
    """Shifts and scales each label's logits. A user's own model may have no weights for that.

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

    def can_scale(self) -> bool:
        return is_built_in(self._model) or bool(linear_parts(self._model) or self._proportional())

    def scale(self, slopes: np.ndarray) -> None:
        """Multiplies each label's logits, before any exposure, if it `can_scale`."""
        model = self._model
        slopes = slopes.astype(np.float32)
        parts = linear_parts(model)
        if is_built_in(model):
            model.scale_logits(slopes)
        elif parts:
            for part, slope in zip(parts, slopes, strict=True):
                part.tower_factor.assign(slope * part.tower_factor)
        else:
            for weight, heads in self._proportional():
                weight.assign(weight * slopes[heads])
        for part, slope in zip(parts, slopes, strict=False):
            part.scale(slope)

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

    def _proportional(self) -> list[tuple[tf.Variable, np.ndarray]]:
        """Weights to which the logits are proportional, with the label of each of their columns.

        They are those of the layers that hold the biases. A wide part adds all others that have one
        column. Each guess is tried on made-up rows, at the weights of the moment.
        """
        last: dict[Any, np.ndarray] = {}
        for layer in layers_of(self._model):
            own = variable_of(vars(layer).get("bias"))
            heads = [(place.argmax(), h) for h, (w, place) in enumerate(self._entries) if w is own]
            if isinstance(layer, classes("layers.Dense")) and heads:
                columns = np.array([head for _, head in sorted(heads)])
                last |= {weight.ref(): columns for weight in weights_of(layer)}
        narrow = (w for w in trainable_weights(self._model) if w.shape[-1:] == [1])
        wide = {weight.ref(): np.zeros(1, int) for weight in narrow} | last
        guesses = ([(ref.deref(), heads) for ref, heads in own.items()] for own in (wide, last))
        return next(filter(self._scales_logits, guesses), [])

    def _scales_logits(self, weights: list[tuple[tf.Variable, np.ndarray]]) -> bool:
        slopes = 2.0 ** np.arange(1, len(self._schema.labels) + 1, dtype=np.float32)  # Exact.
        before = self._made_up_logits()
        for weight, heads in weights:
            weight.assign(weight * slopes[heads])
        after = self._made_up_logits()
        for weight, heads in weights:
            weight.assign(weight / slopes[heads])
        return bool(weights) and np.allclose(after, slopes * before, rtol=1e-3, atol=1e-3)

    @cached_property
    def _made_up_logits(self) -> Callable[[], np.ndarray]:
        """Gives them by row and label, without exposures."""
        inputs = made_up_rows(self._schema, 7)
        logits = tf.function(partial(logits_of, self._model, self._schema, by_range=self._by_range))
        exposures = log_exposures(self._schema, *inputs).numpy()
        return lambda: np.reshape(logits(*inputs), exposures.shape) - exposures

    @cached_property
    def _entries(self) -> list[Entry]:
        """Found by moving each number of the smallest weights, and watching made-up rows."""
        heads = len(self._schema.labels)
        before = self._made_up_logits()
        found = {}
        for weight in trainable_weights(self._model):
            size = weight.shape.num_elements()
            if size > heads:
                continue
            for place in np.eye(size, dtype=np.float32).reshape(size, *weight.shape):
                value = weight.numpy()
                weight.assign(value + 3 * place)
                moved = self._made_up_logits() - before
                weight.assign(value)
                for head, alone in enumerate(3 * np.eye(heads)):
                    if np.allclose(moved, alone, atol=1e-3):
                        found[head] = weight, place
        return [found[head] for head in range(heads)] if len(found) == heads else []
