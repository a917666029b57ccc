"""Settings that follow from the population, and the parts of the language model that they train."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

import dpads
from dpads import federated as fed
from dpads.data.synth import text as synthetic
from dpads.data.text import SPECIAL, UNKNOWN
from dpads.errors import InputError
from dpads.federated import recipes
from dpads.federated.settings import DEFAULTS
from dpads.models.next_word_adapter import NextWordAdapter, copy_with_new_words
from dpads.privacy.accounting.loss import gaussian_epsilon, gaussian_mu
from dpads.runs.checkpoint import OpenRun
from tests.helpers import flat

WORDS = synthetic.WORDS[:20]
SETTINGS = fed.FederatedSettings(epsilon=8.0, delta=1e-4)


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "public.txt"
    path.write_text(" ".join(synthetic.generate(300, words=WORDS)))
    return path


def posts(users=100):
    texts = [f"New words. {s}" for s in synthetic.generate(users, 1, drifted=True, words=WORDS)]
    return pd.DataFrame({"user": range(users), "text": texts})


def small_task(**given):
    vocabulary = fed.Vocabulary((*SPECIAL, *WORDS))
    return fed.NextWordTask(fed.NextWordLSTM(len(vocabulary), 4, 8), vocabulary=vocabulary, **given)


@given(st.integers(1, 10**7), st.floats(0.01, 50), st.floats(0.05, 1))
def test_the_next_word_recipe_takes_no_device_twice(population, mu, availability):
    if reached := int(population * availability):
        recipe = recipes.next_word_recipe(reached, mu, "all")
        plan = replace(recipe, mechanism="none", availability=availability).plan(population)
        assert plan.participation.max_participation == 1


def test_fewer_devices_less_budget_or_a_larger_model_train_a_smaller_part():
    mu = gaussian_mu(8, 1e-4)
    cases = [(6700, mu, 8e5), (300, mu, 8e5), (6700, mu / 20, 8e5), (600, mu, 6e6), (50, mu, 8e5)]
    parts = [recipes.next_word_part(*case) for case in cases]
    assert parts == ["all", "adapter", "adapter", "adapter", "bias"]


def test_any_word_on_the_schedule_keeps_the_fixed_defaults():
    def prepared(**given):
        trainer = fed.FederatedTrainer(small_task(), replace(SETTINGS, **given))
        return trainer.prepare(posts(), verbose=False)

    chosen, fixed = prepared(clip_norm=0.3).plan, prepared(rounds=3).plan
    assert (chosen.rounds, chosen.clients_per_round, chosen.clip_norm) == (5, 20, 0.3)
    assert (chosen.strategy.name, chosen.event.epsilon) == ("blt", pytest.approx(8, rel=1e-3))
    assert (fixed.strategy.name, fixed.clients_per_round, fixed.clip_norm) == ("tree", 100, 0.5)


def test_few_app_devices_get_a_cohort_that_they_can_fill():
    assert recipes.app_recipe(788_000) == DEFAULTS["apps"]
    for population in (1, 980, 19_999):
        assert recipes.app_recipe(population).clients_per_round <= population


def test_new_words_share_the_unknown_tokens_probability_and_leave_the_others_in_order():
    old, new = fed.NextWordLSTM(8, 4, 8), fed.NextWordLSTM(10, 4, 8)
    copy_with_new_words(old, new, np.array([30.0, 10.0]))
    before, after = old(np.array([[2, 5, 1]])).numpy(), new(np.array([[2, 5, 9]])).numpy()
    np.testing.assert_allclose(after[..., :8], before, atol=1e-6)
    shares = np.exp(after[..., 8:] - before[..., [UNKNOWN]])
    np.testing.assert_allclose(shares, np.broadcast_to([0.75, 0.25], shares.shape), rtol=1e-5)


def test_a_merged_adapter_computes_what_it_did_before():
    rng, tokens = np.random.default_rng(0), np.array([[2, 5, 9, 8]])
    adapter = NextWordAdapter(lstm := fed.NextWordLSTM(10, 4, 8), rank=2, new_words=2)
    adapter.align()
    np.testing.assert_allclose(adapter(tokens), first := lstm(tokens), atol=1e-6)
    for weight in adapter.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    changed = adapter(tokens)
    assert np.abs(changed - first).max() > 0.1
    np.testing.assert_allclose(adapter.merge()(tokens), changed, atol=1e-5)
    np.testing.assert_allclose(adapter(tokens), changed, atol=1e-5)


def test_only_the_chosen_part_moves_and_the_release_is_a_plain_model(tmp_path):
    task = small_task(train="bias")
    before = task.model.get_weights()
    fed.FederatedTrainer(task, SETTINGS).fit(posts(), out=tmp_path / "run", verbose=False)
    run = dpads.load(tmp_path / "run")
    moved = [not np.array_equal(a, b) for a, b in zip(before, run.model.get_weights(), strict=True)]
    assert moved == [False] * (len(moved) - 1) + [True]
    assert run.settings["trained_parameters"] == len(run.vocabulary)
    assert run.privacy.epsilon == pytest.approx(8, rel=1e-3)


@pytest.mark.slow
def test_discovered_words_are_learned_at_the_joint_cost_and_once(cli, public, tmp_path):
    posts().to_parquet(data := tmp_path / "posts.parquet")
    found = fed.discover_words(data, public, epsilon=4, delta=1e-4, out=tmp_path / "words", seed=0)
    assert set(found.words) == {"new", "words"}
    command = ["federated", "gboard", data, "--vocabulary-from", tmp_path / "words", "--json"]
    command += ["--epsilon", 8, "--delta", 1e-4]
    first = cli(*command, "--public-text", public, "--train", "adapter", "--out", tmp_path / "a")
    mus = np.array([gaussian_mu(4, 1e-4), gaussian_mu(8, 1e-4), gaussian_mu(8, 1e-4)])
    total = gaussian_epsilon(np.linalg.norm(mus[:2]), 1e-4)
    assert first["privacy"]["epsilon"] == pytest.approx(total, rel=5e-3)
    assert first["metrics"]["unknown_share"] == 0
    assert dpads.load(tmp_path / "a").vocabulary.tokens[-2:] == found.words
    cli("verify", tmp_path / "a")

    second = cli(
        *command, "--init-from", tmp_path / "a", "--init-data=same", "--out", tmp_path / "b"
    )
    total = gaussian_epsilon(np.linalg.norm(mus), 1e-4)
    assert second["privacy"]["epsilon"] == pytest.approx(total, rel=5e-3)
    assert second["metrics"]["words"] == first["metrics"]["words"]  # The public ones.
    assert dpads.load(tmp_path / "b").settings["trained"] == "adapter"  # So few devices.


@pytest.mark.parametrize("has_recipe", [True, False], ids=["adapter", "before recipes"])
@pytest.mark.long
def test_a_resume_keeps_its_pretrained_weights_and_its_defaults(
    public, tmp_path, monkeypatch, has_recipe
):
    monkeypatch.setitem(DEFAULTS, "gboard", replace(DEFAULTS["gboard"], rounds=3))
    save = OpenRun.save

    def fit(name, **given):
        task = small_task(public_text=public, train="adapter" if has_recipe else None)
        trainer = fed.FederatedTrainer(task, SETTINGS, seed=1)
        return trainer.fit(posts(), holdout=0, out=tmp_path / name, checkpoint_seconds=0, **given)

    def save_and_stop(run, checkpoint):
        save(run, checkpoint)
        if len(checkpoint.history) == 2:
            raise InputError("Stopped.")

    with monkeypatch.context() as patch:
        patch.setattr(fed.FederatedTrainer, "_takes_recipes", has_recipe)
        patch.setattr(OpenRun, "save", save_and_stop)
        with pytest.raises(InputError, match="Stopped"):
            fit("run")
    with np.load(tmp_path / "run/private/checkpoint.npz") as stored:
        arrays = list(stored.values())
    resumed = fit("run", resume=True)  # Its model begins with other random weights.
    assert len(resumed.history) == (5 if has_recipe else 3)
    if has_recipe:
        table = resumed.model.token_tower.get_weights()
        assert any(np.array_equal(flat(table), array.ravel()) for array in arrays)
