"""Labels that are late, randomized or only in totals, and rows that consent, on the real logs.

    python -m benchmarks.label_sources DATA

DATA has logs/ with its reference.json, as datasets/real-logs.md describes. Runs are unseeded, have
the default settings, and are scored on the test rows' true and final labels.
"""

from benchmarks.timing import print_table  # isort: skip

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import dpads
from benchmarks.logs import open_log
from benchmarks.real_logs import DELTA, shown
from dpads.methods import catalog
from dpads.metrics import streamed_metrics

# A log's last so many training days, and its label's window.
LATE = {"airbnb": (550, "365d"), "globo": (2, "24h")}
TOTALS = ("adkdd", "claims", "airbnb")

# A log, a setting, and a function from a repeat's number to the test rows' predictions.
Case = tuple[str, str, Callable[[int], np.ndarray]]


def read(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame, dpads.Schema]:
    train, test, schema = open_log(data, name)
    return pd.read_parquet(train), pd.read_parquet(test), schema


def with_label(schema: dpads.Schema, **settings: Any) -> dpads.Schema:
    return replace(schema, columns=(replace(schema.label, **settings), *schema.without_labels))


def all_public(schema: dpads.Schema) -> dpads.Schema:
    """But for the label and the user's id."""
    columns = (
        c if c.kind in ("label", "user") else replace(c, role="public") for c in schema.columns
    )
    return replace(schema, columns=tuple(columns))


def trained(rows: pd.DataFrame, schema: dpads.Schema, fit: Any = None, **given: Any) -> dpads.Run:
    settings = {"method": "hybrid-plus", "delta": DELTA, **given}
    trainer = catalog.make_trainer(catalog.make_model(schema, settings), settings, schema)
    return trainer.fit(rows, verbose=False, **(fit or {}))


def late(data: Path) -> Iterator[Case]:
    """As known when the test rows begin."""
    for name, (days, window) in LATE.items():
        train, test, schema = read(data, name)
        now = test.time.min()
        train = train[train.time >= now - pd.Timedelta(days=days)]
        known = train.assign(**{schema.label.name: (train.conversion_time <= now).astype(int)})
        own = with_label(schema, time="conversion_time", window=window)
        runs = {
            "all labels, as if waited for": partial(trained, train, schema),
            "the delay ignored": partial(trained, known, schema),
            "late": partial(trained, train, own, {"as_of": now}),
        }
        if name == "airbnb":
            runs["the delay ignored, dp-sgd"] = partial(runs["the delay ignored"], method="dp-sgd")
            runs["late, dp-sgd"] = partial(runs["late"], method="dp-sgd")
            runs["late, mlp"] = partial(runs["late"], model="mlp")
        for title, run in runs.items():
            yield name, f"{title}, ε 4", lambda _, run=run, test=test: run(epsilon=4).predict(test)


def totals(data: Path) -> Iterator[Case]:
    def predicted(name: str, epsilon: float, _: int) -> np.ndarray:
        train, test, schema = read(data, name)
        impressions = train.drop(columns=schema.label.name)
        plan = dpads.plan_totals(impressions, all_public(schema), epsilon)
        run = dpads.fit_totals(impressions, plan, plan.simulate(train), verbose=False)
        return run.predict(test)

    for epsilon in (1, 4):
        for name in TOTALS:
            yield name, f"totals, ε {epsilon}", partial(predicted, name, epsilon)


def randomized(data: Path) -> Iterator[Case]:
    train, test, schema = read(data, "adkdd")
    told = with_label(schema, randomized=2.0)

    def predicted(own: dpads.Schema, settings: dict[str, Any], repeat: int) -> np.ndarray:
        flips = np.random.default_rng(repeat).random(len(train)) < told.label.flip_chance
        return trained(train.assign(click=train.click ^ flips), own, **settings).predict(test)

    cases: dict[str, Any] = {
        "taken as true": (all_public(schema), {"method": "non-private"}),
        "all columns public": (all_public(told), {}),
        "sensitive columns at ε 4": (told, {"epsilon": 4}),
        "sensitive columns at ε 4, dp-sgd": (told, {"epsilon": 4, "method": "dp-sgd"}),
        "public columns alone, rr": (told, {"method": "rr"}),
    }
    for title, case in cases.items():
        yield "adkdd", f"randomized at ε 2, {title}", partial(predicted, *case)


def consent(data: Path) -> Iterator[Case]:
    """A third of the users consent: any third, or more often those who buy in bulk."""
    train, test, schema = read(data, "retail")
    own = replace(schema, columns=(*schema.columns, dpads.Column("agreed", "consent", "public")))
    ranks = train.groupby("customer").bulk.mean().rank(pct=True)
    strangers = test.assign(customer=-1)

    def rows(tilt: float, repeat: int) -> pd.DataFrame:
        chances = (1 + tilt * (2 * ranks - 1)) / 3
        return train.assign(
            agreed=train.customer.map(chances > np.random.default_rng(repeat).random(ranks.size))
        )

    def alone(tilt: float, unit: str, repeat: int) -> np.ndarray:
        consenting = rows(tilt, repeat).query("agreed")
        return trained(consenting, schema, {"unit": unit}, method="non-private").predict(test)

    def both(tilt: float, scored: pd.DataFrame, repeat: int) -> np.ndarray:
        return trained(rows(tilt, repeat), own, epsilon=1).predict(scored)

    yield "retail", "no consent, ε 1", lambda _: trained(train, schema, epsilon=1).predict(test)
    for who, tilt in {"any third": 0.0, "a chosen third": 0.8}.items():
        yield "retail", f"{who} alone, with their ids", partial(alone, tilt, "row")
        yield "retail", f"{who} alone, without ids", partial(alone, tilt, "user")
        yield "retail", f"{who} consents, ε 1", partial(both, tilt, test)
        yield "retail", f"{who} consents, ε 1, served without ids", partial(both, tilt, strangers)


SOURCES = {source.__name__: source for source in (late, totals, randomized, consent)}


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--source", "sources", type=click.Choice(list(SOURCES)), multiple=True)
@click.option("--repeats", default=3, show_default=True)
def main(data: Path, sources: tuple[str, ...], repeats: int) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    references = json.loads((data / "logs" / "reference.json").read_text())
    lines = []
    for source in sources or SOURCES:
        for name, title, predicted in SOURCES[source](data):
            _, test, schema = open_log(data, name)
            labels = pd.read_parquet(test)[schema.label.name].to_numpy(float)
            runs = pd.DataFrame(streamed_metrics([(labels, predicted(n))]) for n in range(repeats))
            constant, best = (references[name][f"{n}_log_loss"] for n in ("constant", "best"))
            kept = 100 * (constant - runs.log_loss) / (constant - best)
            figures = (
                shown(runs.log_loss, ".4f"),
                shown(kept, ".1f"),
                shown(runs.calibration, ".3f"),
            )
            lines.append([name, title, *figures])
    print_table(["log", "labels", "log loss", "information kept, %", "mean"], lines)


if __name__ == "__main__":
    main()
