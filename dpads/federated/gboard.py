"""Gboard's task: next-word prediction, pre-trained on public text."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.errors import require_positive
from dpads.federated.task import Task, masked_mean
from dpads.models.next_word import NextWordLSTM, cross_entropy
from dpads.privacy.randomness import Key
from dpads.progress import progress_bar

_PRETRAIN_BATCH, _PRETRAIN_RATE = 64, 0.005


class NextWordTask(Task):
    """Examples are rows of `Vocabulary.encode`. The loss is the mean over a batch's tokens."""

    def __init__(self, model: NextWordLSTM) -> None:
        super().__init__(model)

    def batch_loss(self, examples: Any, mask: tf.Tensor) -> tf.Tensor:
        logits, targets, sentences = self.model.next_tokens(examples)
        losses = cross_entropy(logits, targets)
        return masked_mean(losses, tf.gather(mask, sentences))

    def pretrain(
        self,
        sentences: np.ndarray,
        epochs: float = 1.0,
        seed: int | None = None,
        verbose: bool = True,
    ) -> None:
        """Ordinary central training, with no privacy: the sentences must be public."""
        require_positive("The epochs of pre-training", epochs)
        steps = math.ceil(epochs * len(sentences) / _PRETRAIN_BATCH)
        rate = tf.keras.optimizers.schedules.CosineDecay(_PRETRAIN_RATE, steps)
        optimizer, weights = tf.keras.optimizers.legacy.Adam(rate), self.model.trainable_weights

        @tf.function(input_signature=[tf.TensorSpec((None, sentences.shape[1]), tf.int32)])
        def step(batch: tf.Tensor) -> None:
            optimizer.minimize(lambda: self.batch_loss(batch, tf.ones(tf.shape(batch)[0])), weights)

        rng = Key.new(seed).derive("pretrain").generator()
        order = np.concatenate([rng.permutation(len(sentences)) for _ in range(math.ceil(epochs))])
        with progress_bar("pre-train", steps, verbose) as advance:
            for index in range(steps):
                step(sentences[order[index * _PRETRAIN_BATCH :][:_PRETRAIN_BATCH]])
                advance()
