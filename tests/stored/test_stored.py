"""Every release's stored files open and answer as they did, and its interface is still there."""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from dpads import InputError
from tests.stored.interface import commands_of, parameters_of, public_object
from tests.stored.questions import question_for

HERE = Path(__file__).parent
ANSWERS = sorted(HERE.glob("*/*.answers.json"))
INTERFACES = sorted(HERE.glob("*/interface.json"))
# These were stopped before a linear fit or a blend, whose sums and noise have changed since.
WITH_NEW_NOISE = ("interrupted-default", "interrupted-default-towers")
# New runs have other defaults, and so other keys.
WITH_NEW_KEYS = ("seeded-hybrid", "seeded-users")
# Its own release refuses to resume it under another TensorFlow too.
ON_ITS_OWN_TENSORFLOW = ("6f25934", "interrupted-personalized")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
ON_TFF = [f"dpads.federated.{name}" for name in ("PrivateMean", "learning_process", "tff_runtime")]
# The members of classes that a page of the manual or an example script shows. No other is promised.
SHOWN = {
    "dpads.Budget": "charge create remaining spent",
    "dpads.Evaluation": "noise_intervals privacy released reliability slices",
    "dpads.Schema": "attribution display_ads load widths",
    "dpads.Statement": "headline not_covered not_private phases summary",
    "dpads.ReleasedModel": "history metrics save",
    "dpads.Run": "evaluate export predict save",
    "dpads.AppModel": "evaluate export predict save",
    "dpads.ImageModel": "evaluate export save",
    "dpads.LanguageModel": "complete evaluate export rescore save suggest",
    **{
        f"dpads.{name}": "fit"
        for name in ("HybridPlus", "Hybrid", "DPSGD", "LabelDP", "NonPrivate")
    },
    "dpads.federated.AdsTask": "batch_loss read",
    "dpads.federated.AppSelector": "train_only_the_top",
    "dpads.federated.Decider": "evaluate set_disambiguation_rate",
    "dpads.federated.FederatedTrainer": "fit prepare release",
    "dpads.federated.PersonalTrainer": "fit",
    "dpads.federated.Personalized": "kept_size own_weights train",
    "dpads.federated.Population": "digest from_client_data split",
    "dpads.federated.PrivateMean": "cohorts statement",
    "dpads.federated.Requests": "choice",
    "dpads.federated.RoundPlan": "create",
    "dpads.federated.Rounds": "cohorts remember statement",
    "dpads.federated.Task": "batch_loss",
    "dpads.deploy.Assistant": "record suggest",
    "dpads.deploy.DeviceStore": "add_data select",
}


def assert_holds(found, recorded, place=""):
    """`found` may have gained keys. A total under "at most" may have become tighter."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert key in found, f"{place}/{key} is gone"
            assert_holds(found[key], value, f"{place}/{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for index, (new, old) in enumerate(zip(found, recorded, strict=True)):
            assert_holds(new, old, f"{place}/{index}")
    elif "/at most/" in place:
        assert recorded / 2 < found <= recorded * 1.001, place
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=1e-3, abs=1e-5), place
    else:
        assert found == recorded, place


def case(answers):
    """The quick tests open the last release's files, and leave out whatever trains or exports."""
    is_long = re.search("interrupted|seeded|sweep|campaign|tflite|saved-model", answers.name)
    marks = [pytest.mark.slow] if is_long or answers.parent.name == "06e364e" else []
    return pytest.param(answers, id=f"{answers.parent.name}/{answers.name}", marks=marks)


@pytest.mark.parametrize("answers", list(map(case, ANSWERS)))
def test_a_stored_instance_answers_as_recorded(answers, tmp_path, monkeypatch):
    name = answers.name.removesuffix(".answers.json")
    monkeypatch.chdir(shutil.copytree(answers.parent, tmp_path / "copy"))
    if sys.version_info >= (3, 12) and (answers.parent.name, name) == ON_ITS_OWN_TENSORFLOW:
        with pytest.raises(AssertionError, match="under another TensorFlow"):
            question_for(name)(name)
        return
    found = json.loads(json.dumps(question_for(name)(name)))
    recorded = json.loads(answers.read_text())
    if name in WITH_NEW_NOISE + WITH_NEW_KEYS:
        new, old = ([row["probability"] for row in x.pop("predictions")] for x in (found, recorded))
        assert 0 < np.abs(np.subtract(new, old)).mean() < 0.1
    if name in WITH_NEW_KEYS:
        assert found.pop("key") != recorded.pop("key")
    if name == "budgeted-sweep":  # It trained linear models, and called them by the default's name.
        recorded["runs"] = [{**run, "model": "linear"} for run in recorded["runs"]]
    assert_holds(found, recorded)


def assert_accepts(found, recorded, name):
    """Every call that fitted the recorded parameters fits these."""
    if recorded is None:
        return
    assert found is not None, f"{name} can no longer be called"
    old, new = ({each["name"]: each for each in listed} for listed in (recorded, found))
    by_place = [[n for n in side if side[n]["kind"] in POSITIONAL] for side in (old, new)]
    assert by_place[1][: len(by_place[0])] == by_place[0], name
    for key, each in old.items():
        if each["kind"].startswith("VAR_"):
            assert each["kind"] in [other["kind"] for other in found], f"{name}: {key}"
        else:
            assert key in new, f"{name}: {key} is gone"
    for key, each in new.items():
        assert not each["required"] or old.get(key, {}).get("required"), f"{name} needs {key}"


@pytest.mark.parametrize("path", INTERFACES, ids=lambda path: path.parent.name)
def test_the_python_interface_still_takes_the_manuals_calls(path):
    recorded = json.loads(path.read_text())
    if sys.version_info >= (3, 12):
        for name in ON_TFF:
            with pytest.raises(InputError, match=r"needs Python 3\.11"):
                public_object(name)
            del recorded["parameters"][name]
            recorded["members"].pop(name, None)
    for package, names in recorded["names"].items():
        assert set(names) <= set(public_object(f"{package}.__all__"))
    for name, parameters in recorded["parameters"].items():
        assert_accepts(parameters_of(public_object(name)), parameters, name)
    for name, members in recorded["members"].items():
        for member in members.keys() & SHOWN.get(name, "").split():
            found = getattr(public_object(name), member)
            assert_accepts(parameters_of(found), members[member], f"{name}.{member}")


@pytest.mark.parametrize("path", INTERFACES, ids=lambda path: path.parent.name)
def test_every_command_still_takes_its_flags(path):
    commands = commands_of()
    for command, flags in json.loads(path.read_text())["commands"].items():
        found = commands[command]
        for flag, old in flags.items():
            new = found[flag]
            assert (new["switch"], new["several"]) == (old["switch"], old["several"]), flag
            assert set(old["choices"]) <= set(new["choices"]), flag
        needed = {flag for flag, new in found.items() if new["required"]}
        assert needed <= {flag for flag, old in flags.items() if old["required"]}, command
