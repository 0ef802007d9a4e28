import collections
import contextlib
import dataclasses
import gc
import os
import sys

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # Also keeps JAX from looking for a cloud's metadata service.
os.environ["KERAS_BACKEND"] = "jax"

import jax
from jax.experimental.compilation_cache import compilation_cache

from onward.cli.app import app
from onward.cli.failures import report
from tests import compiler
from tests.support import ROOT, STARTED, write_project

# Without bytecode, every process that a test starts would parse all of Onward again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Compiled programs are shared by all workers and kept between runs. It is safe to delete the folder.
CACHE = ROOT / ".compile_cache"
jax.config.update("jax_compilation_cache_dir", str(CACHE / f"workers-{os.cpu_count()}-cores"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

compiler.choose(cheap=True)
gc.set_threshold(50_000)  # Imports and tracing make many objects.

# A trainer keeps to the default device unless a test asks for more. Processes that tests start have one.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_device", jax.devices()[0])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = collections.Counter()
    for item in items:
        if marker := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > marker.args[0]:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk through all the libraries again.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A hook comes before the fixtures of a module, which may compile too."""
    compiler.choose(cheap=not item.get_closest_marker("real_compiler"))


@pytest.fixture(scope="session", autouse=True)
def _cache_home(tmp_path_factory):
    """The commands that tests start share their compiled programs, but no downloads of an earlier run."""
    home = tmp_path_factory.mktemp("cache")
    (CACHE / "commands").mkdir(parents=True, exist_ok=True)
    (home / "onward").mkdir()
    (home / "onward/compiled").symlink_to(CACHE / "commands")
    os.environ["XDG_CACHE_HOME"] = str(home)


@pytest.fixture(autouse=True)
def _compile_cache(request):
    uncached = request.node.get_closest_marker("uncached")
    if uncached:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
    yield
    if uncached:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()
    jax.config.update("jax_default_device", jax.devices()[0])  # `--devices 2,` sets it for its process.
    # Profiles and exports turn this on for their whole process, and later tests would miss the cache.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", False)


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
