"""Reads ad logs: from DATA and a schema to encoded rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpads.data.ads.store import Store, collect, write_store
from dpads.data.ads.stores import blocks_of, join, open_stores, parts_of, with_rules_of
from dpads.data.encoding import encode
from dpads.data.formats import header
from dpads.data.formats.block import Block
from dpads.data.formats.records import find_schema, read_records
from dpads.data.schema import BUILT_IN_NAMES, TRAINING_KINDS, Column, Schema
from dpads.data.storage.sources import Data, describe, find_sources, is_store
from dpads.data.table import Digest, Table
from dpads.data.users import user_ids
from dpads.errors import InputError
from dpads.prefetch import prefetched


def read_table(
    data: Data,
    schema: Schema,
    wanted: header.Wanted | None = None,
    scratch: Path | None = None,
    user_column: str | None = None,
) -> Table:
    """All rows, encoded; by default their label and every feature. See `store.collect`."""
    wanted, sources = wanted or columns_for(schema), find_sources(data, stores=True)
    if len(paths := list(filter(is_store, sources))) == len(sources):
        return join(open_stores(paths, schema, wanted, user_column), scratch)
    return collect(read_tables(sources, schema, wanted, user_column), scratch)


def read_tables(
    data: Data, schema: Schema, wanted: header.Wanted, user_column: str | None = None
) -> Iterator[Table]:
    """Blocks of encoded rows, from raw sources and prepared stores alike.

    `user_column` gives the tables' `users`, and a row that has no value in it is refused.
    """
    if user_column:
        wanted = replace(wanted, required=(*wanted.required, user_column))
    found = find_sources(data, stores=True)
    stores = iter(open_stores(list(filter(is_store, found)), schema, wanted, user_column))
    for stored, sources in groupby(found, is_store):
        if stored:
            for _ in sources:
                yield from blocks_of(next(stores), is_alone=len(found) == 1)
            continue
        for block in prefetched(read_blocks(list(sources), schema, wanted)):
            table = encode(block, schema)
            if user_column:
                ids = partial(user_ids, missing=schema.missing, rules=schema.token_rules)
                users = block.convert(user_column, ids)
                table = replace(table, users=users)
            yield table


def read_by_user(data: Data, schema: Schema) -> tuple[Table, np.ndarray]:
    """All rows, and each one's user. A row without a user is refused."""
    if (user := schema.find("user")) is None:
        raise InputError(
            f"Training by user needs a user column, and the schema {schema.name} has none."
        )
    table = read_table(data, schema, user_column=user.name)
    return table, np.asarray(table.users)


def prepare(data: Data, out: str | PathLike[str], schema: Schema | str | None = None) -> int:
    """Encodes a log once, into a store that is read like any other DATA. Returns its rows.

    The store is as secret as the log. The label may be absent, for rows to predict on.
    """
    stores = list(filter(is_store, sources := find_sources(data, stores=True)))
    chosen, parts = with_rules_of(stores, choose_schema(sources, schema)), parts_of(stores)
    tables = read_tables(sources, chosen, _features_and_optional_columns(chosen))
    return write_store(Path(out), chosen, tables, parts)


def summarize(data: Data, schema: Schema) -> dict[str, Any]:
    """Counts and a digest of the encoded rows, in one pass. The label may be absent."""
    rows, positives, labelled, digest = 0, np.zeros(len(schema.labels), int), True, Digest()
    for table in read_tables(data, schema, _features_and_optional_columns(schema)):
        digest.update(table)
        rows += len(table)
        if table.labels is None:
            labelled = False
        else:
            positives += np.count_nonzero(table.labels > 0, axis=0)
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


def read_blocks(data: Data, schema: Schema, wanted: header.Wanted) -> Iterator[Block]:
    try:
        yield from read_records(data, wanted, schema)
    except header.MissingColumnsError as error:
        raise InputError(f"{error}{_remedy(error.names, schema)}") from None


def choose_schema(data: Data, schema: Schema | str | PathLike[str] | None) -> Schema:
    """The schema that was asked for, or else the built-in one that the data has."""
    if schema is not None:
        return schema if isinstance(schema, Schema) else Schema.load(schema)
    sources = find_sources(data, stores=True, warn=False)
    if is_store(source := sources[0]):
        return Store.open(source).schema
    raw = [source for source in sources if not is_store(source)]
    if found := find_schema(raw, map(Schema.load, BUILT_IN_NAMES)):
        return found
    raise InputError(
        f"{describe(source)} is not in a built-in format ({', '.join(BUILT_IN_NAMES)}). Pass "
        "--schema with a TOML file. To draft one, run: dpads inspect DATA --draft schema.toml "
        "--label COLUMN"
    )


def _features_and_optional_columns(schema: Schema) -> header.Wanted:
    optional = [*_for_training(schema), *filter(None, [schema.find("time")])]
    required = columns_for(schema, label=False).required
    return header.Wanted(required, tuple(column.name for column in optional))


def _for_training(schema: Schema) -> list[Column]:
    return [column for column in schema.columns if column.kind in TRAINING_KINDS]


def _remedy(missing: Sequence[str], schema: Schema) -> str:
    if needed := [column for column in _for_training(schema) if column.name in missing]:
        return f" Training and evaluation need the {needed[0].kind}; only prediction does without."
    if set(missing) <= {column.name for column in schema.sensitive}:
        return " To score traffic that has no sensitive columns, pass --public-only."
    return ""
