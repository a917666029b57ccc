"""One run, central or federated: its folder, its charge, its steps and its release."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from dpads.data.schema import Schema
from dpads.errors import InputError, costing, require_between
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import Statement
from dpads.progress import progress_bar
from dpads.runs.budget import Budget, BudgetSource, open_budget
from dpads.runs.charge import Charge, begin, recorded
from dpads.runs.checkpoint import SECONDS_BETWEEN_CHECKPOINTS, Checkpoint, OpenRun, maybe_open_run
from dpads.runs.parent import Parent, ParentSource
from dpads.runs.released.base import ReleasedModel

Released = TypeVar("Released", bound=ReleasedModel)
Surrounding = Callable[[], AbstractContextManager[object]]

_TRAINING_PER_SAVING = 20  # A large model is saved less often, so that saving stays cheap.


@dataclass(frozen=True)
class RunOptions:
    """What every `fit` takes beside its data.

    Attributes:
        note: says what the run is, in its budget's list. The folder's name is added.
        key: for a run without a folder that its caller may have to repeat. Its noise, unless it is
            seeded, and its entry in the budget then stay the same.
        is_chief: of several workers, only the chief writes and pays.
        reopens_finished: a resume of a finished run gives its result again.
    """

    out: str | PathLike[str] | OpenRun | None = None
    resume: bool = False
    checkpoint_seconds: float | None = None
    budget: BudgetSource | None = None
    init_from: ParentSource | None = None
    init_data: str | None = None
    verbose: bool = True
    note: str = ""
    key: Key | None = None
    is_chief: bool = True
    reopens_finished: bool = False

    def __post_init__(self) -> None:
        if self.out is None and (self.resume or self.checkpoint_seconds is not None):
            raise InputError("Checkpoints need a run folder: pass out=.")
        if self.checkpoint_seconds is not None:
            require_between("checkpoint_seconds", self.checkpoint_seconds, 0, 1e9)


@dataclass(frozen=True)
class Start:
    """What a run is planned from.

    Attributes:
        key: the checkpoint's, or a new one.
        saved: the checkpoint to go on from.
        kept: the progress of a checkpoint whose run starts again, and so is not `saved`.
        closing: takes what must be closed at the run's end, before its folder is.
    """

    key: Key
    budget: Budget | None = None
    parent: Parent | None = None
    folder: OpenRun | None = None
    saved: Checkpoint | None = None
    kept: Mapping[str, Any] = field(default_factory=dict)
    verbose: bool = False
    closing: ExitStack = field(default_factory=ExitStack)

    @property
    def begun(self) -> Mapping[str, Any]:
        """The record of the unit that the run began with. It is empty for a new run."""
        return (self.saved.progress if self.saved else self.kept).get("unit", {})

    @property
    def has_ancestors(self) -> bool:
        """Whether the run carries the cost of a parent."""
        return self.parent is not None and self.parent.relation != "public"

    @property
    def identity(self) -> Mapping[str, str]:
        """The checkpoint's, if there is one."""
        return self.saved.identity if self.saved else {}

    @property
    def is_upgraded(self) -> bool:
        """See `Checkpoint`. A run that starts again has no `saved`, and a worker no `folder`."""
        return any(each.is_upgraded for each in (self.saved, self.folder) if each)

    @property
    def scratch(self) -> Path | None:
        """Where rows that do not fit in memory may go."""
        return self.folder.path / "private" if self.folder else None


class Stage(Protocol):
    """A stretch of training: a linear fit, a phase of the towers, all rounds, or all trials.

    Every draw is a function of a key and a step. So the steps that a kill lost are taken again
    with the same sample and the same noise, which releases nothing new.
    """

    @property
    def name(self) -> str: ...

    @property
    def length(self) -> int:
        """The number of steps. With one, the stage has no bar but any of its own."""

    def steps(self, done: int) -> Generator[None, None, None]:
        """Takes the steps after the first `done`, and yields after each."""

    def checkpoint(self, done: int) -> Checkpoint:
        """The whole run's state, once this stage has taken `done` steps."""


@dataclass(frozen=True)
class SimpleStage:
    """A `Stage` that is made of its parts."""

    name: str
    length: int
    steps: Callable[[int], Generator[None, None, None]]
    checkpoint: Callable[[int], Checkpoint]


@dataclass(frozen=True)
class Job(Generic[Released]):
    """A run that is planned, and has drawn and spent nothing yet.

    Attributes:
        statement: what it will have cost, with its ancestors.
        done: the steps of all stages that were taken before a resume.
        release: makes the result once the stages have run, under the statement that it is given.
        is_share, user_column, schema: see `Charge`.
        training: surrounds the stages.
        paying: surrounds the charge, within that.
    """

    statement: Statement
    stages: Sequence[Stage]
    done: int
    release: Callable[[Statement], Released]
    is_share: bool = False
    user_column: str | None = None
    schema: Schema | None = None
    training: Surrounding = nullcontext
    paying: Surrounding = nullcontext

    def charge(self, budget: Budget, note: str, key: Key | None = None) -> Charge:
        charge = Charge(budget, self.statement, note, self.user_column, self.is_share, self.schema)
        if key:
            charge.id = key.derive("charge").secret.hex()[:32]
        return charge


def run(prepare: Callable[[Start], Job[Released]], options: RunOptions) -> Released:
    """Opens the folder, has `prepare` read and plan, pays, trains, and writes the release."""
    budget = open_budget(options.budget)
    parent = None
    if options.init_from is not None:
        parent = Parent.open(options.init_from, options.init_data)
        parent.require_budget(options.budget)
    out = options.out if options.is_chief else None
    with (
        maybe_open_run(out, options.resume, options.reopens_finished) as folder,
        ExitStack() as more,
    ):
        saved = folder.load() if folder else None
        if folder and saved:
            folder = replace(folder, is_upgraded=saved.is_upgraded)
        key = Key(saved.secret) if saved else options.key or Key.new()
        start = Start(key, budget, parent, folder, saved, verbose=options.verbose, closing=more)
        if saved and not saved.identity:
            start = replace(start, saved=None, kept=saved.progress)
        job = prepare(start)
        charge = None
        if budget and options.is_chief:
            note = f"{options.note} {folder.path}" if folder else options.note
            charge = job.charge(budget, note, options.key)
        with costing(job.statement), job.training():
            seconds = options.checkpoint_seconds
            run_stages(job.stages, job.done, folder, seconds, options.verbose, charge, job.paying)
        statement = charge.stated(job.statement) if charge else job.statement
        with costing(statement):
            released = job.release(statement)
        if folder and not folder.is_finished:
            released.write(folder.path)
    return released


def run_stages(
    stages: Sequence[Stage],
    done: int = 0,
    folder: OpenRun | None = None,
    checkpoint_seconds: float | None = None,
    verbose: bool = True,
    charge: Charge | None = None,
    paying: Surrounding = nullcontext,
) -> None:
    """Runs the stages in order, from step `done` of all of them together.

    Args:
        folder: gets a checkpoint before the first step, after each stage, and on the way.
        checkpoint_seconds: between checkpoints; by default 30, or more if saving is slow.
        charge: is paid before the first step.
        paying: surrounds that, so that, say, several workers stop together if it is refused.
    """
    if not stages:
        return
    with paying():  # The key is stored, and the run paid for, before anything is drawn.
        begin(folder, charge, lambda: stages[0].checkpoint(0))
    saver = _Saver(folder, checkpoint_seconds, charge)
    for stage in stages:
        shows_bar = verbose and stage.length > 1
        if done < stage.length:
            with (
                closing(stage.steps(done)) as steps,
                progress_bar(stage.name, stage.length, shows_bar, done) as advance,
            ):
                for count, _ in enumerate(steps, done + 1):
                    if count == stage.length or saver.is_due():
                        saver.save(stage, count)
                    advance()
        done = max(done - stage.length, 0)


class _Saver:
    def __init__(
        self, folder: OpenRun | None, seconds: float | None, charge: Charge | None
    ) -> None:
        self._folder = folder
        self._seconds = seconds
        self._charge = charge
        self._wait(saving_took=0.0)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, stage: Stage, done: int) -> None:
        began = time.monotonic()
        if self._folder:
            self._folder.save(recorded(stage.checkpoint(done), self._charge))
        self._wait(time.monotonic() - began)

    def _wait(self, saving_took: float) -> None:
        usual = max(SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVING * saving_took)
        self._due = time.monotonic() + (usual if self._seconds is None else self._seconds)
