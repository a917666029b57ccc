"""`dpads calibrate` corrects any ad release, and its cost is composed and charged."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import dpads
from dpads import InputError
from dpads.privacy.accounting.loss import gaussian_epsilon
from dpads.privacy.randomness import GaussianBudget
from tests.helpers import EVERY_LABEL, SCHEMA, make_frame, make_labelled_frame

STORED = Path(__file__).parents[1] / "stored"
FRAME = make_frame(2000)
FRESH = make_frame(4000, seed=1).assign(when=lambda frame: frame.when + 2000)
HALVED = FRESH.assign(click=FRESH.click * (FRESH.index % 2))


def linear(frame=FRAME, schema=SCHEMA, **options):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=2), 4, 1e-6, seed=0)
    unit = "user" if "user_column" in options else "row"
    return trainer.fit(frame, verbose=False, unit=unit, **options)


def calibrated(run, data=HALVED, epsilon=4, **options):
    return dpads.calibrate(run, data, epsilon, 1e-6, verbose=False, **{"seed": 0, **options})


def assert_corrects(parent, **options):
    """The mean is right afterwards, the logit keeps its shape, and the parent stays."""
    before = parent.predict(HALVED)
    new = calibrated(parent, **options)
    after = new.predict(HALVED)
    assert before.mean() > 1.5 * HALVED.click.mean()
    assert after.mean() == pytest.approx(HALVED.click.mean(), rel=0.06)
    assert np.corrcoef(special.logit(before), special.logit(after))[0, 1] > 0.99
    np.testing.assert_array_equal(parent.predict(HALVED), before)
    return new


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrate")
    HALVED.to_csv(folder / "halved.csv", index=False)
    dpads.Budget.create(folder / "budget.db", 6, 1e-6)
    linear(out=folder / "run", budget=folder / "budget.db")
    return folder


def test_the_command_corrects_composes_and_charges(cli, folder, tmp_path):
    line = ["calibrate", folder / "run", folder / "halved.csv", "--out", tmp_path / "new"]
    assert "--budget" in cli(*line, "--epsilon=1", code=2).stderr
    line += ["--budget", folder / "budget.db", "--seed=0"]
    assert "past its limit" in cli(*line, "--epsilon=7", code=2).stderr
    assert "needs an epsilon" in cli(*line[:5], "--budget=none", code=2).stderr
    result = cli(*line, "--epsilon=5", "--holdout=0.3", "--json")
    assert result["metrics"]["calibration"] == pytest.approx(1, abs=0.12)
    assert result["privacy"]["epsilon"] == pytest.approx(5, rel=1e-3)  # Its period is a new one.
    assert cli(*line, "--epsilon=5", "--holdout=0.3", "--resume", "--json") == result
    entries = dpads.Budget(folder / "budget.db").to_dict()["entries"]
    assert [entry["note"].split()[0] for entry in entries] == ["train", "calibrate"]
    assert cli("verify", tmp_path / "new", "--json")["verified"]


def test_the_sums_add_up_to_the_mu_that_is_composed_with_the_parents(folder, monkeypatch):
    squares = []
    release = GaussianBudget.release

    def counted(budget, sums, sensitivity, share):
        squares.append((sensitivity / budget.stddev(sensitivity, share)) ** 2)
        return release(budget, sums, sensitivity, share)

    monkeypatch.setattr(GaussianBudget, "release", counted)
    privacy = calibrated(folder / "run", budget="none").privacy
    earlier, own = privacy.phases
    assert math.sqrt(sum(squares)) == pytest.approx(own["mu"])
    joint = gaussian_epsilon(math.hypot(earlier["mu"], own["mu"]), 1e-6)
    assert privacy.epsilon == pytest.approx(joint, rel=1e-3)
    apart = calibrated(folder / "run", budget="none", init_data="disjoint")
    assert apart.privacy.epsilon == pytest.approx(4, rel=1e-3)
    with pytest.raises(InputError, match="not disjoint"):
        calibrated(folder / "run", FRAME, budget="none", init_data="disjoint")


def test_two_refreshes_that_change_nothing_both_count(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("dpads.methods.linear_stages.refresh", lambda _, head: (head, 1.0))
    for name in "ab":
        calibrated(folder / "run", FRAME[:100], 1, budget="none", out=tmp_path / name, seed=None)
    total = cli("account", "runs", tmp_path / "a", tmp_path / "b", "--json")
    assert total["epsilon_sum"] == pytest.approx(6, rel=1e-3)


@pytest.mark.slow
def test_the_unit_and_the_downsampling_are_the_parents():
    def thinned(frame):
        return frame[(frame.click == 1) | (frame.index % 3 == 0)]

    parent = linear(thinned(FRAME), user_column="user", max_rows_per_user=6, negative_rate=1 / 3)
    new = calibrated(parent, thinned(HALVED), 8)
    assert (new.privacy.unit, new.settings["max_rows_per_user"]) == ("user", 6)
    whole = calibrated(new, HALVED, 8, negative_rate=1)
    for run in (new, whole):
        assert run.predict(HALVED).mean() == pytest.approx(HALVED.click.mean(), rel=0.1)


@pytest.mark.slow
def test_every_label_is_corrected():
    parent = linear(make_labelled_frame(4000), EVERY_LABEL)
    fresh = make_labelled_frame(20_000, seed=5)
    fresh = fresh.assign(value=fresh.value * 2, visits=fresh.visits * (fresh.index % 2))
    found = calibrated(parent, fresh, 8).predict(fresh).mean()
    np.testing.assert_allclose(found, fresh[found.index].clip(upper=50).mean(), rtol=0.08)


@pytest.mark.slow
def test_a_linear_release_needs_no_tensorflow(folder, tmp_path):
    code = "import sys; sys.modules['tensorflow'] = None; from dpads.commands import main; main()"
    line = [folder / "run", folder / "halved.csv", "--epsilon=1", "--budget=none"]
    subprocess.run([sys.executable, "-c", code, "calibrate", *line, "--out", tmp_path / "new"])
    assert dpads.load(tmp_path / "new").settings["method"] == "calibration"


@pytest.mark.long
@pytest.mark.parametrize("kind", [dpads.HybridPlus, dpads.DPSGD, dpads.LabelDP])
def test_towers_are_corrected_and_the_result_is_a_whole_run(cli, kind, tmp_path):
    model = dpads.TwoTowerMLP(SCHEMA, buckets=16)
    parent = kind(model, 4, epochs=3, seed=0).fit(FRAME, verbose=False, unit="row")
    fresh = HALVED.drop(columns=["age", "interests", "user"]) if kind is dpads.LabelDP else HALVED
    new = assert_corrects(parent, data=fresh, out=tmp_path / "new")
    np.testing.assert_array_equal(dpads.load(tmp_path / "new").predict(fresh), new.predict(fresh))
    assert cli("verify", tmp_path / "new", "--json")["verified"]
    cli("report", tmp_path / "new", "--out", tmp_path / "card.html")
    cli("export", tmp_path / "new", "--format=tflite", "--out", tmp_path / "new.tflite")
    back = calibrated(tmp_path / "new", FRESH)
    trainer = dpads.HybridPlus(None, 4, schema=SCHEMA, wide_share=1, seed=0)
    retrained = trainer.fit(FRESH, init_from=tmp_path / "new", out=tmp_path / "next", verbose=False)
    for run in (back, retrained):
        assert run.predict(FRESH).mean() == pytest.approx(FRESH.click.mean(), rel=0.06)
    assert retrained.evaluate(FRESH)["auc"] > 0.75


@pytest.mark.slow
def test_a_users_own_model_is_shifted_or_refused():
    from dpads.compat.keras import keras

    def own(middle=lambda hidden: hidden, use_bias=True):
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        hidden = middle(dpads.Tower(SCHEMA.public, buckets=16)(inputs[0]))
        return keras.Model(inputs, keras.layers.Dense(1, use_bias=use_bias)(hidden))

    def trained(model):
        return dpads.NonPrivate(model, schema=SCHEMA, epochs=3, seed=0).fit(FRAME, verbose=False)

    assert_corrects(trained(own()), init_data="public", unit="row")
    doubled = keras.layers.Lambda(lambda hidden: 2 * hidden)
    with_code = trained(own(doubled))
    with pytest.raises(InputError, match="model=model"):
        calibrated(with_code, init_data="public")
    assert_corrects(with_code, init_data="public", unit="row", model=own(doubled))
    assert_corrects(trained(own(use_bias=False)), init_data="public", unit="row")
    centred = keras.layers.Lambda(lambda hidden: hidden - keras.backend.mean(hidden, 0))
    with pytest.raises(InputError, match="row"):
        calibrated(trained(own(centred)), init_data="public", model=own(centred))


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema_file",
    sorted(STORED.glob("*/*/release/schema.json")),
    ids=lambda p: "/".join(p.parts[-4:-2]),
)
def test_a_stored_release_is_calibrated(cli, schema_file, tmp_path):
    run = schema_file.parents[1]
    parent = dpads.load(run)
    names = {"display-ads": "clicks.tsv", "attribution": "log.tsv"}
    data = run.parent / "data" / names.get(parent.schema.name, "shop.parquet")
    relation = "same" if parent.privacy.unit in ("row", "user") else "public"
    unchanged = calibrated(run, data, 1e-4, init_data=relation, budget="none")
    np.testing.assert_allclose(unchanged.predict(data), parent.predict(data), rtol=0.02)
    calibrated(run, data, init_data=relation, budget="none", out=tmp_path / "new")
    assert cli("verify", tmp_path / "new", "--json")["verified"]


def test_two_resumed_refreshes_under_one_seed_both_count(cli, folder, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    for name, rows in (("a", FRAME[:100]), ("b", FRAME[1:101])):
        options = {"budget": "none", "out": tmp_path / name, "seed": 5}
        monkeypatch.setattr("dpads.methods.linear_stages.refresh", stop)
        with pytest.raises(KeyboardInterrupt):
            calibrated(folder / "run", rows, 1, **options)
        monkeypatch.setattr("dpads.methods.linear_stages.refresh", lambda _, head: (head, 1.0))
        calibrated(folder / "run", rows, 1, resume=True, **options)
    total = cli("account", "runs", tmp_path / "a", tmp_path / "b", "--json")
    assert total["epsilon_sum"] == pytest.approx(6, rel=1e-3)
