"""The commands that use a run's checkpoints: `eval`, `predict`, `prune` and `export`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli import common
from onward.cli.common import Checkpoint, DataDir, Devices, Json, Overrides, Run, print_note, print_result
from onward.config.runtime import read_devices
from onward.errors import UsageError, listing, suggest
from onward.logs.formatting import format_facts, format_metrics, format_table
from onward.logs.jsonl import Row
from onward.utils.processes import stdout_to_stderr

_EXPORTS = ("train-step", "predict", "weights")
_PLATFORMS = ("cpu", "cuda", "tpu")


def evaluate(
    run: Run,
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    as_json: Json = False,
    per_example: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each example's values, as .csv or .npz.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Evaluate each new checkpoint, until the run ends.")
    ] = False,
    log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where --watch writes. Default: RUN/evaluations.jsonl."),
    ] = None,
    patience: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long --watch waits for a stopped run. Default: 30 seconds."),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
) -> None:
    """Evaluate a checkpoint on each of the run's evaluation sets."""
    overrides = common.with_data_dir(overrides, data_dir)
    chosen = read_devices(devices)
    if watch and (per_example or checkpoint != "latest"):
        raise UsageError("--watch takes every checkpoint in turn. Remove --checkpoint and --per-example.")
    if not watch and (log or patience):
        raise UsageError("--log and --patience go with --watch. Add it, or remove them.")

    from onward.config import trained
    from onward.tools.watch import Watcher

    if watch:
        seconds = _read_patience(patience or "30 seconds")
        for row in Watcher(run, overrides, chosen, log).rows(seconds):
            print_result(row, _format_watched, as_json)
            sys.stdout.flush()
    else:
        with stdout_to_stderr():
            metrics = trained.evaluate(run, overrides, checkpoint, chosen, per_example)
        print_result(metrics, _format_evaluation, as_json)


def _read_patience(text: str) -> float:
    from onward.duration import parse_span

    try:
        return parse_span(text, "second").seconds or 0
    except UsageError as error:
        raise UsageError(f"--patience: {error}") from None


def _format_watched(row: Row) -> str:
    return f"step {row['step']:,}  {format_metrics(row)}"


def _format_evaluation(metrics: dict[str, Any]) -> str:
    import numpy as np

    texts = {}
    for name, value in metrics.items():
        if isinstance(value, float):
            texts[name] = f"{value:.6g}"
            continue
        if np.isfinite(value).all() and (value % 1 == 0).all():
            value = value.astype(int)
        texts[name] = np.array2string(value, precision=4, max_line_width=200)
    return format_facts(texts)


def predict(
    run: Run,
    inputs: Annotated[str, typer.Argument(metavar="INPUT", help="A file, folder, glob or URL.")],
    out: Annotated[Path, typer.Option(help="An .npy, .npz or .csv file to write.")],
    overrides: Overrides = None,
    checkpoint: Checkpoint = "latest",
    devices: Devices = None,
) -> None:
    """Write one prediction for each example, in input order."""
    from onward.config import trained

    rows = trained.predict(run, overrides or [], checkpoint, read_devices(devices), inputs, out)
    print(f"Wrote {rows:,} predictions to {out}.", file=sys.stderr)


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
    as_json: Json = False,
) -> None:
    """Evaluate a checkpoint with its least weights set to zero.

    --by, --match and --exclude default to the run's targeted dropout, or else to every kernel by weight.
    """
    numbers = _read_fractions(fractions)
    options = {"by": by, "match": match, "exclude": exclude}
    choices = {name: value for name, value in options.items() if value}

    from onward.tools import prune as tool

    with stdout_to_stderr():
        kernels, rows = tool.prune(run, overrides or [], checkpoint, numbers, choices, out)
    saved = f" Saved the weights in {out}." if out else ""
    print_note(f"Pruned {listing(kernels)}.{saved}")
    print_result(rows, format_table, as_json)


def _read_fractions(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        fractions = [float(part) for part in text.replace(",", " ").split()]
        if fractions and all(0 <= fraction <= 1 for fraction in fractions):
            return list(dict.fromkeys(fractions))
    raise UsageError(f"--fractions: expected numbers from 0 to 1, as in 0,0.5,0.9, but got {text!r}.")


def export(
    place: Annotated[str, typer.Argument(metavar="CONFIG|RUN", help="A config, a run folder or its mirror.")],
    what: Annotated[str, typer.Option(metavar="|".join(_EXPORTS), help="What to write.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="A folder for a training step, or else a file.")],
    overrides: Overrides = None,
    platform: Annotated[
        str | None,
        typer.Option(metavar="|".join(_PLATFORMS), help="The hardware to lower for. It needn't be here."),
    ] = None,
    checkpoint: Checkpoint = "latest",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what is at --out.")] = False,
    data_dir: DataDir = None,
    devices: Devices = None,
) -> None:
    """Write the training step, the predictor or the weights, for use without Onward."""
    if platform == "gpu":
        platform = "cuda"
    if what not in _EXPORTS:
        raise UsageError(f"--what: {what!r} is unknown. {suggest(what, _EXPORTS)}")
    if platform is not None and platform not in _PLATFORMS:
        raise UsageError(f"--platform: {platform!r} is unknown. {suggest(platform, _PLATFORMS)}")
    if devices and what != "train-step":
        raise UsageError(f"--devices has no effect on --what {what}. Remove it.")
    if platform and what == "weights":
        raise UsageError(f"--platform has no effect on --what {what}. Remove it.")

    from onward.tools.export import subjects, write

    overrides = common.with_data_dir(overrides, data_dir)
    subject = subjects.Subject(place, overrides, checkpoint, read_devices(devices))
    default_platforms = _PLATFORMS if what == "predict" else []
    platforms = [platform] if platform else default_platforms
    with stdout_to_stderr():
        notes = write.export(subject, what, platforms, Path(os.path.abspath(out.expanduser())), overwrite)
    print_note("\n".join([f"Wrote {out}.", *notes]))
