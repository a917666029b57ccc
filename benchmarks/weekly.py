"""A replay of weekly retraining: five ways to keep a model up to date, and what each costs.

    python -m benchmarks.weekly DATA

DATA is as for real_logs.py. A log's training and test rows are put together, and its last weeks are
counted back from its last row. Each week is scored by a model that has seen earlier rows only. All
strategies start from one model, trained on the rows before the first of those weeks.

Every training and every calibration spends --epsilon. A strategy's total is for a row, over all
the models that it released, and comes from their statements.
"""

from benchmarks.timing import print_table  # isort: skip

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import pandas as pd

import dpads
from benchmarks.logs import TIMED_LOGS, open_log
from benchmarks.real_logs import DELTA
from dpads.metrics import streamed_metrics
from dpads.privacy.statements.lineage import side_by_side
from dpads.privacy.statements.statement import round_up

WEEK = pd.Timedelta(weeks=1)


@dataclass(frozen=True)
class Replay:
    """A log by week. Week 0 is the first that is scored, and earlier ones are negative."""

    rows: pd.DataFrame
    week_of_row: pd.Series
    weeks: int
    schema: dpads.Schema
    epsilon: float

    @classmethod
    def of(cls, data: Path, log: str, weeks: int, epsilon: float) -> "Replay":
        train, test, schema = open_log(data, log)
        rows = pd.concat(map(pd.read_parquet, (train, test)), ignore_index=True)
        times = rows[schema.find("time").name]
        week_of_row = weeks - 1 - (times.max() - times) // WEEK
        if not set(range(weeks)) < set(week_of_row):
            raise click.UsageError(
                f"{log} needs rows in each of its last {weeks} weeks, and before."
            )
        return cls(rows, week_of_row, weeks, schema, epsilon)

    def during(self, week: int) -> pd.DataFrame:
        return self.rows[self.week_of_row == week]

    def before(self, week: int) -> pd.DataFrame:
        return self.rows[self.week_of_row < week]

    def train(self, rows: pd.DataFrame, **start: object) -> dpads.Run:
        trainer = dpads.HybridPlus(dpads.LinearModel(self.schema), self.epsilon, DELTA)
        return trainer.fit(rows, verbose=False, unit="row", **start)


# Each strategy takes the first model, and yields the model for each later week.
Strategy = Callable[[Replay, dpads.Run], Iterator[dpads.Run]]


def never_retrained(replay: Replay, first: dpads.Run) -> Iterator[dpads.Run]:
    for _ in range(1, replay.weeks):
        yield first


def new_on_all_rows(replay: Replay, first: dpads.Run) -> Iterator[dpads.Run]:
    for week in range(1, replay.weeks):
        yield replay.train(replay.before(week))


def warm_on_new_week(replay: Replay, run: dpads.Run) -> Iterator[dpads.Run]:
    for week in range(1, replay.weeks):
        run = replay.train(replay.during(week - 1), init_from=run, init_data="disjoint")
        yield run


def warm_on_all_rows(replay: Replay, run: dpads.Run) -> Iterator[dpads.Run]:
    for week in range(1, replay.weeks):
        run = replay.train(replay.before(week), init_from=run)
        yield run


def calibrated_on_new_week(replay: Replay, first: dpads.Run) -> Iterator[dpads.Run]:
    for week in range(1, replay.weeks):
        rows = replay.during(week - 1)
        yield dpads.calibrate(
            first, rows, replay.epsilon, DELTA, init_data="disjoint", verbose=False
        )


def largest(runs: list[dpads.Run]) -> float:
    """The total of runs of which the last includes all others, or which read different weeks."""
    return max(run.privacy.epsilon for run in runs)


def composed(runs: list[dpads.Run]) -> float:
    """The total of unrelated runs that all read the oldest rows, as in `dpads account runs`."""
    return side_by_side([(str(n), run.privacy) for n, run in enumerate(runs)], DELTA).epsilon


STRATEGIES: dict[str, tuple[Strategy, Callable[[list[dpads.Run]], float]]] = {
    "never retrained": (never_retrained, largest),
    "a new model on all earlier rows": (new_on_all_rows, composed),
    "a warm start on the new week": (warm_on_new_week, largest),
    "a warm start on all earlier rows": (warm_on_all_rows, largest),
    "the first model, calibrated on the new week": (calibrated_on_new_week, largest),
}


def scores(replay: Replay, predicted: list[np.ndarray]) -> list[str]:
    """The log loss and the mean over the rate of all weeks, and the range of the weeks' means."""
    label = replay.schema.label.name
    labels = [replay.during(week)[label].to_numpy(float) for week in range(replay.weeks)]
    weeks = list(zip(labels, predicted, strict=True))
    metrics = streamed_metrics(weeks)
    ratios = [own.mean() / truth.mean() for truth, own in weeks]
    return [
        f"{metrics['log_loss']:.4f}",
        f"{metrics['calibration']:.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    ]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--log", type=click.Choice(TIMED_LOGS), default="retail_later", show_default=True)
@click.option("--weeks", type=click.IntRange(2), default=10, show_default=True)
@click.option("--epsilon", default=1.0, show_default=True)
def main(data: Path, log: str, weeks: int, epsilon: float) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    replay = Replay.of(data, log, weeks, epsilon)
    history = replay.before(0)
    first = replay.train(history)
    later = len(replay.rows) - len(history)
    print(f"{len(history):,} rows, then {weeks} weeks of {later:,} in all; δ {DELTA:g}.\n")
    lines = []
    for name, (strategy, total) in STRATEGIES.items():
        runs = [first, *strategy(replay, first)]
        predicted = [run.predict(replay.during(week)) for week, run in enumerate(runs)]
        lines.append([name, *scores(replay, predicted), round_up(total(runs))])
    print_table(["strategy", "log loss", "mean over rate", "in single weeks", "total ε"], lines)


if __name__ == "__main__":
    main()
