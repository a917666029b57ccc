"""The app selector of Apple's paper: five stages from raw signals to an action."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.apps.signals import CANDIDATE_SIGNALS, CONTEXT_SIGNALS
from dpads.data.column import Column
from dpads.errors import InputError, refuse_keywords, require_count
from dpads.models.tower import KERAS_KEYWORDS, Tower

_CONTEXT_FEATURES = ("hour_sine", "hour_cosine", "weekend", "gap")
_CANDIDATE_FEATURES = (
    *(f"{name}_{form}" for form in ("size", "share") for name in CANDIDATE_SIGNALS[:4]),
    *CANDIDATE_SIGNALS[4:],
)
_FAR_BELOW = -1e9  # A logit that a softmax turns into exactly 0.
_OFFERED_SHARE = 0.25  # Of the leader's probability, from which a candidate is on the list.


class Action(IntEnum):
    LAUNCH = 0
    LIST = 1
    ASK = 2


@keras.utils.register_keras_serializable("dpads")
class AppSelector(keras.Model):
    """From [context, candidates, present] (see `Requests`) to probabilities.

    Column 0 is the probability that no candidate fits, and column 1 + i that of candidate i.
    `decide` turns them into an action.
    """

    def __init__(
        self, units: int = 16, heads: int = 2, name: str = "app_selector", **kwargs: Any
    ) -> None:
        refuse_keywords(type(self).__name__, kwargs, KERAS_KEYWORDS)
        super().__init__(name=name, **kwargs)
        require_count("units", units)
        require_count("heads", heads)
        if units % heads:
            raise InputError(f"{heads} heads cannot share {units} units evenly.")
        self.units = units
        self.heads = heads

        def tower(features: Sequence[str], name: str) -> Tower:
            columns = [Column(feature, "numeric") for feature in features]
            return Tower(columns, units=[units], bin_numbers=False, name=name)

        dense = keras.layers.Dense
        self.context_tower = tower(_CONTEXT_FEATURES, "context_tower")
        self.candidate_tower = tower(_CANDIDATE_FEATURES, "candidate_tower")
        self.attention = dense(3 * units, use_bias=False, name="attention")
        self.mixer = dense(units, "elu", name="mixer")
        self.top = dense(2, name="top")
        # The epistemic uncertainty above which it asks, and the aleatoric above which it lists.
        half = keras.initializers.Constant(0.5)
        self.thresholds = self.add_weight("thresholds", (2,), initializer=half, trainable=False)
        self([tf.zeros((1, *shape)) for shape in input_shapes(1)])

    def call(self, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
        context, candidates, present = inputs
        hidden = self.candidate_tower(_prepare_candidates(candidates, present))
        hidden += tf.expand_dims(self.context_tower(_prepare_context(context)), 1)
        absent = (1 - present) * _FAR_BELOW
        hidden += self.mixer(hidden + self._attend(hidden, absent))
        fit, misfit = tf.unstack(self.top(hidden), axis=-1)
        nothing = tf.reduce_sum(misfit * present, 1) / tf.maximum(tf.reduce_sum(present, 1), 1)
        return tf.nn.softmax(tf.concat([tf.expand_dims(nothing, 1), fit + absent], 1))

    def decide(
        self, context: tf.Tensor, candidates: tf.Tensor, present: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """The `Action`, the leading candidate, the list to offer, and what they rest on."""
        outcomes = self([context, candidates, present])
        epistemic = outcomes[:, 0]
        probabilities = outcomes[:, 1:]
        # Given that some candidate fits: how close the runner-up is to the leader.
        first, second = tf.unstack(
            tf.math.top_k(tf.pad(probabilities, [(0, 0), (0, 1)]), 2).values, axis=1
        )
        aleatoric = second / tf.maximum(first, 1e-30)
        ask = epistemic > self.thresholds[0]
        several = aleatoric > self.thresholds[1]
        least = tf.expand_dims(tf.minimum(second, _OFFERED_SHARE * first), 1)
        return {
            "action": tf.where(
                ask, int(Action.ASK), tf.where(several, int(Action.LIST), int(Action.LAUNCH))
            ),
            "leader": tf.argmax(probabilities, 1, tf.int32),
            "offered": (probabilities >= least) & (present > 0),
            "probabilities": probabilities,
            "epistemic": epistemic,
            "aleatoric": aleatoric,
        }

    def train_only_the_top(self) -> None:
        """Freezes the towers and the attention."""
        for layer in (self.context_tower, self.candidate_tower, self.attention):
            layer.trainable = False

    def get_config(self) -> dict[str, Any]:
        return {"units": self.units, "heads": self.heads, "name": self.name}

    def build_from_config(self, config: Any) -> None:
        """The constructor has built it."""

    def _attend(self, hidden: tf.Tensor, absent: tf.Tensor) -> tf.Tensor:
        """Multi-head attention across the candidates. It knows no order, and skips padding."""
        size = self.units // self.heads
        parts = tf.split(self.attention(hidden), 3 * self.heads, axis=-1)
        heads = []
        skip = tf.expand_dims(absent, 1)
        for query, key, value in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            scores = tf.matmul(query, key, transpose_b=True) / math.sqrt(size) + skip
            heads.append(tf.matmul(tf.nn.softmax(scores), value))
        return tf.concat(heads, -1)


def input_shapes(candidates: int | None) -> list[tuple[int | None, ...]]:
    """The shapes of one request's context, candidates and presence."""
    return [(len(CONTEXT_SIGNALS),), (candidates, len(CANDIDATE_SIGNALS)), (candidates,)]


def _prepare_context(raw: tf.Tensor) -> tf.Tensor:
    hour, weekday, gap = tf.unstack(raw, axis=-1)
    angle = hour * (2 * math.pi / 24)
    features = [tf.sin(angle), tf.cos(angle), tf.cast(weekday >= 5, tf.float32), _recency(gap)]
    return _as_slots(tf.stack(features, -1))


def _prepare_candidates(raw: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
    counts, others = tf.split(raw, [4, 3], axis=-1)
    real = tf.expand_dims(present, -1) > 0
    counts = tf.where(real & (counts > 0), counts, 0.0)
    shares = (counts + 0.5) / (tf.reduce_sum(counts, 1, keepdims=True) + 1)
    idle, is_last, match = tf.unstack(others, axis=-1)
    others = tf.stack([_recency(idle), is_last, 4 * (tf.minimum(match, 1) - 0.7)], -1)
    features = [tf.math.log1p(counts) / 2 - 1, tf.math.log(shares) / 1.5 + 1, others]
    return _as_slots(tf.where(real, tf.concat(features, -1), 0.0))


def _recency(seconds: tf.Tensor) -> tf.Tensor:
    """About 2 for a moment ago, and 0 for a month ago."""
    return 2 - tf.math.log1p(seconds / 600) / 4


def _as_slots(features: tf.Tensor) -> tf.Tensor:
    """Features of about unit size, with 0 for unknown, on the scale of a tower's numbers."""
    return 8 * tf.where(tf.abs(features) < 100, features, 0.0)
