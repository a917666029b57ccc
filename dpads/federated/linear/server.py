"""The server's step for a linear model. It sees only the noisy means, and the public plan."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from dpads.federated.aggregation.mechanism import Tensors
from dpads.federated.linear.cells import INTERCEPT, Cells
from dpads.federated.linear.intercept import last_shift, start_from
from dpads.federated.linear.level import cap_from, level_from, scarcity_of, shift_from
from dpads.federated.linear.messages import (
    CLASS_ROWS,
    TOTALS_ROWS,
    Multipliers,
    Phases,
    Totals,
    table_shape,
)
from dpads.privacy.round_plan import RoundPlan

_GAIN_KNEE = 5.0  # In deviations of the noise. A cell with more curvature gets a lower gain.
_LEAST_COUNT = 2.0  # In deviations of its noise. A cell with a lower count gets no weight.
_CLEAR_EXCESS = 4.0  # Likewise, of one round's count over the mean count.
_DISPERSION = 0.3  # The variance of a cell's gradient by chance, over its curvature.
_RATE = 0.8
_STEPS_AT_FULL_RATE = 24  # A longer run takes shorter steps.
_MOMENTUM = 0.8
_LONGEST_STEP = 0.25


def _noise_of_sums(plan: RoundPlan, labels: int) -> list[float]:
    """The deviation in the sum of the first round's mean, of the first two rounds', and so on."""
    if plan.strategy is None:
        return [0.0] * plan.rounds
    unit = plan.noise_multiplier * plan.clip_norm * math.sqrt(labels) / plan.clients_per_round
    return (unit * np.sqrt(plan.strategy.prefix_variances(plan.rounds))).tolist()


@dataclass(frozen=True)
class _Noise:
    """The deviations of the noise in the server's means, for one label.

    Attributes:
        of_round: in one round's mean.
        of_counting: of independent noise that would add up to as much while counting.
        of_run: in the mean of all rounds that take a step, as far as it does not cancel.
        of_all: in the mean of all rounds.
        devices: how many different ones those rounds can reach.
    """

    of_round: float
    of_counting: float
    of_run: float
    of_all: float
    devices: int

    @classmethod
    def of(cls, plan: RoundPlan, phases: Phases, of_sums: list[float]) -> Self:
        steps = max(phases.descending, 1)
        devices = min(plan.participation.population, steps * plan.clients_per_round)
        of_counting = of_sums[phases.counting - 1] / math.sqrt(phases.counting)
        # Correlated noise cancels only over the rounds that together make one full step.
        together = math.ceil(steps / _STEPS_AT_FULL_RATE)
        of_run = of_sums[together - 1] / math.sqrt(together * steps)
        return cls(of_sums[0], of_counting, of_run, of_sums[-1] / plan.rounds, devices)

    def of_sum(self, rounds: int) -> float:
        return self.of_counting * math.sqrt(rounds)

    @property
    def with_chance(self) -> float:
        """`of_run`, with what chance adds to a rare cell's gradient. It is never 0."""
        return math.hypot(self.of_run, _DISPERSION / self.devices)


class LinearNewton:
    """The server's optimizer. For each cell, from the noisy means with the gains taken out:

        curvature = count r (1 - r), where r is the label's rate
        gain      = 1 / √(1 + curvature / (gain_knee noise))
        ridge     = (dispersion / devices + (noise / gain)² / curvature) / scale²
        step      = -rate (gradient + ridge weight) / ((curvature + ridge) (overlap + 1))

    So frequent cells leave the devices' length to rare ones, and a weight that would be mostly
    noise stays near its start. `overlap` is how many cells of a row are free to move. The steps
    have Nesterov's momentum, and the result is the mean of the second half of them.

    With few devices, noise in the intercept costs more than the weights gain. So a share of the
    rounds, the `scarcity`, goes to the intercept (`level`), and the scales fall by the same share.
    """

    def __init__(self, cells: Cells, plan: RoundPlan) -> None:
        self._shape = table_shape(cells)
        of_sums = _noise_of_sums(plan, labels=self._shape[-1])
        self._scarcity = scarcity_of(of_sums[-1] / plan.rounds)
        self.phases = phases = Phases.of(plan.rounds, self._scarcity)
        self._noise = _Noise.of(plan, phases, of_sums)
        self._scales = (1 - self._scarcity) * cells.scales[:, None]
        self._intercept = (np.arange(cells.scales.size) == INTERCEPT)[:, None].astype(np.float32)
        self._starts_even = cells.starts_even
        self._last_step = phases.first_step + phases.descending - 1
        self._first_averaged = phases.first_step + phases.descending // 2
        self._rate = _RATE * min(_STEPS_AT_FULL_RATE / max(phases.descending, 1), 1)

        # The counts are a mean over the rounds. The first count for less, as the gains still move.
        progress = np.arange(1, plan.rounds + 1) / phases.counting
        multipliers = Multipliers.counting().counts, Multipliers.descending().counts
        precisions = np.where(progress <= 1, *multipliers) ** 2
        trusts = precisions * np.minimum(progress, 1) ** 2
        trusts[phases.counting : phases.first_step] = 0
        errors = np.sqrt(np.cumsum(trusts**2 / precisions)) / trusts.cumsum()
        self._count_blends = (trusts / trusts.cumsum()).astype(np.float32)
        self._least_counts = (_LEAST_COUNT * self._noise.of_counting * errors).astype(np.float32)

    def get_hparams(self, state: Tensors) -> dict[str, float]:
        return {"learning_rate": self._rate, "momentum": _MOMENTUM}

    def initialize(self, specs: Any) -> Tensors:
        """The entries after the cap are those of `Start` and `Level`."""
        labels = self._shape[-1]
        by_cell = tf.zeros((self._scales.size, labels))
        return OrderedDict(
            round=0,
            counts=by_cell,
            velocity=by_cell,
            mean_weights=by_cell,
            totals=tf.zeros((CLASS_ROWS.size, len(Totals._fields), labels)),
            cap=1.0,
            intercept=tf.zeros(labels),
            doubt=tf.zeros(labels),
            predicted=tf.zeros(labels),
            curvature=tf.zeros(labels),
            classes=tf.zeros((CLASS_ROWS.size, labels)),
        )

    def next(
        self, state: Tensors, broadcast: tf.Tensor, mean: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """The next state and the next broadcast, from the noisy mean of the devices' tables."""
        weights, gains = tf.unstack(tf.reshape(broadcast, self._shape)[:-TOTALS_ROWS], axis=1)
        mean = tf.reshape(mean, self._shape) * math.sqrt(self._shape[-1])
        gradients, counts = tf.unstack(mean[:-TOTALS_ROWS] / gains[:, None], axis=1)
        totals = tf.reshape(mean[-TOTALS_ROWS:], state["totals"].shape)
        by_phase = [
            lambda: self._count(state, counts, totals),
            lambda: self._size(state, totals),
            lambda: self._level(state, totals),
            lambda: self._descend(state, weights, gains, gradients, counts),
            lambda: self._calibrate(state, weights, totals),
        ]
        after, next_weights = tf.switch_case(self.phases.number(state["round"]), by_phase)
        curvatures = tf.maximum(after["counts"], 0) * after["curvature"]
        next_gains = tf.math.rsqrt(1 + curvatures / (_GAIN_KNEE * self._noise.with_chance))
        caps = tf.fill((TOTALS_ROWS, *self._shape[1:]), after["cap"])
        table = tf.concat([tf.stack([next_weights, next_gains], 1), caps], 0)
        return OrderedDict(after, round=state["round"] + 1), tf.reshape(table, [-1])

    def _count(
        self, state: Tensors, counts: tf.Tensor, totals: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """No weight moves, until the intercept does after the last of these rounds."""
        done = state["round"] + 1
        counts = self._mean_counts(state, counts / Multipliers.counting().counts)
        totals += state["totals"]
        start = start_from(totals, self._noise.of_counting * tf.sqrt(tf.cast(done, tf.float32)))
        intercept = tf.where(done < self.phases.first_step, 0.0, start.intercept)
        totals = tf.where(done < self.phases.counting, totals, 0.0)
        after = OrderedDict(state, counts=counts, totals=totals, **start._asdict())
        return after, self._intercept * intercept

    def _size(self, state: Tensors, totals: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        """The cap stays 1 until the last of these rounds, so that each device counts once."""
        phases = self.phases
        totals += state["totals"]
        is_last = state["round"] + 1 == phases.counting + phases.sizing
        cap = cap_from(totals, self._noise.of_sum(phases.sizing), self._noise.of_all)
        after = OrderedDict(
            state, totals=tf.where(is_last, 0.0, totals), cap=tf.where(is_last, cap, 1.0)
        )
        return after, tf.zeros_like(state["counts"])

    def _level(self, state: Tensors, totals: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        """No weight moves, until the intercept does after the last of these rounds."""
        totals += state["totals"]
        is_last = state["round"] + 1 == self.phases.first_step
        noise = self._noise.of_sum(self.phases.levelling)
        level = level_from(totals[0], noise, state["predicted"], self._starts_even)
        after = OrderedDict(state, totals=tf.where(is_last, 0.0, totals), **level._asdict())
        return after, self._intercept * tf.where(is_last, level.intercept, 0.0)

    def _descend(
        self,
        state: Tensors,
        weights: tf.Tensor,
        gains: tf.Tensor,
        gradients: tf.Tensor,
        counts: tf.Tensor,
    ) -> tuple[Tensors, tf.Tensor]:
        index = state["round"]
        times = Multipliers.descending()
        mean_counts = self._mean_counts(state, counts / times.counts)
        least_count = tf.gather(self._least_counts, index)
        is_real = mean_counts > least_count
        # A count that this round clearly passes would give too long a step.
        least = (counts - _CLEAR_EXCESS * self._noise.of_round / gains) / times.counts
        safe_counts = tf.where(is_real, tf.maximum(mean_counts, least), 0.0)

        start = self._intercept * state["intercept"]
        gradients /= times.gradients
        steps = self._steps(
            weights - start, gains, gradients, safe_counts, least_count, state["curvature"]
        )
        velocity = _MOMENTUM * state["velocity"] + steps
        moved = weights + _MOMENTUM * velocity + steps
        averaged = tf.cast(tf.maximum(index - self._first_averaged + 1, 1), tf.float32)
        mean_weights = state["mean_weights"] + (moved - state["mean_weights"]) / averaged
        after = OrderedDict(state, counts=mean_counts, velocity=velocity, mean_weights=mean_weights)
        result = tf.where(is_real, mean_weights, start)
        return after, tf.where(index < self._last_step, moved, result)

    def _calibrate(
        self, state: Tensors, weights: tf.Tensor, totals: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """No weight moves, until the intercept does after the last of these rounds."""
        totals += state["totals"]
        noise = self._noise.of_sum(self.phases.calibrating)
        if self.phases.levelling:
            shift = shift_from(totals[0], noise, state["doubt"], self._scarcity)
        else:
            shift = last_shift(totals, noise, state["classes"])
        shift = tf.where(state["round"] + 1 < sum(self.phases), 0.0, shift)
        return OrderedDict(state, totals=totals), weights + self._intercept * shift

    def _mean_counts(self, state: Tensors, counts: tf.Tensor) -> tf.Tensor:
        blend = tf.gather(self._count_blends, state["round"])
        return (1 - blend) * state["counts"] + blend * counts

    def _steps(
        self,
        changes: tf.Tensor,
        gains: tf.Tensor,
        gradients: tf.Tensor,
        counts: tf.Tensor,
        least_count: tf.Tensor,
        row_curvature: tf.Tensor,
    ) -> tf.Tensor:
        """The class's formula. `changes` are the weights less their start."""
        noise = self._noise
        curvatures = counts * row_curvature
        variances = _DISPERSION / noise.devices * curvatures + (noise.of_run / gains) ** 2
        # This is 1 / (curvature + ridge), in a form that is 0 for a cell without a count.
        influences = tf.math.divide_no_nan(curvatures, curvatures**2 + variances / self._scales**2)
        freedoms = curvatures * influences
        # Noise can hide even the intercept's count, and no overlap would give too long steps.
        rows = tf.maximum(counts[INTERCEPT], least_count)
        overlap = tf.math.divide_no_nan(tf.reduce_sum(counts * freedoms, 0), rows)
        steps = -self._rate * (influences * gradients + (1 - freedoms) * changes) / (overlap + 1)
        return tf.clip_by_value(steps, -_LONGEST_STEP, _LONGEST_STEP)
