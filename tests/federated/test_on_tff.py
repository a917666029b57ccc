import math
import os
import subprocess
import sys
import tempfile
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf

if sys.version_info >= (3, 12):
    pytest.skip("TensorFlow Federated needs Python 3.11", allow_module_level=True)

import portpicker
import tensorflow_federated as tff

from dpads import InputError, federated as fed
from dpads.compat.keras import keras
from dpads.federated.runtimes import worker
from tests.federated.helpers import SIZES, X, Y, make_model, make_rounds
from tests.helpers import assert_noise, flat

SGD = tff.learning.optimizers.build_sgdm
DEVICES = {
    f"d{index}": OrderedDict(x=X[end - size : end], y=Y[end - size : end])
    for index, (size, end) in enumerate(zip(SIZES, np.cumsum(SIZES), strict=True))
    if size
}
CLIENT_DATA = tff.simulation.datasets.TestClientData(DEVICES)
DATASETS = [
    CLIENT_DATA.create_tf_dataset_for_client(name).batch(16) for name in CLIENT_DATA.client_ids
]


def stock(units, client_rate, server, aggregator=None):
    weights = make_model(units).get_weights()

    def model_fn():
        layers = keras.layers
        model = keras.Sequential([layers.Dense(units, "tanh", input_shape=(3,)), layers.Dense(1)])
        return tff.learning.models.from_keras_model(
            model, keras.losses.MeanSquaredError(), DATASETS[0].element_spec
        )

    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn, SGD(client_rate), server, model_aggregator=aggregator
    )
    return process, tff.learning.models.ModelWeights(weights, [])


@pytest.mark.slow
def test_without_privacy_the_process_equals_tffs_own_fed_avg():
    theirs, start = stock(4, 0.1, SGD(1.0, 0.5))
    task = fed.Task(make_model(), keras.losses.MeanSquaredError())
    plan = fed.RoundPlan.create(11, 3, 11, mechanism="none")
    population = fed.Population.from_client_data(CLIENT_DATA)
    rounds = fed.Rounds(task, population, plan, client=fed.LocalSGD(0.1), server=SGD(1.0, 0.5))
    ours = fed.learning_process(rounds)
    assert isinstance(ours, tff.learning.templates.LearningProcess)
    with fed.tff_runtime():
        state, expected = (p.set_model_weights(p.initialize(), start) for p in (ours, theirs))
        for packs in rounds.cohorts():
            state, expected = ours.next(state, packs).state, theirs.next(expected, DATASETS).state
        found = flat(ours.get_model_weights(state).trainable)
        np.testing.assert_allclose(
            found, flat(theirs.get_model_weights(expected).trainable), atol=1e-6
        )
        keys = [ours.initialize()["mechanism"]["noise"][0].tolist() for _ in range(2)]
        assert keys[0] != keys[1]
        with pytest.raises(Exception, match="exceed its budget"):
            ours.next(state, packs)
    assert np.abs(found - flat(start.trainable)).max() > 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"mechanism": "tree", "adaptive_clip": fed.AdaptiveClip(3)},
        {"mechanism": "blt", "restarts": [2], "secure_sum_bits": 30},
        {"mechanism": "gaussian"},
    ],
    ids=lambda settings: settings["mechanism"],
)
def test_both_runtimes_give_the_same_weights(settings):
    weights = []
    for runtime in ("local", "tff"):
        model = make_model()
        model.layers[1].trainable = False
        plan = fed.RoundPlan.create(12, 6, 2, noise_multiplier=0.3, **settings)
        rounds = make_rounds(
            plan, model, work=fed.LocalWork(2, 3), server=fed.server_optimizer("adamw", 0.01)
        )
        fed.simulate(rounds, runtime=runtime, verbose=False)
        weights.append(flat(model.get_weights()))
    np.testing.assert_allclose(*weights, atol=1e-5)


@pytest.mark.slow
def test_two_workers_give_the_weights_and_device_states_of_one_process():
    def train(**options):
        plan = fed.RoundPlan.create(12, 4, 4, mechanism="gaussian", noise_multiplier=0.3)
        rounds = make_rounds(plan, client=fed.PPSGD(0.1))
        history = fed.simulate(rounds, verbose=False, **options).rounds
        ends = flat([*rounds.task.model.get_weights(), rounds.states.read(np.arange(12))])
        return ends, history[-1].get("workers")

    def count():
        return {"workers": len(workers(psutil.Process()))}

    expected, _ = train()
    found, running = train(runtime="tff", workers=2, evaluate=count, evaluate_every=4)
    assert running == 2
    np.testing.assert_allclose(found, expected, atol=1e-5)
    port = portpicker.pick_unused_port()
    with worker.open_worker(port), worker.private_worker() as (path, _):
        found, _ = train(runtime="tff", workers=[f"localhost:{port}", f"unix:{path}"])
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("mechanism", ["tree", "blt"])
@pytest.mark.slow
def test_the_mechanisms_work_inside_stock_fed_avg(mechanism):
    plan = fed.RoundPlan.create(
        11, 7, 2, mechanism=mechanism, noise_multiplier=50, clip_norm=0.001, restarts=[3]
    )
    aggregator = fed.PrivateMean(plan, seed=0)
    process, start = stock(2000, 0.1, SGD(1.0), aggregator)
    with fed.tff_runtime():
        state = process.set_model_weights(process.initialize(), start)
        for cohort in aggregator.cohorts():
            state, metrics = process.next(state, [DATASETS[device] for device in cohort])
        moved = flat(process.get_model_weights(state).trainable) - flat(start.trainable)
    assert metrics["aggregator"]["clipped_share"] == 1
    variances = plan.strategy.prefix_variances(4)
    assert_noise(moved, 50 * 0.001 / 2 * math.sqrt(variances[2] + variances[3]))
    assert aggregator.statement().epsilon == plan.event.epsilon


def test_the_local_runtime_opens_no_port_and_starts_no_process():
    me = psutil.Process()

    def opened():
        return {
            "ports": [c for c in me.net_connections() if c.status == "LISTEN"],
            "children": me.children(),
        }

    before = opened()
    rounds = make_rounds(fed.RoundPlan.create(12, 1, 2, mechanism="none"))
    (during,) = fed.simulate(rounds, evaluate=opened, evaluate_every=1).rounds
    assert (during["ports"], during["children"]) == (before["ports"], before["children"])


def workers(parent):
    return [child for child in parent.children() if child.name() == "worker_binary"]


def listening_ports(process):
    """In the network namespace of `process`, by the kernel's own tables."""
    tables = Path(f"/proc/{process.pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}


def open_files(process):
    found = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(str(link.readlink()))
    return found


def has_ended(process):
    for _ in range(200):
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
                continue
        return True
    process.kill()
    return False


@pytest.mark.parametrize("ending", [ValueError, KeyboardInterrupt])
def test_a_worker_is_for_this_user_alone_and_leaves_nothing(ending, tmp_path, monkeypatch):
    temporary = tmp_path / ("too long for a socket " * 6)
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    me = psutil.Process()
    with pytest.raises(ending), fed.tff_runtime():
        assert tff.tensorflow.computation(lambda: tf.constant(7))() == 7
        (own,) = workers(me)
        started = [own, *own.children()]
        assert open_files(own) & listening_ports(own)
        assert not any(open_files(each) & listening_ports(me) for each in started)
        (folder,) = temporary.glob("dpads-worker-*")
        assert folder.stat().st_mode & 0o777 == 0o700
        raise ending
    assert all(map(has_ended, started))
    assert not folder.exists()


def test_without_namespaces_a_worker_needs_permission(cli, tmp_path, monkeypatch, caplog):
    # The kernel gives no namespace to a process whose own has no user ids.
    monkeypatch.setattr(worker, "_ISOLATE", ["unshare", "--user", *worker._ISOLATE])
    with pytest.raises(InputError, match=r"not permitted.*allow_open_port"), fed.tff_runtime():
        pytest.fail("It started.")
    (unread := tmp_path / "records.jsonl").write_text("not JSON")
    training = ["federated", "apps", unread, "--runtime=tff", "--out", tmp_path / "run"]
    assert "--allow-open-port" in cli(*training, code=2).stderr
    assert "records.jsonl" in cli(*training, "--allow-open-port", code=2).stderr
    assert "pass --port" in cli("federated", "worker", code=2).stderr
    rounds = make_rounds(fed.RoundPlan.create(12, 1, 2, mechanism="none"))
    assert fed.simulate(rounds, runtime="tff", allow_open_port=True, verbose=False).rounds
    assert "every interface" in caplog.text


def test_a_run_whose_worker_dies_says_so_and_resumes_to_the_same_weights(tmp_path):
    plan = fed.RoundPlan.create(12, 5, 4, noise_multiplier=0.3)
    broken, resumed, unbroken = (make_rounds(plan) for _ in range(3))

    def kill():
        (own,) = workers(psutil.Process())
        own.kill()
        return {}

    options = {"runtime": "tff", "verbose": False, "checkpoint_seconds": 0}
    with pytest.raises(InputError, match="worker ended"), fed.open_run(tmp_path / "run") as run:
        fed.simulate(broken, run=run, evaluate=kill, evaluate_every=3, **options)
    with fed.open_run(tmp_path / "run", resume=True) as run:
        assert len(run.load().history) == 2
        fed.simulate(resumed, run=run, verbose=False)
    fed.simulate(unbroken, verbose=False)
    found, expected = (flat(rounds.task.model.get_weights()) for rounds in (resumed, unbroken))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_nothing_outlives_a_killed_parent_or_holds_its_pipe(tmp_path):
    command = [sys.executable, "-m", "dpads", "federated", "worker"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}, **pipes) as parent:
        try:
            with fed.tff_runtime(workers=[parent.stdout.readline().strip()]):
                started = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
        parent.communicate(timeout=20)
    assert len(started) == 2
    assert all(map(has_ended, started))
    assert not list(tmp_path.glob("dpads-worker-*"))


@pytest.mark.parametrize(("name", "momentum"), [("sgd", 0.0), ("sgd", 0.9), ("adamw", 0.8)])
def test_the_server_optimizers_are_tffs(name, momentum):
    ours, optimizers = fed.server_optimizer(name, 0.1, momentum), tff.learning.optimizers
    theirs = (optimizers.build_sgdm if name == "sgd" else optimizers.build_adamw)(0.1, momentum)
    assert isinstance(ours, optimizers.Optimizer)
    ends = []
    for optimizer in (ours, theirs):
        weights = [tf.ones(3), tf.zeros((2, 2))]
        state = optimizer.initialize([tf.TensorSpec(weight.shape) for weight in weights])
        for step in range(4):
            state, weights = optimizer.next(state, weights, [w * w - step for w in weights])
        ends.append((flat(tf.nest.flatten([state, weights])), optimizer.get_hparams(state)))
    np.testing.assert_allclose(ends[0][0], ends[1][0], rtol=1e-4)
    assert ends[0][1] == ends[1][1]
