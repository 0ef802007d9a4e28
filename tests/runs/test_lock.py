import os
import signal
import sys

import pytest

import onward
from onward.runs.folder import RunFolder
from onward.runs.lock import is_locked
from tests.support import blobs, line_trainer, start

HOLDER = """
import os, pathlib, sys, time
from onward.runs.lock import Lock
lock = Lock(pathlib.Path(sys.argv[1]))
lock.sign()
if os.fork() == 0:  # A data worker, say.
    print(os.getpid(), flush=True)
time.sleep(120)
"""


def test_a_second_process_is_refused_and_a_dead_owner_needs_no_clean_up(tmp_path):
    with start(sys.executable, "-c", HOLDER, tmp_path) as holder:
        worker = int(holder.stdout.readline())
        try:
            with pytest.raises(onward.UsageError, match=f"in use.*process {holder.pid}"):
                line_trainer().fit(blobs(), batch_size=8, duration=1, out=tmp_path, fresh=True)
            holder.kill()
            holder.wait()
            assert len(line_trainer().fit(blobs(), batch_size=8, duration=1, out=tmp_path)) == 1
        finally:
            holder.kill()
            os.kill(worker, signal.SIGKILL)


def test_the_lock_is_held_for_the_whole_fit_and_no_longer(tmp_path):
    def intrude(run):
        with pytest.raises(onward.UsageError, match="in use"):
            line_trainer().fit(blobs(), batch_size=8, duration=1, out=tmp_path)
        return {"running": RunFolder(tmp_path).status()["state"] == "running"}

    history = line_trainer().fit(blobs(), batch_size=8, duration=1, out=tmp_path, callbacks=[intrude])
    assert history[-1]["running"] == 1
    assert not is_locked(tmp_path)
