"""A small deployment on loopback, whose server the test steps by hand."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np

from dpads import federated as fed
from dpads.data.synth.apps import generate
from dpads.deploy import plugin, shares, web
from dpads.deploy.aggregator import MOST_BYTES, Aggregator
from dpads.deploy.campaign import Campaign, Settings
from dpads.deploy.directory import enroll
from dpads.deploy.fleet import devices_of
from dpads.deploy.identity import Identity
from dpads.deploy.policy import Policy
from dpads.deploy.server import Server

RECORDS = next(generate(200, seed=3)).to_pylist()
MODEL = {"units": 4, "heads": 2, "fine_tune": "top"}


def make_selector():
    model = fed.AppSelector(4, 2)
    model.train_only_the_top()
    rng = np.random.default_rng(0)
    plugin.assign(model, np.append(rng.normal(0, 0.2, model.count_params() - 2), [0.5, 0.5]))
    return model


def make_devices(folder, count=6, policy=None):
    """Device n has 3 n records, so the first has none."""
    directory = enroll(folder, count)
    devices = devices_of(
        folder, policy=policy or Policy(float("inf"), min_cohort=1, answer_seconds=0)
    )
    for number, device in enumerate(devices):
        device.store.add("apps", RECORDS[20 * number :][: 3 * number])
    return directory, devices


@contextmanager
def aggregating(folder, directory):
    with ExitStack() as stack:
        both = [Aggregator(folder / f"aggregator-{side}", directory) for side in (0, 1)]
        for each in both:
            stack.enter_context(web.serving(each.app(), web.LOOPBACK, each.party.port, MOST_BYTES))
        yield both


@contextmanager
def deployed(folder, policy=None, first=None, records=(), **settings):
    """By default for the selector. With a `FirstModel`, each device also gets its `records`."""
    directory, devices = make_devices(folder, policy=policy)
    settings = Settings(**{"epsilon": float("inf"), "rounds": 3, "min_cohort": 2, **settings})
    campaign = Campaign(settings, 6, "apps", MODEL, plugin.flat_weights(make_selector()))
    if first:
        model = first.task, first.described, first.baseline
        campaign = Campaign(settings, 6, *model, inputs=first.workload.inputs, first=first.weights)
        for device, own in zip(devices, records, strict=True):
            device.store.add(first.task, own)
    me, saved = Identity.load(folder / "server" / "key"), []
    server = Server(me, directory, campaign, campaign.begin(b"name", {}), saved.append, 600)
    most = shares.share_bytes(max(1000, campaign.baseline.size + 2))
    with (
        aggregating(folder, directory) as aggregators,
        web.serving(server.app(), web.LOOPBACK, directory.server.port, most),
    ):
        server.tick()

        def run_round(numbers=range(6)):
            for number in numbers:
                assert devices[number].step()
            server.tick(force=True)
            return server.state.history[-1]

        yield SimpleNamespace(**locals())
