"""The default method: a wide part from Gaussian sums, and towers by preconditioned DP-SGD."""

import math
from typing import Any

from dpads.compat.keras import keras
from dpads.data.schema import Schema
from dpads.errors import InputError
from dpads.privacy.accounting.gaussian import GaussianSums, GaussianSumsAndSgd
from dpads.training.context import FitContext
from dpads.training.methods.hybrid import Hybrid
from dpads.training.methods.wide_share import choose_wide_share, require_wide_share
from dpads.training.phases.base import Phase
from dpads.training.phases.wide import BlendPhase, WidePhase
from dpads.training.settings import Optimization

_BLEND_SHARE = 0.05  # Of the wide part's.


class HybridPlus(Hybrid):
    """The default method: a private logistic regression (the wide part), and DP-SGD on top.

    The towers are trained only on a long log, or if an argument asks for them.

    It takes the arguments of `Hybrid`, and gives the same guarantee. Without a wide part it is
    `Hybrid` with a preconditioner by frequency, averaging, and a calibrated mean.

    Args:
        wide_share: the wide part's share of the budget, in Gaussian DP's mu squared. With 1 the
            towers are not trained. By default it is chosen from public facts; it is 0 for a model
            of your own, and where the label phase is asked for.
    """

    method = "hybrid-plus"
    weighted = True

    def __init__(
        self,
        model: keras.Model,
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
        shared = {"clip_norm": clip_norm, "engine": engine, "calibrate": calibrate, "seed": seed}
        labels = {"split": split, "freeze": freeze, "label_phase": label_phase}
        options: Any = shared | labels | optimization
        super().__init__(model, epsilon, delta, schema=schema, **options)
        require_wide_share(wide_share, model)
        if self.split or self._wants_labels:
            if wide_share:
                raise InputError("The wide part takes the label phase's place. Ask for one only.")
            wide_share = 0.0
        if wide_share == 1 and self._wants_sgd:
            raise InputError(
                "With a wide share of 1, DP-SGD does not run, so it takes no settings."
            )
        self.wide_share = wide_share

    @property
    def _takes_steps(self) -> bool:
        return self._share != 1

    def _extend(self, context: FitContext) -> None:
        given = self.wide_share
        self._share = choose_wide_share(context, self._wants_sgd) if given is None else given
        if self._share:
            context.graphs.add_wide()
            parts = self.model.wide_parts if context.parent else ()
            self._earlier_factors = [float(part.tower_factor) for part in parts]
        if self._takes_steps:
            super()._extend(context)

    def _phases(self, context: FitContext, scale: float, delta: float) -> list[Phase]:
        if not self._share:
            return super()._phases(context, scale, delta)
        graphs, data, calibrates = context.graphs, context.data, self.calibrate is not False
        self._chosen = {"split": 0.0, "wide_share": float(self._share), "calibrate": calibrates}
        whole = GaussianSums.calibrated(self._epsilon, delta)
        wide = WidePhase(graphs, data, whole.mu, event=whole, calibrates=calibrates)
        wide.starts_untrained = context.parent is None
        if self._share == 1:
            return [wide]

        mu = whole.mu * math.sqrt(self._share)
        sgd = self._dp_sgd(context, self._epsilon, scale, delta, mu, calibrate=False)
        sgd.event, sgd.starts_untrained = GaussianSumsAndSgd(mu, sgd.plan.event), False
        wide.mu, wide.event, wide.towers_follow = mu, None, True
        if not calibrates:
            return [wide, sgd]
        wide.mu = mu * math.sqrt(1 - _BLEND_SHARE)
        blend = BlendPhase(graphs, data, mu * math.sqrt(_BLEND_SHARE))
        blend.earlier_factors = self._earlier_factors
        return [wide, sgd, blend]
