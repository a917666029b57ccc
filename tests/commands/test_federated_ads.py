import json

import pytest

from tests.helpers import SCHEMA, make_frame


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federated-ads")
    make_frame(8000).to_csv(folder / "log.csv", index=False)
    make_frame(2000, seed=1).to_csv(folder / "test.csv", index=False)
    lines = [f'{column.name} = "{column.kind}"' for column in SCHEMA.columns]
    (folder / "schema.toml").write_text("\n".join(["[columns]", *lines]))
    return folder


def command(files, log, out):
    return [
        "federated",
        "ads",
        log,
        "--schema",
        files / "schema.toml",
        "--out",
        out,
        "--epsilon",
        8,
    ]


@pytest.mark.parametrize("model", ["mlp", "fm"])
@pytest.mark.slow
def test_both_models_train_by_user_and_their_release_predicts(cli, files, tmp_path, model):
    run, test = tmp_path / "run", files / "test.csv"
    result = cli(*command(files, files / "log.csv", run), "--model", model, "--eval-data", test,
                 "--rounds", 30, "--clients-per-round", 200, "--seed", 0, "--json")  # fmt: skip
    assert result["metrics"]["auc"] > 0.7
    assert (result["privacy"]["unit"], result["privacy"]["phases"][0]["mechanism"]) == (
        "device",
        "tree",
    )
    assert cli("evaluate", run, test, "--json")["metrics"] == result["metrics"]
    assert len(cli("predict", run / "release", test).stdout.split()) == 2001
    assert "rows" not in json.loads((run / "release" / "release.json").read_text())["settings"]


def test_a_row_without_a_user_and_a_log_without_users_are_refused(cli, files, tmp_path):
    make_frame(40).assign(user=["u"] * 5 + [""] * 35).to_csv(tmp_path / "log.csv", index=False)
    assert (
        "line 7, column user"
        in cli(*command(files, tmp_path / "log.csv", tmp_path / "run"), code=2).stderr
    )
    cli("synth", "display-ads", "--rows", 50, "--out", tmp_path / "a.tsv")
    refusal = cli(
        "federated", "ads", tmp_path / "a.tsv", "--epsilon", 1, "--out", tmp_path / "run", code=2
    )
    assert "needs a user column" in refusal.stderr
