"""Labels that a partner has randomized already."""

import json

import numpy as np
import pandas as pd
import pytest

import dpads
from dpads import Column, InputError, Schema
from dpads.methods.plan import PublicFacts, TowerFacts
from dpads.privacy.label_plans import LabelPlan
from dpads.privacy.statements.statement import BUDGET_TOLD, SEEDED, TOLD

PUBLIC = Schema((Column("click", "label", randomized=2.0), Column("site", "categorical", "public")))
SENSITIVE = Schema((*PUBLIC.columns, Column("age", "numeric")))
BY_USER = Schema((*PUBLIC.columns, Column("user", "user")))


def make_log(rows=30_000):
    rng = np.random.default_rng(0)
    site = rng.integers(0, 4, rows)
    truth = 0.04 + 0.08 * site
    true = rng.random(rows) < truth
    click = true ^ (rng.random(rows) < 1 / (1 + np.exp(2)))
    columns = {"click": click, "true": true, "site": site, "truth": truth}
    return pd.DataFrame(
        {**columns, "age": rng.integers(18, 80, rows), "user": np.arange(rows) // 5}
    )


LOG = make_log()


def fit(schema, epsilon=None, log=LOG[:2000], **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), epsilon, seed=0)
    return trainer.fit(log, verbose=False, **options)


def mechanisms(run):
    return [(phase["mechanism"], round(phase["epsilon"], 2)) for phase in run.privacy.phases]


@pytest.fixture(scope="module")
def run():
    return fit(PUBLIC, log=LOG)


def test_the_predictions_are_of_the_true_labels(run):
    for own in (run, fit(SENSITIVE, 4, LOG)):
        np.testing.assert_allclose(own.predict(LOG), LOG.truth, atol=0.025)


def test_the_statement_carries_the_sources_epsilon(cli, run, tmp_path):
    assert (run.privacy.epsilon, run.privacy.delta) == (2, 0)
    assert TOLD in run.privacy.summary()
    assert SEEDED in run.privacy.assumptions  # A seed chooses rows by a digest of them all.
    run.save(tmp_path / "run")
    assert "not checked" in cli("verify", tmp_path / "run").stdout
    stated = tmp_path / "run/release/privacy.json"
    stated.write_text(stated.read_text().replace('"epsilon": 2.0', '"epsilon": 1.0'))
    assert (
        "states epsilon 1.0, not 2.0"
        in json.loads(cli("verify", tmp_path / "run", "--json", code=1).stdout)["problems"][
            "statement"
        ][-1]
    )


def test_noise_is_added_for_whatever_the_labels_own_does_not_cover():
    told, own = "randomized-labels", "gaussian-sums"
    assert mechanisms(fit(PUBLIC, 4)) == [(told, 2)]
    assert mechanisms(fit(PUBLIC, 1)) == [(own, 1)]
    assert mechanisms(fit(SENSITIVE, 4)) == [(own, 4)]
    assert mechanisms(fit(BY_USER)) == [(told, 10)]
    assert mechanisms(fit(BY_USER, 4)) == [(own, 4)]
    weights = {"sample_weight": np.ones(2000), "max_weight": 1}
    for schema, options in [
        (SENSITIVE, {}),
        (BY_USER, {"unit": "row"}),
        (BY_USER, {"holdout": "user:0.2"}),
        (PUBLIC, weights),
    ]:
        with pytest.raises(InputError, match="need an epsilon of their own"):
            fit(schema, **options)


def test_a_run_without_noise_is_private_only_if_it_reads_nothing_else():
    def epsilon(schema, **options):
        trainer = dpads.NonPrivate(dpads.LinearModel(schema, crosses=0))
        return trainer.fit(LOG[:500], verbose=False, **options).privacy.epsilon

    assert epsilon(PUBLIC) == 2
    assert epsilon(SENSITIVE) is None
    assert epsilon(PUBLIC, init_from=fit(PUBLIC), init_data="public") is None
    with_towers = PublicFacts(PUBLIC, 500, 500, towers=TowerFacts(1.0))
    assert dpads.NonPrivate(None, schema=PUBLIC).plan(with_towers).outside is None


def test_a_budget_says_that_it_rests_on_what_it_was_told(tmp_path):
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    fit(PUBLIC, budget=budget)
    assert BUDGET_TOLD in fit(PUBLIC, 1, budget=budget).privacy.assumptions


def test_a_header_that_names_the_only_feature_is_no_row(run, tmp_path):
    for text in ("site\n0\n3\n", "site,id\n0,1\n3,2\n", "id,x,site\n7,7,0\n8,8,3\n"):
        (tmp_path / "rows.csv").write_text(text)
        np.testing.assert_allclose(run.predict(tmp_path / "rows.csv"), [0.04, 0.28], atol=0.025)


def test_a_value_that_is_its_columns_name_is_no_header(run, tmp_path):
    (tmp_path / "rows.csv").write_text("site\nother\nsite\n")
    assert len(run.predict(tmp_path / "rows.csv")) == 3


def test_labels_that_were_not_randomized_are_refused():
    with pytest.raises(InputError, match="not randomized like that"):
        fit(PUBLIC, log=LOG.assign(click=LOG.true & (LOG.site < 2)))


def test_the_metrics_are_those_of_the_true_labels(run):
    true = run.evaluate(LOG.assign(click=LOG.true), true_labels=True)
    assert true["positive_rate"] == pytest.approx(LOG.true.mean())
    for found in (run.evaluate(LOG), dpads.evaluate(run, LOG).metrics):
        for name in ("log_loss", "auc", "calibration", "calibration_slope"):
            assert found[name] == pytest.approx(true[name], rel=0.06), name
    rare = LOG.assign(click=LOG.true & (LOG.site < 2))
    assert run.evaluate(rare)["positive_rate"] == pytest.approx(rare.click.mean())
    with pytest.raises(InputError, match="--true-labels"):
        dpads.evaluate(run, LOG, epsilon=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "epsilon", "stated"),
    [(dpads.LabelDP, None, 2), (dpads.Hybrid, 4, 4), (dpads.HybridPlus, 4, 4)],
)
def test_towers_do_not_randomize_them_again(trainer, epsilon, stated, monkeypatch):
    monkeypatch.setattr(LabelPlan, "randomize", None)
    run = trainer(dpads.TwoTowerMLP(SENSITIVE), epsilon, seed=0).fit(LOG, verbose=False)
    assert run.privacy.epsilon == pytest.approx(stated, abs=0.02)
    assert run.predict(LOG).mean() == pytest.approx(LOG.true.mean(), rel=0.08)


def test_every_label_and_every_row_of_a_user_counts():
    both = Schema((*PUBLIC.columns, Column("true", "label", randomized=3.0)))
    assert mechanisms(fit(both)) == [("randomized-labels", 5)]
    mixed = Schema((*PUBLIC.columns, Column("true", "label")))
    assert mechanisms(fit(mixed, 4)) == [("gaussian-sums", 4)]
    sizes = np.full(25, 20)
    by_user = PublicFacts(PUBLIC, 500, 25, 20, towers=TowerFacts(1.0), user_sizes=sizes)
    assert dpads.LabelDP(None, schema=PUBLIC).plan(by_user).outside.epsilon == 2 * 8
