"""The general path: per-example gradients of one layer's weights, by calling it on single rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dpads.compat.keras import classes, keras, layers_of, seeds_held
from dpads.compat.tensorflow import as_written, vectorized_map
from dpads.errors import InputError


class Call(NamedTuple):
    """One call of a layer. Its tensors have the batch's rows on their first axis."""

    arguments: tuple[tuple, dict[str, Any]]
    outputs: Any

    @property
    def differentiable(self) -> list[tf.Tensor]:
        return _floats(self.outputs)


def recorded_call(
    call: Callable[..., Any], made: list[Call], tape: tf.GradientTape, *args: Any, **kwargs: Any
) -> Any:
    """Does what `call` does, and has `tape` watch the outputs."""
    outputs = tf.nest.map_structure(tf.identity, call(*args, **kwargs))
    made.append(Call((args, kwargs), outputs))
    tape.watch(made[-1].differentiable)
    return outputs


def layer_gradients(
    layer: keras.layers.Layer, weights: Sequence[tf.Variable], call: Call, grads: list[tf.Tensor]
) -> list[tf.Tensor]:
    """For each weight, [batch, *weight.shape], from the gradients at the call's outputs."""
    given = tf.nest.flatten(call.arguments)
    by_row = [n for n, each in enumerate(given) if tf.is_tensor(each) and each.shape.rank]

    @as_written
    def of_one_row(row: tuple[list[tf.Tensor], list[tf.Tensor]]) -> list[tf.Tensor]:
        own = dict(zip(by_row, row[0], strict=True))
        flat = [own[n][None] if n in own else each for n, each in enumerate(given)]
        args, kwargs = tf.nest.pack_sequence_as(call.arguments, flat)
        with tf.GradientTape() as tape, seeds_held():
            outputs = _floats(layer(*args, **kwargs))
        found = tape.gradient(outputs, weights, [grad[None] for grad in row[1]], "zero")
        return list(map(tf.convert_to_tensor, found))

    rows = ([given[n] for n in by_row], grads)
    specs = [tf.TensorSpec(w.shape) for w in weights]
    try:
        if any(isinstance(each, classes("layers.RNN")) for each in (layer, *layers_of(layer))):
            return tf.map_fn(of_one_row, rows, fn_output_signature=specs)  # It has a loop itself.
        return tf.cond(
            tf.shape(grads[0])[0] > 0,
            lambda: vectorized_map(of_one_row, rows),
            lambda: [tf.zeros((0, *weight.shape)) for weight in weights],
        )
    except (ValueError, TypeError, LookupError) as error:
        raise InputError(
            f"The fast engine cannot call the layer {layer.name} on single rows. Use "
            f'engine="tf-privacy", or register a rule. TensorFlow says: {str(error)[-300:]}'
        ) from None


def _floats(outputs: Any) -> list[tf.Tensor]:
    return [each for each in tf.nest.flatten(outputs) if each.dtype.is_floating]
