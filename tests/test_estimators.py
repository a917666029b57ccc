"""The scikit-learn estimators, on synthetic rows."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import dpads
from dpads import PrivateClassifier, PrivateRegressor
from dpads.privacy.statements.statement import CLASS_NAMES, EARLIER_STEPS
from tests.helpers import make_frame

LOG = make_frame(4000)
X, Y = LOG[["site", "age", "price", "user"]], LOG.click


# At an epsilon of 1, noise can rule out the checks that ask for a good score from 200 rows.
@pytest.mark.slow
@parametrize_with_checks(
    [
        PrivateClassifier(100, random_state=0),
        PrivateRegressor(100, min=-4, max=4, random_state=0),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_it_learns_in_a_pipeline_and_protects_what_it_is_told_to(tmp_path):
    model = clone(PrivateClassifier(4, public=["site"], user="user", random_state=0))
    pipeline = make_pipeline(FunctionTransformer(lambda x: x.drop(columns="price")), model)
    chances = pipeline.fit(X[::-1], Y[::-1]).predict_proba(X)
    assert roc_auc_score(Y, chances[:, 1]) > 0.72
    np.testing.assert_array_equal(pipeline.predict(X), chances[:, 1] > 0.5)
    assert (model.privacy_.unit, model.privacy_.epsilon) == ("user", pytest.approx(4, abs=0.01))
    assert [column.name for column in model.run_.schema.public] == ["site"]
    assert EARLIER_STEPS in model.privacy_.not_covered and "scaler" in model.privacy_.summary()
    model.run_.save(tmp_path / "run")
    assert list(dpads.explain(tmp_path / "run").name[:2]) == ["age", "site"]


def test_a_columns_kind_follows_from_its_dtype_alone():
    digits = np.arange(200) % 3
    lists = pa.array([[0.5, 1.0]] * 200, pa.list_(pa.float32(), 2))
    kinds = {
        "numeric": [digits, digits / 2, pd.array(digits, "Int64")],
        "categorical": [
            digits > 0,
            digits.astype(str),
            digits.astype(object),
            pd.Categorical(digits.astype(str)),
        ],
        "vector": [pd.arrays.ArrowExtensionArray(lists)],
        "tokens": [pd.arrays.ArrowExtensionArray(pa.array([["a", "b"]] * 200))],
        "time": [pd.date_range("2025-01-01", periods=200)],
    }
    frame = pd.DataFrame({f"{k} {n}": own for k in kinds for n, own in enumerate(kinds[k])})
    for given in (frame.assign(y=1), pl.from_pandas(frame.drop(columns="categorical 2"))):
        model = PrivateClassifier(1, public="time 0").fit(given, digits > 1)
        found = [c for c in model.run_.schema.columns[1:] if c.name != "y"]
        assert [c.kind for c in found] == [c.name.split()[0] for c in found]
        assert model.predict(given).dtype == bool


def test_the_classes_of_zeros_and_ones_are_not_read_from_the_rows():
    model = PrivateClassifier(1).fit(X, 0 * Y)
    assert list(model.classes_) == [0, 1] and CLASS_NAMES not in model.privacy_.not_covered
    model.fit(X, Y.map({0: "no", 1: "yes"}))
    assert list(model.classes_) == ["no", "yes"] and CLASS_NAMES in model.privacy_.not_covered


def test_every_fit_is_charged_until_the_budget_refuses(tmp_path):
    budget = dpads.Budget.create(tmp_path / "b.db", 4, 1e-6, runs=4)
    model = PrivateClassifier(budget=budget, random_state=0)
    assert cross_val_score(model, X, Y, cv=3, scoring="roc_auc").min() > 0.65
    paid_for = model.fit(X, Y).predict_proba(X)
    assert budget.spent == pytest.approx(4, abs=0.05)
    with pytest.raises(dpads.InputError, match=r"budget|b\.db"):
        model.fit(X[["age"]], Y)
    np.testing.assert_array_equal(model.predict_proba(X), paid_for)


def test_flags_and_bins_are_read_however_they_come():
    flags = pd.DataFrame({"old": X.age > 30, "bin": pd.cut(X.price, [-50, 0, 50])})
    model = PrivateClassifier(4, public=flags.columns[1:], random_state=0).fit(flags, Y)
    expected = model.predict_proba(flags)
    assert roc_auc_score(Y, expected[:, 1]) > 0.65
    np.testing.assert_array_equal(model.predict_proba(flags.astype({"old": float})), expected)
    assert flags.old.dtype == bool


def test_a_pickle_holds_no_more_than_a_release():
    model = PrivateClassifier(2, random_state=123456789).fit(X, Y)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.random_state, clone(model).random_state) == (None, 123456789)
    assert not (copy.run_._seen_ids or copy.run_._data_digests or copy.run_.rows_used)
    np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))


def test_the_regressor_predicts_within_the_range_that_it_was_given():
    y = X.age / 10 - 4 + np.random.default_rng(0).normal(size=len(X))
    model = PrivateRegressor(4, min=-6, max=6, random_state=0).fit(X, y.where(y.index > 0, 1e9))
    assert model.score(X, y) > 0.75
    assert model.predict(X).mean() == pytest.approx(y.mean(), abs=0.1)


@pytest.mark.parametrize(
    ("model", "x", "y", "cause"),
    [
        (PrivateClassifier(), X, Y, "needs an epsilon"),
        (PrivateClassifier(1, public=["sight"]), X, Y, "public column must be one of site"),
        (PrivateClassifier(1, user="uid"), X, Y, "user must be one of"),
        (PrivateClassifier(1), X, X.age, "Only binary"),
        (PrivateClassifier(1), X.assign(age=pd.Timestamp(0)), Y, "age holds times"),
        (PrivateClassifier(1), X.to_numpy(), Y, "text in a DataFrame"),
        (PrivateRegressor(1), X, X.age, "needs the range"),
        (PrivateRegressor(1, max=5), X, -X.age, "negative values. Pass min"),
    ],
)
def test_what_would_need_a_guess_is_refused(model, x, y, cause):
    with pytest.raises(dpads.InputError, match=cause):
        model.fit(x, y)
