"""Reads ad logs: from DATA and a schema to encoded rows."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpads.data.ads.store import (
    Store,
    blocks_of,
    collect,
    join,
    open_stores,
    require_readable,
    with_rules_of,
    write_store,
)
from dpads.data.encoding import NumberCheck, encode, fingerprints
from dpads.data.formats import header
from dpads.data.formats.block import Block
from dpads.data.formats.records import find_schema, read_records
from dpads.data.labels import warn_of_low_bounds
from dpads.data.repeats import SeenRows, share_rows
from dpads.data.schema import BUILT_IN_NAMES, TRAINING_KINDS, Column, Schema
from dpads.data.storage.sources import Data, Source, Sources, describe, find_sources, is_store
from dpads.data.table import Digest, Table
from dpads.data.users import user_ids
from dpads.errors import InputError
from dpads.prefetch import prefetched

log = logging.getLogger(__name__)

_SECONDS_A_DAY = 86_400


def read_table(
    data: Data,
    schema: Schema,
    wanted: header.Wanted | None = None,
    scratch: Path | None = None,
    user_column: str | None = None,
    for_training: bool = True,
) -> Table:
    """All rows, encoded; by default their label and every feature. See `store.collect`."""
    found = _Found.find(data)
    wanted = wanted or columns_for(schema)
    tables = found.tables(schema, wanted, user_column, scratch, for_training=for_training)
    if len(found.stores) < len(found.sources):
        return collect(tables, scratch)
    deque(tables, maxlen=0)  # Checks the stores, whose features then stay where they are.
    return join(found.stores, scratch)


def read_tables(
    data: Data, schema: Schema, wanted: header.Wanted, user_column: str | None = None
) -> Iterator[Table]:
    """Blocks of encoded rows, from raw sources and prepared stores alike.

    `user_column` gives the tables' `users`, and a row that has no value in it is refused unless
    `wanted` allows that. If the labels are wanted, so are sources that repeat each other's rows,
    after the last block.
    """
    return _Found.find(data).tables(schema, wanted, user_column)


def read_evaluation(
    data: Data, schema: Schema, trained: Table, sensitive: bool = True, scratch: Path | None = None
) -> Table:
    """The rows on which to evaluate a model of the rows `trained`."""
    wanted = columns_for(schema, sensitive=sensitive)
    table = read_table(data, schema, wanted, scratch, for_training=False)
    if share_rows(_compared(trained, schema, wanted), _compared(table, schema, wanted), scratch):
        log.warning(
            "The evaluation data has rows of the training data, so its figures overrate the "
            "model. Evaluate on other rows, or use a holdout."
        )
    return table


def read_time_column(data: Data, schema: Schema) -> np.ndarray:
    """Each row's time, or NaN, in a pass that reads no other column."""
    wanted = header.Wanted(tuple(c.name for c in schema.columns if c.kind == "time"))
    tables = _Found.find(data, warn=False).tables(schema, wanted)
    return np.concatenate([np.array(table.times) for table in tables])


def read_by_user(data: Data, schema: Schema) -> tuple[Table, np.ndarray]:
    """All rows, and each one's user. A row without a user is refused."""
    user = schema.find("user")
    if user is None:
        raise InputError(
            f"Training by user needs a user column, and the schema {schema.name} has none."
        )
    table = read_table(data, schema, user_column=user.name)
    return table, np.asarray(table.users)


def prepare(data: Data, out: str | PathLike[str], schema: Schema | str | None = None) -> int:
    """Encodes a log once, into a store that is read like any other DATA. Returns its rows.

    The store is as secret as the log. The label may be absent, for rows to predict on.
    """
    found = _Found.find(data)
    chosen = with_rules_of(found.stores, found.choose_schema(schema))
    seen = SeenRows()
    wanted = _features_and_optional_columns(chosen)
    tables = found.tables(chosen, wanted, seen=seen, for_training=True)
    return write_store(Path(out), chosen, tables, seen)


def summarize(data: Data, schema: Schema) -> dict[str, Any]:
    """Counts and a digest of the encoded rows, in one pass. The label may be absent."""
    found = _Found.find(data)
    schema = with_rules_of(found.stores, schema)
    rows = 0
    labelled = True
    digest = Digest()
    positives = np.zeros(len(schema.labels), int)
    bounds = np.array([label.bound for label in schema.labels], np.float32)
    at_max = np.zeros_like(positives)
    for table in found.tables(schema, _features_and_optional_columns(schema), for_training=True):
        digest.update(table)
        rows += len(table)
        if table.labels is None:
            labelled = False
        else:
            positives += np.count_nonzero(table.labels > 0, axis=0)
            at_max += np.count_nonzero(table.labels >= bounds, axis=0)
    warn_of_low_bounds(schema, positives, at_max)
    by_label = {c.name: count for c, count in zip(schema.labels, positives.tolist(), strict=True)}
    counted = by_label[schema.label.name] if schema.is_binary else by_label
    return {
        "schema": schema.name,
        "rows": rows,
        "positives": counted if labelled else None,
        "public": [column.name for column in schema.public],
        "sensitive": [column.name for column in schema.sensitive],
        "digest": digest.hex(),
    }


def columns_for(
    schema: Schema, *, label: bool = True, sensitive: bool = True, also: Sequence[str] = ()
) -> header.Wanted:
    """With `label`, they include all labels and the weight."""
    columns = [*(_for_training(schema) if label else ()), *schema.public]
    if sensitive:
        columns += schema.sensitive
    return header.Wanted((*(column.name for column in columns), *also))


def columns_to_score(
    schema: Schema, label: bool, sensitive: bool, owner: str | None = None
) -> header.Wanted:
    """What a trained model needs, and the `owner` column. It does without its unread features.

    With `label` those are read where they are present, since an evaluation groups rows by user.
    """
    names = columns_for(schema, label=label, sensitive=sensitive).required
    read = [name for name in names if name not in schema.unread]
    required = tuple(dict.fromkeys([*read, *filter(None, [owner])])) or names
    optional = tuple(name for name in names if label and name not in required)
    return header.Wanted(required, optional, owner=owner)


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


def read_blocks(data: Data, schema: Schema, wanted: header.Wanted) -> Iterator[Block]:
    try:
        yield from read_records(data, wanted, schema)
    except header.MissingColumnsError as error:
        raise InputError(f"{error}{_remedy(error.names, schema, wanted)}") from None


def choose_schema(data: Data, schema: Schema | str | PathLike[str] | None) -> Schema:
    """The schema that was asked for, or else the built-in one that the data has."""
    return _Found.find(data, warn=False).choose_schema(None) if schema is None else _loaded(schema)


@dataclass(frozen=True)
class _Found:
    """The sources of DATA, and the stores among them."""

    sources: list[Source]
    stores: list[Store]

    @classmethod
    def find(cls, data: Data, warn: bool = True) -> "_Found":
        sources = find_sources(data, stores=True, warn=warn)
        return cls(sources, open_stores(sources))

    def choose_schema(self, schema: Schema | str | PathLike[str] | None) -> Schema:
        if schema is not None:
            return _loaded(schema)
        if is_store(self.sources[0]):
            return self.stores[0].schema
        raw = [source for source in self.sources if not is_store(source)]
        found = find_schema(raw, map(Schema.load, BUILT_IN_NAMES))
        if found is None:
            raise InputError(
                f"{describe(raw[0])} is not in a built-in format ({', '.join(BUILT_IN_NAMES)}). "
                "Pass --schema with a TOML file. To draft one, run: dpads inspect DATA --draft "
                "schema.toml --label COLUMN"
            )
        return found

    def tables(
        self,
        schema: Schema,
        wanted: header.Wanted,
        user_column: str | None = None,
        scratch: Path | None = None,
        seen: SeenRows | None = None,
        for_training: bool = False,
    ) -> Iterator[Table]:
        """See `read_tables`. `seen` learns where the rows come from.

        `for_training` checks the numbers of a labelled log, unless a store hides some of them.
        """
        if user_column:
            wanted = replace(wanted, required=(*wanted.required, user_column), user=user_column)
        require_readable(self.stores, schema, wanted, user_column)
        # A prediction is of one row alone, so rows to predict on may repeat.
        compares = len(self.sources) > 1 and schema.labels[0].name in wanted.names
        seen = seen or SeenRows()
        numbers = NumberCheck(schema)
        stores = iter(self.stores)
        with seen.refusing_repeats(scratch) if compares else nullcontext():
            for stored, sources in groupby(self.sources, is_store):
                if stored:
                    for store in islice(stores, len(list(sources))):
                        store.announce(seen)
                        for table in blocks_of(store, is_alone=len(self.sources) == 1):
                            seen.add_rows(_compared(table, schema, wanted))
                            yield table
                    continue
                for block in prefetched(read_blocks(Sources(sources), schema, wanted)):
                    table = _encoded(block, schema, wanted, user_column)
                    seen.add_block(block, _compared(table, schema, wanted))
                    if for_training and table.labels is not None and not self.stores:
                        numbers.add(block, table)
                    yield table
        numbers.refuse_lost()


def _loaded(schema: Schema | str | PathLike[str]) -> Schema:
    return schema if isinstance(schema, Schema) else Schema.load(schema)


def _encoded(block: Block, schema: Schema, wanted: header.Wanted, user_column: str | None) -> Table:
    table = encode_wanted(block, schema, wanted)
    if not user_column:
        return table
    read = fingerprints if wanted.allows_no_user else user_ids
    ids = partial(read, missing=schema.markers, rules=schema.token_rules)
    return replace(table, users=block.convert(user_column, ids))


def _compared(table: Table, schema: Schema, wanted: header.Wanted) -> list[np.ndarray]:
    """The fields that tell rows apart. A store has them all, but a file only those wanted."""
    time = schema.find("time")
    arrays = [table.public, table.labels, table.weights]
    if schema.sensitive and all(column.name in wanted.names for column in schema.sensitive):
        arrays.append(table.sensitive)
    if time and time.name in wanted.names and time.name not in wanted.uncompared:
        # By the day, so that a copy whose times were rounded is still one.
        arrays.append(None if table.times is None else table.times // _SECONDS_A_DAY)
    return [array for array in arrays if array is not None]


def _features_and_optional_columns(schema: Schema) -> header.Wanted:
    optional = [*_for_training(schema), *filter(None, [schema.find("time")])]
    required = columns_for(schema, label=False).required
    user = schema.find("user")
    names = tuple(column.name for column in optional)
    return header.Wanted(required, names, user=user.name if user else None)


def _for_training(schema: Schema) -> list[Column]:
    return [column for column in schema.columns if column.kind in TRAINING_KINDS]


def _remedy(missing: Sequence[str], schema: Schema, wanted: header.Wanted) -> str:
    needed = [column for column in _for_training(schema) if column.name in missing]
    if needed:
        return f" Training and evaluation need the {needed[0].kind}; only prediction does without."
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
