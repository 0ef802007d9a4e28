"""How a process ends, and where its output goes."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SHOW_CURSOR = "\x1b[?25h"  # The live progress bar hides it.
_PR_SET_PDEATHSIG = 1


def end_with(parent: int) -> None:
    """Makes this process exit as soon as its parent, whose process ID is `parent`, has ended."""
    if sys.platform == "linux":  # The kernel does it even if the user's code never lets a thread run.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_session(leader: int) -> None:
    """Kills a process that was started in a session of its own, with whatever it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a zombie.
        os.killpg(leader, signal.SIGKILL)


def exit_on_signals() -> None:
    """Makes SIGINT and SIGTERM end the process at once, unless the training loop is handling them.

    Outside the loop nothing is unsaved. Inside it, a second Ctrl-C still exits at once.

    It works even while the main thread is deep inside the compiler. Python runs a handler only between that
    thread's bytecodes, but writes the signal's number to the wake-up pipe immediately, where another thread
    can read it.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in STOP_SIGNALS:
        signal.signal(number, _exit)
    os.register_at_fork(after_in_child=_restore_defaults)
    threading.Thread(target=_listen, args=(reader,), name="onward-signals", daemon=True).start()


def _listen(reader: int) -> None:
    was_interrupted = False
    while True:
        number = os.read(reader, 1)[0]
        if number in STOP_SIGNALS and signal.getsignal(number) is _exit:
            _exit(number, None)
        if number == signal.SIGINT:
            if was_interrupted:
                _exit(number, None)
            was_interrupted = True


def _exit(number: int, frame: object) -> None:
    with contextlib.suppress(OSError):
        prefix = f"{SHOW_CURSOR}\n" if os.isatty(2) else ""
        os.write(2, f"{prefix}Stopped by {signal.Signals(number).name}. Nothing more was saved.\n".encode())
    os._exit(128 + number)


def _restore_defaults() -> None:
    # A forked worker's signals are its own, and must not reach the parent's pipe.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def stdout_to_stderr() -> contextlib.AbstractContextManager[object]:
    """Redirects `print` within a `with` block, because what the user's code prints is no part of a result."""
    return contextlib.redirect_stdout(sys.stderr)
