"""The thread that saves checkpoints while training goes on."""

import threading
from collections.abc import Callable


class BackgroundWork:
    """Runs one job at a time, and none after a failure: a later save would retire what that one replaced."""

    def __init__(self) -> None:
        # An event and not `Thread.join`, which takes a thread for ended if Ctrl-C interrupts it.
        self._idle = threading.Event()
        self._idle.set()
        self._failure: Exception | None = None

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, job: Callable[[], None]) -> None:
        def run() -> None:
            try:
                job()
            except Exception as failure:
                self._failure = failure
            finally:
                self._idle.set()

        self.wait()
        self._idle.clear()
        # A daemon, so that a second Ctrl-C needn't wait for it. Being cut short does a save no harm.
        threading.Thread(target=run, name="onward-save", daemon=True).start()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self, check: bool = True) -> None:
        self._idle.wait()
        if check:
            self.check()

    def afterwards(self, action: Callable[[], None]) -> None:
        """Does `action` now if nothing is running, and otherwise when the job ends, without waiting."""

        def later() -> None:
            self._idle.wait()
            action()

        if self.busy:
            threading.Thread(target=later, daemon=True).start()
        else:
            action()
