"""Cells that may not mean what they say. They are refused until the schema settles them.

Nothing here changes a token. A schema that is not `strict` gets a warning instead, and its cells
are read as they are written.
"""

import logging
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpads.data.column import Column
from dpads.data.formats import cells, times
from dpads.data.formats.block import CellError
from dpads.data.formats.token_rules import ARRAY, IN_BRACKETS, QUOTED
from dpads.data.schema import NULL_WORDS, Schema
from dpads.errors import InputError

log = logging.getLogger(__name__)


class Doubt(NamedTuple):
    """Cells that match `pattern`, and not `unless`.

    Attributes:
        cause: what a message says after the cell.
        setting: the one that a draft takes, and its value.
    """

    pattern: str
    cause: str
    setting: tuple[str, Any] = ("literal", True)
    unless: str | None = None

    def among(self, text: pa.Array) -> np.ndarray:
        found = pc.match_substring_regex(text, self.pattern)
        if self.unless and found.true_count:
            found = pc.and_not(found, pc.match_substring_regex(text, self.unless))
        return found.fill_null(False).to_numpy(zero_copy_only=False)


class DoubtfulCellError(CellError):
    def __init__(self, row: int, cause: str, setting: tuple[str, Any]) -> None:
        super().__init__(row, cause)
        self.setting = setting


class TotalLineError(InputError):
    """A line that seems to hold a report's sums."""


LITERAL = "If it is meant as written, set literal = true for this column in a TOML schema."
_NULLS = [
    Doubt(
        rf"^\s*{word}\s*$",
        f'may be an id or no value. For no value, set missing = ["{word}"], or empty the cell.',
        ("missing", word),
    )
    for word in NULL_WORDS
]
_ESCAPED = Doubt(
    r"\\([\\'tnr0,;|]|x[0-9a-fA-F]{2})",
    "seems to hold a backslash escape, or binary data in hex. For the text of PostgreSQL, "
    'ClickHouse, Redshift or Snowflake, set quoting = "escaped"; export binary as plain hex.',
)
# A spreadsheet rounds a number from 12 digits on, and a float holds 15.
ROUNDED = Doubt(
    r"^-?[1-9](\.[0-9]+)?(E\+1[1-5]|[eE]\+(1[6-9]|[2-9][0-9]))$|^-?[1-9]\.[0-9]+E1[6-9]$",
    "may have lost digits in a spreadsheet or as a float, so that several ids became one. Save "
    "the column as text.",
)
_GROUPED = Doubt(
    r"^-?[1-9][0-9]{0,2}(([,'\p{Zs}][0-9]{3})+|(\.[0-9]{3}){1,2})$",
    "seems to have thousands separators, which make it another id. Save ids without them.",
)
_FULL_WIDTH = Doubt(
    r"^[\x{FF10}-\x{FF19}\x{FF21}-\x{FF3A}\x{FF41}-\x{FF5A}]+$",
    "is in full-width signs, which make it another id. Save ids in ASCII.",
)
_LOCAL_DATE = Doubt(
    r"^[0-9]{1,2}(/[0-9]{1,2}/|\.[0-9]{2}\.)(19|20)[0-9]{2}( [0-9]{1,2}:.*)?$",
    "is another id than the same date in ISO form. Save dates like 2024-01-31.",
)
_BOOLEAN = Doubt(
    "^t$",  # A column of only f may be one of genders.
    "seems to be a boolean of PostgreSQL or Redshift, and as an id t/f is not true/false. Set "
    'kind = "numeric", which reads both alike, or export the column as true and false.',
)
_PADDED = Doubt(
    r"\x00$",
    "is padded with NUL bytes to a fixed width, which makes it another id. Export the column "
    "as a plain string.",
)
_QUOTED = Doubt(
    '^".*"$',
    'is in quotes, which under quoting = "escaped" would be part of its id. Save it without them.',
)

# A printed list has escapes of its own. A file's show where they double the one before a quote.
_ESCAPED_LISTS = [
    _ESCAPED._replace(unless=f"{IN_BRACKETS}|{ARRAY}"),
    _ESCAPED._replace(pattern=r'[^\\]\\\\"[^,\]}]'),
]
_VECTOR = Doubt(
    r"^\s*[\[{]\s*-?[0-9]+\.[0-9]*[1-9][-+0-9.eE,\s]*[\]}]\s*$",
    "holds fractions, like an embedding. Hashed as ids, they can teach nothing. Set "
    'kind = "vector", with its size.',
    ("kind", "ignored"),
)
_CUT = Doubt(
    r"^\s*\[[^,]*\s\.\.\.\s[^,]*\]\s*$",
    "lost its middle when NumPy printed it. Save the arrays as lists, or in Parquet.",
)
_AS_ARRAY = "Set array = true for this column, or export the lists as JSON or Parquet."
_BRACES = Doubt(
    r"(?s)^\s*\{.*\}\s*$",
    f"seems to be an array of PostgreSQL, whose braces would be part of its tokens. {_AS_ARRAY}",
    ("array", True),
)
_BARE_ITEMS = Doubt(
    rf"""^\s*\[(?:[^'"\[\]]|{QUOTED})*[^\s,'"\[\]] +[^\s,'"\[\]][^'"]*(?:,.*)?\]\s*$""",
    f"has items without quotes, which would be split at spaces. {_AS_ARRAY}",
    ("array", True),
    unless=rf"^\s*\[(?:[\s0-9.e+-]|nan|None|True|False|b?(?:{QUOTED}))*\]\s*$",  # NumPy's.
)
# Prose has commas and semicolons too, so with those no item of a list has a space, and two
# words with a space between them, as in "wrap, blue", are no list.
_SEPARATED = [
    Doubt(
        pattern,
        f'would be split at spaces only. If it is a list, set separator = "{mark}" for this '
        'column, or give it typed or in brackets. If not, set separator = " ".',
        ("separator", mark),
        unless=f"{IN_BRACKETS}|{ARRAY}",
    )
    for mark, pattern in {
        "^": r"\w ?\^ ?\w",
        "|": r"[^\s|] ?\| ?[^\s|]",
        ";": r"^\s*[^\s;]+((;[^\s;]+)+|( ?; ?[^\s;]+){2,}|; [0-9]+);?\s*$",
        ",": r"^\s*[^\s,]+((,[^\s,]+)+|( ?, ?[^\s,]+){2,}|, [0-9]+),?\s*$",
    }.items()
]

_WARNED: set[str] = set()  # Or a long log would repeat a warning for every block.


def start_read() -> None:
    """Lets each warning be given once more."""
    _WARNED.clear()


def check_ids(ids: pa.Array, column: Column, schema: Schema, untyped: bool) -> None:
    """`ids` are distinct, and null where they are missing. `untyped`: from delimited text."""
    doubts = [_PADDED]
    if untyped:
        doubts += [*_NULLS, ROUNDED, _FULL_WIDTH, _LOCAL_DATE]
        doubts.append(_QUOTED if schema.quoting == "escaped" else _ESCAPED)
        has_fractions = schema.decimal == "."
        doubts.append(_GROUPED._replace(unless=r"^[^.]*\.[^.]*$") if has_fractions else _GROUPED)
        known = ids.drop_null()
        if len(known) <= 2 and set(known.to_pylist()) <= {"t", "f"}:
            doubts.append(_BOOLEAN)
    _check(ids, doubts, column, schema)


def check_lists(
    lists: pa.Array, counts: np.ndarray, column: Column, schema: Schema, untyped: bool
) -> None:
    """`lists` are typed, or are text. Each stands for so many rows."""
    if cells.is_list(lists) and pa.types.is_floating(lists.type.value_type):
        is_fraction = lists.flatten().to_numpy(zero_copy_only=False) % 1 > 0
        if is_fraction.any() and not column.literal:
            ends = np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())
            row = int(np.searchsorted(ends, is_fraction.argmax(), "right"))
            _report(_VECTOR, row, "a list", column, schema)
    if not cells.is_text(lists):
        return
    doubts = [_VECTOR, _CUT]
    if untyped:
        doubts += [null for null in _NULLS if null.setting[1] not in schema.markers]
        if schema.quoting != "escaped":
            doubts += _ESCAPED_LISTS
    if not column.array:
        doubts.append(_BRACES)
        if column.separator not in (None, " "):
            doubts.append(_BARE_ITEMS)
    if column.separator is None:
        doubts += _separators(lists, counts)
    _check(lists, doubts, column, schema)


def check_times(raw: pa.Array, column: Column, schema: Schema) -> None:
    """Digits that spell a date would, as a number, put their rows in another period."""
    if column.format or column.unit:
        return
    numbers = times.numbers_among(raw, schema.markers)
    formats = times.digit_formats(numbers)
    if formats:
        row = int((numbers > 0).argmax())
        cause = (
            f'may be a date or a count of seconds. Set format = "{formats[0]}" or unit = "s" for '
            "this column, or write dates like 2024-01-31 13:45."
        )
        doubt = Doubt("", cause, ("format", formats[0]))
        _report(doubt, row, f"{numbers[row]:.0f}", column, schema)


def refuse_if_strict(problem: str, schema: Schema, error: type[InputError] = InputError) -> None:
    """For a file that may be misread."""
    if schema.strict:
        raise error(problem)
    _warn_once(problem, problem)


def _separators(lists: pa.Array, counts: np.ndarray) -> list[Doubt]:
    """Prose has such a mark now and then, so they are weighed against cells with spaces alone."""

    def matching(pattern: str) -> np.ndarray:
        return pc.match_substring_regex(lists, pattern).to_numpy(zero_copy_only=False)

    is_marked = matching("[|;,^]")
    if not is_marked.any():
        return []
    marked = lists.filter(is_marked)
    spaced = counts @ matching(r"^[^|;,^]* [^|;,^]*$")
    return [doubt for doubt in _SEPARATED if 20 * counts[is_marked] @ doubt.among(marked) > spaced]


def _check(text: pa.Array, doubts: list[Doubt], column: Column, schema: Schema) -> None:
    any_pattern = "|".join(f"(?:{doubt.pattern})" for doubt in doubts)
    if column.literal or not pc.match_substring_regex(text, any_pattern).true_count:
        return
    for doubt in doubts:
        found = doubt.among(text)
        if found.any():
            row = int(found.argmax())
            _report(doubt, row, repr(text[row].as_py()[:40]), column, schema)


def _report(doubt: Doubt, row: int, cell: str, column: Column, schema: Schema) -> None:
    problem = f"{cell} {doubt.cause}"
    if not schema.strict:
        _warn_once(doubt.cause, f"Column {column.name} is read as written, but {problem}")
        return
    remedy = "" if column.kind == "time" else f" {LITERAL}"
    raise DoubtfulCellError(row, problem + remedy, doubt.setting)


def _warn_once(kind: str, message: str) -> None:
    if kind not in _WARNED:
        _WARNED.add(kind)
        log.warning(message)
