"""Watches the batches arrive: how long training waits for them, and whether their shapes hold."""

import time
from typing import Any

import jax

from onward.data.loader import Feed
from onward.data.pipeline import Batch
from onward.logs.display import Display
from onward.logs.jsonl import Row
from onward.train.queue import Dispatcher
from onward.utils.trees import named_leaves

_HINT_SHARE, _HINT_SECONDS = 0.4, 2.0
_WARM_UP = 2  # The first batches wait for the workers to start.


class Supply:
    def __init__(self, feed: Feed, workers: int, display: Display) -> None:
        self._feed, self._workers, self._display = feed, workers, display
        self._shapes: set[tuple[Any, ...]] = set()
        self._usual: dict[str, Any] = {}
        self._reported: set[str] = set()
        self._batches, self._has_hinted, self.last_wait = 0, False, 0.0
        self._window, self._total = _Waiting(), _Waiting()  # Since the last log row, and in all.

    def batch(self, step: int, most: int, dispatcher: Dispatcher) -> Batch:
        began = time.monotonic()
        batch = self._feed.batch(step, min(most, dispatcher.room))
        # Reading costs nothing while the device still has updates to make.
        waited = time.monotonic() - began if dispatcher.is_idle else 0.0
        self._batches, self.last_wait = self._batches + 1, waited
        self._window.waited += waited
        self._window.fills.append(self._feed.queue_fill() or 0.0)
        self._total.waited += waited if self._batches > _WARM_UP else 0
        if self._feed.pipeline.only_gathers:
            return batch
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(batch.fields))
        if shapes not in self._shapes:
            self._shapes.add(shapes)
            self._check_shapes(batch, step)
        return batch

    def _check_shapes(self, batch: Batch, step: int) -> None:
        padding = self._feed.pipeline.padding
        widths = {width for each in padding.widths.values() for width in each} if padding else set()
        fields = {name: (leaf.shape, leaf.dtype) for name, leaf in named_leaves(batch.fields).items()}
        self._usual = self._usual or fields

        def outline(field: Any) -> str:
            return f"{field[1]}{list(field[0])}" if field else "absent"

        def form(field: Any) -> Any:
            return field and (
                [0 if n in widths and axis == 1 else n for axis, n in enumerate(field[0])],
                field[1],
            )

        for name in sorted((fields.keys() | self._usual.keys()) - self._reported):
            old, new = self._usual.get(name), fields.get(name)
            if form(old) != form(new) and name.removesuffix("_mask") not in self._reported:
                self._reported.add(name)
                is_longer = widths and old and new and new[0][1:2] > (max(widths),)
                repair = (
                    "Give `buckets` a list that reaches it."
                    if is_longer
                    else "Keep it the same, or pad it with `ragged`."
                )
                change = f"the field {name!r} is {outline(new)}, and was {outline(old)}"
                self._display.warn(f"Compiling again at step {step + 1:,}: {change}. {repair}")

    def trained(self, seconds: float) -> None:
        self._window.seconds += seconds
        total = self._total
        total.seconds += seconds
        if not self._has_hinted and total.waited > max(_HINT_SECONDS, _HINT_SHARE * total.seconds):
            self._has_hinted = True
            more = (
                f"More `workers` than {self._workers}" if self._workers else "Setting `workers` to 2 or more"
            )
            more = "A faster stream" if self._feed.pipeline.source.size is None and self._workers else more
            share = total.waited / total.seconds
            self._display.warn(f"Training waits for data {share:.0%} of the time. {more} may speed it up.")

    def performance(self) -> Row:
        window, self._window = self._window, _Waiting()
        if not window.fills or not window.seconds:
            return {}
        row = {"perf/data_wait": round(min(window.waited / window.seconds, 1), 4)}
        return row | (
            {"perf/queue_fill": round(sum(window.fills) / len(window.fills), 4)} if self._workers else {}
        )


class _Waiting:
    def __init__(self) -> None:
        self.waited = self.seconds = 0.0
        self.fills: list[float] = []
