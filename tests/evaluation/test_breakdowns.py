"""Figures for seen and unseen ids and over time, and the record of ids that they rest on."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import dpads
from dpads.data.ads.reader import read_table
from dpads.data.table import Table
from dpads.evaluation.breakdowns import by_period
from dpads.privacy.randomness import GaussianBudget
from dpads.runs.seen_ids import SeenIds
from tests.helpers import EVERY_LABEL, SCHEMA, make_frame, make_labelled_frame

TRAIN = make_frame(300)
TEST = make_frame(600, 1).replace({"site": {"s0": "new", "s1": "newer"}})
TEST.loc[:19, "user"] = None
LOUD = 200  # An epsilon at which these few rows get private breakdowns.


def fit(frame=TRAIN, schema=SCHEMA, **given):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), 8, seed=0)
    return trainer.fit(frame, verbose=False, unit="row", **given)


def counts(found):
    return {(part["column"], part["ids"]): part["metrics"]["rows"] for part in found.ids or ()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breakdowns")
    fit(out=folder / "run")
    shutil.copytree(folder / "run/release", folder / "alone")
    TEST.to_csv(folder / "test.csv", index=False)
    return folder


def test_each_part_has_the_metrics_of_its_own_rows(cli, folder):
    found = cli("evaluate", folder / "run", folder / "test.csv", "--json")
    predicted = dpads.load(folder / "run").predict(TEST)
    masks = {}
    for name in ("site", "user"):
        masks[name, "seen"] = TEST[name].isin(TRAIN[name])
        masks[name, "unseen"] = ~TEST[name].isin(TRAIN[name]) & TEST[name].notna()
    assert [(part["column"], part["ids"]) for part in found["ids"]] == list(masks)
    assert [(p["start"], p["end"]) for p in found["periods"]] == [
        (start, start + 119) for start in range(0, 600, 120)
    ]
    every = [*masks.values(), *(TEST.when // 120 == period for period in range(5))]
    for part, rows in zip(found["ids"] + found["periods"], every, strict=True):
        labels = TEST.click[rows]
        expected = {
            "rows": rows.sum(),
            "positive_rate": labels.mean(),
            "calibration": predicted[rows].mean() / labels.mean(),
            "log_loss": log_loss(labels, predicted[rows]),
            "auc": roc_auc_score(labels, predicted[rows]),
        }
        assert {name: part["metrics"][name] for name in expected} == pytest.approx(expected, 1e-5)
    assert "notes" not in found


def test_ids_are_inherited_and_a_lacking_ancestor_is_named(folder, tmp_path):
    week = TEST[TEST.site == "new"]
    dpads.load(folder / "run").save(tmp_path / "copy")
    found = dpads.evaluate(fit(week, init_from=tmp_path / "copy"), TEST)
    assert (counts(found)["site", "unseen"], found.notes) == ((TEST.site == "newer").sum(), None)
    found = dpads.evaluate(fit(week, init_from=folder / "alone"), TEST)
    assert counts(found)["site", "seen"] == len(week)
    assert "An earlier run's ids" in found.notes[0]


def test_a_calibration_makes_no_id_seen(folder):
    run = dpads.load(folder / "run")
    refreshed = dpads.calibrate(run, TEST, 1, verbose=False)
    assert counts(dpads.evaluate(refreshed, TEST)) == counts(dpads.evaluate(run, TEST))


def test_a_release_alone_tells_only_public_ids_that_have_a_weight(folder):
    found = dpads.evaluate(dpads.load(folder / "alone"), TEST)
    new = TEST.site.str.startswith("new").sum()
    assert counts(found) == {("site", "own weight"): 600 - new, ("site", "no own weight"): new}
    assert "not in the run's private/" in found.notes[0]


def test_the_record_holds_the_labelled_rows_ids_and_is_not_needed(tmp_path, caplog):
    table = read_table(TRAIN, SCHEMA)
    masked = replace(table, labels=np.where(TRAIN.site == "s0", np.nan, table.labels))
    assert SeenIds.of(masked, SCHEMA).by_column["site"].size == 5

    rng = np.random.default_rng(0)
    ids = [rng.integers(0, 2**24, (70_000, width)).astype(np.float32) for width in SCHEMA.widths]
    ids[1][0, -1] = 2**24 - 1
    SeenIds.of(Table(*ids, np.zeros(70_000)), SCHEMA).write(tmp_path)
    assert SeenIds.read(tmp_path).by_column["user"].tolist() == sorted(set(ids[1][:, -1].tolist()))
    path = tmp_path / "seen_ids.npz"
    assert path.stat().st_size < 2 * 2 * 70_000
    path.write_bytes(path.read_bytes()[:-100])
    assert SeenIds.read(tmp_path) is None
    assert "damaged" in caplog.text


@pytest.mark.parametrize("when", [None, 7, np.nan, "3/4/2024"])
def test_times_that_give_no_periods_change_nothing_else(folder, when):
    run = dpads.load(folder / "run")
    frame = TEST[:40].drop(columns="when") if when is None else TEST[:40].assign(when=when)
    found = dpads.evaluate(run, frame)
    assert (found.periods, found.metrics) == (None, run.evaluate(frame))
    assert bool(found.notes) == (when in (None, "3/4/2024"))


def test_stray_and_missing_times_do_not_stretch_the_periods():
    times = np.append(1_704_067_200 + 60.0 * np.arange(7200), [0, np.nan])
    (periods,) = by_period(times)
    assert np.bincount(periods.parts + 1) == pytest.approx([1, *[1440] * 5], rel=0.01)
    assert periods.headings[-1]["period"].endswith("to 2024-01-05 23:59")


def test_private_parts_follow_from_public_facts_alone(folder):
    changed = TEST.assign(user="u1", click=1 - TEST.click)
    one = dpads.evaluate(dpads.load(folder / "run"), TEST, epsilon=LOUD, seed=0)
    same = dpads.evaluate(dpads.load(folder / "alone"), TEST, epsilon=LOUD, seed=0)
    other = dpads.evaluate(dpads.load(folder / "run"), changed, epsilon=LOUD)
    assert (one.ids, one.periods, one.notes) == (same.ids, same.periods, same.notes)
    assert counts(one) == counts(other)
    assert list(counts(one)) == [("site", "own weight"), ("site", "no own weight")]
    few = dpads.evaluate(dpads.load(folder / "run"), TEST, epsilon=1)
    assert (few.ids, few.periods) == (None, None)


@pytest.mark.parametrize(("by", "slices"), [(None, 0), ("site", 6)])
def test_the_whole_and_a_part_of_each_breakdown_are_the_stated_mu(folder, monkeypatch, by, slices):
    spent = {}
    release = GaussianBudget.release

    def record(budget, sums, sensitivity, share):
        spent[budget._key.secret] = spent.get(budget._key.secret, 0) + budget.mu**2 * share
        return release(budget, sums, sensitivity, share)

    monkeypatch.setattr(GaussianBudget, "release", record)
    found = dpads.evaluate(dpads.load(folder / "run"), TEST, by=by, epsilon=LOUD)
    squares = list(spent.values())
    assert len(squares) == 1 + slices + 2 + 5  # Each has noise of its own.
    of_a_row = squares[0] + max(squares[1:-7], default=0) + max(squares[-7:-5]) + max(squares[-5:])
    assert math.sqrt(of_a_row) == pytest.approx(found.privacy.phases[0]["mu"])


@pytest.mark.slow
def test_a_sensitive_time_gives_periods_only_without_an_epsilon():
    columns = [replace(c, role="sensitive") if c.kind == "time" else c for c in SCHEMA.columns]
    run = fit(schema=replace(SCHEMA, columns=columns))
    dated = dpads.evaluate(run, TEST)
    private = dpads.evaluate(run, TEST, epsilon=LOUD)
    assert (len(dated.periods), private.periods) == (5, None)


@pytest.mark.long
def test_every_label_is_shown_in_the_terminal_and_on_the_card(cli, tmp_path):
    trainer = dpads.HybridPlus(dpads.TwoTowerMLP(EVERY_LABEL, buckets=16), 8)
    trainer.fit(make_labelled_frame(300), out=tmp_path / "run", verbose=False, unit="row")
    test = make_labelled_frame(600, 1).replace({"site": {"s0": "new"}})
    test.assign(w=test.w * (test.when > 200)).to_parquet(tmp_path / "test.parquet")
    dpads.prepare(tmp_path / "test.parquet", tmp_path / "store", EVERY_LABEL)
    text = cli("evaluate", tmp_path / "run", tmp_path / "test.parquet").stdout
    assert text == cli("evaluate", tmp_path / "run", tmp_path / "store").stdout
    assert text.count("unseen") == 2 * 4
    assert text.count("480 to 599") == 4
    line = ["evaluate", tmp_path / "run", tmp_path / "store", "--out", tmp_path / "both"]
    cli(*line, "--epsilon", LOUD)
    assert cli("verify", tmp_path / "both", "--json")["verified"]
    cli("report", tmp_path / "both", "--out", tmp_path / "card.html")
    card = (tmp_path / "card.html").read_text("utf-8")
    assert (card.count("no own weight"), card.count("480 to 599")) == (4, 4)


@pytest.mark.slow
def test_a_federated_run_knows_its_ids(tmp_path):
    from dpads import federated as fed

    log = make_frame(600).assign(site=lambda frame: frame.user)
    settings = fed.FederatedSettings(rounds=1, clients_per_round=5, epsilon=8.0)
    trainer = fed.FederatedTrainer(fed.AdsTask(schema=SCHEMA), settings)
    trainer.fit(log, holdout=0.3, out=tmp_path / "run", verbose=False)
    found = counts(dpads.evaluate(dpads.load(tmp_path / "run"), log))
    assert found["site", "seen"] + found["site", "unseen"] == 600
    assert 60 < found["site", "unseen"] < 300
