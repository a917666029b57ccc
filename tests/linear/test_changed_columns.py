"""A warm start survives added, dropped and moved columns, and its statement stays true."""

from dataclasses import replace

import numpy as np
import pytest

import dpads
from dpads import Column, InputError, Schema
from dpads.data.ads.reader import read_table
from dpads.linear.carry import carried
from tests.helpers import EVERY_LABEL, SCHEMA, make_labelled_frame

FRAME = make_labelled_frame(3000)
CROSSED = FRAME.assign(click=FRAME.click ^ ((FRAME.site < "s3") & (FRAME.age > 50)))


def without(*names, schema=SCHEMA):
    return Schema([column for column in schema.columns if column.name not in names])


def changed(name, **settings):
    return Schema([replace(c, **settings) if c.name == name else c for c in SCHEMA.columns])


def fit(schema, frame=FRAME[:200], epsilon=1, **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=2), epsilon, 1e-6, seed=0)
    return trainer.fit(frame, verbose=False, unit="row", **options)


@pytest.fixture(scope="module")
def parent():
    return fit(SCHEMA, CROSSED, 8)


def test_moved_and_added_columns_change_no_logit(parent):
    (head,) = parent.model.heads
    assert head.crosses
    moved = Schema([Column("days", "numeric"), *SCHEMA.columns[::-1]])
    new = carried(head, SCHEMA.features, moved.features)
    np.testing.assert_allclose(
        new.logits(read_table(FRAME, moved), moved), head.logits(read_table(FRAME, SCHEMA), SCHEMA)
    )


def test_a_dropped_column_leaves_the_mean_right_and_is_learned_when_it_is_added(parent):
    fewer = fit(without("age", "when"), CROSSED, 8, init_from=parent)
    assert fewer.evaluate(CROSSED)["calibration"] == pytest.approx(1, abs=0.03)
    again = fit(SCHEMA, CROSSED, 8, init_from=fewer)
    assert again.evaluate(CROSSED)["log_loss"] < fewer.evaluate(CROSSED)["log_loss"] - 0.03
    assert again.privacy.epsilon_sum == pytest.approx(24, rel=1e-3)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (changed("site", role="sensitive"), "column site has role"),
        (changed("age", role="public"), "column age has role"),
        (changed("age", kind="categorical"), "column age has kind"),
        (Schema([*SCHEMA.columns, Column("sale", "label")]), "lacks the label sale"),
    ],
)
def test_a_column_that_stays_keeps_its_meaning(parent, schema, cause):
    with pytest.raises(InputError, match=cause):
        fit(schema, init_from=parent)


def test_a_dropped_public_column_never_comes_back_protected(parent, tmp_path):
    """Privacy rule 15: the first run's weights may reveal it, and every total includes that run."""
    budget = dpads.Budget.create(tmp_path / "budget.db", 20, 1e-6)
    child = fit(without("site"), init_from=parent, budget=budget)
    later = dpads.calibrate(child, FRAME[:200], 1, budget=budget, verbose=False)
    protected = changed("site", role="sensitive")
    with pytest.raises(InputError, match="site is sensitive here, and was public"):
        fit(protected, init_from=later, budget="none")
    with pytest.raises(InputError, match="One limit cannot hold for both"):
        fit(protected, budget=budget)


@pytest.mark.slow
@pytest.mark.parametrize("schema", [without("site"), Schema(SCHEMA.columns[::-1])])
def test_the_same_log_is_not_disjoint_under_other_columns(parent, schema):
    with pytest.raises(InputError, match="this very data"):
        fit(schema, CROSSED, init_from=parent, init_data="disjoint")


def test_a_log_is_known_by_more_than_the_pattern_of_its_labels():
    one, other = (FRAME[start : start + 500].assign(click=[1, 0] * 250) for start in (0, 500))
    first = fit(SCHEMA, one)
    assert fit(SCHEMA, other, init_from=first, init_data="disjoint").privacy.epsilon <= 1
    by_label = one.sort_values("click")
    with pytest.raises(InputError, match="this very data"):
        fit(without("site"), by_label, init_from=fit(SCHEMA, by_label), init_data="disjoint")


def test_a_public_runs_columns_bind_no_later_run(parent):
    child = fit(without("site"), init_from=parent, init_data="public")
    assert (
        "site" in fit(changed("site", role="sensitive"), init_from=child).privacy.scope["protected"]
    )


@pytest.mark.slow
def test_labels_go_with_their_names():
    first = fit(EVERY_LABEL, FRAME, 8)
    second = fit(Schema(EVERY_LABEL.columns[::-1]), FRAME, 8, init_from=first)
    for name, own in first.predict(FRAME).items():
        assert np.corrcoef(own, second.predict(FRAME)[name])[0, 1] > 0.85


@pytest.mark.long
def test_towers_stay_with_their_features_and_are_new_beside_others(cli, tmp_path, caplog):
    def retrain(schema, parent, model=None, **settings):
        trainer = dpads.HybridPlus(model, 4, schema=schema, seed=0, **settings)
        return trainer.fit(FRAME, init_from=parent, verbose=False)

    first = retrain(SCHEMA, None, dpads.DeepFM(SCHEMA, embedding_dim=3, buckets=16), epochs=1)
    untimed = retrain(without("when"), first, wide_share=1)
    assert untimed.model.schema == without("when")
    np.testing.assert_array_equal(untimed.model.get_weights()[0], first.model.get_weights()[0])

    other = Schema([*without("price").columns, Column("days", "numeric")])
    retrain(other, first, epochs=1).save(tmp_path / "second")
    assert "the towers are new" in caplog.text
    second = dpads.load(tmp_path / "second")
    assert (second.settings["model"], second.model.embedding_dim) == ("deepfm", 3)
    assert second.evaluate(FRAME)["auc"] > 0.75
    assert cli("verify", tmp_path / "second", "--json")["verified"]
    assert retrain(other, first, wide_share=1).settings["model"] == "linear"
    with pytest.raises(InputError, match="towers have been trained before"):
        retrain(other, first, second.model)

    plain = dpads.DPSGD(dpads.DeepFM(SCHEMA, buckets=16), 1, epochs=1).fit(FRAME, verbose=False)
    with pytest.raises(InputError, match="no linear part to carry over"):
        retrain(other, plain)
