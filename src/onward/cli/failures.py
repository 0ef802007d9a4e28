"""Prints an error: Onward's own as a message, and the user's with the user's frames."""

import sys
import traceback

from onward.config.imports import is_users
from onward.errors import OnwardError
from onward.logs.formatting import printable


def report(error: Exception, where: str = "") -> int:
    """Returns the exit code."""
    text, code = describe_failure(error)
    sys.stderr.write(printable(where) + text)
    return code


def describe_failure(error: BaseException) -> tuple[str, int]:
    summary = traceback.TracebackException.from_exception(error)
    own_frames = [frame for frame in summary.stack[1:] if is_users(frame.filename)]
    if isinstance(error, OnwardError):
        where = f"\n  at {own_frames[-1].filename}, line {own_frames[-1].lineno}" if own_frames else ""
        text, code = f"Error: {error}{where}\n", error.exit_code
    elif own_frames or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list(own_frames)
        # JAX chains and annotates an error only to talk about its own frames.
        chained = summary.__cause__ is not None and not _is_about_jax(error.__cause__)
        lines = [line for line in summary.format(chain=chained) if not line.startswith(_JAX_NOTE)]
        text, code = "".join(lines), 1
    else:
        text, code = "".join(summary.format()), 1
    return printable(text), code


_JAX_NOTE = ("-----", "For simplicity, JAX has removed")


def _is_about_jax(error: BaseException | None) -> bool:
    return type(error).__module__.startswith("jax")
