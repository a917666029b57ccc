"""What a device stores for each workload, and how files become such records, without TensorFlow."""

import hashlib
import heapq
import json
import math
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from dpads.data.ads.reader import choose_schema, columns_for
from dpads.data.ads.scan import read_blocks
from dpads.data.apps.app_records import (
    FORMAT_VERSION,
    METADATA,
    parse_requests,
    read_request_blocks,
)
from dpads.data.apps.signals import CANDIDATE_SIGNALS, CONTEXT_SIGNALS, NO_CHOICE
from dpads.data.column import Column
from dpads.data.encoding import encode
from dpads.data.formats import cells
from dpads.data.formats.block import Block
from dpads.data.formats.header import MissingColumnsError, Wanted
from dpads.data.formats.nested import nested_fields
from dpads.data.formats.records import read_records
from dpads.data.formats.times import to_seconds
from dpads.data.formats.vectors import read_vectors
from dpads.data.repeats import SeenRows
from dpads.data.schema import Schema, name_key
from dpads.data.storage.sources import Data
from dpads.data.text import words_of
from dpads.errors import InputError, require_between, require_choice
from dpads.runs.folder import Release

Record = dict[str, Any]
MOST_CHARACTERS = 100_000  # Of a text, or of a row as JSON.


class RecordReader(ABC):
    """Reads DATA as one workload's records. It needs no TensorFlow.

    Attributes:
        options: the keywords of the constructor, beside the data.
    """

    options: ClassVar[tuple[str, ...]] = ()
    user_column: str | None = "user"

    def __init__(self, data: Data) -> None:
        self.data = data

    @staticmethod
    @abstractmethod
    def check(record: Mapping[str, Any]) -> None:
        """Refuses a record that no task could use."""

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """Raw rows, with the user column if the data has it."""

    @abstractmethod
    def records(self, block: Block) -> list[Record | None]:
        """For each row its record, or None if it holds nothing to learn from."""

    def of_device(self) -> list[Record]:
        """All records, which must be one user's."""
        records: list[Record] = []
        users: set[str] = set()
        with SeenRows().refusing_repeats() as seen:
            for block in self.blocks():
                own = self.records(block)
                seen.add_block(block, [np.array([hash(repr(record)) for record in own])])
                records += filter(None, own)
                users |= set(self._users(block)) - {""}
        if len(users) > 1:
            raise InputError(
                f"These records are of {len(users):,} users, and a device is one user's."
            )
        return records

    def of_users(self, count: int) -> list[list[Record]]:
        """The records of each of the `count` users whose ids have the least hashes, in that order.

        So no user's rows, nor their place in the data, decide which device another user gets.
        """
        found: dict[str, list[Record]] = {}
        for block in self.blocks():
            users = self._users(block)
            if "" in users:
                raise InputError(
                    f"{block.locate(users.index(''))} has no user, so it is no device's. The data "
                    "needs a user column with a value in every row."
                )
            chosen = heapq.nsmallest(count, {*found, *users}, key=_hash)
            found = {user: found.get(user, []) for user in chosen}
            rows = [row for row, user in enumerate(users) if user in found]
            if rows:
                for row, record in zip(rows, self.records(_take(block, rows)), strict=True):
                    found[users[row]] += [record] if record else []
        return list(found.values())

    def _users(self, block: Block) -> list[str]:
        if self.user_column not in block.columns:
            return [""] * block.rows
        return block.convert(str(self.user_column), cells.to_tokens).to_pylist()


def envelopes(block: Block, times: np.ndarray | None, has_metadata: bool = True) -> list[Record]:
    """Each row's `time` and `metadata`, as far as it has them."""
    found: list[Record] = [{} for _ in range(block.rows)]
    for record, time in zip(found, () if times is None else times.tolist(), strict=False):
        if not math.isnan(time):
            record["time"] = time
    if has_metadata and "metadata" in block.columns:
        fields = block.convert("metadata", read_metadata)
        for row, record in enumerate(found):
            record["metadata"] = {name: values[row] for name, values in fields.items()}
    return found


def read_metadata(raw: pa.Array) -> dict[str, list[str | None]]:
    """The metadata fields as text. They are not tokens, which would turn 18.0 into 18."""

    def text(value: object) -> str | None:
        return None if value is None else unicodedata.normalize("NFC", str(value)).strip() or None

    fields = nested_fields(raw, METADATA)
    return {
        name: list(map(text, cells.plain(values).to_pylist())) for name, values in fields.items()
    }


def _known(names: Sequence[str], values: np.ndarray) -> dict[str, float]:
    return {name: float(v) for name, v in zip(names, values, strict=True) if not np.isnan(v)}


def check_envelope(record: Mapping[str, Any], body: str) -> None:
    """Refuses a record that is anything but its `body`, a `time` and `metadata`."""
    keys = {body, "time", "metadata"}
    if not (isinstance(record, Mapping) and body in record and record.keys() <= keys):
        raise InputError(f'It must have "{body}", and may have "time" and "metadata".')
    if record.get("time") is not None:
        require_between("Its time", record["time"], -1e18, 1e18)
    metadata = record.get("metadata") or {}
    is_known = isinstance(metadata, dict) and metadata.keys() <= set(METADATA)
    if not (is_known and all(isinstance(value, str | None) for value in metadata.values())):
        raise InputError(f"Its metadata may have {' and '.join(METADATA)}, as texts.")


def _hash(user: str) -> bytes:
    return hashlib.sha256(user.encode()).digest()


def _take(block: Block, rows: list[int]) -> Block:
    columns = {name: cells.plain(raw).take(rows) for name, raw in block.columns.items()}
    return Block(columns, len(rows), lambda row: block.locate(rows[row]))


class AppReader(RecordReader):
    """A record of app selection is a request and the user's choice."""

    @staticmethod
    def check(record: Mapping[str, Any]) -> None:
        """An app may store any record, and a task leaves out those that it cannot read."""

    def blocks(self) -> Iterator[Block]:
        found = read_request_blocks(self.data, ["choice"], ["user", "time", "metadata"])
        return (block for block, _, _ in found)

    def records(self, block: Block) -> list[Record | None]:
        requests, fields = parse_requests(block)
        names = iter(cells.to_tokens(fields["app"]).to_pylist())
        times = block.convert("time", to_seconds) if "time" in block.columns else None
        records: list[Record | None] = []
        for row, envelope in enumerate(envelopes(block, times)):
            present = requests.candidates[row][requests.present[row] > 0]
            listed = [{"app": next(names), **_known(CANDIDATE_SIGNALS, own)} for own in present]
            choice = requests.choice[row]
            request = {
                "features": _known(CONTEXT_SIGNALS, requests.context[row]),
                "candidates": listed,
                "choice": None if choice == NO_CHOICE else listed[choice]["app"],
            }
            records.append({"version": FORMAT_VERSION, **request, "metadata": {}, **envelope})
        return records


class TextReader(RecordReader):
    """A keyboard's record is a `text` as it was typed, so that any vocabulary can read it."""

    options = ("text_column", "user_column")

    def __init__(self, data: Data, text_column: str = "text", user_column: str = "user") -> None:
        super().__init__(data)
        self._text_column = text_column
        self.user_column = user_column

    @staticmethod
    def check(record: Mapping[str, Any]) -> None:
        check_envelope(record, "text")
        if not (isinstance(record["text"], str) and len(record["text"]) <= MOST_CHARACTERS):
            raise InputError(f"Its text must be a string of up to {MOST_CHARACTERS:,} characters.")

    def blocks(self) -> Iterator[Block]:
        user = str(self.user_column)
        wanted = Wanted((self._text_column,), (user, "time", "metadata"), user=user)
        try:
            yield from read_records(self.data, wanted)
        except MissingColumnsError as error:
            raise InputError(f"{error} Name another with --text-column.") from None

    def records(self, block: Block) -> list[Record | None]:
        """A long text is cut, and one without words is left out."""
        texts = block.convert(self._text_column, cells.to_tokens).to_pylist()
        times = block.convert("time", to_seconds) if "time" in block.columns else None
        return [
            {"text": text[:MOST_CHARACTERS], **envelope} if words_of(text) else None
            for text, envelope in zip(texts, envelopes(block, times), strict=True)
        ]


class AdReader(RecordReader):
    """An ad's record is a `row` of raw cells by column, so that any schema can read it.

    `schema` is a `Schema`, a built-in one's name, a TOML file or a run; by default it is detected.
    """

    options = ("schema",)

    def __init__(self, data: Data, schema: Schema | str | PathLike[str] | None = None) -> None:
        super().__init__(data)
        if isinstance(schema, str | PathLike) and Path(schema).is_dir():
            schema = Release.open(Path(schema)).schema()
        self._schema = choose_schema(data, schema)
        self._time = self._schema.find("time")
        user = self._schema.find("user")
        self.user_column = user.name if user else None
        self._has_metadata = "metadata" not in {name_key(c.name) for c in self._schema.columns}

    @staticmethod
    def check(record: Mapping[str, Any]) -> None:
        check_envelope(record, "row")
        row = record["row"]
        if not (isinstance(row, dict) and row and all(isinstance(name, str) for name in row)):
            raise InputError("Its row must be a dictionary of cells by their columns' names.")
        for name, cell in row.items():
            if not all(map(_is_plain, cell if isinstance(cell, list) else [cell])):
                raise InputError(
                    f"Its cell {name} must be a text, a finite number, None or a list of those."
                )
        if len(set(map(name_key, row))) < len(row):
            raise InputError("Two of its columns' names differ only in case or punctuation.")
        if len(json.dumps(row)) > MOST_CHARACTERS:
            raise InputError(f"Its row has over {MOST_CHARACTERS:,} characters.")

    def blocks(self) -> Iterator[Block]:
        optional = [self._time.name] if self._time else []
        optional += ["metadata"] if self._has_metadata else []
        wanted = replace(columns_for(self._schema), optional=tuple(optional), user=self.user_column)
        return read_blocks(self.data, self._schema, wanted)

    def records(self, block: Block) -> list[Record | None]:
        """The labels, the weight and the features. No other column is kept."""
        times = encode(block, self._schema).times  # It refuses what training would.
        names = columns_for(self._schema).required
        columns = {
            column.name: block.convert(column.name, partial(self._cells, column))
            for column in self._schema.columns
            if column.name in names
        }
        return [
            {"row": {name: values[row] for name, values in columns.items()}, **envelope}
            for row, envelope in enumerate(envelopes(block, times, self._has_metadata))
        ]

    def _cells(self, column: Column, raw: pa.Array) -> list[Any]:
        """Values that JSON holds, and that are encoded as `raw` is."""
        schema = self._schema
        raw = cells.plain(raw)
        if column.kind in ("label", "weight", "numeric"):
            if column.kind == "label" and schema.is_binary:
                return cells.to_labels(raw).tolist()
            numbers = cells.to_numbers(raw, schema.missing, schema.decimal, column.whole)
            return [None if math.isnan(number) else number for number in numbers.tolist()]
        if column.kind == "vector":
            return read_vectors(raw, column, schema).tolist()
        if not cells.is_list(raw):
            return cells.to_text(raw, schema.token_rules).to_pylist()
        items = iter(cells.to_text(raw.flatten(), schema.token_rules).to_pylist())
        return [[next(items) for _ in range(size or 0)] for size in raw.value_lengths().to_pylist()]


def _is_plain(cell: object) -> bool:
    return math.isfinite(cell) if isinstance(cell, float) else isinstance(cell, str | int | None)


READERS: dict[str, type[RecordReader]] = {"apps": AppReader, "gboard": TextReader, "ads": AdReader}


def reader_of(workload: str, data: Data, options: Mapping[str, Any]) -> RecordReader:
    require_choice("The task", workload, READERS)
    for name in options.keys() - READERS[workload].options:
        raise InputError(f"--{name.replace('_', '-')} does not apply to the task {workload}.")
    return READERS[workload](data, **options)
