import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import dpads
from dpads import federated as fed
from dpads.data.images import rotated
from dpads.runs.provenance import seed_keras
from tests.helpers import SCHEMA, flat, make_frame


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A bright half says which of two labels it is, but half of the writers mean the opposite."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("images") / "a.npz"
    writers, side = np.arange(800) // 40, rng.integers(0, 2, 800)
    pixels = rng.integers(0, 50, (800, 16, 16)) + 200 * ((np.arange(16) < 8) == side[:, None, None])
    np.savez(path, images=pixels, labels=side ^ (writers % 2), writer=writers)
    return path


def run(cli, images, out, *more, code=0):
    return cli("federated", "personalized", images, "--out", out, "--classes", 2, "--rounds", 8,
               "--clients-per-round", 20, "--seed", 0, "--json", *more, code=code)  # fmt: skip


@pytest.mark.parametrize(
    ("algorithm", "personal"), [("feddpa", None), ("ppsgd", True), ("blur-lus", False)]
)
def test_a_run_scores_personal_models_and_releases_only_the_shared_one(
    cli, images, tmp_path, algorithm, personal
):
    result = run(cli, images, tmp_path / "run", "--algorithm", algorithm, "--epsilon", 8)
    assert 7.99 < result["privacy"]["epsilon"] <= 8
    assert personal in (None, result["metrics"]["accuracy"] > 0.9)
    assert cli("evaluate", tmp_path / "run", images, "--json")["metrics"]["accuracy"] < 0.6
    with np.load(tmp_path / "run/private/checkpoint.npz") as checkpoint:
        released = flat(dpads.load(tmp_path / "run").model.get_weights())
        assert any(np.array_equal(released, array) for array in checkpoint.values())


def test_local_training_releases_the_first_weights_at_epsilon_zero(cli, images, tmp_path):
    result = run(cli, images, tmp_path / "run", "--algorithm", "local")
    assert (result["privacy"]["epsilon"], result["metrics"]["accuracy"]) == (0, 1)
    released = flat(dpads.load(tmp_path / "run").model.get_weights())
    seed_keras(0)
    np.testing.assert_array_equal(released, flat(fed.make_cnn((16, 16, 1), 2).get_weights()))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--algorithm", "local"], "--epsilon does not apply"),
        (["--algorithm", "ppsgd", "--no-fisher"], "--fisher does not apply"),
        (["--devices", 5], "--dirichlet"),
        (["--adaptive-clip"], "fixed clip norm"),
    ],
)
def test_settings_that_do_not_fit_are_refused(cli, images, tmp_path, more, message):
    assert message in run(cli, images, tmp_path / "run", "--epsilon", 8, *more, code=2).stderr


def test_an_owners_images_turn_by_its_id_alone():
    images, owners = np.arange(40 * 4).reshape(40, 2, 2, 1), np.arange(40) // 2
    turned = rotated(images, owners, 4)
    turns = [
        next(k for k in range(4) if np.array_equal(np.rot90(old, k), new))
        for old, new in zip(images, turned, strict=True)
    ]
    assert turns[::2] == turns[1::2] and set(turns) == {0, 1, 2, 3}
    np.testing.assert_array_equal(rotated(images[10:], owners[10:], 4), turned[10:])


@pytest.mark.parametrize(
    ("algorithm", "is_personal"), [("ppsgd", True), ("feddpa", True), ("dp-fedavg", False)]
)
@pytest.mark.slow
def test_ad_models_learn_their_own_users(algorithm, is_personal):
    """Each user always gives the same answer, which no other column tells."""
    frame = make_frame(1200).assign(user=np.arange(1200) % 40, click=np.arange(1200) % 2)
    model = dpads.TwoTowerMLP(SCHEMA, 2, 2, tower_units=[4], common_units=[4])
    settings = fed.FederatedSettings(
        epsilon=4, rounds=6, clients_per_round=40, client_learning_rate=0.2
    )
    trainer = fed.PersonalTrainer(fed.AdsTask(model), settings, algorithm, seed=0)
    run = trainer.fit(frame, verbose=False)
    assert (run.metrics["devices_scored"], run.metrics["rows"]) == (40, 240)
    assert (run.metrics["auc"] > 0.8) == is_personal and 3.99 < run.privacy.epsilon <= 4
    if algorithm == "ppsgd":
        chosen = [model.trainable_weights[index] for index in trainer.rounds.client.output]
        assert list(map(id, chosen)) == list(map(id, model.head.weights))


def test_a_log_trains_by_the_command_and_refuses_the_options_of_images(cli, tmp_path):
    make_frame(400).to_csv(log := tmp_path / "log.csv", index=False)
    lines = [f'{c.name} = {{kind = "{c.kind}", role = "{c.role}"}}' for c in SCHEMA.columns]
    (schema := tmp_path / "schema.toml").write_text("\n".join(["[columns]", *lines]))
    command = ["federated", "personalized", log, "--schema", schema, "--out", tmp_path / "run"]
    command += ["--epsilon", 4, "--rounds", 1, "--clients-per-round", 10, "--algorithm=dp-fedavg"]
    assert "--rotations does not apply" in cli(*command, "--rotations", 2, code=2).stderr
    assert "is for images" in cli(*command, "--model", "small", code=2).stderr
    result = cli(*command, "--model", "fm", "--fine-tune-rate", 0.1, "--json")
    assert "auc_within_devices" in result["metrics"]
    assert len(dpads.load(tmp_path / "run").predict(log)) == 400


@pytest.mark.long
def test_the_script_makes_its_table_and_keeps_finished_runs(images, tmp_path, monkeypatch):
    main = runpy.run_path(str(Path(__file__).parents[2] / "federated" / "feddpa.py"))["main"]
    script = main.callback.__globals__
    methods = {name: script["METHODS"][name] for name in ("local only", "DP-FedAvg", "FedDPA")}
    grid = script["Grid"](("accuracy",), [0.3], [1.0], {"FedDPA": [0.4], "tuned": [0.1]})
    methods["tuned"] = methods["DP-FedAvg"]
    script.update(IMAGES=grid, METHODS=methods, FINE_TUNED="tuned")
    arguments = [
        str(images),
        f"--out={tmp_path}",
        "--rounds=2",
        "--clients-per-round=10",
        "--repeats=1",
        "--epsilon=8",
    ]
    table = CliRunner().invoke(main, arguments, catch_exceptions=False).stdout
    assert "| tuned | 0.3, 1, 0.1 |" in table
    assert "| FedDPA, Fisher only |" in table
    assert (tmp_path / "curves.png").exists()
    monkeypatch.delattr(fed.FederatedTrainer, "fit")
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).stdout == table
    assert "other data" in CliRunner().invoke(main, [*arguments, "--dirichlet=1"]).stderr
