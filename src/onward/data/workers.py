"""Makes batches ahead of the step that needs them, in threads or in processes.

A worker process is a new interpreter: forking a process in which JAX runs can deadlock, and `multiprocessing`
would run the user's script again. What it is sent is pickled on its way there, and never stored.
"""

import io
import mmap
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from onward.data.pipeline import Batch, Pipeline, Request
from onward.data.settings import Workers
from onward.errors import OnwardError, UsageError, listing
from onward.utils.processes import kill_session
from onward.utils.seeding import globals_position
from onward.utils.trees import named_leaves

_PACKING = threading.Lock()  # Each worker's thread packs its requests, and cloudpickle has one registry.


class Job(NamedTuple):
    """A batch that a worker is to make."""

    pipeline: Pipeline
    request: Request
    future: "Future[Batch]"


class Prefetcher:
    """Requests are made in order on the calling thread. A thread for each worker sees them through.

    `get` returns the training batches. Evaluation borrows the same workers, through `share` and `batches`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Workers,
        request: Callable[[int], Request],
        place: Callable[[Batch], Batch],
        end: int,
    ) -> None:
        self._pipeline = pipeline
        self._settings = settings
        self._request = request
        self._place = place
        self._end = end
        self._depth = settings.ahead or 2 * settings.count
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._pending: dict[int, tuple[Request | None, Future[Batch]]] = {}
        self._processes: list[WorkerProcess] = []
        self._untouched = globals_position() if settings.kind == "thread" else None
        self.fill = 0.0  # The share of the queue that was ready at the latest `get`.
        if settings.kind == "process":
            packed = pack(pipeline)
            self._processes = [WorkerProcess() for _ in range(settings.count)]
            self._offer(pipeline, packed)
        for number in range(settings.count):
            make = self._processes[number] if self._processes else Pipeline.unseeded
            # They are daemons, since a thread that is stuck in the user's code can't be ended.
            threading.Thread(target=self._work, args=(make,), name="onward-data", daemon=True).start()

    def read_ahead(self, step: int) -> None:
        """Has the workers begin on the batches from `step` on, and doesn't wait for them."""
        for later in range(step, min(step + self._depth + 1, self._end)):
            if later not in self._pending and not self._submit(later):
                break

    def get(self, step: int) -> Batch:
        ready = sum(future.done() for _, future in self._pending.values())
        self.fill = ready / max(1, min(self._depth, self._end - step))
        self.read_ahead(step)
        request, future = self._pending.pop(step)
        if request is None:
            return future.result()
        return self._wait_for(Job(self._pipeline, request, future))

    def share(self, pipeline: Pipeline, request: Request) -> str | None:
        """Lets the workers make another pipeline's batches, after trying that out on one request.

        Returns:
            Why they can't make the same batches as the calling thread, or None if they can.
        """
        with pipeline.seeded(request):
            position = globals_position()
            expected = pipeline.unseeded(request)
            draws_from_globals = globals_position() != position
        if not self._processes:
            return (
                "it draws from a global random generator, which threads share" if draws_from_globals else None
            )
        try:
            self._offer(pipeline, pack(pipeline))
            [made] = self.batches(pipeline, [request])
        except Exception as error:  # The calling thread has just made this batch, so the data isn't at fault.
            return f"it fails in a worker process ({str(error).splitlines()[0]})"
        field = differing_field(expected, made)
        return field and f"a worker process gets other values for {field!r}"

    def batches(self, pipeline: Pipeline, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yields the batches of a pipeline that was shared, in order."""
        jobs: deque[Job] = deque()
        try:
            for request in requests:
                jobs.append(Job(pipeline, request, Future()))
                self._jobs.put(jobs[-1])
                if len(jobs) > self._depth:
                    yield self._wait_for(jobs.popleft())
            while jobs:
                yield self._wait_for(jobs.popleft())
        finally:
            for job in jobs:
                job.future.cancel()

    def _offer(self, pipeline: Pipeline, packed: bytes) -> None:
        for process in self._processes:
            process.unsent[id(pipeline)] = packed

    def _wait_for(self, job: Job) -> Batch:
        if not wait([job.future], self._settings.timeout.seconds).done:
            examples = listing(job.pipeline.examples_of(job.request), 256)
            raise OnwardError(
                f"A data loader worker has been stuck for {self._settings.timeout} on "
                f"{_describe(job.pipeline, job.request)}. The batch holds the examples {examples}. "
                "If they are just slow to load, increase workers.timeout."
            )
        if self._untouched and self._untouched != globals_position():
            raise UsageError(
                "the dataset draws from a global random generator, which all threads share, so the run would "
                "not be reproducible. Use `kind: process`, or draw from the `rng` argument of `transform`.",
                "workers.kind",
            )
        return job.future.result()

    def _submit(self, step: int) -> bool:
        future: Future[Batch] = Future()
        try:
            request = self._request(step)
        except Exception as error:  # It is raised at its own step, as it would be without workers.
            future.set_exception(error)
            self._pending[step] = None, future
            return False
        self._pending[step] = request, future
        self._jobs.put(Job(self._pipeline, request, future))
        return True

    def _work(self, make: Callable[[Pipeline, Request], Batch]) -> None:
        for pipeline, request, future in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    batch = make(pipeline, request)
                    future.set_result(self._place(batch) if pipeline is self._pipeline else batch)
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        for _, future in self._pending.values():
            future.cancel()
        for _ in range(self._settings.count):
            self._jobs.put(None)
        for process in self._processes:
            process.close()


class WorkerProcess:
    """A worker's process, seen from the trainer. Calling it with a pipeline's request returns the batch.

    Attributes:
        unsent: Pickled pipelines by their `id`. Each goes to the process with its first request.
    """

    def __init__(self) -> None:
        self.unsent: dict[int, bytes] = {}
        self._busy = threading.Lock()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = socket.socketpair()
        arguments = [str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "onward.data.worker_main", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C is for the trainer, which saves and then ends its workers.
            )
        self._connection = Connection(ours.detach())

    def __call__(self, pipeline: Pipeline, request: Request) -> Batch:
        message = pack(request)
        try:
            with self._busy:
                self._connection.send(id(pipeline))
                self._connection.send_bytes(self.unsent.pop(id(pipeline), b""))
                self._connection.send_bytes(message)
                result = self._connection.recv()
        except (EOFError, OSError):
            code = self._process.wait()
            cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = ""
            if code == -signal.SIGKILL:
                hint = " The system does this when it runs out of memory, so try fewer workers."
            examples = listing(pipeline.examples_of(request), 256)
            raise OnwardError(
                f"A data loader worker (process {self._process.pid}) {cause}, at "
                f"{_describe(pipeline, request)}.{hint}\n"
                f"It was assigned these examples: {examples}."
            ) from None
        if isinstance(result, BaseException):
            raise result
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._process.returncode is None:
            kill_session(self._process.pid)
        self._process.wait()
        with self._busy:
            self._connection.close()


def _describe(pipeline: Pipeline, request: Request) -> str:
    if request.epoch is None:
        return f"batch {request.number + 1} of {pipeline.source.key}"
    return f"step {request.number + 1}"


def differing_field(ours: Batch, theirs: Batch) -> str | None:
    """A worker imports the user's modules anew, and so misses whatever was put into them since."""

    def contents(batch: Batch) -> dict[str, bytes]:
        return {name: np.asarray(rows).tobytes() for name, rows in named_leaves(batch.fields).items()}

    own = contents(ours)
    other = contents(theirs)
    return next((name for name in own | other if own.get(name) != other.get(name)), None)


def pack(value: object) -> bytes:
    """Pickles a value for a worker process."""
    with _PACKING:
        return _pack(value)


def _pack(value: object) -> bytes:
    # A config's file whose own name was taken has a module that no other process can import.
    private = [module for name, module in sys.modules.copy().items() if name.startswith("onward_user_")]
    for module in private:
        cloudpickle.register_pickle_by_value(module)
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the dataset can't be pickled for the worker processes: {error}. "
            "Open files and connections only when the first example is read, or use `kind: thread`.",
            "workers",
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


def _map_again(
    file: str, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: Any
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), offset, strides)
