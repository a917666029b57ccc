"""Which form of each column a user's own model asks for."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.keras import (
    built_on_success,
    classes,
    declared_inputs,
    input_names,
    is_keras_3,
)
from dpads.data.column import MOST_BYTES, ROLES, Column, ModelInput
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models.inputs import model_inputs, named_column
from dpads.models.reading import Reading

_PROBE_ROWS = 3


def with_inputs_of(model: Any, schema: Schema) -> Schema:
    """`schema` with the `inputs` of a user's model. It has none if all are encoded, by position."""
    plain = replace(schema, inputs=())
    is_declared = declared_inputs(model) is not None
    found = _declared(model, plain) if is_declared else _tried(model, plain)
    if not found:
        return plain
    reading = Reading.of(model, replace(plain, inputs=found))
    asks = any(
        x.form == "text" or reading.wants(x.name) & {"words", "ids", "numbers"} for x in found
    )
    if is_declared and not (asks or is_keras_3(model)):
        is_mixed = len({_column(plain, each) is None for each in found}) > 1
        encoded = (replace(each, form="encoded") for each in found)
        return replace(plain, inputs=tuple(encoded) if is_mixed else ())
    return replace(plain, inputs=tuple(_settled(each, plain, reading) for each in found))


def _declared(model: Any, schema: Schema) -> tuple[ModelInput, ...]:
    """By the inputs' types; none unless all have known names, and one is a column's."""
    found = []
    tensors = tf.nest.flatten(declared_inputs(model))
    for name, tensor in zip(input_names(model), tensors, strict=True):
        column = named_column(schema, name, tensor)
        dtype = tf.as_dtype(tensor.dtype)
        if column is None and (name not in ROLES or dtype == tf.string):
            return ()
        if column is None:
            found.append(ModelInput(name, "encoded"))
        elif not column.holds_ids and dtype == tf.string:
            raise InputError(
                f"The model's input {name} takes strings, and that column is {column.kind}. Make "
                'the input float32, or the column "categorical".'
            )
        else:
            form = "text" if dtype == tf.string else "integer" if dtype.is_integer else "encoded"
            found.append(_input(column, form, is_flat=len(tensor.shape) == 1))
    return tuple(found) if any(_column(schema, each) for each in found) else ()


def _tried(model: Any, schema: Schema) -> tuple[ModelInput, ...]:
    """A subclassed model declares nothing, so it is called with one form after another."""
    errors = []

    def works(inputs: Iterable[ModelInput]) -> bool:
        given = replace(schema, inputs=tuple(inputs))
        rows = map(tf.constant, made_up_rows(given, _PROBE_ROWS))
        try:
            with built_on_success(model), warnings.catch_warnings(action="ignore"):
                outputs = tf.nest.flatten(model(model_inputs(model, given, *rows)))
                if any(output.shape[:1] != [_PROBE_ROWS] for output in outputs):
                    raise ValueError("Its output does not have the rows on its first axis.")
        except Exception as error:  # A user's code can raise anything for the wrong form.
            errors.append(error)
            return False
        return True

    if works(()):
        return ()
    sides = [ModelInput(role, "encoded") for role in ROLES if not schema.named(role)]
    if works(sides):
        return tuple(sides)
    with _looking_up_integers_as_strings():
        for more, is_flat, form in product(
            ([], sides), (True, False), ("text", "integer", "encoded")
        ):
            inputs = [*(_input(column, form, is_flat) for column in schema.features), *more]
            if works(inputs):
                break
        else:
            causes = (" ".join(str(errors[number]).split())[:300] for number in (0, 2))
            raise InputError(
                "The model must take a dict of the feature columns, or a list of two float32 "
                f"inputs, public and sensitive, whose widths are schema.widths = {schema.widths}. "
                "To declare other types, call it on a dict of keras.Input, and pass that "
                "keras.Model. Given the list, it says: {} Given the dict: {}".format(*causes)
            )
        for place, column in enumerate(schema.features):
            better = (_input(column, each, is_flat) for each in ("text", "integer"))
            tries = ([*inputs[:place], each, *inputs[place + 1 :]] for each in better)
            if form != "text" and column.holds_ids:
                inputs = next(filter(works, tries), inputs)
    return tuple(inputs)


@contextmanager
def _looking_up_integers_as_strings() -> Iterator[None]:
    """So that a model that takes both strings and integers can be called on integers alone."""

    def lenient(call: Callable) -> Callable:
        def with_strings(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
            is_right = inputs.dtype == tf.string or getattr(layer, "invert", False)
            takes_both = isinstance(layer, classes("layers.Hashing")) and not isinstance(
                layer.mask_value, str
            )
            return call(layer, inputs if is_right or takes_both else tf.strings.as_string(inputs))

        return with_strings

    with ExitStack() as stack:
        for kind in classes("layers.StringLookup", "layers.Hashing", "layers.TextVectorization"):
            stack.enter_context(replacing(kind, "call", lenient(kind.call)))
        yield


def _input(column: Column, form: str, is_flat: bool) -> ModelInput:
    """`form` is for a column of ids."""
    if not column.holds_ids:
        form = "number" if column.kind == "numeric" else "encoded"
    max_bytes = column.max_bytes if form == "text" else 0
    return ModelInput(column.name, form, is_flat and column.width == 1, max_bytes)


def _settled(given: ModelInput, schema: Schema, reading: Reading) -> ModelInput:
    """Where the type leaves it open, the layers that read an input decide."""
    column = _column(schema, given)
    wants = reading.wants(given.name)
    if column is None or "slots" in wants:
        return replace(given, form="encoded", max_bytes=0)
    if given.form == "encoded" and column.holds_ids and wants & {"words", "ids", "hashes"}:
        return _input(column, "integer", given.is_flat)
    if given.form == "text":
        words = (word for word in reading.known_values(given.name) if isinstance(word, str))
        longest = min(max((len(word.encode()) for word in words), default=0), MOST_BYTES)
        return replace(given, max_bytes=max(given.max_bytes, longest))
    return given


def _column(schema: Schema, given: ModelInput) -> Column | None:
    return next((column for column in schema.features if column.name == given.name), None)
