"""One process's life in a group: it never waits for ever, and never leaves the others waiting."""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from onward.config.imports import is_users
from onward.duration import Span
from onward.utils.distributed import ProcessGroup, whole, world

_SECONDS_TO_SPEAK = 2.0


def open_group(stall_timeout: Span) -> ProcessGroup:
    with _stdout_muted():  # The CPU's collectives announce their connections there.
        group = world()
        # They also give up on a process that is 30 seconds late, but only at the first meeting.
        group.from_leader(lambda: None)
        each_device = NamedSharding(Mesh(jax.devices(), ("device",)), PartitionSpec("device"))
        ones = jax.make_array_from_callback((jax.device_count(),), each_device, lambda _: np.ones(1))
        whole(ones).block_until_ready()
    threading.Thread(target=_watch, args=(group, stall_timeout), name="onward-watchdog", daemon=True).start()
    return group


def _watch(group: ProcessGroup, limit: Span) -> None:
    """The main thread may be waiting inside XLA, where nothing can interrupt it."""
    assert limit.seconds is not None
    while group.silence() < limit.seconds:
        time.sleep(min(1, limit.seconds / 10))
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    own = [frame for frame in frames[1:] if is_users(frame.filename)]
    where = (
        f"is in {own[-1].name}, at {own[-1].filename}, line {own[-1].lineno}"
        if own
        else "is in no code of yours"
    )
    repair = " If a step, a callback or a save may take that long, raise stall_timeout." * group.is_leader
    say(f"Error: The group has stalled for {limit}. Process {group.index} {where}.{repair}")
    time.sleep(_SECONDS_TO_SPEAK)  # The others are about to say where they are.
    leave(1)


def part(seconds: float) -> bool:
    """Leaves the group in order, if every other process does so within this time."""
    parted = threading.Event()

    def shut_down() -> None:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()
            parted.set()

    threading.Thread(target=shut_down, daemon=True).start()
    return parted.wait(seconds)


def leave(code: int) -> NoReturn:
    """Python's own exit would wait for the other processes."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def say(line: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, ("\x1b[?25h" * os.isatty(2) + line + "\n").encode(errors="replace"))


@contextlib.contextmanager
def _stdout_muted() -> Iterator[None]:
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
