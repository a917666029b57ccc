"""How long each export takes to score 500 candidates, and how far ONNX is from `predict`.

    python -m benchmarks.serving DATA --earlier OTHER_CHECKOUT

The times are of the default model of Criteo's 39 columns, called from Python. The other checkout
trains and exports its own default model.
"""

from benchmarks.timing import machine, median_seconds, print_table  # isort: skip

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
import pandas as pd
import tensorflow as tf

import dpads
from benchmarks.logs import LOGS, OTHER_LABELS, open_log
from benchmarks.stock_models import own_model
from dpads.compat.keras import keras

CANDIDATES = 500
MODELS = {"linear": dpads.LinearModel, "MLP": dpads.TwoTowerMLP}


def session_of(run: dpads.Run, path: Path) -> Callable[[dict], list[np.ndarray]]:
    run.export(path, "onnx")
    return partial(onnxruntime.InferenceSession(path).run, None)


def call_of(folder: Path, inputs: dict[str, np.ndarray]) -> Callable[[], object]:
    model = tf.saved_model.load(str(folder))
    tensors = {name: tf.constant(values) for name, values in inputs.items()}
    return lambda: [own.numpy() for own in model.signatures["serving_default"](**tensors).values()]


def plain_call(model: keras.Model, folder: Path, encoded: dict) -> Callable[[], object]:
    specs = [tf.TensorSpec((None, own.shape[1]), name=name) for name, own in encoded.items()]
    serve = tf.function(lambda public, sensitive: model([public, sensitive]), input_signature=specs)
    tf.saved_model.save(model, str(folder), serve)
    return call_of(folder, encoded)


def dense_model(schema: dpads.Schema) -> keras.Model:
    inputs = [keras.Input((width,)) for width in schema.widths]
    hidden = keras.layers.Concatenate()(inputs)
    for units in (128, 128):
        hidden = keras.layers.Dense(units, "relu")(hidden)
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))


def times(data: Path, scratch: Path, earlier: Path | None, turns: int) -> None:
    train, test, schema = open_log(data, "criteo")
    texts = {column.name: str for column in schema.features if column.holds_ids}
    names = [column.name for column in schema.columns]
    frame = pd.read_csv(test, sep="\t", names=names, dtype=texts, nrows=CANDIDATES)
    raw = {
        c.name: frame[c.name].fillna("").to_numpy(object)
        if c.holds_ids
        else np.float32(frame[c.name])
        for c in schema.features
    }
    of_one_user = raw | {column.name: raw[column.name][:1] for column in schema.sensitive}
    run = dpads.HybridPlus(dpads.LinearModel(schema), 4).fit(train, verbose=False)
    run.export(scratch / "raw")
    encoded = run.schema.encode(frame)
    calls = {
        "ONNX, encoded": partial(session_of(run, scratch / "model.onnx"), encoded),
        "a plain Keras MLP with embeddings, encoded": plain_call(
            own_model(16_384), scratch / "stock", {k: np.abs(v) for k, v in encoded.items()}
        ),
        "two dense Keras layers alone, encoded": plain_call(
            dense_model(schema), scratch / "dense", encoded
        ),
        "SavedModel, raw": call_of(scratch / "raw", raw),
        "SavedModel, raw, one user": call_of(scratch / "raw", of_one_user),
        "`Schema.encode`": partial(run.schema.encode, frame),
    }
    if earlier:
        program = [sys.executable, "-m", "dpads"]
        command = partial(subprocess.run, check=True, capture_output=True, cwd=earlier)
        command = partial(command, env=os.environ | {"PYTHONPATH": str(earlier.resolve())})
        command([*program, "train", train.resolve(), "--epsilon=4", "--out", scratch / "run"])
        command([*program, "export", scratch / "run", "--out", scratch / "earlier"])
        calls["the other checkout's SavedModel, raw"] = call_of(scratch / "earlier", raw)
    seconds = median_seconds(calls, turns, calls=50, warm_up=5)
    rows = ([name, f"{1000 * own:.2f}"] for name, own in seconds.items())
    print_table([f"{CANDIDATES} candidates", "ms"], rows)


def gaps(data: Path, scratch: Path, log: str) -> list[str]:
    """For each model, the largest difference. Above 1 it is relative."""
    train, test, schema = open_log(data, log)
    found = [log]
    for name, make in MODELS.items():
        trainer = dpads.HybridPlus(make(schema), 4, **({} if name == "linear" else {"epochs": 0.2}))
        run = trainer.fit(train, verbose=False, unit="row")
        served = session_of(run, scratch / f"{log} {name}")(run.schema.encode(test))
        predicted = np.reshape(run.predict(test), (-1, len(served))).T
        found.append(f"{np.max(np.abs(served - predicted) / np.maximum(predicted, 1)):.0e}")
    return found


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--earlier", type=click.Path(exists=True, path_type=Path), help="Another checkout.")
@click.option("--part", "parts", type=click.Choice(["times", "gaps"]), multiple=True)
@click.option("--log", "logs", type=click.Choice([*LOGS, *OTHER_LABELS]), multiple=True)
@click.option("--turns", default=9, show_default=True)
def main(data: Path, earlier: Path | None, parts: tuple, logs: tuple, turns: int) -> None:
    for library in ("dpads", "tensorflow", "absl"):
        logging.getLogger(library).setLevel(logging.ERROR)
    print(f"{machine()}, TensorFlow {tf.__version__}, onnxruntime {onnxruntime.__version__}\n")
    with tempfile.TemporaryDirectory() as scratch:
        if "times" in parts or not parts:
            times(data, Path(scratch), earlier, turns)
        if "gaps" in parts or not parts:
            rows = (gaps(data, Path(scratch), log) for log in logs or (*LOGS, *OTHER_LABELS))
            print_table(["ONNX against `predict`", *MODELS], rows)


if __name__ == "__main__":
    main()
