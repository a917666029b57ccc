"""A trained ad model with its schema and its privacy statement."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from dpads.cluster import ClusterSource, open_workers
from dpads.data.ads.schema_difference import schema_difference
from dpads.data.formats.block import Block
from dpads.data.formats.tf_dataset import read_dataset
from dpads.data.late import Moment, rows_to_score, seconds_of
from dpads.data.randomized import schema_to_score
from dpads.data.schema import Schema
from dpads.data.storage.sources import Data, find_sources, has_store
from dpads.data.table import Table
from dpads.errors import InputError, naming_damage, require_choice
from dpads.files import write_json
from dpads.linear.model import USUAL_CROSSES, LinearModel, read_heads, stored_heads
from dpads.metrics import metrics_of
from dpads.models import linear_parts, model_name, model_title
from dpads.models.stored import LINEAR_CLASS, WEIGHTS_FILE, StoredModel
from dpads.privacy.statements.statement import Statement
from dpads.runs import folder, migrations
from dpads.runs.logit_parts import LogitParts
from dpads.runs.offset_table import offset_table
from dpads.runs.personal import Past, columns_with, offset_names, user_column_of
from dpads.runs.predictions import require_other_names
from dpads.runs.provenance import is_trained, seed_keras
from dpads.runs.released.base import ReleasedModel
from dpads.runs.scorer import Scorer
from dpads.runs.scoring import Scored, scored_blocks
from dpads.runs.tables import flattened

TASK = "ads"
_HEADLINE = ("auc", "log_loss", "r2", "poisson_deviance", "calibration")


@dataclass(repr=False)
class Run(ReleasedModel):
    """A trained ad model with its guarantee. A trainer's `fit` and `dpads.load` return one.

    `model` is a `LinearModel` or a Keras model. With `schema`, `settings` and `privacy` it makes up
    the release. `metrics`, `history` and `noisy_labels` stay in `private/`, and are not loaded.
    Nor is `rows_used`, the number of rows that training learned from.
    """

    task = TASK
    model: Any
    schema: Schema
    privacy: Statement
    settings: dict[str, Any]
    metrics: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    noisy_labels: np.ndarray | None = field(default=None, repr=False)
    rows_used: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = {**self.settings, "model": model_name(type(self.model).__name__)}
        self._scorers: dict[tuple[Any, bool], Scorer] = {}

    def __repr__(self) -> str:
        return "\n".join(f"{title}: {text}" for title, text in self._summary())

    def _repr_html_(self) -> str:
        cells = (
            f"<th>{escape(title)}</th><td>{escape(text)}</td>" for title, text in self._summary()
        )
        return f"<table>{''.join(f'<tr>{each}</tr>' for each in cells)}</table>"

    @property
    def title(self) -> str:
        """What the model is, in words."""
        return model_title(self.settings["model"], bool(linear_parts(self.model)))

    def predict(
        self,
        data: Data,
        public_only: bool = False,
        *,
        history: Data | None = None,
        history_negative_rate: float | None = None,
        cluster: ClusterSource = None,
        explain: bool = False,
    ) -> Any:
        """For each row, in order, the expected labels.

        Args:
            public_only: read no sensitive column.
            history: labelled earlier rows. Each user's own give that user a personal offset.
            history_negative_rate: the share of negatives that `history` kept; by default the run's.
            cluster: a `distributed.Client`, a scheduler's address, or a number of local workers.
            explain: add a column for each term's part of the logit.

        Returns:
            For one binary label and without `explain`, an array of probabilities. Otherwise a
            DataFrame with a column for each label.
        """
        past = self._past(history, public_only, history_negative_rate)
        blocks = self._predicted(data, (), public_only, past, cluster, explain)
        frame = pd.concat([frame for _, frame in blocks], ignore_index=True)
        is_array = self.schema.is_binary and not explain
        return frame["probability"].to_numpy(copy=True) if is_array else frame

    def evaluate(
        self,
        data: Data,
        public_only: bool = False,
        *,
        history: Data | None = None,
        history_negative_rate: float | None = None,
        cluster: ClusterSource = None,
        as_of: Moment | None = None,
        true_labels: bool = False,
    ) -> dict[str, Any]:
        """The metrics, by label unless there is one binary label. They are not private.

        `dpads.evaluate` explains the arguments.
        """
        until = seconds_of(as_of, self.schema)
        past = self._past(history, public_only, history_negative_rate)
        blocks = self._score(data, public_only, past, cluster, label=True)
        if not self.schema.inexact_labels:
            return metrics_of(self.schema, (block[:2] for block in blocks))
        tables, scores, _ = zip(*blocks, strict=True)
        rows = Table.concatenate(tables)
        kept = rows_to_score(rows, self.schema, until)
        schema = schema_to_score(rows, self.schema, true_labels)
        return metrics_of(schema, [(rows.take(kept), np.concatenate(scores)[kept])])

    def predict_blocks(
        self,
        data: Data,
        keep: Sequence[str] = (),
        public_only: bool = False,
        *,
        history: Data | None = None,
        history_negative_rate: float | None = None,
        cluster: ClusterSource = None,
        explain: bool = False,
    ) -> Iterator[tuple[Block, pd.DataFrame]]:
        """Streams blocks of raw rows, with the columns in `keep`, beside their predictions."""
        require_other_names(keep, self.schema.output_names)
        past = self._past(history, public_only, history_negative_rate)
        if keep:
            find_sources(data, warn=False)  # Refuses a store, which has no raw columns.
        yield from self._predicted(data, keep, public_only, past, cluster, explain)

    def _predicted(
        self,
        data: Data,
        keep: Sequence[str],
        public_only: bool,
        past: Past | None,
        cluster: ClusterSource,
        explain: bool,
    ) -> Iterator[tuple[Block, pd.DataFrame]]:
        offsets = past.offsets if past else None
        parts = LogitParts(self._scorer(public_only), offsets) if explain else None

        def more(rows: Table, block: Block | None) -> tuple[dict[str, pa.Array], Any]:
            kept = {name: block.columns[name] for name in keep} if block else {}
            return kept, parts and parts.of(rows)

        for block in self._score(data, public_only, past, cluster, more=more, also=keep):
            kept, explained = block.more
            frame = pd.DataFrame(block.predictions, columns=self.schema.output_names)
            if explain:
                require_other_names(keep, explained.columns)
                frame = pd.concat([frame, explained], axis=1)
            yield Block(kept, len(block.rows), str), frame

    def personalize(
        self,
        history: Data,
        public_only: bool = False,
        *,
        history_negative_rate: float | None = None,
    ) -> pd.DataFrame:
        """A row for each user of `history`: the id, and the offset that `predict` would add.

        An offset holds its user's labels without noise. Keep the table as secret as the log.
        """
        return self._offset_table(history, public_only, history_negative_rate).to_pandas()

    def _offset_table(
        self, history: Data, public_only: bool, negative_rate: float | None
    ) -> pa.Table:
        history = find_sources(read_dataset(history, self.schema)[0], stores=True)
        if has_store(history):
            raise InputError(
                "A prepared store holds only fingerprints of the users' ids, so it cannot name "
                "them. Give the raw files here; predict and evaluate take a store as history."
            )
        past = Past.read(history, self._scorer(public_only), self.settings, negative_rate)
        return offset_table(past, history)

    def _past(
        self, history: Data | None, public_only: bool, negative_rate: float | None
    ) -> Past | None:
        if history is None:
            if negative_rate is not None:
                raise InputError("A history's negative rate applies only with a history.")
            return None
        history = read_dataset(history, self.schema)[0]
        return Past.read(history, self._scorer(public_only), self.settings, negative_rate)

    def _summary(self) -> list[tuple[str, str]]:
        how = self.settings.get("method", "federated training")
        rows = f" on {self.settings['rows']:,} rows" if "rows" in self.settings else ""
        labels = ", ".join(label.name for label in self.schema.labels)
        figures = flattened(self.metrics or {}, " ").items()
        shown = [f"{k} {v:.4g}" for k, v in figures if k.endswith(_HEADLINE) and v is not None]
        return [
            ("Run", f"{type(self.model).__name__} for {labels}, by {how}{rows}"),
            ("Privacy", self.privacy.headline),
            *([("Metrics (not private)", ", ".join(shown))] if shown else []),
        ]

    def _score(
        self,
        data: Data,
        public_only: bool,
        past: Past | None,
        cluster: ClusterSource,
        label: bool = False,
        **more: Any,
    ) -> Iterator[Scored]:
        scorer = self._scorer(public_only)
        wanted = columns_with(past, scorer, label)
        data = read_dataset(data, self.schema)[0]
        with open_workers(cluster) as workers:
            yield from scored_blocks(data, scorer, wanted, past, workers, **more)

    def _write_private(self, private: Path) -> None:
        super()._write_private(private)
        if self.noisy_labels is not None:
            kind = np.uint8 if self.schema.is_binary else np.float32
            np.save(private / "noisy_labels.npy", self.noisy_labels.astype(kind))

    def _write_extras(self, release: Path) -> None:
        write_json(release / "schema.json", self.schema.to_dict())

    def export(
        self,
        path: str | PathLike[str],
        format: str = "saved-model",
        public_only: bool = False,
        *,
        with_offset: bool = False,
    ) -> None:
        """Writes a model that runs without dpads.

        A "saved-model" takes raw columns or `tf.Example` records. "onnx" and "tflite" take the two
        inputs that `Schema.encode` gives.

        Args:
            with_offset: take personal offsets too. A SavedModel of a log with users always does,
                in signatures of their own. The others then need them as a third input.
        """
        require_choice("format", format, ("saved-model", "onnx", "tflite"))
        scorer = self._scorer(public_only)
        privacy = self._statement()
        if format == "onnx":
            from dpads.onnx.ads import export_onnx

            export_onnx(Path(path), self.model, self.schema, scorer.sensitive, privacy, with_offset)
            return
        from dpads.serving.ads import export_ads

        user = user_column_of(self.schema, self.settings)
        takes_offsets = with_offset or (user and format == "saved-model")
        offsets = offset_names(self.schema, user or "") if takes_offsets else []
        score = scorer.for_export(is_lite=format == "tflite")
        export_ads(Path(path), format, score, self.schema, scorer.sensitive, privacy, offsets)

    @classmethod
    def _read(cls, release: folder.Release, model: Any) -> Self:
        schema = release.schema()
        is_linear = release.model.class_name == LINEAR_CLASS
        if isinstance(model, LinearModel) and not is_linear:
            raise InputError(f"{release.path} holds a Keras model, not a linear one.")
        if is_linear and (model is None or isinstance(model, LinearModel)):
            model = model or linear_model_of(release)
            load_heads(model, release)
        else:
            from dpads.models import storage

            if is_linear:
                require_new_towers(release, model)
                schema = storage.schema_for(model, schema)
            model = storage.load_model(release.model, model, schema)
        return cls(model, schema, release.privacy, release.settings)

    def _stored(self) -> StoredModel:
        if not isinstance(self.model, LinearModel):
            return super()._stored()
        architecture = {"class_name": LINEAR_CLASS, "config": {"crosses": self.model.crosses}}
        return StoredModel(architecture, (), stored_heads(self.model.heads))

    def _digest(self) -> str:
        if isinstance(self.model, LinearModel):
            return self._stored().digest()
        from dpads.models import storage

        return StoredModel(None, *storage.arrays_of(self.model)).digest()

    def _scorer(self, public_only: bool) -> Scorer:
        if public_only and not self.schema.public:
            raise InputError("This model has no public columns to predict from.")
        sensitive = not public_only and self.settings.get("reads_sensitive", True)
        if (key := (self.model, sensitive)) not in self._scorers:
            by_range = self.settings.get("probability_by_range", True)
            self._scorers[key] = Scorer(self.model, self.schema, sensitive, by_range)
        return self._scorers[key]


def require_same_schema(release: folder.Release, schema: Schema) -> None:
    difference = schema_difference(release.schema(), schema)
    if difference:
        raise InputError(f"{release.path} was trained with another schema: {difference}.")


def require_new_towers(release: folder.Release, model: Any) -> None:
    """A linear part replaces no tower, so its guarantee would cover whatever those hold."""
    if model.built and is_trained(model, apart_from=linear_parts(model)):
        raise InputError(
            f"{release.path} gives only a linear part, and this model's towers have been trained "
            "before, at a cost that its statement leaves out. Pass a new model."
        )


def towers_for(release: folder.Release, model: Any = None) -> Any:
    """The `model` for `load`, where devices train on: a linear model gets new towers beside it."""
    if release.task != TASK or release.model.class_name != LINEAR_CLASS:
        return model
    from dpads.models import storage
    from dpads.models.ads import TwoTowerMLP, TwoTowerModel

    if model is None and release.version == 1:
        towers = migrations.unused_towers(StoredModel.read(release.path))
        return storage.load_model(towers, schema=release.schema())
    model = model or TwoTowerMLP(release.schema())
    if isinstance(model, TwoTowerModel):
        seed_keras(0)  # First weights need no secrecy, and a resume must find the same.
        model.build_for(release.settings.get("rows", 1))  # A federated run states no rows.
    return model


def linear_model_of(release: folder.Release) -> LinearModel:
    """An untrained model with the settings of the release's linear one."""
    crosses = release.model.settings.get("crosses")
    return LinearModel(release.schema(), USUAL_CROSSES if crosses is None else crosses)


def load_heads(model: LinearModel, release: folder.Release) -> None:
    with naming_damage(release.path / WEIGHTS_FILE):
        heads = read_heads(release.model.named, model.schema)
    if not heads:
        raise InputError(f"{release.path} holds no linear model, and no linear part.")
    model.assign_heads(heads)
