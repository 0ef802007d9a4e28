"""A data worker's own program. It answers requests until the trainer ends it, or itself ends."""

import contextlib
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from onward.errors import OnwardError
from onward.utils.processes import end_with


def serve(descriptor: int, parent: int) -> None:
    end_with(parent)
    # A scheduler signals every process of a job, and the trainer needs its workers until it has saved.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    connection, pipeline = Connection(descriptor), None
    with contextlib.suppress(EOFError, OSError):
        packed = connection.recv_bytes()
        while message := connection.recv_bytes():
            try:
                pipeline = pipeline or pickle.loads(packed)
                packed = b""
                result = pipeline(pickle.loads(message))
            except Exception as error:
                result = _portable(error)
            sys.stdout.flush()
            connection.send(result)


def _portable(error: Exception) -> Exception:
    """Its traceback can't be sent, and not every class of error can."""
    frames = "".join(traceback.format_tb(error.__traceback__)[-4:])
    if not isinstance(error, OnwardError):
        error.add_note(f"It was raised in a data worker, at:\n{frames.rstrip()}")
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return OnwardError("".join(traceback.format_exception_only(error)).rstrip())


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
