"""One-run audits of randomized response, DP-SGD, Hybrid, and the default method's towers.

Every row is a canary with embedding rows of its own, and a coin picks its label: the two versions
of a row are neighbours. Its gradient is far longer than the clip norm, and spread over several
tables. The real trainers run on these rows, and the auditor sees the weights after each epoch.
"""

from functools import partial

import numpy as np
import tensorflow as tf

from dpads.audit.bounds import DELTA, Audit, Finding
from dpads.compat.keras import keras
from dpads.data.column import Column
from dpads.data.schema import Schema
from dpads.data.table import Table
from dpads.methods.catalog import make_trainer
from dpads.methods.job import central_job
from dpads.methods.learner import Watching
from dpads.methods.rows import DataOptions, TrainingData
from dpads.runs.run import RunOptions, run

_TABLES = 6
_GAIN = 20.0
_RATE = 1e-4
_EPOCHS = 8
_STEPS_AN_EPOCH = 4
_ROWS_OF_A_USER = 2
_FEATURES = Column("row", "categorical", "public"), Column("own", "categorical")


class _Canaries(keras.Model):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.public_tower = keras.layers.Embedding(count + 1, 1, "zeros", name="public_tower")
        self.own = [keras.layers.Embedding(count + 1, 1, "zeros") for _ in range(_TABLES)]

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        public, sensitive = (ids % self.public_tower.input_dim for ids in inputs)
        own = tf.add_n([table(sensitive) for table in self.own])
        return (self.public_tower(public) + _GAIN * own)[:, 0]


def audit_central(method: str, audit: Audit) -> Finding:
    coins = audit.coins(100_000 if method == "rr" else 200_000)
    schema = Schema((audit.label, *_FEATURES))
    model = _Canaries(coins.size)
    count = coins.size
    steps = {"epochs": _EPOCHS, "batch_size": -(-count // _STEPS_AN_EPOCH), "learning_rate": _RATE}
    settings = {"method": method, "epsilon": audit.epsilon, "delta": DELTA, "seed": audit.seed}
    settings |= {**steps, "clip_norm": 1.0, "momentum": 0.3}
    if method != "hybrid-plus":
        settings |= {f"label_{name}": value for name, value in steps.items()}
        settings |= {"split": 0.5, "freeze": True}
    else:
        settings |= {"split": 0.0, "wide_share": 0.0}  # The towers are to have all of epsilon.
    seen = [np.zeros(count)]

    def look(*_: object) -> None:
        seen.append(np.sum([table.get_weights()[0][1:, 0] for table in model.own], 0, float))

    watcher = keras.callbacks.LambdaCallback(on_epoch_end=look)
    trainer = make_trainer(model, settings, schema)
    job = partial(central_job, trainer, _rows(audit, schema, coins), watching=Watching([watcher]))
    privacy = run(job, RunOptions(verbose=False)).privacy

    # Each score is about the log odds of heads, from what the claim lets its phase reveal.
    scores = np.zeros(count)
    is_gaussian = True
    for phase in privacy.phases:
        if phase["mechanism"].endswith("randomized-response"):
            answers = model.public_tower.get_weights()[0][1:, 0]
            scores += phase["epsilon"] * (answers if method == "rr" else np.sign(answers))
            is_gaussian = False
        else:
            moved = _summed_gradients(seen[-_EPOCHS - 1 :], method)
            shift = 2 * phase["sampling_rate"] * phase["steps"] ** 0.5 / phase["noise_multiplier"]
            scores += shift * moved / moved.std()
    return audit.finding(scores, coins, privacy.epsilon, is_gaussian, privacy.delta or 0.0)


def _summed_gradients(weights: list[np.ndarray], method: str) -> np.ndarray:
    """Up to a factor, from the weights before the first epoch and after each."""
    if method == "hybrid-plus":  # Its rate is constant, and its last weights are an average.
        return weights[-2] - weights[0]
    rates = 1 + np.cos(np.pi * np.linspace(0, 1, _EPOCHS * _STEPS_AN_EPOCH, endpoint=False))
    return np.diff(weights, axis=0).T @ (1 / rates.reshape(_EPOCHS, -1).mean(1))


def _rows(audit: Audit, schema: Schema, coins: np.ndarray) -> TrainingData:
    rows = _ROWS_OF_A_USER if audit.by_user else 1
    ids = np.arange(1, coins.size + 1, dtype=np.float32).repeat(rows)[:, None]
    labels = coins.repeat(rows).astype(np.float32) * np.float32(audit.label.bound)
    table = Table(
        ids, ids, labels[:, None] if audit.values else labels, ids[:, 0].astype(np.uint64)
    )
    return TrainingData(schema, DataOptions(), table, user_column="user" if audit.by_user else None)
