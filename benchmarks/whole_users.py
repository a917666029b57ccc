"""Information kept by user on real logs, with each user's history and without.

    python -m benchmarks.whole_users DATA results.jsonl

DATA is as for `benchmarks.real_logs`, and its logs/reference.json gives the constant and the best
log losses. With the training rows as history, the best is that of a model with the user's id.
Without, it is that of a model without the id. Runs are unseeded, and finished ones are kept in the
results file.
"""

from benchmarks.timing import print_table  # isort: skip

import json
import logging
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import dpads
from benchmarks.logs import open_log
from benchmarks.real_logs import DELTA, shown

LOGS = ("retail", "movielens", "retail_later", "ebnerd", "globo")
# Each score's best log loss in the reference.
SCORES = {"with history": "best_log_loss", "without": "no_user_log_loss"}


def run(data: Path, log: str, epsilon: float) -> dict[str, Any]:
    train, test, schema = open_log(data, log)
    began = time.perf_counter()
    trainer = dpads.HybridPlus(dpads.LinearModel(schema), epsilon, DELTA)
    trained = trainer.fit(train, test, verbose=False, unit="user")
    return {
        "log": log,
        "epsilon": epsilon,
        "seconds": round(time.perf_counter() - began, 1),
        "without": trained.metrics,
        "with history": trained.evaluate(test, history=train),
        "offsets": trained.settings["offsets"],
    }


def report(results: list[dict], references: dict[str, dict]) -> None:
    logs = [log for log in LOGS if any(r["log"] == log for r in results)]
    lines: dict[str, list] = {score: [] for score in (*SCORES, "mean prediction over the rate")}
    for epsilon in sorted({r["epsilon"] for r in results}):
        by_log = [[r for r in results if (r["log"], r["epsilon"]) == (x, epsilon)] for x in logs]
        for score in SCORES:
            kept = [[information_kept(r, score, references) for r in runs] for runs in by_log]
            mean = f"{np.mean([np.mean(runs) for runs in kept]):.1f}" if all(kept) else ""
            lines[score].append([f"{epsilon:g}", mean, *(shown(runs, ".1f") for runs in kept)])
        means = (shown([r["without"]["calibration"] for r in runs], ".2f") for runs in by_log)
        lines["mean prediction over the rate"].append([f"{epsilon:g}", "", *means])
    print_table(["", "ε", "mean", *logs], [[k, *line] for k, own in lines.items() for line in own])


def information_kept(result: dict, score: str, references: dict[str, dict]) -> float:
    reference = references[result["log"]]
    constant = reference["constant_log_loss"]
    return 100 * (constant - result[score]["log_loss"]) / (constant - reference[SCORES[score]])


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("results", type=click.Path(path_type=Path))
@click.option("--log", "logs", type=click.Choice(LOGS), multiple=True, default=LOGS)
@click.option("--epsilon", "epsilons", type=float, multiple=True, default=(1.0, 4.0))
@click.option("--repeats", default=3, show_default=True)
def main(data: Path, results: Path, logs: tuple, epsilons: tuple, repeats: int) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    references = json.loads((data / "logs" / "reference.json").read_text())
    results.touch()
    done = [json.loads(line) for line in results.read_text().splitlines()]
    for log in logs:
        for epsilon in epsilons:
            found = sum((r["log"], r["epsilon"]) == (log, epsilon) for r in done)
            for _ in range(found, repeats):
                done.append(run(data, log, epsilon))
                with results.open("a") as file:
                    file.write(json.dumps(done[-1]) + "\n")
    report(done, references)


if __name__ == "__main__":
    main()
