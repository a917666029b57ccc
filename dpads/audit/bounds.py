"""From guesses about secret coins to a bound on epsilon (Steinke, Nasr and Jagielski, 2023)."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import optimize, special, stats

LEVEL = 0.001  # The chance that correct code is refuted by any audit of one command.


@dataclass(frozen=True)
class Finding:
    """`present` and `absent` are the canaries' scores on each side of their coins."""

    claimed: float | None
    delta: float
    present: np.ndarray = field(repr=False)
    absent: np.ndarray = field(repr=False)
    lower_bound: float | None = None
    estimate: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def measured(self) -> float:
        return (self.estimate if self.lower_bound is None else self.lower_bound) or 0.0

    @property
    def refuted(self) -> bool:
        return self.claimed is not None and (self.lower_bound or 0) > self.claimed

    def to_dict(self) -> dict[str, Any]:
        name = "epsilon_estimate" if self.lower_bound is None else "epsilon_lower_bound"
        figures = {"epsilon_claimed": self.claimed, name: self.measured, "delta": self.delta}
        return {**figures, "refuted": self.refuted, **self.details}


def guess(
    scores: np.ndarray,
    coins: np.ndarray,
    guesses: int,
    claimed: float | None,
    delta: float,
    level: float,
) -> Finding:
    """Guesses heads for the highest scores and tails for the lowest, `guesses` in all."""
    order, half = np.argsort(scores, kind="stable"), guesses // 2
    right = int(coins[order[-half:]].sum() + (~coins[order[:half]]).sum())
    bound = epsilon_lower_bound(coins.size, 2 * half, right, delta, level)
    details = {"canaries": coins.size, "guesses": 2 * half, "right": right, "level": level}
    return Finding(claimed, delta, scores[coins], scores[~coins], bound, details=details)


def epsilon_lower_bound(
    canaries: int, guesses: int, right: int, delta: float, level: float
) -> float:
    """The largest epsilon under which so many right guesses have a chance of at most `level`."""

    def excess(epsilon: float) -> float:
        correct = stats.binom(guesses, special.expit(epsilon))
        below = np.cumsum(correct.pmf(np.arange(right - 1, -1, -1)))
        slope = np.max(below / np.arange(1, right + 1), initial=0)
        return correct.sf(right - 1) + 2 * canaries * delta * slope - level

    return 0.0 if excess(0) > 0 else float(optimize.brentq(excess, 0, 40, xtol=1e-6))
