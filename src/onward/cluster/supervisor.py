"""Starts the processes of one machine, ends them together, and starts them again after a failure."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from onward.cluster.join import LOOPBACK, SECONDS_TO_NOTICE_DEATH, find_group
from onward.cluster.layout import ProcessLayout
from onward.logs.display import Display
from onward.utils.processes import STOP_SIGNALS, kill_session

SUPERVISOR_VARIABLE = "ONWARD_SUPERVISOR"
LAUNCH_VARIABLE = "ONWARD_LAUNCH"

# These are exit codes. Only a supervisor sees the first two, and both become 1.
DIVERGED = 3
LOST_A_PEER = 4
MISUSED = 2
TIME_LIMIT = 75
INTERRUPTED = 128 + signal.SIGINT.value
TERMINATED = 128 + signal.SIGTERM.value

# A restart would not mend these ends, or would defy them. The first that occurs explains a group's end.
_FINAL_CODES = (INTERRUPTED, TERMINATED, TIME_LIMIT, MISUSED, DIVERGED)
_SECONDS_AFTER_A_FAILURE = 15.0  # The leader needs them to finish its save and record the failure.
_LONGEST_PAUSE = 60


class Supervisor:
    """Runs a command in one or more child processes, and restarts them all if one fails.

    Args:
        arguments: The arguments of `onward`, without the layout's flags.
        layout: How many processes to start, and how often to restart them.
        launch_id: Tells the processes that every restart belongs to the same launch.
    """

    def __init__(self, arguments: Sequence[str], layout: ProcessLayout, launch_id: str) -> None:
        self._command = [sys.executable, "-P", "-m", "onward", *arguments]
        self._layout = layout
        self._environment = os.environ | {SUPERVISOR_VARIABLE: str(os.getpid()), LAUNCH_VARIABLE: launch_id}
        self._members: list[subprocess.Popen[bytes]] = []
        self._signal: int | None = None
        self._warn = Display(verbose=0).warn

    def run(self) -> int:
        """Runs the processes until they finish or no restart is left, and returns the exit code."""
        earlier = {number: signal.signal(number, self._pass_on) for number in STOP_SIGNALS}
        try:
            code = self._attempt()
            for restart in range(1, self._layout.restarts + 1):
                if code is not None or self._signal:
                    break
                self._pause(restart)
                code = self._attempt()
            if code is not None:
                return code
            return 128 + self._signal if self._signal else 1
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        for member in self._members:
            member.send_signal(number)

    def _pause(self, restart: int) -> None:
        seconds = min(2 ** (restart - 1), _LONGEST_PAUSE)
        if find_group(self._layout, os.environ):
            # Other machines' processes must be gone before this one is back.
            seconds += SECONDS_TO_NOTICE_DEATH + 10
        limit = self._layout.restarts
        self._warn(f"Restarting from the latest checkpoint in {seconds} s (restart {restart} of {limit}).")
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self._signal:
            time.sleep(0.05)

    def _attempt(self) -> int | None:
        """Runs the processes once. Returns the exit code, or None for a failure that a restart may mend."""
        self._members = []
        try:
            for layout in self._member_layouts():
                if self._signal:
                    return 128 + self._signal
                command = [*self._command, *layout.flags()]
                # Each gets a session of its own, or Ctrl-C would reach it twice.
                self._members.append(subprocess.Popen(command, env=self._environment, start_new_session=True))
            codes = self._wait()
        finally:
            for member in self._members:
                kill_session(member.pid)
                member.wait()
        # Popen gives death by signal N as -N, where a shell gives 128 + N.
        shell_codes = [128 - code if code < 0 else code for code in codes.values()]
        for code in _FINAL_CODES:
            if code in shell_codes:
                return 1 if code == DIVERGED else code
        if len(codes) == len(self._members) and not any(codes.values()):
            return 0
        self._explain(codes)
        return None

    def _member_layouts(self) -> list[ProcessLayout]:
        layout = dataclasses.replace(self._layout, restarts=0)
        if layout.local_processes == 1:
            return [layout]
        with socket.create_server((LOOPBACK, 0)) as probe:
            address = f"{LOOPBACK}:{probe.getsockname()[1]}"
        indices = range(layout.local_processes)
        return [dataclasses.replace(layout, coordinator=address, process_id=index) for index in indices]

    def _wait(self) -> dict[int, int]:
        """Returns the exit codes of the processes that ended by themselves, by index, in that order."""
        codes: dict[int, int] = {}
        deadline = float("inf")
        # Without its leader a group can do nothing more, and JAX would end it noisily.
        while len(codes) < len(self._members) and time.monotonic() < deadline and not codes.get(0):
            time.sleep(0.01)
            for index, member in enumerate(self._members):
                if index in codes or member.poll() is None:
                    continue
                codes[index] = member.returncode
                if member.returncode != 0:
                    deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_A_FAILURE)
        return codes

    def _explain(self, codes: dict[int, int]) -> None:
        failed = [index for index, code in codes.items() if code not in (0, LOST_A_PEER)]
        if not failed:
            return
        # JAX aborts the processes that have lost a peer, so those are the last to be blamed.
        not_aborted = [index for index in failed if codes[index] != -signal.SIGABRT]
        culprit = (not_aborted or failed)[0]
        code = codes[culprit]
        who = f"Process {culprit}" if len(self._members) > 1 else "The process"
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with code {code}"
        message = f"{who} {how}."
        if code == -signal.SIGKILL:
            message += " This often means that the machine ran out of memory."
        running = [str(index) for index in range(len(self._members)) if index not in codes]
        if running:
            message += f" Stopping the processes that are still running: {', '.join(running)}."
        self._warn(message)
