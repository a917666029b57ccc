"""The first rows of a delimited file, and the separator that they show."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from dpads.data.formats import header, textfile
from dpads.data.formats.cells import looks_like
from dpads.data.formats.textfile import TextStyle
from dpads.data.storage.file import File
from dpads.errors import InputError

_SEPARATORS = "\t,;|\x01"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 30

csv.field_size_limit(max(csv.field_size_limit(), textfile.MAX_LINE_BYTES))


class Dialect(NamedTuple):
    separator: str
    has_quotes: bool = True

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
        for index, row in enumerate(self.rows[:_MAX_TITLE_ROWS]):
            filled = [cell for cell in row.cells if cell]
            is_narrow = len(filled) <= 3 and 2 * len(filled) < widths[len(widths) * 3 // 4]
            if not is_narrow or looks_like("numeric", row.cells[0]):
                return self.rows[index:]
        return self.rows

    def find_header(self, names: Sequence[str]) -> Row | None:
        """The first row with enough of `names` to be neither data nor a title."""
        names = [name for name in names if not header.overlap(list(self.file.partition), [name])]
        enough = max(1, min(len(names), max(2, len(names) / 4)))
        rows = self.rows[:_MAX_TITLE_ROWS]
        return next((row for row in rows if header.overlap(row.cells, names) >= enough), None)

    def starts_with_header(self) -> bool:
        """Without a schema. A row of data must not pass, or its cells would be released as names.

        A header has no number. Or else its cells differ, and one is a word above a column of 0s
        and 1s, or above a column of numbers while no cell of the row could be a label.
        """
        first, *rest = (row.cells for row in self.table_rows[:_SAMPLE_ROWS])
        if not any(cell and looks_like("numeric", cell) for cell in first):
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
    """The blocks of `textfile.read_blocks`, with any escaped quote in its usual, doubled form."""
    for line, text in textfile.read_blocks(file, style.encoding, size):
        if style.quoting == "backslash":
            text = b"\\".join(piece.replace(b'\\"', b'""') for piece in text.split(b"\\\\"))
        yield line, text


def take_sample(file: File, style: TextStyle, rows: int = _SAMPLE_ROWS) -> Sample:
    blocks = text_blocks(file, style, size=max(1 << 18, rows << 9))
    text = next(blocks, (1, b""))[1].decode()
    if not text.strip():
        text += next(blocks, (1, b""))[1].decode()
    lines = [line + "\n" for line in text.split("\n")]
    has_quotes = style.quoting != "none"
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0]):
        dialect, parsed = Dialect(declared[1], has_quotes), ["\n", *lines[1:]]
    else:
        scores = {s: _regularity(lines, Dialect(s, has_quotes)) for s in _SEPARATORS}
        separator = max(scores, key=scores.__getitem__)
        first = next(_rows(lines, Dialect(" ", has_quotes)), None)
        if not scores[separator] and first and len(first.cells) > 1:  # Not one column of text.
            separator = " "
        dialect, parsed = Dialect(separator, has_quotes), lines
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
