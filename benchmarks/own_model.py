"""`fit` by the default method on a user's own Keras model, beside a built-in model of its size.

    python -m benchmarks.own_model DATA

The user's model has an `add_weight` cross layer, LayerNormalization, dropout and L2 on every kernel
and table. The built-in one is DCN with a cross layer of as many weights. Both train on adkdd.
"""

from benchmarks.timing import machine, print_table  # isort: skip

import logging
import statistics
import time
from pathlib import Path

import click
import tensorflow as tf

import dpads
from benchmarks.logs import open_log
from dpads.compat.keras import keras

BUCKETS = 8192
WIDTH = 8
L2 = keras.regularizers.L2(1e-6)


class Cross(keras.layers.Layer):
    def build(self, shape: tf.TensorShape) -> None:
        self.kernel = self.add_weight("kernel", (shape[-1], shape[-1]), regularizer=L2)
        self.bias = self.add_weight("bias", shape[-1:], initializer="zeros")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return x * (x @ self.kernel + self.bias) + x


def own_model(schema: dpads.Schema) -> keras.Model:
    columns = (*schema.public, *schema.sensitive)
    inputs = {column.name: keras.Input((), name=column.name) for column in columns}
    embedded = [
        keras.layers.Embedding(BUCKETS, WIDTH, embeddings_regularizer=L2)(ids % BUCKETS)
        for ids in inputs.values()
    ]
    hidden = Cross()(8 * keras.layers.Concatenate()(embedded))
    hidden = keras.layers.Dense(32, "elu", kernel_regularizer=L2)(hidden)
    hidden = keras.layers.Dropout(0.1)(keras.layers.LayerNormalization()(hidden))
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))


def built_in(schema: dpads.Schema) -> keras.Model:
    rank = sum(schema.widths) * WIDTH // 2
    return dpads.DeepCrossNetwork(schema, WIDTH, BUCKETS, cross_layers=1, cross_rank=rank)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--turns", default=3, show_default=True)
def main(data: Path, turns: int) -> None:
    logging.getLogger("dpads").setLevel(logging.ERROR)
    train, test, schema = open_log(data, "adkdd")
    contenders = {
        "own model": (own_model, None),
        "built-in": (built_in, None),
        "built-in, towers alone": (built_in, 0),
    }
    runs: dict[str, list[tuple]] = {name: [] for name in contenders}
    for _ in range(turns):
        for name, (make, wide_share) in contenders.items():
            began = time.perf_counter()
            model = make(schema)
            trainer = dpads.HybridPlus(model, 4, 1e-6, schema=schema, wide_share=wide_share)
            metrics = trainer.fit(train, test, verbose=False, unit="row").metrics
            weights = sum(weight.shape.num_elements() for weight in model.trainable_weights)
            runs[name].append((weights, time.perf_counter() - began, metrics["auc"]))
    print(f"{machine()}\n")
    medians = {name: map(statistics.median, zip(*own, strict=True)) for name, own in runs.items()}
    print_table(
        ["", "weights", "seconds", "AUC"],
        ([name, f"{n:,.0f}", f"{s:.1f}", f"{auc:.3f}"] for name, (n, s, auc) in medians.items()),
    )


if __name__ == "__main__":
    main()
