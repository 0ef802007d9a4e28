"""Prints an error: Onward's own as a message, and the user's with the user's frames."""

import sys
import traceback

from onward.config.imports import user_frames
from onward.errors import OnwardError
from onward.logs.formatting import printable

# JAX chains and annotates an error only to talk about its own frames.
_JAX_NOTE = ("-----", "For simplicity, JAX has removed")


def report(error: Exception, where: str = "") -> int:
    """Prints `error` to standard error, after the prefix `where`, and returns the exit code."""
    text, code = describe_failure(error)
    sys.stderr.write(printable(where) + text)
    return code


def describe_failure(error: BaseException) -> tuple[str, int]:
    """Returns the text to print for `error`, and the exit code."""
    summary = traceback.TracebackException.from_exception(error)
    frames = user_frames(summary.stack)
    if isinstance(error, OnwardError):
        where = f"\n  at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        return printable(f"Error: {error}{where}\n"), error.exit_code
    if frames or isinstance(error, SyntaxError):
        summary.stack = traceback.StackSummary.from_list(frames)
        is_caused_by_jax = type(error.__cause__).__module__.startswith("jax")
        chain = summary.__cause__ is not None and not is_caused_by_jax
        lines = [line for line in summary.format(chain=chain) if not line.startswith(_JAX_NOTE)]
    else:
        lines = list(summary.format())
    return printable("".join(lines)), 1
