"""A plan's mechanism as TensorFlow functions: clip each device, sum, add noise, divide.

    mean = (Σ update · min(1, clip_norm / ‖update‖) + multiplier · clip_norm · noise) / cohort

The cohort is the planned one (McMahan et al., Learning Differentially Private Recurrent Language
Models, 2018). With adaptive clipping (Andrew et al., 2021), `below` is the noisy share of updates
no longer than the estimate, and estimate ← estimate · exp(-rate (below - quantile)).
"""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg

from dpads.federated.aggregation.noise import noise_source
from dpads.privacy.accounting.zcdp import Independent
from dpads.privacy.round_plan import SECURE_SUM_SIGMAS, RoundPlan

Tensors = OrderedDict[str, Any]
_FACTOR_BITS = 6  # A Hadamard transform is a product of small ones, which run as matrix products.


class SparseUpdates(NamedTuple):
    """Updates that are mostly zero, each as some rows of a table whose flat form is the update.

    No device may have a row twice.

    Attributes:
        devices: their number.
        owners, rows: for each row of `values`, its device and its place in the table.
    """

    devices: tf.Tensor
    owners: tf.Tensor
    rows: tf.Tensor
    values: tf.Tensor

    def joined(self, other: "SparseUpdates") -> "SparseUpdates":
        """With other rows of the same devices."""
        pairs = zip(self[1:], other[1:], strict=True)
        return SparseUpdates(self.devices, *(tf.concat(pair, 0) for pair in pairs))


class Mechanism:
    """The private mean of updates of shape [size]. Devices may see only `state["public"]`."""

    def __init__(self, plan: RoundPlan, size: int) -> None:
        self.plan = plan
        self.size = size
        # One more coordinate serves the count of adaptive clipping, under the same correlation.
        self.noise = noise_source(plan.strategy, size + 1)
        self.secure_sum = SecureSum(plan, size) if plan.secure_sum_bits else None

    def initialize(self, key: tf.Tensor) -> Tensors:
        clip_norm = tf.constant(self.plan.clip_norm, tf.float32)
        public = OrderedDict(round=tf.constant(0), clip_norm=clip_norm, estimate=clip_norm)
        return OrderedDict(public=public, noise=self.noise.initialize(key))

    def no_reports(self) -> Tensors:
        coded = self.secure_sum
        update = tf.zeros(coded.padded, tf.int64) if coded else tf.zeros(self.size)
        zero = tf.zeros(())
        return OrderedDict(update=update, votes=zero, devices=zero, clipped=zero)

    def report(self, public: Tensors, updates: tf.Tensor | SparseUpdates) -> Tensors:
        """The sum of what devices send, for `updates` of shape [devices, size].

        A device whose update is not finite, or is zero, sends zeros and does not vote.
        """
        clip_norm = public["clip_norm"]
        norms = tf.sqrt(_squared_norms(updates))
        finite = tf.math.is_finite(norms)
        counted = tf.cast(finite & (norms > 0), tf.float32)
        factors = counted * tf.where(finite & (norms > clip_norm), clip_norm / norms, 1.0)
        if isinstance(updates, SparseUpdates):
            total = self._sparse_sum(updates, factors)
        else:
            total = self._dense_sum(public, updates, finite, factors)
        return OrderedDict(
            update=total,
            votes=tf.reduce_sum(counted * tf.where(norms <= public["estimate"], 0.5, -0.5)),
            devices=tf.reduce_sum(tf.cast(finite, tf.float32)),
            clipped=tf.reduce_sum(counted * tf.cast(norms > clip_norm, tf.float32)),
        )

    def _dense_sum(
        self, public: Tensors, updates: tf.Tensor, finite: tf.Tensor, factors: tf.Tensor
    ) -> tf.Tensor:
        updates = tf.cond(
            tf.reduce_all(finite), lambda: updates, lambda: tf.where(finite[:, None], updates, 0.0)
        )
        if self.secure_sum:
            scaled = updates * (factors / public["clip_norm"])[:, None]
            return self.secure_sum.encode(scaled, public["round"])
        return tf.matmul(factors[None], updates)[0]

    def _sparse_sum(self, updates: SparseUpdates, factors: tf.Tensor) -> tf.Tensor:
        own = tf.gather(factors, updates.owners)[:, None]
        clipped = tf.math.multiply_no_nan(updates.values, own)
        table_rows = self.size // updates.values.shape[1]
        return tf.reshape(tf.math.unsorted_segment_sum(clipped, updates.rows, table_rows), [-1])

    def release(self, state: Tensors, reports: Tensors) -> tuple[tf.Tensor, Tensors]:
        """The noisy mean update, and the next state."""
        plan = self.plan
        index, clip_norm, estimate = state["public"].values()
        spent = f"All {plan.rounds} rounds of the plan have run; one more would exceed its budget."
        with tf.control_dependencies([tf.debugging.Assert(index < plan.rounds, [spent])]):
            index = tf.identity(index)
            total = tf.identity(reports["update"])
        if self.secure_sum:
            total = self.secure_sum.decode(total, index) * clip_norm
        noise, noise_state = self.noise.next(state["noise"])
        rule = plan.adaptive_clip
        adaptive_rounds = (rule.rounds or plan.rounds) if rule else 0
        adapting = index < adaptive_rounds
        if plan.strategy:
            multipliers = float(plan.noise_while_adapting), float(plan.noise_multiplier)
            multiplier = tf.where(adapting, *multipliers)
            total += noise[:-1] * (multiplier * plan.norm_inflation * clip_norm)

        # Not `==`, which compares identities in the graphs that TFF builds.
        restart = tf.reduce_any(tf.equal(index + 1, tf.constant(plan.restarts, tf.int32)))
        if plan.restarts:
            noise_state = tf.cond(
                restart, lambda: self.noise.restart(noise_state), lambda: noise_state
            )
        if rule:
            below = 0.5 + (reports["votes"] + noise[-1] * plan.count_noise) / plan.clients_per_round
            moved = estimate * tf.exp(-rule.rate * (below - rule.quantile))
            estimate = tf.where(adapting, tf.clip_by_value(moved, 1e-10, 1e10), estimate)
            correlated = not isinstance(plan.strategy, Independent | None)
            clip_norm = tf.where(restart | (not correlated), estimate, clip_norm)
        public = OrderedDict(round=index + 1, clip_norm=clip_norm, estimate=estimate)
        return total / plan.clients_per_round, OrderedDict(public=public, noise=noise_state)

    def metrics(self, state: Tensors, reports: Tensors) -> Tensors:
        """A round's metrics, for the operator only: the counts are exact, so not private."""
        share = tf.math.divide_no_nan(reports["clipped"], reports["devices"])
        metrics = OrderedDict(devices=reports["devices"], clipped_share=share)
        if self.plan.clip_norm != math.inf:
            metrics["clip_norm"] = state["public"]["clip_norm"]
        return metrics


def _squared_norms(updates: tf.Tensor | SparseUpdates) -> tf.Tensor:
    if not isinstance(updates, SparseUpdates):
        return tf.reduce_sum(tf.square(updates), 1)
    # In float64, because a long sum of float32s, term by term, can come out too small.
    squares = tf.reduce_sum(tf.square(tf.cast(updates.values, tf.float64)), 1)
    return tf.cast(
        tf.math.unsorted_segment_sum(squares, updates.owners, updates.devices), tf.float32
    )


def flatten(tensors: Any) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tf.nest.flatten(tensors)], 0)


def unflatten(vector: tf.Tensor, like: Any) -> Any:
    shapes = [tf.TensorShape(item.shape) for item in tf.nest.flatten(like)]
    parts = tf.split(vector, [shape.num_elements() for shape in shapes])
    return tf.nest.pack_sequence_as(like, list(map(tf.reshape, parts, shapes)))


class SecureSum:
    """Secure aggregation's arithmetic, without its cryptography (Kairouz, Liu and Steinke, 2021).

    A vector x of norm at most 1 is sent as clamp(round_at_random(scale H S x), ±bound) mod modulus,
    with H Hadamard's matrix and S random signs. It decodes to at most `plan.norm_inflation`.
    """

    def __init__(self, plan: RoundPlan, size: int) -> None:
        self.size = size
        self.bits = (size - 1).bit_length()
        self.padded = 2**self.bits
        self.bound = plan.secure_sum_bound
        self.modulus = 2 ** (plan.secure_sum_bits or 0)
        self.scale = self.bound * math.sqrt(self.padded) / SECURE_SUM_SIGMAS

    def encode(self, vectors: tf.Tensor, round_index: tf.Tensor) -> tf.Tensor:
        """The modular sum of the devices' integers, each rounded by itself."""
        padded = tf.pad(vectors, [(0, 0), (0, self.padded - self.size)])
        rotated = tf.cast(self._hadamard(padded * self._signs(round_index)), tf.float64)
        # The bound on the norm holds for any rounding, so its coins need be neither secret nor
        # strong. Taking them from the values gives each device its own on every runtime.
        seeds = tf.reduce_sum(tf.cast(tf.bitcast(vectors, tf.int32), tf.int64), 1)

        def coins(seed: tf.Tensor) -> tf.Tensor:
            pair = [seed, tf.cast(round_index, tf.int64)]
            return tf.random.stateless_uniform([self.padded], pair, dtype=tf.float64)

        uniform = tf.map_fn(coins, seeds, fn_output_signature=tf.float64)
        rounded = tf.floor(rotated * self.scale + uniform)
        integers = tf.cast(tf.clip_by_value(rounded, -self.bound, self.bound), tf.int64)
        return tf.reduce_sum(integers % self.modulus, 0) % self.modulus

    def decode(self, total: tf.Tensor, round_index: tf.Tensor) -> tf.Tensor:
        half = self.modulus // 2
        signed = tf.cast((total + half) % self.modulus - half, tf.float64)
        vector = self._hadamard(tf.cast(signed / self.scale, tf.float32)[None])[0]
        return (vector * self._signs(round_index))[: self.size]

    def _signs(self, round_index: tf.Tensor) -> tf.Tensor:
        coins = tf.random.stateless_uniform([self.padded], [round_index, 1])
        return tf.where(coins < 0.5, -1.0, 1.0)

    def _hadamard(self, rows: tf.Tensor) -> tf.Tensor:
        """The normalized Hadamard transform of each row. It is orthogonal, and its own inverse."""
        for done in range(0, self.bits, _FACTOR_BITS):
            width = 2 ** min(_FACTOR_BITS, self.bits - done)
            factor = (linalg.hadamard(width) / math.sqrt(width)).astype(np.float32)
            mixed = tf.matmul(tf.reshape(rows, (-1, width)), factor)
            rows = tf.transpose(tf.reshape(mixed, (-1, self.padded // width, width)), (0, 2, 1))
        return tf.reshape(rows, (-1, self.padded))
