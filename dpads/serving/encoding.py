"""The encoding of `dpads.data.encoding`, in TensorFlow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from dpads.data.column import SLOT_BYTES, Column, ModelInput
from dpads.data.encoding import ID_COUNT
from dpads.data.formats.cells import numeric_markers, token_markers
from dpads.data.schema import Schema
from dpads.serving import tokens

_TEXTS = tf.TensorSpec([None], tf.string)

Part = Column | ModelInput  # A column as it is encoded, or as a model takes it raw.


@dataclass(frozen=True)
class Cells:
    """A request's raw values, by column. A column that is in none of the three is missing.

    Each column has `rows` values, or one that stands for them all.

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
    return Cells(_common_length(vectors), numbers, ids, lists)


def _common_length(vectors: Mapping[Column, tf.Tensor]) -> tf.Tensor:
    """A request fails, with the name of a column, unless each has this length or the length 1."""
    lengths = _lengths(vectors.values())
    rows = tf.reduce_max(lengths) * tf.sign(tf.reduce_min(lengths))
    is_bad = (lengths != rows) & (lengths != 1)
    name = tf.gather([column.name for column in vectors], tf.argmax(is_bad))
    cause = ["The column", name, "must have one value, or one for each of", rows, "rows."]
    with tf.control_dependencies([tf.raw_ops.Assert(condition=~tf.reduce_any(is_bad), data=cause)]):
        return tf.identity(rows)


def _lengths(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    """In a few ops, however many they are. `shape_n` takes tensors of one type."""
    given = list(tensors)
    shapes: dict[int, tf.Tensor] = {}
    for dtype in dict.fromkeys(tensor.dtype for tensor in given):
        own = [place for place, tensor in enumerate(given) if tensor.dtype == dtype]
        shapes |= zip(own, tf.shape_n([given[place] for place in own]), strict=True)
    firsts = np.cumsum([0, *(tensor.shape.rank for tensor in given[:-1])])
    return tf.gather(tf.concat([shapes[place] for place in range(len(given))], 0), firsts)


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
        return self._matrix(cells, self._schema.public), self._matrix(cells, self._schema.sensitive)

    def _matrix(self, cells: Cells, columns: Sequence[Column]) -> tf.Tensor:
        """Columns of one kind are encoded together, end to end."""
        texts = {c: cells.ids[c] for c in columns if c in cells.ids}
        texts |= {c: self._tokens(cells.lists[c], c) for c in columns if c in cells.lists}
        given = {c: cells.numbers[c] for c in columns if c in cells.numbers}
        numbers = {c: own for c, own in given.items() if c.kind == "numeric"}
        others: dict[Part, Any] = {c: _finite(own) for c, own in given.items() if c not in numbers}
        widths: dict[Part, int] = {column: column.width for column in columns}
        for raw, column, span in self._schema.raw_inputs:
            if column in columns:
                widths[raw] = span.stop - span.start
            if column in numbers:
                others[raw] = _finite(numbers[column])
            elif column in texts:
                others[raw] = self._raw_slots(texts[column], raw, column)
        slots = [self._ids(_end_to_end(texts.values()))] if texts else []
        slots += [_number_slots(numbers)] if numbers else []
        parts: dict[Any, tf.Tensor] = {**texts, **numbers, **others}
        return _laid_out([*slots, *others.values()], parts, widths, cells.rows)

    def _tokens(self, lists: tf.RaggedTensor, column: Column) -> tf.Tensor:
        items = tokens.split(lists, column.separator, self._schema.token_rules)
        return items.to_tensor("", shape=(None, column.max_tokens))

    def _raw_slots(self, texts: tf.Tensor, given: ModelInput, column: Column) -> tf.Tensor:
        known = tf.where(self._ids(_flat(texts)) != 0, _flat(texts), "")
        slots = _value_slots(known, given, self._schema.token_rules)
        return tf.reshape(slots, (-1, column.width * given.slots))

    def _hashed(self, texts: tf.Tensor) -> tf.Tensor:
        rules = self._schema.token_rules
        distinct, places = tf.unique(texts)
        found = tokens.as_tokens(distinct, rules, token_markers(self._schema.markers, rules))
        ids = tf.cast(tf.strings.to_hash_bucket_fast(found, ID_COUNT) + 1, tf.float32)
        return tf.gather(tf.where(tf.strings.length(found) > 0, ids, 0.0), places)


def _laid_out(
    slots: Sequence[tf.Tensor],
    parts: Mapping[Part, tf.Tensor],
    widths: Mapping[Part, int],
    rows: tf.Tensor,
) -> tf.Tensor:
    """A matrix with the parts of `widths`, from the slots of `parts` end to end.

    A part of the length 1 is repeated, and one that is absent reads a last zero.
    """
    zero = tf.zeros(1)
    lengths = _lengths([*parts.values(), zero])
    own_widths = [*map(widths.get, parts), 1]
    starts = tf.cumsum(lengths * own_widths, exclusive=True)
    strides = tf.cast(lengths > 1, tf.int32) * own_widths
    numbers = {part: number for number, part in enumerate(parts)}
    pairs = [
        (numbers[part], place) if part in parts else (len(parts), 0)
        for part, width in widths.items()
        for place in range(width)
    ]
    sources, within = np.array(pairs, np.int32).reshape(-1, 2).T[..., None]
    places = tf.range(rows) * tf.gather(strides, sources) + (tf.gather(starts, sources) + within)
    # A linear model transposes them again, and TensorFlow then leaves out both.
    return tf.transpose(tf.gather(_end_to_end([*slots, zero]), places), (1, 0))


def _value_slots(texts: tf.Tensor, given: ModelInput, rules: int) -> tf.Tensor:
    """As `dpads.data.raw.value_slots` gives them."""
    if given.form == "integer":
        digits = tokens.as_tokens(texts, rules)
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


def _number_slots(by_column: Mapping[Column, tf.Tensor]) -> tf.Tensor:
    numbers = _end_to_end(by_column.values())
    sizes = tf.abs(tf.cast(numbers, tf.float64))
    if any(column.scale != 1 for column in by_column):
        scales = np.array([column.scale for column in by_column], float)
        sizes /= tf.repeat(scales, _lengths(by_column.values()))
    size = tf.cast(1 + tf.math.log1p(sizes), tf.float32)
    return tf.where(tf.math.is_finite(numbers), tf.where(numbers < 0, -size, size), 0.0)


def _finite(numbers: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(numbers), numbers, 0.0)


def _end_to_end(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    return tf.concat(list(map(_flat, tensors)), 0)


def _flat(tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
