"""Lazy noise gives the law of dense noise, and no row is seen before it has caught up."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.data.table import Table
from dpads.neural.graph_cache import GraphCache
from dpads.neural.noise import Noise
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.neural.schedule import PreconditionerSettings, Schedule
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from tests.helpers import SCHEMA, assert_noise, flat, has_scale, make_frame

layers = keras.layers
STEPS, WIDTH = 40, 4000
SCHEDULE = Schedule("sgd", 0.5, 0.9, 20, STEPS, 10)
PLAN = SgdPlan(SampledGaussian(2.0, 0.1, STEPS, 1e-5), 200, clip_norm=1.0)
# Row 0 is never read, row 1 in about a tenth of the steps, and row 2 in all.
IDS = Table(np.float32([[1]] + [[2]] * 199), np.zeros((200, 0), np.float32), np.zeros(200, "f"))


def drift(steps, decay=0.0):
    """The deviation of a weight after dense noise alone, from the update rule itself."""
    weight = velocity = np.zeros(steps)
    for step, fresh in enumerate(np.eye(steps)):
        rate = 0.5 * (1 + np.cos(np.pi * step / STEPS)) / 2
        velocity = 0.9 * velocity - rate * (fresh * 2.0 / 20 + decay * weight)
        weight = weight + velocity
    return np.linalg.norm(weight)


def lookup(ids=lambda public: public, output=lambda table, rows: rows, **options):
    """A model whose gradient is zero, so that its table holds noise and nothing else."""

    class Lookup(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(3, WIDTH, "zeros", **options)

        def call(self, inputs):
            return 0 * tf.reduce_sum(output(self.table, self.table(ids(inputs[0]))), (1, 2))

    model = Lookup()
    model([IDS.public, IDS.sensitive])
    return model


def phase_of(model, flush_every=4096):
    return DpSgdPhase(
        GraphCache(model, SCHEMA), model.weights, IDS, PLAN, SCHEDULE, flush_every=flush_every
    )


@pytest.mark.parametrize("flush_every", [1, 7, 4096])
def test_untouched_rare_and_frequent_rows_all_end_with_the_dense_noise(flush_every):
    phase = phase_of(model := lookup(), flush_every)
    assert len(phase.step.tables) == (flush_every > 1)
    assert 0 < sum(0 in PLAN.sample(Key.new(0), step) for step in range(STEPS)) < 10
    for done, _ in enumerate(phase.steps(Key.new(0)), 1):
        if done % flush_every == 0 or done == STEPS:
            for row in model.table.get_weights()[0]:
                assert_noise(row, drift(done))
    assert np.abs(np.corrcoef(model.table.get_weights()[0]) - np.eye(3)).max() < 0.07


@pytest.mark.parametrize("flush_every", [1, 7, 4096])
def test_with_l2_they_end_with_the_dense_noise_that_decayed(flush_every):
    phase = phase_of(
        model := lookup(embeddings_regularizer=keras.regularizers.L2(0.05)), flush_every
    )
    assert len(phase.step.tables) == (flush_every > 1)
    list(phase.steps(Key.new(0)))
    assert drift(STEPS, 0.1) < drift(STEPS) / 3
    for row in model.table.get_weights()[0]:
        assert_noise(row, drift(STEPS, 0.1))


def test_the_last_bits_of_a_released_row_do_not_tell_whether_it_was_read():
    list(phase_of(model := lookup()).steps(Key.new(0)))
    grid = 2.0 ** np.floor(np.log2(drift(STEPS)) - 8)
    for row in model.table.get_weights()[0] / grid:
        assert (row % 1 == 0).all()
        assert np.mean(row % 2) == pytest.approx(0.5, abs=0.04)


def test_a_step_reads_rows_that_have_caught_up():
    phase = phase_of(model := lookup())
    for step, _ in zip(range(STEPS - 1), phase.steps(Key.new(0)), strict=False):
        if step and 0 in PLAN.sample(Key.new(0), step):
            assert_noise(model.table.get_weights()[0][1], drift(step))


def test_without_the_last_catch_up_the_same_check_fails(monkeypatch):
    monkeypatch.setattr(Noise, "flush", lambda *_: None)
    list(phase_of(model := lookup()).steps(Key.new(0)))
    assert not has_scale(model.table.get_weights()[0][0], drift(STEPS))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (dpads.TwoTowerMLP, {}),
        (dpads.FactorizationMachine, {}),
        (dpads.DeepFM, {"weight_decay": 0.3, "preconditioner": PreconditionerSettings(20, False)}),
    ],
)
@pytest.mark.slow
def test_without_noise_both_paths_learn_the_same_weights(make, options, monkeypatch):
    monkeypatch.setattr("dpads.neural.noise._GRID_BITS", 24)
    monkeypatch.setattr(Key, "normal", lambda _, size, stddev: np.zeros(size, np.float32))
    table, ends = read_table(make_frame(200), SCHEMA), []
    model = make(SCHEMA, buckets=64)
    model.build_for()
    first, schedule = model.get_weights(), Schedule("sgd", 0.02, 0.9, 20, STEPS, 10, **options)
    plan = (
        replace(PLAN, event=replace(PLAN.event, steps=STEPS + 2), counting_steps=2)
        if options
        else PLAN
    )
    for every in (1, 15):
        model.set_weights(first)
        list(
            DpSgdPhase(
                GraphCache(model, SCHEMA), model.weights, table, plan, schedule, "fast", every
            ).steps(Key.new(0))
        )
        ends.append(flat(model.get_weights()))
    assert np.abs(ends[0] - flat(first)).max() > 0.01
    np.testing.assert_allclose(*ends, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"output": lambda table, rows: rows * tf.reduce_mean(table.embeddings)},
        {"ids": lambda public: public * tf.round(tf.random.uniform(tf.shape(public)))},
        {"embeddings_constraint": lambda weights: 0.99 * weights},
        {"embeddings_regularizer": "l1"},
    ],
    ids=["tied", "random ids", "constrained", "l1"],
)
def test_a_table_for_which_deferring_is_not_exact_gets_dense_noise(options):
    assert not phase_of(lookup(**options)).step.tables


def test_an_interruption_leaves_no_row_without_its_noise():
    steps = phase_of(model := lookup()).steps(Key.new(0))
    for _ in range(3):
        next(steps)
    assert model.table.get_weights()[0].any()
    steps.close()
    assert not model.table.get_weights()[0].any()


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end"])
def test_callbacks_see_only_rows_that_have_their_noise(hook, caplog):
    model, seen = dpads.FactorizationMachine(SCHEMA, buckets=500), []
    watcher = keras.callbacks.LambdaCallback(
        **{hook: lambda *_: seen.append(flat(model.sensitive_tower.get_weights()))}
    )
    with caplog.at_level(logging.INFO, "dpads"):
        dpads.DPSGD(model, 1.0, epochs=2).fit(make_frame(100), callbacks=[watcher], unit="row")
    assert all(np.mean(a != b) > 0.99 for a, b in zip([0, *seen], seen, strict=False))
    assert ("every embedding row is noised" in caplog.text) == ("batch" in hook)
