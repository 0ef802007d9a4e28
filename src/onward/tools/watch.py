"""Evaluates each of a run's checkpoints as it appears."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.config import using
from onward.config.runtime import Devices
from onward.errors import CheckpointError, UsageError
from onward.files import writing
from onward.runs.display import Display
from onward.runs.folder import RunFolder
from onward.runs.locating import NoRun, is_mirror, status_at
from onward.runs.logs import MetricsFile, Row, read_rows
from onward.runs.record import Record
from onward.runs.store import Unreachable
from onward.totals import only_numbers

LOG_NAME = "evaluations.jsonl"
_SECONDS_BETWEEN_LOOKS = {False: 0.2, True: 5.0}  # At a folder, and at a mirror.


class Watcher:
    def __init__(self, place: str, overrides: Sequence[str], devices: Devices, log: Path | None) -> None:
        self._place, self._overrides, self._devices, self._given_log = place, overrides, devices, log
        if log:
            _check_log(log)
        self._open = contextlib.ExitStack()
        self._evaluator: using.Evaluator | None = None
        self._warn, self._said = Display(verbose=0).warn, ""

    @property
    def log(self) -> Path:
        """A mirror has one writer, so its evaluations go to the working folder."""
        name = self._place.rstrip("/").rpartition("/")[2]
        usual = (
            Path(f"{name}-{LOG_NAME}") if is_mirror(self._place) else RunFolder(self._place).path / LOG_NAME
        )
        return self._given_log or usual

    def rows(self, patience: float) -> Iterator[Row]:
        """Until the run has finished, or has been stopped for `patience` seconds: it may be restarted."""
        passed_over: set[int] = set()
        last_alive = time.monotonic()
        with self._open:
            while True:
                status = self._status()
                done = {row["step"] for row in read_rows(self.log)} if self.log.is_file() else set()
                if due := [step for step in status["checkpoints"] if step not in done | passed_over]:
                    with contextlib.suppress(Unreachable):
                        row = self._evaluate(due[0])
                        yield from [row] if row else []
                        passed_over |= set() if row else {due[0]}
                        continue
                elif status["state"] in ("running", "unknown"):
                    last_alive = time.monotonic()
                elif status["state"] == "finished" or time.monotonic() - last_alive >= patience:
                    self._warn(
                        f"The run is {status['state']}, at step {status['step']:,}. The log is {self.log}."
                    )
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS[is_mirror(self._place)])

    def _status(self) -> dict[str, Any]:
        run = RunFolder(self._place)
        try:
            if not is_mirror(self._place) and Record.read(run.path) is None and run.is_vacant():
                raise NoRun("")
            return status_at(self._place)
        except (NoRun, Unreachable) as error:
            news = (
                f"{error} Waiting for it."
                if isinstance(error, Unreachable)
                else f"Waiting for a run to begin at {self._place}."
            )
            if news != self._said:
                self._warn(news)
            self._said = news
            return {"state": "unknown", "checkpoints": []}

    def _evaluate(self, step: int) -> Row | None:
        try:
            with contextlib.redirect_stdout(
                sys.stderr
            ):  # What the user's code prints is no part of the result.
                if self._evaluator is None:
                    opening = using.evaluating(self._place, self._overrides, str(step), self._devices)
                    self._evaluator = self._open.enter_context(opening)
                else:
                    self._evaluator.trainer.restore(self._place, step)
        except Unreachable:
            raise
        except Exception as error:  # Orbax has errors of its own for a file that vanishes.
            is_gone = step not in self._status()["checkpoints"]
            if not is_gone and not isinstance(error, CheckpointError):
                raise
            self._warn(
                f"Step {step:,} was deleted before its turn came." if is_gone else f"{error} It is left out."
            )
            return None
        with contextlib.redirect_stdout(sys.stderr):
            row = {"step": step} | only_numbers(self._evaluator.metrics())
        with (
            writing(self.log),
            contextlib.closing(MetricsFile(self.log, first_step=sys.maxsize)) as file,
        ):
            file.write(row)
        return row


def _check_log(log: Path) -> None:
    """Appending cuts off what isn't a whole row, so the file must be such a log."""
    if (
        log.name == RunFolder("").metrics.name
        or log.suffix != ".jsonl"
        or (log.is_file() and log.stat().st_size and not read_rows(log))
    ):
        raise UsageError(
            f"--log {log} must be a .jsonl file that is new, or that --watch wrote. Choose another."
        )
