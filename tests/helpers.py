"""A small log with every kind of column, and checks that several tests share."""

from dataclasses import asdict

import numpy as np
import pandas as pd
from scipy import stats

from dpads import Column, HybridPlus, LinearModel, Schema
from dpads.data.selection import Lottery
from dpads.linear.offsets import OffsetRule
from dpads.privacy.randomness import Key

LOTTERY = Lottery(Key.new(0))
SCHEMA = Schema(
    (
        Column("click", "label"),
        Column("when", "time", "public"),
        Column("price", "numeric", "public"),
        Column("site", "categorical", "public"),
        Column("title", "tokens", "public", max_tokens=4),
        Column("age", "numeric"),
        Column("interests", "tokens", max_tokens=3),
        Column("user", "user"),
    )
)


def make_frame(rows=400, seed=0):
    rng = np.random.default_rng(seed)
    site, age = rng.integers(0, 6, rows), rng.integers(1, 80, rows)

    def words(most):  # From so few that many lists repeat one.
        return [" ".join(rng.choice(list("abc"), rng.integers(0, most + 2))) for _ in range(rows)]

    logits = 1.5 * (site % 2) + 2.0 * (age > 30) - 2.5
    return pd.DataFrame(
        {
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
            "when": np.arange(rows),
            "price": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(5, 20, rows).round(2)),
            "site": [f"s{i}" for i in site],
            "title": words(4),
            "age": age,
            "interests": words(3),
            "user": [f"u{i}" for i in rng.integers(0, rows // 4, rows)],
        }
    )


def has_scale(values, stddev):
    """A chi-squared test that `values` have mean zero and this deviation."""
    values = np.ravel(values).astype(np.float64)
    return 1e-6 < stats.chi2.cdf(np.sum((values / stddev) ** 2), values.size) < 1 - 1e-6


def assert_noise(values, stddev):
    assert has_scale(values, stddev), (np.std(values), stddev)
    assert not has_scale(values, stddev * 2 / 3)
    assert not has_scale(values, stddev * 3 / 2)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def labelled_schema(*names):
    """`SCHEMA` with these of the columns of `make_labelled_frame` in place of its label."""
    columns = {
        "click": Column("click", "label"),
        "sale": Column("sale", "label", given="click"),
        "value": Column("value", "label", type="value", max=50, given="sale"),
        "spend": Column("spend", "label", type="value", max=50),
        "visits": Column("visits", "label", type="count", max=8, exposure="days"),
        "w": Column("w", "weight", max=4),
    }
    days = Column("days", "numeric", "public")
    return Schema((*(columns[name] for name in names), *SCHEMA.without_labels, days))


EVERY_LABEL = labelled_schema("click", "sale", "value", "visits", "w")


def make_labelled_frame(rows=400, seed=0):
    """`make_frame` with more labels. A tenth of the visits are missing."""
    frame, rng = make_frame(rows, seed), np.random.default_rng(seed + 1)
    odd, days = frame.site.str[1].astype(int) % 2, rng.uniform(0.2, 3, rows)
    sale = frame.click * (rng.random(rows) < 0.2 + 0.5 * odd)
    spend = (rng.random(rows) < 0.5) * rng.lognormal(1 + 1.5 * odd, 0.6)
    visits = np.where(rng.random(rows) < 0.1, np.nan, rng.poisson(days * (0.2 + 0.8 * odd)))
    weights = rng.integers(1, 5, rows)
    return frame.assign(
        sale=sale, value=sale * spend, spend=spend, visits=visits, days=days, w=weights
    )


HABITS = Schema(tuple(map(SCHEMA.named, ("click", "when", "site", "age", "user"))))
SOME_RULE = OffsetRule(ridge=2.0, trust=1.0)


def make_habits(rows=1000, seed=0, start=0):
    """A log of `HABITS`, whose 50 users click at rates of their own. Its times begin at `start`."""
    rng = np.random.default_rng(seed)
    user = rng.integers(0, 50, rows)
    site = rng.integers(0, 6, rows)
    logits = site % 2 + user % 5 - 2.5
    return pd.DataFrame(
        {
            "click": (rng.random(rows) < 1 / (1 + np.exp(-logits))).astype(int),
            "when": start + np.arange(rows),
            "site": [f"s{i}" for i in site],
            "age": rng.integers(1, 80, rows),
            "user": [f"u{i}" for i in user],
        }
    )


def fit_by_user(schema, log, user_column="user"):
    """A linear model whose offsets follow `SOME_RULE`."""
    trainer = HybridPlus(LinearModel(schema, crosses=0), epsilon=8, seed=0)
    run = trainer.fit(log, user_column=user_column, verbose=False)
    run.settings["offsets"] = {label.name: asdict(SOME_RULE) for label in schema.labels}
    return run
