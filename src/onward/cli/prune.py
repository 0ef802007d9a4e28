"""`onward prune`."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import Checkpoint, Json, Overrides, Run
from onward.errors import UsageError, listing
from onward.logs.formatting import format_table, printable
from onward.logs.jsonl import to_json


def prune(
    run: Run,
    overrides: Overrides = None,
    fractions: Annotated[
        str, typer.Option(metavar="LIST", help="How much to prune, each from the original weights.")
    ] = "0,0.5,0.75,0.9",
    by: Annotated[
        str | None, typer.Option(metavar="weight|unit", help="Each unit's least weights, or the least units.")
    ] = None,
    match: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="The kernels to prune.")] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Kernels to leave, such as the output layer.")
    ] = None,
    checkpoint: Checkpoint = "latest",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save each fraction's weights here, as safetensors.")
    ] = None,
    json: Json = False,
) -> None:
    """Evaluate a checkpoint with its least weights set to zero.

    --by, --match and --exclude default to the run's targeted dropout, or else to every kernel by weight.
    """
    numbers = _read_fractions(fractions)
    choices = {name: value for name, value in {"by": by, "match": match, "exclude": exclude}.items() if value}

    from onward.tools import prune as tool

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        kernels, rows = tool.prune(run, overrides or [], checkpoint, numbers, choices, out)
    saved = f" Saved the weights in {out}." if out else ""
    print(printable(f"Pruned {listing(kernels)}.{saved}"), file=sys.stderr)
    print(to_json(rows) if json else printable(format_table(rows)))


def _read_fractions(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        fractions = [float(part) for part in text.replace(",", " ").split()]
        if fractions and all(0 <= fraction <= 1 for fraction in fractions):
            return list(dict.fromkeys(fractions))
    raise UsageError(f"--fractions: expected numbers from 0 to 1, as in 0,0.5,0.9, but got {text!r}.")
