"""A data worker's own program. It answers requests until the trainer ends it, or itself ends."""

import contextlib
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from onward.errors import OnwardError
from onward.utils.processes import end_with

_FRAMES_SHOWN = 4


def serve(descriptor: int, parent: int) -> None:
    """Answers each request with its batch or its error.

    A request comes as three messages: its pipeline's key, that pipeline if it is new, and the request itself.

    Args:
        descriptor: The file descriptor of the connection to the trainer.
        parent: The id of the trainer's process, which this one must not outlive.
    """
    end_with(parent)
    # A scheduler signals every process of a job, and the trainer needs its workers until it has saved.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    connection = Connection(descriptor)
    pickled: dict[int, bytes] = {}
    pipelines = {}
    with contextlib.suppress(EOFError, OSError):
        while True:
            key = connection.recv()
            pickled[key] = connection.recv_bytes() or pickled[key]
            request = connection.recv_bytes()
            try:
                if pickled[key]:  # It is unpickled here, so that a failure is sent as the answer.
                    pipelines[key] = pickle.loads(pickled[key])
                    pickled[key] = b""
                result = pipelines[key](pickle.loads(request))
            except Exception as error:
                result = _portable(error)
            sys.stdout.flush()
            connection.send(result)


def _portable(error: Exception) -> Exception:
    """Prepares an error for pickling, which drops its traceback, and fails for some classes of error."""
    frames = "".join(traceback.format_tb(error.__traceback__)[-_FRAMES_SHOWN:])
    if not isinstance(error, OnwardError):
        error.add_note(f"The error was raised in a data loader worker, at:\n{frames.rstrip()}")
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return OnwardError("".join(traceback.format_exception_only(error)).rstrip())


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
