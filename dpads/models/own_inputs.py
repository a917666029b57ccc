"""Which form of each column a user's own model asks for, and which of its layers read what."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.bridge import UsableInKeras3
from dpads.compat.keras import (
    built_on_success,
    classes,
    declared_inputs,
    input_names,
    is_keras_3,
    layers_of,
    rerouted,
)
from dpads.compat.preprocessing import BINS, LOOKUPS, SCALERS, is_adapted, known_values
from dpads.compat.tensorflow import as_written, sources_of
from dpads.data.column import MOST_BYTES, ROLES, Column, ModelInput
from dpads.data.encoding import ID_COUNT
from dpads.data.raw import value_slots
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.errors import InputError
from dpads.models.inputs import model_inputs, named_column, packed

SHAPE_ONLY = ("Identity", "Reshape", "Squeeze", "ExpandDims", "StridedSlice", "Cast")
_REARRANGING = (
    *SHAPE_ONLY,
    *("Slice", "Split", "SplitV", "Unpack", "Pack", "ConcatV2", "EnsureShape"),
)
_HASHING = classes("layers.Hashing", "layers.HashedCrossing")
_TABLES = classes("layers.Embedding")
# What a layer or an op is made for, if it gets a column as it is.
_WANTS_OF_LAYERS = {
    LOOKUPS: "words",
    classes("layers.CategoryEncoding"): "ids",
    BINS + SCALERS: "numbers",
    _HASHING: "hashes",
    (UsableInKeras3,): "slots",
}
_WANTS_OF_OPS = {"LookupTableFindV2": "words", "Bucketize": "numbers"}
_WANTS_OF_OPS |= dict.fromkeys(("OneHot", "DenseBincount", "Bincount"), "ids")
# These only tell one string from another.
_COMPARING = (
    *("StringToHashBucketFast", "StringToHashBucketStrong", "SparseCross", "SparseCrossHashed"),
    *("LookupTableFindV2", "Equal", "NotEqual", "Shape", "Size", "Rank"),
)
_PROBE_ROWS = 3


@dataclass(frozen=True)
class Reader:
    """A layer that is made for one form of column, or was adapted; or an op of that kind.

    Attributes:
        title: the subject of a sentence.
        wants: words of a vocabulary, small ids, raw numbers, anything to hash, or encoded slots.
        direct: the inputs whose values it gets as they are, however those were cut and joined.
        sources: the inputs that it depends on; None if that cannot be seen.
    """

    title: str
    wants: str | None
    direct: frozenset[str]
    sources: frozenset[str] | None
    layer: Any = None


@dataclass(frozen=True)
class Reading:
    """How a model reads its inputs. They are named after columns, or "public" and "sensitive".

    Attributes:
        parsed: the strings of which it reads more than whether they are equal.
    """

    readers: Sequence[Reader]
    parsed: frozenset[str]

    @classmethod
    def of(cls, model: Any, schema: Schema) -> "Reading":
        """Traces one call."""
        names = _names_given(model, schema)
        rows = map(tf.constant, made_up_rows(schema, _PROBE_ROWS))
        example = model_inputs(model, schema, *rows)
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in tf.nest.flatten(example)]
        layers = [layer for layer in layers_of(model) if _wants(layer) or is_adapted(layer)]
        calls: list[tuple[Any, Any]] = []

        def recorded(layer: Any, call: Callable, *args: Any, **kwargs: Any) -> Any:
            calls.append((layer, args[:1] or list(kwargs.values())))
            return call(*args, **kwargs)

        @as_written
        def trace(*given: tf.Tensor) -> None:
            with rerouted({layer: partial(recorded, layer, layer.call) for layer in layers}):
                model(tf.nest.pack_sequence_as(example, given), training=True)

        graph = tf.function(trace).get_concrete_function(*specs).graph
        inputs = dict(zip(names, graph.inputs, strict=False))
        views = {name: _views(tensor) for name, tensor in inputs.items()}

        def reader(title: str, wants: str | None, given: Any, layer: Any = None) -> Reader:
            tensors = [x for x in tf.nest.flatten(given, True) if isinstance(x, tf.Tensor)]
            if not all(getattr(tensor, "graph", None) is graph for tensor in tensors):
                return Reader(title, wants, frozenset(), None, layer)  # It is in a loop, say.
            direct = (name for name in names if any(x.op in views[name] for x in tensors))
            ops = sources_of(tensors)
            sources = (name for name in names if inputs[name].op in ops)
            return Reader(title, wants, frozenset(direct), frozenset(sources), layer)

        readers = [reader(_title(layer), _wants(layer), given, layer) for layer, given in calls]
        for op in graph.get_operations():
            if op.type in _WANTS_OF_OPS:
                readers.append(
                    reader(_layer_of(op, model), _WANTS_OF_OPS[op.type], list(op.inputs))
                )
        texts = (name for name in names if inputs[name].dtype == tf.string)
        return cls(readers, frozenset(name for name in texts if _is_parsed(views[name])))

    def wants(self, name: str) -> set[str | None]:
        """What the layers are made for that get this input as it is."""
        return {reader.wants for reader in self.readers if name in reader.direct}

    def known_values(self, name: str) -> list[Any]:
        """The words and the boundaries that this input's values are compared with."""
        own = (reader.layer for reader in self.readers if name in (reader.sources or ()))
        return [value for layer in own for value in known_values(layer)]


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


def probe_rows(model: Any, schema: Schema, rows: int) -> list[np.ndarray]:
    """Made-up rows, of which the later ones have missing values and lists of any length.

    Raw columns hold what the model's vocabularies and bins tell apart.
    """
    rng = np.random.default_rng(1)
    inputs = made_up_rows(schema, rows)
    for slots, width in zip(inputs, schema.widths, strict=True):
        slots[3:, :width][rng.random(slots[3:, :width].shape) < 1 / 3] = 0
    reading = Reading.of(model, schema) if schema.raw_inputs else Reading((), frozenset())
    for given, column, span in schema.raw_inputs:
        slots = inputs[ROLES.index(column.role)]
        values = slots[:, span].reshape(-1, given.slots)
        known = reading.known_values(given.name)
        known = [value for value in known if isinstance(value, str) == (given.form == "text")]
        if known:
            chosen = rng.choice(known, len(values))
            is_number = given.form == "number"
            values = chosen[:, None] if is_number else value_slots(pa.array(chosen), given, schema)
        is_present = slots[:, schema.spans[schema.features.index(column)]].reshape(-1, 1) != 0
        slots[:, span] = (values * is_present).reshape(rows, -1)
    for slots in inputs:
        slots[-1] = 0
    return inputs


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
            takes_both = isinstance(layer, _HASHING) and not isinstance(layer.mask_value, str)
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


def _names_given(model: Any, schema: Schema) -> list[str]:
    """For each tensor of `model_inputs` in turn, its column or its side."""
    if schema.inputs:
        return tf.nest.flatten(packed(model, {each.name: each.name for each in schema.inputs}))
    sides = [tf.zeros((1, width)) for width in schema.widths]
    given = tf.nest.flatten(model_inputs(model, schema, *sides))
    if any(given[0] is side for side in sides) and len(given) == 2 and given[0] is not given[1]:
        return ["public" if tensor is sides[0] else "sensitive" for tensor in given]
    return [column.name for column in map(schema.named, input_names(model)) if column]


def _wants(layer: Any) -> str | None:
    if isinstance(layer, _TABLES):
        return "ids" if layer.input_dim <= ID_COUNT else None
    return next(
        (wants for kinds, wants in _WANTS_OF_LAYERS.items() if isinstance(layer, kinds)), None
    )


def _views(tensor: tf.Tensor) -> set[tf.Operation]:
    """The tensor's op, and those that only cut, join or cast its values."""
    found = {tensor.op}
    waiting = list(tensor.consumers())
    while waiting:
        op = waiting.pop()
        picks = op.type == "GatherV2" and op.inputs[1].op.type == "Const"
        if op not in found and (op.type in _REARRANGING or picks):
            found.add(op)
            waiting += [reader for output in op.outputs for reader in output.consumers()]
    return found


def _is_parsed(views: set[tf.Operation]) -> bool:
    readers = {reader for op in views for output in op.outputs for reader in output.consumers()}
    return any(op.type not in _COMPARING for op in readers - views)


def _title(layer: Any) -> str:
    return f"The layer {layer.name} ({type(layer).__name__})"


def _layer_of(op: tf.Operation, model: Any) -> str:
    """The innermost layer in whose call the op was made."""
    layers = {layer.name: layer for layer in layers_of(model) if hasattr(layer, "call")}
    for name in reversed(op.name.split("/")):
        for own in (name, name.rpartition("_")[0]):  # A second call's scope is numbered.
            if own in layers:
                return _title(layers[own])
    return f"The op {op.name}"
