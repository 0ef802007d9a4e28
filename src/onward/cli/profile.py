"""`onward profile`."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import ConfigAndOverrides, DataDir, Devices, Json, data_override
from onward.logs.formatting import printable
from onward.logs.jsonl import to_json


def profile(
    arguments: ConfigAndOverrides,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=10_000, help="How many updates to trace.")
    ] = 20,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where the trace goes. Default: profiles/<config name>."),
    ] = None,
    data_dir: DataDir = None,
    devices: Devices = None,
    json: Json = False,
) -> None:
    """Trace a few updates, and show where their time goes. No run is kept."""
    from onward.config.jobs import job_from_arguments
    from onward.config.runtime import read_devices

    job, name = job_from_arguments([*arguments, *data_override(data_dir)], read_devices(devices))

    from onward.tools import profile as tool

    with contextlib.redirect_stdout(sys.stderr):  # What the user's code prints is no part of the result.
        found = tool.profile(job, steps, (out or Path("profiles", name)).expanduser())
    print(to_json(dataclasses.asdict(found)) if json else printable(str(found)))
