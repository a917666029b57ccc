import numpy as np
import pytest
from scipy import special

from dpads.audit.bounds import DELTA, epsilon_lower_bound, guess, mu_lower_bound, verdict
from dpads.audit.sums import Transcript
from dpads.privacy.accounting.events import SampledGaussian
from dpads.privacy.accounting.guarantee import Adjacency
from dpads.privacy.accounting.loss import gaussian_epsilon
from dpads.privacy.label_plans import LabelPlan
from dpads.privacy.randomness import GaussianBudget, Key
from scripts.plant_faults import FAULTS


@pytest.mark.parametrize(
    ("setting", "epsilon"),
    [
        ((100, 100, 75, 0), 0.7022),
        ((1000, 100, 75, 1e-4), 0.6730),
        ((100_000, 1510, 1439, 1e-5), 2.6759),
    ],
)
def test_the_bound_has_the_published_values(setting, epsilon):
    assert epsilon_lower_bound(*setting, 0.05) == pytest.approx(epsilon, abs=1e-3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("target", "least"),
    [
        ("rr", 3.5),
        ("dp-sgd --canaries 20000", 2.8),
        ("hybrid", 2),
        slow("hybrid-plus", 2.8),
        slow("towers --canaries 50000", 2.8),
        slow("users --canaries 2048", 1.5),
        slow("periods --canaries 2048", 1.5),
        slow("users --method dp-sgd --canaries 20000", 2.8),
        slow("values --canaries 2048", 1.5),
        slow("values --method rr", 3.5),
        slow("tuning --canaries 1024", 0.5),
        slow("evaluation --canaries 2048", 1.5),
        slow("vocabulary --canaries 2048", 1.2),
    ],
)
def test_correct_code_stands_and_the_audit_has_power(cli, target, least):
    result = cli("audit", *target.split(), "--epsilon=4", "--seed=0", "--json")
    assert least < result["epsilon_lower_bound"] < result["epsilon_claimed"] <= 4
    assert result["largest_provable_epsilon"] > 8


@pytest.mark.parametrize("target", ["dp-sgd --canaries 5000", slow("hybrid-plus --canaries 2048")])
def test_half_the_noise_is_refuted(cli, monkeypatch, target):
    normal, noisy = Key.normal, Key.noisy
    monkeypatch.setattr(Key, "normal", lambda *given, **named: normal(*given, **named) / 2)
    monkeypatch.setattr(Key, "noisy", lambda key, sums, stddev: noisy(key, sums, stddev / 2))
    assert "REFUTED" in cli("audit", *target.split(), "--seed=0", code=1).stdout


def test_the_gaussian_bound_passes_the_true_mu_no_more_often_than_the_level():
    counts = np.random.default_rng(0).binomial(5000, special.ndtr(0.7 / 2), 2000)
    bounds = np.array([mu_lower_bound(5000, right, 0.05) for right in counts])
    assert 0.02 < np.mean(bounds > 0.7) < 0.06


@pytest.mark.parametrize("epsilon", [0.25, 1, 4, 8, 20])
def test_the_best_guesses_cannot_refute_sampled_steps(epsilon):
    """The audit's steps are sampled, so their curve is not exactly Gaussian."""
    event = SampledGaussian.calibrated(epsilon, 1 / 4, 32, DELTA, Adjacency.REPLACE_ONE)
    best_chance = (1 + event.loss.deltas(np.zeros(1))[0]) / 2
    assert 0.85 * epsilon < gaussian_epsilon(2 * special.ndtri(best_chance), DELTA) <= epsilon


def test_the_auditor_finds_the_log_odds_of_adaptive_sums():
    coins, order = np.arange(5) % 2 == 0, [3, 0, 4, 1, 2]

    def mechanism(coins):
        budget = GaussianBudget(1.0, Key.new(0))
        shared = budget.release(np.array([coins.sum()], float), 1, 0.75)
        return shared, budget.release(coins[order] * np.tanh(shared), 1, 0.25)

    transcript = Transcript(mechanism, coins)
    shift, noisy = np.tanh(transcript.result[0]), transcript.result[1]
    assert transcript.scores()[order] == pytest.approx((noisy - shift / 2) * shift / 2**2)


def test_guessing_at_random_refutes_no_more_often_than_the_level():
    rng = np.random.default_rng(0)
    found = [guess(rng.random(200), rng.random(200) < 0.5, [20, 160], 0, 0, 0.2) for _ in range(60)]
    assert 0 < np.mean([finding.refuted for finding in found]) < 0.2


def test_a_claim_that_no_result_could_refute_is_called_so():
    coins = np.arange(200) % 2 == 0
    perfect = [guess(coins * 1.0, coins, [100], claim, 0, 0.001) for claim in (2, 4)]
    assert "REFUTED" in verdict(perfect[:1])
    assert "no result could have refuted a claim above 2.64" in verdict(perfect[1:])


def test_a_leak_is_refuted_with_a_plot_and_an_exit_code(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(LabelPlan, "randomize", lambda plan, key, labels: labels)
    result = cli(
        "audit", "rr", "--epsilon=1", "--canaries=500", "--plot", tmp_path / "a.png", code=1
    )
    assert "REFUTED" in result.stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_canary_devices_estimate_most_of_the_claim(cli):
    result = cli(
        "audit",
        "federated",
        "--mechanism=blt",
        "--epsilon=8",
        "--canaries=400",
        "--seed=0",
        "--json",
    )
    assert 4 < result["epsilon_estimate"] < 8.5


def test_secrets_are_exposed_without_noise_and_not_with_it(cli):
    private, bare = cli("audit", "exposure", "--epsilon=1,inf", "--seed=0", "--json")["audits"]
    assert private["mean_exposure"] == pytest.approx(1.44, abs=0.5)
    assert bare["mean_exposure"] > 8


@pytest.mark.parametrize("target", ["hybrid-plus", "users", "values", "tuning", "vocabulary"])
def test_an_audit_of_too_many_rows_is_refused_before_any_claim_is_tried(cli, target):
    said = cli("audit", target, "--epsilon=4,0.001", code=2).stderr
    assert "fewer --canaries" in said
    assert "at epsilon 4" not in said


def test_every_fault_can_still_be_planted():
    for fault in FAULTS:
        assert compile(fault.planted(), fault.file, "exec")
