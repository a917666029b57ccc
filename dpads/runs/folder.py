"""The run folder: `release/` is safe to share, and `private/` is not."""

import hashlib
import shutil
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dpads import __version__
from dpads.data.schema import Schema
from dpads.errors import InputError, naming_damage
from dpads.files import DAMAGED_ARCHIVE, new_output, read_json, staged, sync, write_json
from dpads.models.stored import ARCHITECTURE_FILE, WEIGHTS_FILE, StoredModel
from dpads.privacy.statements.statement import Statement
from dpads.runs import migrations
from dpads.runs.checkpoint import read_header
from dpads.runs.seen_ids import SeenIds

FORMAT_VERSION = 2
METRICS_VERSION = 1
FIGURES = "figures.json"  # In private/.
METRICS = "metrics.json"  # In release/, if it was evaluated privately.
WORDS = "words.json"  # In release/ of a discovered vocabulary, which has no model.
_EVERY_RELEASE = {"release.json", "privacy.json", "PRIVACY.txt"}
_MODEL = {ARCHITECTURE_FILE, WEIGHTS_FILE}
_BY_TASK = {
    "ads": {*_MODEL, "schema.json"},
    "gboard": {*_MODEL, "vocabulary.txt"},
    "vocabulary": {WORDS},
}


def files_of(task: str, listed: Container[str] = ()) -> set[str]:
    """All that a release may hold. An optional file counts if it is among those `listed`."""
    optional = {METRICS} if METRICS in listed else set()
    return _EVERY_RELEASE | _BY_TASK.get(task, _MODEL) | optional


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Release:
    """A release on disk, with the parts that every task has."""

    path: Path
    task: str
    settings: dict[str, Any]
    privacy: Statement
    hashes: dict[str, str] | None = None
    version: int = FORMAT_VERSION

    @cached_property
    def model(self) -> StoredModel:
        stored = StoredModel.read(self.path)
        if self.version == FORMAT_VERSION:
            return stored
        with naming_damage(self.path / WEIGHTS_FILE):
            return migrations.upgrade_model(stored, self.settings)

    @cached_property
    def digest(self) -> str:
        return file_digest(self.path / (WORDS if WORDS in self.files else WEIGHTS_FILE))

    @property
    def id(self) -> str:
        """A public name, by which later statements refer to this run.

        The noise makes a run's weights unique. A run that can spend without changing them has a
        `run_id` in its settings.
        """
        if "run_id" not in self.settings:
            return self.digest[:16]
        return hashlib.sha256(f"{self.digest} {self.settings['run_id']}".encode()).hexdigest()[:16]

    @property
    def files(self) -> set[str]:
        return files_of(self.task, self.hashes or ())

    def private_metrics(self) -> tuple[dict[str, Any], ...]:
        """Each private evaluation, as `Evaluation.to_dict` gives it, with its one phase."""
        if METRICS not in self.files:
            return ()
        stored = read_json(self.path / METRICS)
        if not isinstance(stored, dict) or stored.get("format_version") != METRICS_VERSION:
            raise InputError(f"{self.path / METRICS} is damaged, or needs a newer dpads.")
        return tuple(stored.get("evaluations", ()))

    def changed_files(self) -> list[str]:
        """Those that are missing, or are not as they were when the release was written."""
        names = sorted(self.files - {"release.json"}) if self.hashes is not None else []
        found = {n: file_digest(self.path / n) for n in names if (self.path / n).is_file()}
        return [name for name in names if found.get(name, "") != (self.hashes or {}).get(name)]

    def require_unchanged(self) -> None:
        if changed := self.changed_files():
            raise InputError(f"{self.path / changed[0]} is not the file that was released.")

    def data_digests(self) -> tuple[str, ...]:
        """Of the run's and its ancestors' data, if its `private/` is at hand and readable."""
        found: list[str] = []
        with suppress(*DAMAGED_ARCHIVE):
            found += read_json(self.path.parent / "private" / FIGURES)["data"]
        with suppress(*DAMAGED_ARCHIVE):
            found.append(read_header(self.path.parent)["identity"]["data"])
        return tuple(dict.fromkeys(map(str, found)))

    def seen_ids(self) -> SeenIds | None:
        """Of an ad model whose `private/` is at hand. Under another name, a release is a copy."""
        path = self.path.resolve()
        return SeenIds.read(path.parent / "private") if path.name == "release" else None

    def schema(self) -> Schema:
        if self.task != "ads":
            raise InputError(f"This needs an ad model, and {self.path} is of the task {self.task}.")
        return Schema.from_dict(read_json(self.path / "schema.json"))

    @classmethod
    def open(cls, path: Path) -> "Release":
        """Opens a run folder, or its `release/` alone."""
        folder = path if (path / "release.json").is_file() else path / "release"
        if not (folder / "release.json").is_file():
            problem = "holds no release of dpads" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}.")
        manifest = read_json(folder / "release.json")
        with naming_damage(f"The release in {folder}"):
            version = manifest["format_version"]
            if version not in (1, FORMAT_VERSION):
                raise InputError(
                    f"{folder} has format version {version}, and this dpads reads up to version "
                    f"{FORMAT_VERSION}. Upgrade dpads."
                )
            task = str(manifest["task"])
            settings = dict(manifest["settings"])
            if version == 1:
                settings = migrations.upgrade_settings(settings, task)
            privacy = Statement.from_dict(read_json(folder / "privacy.json"))
            hashes = dict(manifest["sha256"]) if "sha256" in manifest else None
            return cls(folder, task, settings, privacy, hashes, version)


def require_outside_release(
    path: Path, why: str = "personal offsets hold users' labels without noise"
) -> None:
    """For an output that is no part of a release."""
    for folder in path.resolve().parents:
        is_awaited = folder.name == "release" and (folder.parent / "private").is_dir()
        if is_awaited or all((folder / name).is_file() for name in _EVERY_RELEASE):
            raise InputError(
                f"{path} is inside a release, which is for sharing, and {why}. Write it elsewhere."
            )


@contextmanager
def new_run_folder(path: Path) -> Iterator[Path]:
    """Yields a folder with an empty `private/`, which becomes `path` once it is complete."""
    with new_output(path) as draft:
        draft.mkdir()
        (draft / "private").mkdir(mode=0o700)
        yield draft


@contextmanager
def new_release(
    run: Path,
    task: str,
    settings: Mapping[str, Any],
    privacy: Statement,
    version: int = FORMAT_VERSION,
) -> Iterator[Path]:
    """Yields the run's `release/` for a task to add its files to, and checks what it added."""
    with staged(run / "release") as folder:
        folder.mkdir()
        write_json(folder / "privacy.json", privacy.to_dict())
        (folder / "PRIVACY.txt").write_text(f"{privacy}\n", encoding="utf-8")
        yield folder
        names = sorted(file.name for file in folder.iterdir())
        if strays := set(names) - files_of(task, names):
            raise RuntimeError(f"Not allowed in a release: {sorted(strays)}")
        manifest = {
            "format_version": version,
            "dpads_version": __version__,
            "task": task,
            "settings": settings,
            "sha256": {name: file_digest(folder / name) for name in names},
        }
        write_json(folder / "release.json", manifest)
        sync(folder)


def copy_release(release: Release, run: Path, privacy: Statement) -> None:
    """Gives `run` the same model, under a statement that covers more."""
    release.require_unchanged()
    with new_release(run, release.task, release.settings, privacy, release.version) as folder:
        for name in release.files - {"release.json", "privacy.json", "PRIVACY.txt"}:
            shutil.copyfile(release.path / name, folder / name)
