"""A recurrent layer is two dense layers that are used at every step: on the input and on the state.

Keras's loop hides the steps' gradients, so the rule runs the cell itself. The input's product is
taken for all steps at once, and the gradient there gives that at the state's product too. It is the
same one, except in a GRU, whose reset gate r multiplies the last third of the state's product
(`reset_after`) or of its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dpads.compat.keras import classes, variable_of
from dpads.neural.clipping.rules.base import Gradient, Record, Users, square_of_sum
from dpads.neural.clipping.rules.dense import KernelGradients, Piece

_GRU = classes("layers.GRUCell")
_LSTM = classes("layers.LSTMCell")
_CELLS = _GRU + _LSTM + classes("layers.SimpleRNNCell")
_MOST_UNROLLED = 32  # Steps. A loop is slower to run, and to trace for so few.


@dataclass
class _Steps:
    """One call's tensors, each [batch, steps, width]. The last two are known after its loop."""

    inputs: tf.Tensor
    states: Any = None
    resets: Any = None


class RecurrentRule:
    def __init__(self, layer: Any, inputs: Sequence[_Steps], grads: Sequence[tf.Tensor]) -> None:
        self._cell = cell = layer.cell
        given, states, resets = (
            tf.concat([getattr(steps, name) for steps in inputs], 1)
            for name in ("inputs", "states", "resets")
        )
        at_input = tf.concat(grads, 1)
        self._kernel = KernelGradients([Piece(given)], at_input)
        self._biases = [at_input]
        # Of the recurrent kernel's columns, from left to right.
        self._recurrent = [KernelGradients([Piece(states)], at_input)]
        if isinstance(cell, _GRU):
            gates, candidate = tf.split(at_input, [2 * cell.units, cell.units], 2)
            if cell.reset_after:
                at_state = tf.concat([gates, resets * candidate], 2)
                self._recurrent = [KernelGradients([Piece(states)], at_state)]
                self._biases.append(at_state)
            else:
                self._recurrent = [
                    KernelGradients([Piece(states)], gates),
                    KernelGradients([Piece(resets * states)], candidate),
                ]

    @staticmethod
    def applies(layer: Any) -> bool:
        is_usual = not (layer.stateful or getattr(layer, "time_major", False))
        return is_usual and type(layer.cell) in _CELLS

    @staticmethod
    def call(
        layer: Any,
        record: Record,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: bool | None = None,
    ) -> Any:
        """One dropout mask serves all gates and steps of a row."""
        cell = layer.cell
        sequences, *first = tf.nest.flatten(sequences)  # Keras 2 joins the state to the input.
        rows = tf.shape(sequences)[0]
        zeros = [tf.zeros((rows, cell.units))] * (2 if isinstance(cell, _LSTM) else 1)
        first = first or (zeros if initial_state is None else tf.nest.flatten(initial_state))
        mask = tf.nest.flatten(mask)[0]
        if layer.go_backwards:
            sequences = sequences[:, ::-1]
            mask = None if mask is None else mask[:, ::-1]

        def dropout(rate: float, shape: tuple) -> tf.Tensor | None:
            return tf.nn.dropout(tf.ones(shape), rate) if training and 0 < rate < 1 else None

        kept = dropout(cell.dropout, (rows, 1, sequences.shape[2]))
        steps = _Steps(sequences if kept is None else sequences * kept)
        bias = variable_of(cell.bias) if cell.use_bias else tf.zeros(cell.kernel.shape[1])
        bias, *of_state = tf.unstack(bias) if bias.shape.rank == 2 else [bias]
        products = tf.tensordot(steps.inputs, variable_of(cell.kernel), 1) + bias
        record(steps, products)
        kept = dropout(cell.recurrent_dropout, (rows, cell.units))
        recurrent = tf.convert_to_tensor(variable_of(cell.recurrent_kernel))

        def step(before: tuple, now: tuple) -> tuple:
            """Both hold: the states, the output, the state as the kernel read it, and the reset."""
            states, output, *_ = before
            read = states[0] if kept is None else states[0] * kept
            after, reset = _advance(cell, now[0], states, read, recurrent, of_state)
            if len(now) == 1:
                return after, after[0], read, reset
            is_real = tf.cast(now[1], tf.bool)[:, None]
            output = tf.where(is_real, after[0], 0.0 if layer.zero_output_for_mask else output)
            after = [tf.where(is_real, *pair) for pair in zip(after, states, strict=True)]
            return after, output, read, reset

        given = (products,) if mask is None else (products, mask)
        states, outputs, steps.states, steps.resets = _scan(step, given, (first, *[zeros[0]] * 3))
        output = outputs if layer.return_sequences else outputs[:, -1]
        return [output, *(each[:, -1] for each in states)] if layer.return_state else output

    def squared_norms(self) -> dict[object, tf.Tensor]:
        of_bias = tf.add_n(list(map(square_of_sum, self._biases)))
        of_state = tf.add_n([part.squared_norms() for part in self._recurrent])
        return self._by_weight(self._kernel.squared_norms(), of_state, of_bias)

    def user_squared_norms(self, users: Users) -> dict[object, tf.Tensor]:
        of_bias = tf.add_n([square_of_sum(users.joined_grads(each)) for each in self._biases])
        of_state = tf.add_n([part.user_squared_norms(users) for part in self._recurrent])
        return self._by_weight(self._kernel.user_squared_norms(users), of_state, of_bias)

    def sums(self, factors: tf.Tensor) -> dict[object, Gradient]:
        kernel, bias = self._kernel.sums(factors)
        parts, biases = zip(*(part.sums(factors) for part in self._recurrent), strict=True)
        if len(self._biases) > 1:
            bias = tf.stack([bias, biases[0]])
        return self._by_weight(kernel, tf.concat(parts, 1), bias)

    def _by_weight(self, *values: tf.Tensor) -> dict[object, tf.Tensor]:
        cell = self._cell
        weights = [cell.kernel, cell.recurrent_kernel, *([cell.bias] if cell.use_bias else [])]
        return {variable_of(w).ref(): value for w, value in zip(weights, values, strict=False)}


def _advance(
    cell: Any,
    product: tf.Tensor,
    states: list[tf.Tensor],
    read: tf.Tensor,
    recurrent: tf.Tensor,
    bias: list[tf.Tensor],
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """The next states, and a GRU's reset gate. For another cell, that is any tensor."""
    if isinstance(cell, _LSTM):
        enter, forget, candidate, leave = tf.split(product + read @ recurrent, 4, 1)
        gate = cell.recurrent_activation
        carry = gate(forget) * states[1] + gate(enter) * cell.activation(candidate)
        return [gate(leave) * cell.activation(carry), carry], read
    if not isinstance(cell, _GRU):
        return [cell.activation(product + read @ recurrent)], read
    sizes = [2 * cell.units, cell.units]
    gates, candidate = tf.split(product, sizes, 1)
    if cell.reset_after:
        of_gates, of_candidate = tf.split(sum(bias, read @ recurrent), sizes, 1)
        update, reset = map(cell.recurrent_activation, tf.split(gates + of_gates, 2, 1))
        candidate += reset * of_candidate
    else:
        to_gates, to_candidate = tf.split(recurrent, sizes, 1)
        update, reset = map(cell.recurrent_activation, tf.split(gates + read @ to_gates, 2, 1))
        candidate += (reset * read) @ to_candidate
    return [update * states[0] + (1 - update) * cell.activation(candidate)], reset


def _scan(step: Callable, given: tuple[tf.Tensor, ...], first: tuple) -> tuple:
    """`tf.scan` over the second axis."""
    count = given[0].shape[1]
    if count is None or count > _MOST_UNROLLED:
        found = tf.scan(step, tuple(map(_steps_first, given)), first)
        return tf.nest.map_structure(_steps_first, found)
    results = [first]
    for now in zip(*(tf.unstack(each, axis=1) for each in given), strict=True):
        results.append(step(results[-1], now))
    return tf.nest.map_structure(lambda *each: tf.stack(each, 1), *results[1:])


def _steps_first(tensor: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tensor, (1, 0, *range(2, tensor.shape.rank)))
