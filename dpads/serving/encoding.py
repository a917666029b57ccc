"""The encoding of `dpads.data.encoding`, in TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import tensorflow as tf

from dpads.data.column import SLOT_BYTES, Column, ModelInput
from dpads.data.encoding import ID_COUNT
from dpads.data.formats.cells import numeric_markers, token_markers
from dpads.data.schema import Schema
from dpads.serving import tokens

_TEXTS = tf.TensorSpec([None], tf.string)


@dataclass(frozen=True)
class Cells:
    """A request's raw values, by column. A column that is in none of the three is missing.

    Attributes:
        numbers: float32, with NaN for a missing value. A vector column is [rows, size].
        ids: string vectors.
        lists: for each row, the texts that hold its tokens.
    """

    rows: tf.Tensor
    numbers: Mapping[Column, tf.Tensor]
    ids: Mapping[Column, tf.Tensor]
    lists: Mapping[Column, tf.RaggedTensor]


def cells_of_vectors(vectors: Mapping[Column, tf.Tensor], schema: Schema) -> Cells:
    """From a vector for each column, in which a list is one text, as in a CSV file."""
    numbers = {}
    ids = {}
    lists = {}
    for column, vector in vectors.items():
        if column.kind == "numeric":
            numbers[column] = without_markers(vector, schema)
        elif column.kind == "vector":
            numbers[column] = tf.ensure_shape(vector, (None, column.width))
        elif column.kind == "tokens":
            texts = tokens.without_brackets(vector, column, schema.token_rules)
            lists[column] = tf.RaggedTensor.from_uniform_row_length(texts, 1, validate=False)
        else:
            ids[column] = vector
    return Cells(tf.shape(next(iter(vectors.values())))[0], numbers, ids, lists)


def without_markers(numbers: tf.Tensor, schema: Schema) -> tf.Tensor:
    """As float32, with NaN for the schema's `missing` values, compared in the numbers' own type."""
    for marker in numeric_markers(schema.missing):
        numbers = tf.where(numbers == marker, tf.constant(float("nan"), numbers.dtype), numbers)
    return tf.cast(numbers, tf.float32)


class Encoder:
    """Turns `Cells` into a model's public and sensitive matrix."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        # A function of its own, so that the signatures of a model share one copy of the rules.
        self._ids = tf.function(self._hashed, input_signature=[_TEXTS], autograph=False)

    def __call__(self, cells: Cells) -> tuple[tf.Tensor, tf.Tensor]:
        schema = self._schema
        texts = self._texts(cells)
        slots = self._id_slots(texts, cells.rows)
        for column, numbers in cells.numbers.items():
            slots[column] = _number_slots(numbers, column)

        def raw_slots(given: ModelInput, column: Column, span: slice) -> tf.Tensor:
            shape = cells.rows, span.stop - span.start
            if column not in slots:
                return tf.zeros(shape)
            if given.form == "number":
                return tf.where(slots[column] != 0, cells.numbers[column][:, None], 0.0)
            known = tf.reshape(tf.where(slots[column] != 0, texts[column], ""), [-1])
            return tf.reshape(_value_slots(known, given, schema.token_rules), shape)

        def matrix(columns: Sequence[Column]) -> tf.Tensor:
            parts = [slots[c] if c in slots else tf.zeros((cells.rows, c.width)) for c in columns]
            parts += [raw_slots(*raw) for raw in schema.raw_inputs if raw.column in columns]
            return tf.concat([tf.zeros((cells.rows, 0)), *parts], 1)

        return matrix(schema.public), matrix(schema.sensitive)

    def _texts(self, cells: Cells) -> dict[Column, tf.Tensor]:
        """For each column of ids, its [rows, width] strings."""
        texts = {column: vector[:, None] for column, vector in cells.ids.items()}
        for column, lists in cells.lists.items():
            items = tokens.split(lists, column.separator, self._schema.token_rules)
            texts[column] = items.to_tensor("", shape=(None, column.max_tokens))
        return texts

    def _id_slots(self, texts: Mapping[Column, tf.Tensor], rows: tf.Tensor) -> dict:
        if not texts:
            return {}
        widths = [column.width for column in texts]
        ids = self._ids(tf.reshape(tf.concat(list(texts.values()), 1), [-1]))
        parts = tf.split(tf.reshape(ids, (rows, sum(widths))), widths, 1)
        return dict(zip(texts, parts, strict=True))

    def _hashed(self, texts: tf.Tensor) -> tf.Tensor:
        rules = self._schema.token_rules
        distinct, places = tf.unique(texts)
        found = tokens.respelled(tokens.tidied(distinct), rules)
        markers = ["", *token_markers(self._schema.markers, rules)]
        is_missing = tf.reduce_any(found[:, None] == markers, 1)
        ids = tf.strings.to_hash_bucket_fast(found, ID_COUNT) + 1
        return tf.gather(tf.where(is_missing, 0.0, tf.cast(ids, tf.float32)), places)


def _value_slots(texts: tf.Tensor, given: ModelInput, rules: int) -> tf.Tensor:
    """As `dpads.data.raw.value_slots` gives them."""
    if given.form == "integer":
        digits = tokens.respelled(tokens.tidied(texts), rules)
        integers = tf.strings.to_number(tf.where(digits == "", "0", digits), tf.int64)
        return _packed(tf.bitcast(integers, tf.uint8), given.slots)
    texts = tf.strings.strip(texts)
    lengths = tf.cast(tf.minimum(tf.strings.length(texts), given.max_bytes + 1), tf.float32)
    starts = tf.io.decode_raw(texts, tf.uint8, fixed_length=given.max_bytes)
    return tf.concat([lengths[:, None], _packed(starts, given.slots - 1)], 1)


def _packed(octets: tf.Tensor, slots: int) -> tf.Tensor:
    padding = slots * SLOT_BYTES - tf.shape(octets)[1]
    padded = tf.pad(tf.cast(octets, tf.float32), [(0, 0), (0, padding)])
    factors = [256.0**place for place in range(SLOT_BYTES)]
    return tf.reduce_sum(tf.reshape(padded, (-1, slots, SLOT_BYTES)) * factors, 2)


def _number_slots(numbers: tf.Tensor, column: Column) -> tf.Tensor:
    if column.kind == "vector":
        return tf.where(tf.math.is_finite(numbers), numbers, 0.0)
    size = 1 + tf.math.log1p(tf.abs(tf.cast(numbers, tf.float64)) / column.scale)
    signed = tf.cast(tf.where(numbers < 0, -size, size), tf.float32)
    return tf.where(tf.math.is_finite(numbers), signed, 0.0)[:, None]
