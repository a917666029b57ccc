"""A user's own Keras 3 models: the manual's example on adkdd, and two over a user's history.

    python -m benchmarks.own_model DATA

It needs Python 3.12 or later, and keras-rs. The histories are synthetic. A time is a whole `fit`,
with its checks and its tracing, and each figure is a median.
"""

from benchmarks.timing import machine, print_table  # isort: skip

import ast
import json
import logging
import re
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

import dpads
from benchmarks.logs import open_log
from dpads import Column
from dpads.compat.keras import keras_3 as keras

MANUAL = Path(__file__).parents[1] / "docs" / "own-models.md"
ITEMS = 200
HISTORY = 10
HISTORIES = dpads.Schema(
    (
        Column("click", "label"),
        Column("item", "categorical", "public"),
        Column("history", "tokens", max_tokens=HISTORY),
    )
)


def manuals_example(schema: dpads.Schema) -> Any:
    """The first block's `make_model`, without the lines that use it."""
    block = ast.parse(re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[0])
    kept = (ast.Import, ast.ImportFrom, ast.FunctionDef)
    block.body = [node for node in block.body if isinstance(node, kept)]
    names: dict[str, Any] = {}
    exec(ast.unparse(block), names)
    return names["make_model"](schema)


def make_histories(rows: int, seed: int) -> pd.DataFrame:
    """An item has its own appeal, and more if the last one seen was of its kind."""
    rng = np.random.default_rng(seed)
    item = rng.zipf(1.3, rows) % ITEMS
    seen = rng.zipf(1.3, (rows, HISTORY)) % ITEMS
    lengths = rng.integers(1, HISTORY + 1, rows)
    last = seen[np.arange(rows), lengths - 1]
    logits = np.sin(item) + 2.0 * (last % 2 == item % 2) + 0.5 * np.cos(seen[:, 0]) - 2
    history = [list(own[:length] + 1) for own, length in zip(seen, lengths, strict=True)]
    clicks = rng.random(rows) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame({"click": clicks, "item": item + 1, "history": history})


def sequence_model(kind: str) -> Any:
    layers = keras.layers
    item = keras.Input((1,), name="item", dtype="int64")
    history = keras.Input((HISTORY,), name="history", dtype="int64")
    wanted = layers.Embedding(ITEMS + 1, 8)(item)
    seen = layers.Embedding(ITEMS + 1, 8, mask_zero=True)(history)
    if kind == "GRU":
        summary = layers.GRU(8)(seen)
    else:
        summary = layers.MultiHeadAttention(2, 4)(wanted, seen)[:, 0]
    hidden = layers.Concatenate()([wanted[:, 0], summary, wanted[:, 0] * summary])
    return keras.Model([item, history], layers.Dense(1)(layers.Dense(16, "relu")(hidden)))


def measure(
    trainers: Mapping[str, Callable[[], Any]], train: Any, test: Any, turns: int
) -> dict[str, np.ndarray]:
    """Each one's seconds and log loss. They take turns."""
    runs: dict[str, list] = {name: [] for name in trainers}
    for _ in range(turns):
        for name, make in trainers.items():
            began = time.perf_counter()
            run = make().fit(train, verbose=False, unit="row")
            runs[name].append((time.perf_counter() - began, run.evaluate(test)["log_loss"]))
    return {name: np.median(own, 0) for name, own in runs.items()}


def on_adkdd(data: Path, turns: int) -> None:
    train, test, schema = open_log(data, "adkdd")
    known = json.loads((data / "logs" / "reference.json").read_text("utf-8"))["adkdd"]
    constant, best = known["constant_log_loss"], known["best_log_loss"]

    def trainer(make: Callable, wide_share: float | None) -> dpads.HybridPlus:
        return dpads.HybridPlus(make(schema), 4, 1e-6, schema=schema, wide_share=wide_share)

    trainers = {
        f"{name}{', without a linear part' * (share == 0)}": partial(trainer, make, share)
        for share in (None, 0)
        for name, make in (("the manual's example", manuals_example), ("MLP", dpads.TwoTowerMLP))
    }
    print_table(
        ["adkdd, ε 4", "seconds", "information kept"],
        (
            [name, f"{seconds:.0f}", f"{(constant - loss) / (constant - best):.1%}"]
            for name, (seconds, loss) in measure(trainers, train, test, turns).items()
        ),
    )


def on_histories(rows: int, turns: int) -> None:
    def trainer(kind: str, epsilon: float | None, wide_share: float | None) -> Any:
        model = dpads.TwoTowerMLP(HISTORIES) if kind == "MLP" else sequence_model(kind)
        method = partial(dpads.HybridPlus, epsilon=epsilon) if epsilon else dpads.NonPrivate
        return method(model, schema=HISTORIES, wide_share=wide_share)

    ways = {"not private": (None, None), "ε 4": (4, None), "ε 4, without a linear part": (4, 0)}
    trainers = {
        f"{kind}, {way}": partial(trainer, kind, *settings)
        for kind in ("GRU", "attention", "MLP")
        for way, settings in ways.items()
    }
    found = measure(trainers, make_histories(rows, 0), make_histories(20_000, 1), turns)
    print_table(
        [f"{rows:,} synthetic histories", "seconds", "log loss"],
        ([name, f"{seconds:.1f}", f"{loss:.3f}"] for name, (seconds, loss) in found.items()),
    )


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--part", "parts", type=click.Choice(["adkdd", "histories"]), multiple=True)
@click.option("--rows", default=22_000, show_default=True, help="Of the histories.")
@click.option("--turns", default=3, show_default=True)
def main(data: Path, parts: tuple[str, ...], rows: int, turns: int) -> None:
    if not keras:
        raise click.UsageError("Keras 3 comes with Python 3.12 and later.")
    logging.getLogger("dpads").setLevel(logging.ERROR)
    print(f"{machine()}, Keras {keras.__version__}\n")
    if "adkdd" in parts or not parts:
        on_adkdd(data, turns)
    if "histories" in parts or not parts:
        on_histories(rows, turns)


if __name__ == "__main__":
    main()
