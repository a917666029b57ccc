"""One loss for every type of label: the cross-entropy of a label's share of its `max`.

A model has a *head* for each label. The sigmoid of its logit is the label's expected share, in the
rows where the label that it is `given` is 1. The loss is least at the true mean, whatever the
label's distribution, and where shares are small it is Poisson regression's:

    loss = log(1 + exp(logit)) - share * logit.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.schema import Schema
from dpads.linear.channel import Errors

_LEAST_CHANCE = 1e-6


class Objective:
    """Logits, labels and predictions have the shape [rows, *schema.label_shape]."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        labels = schema.labels
        self.bounds = np.array([label.bound for label in labels], np.float32)
        self._conditions = [list(map(labels.index, schema.conditions(each))) for each in labels]

    def by_head(self, tensor: tf.Tensor) -> tf.Tensor:
        """The tensor in the shape [rows, heads]."""
        return tf.reshape(tensor, (-1, self.bounds.size))

    def errors(self, arrived: Any = None) -> Errors:
        """By head or, given `Table.arrived`, by row and head."""
        flips = np.array([label.flip_chance for label in self.schema.labels], np.float32)
        if arrived is None:
            return Errors(flips, 1 - flips)
        return Errors(flips, (1 - flips) * arrived[:, 0], arrived[:, 1], arrived[:, 2])

    def posterior(self, logits: tf.Tensor, labels: tf.Tensor, arrived: Any = None) -> tf.Tensor:
        """The labels to train on. Only one that is late or randomized changes: see `Errors`."""
        if not self.schema.inexact_labels:
            return labels
        p = tf.sigmoid(self.by_head(tf.stop_gradient(logits)))
        p = tf.clip_by_value(p, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        shares = self.errors(arrived).posterior(self.by_head(labels) / self.bounds, p)
        return tf.reshape(shares * self.bounds, (-1, *self.schema.label_shape))

    def targets(
        self, labels: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """By row and head, the label's share and how much the row counts. Both are in [0, 1]."""
        shares = self.by_head(labels) / self.bounds
        counts = tf.math.is_finite(shares)
        if any(self._conditions):
            met = [
                tf.equal(shares[:, given[0]], 1) if given else counts[:, head]
                for head, given in enumerate(self._conditions)
            ]
            counts &= tf.stack(met, 1)
        counted = tf.cast(counts, tf.float32)
        return tf.where(counts, shares, 0), counted * (1 if weights is None else weights[:, None])

    def losses(
        self, logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tf.Tensor:
        """One loss for each row, over all heads. It does not depend on the other rows."""
        logits = self.by_head(logits)
        shares, counted = self.targets(labels, weights)
        return tf.reduce_sum(counted * (tf.nn.softplus(logits) - shares * logits), 1)

    def shares(self, logits: tf.Tensor) -> tf.Tensor:
        """By row and head, the expected share: its own, times the chances of its conditions."""
        own = tf.unstack(tf.sigmoid(self.by_head(logits)), axis=1)
        products = [
            functools.reduce(tf.multiply, [own[other] for other in given], own[head])
            for head, given in enumerate(self._conditions)
        ]
        return tf.stack(products, 1)

    def predict(self, logits: tf.Tensor) -> tf.Tensor:
        """Each label's expected value."""
        return tf.reshape(self.shares(logits) * self.bounds, (-1, *self.schema.label_shape))

    def noisy_label_losses(
        self, logits: tf.Tensor, answers: tf.Tensor, agreement: tf.Tensor
    ) -> tf.Tensor:
        """The loss on randomized shares, whose mean is 1 - a + (2 a - 1) times the true share.

        It is least at the true mean. Unlike the unbiased estimate of the clean loss, it is bounded
        below. An answer of NaN adds nothing.
        """
        answers = self.by_head(answers)
        known = tf.math.is_finite(answers)
        mean = 1 - agreement + (2 * agreement - 1) * self.shares(logits)
        answers = tf.where(known, answers, 0)
        mean = tf.clip_by_value(mean, 1e-7, 1 - 1e-7)
        losses = -answers * tf.math.log(mean) - (1 - answers) * tf.math.log1p(-mean)
        return tf.reduce_sum(tf.where(known, losses, 0), 1)


class Binary(Objective):
    """One binary label, which is never missing: the usual case, with smaller graphs.

    Stored checkpoints hold digests of these graphs, so their ops must stay as they are.
    """

    def losses(
        self, logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None = None
    ) -> tf.Tensor:
        losses = tf.nn.softplus(logits) - labels * logits
        return losses if weights is None else losses * weights

    def predict(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def noisy_label_losses(
        self, logits: tf.Tensor, answers: tf.Tensor, agreement: tf.Tensor
    ) -> tf.Tensor:
        match = tf.sigmoid(logits * (2 * answers - 1))
        return -tf.math.log(tf.maximum(1 - agreement, 1e-30) + (2 * agreement - 1) * match)


def headroom(logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
    """For each row of one binary label, the larger of its two possible residuals, over its own.

        headroom = max(p, 1 - p) / |weight (label - p)|

    It is infinite for a row without a residual.
    """
    p = tf.sigmoid(tf.stop_gradient(logits))
    residuals = labels - p if weights is None else weights * (labels - p)
    return tf.maximum(p, 1 - p) / tf.abs(residuals)


def objective_for(schema: Schema) -> Objective:
    return Binary(schema) if schema.is_binary else Objective(schema)
