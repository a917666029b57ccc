"""Explanations of a model of synthetic rows whose effects are known."""

import html
import io
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import dpads
from dpads import Column, Schema
from dpads.data.table import Table
from dpads.linear.effects import effects_of
from dpads.linear.model import Head, slots_of
from tests.helpers import EVERY_LABEL, HABITS, fit_by_user, make_habits, make_labelled_frame

SITE = "<script>alert(1)</script> $x$"
CITIES = ["<img src=x onerror=alert(1)>", "=1+1", "東京", "Oslo"]
SCHEMA = Schema(
    (
        Column("y", "label"),
        Column("price", "numeric", "public"),
        Column(SITE, "categorical", "public"),
        Column("age", "numeric"),
        Column("visits", "numeric"),
        Column("city", "categorical"),
        Column("tags", "tokens", max_tokens=4),
        Column("look", "vector", size=4),
        Column("junk", "categorical"),
    )
)
CURVES = {
    "age": lambda age: 1.5 * np.sin(age / 10),
    "price": lambda price: -0.7 * np.log(price),
    "visits": lambda visits: 0.4 * np.minimum(visits, 4),
}


def make_log(rows, seed):
    """With each column's true part of the logit, from the strongest to none."""
    rng = np.random.default_rng(seed)
    site, city = rng.integers(0, 4, (2, rows))
    tags, look = rng.integers(0, 6, (rows, 4)), rng.normal(size=(rows, 4))
    log = pd.DataFrame({"age": rng.uniform(18, 80, rows), "price": rng.lognormal(3, 1, rows)})
    log = log.assign(visits=rng.poisson(2, rows), junk=rng.zipf(1.1, rows) % 9999)
    log = log.assign(city=np.take(CITIES, city), tags=list(tags), look=list(look), **{SITE: site})
    parts = {name: curve(log[name]) for name, curve in CURVES.items()}
    parts[f"{SITE} * city"] = 0.37 * (2 * (site % 2) - 1) * (2 * (city % 2) - 1)
    parts |= {"look": 0.27 * look[:, 1], "tags": 0.2 * (2 * (tags % 2) - 1).sum(1) / 2}
    parts |= {"city": 0.11 * city, SITE: 0.07 * site}
    return log.assign(y=rng.random(rows) < special.expit(sum(parts.values()))), parts


LOG, TRUTH = make_log(60_000, 0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    dpads.HybridPlus(dpads.LinearModel(SCHEMA), 4, seed=0).fit(LOG, out=folder / "run")
    LOG[:2000].to_parquet(folder / "log.parquet")
    return folder / "run"


@pytest.fixture(scope="module")
def terms(cli, run):
    copy = shutil.copytree(run / "release", run.parent / "shared")
    return {term["name"]: term for term in cli("explain", copy, "--json")["terms"]}


def test_the_importances_are_the_true_ones_in_their_order(terms):
    ranked = [name for name in terms if name in (*TRUTH, "junk")]
    assert ranked == [*TRUTH, "junk"]
    for name, part in TRUTH.items():
        assert terms[name]["importance"] == pytest.approx(np.std(part), rel=0.15, abs=0.03), name
    assert terms["junk"]["importance"] < 2 * terms["junk"]["noise"]
    assert terms["city"]["importance"] > 2 * terms["city"]["noise"]


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_follows_the_truth_over_the_rows_range(terms, name):
    curve = pd.DataFrame(terms[name]["curve"])
    gaps = curve.effect - (CURVES[name](curve.value) - TRUTH[name].mean())
    assert np.sqrt(np.mean(gaps**2)) < 0.08
    assert np.mean(np.abs(gaps) < 3 * curve.error) > 0.85
    ends = np.quantile(LOG[name], [0.01, 0.99])
    np.testing.assert_allclose(curve.value.iloc[[0, -1]], ends, rtol=0.1)


def test_the_errors_are_as_large_as_refits_differ():
    schema = replace(SCHEMA, columns=SCHEMA.columns[:6])
    rows = Table(**schema.encode(LOG[:300]))
    found = []
    for seed in range(6):
        model = dpads.LinearModel(schema, crosses=0)
        dpads.HybridPlus(model, 0.5, seed=seed).fit(make_log(10_000, seed)[0])
        for number, term in enumerate(effects_of(model.heads[0], schema)):
            cells = term.table.cells(slots_of(rows, schema, number)[:, 0])
            found.append([term.effects[cells], term.support.errors[cells]])
    effects, errors = np.reshape(found, (6, 5, 2, -1)).transpose(2, 1, 0, 3)
    ratios = np.sqrt(effects.var(1, ddof=1).mean(1) / np.mean(errors**2, (1, 2)))
    assert 0.4 < ratios.min() < ratios.max() < 1.7


def test_only_a_log_names_ids_and_then_the_page_is_not_for_sharing(cli, run, terms, tmp_path):
    assert all(own["value"].startswith("#") for own in terms["city"]["values"])
    log = run.parent / "log.parquet"
    named = dpads.explain(run, tmp_path / "named.html", log).set_index("name")["values"]
    assert [own["value"] for own in named["city"]] == CITIES[::-1]
    assert {own["value"] for own in named["tags"] if own["effect"] > 0} == {"1", "3", "5"}
    assert named["look"][0]["value"] == "number 2, above 0"
    cli("explain", run, "--out", tmp_path / "plain.html")
    cli("report", run, "--out", tmp_path / "card.html")
    pages = {page.stem: page.read_text("utf-8") for page in tmp_path.iterdir()}
    for name, page in pages.items():
        assert html.escape(SITE) in page and "<script" not in page and "<img src=x" not in page
        is_named = name == "named"
        assert (html.escape(CITIES[0]) in page) == ("Not for sharing" in page) == is_named
    assert pages["plain"].count("<img") == len(CURVES)
    assert (tmp_path / "named.html").stat().st_mode & 0o077 == 0
    inside = run / "release" / "page.html"
    for command in (["explain", run], ["report", run], ["predict", run, log, "--explain"]):
        assert "inside a release" in cli(*command, "--out", inside, code=2).stderr


def test_a_rows_parts_add_up_to_its_logit_and_follow_the_truth(cli, run):
    said = cli("predict", run, run.parent / "log.parquet", "--explain", "--keep", "age").stdout
    frame = pd.read_csv(io.StringIO(said))
    parts = frame.filter(like="logit:")
    assert list(frame) == ["age", "probability", *parts]
    np.testing.assert_allclose(special.expit(parts.sum(axis=1)), frame.probability, atol=1e-6)
    for name in (*CURVES, "tags", "look"):
        assert np.std(parts[f"logit:{name}"] - TRUTH[name][:2000]) < 0.1
        assert abs(parts[f"logit:{name}"].mean()) < 0.1
    public = dpads.load(run).predict(LOG[:9], public_only=True, explain=True)
    assert "logit:age" not in public
    np.testing.assert_allclose(
        special.expit(public.iloc[:, 1:].sum(axis=1)), public.probability, 1e-5
    )


def test_exposures_towers_and_a_history_have_parts_of_their_own(tmp_path):
    log = make_labelled_frame(1000)
    run = dpads.HybridPlus(dpads.LinearModel(EVERY_LABEL), 4, seed=0).fit(log)
    frame = run.predict(log, explain=True)
    assert "visits:(exposure)" in frame and "click:user" not in frame
    shares = special.expit(frame.filter(like="visits:").sum(axis=1))
    np.testing.assert_allclose(8 * shares, frame.visits, rtol=1e-5)

    past, later = make_habits(2000), make_habits(50, 1, 2000)
    fit_by_user(HABITS, past).save(tmp_path / "linear")
    run = dpads.load(tmp_path / "linear", model=dpads.TwoTowerMLP(HABITS))
    run.model.wide.tower_factor.assign(3)
    frame = run.predict(later, history=past, explain=True)
    assert frame["logit:(towers)"].std() > 1e-3 and frame["logit:(history)"].std() > 1e-3
    np.testing.assert_allclose(
        special.expit(frame.iloc[:, 1:].sum(axis=1)), frame.probability, 1e-5
    )
    run.save(tmp_path / "towers")
    pd.testing.assert_frame_equal(*(dpads.explain(tmp_path / n) for n in ("linear", "towers")))


def test_a_calibration_and_a_warm_start_keep_what_explains_a_model(run, terms, tmp_path):
    fresh = make_log(20_000, 1)[0]
    dpads.calibrate(run, fresh, epsilon=0.5, seed=0).save(tmp_path / "calibrated")
    turned = replace(SCHEMA, columns=SCHEMA.columns[::-1])
    dpads.HybridPlus(None, 1, schema=turned, seed=0).fit(
        fresh, init_from=run, out=tmp_path / "warm"
    )
    for later in tmp_path.iterdir():
        found = dpads.explain(later).set_index("name")
        for name in (*CURVES, f"{SITE} * city"):
            assert found.importance[name] == pytest.approx(terms[name]["importance"], rel=0.25)
            assert found.noise[name] == pytest.approx(terms[name]["noise"], rel=0.7)


def test_a_release_without_shares_says_so_and_towers_alone_are_refused(cli, run, tmp_path):
    old = dpads.load(run)
    arrays = old.model.heads[0].arrays()
    del arrays["support"]
    old.model.heads = [Head.from_arrays(arrays)]
    old.save(tmp_path / "old")
    found = cli("explain", tmp_path / "old", "--json", "--out", tmp_path / "old.html")
    assert "rough guide" in found["notes"][0] and found["terms"][0]["noise"] is None
    (towers := dpads.FactorizationMachine(SCHEMA, 2, 4)).build_for()
    dpads.Run(towers, SCHEMA, old.privacy, {}).save(tmp_path / "towers")
    for command in (["explain"], ["predict", "--explain"]):
        data = [run.parent / "log.parquet"] * (len(command) - 1)
        assert "this model has none" in cli(*command, tmp_path / "towers", *data, code=2).stderr


def test_a_list_that_matters_by_its_length_is_important(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, 20_000)
    log = pd.DataFrame({"cart": [rng.choice(30, n, replace=False) for n in lengths]})
    log["y"] = rng.logistic(size=len(log)) < np.sqrt(lengths) - 2
    schema = Schema((Column("y", "label"), Column("cart", "tokens")))
    run = dpads.HybridPlus(dpads.LinearModel(schema), 4, seed=0).fit(log, out=tmp_path / "run")
    part = run.predict(log, explain=True)["logit:cart"]
    assert dpads.explain(tmp_path / "run").importance[0] == pytest.approx(part.std(), rel=0.3)
    assert abs(part.mean()) < 0.1
