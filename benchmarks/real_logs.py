"""Log loss, information kept, AUC and calibration on real logs, at row level.

    python -m benchmarks.real_logs DATA results.jsonl

DATA has logs/ and criteo/, as datasets/real-logs.md describes. Runs are unseeded. Finished ones are
kept in the results file, so the command can be started again.

The constant predicts the training rows' rate on a timed log, and the test rows' on a random one.
The best is the lowest log loss of LightGBM, the non-private towers, and the log's `best_log_loss`
in DATA/logs/reference.json, if there is one. With fewer of those, the shares may be too high.
The peers run if `lightgbm` and `interpret-core` are installed.
"""

from benchmarks.timing import print_table  # isort: skip

import json
import logging
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import special

from benchmarks import log_peers
from benchmarks.logs import CHANGING_IDS, LOGS, OTHER_LABELS, RANDOM_LOGS, TIMED_LOGS, open_log
from dpads.data.ads.reader import columns_for, read_table
from dpads.data.table import Table
from dpads.methods import catalog
from dpads.metrics import streamed_metrics
from dpads.reports.page import MARKERS, tidy

EPSILONS = (0.25, 1.0, 4.0)
DELTA = 1e-6
METHODS = {
    "default": {"method": "hybrid-plus", "model": "linear"},
    "mlp": {"method": "hybrid-plus", "model": "mlp"},
    "dcn": {"method": "hybrid-plus", "model": "dcn"},
    "deepfm": {"method": "hybrid-plus", "model": "deepfm"},
    "towers alone": {"method": "hybrid-plus", "model": "mlp", "wide_share": 0},
    "hybrid": {"method": "hybrid", "model": "mlp"},
    "dp-sgd": {"method": "dp-sgd", "model": "mlp"},
    "hybrid, fm": {"method": "hybrid", "model": "fm"},
    "dp-sgd, fm": {"method": "dp-sgd", "model": "fm"},
    "rr": {"method": "rr", "model": "mlp"},
}
REFERENCES = {
    "non-private": {"method": "non-private", "model": "linear"},
    "non-private towers": {"method": "non-private", "model": "mlp", "wide_share": 0},
}
ALL_METHODS = (*METHODS, "DP-EBM", *REFERENCES, "LightGBM")
GROUPS = {"timed": TIMED_LOGS, "random": RANDOM_LOGS}
PLOTTED = {"default": "dpads's default", "DP-EBM": "DP-EBM, which protects every column"}
# The lowest log loss of these, and of reference.json, counts as all of the information.
BEST = ("LightGBM", "non-private towers")

Cell = tuple[str, float | None]  # A method and its epsilon.


class Log:
    """One of the benchmark's logs, and the runs on it."""

    def __init__(self, data: Path, name: str) -> None:
        self.name = name
        self.train, self.test, self.schema = open_log(data, self.name)

    def run(self, method: str, epsilon: float | None) -> dict[str, Any]:
        """One run's seconds and test metrics."""
        is_peer = method in log_peers.PACKAGES
        result = self._run_peer(method, epsilon) if is_peer else self._run_dpads(method, epsilon)
        if self.name in TIMED_LOGS:
            result["training_rate"] = float(self._labels(self.train).mean())
        return result

    def _run_dpads(self, method: str, epsilon: float | None) -> dict[str, Any]:
        """Trains from the files with `Trainer.fit`, as `dpads train` does."""
        budget = {"epsilon": epsilon, "delta": DELTA} if epsilon else {}
        settings = {**(METHODS | REFERENCES)[method], **budget}
        began = time.perf_counter()
        trainer = catalog.make_trainer(catalog.make_model(self.schema, settings), settings)
        run = trainer.fit(self.train, self.test, verbose=False, unit="row")
        result = {"seconds": round(time.perf_counter() - began, 1), **run.metrics}
        if self.name in CHANGING_IDS:
            result["unseen"] = self.unseen_ratios(run.predict(self.test))
        return result

    def _run_peer(self, method: str, epsilon: float | None) -> dict[str, Any]:
        began = time.perf_counter()
        train, test = self.tables
        if epsilon:
            predicted = log_peers.dp_ebm(train, test, self.schema, epsilon, DELTA)
        else:
            predicted = log_peers.lightgbm(train, test, self.schema)
        seconds = round(time.perf_counter() - began, 1)
        return {"seconds": seconds, **streamed_metrics([(test.labels, predicted)])}

    def unseen_ratios(self, predicted: np.ndarray) -> dict[str, float]:
        """By column, the mean prediction over the rate in the test rows whose id is new."""
        columns = list(CHANGING_IDS[self.name])
        known = pd.read_parquet(self.train, columns=columns)
        ids = pd.read_parquet(self.test, columns=columns)
        labels = self._labels(self.test)
        ratios = {}
        for column in columns:
            is_new = ~ids[column].isin(known[column].unique()).to_numpy()
            ratios[column] = float(predicted[is_new].mean() / labels[is_new].mean())
        return ratios

    def _labels(self, path: Path) -> np.ndarray:
        return pd.read_parquet(path, columns=[self.schema.label.name]).to_numpy(float)[:, 0]

    @cached_property
    def tables(self) -> tuple[Table, Table]:
        """The encoded rows, of which the training rows have their times on a timed log."""
        also = [self.schema.find("time").name] if self.name in TIMED_LOGS else []
        train = read_table(self.train, self.schema, columns_for(self.schema, also=also))
        return train, read_table(self.test, self.schema)


def cells_of(log: str, epsilons: Sequence[float]) -> list[Cell]:
    """All that can be run on a log. The peers take one binary label."""
    peers = log_peers.installed() if log in LOGS else []
    cells: list[Cell] = [(method, epsilon) for method in METHODS for epsilon in epsilons]
    if "DP-EBM" in peers:
        cells += [("DP-EBM", epsilon) for epsilon in epsilons]
    cells += [(reference, None) for reference in REFERENCES]
    if "LightGBM" in peers:
        cells.append(("LightGBM", None))
    return cells


def run_log(
    data: Path, name: str, cells: Sequence[Cell], repeats: int, done: list[dict]
) -> Iterator[dict[str, Any]]:
    """Yields each run of a log that is not among those `done`."""
    log = Log(data, name)
    for method, epsilon in cells:
        found = len(values(done, "seconds", name, method, epsilon))
        for _ in range(found, 1 if method == "LightGBM" else repeats):
            yield {"log": name, "method": method, "epsilon": epsilon, **log.run(method, epsilon)}


def values(results: list[dict], metric: str, log: str, method: str, epsilon: float | None) -> list:
    cell = (log, method, epsilon)
    return [r[metric] for r in results if (r["log"], r["method"], r["epsilon"]) == cell]


def best_losses(results: list[dict], data: Path) -> dict[str, float]:
    """By log, the lowest test log loss of a model without privacy."""
    path = data / "logs" / "reference.json"
    given = json.loads(path.read_text()) if path.exists() else {}
    best = {}
    for log in LOGS:
        measured = (values(results, "log_loss", log, method, None) for method in BEST)
        losses = [np.mean(own) for own in measured if own]
        entry = "adkdd-sale" if log == "sale" else log
        if entry in given:
            losses.append(given[entry]["best_log_loss"])
        if losses:
            best[log] = min(losses)
    return best


def information_kept(
    results: list[dict], best: dict[str, float], log: str, method: str, epsilon: float | None
) -> np.ndarray:
    """Each run's 100 (constant - model) / (constant - best), in test log loss."""
    of = partial(values, results, log=log, method=method, epsilon=epsilon)
    losses = np.array(of("log_loss"))
    if not (losses.size and log in best):
        return np.array([])
    rate = of("positive_rate")[0]
    guess = of("training_rate")[0] if log in TIMED_LOGS else rate
    constant = -special.xlogy([rate, 1 - rate], [guess, 1 - guess]).sum()
    return 100 * (constant - losses) / (constant - best[log])


def shown(numbers: Sequence[float], form: str) -> str:
    if not len(numbers):
        return ""
    spread = f" ± {np.std(numbers, ddof=1):{form}}" if len(numbers) > 1 else ""
    return f"{np.mean(numbers):{form}}{spread}"


def report_other_labels(results: list[dict]) -> None:
    names = ("log_loss", "auc", "poisson_deviance", "r2", "calibration")
    lines = []
    for log, method, epsilon in dict.fromkeys(
        (r["log"], r["method"], r["epsilon"]) for r in results
    ):
        for label in OTHER_LABELS[log][1]:
            runs = values(results, label.name, log, method, epsilon)
            numbers = (shown([run[name] for run in runs if name in run], ".4f") for name in names)
            lines.append([log, label.name, method, f"{epsilon:g}" if epsilon else "", *numbers])
    print_table(["log", "label", "method", "ε", "log loss", "AUC", "deviance", "R²", "mean"], lines)


def cells_in(results: list[dict]) -> list[Cell]:
    cells = {(r["method"], r["epsilon"]) for r in results}
    return sorted(cells, key=lambda cell: (ALL_METHODS.index(cell[0]), cell[1] or 0))


def logs_in(results: list[dict]) -> list[str]:
    found = {r["log"] for r in results}
    return [log for log in LOGS if log in found]


def report_kept(results: list[dict], best: dict[str, float]) -> None:
    """A table for each group of logs. It has a mean where all of the group were run."""
    found = logs_in(results)
    others = [log for log in found if log not in (*TIMED_LOGS, *RANDOM_LOGS)]
    for group, members in {**GROUPS, "other": others}.items():
        logs = [log for log in members if log in found]
        lines = []
        for method, epsilon in cells_in([r for r in results if r["log"] in logs]):
            kept = [information_kept(results, best, log, method, epsilon) for log in logs]
            means = [runs.mean() for runs in kept if runs.size]
            has_mean = group in GROUPS and len(means) == len(members)
            mean = f"{np.mean(means):.1f}" if has_mean else ""
            numbers = (shown(runs, ".1f") for runs in kept)
            lines.append([method, f"{epsilon:g}" if epsilon else "", mean, *numbers])
        if lines:
            print(f"Information kept on the {group} logs, in %:\n")
            print_table(["method", "ε", "mean", *logs], lines)
            print()
    print("The best log losses:", ", ".join(f"{log} {loss:.4f}" for log, loss in best.items()))


def report_unseen(results: list[dict]) -> None:
    """The mean prediction over the rate, in the test rows whose id was not in training."""
    lines = []
    for log in logs_in(results):
        for method, epsilon in cells_in(results):
            runs = values(results, "unseen", log, method, epsilon)
            for column in runs[0] if runs else ():
                ratio = shown([run[column] for run in runs], ".2f")
                lines.append([log, column, method, f"{epsilon:g}" if epsilon else "", ratio])
    print_table(["log", "unseen id", "method", "ε", "mean prediction over the rate"], lines)


def report_metrics(results: list[dict]) -> None:
    forms = {
        "log_loss": ".4f",
        "auc": ".4f",
        "calibration_slope": ".2f",
        "calibration": ".2f",
        "seconds": ".0f",
    }
    lines = []
    for log in logs_in(results):
        for method, epsilon in cells_in(results):
            of = partial(values, results, log=log, method=method, epsilon=epsilon)
            if of("auc"):
                numbers = (shown(of(metric), form) for metric, form in forms.items())
                lines.append([log, method, f"{epsilon:g}" if epsilon else "", *numbers])
    print_table(["log", "method", "ε", "log loss", "AUC", "slope", "mean", "seconds"], lines)


def plot(results: list[dict], best: dict[str, float], path: Path) -> None:
    """The information kept on each timed log, against epsilon."""
    figure = Figure(figsize=(10, 3.1), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(TIMED_LOGS), sharey=True)
    for panel, log in zip(panels, TIMED_LOGS, strict=True):
        kept = partial(information_kept, results, best, log)
        for (method, title), marker in zip(PLOTTED.items(), MARKERS, strict=False):
            epsilons = [epsilon for epsilon in EPSILONS if kept(method, epsilon).size]
            means = [kept(method, epsilon).mean() for epsilon in epsilons]
            panel.plot(epsilons, means, marker=marker, label=title)
        for level in kept("LightGBM", None):
            panel.axhline(level, color="grey", linestyle="--", label="LightGBM without privacy")
        panel.set(title=log, xlabel="ε (smaller is more private)", xscale="log")
        panel.set_xticks(EPSILONS, [f"{epsilon:g}" for epsilon in EPSILONS])
        panel.minorticks_off()
        tidy(panel)
    panels[0].set_ylim(bottom=min(0, panels[0].get_ylim()[0]))
    panels[0].set_ylabel("gain on later rows, % of the best")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("results", type=click.Path(path_type=Path))
@click.option("--log", "logs", multiple=True, help="Such as retail. [default: all]")
@click.option("--method", "methods", type=click.Choice(ALL_METHODS), multiple=True)
@click.option("--epsilon", "epsilons", type=float, multiple=True, default=EPSILONS)
@click.option("--repeats", default=3, show_default=True)
@click.option("--plot", "image", type=click.Path(path_type=Path), help="Draw the README's picture.")
def main(
    data: Path,
    results: Path,
    logs: tuple,
    methods: tuple,
    epsilons: tuple,
    repeats: int,
    image: Path | None,
) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    results.touch()

    def read() -> list[dict]:
        return [json.loads(line) for line in results.read_text().splitlines()]

    for log in logs or (*LOGS, *OTHER_LABELS):
        cells = [cell for cell in cells_of(log, epsilons) if not methods or cell[0] in methods]
        for result in run_log(data, log, cells, repeats, read()):
            with results.open("a") as file:
                file.write(json.dumps(result) + "\n")
    binary = [result for result in read() if result["log"] not in OTHER_LABELS]
    best = best_losses(binary, data)
    report_kept(binary, best)
    print()
    report_unseen([result for result in binary if "unseen" in result])
    print()
    report_metrics(binary)
    print()
    report_other_labels([result for result in read() if result["log"] in OTHER_LABELS])
    if image:
        plot(binary, best, image)


if __name__ == "__main__":
    main()
