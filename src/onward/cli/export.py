"""`onward export`."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import Checkpoint, DataDir, Devices, Overrides, data_override
from onward.errors import UsageError, suggest
from onward.logs.formatting import printable

_KINDS, _PLATFORMS = ("train-step", "predict", "weights"), ("cpu", "cuda", "tpu")


def export(
    place: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG|RUN", help="A config, a run folder or its mirror.", show_default=False
        ),
    ],
    what: Annotated[str, typer.Option(metavar="|".join(_KINDS), help="What to write.")],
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
    from onward.config.runtime import read_devices

    platform = "cuda" if platform == "gpu" else platform
    for flag, value, choices in (("--what", what, _KINDS), ("--platform", platform, _PLATFORMS)):
        if value is not None and value not in choices:
            raise UsageError(f"{flag}: {value!r} is unknown. {suggest(value, choices)}")
    if (platform and what == "weights") or (devices and what != "train-step"):
        raise UsageError(
            f"{'--devices' if devices else '--platform'} has no effect on --what {what}. Remove it."
        )

    from onward.tools.export import subjects, write

    subject = subjects.Subject(
        place, [*(overrides or []), *data_override(data_dir)], checkpoint, read_devices(devices)
    )
    platforms = [platform] if platform else _PLATFORMS if what == "predict" else []
    with contextlib.redirect_stdout(sys.stderr):
        notes = write.export(subject, what, platforms, Path(os.path.abspath(out.expanduser())), overwrite)
    print(printable("\n".join([f"Wrote {out}.", *notes])), file=sys.stderr)
