"""What a user's Keras model brings beside its layers: what it was compiled with, and its losses."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from dpads.compat.keras import (
    classes,
    has_loss_weights,
    has_losses_of_rows,
    keras,
    keras_of,
    layers_of,
    trainable_weights,
    weight_penalties,
    weights_of,
)
from dpads.compat.tensorflow import converted, vectorized_map
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models.inputs import model_inputs
from dpads.runs.digests import graph_digest

log = logging.getLogger(__name__)

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # From [rows, 1] labels and outputs, by row.


def require_float32(model: keras.Model, is_label_phase_only: bool) -> None:
    """The label phase alone can also train weights that are all of one other type."""
    if is_label_phase_only and len({weight.dtype for weight in trainable_weights(model)}) == 1:
        return
    for weight in trainable_weights(model):
        if weight.dtype != tf.float32:
            raise InputError(
                f"The weight {weight.name} is {weight.dtype.name}, and dpads trains in float32 "
                "precision. Build its layer without dtype=."
            )


def warn_of_unused_parts(model: keras.Model) -> None:
    if getattr(model, "optimizer", None) is not None:
        log.warning(
            "The optimizer that the model was compiled with is not used. Give the trainer "
            "optimizer= and learning_rate= instead."
        )
    if has_losses_of_rows(model):
        log.warning("The model's activity regularizers and added losses are not trained on.")


def own_digest(model: keras.Model, schema: Schema, scorer: Any) -> str:
    """A digest of what decides a model's gradients beyond its layers and its ops; usually "".

    Args:
        scorer: the concrete function of its predictions.
    """
    functions = []
    column = tf.TensorSpec((None, 1))
    sides = made_up_rows(schema, 1)
    given = model_inputs(model, schema, *sides)
    is_plain = not isinstance(given, Mapping) and list(map(id, tf.nest.flatten(given))) == list(
        map(id, sides)
    )
    if not (is_plain and schema.is_binary):  # Names and conditions decide the graph's wiring.
        functions.append(scorer)
    loss = compiled_loss(model, schema)
    if loss:
        functions.append(tf.function(loss).get_concrete_function(column, column))
    digests = list(map(graph_digest, functions))
    handles = [id(w.handle) for w in weights_of(model)]
    for layer in (model, *layers_of(model)):
        for penalty in weight_penalties(layer):
            function = tf.function(penalty).get_concrete_function()
            read = [handles.index(id(x)) for x in function.captured_inputs if id(x) in handles]
            digests.append(f"{read}{graph_digest(function)}")
    return "".join(digests)


def constraint_digests(model: keras.Model) -> list[str]:
    """Of what each constraint makes of its weight after a step."""
    digests = []
    for place, weight in enumerate(trainable_weights(model)):
        if weight.constraint:
            function = tf.function(weight.constraint.__call__, autograph=False)
            traced = function.get_concrete_function(tf.TensorSpec(weight.shape, weight.dtype))
            digests.append(f"{place} {graph_digest(traced)}")
    return digests


def compiled_loss(model: keras.Model, schema: Schema) -> Loss | None:
    """The model's loss for each row; None if it has none, or the cross-entropy that dpads uses."""
    given = [loss for loss in tf.nest.flatten(getattr(model, "loss", None)) if loss is not None]
    losses = [keras_of(model).losses.get(loss) for loss in given]
    if has_loss_weights(model):
        raise InputError("dpads does not use compiled loss_weights: every label counts alike.")
    others = [loss for loss in losses if not _is_cross_entropy(loss)]
    if not others:
        return None
    loss = others[0]
    name = getattr(others[0], "__name__", type(others[0]).__name__)
    if not schema.is_binary:
        raise InputError(
            f"The model was compiled with the loss {name}, and these labels have their own. "
            "Leave it uncompiled."
        )
    function = loss.call if isinstance(loss, classes("losses.Loss")) else loss

    def of_one_row(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.reduce_mean(converted(function)(row[0][None], row[1][None]))

    # Row by row, so that no loss can mix the rows of a batch.
    return lambda labels, outputs: vectorized_map(of_one_row, (labels, outputs))


def _is_cross_entropy(loss: object) -> bool:
    if isinstance(loss, classes("losses.Loss")):
        is_binary = type(loss) in classes("losses.BinaryCrossentropy")
        return is_binary and not loss.get_config()["label_smoothing"]
    return loss in classes("losses.binary_crossentropy")
