"""What the command line sets up for its whole process."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from onward.config import compile_cache, runtime
from tests.support import ONWARD, fingerprint_of, finish, start


@pytest.mark.real_compiler
@pytest.mark.slow
def test_a_second_start_compiles_nothing_and_half_an_entry_is_replaced(project, tmp_path, monkeypatch):
    def train(out):
        said = finish(
            start(*ONWARD, "train", project / "config.yaml", "duration=3", "--out", out, "--quiet")
        )[1]
        entries = {path: path.stat().st_mtime_ns for path in tmp_path.glob("home/onward/compiled/*/*")}
        return fingerprint_of(out), said, entries

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    fingerprint, said, entries = train("cold")
    assert not said and train("warm") == (fingerprint, "", entries)

    (update,) = (path for path in entries if path.name.startswith("jit__update"))
    os.truncate(update, half := update.stat().st_size // 2)
    assert train("mended")[:2] == (fingerprint, "") and update.stat().st_size > 1.5 * half

    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "config.yaml"))  # No folder can be made there.
    assert train("homeless")[:2] == (fingerprint, "")


def test_the_entries_used_longest_ago_make_room(tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, (read, written) in {"old": (1, 1), "read": (9, 1), "new": (5, 5), "older": (0, 0)}.items():
        (tmp_path / "cpu" / name).write_bytes(bytes(100_000))
        os.utime(tmp_path / "cpu" / name, (read, written))
    monkeypatch.setattr(compile_cache, "_MOST_BYTES", 250_000)
    compile_cache._drop_oldest(tmp_path)
    assert {path.name for path in tmp_path.glob("*/*")} == {"read", "new"}


def test_a_folder_among_the_entries_makes_room_too(tmp_path, monkeypatch):
    """XLA keeps its autotuning results in one."""
    (tmp_path / "cpu/autotuning").mkdir(parents=True)
    (tmp_path / "cpu/autotuning/result").touch()
    os.utime(tmp_path / "cpu/autotuning", (0, 0))
    (tmp_path / "cpu/new").write_bytes(bytes(100_000))
    monkeypatch.setattr(compile_cache, "_MOST_BYTES", 100_000)
    compile_cache._drop_oldest(tmp_path)
    assert [path.name for path in tmp_path.glob("*/*")] == ["new"]


@pytest.mark.parametrize(
    ("given", "share", "expected"),
    [
        ({}, None, "0.95"),
        ({}, 0.5, "0.5"),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, None, None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, None, None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, 0.5, "0.5"),
    ],
)
def test_jax_may_use_nearly_all_of_a_gpu_unless_the_user_says_otherwise(given, share, expected, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    monkeypatch.setattr(os, "environ", dict(given))
    runtime._allow_gpu_memory(share)
    assert os.environ.get("XLA_CLIENT_MEM_FRACTION") == expected
    fraction = expected or given.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    assert generate_pjrt_gpu_plugin_options().get("memory_fraction") == (fraction and float(fraction))


HELD = """
import sys, threading, numpy, psutil
from onward.cpu.allocator import keep_freed_memory
keep_freed_memory()
before = psutil.Process().memory_info().rss
thread = threading.Thread(target=numpy.ones, args=(24 * 2**20, "u1"))
thread.start()
thread.join()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_a_threads_freed_memory_is_kept_unless_the_user_says_otherwise(monkeypatch):
    assert int(finish(start(sys.executable, "-c", HELD))[0]) >= 22
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    assert int(finish(start(sys.executable, "-c", HELD))[0]) < 10


HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
SEEN = """
import os, sys
print(os.getpid(), os.environ.get("GLIBC_TUNABLES"), sys.stdin.read(), flush=True)
os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not HUGE_PAGES.exists() or "[madvise]" not in HUGE_PAGES.read_text(),
    reason="Here, nobody needs to ask for huge pages.",
)
def test_training_asks_for_huge_pages_but_never_restarts_another_program(project, monkeypatch):
    def seen(*command):
        process = start(*command, "train", project / "config.yaml", stdin=subprocess.PIPE)
        pid, tunables, piped = process.communicate("piped", timeout=240)[0].split()
        assert (int(pid), piped) == (process.pid, "piped")
        return tunables

    (project / "helpers.py").write_text(SEEN)
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.pthread.rseq=0")
    assert seen(*ONWARD) == "glibc.pthread.rseq=0:glibc.malloc.hugetlb=1"
    (project / "launch.py").write_text("from onward.__main__ import main; main()")
    assert seen(sys.executable, project / "launch.py") == "glibc.pthread.rseq=0"
    assert seen(sys.executable, "-m", "cProfile", "-m", "onward") == "glibc.pthread.rseq=0"
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert seen(*ONWARD) == "glibc.malloc.hugetlb=0"
