"""Runs a sweep's trials side by side, each in a process of its own."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence

from onward.cluster.layout import ProcessLayout
from onward.cluster.supervisor import INTERRUPTED, MISUSED, TERMINATED, TIME_LIMIT
from onward.errors import Interrupted, UsageError
from onward.logs.formatting import printable
from onward.utils.processes import STOP_SIGNALS, kill_session

SWEEP_VARIABLE = "ONWARD_SWEEP"  # It holds the sweep's process ID, so that a trial doesn't outlive it.

_ENDING_CODES = (INTERRUPTED, TERMINATED, TIME_LIMIT, MISUSED)  # These end the sweep, and not only a trial.
_SECONDS_PER_LOOK = 0.02


class _Trial:
    """A running command. Its output is held back, or that of several would be mixed up."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self.name = name
        self._output = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "onward", *arguments],
            env=os.environ | {SWEEP_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,  # Otherwise Ctrl-C would reach it twice.
        )

    def close(self) -> None:
        """Ends whatever the trial has left running, and prints its output."""
        kill_session(self.process.pid)
        code = self.process.wait()
        with self._output as file:
            file.seek(0)
            said = file.read()
        if code < 0:
            said += f"The process was killed by {signal.Signals(-code).name}.\n"
        if said:
            print(printable(f"In {self.name}: {said.rstrip()}"), file=sys.stderr)


class Pool:
    """Runs as many commands at a time as it has layouts.

    Args:
        layouts: The devices and processes of each place that a command can run in.
        announce: Is called with a command's name as it starts.
    """

    def __init__(self, layouts: Sequence[ProcessLayout], announce: Callable[[str], None]) -> None:
        self._layouts = layouts
        self._announce = announce
        self._running: dict[int, _Trial] = {}  # By the index of its layout.
        self._ending_code: int | None = None

    def run(self, commands: Mapping[str, Sequence[str]]) -> None:
        """Runs the commands in order. Each is the arguments of `onward`, without the layout's flags.

        Raises:
            Interrupted: A signal came, or a trial reached its time limit. The trials have been saved.
            UsageError: A trial was refused. Those that were running have been stopped and saved.
        """
        waiting = list(commands)
        earlier = {number: signal.signal(number, self._pass_on) for number in STOP_SIGNALS}
        try:
            while self._running or (waiting and not self._ending_code):
                for place, layout in enumerate(self._layouts):
                    if place not in self._running and waiting and not self._ending_code:
                        name = waiting.pop(0)
                        self._start(place, name, [*commands[name], *layout.flags()])
                time.sleep(_SECONDS_PER_LOOK)
                self._collect()
        finally:
            while self._running:
                self._running.popitem()[1].close()
            for number, handler in earlier.items():
                signal.signal(number, handler)
        if self._ending_code == MISUSED:
            raise UsageError("A trial was refused, for the reason above. Fix that, and repeat the command.")
        if self._ending_code:
            raise Interrupted(self._ending_code, "a trial was stopped")

    def _start(self, place: int, name: str, arguments: Sequence[str]) -> None:
        self._announce(name)
        self._running[place] = _Trial(name, arguments)
        if self._ending_code:  # The signal came while the process was being started.
            self._running[place].process.terminate()

    def _collect(self) -> None:
        for place, trial in list(self._running.items()):
            code = trial.process.poll()
            if code is None:
                continue
            self._running.pop(place).close()
            if code in _ENDING_CODES and not self._ending_code:
                self._ending_code = code
                self._pass_on(signal.SIGTERM, None)

    def _pass_on(self, number: int, frame: object) -> None:
        self._ending_code = self._ending_code or 128 + number
        for trial in list(self._running.values()):
            trial.process.send_signal(number)
