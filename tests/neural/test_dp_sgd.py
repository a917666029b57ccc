"""Privacy rules 2, 3 and 5: what runs is what the statement accounts for."""

import math

import numpy as np
import pytest
import tensorflow as tf

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.neural.clipping.engines import FastEngine
from dpads.neural.graph_cache import GraphCache
from dpads.neural.monitor import Monitor
from dpads.neural.phases import dp_sgd
from dpads.neural.phases.dp_sgd import DpSgdPhase
from dpads.neural.schedule import Schedule
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from tests.helpers import SCHEMA, assert_noise, flat, make_frame

FRAME = make_frame(200)
PLAIN_SGD = {
    "momentum": 0.0,
    "learning_rate": 0.01,
    "batch_size": 50,
    "epochs": 2,
    "clip_norm": 0.5,
    "calibrate": False,
}


def expected_drift(run):
    """The deviation that the statement's noise gives a weight whose gradient is always zero."""
    phase = run.privacy.phases[-1]
    rates = 0.01 * (1 + np.cos(np.pi * np.arange(phase["steps"]) / phase["steps"])) / 2
    mean_noise = phase["noise_multiplier"] * 0.5 / (phase["sampling_rate"] * len(FRAME))
    return mean_noise * np.linalg.norm(rates)


@pytest.mark.parametrize(
    "engine", ["fast", pytest.param("tf-privacy", marks=pytest.mark.needs_tf_privacy)]
)
def test_rows_that_no_example_touches_get_the_stated_noise(engine):
    model = dpads.FactorizationMachine(SCHEMA, 4, buckets=600)
    run = dpads.Hybrid(model, 2.0, split=0.5, engine=engine, seed=1, **PLAIN_SGD).fit(
        FRAME, verbose=False, unit="row"
    )
    table = model.sensitive_tower.list_tables[0].get_weights()[0]  # It starts at zero.
    ids = read_table(FRAME, SCHEMA).sensitive[:, 1:4].astype(int)
    assert_noise(np.delete(table, (ids - 1) % 599 + 1, axis=0), expected_drift(run))


class Idle(keras.layers.Layer):
    """A layer with no fast rule, whose second weight has no gradient."""

    def build(self, shape):
        self.used = self.add_weight("used", (), initializer="ones")
        self.idle = self.add_weight("idle", (3000,), initializer="zeros")

    def call(self, inputs):
        return inputs * self.used + 0 * self.idle[0]


def own_model():
    inputs = [keras.Input((width,)) for width in SCHEMA.widths]
    towers = [
        dpads.Tower(columns, buckets=16)(side)
        for columns, side in zip((SCHEMA.public, SCHEMA.sensitive), inputs, strict=True)
    ]
    hidden = keras.layers.Dropout(0.1)(keras.layers.Concatenate()(towers))
    hidden = Idle(name="idle")(keras.layers.LayerNormalization()(hidden))
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))


@pytest.mark.parametrize(
    "engine", ["fast", pytest.param("tf-privacy", marks=pytest.mark.needs_tf_privacy)]
)
def test_a_users_own_model_trains_with_the_stated_noise(tmp_path, engine):
    model = own_model()
    run = dpads.Hybrid(
        model, 2.0, split=0.5, schema=SCHEMA, engine=engine, seed=2, **PLAIN_SGD
    ).fit(FRAME, unit="row")
    assert_noise(model.get_layer("idle").idle.numpy(), expected_drift(run))
    run.save(tmp_path / "run")
    with pytest.raises(dpads.InputError, match="model=model"):
        dpads.load(tmp_path / "run")
    loaded = dpads.load(tmp_path / "run", model=own_model())
    np.testing.assert_array_equal(loaded.predict(FRAME), run.predict(FRAME))


def test_the_batches_that_run_are_the_poisson_samples_that_are_stated(monkeypatch):
    seen, make_batch = [], dp_sgd.take_batch
    monkeypatch.setattr(
        dp_sgd, "take_batch", lambda table, rows, *_: seen.append(rows) or make_batch(table, rows)
    )
    trainer = dpads.DPSGD(dpads.FactorizationMachine(SCHEMA), 3.0, batch_size=20, epochs=60, seed=3)
    privacy = trainer.fit(FRAME, verbose=False, unit="row").privacy
    (phase,) = privacy.phases
    assert (phase["sampling_rate"], phase["steps"]) == (0.1, len(seen))
    sizes, visits = np.array(list(map(len, seen))), np.bincount(np.concatenate(seen))
    assert sizes.mean() == pytest.approx(20, rel=0.03)
    assert sizes.var() == pytest.approx(18, rel=0.2)  # Shuffling would make this 0,
    assert visits.var() == pytest.approx(0.09 * len(seen), rel=0.3)  # and this.
    replace_one = SampledGaussian(
        phase["noise_multiplier"], 0.1, len(seen), 1e-3, Adjacency.REPLACE_ONE
    )
    assert (privacy.adjacency, privacy.delta) == ("replace-one", 1e-3)
    assert 2.99 < privacy.epsilon == replace_one.epsilon <= 3


def test_every_step_divides_by_the_expected_size_and_an_empty_one_is_still_noisy():
    model = dpads.FactorizationMachine(SCHEMA, buckets=64)
    model.build_for()
    key, table = Key.new(0), read_table(FRAME, SCHEMA)
    plan = SgdPlan(SampledGaussian(5.0, 0.0075, 12, 1e-5), 200, clip_norm=0.1)
    sizes = {len(plan.sample(key, step)) for step in range(12)}
    assert 0 in sizes
    assert max(sizes) >= 3
    schedule = Schedule("sgd", 1.0, 0.0, 2, steps=10**6, steps_per_epoch=1)
    before = flat(model.get_weights())
    for _ in DpSgdPhase(
        GraphCache(model, SCHEMA), model.weights, table, plan, schedule, "fast", 1
    ).steps(key):
        after = flat(model.get_weights())
        assert_noise(after - before, 5.0 * 0.1 / 1.5)
        before = after


def test_hybrid_adds_its_phases_up_to_the_budget():
    run = dpads.Hybrid(dpads.FactorizationMachine(SCHEMA), 4, split=0.25, epochs=1).fit(
        FRAME, unit="row"
    )
    labels, gradients = run.privacy.phases
    assert (labels["mechanism"], labels["epsilon"]) == ("randomized-response", 1)
    assert labels["keep_probability"] == pytest.approx(math.e / (1 + math.e))
    assert gradients["adjacency"] == "replace-one"
    assert 3.99 < run.privacy.epsilon == labels["epsilon"] + gradients["epsilon"] <= 4


def test_a_replaced_row_moves_a_step_by_at_most_twice_the_plans_clip_norm():
    plan = SgdPlan(SampledGaussian(1.0, 1.0, 1, 1e-5), 200, clip_norm=0.01)
    ends = []
    for label in (0, 1):
        keras.utils.set_random_seed(0)
        model = dpads.FactorizationMachine(SCHEMA, buckets=8)
        model.build_for()
        table = read_table(FRAME.assign(click=[label, *FRAME.click[1:]]), SCHEMA)
        schedule = Schedule("sgd", 200.0, 0.0, 200, 1, 1)
        list(
            DpSgdPhase(GraphCache(model, SCHEMA), model.weights, table, plan, schedule).steps(
                Key.new(0)
            )
        )
        ends.append(flat(model.get_weights()))
    assert np.linalg.norm(ends[0] - ends[1]) == pytest.approx(0.02, rel=1e-3)


def test_samples_and_label_flips_are_secret(monkeypatch):
    samples, sample = [], SgdPlan.sample
    monkeypatch.setattr(
        SgdPlan, "sample", lambda *args: samples.append(sample(*args)) or samples[-1]
    )
    one, other = (
        dpads.Hybrid(
            dpads.FactorizationMachine(SCHEMA), 1.0, split=0.5, batch_size=100, epochs=0.5
        ).fit(FRAME, unit="row")
        for _ in range(2)
    )
    assert not np.array_equal(samples[0], samples[len(samples) // 2])
    assert not np.array_equal(one.noisy_labels, other.noisy_labels)


def test_the_data_reaches_a_dp_sgd_model_through_the_bounded_sums_alone(monkeypatch):
    """Privacy rule 7."""
    monkeypatch.setattr(Key, "new", lambda seed=None: Key(bytes(32)))
    # Deferred noise is dealt out by the rows read, which changes the draws but not their law.
    monkeypatch.setattr(Monitor, "flush_every", lambda *_: 1)
    monkeypatch.setattr(
        FastEngine,
        "clipped_sum",
        lambda self, b, _: (list(map(tf.zeros_like, self.weights)), b.labels),
    )
    monkeypatch.setattr(SgdPlan, "noisy_sum", lambda p, k, s, v, b: np.ones(v.shape[1]))
    weights = []
    for frame in (FRAME.assign(click=0), FRAME.assign(click=1, age=3, user="x", interests="")):
        keras.utils.set_random_seed(0)
        run = dpads.DPSGD(dpads.TwoTowerMLP(SCHEMA), 1.0, epochs=1).fit(frame, unit="row")
        weights.append(flat(run.model.get_weights()))
    np.testing.assert_array_equal(*weights)


def test_a_seed_gives_another_architecture_other_noise(tmp_path):
    tables = []
    for activation in ("elu", "tanh"):
        model = dpads.TwoTowerMLP(SCHEMA, activation=activation)
        settings = {**PLAIN_SGD, "batch_size": np.int64(50)}
        dpads.DPSGD(model, 1.0, seed=0, **settings).fit(FRAME, unit="row").save(
            tmp_path / activation
        )
        tables.append(flat(model.sensitive_tower.table.get_weights()))
    assert abs(np.corrcoef(*tables)[0, 1]) < 0.1
