"""The linear fit sees labels and sensitive columns only through sums of the stated sensitivity."""

import math
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld

import dpads
from dpads import Column
from dpads.compat import replacing
from dpads.data.ads.reader import read_table
from dpads.data.shards import Shards
from dpads.data.table import Table
from dpads.linear.by_row import Point, Residuals, Start, row_clip
from dpads.linear.calibration import blend
from dpads.linear.fit import fit_head
from dpads.linear.layout import Features
from dpads.linear.model import ColumnTable, Fitted, Head
from dpads.linear.settings import LinearSettings
from dpads.linear.sums import Chance, Sums
from dpads.linear.timeline import Timeline
from dpads.linear.user_sums import UserSums
from dpads.methods.rows import DataOptions
from dpads.privacy.accounting.events import GaussianSums, GaussianSumsAndSgd, SampledGaussian
from dpads.privacy.randomness import GaussianBudget, Key
from dpads.sweeps import tuning
from tests.helpers import (
    EVERY_LABEL,
    LOTTERY,
    SCHEMA,
    assert_noise,
    flat,
    make_frame,
    make_labelled_frame,
)

SHORT = LinearSettings(round_steps=(3, 3, 3), crosses=4)
# A value whose exposure is sensitive.
VALUES = replace(
    SCHEMA,
    columns=(Column("click", "label", type="value", max=1, exposure="age"), *SCHEMA.without_labels),
)
FRAME = make_frame(3000)
FRAME["click"] ^= ((FRAME.site < "s3") & (FRAME.age > 50)).astype(int)  # So that a cross is chosen.


class Transcript:
    """Records each sum. Given another's, it answers as that one did, whatever the sum."""

    def __init__(self, other=None, mu=4.0):
        self.other, self.calls, self.mu = other, [], mu

    @contextmanager
    def budget(self):
        """It hears the budgets that are made of this one too."""
        release = GaussianBudget.release

        def recorded(budget, sums, sensitivity, share):
            answer = release(budget, sums, sensitivity, share)
            if self.other:
                answer = self.other.calls[len(self.calls)][-1]
                assert np.shape(answer) == np.shape(sums)
            stddev = budget.stddev(sensitivity, share)
            self.calls.append((np.array(sums), sensitivity, stddev, np.copy(answer)))
            return np.copy(answer)

        with replacing(GaussianBudget, "release", recorded):
            yield GaussianBudget(self.mu, Key.new(0))

    @property
    def costs(self):
        """Each release's share of mu squared, for a unit that moves it by its sensitivity."""
        return np.array([(call[1] / call[2] / self.mu) ** 2 for call in self.calls])


def fitted(frame, transcript, by_user, start, general=False, shard_rows=1600, timed=False):
    table = read_table(frame.assign(click=0), SCHEMA)
    table = replace(table, labels=frame.click.to_numpy(np.float32))
    if general:  # The value and the weight follow from the sensitive age too.
        ages = frame.age.fillna(0).to_numpy()
        labels = table.labels * np.where(ages % 3, 1, 0.4)
        table = replace(table, labels=labels, weights=np.minimum(ages / 20, 1))
    table = replace(table, users=np.arange(len(frame), dtype=np.uint64) // 3 + 1)
    towers = None if start is None else lambda rows: np.tanh(rows.sensitive[:, 0] - 4.0)
    times = frame.when.to_numpy(float) if timed else None
    shards = Shards.of(replace(table, times=times), by_user, key=Key.new(0), shard_rows=shard_rows)
    with transcript.budget() as budget:
        sums = (UserSums if by_user else Sums)(
            shards, budget, VALUES if general else SCHEMA, 0, towers
        )
        head, _ = fit_head(sums, SHORT, None if general else 1.0, start)
    assert budget.remaining == pytest.approx(0, abs=1e-9)
    return head


def neighbours(rows_a_unit, units=range(10)):
    """One unit's labels flipped or masked, with its sensitive values kept or replaced."""
    for unit, change in zip(units, [
        {},
        {"age": 7, "user": "u1", "interests": "a a a"},
        {"age": 1e9, "user": "new", "interests": "x y z"},
        {"age": np.nan, "user": "", "interests": ""},
        {"click": np.nan},
    ] * 2, strict=False):  # fmt: skip
        frame, own = (
            FRAME.astype({"click": float, "age": float}),
            range(unit * rows_a_unit, (unit + 1) * rows_a_unit),
        )
        frame.loc[own, "click"] = unit % 2 if rows_a_unit > 1 else 1 - frame.click[own]
        frame.loc[own, list(change)] = list(change.values())
        yield frame


def distances(one, other):
    """For each release, how far its sum moved, over its stated sensitivity."""
    np.testing.assert_allclose(*([call[1:3] for call in t.calls] for t in (one, other)), rtol=1e-9)
    return [np.linalg.norm(a[0] - b[0]) / a[1] for a, b in zip(one.calls, other.calls, strict=True)]


def contents(head):
    return np.nan_to_num(flat(head.arrays().values()), neginf=0)


@pytest.mark.parametrize(
    "kind", ["new", pytest.param("retrained", marks=pytest.mark.slow), "weighted values"]
)
@pytest.mark.parametrize("by_user", [False, True], ids=["rows", "users"])
def test_a_neighbour_moves_no_sum_past_its_sensitivity_and_nothing_else(by_user, kind):
    """Privacy rules 1 and 7: given the same noisy sums, a neighbour gives the very same model."""
    start = fitted(FRAME[::-1], Transcript(), by_user, None) if kind == "retrained" else None
    general = kind == "weighted values"
    tables, largest = fitted(FRAME, first := Transcript(), by_user, start, general), 0
    assert tables.crosses
    assert 0.99 < first.costs.sum() <= 1 + 1e-9
    for frame in neighbours(3 if by_user else 1):
        replayed = fitted(frame, second := Transcript(first), by_user, start, general)
        np.testing.assert_array_equal(contents(replayed), contents(tables))
        largest = max(largest, *distances(first, second))
    assert 0.6 < largest <= 1 + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["new", "retrained", "weighted values"])
def test_with_a_public_time_a_neighbour_of_any_age_pays_mu_and_no_more(kind):
    """A row pays for a sum by the square of its weight there, which is 0 where it takes no part."""
    start = fitted(FRAME[::-1], Transcript(), False, None) if kind == "retrained" else None
    general = kind == "weighted values"
    head = fitted(FRAME, first := Transcript(), False, start, general, timed=True)
    assert first.costs.sum() > 1.5  # So the parts are composed in parallel.

    moved = {True: [], False: []}
    rows = [2999, 2698, 2997, 2697, 2701, 2696, 2998, 2699, 2996, 0]
    for row, frame in zip(rows, neighbours(1, rows), strict=True):
        replayed = fitted(frame, second := Transcript(first), False, start, general, timed=True)
        np.testing.assert_array_equal(contents(replayed), contents(head))
        moved[row >= 2700].append(distances(first, second))
    latest, earlier = (np.max(moved[side], 0) for side in (True, False))

    # The sums of all rows come first and last. Between them are the three parts of `by_time`.
    is_of_earlier = (latest < 1e-9) & (earlier > 1e-9)
    is_of_latest = (earlier < 1e-9) & (latest > 1e-9)
    is_recent = np.arange(latest.size) > np.flatnonzero(is_of_latest).max()
    is_recent[-1] = False
    ceiling = math.sqrt(0.12 / 0.65)
    for side, weights in (
        (latest, 1.0 * ~is_of_earlier),
        (earlier, np.where(is_recent, ceiling, 1) * ~is_of_latest),
    ):
        assert (side <= weights + 1e-9).all()
        assert 0.99 < first.costs @ weights**2 <= 1 + 1e-9
    assert latest[is_of_latest].max() > 0.2
    assert earlier[is_recent].max() > 0.5 * ceiling


def test_a_row_moves_the_first_sums_by_its_weight_times_their_sensitivity():
    def transcript(label, age):
        table = read_table(FRAME[:1].assign(click=label, age=age), VALUES)
        heard = Transcript()
        with heard.budget() as budget:
            shards = Shards.of(table).weighted(lambda _: np.array([0.25]))
            sums = Sums(shards, budget, VALUES, 0)
            sums.positives(0.1)
            sums.squared_errors(0.0, 0.1)
            sums.exposures(0.1)
            sums.histogram(3, np.array([0, 5, 90]), 0.1)
        return heard

    moved = distances(transcript(0, 1e-9), transcript(1, 1e9))
    assert moved == pytest.approx([0.25, 0.25**2, 0.24, 0.25], abs=0.002)


def test_the_sums_of_rows_refuse_users():
    shards = Shards.of(read_table(FRAME[:30].assign(user="one"), SCHEMA), by_user=True)
    with pytest.raises(RuntimeError, match="a unit has several"):
        Sums(shards, GaussianBudget(1, Key.new(0)), SCHEMA, 0).count(1)


def test_a_sensitive_time_changes_nothing_even_where_a_store_holds_it(tmp_path):
    hidden = (replace(c, role="sensitive") if c.kind == "time" else c for c in SCHEMA.columns)
    schema = replace(SCHEMA, columns=tuple(hidden))
    heads = []
    for name, times in (("rising", FRAME.when), ("falling", 3000 - FRAME.when)):
        dpads.prepare(FRAME.assign(when=times)[:600], tmp_path / name, schema)
        trainer = dpads.HybridPlus(dpads.LinearModel(schema), 8, seed=0)
        heads += trainer.fit(tmp_path / name, verbose=False).model.heads
    np.testing.assert_array_equal(*map(contents, heads))


def test_under_one_seed_other_times_get_other_noise(monkeypatch):
    """Privacy rule 8."""
    keys, make = set(), Sums.__init__
    monkeypatch.setattr(
        Sums, "__init__", lambda *a, **k: keys.add(a[2]._key.secret) or make(*a, **k)
    )
    for times in (FRAME.when, 3000 - FRAME.when):
        trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA), 1, seed=0)
        trainer.fit(FRAME.assign(when=times)[:100], verbose=False, unit="row")
    assert len(keys) == 2


def test_under_one_seed_a_tuning_of_other_times_scores_with_other_noise(monkeypatch):
    keys = set()
    monkeypatch.setattr(tuning, "private_score", lambda *a: keys.add(a[3].secret) or 0.0)
    frame = FRAME[:100]
    for times in (frame.when, np.r_[79:-1:-1, 80:100]):  # The same rows are held out.
        grid = {"model": ["linear"], "crosses": [0, 1]}
        dpads.tune(frame.assign(when=times), 1, grid=grid, schema=SCHEMA, seed=0)
    assert len(keys) == 4


@pytest.mark.slow
def test_under_one_seed_a_row_that_only_the_trials_keep_changes_the_noise(monkeypatch):
    keys = set()
    monkeypatch.setattr(tuning, "private_score", lambda *a: keys.add(a[3].secret) or 0.0)
    frame = FRAME[:40].assign(user=np.arange(40) % 4)
    options = {"grid": {"model": ["linear"], "crosses": [0, 1]}, "max_rows_per_user": 2, "seed": 0}
    for row in (None, *range(32)):  # Of the 32 earlier rows, the trials keep 8.
        flipped = frame.assign(click=frame.click ^ (frame.index == row))
        dpads.tune(flipped, 1, 1e-6, schema=SCHEMA, **options)
    whole = DataOptions(max_rows_per_user=2).read(frame, None, SCHEMA, LOTTERY)
    trials = DataOptions("time:0.2", max_rows_per_user=2).read(frame, None, SCHEMA, LOTTERY)
    used = {time for time in (*whole.train.times, *trials.train.times) if time < 32}
    assert len(used) > (whole.train.times < 32).sum()
    assert len(keys) == 2 * (1 + len(used))


def test_a_copy_with_rounded_times_is_refused_where_times_are_compared(tmp_path):
    exact = FRAME.assign(when=1.7e9 + 100.37 * FRAME.when)
    with pytest.raises(dpads.InputError, match="same rows"):
        dpads.prepare([exact, exact.assign(when=exact.when // 1)], tmp_path / "store", SCHEMA)


@pytest.mark.parametrize("copy", [FRAME.drop(columns="when"), FRAME.assign(when=FRAME.when // 60)])
def test_a_copy_of_the_rows_is_refused_whatever_its_times(copy):
    """Privacy rule 14."""
    with pytest.raises(dpads.InputError, match="same rows"):
        dpads.HybridPlus(dpads.LinearModel(SCHEMA), 1).fit([FRAME, copy], verbose=False)


@pytest.mark.parametrize("base_logit", [-9.0, -3.0, 0.0, 2.5])
def test_no_two_rows_with_the_same_public_features_differ_by_more_than_the_clip_allows(base_logit):
    """By brute force, over the norms of both kinds, the sensitive directions and the residuals."""
    residuals = Residuals.around(base_logit)
    public, sensitive = np.meshgrid(np.geomspace(1e-3, 99, 21), [0, *np.geomspace(1e-3, 999, 30)])
    factors = row_clip(public, sensitive, residuals.sensitive_room)
    p, s = np.sqrt(factors[0] * public), np.sqrt(factors[1] * sensitive)

    def farthest(values):
        return max(
            ((r * p[:, None] - t * p) ** 2 + apart).max()
            for r in values
            for t in values
            for apart in ((r * s[:, None] - t * s) ** 2, (r * s[:, None]) ** 2 + (t * s) ** 2)
        )

    assert farthest(np.linspace(-residuals.a, 1 - residuals.a, 9)) == pytest.approx(1)
    assert farthest(np.linspace(0, 1, 5)) == pytest.approx(2 * residuals.sensitive_room, rel=1e-4)


@pytest.mark.parametrize("base_logit", [-6.0, 0.0, 2.0])
def test_a_checks_sums_have_their_sensitivity_whatever_the_directions(base_logit):
    schema = dpads.Schema((Column("y", "label"), Column("x", "numeric")))
    residuals = Residuals.around(base_logit)

    def transcript(label, logit, z):
        table = Table(np.zeros((1, 0), "f"), np.ones((1, 1), "f"), np.array([label], "f"))
        start = Fitted(Head([ColumnTable.of(0, np.zeros(0))], (), logit))
        heard = Transcript()
        with heard.budget() as budget:
            sums = Sums(Shards.of(table), budget, schema, 0).after(start)
            sums.along(lambda _: np.array([z]), np.zeros(2), residuals, 0.5)
            sums.by_period(Timeline(np.zeros(0), 0), residuals, 0.5)
        return heard

    directions = ([2.0, 0.0], [-2.0, 0.0], [0.0, 2.0], [1e6, -1e6])
    logits = (-9.0, base_logit / 2, 9.0)
    every = [transcript(y, logit, z) for y in (0, 1) for logit in logits for z in directions]
    farthest = np.max([distances(one, other) for one in every for other in every], 0)
    assert (farthest <= 1 + 1e-9).all()
    assert (farthest > 0.95).all()


@pytest.mark.parametrize("role", ["public", "sensitive"])
def test_a_row_moves_the_score_of_a_cross_by_its_bound_at_most(role, monkeypatch):
    """Other rows tilt their cells, so that what the first row changes there adds up."""
    schema = dpads.Schema((Column("y", "label"), Column("x", "categorical", role)))
    grouped = replace(ColumnTable.of(4, np.arange(4)), groups=np.tile(np.arange(5), (3, 1)))
    point = Point(Features.none(), np.zeros(0), 0.0, Residuals.around(-6.0))

    def transcript(label, logit, cell):
        ids = np.array([[cell], [1], *[[2]] * 30], "f")
        inputs = (ids, ids[:, :0]) if role == "public" else (ids[:, :0], ids)
        table = Table(*inputs, np.array([label, 1, *[0] * 30], "f"))
        heard = Transcript()
        with heard.budget() as budget:
            sums = Sums(Shards.of(table), budget, schema, 0)
            monkeypatch.setattr(Start, "logits", lambda *_: np.array([logit, -9.0, *[9.0] * 30]))
            sums.cross_scores(point, [grouped], [((0, 2),)], Chance(2e-6, 1e-3), 1.0)
        return heard

    cells = (1,) if role == "public" else (1, 2)
    every = [transcript(y, logit, c) for y in (0, 1) for logit in (-9.0, 9.0) for c in cells]
    assert 0.99 < max(max(distances(one, other)) for one in every for other in every) <= 1 + 1e-9


@pytest.mark.parametrize("kind", ["rows", "users", "timed rows"])
def test_several_shards_give_what_one_gives(kind):
    by_user, timed = kind == "users", kind == "timed rows"
    one = fitted(FRAME, whole := Transcript(), by_user, None, shard_rows=3000, timed=timed)
    four = fitted(FRAME, parted := Transcript(whole), by_user, None, shard_rows=800, timed=timed)
    assert max(distances_within_rounding(whole, parted)) < 1e-4
    np.testing.assert_allclose(contents(four), contents(one), atol=1e-5)


def distances_within_rounding(one, other):
    return [np.abs(a[0] - b[0]).max() / a[1] for a, b in zip(one.calls, other.calls, strict=True)]


def test_a_crowded_sensitive_number_is_found_by_sums_of_their_sensitivity():
    crowded = FRAME.assign(age=FRAME.age * 1e-5)
    head = fitted(crowded, first := Transcript(), False, None)
    assert sum(call[1:3] == first.calls[1][1:3] for call in first.calls) > 2  # It has zoomed in.
    for age in (1e-9, -3.0, 1e30, np.nan):
        neighbour = crowded.assign(age=crowded.age.mask(crowded.index == 5, age))
        replayed = fitted(neighbour, second := Transcript(first), False, None)
        np.testing.assert_array_equal(contents(replayed), contents(head))
        assert max(distances(first, second)) <= 1 + 1e-9


@pytest.mark.parametrize("base_logit", [-6.0, 0.0, 2.0])
def test_the_blends_sums_have_their_sensitivity_whatever_the_logits(base_logit):
    schema = dpads.Schema((Column("y", "label"), Column("x", "numeric")))

    def transcript(label, part, rest):
        table = Table(np.zeros((1, 0), "f"), np.ones((1, 1), "f"), np.array([label], "f"))
        column = replace(ColumnTable.of(0, np.zeros(0)), weights=np.full(2, rest))
        heard = Transcript()
        with heard.budget() as budget:
            sums = Sums(Shards.of(table), budget, schema, 0)
            blend(sums, Head([column], (), base_logit), lambda _: np.array([part]), 0.0)
        return heard

    values = (-40.0, -0.3, 3.0)
    every = [
        transcript(y, part, rest) for y in (0, 1, np.nan) for part in values for rest in values
    ]
    assert max(max(distances(one, other)) for one in every for other in every) <= 1 + 1e-9


def test_a_release_has_its_noise_and_the_budget_cannot_be_overspent():
    budget = GaussianBudget(0.5, Key.new(0))
    one, other = (budget.release(np.zeros(5000), 3.0, 0.36) for _ in range(2))
    assert_noise(one, 3.0 / (0.5 * 0.6))
    assert abs(np.corrcoef(one, other)[0, 1]) < 0.06
    with pytest.raises(RuntimeError, match="past the"):
        budget.release(np.zeros(1), 1.0, 0.29)


def test_the_parts_of_a_budget_have_their_share_and_noise_of_their_own():
    budget = GaussianBudget(2.0, Key.new(0))
    parts = [budget.take(0.25), *budget.in_parallel(0.5, [0.5, 0.5])]
    assert [part.mu for part in parts] == [1, 1, 1]
    assert budget.remaining == 0.25
    noises = [each.release(np.zeros(5000), 1.0, 0.25) for each in (budget, *parts)]
    assert np.abs(np.corrcoef(noises) - np.eye(4)).max() < 0.06
    with pytest.raises(RuntimeError, match="past the"):
        budget.take(0.01)


@pytest.mark.parametrize("epsilon", [0.01, 1.0, 30.0])
def test_the_accountants_agree_with_dp_accounting_and_with_the_closed_form(epsilon):
    event = GaussianSums.calibrated(epsilon, 1e-6)
    assert 0.999 * epsilon < event.epsilon <= epsilon
    theirs = pld.from_gaussian_mechanism(1 / event.mu, value_discretization_interval=epsilon / 1000)
    assert theirs.get_epsilon_for_delta(1e-6) == pytest.approx(event.epsilon, rel=2e-3)
    # Nine full-batch steps with replace-one are a Gaussian mechanism too, with mu = 2 * 3 / noise.
    joint = GaussianSumsAndSgd(0.8 * event.mu, SampledGaussian(6 / (0.6 * event.mu), 1.0, 9, 1e-6))
    assert event.epsilon <= joint.epsilon < 1.01 * event.epsilon


@pytest.mark.parametrize(("wide_share", "schema"), [(1, SCHEMA), (0.6, SCHEMA), (0.6, EVERY_LABEL)])
def test_a_runs_releases_add_up_to_the_mu_that_it_states(
    cli, wide_share, schema, tmp_path, monkeypatch
):
    squares, keys, release = [], set(), GaussianBudget.release

    def counted(budget, sums, sensitivity, share):
        squares.append((sensitivity / budget.stddev(sensitivity, share)) ** 2)
        keys.add((budget._key.secret, budget._count))
        return release(budget, sums, sensitivity, share)

    monkeypatch.setattr(GaussianBudget, "release", counted)
    trainer = dpads.HybridPlus(dpads.LinearModel(schema), 2)
    if wide_share < 1:
        trainer = dpads.HybridPlus(dpads.TwoTowerMLP(schema), 2, wide_share=wide_share, epochs=1)
    frame = make_labelled_frame(3000)
    (phase,) = trainer.fit(frame, out=tmp_path / "run", verbose=False).privacy.phases
    assert len(keys) == len(squares)
    assert math.sqrt(sum(squares)) == pytest.approx(phase["mu"])
    assert 1.99 < phase["epsilon"] <= 2
    assert cli("verify", tmp_path / "run", "--json")["verified"]
    stated = tmp_path / "run/release/privacy.json"
    stated.write_text(stated.read_text().replace(repr(phase["mu"]), repr(1.2 * phase["mu"])))
    assert "states epsilon" in cli("verify", tmp_path / "run", code=1).stdout


def test_under_one_seed_whatever_changes_a_sum_changes_the_noise(monkeypatch):
    """Privacy rule 8."""

    def fit(frame, epsilon=1, seed=0, unit="row", **options):
        trainer = dpads.HybridPlus(dpads.LinearModel(SCHEMA), epsilon, 1e-6, seed=seed)
        return trainer.fit(frame, verbose=False, unit=unit, **options)

    def record(budget, *_):
        keys.append(budget._key.secret)
        raise KeyboardInterrupt

    rows, keys = FRAME[:100], []
    one, other = (fit(rows, seed=seed) for seed in (1, 2))
    settings = one.settings | {"offsets": {"click": {"ridge": 1, "trust": 1}}}
    with_rule = dpads.Run(one.model, one.schema, one.privacy, settings)
    monkeypatch.setattr(GaussianBudget, "release", record)
    for frame, options in [
        (rows, {}),
        (rows, {"epsilon": 2}),
        (rows.assign(click=rows.click ^ (rows.index == 0)), {}),
        (rows.assign(age=[99, *rows.age[1:]]), {}),
        (rows, {"class_weight": {0: 0.5}}),
        *((rows, {"init_from": parent}) for parent in (one, other, with_rule)),
        (rows, {"unit": "user"}),
        (rows.assign(user=["new", *rows.user[1:]]), {"unit": "user"}),
    ]:
        with pytest.raises(KeyboardInterrupt):
            fit(frame, **options)
    assert len(set(keys)) == len(keys) == 10
