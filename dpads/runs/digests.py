"""Digests of models and of traced graphs, for checkpoints and seeded keys."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras, layers_of, seed_states, weights_of
from dpads.compat.tensorflow import captured_tables, table_entries
from dpads.data.table import digest_of
from dpads.models.beside import all_weights

_RUNNING = ("built", "stop_training", "history")
_NAMING_ATTRIBUTES = ("shared_name", "container", "debug_name")
# Text that only these ops read is the message of an assertion, which holds layers' names.
_REPORTING_OPS = ("Assert", "PrintV2", "StringFormat", "If", "StatelessIf")


def model_digest(model: keras.Model) -> str:
    """A digest of a model's architecture and its weights."""
    variables = (*all_weights(model), *seed_states(model))
    return architecture_digest(model) + digest_of(each.numpy() for each in variables)


def architecture_digest(model: keras.Model) -> str:
    """A digest of the layers' classes, settings and sizes, without their names."""

    def describe(value: object) -> object:
        return value if isinstance(value, int | float) else getattr(value, "__name__", None)

    layers = [
        (
            type(layer).__name__,
            getattr(layer, "trainable", None),
            [(k, describe(v)) for k, v in vars(layer).items() if k[0] != "_" and k not in _RUNNING],
        )
        for layer in (model, *layers_of(model))
    ]
    shapes = [tuple(weight.shape) for weight in weights_of(model)]
    return hashlib.sha256(repr((layers, shapes)).encode()).hexdigest()


def ops_digest(function: Any) -> str:
    """A digest of a concrete function's ops and constants, in any order, for checkpoints."""
    parts = []
    for node in _nodes(function):
        if not _is_text(node):
            value = node.attr["value"].SerializeToString() if node.op == "Const" else b""
            parts.append(node.op.encode() + value)
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def graph_digest(function: Any) -> str:
    """A digest of a concrete function's ops, attributes, wiring, and captured tensors and tables.

    Unlike `ops_digest`, it tells a - b from b - a, and one dropout seed from another.
    """
    graph = function.graph.as_graph_def()
    library = {inner.signature.name: inner for inner in graph.library.function}
    results = [tensor.name for tensor in function.outputs]
    captured = [tensor for tensor in function.captured_inputs if tensor.dtype.is_numeric]
    tables = (repr(table_entries(table)).encode() for table in captured_tables(function))
    of_tables = "".join(hashlib.sha256(entries).hexdigest() for entries in tables)
    return _wiring_digest([], graph.node, results, library) + digest_of(captured) + of_tables


def draws_at_random(function: Any) -> bool:
    """Whether a concrete function has a random op, such as dropout's."""
    return any("Random" in node.op or "Normal" in node.op for node in _nodes(function))


def has_random_state(function: Any) -> bool:
    """Whether it has a random op whose draws depend on how often it has run."""
    drawing = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")
    return any(node.op.startswith(drawing) for node in _nodes(function))


def writes_variables(function: Any) -> bool:
    """Whether a concrete function has an op that changes a variable or a lookup table."""
    writing: tuple[str, ...] = (
        "Assign",
        "ResourceApply",
        "ResourceScatter",
        "ResourceSparse",
        "ResourceStrided",
    )
    writing += ("LookupTableInsert", "LookupTableImport", "LookupTableRemove")
    return any(node.op.startswith(writing) for node in _nodes(function))


def _wiring_digest(
    arguments: Iterable[str], nodes: Sequence[Any], results: Iterable[str], library: Mapping
) -> str:
    """Nodes are numbered in the order in which they were traced, so names do not count."""
    numbers = {name: n for n, name in enumerate([*arguments, *(node.name for node in nodes)])}

    def edges(tensors: Iterable[str]) -> list[tuple[int, str]]:
        ends = (tensor.partition(":") for tensor in tensors if not tensor.startswith("^"))
        return [(numbers[name], port) for name, _, port in ends]

    def attribute(value: Any) -> object:
        called = [value.func] if value.HasField("func") else value.list.func
        if not called:
            return value.SerializeToString(deterministic=True)
        return [of_function(library[each.name]) for each in called]

    def of_function(inner: Any) -> str:
        arguments = (argument.name for argument in inner.signature.input_arg)
        results = (inner.ret[result.name] for result in inner.signature.output_arg)
        return _wiring_digest(arguments, inner.node_def, results, library)

    running = hashlib.sha256(repr(edges(results)).encode())
    used = {name.partition(":")[0] for n in nodes if n.op not in _REPORTING_OPS for name in n.input}
    for node in nodes:
        if node.name in used or not _is_text(node):
            names = sorted(n for n in node.attr if n[0] != "_" and n not in _NAMING_ATTRIBUTES)
            attributes = [(name, attribute(node.attr[name])) for name in names]
            running.update(repr((node.op, edges(node.input), attributes)).encode())
    return running.hexdigest()


def _is_text(node: Any) -> bool:
    return "dtype" in node.attr and node.attr["dtype"].type == tf.string.as_datatype_enum


def _nodes(function: Any) -> list[Any]:
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]
