"""Makes batches ahead of the step that needs them, in threads or in processes."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from onward.data.pipeline import Batch, Pipeline, Request
from onward.data.processes import WorkerProcess, pack
from onward.data.seeding import globals_position
from onward.data.settings import Workers
from onward.errors import OnwardError, UsageError, listing


class Prefetcher:
    """Requests are made in order on the calling thread. A thread for each worker sees them through."""

    def __init__(
        self,
        pipeline: Pipeline,
        settings: Workers,
        request: Callable[[int], Request],
        place: Callable[[Any], Any],
        end: int,
    ) -> None:
        self._pipeline, self._settings, self._request, self._place = pipeline, settings, request, place
        self._end, self._depth = end, settings.ahead or 2 * settings.count
        self._tasks: queue.SimpleQueue[tuple[Request, Future[Batch]] | None] = queue.SimpleQueue()
        self._pending: dict[int, tuple[Request | None, Future[Batch]]] = {}
        self._processes: list[WorkerProcess] = []
        self._untouched = globals_position() if settings.kind == "thread" else None
        self.fill = 0.0  # The share of the queue that was ready at the latest `get`.
        if settings.kind == "process":
            packed = pack(pipeline)
            self._processes = [WorkerProcess(packed, pipeline.source) for _ in range(settings.count)]
        for make in list[Any](self._processes) or [pipeline.batch] * settings.count:
            # Daemons, since a thread that is stuck in the user's code can't be ended.
            threading.Thread(target=self._work, args=(make,), name="onward-data", daemon=True).start()

    def get(self, step: int) -> Batch:
        ready = sum(future.done() for _, future in self._pending.values())
        self.fill = ready / max(1, min(self._depth, self._end - step))
        for later in range(step, min(step + self._depth + 1, self._end)):
            if later not in self._pending and not self._submit(later):
                break
        request, future = self._pending.pop(step)
        if not wait([future], self._settings.timeout.seconds).done and request:
            examples = listing(self._pipeline.source.origin(request.indices), 256)
            problem = f"A data worker has been stuck for {self._settings.timeout} on step {step + 1}."
            raise OnwardError(
                f"{problem} Its examples are {examples}. If they are only slow, raise workers.timeout."
            )
        if self._untouched and self._untouched != globals_position():
            problem = (
                "the data draws from a global random generator, which threads share, so no run could repeat."
            )
            raise UsageError(f"{problem} Use processes, or the `rng` that `transform` gets.", "workers.kind")
        return future.result()

    def _submit(self, step: int) -> bool:
        future: Future[Batch] = Future()
        try:
            request = self._request(step)
        except Exception as error:  # It is raised at its own step, as it would be without workers.
            future.set_exception(error)
            self._pending[step] = None, future
            return False
        self._pending[step] = request, future
        self._tasks.put((request, future))
        return True

    def _work(self, make: Callable[[Request], Batch]) -> None:
        while task := self._tasks.get():
            request, future = task
            if future.set_running_or_notify_cancel():
                try:
                    batch = make(request)
                    future.set_result(batch._replace(fields=self._place(batch.fields)))
                except BaseException as error:
                    future.set_exception(error)

    def close(self) -> None:
        for _, future in self._pending.values():
            future.cancel()
        for _ in range(self._settings.count):
            self._tasks.put(None)
        for process in self._processes:
            process.close()
