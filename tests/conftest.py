import contextlib
import dataclasses
import os
import sys

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # Also keeps JAX from looking for a cloud's metadata service.
os.environ["KERAS_BACKEND"] = "jax"

import jax
from jax.experimental.compilation_cache import compilation_cache

from onward.cli.app import app
from onward.cli.failures import report
from tests.support import STARTED, write_project

# A trainer keeps to the default device unless a test asks for more. Processes that tests start have one.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_device", jax.devices()[0])


@pytest.fixture(scope="session", autouse=True)
def _shared_executables(tmp_path_factory):
    """Many tests build the same trainer, here or in a process that they start."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("executables")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # Collecting the tests has compiled already, without one.


@pytest.fixture(autouse=True)
def _no_process_outlives_its_test():
    """One that a failed test leaves behind would go on training, and fail a later test when collected."""
    earlier = len(STARTED)
    yield
    while len(STARTED) > earlier:
        with STARTED.pop() as process:
            process.kill()


@pytest.fixture
def compilations():
    """The name of each function that XLA compiles, or finds in the cache, during the test."""
    names = []

    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@dataclasses.dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def onward_cli(capsys):
    """Runs a command in this process, which saves starting JAX each time."""

    def run(*arguments, code=0):
        capsys.readouterr()
        try:
            app([str(argument) for argument in arguments], prog_name="onward")
        except SystemExit as end:
            actual = end.code
        except Exception as error:
            actual = report(error)
        result = Result(actual, *capsys.readouterr())
        assert actual == code, result.err
        return result

    return run


@pytest.fixture
def project(tmp_path):
    """A small project in `tmp_path/project`, with `tmp_path` as the working folder."""
    path = list(sys.path)
    with contextlib.chdir(tmp_path):
        yield write_project(tmp_path / "project")
    assert sys.path == path
