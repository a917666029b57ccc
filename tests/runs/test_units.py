"""The unit of privacy: its default, what keeps it, rows without an id, and users' periods."""

import json
import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import dpads
from dpads import Column, InputError, Schema
from dpads.data.ads.reader import read_by_user
from dpads.methods.rows import DataOptions
from dpads.privacy.randomness import GaussianBudget
from dpads.privacy.units import Periods, Unit
from dpads.runs import migrations
from dpads.runs.checkpoint import OpenRun
from dpads.runs.identity import identity_text
from tests.helpers import LOTTERY, make_frame

DAY = 86_400
MONDAY = pd.Timestamp("2024-01-01", tz="UTC").timestamp()
WEEK = "7d user-period"
SCHEMA = Schema(
    (
        Column("click", "label"),
        Column("when", "time", "public"),
        Column("site", "categorical", "public"),
        Column("user", "user"),
    )
)


def days(first, last, rows=120):
    """Rows of 30 users, from noon of one day to noon of another. Day 0 is a Monday."""
    rng = np.random.default_rng(first)
    when = MONDAY + DAY * np.linspace(first + 0.5, last + 0.5, rows).round(3)
    user = [f"u{n}" for n in np.arange(rows) % 30]
    columns = {"when": when, "site": rng.integers(0, 3, rows), "user": user}
    return pd.DataFrame({"click": rng.integers(0, 2, rows), "account": np.arange(rows), **columns})


FRAME = days(0, 13)


def fit(data=FRAME, schema=SCHEMA, **given):
    trainer = dpads.HybridPlus(dpads.LinearModel(schema, crosses=0), 1, 1e-6)
    return trainer.fit(data, verbose=False, **given)


def with_column(name, /, **changes):
    columns = (replace(c, **changes) if c.name == name else c for c in SCHEMA.columns)
    return replace(SCHEMA, columns=tuple(columns))


def groups(rows):
    return sorted(map(list, np.split(rows.users.rows, rows.users.starts[1:-1])))


@pytest.mark.parametrize(
    ("schema", "given", "stated", "recorded", "unread"),
    [
        (SCHEMA, {}, "user", ("user", "user", None), ("user",)),
        (SCHEMA, {"unit": "row"}, "row", ("row", None, None), ()),
        (SCHEMA, {"period": "168h"}, WEEK, ("user", "user", "7d"), ("user",)),
        (with_column("user", kind="categorical"), {}, "row", ("row", None, None), ()),
    ],
    ids=["default", "row", "period", "no user"],
)
def test_the_unit_is_the_user_wherever_the_schema_has_one(
    schema, given, stated, recorded, unread, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "dpads")
    run = fit(schema=schema, out=tmp_path / "run", **given)
    settings = json.loads((tmp_path / "run/release/release.json").read_text())["settings"]
    assert (settings["unit"], settings["user_column"], settings["period"]) == recorded
    assert (run.privacy.unit, run.schema.unread, settings["rows"]) == (stated, unread, 120)
    assert f"{run.privacy.units} {stated.split()[-1]}s." in caplog.text


def test_a_run_without_privacy_is_by_row_and_passes_on_no_unit():
    plain = dpads.NonPrivate(dpads.LinearModel(SCHEMA)).fit(FRAME, verbose=False)
    assert (plain.settings["unit"], plain.schema.unread) == ("row", ())
    assert fit(init_from=plain, init_data="public").privacy.unit == "user"
    calibrated = dpads.calibrate(plain, FRAME, 1, init_data="public", verbose=False)
    assert (calibrated.privacy.unit, calibrated.schema.unread) == ("user", ())


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ({"unit": "row"}, {"unit": "user"}),
        ({"user_column": "account"}, {"user_column": "user"}),
        ({"period": "7d"}, {"unit": "user"}),
        ({"period": "7d@2024-01-07"}, {"period": "7d"}),
    ],
    ids=str,
)
def test_a_parent_and_a_budget_keep_their_unit(first, other, tmp_path):
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    parent = fit(budget=budget, **first)
    for continued in ({"budget": budget}, {"init_from": parent, "budget": "none"}):
        assert Unit.of(fit(**continued).settings) == Unit.of(parent.settings)
        with pytest.raises(InputError, match=f"protects one {Unit.of(parent.settings)}, and this"):
            fit(**continued, **other)
    assert len(budget.to_dict()["entries"]) == 2


def test_a_parent_whose_data_is_public_does_not_lower_the_unit():
    assert fit(init_from=fit(unit="row"), init_data="public").privacy.unit == "user"


@pytest.mark.parametrize("first", [{"unit": "row"}, {"period": "7d", "max_rows_per_user": 1}])
def test_a_resumed_run_keeps_its_unit(first, tmp_path, monkeypatch):
    save = OpenRun.save
    with monkeypatch.context() as patch:
        patch.setattr(OpenRun, "save", lambda *given: save(*given) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(out=tmp_path / "run", **first)
    with pytest.raises(InputError, match="begun in --out protects one"):
        fit(out=tmp_path / "run", resume=True, unit="user")
    assert first.items() <= fit(out=tmp_path / "run", resume=True).settings.items()


def test_towers_do_not_resume_on_rows_that_fall_into_other_periods(tmp_path, monkeypatch):
    """Privacy rule 9."""
    log = make_frame(200).assign(when=lambda rows: 1.7e9 + 3600 * rows.when)

    def train(log, **more):
        trainer = dpads.DPSGD(dpads.TwoTowerMLP(SCHEMA), 4, epochs=1, batch_size=50)
        return trainer.fit(log, period="1d", out=tmp_path / "run", verbose=False, **more)

    save = OpenRun.save
    with monkeypatch.context() as patch:
        patch.setattr(OpenRun, "save", lambda *given: save(*given) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(log)
    with pytest.raises(InputError, match="with other times"):
        train(log.assign(when=log.when + 7200), resume=True)


@pytest.mark.parametrize(
    ("column", "most", "expected"),
    [
        (None, None, (None, None)),
        ("USER", None, ("user", 8)),
        (None, 3, ("user", 3)),
        ("account", None, ("account", 8)),
    ],
)
def test_an_earlier_releases_tuning_and_sweep_keep_their_unit(column, most, expected):
    reading = identity_text(DataOptions("0.2", column, most))
    identity = {"schema": identity_text(SCHEMA), "evaluation data": ""}
    header = {"identity": {**identity, "settings": f"(1, [], {reading}, [])"}}
    checkpoint = migrations.upgrade_checkpoint({**header, "secret": "00" * 32, "history": []}, [])
    stored = {**identity, "users or downsampling": f"({reading}, None)"}
    sweep = migrations.upgrade_sweep({"task": "train", "results": [], "identity": stored})
    today = DataOptions("0.2", *expected)
    assert checkpoint["progress"]["unit"] == sweep["unit"] == today.unit_record()
    assert sweep["identity"]["users or downsampling"] == identity_text((today, None))


@pytest.mark.parametrize(
    ("data", "schema", "given", "message"),
    [
        (FRAME.drop(columns="user"), SCHEMA, {}, "no column named user.*--unit row"),
        (FRAME.assign(user=None), SCHEMA, {}, "No row has a value in user.*--unit row"),
        (FRAME.assign(user=["U1", *FRAME.user[1:]]), SCHEMA, {}, "two ids"),
        (FRAME.assign(user=["(not set)", *FRAME.user[1:]]), SCHEMA, {}, "List it under missing"),
        (FRAME, SCHEMA, {"unit": "person"}, "The unit"),
        (FRAME, SCHEMA, {"unit": "row", "period": "7d"}, "one or the other"),
        (FRAME, with_column("user", kind="ignored"), {"unit": "user"}, "names no user"),
        *(
            (FRAME, SCHEMA, {"period": period}, "A period looks like")
            for period in (7, "0d", "1w", "7d@", "7d@soon", "")
        ),
        (FRAME, with_column("when", kind="ignored"), {"period": "7d"}, "needs a time column"),
        (FRAME, with_column("when", role="sensitive"), {"period": "7d"}, "to be public"),
        (FRAME.drop(columns="when"), SCHEMA, {"period": "7d"}, "no column named when"),
        (FRAME.assign(when=FRAME.when[1:]), SCHEMA, {"period": "7d"}, "1 of 120 rows have no when"),
        (FRAME.assign(when=FRAME.when * 1000), SCHEMA, {"period": "7d"}, "the unit of when"),
        (FRAME.assign(when=FRAME.when - MONDAY), SCHEMA, {"period": "7d"}, "the unit of when"),
    ],
    ids=range(19),
)
def test_what_cannot_be_protected_as_asked_is_refused(data, schema, given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(data, schema, out=tmp_path / "run", **given)
    assert not list(tmp_path.iterdir())


def test_a_store_must_itself_know_the_unit_of_its_times(tmp_path):
    in_ms = FRAME.assign(when=(FRAME.when - MONDAY) * 1000 // 10)
    told = with_column("when", unit="ms")
    dpads.prepare(in_ms, tmp_path / "untold", SCHEMA)
    dpads.prepare(in_ms, tmp_path / "told", told)
    assert DataOptions(period="7d").read(tmp_path / "told", None, SCHEMA, LOTTERY).units == 30
    with pytest.raises(InputError, match="prepare any store again"):
        DataOptions(period="7d").read(tmp_path / "untold", None, told, LOTTERY)


def test_a_row_without_an_id_is_a_unit_of_its_own(tmp_path, caplog):
    frame = FRAME[:8].assign(user=["a", None, "b", "", "a", None, "b", "a"])
    dpads.prepare(frame, tmp_path / "store", SCHEMA)
    for data in (frame, tmp_path / "store"):
        rows = DataOptions(unit="user").read(data, None, SCHEMA, LOTTERY)
        assert groups(rows) == [[0, 4, 7], [1], [2, 6], [3], [5]]
        with pytest.raises(InputError, match="no user"):  # As a federated run reads them.
            read_by_user(data, SCHEMA)
    assert "3 of 8 rows (37.5%) have no user" in caplog.text
    run = fit(frame)
    assert "or pass --unit row" in caplog.text
    assert run.privacy.not_covered == fit().privacy.not_covered
    for statement in (run.privacy, dpads.evaluate(run, frame, epsilon=1).privacy):
        assert any("several rows that have no user" in line for line in statement.not_covered)


def test_a_holdout_by_user_takes_its_share_of_the_rows_without_an_id():
    frame = days(0, 13, 2000).assign(user=["known", *[None] * 1999])
    rows = DataOptions("user:0.3", unit="user").read(frame, None, SCHEMA, LOTTERY)
    assert len(rows.train) == 2000
    assert 1 - rows.train.is_labelled().mean() == pytest.approx(rows.masked_rate, abs=0.04)


@pytest.mark.parametrize(
    ("period", "frequency", "shift"),
    [("7d", "W-SUN", 0), ("7d@2024-01-07", "W-SAT", 0), ("1d@2020-03-01T00:00-05:00", "D", -5)],
)
def test_rows_are_grouped_by_user_and_calendar_period(period, frequency, shift):
    frame = days(3, 20, 300)
    frame.loc[:1, ["user", "when"]] = [["edge", MONDAY + 7 * DAY - 0.5], ["edge", MONDAY + 7 * DAY]]
    calendar = pd.to_datetime(frame.when + 3600 * shift, unit="s").dt.to_period(frequency)
    rows = DataOptions(period=period).read(frame, None, SCHEMA, LOTTERY)
    assert groups(rows) == sorted(map(list, frame.groupby(["user", calendar]).groups.values()))
    assert np.unique(rows.train.users).size == 31
    assert Periods.parse(str(rows.unit.periods)) == rows.unit.periods


def test_the_same_cuts_are_the_same_unit():
    assert {str(Periods.parse(each)) for each in ("7d", "168h", "7d@2024-01-01")} == {"7d"}
    assert Periods.parse("7d@2024-01-07") == Periods.parse("7d@1999-01-03") != Periods.parse("7d")


def largest_move(mechanism, monkeypatch):
    """Of any sum between `mechanism(0)` and `mechanism(1)`, over its sensitivity.

    The second gets the first one's noisy answers, so that both ask for the same sums.
    """
    release = GaussianBudget.release
    asked = [[], []]
    answers = []
    for label, own in enumerate(asked):

        def replayed(budget, sums, sensitivity, share, own=own):
            own.append((np.array(sums), sensitivity, share))
            answers.append(release(budget, sums, sensitivity, share))
            return answers[len(own) - 1].copy()

        monkeypatch.setattr(GaussianBudget, "release", replayed)
        mechanism(label)
    moved = []
    for (one, *terms), (other, *same) in zip(*asked, strict=True):
        assert terms == same
        moved.append(np.linalg.norm(one - other) / terms[0])
    return max(moved)


def with_a_heavy_week(label):
    return pd.concat([FRAME, days(0, 6, 10_000).assign(user="heavy", site=1, click=label)])


def test_a_users_week_of_10000_rows_moves_no_sum_past_its_sensitivity(monkeypatch):
    model = fit(period="7d")

    def fit_and_evaluate(label):
        fit(with_a_heavy_week(label), period="7d")
        dpads.evaluate(model, with_a_heavy_week(label), epsilon=1, by="site")

    assert 0.5 < largest_move(fit_and_evaluate, monkeypatch) <= 1 + 1e-6


def test_a_heavy_user_who_is_scored_alone_moves_no_sum_of_a_tuning_past_it(monkeypatch):
    def tune(label):
        given = {"schema": SCHEMA, "validation_data": with_a_heavy_week(label)}
        dpads.tune(FRAME, 1, 1e-6, grid={"model": ["linear"], "crosses": [0, 1]}, **given)

    assert 0.5 < largest_move(tune, monkeypatch) <= 1 + 1e-6


def test_releases_by_other_periods_have_no_total(cli, tmp_path):
    for name, period in {"a": "7d", "b": "14d"}.items():
        fit(period=period, out=tmp_path / name)
    assert "cannot be added" in cli("account", "runs", *tmp_path.iterdir(), code=2).stderr


def test_weeks_do_not_add_up_unless_two_runs_share_one(tmp_path):
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    first = fit(days(0, 6), period="7d", budget=budget)
    second = fit(days(7, 9), init_from=first, budget=budget)
    assert second.privacy.epsilon == pytest.approx(1, rel=0.01) == budget.spent
    rest_of_that_week = fit(days(10, 13), init_from=second, budget=budget)
    assert rest_of_that_week.privacy.epsilon > 1.4
    assert budget.spent > 1.4
    assert "active in n periods" in second.privacy.summary()


def test_a_chain_without_a_budget_gets_the_credit_too_and_is_verified(cli, tmp_path):
    first = fit(days(0, 2), period="7d")
    second = fit(days(7, 13), init_from=first)
    evaluated = dpads.evaluate(second, days(14, 15), epsilon=1).released()
    assert (evaluated.privacy.unit, round(evaluated.privacy.epsilon, 2)) == (WEEK, 1)
    assert dpads.evaluate(second, days(3, 4), epsilon=1).released().privacy.epsilon > 1.4
    evaluated.save(tmp_path / "run")
    assert cli("verify", tmp_path / "run", "--json")["verified"]
    phase = second.privacy.phases[0]
    cut = {**phase, "period": ["when", MONDAY, MONDAY + 3 * DAY]}
    second.privacy = replace(second.privacy, phases=(cut, second.privacy.phases[1]))
    second.save(tmp_path / "forged")
    assert "not made of whole periods" in cli("verify", tmp_path / "forged", code=1).output


def test_periods_of_another_time_column_do_not_compose(tmp_path):
    budget = dpads.Budget.create(tmp_path / "budget", 8, 1e-6)
    parent = fit(period="7d", budget=budget)
    renamed = FRAME.rename(columns={"when": "later"}), with_column("when", name="later")
    for continued in ({"budget": budget}, {"init_from": parent, "budget": "none"}):
        with pytest.raises(InputError, match="different time columns"):
            fit(*renamed, **continued)


def test_a_tuning_of_four_users_finds_an_epsilon_at_its_default_delta():
    grid = {"model": ["linear"], "crosses": [0, 1]}
    run = dpads.tune(FRAME.assign(user=FRAME.account % 4), 1, grid=grid, schema=SCHEMA)
    assert (run.privacy.unit, run.privacy.delta) == ("user", 0.1)
    assert run.privacy.epsilon <= 1


@pytest.mark.slow
def test_every_command_works_by_users_periods(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("synth", "attribution", "--rows=400", "--out=log.tsv")
    lines = [
        "budget init b --epsilon 20 --delta 1e-6",
        "tune log.tsv --model linear --epsilon 1 --period 12h --budget b --out tuned",
        "calibrate tuned log.tsv --epsilon 1 --budget b --out calibrated",
        "evaluate calibrated log.tsv --epsilon 1 --by cat1 --budget b --out evaluated",
        "sweep log.tsv --model linear --epsilon 1 --period 12h --out sweep",
        "sweep log.tsv --model linear --epsilon 1,2 --keep-best --out sweep",
        "report evaluated --out card.html",
    ]
    for line in lines:
        cli(*line.split())
    for run in ("tuned", "evaluated", "sweep/best"):
        assert cli("verify", run, "--json")["privacy"]["unit"] == "12h user-period"
    assert cli("account", "runs", "evaluated", "sweep", "--json")["unit"] == "12h user-period"
    assert "active in n periods" in (tmp_path / "card.html").read_text()
    assert "--period 12h" in " ".join(
        json.loads((tmp_path / "sweep/sweep.json").read_text())["command"]
    )
    assert "begun in --out" in cli(*lines[5].split(), "--unit=row", code=2).stderr


@pytest.mark.parametrize("period", [None, "7d"])
def test_other_rows_of_the_same_units_are_not_disjoint(period, tmp_path):
    fit(days(0, 2), period=period, out=tmp_path / "first")
    strangers = days(3, 5).assign(user=lambda rows: "new " + rows.user)
    second = fit(strangers, init_from=tmp_path / "first", init_data="disjoint")
    one_returns = days(5, 6).assign(user=["u7", *[f"v{n}" for n in range(119)]])
    with pytest.raises(InputError, match="some of this data's users"):
        fit(one_returns, init_from=second, init_data="disjoint")
    if period:
        assert fit(days(7, 9), init_from=second, init_data="disjoint").privacy.epsilon <= 1
