"""Ctrl-C, SIGTERM and the time limit, turned into an exception at a moment when that is safe."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from onward.duration import Span
from onward.errors import Interrupted
from onward.utils.distributed import ProcessGroup

T = TypeVar("T")

TIME_LIMIT_EXIT_CODE = 75

# Lets the time limit cut a long callback short. By default it is ignored, so a late one does no harm.
_WAKE = signal.SIGURG


class CtrlC(Interrupted, KeyboardInterrupt):
    """Caught by `except KeyboardInterrupt`, and otherwise exits with 130 and no traceback."""


class Signals:
    """Notes a signal or the end of the time limit, and raises it as `Interrupted` at the next check."""

    def __init__(self, time_limit: Span | None) -> None:
        self._time_limit = time_limit
        self._began = time.monotonic()
        self._due = math.inf
        if time_limit and time_limit.seconds:
            self._due = self._began + time_limit.seconds
        self._deadline = math.inf
        self._signalled: Interrupted | None = None
        self._pressed_ctrl_c = False
        self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Borrows the signals. Only the main thread can; in another, just the time limit applies."""
        self._began = time.monotonic()
        with contextlib.ExitStack() as borrowed:

            def borrow(number: int, handler: Callable[[int, object], None]) -> None:
                previous = signal.signal(number, handler)
                borrowed.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

            if threading.current_thread() is threading.main_thread():
                borrow(signal.SIGINT, self._handle)
                borrow(signal.SIGTERM, self._handle)
                if self._due < math.inf:
                    borrow(_WAKE, self._wake)
                    wait = min(self._due - time.monotonic(), threading.TIMEOUT_MAX)
                    alarm = threading.Timer(wait, signal.pthread_kill, (threading.get_ident(), _WAKE))
                    alarm.daemon = True
                    alarm.start()
                    borrowed.callback(alarm.cancel)
            yield

    def seconds(self) -> float:
        """The clock that decides when a checkpoint is due."""
        return time.monotonic() - self._began

    def enforce_time_limit(self) -> None:
        """Called once an update is made, so that even the shortest limit lets every start gain something."""
        self._deadline = self._due

    def is_signalled(self) -> bool:
        return self._signalled is not None

    def check_signals(self) -> None:
        if self._signalled:
            raise self._signalled

    def check(self) -> None:
        self.check_signals()
        if time.monotonic() >= self._deadline:
            raise self._interruption(TIME_LIMIT_EXIT_CODE)

    def abandonable(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work that only reads the state, so that a signal needn't wait for it to end."""
        try:
            self._at_once = True
            self.check()
            return work(*arguments)
        finally:
            self._at_once = False

    def _interruption(self, code: int) -> Interrupted:
        if code == TIME_LIMIT_EXIT_CODE:
            return Interrupted(code, f"the time limit of {self._time_limit}")
        return CtrlC(code, "Ctrl-C") if code == 128 + signal.SIGINT else Interrupted(code, "SIGTERM")

    def _wake(self, number: int, frame: object) -> None:
        if self._at_once:
            self.check()

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._pressed_ctrl_c:
                raise KeyboardInterrupt
            self._pressed_ctrl_c = True
        if self._signalled is None:
            self._signalled = self._interruption(128 + number)
            if self._at_once:
                raise self._signalled


class GroupSignals(Signals):
    """A signal to any process stops them all at one point, and they all read one clock.

    Each check posts this process's wish and reads the wishes of the check before, so that no host waits.
    """

    def __init__(self, time_limit: Span | None, group: ProcessGroup) -> None:
        super().__init__(time_limit)
        self._group = group
        self._posted: jax.Array | np.ndarray = np.zeros((1, 2))
        self._seconds = 0.0

    def seconds(self) -> float:
        return self._seconds

    def is_signalled(self) -> bool:
        return any(self._group.gather(super().is_signalled()))

    def check_signals(self) -> None:
        code = max(self._group.gather(self._signalled.exit_code if self._signalled else 0))
        if code:
            raise self._interruption(code)

    def check(self) -> None:
        wish = 0
        if self._signalled:
            wish = self._signalled.exit_code
        elif time.monotonic() >= self._deadline:
            wish = TIME_LIMIT_EXIT_CODE
        earlier = self._posted
        self._posted = self._group.post(np.array([wish, super().seconds()], np.float32))
        code, self._seconds = np.asarray(earlier).max(0).tolist()
        if code:
            raise self._interruption(int(code))

    def abandonable(self, work: Callable[..., T], *arguments: Any) -> T:
        """Work is left only at a check, since the others may be waiting for this process within it."""
        self.check()
        return work(*arguments)


def make_signals(time_limit: Span | None, group: ProcessGroup) -> Signals:
    """The time limit counts from this call."""
    return Signals(time_limit) if group.size == 1 else GroupSignals(time_limit, group)
