"""A plan: what a run will do, and what that costs, from public facts alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from dpads.data.schema import Schema
from dpads.linear.model import USUAL_CROSSES
from dpads.linear.settings import LinearSettings
from dpads.neural.schedule import Schedule
from dpads.neural.user_weights import LABEL_ROWS
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.composition import Ledger
from dpads.privacy.accounting.events import (
    RANDOMIZED_LABELS,
    Event,
    GaussianSums,
    GaussianSumsAndSgd,
    LaplaceSums,
    OutsideNoise,
)
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_mu
from dpads.privacy.label_plans import AnyLabelPlan, GridLabelPlan, LabelPlan
from dpads.privacy.plans import SgdPlan
from dpads.runs.identity import from_stored, stored_dict

_DELAYS_SHARE = 0.08  # Of mu squared.


@dataclass(frozen=True)
class TowerFacts:
    """What planning needs to know of a Keras model.

    Attributes:
        gradient_scale: the norm of a logit's gradient on made-up rows.
        takes_linear_part: it is a built-in model with dpads's own loss, and not in a resumed run
            that began without one.
        latest_share: of the rows, those that the towers may leave out for a `ForwardBlendStage`.
    """

    gradient_scale: float
    takes_linear_part: bool = False
    has_bias: bool = True
    has_own_loss: bool = False
    latest_share: float = 0.0


@dataclass(frozen=True)
class PublicFacts:
    """All that a method may plan from. Neighbouring logs share it.

    Attributes:
        units: the number of rows or, at user level, of users.
        most_rows: of one unit.
        masked_rate: the share of the rows that is held out in place, and has no label.
        is_warm: the run starts from an earlier one's weights.
        is_new: the model has never been trained.
        delta: that of the run's budget.
        towers: None for a linear model.
        crosses: the most that a linear fit may add.
        user_sizes: each user's number of rows, unless a bound on those was given.
        has_young_rows: whose late labels are not final.
        consenting_rows: their number.
    """

    schema: Schema
    rows: int
    units: int
    most_rows: int = 1
    masked_rate: float = 0.0
    has_private_weights: bool = False
    is_warm: bool = False
    is_new: bool = True
    delta: float | None = None
    towers: TowerFacts | None = None
    crosses: int = USUAL_CROSSES
    user_sizes: np.ndarray | None = field(default=None, compare=False)
    has_young_rows: bool = False
    consenting_rows: int = 0

    def outside_noise(self, most_rows: int) -> OutsideNoise | None:
        """What protects a unit with so many rows, where the labels are all that is read of it.

        None unless each is randomized already, and nothing else is hidden of which rows count.
        """
        if self.has_private_weights or self.masked_rate or not self.schema.is_randomized:
            return None
        of_a_row = sum(label.randomized or 0.0 for label in self.schema.labels)
        return OutsideNoise(RANDOMIZED_LABELS, float(most_rows * of_a_row), "the labels' source")

    @property
    def label_rows(self) -> tuple[int, int]:
        """The rows that a label phase would answer for, and the most of those in one unit."""
        if self.user_sizes is None:
            return self.rows, self.most_rows
        kept = np.minimum(self.user_sizes, LABEL_ROWS)
        return int(kept.sum()), int(kept.max())


@dataclass(frozen=True)
class DelaysStage:
    """Measures when each late label's conversions arrive."""

    name: ClassVar[str] = "delays"
    mu: float

    @classmethod
    def before(cls, facts: PublicFacts, mu: float) -> tuple[tuple["DelaysStage", ...], float]:
        """This stage if it is needed, with its part of `mu`; and the mu that is left."""
        if not facts.has_young_rows:
            return (), mu
        return (cls(mu * math.sqrt(_DELAYS_SHARE)),), mu * math.sqrt(1 - _DELAYS_SHARE)


@dataclass(frozen=True)
class LinearStage:
    """Fits the linear model, or the towers' linear part, from sums that are together mu-GDP."""

    name: ClassVar[str] = "linear"
    mu: float
    calibrates: bool = True
    crosses: int = USUAL_CROSSES

    @property
    def settings(self) -> LinearSettings:
        return LinearSettings(crosses=self.crosses, calibrates=self.calibrates)


@dataclass(frozen=True)
class BlendStage:
    """Scales the towers' logit by how much it adds to the linear part's, and corrects the mean."""

    name: ClassVar[str] = "blend"
    mu: float


@dataclass(frozen=True)
class ForwardBlendStage:
    """Scales the towers' logit by how much it adds on the latest rows, which they leave out."""

    name: ClassVar[str] = "forward-blend"
    mu: float


@dataclass(frozen=True)
class RefreshStage:
    """Corrects the slope and the shift of a model that is trained already."""

    name: ClassVar[str] = "refresh"
    mu: float


@dataclass(frozen=True)
class LabelStage:
    """Randomized response, and then ordinary training on the public columns.

    Attributes:
        laplace: pays for a calibration, where no DP-SGD follows.
    """

    name: ClassVar[str] = "label-dp"
    plan: AnyLabelPlan
    schedule: Schedule
    laplace: LaplaceSums | None = None


@dataclass(frozen=True)
class SgdStage:
    """DP-SGD. With `freezes`, the public tower is not trained."""

    name: ClassVar[str] = "dp-sgd"
    plan: SgdPlan
    schedule: Schedule
    engine: str
    freezes: bool = False
    lazy_noise: bool = True


@dataclass(frozen=True)
class PlainStage:
    """Training of the towers without noise. With `consenting`, it reads those rows alone."""

    name: ClassVar[str] = "training"
    schedule: Schedule
    consenting: bool = False


SumsStage = DelaysStage | LinearStage | BlendStage | ForwardBlendStage | RefreshStage
TowerStage = LabelStage | SgdStage | PlainStage
_ORDER = (LinearStage, LabelStage, SgdStage, PlainStage, BlendStage, ForwardBlendStage)


@dataclass(frozen=True)
class Plan:
    """The stages of a run, in order. The ledger follows from them, so the two cannot disagree.

    Attributes:
        delta: None without privacy.
        choices: how it was made, for `release.json`.
        outside: all that protects the labels, where the stages add no noise.
    """

    stages: tuple[SumsStage | TowerStage, ...]
    delta: float | None = None
    choices: Mapping[str, Any] = field(default_factory=dict)
    outside: OutsideNoise | None = None

    def has(self, kind: Any) -> bool:
        return any(isinstance(stage, kind) for stage in self.stages)

    @property
    def sgd(self) -> SgdPlan | None:
        return next((stage.plan for stage in self.stages if isinstance(stage, SgdStage)), None)

    @property
    def blends_forward(self) -> bool:
        return isinstance(self.stages[-1], ForwardBlendStage)

    @property
    def _mu(self) -> float:
        """Of all Gaussian sums together."""
        return rounded_mu(math.hypot(*(s.mu for s in self.stages if isinstance(s, SumsStage))))

    @property
    def ledger(self) -> Ledger:
        """All Gaussian sums are one event, whose mu is the root of the sum of their squares.

        DP-SGD is composed with that by their privacy losses. The pure epsilons are added.
        """
        if self.outside:
            return Ledger(Adjacency.REPLACE_ONE, (self.outside,))
        events: list[Event] = []
        for stage in self.stages:
            if isinstance(stage, LabelStage):
                events += filter(None, [stage.plan.event, stage.laplace])
        mu = self._mu
        if mu and self.sgd:
            events.append(GaussianSumsAndSgd(mu, self.sgd.event))
        elif mu:
            events.append(GaussianSums(mu, self.delta or 0))
        elif self.sgd:
            events.append(self.sgd.event)
        return Ledger(Adjacency.REPLACE_ONE, tuple(events))

    @property
    def loss(self) -> PrivacyLoss:
        return sum((event.loss for event in self.ledger.events), PrivacyLoss())

    def identity(self) -> dict[str, Any]:
        """What a checkpoint holds, and a resumed run must plan again."""
        stages = {stage.name: stored_dict(stage) for stage in self.stages}
        stages.get(SgdStage.name, {}).pop("freezes", None)  # The trained weights show that.
        return {"version": 2, "stages": stages}

    def as_begun(self, stored: Mapping[str, Any], facts: PublicFacts) -> "Plan":
        """The plan of a run that began under other defaults, from the stages of its `identity`.

        If that spends another epsilon or delta, or was made for other facts, this plan stays.
        """
        stages = [from_stored(kind, stored[kind.name]) for kind in _ORDER if kind.name in stored]
        freezes = self.choices.get("freeze", False)
        stages = [replace(s, freezes=freezes) if isinstance(s, SgdStage) else s for s in stages]
        begun = replace(self, stages=tuple(stages))
        if not (begun._fits(facts) and np.allclose(begun._spent, self._spent, rtol=0.01, atol=0)):
            return self
        return replace(begun, choices={**self.choices, **begun._evident_choices()})

    def _fits(self, facts: PublicFacts) -> bool:
        """Whether the mechanisms are for these units, and for as many labels as one can have."""
        labels = facts.schema.labels
        for plan in (stage.plan for stage in self.stages if isinstance(stage, LabelStage)):
            if isinstance(plan, LabelPlan):
                is_of_kind = facts.schema.is_binary and plan.masked_rate == facts.masked_rate
            elif isinstance(plan, GridLabelPlan):
                is_of_kind = plan.bounds == tuple(label.bound for label in labels)
            else:
                return False
            if not is_of_kind or plan.event.labels != facts.label_rows[1] * len(labels):
                return False
        return self.sgd is None or self.sgd.rows == facts.units

    @property
    def _spent(self) -> np.ndarray:
        return np.sum([(0, 0), *((event.epsilon, event.delta) for event in self.ledger.events)], 0)

    def _evident_choices(self) -> dict[str, Any]:
        """Those of `choices` that depend on the defaults, as the stages show them."""
        if self.delta is None:
            return {}
        epsilon = self.choices["epsilon"]
        labels = sum(s.plan.event.epsilon for s in self.stages if isinstance(s, LabelStage))
        choices: dict[str, Any] = {"split": labels / epsilon}
        if "split_reason" in self.choices:
            choices["split_reason"] = "the run began with it"
        if self.sgd:
            choices["clip_norm"] = self.sgd.clip_norm
        if self._mu:
            choices["wide_share"] = round((self._mu / gaussian_mu(epsilon, self.delta)) ** 2, 2)
        else:
            choices["calibrate"] = bool(self.sgd and (self.sgd.calibrating or self.sgd.sloping))
        return choices

    def settings(self) -> dict[str, Any]:
        """What `release.json` holds of it."""
        phases = {}
        for stage in self.stages:
            stored = stored_dict(getattr(stage, "schedule", stage))
            if isinstance(stage, LinearStage):  # The fit decides how many it adds.
                stored["most_new_crosses"] = stored.pop("crosses")
            phases[stage.name] = {k: v for k, v in stored.items() if v != math.inf}  # For JSON.
        return {**self.choices, "phases": phases}


class Method(Protocol):
    """What a run needs of a trainer; see `dpads.methods.trainer.Trainer`."""

    method: ClassVar[str]
    private: ClassVar[bool]
    model: Any
    seed: int | None
    wants_towers: bool
    reads_sensitive: bool
    wide_share: float | None

    def plan(self, facts: PublicFacts, allowance: Allowance | None = None) -> Plan: ...


def rounded_mu(mu: float) -> float:
    """To twelve digits, so that the parts of a mu add up to the very same number."""
    return float(f"{mu:.12g}")
