import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import dpads


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The public text has the words; only the users' text has their order."""
    folder = tmp_path_factory.mktemp("text")
    rng, words = np.random.default_rng(0), ["thank", "you", "very", "much", "see", "later"]
    (folder / "public.txt").write_text(
        ". ".join(" ".join(rng.permutation(words)) for _ in range(200))
    )
    post = "Thank you very much. Secretword. See you later."
    lines = [json.dumps({"user": user, "text": post}) for user in range(80)]
    (folder / "posts.jsonl").write_text("\n".join(lines))
    return folder


def command(files, out, *more):
    return ["federated", "gboard", files / "posts.jsonl", "--public-text", files / "public.txt",
            "--out", out, "--clients-per-round", 4, "--seed", 31337, "--json", *more]  # fmt: skip


@pytest.fixture(scope="module")
def trained(cli, files):
    more = ["--rounds", 40, "--noise-multiplier", 7, "--imitate-cohort", 6500, "--eval-every", 20]
    return cli(*command(files, files / "run", *more, "--server-learning-rate", 0.3))


def test_a_run_learns_and_releases_nothing_private(cli, files, trained):
    assert trained["metrics"]["accuracy"] > 0.8 > 0.5 > trained["metrics"]["ngram_accuracy"]
    assert trained["privacy"]["epsilon"] > 1000 > trained["privacy"]["imitated"]["epsilon"]
    assert trained["clients_per_second"] > 0
    release = {path.name: path.read_bytes() for path in (files / "run/release").iterdir()}
    assert set(release) == {
        "release.json",
        "privacy.json",
        "PRIVACY.txt",
        "model.json",
        "weights.npz",
        "vocabulary.txt",
    }
    with np.load(files / "run/private/checkpoint.npz") as checkpoint:
        secret = json.loads(checkpoint["header"].tobytes())["secret"].encode()
    for private in (b"secretword", b"31337", secret):
        assert not any(private in content for content in release.values())
    assert "accuracy" in (files / "run/private/rounds.csv").read_text()
    found = cli("evaluate", files / "run", files / "posts.jsonl", "--json")
    assert found["metrics"]["accuracy"] == pytest.approx(trained["metrics"]["accuracy"])


def test_a_release_suggests_completes_and_rescores(cli, files, trained):
    run = files / "run" / "release"
    assert cli("text", "suggest", run, "Hi. See you", "--json")["suggestions"][0]["text"] == "later"
    assert [
        s["text"] for s in cli("text", "suggest", run, "", "--prefix", "M", "--json")["suggestions"]
    ] == ["much"]
    assert cli("text", "complete", run, "Thank").stdout == "you very much\n"
    ranked = cli("text", "rescore", run, "thank you", "qqq zzz", "much very", "very much", "--json")
    assert ranked["candidates"][0]["text"] == "very much"
    assert "task ads" in cli("predict", run, files / "posts.jsonl", code=2).stderr


def test_the_lite_model_steps_like_the_release(cli, files, trained):
    cli("export", files / "run", "--format", "tflite", "--out", files / "model.tflite")
    keyboard = dpads.load(files / "run")
    step = tf.lite.Interpreter(str(files / "model.tflite")).get_signature_runner()
    state = {"memory": np.zeros((1, 256), np.float32), "output": np.zeros((1, 64), np.float32)}
    tokens = keyboard.vocabulary.encode([["thank", "you"]])[:, :3]
    for token, expected in zip(tokens.T, keyboard.model(tokens)[0], strict=True):
        state = step(token=token, **state)
        np.testing.assert_allclose(state.pop("logits")[0], expected, atol=1e-4)


def test_the_export_suggests_completes_and_rescores_as_the_release_does(cli, files, trained):
    keyboard = dpads.load(files / "run")
    assert cli("text", "complete", files / "run", "", "--prefix", "s").stdout == "see you later\n"
    keyboard.export(files / "all.tflite", all_signatures=True)
    lite = tf.lite.Interpreter(str(files / "all.tflite")).get_signature_runner
    state = {"memory": np.zeros((1, 256), np.float32), "output": np.zeros((1, 64), np.float32)}
    start, tokens = {"token": np.int32([2]), **state}, np.array(keyboard.vocabulary.tokens)
    for typed in ("", "s", "mu", "q"):
        prefix = np.int32(list(typed.encode().ljust(32, b"\0")))
        found, expected = lite("suggest")(**start, prefix=prefix), keyboard.suggest("", 3, typed)
        given = found["tokens"] > 0
        assert list(tokens[found["tokens"][given]]) == [word for word, _ in expected]
        assert found["probabilities"][given] == pytest.approx([p for _, p in expected], abs=1e-4)
        words = lite("complete")(**start, prefix=prefix)["tokens"]
        assert " ".join(tokens[words[words > 0]]) == keyboard.complete("", prefix=typed)
    texts = ["thank you very", "see qqq", "much"]
    candidates = keyboard.vocabulary.encode([text.split() for text in texts])[:, 1:5]
    scores = lite("rescore")(**start, candidates=np.where(candidates == 3, 0, candidates))
    expected = dict(keyboard.rescore("", texts))
    assert scores["log_probabilities"] == pytest.approx([expected[t] for t in texts], abs=1e-3)


@pytest.mark.long
def test_a_run_from_an_earlier_one_says_so(cli, files, trained, tmp_path):
    """Privacy rule 9."""
    more = ["--rounds", 1, "--epsilon", 2, "--mechanism", "gaussian", "--init-from", files / "run"]
    privacy = cli(*command(files, tmp_path / "run", *more))["privacy"]
    assert "earlier run trained at epsilon" in privacy["not_covered"][-1]
    more[-1] = tmp_path / "run"
    child = cli(*command(files, tmp_path / "child", *more, "--init-data=same"))["privacy"]
    assert privacy["epsilon"] < child["epsilon"] < child["epsilon_sum"] == 2 * privacy["epsilon"]
    assert privacy["not_covered"][-1] in child["not_covered"]


@pytest.mark.long
@pytest.mark.needs_tff
def test_a_resume_on_tff_through_a_pipe_ends_as_the_unbroken_local_run(
    cli, files, tmp_path, monkeypatch
):
    more = [
        "--rounds",
        4,
        "--noise-multiplier",
        0.01,
        "--estimate-clip",
        2,
        "--checkpoint-every",
        0,
    ]
    whole = cli(*command(files, tmp_path / "whole", *more))
    monkeypatch.setattr(
        "rich.progress.Progress.advance",
        lambda bar, task, steps: 1 / (bar.tasks[0].description != "rounds"),
    )
    with pytest.raises(ZeroDivisionError):
        cli(*command(files, tmp_path / "run", *more))
    assert "--resume" in cli(*command(files, tmp_path / "run", *more), code=2).stderr
    changed = command(files, tmp_path / "run", *more, "--resume", "--pretrain-epochs", 2)
    assert "other public text" in cli(*changed, code=2).stderr
    arguments = map(str, command(files, tmp_path / "run", *more, "--resume", "--runtime", "tff"))
    done = subprocess.run(
        [sys.executable, "-m", "dpads", *arguments], capture_output=True, text=True, timeout=200
    )
    assert json.loads(done.stdout)["privacy"] == whole["privacy"]
    assert "opens port" not in done.stderr
    for one, other in zip(
        *(dpads.load(tmp_path / name).model.get_weights() for name in ("whole", "run")), strict=True
    ):
        np.testing.assert_allclose(one, other, atol=1e-4)
    assert (
        "has finished" in cli(*command(files, tmp_path / "run", *more, "--resume"), code=2).stderr
    )


@pytest.mark.long
@pytest.mark.needs_tff
def test_the_script_runs_on_tff(files):
    script = Path(__file__).parents[2] / "federated" / "gboard.py"
    arguments = [files / "posts.jsonl", files / "public.txt", "--rounds=2", "--clients-per-round=4"]
    done = subprocess.run(
        [sys.executable, script, *arguments], capture_output=True, text=True, timeout=200
    )
    assert "epsilon = 8," in done.stdout, done.stderr
    assert "round 2" in done.stdout


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "either --epsilon"),
        (["--epsilon", 1, "--min-separation", 100], "would fit"),
        (["--epsilon", 1, "--sampling", "poisson"], "cannot be accounted"),
        (["--epsilon", 1, "--resume"], "no run to resume"),
    ],
)
def test_bad_settings_leave_no_run(cli, files, tmp_path, more, message):
    assert message in cli(*command(files, tmp_path / "run", *more), code=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_without_tff_the_local_runtime_trains_and_tffs_says_what_it_needs(files, tmp_path):
    def run(*more):
        absent = "sys.modules['tensorflow_federated'] = sys.modules['tensorflow_privacy'] = None"
        arguments = command(files, tmp_path / "run", "--epsilon", 1, "--rounds", 2, *more)
        script = [sys.executable, "-c", f"import sys; {absent}; import dpads.__main__"]
        return subprocess.run([*script, *map(str, arguments)], capture_output=True, text=True)

    refused = run("--runtime", "tff")
    assert refused.returncode == 2
    is_311 = sys.version_info < (3, 12)
    assert ("--no-deps tensorflow-federated" if is_311 else "needs Python 3.11") in refused.stderr
    trained = run("--pretrain-epochs", 0)
    assert json.loads(trained.stdout)["privacy"]["phases"][0]["mechanism"] == "tree", trained.stderr


SPANISH = [
    "--rounds",
    2000,
    "--min-separation",
    313,
    "--max-participation",
    6,
    "--delta",
    1e-10,
    "--json",
]


def test_account_tree_and_blt_go_both_ways(cli):
    tree = cli("account", "tree", "--noise-multiplier", 7, "--restarts", "128,1152", *SPANISH)
    assert (tree["rho"], tree["epsilon"]) == pytest.approx((0.80612, 8.526), rel=1e-4)
    assert cli("account", "blt", "--epsilon", 4.564, *SPANISH)["noise_multiplier"] == pytest.approx(
        7.379, rel=1e-3
    )


def test_plan_reproduces_the_spanish_model_and_meets_a_target(cli):
    setting = ["plan", "--population", 6500 * 334, "--rounds", 2000, "--delta", 1e-10,
               "--simulation-noise", 7 / 65, "--simulation-cohort", 100, "--json"]  # fmt: skip
    fixed = cli(*setting, "--clients-per-round", 6500)
    assert fixed["tree"]["noise_multiplier"] == pytest.approx(7)
    assert (fixed["tree"]["min_separation"], fixed["tree"]["max_participation"]) == (333, 6)
    assert fixed["tree"]["timer_hours"] == pytest.approx(334 / 200 * 24)
    assert fixed["blt"]["epsilon"] == pytest.approx(5.07, abs=0.06)
    found = cli(*setting, "--epsilon", 9)
    assert all(part["meets_target"] and 8 < part["epsilon"] <= 9 for part in found.values())
    assert found["blt"]["report_goal"] < found["tree"]["report_goal"]
    assert not cli(*setting, "--epsilon", 0.5)["tree"]["meets_target"]
