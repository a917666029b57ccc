"""Accounted tuning against the best of its grid trained alone, on real logs.

    python -m benchmarks.tuning DATA adkdd retail

Each grid has eight settings, most of them bad. Test rows are used for the printed AUC alone.
"""

import itertools
from pathlib import Path

import click
import numpy as np

import dpads
from benchmarks.logs import open_log
from dpads.methods import catalog

EPSILON = 4.0
DELTA = 1e-6
GRIDS = {
    "learning rates": {"method": ["hybrid"], "learning_rate": [10.0**n for n in range(-5, 3)]},
    "rates and clips": {
        "method": ["dp-sgd"],
        "learning_rate": [1e-4, 0.01, 1.0, 100.0],
        "clip_norm": [0.01, 1.0],
    },
    "towers": {"wide_share": [0.0, 0.75], "clip_norm": [1e-4, 1000.0], "epochs": [0.1, 3]},
}


def alone(train: Path, test: Path, schema: dpads.Schema, point: dict) -> float:
    settings = {"method": "hybrid-plus", **point, "epsilon": EPSILON, "delta": DELTA}
    trainer = catalog.make_trainer(catalog.make_model(schema, settings), settings, schema)
    try:
        return trainer.fit(train, test, verbose=False, unit="row").metrics["auc"]
    except dpads.InputError:  # It diverged.
        return 0.5


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("logs", nargs=-1, required=True)
@click.option("--grid", "grids", type=click.Choice(list(GRIDS)), multiple=True, default=list(GRIDS))
@click.option("--repeats", default=3, show_default=True)
def main(data: Path, logs: tuple[str, ...], grids: tuple[str, ...], repeats: int) -> None:
    for log, name in itertools.product(logs, grids):
        train, test, schema = open_log(data, log)
        grid = GRIDS[name]
        points = [dict(zip(grid, own, strict=True)) for own in itertools.product(*grid.values())]
        each = [alone(train, test, schema, point) for point in points]
        runs = (
            dpads.tune(train, EPSILON, DELTA, grid=grid, schema=schema, unit="row")
            for _ in range(repeats)
        )
        tuned = [run.evaluate(test)["auc"] for run in runs]
        click.echo(
            f"{log}, {name}: alone {np.round(each, 3).tolist()}; best {max(each):.4f}; tuned "
            f"{np.round(tuned, 4).tolist()}; mean gap {max(each) - np.mean(tuned):.4f}"
        )


if __name__ == "__main__":
    main()
