"""`onward report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from onward.cli.options import Runs
from onward.errors import OnwardError, UsageError
from onward.logs.formatting import printable
from onward.runs.locate import find_runs, short_names
from onward.utils.files import write_atomically, writing


def report(
    places: Runs,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The page. Only an earlier report is replaced.")
    ] = Path("report.html"),
) -> None:
    """Write one page that compares runs, and works offline."""
    from onward.tools.report import page
    from onward.tools.report.runs import Run

    out, found, runs = out.expanduser(), find_runs(places), []
    with writing(out):
        if out.is_dir() or (out.exists() and not _begins_with(out, page.MARK)):
            raise UsageError(f"--out {out} exists, and is no report of Onward's. Choose another name.")
    for place, name in zip(found, short_names(found), strict=True):
        try:
            runs.append(Run.read(place, name))
        except (OnwardError, OSError) as error:
            if place in places and isinstance(error, OnwardError):
                raise
            print(printable(f"{error} It is left out."), file=sys.stderr)
    if not runs:
        raise UsageError("None of the runs can be read, so no page was written.")
    content = page.render(runs).encode(errors="replace")
    with writing(out):
        write_atomically(out, content)
    print(printable(f"Wrote {out}, with {len(runs):,} run{'s' * (len(runs) > 1)}."), file=sys.stderr)


def _begins_with(path: Path, text: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()
