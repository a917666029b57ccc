"""The deep and cross network, with low-rank cross layers.

Wang et al., 2021, "DCN V2: Improved Deep & Cross Network and Practical Lessons for Web-scale
Learning to Rank Systems".
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.errors import require_count
from dpads.models.ads import TwoTowerModel
from dpads.models.tower import Tower, dense_layers, side_by_side

GAIN = 8.0  # See `Tower`.


@keras.utils.register_keras_serializable("dpads")
class DeepCrossNetwork(TwoTowerModel):
    """Cross layers and dense layers side by side, on the embeddings x of all columns.

    A cross layer turns h into h + x * (U V h + b).

    Args:
        buckets: the rows of each categorical column's table; by default it follows the log's size.
        cross_rank: the inner size of U V.
        common_units: the widths of the dense layers.
    """

    def __init__(
        self,
        schema: Schema | dict[str, Any],
        embedding_dim: int = 8,
        buckets: int | None = None,
        cross_layers: int = 2,
        cross_rank: int = 16,
        common_units: Sequence[int] = (32,),
        name: str = "deep_cross_network",
        **kwargs: Any,
    ) -> None:
        super().__init__(schema, embedding_dim, buckets, name=name, **kwargs)
        require_count("cross_layers", cross_layers)
        require_count("cross_rank", cross_rank)
        width = (len(self.schema.public) + len(self.schema.sensitive)) * embedding_dim
        self.downs = [
            keras.layers.Dense(cross_rank, use_bias=False, name=f"cross_{i}_down")
            for i in range(cross_layers)
        ]
        self.ups = [keras.layers.Dense(width, name=f"cross_{i}_up") for i in range(cross_layers)]
        self.common = dense_layers(common_units, "elu", "common")
        self.head = keras.layers.Dense(len(self.schema.labels), name="head")

    def make_tower(self, columns: Sequence[Any], **kwargs: Any) -> Tower:
        return Tower(columns, self.embedding_dim, self.buckets, flatten=False, gain=GAIN, **kwargs)

    def combine(self, public: tf.Tensor, sensitive: tf.Tensor | None) -> tf.Tensor:
        crossed = deep = first = GAIN * side_by_side(public, sensitive, self.sensitive_tower)
        for down, up in zip(self.downs, self.ups, strict=True):
            crossed += first * up(down(crossed))
        for layer in self.common:
            deep = layer(deep)
        return self.head(tf.concat([crossed, deep], 1))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "cross_layers": len(self.ups),
            "cross_rank": self.downs[0].units,
            "common_units": [layer.units for layer in self.common],
        }
