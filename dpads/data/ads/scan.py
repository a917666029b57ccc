"""One pass over DATA: its blocks are encoded and worked on, and its sources are compared.

Threads share the blocks of this process. On a cluster, each worker reads some files of its own, and
sends back its results with what the comparisons need.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from dpads.data.ads.store import Store, open_stores, require_readable
from dpads.data.column import TRAINING_KINDS
from dpads.data.encoding import NumberCheck, encode, fingerprints
from dpads.data.formats import header
from dpads.data.formats.base import KeyedFormat, judge_shapes
from dpads.data.formats.block import Block
from dpads.data.formats.records import NoRowsError, format_of, read_records
from dpads.data.formats.user_spellings import Spellings
from dpads.data.repeats import SeenRows, row_hashes
from dpads.data.schema import Schema
from dpads.data.storage.file import File
from dpads.data.storage.sources import Data, Source, Sources, find_sources, is_store
from dpads.data.table import BLOCK_ROWS, LONG_BLOCK_ROWS, Table
from dpads.data.users import user_ids
from dpads.errors import InputError
from dpads.workers import Workers

_SECONDS_A_DAY = 86_400
_TASK_BYTES = 1 << 28  # Of files, at most, unless one file has more.
_TASKS_A_LANE = 4

# Of encoded rows and, unless they are from a store, their raw block. It may run on any thread.
Work = Callable[[Table, Block | None], Any]
# What a cluster's worker sends back of its results. It is told where their rows came from.
Finish = Callable[[Iterator[Any], SeenRows], Iterable[Any]]


class Found(NamedTuple):
    """The sources of DATA, and the stores among them."""

    sources: Sources
    stores: list[Store]

    @classmethod
    def find(cls, data: Data, warn: bool = True) -> Self:
        sources = find_sources(data, stores=True, warn=warn)
        return cls(sources, open_stores(sources))


class _Checks(NamedTuple):
    """What is gathered on the way, and judged at the end."""

    seen: SeenRows
    numbers: NumberCheck
    spellings: Spellings
    shapes: dict[Any, str] | None = None

    def extend(self, later: "_Checks") -> None:
        self.seen.extend(later.seen)
        self.numbers.extend(later.numbers)
        self.spellings.extend(later.spellings)
        if self.shapes is not None and later.shapes:
            self.shapes.update(later.shapes | self.shapes)


@dataclass(frozen=True, eq=False)
class Scan:
    """How DATA is read, and what is made of each block.

    Attributes:
        user_column: gives the tables' `users`. A row that has no value in it is refused unless
            `wanted` allows that.
        work: by default the result is the table.
        also: raw columns that `work` needs.
        checks_numbers: of a labelled log, unless a store hides some of them.
    """

    schema: Schema
    wanted: header.Wanted
    user_column: str | None = None
    work: Work = lambda table, _: table
    finish: Finish = lambda results, _: results
    also: Sequence[str] = ()
    checks_numbers: bool = False

    def results(
        self, found: Found, workers: Workers | None = None, seen: SeenRows | None = None
    ) -> Iterator[Any]:
        """In order. With the labels, sources that repeat each other's rows are refused at the end.

        Args:
            seen: learns where the rows come from.
        """
        workers = workers or Workers()
        self.require_readable(found, workers)
        compares = self.compares(found)
        checks = self._checks(seen or SeenRows())
        stores = iter(found.stores)
        with checks.seen.refusing_repeats(workers.scratch) if compares else nullcontext():
            for stored, sources in groupby(found.sources, is_store):
                if stored:
                    for store in islice(stores, len(list(sources))):
                        yield from self._of_store(store, found, checks.seen, workers)
                elif workers.is_cluster:
                    yield from self._on_cluster(list(sources), checks, compares, workers)
                else:
                    yield from self._of_files(Sources(sources), checks, compares, workers)
            checks.spellings.refuse_twins()
        if not found.stores:
            checks.numbers.refuse_lost()

    def require_readable(self, found: Found, workers: Workers) -> None:
        require_readable(found.stores, self.schema, self._wanted, self.user_column, workers)

    def compares(self, found: Found) -> bool:
        """A prediction is of one row alone, so rows to predict on may repeat."""
        return len(found.sources) > 1 and self.schema.labels[0].name in self.wanted.names

    @property
    def _wanted(self) -> header.Wanted:
        """With the user's column."""
        if not self.user_column:
            return self.wanted
        required = (*self.wanted.required, self.user_column)
        return replace(self.wanted, required=required, user=self.user_column)

    @property
    def _read(self) -> header.Wanted:
        """With the columns that are not encoded."""
        wanted = self._wanted
        required = tuple(dict.fromkeys([*wanted.required, *self.also]))
        optional = tuple(name for name in wanted.optional if name not in required)
        return replace(wanted, required=required, optional=optional)

    def _checks(self, seen: SeenRows) -> _Checks:
        return _Checks(seen, NumberCheck(self.schema), Spellings(self._wanted.user, self.schema))

    def _of_store(self, store: Store, found: Found, seen: SeenRows, workers: Workers) -> Iterator:
        store.announce(seen)
        work = partial(self._of_stored_rows, self.compares(found), workers.is_cluster)
        windows = store.table().windows(LONG_BLOCK_ROWS if workers.is_cluster else BLOCK_ROWS)
        for hashes, results in workers.map(work, list(windows)):
            seen.add_hashes(hashes)
            yield from results

    def _of_stored_rows(self, compares: bool, finishes: bool, rows: Table) -> tuple[Any, list]:
        """A result may be kept, so it gets a copy, which holds no file open."""
        hashes = hashes_of(rows, self.schema, self._wanted) if compares else None
        results = (self.work(block.with_each(np.array), None) for block in rows.blocks())
        return hashes, list(self.finish(results, SeenRows()) if finishes else results)

    def _of_files(
        self, sources: Sources, checks: _Checks, compares: bool, threads: Workers
    ) -> Iterator[Any]:
        wanted = self._wanted
        read = replace(self._read, shapes=checks.shapes)

        def of_block(block: Block) -> tuple:
            spellings = checks.spellings.of(block)
            table = self._encoded(block, wanted)
            hashes = hashes_of(table, self.schema, wanted) if compares else None
            return block, table, spellings, hashes, self.work(table, block)

        blocks = read_blocks(sources, self.schema, read, checks_spellings=False)
        for block, table, spellings, hashes, result in threads.map(of_block, blocks):
            checks.spellings.add(spellings, block.locate)
            checks.seen.add_block(block)
            checks.seen.add_hashes(hashes)
            if self.checks_numbers and table.labels is not None:
                checks.numbers.add(block, table)
            yield result

    def _on_cluster(
        self, sources: Sequence[Source], checks: _Checks, compares: bool, workers: Workers
    ) -> Iterator[Any]:
        tasks = list(_tasks(sources, _TASKS_A_LANE * workers.lanes))
        scan = replace(self, also=(*self.also, *self._first_keys(sources)))
        checks = checks._replace(shapes={})
        refusals = []
        # A frame is in this process already.
        readers = workers if all(isinstance(each, File) for each in sources) else Workers(threads=1)
        for answer in readers.map(partial(scan._task, compares), tasks):
            if isinstance(answer, NoRowsError):
                refusals.append(answer)
                continue
            checks.extend(answer[1])
            yield from answer[0]
        if len(refusals) == len(tasks):
            raise refusals[0]
        with _with_remedy(self.schema, self._read):
            judge_shapes(checks.shapes or {}, self._read, self.schema)

    def _first_keys(self, sources: Sequence[Source]) -> list[str]:
        """Rows with keys may leave out an optional column. All get those of the first rows."""
        first = next((s for s in sources if not (isinstance(s, File) and s.is_blank)), None)
        if first is None or not (self._read.optional and issubclass(format_of(first), KeyedFormat)):
            return []
        blocks = read_blocks(Sources(sources), self.schema, replace(self._read, shapes={}), False)
        return list(next(blocks).columns)

    def _task(self, compares: bool, sources: Sources) -> tuple[list, _Checks] | NoRowsError:
        checks = self._checks(SeenRows(io.BytesIO() if compares else None))._replace(shapes={})
        results = self._of_files(sources, checks, compares, Workers(threads=1))
        try:
            return list(self.finish(results, checks.seen)), checks
        except NoRowsError as error:  # Other tasks may have some.
            return error

    def _encoded(self, block: Block, wanted: header.Wanted) -> Table:
        schema = self.schema
        table = encode_wanted(block, schema, wanted)
        if not self.user_column:
            return table
        read = fingerprints if wanted.allows_no_user else user_ids
        ids = partial(read, missing=schema.markers, rules=schema.token_rules)
        return replace(table, users=block.convert(self.user_column, ids))


def _tasks(sources: Sequence[Source], wanted: int) -> Iterator[Sources]:
    """Runs of sources, with paths that hold in any working folder."""
    sizes = [source.size if isinstance(source, File) else _TASK_BYTES for source in sources]
    size = min(math.ceil(sum(sizes) / wanted), _TASK_BYTES) + 1
    numbers = np.cumsum([0, *sizes[:-1]]) // size
    for _, own in groupby(zip(numbers, sources, strict=True), itemgetter(0)):
        yield Sources(each.absolute() if isinstance(each, File) else each for _, each in own)


def hashes_of(rows: Table, schema: Schema, wanted: header.Wanted) -> np.ndarray:
    """Of the fields that tell rows apart. A store has them all, but a file only those wanted."""
    time = schema.find("time")

    def compared(table: Table) -> list[np.ndarray]:
        arrays = [table.public, table.labels, table.weights]
        if schema.sensitive and all(column.name in wanted.names for column in schema.sensitive):
            arrays.append(table.sensitive)
        if time and time.name in wanted.names and time.name not in wanted.uncompared:
            # By the day, so that a copy whose times were rounded is still one.
            arrays.append(None if table.times is None else table.times // _SECONDS_A_DAY)
        return [array for array in arrays if array is not None]

    return np.concatenate([row_hashes(compared(block)) for block in rows.blocks()])


def encode_wanted(block: Block, schema: Schema, wanted: header.Wanted) -> Table:
    """Encodes those of the block's columns that are wanted, and no others."""
    table = encode(block.select(name for name in wanted.names if name in block.columns), schema)
    user = schema.find("user")
    if wanted.owner is None or (user and user.name == wanted.owner):
        return table
    return replace(table, users=owners_of(block, wanted.owner, schema))


def owners_of(block: Block, column: str, schema: Schema) -> np.ndarray:
    """The fingerprint of each row's id in this column, or 0."""
    prints = partial(fingerprints, missing=schema.markers, rules=schema.token_rules)
    return block.convert(column, prints)


def read_blocks(
    data: Data, schema: Schema, wanted: header.Wanted, checks_spellings: bool = True
) -> Iterator[Block]:
    with _with_remedy(schema, wanted):
        yield from read_records(data, wanted, schema, checks_spellings)


@contextmanager
def _with_remedy(schema: Schema, wanted: header.Wanted) -> Iterator[None]:
    try:
        yield
    except header.MissingColumnsError as error:
        raise InputError(f"{error}{_remedy(error.names, schema, wanted)}") from None


def _remedy(missing: Sequence[str], schema: Schema, wanted: header.Wanted) -> str:
    needed = [c for c in schema.columns if c.kind in TRAINING_KINDS and c.name in missing]
    if needed and needed[0].kind == "consent":
        return " Training needs it, to know which rows to protect."
    if needed:
        return f" Training and evaluation need the {needed[0].kind}; only prediction does without."
    if set(missing) & set(schema.late_columns):
        return " A late label needs the time of each row, and of each conversion."
    if wanted.owner in missing:
        return " Personal offsets need each row's user, in the history and in the rows."
    if wanted.allows_no_user and wanted.user in missing:
        return (
            f" {wanted.user} tells the users apart. To protect single rows instead, train with "
            "--unit row, and with a schema that has no feature which the data lacks."
        )
    if set(missing) <= {column.name for column in schema.sensitive}:
        return " To score traffic that has no sensitive columns, pass --public-only."
    return ""
