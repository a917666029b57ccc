"""The phases around the wide part: fitting it, and weighing the towers against it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any

import numpy as np

from dpads.data.table import Table
from dpads.models.inputs import log_exposures
from dpads.models.wide.tables import columns_of, slots_of
from dpads.privacy.accounting.events import Event
from dpads.privacy.randomness import Key
from dpads.privacy.statistics import GaussianBudget
from dpads.runs.identity import identity_text
from dpads.runs.scorer import BATCH_ROWS
from dpads.training.data import TrainingData
from dpads.training.graph_cache import GraphCache
from dpads.training.phases.base import Phase, StepLosses
from dpads.training.wide import calibration
from dpads.training.wide.fit import WideFit
from dpads.training.wide.rows import Residuals, Rows
from dpads.training.wide.settings import WideSettings

# Part of a seeded key. Raise it when the releases change, so that one seed never adds the same
# noise to other sums.
_ALGORITHM = 1


@dataclass(frozen=True)
class OneStep:
    """The schedule of a phase that the training loop sees as one step, and so as one epoch.

    Attributes:
        rows: that it reads.
    """

    rows: int
    settings: WideSettings | None = None

    steps = steps_per_epoch = epochs = 1


@dataclass
class _FullBatchPhase(Phase):
    """Releases sums over the rows that are together `mu`-GDP. Infinity adds no noise.

    The labels are fitted in turn, each with an equal share of mu squared.
    """

    graphs: GraphCache
    data: TrainingData
    mu: float
    wide: WideSettings = field(default_factory=WideSettings)
    event: Event | None = None

    def __post_init__(self) -> None:
        self.table, self._model = self.data.train, self.graphs.model
        self._chosen, self._units = chosen_rows(
            self.data, len(columns_of(self.graphs.schema)), self.wide
        )

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> StepLosses:
        table = self.table.take(self._chosen)
        heads = len(self.graphs.schema.labels)
        for head, rows in enumerate(self._rows(table)):
            own_key = key.derive("label", head) if head else key
            self._fit(head, table, rows, GaussianBudget(self.mu / math.sqrt(heads), own_key))
        self._share_weights()
        yield self._mean_loss(table)

    def settings(self) -> str:
        users = self.data.users and self.data.users.digest()
        return identity_text((_ALGORITHM, self.mu, self.schedule, self.data.masked_rate, users))

    def state(self) -> list[np.ndarray]:
        return []

    def _fit(self, head: int, table: Table, rows: Rows, budget: GaussianBudget) -> None:
        raise NotImplementedError

    def _rows(self, table: Table) -> Iterator[Rows]:
        """For each label."""
        schema, labels = self.graphs.schema, table.require_labels()
        rows = Rows(slots_of(table, schema), labels, self.data.masked_rate, self._units)
        if schema.is_binary and table.weights is None:
            yield rows
            return
        shares, counted = self.graphs.objective.targets(labels, table.weights)
        offsets = log_exposures(schema, table.public, table.sensitive)
        by_label = (np.asarray(each, float).T for each in (shares, counted, offsets))
        for label, own, weights, logs in zip(schema.labels, *by_label, strict=True):
            yield replace(
                rows, labels=own, weights=weights, offsets=logs if label.exposure else None
            )

    def _logits(self, table: Table) -> np.ndarray:
        """The model's, as [rows, labels]. Silenced towers are not run."""
        graphs = self.graphs
        if any(float(part.tower_factor) for part in self._model.wide_parts):
            parts = [
                graphs.logits(rows.public, rows.sensitive) for rows in table.blocks(BATCH_ROWS)
            ]
            logits = np.concatenate(parts).reshape(len(table), -1)
        else:
            offsets = log_exposures(graphs.schema, table.public, table.sensitive)
            logits = graphs.wide_logits(table) + offsets.numpy()
        return np.nan_to_num(logits)

    def _mean_loss(self, table: Table) -> float:
        """Of the first rows, which is enough for a history."""
        first = table.take(np.flatnonzero(table.is_labelled(slice(BATCH_ROWS))))
        if not len(first):
            return math.nan
        logits = self._logits(first).reshape(first.require_labels().shape)
        return float(np.mean(self.graphs.objective.losses(logits, first.labels, first.weights)))

    def _share_weights(self) -> None:
        """Workers on other processors may round differently, and so choose other crosses."""
        if not self.graphs.workers.alone:
            np.savez(file := BytesIO(), *self._model.get_weights())
            with np.load(BytesIO(self.graphs.workers.from_chief(file.getvalue()))) as arrays:
                self._model.set_weights(list(arrays.values()))


@dataclass
class WidePhase(_FullBatchPhase):
    """Fits the wide part; see `dpads.training.wide`.

    Attributes:
        towers_follow: a later phase trains the towers. If none does, untrained ones are silenced.
    """

    calibrates: bool = True
    towers_follow: bool = False

    name = "wide"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.schedule: Any = OneStep(self._chosen.size, self.wide)

    def settings(self) -> str:
        return super().settings() + repr((self.calibrates, self.towers_follow))

    def _fit(self, head: int, table: Table, rows: Rows, budget: GaussianBudget) -> None:
        part, start, logits = self._model.wide_parts[head], None, None
        if not self.starts_untrained:
            start, logits = part.read(), self._logits(table)[:, head].astype(float)
        fit = WideFit(columns_of(self.graphs.schema), rows, budget, self.wide, start, logits)
        tables, slope = fit.run(self.calibrates)
        part.assign(tables)
        if not self.starts_untrained:
            part.tower_factor.assign(part.tower_factor * slope)
        elif not self.towers_follow:
            part.tower_factor.assign(0.0)


@dataclass
class BlendPhase(_FullBatchPhase):
    """Scales the towers' logit by how much it adds to the wide part's, and corrects the mean.

    Attributes:
        earlier_factors: the towers' in the run that this one starts from, for each label.
    """

    earlier_factors: Sequence[float] = ()

    name = "blend"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.schedule: Any = OneStep(self._chosen.size)

    def _fit(self, head: int, table: Table, rows: Rows, budget: GaussianBudget) -> None:
        part = self._model.wide_parts[head]
        tables = part.read()
        base, wide = tables.intercept, tables.logits(table, self.graphs.schema)
        wide += 0 if rows.offsets is None else rows.offsets
        towers = self._logits(table)[:, head] - wide
        earlier = self.earlier_factors[head] if self.earlier_factors else 0.0
        expected = replace(calibration.TOWERS, mean=earlier or calibration.TOWERS.mean)
        shift, factor = calibration.calibrate(
            Residuals.around(rows, base, bounded=True), budget, base, towers, expected, wide - base
        )
        part.tower_factor.assign(part.tower_factor * factor)
        part.intercept.assign_add(shift)


def chosen_rows(
    data: TrainingData, features: int, settings: WideSettings
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows of evenly spaced units, as many as fit in memory; and at user level, their users."""
    share = min(settings.most_values / (len(data.train) * features), 1)
    units = np.linspace(0, data.units - 1, math.ceil(data.units * share)).round().astype(np.int64)
    return data.users.rows_of(units) if data.users else (units, None)
