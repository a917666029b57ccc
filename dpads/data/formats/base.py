"""What a file format provides, and how its parts become blocks. `records.py` lists the formats."""

import logging
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dpads.data.formats import doubts, header
from dpads.data.formats.block import Block
from dpads.data.formats.cells import plain
from dpads.data.formats.header import Wanted
from dpads.data.formats.nested import as_number, to_array
from dpads.data.formats.textfile import TextStyle
from dpads.data.schema import Schema, name_key
from dpads.data.storage.sources import Source, describe, partition_of
from dpads.data.table import BLOCK_ROWS

BLOCK_BYTES = 1 << 24

log = logging.getLogger(__name__)


class Place(NamedTuple):
    """Where some rows stand: `numbers` count the source's lines, rows or records."""

    source: Source
    unit: str
    numbers: Sequence[int]


class Part(NamedTuple):
    """The wanted columns that the files hold, and the places of their rows in order."""

    table: pa.Table
    places: Sequence[Place]
    untyped: bool = False  # Whether it is delimited text.
    keys: Collection[str] = ()  # All that the rows of a `KeyedFormat` have, wanted or not.


def blocks_of(parts: Iterable[Part], wanted: Wanted) -> Iterator[Block]:
    """Joins neighbours whose columns have the same types, and adds the partition columns."""
    pending: list[Part] = []
    rows = size = 0
    kind = None
    for part in parts:
        own_kind = part.table.schema, part.untyped, tuple(partition_of(part.places[0].source))
        own_rows = sum(len(place.numbers) for place in part.places)
        if pending and (own_kind != kind or rows + own_rows > BLOCK_ROWS):
            yield _block(pending, wanted)
            pending = []
            rows = 0
            size = 0
        if own_rows:
            pending.append(part)
            kind = own_kind
            rows += own_rows
            size += part.table.get_total_buffer_size()
        if rows >= BLOCK_ROWS or size >= BLOCK_BYTES:
            yield _block(pending, wanted)
            pending = []
            rows = 0
            size = 0
    if pending:
        yield _block(pending, wanted)


def _block(parts: Sequence[Part], wanted: Wanted) -> Block:
    table = pa.concat_tables(part.table for part in parts)
    columns = dict(zip(table.column_names, map(_joined, table.columns), strict=True))
    places = [place for part in parts for place in part.places]
    counts = [len(place.numbers) for place in places]
    starts = [0, *accumulate(counts)]
    for name, key in wanted.among(tuple(partition_of(places[0].source))).items():
        if name not in columns:
            values = to_array([partition_of(place.source)[key] for place in places])
            columns[name] = values.take(np.repeat(np.arange(len(places)), counts))
    located = [(describe(place.source), place.unit, place.numbers) for place in places]

    def locate(row: int) -> str:
        index = bisect_right(starts, row) - 1
        source, unit, numbers = located[index]
        return f"{source}, {unit} {numbers[row - starts[index]]}"

    sources = [(source, numbers) for source, _, numbers in located]
    untyped = frozenset(table.column_names if parts[0].untyped else ())
    return Block(columns, starts[-1], locate, sources, untyped)


def _joined(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    # Dictionaries are decoded, because their union may not fit the type of their indices.
    is_coded = pa.types.is_dictionary(column.type)
    return pa.concat_arrays(list(map(plain, column.chunks)) if is_coded else column.chunks)


class Preview(NamedTuple):
    """The first rows, whether their names are the log's own, and the columns without a type."""

    columns: dict[str, pa.Array]
    has_header: bool = True
    text: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Format(ABC):
    """A reader of one source, whose columns are found by name."""

    source: Any

    @staticmethod
    @abstractmethod
    def matches(source: Any) -> bool:
        """Whether `source` is in this format, judged by its content."""

    @abstractmethod
    def column_names(self) -> Sequence[Any]: ...

    @abstractmethod
    def read(self, wanted: Wanted, schema: Schema | None) -> Iterator[Part]:
        """The wanted columns. With a schema, columns without names are taken in its order."""

    @classmethod
    def read_all(
        cls, sources: Iterable[Any], wanted: Wanted, schema: Schema | None
    ) -> Iterator[Part]:
        """Sources of this format, one after another."""
        for source in sources:
            yield from cls(source).read(wanted.beside(tuple(partition_of(source))), schema)

    def find_schema(self, candidates: Iterable[Schema]) -> Schema | None:
        """The first that fits. A wrong guess would make columns public, so the test is strict."""
        names = tuple(self.column_names())
        given = tuple(partition_of(self.source))
        for schema in candidates:
            if header.resembles([*header.under(schema, names, given), *given], schema):
                return schema
        return None

    def preview(self, rows: int, style: TextStyle) -> Preview:
        """Up to `rows` rows, from which a schema is drafted."""
        names = tuple(name for name in map(str, self.column_names()) if not header.is_index(name))
        part = next(self.read(Wanted((), names), None), None)
        table = part.table[:rows] if part else pa.table(dict.fromkeys(names, pa.nulls(0)))
        return Preview({name: table[name].combine_chunks() for name in table.column_names})


class ColumnarFormat(Format):
    """A format that stores named, typed columns. A subclass lists them and reads them."""

    @abstractmethod
    def batches(self, column_indices: list[int]) -> Iterator[list[pa.Array]]:
        """One array for each of these columns, up to `BLOCK_ROWS` rows at a time."""

    def read(self, wanted: Wanted, schema: Schema | None) -> Iterator[Part]:
        names = tuple(self.column_names())
        if schema:
            names = header.under(schema, names, tuple(partition_of(self.source)))
        found = header.positions(names, wanted, describe(self.source))
        start = 1
        for arrays in self.batches(list(found.values()) or [0]):  # Any column counts the rows.
            numbers = range(start, start + len(arrays[0]))
            start = numbers.stop
            table = pa.Table.from_arrays(arrays[: len(found)], list(found))
            yield Part(table, [Place(self.source, "row", numbers)])


class KeyedFormat(Format):
    """A format whose rows name their own values, and leave out those that are missing."""

    @classmethod
    def read_all(
        cls, sources: Iterable[Source], wanted: Wanted, schema: Schema | None
    ) -> Iterator[Part]:
        """Ends with `judge_shapes`, unless `wanted` collects those."""
        seen: set[str] = set()
        shapes: dict[_Shape, str] = {} if wanted.shapes is None else wanted.shapes
        for source in sources:
            partition = partition_of(source)
            own: set[str] = set()
            keys: set[str] = set()
            given = {n: partition[key] for n, key in wanted.among(tuple(partition)).items()}
            for part in cls(source).read(wanted.beside(tuple(partition)), schema):
                own.update(part.table.column_names)
                keys.update(map(name_key, part.keys))
                expected = (seen | own | set(wanted.required)) - given.keys()
                names = [name for name in wanted.names if name in expected]
                rows = len(part.places[0].numbers)
                yield Part(_completed(part.table, rows, names, given, schema), part.places)
            if not own and not set(wanted.required) <= given.keys():
                raise header.MissingColumnsError(str(source), wanted.required)
            seen |= own | given.keys()
            shapes.setdefault(_Shape(frozenset((*own, *given)), frozenset(keys)), str(source))
        if wanted.shapes is None:
            judge_shapes(shapes, wanted, schema)


class _Shape(NamedTuple):
    """The wanted columns that a file has, and the `name_key` of each of its keys."""

    columns: frozenset[str]
    keys: frozenset[str]


def judge_shapes(shapes: dict[_Shape, str], wanted: Wanted, schema: Schema | None) -> None:
    """Refuses a required column that no row had."""
    missing = [name for name in wanted.required if all(name not in s.columns for s in shapes)]
    if shapes and missing:
        raise header.MissingColumnsError(next(iter(shapes.values())), missing)
    for name in wanted.required:
        _check_absence(name, shapes, schema)


def _check_absence(name: str, shapes: dict[_Shape, str], schema: Schema | None) -> None:
    """Writers leave out nulls, so a file may lack a column. A key in its stead may be a new name.

    `shapes` has the first file of each shape.
    """
    lacking = {shape: file for shape, file in shapes.items() if name not in shape.columns}
    if not lacking:
        return
    if schema:
        known = {key for shape in shapes.keys() - lacking.keys() for key in shape.keys}
        known |= {name_key(column.name) for column in schema.columns}
        for shape, file in lacking.items():
            if not shape.keys <= known:
                doubts.refuse_if_strict(
                    f"No row of {file} has {name}, but it has {min(shape.keys - known)}, which the "
                    f"files with {name} lack. If that is one column, give it one key in all files. "
                    'If not, list the other in the schema as "ignored".',
                    schema,
                )
    log.warning(f"No row of {next(iter(lacking.values()))} has {name}, so it is missing there.")


def holds_numbers(schema: Schema | None, name: object) -> bool:
    column = schema.named(str(name)) if schema else None
    return column is not None and column.kind in ("numeric", "label", "weight", "time")


def _completed(
    table: pa.Table, rows: int, names: Sequence[str], given: dict[str, Any], schema: Schema | None
) -> pa.Table:
    """With all of `names`, and with its partition's value where a row has none."""
    own = dict(zip(table.column_names, table.columns, strict=True))
    for name in own.keys() & given.keys():
        if own[name].null_count:
            values = [given[name] if v is None else v for v in own[name].to_pylist()]
            own[name] = to_array(values, as_number if holds_numbers(schema, name) else None)
    return pa.table(dict.fromkeys(names, pa.nulls(rows)) | own)
