"""One way to call any ad model: ours, or a user's own.

A user's model may return logits or probabilities. `value_range` tells which, by interval arithmetic
on its traced graph: the range that an output has for any weights and any inputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import built_on_success, is_keras_3, keras, share_weight_settings
from dpads.compat.tensorflow import as_written, converted
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema, name_key
from dpads.errors import InputError
from dpads.linear.model import LinearModel
from dpads.models.ads import TwoTowerModel, is_built_in
from dpads.models.beside import holds_linear_parts, parts_beside
from dpads.models.inputs import as_read, input_specs, log_exposures, model_inputs, without_raw
from dpads.models.linear_part import LinearPart
from dpads.models.objectives import objective_for
from dpads.models.reading import SHAPE_ONLY
from dpads.models.served_head import ServedHead

_LEAST_PROBABILITY = 1e-7
_WANTED = "The model must return one logit, or one sigmoid or other probability, for each label"

Range = tuple[float, float]

_ANY = (-math.inf, math.inf)
_FIXED = {"Sigmoid": (0.0, 1.0), "Softmax": (0.0, 1.0), "Tanh": (-1.0, 1.0)}
_FIXED |= dict.fromkeys(("Exp", "Softplus", "Relu", "Square"), (0.0, math.inf))
_OF_FIRST_INPUT = (*SHAPE_ONLY, "Mean", "Max", "Min", "GatherV2", "Unpack", "EnsureShape")
_PRODUCTS = ("MatMul", "BatchMatMulV2", "BatchMatMulV3")
# Known only where all that they are given lies between 0 and 1.
_OF_PROBABILITIES = (*_PRODUCTS, "AddN", "Square", "Sqrt", "Abs", "SelectV2")
# Each of these takes its extremes at the ends of its two inputs' ranges.
_OF_TWO: dict[str, Callable[[float, float], float]] = {
    "AddV2": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b if a and b else 0.0,
    "Maximum": max,
    "Minimum": min,
}


def build(model: keras.Model, schema: Schema) -> None:
    """Makes the model's weights, if it has none yet, by calling it on made-up rows."""
    missing = [np.zeros((2, width), np.float32) for width in schema.row_widths]
    try:
        # Keras 3 first builds a subclassed model in a graph, whose tensors some layers then keep.
        if is_keras_3(model) and not model.built:
            with suppress(TypeError), built_on_success(model):
                model(model_inputs(model, schema, *missing))
        model(model_inputs(model, schema, *missing))
    except InputError:
        raise
    except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
        wanted = (
            'its columns also where they are missing, as "" or 0'
            if schema.inputs
            else "a list of two float32 inputs, public and sensitive, whose widths are "
            f"schema.widths = {schema.widths}"
        )
        raise InputError(f"The model must take {wanted}. Keras says: {error}") from None
    share_weight_settings(model)
    if not is_built_in(model):
        _require_room_for_ids(model, schema)


@as_written
def logits_of(
    model: keras.Model,
    schema: Schema,
    public: tf.Tensor,
    sensitive: tf.Tensor | None,
    training: bool = False,
    by_range: bool = True,
    linear: tf.Tensor | None = None,
) -> tf.Tensor:
    """Logits of shape [rows, *schema.label_shape], with exposures. Call it in a `tf.function`.

    Args:
        sensitive: with None, they follow from the public input alone. A user's model then sees
            every sensitive value as missing.
        by_range: whether any output between 0 and 1 is a probability, or only a final sigmoid.
        linear: the linear parts' logits, if they have been computed beforehand.
    """
    logits = _without_exposures(model, schema, public, sensitive, training, by_range, linear)
    if any(label.exposure for label in schema.labels):
        logits = tf.reshape(logits, (-1, len(schema.labels)))
        logits += log_exposures(schema, public, _or_missing(sensitive, public, schema))
    return tf.reshape(logits, [-1, *schema.label_shape])


def tower_logits(
    model: keras.Model, schema: Schema, sensitive: bool = True, by_range: bool = True
) -> Any:
    """A function of the two inputs: by row and label, what is added to a linear part."""

    @as_written
    def of_inputs(public: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
        given = hidden if sensitive else None
        logits = _without_exposures(model, schema, public, given, False, by_range, linear=0.0)
        return tf.reshape(logits, (-1, len(schema.labels)))

    return tf.function(of_inputs, input_signature=input_specs(schema.row_widths))


def training_graph(model: keras.Model, schema: Schema) -> Any:
    """The logits as the model computes them in training, traced."""
    training = tf.function(partial(logits_of, model, schema, training=True))
    return training.get_concrete_function(*input_specs(schema.row_widths))


def _without_exposures(
    model: keras.Model,
    schema: Schema,
    public: tf.Tensor,
    sensitive: tf.Tensor | None,
    training: bool,
    by_range: bool,
    linear: tf.Tensor | float | None,
) -> tf.Tensor:
    is_ours = isinstance(model, TwoTowerModel)
    if linear is not None and holds_linear_parts(model):
        return model.logits(public, sensitive, linear)
    if is_ours and sensitive is None:
        logits = converted(model.truncated)(public)
    elif is_ours and not schema.is_binary:
        logits = converted(model.logits)(public, sensitive)
    else:
        given = _or_missing(sensitive, public, schema)
        outputs = outputs_of(model, schema, public, given, training)
        logits, *others = (_as_logits(output, by_range) for output in outputs)
        if others:
            logits = tf.stack([tf.reshape(part, [-1]) for part in (logits, *others)], 1)
    parts = parts_beside(model)
    if not parts:
        return logits
    if linear is None:
        linear = tf.concat([part(*without_raw(schema, public, sensitive)) for part in parts], 1)
    factors = tf.stack([part.tower_factor for part in parts])
    return factors * tf.reshape(logits, (-1, len(parts))) + linear


def _or_missing(sensitive: tf.Tensor | None, public: tf.Tensor, schema: Schema) -> tf.Tensor:
    if sensitive is None:
        return tf.zeros((tf.shape(public)[0], schema.row_widths[1]))
    return sensitive


def outputs_of(
    model: keras.Model, schema: Schema, public: tf.Tensor, sensitive: tf.Tensor, training: bool
) -> list[tf.Tensor]:
    """One tensor for all labels, or one for each, matched by name where they have names."""
    returned: Any = model(model_inputs(model, schema, public, sensitive), training=training)
    wanted = [name_key(label.name) for label in schema.labels]
    outputs = tf.nest.flatten(returned)
    is_named = isinstance(returned, Mapping)
    names = list(
        map(name_key, sorted(returned) if is_named else getattr(model, "output_names", None) or ())
    )
    if len(outputs) > 1 and sorted(names) == sorted(wanted):
        outputs = [outputs[names.index(name)] for name in wanted]
    elif len(outputs) > 1 and is_named:
        raise InputError(f"{_WANTED}. The keys of its dict are not the labels' names.")
    width = len(wanted) if len(outputs) == 1 else 1
    if len(outputs) * width != len(wanted) or not all(
        tf.is_tensor(each) and each.shape[1:].num_elements() in (width, None) for each in outputs
    ):
        raise InputError(f"{_WANTED}, of which the schema has {len(wanted)}.")
    return outputs


def _as_logits(output: tf.Tensor, by_range: bool) -> tf.Tensor:
    """Undoes a final sigmoid, and takes the logit of any other probability."""
    low, high = value_range(output)
    source = output
    while source.op.type in SHAPE_ONLY:
        source = source.op.inputs[0]
    size = source.shape[1:].num_elements()
    if source.op.type == "Sigmoid" and size and size == (output.shape[1:].num_elements() or 1):
        return tf.cast(source.op.inputs[0], tf.float32)
    output = tf.cast(output, tf.float32)
    if low < 0 or not by_range:
        return output
    if high > 1 + 1e-6 or (source.op.type == "Softmax" and size == output.shape[1:].num_elements()):
        raise InputError(
            f"{_WANTED}. Its output is never negative, so it is no logit. If it is a probability, "
            "end it with tf.clip_by_value(output, 0, 1). A value or a count needs a logit too."
        )
    inner = _LEAST_PROBABILITY + (1 - 2 * _LEAST_PROBABILITY) * output
    return tf.math.log(inner) - tf.math.log1p(-inner)


def _require_room_for_ids(model: keras.Model, schema: Schema) -> None:
    columns = schema.features
    largest = np.repeat([ID_COUNT * c.holds_ids for c in columns], [c.width for c in columns])
    inputs = np.split(np.tile(largest, (2, 1)).astype(np.float32), schema.widths[:1], axis=1)
    raw = (whole - width for whole, width in zip(schema.row_widths, schema.widths, strict=True))
    inputs = [np.pad(slots, [(0, 0), (0, more)]) for slots, more in zip(inputs, raw, strict=True)]
    try:
        model(model_inputs(model, schema, *inputs))
    except tf.errors.InvalidArgumentError as error:
        raise InputError(
            f"A table of the model is too small: tokens are hashed ids of up to {ID_COUNT:,}. "
            "Take them modulo its size, use dpads.Tower, or ask for the raw ids with an integer "
            f"input that is named after their column. Keras says: {error.message.strip()}"
        ) from None


@contextmanager
def naming_bad_values() -> Iterator[None]:
    """For a call of a model that takes raw columns, which may hold an id past its table."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        cause = error.message.partition("[[")[0]
        raise InputError(
            f"The model cannot take a value of these rows: {cause.strip().splitlines()[-1]}. Put "
            "Hashing, or a lookup that allows unknown values, before its tables."
        ) from None


def compiled_predictions(
    model: keras.Model | LinearModel, schema: Schema, sensitive: bool, by_range: bool
) -> Callable[[np.ndarray, np.ndarray], tf.Tensor]:
    """The model's predictions, as a compiled function of its two encoded inputs.

    Without `sensitive`, the second input is ignored. `by_range` is as in `logits_of`.
    """
    objective = objective_for(schema)
    logits = _logit_function(model, schema, sensitive, by_range)

    @as_written
    def score(public: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
        return objective.predict(logits(public, hidden))

    return tf.function(score, input_signature=input_specs(schema.row_widths))


def compiled_logits(
    model: keras.Model | LinearModel,
    schema: Schema,
    sensitive: bool,
    by_range: bool,
    is_served: bool = False,
) -> Callable[[np.ndarray, np.ndarray], tf.Tensor]:
    """The logits behind `compiled_predictions`, with exposures."""
    logits = _logit_function(model, schema, sensitive, by_range, is_served)
    return tf.function(logits, input_signature=input_specs(schema.row_widths))


def predictions_with_offsets(
    model: keras.Model | LinearModel, schema: Schema, sensitive: bool, by_range: bool, is_lite: bool
) -> Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]:
    """`compiled_predictions` with a third input, which is added to the logits."""
    objective = objective_for(schema)
    logits = compiled_logits(model, schema, sensitive, by_range, is_served=not is_lite)
    return lambda public, hidden, offsets: objective.predict(logits(public, hidden) + offsets)


def _logit_function(
    model: keras.Model | LinearModel,
    schema: Schema,
    sensitive: bool,
    by_range: bool,
    is_served: bool = False,
) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    parts: list[Callable] = []
    for head in model.heads if isinstance(model, LinearModel) else ():
        if is_served:
            parts.append(ServedHead(schema, head))
        else:
            parts.append(part := LinearPart(schema))
            part.assign(head)

    @as_written
    def of_inputs(public: tf.Tensor, hidden: tf.Tensor) -> tf.Tensor:
        public, hidden = as_read(schema, public, hidden)
        if not parts:
            return logits_of(
                model, schema, public, hidden if sensitive else None, by_range=by_range
            )
        public, hidden = without_raw(schema, public, hidden)
        logits = tf.concat([part(public, hidden if sensitive else None) for part in parts], 1)
        logits += log_exposures(schema, public, hidden if sensitive else tf.zeros_like(hidden))
        return tf.reshape(logits, [-1, *schema.label_shape])

    return of_inputs


def value_range(tensor: tf.Tensor) -> Range:
    """The least and the largest that any entry can be. An op that is not known allows anything."""

    @cache
    def of(op: tf.Operation) -> Range:
        def given(index: int) -> Range:
            return of(op.inputs[index].op)

        if op.type in _OF_PROBABILITIES:
            operands = range(op.type == "SelectV2", len(op.inputs))
            if all(0 <= given(i)[0] <= given(i)[1] <= 1 for i in operands):
                return 0.0, _terms(op)
        if op.type == "Pow" and 0 <= given(0)[0] <= given(0)[1] <= 1 and given(1)[0] >= 0:
            return 0.0, 1.0
        if op.type in _FIXED:
            return _FIXED[op.type]
        if op.type == "Const":
            values = tf.get_static_value(op.outputs[0])
            return (float(np.min(values)), float(np.max(values))) if np.size(values) else _ANY
        if op.type in _OF_FIRST_INPUT:
            return given(0)
        if op.type in _OF_TWO:
            return _spanned([_OF_TWO[op.type](a, b) for a in given(0) for b in given(1)])
        if op.type == "RealDiv" and given(1)[0] > 0:
            return _spanned([a / b for a in given(0) for b in given(1)])
        if op.type in ("ConcatV2", "Pack"):
            return _spanned([end for i in range(op.get_attr("N")) for end in given(i)])
        if op.type == "Prod" and 0 <= given(0)[0] <= given(0)[1] <= 1:
            return 0.0, 1.0
        if op.type in ("Sum", "Prod") and given(0)[0] >= 0:
            return 0.0, math.inf
        return _ANY

    return of(tensor.op)


def _terms(op: tf.Operation) -> float:
    """How many numbers of at most 1 are added up for each entry."""
    if op.type in _PRODUCTS:
        is_turned = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        shape = op.inputs[0].shape
        return (shape.rank and shape[-2 if is_turned else -1]) or math.inf
    return len(op.inputs) if op.type == "AddN" else 1


def _spanned(ends: list[float]) -> Range:
    return _ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))
