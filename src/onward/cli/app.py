"""Puts the commands together. Nothing here imports JAX, so `--help` answers at once."""

import gc
import os
from typing import Annotated

import typer

from onward.cli import (
    evaluate,
    export,
    failures,
    init,
    inspect,
    predict,
    profile,
    prune,
    report,
    resume,
    signals,
    status,
    sweep,
    train,
)
from onward.cpu.allocator import keep_freed_memory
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
app.command("resume")(resume.resume)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("status")(status.status)
app.command("prune")(prune.prune)
app.command("inspect")(inspect.inspect)
app.command("profile")(profile.profile)
app.command("export")(export.export)
app.command("report")(report.report)
app.command("sweep")(sweep.sweep)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onward {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train JAX models. A run that is killed and started again ends with the same bits."""


def main() -> None:
    keep_freed_memory()
    gc.set_threshold(10_000)  # Importing and tracing make little garbage, and many objects to look through.
    signals.watch()
    os.environ.setdefault("KERAS_BACKEND", "jax")
    try:
        app(prog_name="onward")
    except Exception as error:
        raise SystemExit(failures.report(error)) from None
