"""Tries out everything that a run will do, so that a mistake shows at the start and changes nothing."""

from collections.abc import Mapping

from onward.data.feed import Feed
from onward.data.intake import Reader
from onward.engine import passes
from onward.engine.learner import Learner
from onward.errors import UsageError, suggest
from onward.inference import beside
from onward.metrics import Statistic
from onward.plan import Plan
from onward.totals import Totals


def rehearse(learner: Learner, plan: Plan, feed: Feed, readers: Mapping[str, Reader]) -> None:
    """Nothing compiled here is compiled again. Other buckets are compiled as they come."""
    batch = feed.batch(learner.step)
    report = learner.compile_update(batch.fields)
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
                for tallies, _ in passes.evaluate(learner.program, state, batches, learner.context):
                    totals.add(tallies)
            names += totals.numbers(f"{evaluation.name}/")
        except Exception as error:
            error.add_note(f"Onward was trying out the evaluation set {evaluation.name!r} before training.")
            raise
    if plan.calls:
        return  # Any name may yet come from a callback.
    for key, watched in plan.watched().items():
        if watched.metric not in names and not watched.metric.startswith(statistics):
            near = [name for name in reversed(names) if name.endswith(f"/{watched.metric}")]
            repair = f"Did you mean {near[0]!r}?" if near else suggest(watched.metric, names)
            raise UsageError(f"the run logs no metric named {watched.metric!r}. {repair}", key)
