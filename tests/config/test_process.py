"""What the command line sets up for its whole process."""

import os
import platform
import sys

import pytest

from onward.config import compile_cache
from tests.support import ONWARD, fingerprint_of, finish, start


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


HELD = """
import sys, threading, numpy, psutil
from onward.config.allocator import keep_freed_memory
keep_freed_memory()
before = psutil.Process().memory_info().rss
thread = threading.Thread(target=numpy.ones, args=(48 * 2**20, "u1"))
thread.start()
thread.join()
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")
def test_a_threads_freed_memory_is_kept_unless_the_user_says_otherwise(monkeypatch):
    assert int(finish(start(sys.executable, "-c", HELD))[0]) >= 45
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "65536")
    monkeypatch.setenv("MALLOC_TOP_PAD_", "0")
    assert int(finish(start(sys.executable, "-c", HELD))[0]) < 10
