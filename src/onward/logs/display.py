"""What a person sees of a run: a live bar on a terminal, plain lines in a pipe, one line in a notebook."""

import contextlib
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from onward.logs.formatting import format_facts, format_metrics, format_seconds, printable
from onward.logs.jsonl import Row

_SECONDS_BETWEEN_LINES = 2.0
_LONGEST_SILENCE = 30.0
_SECONDS_BETWEEN_FRAMES = 0.1
_NOTEBOOK_BAR_WIDTH = 20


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
        """Returns such as `step 40/100  epoch 0.80`."""
        return f"step {self.step:,}/{self.total_steps:,}  epoch {self.step / self.steps_per_epoch:.2f}"

    def pace(self) -> str:
        """Returns the speed, the time left and the activity, as far as they are known."""
        rate = f"{self.examples_per_second:,.0f} examples/s" if self.examples_per_second else ""
        left = f"{format_seconds(self.seconds_left)} left" if self.seconds_left else ""
        return _join_parts(rate, left, self.activity)


def _join_parts(*parts: str) -> str:
    return "  ".join(part for part in parts if part)


class Display:
    """Plain lines on standard error. `verbose` is 0 for warnings only, 1 as usual, and 2 for details."""

    def __init__(self, verbose: int) -> None:
        self.verbose = verbose
        self._last_line = time.monotonic() - _SECONDS_BETWEEN_LINES
        self._last_work = self._last_line

    def warn(self, message: str) -> None:
        """Shows a message at every verbosity."""
        self._print(message, "yellow")

    def say(self, message: str, style: str = "") -> None:
        """Shows a message, unless only warnings are wanted. A terminal paints it in this Rich `style`."""
        if self.verbose:
            self._print(message, style)

    def detail(self, message: str) -> None:
        """Shows a message only where details are wanted."""
        if self.verbose > 1:
            self._print(message, "dim")

    def facts(self, facts: Mapping[str, str]) -> None:
        """Shows names and their values in two columns."""
        self.say(format_facts(facts))

    def logged(self, reading: Reading, row: Row, notable: bool) -> None:
        """Shows a step's metrics. A row of training metrics alone isn't `notable`, and may be left out."""
        is_due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if notable or self.verbose > 1 or is_due:
            self._line(reading, row)

    def update(self, reading: Reading) -> None:
        """Shows the progress, several times a second. Slow steps would otherwise leave a pipe silent."""
        if time.monotonic() - self._last_line > _LONGEST_SILENCE:
            self._line(reading, reading.metrics)

    def working(self, task: str, done: int, total: int) -> None:
        """Shows the progress of a long task before the first step, counted in examples."""
        if time.monotonic() - self._last_work >= _SECONDS_BETWEEN_LINES:
            self._last_work = time.monotonic()
            self.say(f"{task}: {done:,} of {total:,} examples")

    def close(self) -> None:
        """Removes whatever is shown live."""

    def _line(self, reading: Reading, metrics: Mapping[str, float]) -> None:
        self._last_line = time.monotonic()
        self.say(_join_parts(reading.position(), format_metrics(metrics), reading.pace()))

    def _print(self, message: str, style: str) -> None:
        with contextlib.suppress(OSError):  # A closed pipe or terminal must not cost the run its work.
            sys.stderr.write(printable(message) + "\n")
            sys.stderr.flush()


class _LiveDisplay(Display):
    """The latest metrics are always in sight, so lines are printed only for evaluations and callbacks."""

    def logged(self, reading: Reading, row: Row, notable: bool) -> None:
        if notable or self.verbose > 1:
            self._line(reading, row)

    def _line(self, reading: Reading, metrics: Mapping[str, float]) -> None:
        if self.verbose < 2:  # The bar shows these, and the line should fit a terminal.
            metrics = {name: value for name, value in metrics.items() if name not in ("lr", "grad_norm")}
        self.say(f"{reading.position()}  {format_metrics(metrics)}")


class TerminalDisplay(_LiveDisplay):
    """A progress bar that stays below the printed lines."""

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
        self._draw(Group(line, Text(printable(format_metrics(reading.metrics)))))

    def working(self, task: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_work >= _SECONDS_BETWEEN_FRAMES:
            self._last_work = time.monotonic()
            label = Text(printable(f"{task}: {done:,} of {total:,}"))
            line = Table.grid(padding=(0, 2))
            line.add_row(ProgressBar(total, done, width=30), label)
            self._draw(line)

    def _draw(self, content: RenderableType) -> None:
        with contextlib.suppress(OSError):
            self._live.start()
            self._live.update(content, refresh=True)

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

        done = _NOTEBOOK_BAR_WIDTH * min(reading.step, reading.total_steps) // reading.total_steps
        bar = ("█" * done).ljust(_NOTEBOOK_BAR_WIDTH, "░")
        text = f"{bar}  {reading.position()}  {reading.pace()}"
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
    """Returns the display that suits where the output goes. In a group, only the leader's shows anything."""
    if not is_leader:
        return _Silence(0)
    if verbose and in_notebook():
        return NotebookDisplay(verbose)
    if verbose and sys.stderr.isatty() and not Console(stderr=True).is_dumb_terminal:
        return TerminalDisplay(verbose)
    return Display(verbose)


def in_notebook() -> bool:
    """Whether this code runs in a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
