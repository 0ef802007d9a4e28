"""The thread that passes a run's steps on to one tracker, so that the tracker can't hold training up.

How far a tracker has got is noted in the run. A later start sends it what it has missed, from
`metrics.jsonl`, and passes over the steps that a resume repeats.
"""

import contextlib
import json
import threading
from collections import deque
from pathlib import Path
from typing import Any

from onward.errors import brief
from onward.logs.backends.tracker import TrackedRun, Tracker, TrackerSettings
from onward.logs.details import Details
from onward.logs.display import Display
from onward.logs.jsonl import Row, merge_by_step, read_rows
from onward.utils.files import write_atomically

_FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_SECONDS_FOR_A_CALL = 60.0  # At the end of a run.
_SECONDS_IN_A_HURRY = 5.0  # In all, when it was interrupted.
_STEPS_WITH_DETAILS = 100  # In a longer queue, only the numbers are kept.


class Relay:
    def __init__(self, settings: TrackerSettings, run: TrackedRun, metrics: Path, display: Display) -> None:
        self._settings = settings
        self._run = run
        self._display = display
        self._note = metrics.with_name(f"{settings.name}.json")
        self._queue: deque[tuple[Row, Details]] = deque(
            (row, {}) for row in merge_by_step(read_rows(metrics))
        )
        self._row: Row = {}
        self._tracker: Tracker | None = None
        self._sent = -1
        self._calls = 0
        self._state: str | None = None
        self._has_failed = self._is_closed = False
        self._news = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._relay, name=f"onward-{settings.name}", daemon=True)
        self._thread.start()

    def write(self, row: Row) -> None:
        self._row |= row

    def end_step(self, step: int, details: Details) -> None:
        if self._row or details:
            kept = details if len(self._queue) < _STEPS_WITH_DETAILS else {}
            self._queue.append(({"step": step} | self._row, kept))
            self._news.set()
        self._row = {}

    def stop(self, state: str) -> None:
        """Waits while the tracker is getting on."""
        self._state = state
        calls = -1
        self._stopping.set()
        self._news.set()
        while self._thread.is_alive() and calls != self._calls:
            calls = self._calls
            self._thread.join(_SECONDS_IN_A_HURRY if state == "interrupted" else _SECONDS_FOR_A_CALL)
            if state == "interrupted":
                break
        if self._queue:
            repair = "The remaining metrics are sent the next time the run is started."
            self._display.warn(f"{self._settings.name} hasn't received all of the run's logs. {repair}")
        self.close()

    def close(self) -> None:
        self._is_closed = True
        self._stopping.set()
        self._news.set()

    def _relay(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_closed:
            self._news.clear()
            state = self._state
            try:
                tracker = self._send_queue()
                if state:
                    tracker.end(state)
                    return
            except Exception as error:  # Each tracker has errors of its own.
                if not self._has_failed and not self._is_closed:
                    cause = f"{type(error).__name__}: {brief(str(error), 300)}"
                    self._display.warn(
                        f"{self._settings.name} failed ({cause}). Training continues without it."
                    )
                self._has_failed = True
                if state:
                    return
                self._stopping.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._news.wait()

    def _send_queue(self) -> Tracker:
        if self._tracker is None:
            self._tracker = self._settings.connect(self._run)
            noted = self._noted()
            self._sent = noted["step"] if noted.get("address") == self._tracker.address else -1
        while self._queue and not self._is_closed:
            self._calls += 1
            row, details = self._queue[0]
            step = int(row["step"])
            if step > self._sent:
                numbers = {name: each.value for name, each in details.items() if each.kind == "number"}
                numbers |= {name: value for name, value in row.items() if name != "step"}
                # What a tracker refuses must not block the steps behind it for good.
                self._queue[0] = row, {}
                self._tracker.send(step, numbers, details)
                self._sent = step
                if not self._is_closed:
                    noted = {"address": self._tracker.address, "step": step}
                    write_atomically(self._note, json.dumps(noted).encode())
            self._queue.popleft()
        return self._tracker

    def _noted(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(self._note.read_bytes()))
        return {}
