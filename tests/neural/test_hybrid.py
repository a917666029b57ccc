import numpy as np
import pytest
from scipy import stats

import dpads
from dpads.compat.keras import keras
from dpads.neural.phases import plain
from tests.helpers import SCHEMA, flat, make_frame

FRAME = make_frame(600)
MODELS = [dpads.TwoTowerMLP, dpads.FactorizationMachine]


class Snapshots(keras.callbacks.Callback):
    def __init__(self, part):
        super().__init__()
        self.part, self.weights, self.logs = part, [], []

    def on_epoch_end(self, epoch, logs):
        self.weights.append(flat(self.part(self.model).get_weights()))
        self.logs.append(logs)


@pytest.mark.parametrize("make", MODELS)
def test_an_rr_model_is_identical_whatever_the_sensitive_columns_hold(make):
    other = FRAME.assign(age="not even a number", interests="x", user=FRAME.click)
    one, two = (
        dpads.LabelDP(make(SCHEMA), 2.0, seed=5).fit(frame, unit="row") for frame in (FRAME, other)
    )
    np.testing.assert_array_equal(flat(one.model.get_weights()), flat(two.model.get_weights()))
    np.testing.assert_array_equal(
        one.predict(FRAME), one.predict(FRAME[["price", "site", "title"]])
    )
    assert (one.privacy.epsilon, one.privacy.delta) == (2, 0)


@pytest.mark.parametrize("make", MODELS)
def test_phase_two_starts_from_phase_ones_predictions(make):
    run = dpads.LabelDP(make(SCHEMA), 2.0).fit(FRAME, unit="row")
    whole = dpads.Run(run.model, SCHEMA, run.privacy, {"reads_sensitive": True})
    np.testing.assert_allclose(whole.predict(FRAME), run.predict(FRAME), atol=1e-6)


def test_phase_one_of_hybrid_never_sees_a_sensitive_column():
    snapshots = []
    for frame in (FRAME, FRAME.assign(age=FRAME.click, user="same")):
        snapshots.append(Snapshots(lambda model: model))
        trainer = dpads.Hybrid(
            dpads.TwoTowerMLP(SCHEMA), 4, label_phase=dpads.Optimization(epochs=1), epochs=1, seed=1
        )
        trainer.fit(frame, callbacks=snapshots[-1:], unit="row")
    (first, second), (other_first, other_second) = (s.weights for s in snapshots)
    np.testing.assert_array_equal(first, other_first)
    assert not np.array_equal(second, other_second)


def test_noisy_labels_are_drawn_once_for_all_epochs(monkeypatch):
    """Privacy rule 6."""
    seen, make_batch = np.zeros((600, 2)), plain.take_batch

    def spy(table, rows, linear):
        batch = make_batch(table, rows)
        seen[rows, batch.labels.numpy().astype(int)] += 1
        return batch

    monkeypatch.setattr(plain, "take_batch", spy)
    run = dpads.LabelDP(dpads.FactorizationMachine(SCHEMA), 1.0, epochs=4, seed=0).fit(
        FRAME, unit="row"
    )
    assert np.all(np.sort(seen) == [0, 4])
    np.testing.assert_array_equal(seen.argmax(1), run.noisy_labels)
    assert stats.binomtest(int(sum(seen.argmax(1) == FRAME.click)), 600, 0.731).pvalue > 1e-3


def test_the_labels_reach_an_rr_model_through_its_two_mechanisms_alone(monkeypatch):
    """Privacy rule 7: no base rate or other statistic is taken from the true labels."""
    from dpads.linear.sums import Noisy
    from dpads.neural.calibration import WithLaplaceNoise
    from dpads.privacy.label_plans import LabelPlan
    from dpads.privacy.randomness import Key

    monkeypatch.setattr(Key, "new", lambda seed=None: Key(bytes(32)))
    monkeypatch.setattr(LabelPlan, "randomize", lambda *_: np.arange(600, dtype=np.float32) % 2)
    monkeypatch.setattr(WithLaplaceNoise, "_noisy_sum", lambda *_: Noisy(np.ones(2), 1.0))
    weights = []
    for click in (0, 1):
        keras.utils.set_random_seed(0)
        run = dpads.LabelDP(dpads.TwoTowerMLP(SCHEMA), 1.0).fit(
            FRAME.assign(click=click), unit="row"
        )
        weights.append(flat(run.model.get_weights()))
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize("holdout", [0.3, "user:0.3"])
@pytest.mark.slow
def test_rr_is_debiased(holdout):
    frame = make_frame(30_000)
    frame["click"] *= np.arange(30_000) % 2  # A rate of 0.2, whose noisy labels have 0.36.
    trainer = dpads.LabelDP(
        dpads.FactorizationMachine(SCHEMA), 1.0, calibrate=False, epochs=6, seed=0
    )
    assert trainer.fit(frame, holdout=holdout, unit="row").metrics["calibration"] == pytest.approx(
        1, abs=0.12
    )


@pytest.mark.parametrize("freeze", [True, False])
def test_freezing_keeps_the_public_tower_through_dp_sgd(freeze):
    watcher = Snapshots(lambda model: model.public_tower)
    trainer = dpads.Hybrid(
        dpads.TwoTowerMLP(SCHEMA),
        4,
        freeze=freeze,
        label_phase=dpads.Optimization(epochs=1),
        epochs=1,
    )
    run = trainer.fit(FRAME, validation_data=FRAME, callbacks=[watcher], unit="row")
    assert np.array_equal(*watcher.weights) == freeze
    assert watcher.logs[-1]["val_auc"] == run.metrics["auc"]


def test_runs_differ_unless_seeded_and_a_seed_gives_other_inputs_other_noise():
    """Privacy rule 8."""

    def noise(seed, frame=FRAME, epsilon=1.0):
        model = dpads.FactorizationMachine(SCHEMA, buckets=512)
        run = dpads.DPSGD(model, epsilon, epochs=0.2, seed=seed).fit(
            frame, verbose=False, unit="row"
        )
        assert ("seed is secret" in run.privacy.assumptions[0]) == (seed is not None)
        return flat(model.sensitive_tower.get_weights())

    seeded = noise(7)
    np.testing.assert_array_equal(seeded, noise(7))
    pairs = [
        (noise(None), noise(None)),
        (seeded, noise(7, FRAME[::-1])),
        (seeded, noise(7, epsilon=2)),
    ]
    assert all(abs(np.corrcoef(a, b)[0, 1]) < 0.05 for a, b in pairs)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adagrad"])
@pytest.mark.slow
def test_hybrid_learns_from_the_sensitive_columns(optimizer):
    frame, test = make_frame(6000), make_frame(2000, seed=1)
    run = dpads.Hybrid(dpads.TwoTowerMLP(SCHEMA), 4, split=0.5, optimizer=optimizer, seed=0).fit(
        frame, test, unit="row"
    )
    assert run.metrics["auc"] > 0.72 > run.evaluate(test, public_only=True)["auc"] > 0.6


def test_a_log_without_public_columns_goes_to_dp_sgd():
    schema = dpads.Schema((dpads.Column("click", "label"), dpads.Column("age", "numeric")))
    for make in MODELS:
        run = dpads.Hybrid(make(schema), 8, seed=0).fit(make_frame(3000), holdout=0.3, unit="row")
        assert [phase["mechanism"] for phase in run.privacy.phases] == ["poisson-gaussian"]
        assert run.metrics["auc"] > 0.62
