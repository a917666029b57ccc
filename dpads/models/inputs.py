"""From the two encoded inputs to what a model takes, and to the labels' exposures."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dpads.compat.keras import declared_inputs, keras
from dpads.data.schema import Column, Schema, name_key
from dpads.errors import InputError
from dpads.linear.model import LARGEST_EXPOSURE, LEAST_EXPOSURE

_SIDES = ("public", "sensitive")


def input_specs(widths: tuple[int, int]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((None, w), tf.float32, n) for w, n in zip(widths, _SIDES, strict=True)]


def as_read(schema: Schema, public: Any, sensitive: Any) -> list[Any]:
    """The two inputs, with the schema's `unread` features missing. The second may be None."""
    inputs = [public, sensitive]
    for side, slots in enumerate(schema.unread_slots):
        if slots and inputs[side] is not None:
            is_read = [float(slot not in slots) for slot in range(schema.widths[side])]
            inputs[side] = inputs[side] * tf.constant(is_read)
    return inputs


def model_inputs(model: keras.Model, schema: Schema, public: Any, sensitive: Any) -> Any:
    """The list [public, sensitive], unless the model's inputs have names that say otherwise."""
    declared = declared_inputs(model)
    if declared is None:
        return [public, sensitive]
    tensors = tf.nest.flatten(declared)
    names = sorted(declared) if isinstance(declared, Mapping) else model.input_names
    for name, tensor in zip(names, tensors, strict=True):
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
            raise InputError(
                f"The model's input {name} is of {tensor.dtype.name}, and dpads gives it float32: "
                "the column after encoding, with tokens as hashed ids."
            )
    columns = _columns(schema, names, tensors)
    if columns:
        given = [column_slots(schema, column, public, sensitive) for column in columns]
        given = [x[:, 0] if t.shape.rank == 1 else x for x, t in zip(given, tensors, strict=True)]
    elif len(names) == 2 and (set(names) & set(_SIDES) or not isinstance(declared, Mapping)):
        is_swapped = names[0] == "sensitive" or names[1] == "public"
        given = [sensitive, public] if is_swapped else [public, sensitive]
    else:
        raise InputError(
            f"The model's inputs are {', '.join(map(str, names))}. It must take a list of two, "
            'a dict with "public" and "sensitive", or inputs that are named after feature columns '
            "and as wide as those are."
        )
    return tf.nest.pack_sequence_as(declared, given)


def column_slots(schema: Schema, column: Column, public: Any, sensitive: Any) -> tf.Tensor:
    """A feature's [rows, width] part of the inputs."""
    inputs = public if column.role == "public" else sensitive
    return inputs[:, schema.spans[schema.features.index(column)]]


def log_exposures(schema: Schema, public: Any, sensitive: Any) -> tf.Tensor:
    """By row and label, what its exposure adds to the logit. A missing one counts as 1."""
    offsets = []
    for column in map(schema.exposure, schema.labels):
        if column is None:
            offsets.append(tf.zeros((tf.shape(public)[0], 1)))
            continue
        slots = column_slots(schema, column, public, sensitive)
        exposure = column.scale * (tf.exp(slots - 1) - 1)
        exposure = tf.clip_by_value(exposure, LEAST_EXPOSURE, LARGEST_EXPOSURE)
        offsets.append(tf.where(slots > 0, tf.math.log(exposure), 0.0))
    return tf.concat(offsets, 1)


def _columns(schema: Schema, names: list[str], tensors: list[Any]) -> list[Column]:
    """The feature that each input is named after; none unless all are, and are as wide."""
    features = {name_key(column.name): column for column in (*schema.public, *schema.sensitive)}
    columns = [features[key] for key in map(name_key, names) if key in features]
    fits = len(columns) == len(names) and all(
        tensor.shape[1:].num_elements() in (None, column.width)
        for column, tensor in zip(columns, tensors, strict=True)
    )
    return columns if fits else []
