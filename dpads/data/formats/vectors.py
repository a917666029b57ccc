"""Reads cells that hold a fixed number of numbers, as typed lists or as text."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import Column
from dpads.data.formats import cells
from dpads.data.formats.block import CellError
from dpads.data.schema import NULL_WORDS, Schema

_ENDS = "[]{}() \t\r\n"
_NO_VECTOR = ("", r"\N", *NULL_WORDS)


def read_vectors(raw: pa.Array, column: Column, schema: Schema) -> np.ndarray:
    """[rows, size] in float32. A missing vector is zeros, and so is a missing number in one."""
    raw = cells.plain(raw)
    lists = _as_lists(raw, column, schema)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    is_odd = (lengths != 0) & (lengths != column.width)
    cause = f"has {lengths[is_odd.argmax()]} numbers, and the column's size is {column.width}."
    cells.refuse(is_odd, raw, cause)
    present = np.flatnonzero(lengths)
    try:
        # The schema's markers are for whole cells: -1 is an ordinary number in a vector.
        numbers = cells.to_numbers(lists.flatten(), (), schema.decimal or ".")
    except CellError as error:
        raise error.at(int(present[error.row // column.width])) from None
    vectors = np.zeros((len(raw), column.width), np.float32)
    vectors[present] = np.nan_to_num(numbers).reshape(-1, column.width)
    return vectors


def _as_lists(raw: pa.Array, column: Column, schema: Schema) -> pa.Array:
    if cells.is_list(raw):
        return raw
    if raw.null_count == len(raw):
        return pa.nulls(len(raw), pa.list_(pa.float32()))
    if not cells.is_text(raw):  # A reader cannot tell a list of one number from that number.
        numbers = cells.to_numbers(raw, schema.missing)
        is_missing = pa.array(np.isnan(numbers))
        return pa.ListArray.from_arrays(np.arange(len(raw) + 1), numbers, mask=is_missing)
    text = pc.utf8_trim(raw, _ENDS)
    is_missing = pc.is_in(text, pa.array([*_NO_VECTOR, *schema.missing], text.type))
    marks = "[;|\x02]" if schema.decimal == "," else "[;|\x02,]"
    pattern = rf"\s*(?:{re.escape(column.separator) if column.separator else marks})\s*|\s+"
    return pc.split_pattern_regex(pc.if_else(is_missing, None, text), pattern)
