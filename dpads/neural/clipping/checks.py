"""Refuses, before any data is touched, models for which clipping would not bound a row."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.keras import keras, weight_penalties
from dpads.compat.tensorflow import as_written
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models.ads import is_built_in
from dpads.models.inputs import input_specs, model_inputs
from dpads.models.logits import logits_of, training_graph
from dpads.neural.batches import Batch
from dpads.neural.clipping.coverage import rerouted
from dpads.neural.clipping.engines import FastEngine
from dpads.neural.own_model import has_losses_of_rows
from dpads.runs.digests import writes_variables

_PROBE_ROWS = 13
_PROBE_CLIP_NORM = 1e-3
_FOLDED_ROWS = 65_521
_NOT_BY_ROW = (
    "is not given the batch's rows on its first axis, so the fast engine cannot clip it. Use "
    'engine="tf-privacy".'
)
_RANDOM_LAYERS = (
    keras.layers.Dropout,
    keras.layers.GaussianNoise,
    keras.layers.GaussianDropout,
    keras.layers.AlphaDropout,
)
_WITH_DROPOUT = (keras.layers.RNN, keras.layers.Attention, keras.layers.AdditiveAttention)


def require_separate_rows(model: keras.Model, schema: Schema, engine: str) -> None:
    """Checks on made-up rows that each output depends on its own row alone.

    This catches mistakes. It cannot prove that arbitrary code keeps rows apart.
    """
    if is_built_in(model):
        return
    for layer in model.submodules:
        if isinstance(layer, keras.layers.BatchNormalization):
            raise InputError(
                f"The layer {layer.name} is batch normalization, which mixes the rows of a batch. "
                "Use LayerNormalization."
            )
    # At random weights, because a layer that starts at zero would hide all that comes before it.
    rng = np.random.default_rng(0)
    first = [weight.numpy() for weight in model.trainable_weights]
    try:
        for weight in model.trainable_weights:
            weight.assign_add(rng.normal(0, 0.1, weight.shape))
        with _without_randomness(model):
            _require_separate_outputs(model, schema)
            if engine == "fast":
                _require_additive_sums(model, schema)
    finally:
        for weight, value in zip(model.trainable_weights, first, strict=True):
            weight.assign(value)


def require_unfitted(model: keras.Model) -> None:
    """Refuses layers that `adapt` has fitted to data, except inside the public tower."""
    public = [module for module in model.submodules if module.name == "public_tower"]
    allowed = [module for tower in public for module in (tower, *tower.submodules)]
    for layer in model.submodules:
        if getattr(layer, "is_adapted", False) and layer not in allowed:
            raise InputError(
                f"The layer {layer.name} was adapted to data, and would be released without noise. "
                'Use a fixed transform, or, for public columns, put it inside "public_tower".'
            )


@contextmanager
def _without_randomness(model: keras.Model) -> Iterator[None]:
    """Turns off Keras's own dropout and noise, which act on single rows."""

    def at_inference(call: Callable, *args: object, **kwargs: object) -> object:
        given = inspect.signature(call).bind(*args, **kwargs)
        given.arguments["training"] = False
        return call(*given.args, **given.kwargs)

    calls: dict = {}
    for layer in model.submodules:
        if isinstance(layer, _RANDOM_LAYERS):
            calls[layer] = lambda inputs, training=None: inputs
        elif isinstance(layer, _WITH_DROPOUT):
            calls[layer] = partial(at_inference, layer.call)
    with rerouted(calls):
        yield


def _require_separate_outputs(model: keras.Model, schema: Schema) -> None:
    def outputs(inputs: list[np.ndarray], training: bool = True) -> np.ndarray:
        given = model_inputs(model, schema, *map(tf.constant, inputs))
        found = tf.nest.flatten(model(given, training=training))
        return np.concatenate([np.ravel(each) for each in found])

    def penalties() -> int:
        return sum(len(weight_penalties(layer)) for layer in (model, *model.submodules))

    inputs = _probe_rows(schema)
    before = model.get_weights()
    known = penalties()
    together = outputs(inputs)
    if has_losses_of_rows(model) or penalties() != known:
        raise InputError(
            "The model has activity regularizers or added losses, which may mix the rows of a "
            "batch. Only regularizers of weights can be trained."
        )
    if not all(map(np.array_equal, before, model.get_weights())) or _may_write(model, schema):
        raise InputError("The model updates weights when it is called, outside the clipping.")
    parts = len(tf.nest.flatten(model(model_inputs(model, schema, *inputs))))
    singles = [[slots[row : row + 1] for slots in inputs] for row in range(_PROBE_ROWS)]
    # A calibration and a private evaluation sum the predictions, which may be computed otherwise.
    for training, whole in ((True, together), (False, outputs(inputs, False))):
        alone = [outputs(single, training) for single in singles]
        by_row = whole.reshape(parts, _PROBE_ROWS, -1).swapaxes(0, 1).reshape(_PROBE_ROWS, -1)
        if not np.allclose(alone, by_row, rtol=1e-4, atol=1e-5, equal_nan=True):
            raise InputError(
                "The model's output for one row depends on the other rows of its batch, or on "
                "randomness other than Keras's dropout and noise layers."
            )


def _may_write(model: keras.Model, schema: Schema) -> bool:
    """Its graph shows even an update that made-up rows do not cause, or that rounds to nothing."""
    # A metric's sums are no weights, and are never released.
    with replacing(keras.layers.Layer, "add_metric", lambda *_, **__: None):
        return writes_variables(training_graph(model, schema))


def _require_additive_sums(model: keras.Model, schema: Schema) -> None:
    """A batch's clipped sum must be the sum of its rows' own, and none of those too long.

    The rules take the first axis of a layer's input to be the batch's rows. This fails otherwise.
    """

    def losses(batch: Batch) -> tf.Tensor:
        logits = logits_of(model, schema, batch.public, batch.sensitive, training=True)
        return batch.labels * tf.reduce_sum(tf.reshape(logits, (-1, len(schema.labels))), 1)

    engine = FastEngine(model, model.trainable_weights, losses, _PROBE_CLIP_NORM)

    @tf.function(input_signature=[*input_specs(schema.widths), tf.TensorSpec([None])])
    @as_written
    def sketch(public: tf.Tensor, sensitive: tf.Tensor, factors: tf.Tensor) -> list[tf.Tensor]:
        """The sum, in units of the clip norm, with a large table's rows folded into a few."""
        totals = engine.clipped_sum(Batch(public, sensitive, factors))[0]
        return [tf.reshape(_folded(total), [-1]) / _PROBE_CLIP_NORM for total in totals]

    # Each row has its own factor for a label, so that no two rows have the same gradient.
    inputs = [*_probe_rows(schema), np.random.default_rng(0).normal(size=_PROBE_ROWS).astype("f")]
    try:
        together = sketch(*inputs)
        alone = [sketch(*(slots[row : row + 1] for slots in inputs)) for row in range(_PROBE_ROWS)]
    except tf.errors.InvalidArgumentError:
        raise InputError(f"A layer of the model {_NOT_BY_ROW}") from None
    for weight, total, *parts in zip(model.trainable_weights, together, *alone, strict=True):
        if np.linalg.norm(total - sum(parts)) > 0.01:
            raise InputError(f"The layer of the weight {weight.name} {_NOT_BY_ROW}")
    if max(tf.linalg.global_norm(parts) for parts in alone) > 1.01:
        raise InputError("A clipping rule of the model finds too small a norm. Check any of yours.")


def _probe_rows(schema: Schema) -> list[np.ndarray]:
    """Made-up rows, of which the later ones have missing values and lists of any length."""
    rng = np.random.default_rng(1)
    inputs = made_up_rows(schema, _PROBE_ROWS)
    for slots in inputs:
        slots[3:][rng.random(slots[3:].shape) < 1 / 3] = 0
        slots[-1] = 0
    return inputs


def _folded(total: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if not isinstance(total, tf.IndexedSlices):
        return total
    return tf.math.unsorted_segment_sum(total.values, total.indices % _FOLDED_ROWS, _FOLDED_ROWS)
