"""Refuses, before any data is touched, models for which clipping would not bound a row."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.keras import (
    classes,
    has_losses_of_rows,
    keras,
    layers_of,
    rerouted,
    seeds_held,
    trainable_weights,
    weight_penalties,
    weights_of,
)
from dpads.compat.tensorflow import as_written
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.models.ads import is_built_in
from dpads.models.inputs import input_specs, model_inputs
from dpads.models.logits import logits_of
from dpads.models.made_up import probe_rows
from dpads.neural.batches import Batch
from dpads.neural.clipping.engines import FastEngine
from dpads.runs.digests import writes_variables

_PROBE_ROWS = 13
_PROBE_CLIP_NORM = 1e-3
_FOLDED_ROWS = 65_521
_NOT_BY_ROW = (
    "is not given the batch's rows on its first axis, so the fast engine cannot clip it. Use "
    'engine="tf-privacy".'
)
_RANDOM_LAYERS = classes(
    "layers.Dropout", "layers.GaussianNoise", "layers.GaussianDropout", "layers.AlphaDropout"
)
_WITH_DROPOUT = classes("layers.RNN", "layers.Attention", "layers.AdditiveAttention")
_CELLS = classes("layers.GRUCell", "layers.LSTMCell", "layers.SimpleRNNCell")


def require_separate_rows(model: keras.Model, schema: Schema, engine: str) -> None:
    """Checks on made-up rows that each output depends on its own row alone.

    This catches mistakes. It cannot prove that arbitrary code keeps rows apart.
    """
    if is_built_in(model):
        return
    for layer in layers_of(model):
        if isinstance(layer, classes("layers.BatchNormalization")):
            raise InputError(
                f"The layer {layer.name} is batch normalization, which mixes the rows of a batch. "
                "Use LayerNormalization."
            )
    rows = probe_rows(model, schema, _PROBE_ROWS)
    # At random weights, because a layer that starts at zero would hide all that comes before it.
    rng = np.random.default_rng(0)
    first = [weight.numpy() for weight in trainable_weights(model)]
    try:
        for weight in trainable_weights(model):
            weight.assign_add(rng.normal(0, 0.1, weight.shape))
        with _without_randomness(model), seeds_held():
            _require_separate_outputs(model, schema, rows)
            if engine == "fast":
                _require_additive_sums(model, schema, rows)
    finally:
        for weight, value in zip(trainable_weights(model), first, strict=True):
            weight.assign(value)


@contextmanager
def _without_randomness(model: keras.Model) -> Iterator[None]:
    """Turns off Keras's own dropout and noise, which act on single rows."""

    def at_inference(call: Callable, *args: object, **kwargs: object) -> object:
        given = inspect.signature(call).bind(*args, **kwargs)
        given.arguments["training"] = False
        return call(*given.args, **given.kwargs)

    calls: dict = {}
    for layer in layers_of(model):
        if isinstance(layer, _RANDOM_LAYERS):
            calls[layer] = lambda inputs, training=None: inputs
        elif isinstance(layer, _WITH_DROPOUT):
            calls[layer] = partial(at_inference, layer.call)
    with ExitStack() as stack:
        for cell in (layer for layer in layers_of(model) if isinstance(layer, _CELLS)):
            for rate in ("dropout", "recurrent_dropout"):  # Its clipping rule reads these.
                stack.enter_context(replacing(cell, rate, 0.0))
        stack.enter_context(rerouted(calls))
        yield


def _require_separate_outputs(model: keras.Model, schema: Schema, inputs: list[np.ndarray]) -> None:
    @as_written
    def outputs(training: bool, public: tf.Tensor, sensitive: tf.Tensor) -> tf.Tensor:
        """By row. It is traced as a step is, for any number of rows."""
        found = model(model_inputs(model, schema, public, sensitive), training=training)
        by_row = (tf.reshape(x, (tf.shape(public)[0], -1)) for x in tf.nest.flatten(found))
        return tf.concat([tf.cast(each, tf.float32) for each in by_row], 1)

    def penalties() -> int:
        return sum(len(weight_penalties(layer)) for layer in (model, *layers_of(model)))

    before = [weight.numpy() for weight in weights_of(model)]
    known = penalties()
    rows = list(map(tf.constant, inputs))
    outputs(False, *rows)
    outputs(True, *rows)
    if has_losses_of_rows(model) or penalties() != known:
        raise InputError(
            "The model has activity regularizers or added losses, which may mix the rows of a "
            "batch. Only regularizers of weights can be trained."
        )
    # A calibration and a private evaluation sum the predictions, which may be computed otherwise.
    modes = [tf.function(partial(outputs, training)) for training in (True, False)]
    # A metric's sums are no weights, and are never released.
    with replacing(keras.layers.Layer, "add_metric", lambda *_, **__: None):
        graphs = [mode.get_concrete_function(*input_specs(schema.row_widths)) for mode in modes]
    # A graph shows even an update that made-up rows do not cause, or that rounds to nothing.
    has_changed = not all(map(np.array_equal, before, weights_of(model)))
    if has_changed or any(map(writes_variables, graphs)):
        raise InputError("The model updates weights when it is called, outside the clipping.")
    singles = [[slots[row : row + 1] for slots in rows] for row in range(_PROBE_ROWS)]
    for traced in graphs:
        alone = np.concatenate([traced(*single) for single in singles])
        if not np.allclose(alone, traced(*rows), rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                "The model's output for one row depends on the other rows of its batch, or on "
                "randomness other than Keras's dropout and noise layers."
            )


def _require_additive_sums(model: keras.Model, schema: Schema, rows: list[np.ndarray]) -> None:
    """A batch's clipped sum must be the sum of its rows' own, and none of those too long.

    The rules take the first axis of a layer's input to be the batch's rows. This fails otherwise.
    """

    def losses(batch: Batch) -> tf.Tensor:
        logits = logits_of(model, schema, batch.public, batch.sensitive, training=True)
        return batch.labels * tf.reduce_sum(tf.reshape(logits, (-1, len(schema.labels))), 1)

    engine = FastEngine(model, trainable_weights(model), losses, _PROBE_CLIP_NORM)

    @tf.function(input_signature=[*input_specs(schema.row_widths), tf.TensorSpec([None])])
    @as_written
    def sketch(public: tf.Tensor, sensitive: tf.Tensor, factors: tf.Tensor) -> list[tf.Tensor]:
        """The sum, in units of the clip norm, with a large table's rows folded into a few."""
        totals = engine.clipped_sum(Batch(public, sensitive, factors))[0]
        return [tf.reshape(_folded(total), [-1]) / _PROBE_CLIP_NORM for total in totals]

    # Each row has its own factor for a label, so that no two rows have the same gradient.
    inputs = [
        *rows,
        np.random.default_rng(0).normal(size=_PROBE_ROWS).astype("f"),
    ]
    try:
        together = sketch(*inputs)
        alone = [sketch(*(slots[row : row + 1] for slots in inputs)) for row in range(_PROBE_ROWS)]
    except tf.errors.InvalidArgumentError:
        raise InputError(f"A layer of the model {_NOT_BY_ROW}") from None
    for weight, total, *parts in zip(trainable_weights(model), together, *alone, strict=True):
        if np.linalg.norm(total - sum(parts)) > 0.01:
            raise InputError(f"The layer of the weight {weight.name} {_NOT_BY_ROW}")
    if max(tf.linalg.global_norm(parts) for parts in alone) > 1.01:
        raise InputError("A clipping rule of the model finds too small a norm. Check any of yours.")


def _folded(total: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if not isinstance(total, tf.IndexedSlices):
        return total
    return tf.math.unsorted_segment_sum(total.values, total.indices % _FOLDED_ROWS, _FOLDED_ROWS)
