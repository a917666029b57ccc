"""One DP-SGD step of dpads beside TF Privacy and non-private Keras, on one synthetic model.

dpads's time includes drawing the Poisson batch and the noise. The others are handed a ready batch.
"""

from benchmarks.timing import machine, median_seconds, print_table  # isort: skip

from collections.abc import Callable

import click
import numpy as np
import tensorflow as tf
from tensorflow_privacy import DPKerasSGDOptimizer
from tensorflow_privacy.privacy.fast_gradient_clipping import layer_registry
from tensorflow_privacy.privacy.keras_models.dp_keras_model import DPModel

import dpads
from dpads.data.table import Table
from dpads.privacy.events import SampledGaussian
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from dpads.training.phases import DpSgdPhase
from dpads.training.settings import Schedule

DIM, UNITS, BATCH, ROWS = 16, 128, 8192, 500_000
NUMERICS = (7, 6)  # Public and sensitive; each side also has 13 tables.
SMALL_BATCH = 32  # The DP-Keras optimizer holds one full gradient for each example.
SCHEMA = dpads.Schema.display_ads()


def make_table(buckets: int) -> Table:
    rng = np.random.default_rng(0)
    sides = [
        np.hstack([rng.uniform(1, 8, (ROWS, count)), rng.zipf(1.2, (ROWS, 13)) % buckets])
        for count in NUMERICS
    ]
    labels = rng.random(ROWS) < 0.25
    return Table(*(array.astype(np.float32) for array in (*sides, labels)))


def dpads_step(model: tf.keras.Model, table: Table) -> Callable[[], object]:
    model.build_for()
    steps = 10_000
    plan = SgdPlan(SampledGaussian(1.0, BATCH / ROWS, steps, 1e-6), ROWS, clip_norm=1.0)
    schedule = Schedule("sgd", 0.01, 0.9, BATCH, steps, steps)
    return (
        DpSgdPhase(model, model.trainable_weights, table, plan, schedule).steps(Key.new()).__next__
    )


def keras_model(buckets: int, make: Callable[..., tf.keras.Model]) -> tf.keras.Model:
    """The same two-tower MLP from stock layers, as TF Privacy's layer registry needs it."""
    layers, inputs, towers = tf.keras.layers, [], []
    for count in NUMERICS:
        numbers = layers.Input((count,))
        ids = [layers.Input((1,), dtype="int32") for _ in range(13)]
        embedded = [layers.Flatten()(layers.Embedding(buckets, DIM)(column)) for column in ids]
        towers.append(layers.Dense(UNITS, "relu")(layers.Concatenate()([*embedded, numbers])))
        inputs += [numbers, *ids]
    hidden = layers.Concatenate()(towers)
    for _ in range(2):
        hidden = layers.Dense(UNITS, "relu")(hidden)
    return make(inputs=inputs, outputs=layers.Dense(1)(hidden))


def keras_step(
    model: tf.keras.Model, optimizer: object, table: Table, size: int, reduction: str = "auto"
) -> Callable[[], object]:
    model.compile(optimizer, tf.keras.losses.BinaryCrossentropy(True, reduction=reduction))
    inputs = []
    for side, count in zip((table.public[:size], table.sensitive[:size]), NUMERICS, strict=True):
        inputs += [side[:, :count] / 8, *np.hsplit(side[:, count:].astype(np.int32), 13)]
    batch = tuple(map(tf.constant, inputs)), tf.constant(table.labels[:size, None])
    step = tf.function(model.train_step)
    return lambda: step(batch)["loss"].numpy()


@click.command(help=__doc__)
@click.option("--buckets", default=16_384, show_default=True, help="Rows of each table.")
@click.option("--turns", default=5, show_default=True)
def main(buckets: int, turns: int) -> None:
    table, sgd = make_table(buckets), tf.keras.optimizers.legacy.SGD
    mlp = dpads.TwoTowerMLP(
        SCHEMA, DIM, buckets, (UNITS,), (UNITS, UNITS), "relu", bin_numbers=False, gain=1.0
    )
    registry = layer_registry.make_default_layer_registry()
    fast = keras_model(
        buckets, lambda **graph: DPModel(1.0, 1.0, use_xla=False, layer_registry=registry, **graph)
    )
    plain = keras_model(buckets, tf.keras.Model)
    reference = "TF Privacy, fast clipping"
    contenders = {
        "dpads": dpads_step(mlp, table),
        reference: keras_step(fast, sgd(0.01, 0.9), table, BATCH),
        "Keras, not private": keras_step(plain, sgd(0.01, 0.9), table, BATCH),
    }
    if not fast._enable_fast_peg_computation or mlp.count_params() != fast.count_params():
        raise RuntimeError("The contenders are not comparable.")
    seconds = median_seconds(contenders, turns, calls=10)

    optimizer = DPKerasSGDOptimizer(1.0, 1.0, SMALL_BATCH, learning_rate=0.01, momentum=0.9)
    name = f"TF Privacy, DP-Keras optimizer (scaled from a batch of {SMALL_BATCH})"
    step = keras_step(keras_model(buckets, tf.keras.Model), optimizer, table, SMALL_BATCH, "none")
    seconds[name] = median_seconds({name: step}, 3, calls=1, warm_up=1)[name] * BATCH / SMALL_BATCH

    print(f"{mlp.count_params():,} parameters, batch {BATCH:,}; {machine()}\n")
    print_table(
        ["", "ms a step", "examples a second", "speed against fast clipping"],
        (
            [name, f"{1000 * s:,.0f}", f"{BATCH / s:,.0f}", f"{seconds[reference] / s:.3g}x"]
            for name, s in seconds.items()
        ),
    )


if __name__ == "__main__":
    main()
