"""The rules of `dpads.data.formats.token_rules` in TensorFlow, on vectors of strings."""

import re
from collections.abc import Callable, Sequence

import tensorflow as tf

from dpads.data.column import Column
from dpads.data.formats.token_rules import (
    ANY_SPACE,
    ARRAY,
    ARRAY_REWRITES,
    HIVE_NULL,
    HIVE_SEPARATOR,
    IN_BRACKETS,
    ITEM,
    RULES,
    Arithmetic,
)
from dpads.serving import unicode

_replace = tf.strings.regex_replace
_ZEROS = "0" * 100  # More than an exponent of two digits can move a point by.
# Those that the reader undoes. JSON writes a character past U+FFFF as two halves.
_ESCAPE = (
    r"""\\(?:["'/\\nrt]|x[0-9a-f]{2}|u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}"""
    r"|u[[:xdigit:]]{4}|U000[0-9a-f]{5})"
)
_UNTIDY = r"\C*[^[:ascii:]]\C*|[[:space:]]\C*|\C*[[:space:]]"
_NO_UTF8 = b"\xff"


def as_tokens(text: tf.Tensor, version: int, markers: Sequence[str] = ()) -> tf.Tensor:
    """A marker becomes the empty token. Nearly every cell stays as it is, which one match tells."""

    def changed(cells: tf.Tensor) -> tf.Tensor:
        found = respelled(tidied(cells), version)
        return tf.where(tf.reduce_any(found[:, None] == ["", *markers], 1), "", found)

    unusual = [RULES[version].cells, _UNTIDY, *map(re.escape, markers)]
    return _where_matching(text, "|".join(unusual), changed)


def tidied(text: tf.Tensor) -> tf.Tensor:
    """In Unicode NFC, with plain spaces and none at the ends."""

    def normalized(found: tf.Tensor) -> tf.Tensor:
        return _replace(unicode.composed(found), ANY_SPACE, " ")

    return tf.strings.strip(_where_matching(text, r"(?s).*[^[:ascii:]].*", normalized))


def without_brackets(text: tf.Tensor, column: Column, version: int) -> tf.Tensor:
    """A cell that is a list in brackets loses them, its quotes and its escapes."""

    def unquoted(lists: tf.Tensor) -> tf.Tensor:
        return _where_matching(_replace(lists, *ITEM), r"(?s).*\\.*", _unescaped)

    def array_items(arrays: tf.Tensor) -> tf.Tensor:
        for rewrite in ARRAY_REWRITES:
            arrays = _replace(arrays, *rewrite)
        return arrays

    if version == 1:
        return text
    if column.array:
        text = _where_matching(text, ARRAY, array_items)
    return _where_matching(text, IN_BRACKETS, unquoted)


def split(lists: tf.RaggedTensor, separator: str | None, version: int) -> tf.RaggedTensor:
    """The items of all of each row's texts, without the empty ones."""
    text = lists.values
    if version > 1:
        text = _replace(text, HIVE_SEPARATOR, (separator or " ").replace("\\", "\\\\"))
    text = _replace(text, ANY_SPACE, " ")
    parts = tf.strings.split(text, None if separator == " " else separator)
    items = tf.strings.strip(parts.values)
    known = tf.where((items != "") & (items != (HIVE_NULL if version > 1 else "")))
    rows = tf.gather(lists.value_rowids(), tf.gather_nd(parts.value_rowids(), known))
    items = tf.gather_nd(items, known)
    return tf.RaggedTensor.from_value_rowids(items, rows, lists.nrows(), validate=False)


def respelled(text: tf.Tensor, version: int) -> tf.Tensor:
    """Trimmed strings as their tokens."""

    def rewrite(found: tf.Tensor) -> tf.Tensor:
        for pattern, change in RULES[version].rewrites:
            if isinstance(change, str):
                found = _replace(found, pattern, change)
            else:
                found = _where_matching(found, pattern, _ARITHMETIC[change])
        return found

    return _where_matching(text, RULES[version].cells, rewrite)


def _where_matching(
    text: tf.Tensor, pattern: str, change: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """`text`, in which `change` has replaced the cells that match. Usually none does."""
    places = tf.where(tf.strings.regex_full_match(text, pattern))

    def changed() -> tf.Tensor:
        return tf.tensor_scatter_nd_update(text, places, change(tf.gather_nd(text, places)))

    return tf.cond(tf.size(places) > 0, changed, lambda: text)


def _unescaped(text: tf.Tensor) -> tf.Tensor:
    pieces = tf.strings.split(_replace(text, _ESCAPE, _NO_UTF8 + rb"\0" + _NO_UTF8), _NO_UTF8)
    plain = _where_matching(pieces.values, _ESCAPE, _escaped_characters)
    return tf.strings.unsorted_segment_join(plain, pieces.value_rowids(), tf.size(text))


def _escaped_characters(escapes: tf.Tensor) -> tf.Tensor:
    for sign, character in zip("\"'/\\nrt", "\"'/\\\n\r\t", strict=True):
        escapes = tf.where(escapes == f"\\{sign}", f"\\x{ord(character):x}", escapes)
    digits = "0x" + _replace(escapes, r"\\.", "")
    codes = tf.cast(tf.strings.to_number(digits, tf.float64), tf.int64)
    of_halves = 0x10000 + (codes // 0x10000 - 0xD800) * 0x400 + codes % 0x10000 - 0xDC00
    return unicode.characters(tf.where(codes > 0xFFFFF, of_halves, codes))


def _in_full(numbers: tf.Tensor) -> tf.Tensor:
    digits = _ZEROS + _replace(numbers, r"^-|\.|[eE].*", "") + _ZEROS
    point = len(_ZEROS) + 1 + _integer(_replace(numbers, r".*[eE]\+?", ""))
    whole = tf.strings.substr(digits, tf.zeros_like(point), point)
    fraction = tf.strings.substr(digits, point, tf.strings.length(digits))
    return _replace(numbers, "[0-9].*", "") + _replace(whole, "^0*(.)", r"\1") + "." + fraction


def _in_utc(moments: tf.Tensor) -> tf.Tensor:
    year, month, day, hour, minute = (
        _integer(tf.strings.substr(moments, start, 2 if start else 4))
        for start in (0, 5, 8, 11, 14)
    )
    offset = _integer(_replace(moments, r".*(?:\+|(-))(..):(..)$", r"\1\2\3"))
    minutes = 60 * hour + minute - offset + 40 * tf.truncatediv(offset, 100)
    # Months are counted from the year 0, so that one more or less also moves the year.
    written = 12 * year + month - 1
    day += minutes // 1440
    months = written - tf.cast(day < 1, tf.int32) + tf.cast(day > _days_in(written), tf.int32)
    day = tf.where(day < 1, _days_in(written - 1), (day - 1) % _days_in(written) + 1)
    parts = (months // 12, months % 12 + 1, day, minutes // 60 % 24, minutes % 60)
    y, m, d, h, n = (
        tf.strings.as_string(part, width=2 if place else 4, fill="0")
        for place, part in enumerate(parts)
    )
    seconds = _replace(moments, "^.{16}|.{6}$", "")
    return tf.strings.join([y, "-", m, "-", d, " ", h, ":", n, seconds])


def _days_in(months: tf.Tensor) -> tf.Tensor:
    year = months // 12
    month = months % 12
    is_leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    days = tf.gather([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], month)
    return days + tf.cast(is_leap & (month == 1), tf.int32)


def _integer(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_number(text, tf.int32)


_ARITHMETIC = {Arithmetic.IN_FULL: _in_full, Arithmetic.IN_UTC: _in_utc}
