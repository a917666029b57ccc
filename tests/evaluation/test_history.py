"""Evaluations with personal offsets."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import dpads
from dpads import InputError
from tests.helpers import HABITS, fit_by_user, make_habits
from tests.linear.test_privacy import Transcript

PAST = make_habits(seed=1)
NEXT = make_habits(600, seed=2, start=200_000)


@pytest.fixture(scope="module")
def run():
    return fit_by_user(HABITS, make_habits())


def test_the_figures_are_those_of_the_personal_predictions(run, caplog):
    expected = log_loss(NEXT.click, run.predict(NEXT, history=PAST))
    assert expected < run.evaluate(NEXT)["log_loss"] - 0.03
    found = dpads.evaluate(run, NEXT, history=PAST, by="site")
    assert found.metrics["log_loss"] == pytest.approx(expected)
    assert run.evaluate(NEXT, history=PAST)["log_loss"] == pytest.approx(expected)
    assert found.to_dict()["with_history"]
    assert "with_history" not in dpads.evaluate(run, NEXT).to_dict()
    assert "history" not in caplog.text


@pytest.mark.parametrize(
    "history",
    [
        NEXT,
        NEXT.drop(columns="when"),
        pd.concat([PAST, NEXT]).sample(frac=1, random_state=0),
        pd.concat([PAST, NEXT[:200]]),
        NEXT.sample(100, random_state=0),
    ],
)
def test_a_history_that_repeats_the_evaluated_rows_is_refused(run, history):
    with pytest.raises(InputError, match="history repeats"):
        run.evaluate(NEXT, history=history)
    with pytest.raises(InputError, match="history repeats"):
        dpads.evaluate(run, NEXT, history=history)


@pytest.mark.parametrize("public_only", [False, True])
def test_a_store_of_the_evaluated_rows_is_refused(run, public_only, tmp_path):
    dpads.prepare(NEXT, tmp_path / "store", HABITS)
    with pytest.raises(InputError, match="history repeats"):
        run.evaluate(NEXT, public_only, history=tmp_path / "store")


def test_samples_that_overlap_get_a_warning_and_a_split_gets_none(run, caplog):
    shuffled = PAST.sample(frac=1, random_state=0)
    run.evaluate(shuffled[:400].sort_index(), history=shuffled[300:])
    assert "equal a row of the history" in caplog.text
    caplog.clear()
    coarse = shuffled.assign(age=30)  # Most of these rows have a twin.
    run.evaluate(coarse[:400], history=coarse[400:])
    assert "equal a row" not in caplog.text


def test_a_users_later_history_gets_a_warning(run, caplog):
    late = PAST.assign(when=PAST.when + 1e6 * (PAST.user == "u3"))
    dpads.evaluate(run, NEXT, history=late)
    assert f"{(NEXT.user == 'u3').sum()} of the 600 evaluated rows are earlier" in caplog.text


@pytest.mark.parametrize("settings", [{"user_column": None}, {"period": "7d"}])
def test_a_private_evaluation_of_a_smaller_unit_takes_no_history(run, settings):
    smaller = replace(run, settings=run.settings | settings)
    with pytest.raises(InputError, match="protects whole users"):
        dpads.evaluate(smaller, NEXT, history=PAST, epsilon=1)


def test_another_history_gets_other_noise(run):
    def noise(history):
        with (heard := Transcript()).budget():
            dpads.evaluate(run, NEXT, history=history, epsilon=8, seed=1)
        sums, _, stddev, answer = heard.calls[0]
        return (answer - sums) / stddev

    flipped = PAST.assign(click=np.append(1 - PAST.click[0], PAST.click[1:]))
    np.testing.assert_array_equal(noise(PAST), noise(PAST))
    assert np.std(noise(PAST) - noise(flipped)) > 0.5


def test_a_release_says_that_history_was_used_and_holds_nothing_of_it(cli, run, tmp_path):
    run.save(tmp_path / "run")
    PAST.to_csv(tmp_path / "past.csv", index=False)
    NEXT.to_csv(tmp_path / "next.csv", index=False)
    words = [tmp_path / "next.csv", "--history", tmp_path / "past.csv", "--epsilon", 4, "--json"]
    said = cli("evaluate", tmp_path / "run", *words, "--out", tmp_path / "scored")
    assert "history too" in said["privacy"]["scope"]["history"]
    cli("verify", tmp_path / "scored")
    run.personalize(PAST)
    dpads.evaluate(run, NEXT, history=PAST, epsilon=4).released().save(tmp_path / "in-python")
    dpads.evaluate(run, NEXT, epsilon=4).released().save(tmp_path / "plain")

    def read(name, file):
        return (tmp_path / name / "release" / file).read_bytes()

    def figures(name):
        return json.loads(read(name, "metrics.json"))["evaluations"][0]

    for name in ("scored", "in-python"):
        for file in ("weights.npz", "model.json", "schema.json"):
            assert read(name, file) == read("run", file)
        assert dpads.load(tmp_path / name).settings == dpads.load(tmp_path / "run").settings
        assert figures(name).keys() ^ figures("plain").keys() == {"with_history"}
        assert figures(name).get("notes") == figures("plain").get("notes")
    dpads.write_card(tmp_path / "scored", tmp_path / "card.html")
    card = (tmp_path / "card.html").read_text()
    assert "These figures are of predictions with personal offsets" in card
    for words in ("costs no epsilon", "own labels without noise", "must not be shared"):
        assert words in card
        assert words in " ".join(str(run.privacy).split())
