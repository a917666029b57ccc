"""`dpads evaluate`, what it adds to a release, and the card that shows it."""

import csv
import json
import math
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import dpads
from dpads.privacy.randomness import GaussianBudget
from tests.helpers import EVERY_LABEL, SCHEMA, make_frame, make_labelled_frame

SITE = "=<script>site</script>"
VALUES = {"s0": "<img src=x onerror=alert(1)>", "s1": "=1+1", "s2": "", "s3": "$\\frac$\x1b[2J"}
FRAME = make_frame(6000).replace({"site": VALUES}).rename(columns={"site": SITE})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    columns = tuple(replace(c, name=SITE) if c.name == "site" else c for c in SCHEMA.columns)
    model = dpads.TwoTowerMLP(replace(SCHEMA, columns=columns), buckets=16)
    dpads.HybridPlus(model, 2, 1e-6).fit(FRAME, out=folder / "run", verbose=False, unit="row")
    FRAME.to_csv(folder / "log.csv", index=False)
    return folder


def read_page(path):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page := path.read_text("utf-8"))
    assert "script" not in tags
    assert not re.search('(src|href)=(?!"data:|x onerror=alert\\(1\\)&gt;)', page)
    return texts


def test_slices_have_their_own_rows_metrics_and_stay_text(cli, folder, tmp_path):
    line = ["evaluate", folder / "run", folder / "log.csv", "--by", SITE.upper()]
    found = cli(*line, "--csv", tmp_path / "slices.csv", "--json")
    predicted = dpads.load(folder / "run").predict(FRAME)
    assert "privacy" not in found
    assert [own["value"] for own in found["slices"]] == sorted(set(FRAME[SITE]))
    for own in found["slices"]:
        rows, (low, high) = FRAME[SITE] == own["value"], own["intervals"]["auc"]
        assert low < own["metrics"]["auc"] < high
        assert own["metrics"]["auc"] == pytest.approx(
            roc_auc_score(FRAME.click[rows], predicted[rows])
        )
    with (tmp_path / "slices.csv").open(newline="") as file:
        whole, *slices = csv.DictReader(file)
    assert float(whole["auc_low"]) == found["intervals"]["auc"][0]
    assert {row["by"] for row in slices} == {f"'{SITE}"}
    assert "'=1+1" in [row["value"] for row in slices]
    assert "\x1b" not in cli(*line).stdout


def test_a_private_evaluation_goes_into_a_release_and_onto_its_card(cli, folder, tmp_path):
    line = ["evaluate", folder / "run", folder / "log.csv", "--epsilon=2", "--delta=1e-6"]
    found = cli(*line, "--by", SITE, "--out", both := tmp_path / "both", "--json")
    assert found["privacy"]["epsilon"] == pytest.approx(2, rel=1e-3)
    assert found["release_privacy"]["epsilon"] == pytest.approx(2.93, abs=0.02)
    assert cli("verify", both, "--json")["verified"]
    total = cli("account", "runs", folder / "run", both, both, "--json")
    assert total["epsilon"] == pytest.approx(found["release_privacy"]["epsilon"])
    dpads.load(both).save(tmp_path / "copy")
    assert dpads.load(tmp_path / "copy").private_metrics[0]["metrics"] == found["metrics"]

    shutil.copytree(both / "release", tmp_path / "alone")
    cli("report", tmp_path / "alone", "--out", card := tmp_path / "card.html")
    texts = read_page(card)
    assert {SITE, VALUES["s0"], "an evaluation of this run"} <= set(texts)
    assert [text[0] for text in texts if re.match(r"\d\. ", text)] == list("123456")
    assert any(text.startswith(f"{found['metrics']['auc']:.4g} (") for text in texts)
    assert "already exists" in cli("report", both, "--out", card, code=2).stderr

    stored = json.loads((metrics := both / "release/metrics.json").read_text())
    stored["evaluations"][0]["privacy"]["id"] = "another"
    metrics.write_text(json.dumps(stored))
    assert "cost is not in its statement" in cli("verify", both, code=1).output
    cli("report", both, "--out", tmp_path / "other.html", code=2)


@pytest.mark.parametrize(
    "name", ["ads-retrained", "apps", "campaign", "federated-ads", "gboard", "personalized"]
)
def test_every_kind_of_old_release_has_a_card(name, tmp_path):
    dpads.write_card(run := Path(__file__).parents[1] / "stored/06e364e" / name, tmp_path / "card")
    headline = (run / "release/PRIVACY.txt").read_text().splitlines()[0]
    assert headline in read_page(tmp_path / "card")


@pytest.mark.parametrize("by_user", [False, True])
def test_the_sums_of_all_labels_and_slices_are_the_stated_mu(by_user, monkeypatch):
    frame, users = make_labelled_frame(600), {"user_column": "user", "max_rows_per_user": 3}
    trainer = dpads.HybridPlus(dpads.TwoTowerMLP(EVERY_LABEL, buckets=16), 8)
    run = trainer.fit(frame, verbose=False, **users if by_user else {"unit": "row"})
    taken, release = [], GaussianBudget.release

    def record(budget, sums, sensitivity, share):
        taken.append((budget.mu**2 * share, budget._key.derive(budget._count).secret, sensitivity))
        return release(budget, sums, sensitivity, share)

    monkeypatch.setattr(GaussianBudget, "release", record)
    found = dpads.evaluate(run, frame.assign(site="one"), by="site", epsilon=50)
    squares, keys, sensitivities = zip(*taken, strict=True)
    assert math.sqrt(sum(squares)) == pytest.approx(found.privacy.phases[0]["mu"])
    assert len(set(keys)) == len(keys)
    assert sensitivities[0] == pytest.approx(math.sqrt(2) * (3 if by_user else 1))
    kept = frame.user.value_counts().clip(upper=3).sum() if by_user else 600
    assert (found.metrics["visits"]["rows"], found.privacy.unit) == (kept, run.privacy.unit)
    if not by_user:
        exact = run.evaluate(frame.assign(site="one"))["visits"]["mean_label"]
        assert found.metrics["visits"]["mean_label"] == pytest.approx(exact, rel=0.2)


def test_under_one_seed_other_labels_get_other_noise(folder):
    run, flipped = dpads.load(folder / "run"), FRAME.copy()
    flipped.loc[0, "click"] ^= 1
    one, same, other = (
        dpads.evaluate(run, f, epsilon=0.3, seed=1) for f in (FRAME, FRAME, flipped)
    )
    assert one.metrics == same.metrics
    assert not np.isclose(one.metrics["mean_prediction"], other.metrics["mean_prediction"])
    assert "seed is secret" in one.released().privacy.summary()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--epsilon 1 --by age", "only by a public column"),
        ("--epsilon 1 --by click", "only by a public column"),
        ("--epsilon 1 --by price", "more than 200 values"),
        ("--epsilon 1 --out log.csv", "already exists"),
        ("--epsilon 1 --csv log.csv", "already exists"),
        ("--epsilon 0", "epsilon must be"),
        ("--epsilon 9", "past its limit"),
    ],
)
def test_a_refused_evaluation_costs_nothing(cli, folder, tmp_path, monkeypatch, more, message):
    monkeypatch.chdir(folder)
    budget = dpads.Budget.create(tmp_path / "b", 8, 1e-6)
    line = ["evaluate", "run", "log.csv", "--budget", budget.path, *more.split()]
    assert message in cli(*line, code=2).stderr
    assert budget.spent == 0


def test_exact_figures_cannot_be_released(cli, folder, tmp_path):
    line = ["evaluate", folder / "run", folder / "log.csv"]
    assert "without --epsilon" in cli(*line, "--out", tmp_path / "a", code=2).stderr
    assert "nothing" in cli(*line, "--by=nothing", code=2).stderr


def test_no_two_slices_share_their_noise_and_none_is_of_an_ignored_column(monkeypatch):
    columns = (*SCHEMA.columns, dpads.Column("ill", "ignored", "public"))
    frame = make_frame(3000).assign(ill="no")
    run = dpads.HybridPlus(dpads.LinearModel(dpads.Schema(columns)), 1).fit(frame, verbose=False)
    with pytest.raises(dpads.InputError, match="not ignored"):
        dpads.evaluate(run, frame, by="ill", epsilon=1)
    keys, release = [], GaussianBudget.release

    def record(budget, *given):
        keys.append(budget._key.derive(budget._count).secret)
        return release(budget, *given)

    monkeypatch.setattr(GaussianBudget, "release", record)
    assert len(dpads.evaluate(run, frame, by="site", epsilon=50).slices) > 1
    assert len(set(keys)) == len(keys)
