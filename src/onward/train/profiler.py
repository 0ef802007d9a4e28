"""Traces a range of a run's steps, and works out where their time went."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path

import jax

from onward.data.pipeline import Batch
from onward.engine.flops import count_flops
from onward.logs.display import Display
from onward.logs.profiles import Profile, costliest_operations, newest_trace
from onward.runs.folder import RunFolder
from onward.train.chunking import Chunking
from onward.train.core import TrainerCore
from onward.train.plan import Plan
from onward.utils.trees import PyTree

Interval = tuple[float, float]


class Profiler:
    """It does nothing outside `log.profile`, and a failure to trace never ends the run."""

    def __init__(
        self,
        core: TrainerCore,
        plan: Plan,
        chunking: Chunking,
        folder: Path | None,
        compiling: float,
        display: Display,
    ) -> None:
        """Without a `folder`, as in all processes of a group but the leader, it traces nothing."""
        self._core = core
        self._plan = plan
        self._folder = RunFolder(folder).tensorboard if folder else None
        self._display = display
        self._range = plan.settings.log.profile if folder else None
        if self._range and self._range[0] > plan.total_steps:
            display.warn(
                f"log.profile begins after the run ends at step {plan.total_steps:,}, so nothing is traced. "
                "Choose earlier steps."
            )
        self._chunking = chunking
        self._compiling = compiling
        self._first: int | None = None  # Set while it is tracing.
        self._phases: dict[str, list[Interval]] = defaultdict(list)
        self._compilations: list[Interval] = []
        self._shapes: Counter[Hashable] = Counter()
        self._batches: dict[Hashable, PyTree] = {}  # One of each shape.
        self._waited = 0.0

    def reached(self, step: int) -> dict[str, str]:
        """Called before the updates that follow `step`. After the range's last, it returns the summary."""
        if self._range and self._first is None and self._range[0] - 1 <= step < self._range[1]:
            self._start(step)
        return self.finish(step) if self._range and step >= self._range[1] else {}

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        if self._first is None:
            yield
            return
        began = time.time()  # The clock of JAX's own events.
        with jax.profiler.TraceAnnotation(f"onward {name}"):
            yield
        self._phases[name].append((began, time.time()))

    def saw(self, batch: Batch, waited: float) -> None:
        if self._first is not None:
            fields = batch.part(0).fields
            shapes = tuple(leaf.shape for leaf in jax.tree.leaves(fields))
            self._shapes[shapes] += batch.steps
            self._batches.setdefault(shapes, fields)
            self._waited += waited

    def _start(self, step: int) -> None:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host down several times.
        with self._harmless():
            jax.profiler.start_trace(str(self._folder), create_perfetto_trace=True, profiler_options=options)
            jax.monitoring.register_event_time_span_listener(self._note_compilation)
            self._first = step

    def _note_compilation(self, event: str, start_time: float, end_time: float, **_: object) -> None:
        if event.startswith("/jax/core/compile/"):
            self._compilations.append((start_time, end_time))

    def finish(self, step: int) -> dict[str, str]:
        """Ends a trace that is under way, and returns its summary."""
        first = self._first
        if first is None or not self.close() or step == first:
            return {}
        assert self._folder is not None
        with self._harmless():
            profile = self._summary(first, step, newest_trace(self._folder))
            profile.write()
            self._display.say(str(profile))
            return {"profile": str(profile)}
        return {}

    def close(self) -> bool:
        """Whether a trace was written."""
        if self._first is not None:
            self._first = self._range = None
            jax.monitoring.unregister_event_time_span_listener(self._note_compilation)
            with self._harmless():
                jax.profiler.stop_trace()
                return True
        return False

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._display.warn(f"Profiling failed, but training continues. {type(error).__name__}: {error}")
            self._range = None

    def _summary(self, first: int, last: int, trace: Path) -> Profile:
        plan = self._plan
        steps = last - first
        compiling = _merged(self._compilations)
        seconds = {name: _length(spans) - _overlap(spans, compiling) for name, spans in self._phases.items()}
        # Histograms are taken between updates.
        not_training = _merged([*compiling, *self._phases["evaluation"]])
        training = _length(self._phases["training"]) - _overlap(self._phases["training"], not_training)
        data = min(self._waited, training) / steps
        per_update: dict[str, float | None] = {"data": data, "compute": training / steps - data}
        # One log row or save stands for its whole period, which the range may be much shorter than.
        between_saves = plan.save.steps or (plan.save.seconds or 0) * steps / training
        periodic = {}
        for name, period in {"logging": plan.log_every, "saving": between_saves}.items():
            per_update[name] = None
            if self._phases[name]:
                periodic[name] = {
                    "seconds": seconds[name] / len(self._phases[name]),
                    "every": max(1, round(period)),
                }
                per_update[name] = periodic[name]["seconds"] / periodic[name]["every"]
        traced = {shapes: self._chunking.trace(batch) for shapes, batch in self._batches.items()}
        flops = (
            sum(count_flops(traced[shapes].jaxpr.jaxpr) * count for shapes, count in self._shapes.items())
            / steps
        )
        commonest, _ = self._shapes.most_common(1)[0]
        program = traced[commonest].lower().compile().as_text() or ""
        return Profile(
            steps=[first + 1, last],
            devices=self._core.placement.describe(),
            compile_seconds=self._compiling + _length(compiling),
            seconds_per_update=per_update,
            periodic=periodic,
            evaluation_seconds=seconds.get("evaluation", 0.0),
            flops_per_update=flops,
            flops_per_second=flops / per_update["compute"] if per_update["compute"] else None,
            operations=costliest_operations(trace, program, steps),
            trace=str(trace),
        )


def _merged(spans: list[Interval]) -> list[Interval]:
    """Tracing one function includes tracing those that it calls."""
    merged: list[Interval] = []
    for began, ended in sorted(spans):
        if merged and began <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], ended)
        else:
            merged.append((began, ended))
    return merged


def _length(spans: list[Interval]) -> float:
    return sum(ended - began for began, ended in spans)


def _overlap(spans: list[Interval], others: list[Interval]) -> float:
    return sum(max(0, min(span[1], other[1]) - max(span[0], other[0])) for span in spans for other in others)
