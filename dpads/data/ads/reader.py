"""Reads ad logs: from DATA and a schema to encoded rows."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpads.cluster import ClusterSource, open_workers
from dpads.data.ads.scan import Found, Scan, hashes_of
from dpads.data.ads.store import (
    Store,
    collect,
    join,
    keep_parts,
    with_rules_of,
    write_part,
    write_shared,
    write_store,
)
from dpads.data.formats import header
from dpads.data.formats.records import find_schema
from dpads.data.labels import warn_of_low_bounds
from dpads.data.repeats import SeenRows, share_hashes
from dpads.data.schema import BUILT_IN_NAMES, Schema
from dpads.data.storage.sources import Data, describe, is_store
from dpads.data.table import LONG_BLOCK_ROWS, Digest, Table, blocks_of
from dpads.errors import InputError
from dpads.files import new_output
from dpads.workers import Workers

log = logging.getLogger(__name__)


def read_table(
    data: Data,
    schema: Schema,
    wanted: header.Wanted | None = None,
    workers: Workers | None = None,
    user_column: str | None = None,
    for_training: bool = True,
) -> Table:
    """All rows, encoded; by default their label and every feature. See `store.collect`."""
    found = Found.find(data)
    workers = workers or Workers()
    scan = Scan(schema, wanted or columns_for(schema), user_column, checks_numbers=for_training)
    if len(found.stores) == len(found.sources):  # Their features stay where they are.
        if scan.compares(found):
            deque(replace(scan, work=lambda *_: None).results(found, workers), maxlen=0)
        else:
            scan.require_readable(found, workers)
        return join([store.table() for store in found.stores], workers)
    time = schema.find("time")
    may_lack_times = time is not None and time.name in scan.wanted.optional
    if may_lack_times:  # In some of the files.
        scan = replace(scan, work=lambda table, _: _with_times(table))
    if workers.is_cluster:
        folder = workers.shared_folder()
        scan = replace(scan, finish=lambda tables, _: write_shared(tables, folder))
        table = join(list(scan.results(found, workers)), workers)
    else:
        table = collect(scan.results(found, workers), workers)
    if may_lack_times and all(np.isnan(block).all() for block in blocks_of(table.times)):
        return replace(table, times=None)
    return table


def _with_times(table: Table) -> Table:
    return table if table.times is not None else replace(table, times=np.full(len(table), np.nan))


def read_tables(
    data: Data, schema: Schema, wanted: header.Wanted, user_column: str | None = None
) -> Iterator[Table]:
    """Blocks of encoded rows, from raw sources and prepared stores alike. See `Scan`."""
    return Scan(schema, wanted, user_column).results(Found.find(data))


def encoded_inputs(data: Data, schema: Schema, sensitive: bool) -> dict[str, np.ndarray]:
    """See `Schema.encode`."""
    schema = replace(schema, inputs=())
    tables = read_tables(data, schema, columns_to_score(schema, False, sensitive))
    rows = Table.concatenate([table.as_read(schema).read() for table in tables])
    return {"public": rows.public, "sensitive": rows.sensitive * sensitive}


def read_evaluation(
    data: Data,
    schema: Schema,
    trained: Table,
    sensitive: bool = True,
    workers: Workers | None = None,
) -> Table:
    """The rows on which to evaluate a model of the rows `trained`."""
    workers = workers or Workers()
    wanted = columns_for(schema, sensitive=sensitive)
    table = read_table(data, schema, wanted, workers, for_training=False)
    hashes = partial(hashes_of, schema=schema, wanted=wanted)
    one, other = (workers.map(hashes, own.windows(LONG_BLOCK_ROWS)) for own in (trained, table))
    if share_hashes(one, other, workers.scratch):
        log.warning(
            "The evaluation data has rows of the training data, so its figures overrate the "
            "model. Evaluate on other rows, or use a holdout."
        )
    return table


def read_time_column(data: Data, schema: Schema, workers: Workers | None = None) -> np.ndarray:
    """Each row's time, or NaN, in a pass that reads no other column."""
    wanted = header.Wanted(tuple(c.name for c in schema.columns if c.kind == "time"))
    scan = Scan(schema, wanted, work=lambda table, _: table.times)
    return np.concatenate(list(scan.results(Found.find(data, warn=False), workers)))


def read_by_user(data: Data, schema: Schema) -> tuple[Table, np.ndarray]:
    """All rows, and each one's user. A row without a user is refused."""
    user = schema.find("user")
    if user is None:
        raise InputError(
            f"Training by user needs a user column, and the schema {schema.name} has none."
        )
    table = read_table(data, schema, user_column=user.name)
    return table, np.asarray(table.users)


def prepare(
    data: Data,
    out: str | PathLike[str],
    schema: Schema | str | None = None,
    *,
    cluster: ClusterSource = None,
) -> int:
    """Encodes a log once, into a store that is read like any other DATA. Returns its rows.

    The store is as secret as the log. The label may be absent, for rows to predict on.

    Args:
        cluster: a `distributed.Client`, a scheduler's address, or a number of local workers.
            Each writes stores of its own files, so `out` becomes a folder of stores.
    """
    found = Found.find(data)
    chosen = with_rules_of(found.stores, choose_schema(found.sources, schema))
    scan = Scan(chosen, _features_and_optional_columns(chosen), checks_numbers=True)
    if cluster is None:
        seen = SeenRows()
        return write_store(Path(out), chosen, scan.results(found, seen=seen), seen)
    if found.stores:
        raise InputError(f"{found.stores[0].path} is prepared already. Merge it without a cluster.")
    with new_output(Path(out)) as draft:
        draft.mkdir(mode=0o700)
        with open_workers(cluster, draft) as workers:
            folder = workers.shared_folder(draft)

            def write(tables: Iterator[Table], seen: SeenRows) -> list[Store]:
                return [write_part(folder.new_path(), chosen, tables, seen, Path(out))]

            parts = list(replace(scan, finish=write).results(found, workers))
        return keep_parts(parts, draft, Path(out))


def summarize(data: Data, schema: Schema) -> dict[str, Any]:
    """Counts and a digest of the encoded rows, in one pass. The label may be absent."""
    found = Found.find(data)
    schema = with_rules_of(found.stores, schema)
    rows = 0
    labelled = True
    digest = Digest()
    positives = np.zeros(len(schema.labels), int)
    bounds = np.array([label.bound for label in schema.labels], np.float32)
    at_max = np.zeros_like(positives)
    scan = Scan(schema, _features_and_optional_columns(schema), checks_numbers=True)
    for table in scan.results(found):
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
    """With `label`, they include all that an evaluation needs."""
    features = (column.name for column in (schema.features if sensitive else schema.public))
    return header.Wanted((*(_with_labels(schema) if label else ()), *features, *also))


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


def choose_schema(data: Data, schema: Schema | str | PathLike[str] | None) -> Schema:
    """The schema that was asked for, or else the built-in one that the data has."""
    if schema is not None:
        return schema if isinstance(schema, Schema) else Schema.load(schema)
    sources, stores = Found.find(data, warn=False)
    if is_store(sources[0]):
        return stores[0].schema
    raw = [source for source in sources if not is_store(source)]
    found = find_schema(raw, map(Schema.load, BUILT_IN_NAMES))
    if found is None:
        raise InputError(
            f"{describe(raw[0])} is not in a built-in format ({', '.join(BUILT_IN_NAMES)}). "
            "Pass --schema with a TOML file. To draft one, run: dpads inspect DATA --draft "
            "schema.toml --label COLUMN"
        )
    return found


def _features_and_optional_columns(schema: Schema) -> header.Wanted:
    others = (column.name for column in schema.columns if column.kind in ("time", "consent"))
    required = columns_for(schema, label=False).required
    user = schema.find("user")
    optional = tuple(dict.fromkeys([*_with_labels(schema), *others]))
    return header.Wanted(required, optional, user=user.name if user else None)


def _with_labels(schema: Schema) -> list[str]:
    own = (column.name for column in schema.columns if column.kind in ("label", "weight"))
    return [*own, *schema.late_columns]
