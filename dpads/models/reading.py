"""Which layers of a user's own model read which of its inputs, as its traced graph shows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import tensorflow as tf

from dpads.compat import replacing
from dpads.compat.bridge import UsableInKeras3
from dpads.compat.keras import (
    classes,
    input_names,
    layers_of,
    rerouted,
)
from dpads.compat.preprocessing import BINS, LOOKUPS, SCALERS, is_adapted, known_values
from dpads.compat.tensorflow import as_written, sources_of, table_entries, table_of
from dpads.data.encoding import ID_COUNT
from dpads.data.schema import Schema
from dpads.data.table import made_up_rows
from dpads.models.inputs import model_inputs, packed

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
    table: Any = None

    @property
    def known_values(self) -> list[Any]:
        """The words or the boundaries that it compares values with."""
        if self.table is None:
            return known_values(self.layer) if isinstance(self.layer, BINS) else []
        keys = (key for key, _ in table_entries(self.table))
        return [key.decode(errors="replace") if isinstance(key, bytes) else key for key in keys]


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
        rows = map(tf.constant, made_up_rows(schema, 2))
        example = model_inputs(model, schema, *rows)
        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in tf.nest.flatten(example)]
        calls: list[tuple[Any, Any]] = []

        @as_written
        def trace(*given: tf.Tensor) -> None:
            with _recording(model, calls):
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
        tables = {inner.ref(): table_of(outer) for outer, inner in graph.captures}
        for op in (op for op in graph.get_operations() if op.type in _WANTS_OF_OPS):
            found = reader(_layer_of(op, model), _WANTS_OF_OPS[op.type], list(op.inputs))
            readers.append(replace(found, table=tables.get(op.inputs[0].ref())))
        texts = (name for name in names if inputs[name].dtype == tf.string)
        return cls(readers, frozenset(name for name in texts if _is_parsed(views[name])))

    def wants(self, name: str) -> set[str | None]:
        """What the layers are made for that get this input as it is."""
        return {reader.wants for reader in self.readers if name in reader.direct}

    def known_values(self, name: str) -> list[Any]:
        """The words and the boundaries that this input's values are compared with."""
        own = (reader for reader in self.readers if name in (reader.sources or ()))
        return [value for reader in own for value in reader.known_values]


@contextmanager
def _recording(model: Any, calls: list[tuple[Any, Any]]) -> Iterator[None]:
    """Notes each call of a `Reader`'s layer, also of one that Keras does not list."""
    listed = [layer for layer in layers_of(model) if _wants(layer) or is_adapted(layer)]

    def recorded(layer: Any, call: Callable, *args: Any, **kwargs: Any) -> Any:
        calls.append((layer, args[:1] or list(kwargs.values())))
        return call(*args, **kwargs)

    def of_class(call: Callable) -> Callable:
        @wraps(call)
        def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
            return recorded(layer, partial(call, layer), *args, **kwargs)

        return method

    with ExitStack() as stack:
        stack.enter_context(rerouted({x: partial(recorded, x, x.call) for x in listed}))
        for kind in LOOKUPS + BINS + SCALERS:
            stack.enter_context(replacing(kind, "call", of_class(kind.call)))
        yield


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
