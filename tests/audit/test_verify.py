import json
import shutil

import numpy as np
import pytest


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    cli("synth", "attribution", "--rows", 500, "--out", log := folder / "log.tsv")
    options = ["--epsilon=2", "--epochs=1", "--split=0.5", "--user-column=uid"]
    cli("train", log, *options, "--model=fm", "--out", folder / "parent")
    cli("train", log, *options, "--init-from", folder / "parent", "--out", folder / "run")
    return folder / "run"


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("tamper", "check", "message"),
    [
        (lambda p: (p / "labels.npy").touch(), "contents", "does not belong"),
        (lambda p: shutil.copytree(p, p / "release"), "contents", "release does not belong"),
        (lambda p: np.savez(p / "weights.npz", np.ones(3)), "hashes", "weights.npz is not"),
        (lambda p: np.savez(p / "weights.npz", key=np.ones(3)), "contents", "more than"),
        (
            lambda p: edit(p / "release.json", lambda r: r["settings"].update(seed=1)),
            "contents",
            "seed",
        ),
        (
            lambda p: edit(p / "privacy.json", lambda s: s.update(epsilon=2.0)),
            "statement",
            "come to",
        ),
        (
            lambda p: edit(
                p / "privacy.json", lambda s: s["phases"][-1].update(noise_multiplier=0.7)
            ),
            "statement",
            "states epsilon",
        ),
        (
            lambda p: edit(
                p / "privacy.json", lambda s: s["phases"][0].update(keep_probability=0.9)
            ),
            "statement",
            "keep_probability",
        ),
    ],
)
def test_verify_finds_what_was_changed(cli, run, tmp_path, tamper, check, message):
    assert cli("verify", run, "--json")["verified"]
    tamper(copy := shutil.copytree(run / "release", tmp_path / "copy"))
    assert message in " ".join(
        json.loads(cli("verify", copy, "--json", code=1).stdout)["problems"][check]
    )


@pytest.mark.parametrize("mechanism", ["tree", "blt-fitted", "gaussian"])
def test_verify_recomputes_every_federated_mechanism(mechanism):
    from dpads.audit.verify import event_of
    from dpads.privacy.round_plan import RoundPlan

    event = RoundPlan.create(1000, 30, 100, mechanism=mechanism, noise_multiplier=3.0).event
    assert event_of(json.loads(json.dumps(event.describe()))).epsilon == event.epsilon
