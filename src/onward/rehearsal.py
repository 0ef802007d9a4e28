"""Tries out everything that a run will do, so that a mistake shows at the start and changes nothing."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onward.chunking import Chunking
from onward.data.feed import Feed
from onward.data.intake import Reader
from onward.engine import passes
from onward.engine.learner import Learner
from onward.engine.report import Report
from onward.errors import UsageError, suggest
from onward.inference import beside
from onward.metrics import Statistic
from onward.plan import Plan
from onward.totals import Totals

_LONGEST_TEXT = 300_000  # TensorBoard takes seconds to show more.


@dataclass(frozen=True)
class Rehearsal:
    lowered: Any  # The update.
    compile_seconds: float
    updates_per_dispatch: int

    @property
    def report(self) -> Report:
        """The outline of an update's."""
        return self.lowered.out_info[1]  # type: ignore[no-any-return]

    def program_text(self) -> str:
        text = self.lowered.compiler_ir().operation.get_asm(large_elements_limit=16)
        rest = "\n... `onward export --what train-step` writes all of it." * (len(text) > _LONGEST_TEXT)
        return f"{text[:_LONGEST_TEXT]}{rest}"


def rehearse(
    learner: Learner, plan: Plan, chunking: Chunking, feed: Feed, readers: Mapping[str, Reader]
) -> Rehearsal:
    """Nothing compiled here is compiled again. Other buckets are compiled as they come."""
    batch, began = feed.batch(learner.step), time.monotonic()
    capacity = chunking.capacity(batch.fields)
    (lowered := learner.trace_update(chunking.packed(batch.fields)).lower()).compile()
    rehearsal = Rehearsal(lowered, time.monotonic() - began, capacity)
    report = rehearsal.report
    tallies = report["tallies"]
    names = ["lr", "grad_norm", *(f"train/{name}" for name in tallies)]
    # What a statistic finishes as is known only once there are sums.
    statistics = tuple(f"train/{name}/" for name, tally in tallies.items() if isinstance(tally, Statistic))
    if plan.settings.log.examples:
        beside(batch.identity, report["examples"])
    for evaluation in plan.evaluations:
        reader = readers[evaluation.name]
        batches = (each.fields for each in reader.ends())
        state, totals = learner.seen_as(evaluation.ema), Totals()
        try:
            with reader.compared_with(feed.spec()):
                for tallies, *_ in passes.evaluate(learner.program, state, batches, learner.context):
                    totals.add(tallies)
            names += totals.numbers(f"{evaluation.name}/")
        except Exception as error:
            error.add_note(f"Onward was trying out the evaluation set {evaluation.name!r} before training.")
            raise
    if plan.calls:
        return rehearsal  # Any name may yet come from a callback.
    for key, watched in plan.watched().items():
        if watched.metric not in names and not watched.metric.startswith(statistics):
            near = [name for name in reversed(names) if name.endswith(f"/{watched.metric}")]
            repair = f"Did you mean {near[0]!r}?" if near else suggest(watched.metric, names)
            raise UsageError(f"the run logs no metric named {watched.metric!r}. {repair}", key)
    return rehearsal
