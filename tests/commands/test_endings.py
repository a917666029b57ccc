"""A command that cannot finish leaves no output, exits non-zero, and names cause and remedy."""

import builtins
import errno
import io
import json
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import click
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dpads.commands import main
from dpads.errors import DivergedError
from dpads.files import new_output
from dpads.runs.checkpoint import Checkpoint, OpenRun, open_run

SMALL = "--model fm --method rr --epochs 1 --buckets 16 --embedding-dim 2"
ROUNDS = "--noise-multiplier 1 --rounds 1 --clients-per-round 4 --local-epochs 1"

# Each command that writes, with arguments. IN is the folder of inputs.
WRITERS = [
    ("synth", "display-ads --rows 50 --out OUT.tsv"),
    ("synth", "apps --rows 50 --out OUT.jsonl.gz"),
    ("inspect", "IN/usage.csv --draft OUT"),
    ("prepare", "IN/log.tsv --out OUT"),
    ("convert", "IN/usage.csv --out OUT.jsonl"),
    ("predict", "IN/ads IN/log.tsv --out OUT"),
    ("enroll", "OUT"),
    ("enroll", "OUT --devices 2"),
    ("export", "IN/ads --out OUT"),
    ("export", "IN/ads --format tflite --out OUT"),
    ("train", f"IN/log.tsv {SMALL} --epsilon 4 --out OUT"),
    ("demo", "--rows 1000 --out OUT"),
    ("sweep", f"IN/log.tsv {SMALL} --epsilon 4 --out OUT"),
    ("tune", "IN/log.tsv --model fm --buckets 16,32 --epsilon 4 --out OUT"),
    ("evaluate", "IN/ads IN/log.tsv --epsilon 1 --out OUT"),
    ("evaluate", "IN/ads IN/log.tsv --epsilon 1 --csv OUT"),
    ("report", "IN/ads --out OUT"),
    ("audit", "rr --canaries 200 --plot OUT.svg"),
    ("federated ads", f"IN/users.csv --schema IN/users.toml {ROUNDS} --out OUT"),
    ("federated apps", f"IN/apps.jsonl {ROUNDS} --out OUT"),
    ("federated gboard", f"IN/posts.jsonl --public-text IN/public.txt --pretrain-epochs 0 "
     f"{ROUNDS} --out OUT"),
    ("federated personalized", f"IN/images.npz --classes 2 {ROUNDS} --out OUT"),
    ("federated sweep", f"apps IN/apps.jsonl {ROUNDS} --out OUT"),
    ("serve", "IN/fleet/server --deployment IN/fleet --init-from IN/apps --init-data public "
     "--epsilon 600 --rounds 1 --out OUT"),
    ("fleet", "--devices 2 --init-from IN/apps --out OUT"),
    ("federated vocabulary", "IN/posts.jsonl --public-text IN/public.txt --epsilon 4 --out OUT"),
    ("calibrate", "IN/ads IN/log.tsv --epsilon 1 --out OUT"),
    ("personalize", "IN/ads IN/log.tsv --out OUT"),
    ("totals plan", "IN/log.tsv --epsilon 1 --out OUT"),
    ("totals assign", "IN/log.tsv --plan IN/plan.json --out OUT"),
    ("totals simulate", "IN/log.tsv --plan IN/plan.json --out OUT"),
    ("explain", "IN/linear --out OUT"),
    ("export", "IN/linear --format onnx --out OUT"),
]  # fmt: skip
# These write only in SQLite's transactions, which tests/deploy and tests/runs cover.
DATABASES = {"aggregate", "device", "budget init"}
READERS = {
    "account blt", "account runs", "account sgd", "account tree", "budget show", "federated worker",
    "plan", "text complete", "text rescore", "text suggest", "verify",
}  # fmt: skip
# These take seconds to reach their first write, so each meets only one of the faults.
COSTLY = {"export", "demo", "sweep", "audit", "serve", "fleet", "tune", "evaluate", "report"} | {
    name for name, _ in WRITERS if name.startswith(("federated", "calibrate", "explain"))
}


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def terminate():
    signal.raise_signal(signal.SIGTERM)


def swallow_ctrl_c():
    with suppress(KeyboardInterrupt):
        press_ctrl_c()


def disguise_ctrl_c():
    try:
        press_ctrl_c()
    except KeyboardInterrupt:
        raise ImportError("as from an extension module") from None


def fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def exhaust_memory():
    np.empty(1 << 60, np.uint8)


# The exit code, the cause and the remedy.
FAULTS = {
    press_ctrl_c: (1, "Interrupted by SIGINT", "repeat the command"),
    terminate: (143, "Interrupted by SIGTERM", "repeat the command"),
    swallow_ctrl_c: (1, "Interrupted by SIGINT", "repeat the command"),
    fill_disk: (2, "No space left on device", "Free some space"),
    disguise_ctrl_c: (1, "Interrupted by SIGINT", "repeat the command"),
    exhaust_memory: (2, "Out of memory", "smaller model"),
}
TABLE = [
    pytest.param(name, arguments, fault, id=f"{name}-{row}-{fault.__name__}")
    for row, (name, arguments) in enumerate(WRITERS)
    for column, fault in enumerate(FAULTS)
    if name not in COSTLY or column == row % len(FAULTS)
]


@pytest.fixture(autouse=True)
def unhandled_signals_fail():
    def unhandled(number, _):
        pytest.fail(f"The command did not handle signal {number}.")

    usual = {n: signal.signal(n, unhandled) for n in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in usual.items():
        assert signal.signal(number, handler) is unhandled


@pytest.fixture(scope="module")
def inputs(cli, tmp_path_factory):
    from dpads.federated import AppSelector
    from dpads.privacy.statements.statement import Statement
    from dpads.runs.folder import new_run_folder
    from dpads.runs.released.app_model import AppModel

    folder = tmp_path_factory.mktemp("inputs")
    cli("synth", "sponsored-search", "--rows", 200, "--out", folder / "log.tsv")
    cli("synth", "apps", "--rows", 60, "--out", folder / "apps.jsonl")
    cli("train", folder / "log.tsv", *SMALL.split(), "--epsilon", 4, "--out", folder / "ads")
    cli("train", folder / "log.tsv", "--epsilon", 4, "--out", folder / "linear")
    cli("totals", "plan", folder / "log.tsv", "--epsilon", 1, "--out", folder / "plan.json")
    cli("enroll", folder / "fleet", "--devices", 4)
    with new_run_folder(folder / "apps") as run:
        AppModel(AppSelector(), Statement.not_private(), {}).write_release(run)
    n = np.arange(120)
    usage = pd.DataFrame({"user": n % 20, "time": 1.7e9 + 60 * n, "app": [*"abc"] * 40})
    usage.to_csv(folder / "usage.csv", index=False)
    usage[["user", "app"]].assign(click=n % 2).to_csv(folder / "users.csv", index=False)
    (folder / "users.toml").write_text('[columns]\nuser="user"\napp="categorical"\nclick="label"')
    (folder / "public.txt").write_text("Thank you very much. See you later. " * 20)
    posts = (json.dumps({"user": user, "text": "See you later."}) for user in range(20))
    (folder / "posts.jsonl").write_text("\n".join(posts))
    pixels = np.random.default_rng(0).integers(0, 256, (120, 16, 16))
    np.savez(folder / "images.npz", images=pixels, labels=n % 2, writer=n // 10)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


@pytest.fixture
def words(inputs, out):
    def of(name, arguments=None):
        line = f"{name} {arguments or dict(WRITERS)[name]}"
        return [
            word.replace("OUT", str(out)) if "OUT" in word else word.replace("IN", str(inputs))
            for word in shlex.split(line)
        ]

    return of


@contextmanager
def on_write(folder, fault, named=""):
    """Calls `fault` when a file in `folder`, with `named` in its path, is first opened to write."""
    real, waiting = io.open, [fault]

    def hooked(file, mode="r", *more, **options):
        opened = real(file, mode, *more, **options)
        path = Path(f"/proc/self/fd/{opened.fileno()}").resolve()
        if waiting and "w" in mode and folder in path.parents and named in str(path):
            try:
                waiting.pop()()
            except BaseException:
                opened.close()
                raise
        return opened

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", hooked)
        patch.setattr(builtins, "open", hooked)
        yield
    assert not waiting


@contextmanager
def limited(kind, most):
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, usual)


def serve_in_process(folder, devices, options):
    """Stands for the fleet's processes, whose server has a checkpoint when it fails."""
    out = Path(dict(option.split("=", 1) for option in options)["--out"])
    with open_run(out) as run:
        (out / "private" / "checkpoint.npz").touch()
        run.save(Checkpoint({}, b"", [], []))


def commands(group=main, above=()):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, (*above, name))
        else:
            yield " ".join((*above, name)), command


def test_the_table_has_every_command_that_writes():
    found = dict(commands())
    assert set(found) == set(dict(WRITERS)) | DATABASES | READERS
    for name, command in found.items():
        flags = {flag for param in command.params for flag in param.opts}
        tried = {word for own, line in WRITERS if own == name for word in line.split()}
        assert flags & {"--out", "--output", "--draft", "--plot", "--report"} <= tried, name


@pytest.mark.parametrize(("name", "arguments", "fault"), TABLE)
def test_a_failed_command_leaves_nothing(cli, words, tmp_path, monkeypatch, name, arguments, fault):
    monkeypatch.setattr("dpads.deploy.fleet.run_fleet", serve_in_process)
    code, cause, remedy = FAULTS[fault]
    with on_write(tmp_path, fault):
        result = cli(*words(name, arguments), code=code)
    message = result.stderr[result.stderr.index("Error: ") :]
    assert cause in message and remedy in message and "--resume" not in message
    assert not result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        ("train", terminate, "figures.json"),
        ("federated apps", fill_disk, "privacy.json"),
    ],
)
def test_a_checkpoint_stays_and_the_message_says_so(cli, words, out, name, fault, named):
    code, cause, _ = FAULTS[fault]
    with on_write(out, fault, named):
        message = cli(*words(name), code=code).stderr
    assert cause in message and f"{out} holds a checkpoint" in message and "--resume" in message
    assert [path.name for path in out.iterdir()] == ["private"]
    assert not list(out.rglob(".*"))
    secret = OpenRun(out, {}).load().secret
    assert "Pass --resume" in cli(*words(name), code=2).stderr
    refused = cli(*words(name), "--resume", "--seed=1", code=2).stderr
    assert "with other seed" in refused and "another --out" in refused
    assert "To go on" not in refused
    cli(*words(name), "--resume")
    assert OpenRun(out, {}).load().secret == secret and (out / "release").is_dir()


def test_a_diverged_run_keeps_its_checkpoint_and_is_not_told_to_resume(out):
    with pytest.raises(DivergedError) as caught, open_run(out) as run:
        run.save(Checkpoint({}, b"key", [], []))
        raise DivergedError("the weights are not finite")
    assert run.load().secret == b"key"
    assert "another --out" in caught.value.__notes__[0]


def test_a_sweep_keeps_its_finished_runs(cli, words, out):
    with on_write(out, fill_disk, "report.html"):
        message = cli(*words("sweep"), code=2).stderr
    assert f"{out / 'report.html'}: No space" in message and "keeps its finished runs" in message
    assert {path.name for path in out.iterdir()} == {"lock", "private", "sweep.json", "results.csv"}
    assert "Run 1" not in cli(*words("sweep")).stderr
    assert (out / "report.html").is_file()


@pytest.mark.parametrize("fault", FAULTS)
def test_earlier_predictions_outlast_a_failure(cli, words, out, fault):
    out.parent.mkdir()
    out.write_text("probability\n0.5\n")
    with on_write(out.parent, fault):
        cli(*words("predict"), code=FAULTS[fault][0])
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "probability\n0.5\n"


def test_a_file_that_appears_meanwhile_is_not_replaced(cli, words, out):
    with on_write(out.parent, lambda: out.write_text("mine")):
        assert "already exists" in cli(*words("inspect"), code=2).stderr
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "mine"


@pytest.mark.parametrize("name", ["prepare", "predict", "inspect"])
def test_a_second_writer_is_refused_and_spares_the_first(cli, words, out, name):
    with new_output(out) as draft:
        draft.write_text("first")
        assert "Another process is writing" in cli(*words(name), code=2).stderr
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "first"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK])
def test_a_file_system_without_locks_is_named(cli, words, out, number):
    with mock.patch("fcntl.flock", side_effect=OSError(number, os.strerror(number))):
        assert "has no locks" in cli(*words("prepare"), code=2).stderr
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("prepare", [".out.writing", ".0123abcd.out/public.bin"]),
        ("train", ["out/private/lock", "out/private/.0123abcd.checkpoint.npz"]),
    ],
)
def test_what_sigkill_leaves_does_not_block_the_retry(cli, words, out, name, left):
    for path in map(out.parent.joinpath, left):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    cli(*words(name))
    assert not list(out.parent.rglob(".*"))


def test_a_users_own_private_folder_is_not_taken_for_a_run(cli, words, out):
    (out / "private").mkdir(parents=True)
    (out / "private" / "notes.txt").write_text("mine")
    cli(*words("train"), code=2)
    assert (out / "private" / "notes.txt").read_text() == "mine"


def test_tensorflow_on_a_full_disk(cli, words, tmp_path, out):
    with limited(resource.RLIMIT_FSIZE, 30_000):
        result = cli(*words("export", "IN/ads --out OUT"), code=2)
    assert f"{out}: File too large. Raise the limit" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_tensorflow_out_of_memory(cli, words, tmp_path):
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with limited(resource.RLIMIT_AS, in_use + (4 << 30)):
        result = cli(*words("train"), "--buckets=16000000", "--embedding-dim=256", code=2)
    assert "Out of memory" in result.stderr and "--buckets" in result.stderr
    assert not list(tmp_path.iterdir())


def test_pyarrow_leaves_signals_to_python(cli, inputs):
    cli("inspect", inputs / "log.tsv")
    received = []
    usual = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    with pa.lib.SignalStopHandler():  # What `read_csv` runs in.
        press_ctrl_c()
        at_once = list(received)
    signal.signal(signal.SIGINT, usual)
    assert at_once == [signal.SIGINT]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 1), (signal.SIGTERM, 143)])
def test_a_signal_from_another_process(tmp_path, number, code):
    command = ["synth", "display-ads", "--rows=100000000", f"--out={tmp_path / 'log.tsv'}"]
    with subprocess.Popen(
        [sys.executable, "-m", "dpads", *command], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".*.log.tsv")):
            time.sleep(0.01)
        process.send_signal(number)
        message = process.stderr.read()
    assert process.returncode == code
    assert message.startswith(f"Error: Interrupted by {number.name}") and message.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_full_standard_output(inputs):
    command = [sys.executable, "-m", "dpads", "inspect", inputs / "log.tsv"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        ended = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, text=True, env=buffered
        )
    assert ended.returncode == 2
    assert "Free some space" in ended.stderr and ended.stderr.count("\n") == 1
