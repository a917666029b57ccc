"""Rows on their way into a training step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse

from dpads.data.table import Table
from dpads.models.inputs import input_specs


class Batch(NamedTuple):
    """A model's two inputs and the labels.

    Attributes:
        units: the number of each row's privacy unit, in rising order. Without it, each row is one.
        linear: [rows, labels], the linear parts' logits, if they have been computed beforehand.
        arrived: as in `Table`.
        places: for each lazy table, the `ReadRows.places` of these rows.
    """

    public: tf.Tensor
    sensitive: tf.Tensor
    labels: tf.Tensor
    units: tf.Tensor | None = None
    weights: tf.Tensor | None = None
    linear: tf.Tensor | None = None
    arrived: tf.Tensor | None = None
    places: tuple[tf.Tensor, ...] = ()

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "Batch":
        return tf.nest.map_structure(lambda x: None if x is None else function(x), self)

    def size(self) -> tf.Tensor:
        """The number of rows, as a float."""
        return tf.cast(tf.shape(self.labels)[0], tf.float32)

    def table(self) -> Table:
        own = self.map(lambda tensor: tensor.numpy())
        return Table(
            own.public, own.sensitive, own.labels, weights=own.weights, arrived=own.arrived
        )

    def by_unit(self, vectors: Any) -> Any:
        """The sum for each unit of a dense or sparse array, which has a row for each row."""
        if self.units is None:
            return vectors
        units = self.units.numpy()
        shape = (units.max(initial=-1) + 1, units.size)
        return (
            sparse.csr_array((np.ones(units.size), (units, np.arange(units.size))), shape) @ vectors
        )

    def part(self, index: tf.Tensor, count: int) -> "Batch":
        """One of `count` slices, which together hold each unit once, and whole."""
        if self.units is None:
            return self.map(lambda tensor: tensor[index::count])
        own = tf.equal(self.units % count, index)
        return self.map(lambda tensor: tf.boolean_mask(tensor, own))


Losses = Callable[[Batch], tf.Tensor]


def take_batch(
    table: Table,
    rows: np.ndarray,
    units: np.ndarray | None = None,
    linear: np.ndarray | None = None,
) -> Batch:
    """`units` are those of `rows`, and `linear` has the logits of the whole table."""
    arrays = table.public, table.sensitive, table.require_labels(), None, table.weights, linear
    taken = Batch(*arrays, table.arrived).map(lambda array: array.take(rows, axis=0))
    return taken._replace(units=units).map(tf.constant)


def batch_spec(table: Table, units: bool = False, linear: bool = False) -> Batch:
    public, sensitive = input_specs((table.public.shape[1], table.sensitive.shape[1]))
    labels = table.require_labels()[:1].size
    return Batch(
        public,
        sensitive,
        labels=tf.TensorSpec((None, *table.require_labels().shape[1:])),
        units=tf.TensorSpec([None], tf.int32) if units else None,
        weights=None if table.weights is None else tf.TensorSpec([None]),
        linear=tf.TensorSpec((None, labels)) if linear else None,
        arrived=None if table.delays is None else tf.TensorSpec((None, 3, labels)),
    )
