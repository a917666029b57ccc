"""Encoded rows on disk: prepared stores, and the overflow of a log too large for memory."""

import json
import logging
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpads.data.ads.schema_difference import schema_difference
from dpads.data.formats.header import Wanted
from dpads.data.labels import are_possible
from dpads.data.repeats import Origin, SeenRows, pieces
from dpads.data.schema import ID_KINDS, Schema
from dpads.data.storage.folders import STORE_MANIFEST
from dpads.data.storage.sources import Source, is_store
from dpads.data.table import Joined, Table
from dpads.errors import InputError, require_count
from dpads.files import file_checksum, new_output, read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 has no checksums.
_PIECE_ROWS = 1000  # Of a store that does not list its origins.
MOST_BYTES_IN_MEMORY = 1 << 29
_TYPES = {
    "public": "<f4",
    "sensitive": "<f4",
    "labels": "<f4",
    "weights": "<f4",
    "users": "<u8",
    "times": "<f8",
}
_FIELD_OF_KIND = {"label": "labels", "time": "times", "weight": "weights", "user": "users"}


@dataclass(frozen=True)
class Store:
    """A folder with a manifest, and a file of rows for each field of a `Table`.

    Attributes:
        checksums: by field, as they were when it was written.
        origins: the files that it was prepared from, in order.
    """

    path: Path
    schema: Schema
    rows: int
    fields: tuple[str, ...]
    checksums: dict[str, int]
    origins: tuple[Origin, ...]

    @classmethod
    def open(cls, path: Path) -> "Store":
        """Reads and checks the manifest alone."""
        try:
            manifest = _read_manifest(path)
            schema = Schema.from_dict(manifest["schema"])
            rows = manifest["rows"]
            require_count(f"The number of rows in {path}", rows)
            fields = tuple(n for n in _TYPES if n in ("public", "sensitive", *manifest["fields"]))
            summed = fields if manifest["format_version"] > 1 else ()
            checksums = {name: manifest["checksums"][name] for name in summed}
            origins = tuple(map(Origin._make, manifest.get("origins", ())))
            return cls(path, schema, rows, fields, checksums, origins)
        except (KeyError, TypeError) as error:
            raise _damaged(path, f"{STORE_MANIFEST} gives {error!r}") from None

    def verify(self) -> None:
        """Reads every file once, and refuses a store that is not as it was written."""
        table = self.map()
        for name, checksum in self.checksums.items():
            if file_checksum(self._file(name)) != checksum:
                raise _damaged(self.path, f"{name}.bin does not match its checksum")
        for block in table.blocks():  # The guarantee rests on these bounds.
            if block.labels is not None and not are_possible(block.labels, self.schema):
                raise _damaged(self.path, "its labels are out of range")
            weights = block.weights
            if weights is not None and not ((weights >= 0) & (weights <= 1)).all():
                raise _damaged(self.path, "its weights are out of range")

    def map(self) -> Table:
        """The rows, none of which is read until it is used. Each field holds a file open."""
        public, sensitive = self.schema.widths
        shapes = {"public": (public,), "sensitive": (sensitive,), "labels": self.schema.label_shape}
        arrays = {}
        for name in self.fields:
            if not self._file(name).is_file():
                raise _damaged(self.path, f"{name}.bin is missing")
            with self._file(name).open("rb") as file:
                arrays[name] = _map(file, name, (self.rows, *shapes.get(name, ())))
        return Table(**arrays)

    def announce(self, seen: SeenRows) -> None:
        seen.add_source(str(self.path), self.rows, self.origins or pieces(self.rows, _PIECE_ROWS))

    def _file(self, name: str) -> Path:
        return self.path / f"{name}.bin"


def write_store(path: Path, schema: Schema, tables: Iterable[Table], seen: SeenRows) -> int:
    """Writes a new store, whole or not at all. Returns its number of rows.

    `seen` has the origins of `tables` once they are read.
    """
    checksums: dict[str, int] = {}

    def summed(table: Table) -> Table:
        arrays = {n: np.ascontiguousarray(a, _TYPES[n]) for n, a in table.fields.items()}
        if checksums and checksums.keys() != arrays.keys():
            raise InputError(
                f"Only some of the files have {min(checksums.keys() ^ arrays.keys())}, which "
                f"{path} would lose. Prepare those files apart."
            )
        for name, array in arrays.items():
            checksums[name] = zlib.crc32(array.ravel().data, checksums.get(name, 0))
        return Table(**arrays)

    with new_output(path) as draft, ExitStack() as files:
        draft.mkdir(mode=0o700)
        table = _write(
            map(summed, tables),
            lambda name: files.enter_context((draft / f"{name}.bin").open("w+b")),
        )
        manifest = {
            "format_version": FORMAT_VERSION,
            "rows": len(table),
            "fields": list(table.fields),
            "schema": schema.to_dict(),
            "checksums": checksums,
            "parts": [],  # Every manifest of version 2 has this key.
            "origins": seen.origins,
        }
        write_json(draft / STORE_MANIFEST, {**manifest, "checksum": _checksum_of(manifest)})
    return len(table)


def collect(tables: Iterator[Table], scratch: Path | None = None) -> Table:
    """One table: in memory if it is small, else mapped from nameless files in `scratch`."""
    first = []
    size = 0
    for table in tables:
        first.append(table)
        size += sum(array.nbytes for array in table.fields.values())
        if size > MOST_BYTES_IN_MEMORY:
            break
    else:
        return Table.concatenate(first)
    log.info("The log is large, so it is encoded to disk. `dpads prepare` does that once for all.")
    with ExitStack() as files:
        return _write(
            chain(first, tables), lambda _: files.enter_context(tempfile.TemporaryFile(dir=scratch))
        )


def open_stores(sources: Sequence[Source]) -> list[Store]:
    return [Store.open(source) for source in sources if is_store(source)]


def require_readable(
    stores: Sequence[Store], schema: Schema, wanted: Wanted, user_column: str | None = None
) -> None:
    """Refuses stores that are damaged, lack what is wanted or do not make one log."""
    for store in stores:
        difference = schema_difference(store.schema, schema)
        if difference:
            is_of_first = store is not stores[0] and stores[0].schema == schema
            raise InputError(
                f"{store.path} was prepared with another schema than "
                f"{stores[0].path if is_of_first else schema.name}: {difference}. Prepare it again "
                "with that schema."
            )
    rules = with_rules_of(stores, schema).token_rules
    has_ids = any(column.kind in (*ID_KINDS, "user") for column in schema.columns)
    if has_ids and rules != schema.token_rules:
        raise InputError(
            f"{stores[0].path} was prepared with token_rules = {rules}, and this model or run has "
            f"{schema.token_rules}. Cells such as True, 1e+05, timestamps and lists in brackets "
            "have other ids under each. Give the raw files, or prepare them with token_rules = "
            f"{schema.token_rules} in a TOML schema."
        )
    _require_fields(stores, schema, wanted)
    user = schema.find("user")
    if stores and wanted.owner not in (None, user and user.name):
        raise InputError(
            f"{stores[0].path} does not know its rows' users by {wanted.owner}. Give the raw files."
        )
    for store in stores:
        store.verify()
        if user_column:
            _require_users(store, schema, user_column, wanted.allows_no_user)


def with_rules_of(stores: Sequence[Store], schema: Schema) -> Schema:
    """`schema` with the token rules that these stores were prepared with, if there are any."""
    by_rules = {store.schema.token_rules: store.path for store in stores}
    if len(by_rules) > 1:
        old = min(by_rules)
        new = max(by_rules)
        raise InputError(
            f"{by_rules[old]} was prepared with token_rules = {old} and {by_rules[new]} with "
            f"{new}, so one value may have two ids. Prepare the first again from its raw files, "
            f"or the second with token_rules = {old} in a TOML schema."
        )
    return replace(schema, token_rules=next(iter(by_rules), schema.token_rules))


def blocks_of(store: Store, is_alone: bool) -> Iterator[Table]:
    """Among many stores the blocks are copies, so that one that is kept holds no file open."""
    for block in store.map().blocks():
        yield block if is_alone else Table(**{n: a.copy() for n, a in block.fields.items()})


def join(stores: Sequence[Store], scratch: Path | None = None) -> Table:
    """One table, whose features stay in the stores' files. See `collect` for the other fields."""
    if len(stores) == 1:
        return stores[0].map()
    if 2 * len(stores) > os.sysconf("SC_OPEN_MAX") * 3 // 4:  # Too many to hold open.
        return collect((block for store in stores for block in blocks_of(store, False)), scratch)
    public = []
    sensitive = []

    def without_features() -> Iterator[Table]:
        for store in stores:
            table = store.map()
            public.append(table.public)
            sensitive.append(table.sensitive)
            none = np.empty((len(table), 0), np.float32)
            for block in replace(table, public=none, sensitive=none).blocks():
                yield Table(**{name: array.copy() for name, array in block.fields.items()})

    rest = collect(without_features(), scratch)
    return replace(rest, public=Joined(public), sensitive=Joined(sensitive))


def _require_fields(stores: Sequence[Store], schema: Schema, wanted: Wanted) -> None:
    for kind, field in _FIELD_OF_KIND.items():
        column = schema.find(kind)
        lacking = next((store.path for store in stores if field not in store.fields), None)
        if not (column and lacking and column.name in wanted.names):
            continue
        problem = f"{lacking} was prepared from rows without the {kind} {column.name}"
        having = next((store.path for store in stores if field in store.fields), None)
        if having:
            raise InputError(
                f"{problem}, which {having} has. Prepare it again from rows that have it, or "
                "leave it out."
            )
        if column.name in wanted.required:
            raise InputError(f"{problem}. Prepare it again from rows that have it.")


def _require_users(store: Store, schema: Schema, user_column: str, allows_none: bool) -> None:
    user = schema.find("user")
    if user is None or user.name != user_column:
        raise InputError(
            f"{store.path} does not know its rows' users by {user_column}. Train on the raw files, "
            'or prepare them with a schema in which that column\'s kind is "user".'
        )
    users = store.map().users
    if users is None or not (allows_none or users.all()):
        raise InputError(
            f"A row of {store.path} has no {user_column}, so no user's guarantee covers it."
        )


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = read_json(path / STORE_MANIFEST)
    except InputError:
        raise _damaged(path, f"{STORE_MANIFEST} is not JSON") from None
    version = manifest["format_version"]
    if version not in (1, FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version!r}, and this dpads reads up to {FORMAT_VERSION}. "
            "Upgrade dpads. If no newer one prepared the store, it is damaged."
        )
    # Also where the version reads 1: that may be the byte that changed.
    if version != 1 or "checksum" in manifest:
        written = manifest.pop("checksum")
        if written != _checksum_of(manifest):
            raise _damaged(path, f"{STORE_MANIFEST} does not match its checksum")
    return manifest


def _checksum_of(manifest: dict[str, Any]) -> int:
    """Keys are not sorted, since the order of the columns matters."""
    return zlib.crc32(json.dumps(manifest, default=lambda scalar: scalar.item()).encode())


def _damaged(path: Path, sign: str) -> InputError:
    return InputError(f"The store {path} is damaged: {sign}. Copy or prepare it again.")


def _write(tables: Iterable[Table], create: Callable[[str], IO[bytes]]) -> Table:
    """Appends each field to a file of its own, and maps those that every block had."""
    files: dict[str, IO[bytes]] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    rows = 0
    for table in tables:
        if not rows:
            files = {name: create(name) for name in table.fields}
        rows += len(table)
        shapes = {n: (rows, *a.shape[1:]) for n, a in table.fields.items() if n in files}
        files = {name: files[name] for name in shapes}
        for name, file in files.items():
            file.write(np.ascontiguousarray(table.fields[name], _TYPES[name]).ravel().data)
    return Table(**{name: _map(file, name, shapes[name]) for name, file in files.items()})


def _map(file: IO[bytes], name: str, shape: tuple[int, ...]) -> np.ndarray:
    kind = np.dtype(_TYPES[name])
    size = file.seek(0, 2)
    if size != kind.itemsize * np.prod(shape, dtype=object):
        raise InputError(f"{file.name} is cut short or damaged. Prepare the store again.")
    return np.asarray(np.memmap(file, kind, "r", shape=shape)) if size else np.empty(shape, kind)
