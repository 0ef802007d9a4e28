"""Puts the commands together. Nothing here imports JAX, so `--help` answers at once."""

import gc
import os
from typing import Annotated

import typer

from onward.cli import checkpoints, configs, doctor, failures, find_lr, init, runs, sweep, train
from onward.utils.processes import exit_on_signals
from onward.version import __version__

app = typer.Typer(
    name="onward",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("init")(init.init)
app.command("train")(train.train)
app.command("resume")(train.resume)
app.command("eval")(checkpoints.evaluate)
app.command("predict")(checkpoints.predict)
app.command("status")(runs.status)
app.command("prune")(checkpoints.prune)
app.command("inspect")(configs.inspect)
app.command("profile")(configs.profile)
app.command("export")(checkpoints.export)
app.command("report")(runs.report)
app.command("sweep")(sweep.sweep)
app.command("find-lr")(find_lr.find_lr)
app.command("doctor")(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onward {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show Onward's version and exit."
        ),
    ] = False,
) -> None:
    """Train JAX models, with evaluation, logging and checkpoints built in.

    A run that is killed and then resumed ends with weights that are bit-for-bit identical to those of an
    uninterrupted run. To get started, create a small project and train it. For help with one command, run
    `onward COMMAND --help`.

    \b
    Example:
      onward init first
      onward train first/config.yaml
    """


def main() -> None:
    """Sets up the process, runs the command, and turns an error into a message and an exit code."""
    gc.set_threshold(10_000)  # Importing and tracing make little garbage, and many objects to look through.
    exit_on_signals()
    os.environ.setdefault("KERAS_BACKEND", "jax")
    try:
        app(prog_name="onward")
    except Exception as error:
        raise SystemExit(failures.report(error)) from None
