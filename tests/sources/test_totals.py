"""Labels that arrive only as noisy totals."""

import json
import sqlite3
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import special

import dpads
from dpads import Column, InputError, Schema
from dpads.privacy.randomness import Key
from dpads.privacy.statements.statement import SEEDED, TOLD
from tests.helpers import assert_noise

SCHEMA = Schema(
    (
        Column("sale", "label"),
        Column("site", "categorical", "public"),
        Column("device", "categorical", "public"),
        Column("price", "numeric", "public"),
        Column("age", "numeric"),
    )
)


def make_log(rows, seed=0):
    rng = np.random.default_rng(seed)
    site, device = rng.integers(0, 6, rows), rng.integers(0, 2, rows)
    price = np.where(rng.random(rows) < 0.1, np.nan, rng.normal(5, 10, rows).round(1))
    truth = special.expit(site / 4 + (site % 2 == device) + (price > 8) - 3)
    columns = {"site": [f"s{n}" for n in site], "device": device, "price": price, "truth": truth}
    return pd.DataFrame({"sale": (rng.random(rows) < truth).astype(int), **columns, "age": 30})


LOG = make_log(40_000)
IMPRESSIONS = LOG.drop(columns=["sale", "age"])


@pytest.fixture(scope="module")
def plan():
    return dpads.plan_totals(IMPRESSIONS, SCHEMA, 2, rate=0.2)


@pytest.fixture(scope="module")
def totals(plan):
    return plan.simulate(LOG, seed=0)


def fit(plan, totals, **options):
    return dpads.fit_totals(IMPRESSIONS, plan, totals, verbose=False, **options)


def error(run):
    return np.abs(run.predict(IMPRESSIONS) - LOG.truth).mean()


def from_sql(plan, log):
    with sqlite3.connect(":memory:") as database:
        log.to_sql("impressions", database)
        return pd.concat(pd.read_sql(plan.sql(table), database) for table in plan.tables)


def exact(plan, log):
    by_table = log.sale.groupby
    buckets = plan.assign(log)
    return pd.concat({name: by_table(own).sum() for name, own in buckets.items()})


@pytest.mark.slow
def test_the_commands_learn_a_cross_without_any_label(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.to_parquet("log.parquet")
    IMPRESSIONS.to_parquet("shown.parquet")
    with (tmp_path / "schema.toml").open("w") as file:
        file.write('[columns]\nsale = "label"\nage = "numeric"\n')
        file.writelines(f'{c.name} = {{kind="{c.kind}", role="public"}}\n' for c in SCHEMA.public)
    for command in (
        "plan shown.parquet --schema schema.toml --epsilon 4 --out plan.json",
        "assign shown.parquet --plan plan.json --keep site --out buckets.csv",
        "simulate log.parquet --plan plan.json --out totals.csv",
    ):
        cli("totals", *command.split())
    train = "train", "shown.parquet", "--plan", "plan.json", "--totals", "totals.csv"
    train += "--schema", "schema.toml"
    stated = cli(*train, "--added-by", "<b>Room</b>", "--out", "run", "--json")["privacy"]
    assert error(dpads.load("run")) < 0.025
    assert pd.read_csv("buckets.csv").site.equals(LOG.site)
    assert (stated["epsilon"], stated["delta"]) == (4, 0)
    assert stated["phases"][0]["added_by"] == "<b>Room</b>"
    assert "not checked" in cli("verify", "run").stdout
    cli("report", "run", "--out", "card.html")
    card = (tmp_path / "card.html").read_text()
    assert TOLD in card
    assert "&lt;b&gt;Room" in card
    assert (
        cli(*train, "--added-by", "<b>Room</b>", "--out", "run", "--resume", "--json")["privacy"]
        == stated
    )
    assert "does not apply" in cli(*train, "--unit", "user", "--out", "other", code=2).stderr


@pytest.mark.parametrize("aggregators", [1, 2])
def test_the_noise_has_the_drafts_scale(plan, aggregators):
    """The draft's is 2 maxValue / epsilon. With no conversion, a total is its noise alone."""
    own = replace(plan, aggregators=aggregators)
    drawn = pd.concat(own.simulate(LOG[:50].assign(sale=0), seed) for seed in range(12))
    scales = drawn.table.map({table.name: 2 / table.epsilon for table in plan.tables})
    assert_noise(drawn.total / scales, np.sqrt(2 * aggregators))
    assert sum(table.epsilon for table in plan.tables) == pytest.approx(2, abs=1e-9)


@pytest.mark.parametrize(
    "label", [Column("sale", "label"), Column("sale", "label", type="value", max=7)]
)
def test_a_label_moves_one_total_of_each_table_by_its_max(plan, label, monkeypatch):
    monkeypatch.setattr("dpads.privacy.randomness.Key.whole_laplace", lambda *_: 0)
    own = replace(plan, schema=replace(SCHEMA, columns=(label, *SCHEMA.without_labels)))
    logs = (LOG[:9].assign(sale=[first, *[1] * 8]) for first in (0, 1e9 if label.max else 1))
    one, other = map(own.simulate, logs)
    assert ((other.total - one.total).abs().groupby(one.table).sum() == label.bound).all()


def test_under_one_seed_other_labels_get_other_noise(plan, totals):
    other = plan.simulate(LOG.assign(sale=LOG.sale ^ (LOG.index == 0)), seed=0)
    assert (other.total - totals.total).abs().median() > 2
    assert SEEDED in fit(plan, totals).privacy.assumptions


def test_the_plan_reads_no_label_and_keeps_its_limits(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    with_labels = dpads.plan_totals(LOG.sort_values("sale"), SCHEMA, 2, rate=0.2)
    assert dpads.TotalsPlan.load(tmp_path / "plan.json").to_dict() == with_labels.to_dict()
    small = dpads.plan_totals(IMPRESSIONS, SCHEMA, 0.3, max_tables=2, max_buckets=12)
    assert len(small.tables) <= 2
    assert sum(map(small.size, small.tables)) <= 12
    assert small.epsilon == 0.3
    stored = plan.to_dict()
    stored["tables"][0]["epsilon"] /= 2
    (tmp_path / "changed.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="was changed"):
        dpads.TotalsPlan.load(tmp_path / "changed.json")


@settings(max_examples=8)
@given(st.lists(st.text("a1 '\"\\;-é\n", max_size=4), min_size=2, max_size=6), st.integers(0, 9))
def test_the_sql_gives_the_totals_of_the_assigned_buckets(values, seed):
    log = make_log(300, seed)
    log["site"] = np.random.default_rng(seed).choice([*values, "x'); DROP TABLE t;--", None], 300)
    log["device"] = (log.device > 0 if seed % 2 else log.device).where(log.price > 0)
    columns = (
        replace(c, name='a "b', literal=True) if c.name == "site" else c for c in SCHEMA.columns
    )
    log = log.rename(columns={"site": 'a "b'})
    plan = dpads.plan_totals(log, Schema(tuple(columns), strict=False), 4000, rate=0.5)
    assert (
        from_sql(plan, log).set_index(["table", "bucket"]).total.to_dict()
        == exact(plan, log).to_dict()
    )


def test_totals_without_noise_give_no_guarantee(plan):
    small = dpads.plan_totals(IMPRESSIONS, SCHEMA, 2, max_tables=2)
    assert fit(small, from_sql(small, LOG)).privacy.epsilon is None
    run = fit(plan, from_sql(plan, LOG), added_by="a room that forgot it")
    assert run.privacy.epsilon is None
    assert error(run) < 0.025


def test_negative_totals_missing_buckets_and_batches_are_taken(plan):
    parts = [LOG[:200], LOG[200:15_000], LOG[15_000:]]
    batches = [
        plan.simulate(part, seed=0).sample(frac=0.9, random_state=len(part)) for part in parts
    ]
    assert (batches[0].total < 0).any()
    run = fit(plan, batches)
    assert error(run) < 0.035
    assert run.predict(IMPRESSIONS).mean() == pytest.approx(LOG.sale.mean(), rel=0.03)
    assert (run.privacy.epsilon, run.settings["totals"]["batches"]) == (2, 3)
    together = fit(plan, pd.concat(own.assign(batch=n) for n, own in enumerate(batches)))
    np.testing.assert_allclose(together.predict(IMPRESSIONS), run.predict(IMPRESSIONS), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, own: t.assign(table=t.table.mask(own, "other")), "has no table 'other'"),
        (lambda t, own: t[~own], "nothing of the table t0_site"),
        (
            lambda t, own: t.assign(bucket=t.bucket + own),
            "t0_site has the buckets 0 to 6, and not 7",
        ),
        (lambda t, own: pd.concat([t, t[own]]), "t0_site needs a column named batch"),
        (lambda t, own: [t, t[own].assign(total=1)], "is in 1 of the 2 batches"),
        (lambda t, own: [t, t.copy()], "batches of the table t0_site are the same"),
        (lambda t, own: t.assign(total=t.total.astype(str).mask(own, "x")), "table 't0_site"),
        (
            lambda t, own: t.assign(total=t.total.mask(own, 1e6)),
            "t0_site, the total of the bucket 0",
        ),
        (lambda t, own: t.assign(total=t.total.mask(own, t.total // 4)), "t0_site adds up to"),
    ],
)
def test_totals_that_do_not_fit_are_refused(plan, totals, change, message):
    name = plan.tables[0].name
    with pytest.raises(InputError, match=message.replace("t0_site", name)):
        fit(plan, change(totals, totals.table == name))


def test_the_totals_of_another_plan_are_refused(totals):
    with pytest.raises(InputError, match="the totals of another plan"):
        fit(dpads.plan_totals(IMPRESSIONS, SCHEMA, 1.9, rate=0.2), totals)


def test_a_column_that_an_earlier_model_took_for_public_stays_so(plan, totals, tmp_path):
    hidden = (replace(c, role="sensitive") if c.name == "price" else c for c in SCHEMA.columns)
    schema = Schema(tuple(hidden))
    later = dpads.plan_totals(IMPRESSIONS, schema, 1, init_from=fit(plan, totals))
    trainer = dpads.HybridPlus(dpads.LinearModel(schema), 1)
    with pytest.raises(InputError, match="price is sensitive here, and was public"):
        trainer.fit(LOG[:100], init_from=fit(later, later.simulate(LOG)))
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    fit(later, later.simulate(LOG), budget=budget)
    with pytest.raises(InputError, match="price"):
        dpads.HybridPlus(dpads.LinearModel(schema), 1).fit(LOG[:100], budget=budget)


def test_the_rows_of_totals_are_not_disjoint_from_themselves(plan, totals):
    def train(log, parent=None):
        trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA, crosses=0), 1)
        return trainer.fit(log, init_from=parent, init_data="disjoint" if parent else "same")

    of_totals, of_rows = fit(plan, totals), train(LOG)
    for again in (
        lambda: train(LOG, of_totals),
        lambda: train(LOG.assign(sale=LOG.sale ^ (LOG.index == 5)), of_rows),
        lambda: dpads.plan_totals(IMPRESSIONS, SCHEMA, 1, init_from=of_rows, init_data="disjoint"),
    ):
        with pytest.raises(InputError, match="this very data"):
            again()
    assert train(LOG.assign(site=LOG.site.to_numpy()[::-1]), of_totals).privacy.epsilon <= 2


def test_each_table_and_aggregator_has_noise_of_its_own(plan, monkeypatch):
    keys = []
    monkeypatch.setattr(Key, "whole_laplace", lambda key, *_: keys.append(key.secret) or 0)
    replace(plan, aggregators=2).simulate(LOG[:50])
    assert len(set(keys)) == 2 * len(plan.tables)


def test_an_earlier_model_steers_the_plan_and_its_cost_is_carried(plan, totals):
    earlier = fit(plan, totals)
    later = dpads.plan_totals(IMPRESSIONS, SCHEMA, 1, max_tables=4, init_from=earlier)
    pairs = {table.columns: table.epsilon for table in later.tables if table.columns[1:]}
    assert set(max(pairs, key=pairs.get)) == {"site", "device"}
    assert fit(later, later.simulate(LOG)).privacy.epsilon == 3
    apart = dpads.plan_totals(make_log(9000, 1), SCHEMA, 1, init_from=earlier, init_data="disjoint")
    assert fit(apart, apart.simulate(LOG)).privacy.epsilon == 2
