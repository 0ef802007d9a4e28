"""Starts the processes of one machine, ends them together, and starts them again after a failure."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from onward.cluster.join import LOOPBACK, SECONDS_TO_NOTICE_DEATH, find_seat
from onward.cluster.layout import ProcessLayout
from onward.logs.display import Display

SUPERVISOR, LAUNCH = "ONWARD_SUPERVISOR", "ONWARD_LAUNCH"
# Exit codes that only a supervisor sees. Both become 1.
DIVERGED, LOST_A_PEER = 3, 4

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# What a restart wouldn't mend, or would defy: in the order in which they explain a group's end.
_FINAL = {128 + signal.SIGINT: 130, 128 + signal.SIGTERM: 143, 75: 75, 2: 2, DIVERGED: 1}
_SECONDS_TO_FOLLOW = 15.0  # For the leader to finish its save and record the failure.
_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60


class Supervisor:
    def __init__(self, arguments: Sequence[str], layout: ProcessLayout, launch: str) -> None:
        self._command, self._layout = [sys.executable, "-P", "-m", "onward", *arguments], layout
        self._environment = os.environ | {SUPERVISOR: str(os.getpid()), LAUNCH: launch}
        self._members: list[subprocess.Popen[bytes]] = []
        self._signal: int | None = None
        self._warn = Display(verbose=0).warn

    def run(self) -> int:
        """Returns the exit code."""
        earlier = {number: signal.signal(number, self._pass_on) for number in _SIGNALS}
        try:
            restarts = 0
            while (code := self._attempt()) is None and not self._signal and restarts < self._layout.restarts:
                restarts += 1
                self._pause(restarts)
            return code if code is not None else 128 + self._signal if self._signal else 1
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _pass_on(self, number: int, frame: object) -> None:
        self._signal = self._signal or number
        for member in self._members:
            member.send_signal(number)

    def _pause(self, restart: int) -> None:
        seconds = min(_FIRST_PAUSE * 2 ** (restart - 1), _LONGEST_PAUSE)
        if find_seat(
            self._layout, os.environ
        ):  # Other machines' processes must be gone before this one is back.
            seconds += SECONDS_TO_NOTICE_DEATH + 10
        self._warn(
            f"Restart {restart} of {self._layout.restarts} in {seconds} s, from the latest checkpoint."
        )
        end = time.monotonic() + seconds
        while time.monotonic() < end and not self._signal:
            time.sleep(0.05)

    def _attempt(self) -> int | None:
        """The exit code, or None for a failure that a restart may mend."""
        self._members = []
        try:
            for layout in self._member_layouts():
                if self._signal:
                    return 128 + self._signal
                command = [*self._command, *layout.flags()]
                # In a session of its own, or Ctrl-C would reach it twice.
                self._members.append(subprocess.Popen(command, env=self._environment, start_new_session=True))
            codes = self._wait()
        finally:
            for member in self._members:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(member.pid, signal.SIGKILL)  # With whatever the user's code has started.
                member.wait()
        for code in _FINAL:
            if code in codes.values() or (code > 128 and 128 - code in codes.values()):
                return _FINAL[code]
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
        return [
            dataclasses.replace(layout, coordinator=address, process_id=i)
            for i in range(layout.local_processes)
        ]

    def _wait(self) -> dict[int, int]:
        """The codes of those that ended by themselves, in that order."""
        codes: dict[int, int] = {}
        deadline = float("inf")
        # Without its leader a group can do nothing more, and JAX would end it noisily.
        while len(codes) < len(self._members) and time.monotonic() < deadline and not codes.get(0):
            time.sleep(0.01)
            for index, member in enumerate(self._members):
                if index not in codes and (code := member.poll()) is not None:
                    codes[index] = code
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FOLLOW) if code else deadline
        return codes

    def _explain(self, codes: dict[int, int]) -> None:
        causes = {index: code for index, code in codes.items() if code not in (0, LOST_A_PEER)}
        silent = [index for index in range(len(self._members)) if index not in codes]
        # JAX aborts the processes that have lost one, so those come last.
        for index, code in sorted(causes.items(), key=lambda cause: cause[1] == -signal.SIGABRT)[:1]:
            who = f"Process {index}" if len(self._members) > 1 else "The process"
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"failed with code {code}"
            hint = " The system does that when memory runs out." * (code == -signal.SIGKILL)
            ended = f" Still running, and so ended: process {', '.join(map(str, silent))}." * bool(silent)
            self._warn(f"{who} {how}.{hint}{ended}")
