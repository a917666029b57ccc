"""Guo et al., 2017, "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction"."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.models.ads import FactorizationMachine
from dpads.models.tower import dense_layers, side_by_side


@keras.utils.register_keras_serializable("dpads")
class DeepFM(FactorizationMachine):
    """A factorization machine, plus dense layers on the same embeddings.

    Args:
        buckets: the rows of each categorical column's table; by default it follows the log's size.
        common_units: the widths of the dense layers.
    """

    def __init__(
        self,
        schema: Schema | dict[str, Any],
        embedding_dim: int = 8,
        buckets: int | None = None,
        common_units: Sequence[int] = (32,),
        name: str = "deep_fm",
        **kwargs: Any,
    ) -> None:
        super().__init__(schema, embedding_dim, buckets, name=name, **kwargs)
        self.common = dense_layers(common_units, "elu", "common")
        self.head = keras.layers.Dense(len(self.schema.labels), use_bias=False, name="head")

    def combine(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        hidden = side_by_side(public, sensitive, self.sensitive_tower)
        for layer in self.common:
            hidden = layer(hidden)
        return super().combine(public, sensitive) + self.head(hidden)

    def scale_logits(self, slopes: np.ndarray) -> None:
        super().scale_logits(slopes)
        first = [*self.common, self.head][0].kernel  # It must see the embeddings as they were.
        first.assign(first / np.resize(self._coordinate_factors(slopes), first.shape[0])[:, None])
        self.head.kernel.assign(self.head.kernel * slopes)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "common_units": [layer.units for layer in self.common]}
