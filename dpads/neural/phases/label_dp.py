"""The label-DP phase: randomized response, then ordinary training on the public columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import tensorflow as tf

from dpads.data.table import Table
from dpads.models.logits import logits_of
from dpads.neural.batches import Batch
from dpads.neural.calibration import WithLaplaceNoise, calibrate
from dpads.neural.graph_cache import GraphCache
from dpads.neural.phases.base import StepLosses
from dpads.neural.phases.measures import bounded_rate
from dpads.neural.phases.plain import PlainPhase
from dpads.neural.schedule import Schedule
from dpads.privacy.accounting.events import LaplaceSums
from dpads.privacy.label_plans import AnyLabelPlan, LabelPlan
from dpads.privacy.randomness import Key
from dpads.runs.identity import identity_text


class LabelDpPhase(PlainPhase):
    """Trains the truncated model on noisy labels, which are the same for every use of a key.

    Args:
        weights: the rows' weights, if they are public. The table's own are not read.
        laplace: pays for a calibration at the end, on the true labels.
    """

    name = "label-dp"
    reads_sensitive = False

    def __init__(
        self,
        graphs: GraphCache,
        table: Table,
        plan: AnyLabelPlan,
        schedule: Schedule,
        weights: np.ndarray | None = None,
        laplace: LaplaceSums | None = None,
    ) -> None:
        nothing = np.empty((len(table), 0), np.float32)
        public_only = Table(table.public, nothing, table.labels, weights=weights)
        super().__init__(graphs, public_only, schedule)
        self.plan = plan
        self.event = plan.event
        self._laplace = laplace
        self.adds_noise_to_sums = laplace is not None

    def steps(self, key: Key, done: int = 0, state: Sequence[np.ndarray] = ()) -> StepLosses:
        for taken, loss in enumerate(super().steps(key, done, state), done + 1):
            if taken == self.schedule.steps and self._laplace:
                measure = self._measure(self._laplace, key.derive("calibration"))
                calibrate(measure, self._graphs, steepest=1.0)
            yield loss

    def settings(self) -> str:
        return identity_text((self.plan, self.schedule, self._laplace))

    def noisy_labels(self, key: Key) -> np.ndarray:
        return self.plan.randomize(key, self.table.require_labels())

    def _measure(self, event: LaplaceSums, key: Key) -> WithLaplaceNoise:
        schema = self._graphs.schema
        missing = np.broadcast_to(np.float32(0), (len(self.table), schema.row_widths[1]))
        rows = replace(self.table, sensitive=missing)
        is_plain = isinstance(self.plan, LabelPlan) and not self.plan.masked_rate
        most_rows = cast(LabelPlan, self.plan).event.labels // len(schema.labels)
        return WithLaplaceNoise(self._graphs, event, key, rows, most_rows, is_plain)

    def _losses(self, agreement: tf.Tensor, batch: Batch) -> tf.Tensor:
        graphs = self._graphs
        logits = logits_of(graphs.model, graphs.schema, batch.public, None, training=True)
        losses = graphs.objective.noisy_label_losses(logits, batch.labels, agreement)
        return losses if batch.weights is None else losses * batch.weights

    def _agreement(self, table: Table) -> Any:
        return self.plan.agreement(table.require_labels())

    def _rates(self, table: Table, agreement: Any) -> np.ndarray:
        schema = self._graphs.schema
        signal = 2 * agreement - 1
        answers = np.ma.masked_invalid(table.require_labels().reshape(len(table), -1).astype(float))
        means = np.ma.filled(np.ma.average(answers, 0, table.weights), 0.5)
        noise = np.where(signal < 1, 0.5 / signal / len(table) ** 0.5, 0.0)
        overall = bounded_rate((means - 1 + agreement) / signal, noise)
        rates = dict(zip(schema.labels, overall, strict=True))
        given = [next((rates[c] for c in schema.conditions(label)), 1.0) for label in rates]
        return bounded_rate(overall / given, noise)

    def _labelled(self, key: Key) -> Table:
        return replace(self.table, labels=self.noisy_labels(key))
