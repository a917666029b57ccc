"""Towers are calibrated: the clip has no bias, and a last correction stays within the guarantee."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays
from scipy import sparse, special, stats

import dpads
from dpads.compat.keras import keras
from dpads.data.ads.reader import read_table
from dpads.linear.by_row import Residuals
from dpads.linear.sums import Noisy
from dpads.models.beside import assign_heads
from dpads.neural import calibration
from dpads.neural.batches import Batch
from dpads.neural.calibration import InSgdSteps, Scored, WithLaplaceNoise, calibrate
from dpads.neural.clipping.engines import FastEngine, TfPrivacyEngine
from dpads.neural.graph_cache import GraphCache
from dpads.privacy.accounting.events import LaplaceSums, SampledGaussian
from dpads.privacy.plans import SgdPlan
from dpads.privacy.randomness import Key
from tests.helpers import (
    SCHEMA,
    assert_noise,
    flat,
    labelled_schema,
    make_frame,
    make_labelled_frame,
)

layers = keras.layers
FRAME = make_frame(300)
TABLE = read_table(FRAME, SCHEMA)
TWO_LABELS = labelled_schema("click", "visits")
ENGINES = [FastEngine, pytest.param(TfPrivacyEngine, marks=pytest.mark.needs_tf_privacy)]


def with_random_weights(model, schema=SCHEMA):
    model([np.zeros((1, width), np.float32) for width in schema.widths])
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(0, 0.15, weight.shape) for weight in model.weights])
    return GraphCache(model, schema)


def own_model(schema=SCHEMA, wide=False, squashed=False):
    public, sensitive = (layers.Input((width,)) for width in schema.widths)
    hidden = dpads.Tower(schema.public, 2, 8, units=[3])(public)
    logit = layers.Dense(len(schema.labels))(hidden)
    if wide:
        logit += layers.Embedding(8, 1)(tf.math.floormod(sensitive[:, -1], 8))
    if squashed:
        logit += tf.tanh(hidden[:, :1])
    return keras.Model([public, sensitive], logit)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_clipped_gradient_has_the_mean_zero_at_the_true_probability(engine):
    graphs = with_random_weights(own_model())
    graphs.bias.shift([-2.0])
    weights = graphs.model.weights
    inputs = TABLE.public[:1], TABLE.sensitive[:1]
    p = special.expit(graphs.logits(*inputs).numpy().item())
    factor = tf.Variable(1.0)

    def with_headroom(batch):
        losses, headroom = graphs.losses_with_headroom(batch)
        return losses, factor * headroom

    clipper = engine(graphs.model, weights, graphs.losses, 0.01, with_headroom=with_headroom)

    @tf.function
    def clipped(label):
        totals, _ = clipper.clipped_sum(Batch(*map(tf.constant, inputs), label))
        return list(map(tf.convert_to_tensor, totals))

    def both():
        return [flat(clipped(tf.constant([label]))) for label in (0.0, 1.0)]

    negative, positive = both()
    assert np.linalg.norm(positive) == pytest.approx(0.01, rel=1e-4)
    assert np.linalg.norm(p * positive + (1 - p) * negative) < 1e-6
    for hostile in (0.0, -5.0, np.nan):  # No headroom lengthens a gradient.
        factor.assign(hostile)
        assert max(map(np.linalg.norm, both())) <= 0.01 * (1 + 1e-5)


@pytest.mark.needs_tf_privacy
@pytest.mark.slow
def test_both_engines_give_one_model_under_one_seed():
    def trained(engine):
        model = dpads.TwoTowerMLP(SCHEMA, 2, 8, (3,), (3,))
        trainer = dpads.DPSGD(model, 4, engine=engine, epochs=1, batch_size=60, seed=1)
        return trainer.fit(FRAME, verbose=False, unit="row").predict(FRAME)

    fast = trained("fast")
    assert np.std(fast) > 1e-3
    np.testing.assert_allclose(trained("tf-privacy"), fast, atol=1e-4)


@pytest.mark.slow
@pytest.mark.needs_tf_privacy
def test_under_dropout_the_engines_take_other_sums_and_so_get_other_noise(monkeypatch):
    keys = set()
    noise = SgdPlan.noise
    monkeypatch.setattr(SgdPlan, "noise", lambda p, k, *a: keys.add(k.secret) or noise(p, k, *a))
    for engine in ("fast", "tf-privacy"):
        keras.utils.set_random_seed(0)
        inputs = [keras.Input((width,)) for width in SCHEMA.widths]
        model = keras.Model(inputs, layers.Dense(1)(layers.Dropout(0.5)(inputs[0][:, :1])))
        trainer = dpads.DPSGD(model, 4, schema=SCHEMA, engine=engine, epochs=0.1, seed=1)
        trainer.fit(FRAME, verbose=False, unit="row")
    assert len(keys) == 2


def rows_like(logits, shares, counted):
    return Scored(logits[None], logits[None, ::-1] / 3, shares[None], counted[None])


def dense(vectors):
    return vectors.toarray() if sparse.issparse(vectors) else vectors


FROM_0_TO_1 = arrays(float, 2, elements=st.floats(0, 1))


@given(arrays(float, 2, elements=st.floats(-40, 40)), *[FROM_0_TO_1] * 4, st.floats(-9, 9))
def test_a_row_stays_within_its_querys_bounds(logits, shares, counted, other, recounted, base):
    histogram = calibration._histogram(calibration._EXPOSURE_KNOTS, 2)
    residuals = calibration._residuals(np.full(2, base), [Residuals.around(base)] * 2)
    for query in (histogram, residuals):
        one = dense(query.vectors(rows_like(logits, shares, counted)))
        neighbour = dense(query.vectors(rows_like(logits, other, recounted)))
        assert np.linalg.norm(one) <= query.norm * (1 + 1e-9)
        assert np.abs(one - neighbour).sum() <= query.change * (1 + 1e-9)


WIDE_QUERY = calibration.Query(lambda rows: np.zeros((len(rows.logits), 4000)), 0.7, 1.5)


@pytest.mark.parametrize("counts_are_public", [True, False])
def test_laplace_sums_spend_their_epsilon_between_them(counts_are_public):
    graphs = with_random_weights(own_model())
    rows = TABLE.take(slice(5))
    measure = WithLaplaceNoise(graphs, LaplaceSums(0.5), Key.new(0), rows, 3, counts_are_public)
    histogram = measure.histogram(WIDE_QUERY).value
    residuals = measure.residuals(WIDE_QUERY).value
    noisy = [residuals] if counts_are_public else [histogram, residuals]
    scales = np.abs(noisy).mean(1)
    assert np.sum(3 * 1.5 / scales) == pytest.approx(0.5, rel=0.05)
    assert stats.kstest(residuals, "laplace", (0, scales[-1])).pvalue > 1e-3
    assert counts_are_public or abs(np.corrcoef(noisy)[0, 1]) < 0.06


def test_a_label_moves_a_laplace_sum_by_at_most_its_change():
    graphs = with_random_weights(own_model())
    graphs.bias.shift([6.0])
    query = calibration._residuals(np.full(1, -6.0), [Residuals.around(0.0)])

    def released(label):
        rows = replace(TABLE, labels=np.append(label, TABLE.labels[1:]).astype(np.float32))
        return WithLaplaceNoise(graphs, LaplaceSums(1), Key.new(0), rows, 1, False).residuals(query)

    answers = np.array([released(label).value for label in (0, 1, np.nan)])
    moved = np.abs(answers[:, None] - answers).sum(2)
    assert 0.7 < moved.max() <= query.change


def test_each_sloping_step_is_taken_once_with_the_events_noise():
    graphs = with_random_weights(own_model())
    plan = SgdPlan(SampledGaussian(2.0, 0.5, 11, 1e-5), 300, 1.0, 1, 1, 8)
    taken = []

    def sample(step):
        taken.append(step)
        return Batch(TABLE.public, TABLE.sensitive, TABLE.labels).map(lambda x: tf.constant(x[:2]))

    measure = InSgdSteps(graphs, plan, Key.new(0), sample, most_rows=3)
    for noisy, steps in ((measure.histogram(WIDE_QUERY), 2), (measure.residuals(WIDE_QUERY), 6)):
        assert noisy.stddev == pytest.approx(2.0 * 0.7 * 3 / 0.5 / steps**0.5)
        assert_noise(noisy.value, noisy.stddev)
    assert taken == list(range(3, 11))


def beside_a_linear_part(schema):
    model = dpads.TwoTowerMLP(schema, 2, 8, (3,), (3,))
    run = dpads.NonPrivate(dpads.LinearModel(schema, 0)).fit(make_labelled_frame(), verbose=False)
    graphs = with_random_weights(model, schema)
    assign_heads(model, schema, run.model.heads, [0.7] * len(schema.labels))
    return graphs


@pytest.mark.parametrize(
    ("make", "schema"),
    [
        (lambda s: with_random_weights(dpads.FactorizationMachine(s, 2, 8), s), SCHEMA),
        (lambda s: with_random_weights(dpads.DeepFM(s, 2, 8, (3,)), s), SCHEMA),
        (lambda s: with_random_weights(dpads.DeepFM(s, 2, 8, ()), s), TWO_LABELS),
        (lambda s: with_random_weights(dpads.DeepCrossNetwork(s, 2, 8, 1, 2, (3,)), s), SCHEMA),
        (beside_a_linear_part, TWO_LABELS),
        (lambda s: with_random_weights(own_model(s), s), TWO_LABELS),
        (lambda s: with_random_weights(own_model(s, wide=True), s), SCHEMA),
    ],
)
def test_scaling_multiplies_each_labels_logit_and_no_exposure(make, schema):
    graphs = make(schema)
    rows = read_table(make_labelled_frame(30), schema)
    slopes = np.array([0.4, 1.3])[: len(schema.labels)]
    before = Scored.of(rows, graphs, sensitive=True).logits
    assert graphs.bias.can_scale()
    graphs.bias.scale(slopes)
    after = Scored.of(rows, graphs, sensitive=True).logits
    np.testing.assert_allclose(after, slopes * before, atol=1e-4)


class WithoutNoise:
    def __init__(self, rows):
        self.rows = rows

    def histogram(self, query):
        return Noisy(query.vectors(self.rows).sum(0), 0.0)

    residuals = histogram


@pytest.mark.parametrize("squashed", [False, True])
def test_it_finds_a_wrong_slope_and_shift_or_else_the_shift(squashed):
    graphs = with_random_weights(own_model(squashed=squashed))
    rows = TABLE.take(np.tile(np.arange(300), 300))
    kernel = next(w for w in graphs.model.weights if w.shape == (3, 1))
    kernel.assign(kernel * 1.5 / graphs.logits(TABLE.public, TABLE.sensitive).numpy().std())
    graphs.bias.shift([-graphs.logits(TABLE.public, TABLE.sensitive).numpy().mean()])
    logits = graphs.logits(rows.public, rows.sensitive).numpy()
    truth = special.expit(0.6 * logits - 1)
    scored = Scored.of(replace(rows, labels=truth), graphs, sensitive=True)
    calibrate(WithoutNoise(scored), graphs, steepest=1.5)
    after = graphs.logits(rows.public, rows.sensitive).numpy()
    assert np.polyfit(logits, after, 1)[0] == pytest.approx(1 if squashed else 0.6, abs=0.03)
    assert special.expit(after).mean() == pytest.approx(
        truth.mean(), rel=0.15 if squashed else 0.02
    )


def test_randomized_response_learns_a_rare_labels_rate_within_its_epsilon():
    frame = make_frame(2000).sample(20_000, replace=True, random_state=0, ignore_index=True)
    frame["click"] = (frame.index % 100 == 0).astype(int)
    frame["when"] = frame.index
    trainer = dpads.LabelDP(dpads.FactorizationMachine(SCHEMA, 2, 8), 1.0, epochs=0.2, seed=0)
    run = trainer.fit(frame, verbose=False, unit="row")
    assert run.predict(frame[:2000]).mean() == pytest.approx(0.01, rel=0.2)
    assert (run.privacy.epsilon, run.privacy.delta) == (1.0, 0)
    assert [p["mechanism"] for p in run.privacy.phases] == ["randomized-response", "laplace-sums"]


@pytest.mark.parametrize(
    ("options", "most_rows", "is_exact"),
    [({"unit": "row"}, 1, True), ({}, 8, True), ({"unit": "row", "holdout": "user:0.3"}, 1, False)],
)
def test_the_label_phases_sums_are_told_its_unit_and_its_masks(
    options, most_rows, is_exact, monkeypatch
):
    def record(graphs, event, key, rows, *told):
        assert told == (most_rows, is_exact)
        raise KeyboardInterrupt

    monkeypatch.setattr("dpads.neural.phases.label_dp.WithLaplaceNoise", record)
    trainer = dpads.LabelDP(own_model(), 8, schema=SCHEMA, epochs=0.1, calibrate=True)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(FRAME.assign(user=FRAME.index // 20), verbose=False, **options)
