"""The learning rate finder: `find-lr`."""

import dataclasses
import math
import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli.common import ConfigAndOverrides, DataDir, Devices, Json, print_result, with_data_dir
from onward.config.runtime import read_devices
from onward.errors import UsageError
from onward.logs.formatting import format_value
from onward.utils.processes import stdout_to_stderr

if TYPE_CHECKING:
    from onward.tools.find_lr import RangeTest

_ROWS = 12
_COLUMNS = 64


def find_lr(
    arguments: ConfigAndOverrides,
    min_lr: Annotated[float, typer.Option(metavar="LR", help="The learning rate to start from.")] = 1e-6,
    max_lr: Annotated[float, typer.Option(metavar="LR", help="The learning rate to end at.")] = 10.0,
    steps: Annotated[
        int,
        typer.Option(
            metavar="N", min=20, max=10_000, help="How many training steps the learning rate rises over."
        ),
    ] = 200,
    data_dir: DataDir = None,
    devices: Devices = None,
    as_json: Json = False,
) -> None:
    """Suggest a learning rate, from a range test.

    The config's model is trained for a few steps while the learning rate rises, until the loss diverges. The
    loss is plotted against the learning rate. The suggestion is a third of the learning rate in the middle
    of the range where the loss was lowest. If the loss never falls, there is no suggestion, and the exit
    code is 1.

    The config's learning rate and schedule are ignored. No run folder is created.

    \b
    Example:
      onward find-lr config.yaml
    """
    from onward.config.jobs import job_from_arguments

    if not 0 < min_lr < max_lr < math.inf:
        problem = f"--min-lr is {min_lr:g}, and --max-lr is {max_lr:g}."
        raise UsageError(f"{problem} Give two numbers above 0, of which --min-lr is the smaller.")
    arguments = with_data_dir(arguments, data_dir)
    job, _ = job_from_arguments(arguments, read_devices(devices))

    from onward.tools import find_lr as tool

    with stdout_to_stderr():
        test = tool.find_lr(job, min_lr, max_lr, steps)
    print_result(dataclasses.asdict(test), lambda _: f"{_plot(test)}\n\n{_advise(test, arguments)}", as_json)
    raise typer.Exit(1 if test.suggestion is None else 0)


def _advise(test: "RangeTest", arguments: list[str]) -> str:
    if test.suggestion is None:
        return (
            "The loss didn't fall by more than its noise, so there is no suggestion. Try more --steps, a "
            "larger batch size, or another range. `onward inspect` shows whether the weights get gradients."
        )
    first, last = test.valley
    finding = f"The loss was lowest between {first:.2g} and {last:.2g}."
    if test.diverged_at is not None:
        finding += f" It diverged at {test.diverged_at:.2g}."
    elif last == test.lr[-1]:
        finding += " It never rose again, so a higher --max-lr may find a better learning rate."
    others = [argument for argument in arguments if not argument.startswith("optimizer.lr=")]
    command = shlex.join(["onward", "train", *others, f"optimizer.lr={test.suggestion}"])
    return f"{finding}\nSuggested learning rate: {test.suggestion}\nTo train with it: {command}"


def _plot(test: "RangeTest") -> str:
    """Draws the smoothed loss over a logarithmic axis of learning rates, with a line at the suggestion."""
    import numpy as np

    decades = np.log10(test.lr)
    first = float(decades[0])
    last = float(decades[-1])
    losses = np.interp(np.linspace(first, last, _COLUMNS), decades, test.smoothed_loss)
    low = losses.min()
    top = min(losses.max(), losses[0] + (losses[0] - low) / 3) if test.suggestion else losses.max()

    def column_of(decade: float) -> int:
        return round((decade - first) / (last - first) * (_COLUMNS - 1))

    grid = np.full((_ROWS, _COLUMNS), " ")
    if test.suggestion and test.suggestion >= test.lr[0]:
        grid[:, column_of(math.log10(test.suggestion))] = ":"
    for column, loss in enumerate(losses):
        if loss <= top:
            grid[round((top - loss) / (top - low or 1) * (_ROWS - 1)), column] = "*"

    axis = ["-"] * _COLUMNS
    ticks = ""
    powers: list[float] = list(range(math.ceil(first), math.floor(last) + 1))
    for decade in powers if len(powers) > 1 else [first, last]:
        column = column_of(decade)
        if column >= len(ticks):
            axis[column] = "+"
            ticks = f"{ticks:<{column}}{10.0**decade:.2g} "

    labels = {0: format_value(top), _ROWS - 1: format_value(low)}
    width = max(map(len, labels.values()))
    lines = ["Training loss by learning rate"]
    lines += [f"{labels.get(index, ''):>{width}} |{''.join(row)}" for index, row in enumerate(grid)]
    lines += [f"{'':>{width}}  {''.join(axis)}", f"{'':>{width}}  {ticks}"]
    return "\n".join(line.rstrip() for line in lines)
