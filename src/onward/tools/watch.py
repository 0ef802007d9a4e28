"""Evaluates each of a run's checkpoints as it appears."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onward.config import trained
from onward.config.runtime import Devices
from onward.errors import CheckpointError, UsageError
from onward.logs.display import Display
from onward.logs.jsonl import MetricsFile, Row, read_rows
from onward.metrics import only_numbers
from onward.runs.environment import digest
from onward.runs.folder import RunFolder
from onward.runs.locate import NoRun, is_mirror, status_at
from onward.runs.mirror.store import Unreachable
from onward.runs.record import Record
from onward.utils.files import writing

LOG_NAME = "evaluations.jsonl"
_SECONDS_BETWEEN_LOOKS = {False: 0.2, True: 5.0}  # At a folder, and at a mirror.


class Watcher:
    def __init__(self, place: str, overrides: Sequence[str], devices: Devices, log: Path | None) -> None:
        self._place, self._overrides, self._devices, self._given_log = place, overrides, devices, log
        if log:
            _check_log(log)
        self._open = contextlib.ExitStack()
        self._evaluator: trained.Evaluator | None = None
        self._start: tuple[str | None, int] = (None, 0)
        self._has_missed = False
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
        passed_over: set[tuple[str, int]] = set()
        last_alive = time.monotonic()
        with self._open:
            while True:
                status = self._status()
                subject = self._subject_of(status)
                if is_alive := status["state"] in ("running", "unknown"):
                    last_alive = time.monotonic()
                logged = read_rows(self.log) if self.log.is_file() else []
                done = passed_over | {(str(row.get("of")), int(row["step"])) for row in logged}
                if due := [step for step in status["checkpoints"] if (subject, step) not in done]:
                    # The oldest is the next to be deleted, so a watcher that has missed one takes the newest.
                    step = due[-1] if self._has_missed and is_alive else due[0]
                    with contextlib.suppress(Unreachable):
                        row = self._evaluate(step, subject)
                        yield from [row] if row else []
                        passed_over |= set() if row else {(subject, step)}
                        continue
                elif not is_alive and (
                    status["state"] == "finished" or time.monotonic() - last_alive >= patience
                ):
                    self._warn(
                        f"The run is {status['state']}, at step {status['step']:,}. The log is {self.log}."
                    )
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS[is_mirror(self._place)])

    def _subject_of(self, status: dict[str, Any]) -> str:
        """Stands for the run and the overrides. Each start may have other code, and so is built anew."""
        if "id" in status and (start := (status["id"], status["starts"])) != self._start:
            self._open.close()
            self._evaluator, self._start = None, start
        return digest(json.dumps([self._start[0], sorted(self._overrides)]).encode())[:12]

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

    def _evaluate(self, step: int, subject: str) -> Row | None:
        try:
            with contextlib.redirect_stdout(
                sys.stderr
            ):  # What the user's code prints is no part of the result.
                if self._evaluator is None:
                    which = "latest" if self._has_missed else str(step)
                    opening = trained.evaluating(self._place, self._overrides, which, self._devices)
                    self._evaluator = self._open.enter_context(opening)
                    if self._has_missed:
                        self._evaluator.trainer.restore(self._place, step)
                else:
                    self._evaluator.trainer.restore(self._place, step)
        except Unreachable:
            raise
        except Exception as error:  # Orbax has errors of its own for a file that vanishes.
            is_gone = step not in self._status()["checkpoints"]
            if not is_gone and not isinstance(error, CheckpointError):
                raise
            self._has_missed |= is_gone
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
            file.write({**row, "of": subject})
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
