"""SQLite files that carry a format version and only their owner can read."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dpads.errors import InputError


class StorageError(InputError):
    status = 503  # Over HTTP: the request may be repeated.


@dataclass(frozen=True)
class Database:
    """`kind` is four letters that mark the file. `tables` are made if it is new."""

    path: Path
    kind: bytes
    version: int
    tables: tuple[str, ...]

    def __post_init__(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600))
        with self.transaction() as db:
            kind, version = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version")
            )
            if not kind and not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for table in self.tables:
                    db.execute(f"CREATE TABLE {table}")
                db.execute(f"PRAGMA application_id = {int.from_bytes(self.kind)}")
                db.execute(f"PRAGMA user_version = {self.version}")
            elif kind != int.from_bytes(self.kind):
                raise InputError(f"{self.path} is a database of something else.")
            elif version != self.version:
                raise InputError(f"{self.path} has format version {version}. Upgrade dpads.")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All of the block is on disk when it ends, or none. Other writers wait."""
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise StorageError(f"{self.path} cannot be used: {error}.") from None
