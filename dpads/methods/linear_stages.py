"""Runs the stages that take noisy sums: the delays, the linear fit, a blend and a refresh."""

import logging
import math
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any

from dpads.linear.by_row import Logits, Start
from dpads.linear.calibration import blend
from dpads.linear.channel import Arrivals, Channel
from dpads.linear.consent import fit_with_consent, is_worth_a_fit, with_users_weights
from dpads.linear.delays import measure_arrivals
from dpads.linear.fit import fit_head
from dpads.linear.forward_blend import forward_blend
from dpads.linear.journal import Journal
from dpads.linear.model import Fitted, Head, LinearModel
from dpads.linear.offset_rule import learn_offset_rule, offsets_share
from dpads.linear.offsets import OffsetRule
from dpads.linear.refresh import refresh
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums
from dpads.methods.learner import Learner
from dpads.methods.plan import (
    BlendStage,
    DelaysStage,
    ForwardBlendStage,
    LinearStage,
    Plan,
    RefreshStage,
    SumsStage,
)
from dpads.methods.rows import TrainingData
from dpads.privacy.randomness import GaussianBudget, Key, NoiselessBudget
from dpads.progress import Bar, progress_bar
from dpads.workers import Workers

log = logging.getLogger(__name__)


@dataclass
class LinearStages:
    """Their results go to the learner, or to `kept`.

    Attributes:
        earlier: the settings of the run that this one starts from.
        kept: what a checkpoint holds for later stages and for the release.
    """

    rows: TrainingData
    plan: Plan
    learner: Learner
    earlier: dict[str, Any]
    kept: MutableMapping[str, Any]
    verbose: bool

    def run(self, stage: SumsStage, key: Key, journal: Journal) -> None:
        """Takes the labels in turn, each with an equal share of mu squared."""
        schema = self.rows.schema
        labels = schema.late_labels if isinstance(stage, DelaysStage) else schema.labels
        mu = stage.mu / math.sqrt(len(labels))
        heads = list(map(schema.labels.index, labels))
        budgets = [GaussianBudget(mu, key.derive(head)) for head in heads]
        sums = [_SumsOfLabel(self, head, journal) for head in heads]
        if isinstance(stage, DelaysStage):
            arrivals = map(asdict, map(self._arrivals, sums, budgets))
            self.kept["arrivals"] = dict(zip((c.name for c in labels), arrivals, strict=True))
        else:
            self.learner.assign(*zip(*map(partial(self._fit, stage), sums, budgets), strict=True))

    def channels(self) -> list[Channel | None]:
        arrivals = self.kept.get("arrivals", {})
        return [Channel.of(label, arrivals, self.rows.as_of) for label in self.rows.schema.labels]

    def settings(self) -> dict[str, Any]:
        """What `release.json` holds of them."""
        found = {name: self.kept[name] for name in ("offsets", "arrivals") if name in self.kept}
        if self.rows.as_of is None:
            return found
        return {"as_of": self.rows.as_of, "arrivals": self.earlier.get("arrivals", {}), **found}

    @cached_property
    def consenting(self) -> TrainingData | None:
        """The rows that the linear fit starts from, without noise."""
        rows = self.rows
        mu = next((s.mu for s in self.plan.stages if isinstance(s, LinearStage)), math.inf)
        if mu == math.inf or rows.consenting is None:
            return None
        if is_worth_a_fit(rows.consenting.units, rows.units, mu):
            return rows.consenting
        log.info("So few consent that the linear fit protects them like the rest.")
        return None

    @property
    def consenting_ids(self) -> int | None:
        """The feature in which consenting users get weights of their own. Towers have none."""
        rows = self.rows
        if not (self.consenting and isinstance(self.learner.model, LinearModel)):
            return None
        column = rows.schema.named(rows.user_column or "")
        is_id = column is not None and column.kind in ("user", "categorical")
        return rows.schema.features.index(column) if is_id else None

    def _arrivals(self, sums: "_SumsOfLabel", budget: GaussianBudget) -> Arrivals:
        earlier = self.earlier.get("arrivals", {}).get(sums.name)
        as_of = self.rows.as_of or 0.0
        return measure_arrivals(sums.of(self.rows, budget), as_of, earlier and Arrivals(**earlier))

    def _fit(self, stage: SumsStage, sums: "_SumsOfLabel", budget: GaussianBudget) -> Fitted:
        rows = self.rows
        learns_offsets = rows.has_users and isinstance(stage, LinearStage | RefreshStage)
        if learns_offsets:
            is_timed = rows.public_times is not None
            of_offsets = budget.take(offsets_share(rows.units, budget.mu, is_timed))
            budget = budget.take(budget.remaining)
        head = self.learner.heads[sums.head] if self.learner.heads else None
        towers = self.learner.tower_logits(sums.head)
        if isinstance(stage, LinearStage):
            with progress_bar(stage.name, None, self.verbose, unit="passes") as bar:
                model = self._fit_linear(stage, replace(sums, bar=bar), budget, head)
        elif isinstance(stage, RefreshStage):
            model = refresh(sums.of(rows, budget, towers), head)
        elif isinstance(stage, ForwardBlendStage) and head and towers:
            model = forward_blend(sums.of(rows, budget, towers, latest=True), head, towers)
        else:
            assert head and towers
            factor = self.learner.earlier_factor(sums.head)
            model = blend(sums.of(rows, budget, towers), head, towers, factor)
        if learns_offsets:
            earlier = self.earlier.get("offsets", {}).get(sums.name)
            after = sums.of(rows, of_offsets, towers).after(model)
            rule = learn_offset_rule(after, earlier and OffsetRule(**earlier))
            self.kept["offsets"] = {**self.kept.get("offsets", {}), sums.name: asdict(rule)}
        return self._with_users_weights(sums, model) if isinstance(stage, LinearStage) else model

    def _fit_linear(
        self, stage: LinearStage, sums: "_SumsOfLabel", budget: GaussianBudget, head: Head | None
    ) -> Fitted:
        """Beside an earlier run's towers, which count as much as they did there."""
        towers = self.learner.tower_logits(sums.head)
        # A forward blend may drop the towers, so the head must not lean on them.
        if towers is None or self.plan.blends_forward:
            return Fitted(self._fit_head(stage, sums, budget, head, None).head)
        factor = self.learner.earlier_factor(sums.head)
        if factor is None or self.plan.sgd is None:  # Plain training makes up for any factor.
            factor = 1.0
        model = self._fit_head(stage, sums, budget, head, lambda table: factor * towers(table))
        # Before a blend, the towers train at their full weight.
        has_blend = isinstance(self.plan.stages[-1], BlendStage)
        return model if has_blend else Fitted(model.head, factor * model.factor)

    def _fit_head(
        self,
        stage: LinearStage,
        sums: "_SumsOfLabel",
        budget: GaussianBudget,
        head: Head | None,
        towers: Logits | None,
    ) -> Fitted:
        rows = self.rows
        is_plain = rows.schema.is_binary and rows.train.weights is None
        labelled = 1 - rows.masked_rate if is_plain else None
        private = sums.of(rows, budget, towers)
        consenting = self.consenting
        if consenting is None:
            return fit_head(private, stage.settings, labelled, head)
        free = sums.of(consenting, GaussianBudget(math.inf, budget.next_key()), towers)
        control = None
        if consenting.has_users:  # As much noise for each user.
            alike = NoiselessBudget(budget.mu * rows.units / consenting.units, budget.next_key())
            control = sums.of(consenting, alike, towers)
        return fit_with_consent(free, private, control, stage.settings, labelled, head)

    def _with_users_weights(self, sums: "_SumsOfLabel", model: Fitted) -> Fitted:
        column, rows = self.consenting_ids, self.consenting
        if column is None or not (rows and rows.has_users):
            return model
        exact = sums.of(rows, GaussianBudget(math.inf, rows.lottery.key))
        rule = learn_offset_rule(exact.after(model), None)
        start = Start(rows.schema, sums.head, model=model)
        channel = self.channels()[sums.head]
        return Fitted(with_users_weights(start, rows.train, channel, rule, column))


@dataclass(frozen=True)
class _SumsOfLabel:
    """Makes the `Sums` of one label, of any rows and on any budget."""

    stages: LinearStages
    head: int
    journal: Journal
    bar: Bar | None = None

    @property
    def name(self) -> str:
        return self.stages.rows.schema.labels[self.head].name

    def of(
        self,
        rows: TrainingData,
        budget: GaussianBudget,
        towers: Logits | None = None,
        latest: bool = False,
    ) -> Any:
        """Trained towers are in this process alone, and so are the sums that need them."""
        stays_here = rows.workers.is_cluster and towers is not None
        shards = rows.shards_on(Workers(rows.workers.scratch)) if stays_here else rows.shards
        if latest:
            timeline: Any = rows.timeline
            shards = shards.weighted(lambda shard: 1.0 * timeline.is_latest(shard))
        kind = UserSums if rows.has_users else Sums
        channel = self.stages.channels()[self.head]
        return kind(shards, budget, rows.schema, self.head, towers, self.journal, self.bar, channel)
