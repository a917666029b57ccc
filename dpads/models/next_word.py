"""Gboard's language model: one LSTM layer with coupled input and forget gates.

Hard et al., 2018, "Federated Learning for Mobile Keyboard Prediction".
"""

from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.column import Column
from dpads.data.text import END, PAD
from dpads.errors import refuse_keywords, require_choice, require_count
from dpads.models.tower import KERAS_KEYWORDS, Tower

# Vocabulary, embedding size and LSTM units. The last three come close to the slides' sizes.
PRESETS = {
    "small": (5_000, 64, 256),
    "2.4m": (10_000, 96, 670),
    "4.4m": (20_000, 96, 670),
    "6.4m": (30_000, 96, 670),
}

State = tuple[tf.Tensor, tf.Tensor]


@keras.utils.register_keras_serializable("dpads")
class NextWordLSTM(keras.Model):
    """From token ids [batch, length] to the logits of each next token."""

    def __init__(
        self,
        vocabulary_size: int = 10_000,
        embedding_dim: int = 96,
        units: int = 670,
        name: str = "next_word_lstm",
        **kwargs: Any,
    ) -> None:
        refuse_keywords(type(self).__name__, kwargs, KERAS_KEYWORDS)
        super().__init__(name=name, **kwargs)
        require_count("vocabulary_size", vocabulary_size, least=END + 2)
        require_count("units", units)
        self.vocabulary_size = vocabulary_size
        self.embedding_dim = embedding_dim
        self.units = units
        token = Column("token", "categorical")
        self.token_tower = Tower(
            [token], embedding_dim, vocabulary_size, initial_scale=0.3, name="token_tower"
        )
        dense = keras.layers.Dense
        self.input_gates = dense(3 * units, name="input_gates")
        self.recurrent_gates = dense(3 * units, use_bias=False, name="recurrent_gates")
        self.projection = dense(embedding_dim, use_bias=False, name="projection")
        self.words = dense(vocabulary_size, name="words")
        self(tf.zeros((1, 1), tf.int32))

    @classmethod
    def preset(cls, name: str, vocabulary_size: int | None = None) -> "NextWordLSTM":
        require_choice("The preset", name, PRESETS)
        words, embedding_dim, units = PRESETS[name]
        return cls(vocabulary_size or words, embedding_dim, units)

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        return self.words(tf.transpose(self._outputs(tokens), (1, 0, 2)))

    def first_state(self, batch: int | tf.Tensor) -> State:
        return tf.zeros((batch, self.units)), tf.zeros((batch, self.embedding_dim))

    def step(self, token: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """The logits after one more token of shape [batch], as a keyboard runs the model."""
        state = self._cell(state, self._gate_inputs(token))
        return self.words(state[1]), state

    def next_tokens(self, sentences: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits and the true token of every position that is not padding."""
        targets = tf.transpose(sentences[:, 1:])
        places = tf.where(tf.not_equal(targets, PAD))
        logits = self.words(tf.gather_nd(self._outputs(sentences[:, :-1]), places))
        return logits, tf.gather_nd(targets, places)

    def get_config(self) -> dict[str, Any]:
        names = ("vocabulary_size", "embedding_dim", "units", "name")
        return {name: getattr(self, name) for name in names}

    def build_from_config(self, config: Any) -> None:
        """The constructor has built it."""

    def _gate_inputs(self, tokens: tf.Tensor) -> tf.Tensor:
        return self.input_gates(self.token_tower(tf.cast(tokens, tf.float32)[:, None]))

    def _outputs(self, tokens: tf.Tensor) -> tf.Tensor:
        """The LSTM's outputs, of shape [length, batch, embedding_dim]."""
        batch = tf.shape(tokens)[0]
        length = tokens.shape[1]
        gates = self._gate_inputs(tf.reshape(tf.transpose(tokens), [-1]))
        gates = tf.reshape(gates, (length or tf.shape(tokens)[1], batch, 3 * self.units))
        state = self.first_state(batch)
        if length is None:
            return tf.scan(self._cell, gates, state)[1]
        outputs = []
        for inputs in tf.unstack(gates):  # Unrolled, which trains faster than a graph loop.
            state = self._cell(state, inputs)
            outputs.append(state[1])
        return tf.stack(outputs)

    def _cell(self, state: State, gate_inputs: tf.Tensor) -> State:
        memory, output = state
        forget, candidate, show = tf.split(gate_inputs + self.recurrent_gates(output), 3, axis=1)
        candidate = tf.tanh(candidate)
        # The input gate is 1 - the forget gate.
        memory = candidate + tf.sigmoid(forget) * (memory - candidate)
        return memory, self.projection(tf.sigmoid(show) * tf.tanh(memory))


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """What `tf.nn.sparse_softmax_cross_entropy_with_logits` gives, in half its time on a CPU."""
    places = tf.stack([tf.range(tf.size(targets)), targets], 1)

    @tf.custom_gradient
    def losses(logits: tf.Tensor) -> tuple[tf.Tensor, Any]:
        largest = tf.reduce_max(logits, 1)
        powers = tf.exp(logits - largest[:, None])
        totals = tf.reduce_sum(powers, 1)

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return tf.tensor_scatter_nd_sub(powers * (upstream / totals)[:, None], places, upstream)

        return tf.math.log(totals) + largest - tf.gather_nd(logits, places), gradient

    return losses(logits)
