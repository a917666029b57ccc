"""What all central trainers share: reading, keys, callbacks and the finished run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from dpads.data.holdout import Holdout, Split
from dpads.data.reader import columns_for, read_table
from dpads.data.schema import Schema
from dpads.data.sources import Data
from dpads.data.table import Table
from dpads.errors import InputError
from dpads.models.ads import TwoTowerModel
from dpads.models.logits import build
from dpads.privacy.randomness import Key
from dpads.privacy.statement import Statement
from dpads.runs.provenance import seed_keras
from dpads.runs.run import Run
from dpads.runs.scorer import Scorer
from dpads.training.monitor import Monitor
from dpads.training.settings import Schedule


@dataclass
class Outcome:
    privacy: Statement
    schedules: dict[str, Schedule]
    settings: dict[str, Any] = field(default_factory=dict)
    noisy_labels: np.ndarray | None = None


class Trainer:
    """Trains a two-input Keras model in place. Subclasses give `_train`."""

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
    ) -> Run:
        """Trains on a file, several files, a folder or a DataFrame.

        Args:
            validation_data: rows for `run.metrics`, and for the callbacks after each epoch.
            holdout: take those rows from `data` instead: 0.1, "time:0.1" or "user:0.1".
            verbose: show a progress bar on standard error.
        """
        if validation_data is not None and holdout is not None:
            raise InputError("Give either evaluation data or a holdout, not both.")
        split = self._read(
            data, validation_data, None if holdout is None else Holdout.parse(holdout)
        )
        monitor = Monitor(self.model, callbacks or (), split.held_out, self.private, verbose)
        key = Key.new(self._seed)
        self._build(len(split.train))
        outcome = self._train(split, key, monitor)
        if not all(np.isfinite(weight).all() for weight in self.model.get_weights()):
            raise InputError(
                "Training diverged: the weights are not finite. Lower the learning rate."
            )
        settings = {
            "method": self.method,
            "rows": len(split.train),
            "holdout": holdout,
            "reads_sensitive": self.reads_sensitive,
            **outcome.settings,
            "phases": {name: asdict(schedule) for name, schedule in outcome.schedules.items()},
        }
        held_out = split.held_out
        metrics = (
            None if held_out is None else self._scorer(self.reads_sensitive).evaluate(held_out)
        )
        return Run(
            self.model,
            self.schema,
            outcome.privacy,
            settings,
            metrics,
            monitor.history,
            outcome.noisy_labels,
        )

    def _train(self, split: Split, key: Key, monitor: Monitor) -> Outcome:
        raise NotImplementedError

    def _read(self, data: Data, validation_data: Data | None, holdout: Holdout | None) -> Split:
        def read(source: Data, *also: str) -> Table:
            wanted = columns_for(self.schema, sensitive=self.reads_sensitive, also=also)
            return read_table(source, self.schema, wanted)

        if holdout:
            return holdout.split(read(data, *holdout.columns(self.schema)), self.schema)
        held_out = None if validation_data is None else read(validation_data)
        return Split(read(data), held_out)

    def _build(self, rows: int) -> None:
        seed_keras(self._seed)
        if isinstance(self.model, TwoTowerModel):
            self.model.build_for(rows)
        build(self.model, self.schema)

    def _scorer(self, sensitive: bool) -> Scorer:
        return Scorer(self.model, self.schema, sensitive)
