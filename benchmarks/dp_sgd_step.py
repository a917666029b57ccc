"""The default DP-SGD step beside non-private Keras, TF Privacy and Opacus, on synthetic rows.

dpads's step is the heaviest that `HybridPlus` plans: with gains, and beside a linear part. Its time
includes drawing the Poisson batch and the noise, and a step's share of all that the phase does once
or now and then. The others are handed a ready batch. It runs on either TensorFlow.
"""

from benchmarks.timing import machine, median_seconds, print_table  # isort: skip

import logging
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from itertools import takewhile
from types import ModuleType
from typing import NamedTuple

import click
import numpy as np
import tensorflow as tf

import dpads
from benchmarks.stock_models import (
    CROSS_RANK,
    DIM,
    NUMERICS,
    TABLES,
    UNITS,
    own_model,
    stock_inputs,
    stock_model,
)
from dpads.compat.keras import is_keras_3, keras, keras_3
from dpads.data.table import Table
from dpads.methods.job import central_job
from dpads.methods.learner import Watching
from dpads.methods.plan import PublicFacts, SgdStage
from dpads.methods.rows import DataOptions, TrainingData
from dpads.methods.towers import Towers
from dpads.models.ads import TwoTowerModel
from dpads.neural.graph_cache import GraphCache
from dpads.neural.phases.dp_sgd import FLUSH_EVERY, DpSgdPhase
from dpads.privacy.randomness import Key
from dpads.runs.run import Start

BATCH = 8192
ROWS = 200_000
# Of a default run on 45M rows.
LONG_STEPS = 11_000
LONG_EPOCHS = 2
SMALL_BATCH = 32  # The DP-Keras optimizer holds one full gradient for each example.
OURS = "dpads"
PLAIN = "Keras, not private"


class Case(NamedTuple):
    body: str = "mlp"
    heads: int = 1
    rows_per_user: int = 1
    is_own: bool = False
    version: ModuleType = keras


CASES = {
    "mlp": Case(),
    "fm": Case("fm"),
    "dcn": Case("dcn"),
    "heads": Case(heads=3),
    "users": Case(rows_per_user=4),
    "own": Case(is_own=True),
    **({"keras3": Case(is_own=True, version=keras_3)} if keras_3 else {}),
}


def make_schema(heads: int) -> dpads.Schema:
    schema = dpads.Schema.display_ads()
    labels = [dpads.Column(f"label_{head}", "label") for head in range(heads)]
    return replace(schema, columns=(*labels, *schema.without_labels))


def make_data(case: Case, buckets: int) -> TrainingData:
    rng = np.random.default_rng(0)
    sides = [
        np.hstack([rng.uniform(1, 8, (ROWS, count)), rng.zipf(1.2, (ROWS, TABLES)) % buckets])
        for count in NUMERICS
    ]
    labels = np.squeeze(rng.random((ROWS, case.heads)) < 0.25)
    table = Table(*(array.astype(np.float32) for array in (*sides, labels)))
    rows = TrainingData(make_schema(case.heads), DataOptions(), table)
    each = case.rows_per_user
    if each == 1:
        return rows
    users = np.arange(ROWS, dtype=np.uint64) // each + 1
    return replace(rows, train=replace(table, users=users), user_column="user")


def make_model(case: Case, schema: dpads.Schema, buckets: int) -> keras.Model:
    if case.is_own:
        return own_model(buckets, case.version)
    if case.body == "mlp":
        return dpads.TwoTowerMLP(schema, DIM, buckets, (UNITS,), (UNITS, UNITS))
    if case.body == "dcn":
        return dpads.DeepCrossNetwork(schema, DIM, buckets, 2, CROSS_RANK, (UNITS, UNITS))
    return dpads.FactorizationMachine(schema, DIM, buckets)


def default_phase(model: keras.Model, data: TrainingData) -> DpSgdPhase:
    """The DP-SGD phase of a run at ε 4, once the stages before it have run."""
    settings = {"batch_size": BATCH // data.most_rows, "learning_rate": 0.1}  # A rate keeps gains.
    trainer = dpads.HybridPlus(model, 4, 1e-6, schema=data.schema, split=0, **settings)
    start = Start(Key.new())
    watching = Watching(graphs=GraphCache(model, data.schema))
    stages = central_job(trainer, data, start, watching=watching).stages
    # A job hides its phases, so the same one is planned again, with the same compiled step.
    towers = Towers(trainer, data, start, watching)
    facts = PublicFacts(data.schema, ROWS, data.units, data.most_rows, towers=towers.facts())
    towers.prepare(trainer.plan(facts))
    for stage in takewhile(lambda stage: stage.name != SgdStage.name, stages):
        list(stage.steps(0))
    return towers.phase(SgdStage.name)


def keras_step(
    model: keras.Model,
    inputs: tuple,
    rows: Table,
    optimizer: object = None,
    reduction: str = "auto",
) -> Callable[[], object]:
    is_logit = not isinstance(model, TwoTowerModel)
    if is_keras_3(model):
        model.compile(
            keras_3.optimizers.SGD(0.01, 0.9), keras_3.losses.BinaryCrossentropy(is_logit)
        )
        inputs = list(inputs)
    else:
        loss = keras.losses.BinaryCrossentropy(is_logit, reduction=reduction)
        model.compile(optimizer or keras.optimizers.legacy.SGD(0.01, 0.9), loss)
    batch = inputs, tf.constant(rows.labels.reshape(len(rows), -1))
    step = tf.function(model.train_step)
    return lambda: step(batch)["loss"].numpy()


def fast_clipping_model(case: Case, buckets: int) -> keras.Model:
    from tensorflow_privacy.privacy.fast_gradient_clipping import layer_registry
    from tensorflow_privacy.privacy.keras_models.dp_keras_model import DPModel

    def make(**graph: object) -> keras.Model:
        registry = layer_registry.make_default_layer_registry()
        return DPModel(1.0, 1.0, use_xla=False, layer_registry=registry, **graph)

    model = stock_model(case.body, buckets, case.heads, make)
    if not model._enable_fast_peg_computation:
        raise RuntimeError("TF Privacy does not take its fast path.")
    return model


def dp_keras_seconds(case: Case, buckets: int, table: Table) -> float:
    """Of TF Privacy's DP-Keras optimizer, scaled up from a small batch."""
    from tensorflow_privacy import DPKerasSGDOptimizer

    rows = table.take(slice(SMALL_BATCH))
    model = stock_model(case.body, buckets, case.heads)
    optimizer = DPKerasSGDOptimizer(1.0, 1.0, SMALL_BATCH, learning_rate=0.01, momentum=0.9)
    step = keras_step(model, stock_inputs(rows.public, rows.sensitive), rows, optimizer, "none")
    return median_seconds({"": step}, 3, 1, 1)[""] * BATCH / SMALL_BATCH


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def other_seconds(phase: DpSgdPhase) -> float:
    """A step's share, in a long run, of counting, linear logits, catch-ups and averaging."""
    next(phase.steps(Key.new()))  # Traces what is still to be traced.
    phase.noise.flush(Key.new(), 0)
    linear = seconds_of(lambda: phase.graphs.linear_logits(phase.table))
    counting = seconds_of(lambda: phase._precondition(Key.new(), sets_bias=False))
    flush = seconds_of(lambda: phase.noise.flush(Key.new(), 0))
    average = seconds_of(lambda: phase._average(is_last=False))
    averages = len(replace(phase.schedule, steps=LONG_STEPS).averaged_steps)
    of_run = averages * average + (averages + LONG_STEPS // FLUSH_EVERY) * flush
    of_rows = linear * BATCH / ROWS / LONG_EPOCHS
    return of_run / LONG_STEPS + counting / phase.schedule.steps + of_rows


def compare(name: str, buckets: int, turns: int, opacus: str | None, dp_keras: bool) -> None:
    case = CASES[name]
    data = make_data(case, buckets)
    schema = data.schema
    ours = make_model(case, schema, buckets)
    phase = default_phase(ours, data)
    rows = data.train.take(slice(BATCH))
    plain = stock_model(case.body, buckets, case.heads, version=case.version)
    size = plain.count_params()
    if not 0 <= sum(weight.shape.num_elements() for weight in ours.trainable_weights) - size < size:
        raise RuntimeError("The contenders are not comparable.")

    inputs = stock_inputs(rows.public, rows.sensitive)
    others = {PLAIN: keras_step(plain, inputs, rows)}
    if not case.is_own:
        same = make_model(case, schema, buckets)
        same.adapt(data.train)
        sides = (rows.public, rows.sensitive)
        others["Keras, on dpads's model"] = keras_step(same, tuple(map(tf.constant, sides)), rows)
    if case.rows_per_user == 1 and find_spec("tensorflow_privacy") and not find_spec("tf_keras"):
        others["TF Privacy"] = keras_step(fast_clipping_model(case, buckets), inputs, rows)

    share = other_seconds(phase)
    calls = min(10, (phase.schedule.averaged_steps[-1] - 3) // turns - 1)  # Before any catch-up.
    medians = median_seconds({OURS: phase.steps(Key.new()).__next__, **others}, turns, calls)
    medians[OURS] += share

    if opacus and name == "mlp":
        command = [opacus, "-m", "benchmarks.opacus_step", str(buckets)]
        release, its_size, step_seconds = subprocess.check_output(command, text=True).split()
        if int(its_size) != size:
            raise RuntimeError("Opacus's model is not comparable.")
        medians[f"Opacus {release}"] = float(step_seconds)
    if dp_keras:
        medians["DP-Keras optimizer, scaled"] = dp_keras_seconds(case, buckets, data.train)

    print(f"\n{name}, {size:,} parameters, {1000 * share:.1f} ms of dpads's are outside the step\n")
    print_table(
        ["", "ms a step", "dpads's speed against it"],
        ([title, f"{1000 * s:,.1f}", f"{s / medians[OURS]:.3g}x"] for title, s in medians.items()),
    )


@click.command(help=__doc__)
@click.option("--model", "names", type=click.Choice(list(CASES)), multiple=True)
@click.option("--buckets", "sizes", type=int, multiple=True, help="[default: 16384 and 187500]")
@click.option("--turns", default=7, show_default=True)
@click.option("--opacus", metavar="PYTHON", help="An interpreter that has torch and opacus.")
@click.option("--dp-keras", is_flag=True, help="Also time TF Privacy's DP-Keras optimizer.")
@click.option("--gpu", is_flag=True, help="Run the TensorFlow contenders on the first GPU.")
def main(
    names: tuple, sizes: tuple, turns: int, opacus: str | None, dp_keras: bool, gpu: bool
) -> None:
    gpus = tf.config.list_physical_devices("GPU")[: int(gpu)]
    if gpu and not gpus:
        raise click.UsageError("TensorFlow finds no GPU.")
    tf.config.set_visible_devices(gpus, "GPU")
    for library in ("dpads", "tensorflow"):
        logging.getLogger(library).setLevel(logging.ERROR)
    print(f"{machine()}, TensorFlow {tf.__version__}, {'one GPU' if gpu else 'no GPU'}")
    for name in names or CASES:
        for buckets in sizes or (16_384, 187_500):
            compare(name, buckets, turns, opacus, dp_keras)


if __name__ == "__main__":
    main()
