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

from onward.config.imports import user_frames
from onward.duration import Span
from onward.utils.distributed import ProcessGroup, whole, world
from onward.utils.processes import SHOW_CURSOR

_SECONDS_FOR_OTHERS_TO_REPORT = 2.0


def open_group(stall_timeout: Span) -> ProcessGroup:
    """Connects the devices of the group that `join` joined, and watches it for stalls from then on."""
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
    """Ends the process on a stall. The main thread may be inside XLA, where nothing can interrupt it."""
    assert limit.seconds is not None
    while group.silence() < limit.seconds:
        time.sleep(min(1, limit.seconds / 10))
    main_frame = sys._current_frames()[threading.main_thread().ident or 0]
    frames = user_frames(traceback.extract_stack(main_frame))
    where = "library code, not in your own"
    if frames:
        where = f"{frames[-1].name}, at {frames[-1].filename}, line {frames[-1].lineno}"
    message = f"Error: The run has made no progress for {limit}. Process {group.index} is in {where}."
    if group.is_leader:
        message += " If a step, a callback or a save can take that long, increase stall_timeout."
    write_error(message)
    time.sleep(_SECONDS_FOR_OTHERS_TO_REPORT)  # The others are about to say where they are.
    exit_now(1)


def leave_group(seconds: float) -> bool:
    """Shuts down `jax.distributed`, and returns whether every other process did so within `seconds`."""
    has_left = threading.Event()

    def shut_down() -> None:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()
            has_left.set()

    threading.Thread(target=shut_down, daemon=True).start()
    return has_left.wait(seconds)


def exit_now(code: int) -> NoReturn:
    """Ends the process at once, because Python's own exit would wait for the other processes."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)


def write_error(line: str) -> None:
    """Writes a line straight to standard error, past any live progress bar."""
    prefix = SHOW_CURSOR if os.isatty(2) else ""
    with contextlib.suppress(OSError):
        os.write(2, f"{prefix}{line}\n".encode(errors="replace"))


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
