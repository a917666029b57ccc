"""Encoded rows on disk: prepared stores, and the overflow of a log too large for memory."""

import json
import logging
import math
import os
import re
import shutil
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dpads.data.ads.schema_difference import schema_difference
from dpads.data.formats.header import Wanted
from dpads.data.labels import are_possible
from dpads.data.repeats import Origin, SeenRows, pieces
from dpads.data.schema import Schema
from dpads.data.storage.folders import STORE_MANIFEST
from dpads.data.storage.sources import Source, is_store
from dpads.data.table import Joined, Table, blocks_of
from dpads.errors import InputError, require_count
from dpads.files import file_checksum, new_output, read_json, sync, write_json
from dpads.mapped import Mapped, Nameless, SharedFolder
from dpads.workers import Workers

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # Version 1 has no checksums.
_PIECE_ROWS = 1000  # Of a store that does not list its origins.
MOST_BYTES_IN_MEMORY = 1 << 28
_MOST_JOINED_BYTES = 1 << 24
_TYPES = {
    "public": "<f4",
    "sensitive": "<f4",
    "labels": "<f4",
    "weights": "<f4",
    "users": "<u8",
    "times": "<f8",
    "delays": "<f8",
    "consents": "?",
}
_KINDS_WITH_A_FIELD = ("label", "time", "weight", "user", "consent")


@dataclass(frozen=True)
class Store:
    """A folder with a manifest, and a file of rows for each field of a `Table`.

    Attributes:
        folder: the absolute `path`.
        checksums: by field, as they were when it was written.
        origins: the files that it was prepared from, in order.
    """

    path: Path
    folder: Path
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
            return cls(path, path.absolute(), schema, rows, fields, checksums, origins)
        except (KeyError, TypeError) as error:
            raise _damaged(path, f"{STORE_MANIFEST} gives {error!r}") from None

    def verify(self, name: str) -> None:
        """Reads a field's file, and refuses it if it is not as it was written."""
        values = getattr(self.table(), name)
        if name in self.checksums and file_checksum(values.file) != self.checksums[name]:
            raise _damaged(self.path, f"{name}.bin does not match its checksum")
        # The guarantee rests on these bounds.
        if name == "labels" and not all(are_possible(b, self.schema) for b in blocks_of(values)):
            raise _damaged(self.path, "its labels are out of range")
        if name == "weights" and not all(((b >= 0) & (b <= 1)).all() for b in blocks_of(values)):
            raise _damaged(self.path, "its weights are out of range")

    def table(self) -> Table:
        """The rows, as `Mapped` arrays."""
        public, sensitive = self.schema.row_widths
        shapes = {"public": (public,), "sensitive": (sensitive,), "labels": self.schema.label_shape}
        shapes["delays"] = (len(self.schema.late_labels),)
        arrays: Any = {}
        for name in self.fields:
            file = self.folder / f"{name}.bin"
            if not file.is_file():
                raise _damaged(self.path, f"{name}.bin is missing")
            kind, shape = np.dtype(_TYPES[name]), (self.rows, *shapes.get(name, ()))
            if file.stat().st_size != kind.itemsize * math.prod(shape):
                raise InputError(
                    f"{self.path / file.name} is cut short or damaged. Prepare the store again."
                )
            arrays[name] = Mapped(file, 0, kind, shape)
        return Table(**arrays)

    def announce(self, seen: SeenRows) -> None:
        seen.add_source(str(self.path), self.rows, self.origins or pieces(self.rows, _PIECE_ROWS))


def write_store(path: Path, schema: Schema, tables: Iterable[Table], seen: SeenRows) -> int:
    """Writes a new store, whole or not at all. Returns its number of rows.

    `seen` has the origins of `tables` once they are read.
    """
    with new_output(path) as draft:
        return write_part(draft, schema, tables, seen, path).rows


def write_part(
    folder: Path, schema: Schema, tables: Iterable[Table], seen: SeenRows, name: Path
) -> Store:
    """Like `write_store`, straight into a new folder. `name` is for messages."""
    checksums: dict[str, int] = {}

    def summed(table: Table) -> Table:
        arrays = {n: np.ascontiguousarray(a, _TYPES[n]) for n, a in table.fields.items()}
        _require_same_fields(checksums or arrays, arrays, name)
        for field, array in arrays.items():
            checksums[field] = zlib.crc32(array.ravel().data, checksums.get(field, 0))
        return Table(**arrays)

    folder.mkdir(mode=0o700)
    table = _write(map(summed, tables), lambda field: folder / f"{field}.bin")
    manifest = {
        "format_version": FORMAT_VERSION,
        "rows": len(table),
        "fields": list(table.fields),
        "schema": schema.to_dict(),
        "checksums": checksums,
        "parts": [],  # Every manifest of version 2 has this key.
        "origins": seen.origins,
    }
    write_json(folder / STORE_MANIFEST, {**manifest, "checksum": _checksum_of(manifest)})
    sync(folder)
    return Store.open(folder)


def keep_parts(parts: Sequence[Store], folder: Path, name: Path) -> int:
    """Leaves in `folder` these stores alone, named by their order. Returns their rows."""
    for stray in set(folder.absolute().iterdir()) - {part.folder for part in parts}:
        shutil.rmtree(stray)  # Of a task that was lost, or had no rows.
    for number, part in enumerate(parts):
        _require_same_fields(parts[0].fields, part.fields, name)
        part.folder.rename(folder / f"part-{number:06}-of-{len(parts)}")
    return sum(part.rows for part in parts)


def _require_all_parts(stores: Sequence[Store]) -> None:
    """Some of the parts may be read by themselves, as long as their folder has them all."""
    names = ((s.folder.parent, re.fullmatch(r"part-\d+-of-(\d+)", s.folder.name)) for s in stores)
    for folder, whole in {(folder, int(name[1])) for folder, name in names if name}:
        count = len(list(folder.glob(f"part-*-of-{whole}")))
        if count < whole:
            raise InputError(
                f"{folder} has only {count} of the {whole} stores that it was prepared with. Copy "
                "or prepare it again. To read these alone, give them other names."
            )


def _require_same_fields(one: Iterable[str], other: Iterable[str], store: object) -> None:
    if differing := set(one) ^ set(other):
        raise InputError(
            f"Only some of the files have {min(differing)}, which {store} would lose. Prepare "
            "those files apart."
        )


def write_shared(tables: Iterable[Table], folder: SharedFolder) -> list[Table]:
    """One table of `Mapped` arrays, as a worker sends it back."""
    return [_write(tables, lambda _: folder.new_path())]


def collect(tables: Iterator[Table], workers: Workers, most_bytes: int | None = None) -> Table:
    """One table: in memory if it is small, else mapped from files that the workers can read."""
    first: deque[Table] = deque()
    size = 0
    for table in tables:
        first.append(table)
        size += sum(array.nbytes for array in table.fields.values())
        if size > (most_bytes or MOST_BYTES_IN_MEMORY):
            break
    else:
        return Table.concatenate(first)
    if not most_bytes:
        log.info("The log is large, so it is encoded to disk. `dpads prepare` does that once.")
    every = chain((first.popleft() for _ in range(len(first))), tables)
    return _write(every, lambda _: workers.new_file()).with_each(Mapped.map)


def open_stores(sources: Sequence[Source]) -> list[Store]:
    return [Store.open(source) for source in sources if is_store(source)]


def require_readable(
    stores: Sequence[Store],
    schema: Schema,
    wanted: Wanted,
    user_column: str | None,
    workers: Workers,
) -> None:
    """Refuses stores that are damaged, lack what is wanted or do not make one log."""
    _require_all_parts(stores)
    for store in stores:
        difference = schema_difference(store.schema, schema)
        if difference:
            is_of_first = store is not stores[0] and stores[0].schema == schema
            raise InputError(
                f"{store.path} was prepared with another schema than "
                f"{stores[0].path if is_of_first else schema.name}: {difference}. Prepare it again "
                "with that schema."
            )
        if _raw_forms(store.schema) != _raw_forms(schema):
            raise InputError(
                f"{store.path} does not hold the raw columns that this model takes, and just "
                "those. Give the raw files, or prepare them with schema=trainer.schema."
            )
    rules = with_rules_of(stores, schema).token_rules
    has_ids = any(column.holds_ids for column in schema.columns)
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
    files = [(store, name) for store in stores for name in store.fields]
    deque(workers.map(lambda file: file[0].verify(file[1]), files), maxlen=0)
    for store in stores:
        if user_column:
            _require_users(store, schema, user_column, wanted.allows_no_user)


def _raw_forms(schema: Schema) -> list[tuple]:
    return [(given.name, given.form, given.max_bytes) for given, _, _ in schema.raw_inputs]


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


def join(tables: Sequence[Table], workers: Workers) -> Table:
    """One table of tables of `Mapped` arrays. The features stay in their files."""
    if len(tables) == 1:
        return tables[0].with_each(Mapped.map)

    def without_features() -> Iterator[Table]:
        for table in tables:
            yield from (block.with_each(np.array) for block in table.thin().blocks())

    # An open file is quicker for the towers' random reads.
    stay_open = 2 * len(tables) <= os.sysconf("SC_OPEN_MAX") // 2
    public, sensitive = (
        Joined([array.map() if stay_open else array for array in arrays])
        for arrays in zip(*((table.public, table.sensitive) for table in tables), strict=True)
    )
    rest = collect(without_features(), workers, _MOST_JOINED_BYTES)
    return replace(rest, public=public, sensitive=sensitive)


def _require_fields(stores: Sequence[Store], schema: Schema, wanted: Wanted) -> None:
    for kind in _KINDS_WITH_A_FIELD:
        column, field = schema.find(kind), f"{kind}s"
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
    users = store.table().users
    if users is None or not (allows_none or all(block.all() for block in blocks_of(users))):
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


def _write(tables: Iterable[Table], create: Callable[[str], Path | Nameless]) -> Table:
    """Appends each field to a file of its own. Returns those that every block had, `Mapped`."""
    places: dict[str, Path | Nameless] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    rows = 0
    with ExitStack() as opened:
        for table in tables:
            if not places:
                places = {name: create(name) for name in table.fields}
                files = {name: opened.enter_context(own.open("wb")) for name, own in places.items()}
            rows += len(table)
            shapes = {n: (rows, *a.shape[1:]) for n, a in table.fields.items() if n in places}
            places = {name: places[name] for name in shapes}
            for name in places:
                files[name].write(
                    np.ascontiguousarray(table.fields[name], _TYPES[name]).ravel().data
                )
    arrays: Any = {n: Mapped(own, 0, np.dtype(_TYPES[n]), shapes[n]) for n, own in places.items()}
    return Table(**arrays)
