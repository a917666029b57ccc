"""A run folder that is still being trained into: its lock and its checkpoint."""

import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpads.errors import InputError
from dpads.files import DAMAGED_ARCHIVE, locked, remove_drafts, require_unused, staged, sync
from dpads.privacy.randomness import Key

FORMAT_VERSION = 1
SECONDS_BETWEEN_CHECKPOINTS = 30.0
_CHECKPOINT = "private/checkpoint.npz"


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on: the noise continues, and nothing is spent twice."""

    identity: Mapping[str, str]
    secret: bytes = field(repr=False)
    arrays: list[np.ndarray]
    history: list[dict[str, Any]]
    progress: Mapping[str, Any] = field(default_factory=dict)

    def write(self, file: IO[bytes]) -> None:
        header = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "secret": self.secret.hex(),
            "history": self.history,
            "progress": self.progress,
        }
        text = json.dumps(header, default=lambda scalar: scalar.item())
        np.savez(file, *self.arrays, header=np.frombuffer(text.encode(), np.uint8))

    @classmethod
    def read(cls, file: IO[bytes]) -> "Checkpoint":
        with np.load(file, allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format_version"] != FORMAT_VERSION:
                raise ValueError("it was written by a newer dpads, so upgrade dpads")
            arrays = [stored[f"arr_{index}"] for index in range(len(stored) - 1)]
        secret, progress = bytes.fromhex(header["secret"]), header.get("progress", {})
        return cls(dict(header["identity"]), secret, arrays, header["history"], progress)

    def to_bytes(self) -> bytes:
        self.write(file := io.BytesIO())
        return file.getvalue()

    @classmethod
    def from_bytes(cls, message: bytes) -> "Checkpoint":
        return cls.read(io.BytesIO(message))

    def require_same(self, identity: Mapping[str, str], run: object) -> None:
        for name, value in identity.items():
            if self.identity.get(name) != value:
                raise InputError(
                    f"Cannot resume {run} with other {name}. Repeat its first command."
                )


@dataclass(frozen=True)
class OpenRun:
    """A locked run folder. `identity` is what the task adds to what a resume must share."""

    path: Path
    identity: Mapping[str, str]

    @property
    def is_finished(self) -> bool:
        return (self.path / "release").exists()

    def save(self, checkpoint: Checkpoint) -> None:
        """Replaces the last checkpoint, or, if the disk is full or the process dies, leaves it."""
        with staged(self.path / _CHECKPOINT) as draft:
            with draft.open("wb") as file:
                replace(checkpoint, identity={**self.identity, **checkpoint.identity}).write(file)
            sync(draft)

    def load(self, identity: Mapping[str, str] | None = None) -> Checkpoint | None:
        if not is_checkpointed(self.path):
            return None
        try:
            with (self.path / _CHECKPOINT).open("rb") as file:
                checkpoint = Checkpoint.read(file)
        except DAMAGED_ARCHIVE as error:
            raise InputError(f"{self.path / _CHECKPOINT} is damaged or unknown: {error}.") from None
        checkpoint.require_same({**self.identity, **(identity or {})}, self.path)
        return checkpoint


def seed_check(seed: int | None) -> str:
    """Stands for the seed in a checkpoint's identity."""
    return "" if seed is None else Key.new(seed).derive("check").secret.hex()


def is_checkpointed(path: Path) -> bool:
    return (path / _CHECKPOINT).exists()


def require_openable(path: Path, resume: bool, finished_too: bool = False) -> None:
    started, finished = (path / "private").is_dir(), (path / "release").exists()
    if resume and finished and not (finished_too and is_checkpointed(path)):
        raise InputError(f"{path} has finished: there is nothing to resume.")
    if resume and not started:
        raise InputError(f"{path} holds no run to resume.")
    if not resume and started and not finished:
        with _locked(path):
            raise InputError(
                f"{path} holds an unfinished run. Pass --resume, or choose another name."
            )
    if not resume:
        require_unused(path)


@contextmanager
def open_run(
    path: str | os.PathLike[str],
    resume: bool = False,
    identity: Mapping[str, str] | None = None,
    finished_too: bool = False,
) -> Iterator[OpenRun]:
    """Makes a run folder, or reopens an unfinished one, and keeps other processes out of it.

    A new folder is removed again if bad input ends the run before its first checkpoint.
    """
    path = Path(path)
    require_openable(path, resume, finished_too)
    existed = path.exists()
    (path / "private").mkdir(mode=0o700, parents=True, exist_ok=resume)
    with _locked(path):
        remove_drafts(path)
        remove_drafts(path / "private")
        try:
            yield OpenRun(path, identity or {})
        except (InputError, PermissionError):
            if not resume and not is_checkpointed(path):
                shutil.rmtree(path / "private" if existed else path)
            raise


def _locked(path: Path) -> AbstractContextManager[None]:
    return locked(path / "private" / "lock", f"Another process is training in {path}.")
