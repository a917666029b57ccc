"""Rényi divergences and their filter, against independent figures and the worst adaptive choice."""

import math

import dp_accounting
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

from dpads.privacy.accounting import renyi
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.accounting.filter import RENYI_SHARES, Cost, PrivacyFilter, Tuning
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import PrivacyLoss, gaussian_deltas
from dpads.privacy.accounting.pld import SampledSteps

LONG_LOG = SampledGaussian(0.78686, 0.0007, 2800, 1e-8)  # Its epsilon is 1.
STEPS = [(0.78686, 0.0007, 5.5), (0.5, 0.01, 8), (0.3, 0.2, 2), (4, 0.3, 32), (30, 0.05, 900)]


def sampled(z, q, steps=1, adjacency=Adjacency.REPLACE_ONE):
    return PrivacyLoss(sampled=(SampledSteps(z, q, adjacency, steps),))


def log_density(x, z, q, shift):
    parts = [stats.norm.logpdf(x, 0, z), stats.norm.logpdf(x, shift, z)]
    return np.logaddexp(math.log(1 - q) + parts[0], math.log(q) + parts[1])


def most_copies(limit, cost):
    return next(n for n in range(2000) if limit.spent([cost] * (n + 1)) > limit.epsilon)


@pytest.mark.parametrize(("z", "q", "order"), STEPS)
def test_add_remove_agrees_with_dp_accounting(z, q, order):
    order = math.ceil(order)  # There the library's sum is finite, and exact.
    step = dp_accounting.PoissonSampledDpEvent(q, dp_accounting.GaussianDpEvent(z))
    library = dp_accounting.rdp.RdpAccountant([order]).compose(step, 100)
    library.compose(dp_accounting.GaussianDpEvent(1 / 0.01))
    loss = sampled(z, q, 100, Adjacency.ADD_REMOVE) + PrivacyLoss(0.01)
    found = renyi.divergence(loss, order) + renyi.conversion(order, 1e-8)
    assert library.get_epsilon(1e-8) <= found <= library.get_epsilon(1e-8) * (1 + 1e-7)


@pytest.mark.parametrize(("z", "q", "order"), STEPS)
def test_replace_one_agrees_with_adaptive_quadrature(z, q, order):
    def log_integrand(x):
        return order * log_density(x, z, q, -1) + (1 - order) * log_density(x, z, q, 1)

    x = np.linspace(-2 * order - 20 * z, 20 * z, 2001)
    top = log_integrand(x).max()
    peaks = [0, x[log_integrand(x).argmax()]]
    area, _ = integrate.quad(
        lambda x: math.exp(log_integrand(x) - top),
        x[0],
        x[-1],
        points=peaks,
        epsabs=0,
        epsrel=1e-12,
    )
    expected = (top + math.log(area)) / (order - 1)
    assert expected <= renyi.divergence(sampled(z, q), order) <= expected * (1 + 1e-6)


@pytest.mark.parametrize("z", [0.005, 0.05, 1, 1e5])
@pytest.mark.parametrize("order", [1.01, 6, 3000])
def test_sampling_every_row_is_a_gaussian_and_sampling_fewer_costs_less(z, order):
    every, half, few = (renyi.divergence(sampled(z, q), order) for q in (1, 0.5, 1e-9))
    exact = order * (2 / z) ** 2 / 2
    assert exact * (1 - 1e-12) <= every <= exact * (1 + 1e-6) + 1e-10
    assert 0 < few < half < every


@pytest.mark.parametrize("answers", [2, 5])
def test_randomized_response_is_bounded_by_the_binary_one(answers):
    chances = special.softmax([0.7, *[0] * (answers - 1)])
    exact = math.log(np.sum(chances**6 * np.roll(chances, 1) ** -5.0)) / 5
    found = renyi.divergence(PrivacyLoss(pure=(0.7,)), 6)
    assert exact <= found
    assert (found == pytest.approx(exact)) == (answers == 2)


def test_the_order_of_stored_budgets_stays_the_same():
    found = [
        renyi.best_order(*limit) for limit in [(8, 1e-8), (8, 1e-6), (0.01, 1e-15), (1e6, 0.1)]
    ]
    assert found == pytest.approx([5.55515, 4.36359, 5087.65, 1.00151], rel=1e-5)


@pytest.mark.slow
def test_a_long_log_has_room_for_eight_times_the_runs_and_that_is_near_the_truth():
    limits = [PrivacyFilter(8, 1e-8, share) for share in RENYI_SHARES]
    assert LONG_LOG.epsilon == pytest.approx(1, rel=1e-3)
    cost = limits[0].cost_of(LONG_LOG.loss)
    assert [most_copies(limit, cost) for limit in limits] == [15, 100, 123]
    assert limits[1].settled_by(LONG_LOG.loss, None) == limits[2]
    assert 7.4 < sampled(0.78686, 0.0007, 2800 * 123).epsilon(1e-8) < 8


@pytest.mark.parametrize("first", [PrivacyLoss(0.2), PrivacyLoss(pure=(0.2,)), sampled(9, 0.1, 99)])
def test_other_first_runs_keep_the_union(first):
    limit = PrivacyFilter(8, 1e-6)
    assert limit.settled_by(first, None) == limit.settled_by(first, 20) == limit


@pytest.mark.parametrize(("share", "most"), [(0.02, 9), (1, 499)])
def test_tunings_slack_comes_out_of_the_renyi_filters_own_share(share, most):
    limit = PrivacyFilter(8, 1e-6, share)
    tuning = limit.cost_of(Tuning(1e-3, 0, 5, 1.001e-6).loss)
    heavy = [Cost(5.0, (), 0, divergence=1.0)]  # Too much for the other filters.
    assert limit.spent(heavy + [tuning] * most) < 8 < limit.spent(heavy + [tuning] * (most + 1))


@pytest.mark.parametrize("share", RENYI_SHARES[1:])
def test_the_worst_choice_after_a_sampled_runs_result_stays_within_the_limit(share):
    """After one sampled step, whichever run that still fits does most harm at each of its results.

    That is a Gaussian run, or the worst of all mechanisms with the largest divergence that fits.
    """
    epsilon, delta, z, q = 3.0, 1e-3, 1.5, 0.1
    limit = PrivacyFilter(epsilon, delta, share)
    order = limit.order
    first = limit.cost_of(sampled(z, q))

    def largest(cost_of):
        return optimize.bisect(lambda x: limit.spent([first, cost_of(x)]) - epsilon, 1e-6, 3)

    mu = largest(lambda mu: limit.cost_of(PrivacyLoss(mu)))
    room = largest(lambda divergence: Cost(1e3, (), 0, divergence))
    x, width = np.linspace(-14, 14, 1401, retstep=True)
    losses = log_density(x, z, q, 1) - log_density(x, z, q, -1)
    chances = np.exp(log_density(x, z, q, 1)) * width
    # A mechanism with two results: the loss `jump` with some chance, or else a little below 0.
    jumps = np.linspace(0.01, 12, 1200)
    low, high = np.zeros_like(jumps), np.ones_like(jumps)
    for _ in range(60):
        p = (low + high) / 2
        rest = (1 - p) ** order * (1 - p * np.exp(-jumps)) ** (1 - order)
        fits = np.log(p * np.exp((order - 1) * jumps) + rest) / (order - 1) <= room
        low, high = np.where(fits, p, low), np.where(fits, high, p)
    by_jump = (low * -np.expm1(epsilon - losses[:, None] - jumps)).max(1)
    by_gaussian = gaussian_deltas(mu, epsilon - losses)
    worst = chances @ np.maximum(by_jump, by_gaussian)
    assert 0.6 * delta < worst <= delta
    # Beside others, the Rényi filter keeps to its share. Alone, it is the only way in.
    assert chances @ by_jump <= share * delta
    assert share < 1 or order * mu**2 / 2 == pytest.approx(room)
