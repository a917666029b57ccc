"""Decides how the fast engine clips each weight: by its layer's rule, by an op's, or in general."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.compat.keras import classes, keras, layers_of, rerouted, weights_of
from dpads.compat.tensorflow import as_written, current_graph
from dpads.errors import InputError
from dpads.neural.batches import Batch, Losses
from dpads.neural.clipping.rules import rule_of
from dpads.neural.clipping.rules.dense import keep_whole
from dpads.neural.clipping.rules.embedding import ReadRows
from dpads.neural.clipping.rules.ops import common_rule, uses_of

Calls = dict[keras.layers.Layer, list[tuple[tf.Tensor, tf.Tensor]]]

_TABLES = classes("layers.Embedding")


@dataclass
class Coverage:
    """Every trained weight is in exactly one of these.

    Attributes:
        ruled: the layers whose type has a rule.
        by_ops: the weights whose ops have one.
        general: the layers whose per-example gradients are formed, with their trained weights.
    """

    ruled: list[keras.layers.Layer]
    by_ops: list[tf.Variable] = field(default_factory=list)
    general: dict[keras.layers.Layer, list[tf.Variable]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: keras.Model, weights: Sequence[tf.Variable], losses: Losses, like: Batch
    ) -> "Coverage":
        layers = [each for each in layers_of(model) if isinstance(each, classes("layers.Layer"))]
        layers = [layer for layer in layers if _among(weights, [layer])]
        for layer in layers:
            if layer.compute_dtype != "float32":
                raise InputError(
                    f"The layer {layer.name} computes in {layer.compute_dtype}. Clipping needs "
                    "float32: turn mixed precision off."
                )
        whole = [layer for layer in layers if _is_opaque(layer)]
        ruled = _outside([layer for layer in layers if _has_rule(layer, like)], whole)
        covered = [weight.ref() for layer in ruled for weight in weights_of(layer)]
        shared = [weight for weight in weights if covered.count(weight.ref()) > 1]
        if shared:
            raise _no_rule(shared[0], "two layers own it")
        taken = {weight.ref() for weight in _among(weights, [*ruled, *whole])}
        rest = [weight for weight in weights if weight.ref() not in taken]
        by_ops = _with_op_rules(rest, ruled, losses, like) if rest else set()
        whole += [_owner(weight, layers) for weight in rest if weight.ref() not in by_ops]
        whole = [layer for layer in dict.fromkeys(whole) if not _is_within(layer, whole)]
        general = {layer: _among(weights, [layer]) for layer in whole}
        taken = {weight.ref() for weight in _among(weights, whole)}
        if len(taken) < sum(map(len, general.values())):
            raise _no_rule(_among(weights, whole)[0], "its layer shares weights with another")
        return cls(_outside(ruled, whole), [w for w in rest if w.ref() not in taken], general)


@contextmanager
def recording(
    layers: Sequence[keras.layers.Layer],
    tape: tf.GradientTape,
    read: Mapping[keras.layers.Layer, ReadRows] | None = None,
) -> Iterator[Calls]:
    """Routes the layers' calls through their rules, and has `tape` watch their linear outputs."""
    calls: Calls = {}

    def record(layer: keras.layers.Layer, inputs: tf.Tensor, output: tf.Tensor) -> None:
        tape.watch(output)
        keep_whole(output)
        calls.setdefault(layer, []).append((inputs, output))

    routes: dict = {x: partial(rule_of(x).call, x, partial(record, x)) for x in layers}
    routes |= {x: rows.reader(x, partial(record, x)) for x, rows in (read or {}).items()}
    with rerouted({x: partial(_with_known_options, route) for x, route in routes.items()}):
        yield calls


@contextmanager
def traced_ops() -> Iterator[list[tf.Operation]]:
    """After the block, the list holds the ops that were traced in it."""
    graph = current_graph()
    ops: list[tf.Operation] = []
    before = len(graph.get_operations())
    yield ops
    ops += graph.get_operations()[before:]


def unwrapped_layers(model: keras.Model) -> list[keras.layers.Layer]:
    """The layers whose own rule can apply."""
    return _outside(layers_of(model), list(filter(_is_opaque, layers_of(model))))


def depending_on(batch: Batch, ops: Sequence[tf.Operation]) -> set[tf.Operation]:
    found = {tensor.op for tensor in (batch.public, batch.sensitive, *batch.places)}
    for op in ops:
        if any(given.op in found for given in op.inputs):
            found.add(op)
    return found


def _with_known_options(call: Callable, *args: Any, **options: Any) -> Any:
    """Keras also passes options that a layer makes no use of, such as `training` to `Dense`."""
    known = inspect.signature(call).parameters
    if not args:
        args = (next(options.pop(name) for name in ("inputs", "sequences") if name in options),)
    return call(*args, **{name: value for name, value in options.items() if name in known})


def _is_opaque(layer: keras.layers.Layer) -> bool:
    """Whether it calls its inner layers in a loop or on rearranged rows, and is clipped whole."""
    if type(layer) in classes("layers.Bidirectional"):
        return any(map(_is_opaque, (layer.forward_layer, layer.backward_layer)))
    return isinstance(layer, classes("layers.RNN", "layers.Wrapper")) and not rule_of(layer)


def _with_op_rules(
    weights: Sequence[tf.Variable], ruled: list[keras.layers.Layer], losses: Losses, like: Batch
) -> set[object]:
    """Traces the losses once, to see which ops read each weight. An unread one needs no rule."""
    found = set()

    @as_written
    def trace(batch: Batch) -> None:
        with tf.GradientTape() as tape, recording(ruled, tape), traced_ops() as ops:
            losses(batch)
        of_batch = depending_on(batch, ops)
        for weight in weights:
            uses = uses_of(weight, ops)
            if not uses or common_rule(uses, of_batch):
                found.add(weight.ref())

    with tf.init_scope():
        tf.function(trace).get_concrete_function(
            like.map(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype))
        )
    return found


def _owner(weight: tf.Variable, layers: list[keras.layers.Layer]) -> keras.layers.Layer:
    """The innermost layer that has the weight."""
    owners = [layer for layer in layers if _among([weight], [layer])]
    if not owners:
        raise _no_rule(weight, "the model holds it outside any layer")
    owner = min(owners, key=lambda layer: len(layers_of(layer)))
    if any(isinstance(inner, _TABLES) for inner in layers_of(owner)):
        raise _no_rule(weight, f"its layer {owner.name} also holds an embedding table")
    return owner


def _among(weights: Sequence[tf.Variable], layers: list[keras.layers.Layer]) -> list[tf.Variable]:
    held = {weight.ref() for layer in layers for weight in weights_of(layer)}
    return [weight for weight in weights if weight.ref() in held]


def _is_within(layer: keras.layers.Layer, outer: list[keras.layers.Layer]) -> bool:
    return any(layer in layers_of(each) for each in outer)


def _outside(layers: list[keras.layers.Layer], outer: list[keras.layers.Layer]) -> list:
    return [layer for layer in layers if not _is_within(layer, outer)]


def _no_rule(weight: tf.Variable, reason: str) -> InputError:
    return InputError(
        f"The fast engine has no rule for the weight {weight.name}: {reason}. Give it a layer of "
        'its own, or use engine="tf-privacy".'
    )


def _has_rule(layer: keras.layers.Layer, like: Batch) -> bool:
    """A registered rule need not know a user's norm."""
    rule = rule_of(layer)
    return rule is not None and (like.units is None or hasattr(rule, "user_squared_norms"))
