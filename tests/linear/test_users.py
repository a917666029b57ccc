"""The linear fit by user: all rows count, and a user of any size stays within each sensitivity."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from scipy import sparse, special, stats
from sklearn.metrics import log_loss

import dpads
from dpads import Column, Schema
from dpads.data.ads.reader import read_table
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.data.tally import Tally
from dpads.linear import fit, user_sums
from dpads.linear.by_row import Residuals
from dpads.linear.design import Encoded
from dpads.linear.layout import Layout
from dpads.linear.model import Fitted
from dpads.linear.offset_rule import learn_offset_rule, offsets_share
from dpads.linear.offsets import History, OffsetRule, drawn_by_state, personal_offsets
from dpads.linear.user_cap import UserCap
from dpads.linear.user_clip import clipped_by_user
from dpads.linear.user_sums import UserSums, radii
from dpads.privacy.randomness import GaussianBudget, Key
from tests.helpers import SCHEMA, make_frame
from tests.linear.test_privacy import SHORT, Transcript, contents, distances

UNREAD = replace(SCHEMA, unread=("user",))
PLAIN = Schema(
    (Column("y", "label"), Column("ad", "categorical", "public"), Column("user", "user"))
)
TIMED = replace(PLAIN, columns=(*PLAIN.columns, Column("time", "time", "public")))


def shards_of(frame, schema, timed=False):
    table = read_table(frame, schema, user_column="user").as_read(schema)
    times = frame.when.to_numpy(float) if timed else None
    return Shards.of(replace(table, times=times), by_user=True, key=Key.new(0), shard_rows=7000)


@pytest.mark.parametrize("timed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_user_with_ten_thousand_rows_moves_no_sum_past_its_sensitivity(timed, monkeypatch):
    """Privacy rules 1 and 7. The user is in every part of a timed fit, and pays for all."""
    monkeypatch.setattr(fit, "_AMPLE_EVIDENCE", 0)
    monkeypatch.setattr(fit, "_EVIDENCE_FOR_USERS_CROSSES", 0)
    log = make_frame(13_000)
    is_heavy = log.index % 13 >= 3
    log["user"] = np.where(is_heavy, "heavy", (log.index // 13 % 200).astype(str))
    log["click"] ^= ((log.site < "s3") & (log.age > 50)).astype(int)

    def fitted(transcript, **own):
        frame = log.copy()
        frame.loc[is_heavy, list(own)] = pd.DataFrame(own, log.index)[is_heavy]
        # A sensitive value can decide the rows' order.
        shards = shards_of(frame.sort_values("age", kind="stable"), UNREAD, timed)
        with transcript.budget() as budget:
            model = fit.fit_head(UserSums(shards, budget.take(0.9), UNREAD, 0), SHORT, 1.0)
            rule = learn_offset_rule(
                UserSums(shards, budget.take(0.1), UNREAD, 0).after(model), None
            )
        return [*contents(model.head), rule.ridge, rule.trust]

    model = fitted(first := Transcript(), click=0, age=70, interests="a a a")
    assert 0.99 < first.costs.sum() <= 1 + 1e-9
    moved = []
    for own in ({"click": 1, "age": 3, "interests": "b"}, {"click": 1 * (log.when > 8000)}):
        second = Transcript(first)
        np.testing.assert_allclose(fitted(second, **own), model, atol=1e-6)
        moved.append(distances(first, second))
    assert np.max(moved) <= 1 + 1e-5
    assert np.median(moved[0]) > 0.6


def test_the_rows_that_check_a_users_offset_do_not_depend_on_other_users():
    rng = np.random.default_rng(0)
    owners = np.arange(400) // 10
    public, sensitive = rng.integers(1000, size=(2, 400, 1)).astype("f4")
    sensitive[200:] = 7  # These users' rows are drawn by all their inputs.
    drawn, is_parted = drawn_by_state(Table(public, sensitive), owners)
    assert is_parted[:20].any()
    assert not is_parted[20:].any()
    for user in range(40):
        own = owners == user
        alone, _ = drawn_by_state(Table(public[own], sensitive[own]), np.zeros(10, int))
        np.testing.assert_array_equal(alone, drawn[own])


@pytest.mark.parametrize("base_logit", [-5.0, 0.0])
def test_a_users_small_sums_have_their_sensitivity(base_logit):
    schema = replace(PLAIN, unread=("user",))
    residuals = Residuals.around(base_logit)

    def transcript(labels):
        frame = pd.DataFrame({"y": labels, "ad": "a", "user": "u", "when": np.arange(1000)})
        heard = Transcript()
        with heard.budget() as budget:
            sums = UserSums(shards_of(frame, schema, timed=True), budget, schema, 0)
            sums = sums.after(Fitted(fit.blank_head(schema.features).scaled(1, base_logit)))
            sums.probed_residuals(sums.of_start(0, 0), 0, 1, residuals, 0.1, 0.5)
            sums.foresight([0.5, 8], sums.timeline(), 0.25)
            sums.likeness(10, 0.125)
            sums._mean(lambda shard: np.array([40.0 * shard.rows.labels.mean() - 20]), 0.125)
        return heard

    is_late = np.arange(1000) > 600
    is_odd = np.arange(1000) % 2 == 1
    labels = is_late, ~is_late, is_odd, is_late | True, is_late & False
    every = [transcript(1 * own) for own in labels]
    farthest = np.max([distances(one, other) for one in every for other in every], 0)
    assert (farthest <= 1 + 1e-9).all()
    assert (farthest > [0.5, 0.5, 0.45, 0.99]).all()


def clipped(vector, own_radii):
    """As a user of one row and one pattern, through the compiled clip."""
    encoded = Encoded([(np.zeros((1, 1), np.uint16), (0,))], [])
    design = SimpleNamespace(size=1, public=True, encoded=lambda _: encoded)
    layout = Layout((design,), sparse.csr_array(vector))
    ones = np.ones(1), np.ones(vector.size)
    return clipped_by_user(layout, [None], np.arange(2), *ones, own_radii).total


@pytest.mark.parametrize("base_logit", [-7.0, -2.0, 0.0, 3.0])
def test_two_clipped_gradients_are_at_most_1_apart(base_logit):
    own = radii(Residuals.around(base_logit))
    angles = np.linspace(0, 2 * math.pi, 120)
    ends = np.array([clipped(99 * np.array([[np.cos(a), np.sin(a)]]), own) for a in angles])
    assert 0.97 < np.linalg.norm(ends[:, None] - ends, axis=2).max() <= 1 + 1e-12


@given(st.lists(st.integers(1, 10_000), min_size=1, max_size=50), st.floats(0, 0.6))
def test_no_user_weighs_more_than_the_cap_and_no_row_more_than_1(sizes, share):
    tally = Tally.of(np.array(sizes))
    cap = UserCap.leaving(tally, share * len(sizes))
    assert np.minimum(np.array(sizes) / cap.rows, 1).sum() >= share * len(sizes) - 1e-6
    for each in (cap, cap.balanced(tally)):
        factors = each.factors(tally.values)
        assert (factors <= 1 + 1e-12).all()
        assert (factors * tally.values <= cap.rows * (1 + 1e-12)).all()


def test_the_cap_rises_with_epsilon_until_all_rows_count_alike():
    sizes = Tally.of(np.random.default_rng(0).lognormal(3, 1.5, 50_000).round() + 1)
    caps = [user_sums._cap_for(sizes, mu, *user_sums._TO_FIT).rows for mu in (0.2, 1, math.inf)]
    assert caps[0] < caps[1] < caps[2] == sizes.values[-1]


def users_log(users, own=0.0, by_size=0.0, by_session=0.0, seed=0):
    """Each user has an effect of their own, one of their size, and one for each session."""
    rng = np.random.default_rng(seed)
    sizes = 5 * np.ceil(rng.lognormal(1.2, 1.1, users)).astype(int)
    user = np.repeat(np.arange(users), sizes)
    ad = rng.integers(0, 20, user.size)
    logits = np.linspace(-2, 1, 20)[ad] + by_size * np.log(sizes / 20)[user]
    logits += rng.normal(0, own, users)[user] + rng.normal(0, by_session, user.size // 5).repeat(5)
    time = rng.integers(0, 30 * 86_400, user.size // 5).repeat(5) + np.arange(user.size) % 5
    labels = 1 * (rng.random(user.size) < special.expit(logits))
    return pd.DataFrame({"y": labels, "ad": ad, "user": user, "time": 1.7e9 + time})


def trained(log, schema, epsilon=4):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), epsilon, seed=0)
    return trainer.fit(log, verbose=False)


def test_the_mean_prediction_is_that_of_the_rows_and_not_of_light_users():
    log = users_log(2000, by_size=-0.5)
    assert log.groupby("user").y.mean().mean() > 1.25 * log.y.mean()
    assert trained(log, PLAIN, 16).predict(log).mean() == pytest.approx(log.y.mean(), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("schema", [PLAIN, TIMED], ids=["untimed", "timed"])
def test_offsets_gain_where_users_differ(schema):
    log = users_log(2000, own=1.5)
    past, later = log[log.time < log.time.quantile(0.8)], log[log.time >= log.time.quantile(0.8)]
    run = trained(past, schema)
    assert run.settings["offsets"]["y"]["trust"] > 0.8
    assert (
        log_loss(later.y, run.predict(later, history=past)) < run.evaluate(later)["log_loss"] - 0.1
    )


@pytest.mark.slow
def test_offsets_do_no_harm_where_only_sessions_differ():
    log = users_log(3000, by_session=2.5)
    past, later = log[log.time < log.time.quantile(0.8)], log[log.time >= log.time.quantile(0.8)]
    run = trained(past, TIMED)
    plain = run.evaluate(later)["log_loss"]
    assert log_loss(later.y, run.predict(later, history=past)) < plain + 0.0005
    run.settings["offsets"] = {"y": {"ridge": 2.0, "trust": 1.0}}
    assert log_loss(later.y, run.predict(later, history=past)) > plain + 0.01


@pytest.mark.parametrize(
    ("users", "effects", "has_visits", "least", "most"),
    [
        (3000, {"by_session": 2.5}, False, 0, 0.2),
        (3000, {"own": 1.5}, False, 0.8, 1),
        (600, {"by_session": 2.5}, True, 0, 0.2),
        (600, {"own": 1.5}, True, 0.7, 1),
    ],
)
def test_without_a_time_sessions_do_not_pass_for_a_users_own_rate(
    users, effects, has_visits, least, most
):
    """Many users' sizes tell the two apart, and so does a sensitive count of visits."""
    log = users_log(users, **effects)
    log["visits"] = log.groupby("user").cumcount() // 5 * has_visits
    schema = replace(PLAIN, columns=(*PLAIN.columns, Column("visits", "numeric")), unread=("user",))
    mu = 0.84  # Of epsilon 4.
    budget = GaussianBudget(mu, Key.new(0)).take(offsets_share(users, mu, is_timed=False))
    constant = fit.blank_head(schema.features).scaled(1, special.logit(log.y.mean()))
    sums = UserSums(shards_of(log, schema), budget, schema, 0).after(Fitted(constant))
    assert least <= learn_offset_rule(sums, None).trust <= most


def test_an_offset_is_the_trust_times_the_ridge_fit():
    rng = np.random.default_rng(0)
    owners = np.repeat([0, 1, 2], [1, 40, 5000])
    logits = rng.normal(-3, 1, owners.size)
    labels = 1.0 * (rng.random(owners.size) < 0.6)
    history = History(owners, logits, labels, rng.random(owners.size), owners < 0)
    fitted = personal_offsets(history, OffsetRule(2.0, 0.5)) / 0.5
    residuals = history.counted * (labels - special.expit(logits + fitted[owners]))
    np.testing.assert_allclose(np.bincount(owners, residuals), 2.0 * fitted, atol=1e-3)


def test_without_evidence_a_refresh_keeps_the_earlier_rule():
    schema = replace(PLAIN, unread=("user",))
    sums = UserSums(shards_of(users_log(20), schema), GaussianBudget(0.01, Key.new(0)), schema, 0)
    rule = learn_offset_rule(sums, OffsetRule(8.0, 0.9))
    assert (rule.ridge, rule.trust) == (8.0, pytest.approx(0.9, abs=0.3))


@pytest.mark.slow
def test_a_default_release_on_retail_tells_no_customers_own_rate(real_data):
    folder = real_data / "logs/retail"
    schema = Schema.load(folder / "schema.toml")
    log = pd.read_parquet(folder / "train.parquet")
    run = dpads.HybridPlus(dpads.LinearModel(schema), 1, 1e-6, seed=0).fit(log, verbose=False)
    assert run.privacy.unit == "user"
    (head,) = run.model.heads
    assert head.columns[schema.features.index(schema.find("user"))].is_blank

    # The same order line in each customer's name and country. A country may tell its own rate.
    own = log.groupby("customer").agg(rows=("bulk", "size"), rate=("bulk", "mean"))
    own = own[own.rows >= 100].join(log.groupby("customer").country.first()).reset_index()
    asked = log.iloc[[0] * len(own)].assign(
        customer=own.customer.values, country=own.country.values
    )
    scores = own.assign(score=run.predict(asked))
    assert (scores.groupby("country", observed=True).score.nunique() == 1).all()
    assert abs(stats.spearmanr(scores.score, scores.rate)[0]) < 0.35

    test = pd.read_parquet(folder / "test.parquet")
    assert run.predict(test).mean() == pytest.approx(test.bulk.mean(), rel=0.12)
    assert log_loss(test.bulk, run.predict(test)) < 0.51
    assert log_loss(test.bulk, run.predict(test, history=log)) < 0.33
