"""The comparisons of the ads paper on real rows: by epsilon, split, freezing and model size.

    python -m benchmarks.ads_study DATA study --plot docs/images/ads-study.png

Every run is by row, has the default settings but for those, and is scored on the log's test rows.
Nothing is chosen by the scores. FOLDER keeps a sweep and its report for each log, so the command
can be started again.
"""

from benchmarks.timing import print_table  # isort: skip

import logging
from collections.abc import Iterator
from pathlib import Path

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.logs import open_log, read_rows
from benchmarks.real_logs import DELTA, shown
from dpads.reports.page import MARKERS, tidy
from dpads.sweeps.ads import AdsRuns, AdsSweep
from dpads.sweeps.record import Point, name_of, open_sweep
from dpads.sweeps.report import write_results
from dpads.sweeps.summary import Setting, Summary

REPEATS = {"adkdd": 3, "globo": 1}
MODELS = ("mlp", "fm")
EPSILONS = (1, 4, 8)
METHODS: dict[str, Point] = {
    "DP-SGD": {"method": "dp-sgd"},
    "Hybrid, split 0.25": {"method": "hybrid", "split": 0.25},
    "Hybrid, split 0.5": {"method": "hybrid", "split": 0.5},
    "Hybrid, split 0.5, frozen": {"method": "hybrid", "split": 0.5, "freeze": True},
    "RR": {"method": "rr"},
}
SPLITS = {0: "DP-SGD", 0.25: "Hybrid, split 0.25", 0.5: "Hybrid, split 0.5", 1: "RR"}
# The sizes are those of the MLP, and the last is the default.
SIZES = ({"embedding_dim": 2, "buckets": 256}, {"embedding_dim": 4, "buckets": 2048}, {})
SIZED_METHOD = "Hybrid, split 0.25"
SIZED_EPSILON = 4


def point(model: str, method: str, epsilon: float, size: Point | None = None) -> Point:
    return {"model": model, **(size or {}), **METHODS[method], "epsilon": epsilon, "delta": DELTA}


def reference(model: str, size: Point | None = None) -> Point:
    """The towers alone, without privacy."""
    return {"model": model, **(size or {}), "method": "non-private", "wide_share": 0}


def points() -> Iterator[Point]:
    """Those of one model come together, so that they share their compiled steps."""
    for model in MODELS:
        yield reference(model)
        yield from (point(model, method, epsilon) for method in METHODS for epsilon in EPSILONS)
    for size in filter(None, SIZES):
        yield reference("mlp", size)
        yield point("mlp", SIZED_METHOD, SIZED_EPSILON, size)


class Study:
    """All runs on one log."""

    def __init__(self, data: Path, log: str, folder: Path) -> None:
        self.log = log
        train, test, schema = open_log(data, log)
        runs = AdsRuns(read_rows(train, test, schema))
        command = ["dpads", "train", str(train), "--eval-data", str(test), "--unit", "row"]
        with open_sweep(folder / log, "train", command, {}) as sweep:
            sweep.run(list(points()), REPEATS[log], None, AdsSweep(sweep, runs))
            summary = Summary(sweep)
            write_results(summary, {"Log": log})
        self._settings = {name_of(setting.point): setting for setting in summary.settings}

    def __getitem__(self, wanted: Point) -> Setting:
        return self._settings[name_of(wanted)]

    def loss(self, model: str, method: str, epsilon: float) -> float:
        """The relative AUC loss, in %."""
        best = self[reference(model)].mean("auc")
        return 100 * (best - self[point(model, method, epsilon)].mean("auc")) / (1 - best)

    def by_size(self) -> list[tuple[Setting, Setting]]:
        """For each size, the private setting and the one without privacy."""
        return [
            (self[point("mlp", SIZED_METHOD, SIZED_EPSILON, size)], self[reference("mlp", size)])
            for size in SIZES
        ]

    def report(self) -> None:
        def auc(setting: Setting) -> str:
            return shown(setting.values("auc"), ".3f")

        print(f"\nAUC on {self.log}:\n")
        lines = []
        for model in MODELS:
            for method in METHODS:
                cells = (auc(self[point(model, method, epsilon)]) for epsilon in EPSILONS)
                lines.append([model, method, *cells])
            lines.append([model, "not private", *[auc(self[reference(model)])] * len(EPSILONS)])
        print_table(["model", "method", *(f"ε {epsilon:g}" for epsilon in EPSILONS)], lines)
        print()
        lines = [[f"{a.mean('parameters'):,.0f}", auc(a), auc(b)] for a, b in self.by_size()]
        print_table(["the MLP's weights", f"ε {SIZED_EPSILON}", "not private"], lines)

    def draw(self, panels: list[Axes]) -> None:
        *by_model, by_split, by_size = panels
        for model, panel in zip(MODELS, by_model, strict=True):
            for method, marker in zip(METHODS, MARKERS, strict=False):
                losses = [self.loss(model, method, epsilon) for epsilon in EPSILONS]
                panel.plot(EPSILONS, losses, marker=marker, label=method)
            panel.set(title=f"{self.log}: {model.upper()}", xlabel="ε", xticks=EPSILONS)
            panel.set_ylabel("relative AUC loss, %")
        for epsilon, style in zip(EPSILONS, (":", "--", "-"), strict=False):
            losses = [self.loss("mlp", method, epsilon) for method in SPLITS.values()]
            by_split.plot(
                list(SPLITS), losses, style, color="0.2", marker=".", label=f"ε {epsilon}"
            )
        by_split.set(title=f"{self.log}: MLP by split", xlabel="split", xticks=list(SPLITS))
        by_split.set_ylabel("relative AUC loss, %")
        by_split.legend(frameon=False)
        private, plain = zip(*self.by_size(), strict=True)
        weights = [setting.mean("parameters") for setting in private]
        for settings, title, color in (
            (private, f"ε {SIZED_EPSILON}", "C1"),
            (plain, "not private", "0.5"),
        ):
            by_size.plot(weights, [s.mean("auc") for s in settings], ".-", color=color, label=title)
        by_size.set(title=f"{self.log}: MLP by size", xlabel="weights", ylabel="AUC", xscale="log")
        by_size.legend(frameon=False)
        for panel in panels:
            tidy(panel)


def plot(studies: list[Study], path: Path) -> None:
    figure = Figure(figsize=(13, 0.4 + 3 * len(studies)), dpi=100, layout="constrained")
    rows = figure.subplots(len(studies), len(MODELS) + 2, squeeze=False)
    for study, panels in zip(studies, rows, strict=True):
        study.draw(list(panels))
    legend = rows[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(METHODS), frameon=False)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("folder", type=Path)
@click.option("--log", "logs", type=click.Choice(list(REPEATS)), multiple=True)
@click.option("--plot", "image", type=Path, help="Draw the paper's plots.")
def main(data: Path, folder: Path, logs: tuple[str, ...], image: Path | None) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    studies = [Study(data, log, folder) for log in logs or REPEATS]
    for study in studies:
        study.report()
    if image:
        plot(studies, image)


if __name__ == "__main__":
    main()
