"""From the two matrices of a table to what a model takes, and to the labels' exposures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import declared_inputs, input_names
from dpads.compat.tensorflow import strings_of
from dpads.data.column import ROLES, SLOT_BYTES, Column
from dpads.data.schema import RawInput, Schema, name_key
from dpads.errors import InputError
from dpads.linear.model import LARGEST_EXPOSURE, LEAST_EXPOSURE


def input_specs(widths: tuple[int, int]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((None, w), tf.float32, n) for w, n in zip(widths, ROLES, strict=True)]


def as_read(schema: Schema, public: Any, sensitive: Any) -> list[Any]:
    """The two inputs, with the schema's `unread` features missing. The second may be None."""
    inputs = [public, sensitive]
    for side, slots in enumerate(schema.unread_slots):
        if slots and inputs[side] is not None:
            is_read = [float(slot not in slots) for slot in range(schema.row_widths[side])]
            inputs[side] = inputs[side] * tf.constant(is_read)
    return inputs


def without_raw(schema: Schema, public: Any, sensitive: Any) -> list[Any]:
    """The encoded slots of the two inputs. The second may be None."""
    sides = zip((public, sensitive), schema.widths, strict=True)
    return [x[:, :width] if schema.raw_inputs and x is not None else x for x, width in sides]


def model_inputs(model: Any, schema: Schema, public: Any, sensitive: Any) -> Any:
    """The list [public, sensitive], unless the schema or the inputs' names say otherwise."""
    declared = declared_inputs(model)
    if schema.inputs:
        return packed(
            model, _values(schema, tf.convert_to_tensor(public), tf.convert_to_tensor(sensitive))
        )
    if declared is None:
        return [public, sensitive]
    tensors = tf.nest.flatten(declared)
    names = input_names(model)
    for name, tensor in zip(names, tensors, strict=True):
        if tf.as_dtype(tensor.dtype) == tf.string:
            raise InputError(
                f"The model's input {name} takes strings. Only a central trainer gives those, and "
                "only to an input that is named after a column of ids."
            )
    columns = [
        named_column(schema, name, tensor) for name, tensor in zip(names, tensors, strict=True)
    ]
    if all(columns):
        given = [column_slots(schema, column, public, sensitive) for column in columns if column]
        given = [x[:, 0] if len(t.shape) == 1 else x for x, t in zip(given, tensors, strict=True)]
    elif len(names) == 2 and (set(names) & set(ROLES) or not isinstance(declared, Mapping)):
        is_swapped = names[0] == "sensitive" or names[1] == "public"
        given = [sensitive, public] if is_swapped else [public, sensitive]
    else:
        raise InputError(
            f"The model's inputs are {', '.join(map(str, names))}. It must take a list of two, "
            'a dict with "public" and "sensitive", or inputs that are named after feature columns '
            "and as wide as those are."
        )
    return tf.nest.pack_sequence_as(declared, given)


def packed(model: Any, values: Mapping[str, Any]) -> Any:
    """Values by name, as the model declares its inputs. A subclassed model gets the dict."""
    declared = declared_inputs(model)
    if declared is None:
        return dict(values)
    by_key = {name_key(name): value for name, value in values.items()}
    names = input_names(model)
    if not by_key.keys() >= set(map(name_key, names)):
        raise InputError(f"The model's inputs are {', '.join(names)}, not {', '.join(values)}.")
    return tf.nest.pack_sequence_as(declared, [by_key[name_key(name)] for name in names])


def named_column(schema: Schema, name: str, tensor: Any) -> Column | None:
    """The feature that an input is named after, if it is as wide."""
    column = schema.named(name)
    width = tf.TensorShape(tensor.shape[1:]).num_elements()
    return column if column and column.width and width in (None, column.width) else None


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


def _values(schema: Schema, public: tf.Tensor, sensitive: tf.Tensor) -> dict[str, tf.Tensor]:
    """What each of `schema.inputs` gets."""
    sides = dict(zip(ROLES, (public, sensitive), strict=True))
    found = dict(zip(ROLES, without_raw(schema, public, sensitive), strict=True))
    encoded = {given.name for given in schema.inputs if given.form == "encoded"}
    for column in (column for column in schema.features if column.name in encoded):
        found[column.name] = column_slots(schema, column, public, sensitive)
    alike = defaultdict(list)  # Each group takes a few ops, and reads one side alone.
    for raw in schema.raw_inputs:
        alike[raw.column.role, raw.input.form, raw.input.max_bytes].append(raw)
    for (role, *_), group in alike.items():
        names = (raw.input.name for raw in group)
        found |= zip(names, _raw_values(group, sides[role], schema), strict=True)
    return {x.name: found[x.name][:, 0] if x.is_flat else found[x.name] for x in schema.inputs}


def _raw_values(group: Sequence[RawInput], side: tf.Tensor, schema: Schema) -> list[tf.Tensor]:
    """[rows, width] for each of some inputs of one form. It undoes `dpads.data.raw`."""
    given = group[0].input
    values = tf.reshape(tf.concat([side[:, raw.span] for raw in group], 1), (-1, given.slots))
    if given.form == "text":
        spans = tuple(schema.spans[schema.features.index(raw.column)] for raw in group)
        ids = tf.reshape(tf.gather(side, np.r_[spans], axis=1), [-1])
        values = _texts(values, ids, given.max_bytes)
    elif given.form == "integer":
        values = tf.bitcast(_bytes(values)[:, :8], tf.int64)
    widths = [raw.column.width for raw in group]
    return tf.split(tf.reshape(values, (-1, sum(widths))), widths, 1)


def _texts(slots: tf.Tensor, ids: tf.Tensor, max_bytes: int) -> tf.Tensor:
    """One that was cut short ends in its encoded id, which tells it from others with its start."""
    lengths = tf.cast(slots[:, 0], tf.int32)
    kept = tf.minimum(lengths, max_bytes)
    used = tf.maximum(tf.reduce_max(kept), 0) // SLOT_BYTES + 1
    texts = strings_of(_bytes(slots[:, 1 : 1 + used]), kept)

    def with_ids() -> tf.Tensor:
        digits = tf.strings.as_string(tf.cast(ids, tf.int32))
        return tf.where(lengths > max_bytes, tf.strings.join([texts, digits], "#"), texts)

    return tf.cond(tf.reduce_any(lengths > max_bytes), with_ids, lambda: texts)


def _bytes(slots: tf.Tensor) -> tf.Tensor:
    """From [values, slots] to [values, bytes]."""
    octets = tf.bitcast(tf.cast(slots, tf.int32), tf.uint8)[..., :SLOT_BYTES]
    return tf.reshape(octets, (tf.shape(slots)[0], tf.shape(slots)[1] * SLOT_BYTES))
