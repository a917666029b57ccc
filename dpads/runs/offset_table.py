"""Personal offsets as a table for a feature store: a row for each user, by the log's own ids."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dpads.data.ads.scan import owners_of, read_blocks
from dpads.data.formats.cells import is_text, plain, to_text
from dpads.data.formats.header import Wanted
from dpads.data.storage.sources import Data
from dpads.errors import InputError
from dpads.files import new_output
from dpads.runs.folder import require_outside_release
from dpads.runs.personal import Past, offset_names
from dpads.runs.tables import as_text, csv_writer

FORMAT_VERSION = 1


def offset_table(past: Past, history: Data) -> pa.Table:
    """`history` is what `past` was read from. An id is as its user's first row spells it."""
    schema = past.scorer.schema
    name = past.user_column
    ids = []
    named = 0
    for block in read_blocks(history, schema, Wanted((name,))):
        places = past.offsets.users.get_indexer(owners_of(block, name, schema))
        new, rows = np.unique(np.maximum(places, named - 1), return_index=True)
        rows = rows[new >= named]  # Users are numbered by their first rows.
        if rows.size:
            cells = plain(block.columns[name]).take(rows)
            ids.append(pc.ascii_trim_whitespace(cells) if is_text(cells) else cells)
        named += rows.size
    if named != len(past.offsets.users):
        raise InputError("The history changed while it was read. Try again.")
    if len({each.type for each in ids}) > 1:
        ids = [to_text(each, schema.token_rules) for each in ids]
    columns = [pa.chunked_array(ids), *past.offsets.values.T]
    return pa.table(columns, [name, *offset_names(schema, name)])


@contextmanager
def new_offset_file(path: Path) -> Iterator[Path]:
    """Yields an empty file that only its owner can read, which becomes `path` on success."""
    if path.suffix.lower() not in ("", ".parquet", ".csv"):
        raise InputError(f"Offsets are written as .parquet or .csv, and {path} is neither.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as offsets.parquet.")
    require_outside_release(path)
    with new_output(path) as draft:
        draft.touch(mode=0o600)
        yield draft


def write_offsets(path: Path, table: pa.Table, release_id: str, public_only: bool) -> None:
    """As Parquet, whose metadata names the model that they fit; or as CSV, by the suffix."""
    if path.suffix.lower() == ".csv":
        ids = map(as_text, table.column(0).to_pylist())
        offsets = [column.to_numpy().astype(str).tolist() for column in table.columns[1:]]
        with path.open("w", encoding="utf-8", newline="") as text:
            writer = csv_writer(text)
            writer.writerow(map(as_text, table.column_names))
            writer.writerows(zip(ids, *offsets, strict=True))
        return
    about = {"format_version": FORMAT_VERSION, "release": release_id, "public_only": public_only}
    with path.open("wb") as file:
        pq.write_table(table.replace_schema_metadata({"dpads": json.dumps(about)}), file)
