"""What a person sees of a run: a live bar on a terminal, plain lines in a pipe, one line in a notebook."""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from onward.logs.formatting import format_facts, format_metrics, format_seconds, printable
from onward.logs.jsonl import Row

_SECONDS_BETWEEN_LINES = 2.0


@dataclass(frozen=True)
class Reading:
    """Where a run is, for the progress bar."""

    step: int
    total_steps: int
    steps_per_epoch: int
    metrics: Mapping[str, float]
    examples_per_second: float | None
    seconds_left: float | None
    activity: str = ""

    def position(self) -> str:
        return f"step {self.step:,}/{self.total_steps:,}  epoch {self.step / self.steps_per_epoch:.2f}"

    def pace(self) -> str:
        rate = f"{self.examples_per_second:,.0f} examples/s" if self.examples_per_second else ""
        left = f"{format_seconds(self.seconds_left)} left" if self.seconds_left else ""
        return "  ".join(filter(None, [rate, left, self.activity]))


class Display:
    """Plain lines on standard error. `verbose` is 0 for warnings only, 1 as usual, and 2 for details."""

    def __init__(self, verbose: int) -> None:
        self.verbose = verbose
        self._last_line = self._last_work = time.monotonic() - _SECONDS_BETWEEN_LINES

    def warn(self, message: str) -> None:
        self._print(message, "yellow")

    def say(self, message: str, style: str = "") -> None:
        if self.verbose:
            self._print(message, style)

    def detail(self, message: str) -> None:
        if self.verbose > 1:
            self._print(message, "dim")

    def facts(self, facts: Mapping[str, str]) -> None:
        self.say(format_facts(facts))

    def logged(self, reading: Reading, row: Row, notable: bool) -> None:
        """Shows a step's metrics. Rows that hold only training metrics may be passed over."""
        if notable or self.verbose > 1 or self._line_is_due():
            self._line(reading, row)

    def update(self, reading: Reading) -> None:
        """Called several times a second. Slow steps would leave a pipe silent for too long without it."""
        if time.monotonic() - self._last_line > 15 * _SECONDS_BETWEEN_LINES:
            self._line(reading, reading.metrics)

    def working(self, task: str, done: int, total: int) -> None:
        """Something long before the first step."""
        if time.monotonic() - self._last_work >= _SECONDS_BETWEEN_LINES:
            self._last_work = time.monotonic()
            self.say(f"{task}: {done:,} of {total:,} examples")

    def close(self) -> None:
        pass

    def _line_is_due(self) -> bool:
        return time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES

    def _line(self, reading: Reading, metrics: Mapping[str, float]) -> None:
        self._last_line = time.monotonic()
        self.say("  ".join(filter(None, [reading.position(), format_metrics(metrics), reading.pace()])))

    def _print(self, message: str, style: str) -> None:
        with contextlib.suppress(OSError):  # A closed pipe or terminal must not cost the run its work.
            sys.stderr.write(printable(message) + "\n")
            sys.stderr.flush()


class _LiveDisplay(Display):
    """The latest metrics are always in sight, so lines are printed only for evaluations and callbacks."""

    def _line_is_due(self) -> bool:
        return False

    def _line(self, reading: Reading, metrics: Mapping[str, float]) -> None:
        if self.verbose < 2:
            metrics = {name: value for name, value in metrics.items() if name != "lr"}
        self.say(f"{reading.position()}  {format_metrics(metrics)}")


class TerminalDisplay(_LiveDisplay):
    def __init__(self, verbose: int) -> None:
        super().__init__(verbose)
        self._console = Console(stderr=True, highlight=False)
        # Standard output is only taken over where it is the same terminal, and not a file.
        self._live = Live(
            console=self._console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )

    def update(self, reading: Reading) -> None:
        line = Table.grid(padding=(0, 2))
        bar = ProgressBar(reading.total_steps, reading.step, width=max(8, min(30, self._console.width - 80)))
        line.add_row(bar, Text(reading.position()), Text(printable(reading.pace()), "cyan"))
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(Group(line, Text(printable(format_metrics(reading.metrics)))), refresh=True)

    def working(self, task: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_work >= 0.1:
            self._last_work = time.monotonic()
            line = Table.grid(padding=(0, 2))
            line.add_row(
                ProgressBar(total, done, width=30), Text(printable(f"{task}: {done:,} of {total:,}"))
            )
            with contextlib.suppress(OSError):
                self._live.start()
                self._live.update(line, refresh=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._live.stop()

    def _print(self, message: str, style: str) -> None:
        with contextlib.suppress(OSError):
            self._console.print(Text(printable(message), style), soft_wrap=True)


class NotebookDisplay(_LiveDisplay):
    """One output that updates in place. It is plain text, so it needs no widgets and survives saving."""

    _handle: Any = None

    def logged(self, reading: Reading, row: Row, notable: bool) -> None:
        if self.verbose > 1:
            self._line(reading, row)

    def update(self, reading: Reading) -> None:
        from IPython.display import display

        done = 20 * min(reading.step, reading.total_steps) // reading.total_steps
        text = f"{'█' * done}{'░' * (20 - done)}  {reading.position()}  {reading.pace()}"
        content = {"text/plain": printable(f"{text}\n{format_metrics(reading.metrics)}")}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def _print(self, message: str, style: str) -> None:
        # Notebooks paint standard error red, which suits warnings only.
        print(printable(message), file=sys.stderr if style == "yellow" else sys.stdout, flush=True)


class _Silence(Display):
    def _print(self, message: str, style: str) -> None:
        pass


def make_display(verbose: int, is_leader: bool = True) -> Display:
    """The leader speaks for a group."""
    if not is_leader:
        return _Silence(0)
    if verbose and in_notebook():
        return NotebookDisplay(verbose)
    if verbose and sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal:
        return TerminalDisplay(verbose)
    return Display(verbose)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
