"""The linear ad model in federated rounds."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from scipy import special

import dpads
from dpads import Column, Schema, federated as fed
from dpads.data.ads.reader import read_table
from dpads.data.table import Table
from dpads.federated.aggregation.mechanism import Mechanism
from dpads.federated.linear.cells import Cells
from dpads.federated.linear.client import LinearGradient
from dpads.federated.linear.messages import Broadcast, Phases
from dpads.federated.rounds import Rounds
from tests.helpers import EVERY_LABEL, SCHEMA, make_frame, make_labelled_frame

ITEMS = Schema((Column("y", "label"), Column("item", "categorical"), Column("user", "user")))
EFFECTS = np.random.default_rng(0).normal(size=300)
SHORT = {"epsilon": 8.0, "rounds": 10, "clients_per_round": 60}


def make_items(seed):
    """Of 2,000 users, a tenth have 64 rows and seldom say yes. The others have 4."""
    rng = np.random.default_rng(seed)
    users = np.repeat(np.arange(2000), np.where(np.arange(2000) < 200, 64, 4))
    items = rng.integers(0, EFFECTS.size, users.size)
    truth = special.expit(EFFECTS[items] - 1.5 * (users < 200))
    labels = (rng.random(users.size) < truth).astype(int)
    return pd.DataFrame({"y": labels, "item": items, "user": users})


def fit(task, data, settings, seed=0, **options):
    trainer = fed.FederatedTrainer(task, fed.FederatedSettings(**settings), seed=seed)
    return trainer.fit(data, verbose=False, **options)


def test_the_default_learns_each_id_and_the_rate_of_rows_and_nothing_of_a_user():
    test = make_items(1)
    run = fit(fed.AdsTask(schema=ITEMS), make_items(0), {"epsilon": 8.0}, holdout=0)
    assert isinstance(run.model, dpads.LinearModel)
    assert (run.settings["clients_per_round"], run.privacy.epsilon <= 8) == (2000, True)
    predicted = run.predict(test)
    assert np.corrcoef(special.logit(predicted), EFFECTS[test.item])[0, 1] > 0.8
    # The mean of the users' own rates is 0.48, and the rate of the rows 0.33.
    assert predicted.mean() == pytest.approx(test.y.mean(), rel=0.06)
    assert run.schema.unread == ("user",) and run.model.heads[0].columns[1].is_blank


def test_the_released_heads_add_the_trained_weights_to_the_start():
    frame = make_frame(300).assign(price=[0, -1e9, 1e15, np.nan, *np.linspace(-9, 9, 296)])
    rows = read_table(frame, SCHEMA)
    site = int(rows.public[0, 1])
    start, expected = (), 0
    for buckets, frequent in [(16, {}), (4, {"site": [site]}), (8, {})]:
        cells = Cells(SCHEMA, buckets, frequent, start)
        weights = np.random.default_rng(buckets).normal(size=(cells.scales.size, 1))
        own, features = cells.of_rows(rows)
        np.testing.assert_allclose(cells.start_logits(rows)[:, 0], expected, atol=1e-5)
        expected += (weights[own, 0] * features).sum(1)
        start = cells.heads(weights)
        np.testing.assert_allclose(start[0].logits(rows, SCHEMA), expected, atol=1e-6)


def test_few_devices_find_the_rate_as_a_private_constant_would():
    """Its error would be about 0.03."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(150), rng.integers(2, 40, 150))
    labels = 1 * (rng.random(users.size) < 0.15)
    log = pd.DataFrame({"y": labels, "item": rng.integers(0, 5, users.size), "user": users})
    run = fit(fed.AdsTask(schema=ITEMS), log, {"epsilon": 1.0}, holdout=0)
    np.testing.assert_allclose(run.predict(log), 0.15, atol=0.07)


@pytest.mark.parametrize(
    ("scarcity", "round_index"), [(0, 0), (0, 5), (0, 9), (0.5, 1), (0.5, 2), (0.5, 9)]
)
def test_a_device_with_10000_like_rows_moves_the_sum_by_at_most_the_clip_norm(
    scarcity, round_index
):
    frame = make_labelled_frame(40)
    heavy = frame[:1].assign(click=1, sale=1, value=50, visits=8, w=4)
    rows = read_table(pd.concat([frame, heavy]), EVERY_LABEL).take(np.arange(10_040).clip(0, 40))
    cells = Cells(EVERY_LABEL, 4, {})
    broadcast = tf.reshape(Broadcast(cells).table, [-1])
    plan = fed.RoundPlan.create(9, 10, 9, mechanism="none", clip_norm=0.5)
    mechanism = Mechanism(plan, len(broadcast))
    public = mechanism.initialize(tf.zeros(8, tf.int32))["public"]

    def total(sizes, start_of_heavy=-9.0):
        start = np.where(np.arange(len(rows))[:, None] < 40, 0, np.full(4, start_of_heavy))
        arrays = *cells.of_rows(rows), start.astype("f"), rows.labels, rows.weights
        examples = [tf.constant(array[: sum(sizes)]) for array in arrays]
        updates, _ = LinearGradient(cells, Phases.of(10, scarcity)).updates(
            broadcast, tf.constant(round_index), examples, tf.constant(sizes)
        )
        return mechanism.report(public, updates)["update"].numpy()

    without = total([1, 9, 30])
    assert np.linalg.norm(total([1, 9, 30, 10_000]) - without) == pytest.approx(0.5, rel=1e-4)
    np.testing.assert_array_equal(total([1, 9, 30, 10_000], np.nan), without)


@pytest.mark.parametrize("setting", [{"clip_norm": 0.1}, {"local_epochs": 2}])
def test_a_setting_of_local_training_takes_towers_and_a_linear_model_refuses_it(setting):
    with pytest.raises(dpads.InputError, match="choose a neural model"):
        fit(fed.AdsTask(dpads.LinearModel(SCHEMA)), make_frame(), SHORT | setting)
    task = fed.AdsTask(schema=SCHEMA)
    settings = fed.FederatedSettings(**SHORT | setting)
    rounds = fed.FederatedTrainer(task, settings).prepare(make_frame())
    assert isinstance(task.model, dpads.TwoTowerMLP)
    assert not rounds.population.examples[1][:, -1].any()  # The user's id.


def stop_at_round_5(monkeypatch, *arguments, **options):
    remember, seen = Rounds.remember, []

    def failing(self, figures):
        seen.append(figures)
        return remember(self, figures) if len(seen) < 5 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Rounds, "remember", failing)
        fit(*arguments, checkpoint_seconds=0, **options)


@pytest.mark.slow
def test_a_run_resumes_on_tff_to_the_same_model_and_a_later_run_goes_on(cli, tmp_path, monkeypatch):
    pytest.importorskip("tensorflow_federated")
    log, out = make_frame(2000), tmp_path / "run"
    settings = SHORT | {"clients_per_round": 400}
    expected = fit(fed.AdsTask(schema=SCHEMA), log, settings)
    stop_at_round_5(monkeypatch, fed.AdsTask(schema=SCHEMA), log, settings, out=out)
    fit(fed.AdsTask(schema=SCHEMA), log, settings, out=out, resume=True, runtime="tff")
    np.testing.assert_allclose(dpads.load(out).predict(log), expected.predict(log), atol=1e-4)
    cli("verify", out)

    # A single round moves the intercept alone.
    once = settings | {"rounds": 1}
    child = fit(fed.AdsTask(), log, once, init_from=out, init_data="same")
    moves = special.logit(child.predict(log)) - special.logit(expected.predict(log))
    assert np.ptp(moves) < 0.01 and child.metrics["auc"] > 0.65 and child.privacy.epsilon > 8


@pytest.mark.slow
def test_a_run_that_began_with_towers_and_user_ids_resumes_so(tmp_path, monkeypatch):
    log, options = make_frame(), {"out": tmp_path / "run"}
    with monkeypatch.context() as earlier:
        earlier.setattr(fed.AdsTask, "_is_linear", lambda *_: False)
        earlier.setattr("dpads.federated.tasks.ads._without_user_ids", replace)
        stop_at_round_5(monkeypatch, fed.AdsTask(schema=SCHEMA), log, SHORT, **options)
    run = fit(fed.AdsTask(schema=SCHEMA), log, SHORT, resume=True, **options)
    assert (run.settings["model"], run.schema.unread, len(run.history)) == ("mlp", (), 10)


@pytest.mark.long
def test_movielens_by_user_passes_an_auc_of_067(real_data):
    """With half of the default's rounds, and at most 64 rows of a user in each."""
    folder = real_data / "logs" / "movielens"
    settings = {"epsilon": 8.0, "delta": 1e-6, "max_examples": 64}
    settings |= {"rounds": 15, "clients_per_round": 5300, "mechanism": "gaussian"}
    task = fed.AdsTask(schema=Schema.load(folder / "schema.toml"))
    metrics = fit(task, folder / "train.parquet", settings | {"sampling": "timer"}).metrics
    assert metrics["auc"] > 0.69 and metrics["log_loss"] < 0.64
    assert metrics["calibration"] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1e30])
def test_any_input_has_cells_of_the_table(value):
    """Privacy rules 1 and 4: a cell outside the table would be taken for another device's."""
    cells = Cells(SCHEMA, 1024, {})
    rows = Table(*(np.full((1, width), value, np.float32) for width in SCHEMA.widths))
    with np.errstate(invalid="ignore"):
        found, _ = cells.of_rows(rows)
    assert ((found >= 0) & (found < cells.scales.size)).all()


@pytest.mark.slow
def test_other_rows_of_the_same_devices_are_not_disjoint():
    first = fit(fed.AdsTask(schema=ITEMS), make_items(0), SHORT)
    with pytest.raises(dpads.InputError, match="some of this data's users"):
        fit(fed.AdsTask(), make_items(1), SHORT, init_from=first, init_data="disjoint")
