"""The error of private metrics on 20,000 real rows, and how often their intervals cover.

    python -m benchmarks.private_evaluation DATA

The model is the default at epsilon 4. Each repeat draws new noise for the same rows.
"""

from pathlib import Path

import click
import numpy as np

import dpads
from benchmarks.logs import RANDOM_LOGS, open_log
from dpads.evaluation.breakdowns import KnownIds
from dpads.evaluation.noisy import private_figures
from dpads.evaluation.scored import score
from dpads.metrics import metrics_of
from dpads.privacy.accounting.events import GaussianSums
from dpads.privacy.randomness import Key

ROWS = 20_000
DELTA = 1e-6


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--epsilon", default=1.0, show_default=True)
@click.option("--repeats", default=1000, show_default=True)
def main(data: Path, epsilon: float, repeats: int) -> None:
    mu = GaussianSums.calibrated(epsilon, DELTA).mu
    for log in (*RANDOM_LOGS, "sale"):
        train, test, schema = open_log(data, log)
        run = dpads.HybridPlus(dpads.LinearModel(schema), 4).fit(train, verbose=False, unit="row")
        rows = score(test, schema, run._scorer(public_only=False), KnownIds.of_training(run).parts)
        rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:ROWS])
        exact = metrics_of(schema, rows.blocks())
        found = [private_figures(schema, rows, mu, Key.new(), 1) for _ in range(repeats)]
        for name in ("auc", "log_loss", "calibration"):
            shown = [each for each in found if each["metrics"][name] is not None]
            line = f"{log} {name}: exact {exact[name]:.4f}, shown {len(shown) / repeats:.0%}"
            if shown:
                errors = [abs(each["metrics"][name] - exact[name]) for each in shown]
                line += f", mean error {np.mean(errors):.4f}"
                for kind in ("noise_intervals", "intervals"):
                    low, high = np.transpose([each[kind][name] for each in shown])
                    covers = np.mean((low <= exact[name]) & (exact[name] <= high))
                    line += f"; {kind} ±{np.mean(high - low) / 2:.4f} cover {covers:.1%}"
            click.echo(line)


if __name__ == "__main__":
    main()
