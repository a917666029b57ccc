"""dpads on its two stacks: Python 3.11 with TensorFlow 2.14, and a newer Python with tf-keras."""

import graphlib
import json
import os
import subprocess
import sys
from pathlib import Path

import grimp
import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import dpads
from dpads import federated as fed
from dpads.commands import main
from dpads.compat.keras import keras
from tests.helpers import SCHEMA, make_frame

ROOT = Path(__file__).parents[1]
IS_CURRENT = sys.version_info >= (3, 12)
OTHER_PYTHON = ROOT / (".venv" if IS_CURRENT else ".venv-current") / "bin" / "python"
FRAME = make_frame(200)
IMAGES = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 1), np.uint8)

current_only = pytest.mark.skipif(not IS_CURRENT, reason="it is about Python 3.12 and later")


def python(*arguments, executable=sys.executable, cwd=ROOT):
    """Runs Python as a user would, with none of TensorFlow's variables set."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)


def functional_model():
    public, sensitive = (keras.Input((width,)) for width in SCHEMA.widths)
    hidden = tf.concat([dpads.Tower(SCHEMA.public, 2, 8)(public), sensitive[:, :1] * 0.5], 1)
    hidden = keras.layers.Dropout(0.1)(keras.layers.Dense(3, "tanh")(hidden))
    return keras.Model([public, sensitive], keras.layers.Dense(1, "sigmoid")(hidden))


def answer(release):
    if isinstance(release, dpads.ImageModel):
        return release.model(IMAGES).numpy().tolist()
    return release.predict(FRAME).tolist()


def write_releases(folder):
    """Trains and saves each kind of model, and returns their predictions."""
    folder.mkdir()
    models = {
        "mlp": dpads.TwoTowerMLP(SCHEMA, 2, 8, (32,), (32,)),  # So that some ReLU is alive.
        "fm": dpads.FactorizationMachine(SCHEMA, 2, 8),
        "functional": functional_model(),
    }
    releases = {
        name: dpads.DPSGD(model, 4.0, schema=SCHEMA, epochs=1).fit(FRAME, verbose=False)
        for name, model in models.items()
    }
    for name, release in releases.items():
        release.save(folder / name)
    numbers, data = np.arange(len(IMAGES)), folder / "images.npz"
    np.savez(data, images=IMAGES, labels=numbers % 2, writer=numbers // 10)
    settings = fed.FederatedSettings(noise_multiplier=1.0, rounds=1, clients_per_round=2)
    trainer = fed.FederatedTrainer(fed.ImageTask(), settings)
    releases["cnn"] = trainer.fit(data, out=folder / "cnn", verbose=False)
    return {name: answer(release) for name, release in releases.items()}


def read_releases(folder):
    """Verifies each release in `folder`, and returns their predictions."""
    runs = [path for path in folder.iterdir() if path.is_dir()]
    for run in runs:
        result = CliRunner().invoke(main, ["verify", str(run), "--json"])
        assert json.loads(result.stdout)["verified"], result.output
    return {run.name: answer(dpads.load(run)) for run in runs}


OTHER_SIDE = """
import json, pathlib, sys
import tensorflow as tf
from tests.test_stacks import read_releases, write_releases
folder = pathlib.Path(sys.argv[1])
read, written = read_releases(folder / "ours"), write_releases(folder / "theirs")
print(json.dumps([tf.__version__, read, written]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not OTHER_PYTHON.exists(), reason="run `make install install-current` first")
def test_a_release_of_either_stack_verifies_and_predicts_alike_on_the_other(tmp_path):
    ours = write_releases(tmp_path / "ours")
    done = python("-c", OTHER_SIDE, tmp_path, executable=OTHER_PYTHON)
    assert done.returncode == 0, done.stderr
    version, ours_there, theirs = json.loads(done.stdout)
    assert version != tf.__version__
    for written, read in ((ours, ours_there), (theirs, read_releases(tmp_path / "theirs"))):
        for name, expected in written.items():
            assert np.std(expected) > 1e-4, name
            np.testing.assert_allclose(read[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.skipif(not OTHER_PYTHON.exists(), reason="run `make install install-current` first")
def test_a_keras_3_release_says_where_it_opens(tmp_path):
    current, old = (sys.executable, OTHER_PYTHON)[:: 1 if IS_CURRENT else -1]
    done = python("-c", KERAS_3_RUNS, tmp_path, executable=current)
    assert done.returncode == 0, done.stderr
    assert "AutoGraph could not" not in done.stderr
    FRAME.to_csv(tmp_path / "log.csv")
    for name in ("plain", "with code"):
        done = python(
            "-m", "dpads", "predict", tmp_path / name, tmp_path / "log.csv", executable=old
        )
        assert done.returncode == 2
        assert "made with Keras 3, which dpads has on Python 3.12" in done.stderr
    assert python("-m", "dpads", "verify", tmp_path / "plain", executable=old).returncode == 0


KERAS_3_RUNS = """
import sys
import tensorflow as tf
import dpads
from tests.helpers import SCHEMA, make_frame

layers = tf.keras.layers
for name, first in {"plain": layers.Identity(), "with code": layers.Lambda(lambda x: x)}.items():
    model = tf.keras.Sequential([tf.keras.Input((1,), name="age"), first, layers.Dense(1)])
    assert type(model).__module__.startswith("keras.")
    dpads.DPSGD(model, 4.0, schema=SCHEMA, epochs=1).fit(make_frame(), out=f"{sys.argv[1]}/{name}")
"""


@current_only
def test_the_tff_script_says_that_it_needs_python_3_11():
    done = python("federated/gboard.py", "posts.jsonl", "public")
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert "needs Python 3.11" in done.stderr


@current_only
def test_the_tf_privacy_engine_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_privacy", None)
    for name in [name for name in sys.modules if name.startswith("tensorflow_privacy.")]:
        monkeypatch.delitem(sys.modules, name)
    method = dpads.DPSGD(dpads.FactorizationMachine(SCHEMA, 2, 8), 4.0, engine="tf-privacy")
    with pytest.raises(dpads.InputError, match="pip install --no-deps") as refusal:
        method.fit(FRAME, verbose=False)
    assert str(refusal.value).splitlines()[-1].strip() in (ROOT / "docs/install.md").read_text(
        "utf-8"
    )


@pytest.mark.parametrize(
    ("source", "cause"),
    [("None.name = 1", "AttributeError: 'NoneType'"), ("import absent_part", "absent_part")],
)
def test_a_tensorflow_that_cannot_be_imported_is_named_as_the_cause(tmp_path, source, cause):
    (tmp_path / "tensorflow.py").write_text(source)
    make_frame().to_csv(tmp_path / "log.csv")
    broken = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); "
    train = ["federated", "apps", tmp_path / "log.csv", "--out", tmp_path / "run"]
    done = python("-c", broken + "from dpads.commands import main; main()", *train)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "TensorFlow, which cannot be imported" in message
    assert cause in message
    done = python("-c", broken + "from dpads import TwoTowerMLP")
    assert done.stderr.endswith(message.removeprefix("Error") + "\n")


def test_tensorflow_writes_nothing_to_a_commands_stderr(cli, tmp_path):
    data, run = tmp_path / "clicks.tsv", tmp_path / "run"
    cli("synth", "display-ads", "--rows", 300, "--out", data)
    cli("train", data, "--model", "fm", "--method", "rr", "--epsilon", 4, "--out", run)
    done = python("-m", "dpads", "export", run, "--format", "tflite", "--out", tmp_path / "lite")
    assert (done.returncode, done.stderr) == (0, "")


def test_no_module_imports_itself_through_others():
    """Imports within functions, and those for types, count too."""
    graph = grimp.build_graph("dpads", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    imports["dpads.data.schema"].remove("dpads.data.ads.reader")  # For users' `Schema.encode`.
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200
