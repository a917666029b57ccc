"""What a keyboard does with its model, as graphs that need only TensorFlow Lite's built-in ops.

Each takes the last token and the state before it, so that a keyboard reads a sentence only once.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.text import END, PAD, UNKNOWN, Vocabulary
from dpads.models.next_word import NextWordLSTM, State

PREFIX_BYTES, SUGGESTIONS, COMPLETED_WORDS = 32, 3, 5
_NEVER = -1e30

Outputs = dict[str, tf.Tensor]


class KeyboardSignatures:
    """`LanguageModel`'s `suggest`, `complete` and `rescore` on token ids, and a plain step.

    A `prefix` is UTF-8 bytes, padded with zeros. It is int32, because TensorFlow Lite takes uint8
    for quantized numbers. Where there is no word to give, the token is `PAD`.
    """

    def __init__(self, model: NextWordLSTM, vocabulary: Vocabulary) -> None:
        self._model = model
        spelled = np.array([token.encode() for token in vocabulary.tokens], f"S{PREFIX_BYTES}")
        self._spellings = spelled.view(np.uint8).reshape(-1, PREFIX_BYTES).astype(np.int32)
        self._ids = np.arange(len(vocabulary))

    def traced(self, name: str) -> Any:
        """The method `name` as a concrete function."""
        prefix = tf.TensorSpec([PREFIX_BYTES], tf.int32)
        own = {
            "step": [],
            "suggest": [prefix],
            "complete": [prefix],
            "rescore": [tf.TensorSpec([None, None], tf.int32)],
        }[name]
        state = map(tf.TensorSpec.from_tensor, self._model.first_state(1))
        function = tf.function(getattr(self, name))
        return function.get_concrete_function(tf.TensorSpec([1], tf.int32), *state, *own)

    def step(self, token: tf.Tensor, memory: tf.Tensor, output: tf.Tensor) -> Outputs:
        logits, (memory, output) = self._model.step(token, (memory, output))
        return {"logits": logits, "memory": memory, "output": output}

    def suggest(
        self, token: tf.Tensor, memory: tf.Tensor, output: tf.Tensor, prefix: tf.Tensor
    ) -> Outputs:
        logits, _ = self._model.step(token, (memory, output))
        scores = tf.where(self._begin_with(prefix), tf.nn.log_softmax(logits)[0], _NEVER)
        best, tokens = tf.math.top_k(scores, SUGGESTIONS)
        return {"tokens": tf.where(best > _NEVER, tokens, PAD), "probabilities": tf.exp(best)}

    def complete(
        self, token: tf.Tensor, memory: tf.Tensor, output: tf.Tensor, prefix: tf.Tensor
    ) -> Outputs:
        may_end = (self._ids == END) & tf.equal(prefix[0], 0)
        allowed, state = self._begin_with(prefix) | may_end, (memory, output)
        goes_on, words = tf.constant([True]), []
        for _ in range(COMPLETED_WORDS):
            logits, state = self._model.step(token, state)
            token = tf.argmax(tf.where(allowed, logits, _NEVER), 1, tf.int32)
            goes_on &= token > END
            words.append(tf.where(goes_on, token, PAD))
            allowed = self._ids >= END
        return {"tokens": tf.concat(words, 0)}

    def rescore(
        self, token: tf.Tensor, memory: tf.Tensor, output: tf.Tensor, candidates: tf.Tensor
    ) -> Outputs:
        count, length = tf.unstack(tf.shape(candidates))

        def add_word(place: tf.Tensor, last: tf.Tensor, state: State, totals: tf.Tensor) -> tuple:
            logits, state = self._model.step(last, state)
            words = tf.gather(candidates, place, axis=1)
            scores = tf.gather_nd(tf.nn.log_softmax(logits), tf.stack([tf.range(count), words], 1))
            scores -= tf.where(tf.equal(words, UNKNOWN), math.log(self._ids.size), 0.0)
            return place + 1, words, state, totals + tf.where(tf.equal(words, PAD), 0.0, scores)

        state = tf.tile(memory, [count, 1]), tf.tile(output, [count, 1])
        start = 0, tf.tile(token, [count]), state, tf.zeros([count])
        *_, totals = tf.while_loop(lambda place, *_: place < length, add_word, start)
        return {"log_probabilities": totals}

    def _begin_with(self, prefix: tf.Tensor) -> tf.Tensor:
        """For each token, whether it is a word that begins with `prefix`."""
        is_padding = tf.equal(prefix, 0)
        return tf.reduce_all(tf.equal(self._spellings, prefix) | is_padding, 1) & (self._ids > END)
