"""Rows that need no protection."""

import numpy as np
import pandas as pd
import pytest

import dpads
from dpads import Column, InputError, Schema
from dpads.compat import replacing
from dpads.methods.linear_stages import _SumsOfLabel
from dpads.privacy.randomness import GaussianBudget, NoiselessBudget
from dpads.privacy.statements.statement import BUDGET_CONSENT
from tests.linear.test_privacy import Transcript, contents, distances

PLAIN = Schema(
    (
        Column("click", "label"),
        Column("site", "categorical", "public"),
        Column("age", "numeric"),
        Column("user", "user"),
    )
)
SCHEMA = Schema((*PLAIN.columns, Column("agreed", "consent", "public")))


def make_log(users, rows_each, seed=0, habits=0.0):
    """Every third user consents, and those click more."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), rows_each)
    site = rng.integers(0, 60, user.size)
    agreed = user % 3 == 0
    logits = site % 4 - 2.5 + agreed + habits * (user % 5 - 2)
    click = rng.logistic(size=user.size) < logits
    return pd.DataFrame({"click": click, "site": site, "age": 30, "user": user, "agreed": agreed})


SMALL = make_log(330, 4)


def fit(log, schema=SCHEMA, epsilon=1, seed=0, **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), epsilon, 1e-6, seed=seed)
    return trainer.fit(log, verbose=False, **options)


def test_both_kinds_of_rows_beat_either_alone():
    log, test = make_log(1500, 6), make_log(1500, 6, seed=1).assign(user=-1)
    alone = dpads.NonPrivate(dpads.LinearModel(PLAIN, crosses=0))
    runs = fit(log), fit(log, PLAIN), alone.fit(log[log.agreed], unit="user", verbose=False)
    both, *others = (run.evaluate(test.drop(columns="agreed")) for run in runs)
    assert both["log_loss"] < min(other["log_loss"] for other in others) - 0.005
    assert both["calibration"] == pytest.approx(1, abs=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["row", "user"])
def test_the_rates_are_the_whole_logs_whoever_consents(unit):
    """At one site nobody is asked, and elsewhere those who consent click five times as often."""
    rng = np.random.default_rng(0)
    user = np.arange(30_000) // 2
    site = user % 3
    agreed = (user % 10 < 3) & (site < 2)
    click = rng.random(user.size) < np.where(agreed, 0.4, 0.08) * (1 + site**2 / 2)
    log = pd.DataFrame({"click": click, "site": site, "age": 30, "user": user, "agreed": agreed})
    predicted = fit(log, epsilon=4, unit=unit).predict(log.assign(user=-1)[:6:2])
    np.testing.assert_allclose(predicted, log.groupby("site").click.mean(), rtol=0.12)


def test_a_few_consenting_users_are_protected_like_the_rest():
    few = SMALL.assign(agreed=SMALL.user < 5)
    assert fit(few).schema.unread == ("user",)


def test_a_release_knows_consenting_users_alone(tmp_path):
    log = make_log(330, 30, habits=1.0)
    fit(log, out=tmp_path / "run")
    users = log.drop_duplicates("user").assign(site=0)
    run = dpads.load(tmp_path / "run")
    is_known = run.predict(users) != run.predict(users.assign(user=-1))
    np.testing.assert_array_equal(is_known, users.agreed)
    withdrawn = fit(log.drop(columns="agreed"), PLAIN, init_from=run)
    assert np.ptp(withdrawn.predict(users)) == 0
    assert "are NOT protected" in withdrawn.privacy.summary()


@pytest.mark.parametrize("unit", ["row", "user"])
def test_a_neighbour_moves_only_noisy_sums_and_none_past_its_sensitivity(unit):
    """One user has rows of both kinds. Given the same noisy sums, the model is the very same."""
    log = SMALL.assign(agreed=SMALL.agreed | (SMALL.index == 4))
    own = log.index.isin([5] if unit == "row" else [5, 6, 7])
    exact = NoiselessBudget.release

    def fitted(log, transcript):
        with transcript.budget():
            heard = GaussianBudget.release

            def release(budget, *sums):
                return (heard if budget.mu < np.inf else exact)(budget, *sums)

            with replacing(GaussianBudget, "release", release):
                return fit(log, seed=None, unit=unit)

    run = fitted(log.assign(click=log.click & ~own), one := Transcript(mu=1.0))
    changed = log.assign(click=log.click | own, age=log.age.mask(own, 1e6))
    replayed = fitted(changed, other := Transcript(one, mu=1.0))
    np.testing.assert_array_equal(*(contents(r.model.heads[0]) for r in (run, replayed)))
    assert 0.5 < max(distances(one, other)) <= 1 + 1e-9
    assert one.costs.sum() == pytest.approx(run.privacy.phases[0]["mu"] ** 2)


def test_a_budget_says_that_it_does_not_cover_them(tmp_path):
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    fit(SMALL, budget=budget)
    later = fit(SMALL, PLAIN, budget=budget).privacy
    assert BUDGET_CONSENT in later.assumptions
    assert "if a row consented in none" in " ".join(later.summary().split())


def test_only_a_clear_yes_is_consent(tmp_path):
    from dpads.data.ads.reader import prepare, read_table

    prepare(SMALL[:5].assign(agreed=["yes", "1", "", None, "false"]), tmp_path / "store", SCHEMA)
    assert read_table(tmp_path / "store", SCHEMA).consents.tolist() == [1, 1, 0, 0, 0]
    for log, message in [
        (SMALL.assign(agreed=2), "consent is 0 or 1"),
        (SMALL.assign(agreed=1), "would cover none"),
        (SMALL.drop(columns="agreed"), "to know which rows to protect"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(log)


@pytest.mark.slow
def test_towers_train_without_noise_on_the_consenting_rows_alone(monkeypatch):
    from dpads.neural.phases.plain import PlainPhase

    seen, make = [], PlainPhase.__init__
    monkeypatch.setattr(PlainPhase, "__init__", lambda *a: seen.append(a[2]) or make(*a))
    log = make_log(1500, 6)
    run = dpads.DPSGD(dpads.TwoTowerMLP(SCHEMA), 1, seed=0).fit(log, verbose=False)
    (table,) = seen
    np.testing.assert_array_equal(table.labels, log.click[log.agreed])
    assert run.evaluate(log)["auc"] > 0.7


def test_no_sum_without_noise_reads_a_protected_row(monkeypatch):
    exact, of = [], _SumsOfLabel.of

    def record(sums, rows, budget, *more, **named):
        if budget.mu == np.inf or isinstance(budget, NoiselessBudget):
            exact.append(len(rows.train))
        return of(sums, rows, budget, *more, **named)

    monkeypatch.setattr(_SumsOfLabel, "of", record)
    fit(SMALL)
    assert exact == [SMALL.agreed.sum()] * 3  # The free fit, its control, and the users' weights.
