"""What the trained models of all tasks share: a statement that is tied to their weights."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from dpads.data.table import digest_of
from dpads.files import write_json
from dpads.models.stored import StoredModel
from dpads.privacy.statements import lineage
from dpads.privacy.statements.statement import Statement
from dpads.runs import folder
from dpads.runs.provenance import mark_trained
from dpads.runs.seen_ids import SeenIds

log = logging.getLogger(__name__)


class ReleasedModel:
    """A model with its privacy statement and its public settings.

    The statement is for the weights that the model has when this object is made. If they change,
    `save` and `export` warn, and state no guarantee.

    A subclass is a dataclass with the fields `model`, `privacy` and `settings`. One that releases
    no weights has the `model` None.

    Attributes:
        metrics, history, training_metrics: of the `fit` that returned this. They come from raw
            data, so they are saved in `private/`, and are not loaded again.
        private_metrics: the private evaluations that the release holds and its statement covers.
    """

    task: ClassVar[str]
    model: Any
    privacy: Statement
    settings: dict[str, Any]
    metrics: dict[str, Any] | None = None
    history: Sequence[dict[str, Any]] = ()
    private_metrics: tuple[dict[str, Any], ...] = ()
    _data_digests: tuple[str, ...] = ()
    _seen_ids: SeenIds | None = None

    def __post_init__(self) -> None:
        self.training_metrics: dict[str, Any] = {}
        if hasattr(self.model, "weights"):
            mark_trained(self.model)
        self._stated_digest = self._digest()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a new run folder."""
        with folder.new_run_folder(Path(path)) as run:
            self.write(run)

    def write(self, run: Path) -> None:
        """Fills an open run folder. The release comes last, and marks the run as finished."""
        self._write_private(run / "private")
        self.write_release(run)

    def write_release(self, run: Path) -> None:
        """Writes `release/` alone."""
        with folder.new_release(run, self.task, self.settings, self._statement()) as release:
            self._write_extras(release)
            if self.model is not None:
                self._stored().write(release)
            evaluations = self.private_metrics
            if evaluations:
                stored = {"format_version": folder.METRICS_VERSION, "evaluations": evaluations}
                write_json(release / folder.METRICS, stored)

    @classmethod
    def from_release(cls, release: folder.Release, model: Any = None) -> Self:
        """Loads a release of this class's task. `dpads.load` chooses the class."""
        loaded = cls._read(release, model)
        loaded._data_digests = release.data_digests()
        loaded._seen_ids = release.seen_ids()
        loaded.private_metrics = release.private_metrics()
        changed = release.changed_files()
        if changed:
            log.warning(f"{release.path / changed[0]} is not the file that was released.")
            loaded._stated_digest = ""
        return loaded

    @classmethod
    def _read(cls, release: folder.Release, model: Any) -> Self:
        from dpads.models import storage

        fields: Any = storage.load_model(release.model, model), release.privacy, release.settings
        return cls(*fields)

    def _stored(self) -> StoredModel:
        from dpads.models import storage

        return storage.stored_form(self.model)

    def _write_extras(self, release: Path) -> None:
        """Adds the task's own files to a release."""

    def _write_private(self, private: Path) -> None:
        figures = {"metrics": self.metrics, "history": self.history, "data": self._data_digests}
        write_json(private / folder.FIGURES, figures | self.training_metrics)
        if self._seen_ids:
            self._seen_ids.write(private)

    def _export(
        self,
        path: str | PathLike[str],
        format: str,
        function: Any,
        others: Mapping[str, Any] | None = None,
        names: Mapping[str, Mapping[str, str]] | None = None,
    ) -> None:
        """Writes a concrete function as the default signature, and the `others` by their names."""
        from dpads.serving.writing import DEFAULT, write_export

        signatures = {DEFAULT: function, **(others or {})}
        write_export(Path(path), format, signatures, self._statement(), names)

    def _digest(self) -> str:
        """A digest of all that a release holds and that could be fitted on data."""
        return digest_of(self.model.get_weights())

    def _statement(self) -> Statement:
        """What may be written beside the model as it is now."""
        if self._stated_digest == self._digest():
            return self.privacy
        log.warning(
            "The weights have changed since their statement was made, so they are written without "
            "a guarantee. Save a run before its model is used again."
        )
        return lineage.after(Statement.not_private(), self.privacy, "", None)
