"""Each row's loss."""

import tensorflow as tf

from dpads.models.logits import logits_of, public_logits_of
from dpads.training.batches import Batch, Losses


def cross_entropy(model: tf.keras.Model) -> Losses:
    def losses(batch: Batch) -> tf.Tensor:
        logits = logits_of(model, batch.public, batch.sensitive, training=True)
        return tf.nn.softplus(logits) - batch.labels * logits

    return losses


def noisy_cross_entropy(
    model: tf.keras.Model, sensitive_width: int, agreement: tf.Tensor, batch: Batch
) -> tf.Tensor:
    """The truncated model's loss on labels that equal the true ones with chance `agreement`.

    It is the likelihood of the noisy label, so it is least at the true probability, and unlike the
    unbiased estimate of the clean loss it is bounded below.
    """
    logits = public_logits_of(model, batch.public, sensitive_width, training=True)
    match = tf.sigmoid(logits * (2 * batch.labels - 1))
    return -tf.math.log(tf.maximum(1 - agreement, 1e-30) + (2 * agreement - 1) * match)
