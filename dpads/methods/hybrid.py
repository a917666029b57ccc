"""The paper's methods: Hybrid, and its two ends, randomized response and DP-SGD.

Chua et al., 2024, "Training differentially private ad prediction models with semi-sensitive
features". Hybrid spends `split` times epsilon on randomized labels, which train the public tower,
and the rest on DP-SGD of the whole model.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dpads.data.schema import Schema
from dpads.errors import (
    InputError,
    require_between,
    require_choice,
    require_positive,
)
from dpads.methods.plan import (
    DelaysStage,
    LabelStage,
    PlainStage,
    Plan,
    PublicFacts,
    SgdStage,
    TowerFacts,
    rounded_mu,
)
from dpads.methods.trainer import Trainer, optimization_of
from dpads.neural import ENGINES
from dpads.neural.schedule import (
    CALIBRATED_PACE,
    DRIFT_BESIDE_A_LINEAR_PART,
    MEASURING_SHARE,
    USUAL_PACE,
    Optimization,
    Schedule,
    default_clip_norm,
)
from dpads.neural.user_weights import UserWeights
from dpads.privacy.accounting.events import GaussianSums, LaplaceSums, RandomizedResponse
from dpads.privacy.label_plans import GridLabelPlan, LabelPlan, OutsideLabelPlan
from dpads.privacy.plans import SgdPlan

log = logging.getLogger(__name__)

LABEL_SHARE = 0.25  # Near the best split the AUC is flat, and a quarter helps or costs little.
_NEARLY_CLEAN = 3.0  # The epsilon at which randomized response keeps 95% of the labels.
# The clean rows that the noisy labels must be worth, without a preconditioner and with one.
_LEAST_WORTH = {False: 50_000, True: 200_000}
_LAPLACE_ROWS = 8000  # With this over the rows as its epsilon, a rate is measured to about 0.03%.
_MOST_LAPLACE_SHARE = 0.15


@dataclass(frozen=True)
class TwoPhases:
    """The settings of the label phase and of DP-SGD. `Hybrid` explains them.

    Attributes:
        split: None to choose it from public facts.
        preconditioned: as in `HybridPlus`.
    """

    split: Any = None
    freeze: bool = False
    clip_norm: float | None = None
    engine: str = "fast"
    calibrate: bool | None = None
    labels: Optimization = field(default_factory=Optimization)
    sgd: Optimization = field(default_factory=Optimization)
    preconditioned: bool = False

    def __post_init__(self) -> None:
        if self.split == "auto":
            object.__setattr__(self, "split", None)
        if self.split is not None:
            require_between("split", self.split, 0, 1)
        if self.clip_norm is not None:
            require_positive("clip_norm", self.clip_norm)
        require_choice("engine", self.engine, ENGINES)
        if self.freeze and self.split in (0, 1):
            raise InputError(
                "Freezing the public tower needs both phases: one trains it, one keeps it."
            )
        is_usual = {self.sgd.optimizer, self.labels.optimizer} == {"sgd"} and self.engine == "fast"
        if self.preconditioned and not is_usual:
            raise InputError("The preconditioner needs SGD and the fast engine. Use plain Hybrid.")

    @property
    def wants_labels(self) -> bool:
        return self.freeze or self.labels.is_set

    @property
    def wants_sgd(self) -> bool:
        return self.freeze or self.sgd.is_set or self.clip_norm is not None

    def require_public_columns(self, schema: Schema) -> None:
        if (self.split or self.freeze) and not schema.public:
            raise InputError(
                "Label DP trains on public columns, and the schema has none. Use DP-SGD."
            )

    def plan(self, facts: PublicFacts, epsilon: float, delta: float, is_share: bool) -> Plan:
        split = self.split
        reasons = {}
        if split is None:
            split, reasons["split_reason"] = self.choose_split(facts, epsilon, is_share)
        choices = {"epsilon": epsilon, "split": float(split), **reasons}
        of_labels = split * epsilon
        calibrate = self.calibrate
        if calibrate is None:
            calibrate = _towers(facts).has_bias
        elif calibrate and not _towers(facts).has_bias:
            raise InputError("Correcting predictions needs a model whose logit ends in a bias.")
        if of_labels and any(label.randomized for label in facts.schema.labels):
            raise InputError(
                "Labels that are randomized already are not randomized again. With --method rr, "
                "all must be, and --epsilon cannot be below theirs. Otherwise leave out --method "
                "and the label phase's options."
            )
        stages: list[LabelStage | SgdStage | PlainStage | DelaysStage] = []
        if of_labels == epsilon:
            stages.append(self._labels_alone(facts, epsilon, calibrate))
        elif of_labels > 0:
            if _beyond_label_dp(facts):
                log.warning(
                    f"The label phase does not use {_beyond_label_dp(facts)}. DP-SGD then does."
                )
            stages.append(self._label_stage(facts, of_labels))
        if of_labels < epsilon:
            rest = epsilon - of_labels
            delays, _ = DelaysStage.before(facts, GaussianSums.calibrated(rest, delta).mu)
            mu = rounded_mu(sum(each.mu for each in delays))
            stage = self.sgd_stage(facts, rest, delta, calibrate, mu)
            stages = [*delays, *stages, *self._consenting_stage(facts), stage]
            choices |= sgd_choices(stage)
        return Plan(tuple(stages), delta, {**choices, "calibrate": calibrate})

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        scale = _towers(facts).gradient_scale
        return Plan((PlainStage(self.sgd.plain_schedule(facts.rows, scale, False)),))

    def plan_of_outside_labels(self, facts: PublicFacts) -> Plan | None:
        """The label phase alone, on labels that are randomized already."""
        outside = facts.outside_noise(facts.label_rows[1])
        if outside is None:
            return None
        plan = OutsideLabelPlan(outside, tuple(label.flip_chance for label in facts.schema.labels))
        return Plan((LabelStage(plan, self._label_schedule(facts)),), outside=outside)

    def _consenting_stage(self, facts: PublicFacts) -> list[PlainStage]:
        """An earlier run's towers would forget what the other rows taught them."""
        if facts.is_warm or not facts.consenting_rows:
            return []
        scale = _towers(facts).gradient_scale
        schedule = Optimization().plain_schedule(facts.consenting_rows, scale, True)
        return [PlainStage(schedule, consenting=True)]

    def choose_split(self, facts: PublicFacts, epsilon: float, is_share: bool) -> tuple[float, str]:
        """The labels' share of epsilon, and the reason for it.

        Args:
            is_share: the run gets a share of a total, in which randomized response costs far more.
        """
        schema = facts.schema
        rows, most_rows = facts.label_rows
        each = epsilon / (most_rows * len(schema.labels))
        needs_sgd = _beyond_label_dp(facts)
        if not schema.public:
            return 0.0, "no column is public, so DP-SGD gets the whole budget"
        if schema.inexact_labels and not self.wants_labels:
            return 0.0, "DP-SGD makes the best use of labels that are late or randomized already"
        if needs_sgd and not self.wants_labels:
            return 0.0, f"only DP-SGD can use {needs_sgd}"
        if is_share and not self.wants_labels:
            return (
                0.0,
                "Gaussian noise composes better with the other runs than randomized response",
            )
        is_enough = each >= _NEARLY_CLEAN and rows == facts.rows
        if is_enough and not (schema.sensitive or self.wants_sgd or needs_sgd):
            return (
                1.0,
                "only the label is sensitive, and randomized response keeps nearly all labels",
            )
        if self.wants_labels:
            return LABEL_SHARE, "the label phase was asked for"
        if facts.is_warm:
            return 0.0, "the label phase would undo what the earlier run's sensitive tower learned"
        public = len(schema.public) / len(schema.features)
        worth = rows * math.tanh(LABEL_SHARE * each / 2) ** 2 * public
        measure = f"a quarter of the budget buys noisy labels worth about {worth:,.0f} clean rows"
        if worth < _LEAST_WORTH[self.preconditioned]:
            return 0.0, f"{measure}, and DP-SGD does more with it"
        return LABEL_SHARE, f"{measure}, which give DP-SGD a good start"

    def sgd_stage(
        self,
        facts: PublicFacts,
        epsilon: float,
        delta: float,
        calibrate: bool,
        mu: float = 0.0,
        has_linear: bool = False,
    ) -> SgdStage:
        """DP-SGD that spends `epsilon` together with Gaussian sums of the parameter `mu`."""
        units = facts.units
        weights = None
        if facts.user_sizes is not None:
            weights = UserWeights.of(facts.user_sizes, self.sgd.noisy_batch_size(units))
        typical = weights.typical if weights else facts.rows / units
        scale = _towers(facts).gradient_scale * math.sqrt(typical)  # Of a user's sum.
        # A user's gradient, and that of an own loss, have scales for which no bolder pace is known.
        is_known = facts.most_rows == 1 and not _towers(facts).has_own_loss
        is_bold = is_known and self.calibrate is not False
        # The worst of several labels, or of a count, is so far out that it would leave no signal.
        is_unbiased = is_bold and facts.schema.is_binary
        share = MEASURING_SHARE(units)
        of_calibration = share if calibrate else 0.0
        plan = partial(
            SgdPlan.calibrated,
            epsilon=epsilon,
            delta=delta,
            gaussian_mu=mu,
            rows=units,
            clip_norm=self.clip_norm or default_clip_norm(units, scale, calibrate or is_bold),
            counting=share if self.preconditioned else of_calibration / 4,
            # While the mean is far off, heavy users are clipped. A first shift comes near it.
            calibrating=of_calibration / 3 if facts.most_rows > 1 else 0.0,
            sloping=of_calibration,
        )

        def noise(batch_size: int, steps: int) -> tuple[float, float]:
            draft = plan(batch_size, steps)
            return draft.mean_noise, draft.clip_norm

        each = weights.typical if weights else 1.0
        pace = CALIBRATED_PACE if is_bold else USUAL_PACE
        if has_linear:
            pace = replace(pace, share=DRIFT_BESIDE_A_LINEAR_PART)
        schedule = self.sgd.noisy_schedule(units, scale, noise, self.preconditioned, each, pace)
        schedule = replace(schedule, user_weights=weights, clips_for_any_label=is_unbiased)
        return SgdStage(
            plan(schedule.batch_size, schedule.steps), schedule, self.engine, self.freeze
        )

    def _labels_alone(self, facts: PublicFacts, epsilon: float, calibrate: bool) -> LabelStage:
        """Noisy labels tell little of a rare label's rate, so the true ones get a small share."""
        unused = _beyond_label_dp(facts)
        if unused:
            raise InputError(f"Randomized response cannot use {unused}. Use DP-SGD.")
        if not calibrate:
            return self._label_stage(facts, epsilon)
        rows, most_rows = facts.label_rows
        wanted = _LAPLACE_ROWS * most_rows * len(facts.schema.labels) / rows
        of_labels = epsilon - min(wanted, _MOST_LAPLACE_SHARE * epsilon)
        # This difference is exact, so the two epsilons add up to the very same number.
        return replace(
            self._label_stage(facts, of_labels), laplace=LaplaceSums(epsilon - of_labels)
        )

    def _label_stage(self, facts: PublicFacts, epsilon: float) -> LabelStage:
        most_rows = facts.label_rows[1]
        plan: LabelPlan | GridLabelPlan
        if facts.schema.is_binary:
            plan = LabelPlan(RandomizedResponse(epsilon, most_rows), facts.masked_rate)
        else:
            bounds = [label.bound for label in facts.schema.labels]
            are_whole = [label.type != "value" for label in facts.schema.labels]
            plan = GridLabelPlan.of(epsilon, most_rows, bounds, are_whole)
        return LabelStage(plan, self._label_schedule(facts))

    def _label_schedule(self, facts: PublicFacts) -> Schedule:
        scale = _towers(facts).gradient_scale
        schedule = self.labels.plain_schedule(facts.label_rows[0], scale, self.preconditioned)
        return replace(schedule, starts_at_rate=True)


def sgd_choices(stage: SgdStage) -> dict[str, Any]:
    return {"freeze": stage.freezes, "clip_norm": stage.plan.clip_norm, "engine": stage.engine}


def _towers(facts: PublicFacts) -> TowerFacts:
    if facts.towers is None:
        raise InputError("The label phase and DP-SGD train towers, and a linear model has none.")
    return facts.towers


def _beyond_label_dp(facts: PublicFacts) -> str:
    """What this run has that the label phase cannot use, if anything."""
    if facts.has_private_weights:
        return "weights that are not public"
    return "a compiled loss" if facts.towers and facts.towers.has_own_loss else ""


class _PaperMethod(Trainer):
    """Trains the towers alone, as the paper does."""

    def __init__(
        self,
        model: Any,
        epsilon: float | None,
        delta: float | None,
        schema: Schema | None,
        seed: int | None,
        phases: TwoPhases,
    ) -> None:
        super().__init__(
            model,
            schema,
            seed,
            epsilon,
            delta,
            wants_towers=True,
            reads_sensitive=phases.split != 1,
        )
        phases.require_public_columns(self.schema)
        self.phases = phases

    def plan_at(self, facts: PublicFacts, epsilon: float, delta: float, is_share: bool) -> Plan:
        return self.phases.plan(facts, epsilon, delta, is_share)

    def plan_for_randomized(self, facts: PublicFacts) -> Plan | None:
        if self.reads_sensitive:
            return super().plan_for_randomized(facts)
        plan = self.phases.plan_of_outside_labels(facts)
        return plan if plan and plan.ledger.epsilon <= (self.epsilon or math.inf) else None

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        return self.phases.plan_without_noise(facts)


class Hybrid(_PaperMethod):
    """The paper's method: trains on randomized labels and public columns, and then by DP-SGD.

    The result is (epsilon, delta)-DP for logs that differ in one row's label and sensitive columns.

    Args:
        model: `TwoTowerMLP`, `FactorizationMachine`, or your own Keras model from columns to a
            logit or a sigmoid, which then needs `schema`.
        epsilon: may be left out if `fit` gets a budget that plans its runs.
        delta: by default the budget's, or the largest power of ten below 1 / rows.
        split: the first phase's share of epsilon, or "auto" to choose it from public facts.
        freeze: keep the layer named "public_tower" fixed during DP-SGD.
        clip_norm: by default it follows the size of the model's gradients on made-up rows.
        engine: "fast", or "tf-privacy", which forms each row's gradient for the whole model.
        calibrate: clip without bias, and spend a little of the budget on the logits' slope and
            shift. With False, gradients are clipped as in the paper, and nothing is corrected.
        label_phase: the `Optimization` of the first phase.
        seed: makes the run repeatable. The guarantee then rests on the seed staying secret.
        **optimization: the fields of `Optimization` for DP-SGD, such as `epochs`.
    """

    method = "hybrid"

    def __init__(
        self,
        model: Any,
        epsilon: float | None = None,
        delta: float | None = None,
        *,
        split: float | str | None = "auto",
        freeze: bool = False,
        clip_norm: float | None = None,
        engine: str = "fast",
        calibrate: bool | None = None,
        label_phase: Optimization | None = None,
        schema: Schema | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        sgd = optimization_of(self, optimization)
        labels = label_phase or Optimization(sgd.optimizer)
        phases = TwoPhases(split, freeze, clip_norm, engine, calibrate, labels, sgd)
        super().__init__(model, epsilon, delta, schema, seed, phases)


class DPSGD(_PaperMethod):
    """Trains the whole model by DP-SGD. It takes the arguments of `Hybrid` for that phase."""

    method = "dp-sgd"

    def __init__(
        self,
        model: Any,
        epsilon: float | None = None,
        delta: float | None = None,
        *,
        clip_norm: float | None = None,
        engine: str = "fast",
        calibrate: bool | None = None,
        schema: Schema | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        sgd = optimization_of(self, options)
        phases = TwoPhases(0.0, False, clip_norm, engine, calibrate, sgd=sgd)
        super().__init__(model, epsilon, delta, schema, seed, phases)


class LabelDP(_PaperMethod):
    """Trains on randomized labels and the public columns alone. It is (epsilon, 0)-DP."""

    method = "rr"

    def __init__(
        self,
        model: Any,
        epsilon: float | None = None,
        *,
        calibrate: bool | None = None,
        schema: Schema | None = None,
        seed: int | None = None,
        **optimization: Any,
    ) -> None:
        phases = TwoPhases(1.0, calibrate=calibrate, labels=optimization_of(self, optimization))
        super().__init__(model, epsilon, None, schema, seed, phases)
