"""Guesses a column's kind from its name, its type and its first cells. It never sees a label."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.ads.drafting import names
from dpads.data.column import Column
from dpads.data.formats.block import CellError
from dpads.data.formats.cells import is_text, plain, to_numbers
from dpads.data.formats.times import digit_formats, finer_unit, to_times
from dpads.data.schema import name_key

_GLANCE = 50  # Cells that are tried first, since most wrong kinds fail at once.
_SEPARATORS = "^\x02|;,"
_VECTOR = 'To read lists of numbers, such as embeddings, set kind = "vector" and their size.'
_NESTED = "Nested values are not read: give each field a column."
_BYTES = "Raw bytes are not read: save them as text, such as hex."
_FRACTION = re.compile(r"[+-]?([0-9]*\.[0-9]*|[0-9.]+e[+-]?[0-9]+)", re.IGNORECASE)
_NUMBER = r"^[+-]?[0-9]+(,[0-9]{3})*([.,][0-9]+)?$"
_DAY_OR_MONTH_FIRST = r"^\s*[0-9]{1,2}[/-][0-9]{1,2}[/-]"


@dataclass(frozen=True)
class Guess:
    """A drafted column.

    Attributes:
        note: a comment for the draft. It is a fixed text, since the draft is released.
        advice: for the terminal alone, so it may quote cells.
        either_order: its dates start with a day or a month, which the whole log must settle.
    """

    column: Column
    note: str = ""
    advice: str = ""
    either_order: bool = False


def ignored(name: str, note: str, advice: str = "") -> Guess:
    return Guess(Column(name, "ignored"), note, advice)


def filled(cells: pa.Array) -> pa.Array:
    """The cells that hold something."""
    cells = plain(cells).drop_null()
    if is_text(cells):
        cells = pc.utf8_trim_whitespace(cells)
        return cells.filter(pc.not_equal(cells, ""))
    return cells


def guess(name: str, cells: pa.Array, untyped: bool, decimal: str | None) -> Guess:
    """`untyped` cells are text only because their file has no types, so they may be numbers."""
    cells = filled(cells)
    kind = cells.type
    if is_text(cells):
        return _text(name, cells, untyped, decimal)
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return Guess(Column(name, "time"))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return ignored(name, _BYTES)
    if pa.types.is_duration(kind):
        return ignored(name, "Durations are not read: save them as numbers, such as seconds.")
    if pa.types.is_struct(kind) or pa.types.is_map(kind):
        return ignored(name, _NESTED)
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        return _list(name, kind.value_type)
    values = _numbers(cells)
    if values is not None and not pa.types.is_null(kind):
        return _of_numbers(name, _kind_of_numbers(name, values), values)
    return Guess(Column(name, "numeric" if pa.types.is_floating(kind) else "categorical"))


def decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """The mark that the numbers in these text columns need, if they agree on one."""
    marks: set[str] = set()
    is_needed = False
    for cells in columns:
        cells = filled(cells)
        if is_text(cells) and pc.any(pc.match_substring_regex(cells, "[.,]")).as_py():
            readable = [mark for mark in ".," if _numbers(cells, mark) is not None]
            marks.update(readable if len(readable) == 1 else ())
            is_needed |= bool(readable) and pc.any(pc.match_substring(cells, ",")).as_py()
    return marks.pop() if is_needed and len(marks) == 1 else None


def _list(name: str, item: pa.DataType) -> Guess:
    if pa.types.is_floating(item) or pa.types.is_decimal(item):
        return ignored(name, _VECTOR)
    return ignored(name, _NESTED) if pa.types.is_nested(item) else Guess(Column(name, "tokens"))


def _text(name: str, cells: pa.Array, untyped: bool, decimal: str | None) -> Guess:
    category = Column(name, "categorical")
    values = _numbers(cells, decimal)
    if values is not None:
        kind = _kind_of_numbers(name, values)
        is_padded = pc.any(pc.match_substring_regex(cells, "^0[0-9]+$")).as_py()
        if not values.size or (kind == "numeric" and is_padded and not names.is_quantity(name)):
            return Guess(category)
        if kind != "numeric" or untyped:
            return _of_numbers(name, kind, values)
        if names.is_quantity(name) or (values % 1).any():
            remedy = 'If its numbers are amounts, set kind = "numeric".'
            return Guess(category, advice=f"is stored as text, so it is categorical. {remedy}")
        return Guess(category)
    if _are_times(cells):
        either = pc.any(pc.match_substring_regex(cells, _DAY_OR_MONTH_FIRST)).as_py()
        return Guess(Column(name, "time"), either_order=either)
    if untyped and not names.is_code(name) and _are_mostly_numbers(cells):
        return Guess(Column(name, "numeric"))  # The survey will find the odd cell, and name it.
    return _words(name, cells.unique().to_pylist())


def _numbers(cells: pa.Array, decimal: str | None = None) -> np.ndarray | None:
    """The values that are not missing; None unless all are numbers."""
    try:
        to_numbers(cells[:_GLANCE], decimal=decimal)
        values = to_numbers(cells, decimal=decimal)
    except CellError:
        return None
    return values[~np.isnan(values)]


def _are_mostly_numbers(cells: pa.Array) -> bool:
    numbers = pc.match_substring_regex(cells.unique(), _NUMBER)
    odd = len(numbers) - numbers.true_count
    return odd <= min(3, len(numbers) / 5)


def _are_times(cells: pa.Array) -> bool:
    for dayfirst in (False, True):
        try:
            to_times(cells[:_GLANCE], dayfirst=dayfirst)
            to_times(cells, dayfirst=dayfirst)
        except CellError:
            continue
        return True
    return False


def _kind_of_numbers(name: str, values: np.ndarray) -> str:
    if name_key(name) in names.TIMES or (names.is_moment(name) and _are_moments(values)):
        return "time"
    if (values % 1).any():
        return "numeric"
    if names.is_code(name):
        return "categorical"
    return "numeric" if names.is_quantity(name) or not _are_codes(values) else "categorical"


def _of_numbers(name: str, kind: str, values: np.ndarray) -> Guess:
    """Unix times in a finer unit than seconds are known by their size."""
    if kind != "time" or not values.size or digit_formats(values):
        return Guess(Column(name, kind))
    return Guess(Column(name, kind, unit=finer_unit(float(np.median(values)))))


def _are_moments(values: np.ndarray) -> bool:
    """Whether they are days like 20240301, or Unix times from 2001 on in any unit."""
    values = values[values > 0]
    middle = np.median(values) if values.size else 0
    return bool(middle > 1e9 or 19_000_000 < middle < 21_000_000)


def _are_codes(values: np.ndarray) -> bool:
    """Whether whole numbers behave like ids.

    A quantity thins out as it grows, and takes a value about as often as the next one. Ids are
    spread over their range, and one that is common says nothing of its neighbour.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return False
    if np.abs(distinct).max() >= 2**53:
        return True
    low, middle, high = np.quantile(distinct, [0.05, 0.5, 0.95])
    is_large = np.median(np.abs(distinct)) >= 10_000
    if len(distinct) < 16:  # Too few to have a shape.
        return bool(is_large and (distinct % 10).any())
    is_crowded = low >= 0 and middle - low < (high - low) / 4
    if is_crowded or (not is_large and (values > (low + high) / 2).mean() < 0.1):
        return False
    if np.median(np.abs(distinct)) >= 1e8:
        return True
    counts[counts.argmax()] = np.sort(counts)[-2]  # One value may stand for "none" or "default".
    step = np.gcd.reduce(distinct.astype(np.int64))
    repeats = counts @ (counts - 1)
    neighbours = (counts[:-1] * counts[1:])[np.diff(distinct) == step].sum()
    return bool(repeats > 1.5 * neighbours + 20)


def _words(name: str, texts: Sequence[str]) -> Guess:
    """For text that is neither numbers nor times; `texts` are its distinct cells."""
    if _share(text[0] + text[-1] == "{}" and ":" in text for text in texts) > 0.5:
        return ignored(name, _NESTED)
    if _share(text[0] + text[-1] == "{}" for text in texts) > 0.5:
        return _array(name, texts)
    bracketed = [text for text in texts if text[0] + text[-1] == "[]"]
    if bracketed and len(bracketed) >= len(texts) / 2:
        if any(re.match(r"\[\s*[\[{(]", text) for text in bracketed):
            return ignored(name, _NESTED)
        return _tokens(name, [re.findall(r"[^\[\],\s]+", text) for text in bracketed], None)
    joined = "".join(texts)
    for separator in (mark for mark in _SEPARATORS if mark in joined):
        lists = [[item.strip() for item in text.split(separator)] for text in texts]
        if _are_lists(lists, in_prose=separator in ",;"):
            return _tokens(name, lists, separator)
    lists = [text.split() for text in texts]
    lengths = [len(each) for each in lists]
    length = np.mean(lengths)
    is_prose = length >= 4 or (length >= 2.5 and len(texts) >= 30)
    # Codes in a fixed number of parts, such as postcodes, are no lists.
    pattern = "[0-9]+" if min(lengths) == max(lengths) else ".*[0-9].*"
    are_ids = length >= 1.5 and all(re.fullmatch(pattern, word) for each in lists for word in each)
    if is_prose or are_ids or _recombine(lists):
        return _tokens(name, lists, " ")  # Said outright, or a read would warn of any comma.
    return Guess(Column(name, "categorical"))


def _array(name: str, texts: Sequence[str]) -> Guess:
    """For text in braces, as PostgreSQL prints arrays and Athena prints maps."""
    if any(text.startswith("{{") or re.match(r"\{\w+=", text) for text in texts):
        return ignored(name, _NESTED)
    if all(re.fullmatch(r"\{[0-9a-fA-F-]{36}\}", text) for text in texts):  # A GUID.
        return Guess(Column(name, "categorical"))
    found = _tokens(name, [text[1:-1].split(",") for text in texts if text != "{}"], None)
    return Guess(Column(name, "tokens", array=True)) if found.column.width else found


def _are_lists(lists: Sequence[list[str]], in_prose: bool) -> bool:
    """`in_prose`: the separator also stands in names and sentences, as in "Paris, France"."""
    if _share(len(each) > 1 for each in lists) < 0.1:
        return False
    items = [item for each in lists for item in each if item]
    if _recombine(lists) or all(re.fullmatch(r"[+-]?[\w.-]*[0-9][\w.-]*", item) for item in items):
        return True
    are_words = _share(" " not in item for item in items) > 0.9
    return are_words and (not in_prose or max(map(len, lists)) > 3)


def _recombine(lists: Sequence[list[str]]) -> bool:
    """Whether few items make many cells, as tags do, and the words of countries' names do not."""
    uses = Counter(item for each in lists for item in set(each))
    shared = sum(count for count in uses.values() if count > 1)
    return len(uses) <= len(lists) and shared > 0.75 * uses.total()


def _tokens(name: str, lists: Sequence[list[str]], separator: str | None) -> Guess:
    if _share(bool(_FRACTION.fullmatch(item)) for each in lists for item in each) > 0.5:
        return ignored(name, _VECTOR)
    return Guess(Column(name, "tokens", separator=separator))


def _share(flags: Iterable[bool]) -> float:
    found = Counter(flags)
    return found[True] / max(found.total(), 1)
