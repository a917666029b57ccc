"""Reads serialized `tf.Example`s in TensorFlow, as `dpads.data.formats.tfrecord` reads them.

`tf.io.parse_example` needs each key's exact spelling and its one type, and takes a key that is
spelled otherwise for a missing value. So the records are taken apart here, a message at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from dpads.data.column import Column
from dpads.data.formats.token_rules import IN_BRACKETS
from dpads.data.schema import Schema, name_key
from dpads.serving import tokens, unicode
from dpads.serving.encoding import Cells, without_markers

_FLOAT32_DIGITS = 9
_LARGEST_FLOAT_ID = 2**24
# Such as [boots]: a list as Spark prints it, or else one item that has brackets of its own.
_WORDS_IN_BRACKETS = r"""\s*\[[^,'"]*\pL[^,'"]*\]\s*"""

_matches = tf.strings.regex_full_match


class _Features(NamedTuple):
    """Serialized `Feature`s, each with the name of its column."""

    serialized: tf.Tensor
    names: tf.Tensor

    def refuse(self, is_bad: tf.RaggedTensor, cause: str) -> None:
        """`is_bad` has a flag for each value of each feature."""
        _refuse(is_bad.values, tf.gather(self.names, is_bad.value_rowids()), cause)


def cells_of_examples(examples: tf.Tensor, columns: Sequence[Column], schema: Schema) -> Cells:
    """A request fails, with a message that names the column, if a record may be misread."""
    serialized, column_numbers, entry_of_cell = _distinct_entries(examples, columns)

    def features_of(group: Sequence[Column]) -> tuple[_Features, list[tf.Tensor]]:
        """Their distinct features after an empty one, and by column each row's place there."""
        numbers = [columns.index(column) for column in group]
        is_own = tf.gather([False, *(column in group for column in columns)], column_numbers + 1)
        own = tf.where(is_own)
        names = tf.gather([column.name for column in columns], tf.gather_nd(column_numbers, own))
        features = _Features(_after("", tf.gather_nd(serialized, own)), _after("", names))
        place_of_entry = _after(0, tf.cumsum(tf.cast(is_own, tf.int32)))
        places = tf.gather(place_of_entry, tf.gather(entry_of_cell, numbers) + 1)
        return features, tf.unstack(places, len(group))

    def by_column(group: Sequence[Column], convert: Callable) -> dict[Column, Any]:
        if not group:
            return {}
        features, places = features_of(group)
        values = convert(features, schema)
        return {c: tf.gather(values, own) for c, own in zip(group, places, strict=True)}

    lists: dict[Column, tf.RaggedTensor] = {}
    numbers = by_column([c for c in columns if c.kind == "numeric"], _numbers)
    for column in columns:
        if column.kind == "tokens":
            lists |= by_column([column], partial(_lists, column=column))
        elif column.kind == "vector":
            numbers |= by_column([column], partial(_vectors, column=column))
    return Cells(
        rows=tf.size(examples),
        numbers=numbers,
        ids=by_column([c for c in columns if c.kind in ("categorical", "user")], _ids),
        lists=lists,
    )


def _distinct_entries(
    examples: tf.Tensor, columns: Sequence[Column]
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The distinct pairs of a key and a feature, so that one that recurs is parsed once.

    Returns:
        Their serialized features; the place of each one's column, or -1; and by column and row the
        place of the entry, or -1.
    """
    rows = tf.size(examples)
    # Records that were joined have several maps. Read as a list of bytes, none of them is lost.
    maps = _repeated(examples, "BytesList", "value")
    merged = tf.strings.unsorted_segment_join(maps.values, maps.value_rowids(), rows)
    entries = _repeated(merged, "Features", "feature")
    row_numbers = tf.cast(entries.value_rowids(), tf.int32)
    distinct, places = tf.unique(entries.values)
    keys, features = _fields(distinct, "Features.FeatureEntry", ["key", "value"])
    spellings, spelling_numbers = tf.unique(keys)
    column_numbers = tf.gather(_column_numbers(spellings, columns), spelling_numbers)
    _refuse_table_names(
        spellings, entries.with_values(tf.gather(spelling_numbers, places)), columns
    )

    # An entry of no column gets a negative cell, which a segment's maximum leaves out.
    cells = tf.gather(column_numbers, places) * rows + row_numbers
    # Of two entries for one key the last counts, as protobuf has it.
    last = tf.math.unsorted_segment_max(tf.range(tf.size(places)), cells, len(columns) * rows)
    entry_of_cell = tf.gather(_after(-1, places), tf.maximum(last, -1) + 1)
    return features, column_numbers, tf.reshape(entry_of_cell, (len(columns), rows))


def _column_numbers(keys: tf.Tensor, columns: Sequence[Column]) -> tf.Tensor:
    """The place among `columns` of the one that each key names, and -1 if it names none."""
    is_named = unicode.name_keys(keys)[:, None] == [name_key(column.name) for column in columns]
    is_named |= keys[:, None] == [column.name for column in columns]
    return tf.reduce_max(tf.where(is_named, tf.range(len(columns)), -1), 1)


def _refuse_table_names(
    keys: tf.Tensor, keys_of_rows: tf.RaggedTensor, columns: Sequence[Column]
) -> None:
    """A file whose keys are all table.column is read by column. One record cannot show that."""
    bare = tf.strings.regex_replace(keys, r"(?s)^[^.]*\.", "", replace_global=False)
    has_bare_key = tf.reduce_any(tf.gather(bare == keys, keys_of_rows), 1)
    is_doubtful = ~tf.gather(has_bare_key, keys_of_rows.value_rowids())
    doubtful, _ = tf.unique(tf.gather_nd(keys_of_rows.values, tf.where(is_doubtful)))
    whole = tf.gather(keys, doubtful)
    names_column = _column_numbers(tf.concat([whole, tf.gather(bare, doubtful)], 0), columns) >= 0
    as_whole, as_bare = tf.split(names_column, 2)
    _refuse(
        as_bare & ~as_whole,
        whole,
        "has the name of a table before that of its column. Send the name of the column alone.",
    )


def _numbers(features: _Features, schema: Schema) -> tf.Tensor:
    texts, integers, floats = _single_values(features)
    written = tf.strings.strip(texts.values)
    is_blank = tf.reduce_any(written[:, None] == ["", *schema.missing], 1)
    fraction = "" if schema.decimal == "," else r"(\.[0-9]*)?"
    is_plain = _matches(written, rf"[+-]?[0-9]+{fraction}(e[+-]?[0-9]+)?")
    features.refuse(
        texts.with_values(~is_blank & ~is_plain),
        "holds text that is no plain number. Send it in a float_list.",
    )
    parsed = tf.strings.to_number(tf.where(is_plain, written, "nan"), tf.float64)
    values = _merged(
        texts.with_values(without_markers(parsed, schema)),
        integers.with_values(without_markers(tf.cast(integers.values, tf.float64), schema)),
        floats.with_values(without_markers(floats.values, schema)),
    )
    return values.to_tensor(math.nan, shape=(None, 1))[:, 0]


def _vectors(features: _Features, schema: Schema, column: Column) -> tf.Tensor:
    texts, integers, floats = _values(features.serialized)
    is_text = texts.with_values(texts.values != "")
    features.refuse(is_text, "holds text, and is a vector. Send its numbers in a float_list.")
    values = _merged(integers.with_values(tf.cast(integers.values, tf.float32)), floats)
    counts = values.row_lengths()
    is_odd = (counts != 0) & (counts != column.width)
    _refuse(is_odd, features.names, f"does not hold the {column.width} numbers of its vector.")
    return values.to_tensor(0.0, shape=(None, column.width))


def _ids(features: _Features, schema: Schema) -> tf.Tensor:
    texts = _as_texts(_single_values(features), features, schema)
    return texts.to_tensor("", shape=(None, 1))[:, 0]


def _lists(features: _Features, schema: Schema, column: Column) -> tf.RaggedTensor:
    """Several values are a list's items. A lone one is text, which may be a list in brackets."""
    lists = _as_texts(_values(features.serialized), features, schema)
    if schema.token_rules == 1:
        return lists
    items = lists.values
    is_alone = tf.gather(lists.row_lengths() == 1, lists.value_rowids())
    is_bracketed = _matches(items, _WORDS_IN_BRACKETS) & _matches(items, IN_BRACKETS)
    features.refuse(
        lists.with_values(is_alone & is_bracketed & (not column.array)),
        "holds one value in brackets, which may be a list or one item. Send the items of a list as "
        "values of their own, and add an empty value after a lone item that has brackets.",
    )
    opened = tokens.without_brackets(tf.where(is_alone, items, ""), column, schema.token_rules)
    return lists.with_values(tf.where(is_alone, opened, items))


def _as_texts(
    values: Sequence[tf.RaggedTensor], features: _Features, schema: Schema
) -> tf.RaggedTensor:
    """Ids of any type, each as a text file could hold it."""
    texts, integers, floats = values
    numbers = floats.values
    is_fraction = tf.abs(numbers - tf.round(numbers)) > 0
    is_inexact = (tf.abs(numbers) > _LARGEST_FLOAT_ID) | (is_fraction & (schema.token_rules == 1))
    features.refuse(
        floats.with_values(is_inexact),
        "holds an id that a float cannot spell. Send it in a bytes_list or an int64_list.",
    )
    return _merged(
        texts,
        integers.with_values(tf.strings.as_string(integers.values)),
        floats.with_values(_shortest(numbers, is_fraction)),
    )


def _shortest(numbers: tf.Tensor, is_fraction: tf.Tensor) -> tf.Tensor:
    """Each float32 in the fewest digits that read back as it; NaN is the empty text."""
    spellings = tf.stack(
        [tf.strings.as_string(numbers, digits, True) for digits in range(_FLOAT32_DIGITS)], 1
    )
    is_exact = tf.strings.to_number(spellings) == numbers[:, None]
    first = tf.reduce_min(tf.where(is_exact, tf.range(_FLOAT32_DIGITS), _FLOAT32_DIGITS - 1), 1)
    fractions = tf.gather(spellings, first, batch_dims=1)
    wholes = tf.where(tf.math.is_nan(numbers), "", tf.strings.as_string(numbers, 0))
    return tf.where(is_fraction, fractions, wholes)


def _single_values(features: _Features) -> list[tf.RaggedTensor]:
    values = _values(features.serialized)
    counts = tf.add_n([each.row_lengths() for each in values])
    _refuse(counts > 1, features.names, "holds several values, and its column is no list.")
    return values


def _values(features: tf.Tensor) -> list[tf.RaggedTensor]:
    """Each serialized `Feature`'s bytes, its integers and its floats. It has one of the three."""
    kinds = ["bytes_list", "int64_list", "float_list"]
    texts, integers, floats = _fields(features, "Feature", kinds)
    return [
        _repeated(texts, "BytesList", "value"),
        _repeated(integers, "Int64List", "value", tf.int64),
        _repeated(floats, "FloatList", "value", tf.float32),
    ]


def _fields(messages: tf.Tensor, message: str, fields: Sequence[str]) -> list[tf.Tensor]:
    """These fields of a vector of messages. An inner message stays as bytes."""
    _, values = _decoded(messages, message, fields, tf.string)
    return [tf.reshape(each, [-1]) for each in values]


def _repeated(
    messages: tf.Tensor, message: str, field: str, dtype: tf.DType = tf.string
) -> tf.RaggedTensor:
    """The same for one field that has any number of values."""
    sizes, (padded,) = _decoded(messages, message, [field], dtype)
    counts = tf.cast(tf.reshape(sizes, [-1]), tf.int64)
    values = tf.gather_nd(padded, tf.where(tf.sequence_mask(counts, tf.shape(padded)[1])))
    return tf.RaggedTensor.from_row_lengths(tf.reshape(values, [-1]), counts, validate=False)


def _decoded(
    messages: tf.Tensor, message: str, fields: Sequence[str], dtype: tf.DType
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """`tf.io.decode_proto`, which by itself refuses a vector of no messages."""
    padded = _after("", messages)
    dtypes = [dtype] * len(fields)
    sizes, values = tf.io.decode_proto(padded, f"tensorflow.{message}", fields, dtypes)
    return sizes[1:], [each[1:] for each in values]


def _merged(*lists: tf.RaggedTensor) -> tf.RaggedTensor:
    """For each row, its values in whichever of these has any."""
    counts = tf.add_n([each.row_lengths() for each in lists])
    starts = tf.cumsum(counts, exclusive=True)
    places = [
        tf.range(tf.size(each.values, tf.int64))
        + tf.gather(starts - each.row_starts(), each.value_rowids())
        for each in lists
    ]
    values = tf.dynamic_stitch([tf.cast(p, tf.int32) for p in places], [x.values for x in lists])
    return tf.RaggedTensor.from_row_lengths(values, counts, validate=False)


def _after(first: object, vector: tf.Tensor) -> tf.Tensor:
    return tf.concat([[first], vector], 0)


def _refuse(is_bad: tf.Tensor, names: tf.Tensor, cause: str) -> None:
    name = tf.gather_nd(names, tf.where(is_bad)[:1])
    tf.raw_ops.Assert(condition=~tf.reduce_any(is_bad), data=["The feature", name, cause])
