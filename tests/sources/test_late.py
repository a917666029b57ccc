"""Labels whose conversions arrive late."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dpads
from dpads import Column, InputError, Schema
from dpads.data.ads.reader import read_table
from dpads.data.late import as_known
from dpads.data.shards import Shards
from dpads.linear.carry import blank_head
from dpads.linear.channel import Arrivals, Channel, Errors
from dpads.linear.delays import measure_arrivals
from dpads.linear.fit import fit_head
from dpads.linear.model import ColumnTable, Fitted, Head
from dpads.linear.sums import Sums
from dpads.linear.user_sums import UserSums
from dpads.privacy.randomness import GaussianBudget, Key
from tests.linear.test_privacy import SHORT, Transcript, contents, distances

DAY = 86_400
START = 1_700_000_000
SALE = Column("sale", "label", time="sold", window="10d")
OTHERS = (
    Column("when", "time", "public"),
    Column("site", "categorical", "public"),
    Column("age", "numeric"),
)
SCHEMA = Schema((SALE, *OTHERS))
BY_USER = Schema((*SCHEMA.columns, Column("user", "user")))


def make_log(rows=20_000, seed=0, days=14):
    """A delay is even over the window. Conversions after the last row are recorded too."""
    rng = np.random.default_rng(seed)
    when = START + np.sort(rng.integers(0, days * DAY, rows))
    site = rng.integers(0, 4, rows)
    truth = 0.15 + 0.15 * site
    sale = rng.random(rows) < truth
    sold = np.where(sale, when + rng.integers(0, 10 * DAY, rows), np.nan)
    others = {"age": rng.integers(18, 80, rows), "user": rng.integers(0, rows // 3, rows)}
    columns = {"sale": sale.astype(int), "sold": sold, "when": when, "site": site, "truth": truth}
    return pd.DataFrame(columns | others)


LOG = make_log()
SMALL = make_log(600)


def fit(log, schema=SCHEMA, **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), 4, seed=0)
    return trainer.fit(log, verbose=False, **options)


@pytest.fixture(scope="module")
def run():
    return fit(LOG)


def level(run):
    return run.predict(LOG).mean() / LOG.truth.mean()


def test_young_rows_do_not_pull_the_predictions_down(run):
    known = LOG.assign(sale=(LOG.sold <= LOG.when.max()).astype(int))
    ignoring = fit(known, Schema((Column("sale", "label"), *OTHERS)))
    assert level(ignoring) < 0.7
    assert level(run) == pytest.approx(1, abs=0.07)  # It varies by 0.024 from log to log.
    assert np.corrcoef(run.predict(LOG), LOG.truth)[0, 1] > 0.97
    arrivals = run.settings["arrivals"]["sale"]
    np.testing.assert_allclose(arrivals["shares"], np.divide(arrivals["ages"], 10 * DAY), atol=0.06)
    assert run.privacy.epsilon == pytest.approx(4, abs=0.01)
    assert run.privacy.scope["protected"] == "sale, age, sold."


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [dpads.DPSGD, dpads.HybridPlus, dpads.LabelDP])
def test_towers_are_not_pulled_down_either(cli, trainer, tmp_path):
    run = trainer(dpads.TwoTowerMLP(SCHEMA), 4, seed=0).fit(
        LOG, out=tmp_path / "run", verbose=False
    )
    assert run.predict(LOG).mean() == pytest.approx(LOG.truth.mean(), rel=0.07)
    assert 3.9 < run.privacy.epsilon <= 4
    assert cli("verify", tmp_path / "run", "--json")["verified"]


@pytest.mark.slow
def test_likelier_conversions_that_come_sooner_are_not_overrated():
    log = make_log(60_000, days=20)
    odds = np.exp(2 * (log.truth - 0.45))
    share = (log.sold - log.when) / (10 * DAY)
    log["sold"] = log.when + 10 * DAY * share / (share + odds * (1 - share))
    run = fit(log)
    assert run.settings["arrivals"]["sale"]["haste"] == pytest.approx(2, abs=0.7)
    np.testing.assert_allclose(run.predict(log), log.truth, atol=0.03)


def test_rare_conversions_spend_nothing_on_their_haste():
    rare = LOG.assign(sale=LOG.sale * (LOG.index % 8 == 0), sold=LOG.sold.where(LOG.index % 8 == 0))
    assert fit(rare).settings["arrivals"]["sale"]["haste"] == 0


def test_a_conversion_moves_the_sums_by_logit_by_their_sensitivity_at_most():
    def transcript(sale, delay, age):
        log = SMALL[:1].assign(sale=sale, sold=SMALL.when[0] + delay, age=age)
        by_age = replace(ColumnTable.of(0, np.array([4.0])), weights=np.array([0, -1.0, 1]))
        start = Fitted(Head([*blank_head(SCHEMA.public).columns, by_age]))
        with (heard := Transcript()).budget() as budget:
            sums = Sums(Shards.of(read_table(log, SCHEMA)), budget, SCHEMA, 0).after(start)
            sums.delays_by_logit(np.zeros(1), Arrivals([0, 10 * DAY], [0, 1]), 1.0)
        return heard

    cases = [(0, np.nan), (1, 0), (1, 10 * DAY)]
    every = [transcript(*case, age) for case in cases for age in (1, 99)]
    assert max(distances(a, b)[0] for a in every for b in every) == pytest.approx(1, abs=1e-3)


def test_what_comes_after_the_time_is_not_known(tmp_path):
    now = START + 12 * DAY
    then = SMALL[SMALL.when <= now]
    then = then.assign(sale=(then.sold <= now).astype(int), sold=then.sold.where(then.sold <= now))
    dpads.prepare(SMALL, tmp_path / "store", SCHEMA)
    logs = {
        now: then,
        "2023-11-26 22:13:20": SMALL,
        pd.Timestamp(now, unit="s"): tmp_path / "store",
    }
    first, *others = (contents(fit(log, as_of=t).model.heads[0]) for t, log in logs.items())
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_a_conversion_after_the_window_takes_what_is_given_it_along():
    value = Column("value", "label", type="value", max=9, given="sale")
    schema = Schema((SALE, value, *OTHERS))
    delays = np.array([-3600, 10 * DAY, 10 * DAY + 1, 2 * DAY])
    rows = read_table(SMALL[:4].assign(sale=1, value=5, when=START, sold=START + delays), schema)
    assert rows.labels.tolist() == [[1, 5], [1, 5], [0, 0], [1, 5]]
    assert as_known(rows, schema, START + 2 * DAY).labels[:, 1].tolist() == [5, 0, 0, 5]
    assert as_known(rows, schema, START).labels[:, 1].tolist() == [5, 0, 0, 0]


def test_only_mature_rows_are_scored(run):
    mature = LOG[LOG.when <= LOG.when.max() - 10 * DAY]
    for metrics in (run.evaluate(LOG), dpads.evaluate(run, LOG).metrics):
        assert metrics["rows"] == len(mature)
        assert metrics["positive_rate"] == pytest.approx(mature.sale.mean())
    assert dpads.evaluate(run, LOG, epsilon=1).metrics["rows"] == len(mature)
    assert run.evaluate(LOG, as_of="2030-01-01")["rows"] == len(LOG)
    assert 20 < fit(SMALL, holdout=0.2).metrics["rows"] < 50
    with pytest.raises(InputError, match="no row to evaluate on is 10d old"):
        fit(SMALL, holdout="time:0.2")


def test_a_short_log_needs_an_earlier_runs_delays(run):
    fresh = make_log(10_000, seed=1, days=5)
    with pytest.raises(InputError, match="no row is 10d old"):
        fit(fresh)
    refreshed = dpads.calibrate(run, fresh, 4, seed=0, verbose=False)
    assert level(refreshed) == pytest.approx(1, abs=0.18)  # Only a quarter of them have come.


def test_a_history_of_young_rows_gives_no_negative_offsets():
    run = fit(SMALL, BY_USER)
    run.settings["offsets"] = {"sale": {"ridge": 2.0, "trust": 1.0}}
    run.settings["arrivals"] = {"sale": {"ages": [0, 10 * DAY], "shares": [0, 1]}}
    history = make_log(5000, days=5).assign(user=lambda log: log.user % 5)
    ratio = history.truth.mean() / run.predict(history).mean()
    offsets = run.personalize(history).offset
    assert offsets.mean() == pytest.approx(np.log(ratio) / (1 - history.truth.mean()), abs=0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sale": 1, "sold": np.nan}, "column sold: sale is above 0, and has no time"),
        ({"sale": 1, "sold": 3600}, "must be a time, and not a delay"),
        ({"sale": 0, "sold": START + 5, "when": START}, "within the window, and sale is 0"),
        ({"sale": 1, "sold": START * 1000}, "Both need the same unit"),
        ({"when": np.nan}, "column when: the row has no time"),
        ({"when": START * 1000, "sale": 0, "sold": np.nan}, "needs to know the unit of when"),
    ],
)
def test_bad_times_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        fit(SMALL.assign(**change))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((SALE, *OTHERS[1:]), "needs each row's age"),
        ((SALE, replace(OTHERS[0], role="sensitive"), OTHERS[1]), "needs each row's age"),
        ((SALE, *OTHERS, Column("sold", "numeric")), "gives that label away"),
        ((SALE, *OTHERS, Column("sold", "ignored", "public")), "gives that label away"),
        ((SALE, replace(SALE, name="more", given="sale"), *OTHERS), "which is late too"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        Schema(columns)


def test_a_conversions_time_is_protected_everywhere(tmp_path):
    with pytest.raises(InputError, match="cannot be the user column"):
        fit(SMALL, user_column="Sold")
    budget = dpads.Budget.create(tmp_path / "budget", 10, 1e-6)
    fit(SMALL, budget=budget)
    public = Schema((Column("sale", "label"), *OTHERS, Column("sold", "numeric", "public", 1e9)))
    with pytest.raises(InputError, match="sold"):
        fit(SMALL, public, budget=budget)


def test_a_time_after_the_logs_export_gets_a_warning(caplog):
    is_known = LOG.sold <= LOG.when.max()
    exported = LOG.assign(sale=is_known, sold=LOG.sold.where(is_known))[::5]
    for log, days in ((LOG[::5], 40), (exported, 14.5), (exported, 18)):
        assert "The conversions stop" not in caplog.text
        fit(log, as_of=START + days * DAY)
    assert "The conversions stop at 2023-11-28" in caplog.text


@given(*[st.floats(1e-4, 1 - 1e-7)] * 2, st.floats(0, 0.49), st.none() | st.floats(-3, 3))
def test_the_posterior_is_a_label_whose_residual_has_the_mean_zero(p, arrived, flip, haste):
    errors = Errors(flip, 1 - flip) if haste is None else Errors(0.0, arrived, haste, 0.3)
    mean = errors.false * (1 - p) + errors.at(p).true * p
    residuals = errors.posterior(np.array([0.0, 1.0]), p) - p
    assert ((-p <= residuals) & (residuals <= 1 - p)).all()
    assert residuals @ [1 - mean, mean] == pytest.approx(0, abs=1e-9)
    variance = residuals**2 @ [1 - mean, mean]
    assert errors.information(p) * p * (1 - p) == pytest.approx(variance, abs=1e-9)


@pytest.mark.parametrize("by_user", [False, True], ids=["rows", "users"])
def test_a_neighbour_moves_no_sum_past_its_sensitivity(by_user, monkeypatch):
    monkeypatch.setattr("dpads.linear.delays._FEWEST_MATURE", 1)
    monkeypatch.setattr("dpads.linear.delays._FREQUENT", -1e9)
    log = SMALL.assign(user=np.arange(len(SMALL)) // 3)
    now = float(log.when.max())

    def fitted(log, transcript):
        table = as_known(read_table(log, BY_USER), BY_USER, now)
        shards = Shards.of(table, by_user, key=Key.new(0))
        kind = UserSums if by_user else Sums
        with transcript.budget() as budget:
            arrivals = measure_arrivals(kind(shards, budget.take(0.1), BY_USER, 0), now, None)
            channel = Channel(arrivals=arrivals, as_of=now)
            sums = kind(shards, budget.take(0.9), BY_USER, 0, channel=channel)
            return contents(fit_head(sums, replace(SHORT, crosses=0), 1.0).head)

    def changed(first, delay, age):
        own = log.index.isin(range(first, first + 1 + 2 * by_user))
        sale = np.where(own, np.isfinite(delay), log.sale)
        return log.assign(
            sale=sale, sold=log.sold.mask(own, log.when + delay), age=log.age.mask(own, age)
        )

    moved = []
    for first, other_delay in ((0, 9 * DAY), (450, np.nan)):
        head = fitted(changed(first, 0, 20), one := Transcript())
        replayed = fitted(changed(first, other_delay, 1e6), other := Transcript(one))
        np.testing.assert_array_equal(replayed, head)
        moved.append(distances(one, other))
    assert moved[0][1] == pytest.approx(1)  # The histogram of delays.
    assert max(map(max, moved)) <= 1 + 1e-9


def test_under_one_seed_another_time_gets_other_noise(monkeypatch):
    keys, release = [set(), set()], GaussianBudget.release
    for own, days in zip(keys, (22, 23), strict=True):  # No conversion comes between the two.
        spy = lambda b, *a, own=own: own.add(b._key.secret) or release(b, *a)  # noqa: E731
        monkeypatch.setattr(GaussianBudget, "release", spy)
        fit(SMALL.assign(sale=0, sold=np.nan), as_of=START + days * DAY)
    assert keys[0]
    assert not keys[0] & keys[1]
