"""Ctrl-C, SIGTERM and the time limit, turned into an exception at a moment when that is safe."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from onward.duration import Span
from onward.errors import Interrupted

T = TypeVar("T")

TIME_LIMIT_EXIT_CODE = 75

# Lets the time limit cut a long callback short. By default it is ignored, so a late one does no harm.
_WAKE = signal.SIGURG


class CtrlC(Interrupted, KeyboardInterrupt):
    """Caught by `except KeyboardInterrupt`, and otherwise exits with 130 and no traceback."""


class Interrupts:
    def __init__(self, time_limit: Span | None) -> None:
        self._time_limit = time_limit
        self._due = time.monotonic() + ((time_limit and time_limit.seconds) or math.inf)
        self._deadline = math.inf
        self._signalled: Interrupted | None = None
        self._pressed_ctrl_c = False
        self._at_once = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Borrows the signals. Only the main thread can; in another, just the time limit applies."""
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

    def enforce_time_limit(self) -> None:
        """Called once an update is made, so that even the shortest limit lets every start gain something."""
        self._deadline = self._due

    def check_signals(self) -> None:
        if self._signalled:
            raise self._signalled

    def check(self) -> None:
        self.check_signals()
        if time.monotonic() >= self._deadline:
            raise Interrupted(TIME_LIMIT_EXIT_CODE, f"the time limit of {self._time_limit}")

    def abandonable(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work that only reads the state, so that a signal needn't wait for it to end."""
        try:
            self._at_once = True
            self.check()
            return work(*arguments)
        finally:
            self._at_once = False

    def _wake(self, number: int, frame: object) -> None:
        if self._at_once:
            self.check()

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._pressed_ctrl_c:
                raise KeyboardInterrupt
            self._pressed_ctrl_c = True
        if self._signalled is None:
            kind, name = (CtrlC, "Ctrl-C") if number == signal.SIGINT else (Interrupted, "SIGTERM")
            self._signalled = kind(128 + number, name)
            if self._at_once:
                raise self._signalled
