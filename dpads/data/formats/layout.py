"""Works out from its first rows how a delimited file is laid out.

A `Sample` has those rows and their separator. From it and a schema follow the `Layout`: which
columns the file has, and where its data starts.
"""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from dpads.data.column import Column
from dpads.data.formats import doubts, header, textfile
from dpads.data.formats.cells import looks_like
from dpads.data.formats.textfile import TextStyle
from dpads.data.formats.token_rules import where_matching
from dpads.data.schema import Schema, name_key
from dpads.data.storage.file import File
from dpads.errors import InputError

_SEPARATORS = "\t,;|\x01"
_SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 30
_ESCAPED_SEPARATOR = re.compile(rb"\\[\\\t\n,;|]")
_ESCAPE = re.compile(r"\\(x[0-7][0-9a-fA-F]|.)")
_CONTROLS = dict(zip("0bfnrtv", "\0\b\f\n\r\t\v", strict=True))
_RULE = re.compile(r"-{3,}(\+-{3,})+\s*")  # Below the header that psql prints.
# The line with a report's sums, or with the count of rows that psql prints.
TOTAL_LINE = re.compile(
    rb"""^(?=.*\d)[\t,;|" ]*((grand |sub-?)?totals?|sum|summe|gesamt|\(\d+ rows?\))"""
    rb""" *([\t,;|":(].*|- .*|(for|of|all) .*)?$""",
    re.IGNORECASE | re.MULTILINE,
)

csv.field_size_limit(max(csv.field_size_limit(), textfile.MAX_LINE_BYTES))

log = logging.getLogger(__name__)

# An extra id or index column in a file without a header.
_ID = Column("id", "ignored")
_ROW_ID = Column("row id", "ignored")

_looks_like = lru_cache(maxsize=1 << 12)(looks_like)


class Dialect(NamedTuple):
    separator: str
    quoting: str = "double"

    @property
    def has_quotes(self) -> bool:
        return self.quoting in ("double", "backslash")

    def reader(self, lines: Iterable[str], strict: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            skipinitialspace=self.separator != " ",
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            strict=strict,
        )


class Row(NamedTuple):
    line: int
    end: int  # The line after the last of this row, which a quoted cell can stretch.
    cells: list[str]


@dataclass(frozen=True)
class Sample:
    """The first lines of a file, and those of their rows that are not empty."""

    file: File
    dialect: Dialect
    lines: Sequence[str]
    rows: Sequence[Row]

    @property
    def table_rows(self) -> Sequence[Row]:
        """The rows from the first that is wide enough to belong to the table."""
        widths = sorted(len(row.cells) for row in self.rows)
        for index, row in enumerate(self.rows[:MAX_TITLE_ROWS]):
            filled = [cell for cell in row.cells if cell]
            is_narrow = len(filled) <= 3 and 2 * len(filled) < widths[len(widths) * 3 // 4]
            if not is_narrow or looks_like("numeric", row.cells[0]):
                return self.rows[index:]
        return self.rows

    def find_header(self, names: Sequence[str]) -> Row | None:
        """The first row with enough of `names` to be neither data nor a title."""
        names = [name for name in names if not header.overlap(list(self.file.partition), [name])]
        enough = max(1, min(len(names), max(2, len(names) / 4)))
        for index, row in enumerate(self.rows):
            if header.overlap(row.cells, names) >= enough:
                if index <= MAX_TITLE_ROWS:
                    return row
                if len(row.cells) > 1 and header.overlap(row.cells, names) == len(names):
                    raise InputError(
                        f"{self.file}, line {row.line}: the header has more than "
                        f"{MAX_TITLE_ROWS} lines above it. Remove them."
                    )
        return None

    def starts_with_header(self) -> bool:
        """Without a schema. A row of data must not pass, or its cells would be released as names.

        A header has no number. Or else its cells differ, and one is a word above a column of 0s
        and 1s, or above a column of numbers while no cell of the row could be a label.
        """
        first, *rest = (row.cells for row in self.table_rows[:_SAMPLE_ROWS])

        def is_number(index: int, cell: str) -> bool:
            if cell.lower() in ("t", "f"):  # A boolean has its like below it, and a name has not.
                below = {"".join(cells[index : index + 1]).lower() for cells in rest}
                return below <= {"t", "f", "", r"\n", r"\\n"}
            return bool(cell) and looks_like("numeric", cell)

        if not any(is_number(index, cell) for index, cell in enumerate(first)):
            return True
        if len(rest) < 5 or not all(first[1:]) or len(set(first)) < len(first):
            return False
        kind = "label" if any(looks_like("label", cell) for cell in first) else "numeric"
        return any(
            all(looks_like(kind, "".join(cells[index : index + 1])) for cells in rest)
            for index, cell in enumerate(first)
            if cell[:1].isalpha() and not looks_like("numeric", cell)
        )


def text_blocks(
    file: File, style: TextStyle, size: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """The blocks of `textfile.read_blocks`, in a form that any parser of CSV can split."""
    for line, text in textfile.read_blocks(file, style.encoding, size):
        if style.totals:
            text = TOTAL_LINE.sub(b"", text)
        if style.quoting == "escaped":
            text = _ESCAPED_SEPARATOR.sub(_in_hex, text)
        if style.quoting == "backslash":
            text = b"\\".join(piece.replace(b'\\"', b'""') for piece in text.split(b"\\\\"))
        yield line, text


def _in_hex(escape: re.Match[bytes]) -> bytes:
    return escape[0] if escape[0] == rb"\\" else rb"\x%02x" % escape[0][1]


def unescaped(cells: pa.Array) -> pa.Array:
    """Cells of `text_blocks` under the quoting "escaped", as they were before they were written."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    def cell(text: str) -> str:
        if text == "\\N":
            return ""
        # ClickHouse escapes the items of an array, and not the array again.
        return text if text.startswith("['") else _ESCAPE.sub(character, text)

    return where_matching(cells, r"\\", lambda found: pa.array(map(cell, found.to_pylist())))


def take_sample(file: File, style: TextStyle, rows: int = _SAMPLE_ROWS) -> Sample:
    blocks = text_blocks(file, style, size=max(1 << 18, rows << 9))
    text = next(blocks, (1, b""))[1].decode()
    if not text.strip():
        text += next(blocks, (1, b""))[1].decode()
    lines = [line + "\n" for line in text.split("\n")]
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])
    if declared:
        dialect = Dialect(declared[1], style.quoting)
        parsed = ["\n", *lines[1:]]
    else:
        scores = {s: _regularity(lines, Dialect(s, style.quoting)) for s in _SEPARATORS}
        separator = max(scores, key=scores.__getitem__)
        first = next(_rows(lines, Dialect(" ", style.quoting)), None)
        if not scores[separator] and first and len(first.cells) > 1:  # Not one column of text.
            separator = " "
        dialect = Dialect(separator, style.quoting)
        parsed = lines
    found = list(islice(_rows(parsed, dialect), rows))
    if not found:
        raise InputError(f"{file} is empty.")
    widest = max(found, key=lambda row: len(row.cells))
    header.require_width(len(widest.cells), f"{file}, line {widest.line}")
    return Sample(file, dialect, lines, found)


def _rows(lines: list[str], dialect: Dialect) -> Iterator[Row]:
    reader = dialect.reader(lines)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(line, reader.line_num + 1, cells)
            line = reader.line_num + 1
    except csv.Error:
        return  # The parser reports it, with its line.


def _regularity(lines: list[str], dialect: Dialect) -> float:
    """High when the separator splits every row, and into the same, large number of cells."""
    widths = [len(row.cells) for row in islice(_rows(lines, dialect), 50)]
    split = [width for width in widths if width > 1]
    if not split:
        return 0
    width, count = Counter(split).most_common(1)[0]
    is_rare_in_text = dialect.separator in "\t\x01"
    return (len(split) + count) / len(widths) + min(width, 50) / 25 + is_rare_in_text / 2


@dataclass(frozen=True)
class Layout:
    """How a file is read.

    Attributes:
        heading: the lines above the data.
        given: the columns that the file's folders give.
        typed: for a file without a header, the position and kind of each label and number.
        padded: whether rows may have lost their trailing tabs.
        prose: whether a cell may hold lines with many separators.
    """

    dialect: Dialect
    names: Sequence[str]
    heading: bytes
    given: tuple[str, ...]
    typed: Sequence[tuple[int, str]] | None = None
    padded: bool = False
    prose: bool = False

    def fits(self, file: File, text: bytes) -> bool:
        """Whether another file, which starts with `text`, has this layout too."""
        if tuple(file.partition) != self.given or not text.startswith(self.heading):
            return False
        stream = io.BytesIO(text)
        stream.seek(len(self.heading))
        cells = next(self.dialect.reader([stream.readline().decode()]))
        if self.typed is None:
            return len(cells) == len(self.names) or len(text) == len(self.heading)
        return (
            len(cells) == len(self.names)
            and bool(self.typed)
            and not _could_count(cells)
            and all(_looks_like(kind, cells[index]) for index, kind in self.typed)
        )


def header_layout(sample: Sample, row: Row) -> Layout:
    """The layout that this row gives as the header."""
    position = sample.rows.index(row)
    for above in sample.rows[:position]:
        if len(above.cells) == len(row.cells) and looks_like("numeric", above.cells[0] or "x"):
            raise InputError(f"{sample.file}, line {row.line}: a header in the middle of the data.")
    names = row.cells[: max(index for index, cell in enumerate(row.cells) if cell) + 1]
    below = sample.rows[position + 1 :]
    if _has_row_names(sample, row, below):
        names = ["", *names]
    is_underlined = bool(below) and _RULE.fullmatch(sample.lines[below[0].line - 1])
    return _layout(sample, names, below[0].end if is_underlined else row.end)


def schema_layout(sample: Sample, schema: Schema, *, quiet: bool = False) -> Layout:
    """The layout by the header or, without one, by the schema's order of columns."""
    rows = sample.table_rows
    cells = rows[0].cells
    is_numbered = header.is_numbering(cells, schema)
    if is_numbered and cells[-1].isdigit() and not _could_count(cells):
        is_numbered = False
        if cells[0] == "0" and not quiet:
            doubts.refuse_if_strict(
                f"{sample.file}: {', '.join(cells)} may be a row, or the header that pandas gives "
                "columns without names. Save the file with the columns' names as its header.",
                schema,
            )
    row = None if is_numbered else sample.find_header([column.name for column in schema.columns])
    if not (row or is_numbered) and _names_the_inputs(rows, schema):
        row = rows[0]
    if row:
        layout = header_layout(sample, row)
        return replace(layout, padded=_may_pad(sample, schema, layout.names, row.end))
    where = f"{sample.file}, line {rows[0].line}"
    if schema.needs_header:
        raise InputError(
            f"{where}: the schema {schema.name} needs a header with its names, "
            f"below at most {MAX_TITLE_ROWS} other lines."
        )
    if rows[0] is not sample.rows[0] and not quiet:
        log.warning(f"{sample.file}: the text above line {rows[0].line} was read as a title.")
    first_line, rows = (rows[0].end, rows[1:]) if is_numbered else (rows[0].line, rows)

    def may_pad(order: Sequence[Column]) -> bool:
        return _may_pad(sample, schema, [column.name for column in order], first_line)

    orders = _orders(schema, tuple(sample.file.partition))
    fits = ((_misfit(rows, o, may_pad(o)), _denies(sample.file, rows, o), o) for o in orders)
    misfit, _, order = min(fits, key=lambda fit: fit[:2])
    if misfit > len(rows) / 2:
        raise InputError(
            f"{where}: no header in the first {MAX_TITLE_ROWS} lines names the columns of the "
            f"schema {schema.name}, and the rows ({len(rows[0].cells)} columns) do not fit its "
            f"{len(schema.columns)} in order."
        )
    layout = _layout(sample, [column.name for column in order], first_line)
    # A row alone cannot confirm an extra id, so the next file with one is sampled anew.
    typed = [] if {_ID, _ROW_ID} & set(order) else _typed(order)
    return replace(layout, padded=may_pad(order), typed=typed)


def _names_the_inputs(rows: Sequence[Row], schema: Schema) -> bool:
    """Rows to predict on may have the features alone, or the public ones, however few those are.

    A value that happens to be such a name comes again below.
    """
    inputs = [column.name for column in schema.public or schema.features]
    first, *rest = (header.overlap(row.cells, inputs) == len(inputs) for row in rows)
    has_number = any(cell and looks_like("numeric", cell) for cell in rows[0].cells)
    return first and not (any(rest) or has_number)


def _layout(sample: Sample, names: Sequence[str], first_line: int) -> Layout:
    heading = "".join(sample.lines[: first_line - 1]).encode()
    return Layout(sample.dialect, names, heading, tuple(sample.file.partition))


def _could_count(cells: Sequence[str]) -> bool:
    """Whether a row is the header 0, 1, 2, ... of pandas. A short one is more likely data."""
    numbers = [cell for cell in cells if cell]
    return len(numbers) > (5 if cells[0] else 1) and numbers == list(map(str, range(len(numbers))))


def _has_row_names(sample: Sample, names: Row, rows: Sequence[Row]) -> bool:
    """Whether each row starts with a quoted number that has no name, as from R's write.table."""
    return bool(rows) and all(
        len(row.cells) == len(names.cells) + 1
        and row.cells[0].isdigit()
        and row.cells[-1] != ""
        and sample.lines[row.line - 1].startswith('"')
        for row in rows
    )


def _may_pad(sample: Sample, schema: Schema, names: Sequence[str], first_line: int) -> bool:
    """Whether a short row can be taken to have lost its trailing tabs, and not some other cell."""
    widths = [len(row.cells) for row in sample.rows if row.line >= first_line]
    if sample.dialect.separator != "\t" or max(widths, default=0) < len(names):
        return False
    public = {name_key(column.name) for column in schema.public}
    is_public = [name_key(name) in public for name in names]
    return schema.stripped_tabs or (not schema.strict and is_public == sorted(is_public))


def _orders(schema: Schema, given: Sequence[str]) -> Iterator[tuple[Column, ...]]:
    """The orders that a file without a header may have, the likeliest first."""
    taken = any(name_key(column.name) == "id" for column in schema.columns)
    extra = _ROW_ID if taken else _ID
    for columns in header.orders(schema, given):
        yield columns
        # Without a partition's column and with an id, a row would be as wide as with the former.
        if columns in (schema.columns, schema.without_labels):
            yield from ((extra, *columns), (*columns, extra))


def _denies(file: File, rows: Sequence[Row], order: Sequence[Column]) -> bool:
    """Whether this order gives the first row another value than its partition's."""
    given = {name_key(name): value or "" for name, value in file.partition.items()}
    pairs = zip(order, rows[0].cells if rows else (), strict=False)
    return any(given.get(name_key(column.name), cell) != cell for column, cell in pairs)


def _typed(order: Sequence[Column]) -> list[tuple[int, str]]:
    is_binary = [c.type for c in order if c.kind == "label"] == ["binary"]
    kinds = ("label", "numeric", "weight")
    return [(i, c.kind if is_binary else "numeric") for i, c in enumerate(order) if c.kind in kinds]


def _misfit(rows: Sequence[Row], order: tuple[Column, ...], padded: bool) -> int:
    """How many rows contradict `order`, by their width, their types or their ids."""
    typed = _typed(order)
    extras = [i for i, c in enumerate(order) if c is _ID or c is _ROW_ID]
    seen: set[str] = set()

    def fits(cells: list[str]) -> bool:
        if any(cells[len(order) :]) or (len(cells) < len(order) and not padded):
            return False
        cells = cells + [""] * (len(order) - len(cells))
        for index in extras:
            # Nothing after a trailing id confirms the alignment, so it must look like one.
            if cells[index] in seen or not (cells[index].isdigit() if index else cells[index]):
                return False
            seen.add(cells[index])
        return all(_looks_like(kind, cells[index]) for index, kind in typed)

    return sum(not fits(row.cells) for row in rows)
