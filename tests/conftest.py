import gc
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if "PYTEST_XDIST_WORKER" in os.environ:  # Each process has one core, so more threads only wait.
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1")
settings.register_profile("dpads", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("dpads")

# By mark, the module and why it may be absent. On Python 3.11 both are locked, so nothing skips.
OPTIONAL = {
    "needs_tff": ("tensorflow_federated", "TensorFlow Federated needs Python 3.11"),
    "needs_tf_privacy": ("tensorflow_privacy", "TF Privacy is not installed"),
    "needs_all_of_tf_privacy": ("tensorflow_estimator", "TF Privacy's API needs Python 3.11"),
}


def pytest_configure(config):
    for mark, (module, _) in OPTIONAL.items():
        config.addinivalue_line("markers", f"{mark}: skips after Python 3.11 without {module}")


def pytest_runtest_setup(item):
    for mark, (module, reason) in OPTIONAL.items():
        if item.get_closest_marker(mark) and sys.version_info >= (3, 12) and not find_spec(module):
            pytest.skip(reason)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="quick tests alone, on cheaper graphs")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        later = {item for item in items if any(map(item.get_closest_marker, ("slow", "long")))}
        config.hook.pytest_deselected(items=list(later))
        items[:] = [item for item in items if item not in later]


@pytest.fixture(scope="session", autouse=True)
def quick(pytestconfig):
    """Most of the suite's time goes to building graphs that run for a moment.

    So their ops do not record Python's stack. With --quick, they are not optimized either.
    """
    import tensorflow as tf
    from tensorflow.python.util import tf_stack

    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: stack
    is_quick = pytestconfig.getoption("quick")
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": is_quick})
    gc.freeze()
    return is_quick


@pytest.fixture
def optimized_graphs(quick):
    """For a test that compares bits with another process's."""
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": quick})


@pytest.fixture(params=["keras2", "keras3"][: 1 + (sys.version_info >= (3, 12))])
def keras(request):
    """Each version of Keras that this Python has, seeded."""
    from dpads.compat.keras import VERSIONS

    version = VERSIONS[request.param == "keras3"]
    version.utils.set_random_seed(0)
    return version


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
