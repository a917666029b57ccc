"""The default method, and its twin without privacy: a linear fit, and any towers beside it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dpads.data.schema import Schema
from dpads.errors import InputError, require_between
from dpads.linear.check import evidence_of
from dpads.linear.fit import can_check_itself
from dpads.methods.hybrid import TwoPhases, sgd_choices
from dpads.methods.plan import (
    BlendStage,
    DelaysStage,
    ForwardBlendStage,
    LinearStage,
    PlainStage,
    Plan,
    PublicFacts,
    rounded_mu,
)
from dpads.methods.trainer import Trainer, optimization_of
from dpads.neural.schedule import Optimization
from dpads.privacy.accounting.calibration import Allowance
from dpads.privacy.accounting.events import GaussianSums

# The linear part's shares of mu squared, at two amounts of evidence (units times mu) and beyond
# them. Towers add to it only where the noise is small.
_EVIDENCE = (100_000, 400_000)
_BESIDE_TOWERS = (0.95, 0.75)
_BLEND_SHARE = 0.03  # Of the linear part's.


class HybridPlus(Trainer):
    """The default method. It gives the guarantee of `Hybrid`, and calibrated predictions.

    A `LinearModel` is fitted from noisy sums. A Keras model, built in or your own, gets such a fit
    as its linear part, and is then trained by DP-SGD on what that leaves unexplained.

    It takes the arguments of `Hybrid`, of which a linear model needs only the budget's.

    Args:
        wide_share: the linear part's share of the budget, in Gaussian DP's mu squared. By default
            it falls from 0.95 to 0.75 as the rows and epsilon grow. It is 0 where the label phase
            is asked for. With 1 the result is a linear model.
    """

    method = "hybrid-plus"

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
        wide_share: float | None = None,
        **optimization: Any,
    ) -> None:
        sgd = optimization_of(self, optimization)
        labels = label_phase or Optimization(sgd.optimizer)
        phases = TwoPhases(split, freeze, clip_norm, engine, calibrate, labels, sgd, True)
        if phases.split or phases.wants_labels:
            if wide_share:
                raise InputError("The linear part takes the label phase's place. Ask for one only.")
            wide_share = 0.0
        wants_towers = _wants_towers(wide_share, phases.wants_sgd or sgd != Optimization())
        super().__init__(
            model, schema, seed, epsilon, delta, wants_towers, phases.split != 1, wide_share
        )
        phases.require_public_columns(self.schema)
        self.phases = phases

    def plan_at(self, facts: PublicFacts, epsilon: float, delta: float, is_share: bool) -> Plan:
        whole_mu = GaussianSums.calibrated(epsilon, delta).mu if delta else math.inf
        share = _linear_share(self.wide_share, facts, whole_mu)
        if not share:
            return self.phases.plan(facts, epsilon, delta, is_share)
        calibrates = self.phases.calibrate is not False
        choices = {"epsilon": epsilon, "split": 0.0, "wide_share": share, "calibrate": calibrates}
        of_sums = whole_mu * math.sqrt(share)
        delays, mu = DelaysStage.before(facts, of_sums)
        if share == 1:
            return Plan((*delays, LinearStage(mu, calibrates, facts.crosses)), delta, choices)
        # The preconditioner favours rarer values. The linear part knows those, and leaves the
        # towers what frequent ones do together. A given rate is on the former's scale.
        preconditioned = self.phases.sgd.learning_rate is not None
        phases = replace(self.phases, preconditioned=preconditioned)
        sgd = phases.sgd_stage(facts, epsilon, delta, False, rounded_mu(of_sums), has_linear=True)
        choices |= sgd_choices(sgd)
        if not calibrates:
            return Plan((*delays, LinearStage(mu, calibrates), sgd), delta, choices)
        linear = LinearStage(mu * math.sqrt(1 - _BLEND_SHARE))
        blend = ForwardBlendStage if _latest_share(facts, linear) else BlendStage
        return Plan((*delays, linear, sgd, blend(mu * math.sqrt(_BLEND_SHARE))), delta, choices)

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        return _plan_without_noise(facts, self.phases.sgd, self.wide_share)


class NonPrivate(Trainer):
    """Ordinary training on all columns. `optimization` takes the fields of `Optimization`.

    With SGD and no learning rate of your own, towers have the linear part and the preconditioner
    of `HybridPlus`, so that this is a fair reference for it.

    Args:
        wide_share: 0 for no linear part, and 1 for a linear model alone.
    """

    method = "non-private"
    private = False

    def __init__(
        self,
        model: Any,
        *,
        schema: Schema | None = None,
        seed: int | None = None,
        wide_share: float | None = None,
        **optimization: Any,
    ) -> None:
        self.optimization = optimization_of(self, optimization)
        wants_towers = _wants_towers(wide_share, self.optimization != Optimization())
        super().__init__(model, schema, seed, wants_towers=wants_towers, wide_share=wide_share)

    def plan(self, facts: PublicFacts, allowance: Allowance | None = None) -> Plan:
        # Without a private run's guards, only a new linear model surely learns from nothing else.
        randomized = self.plan_for_randomized(facts) if facts.is_new and not facts.towers else None
        return randomized or self.plan_without_noise(facts)

    def plan_without_noise(self, facts: PublicFacts) -> Plan:
        return _plan_without_noise(facts, self.optimization, self.wide_share)


def _plan_without_noise(facts: PublicFacts, own: Optimization, wide_share: float | None) -> Plan:
    delays, _ = DelaysStage.before(facts, math.inf)
    linear = LinearStage(math.inf, crosses=facts.crosses)
    if facts.towers is None:
        return Plan((*delays, linear))
    is_preconditioned = own.optimizer == "sgd" and own.learning_rate is None
    has_linear = (is_preconditioned or wide_share) and _linear_share(wide_share, facts, math.inf)
    left_out = _latest_share(facts, linear) if has_linear else 0.0
    rows = math.ceil(facts.rows * (1 - left_out))
    plain = PlainStage(own.plain_schedule(rows, facts.towers.gradient_scale, is_preconditioned))
    if left_out:
        return Plan((*delays, linear, plain, ForwardBlendStage(math.inf)))
    return Plan((*delays, linear, plain) if has_linear else (*delays, plain))


def _wants_towers(wide_share: float | None, has_their_settings: bool) -> bool:
    if wide_share is None:
        return has_their_settings
    require_between("wide_share", wide_share, 0, 1)
    if wide_share == 1 and has_their_settings:
        raise InputError("With a wide share of 1 no towers are trained, so they take no settings.")
    return wide_share < 1


def _latest_share(facts: PublicFacts, linear: LinearStage) -> float:
    """Of the rows, those that the towers leave out. They do where the linear fit checks itself."""
    if facts.towers and can_check_itself(evidence_of(facts.units, linear.mu)):
        return facts.towers.latest_share
    return 0.0


def _linear_share(given: float | None, facts: PublicFacts, mu: float) -> float:
    if facts.towers is None:
        return 1.0
    if given is not None:
        return float(given)
    if not facts.towers.takes_linear_part:
        return 0.0
    evidence = evidence_of(facts.units, mu)
    return round(float(np.interp(math.log(evidence), np.log(_EVIDENCE), _BESIDE_TOWERS)), 2)
