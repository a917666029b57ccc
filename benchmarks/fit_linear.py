"""Searches the constants of `LinearSettings` on validation rows, and holds each log out in turn.

    python -m benchmarks.fit_linear DATA --runs 16

A fifth of each log's training rows is for validation; no test row is read. The search is a
two-level orthogonal design around the present constants. The score is the share of the gain in log
loss that the same method has without noise. For each log, the constants that the other logs prefer
are then tried on it.
"""

from benchmarks.timing import print_table  # isort: skip

import math
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
from scipy import linalg, special

from benchmarks.logs import RANDOM_LOGS, open_log
from dpads import Schema
from dpads.data.ads.reader import read_table
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.linear.fit import fit_head
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.randomness import GaussianBudget, Key

LOGS = (*RANDOM_LOGS, "sale", "criteo")
# Each constant is tried this factor below its value and above it.
STEPS = {
    "prior_scale": 1.4, "finer_scale": 1.3, "cross_scale": 1.4, "noise_ridge": 1.3, "memory": 1.2,
    "fill": 1.2, "gain_power": 1.3, "count_share": 1.4, "choice_share": 1.4, "damping": 1.5,
}  # fmt: skip
_LEAST_EFFECT = 0.25  # In points. A constant whose effect is smaller stays as it is.


@dataclass
class Split:
    schema: Schema
    train: Table
    validation: Table

    @classmethod
    def of(cls, data: Path, name: str) -> "Split":
        path, _, schema = open_log(data, name)
        table = read_table(path, schema)
        held = np.random.default_rng(0).random(len(table)) < 0.2
        return cls(schema, table.take(~held), table.take(held))

    def gain(self, settings: LinearSettings, epsilon: float, seed: int) -> float:
        """In validation log loss, over a constant."""
        mu = GaussianSums.calibrated(epsilon, 1e-6).mu if epsilon < math.inf else math.inf
        sums = Sums(Shards.of(self.train), GaussianBudget(mu, Key.new(seed)), self.schema, 0)
        head, _ = fit_head(sums, settings, labelled=1.0)
        logits = head.logits(self.validation, self.schema)
        labels = self.validation.labels
        loss = np.mean(np.logaddexp(0, logits) - labels * logits, dtype=float)
        return special.entr([labels.mean(), 1 - labels.mean()]).sum() - loss


def moved(signs: np.ndarray) -> LinearSettings:
    present = LinearSettings()
    pairs = zip(STEPS.items(), signs, strict=True)
    return replace(present, **{n: getattr(present, n) * s**sign for (n, s), sign in pairs})


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--runs", type=click.Choice(["0", "16", "32"]), default="16", help="0 only scores.")
@click.option("--epsilon", "epsilons", type=float, multiple=True, default=(0.25, 1.0, 4.0))
def main(data: Path, runs: str, epsilons: tuple[float, ...]) -> None:
    splits = {name: Split.of(data, name) for name in LOGS}
    best = {name: split.gain(LinearSettings(), math.inf, 0) for name, split in splits.items()}

    def score(name: str, settings: LinearSettings, seed: int) -> float:
        return 100 * np.mean([splits[name].gain(settings, e, seed) for e in epsilons]) / best[name]

    present = [score(name, LinearSettings(), 0) for name in LOGS]
    lines = [["the present constants", *(f"{each:.1f}" for each in present)]]
    if int(runs):
        design = linalg.hadamard(int(runs))[:, 1 : 1 + len(STEPS)]
        scores = [[score(name, moved(row), n + 1) for name in LOGS] for n, row in enumerate(design)]
        effects = 2 * design.T @ np.array(scores) / len(design)
        lines += [
            [f"effect of {n}", *(f"{e:+.1f}" for e in own)]
            for n, own in zip(STEPS, effects, strict=True)
        ]
        held_out = []
        for number, name in enumerate(LOGS):
            others = np.delete(effects, number, 1).mean(1)
            held_out.append(score(name, moved(np.sign(others) * (abs(others) > _LEAST_EFFECT)), 0))
        lines.append(["the other logs' choice", *(f"{each:.1f}" for each in held_out)])
    print_table(["", *LOGS], lines)


if __name__ == "__main__":
    main()
