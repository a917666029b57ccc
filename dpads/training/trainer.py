"""What all central trainers share: reading, keys, the run folder and the finished run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from dpads.data.holdout import Holdout, Split
from dpads.data.reader import columns_for, read_table
from dpads.data.schema import Schema
from dpads.data.sources import Data
from dpads.data.table import Table
from dpads.errors import InputError, require_between
from dpads.models.ads import TwoTowerModel
from dpads.models.logits import build
from dpads.models.probe import gradient_scaler
from dpads.privacy.randomness import Key
from dpads.privacy.statement import Statement
from dpads.runs.checkpoint import Checkpoint, OpenRun, open_run
from dpads.runs.provenance import architecture_digest, mark_trained, model_digest, seed_keras
from dpads.runs.run import Run
from dpads.runs.scorer import Scorer
from dpads.training.course import Course, first_checkpoint
from dpads.training.monitor import Monitor
from dpads.training.phases import LabelDpPhase, Phase
from dpads.training.steps import Compiled
from dpads.training.team import Team


class Trainer:
    """Trains a two-input Keras model in place. Subclasses give `_plan` and `_describe`."""

    method: ClassVar[str]
    private: ClassVar[bool] = True

    def __init__(self, model: tf.keras.Model, schema: Schema | None, seed: int | None) -> None:
        if not isinstance(model, tf.keras.Model):
            raise InputError(f"The model must be a tf.keras.Model, not {type(model).__name__}.")
        own = model.schema if isinstance(model, TwoTowerModel) else None
        if (chosen := own or schema) is None:
            raise InputError("Your own Keras model needs schema=, to say what its inputs hold.")
        if schema not in (None, chosen):
            raise InputError("The model was made for another schema.")
        Key.new(seed)  # Refuses a bad seed now, before any data is read.
        self.model, self.schema, self._seed = model, chosen, seed

    @property
    def reads_sensitive(self) -> bool:
        return True

    def fit(
        self,
        data: Data,
        validation_data: Data | None = None,
        callbacks: Sequence[tf.keras.callbacks.Callback] | None = None,
        holdout: str | float | None = None,
        verbose: bool = True,
        *,
        out: str | PathLike[str] | OpenRun | None = None,
        resume: bool = False,
        checkpoint_seconds: float | None = None,
        strategy: tf.distribute.Strategy | None = None,
    ) -> Run:
        """Trains on a file, several files, a folder, a prepared store or a DataFrame.

        Args:
            validation_data: rows for `run.metrics`, and for the callbacks after each epoch.
            holdout: take those rows from `data` instead: 0.1, "time:0.1" or "user:0.1".
            verbose: show a progress bar on standard error.
            out: a run folder, which gets checkpoints on the way and the release at the end.
            resume: go on from the last checkpoint in `out`.
            checkpoint_seconds: between checkpoints; by default 30, or more if saving is slow.
            strategy: a `MultiWorkerMirroredStrategy`. Only its chief writes to `out`.
        """
        if validation_data is not None and holdout is not None:
            raise InputError("Give either evaluation data or a holdout, not both.")
        if out is None and (resume or checkpoint_seconds is not None):
            raise InputError("Checkpoints need a run folder: pass out=.")
        if checkpoint_seconds is not None:
            require_between("checkpoint_seconds", checkpoint_seconds, 0, 1e9)
        team = Team(strategy)
        with _opened(out if team.is_chief else None, resume) as folder, team.together():
            split = self.read(
                data, validation_data, holdout, folder.path / "private" if folder else None
            )
            monitor = Monitor(self.model, callbacks or (), split.held_out, self.private, verbose)
            run = self.train(split, monitor, Compiled(team), folder, checkpoint_seconds)
            run.settings["holdout"] = holdout
            if folder and not folder.is_finished:
                run.write(folder.path)
        return run

    def read(
        self,
        data: Data,
        validation_data: Data | None,
        holdout: str | float | None,
        scratch: Path | None = None,
    ) -> Split:
        def read(source: Data, *also: str) -> Table:
            wanted = columns_for(self.schema, sensitive=self.reads_sensitive, also=also)
            return read_table(source, self.schema, wanted, scratch)

        if holdout is not None:
            parsed = Holdout.parse(holdout)
            return parsed.split(read(data, *parsed.columns(self.schema)), self.schema)
        held_out = None if validation_data is None else read(validation_data)
        return Split(read(data), held_out)

    def train(
        self,
        split: Split,
        monitor: Monitor,
        compiled: Compiled,
        folder: OpenRun | None = None,
        checkpoint_seconds: float | None = None,
    ) -> Run:
        """`fit` on rows that have been read, with graphs that earlier runs may have traced."""

        def scorer(sensitive: bool) -> Scorer:
            make = partial(Scorer, self.model, self.schema, sensitive)
            return compiled.get(("scorer", sensitive), make)

        self._build(len(split.train))
        start = self._start(compiled, folder)
        # All phases are planned first, so that bad settings are refused before anything is spent.
        phases = self._plan(split, start.progress["scale"], monitor, compiled)
        identity = self._identity(split, phases) if folder or not compiled.team.alone else {}
        compiled.team.require_agreement(identity)
        if start.identity:
            start.require_same(identity, folder.path if folder else "the run")
        keys = self._keys(Key(start.secret), phases)
        mark_trained(self.model)
        course = Course(self.model, phases, monitor, identity, folder, checkpoint_seconds)
        course.run(start, keys, scorer)
        if not all(np.isfinite(weight).all() for weight in self.model.get_weights()):
            raise InputError(
                "Training diverged: the weights are not finite. Lower the learning rate."
            )
        privacy, own = self._describe(phases, split)
        sensitive = phases[-1].reads_sensitive
        settings = {
            "method": self.method,
            "rows": len(split.train),
            "reads_sensitive": sensitive,
            **own,
            "phases": {phase.name: asdict(phase.schedule) for phase in phases},
        }
        metrics = None if split.held_out is None else scorer(sensitive).evaluate(split.held_out)
        noisy = phases[0].noisy_labels(keys[0]) if isinstance(phases[0], LabelDpPhase) else None
        return Run(self.model, self.schema, privacy, settings, metrics, monitor.history, noisy)

    def _plan(
        self, split: Split, scale: float, monitor: Monitor, compiled: Compiled
    ) -> list[Phase]:
        raise NotImplementedError

    def _describe(self, phases: list[Phase], split: Split) -> tuple[Statement, dict[str, Any]]:
        """The statement of these phases, and the settings that their schedules do not hold."""
        raise NotImplementedError

    def _build(self, rows: int) -> None:
        seed_keras(self._seed)
        if isinstance(self.model, TwoTowerModel):
            self.model.build_for(rows)
        build(self.model, self.schema)

    def _start(self, compiled: Compiled, folder: OpenRun | None) -> Checkpoint:
        """The last checkpoint or a new beginning. All workers get the chief's."""
        start = folder.load() if folder else None
        if start is None:
            key = Key.new(self._seed)
            if self._seed is not None:
                key = key.derive(model_digest(self.model))
            scale = compiled.get("scale", partial(gradient_scaler, self.model, self.schema))()
            start = first_checkpoint(self.model, key, scale)
        if compiled.team.alone:
            return start
        return Checkpoint.from_bytes(compiled.team.from_chief(start.to_bytes()))

    def _keys(self, key: Key, phases: list[Phase]) -> list[Key]:
        """A seed must not give the same noise to other inputs, where it would cancel."""
        keys = []
        for phase in phases:
            if self._seed is not None:
                key = key.derive("inputs", phase.table.digest(), phase.settings())
            keys.append(key.derive(phase.name))
        return keys

    def _identity(self, split: Split, phases: list[Phase]) -> dict[str, str]:
        """What a resumed run shares with its first start, and a worker with the others."""
        return {
            "schema": repr(self.schema),
            "data": split.train.digest(),
            "model": architecture_digest(self.model),
            "seed": "" if self._seed is None else Key.new(self._seed).derive("check").secret.hex(),
            "settings": repr([(phase.name, phase.settings()) for phase in phases]),
        }


def _opened(
    out: str | PathLike[str] | OpenRun | None, resume: bool
) -> AbstractContextManager[OpenRun | None]:
    if out is None or isinstance(out, OpenRun):
        return nullcontext(out)
    return open_run(out, resume, finished_too=True)
