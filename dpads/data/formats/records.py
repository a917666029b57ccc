"""Reads named columns from DATA. A source is read by the first of `FORMATS` that matches it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import pyarrow as pa

from dpads.data.formats import doubts, header
from dpads.data.formats.base import Format, Preview, blocks_of
from dpads.data.formats.block import Block
from dpads.data.formats.cells import plain
from dpads.data.formats.delimited import Delimited
from dpads.data.formats.frames import ArrowTable, Frame
from dpads.data.formats.json_lines import JsonLines
from dpads.data.formats.parquet import DeltaParquet, Parquet
from dpads.data.formats.textfile import TextStyle
from dpads.data.formats.tfrecord import TfRecord
from dpads.data.formats.user_spellings import Spellings
from dpads.data.schema import Schema, name_key
from dpads.data.storage.file import File, fetched
from dpads.data.storage.sources import Data, Source, describe, find_sources, partition_of
from dpads.errors import InputError

FORMATS: list[type[Format]] = [
    Frame,
    ArrowTable,  # Those below are only asked about files.
    DeltaParquet,
    Parquet,
    TfRecord,
    JsonLines,
    Delimited,  # Last, because it matches any file.
]

PREVIEW_ROWS = 20_000
_PREVIEW_FILES = 200


class NoRowsError(InputError):
    """The sources are blank, or hold only names."""


def format_of(source: Source) -> type[Format]:
    return next(kind for kind in FORMATS if kind.matches(source))


def read_records(
    data: Data, wanted: header.Wanted, schema: Schema | None = None, checks_spellings: bool = True
) -> Iterator[Block]:
    """Blocks that are not empty. With a schema, columns without names are taken in its order.

    Without `checks_spellings`, the caller must give the users' ids to `Spellings`.
    """
    doubts.start_read()
    sources = find_sources(data)
    groups = groupby(_filled(sources), format_of)
    parts = chain.from_iterable(kind.read_all(own, wanted, schema) for kind, own in groups)
    spellings = Spellings(wanted.user if checks_spellings else None, schema)
    block = None
    for block in blocks_of(parts, wanted):
        spellings.add(spellings.of(block), block.locate)
        yield block
    spellings.refuse_twins()
    if block is None:
        raise NoRowsError(f"{describe(sources[0])} has no rows.")


def find_schema(sources: Sequence[Source], candidates: Iterable[Schema]) -> Schema | None:
    source = next(_filled(sources))
    return format_of(source)(source).find_schema(candidates)


def preview(data: Data, style: TextStyle | None = None) -> Preview:
    """The first rows of the first file that has any, and of the next ones with the same types."""
    first = None
    tables = []
    rows = 0
    for source in islice(_filled(find_sources(data, warn=False)), _PREVIEW_FILES):
        own = _preview(source, PREVIEW_ROWS - rows, style or TextStyle())
        table = pa.table({name: plain(cells) for name, cells in own.columns.items()})
        if not rows:
            first = own
            tables = [table]
        elif table.schema == tables[0].schema:
            tables.append(table)
        rows = sum(map(len, tables))
        if rows >= PREVIEW_ROWS:
            break
    assert first
    joined = pa.concat_tables(tables)
    return first._replace(columns={name: joined[name].combine_chunks() for name in first.columns})


def _filled(sources: Sequence[Source]) -> Iterator[Source]:
    """Leaves out the blank files that a writer makes for an empty part."""
    is_first = True
    for source in fetched(sources):
        if not (isinstance(source, File) and source.is_blank):
            is_first = False
            yield source
    if is_first:
        raise NoRowsError(f"{describe(sources[0])} is empty.")


def _preview(source: Source, rows: int, style: TextStyle) -> Preview:
    columns, has_header, text = format_of(source)(source).preview(rows, style)
    rows = max(map(len, columns.values()), default=0)
    keys = set(map(name_key, columns))
    given = {k: v for k, v in partition_of(source).items() if name_key(k) not in keys}
    text |= {name for name, value in given.items() if isinstance(value, str | None)}
    added = {k: pa.repeat((v or "") if k in text else v, rows) for k, v in given.items()}
    return Preview(columns | added, has_header, text)
