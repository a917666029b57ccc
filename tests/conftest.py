import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "PYTEST_XDIST_WORKER" in os.environ:  # Each process has one core, so more threads only wait.
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1")
settings.register_profile("dpads", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("dpads")


@pytest.fixture(scope="session", autouse=True)
def graphs_without_stacks(pytestconfig):
    """TensorFlow records Python's stack for every op, which is a tenth of the suite's time.

    With --full-trace it still does, and its errors say where an op was made.
    """
    from tensorflow.python.util import tf_stack

    with pytest.MonkeyPatch.context() as patch:
        if not pytestconfig.getoption("fulltrace"):
            stack = tf_stack.extract_stack()
            patch.setattr(tf_stack, "extract_stack", lambda stacklevel=1: stack)
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("DPADS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real data sets are absent; set DPADS_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def cli():
    """Runs a command in process. With --json, returns the object that it printed."""
    from dpads.commands import main

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments and not code else result

    return run
