"""Damaged input gives a result or an `InputError`, and nothing else. DPADS_FUZZ sets the effort."""

import gzip
import io
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import dpads
from dpads.audit.verify import verify
from dpads.data import text
from dpads.data.ads.reader import choose_schema, read_table, summarize
from dpads.data.apps.app_records import read_requests
from dpads.data.apps.device_records import read_device_records
from dpads.data.apps.usage_log import convert_usage
from dpads.data.images import read_images
from dpads.data.synth.ads import write_log
from dpads.deploy import plugin, web
from dpads.deploy.policy import Policy
from dpads.deploy.request import RoundRequest
from tests.deploy.helpers import RECORDS, deployed
from tests.helpers import SCHEMA, make_frame

EFFORT = settings(max_examples=int(os.environ.get("DPADS_FUZZ", 40)), phases=[Phase.generate])
PIECES = [
    b"\0",
    b"\t",
    b",",
    b'"',
    b"\n",
    b"\r",
    b"\xff",
    b"-",
    b"1e999",
    b"[",
    b"{",
    b"null",
    b"\\ud800",
    b"9" * 30,
]
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(PIECES) | st.binary(max_size=4)),
    min_size=1,
    max_size=4,
)
VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        0.5,
        3,
        10**12,
        10**400,
        1e308,
        float("nan"),
        "",
        "x",
        "os.system",
        "\ud800",
        [],
        [[]],
        ["x"],
        {},
        {"x": 1},
    ]
)


def damaged(content, edits):
    for where, length, piece in edits:
        at = int(where * len(content))
        content = content[:at] + piece + content[at + length :]
    return content


def places(node, path=()):
    items = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    return [path, *(place for key, child in items for place in places(child, (*path, key)))]


def with_one_value_changed(document, data):
    holder = node = [json.loads(json.dumps(document))]
    *parents, last = (0, *data.draw(st.sampled_from(places(holder[0]))))
    for key in parents:
        node = node[key]
    node[last] = data.draw(VALUES)
    return holder[0]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


FRAME, WORDS = make_frame(12), text.Vocabulary.from_public([["a", "b"]], 6)
IMAGES = {"images": np.zeros((2, 3, 3), np.uint8), "labels": [0, 1], "writer": [0, 1]}
LINES = "\n".join(json.dumps({**record, "user": "u"}) for record in RECORDS[:2]).encode()
READERS = {
    "csv": (FRAME.to_csv(index=False).encode(), lambda path: read_table(path, SCHEMA)),
    "gzip": (
        gzip.compress(FRAME.to_csv().encode(), mtime=0),
        lambda path: read_table(path, SCHEMA),
    ),
    "parquet": (written(FRAME.to_parquet), lambda path: read_table(path, SCHEMA)),
    "criteo": (None, lambda path: summarize(path, choose_schema(path, None))),
    "schema": (
        b'missing = ["-1"]\n[columns]\ny = "label"\nx = {kind = "numeric", scale = 2}',
        dpads.Schema.load,
    ),
    "text": (
        b'{"user": 1, "text": "a b."}\n{"user": "x", "text": "b"}',
        lambda path: text.read_user_text(path, WORDS),
    ),
    "usage": (
        b"user,time,app\nu,2024-01-01 10:00:00,a\nu,2024-01-02,b\n",
        lambda path: list(convert_usage(path)),
    ),
    "records": (LINES, read_requests),
    "images": (written(lambda file: np.savez(file, **IMAGES)), read_images),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_log("display-ads", (path := tmp_path_factory.mktemp("fuzz")) / "criteo.tsv", 4)
    return path


@pytest.mark.parametrize("name", READERS)
def test_undamaged_input_is_read(folder, name):
    """Or a reader that refused everything would pass the test below."""
    content, read = READERS[name]
    (folder / "file").write_bytes(content or (folder / "criteo.tsv").read_bytes())
    assert read(folder / "file")


@pytest.mark.parametrize("name", READERS)
@EFFORT
@given(edits=EDITS)
def test_readers(folder, name, edits):
    content, read = READERS[name]
    (folder / "file").write_bytes(damaged(content or (folder / "criteo.tsv").read_bytes(), edits))
    with suppress(dpads.InputError):
        read(folder / "file")


def test_undamaged_records_schemas_and_run_folders_are_read(folder, release):
    (folder / "file").write_text(json.dumps({**RECORDS[0], "user": "u"}))
    assert (
        len(read_requests(folder / "file").users) == len(read_device_records(folder / "file")) == 1
    )
    assert dpads.Schema.from_dict(SCHEMA.to_dict()) == SCHEMA
    assert not any(verify(release).values())
    assert dpads.load(release).predict(FRAME).shape == (12,)


@EFFORT
@given(data=st.data())
def test_json_records_and_schemas(folder, data):
    (folder / "file").write_text(
        json.dumps(with_one_value_changed({**RECORDS[0], "user": "u"}, data))
    )
    schema = with_one_value_changed(SCHEMA.to_dict(), data)
    for read, source in (
        (read_requests, folder / "file"),
        (read_device_records, folder / "file"),
        (dpads.Schema.from_dict, schema),
    ):
        with suppress(dpads.InputError):
            read(source)


@pytest.fixture(scope="module")
def release(folder):
    model = dpads.TwoTowerMLP(SCHEMA, 2, 4, [2], [2])
    dpads.HybridPlus(model, 1.0, split=0.5, epochs=0.2).fit(
        FRAME, out=folder / "run", verbose=False
    )
    return folder / "run" / "release"


@pytest.mark.parametrize(
    "name", ["release.json", "privacy.json", "schema.json", "model.json", "weights.npz"]
)
@EFFORT
@given(data=st.data())
def test_run_folders(folder, release, name, data):
    copy = shutil.copytree(release, folder / "copy", dirs_exist_ok=True)
    if name.endswith(".json"):
        (copy / name).write_text(
            json.dumps(with_one_value_changed(json.loads((copy / name).read_text()), data))
        )
    else:
        (copy / name).write_bytes(damaged((copy / name).read_bytes(), data.draw(EDITS)))
    with suppress(dpads.InputError):
        verify(copy)
    with suppress(dpads.InputError):
        str(dpads.load(copy).privacy)


@pytest.fixture(scope="module")
def deployment(folder):
    with deployed(folder / "fleet") as it:
        it.run_round()
        yield it


@EFFORT
@given(edits=EDITS, data=st.data())
def test_the_servers_and_the_aggregators_requests(deployment, edits, data):
    """Signed by parties that they know, so that the damage gets past the first check."""
    device, party = deployment.devices[1], deployment.directory.aggregators[0]
    task, weights = device.fetch()
    own = f"{deployment.directory.server.url}/v1/devices/{device.me.public}"
    asked = damaged(b"1700000000 " + task.digest.encode(), edits)
    changed = json.dumps(with_one_value_changed(json.loads(task.text), data)).encode()
    share = damaged(bytes(64 + 8 * task.size), edits)
    requests = [
        (f"{own}/task", device.me.sign("task", asked)),
        (
            f"{own}/shares/{task.digest}/0",
            device.me.sign(f"share {task.digest} {party.key}", share),
        ),
    ]
    for action, message in (
        ("open", changed),
        ("answer", share),
        (f"shares/{device.me.public}", share),
    ):
        path = f"{task.digest}/{action}"
        requests.append(
            (f"{party.url}/v1/{path}", deployment.me.sign(f"{path} {party.key}", message))
        )
    for url, message in requests:
        with suppress(web.RefusedError):  # A crash would be an UnreachableError.
            web.call(url, message)
    with suppress(dpads.InputError):
        plugin.prepare(RoundRequest.parse(changed), weights, Policy())
    assert len(deployment.server.state.history) == 1
