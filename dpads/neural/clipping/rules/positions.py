"""A table that all rows read at the same ids, as that of a sequence's positions is.

What it gives has no axis for the rows. Where that is added to them, or multiplies them, each row's
gradient can still be found. It is then as if every row had looked the ids up itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dpads.neural.clipping.rules.ops import Broadcast, Use, common_rule, uses_of_tensors


class SharedRead(NamedTuple):
    ids: tf.Tensor
    output: tf.Tensor
    uses: list[Use]

    @classmethod
    def of(
        cls, ids: Any, output: tf.Tensor, ops: Sequence[tf.Operation], of_batch: set[tf.Operation]
    ) -> "SharedRead | None":
        """None for any other call of a layer."""
        if not (tf.is_tensor(ids) and ids.dtype.is_integer and ids.shape.is_fully_defined()):
            return None
        uses = uses_of_tensors([output], ops)
        return cls(ids, output, uses) if common_rule(uses, of_batch) == Broadcast() else None

    def by_row(self, grads: list[tf.Tensor], rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's ids and output gradients, from the gradients at the outputs of `uses`."""
        ids = tf.repeat(self.ids[None], rows, 0)
        flat = Broadcast().by_row(self.uses, grads, rows)
        return tf.ensure_shape(ids, (None, *self.ids.shape)), tf.reshape(
            flat, (-1, *self.output.shape)
        )
