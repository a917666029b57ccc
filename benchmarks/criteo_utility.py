"""Test AUC of every method and model on default settings: mean and deviation over unseeded runs."""

from benchmarks.timing import print_table  # isort: skip

from functools import partial

import click
import numpy as np

import dpads


@click.command(help=__doc__)
@click.argument("train")
@click.argument("test")
@click.option("--epsilon", default=4.0, show_default=True)
@click.option("--repeats", default=5, show_default=True)
def main(train: str, test: str, epsilon: float, repeats: int) -> None:
    trainers = {
        "hybrid": partial(dpads.Hybrid, epsilon=epsilon),
        "dp-sgd": partial(dpads.DPSGD, epsilon=epsilon),
        "rr": partial(dpads.LabelDP, epsilon=epsilon),
        "non-private": dpads.NonPrivate,
    }

    def cells(trainer: partial, make: type) -> list[str]:
        runs = [
            trainer(make(dpads.Schema.display_ads())).fit(train, test, verbose=False).metrics
            for _ in range(repeats)
        ]
        auc = [run["auc"] for run in runs]
        calibration = np.mean([run["calibration"] for run in runs])
        return [f"{np.mean(auc):.3f} ± {np.std(auc):.3f}", f"{calibration:.2f}"]

    print_table(
        ["method", "MLP AUC", "MLP calibration", "FM AUC", "FM calibration"],
        [
            [name, *cells(trainer, dpads.TwoTowerMLP), *cells(trainer, dpads.FactorizationMachine)]
            for name, trainer in trainers.items()
        ],
    )


if __name__ == "__main__":
    main()
