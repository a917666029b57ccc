"""Lower bounds on epsilon from guesses of the canaries' coins, and their plots (docs/audits.md)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from dpads.data.column import Column
from dpads.errors import InputError
from dpads.files import new_output
from dpads.privacy.accounting.loss import gaussian_epsilon
from dpads.privacy.randomness import Key

LEVEL = 0.001  # The chance that correct code is refuted by any audit of one command.
DELTA = 1e-8  # The one-run bound loses 2 m delta, so many canaries need a small one.

_BAR = 40


@dataclass(frozen=True)
class Finding:
    """An audit's result: the claimed epsilon, and a lower bound or an estimate of the true one.

    `present` and `absent` are the scores of the canaries whose coins were heads and tails.
    `ceiling` is the lower bound that would follow if every guess were right.
    """

    claimed: float | None
    delta: float
    present: np.ndarray = field(repr=False)
    absent: np.ndarray = field(repr=False)
    lower_bound: float | None = None
    estimate: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    ceiling: float | None = None

    @property
    def measured(self) -> float:
        return (self.estimate if self.lower_bound is None else self.lower_bound) or 0.0

    @property
    def refuted(self) -> bool:
        return self.claimed is not None and (self.lower_bound or 0) > self.claimed

    @property
    def refutable(self) -> bool:
        return self.claimed is None or (self.ceiling or 0) > self.claimed

    def to_dict(self) -> dict[str, Any]:
        name = "epsilon_estimate" if self.lower_bound is None else "epsilon_lower_bound"
        metrics = {"epsilon_claimed": self.claimed, name: self.measured, "delta": self.delta}
        if self.ceiling is not None:
            metrics["largest_provable_epsilon"] = self.ceiling
        return {**metrics, "refuted": self.refuted, **self.details}


@dataclass(frozen=True)
class Audit:
    """What to audit, and how sure to be.

    Attributes:
        level: the chance that it may refute correct code.
        by_user: a canary is a user with several rows.
        values: the label is an amount, which the coin sets to 0 or to its maximum.
        by_period: with `by_user`, a canary is one of a user's two weeks.
    """

    epsilon: float
    level: float = LEVEL
    canaries: int | None = None
    seed: int | None = None
    by_user: bool = False
    values: bool = False
    by_period: bool = False

    @property
    def label(self) -> Column:
        kind: Any = {"type": "value", "max": 100} if self.values else {}
        return Column("label", "label", **kind)

    def coins(self, usual_count: int) -> np.ndarray:
        key = Key.new(self.seed).derive("coins", self.epsilon.hex())
        return key.uniform(self.canaries or usual_count) < 0.5

    def finding(
        self,
        scores: np.ndarray,
        coins: np.ndarray,
        claimed: float | None,
        gaussian: bool,
        delta: float = DELTA,
    ) -> Finding:
        """The one-run bound or, if all noise is `gaussian`, the better of it and Gaussian DP's."""
        guesses = [max(coins.size // 100, 100), coins.size * 4 // 10, coins.size * 8 // 10]
        level = self.level / (1 + gaussian)
        found = guess(scores, coins, guesses, claimed, delta, level)
        if not gaussian:
            return found
        right = int(np.sum((scores > 0) == coins))
        mu, most = (mu_lower_bound(coins.size, count, level) for count in (right, coins.size))
        details = {"one_run_lower_bound": found.measured, "mu_lower_bound": mu, "level": self.level}
        return replace(
            found,
            lower_bound=max(found.measured, gaussian_epsilon(mu, delta)),
            ceiling=gaussian_epsilon(most, delta),
            details=found.details | details | {"guesses": coins.size, "right": right},
        )


def verdict(findings: Sequence[Finding]) -> str:
    if any(finding.refuted for finding in findings):
        return "REFUTED: the code leaks more than it claims."
    if all(finding.lower_bound is None for finding in findings):
        return "This is an estimate, which refutes nothing."
    blind = [finding for finding in findings if not finding.refutable]
    if blind:
        return (
            f"Nothing is refuted, but no result could have refuted a claim above "
            f"{blind[0].ceiling:.2f}. Audit a smaller --epsilon, or use more --canaries."
        )
    return "The claim is not refuted."


def guess(
    scores: np.ndarray,
    coins: np.ndarray,
    guesses: Sequence[int],
    claimed: float | None,
    delta: float,
    level: float,
) -> Finding:
    """Guesses heads for the highest scores and tails for the lowest, and keeps the best bound.

    Few guesses see a subtle leak, and only many can prove a large epsilon. So there is a try for
    each number in `guesses`, and they share the level.
    """
    ranked = coins[np.argsort(scores, kind="stable")]
    bound = partial(epsilon_lower_bound, coins.size, delta=delta, level=level / len(guesses))
    halves = [count // 2 for count in guesses]
    tries = [(2 * half, int(ranked[-half:].sum() + (~ranked[:half]).sum())) for half in halves]
    best, made, right = max((bound(made, right), made, right) for made, right in tries)
    details = {"canaries": coins.size, "guesses": made, "right": right, "level": level}
    ceiling = max(bound(made, made) for made, _ in tries)
    return Finding(claimed, delta, scores[coins], scores[~coins], best, None, details, ceiling)


def epsilon_lower_bound(
    canaries: int, guesses: int, right: int, delta: float, level: float
) -> float:
    """The largest epsilon under which so many right guesses have a chance of at most `level`.

    It holds for any mechanism (Steinke, Nasr and Jagielski, 2023, "Privacy Auditing with One (1)
    Training Run").
    """

    def excess(epsilon: float) -> float:
        correct = stats.binom(guesses, special.expit(epsilon))
        below = np.cumsum(correct.pmf(np.arange(right - 1, -1, -1)))
        slope = np.max(below / np.arange(1, right + 1), initial=0)
        return correct.sf(right - 1) + 2 * canaries * delta * slope - level

    return 0.0 if excess(0) > 0 else float(optimize.brentq(excess, 0, 40, xtol=1e-6))


def mu_lower_bound(trials: int, right: int, level: float) -> float:
    """Under mu-GDP, a guess is right with a chance of at most Φ(mu / 2).

    The bound on that chance is Clopper and Pearson's, for independent trials (Nasr et al., 2023,
    "Tight Auditing of Differentially Private Machine Learning").
    """
    chance = stats.beta.ppf(level, right, trials - right + 1) if right else 0.0
    return max(2 * float(special.ndtri(chance)), 0.0)


def text_plot(findings: Sequence[Finding]) -> str:
    most = max(max(finding.claimed or 0, finding.measured) for finding in findings) or 1
    lines = []
    for finding in findings:
        for name, value in (("claimed", finding.claimed), (_name(finding), finding.measured)):
            bar = "no guarantee"
            if value is not None:
                bar = f"{'#' * round(_BAR * value / most)} {value:.3f}"
            lines.append(f"{name:<12}|{bar}")
    return "\n".join(lines)


def require_image(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Name the plot .png, .svg or .pdf, not {path.name}.")


def save_plot(findings: Sequence[Finding], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    bars, scores = figure.subplots(1, 2)
    positions = np.arange(len(findings))
    last = findings[-1]
    claims = [finding.claimed or 0 for finding in findings]
    bars.bar(positions - 0.2, claims, 0.4, label="claimed")
    bars.bar(positions + 0.2, [finding.measured for finding in findings], 0.4, label=_name(last))
    bars.set_xticks(positions, [f"ε {claim:.3g}" if claim else "no noise" for claim in claims])
    bars.set(title=title, ylabel="ε")
    edges = np.histogram_bin_edges(np.append(last.present, last.absent), 40)
    for name, values in (("heads, or present", last.present), ("tails, or absent", last.absent)):
        scores.hist(values, edges, alpha=0.6, label=name)
    scores.set(title="The canaries of the last run", xlabel="score", ylabel="canaries")
    for axes in (bars, scores):
        axes.margins(y=0.3)  # Room for the legend.
        axes.legend(frameon=False, loc="upper center", ncols=2)
    with new_output(path) as draft:
        figure.savefig(draft)


def _name(finding: Finding) -> str:
    return "estimate" if finding.lower_bound is None else "lower bound"
