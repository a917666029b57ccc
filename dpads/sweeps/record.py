"""A sweep's folder: the runs that have finished, what they cost, and the table of them."""

import hashlib
import json
import logging
import math
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from dpads.data.selection import Lottery
from dpads.errors import InputError, naming_damage
from dpads.files import (
    locked,
    making,
    read_json,
    remove_drafts,
    require_unused,
    staged,
    sync,
    write_json,
)
from dpads.methods.catalog import MODEL_SETTINGS
from dpads.privacy.randomness import Key
from dpads.privacy.statements import lineage
from dpads.privacy.statements.statement import Statement
from dpads.runs import migrations

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MOST_RUNS = 10_000
_FILE = "sweep.json"
_KEYS = ("key", "lottery")  # In private/.

Point = dict[str, Any]
Result = dict[str, Any]


def grid(lists: Mapping[str, Sequence[Any]]) -> list[Point]:
    if (size := math.prod(map(len, lists.values()))) > MOST_RUNS:
        raise InputError(f"These lists make {size:,} settings, past the limit of {MOST_RUNS:,}.")
    return [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]


def name_of(point: Point) -> str:
    return json.dumps(point, sort_keys=True)


def reference_of(point: Point) -> Point:
    """The run of the same ads model without privacy."""
    model = {name: point[name] for name in MODEL_SETTINGS if name in point}
    return {"method": "non-private", **model}


@dataclass
class Sweep:
    """Each of `results` has a run's `settings`, `repeat`, `metrics`, `privacy`, `seconds`, `id`.

    Attributes:
        command: trains one run on the sweep's data, given its settings.
        key: from which the noise of runs under a budget is derived.
        lottery: that chose the rows. It is stored, so that later runs get the same rows.
        is_upgraded: it began under version 1, and so reads its data as it did then.
        unit: of an ads sweep, as `DataOptions.unit_record` gives it.
    """

    path: Path
    task: str
    command: list[str]
    identity: Mapping[str, str]
    results: list[Result]
    key: Key = field(default_factory=Key.new)
    lottery: Lottery = field(default_factory=lambda: Lottery(Key.new()))
    is_upgraded: bool = False
    unit: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Sweep":
        if not is_sweep(path):
            raise InputError(f"{path} holds no sweep.")
        stored = read_json(path / _FILE)
        with naming_damage(path / _FILE):
            version = stored.pop("format_version")
            if version not in (1, FORMAT_VERSION):
                raise InputError(f"{path} was written by a newer dpads. Upgrade dpads.")
            sweep = cls(path, **migrations.upgrade_sweep(stored) if version == 1 else stored)
            sweep.private_runs()  # Raises for a damaged statement.
            key, lottery = (path / "private" / name for name in _KEYS)
            if key.exists():
                sweep.key = Key(key.read_bytes())
            if lottery.exists():
                sweep.lottery = Lottery(Key(lottery.read_bytes()))
            else:
                sweep.lottery = migrations.PlaceLottery()
            return sweep

    def id_of(self, result: Result) -> str:
        return result["id"]

    def model_of(self, result: Result) -> Path:
        """The run folder that holds this run's model, if it is kept."""
        if self.task == "train":
            return self.path / "models" / self.id_of(result)
        return federated_folder(self.path, result["settings"], result["repeat"])

    def statement_of(self, result: Result) -> Statement:
        """A run's own phases carry its id, so that it counts once wherever it is listed."""
        statement, own = Statement.from_dict(result["privacy"]), {"id": self.id_of(result)}
        phases = tuple(phase if "run" in phase else {**phase, **own} for phase in statement.phases)
        return replace(statement, phases=phases)

    def private_runs(self) -> list[tuple[str, Statement]]:
        """Each with its id."""
        every = ((self.id_of(result), self.statement_of(result)) for result in self.results)
        return [(id, statement) for id, statement in every if statement.epsilon is not None]

    def waiting(self, points: Iterable[Point], repeats: int) -> list[tuple[Point, int]]:
        """The runs that have not finished before, each with its repeat."""
        done = {(name_of(result["settings"]), result["repeat"]) for result in self.results}
        named = {name_of(point): point for point in points}
        return [(named[n], r) for n in named for r in range(repeats) if (n, r) not in done]

    def run(
        self,
        points: Iterable[Point],
        repeats: int,
        seed: int | None,
        train: Callable[[Point, int, int | None], Result],
    ) -> None:
        """Calls `train(point, repeat, seed)` for each run that has not finished before."""
        waiting = self.waiting(points, repeats)
        for number, (point, repeat) in enumerate(waiting, 1):
            name = name_of(point)
            own = (
                None if seed is None else int.from_bytes(Key.new(seed).derive(name, repeat).secret)
            )
            log.info(f"Run {number} of {len(waiting)}: {' '.join(flags(point))}")
            began = time.perf_counter()
            result = {"settings": json.loads(name), "repeat": repeat, **train(point, repeat, own)}
            self.results.append(
                {"id": new_run_id(), **result, "seconds": round(time.perf_counter() - began, 1)}
            )
            self.save()

    def save(self) -> None:
        """The keys are written with the record, so those of a deleted record are not used again."""
        (self.path / "private").mkdir(0o700, exist_ok=True)
        for name, key in zip(_KEYS, (self.key, self.lottery.key), strict=True):
            if key.secret:
                with staged(self.path / "private" / name) as draft:
                    draft.write_bytes(key.secret)
                    sync(draft)
        names = ("task", "command", "identity", "results", "is_upgraded", "unit")
        stored = {name: getattr(self, name) for name in names}
        with staged(self.path / _FILE) as draft:
            write_json(draft, {"format_version": FORMAT_VERSION, **stored})
            sync(draft)

    def totals(self) -> list[Statement]:
        """The cost of all private runs ever made here, for each kind of neighbours."""
        by_kind: dict[tuple[str, str], list[tuple[str, Statement]]] = {}
        for id, statement in self.private_runs():
            by_kind.setdefault((statement.unit, statement.adjacency), []).append((id, statement))
        return list(map(lineage.side_by_side, by_kind.values()))


def new_run_id() -> str:
    return secrets.token_hex(8)


def is_sweep(path: Path) -> bool:
    return (path / _FILE).is_file()


def federated_folder(sweep: Path, point: Point, repeat: int) -> Path:
    return sweep / "runs" / f"{hashlib.sha256(name_of(point).encode()).hexdigest()[:8]}-{repeat}"


@contextmanager
def open_sweep(
    path: Path, task: str, command: list[str], identity: Mapping[str, str]
) -> Iterator[Sweep]:
    """A new sweep, or the one in `path` if it shares `identity`. Its metrics are not private."""
    if is_new := not (path / "lock").exists():
        require_unused(path)
    busy = f"Another process is sweeping in {path}. Wait for it, or choose another name."
    with making(path, 0o700), locked(path / "lock", busy):
        remove_drafts(path)
        sweep = Sweep(path, task, command, identity, [])
        if (path / _FILE).exists():
            earlier = Sweep.read(path)
            for name, value in {"task": task, **identity}.items():
                if {"task": earlier.task, **earlier.identity}.get(name, "") not in (value, None):
                    raise InputError(f"{path} is a sweep with other {name}. Choose another --out.")
            sweep = replace(earlier, command=command, identity=identity)
        try:
            yield sweep
        except BaseException as error:
            if (path / _FILE).exists():
                error.add_note(f"{path} keeps its finished runs; the same command skips them.")
            elif is_new and {each.name for each in path.iterdir()} <= {"lock", "private"}:
                shutil.rmtree(path / "private", ignore_errors=True)
                (path / "lock").unlink()
            raise


def flags(point: Point) -> list[str]:
    """The options that give a command these settings."""
    words = []
    for name, value in point.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            if value:
                words.append(f"--{flag}")
            elif name == "calibrate":  # The only flag that is on by default.
                words.append(f"--no-{flag}")
        else:
            many = isinstance(value, list | tuple)
            words += [f"--{flag}", ",".join(map(str, value)) if many else str(value)]
    return words
