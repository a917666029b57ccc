"""The two engines that clip. From the gradient g of each unit, both give

    sum over units of g * clip_norm / max(headroom * |g|, clip_norm).

With a headroom of 1 that is DP-SGD's usual clip. It shortens large residuals more than small ones,
and so makes a model overconfident. With `objectives.headroom`, a row gets the factor that its worse
label would need. The factor then does not depend on the label, so a gradient's mean is zero at the
true probability. A headroom counts as 1 at least, so no term is longer than the clip norm.

The fast engine finds |g| in a single backward pass, without forming g (Goodfellow, 2015, "Efficient
Per-Example Gradient Computations"). The other leaves the work to TF Privacy.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras, rerouted, weights_of
from dpads.compat.tf_privacy import ClippingOptimizer
from dpads.errors import InputError
from dpads.neural.batches import Batch, Losses
from dpads.neural.clipping.coverage import Coverage, depending_on, recording, traced_ops
from dpads.neural.clipping.rules import rule_of
from dpads.neural.clipping.rules.any_layer import Call, layer_gradients, recorded_call
from dpads.neural.clipping.rules.base import ExplicitGradients, Gradient, Norms, Users, WithGains
from dpads.neural.clipping.rules.embedding import EmbeddingRule, ReadRows
from dpads.neural.clipping.rules.ops import Use, common_rule, uses_of
from dpads.neural.clipping.rules.positions import SharedRead

# More than float32 can lose of a user's squared norm, relative to that of aligned gradients.
_ROUNDING = 1e-5


@dataclass(eq=False)
class Engine:
    """Sums the units' gradients, each clipped to `clip_norm` over all of `weights` together.

    Attributes:
        gains: the preconditioner's, by weight. They scale a gradient before it is clipped.
        with_headroom: gives `losses`, and each row's headroom. A unit takes its rows' largest.
    """

    model: keras.Model
    weights: Sequence[tf.Variable]
    losses: Losses
    clip_norm: float | tf.Variable
    gains: Mapping[object, tf.Variable] = field(default_factory=dict)
    with_headroom: Callable[[Batch], tuple[tf.Tensor, tf.Tensor]] | None = None

    def clipped_sum(
        self, batch: Batch, read: Mapping[keras.layers.Layer, ReadRows] | None = None
    ) -> tuple[list[Gradient], tf.Tensor]:
        """The sum for each of `weights`, without noise, and each example's loss.

        A unit whose gradient is not finite counts as zero. Call it in a `tf.function`.

        Args:
            read: for the layers of lazy tables, the rows that the fast engine reads in their place.
                Their sums are indexed by the places of these rows.
        """
        raise NotImplementedError

    def _forward_pass(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor | float]:
        """Each row's loss, and the headroom of its unit."""
        if self.with_headroom is None:
            return self.losses(batch), 1.0
        losses, headroom = self.with_headroom(batch)
        if batch.units is not None:  # One factor must serve for all of a unit's rows.
            headroom = tf.gather(tf.math.segment_max(headroom, batch.units), batch.units)
        return losses, headroom

    def _factors(self, norms: tf.Tensor, headroom: tf.Tensor | float) -> tf.Tensor:
        longest = norms * tf.maximum(headroom, 1.0)
        factors = self.clip_norm / tf.maximum(longest, self.clip_norm)
        return tf.where(tf.math.is_finite(longest), factors, 0.0)


class FastEngine(Engine):
    """Finds each unit's gradient norm and the clipped sum from the rules that `Coverage` picks."""

    def clipped_sum(
        self, batch: Batch, read: Mapping[keras.layers.Layer, ReadRows] | None = None
    ) -> tuple[list[Gradient], tf.Tensor]:
        rules, losses, headroom = self._backward_pass(batch, read or {})
        squares = self._total([rule.squared_norms() for rule in rules], tf.zeros_like(losses))
        if batch.units is not None:
            squares = self._of_units(rules, squares, batch.units)
        factors = self._factors(tf.sqrt(squares), headroom)
        sums = {ref: value for rule in rules for ref, value in rule.sums(factors).items()}
        totals = [sums[w.ref()] if w.ref() in sums else tf.zeros_like(w) for w in self.weights]
        return totals, losses

    def _backward_pass(
        self, batch: Batch, read: Mapping[keras.layers.Layer, ReadRows]
    ) -> tuple[list[Norms], tf.Tensor, tf.Tensor | float]:
        """The rules, from the gradients at the outputs that they record; and `_forward_pass`."""
        cover = Coverage.of(self.model, self.weights, self.losses, batch)
        whole: dict[keras.layers.Layer, list[Call]] = {layer: [] for layer in cover.general}
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(cover.by_ops)
            hooks = {x: partial(recorded_call, x.call, made, tape) for x, made in whole.items()}
            with recording(cover.ruled, tape, read) as calls, rerouted(hooks), traced_ops() as ops:
                losses, headroom = self._forward_pass(batch)
            total = tf.reduce_sum(losses)
        uses = [(weight, uses_of(weight, ops)) for weight in cover.by_ops]
        uses = [(weight, found) for weight, found in uses if found]
        of_batch = depending_on(batch, ops)
        shared = {x: [SharedRead.of(*call, ops, of_batch) for call in calls[x]] for x in calls}
        outputs = (
            [list(map(_recorded, calls[x], shared[x])) for x in calls],
            [[use.output for use in found] for _, found in uses],
            [[call.differentiable for call in made] for made in whole.values()],
        )
        grads = tape.gradient(total, outputs, unconnected_gradients="zero")
        of_layers, of_ops, of_whole = tf.nest.map_structure(tf.convert_to_tensor, grads)
        rows = tf.shape(losses)[0]
        by_row = [
            [
                same.by_row(grad, rows) if same else (given, grad)
                for (given, _), same, grad in zip(calls[x], shared[x], own, strict=True)
            ]
            for x, own in zip(calls, of_layers, strict=True)
        ]
        rules = [
            *map(self._layer_rule, calls, by_row, map(read.get, calls)),
            *(self._op_rule(*use, g, of_batch, rows) for use, g in zip(uses, of_ops, strict=True)),
            *map(self._general_rule, cover.general.items(), whole.values(), of_whole),
        ]
        numbers = {ref: gain for ref, gain in self.gains.items() if not gain.shape.rank}
        return [WithGains(rule, numbers) for rule in rules], losses, headroom

    def _layer_rule(
        self, layer: keras.layers.Layer, calls: list[tuple], read: ReadRows | None
    ) -> Norms:
        """Each call is its input, and the gradient at its output."""
        inputs, grads = map(list, zip(*calls, strict=True))
        gains = self.gains.get(weights_of(layer)[0].ref())
        if gains is not None and gains.shape.rank:  # A table, with a gain for each row.
            return EmbeddingRule(layer, inputs, grads, read.gains if read else gains)
        return rule_of(layer)(layer, inputs, grads)

    def _op_rule(
        self, weight: tf.Variable, uses: list[Use], grads: list, of_batch: set, rows: tf.Tensor
    ) -> Norms:
        rule = common_rule(uses, of_batch)
        if rule is None:
            raise InputError(f"The model reads {weight.name} differently each time it is traced.")
        return rule.rule(weight, uses, grads, rows)

    def _general_rule(self, owned: tuple, calls: list[Call], grads: list) -> Norms:
        layer, weights = owned
        by_call = [
            layer_gradients(layer, weights, *each) for each in zip(calls, grads, strict=True)
        ]
        sums = zip(weights, map(tf.add_n, zip(*by_call, strict=True)), strict=False)
        return ExplicitGradients({weight.ref(): total for weight, total in sums})

    def _total(self, parts: list[dict[object, tf.Tensor]], zeros: tf.Tensor) -> tf.Tensor:
        """The sum of the rules' values for the trained weights."""
        trained = {weight.ref() for weight in self.weights}
        return sum(
            (value for part in parts for ref, value in part.items() if ref in trained), zeros
        )

    def _of_units(self, rules: list[Norms], squares: tf.Tensor, units: tf.Tensor) -> tf.Tensor:
        """For each row, the squared norm of the sum of its unit's gradients, never too small.

        Units of 2 rows go together, then those of 3 or 4, of 5 to 8 and so on. So the padding takes
        less room than the rows, whatever the largest unit.
        """
        _, owners, sizes = tf.unique_with_counts(units)
        starts = tf.cumsum(sizes, exclusive=True)  # A unit's rows are adjacent.

        def add_units(length: tf.Tensor, total: tf.Tensor) -> tuple:
            chosen = tf.where((sizes > length // 2) & (sizes <= length))
            first = tf.gather(starts, chosen)
            size = tf.gather(sizes, chosen)
            places = tf.range(length)
            users = Users(first + places % size, tf.cast(places < size, tf.float32))
            parts = [rule.user_squared_norms(users) for rule in rules]
            found = self._total(parts, tf.zeros_like(chosen[:, 0], tf.float32))
            return 2 * length, tf.tensor_scatter_nd_update(total, chosen, found)

        _, total = tf.while_loop(
            lambda length, _: tf.reduce_any(sizes > length // 2),
            add_units,
            (tf.constant(2), tf.gather(squares, starts)),
            parallel_iterations=1,
        )
        aligned = tf.math.unsorted_segment_sum(tf.sqrt(squares), owners, tf.size(sizes))
        return tf.gather(total + _ROUNDING * aligned**2, owners)


def _recorded(call: tuple[tf.Tensor, tf.Tensor], shared: SharedRead | None) -> Any:
    """Where a call's gradient is taken."""
    return [use.output for use in shared.uses] if shared else call[1]


@dataclass(eq=False)
class TfPrivacyEngine(Engine):
    """Clips with TF Privacy's DP-Keras optimizer, which forms every example's gradient.

    That serves any layer, but takes memory, so a batch goes through in chunks. The optimizer is
    given no noise: it would add some to every chunk. It takes no preconditioner.
    """

    _CHUNK_FLOATS = 2**25
    _CHUNK_UNITS = 64
    _CHUNK_ROWS = 512  # Each unit's backward pass goes over all rows of its chunk.

    def __post_init__(self) -> None:
        self.optimizer = ClippingOptimizer(self.clip_norm)
        size = sum(weight.shape.num_elements() for weight in self.weights)
        self.chunk = max(1, min(self._CHUNK_UNITS, self._CHUNK_FLOATS // size))

    def clipped_sum(self, batch: Batch, read: object = None) -> tuple[list[Gradient], tf.Tensor]:
        given = tf.range(tf.shape(batch.labels)[0]) if batch.units is None else batch.units
        _, units, sizes = tf.unique_with_counts(given)
        batch = batch._replace(units=units)
        count = tf.size(sizes)
        starts = tf.cumsum(sizes, exclusive=True)
        fitting = tf.searchsorted(starts + sizes, starts + self._CHUNK_ROWS, side="right")

        def add_chunk(start: tf.Tensor, careful_until: tf.Tensor, sums: list) -> tuple:
            """One bad unit spoils its whole chunk, which is then redone one unit at a time."""
            most = tf.where(start < careful_until, 1, self.chunk)
            end = start + tf.clip_by_value(fitting[start] - start, 1, most)
            rows = tf.where((units >= start) & (units < end))[:, 0]
            part = self._chunk_sum(batch.map(partial(tf.gather, indices=rows)), start, end - start)
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(grad)) for grad in part])
            sums = [s + tf.where(finite, grad, 0.0) for s, grad in zip(sums, part, strict=True)]
            is_done = finite | tf.equal(end, start + 1)
            return tf.where(is_done, end, start), tf.where(is_done, careful_until, end), sums

        first = 0, 0, [tf.zeros_like(weight) for weight in self.weights]
        *_, sums = tf.while_loop(
            lambda start, *_: start < count, add_chunk, first, parallel_iterations=1
        )
        return sums, self.losses(batch)

    def _chunk_sum(self, chunk: Batch, first: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
        units = chunk.units - first
        with tf.GradientTape() as tape:
            losses, headroom = self._forward_pass(chunk)
            losses = tf.math.unsorted_segment_sum(losses, units, count)
        factors = None
        if self.with_headroom:
            by_unit = tf.math.unsorted_segment_max(headroom, units, count)
            factors = partial(self._factors, headroom=by_unit)
        means = self.optimizer.mean_gradients(losses, tape, self.weights, factors)
        return [
            tf.ensure_shape(mean * tf.cast(count, tf.float32), w.shape)
            for mean, w in zip(means, self.weights, strict=True)
        ]
