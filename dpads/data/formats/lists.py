"""Splits cells into their first tokens, whether they are typed lists or text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import Column
from dpads.data.formats import cells
from dpads.data.formats.block import CellError
from dpads.data.formats.token_rules import (
    ANY_SPACE,
    ARRAY,
    ARRAY_REWRITES,
    HIVE_NULL,
    HIVE_SEPARATOR,
    IN_BRACKETS,
    ITEM,
    where_matching,
)

_CHARACTERS_PER_TOKEN = 12  # A first guess, which decides the speed and nothing else.
_TOKENS_AT_ONCE = 1 << 18
_ESCAPE = re.compile(r"""\\(?:(["'/\\])|([nrt]|x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U000[0-9a-f]{5}))""")


class Tokens(NamedTuple):
    """Cells for `cells.to_tokens`, each with its row and its place in that row's list."""

    items: pa.Array
    rows: np.ndarray
    places: np.ndarray


def first_tokens(raw: pa.Array, column: Column, rules: int) -> Iterator[Tokens]:
    """Up to `max_tokens` of each row, in parts of bounded size. Empty items are dropped."""
    raw = cells.plain(raw)
    if not cells.is_list(raw):
        raw = cells.to_text(raw, rules)
        if column.array and rules > 1:
            raw = where_matching(raw, ARRAY, _array_items)
    step = _TOKENS_AT_ONCE // column.max_tokens
    for start in range(0, len(raw), step):
        part = raw[start : start + step]
        yield from _tokens(part, start + np.arange(len(part)), column, rules)


def _array_items(arrays: pa.Array) -> pa.Array:
    for rewrite in ARRAY_REWRITES:
        arrays = pc.replace_substring_regex(arrays, *rewrite)
    return arrays


def _tokens(raw: pa.Array, rows: np.ndarray, column: Column, rules: int) -> Iterator[Tokens]:
    """Splits the start of each cell, and a longer start of those that gave too few tokens."""
    size = column.max_tokens + 1  # The last one may have been cut in two.
    while len(raw):
        items, owners, is_cut = (
            _start_of_lists(raw, size) if cells.is_list(raw) else _start_of_texts(raw, size, rules)
        )
        if cells.is_text(items):
            items, owners = _split(items, owners, column.separator, rules)
        counts = np.bincount(owners, minlength=len(raw))
        is_short = is_cut & (counts <= column.max_tokens)
        places = np.arange(owners.size) - (np.cumsum(counts) - counts)[owners]
        kept = (places < column.max_tokens) & ~is_short[owners]
        yield Tokens(items.filter(kept), rows[owners[kept]], places[kept])
        raw = raw.filter(is_short)
        rows = rows[is_short]
        size *= 4


def _start_of_lists(raw: pa.Array, size: int) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The first items of each list, each one's row, and whether a row has more."""
    lengths = pc.list_value_length(raw).fill_null(0).to_numpy()
    if lengths.max() > size:
        raw = pc.list_slice(raw, 0, size, return_fixed_size_list=False)
    items = cells.plain(raw.flatten())
    owners = np.repeat(np.arange(len(raw)), np.minimum(lengths, size))
    is_known = ~items.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    items = items.filter(is_known)
    owners = owners[is_known]
    if pa.types.is_nested(items.type) and len(items):
        raise CellError(0, f"values of type {raw.type} cannot be read as a list of tokens.")
    return items, owners, lengths > size


def _start_of_texts(
    raw: pa.Array, size: int, rules: int
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The same for text, which is one item. A list in brackets loses them, and its quotes."""
    size *= _CHARACTERS_PER_TOKEN
    lengths = pc.binary_length(raw).to_numpy()
    text = pc.utf8_slice_codeunits(raw, 0, size) if lengths.max() > size else raw
    is_cut = pc.binary_length(text).to_numpy() < lengths
    if rules > 1:
        is_listed = pc.match_substring_regex(raw, IN_BRACKETS)
        listed = text.filter(is_listed)
        if len(listed):
            listed = where_matching(pc.replace_substring_regex(listed, *ITEM), r"\\", _unescaped)
            text = pc.replace_with_mask(text, is_listed, listed)
    return text, np.arange(len(raw)), is_cut


def _split(
    text: pa.Array, owners: np.ndarray, separator: str | None, rules: int
) -> tuple[pa.Array, np.ndarray]:
    if rules > 1:
        text = pc.replace_substring(text, HIVE_SEPARATOR, separator or " ")
    if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        text = pc.replace_substring_regex(text, ANY_SPACE, " ")
    if separator in (None, " "):
        lists = pc.ascii_split_whitespace(text)
        items = lists.flatten()
    else:
        lists = pc.split_pattern(text, separator)
        items = pc.ascii_trim_whitespace(lists.flatten())
    is_known = pc.not_equal(items, "")
    if rules > 1:
        is_known = pc.and_(is_known, pc.not_equal(items, HIVE_NULL))
    owners = owners[pc.list_parent_indices(lists).filter(is_known).to_numpy()]
    return items.filter(is_known), owners


def _unescaped(texts: pa.Array) -> pa.Array:
    def character(match: re.Match[str]) -> str:
        return match[1] or match[0].encode().decode("unicode_escape")

    # JSON writes a character past U+FFFF as two halves, which UTF-16 joins.
    halves = (_ESCAPE.sub(character, text) for text in texts.to_pylist())
    return pa.array(
        [t.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for t in halves]
    )
