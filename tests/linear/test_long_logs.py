"""A long log is fitted on a sample and then on every row. Here a short one is taken to be long."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import special

import dpads
from dpads import Column, Schema, mapped
from dpads.data import shards as shards_module
from dpads.data.ads import store
from dpads.data.repeats import SeenRows
from dpads.data.shards import PublicShard, Shards
from dpads.data.table import Table
from dpads.linear import fit
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Sums
from dpads.privacy.randomness import GaussianBudget, Key
from tests.helpers import SCHEMA
from tests.linear.test_privacy import FRAME, Transcript, contents, distances, fitted, neighbours


@pytest.fixture
def long_logs(monkeypatch):
    monkeypatch.setattr(fit, "_LONG_ROWS", 0)
    monkeypatch.setattr(fit, "_SAMPLE_EVIDENCE", 0)


def ids_log(rows, columns, are_copies=False):
    """Each id has an effect of its own, and most ids are rare."""
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.2, (rows, 1 if are_copies else columns)) % 1500 + 1
    logits = rng.normal(size=(1501, ids.shape[1]))[ids, np.arange(ids.shape[1])].sum(1)
    labels = rng.random(rows) < special.expit(logits / np.sqrt(ids.shape[1]) - 1)
    halves = np.hsplit(np.broadcast_to(ids, (rows, columns)).astype("f4"), 2)
    roles = np.repeat(["public", "sensitive"], columns // 2).tolist()
    features = (Column(f"c{n}", "categorical", role) for n, role in enumerate(roles))
    schema = Schema((Column("y", "label"), *features))
    return schema, Table(*map(np.ascontiguousarray, halves), labels.astype("f4"))


def gain(schema, table, rows=slice(60_000)):
    """In log loss over a constant, on the rows after the first 60,000."""
    sums = Sums(Shards.of(table.take(rows)), GaussianBudget(4.0, Key.new(0)), schema, 0)
    head = fit.fit_head(sums, LinearSettings(crosses=0), 1.0).head
    test = table.take(slice(60_000, None))
    logits, rate = head.logits(test, schema), test.labels.mean()
    loss = np.mean(np.logaddexp(0, logits) - test.labels * logits)
    return special.entr([rate, 1 - rate]).sum() - loss


@pytest.mark.parametrize("are_copies", [False, True], ids=["independent", "repeated columns"])
def test_few_passes_learn_about_what_many_do(are_copies, request):
    log = ids_log(80_000, 24, are_copies)
    usual, of_a_sixth = gain(*log), gain(*log, slice(10_000))
    request.getfixturevalue("long_logs")
    assert gain(*log) > max(0.85 * usual, (usual + of_a_sixth) / 2)


@pytest.mark.parametrize("by_user", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_neighbour_in_the_sample_or_out_of_it_pays_mu_and_no_more(by_user, long_logs):
    head = fitted(FRAME, first := Transcript(), by_user, None)
    assert 0.99 < first.costs.sum() <= 1 + 1e-9
    are_drawn = []
    for frame in neighbours(3 if by_user else 1):
        replayed = fitted(frame, second := Transcript(first), by_user, None)
        np.testing.assert_array_equal(contents(replayed), contents(head))
        moved = distances(first, second)
        assert max(moved[-30:]) > 0.01  # Every row counts in the end.
        assert max(moved) <= 1 + 1e-9
        are_drawn.append(max(moved[:10]) > 0)
    assert 0 < sum(are_drawn) < len(are_drawn)


@pytest.mark.slow
def test_with_a_public_time_a_row_of_a_long_log_pays_mu_at_most(long_logs):
    head = fitted(FRAME, first := Transcript(), False, None, timed=True)
    rows = [2999, 2698, 2997, 2697, 2701, 2696, 2998, 2699, 2996, 0]
    moved = {True: [], False: []}
    for row, frame in zip(rows, neighbours(1, rows), strict=True):
        replayed = fitted(frame, second := Transcript(first), False, None, timed=True)
        np.testing.assert_array_equal(contents(replayed), contents(head))
        moved[row >= 2700].append(distances(first, second))
    latest, earlier = (np.max(moved[side], 0) for side in (True, False))
    assert max(latest.max(), earlier.max()) <= 1 + 1e-9
    assert 0.9 < first.costs @ (latest > 1e-9) <= 1 + 1e-9
    assert first.costs @ earlier**2 <= 1 + 1e-9


@pytest.mark.parametrize("by_user", [False, True])
def test_a_sample_takes_whole_units_by_secret_coins_and_not_by_place(by_user):
    """Privacy rule 13."""
    numbers = np.arange(6000)
    users = (numbers % 2000 + 1).astype(np.uint64)
    table = Table(numbers[:, None].astype("f4"), np.zeros((6000, 0), "f4"), users=users)
    shards = Shards.of(table, by_user, shard_rows=900)
    samples = (shards.sample(1 / 3, Key.new(seed)) for seed in range(2))
    one, other = (set(s.sum(lambda shard: shard.rows.public[:, 0].tolist())) for s in samples)
    assert 1750 < len(one) < 2250
    assert 500 < len(one & other) < 850
    assert (one == {(row + 2000) % 6000 for row in one}) == by_user


def test_a_long_log_gets_the_linear_model_of_all_its_rows(long_logs, cli, tmp_path):
    dpads.prepare(FRAME, tmp_path / "store", SCHEMA)
    options = "--epsilon=4", "--unit=row", "--out", tmp_path / "run"
    found = cli("train", tmp_path / "store", *options, "--holdout=0.1", "--json")
    assert (found["model"], found["rows_used"]) == ("linear", 2700)
    warm = cli(
        "train", tmp_path / "store", *options[:3], tmp_path / "more", "--init-from", options[3]
    )
    done, total = warm.stderr.split(" passes")[0].split()[-1].split("/")
    assert 20 < int(done) == int(total) < 60


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["row", "user"])
def test_memory_does_not_grow_with_the_log(unit, long_logs, monkeypatch, tmp_path):
    monkeypatch.setattr(mapped, "MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(shards_module, "_MOST_ROWS", 20_000)
    monkeypatch.setattr(fit, "_MOST_SAMPLE_ROWS", 10_000)
    monkeypatch.setattr("dpads.linear.terms._MOST_IDS", 2000)
    monkeypatch.setattr("dpads.runs.seen_ids._COLUMNS_A_PASS", 1)
    monkeypatch.setattr("dpads.methods.rows.LONG_BLOCK_ROWS", 20_000)
    schema, table = ids_log(800_000, 2)
    schema = replace(schema, columns=(*schema.columns, Column("user", "user")))
    users = np.arange(len(table), dtype=np.uint64) // 5 + 1
    table = replace(table, users=users, sensitive=np.c_[table.sensitive, users].astype("f4"))

    def peak(rows):
        store.write_store(tmp_path / str(rows), schema, [table.take(slice(rows))], SeenRows())
        tracemalloc.start()
        try:
            trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), 4)
            assert trainer.fit(tmp_path / str(rows), unit=unit, verbose=False).rows_used == rows
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(70_000)  # Imports and compiles.
    assert peak(800_000) - peak(200_000) < 6 * 600_000  # A number for each row has 8 bytes.


def test_a_sample_without_rows_gives_way_to_all_rows():
    schema, table = ids_log(3000, 2)
    table.public[:3] = 9999
    shards = Shards.of(table).weighted(lambda shard: 1.0 * (shard.inputs[:, 0] == 9999))
    assert Sums(shards, GaussianBudget(1, Key.new(0)), schema, 0).sample(0.01).rows == 3


@pytest.mark.parametrize("by_user", [False, True])
def test_every_unit_of_a_long_timed_log_pays_mu_at_most(by_user, long_logs, monkeypatch):
    """By each row's weight in each sum, which no single neighbour need reach."""
    monkeypatch.setattr(fit, "_AMPLE_EVIDENCE", 0)
    every = PublicShard(Table(np.zeros((3000, 0)), None, times=FRAME.when.to_numpy(float)), None)
    weights, released = [], Sums._released

    def record(sums, *given):
        own = sums._shards._weighings
        weights.append(own[-1](every) if own and not by_user else np.ones(3000))
        return released(sums, *given)

    monkeypatch.setattr(Sums, "_released", record)
    head = fitted(FRAME, first := Transcript(), by_user, None, timed=True)
    assert 0.99 < np.max(first.costs @ np.square(weights)) <= 1 + 1e-9
    for frame in neighbours(3, [0, 999, 900] * by_user):
        other = fitted(frame, second := Transcript(first), by_user, None, timed=True)
        np.testing.assert_allclose(contents(other), contents(head), atol=1e-6)
        assert max(distances(first, second)) <= 1 + 1e-6
