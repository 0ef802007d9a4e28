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
from onward.runs.locate import NoRun, checkpoint_beside, is_mirror, status_at
from onward.runs.mirror.store import Unreachable
from onward.runs.record import Record
from onward.utils.files import writing
from onward.utils.processes import stdout_to_stderr

LOG_NAME = "evaluations.jsonl"
_FOLDER_POLL_SECONDS = 0.2
_MIRROR_POLL_SECONDS = 5.0


class Watcher:
    """Follows a run, and evaluates each checkpoint that its log doesn't have yet.

    Args:
        place: A run folder, or its mirror's URL. The run needn't have begun.
        overrides: Overrides for the run's config.
        devices: The devices to evaluate on.
        log: The file that results are appended to. By default it is in the run folder.
    """

    def __init__(self, place: str, overrides: Sequence[str], devices: Devices, log: Path | None) -> None:
        if log:
            _check_log(log)
        self.log = log or _default_log(place)
        self._place = place
        self._overrides = overrides
        self._devices = devices
        self._exit_stack = contextlib.ExitStack()
        self._evaluator: trained.Evaluator | None = None
        self._start: tuple[str | None, int] = (None, 0)  # The run's ID, and how often it has started.
        self._has_missed = False
        self._warn = Display(verbose=0).warn
        self._last_notice = ""

    def rows(self, patience: float) -> Iterator[Row]:
        """Yields each checkpoint's step and metrics, until the run has finished.

        A run that has stopped may be restarted, so it is given up on only after `patience` seconds.
        """
        skipped: set[tuple[str, int]] = set()
        last_alive = time.monotonic()
        with self._exit_stack:
            while True:
                status = self._status()
                state = status["state"]
                subject = self._subject_of(status)
                is_alive = state in ("running", "unknown")
                if is_alive:
                    last_alive = time.monotonic()
                logged = read_rows(self.log) if self.log.is_file() else []
                done = skipped | {(str(row.get("of")), int(row["step"])) for row in logged}
                due = [step for step in status["checkpoints"] if (subject, step) not in done]
                if due:
                    # The oldest is the next to be deleted, so a watcher that has missed one takes the newest.
                    step = due[-1] if self._has_missed and is_alive else due[0]
                    with contextlib.suppress(Unreachable):
                        row = self._evaluate(step, subject)
                        if row:
                            yield row
                        else:
                            skipped.add((subject, step))
                        continue
                elif state == "finished" or (not is_alive and time.monotonic() - last_alive >= patience):
                    self._warn(
                        f"The run is {state}, at step {status['step']:,}. Results are logged in {self.log}."
                    )
                    return
                time.sleep(_MIRROR_POLL_SECONDS if is_mirror(self._place) else _FOLDER_POLL_SECONDS)

    def _subject_of(self, status: dict[str, Any]) -> str:
        """Returns a digest of the run's ID and the overrides, which marks their rows in the log."""
        start = (status["id"], status["starts"]) if "id" in status else self._start
        if start != self._start:  # Each start may have other code, so the evaluator is built anew.
            self._exit_stack.close()
            self._evaluator = None
            self._start = start
        return digest(json.dumps([start[0], sorted(self._overrides)]).encode())[:12]

    def _status(self) -> dict[str, Any]:
        run = RunFolder(self._place)
        notice = f"Waiting for a run to begin at {self._place}."
        try:
            if is_mirror(self._place) or Record.read(run.path) is not None or not run.is_vacant():
                return status_at(self._place)
        except Unreachable as error:
            notice = f"{error} Waiting until it can be reached."
        except NoRun:
            pass
        if notice != self._last_notice:
            self._warn(notice)
        self._last_notice = notice
        return {"state": "unknown", "checkpoints": []}

    def _restored(self, step: int) -> trained.Evaluator:
        """Returns an evaluator with the weights and the code of `step`. It builds one only if it has to."""
        if self._evaluator is None and self._has_missed:  # The latest is the last to be deleted meanwhile.
            self._evaluator = self._open("latest")
        if self._evaluator and self._evaluator.run.has_code_for(step):
            self._load(self._evaluator.run, step)
        else:
            self._evaluator = None  # In case opening fails.
            self._evaluator = self._open(str(step))
        return self._evaluator

    def _load(self, run: trained.TrainedRun, step: int) -> None:
        if not is_mirror(self._place):
            run.trainer.restore(self._place, step)
            return
        with checkpoint_beside(run.checkpoint, self._place, step) as checkpoint:
            run.trainer.restore(checkpoint)

    def _open(self, which: str) -> trained.Evaluator:
        self._exit_stack.close()
        opening = trained.evaluating(self._place, self._overrides, which, self._devices)
        return self._exit_stack.enter_context(opening)

    def _evaluate(self, step: int, subject: str) -> Row | None:
        """Evaluates and logs one checkpoint. Returns None if it is gone or damaged."""
        try:
            with stdout_to_stderr():
                evaluator = self._restored(step)
        except Unreachable:
            raise
        except Exception as error:  # Orbax has errors of its own for a file that vanishes.
            if step not in self._status()["checkpoints"]:
                self._has_missed = True
                self._warn(f"The checkpoint at step {step:,} was deleted before it could be evaluated.")
            elif isinstance(error, CheckpointError):
                self._warn(f"{error} This checkpoint is skipped.")
            else:
                raise
            return None
        with stdout_to_stderr():
            row = {"step": step} | only_numbers(evaluator.metrics())
        with writing(self.log), contextlib.closing(MetricsFile(self.log, first_step=sys.maxsize)) as file:
            file.write({**row, "of": subject})
        return row


def _default_log(place: str) -> Path:
    if is_mirror(place):  # A mirror has one writer, so its evaluations go to the working folder.
        name = place.rstrip("/").rpartition("/")[2]
        return Path(f"{name}-{LOG_NAME}")
    return RunFolder(place).path / LOG_NAME


def _check_log(log: Path) -> None:
    """Appending cuts off what isn't a whole row, so the file must be such a log."""
    has_valid_name = log.suffix == ".jsonl" and log.name != RunFolder("").metrics.name
    if not has_valid_name or (log.is_file() and log.stat().st_size > 0 and not read_rows(log)):
        problem = f"--log {log} must be a new .jsonl file, or one that --watch wrote earlier."
        raise UsageError(f"{problem} Choose another file.")
