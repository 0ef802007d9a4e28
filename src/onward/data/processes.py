"""A data worker's process, seen from the trainer.

It is a new interpreter: forking a process in which JAX runs can deadlock, and `multiprocessing` would run the
user's script again. What it is sent is pickled on its way there, and never stored.
"""

import contextlib
import io
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from onward.data.pipeline import Batch, Request
from onward.data.sources import Source
from onward.errors import OnwardError, UsageError, listing


class WorkerProcess:
    def __init__(self, pipeline: bytes, source: Source) -> None:
        self._unsent: bytes | None = pipeline
        self._source = source
        self._busy = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onward.data.worker", str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ
                | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the trainer, which saves and then ends its workers.
            )
        self._connection = Connection(ours.detach())

    def __call__(self, request: Request) -> Batch:
        message = pack(request)
        try:
            with self._busy:
                if self._unsent:
                    self._connection.send_bytes(self._unsent)
                    self._unsent = None
                self._connection.send_bytes(message)
                result = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " The system does that when memory runs out: use fewer workers." * (
                code == -signal.SIGKILL
            )
            examples = listing(self._source.origin(request.indices), 256)
            raise OnwardError(
                f"A data worker (process {self._process.pid}) {cause}, at step {request.number + 1}.{hint}\n"
                f"It was to read these examples: {examples}."
            ) from None
        if isinstance(result, BaseException):
            raise result
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With whatever the user's code has started.
        self._process.wait()
        with self._busy:
            self._connection.close()


def pack(value: Any) -> bytes:
    # A config's file whose own name was taken has a module that no other process can import.
    private = [module for name, module in list(sys.modules.items()) if name.startswith("onward_user_")]
    for module in private:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        repair = "Open files and connections when an example is first read, or use `kind: thread`."
        raise UsageError(
            f"the data can't be sent to a worker process: {error}. {repair}", "workers"
        ) from None
    finally:
        for module in private:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A memory map goes as its place in the file. Pickle would read all of it."""
        root = value
        while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
            root = root.base
        if (
            isinstance(root, np.memmap)
            and isinstance(root.base, mmap.mmap)
            and root.filename
            and root.mode != "c"
        ):
            offset = root.offset + value.ctypes.data - root.ctypes.data
            return _map_again, (str(root.filename), value.shape, value.dtype, offset, value.strides)
        return super().reducer_override(value)


def _map_again(file: str, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), offset, strides)
