"""Small file helpers: output that appears whole or not at all, JSON and TOML."""

import fcntl
import json
import os
import re
import secrets
import shutil
import tokenize
import tomllib
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpads.errors import InputError

# What NumPy and zipfile raise for an .npz file that is not whole.
DAMAGED_ARCHIVE = (
    ValueError, LookupError, TypeError, EOFError, OSError, RuntimeError, SyntaxError, MemoryError,
    tokenize.TokenError, zipfile.BadZipFile, zlib.error,
)  # fmt: skip


def require_unused(path: Path) -> None:
    """Refuses a path that holds anything or cannot be made. An empty folder is unused."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} already exists. Choose another name, or delete it first.")
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if not parent.is_dir():
        raise InputError(f"Cannot create {path}: {parent} is not a folder.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a sibling path to write a file or folder to, which becomes `path` on success."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield draft
        draft.replace(path)
        _sync(path.parent)
    finally:
        _remove(draft)


@contextmanager
def locked(path: Path, otherwise: str) -> Iterator[None]:
    """Holds a lock that the system frees however this process ends."""
    with path.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(otherwise) from None
        yield


def remove_drafts(folder: Path, name: str | None = None) -> None:
    """Removes what `staged` left in `folder` when its process was killed."""
    for path in folder.iterdir():
        if re.match(r"\.[0-9a-f]{8}\.", path.name) and name in (None, path.name[10:]):
            _remove(path)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Waits until a file, or a folder and its files, would outlast a loss of power."""
    for each in [*path.iterdir(), path] if path.is_dir() else [path]:
        _sync(each)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, value: object) -> None:
    text = json.dumps(value, indent=2, allow_nan=False, default=lambda scalar: scalar.item())
    path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def read_toml(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
