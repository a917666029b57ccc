"""A run folder that is still being trained into: its lock, its checkpoint and its figures."""

import csv
import fcntl
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dpads.errors import InputError
from dpads.files import require_unused, staged

FORMAT_VERSION = 1
_CHECKPOINT = "private/checkpoint.npz"


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on: the noise continues, and nothing is spent twice."""

    identity: Mapping[str, str]
    secret: bytes
    arrays: list[np.ndarray]
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class OpenRun:
    """A locked run folder. `identity` is what the task adds to what a resume must share."""

    path: Path
    identity: Mapping[str, str]

    @property
    def _file(self) -> Path:
        return self.path / _CHECKPOINT

    def save(self, checkpoint: Checkpoint) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "identity": {**self.identity, **checkpoint.identity},
            "secret": checkpoint.secret.hex(),
            "history": checkpoint.history,
        }
        with staged(self._file) as draft, draft.open("wb") as file:
            np.savez(
                file,
                *checkpoint.arrays,
                header=np.frombuffer(json.dumps(header).encode(), np.uint8),
            )
            file.flush()
            os.fsync(file.fileno())
        with (
            staged(self._file.with_name("rounds.csv")) as draft,
            draft.open("w", newline="") as table,
        ):
            names = dict.fromkeys(name for row in checkpoint.history for name in row)
            writer = csv.DictWriter(table, list(names or ["round"]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(checkpoint.history)

    def load(self, identity: Mapping[str, str]) -> Checkpoint | None:
        if not self._file.exists():
            return None
        try:
            with np.load(self._file, allow_pickle=False) as stored:
                header = json.loads(stored["header"].tobytes())
                arrays = [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self._file} is damaged: {error}.") from None
        if header["format_version"] != FORMAT_VERSION:
            raise InputError(f"{self._file} was written by a newer dpads. Upgrade dpads.")
        for name, value in {**self.identity, **identity}.items():
            if header["identity"].get(name) != value:
                raise InputError(
                    f"Cannot resume {self.path} with other {name}. Repeat its first command."
                )
        return Checkpoint(identity, bytes.fromhex(header["secret"]), arrays, header["history"])


def is_checkpointed(path: Path) -> bool:
    return (path / _CHECKPOINT).exists()


def require_openable(path: Path, resume: bool) -> None:
    started, finished = (path / "private").is_dir(), (path / "release").exists()
    if resume and finished:
        raise InputError(f"{path} has finished: there is nothing to resume.")
    if resume and not started:
        raise InputError(f"{path} holds no run to resume.")
    if not resume and started and not finished:
        raise InputError(f"{path} holds an unfinished run. Pass --resume, or choose another name.")
    if not resume:
        require_unused(path)


@contextmanager
def open_run(
    path: str | os.PathLike[str], resume: bool = False, identity: Mapping[str, str] | None = None
) -> Iterator[OpenRun]:
    """Makes a run folder, or reopens an unfinished one, and keeps other processes out of it."""
    path = Path(path)
    require_openable(path, resume)
    (path / "private").mkdir(mode=0o700, parents=True, exist_ok=resume)
    with (path / "private" / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another process is training in {path}.") from None
        for leftover in (path / "private").glob(".*"):  # Drafts that a kill cut short.
            leftover.unlink()
        yield OpenRun(path, identity or {})
