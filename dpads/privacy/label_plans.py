"""Plans for label DP. One plan gives the noisy labels and their accounting, so they agree."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dpads.errors import InputError
from dpads.privacy.accounting.events import KaryRandomizedResponse, OutsideNoise, RandomizedResponse
from dpads.privacy.randomness import Key

_LABELS_AT_A_TIME = 1 << 20
_MOST_LEVELS = 64
_LEAST_SIGNAL = 1e-3


@dataclass(frozen=True)
class LabelPlan:
    """Randomized response on one binary label.

    A NaN label marks a row that must not be learned from, but whose place cannot be revealed. It
    is answered by a fair coin, which lies between the answers to 0 and to 1, so the guarantee
    covers the marking too. `masked_rate` is the public share of such rows.
    """

    event: RandomizedResponse
    masked_rate: float = 0.0

    def agreement(self, answers: np.ndarray) -> float:
        """The chance that a noisy label equals the true one."""
        return (1 - self.masked_rate) * self.event.keep_probability + self.masked_rate / 2

    def randomize(self, key: Key, labels: np.ndarray) -> np.ndarray:
        return _in_parts(key, labels, self._answer)

    def _answer(self, key: Key, labels: np.ndarray) -> np.ndarray:
        masked = np.isnan(labels)
        if not np.isin(labels[~masked], (0, 1)).all():
            raise InputError("Randomized response needs labels of 0 and 1.")
        # Comparing with <= rounds the chance of a flip up, never down to zero.
        flip_probability = np.where(masked, 0.5, 1 - self.event.keep_probability)
        return (labels == 1) ^ (key.uniform(labels.size) <= flip_probability)


@dataclass(frozen=True)
class GridLabelPlan:
    """k-ary randomized response on labels of any type, each between 0 and its bound.

    A label is rounded at random, without bias, to one of its evenly spaced levels. One more answer
    says that it is missing. The answers are shares of the bounds, and NaN for "missing".
    """

    event: KaryRandomizedResponse
    bounds: tuple[float, ...]

    @classmethod
    def of(
        cls, epsilon: float, rows_a_unit: int, bounds: list[float], are_whole: list[bool]
    ) -> "GridLabelPlan":
        """Gives each label the number of levels at which its unbiased estimate varies least."""
        labels = rows_a_unit * len(bounds)
        pairs = zip(bounds, are_whole, strict=True)
        levels = [_best_levels(epsilon / labels, b + 1 if whole else None) for b, whole in pairs]
        event = KaryRandomizedResponse(epsilon, labels, tuple(count + 1 for count in levels))
        return cls(event, tuple(bounds))

    def agreement(self, answers: np.ndarray) -> np.ndarray:
        """By label, the a for which a known answer's mean is 1 - a + (2 a - 1) times the share.

        It takes labels to be missing at random, at the rate that the answers show.
        """
        counts = np.array(self.event.answers)
        known = np.isfinite(answers).reshape(len(answers), -1).mean(0)
        by_chance = self.event.random_probabilities * (counts - 1) / counts
        return (1 + np.maximum(1 - by_chance / np.maximum(known, 1e-9), _LEAST_SIGNAL)) / 2

    def randomize(self, key: Key, labels: np.ndarray) -> np.ndarray:
        return _in_parts(key, labels, self._answer)

    def _answer(self, key: Key, labels: np.ndarray) -> np.ndarray:
        shares = np.clip(labels.reshape(len(labels), -1) / np.array(self.bounds), 0, 1)
        rounding, coins, picks = key.uniform(3 * shares.size).reshape(3, *shares.shape)
        missing = np.array(self.event.answers) - 1  # The last answer; the others are the levels.
        levels = np.minimum(np.floor(shares * (missing - 1) + rounding), missing - 1)
        truth = np.where(np.isnan(shares), missing, levels)
        # Comparing with <= rounds the chance of a random answer up, never down to zero.
        is_random = coins <= self.event.random_probabilities
        answers = np.where(is_random, np.floor(picks * (missing + 1)), truth)
        return np.where(answers == missing, np.nan, answers / (missing - 1)).reshape(labels.shape)


@dataclass(frozen=True)
class OutsideLabelPlan:
    """Labels that were randomized before they were read, each with its chance of a flip."""

    event: OutsideNoise
    flip_chances: tuple[float, ...]

    def agreement(self, answers: np.ndarray) -> np.ndarray:
        return 1 - np.array(self.flip_chances)

    def randomize(self, key: Key, labels: np.ndarray) -> np.ndarray:
        return labels


AnyLabelPlan = LabelPlan | GridLabelPlan | OutsideLabelPlan


def _in_parts(
    key: Key, labels: np.ndarray, answer: Callable[[Key, np.ndarray], np.ndarray]
) -> np.ndarray:
    noisy = np.empty(labels.shape, np.float32)
    for start in range(0, len(labels), _LABELS_AT_A_TIME):
        part = slice(start, start + _LABELS_AT_A_TIME)
        noisy[part] = answer(key.derive("labels", start), labels[part])
    return noisy


def _best_levels(epsilon: float, possible_values: float | None) -> int:
    """The number of levels with the least variance, for a label that is spread evenly.

    With a level for each whole value, nothing is rounded.
    """
    levels = np.arange(2, min(possible_values or _MOST_LEVELS, _MOST_LEVELS) + 1)
    signal = -np.expm1(-epsilon) / (1 + (levels - 1) * np.exp(-epsilon))
    rounding = np.where(levels == possible_values, 0, 1 / (6 * (levels - 1) ** 2))
    of_levels = (levels + 1) / (12 * (levels - 1))
    square = (signal * (1 / 12 + rounding) + (1 - signal) * of_levels) / signal**2
    return int(levels[np.argmin(square)])
