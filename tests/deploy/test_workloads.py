"""The language model and the ad models on devices."""

from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest

import dpads
from dpads import federated as fed
from dpads.data.ads.reader import read_table
from dpads.data.synth import text as synthetic
from dpads.data.synth.any_log import CLICKS, generate
from dpads.data.text import SPECIAL, sentences_of
from dpads.deploy import Criteria, DeviceStore, plugin
from dpads.deploy.policy import Policy
from dpads.deploy.records import reader_of
from dpads.deploy.serving import FirstModel
from dpads.deploy.store import DeclinedError
from dpads.deploy.workloads.ads import Ads
from dpads.errors import InputError
from dpads.runs.parent import Parent
from tests.deploy.helpers import deployed
from tests.helpers import SCHEMA, make_frame

NOT_PRIVATE = dpads.Statement.not_private()
VOCABULARY = fed.Vocabulary((*SPECIAL, *synthetic.WORDS[:12]))
LOG = make_frame(90).assign(user=np.arange(90) % 6)


def keyboard():
    return dpads.LanguageModel(fed.NextWordLSTM(16, 4, 8), VOCABULARY, NOT_PRIVATE, {})


def ad_model():
    model = dpads.TwoTowerMLP(SCHEMA, 2, 8, (4,), (4,), frequent_ids={"site": [5, 7]})
    model.build_for()
    return dpads.Run(model, SCHEMA, NOT_PRIVATE, {})


def typed(device):
    return [{"text": each} for each in synthetic.generate(15, device)[: 3 * device]]


def as_sentences(records):
    return VOCABULARY.encode([s for record in records for s in sentences_of(record["text"])])


def as_rows(records):
    table = read_table(pd.DataFrame([record["row"] for record in records]), SCHEMA)
    return table.public, table.sensitive, table.labels


CASES = {
    "gboard": (keyboard, lambda: list(map(typed, range(6))), as_sentences, fed.NextWordTask),
    "ads": (
        ad_model,
        lambda: reader_of("ads", LOG, {"schema": SCHEMA}).of_users(6),
        as_rows,
        fed.AdsTask,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_without_noise_the_result_is_the_simulators(tmp_path, name):
    release, records, examples, make_task = CASES[name]
    parent = Parent.open(released := release(), "public")
    first, simulated = FirstModel(parent, None), FirstModel(parent, None).released.model
    settings = {"rounds": 2, "clients_per_round": 6, "clip_norm": 0.05}
    with deployed(tmp_path, first=first, records=records(), **settings) as it:
        own = [device.store.select(name, Criteria(part="train")) for device in it.devices]
        devices = fed.Population(examples([r for each in own for r in each]), list(map(len, own)))
        plan = fed.RoundPlan.create(6, mechanism="none", **settings)
        server, work = fed.server_optimizer("sgd", 2.0, 0.5), fed.LocalWork(1, 32, 32)
        options = {"client": fed.LocalSGD(0.1), "server": server, "work": work}
        fed.simulate(fed.Rounds(make_task(simulated), devices, plan, **options), verbose=False)
        for _ in range(4):
            it.run_round()
        expected = plugin.flat_weights(simulated)
        assert np.abs(expected - it.campaign.baseline).max() > 0.01
        np.testing.assert_allclose(it.server.state.arrays[0], expected, atol=5e-6)
        found = it.campaign.metrics(it.server.state.history)["metrics"]
        assert set(found) == set(first.workload.outcome_names)
        assert all(0 <= value <= 1 for value in found.values())
        first.write_release(tmp_path, expected, NOT_PRIVATE, {})
    assert type(dpads.load(tmp_path / "release")) is type(released)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gboard", {"units": 10**6}),
        ("gboard", {"units": 2048}),  # Within its limit, but far more weights than were sent.
        ("ads", {"kind": "keras"}),
        ("ads", {"config": {"buckets": 1 << 24, "embedding_dim": 128}}),
        ("ads", {"config": {"activation": "eval"}}),
    ],
)
def test_a_device_declines_a_model_that_it_cannot_bound(tmp_path, name, change):
    first = FirstModel(Parent.open(released := CASES[name][0](), "public"), None)
    assert released.task == name
    with deployed(tmp_path, first=first, records=CASES[name][1]()) as it:
        it.run_round()
        task, weights = it.devices[0].fetch()
        settings = {**task.settings, "model": task.settings["model"] | change}
        with pytest.raises(DeclinedError):
            plugin.prepare(replace(task, settings=settings), weights, Policy())
        only_apps = Policy(float("inf"), min_cohort=1, workloads=("apps",))
        with pytest.raises(DeclinedError, match=f"the workload {name} is not allowed"):
            only_apps.require_allowed(task, it.devices[0].store)


def test_a_store_takes_one_users_rows_once_and_refuses_malformed_ones(cli, tmp_path):
    store, own = DeviceStore(tmp_path / "store.sqlite"), LOG[LOG.user == 1]
    assert [store.add_data("ads", own, schema=SCHEMA) for _ in range(2)] == [15, 0]
    table = read_table(own, SCHEMA)
    for stored, read in zip(as_rows(store.select("ads")), table.fields.values(), strict=False):
        np.testing.assert_array_equal(stored, read)
    with pytest.raises(InputError, match="of 6 users"):
        store.add_data("ads", LOG, schema=SCHEMA)
    with pytest.raises(InputError, match="Record 2 is not one of gboard"):
        store.add("gboard", [{"text": "fine"}, {"text": 3}])
    (posts := tmp_path / "posts.csv").write_text("body\nHello there.\n...\n")
    options = ["--add", posts, "--task", "gboard", "--text-column", "body", "--json"]
    assert cli("device", tmp_path, *options)["records_by_task"] == {"ads": 15, "gboard": 1}


@pytest.mark.long
@pytest.mark.parametrize("task", ["gboard", "ads"])
def test_a_fleet_with_dropouts_learns_and_leaves_no_process(cli, tmp_path, monkeypatch, task):
    later = generate(CLICKS, 20_000, 2, True).to_pandas()
    make, first = Ads.synthetic_baseline, []

    def baseline():
        run = make()
        first.append(run.evaluate(later)["log_loss"])
        return run

    monkeypatch.setattr(Ads, "synthetic_baseline", staticmethod(baseline))
    before = psutil.Process().children()
    options = ["--devices=20", "--rounds=3", "--epsilon=3000", "--dropout=0.2", "--json"]
    result = cli("fleet", "--task", task, *options, "--out", tmp_path / "run")
    assert psutil.Process().children() == before
    assert result["reports"] == [16] * 5 and result["rounds_trained"] == 3
    if task == "ads":  # Twenty devices' own comparison is too noisy to tell so small a gain.
        assert dpads.load(tmp_path / "run").evaluate(later)["log_loss"] < first[0]
    else:
        assert result["comparison"]["accuracy"]["change"]["estimate"] > 0
    assert dpads.load(tmp_path / "run").task == task
    cli("verify", tmp_path / "run")
