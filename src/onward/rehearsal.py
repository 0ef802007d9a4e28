"""Tries out everything that a run will do, so that a mistake shows at the start and changes nothing."""

from onward.data.feed import Feed
from onward.data.sources import spec_of
from onward.engine.learner import Learner
from onward.errors import UsageError, suggest
from onward.plan import Plan


def rehearse(learner: Learner, plan: Plan, feed: Feed) -> None:
    """Nothing compiled here is compiled again."""
    batch = feed.batch(learner.step)
    names = ["lr", *(f"train/{name}" for name in learner.compile_update(batch))]
    for evaluation in plan.evaluations:
        # The last batch may be short, and so takes a program of its own.
        indices = sorted({0, evaluation.batches - 1})
        batches = (evaluation.source.batch_in_order(i, evaluation.batch_size, learner.seed) for i in indices)
        try:
            with evaluation.source.compared_with(spec_of(batch), learner.seed):
                names += [f"{evaluation.name}/{name}" for name in learner.evaluate(batches)]
        except Exception as error:
            error.add_note(f"Onward was trying out the evaluation set {evaluation.name!r} before training.")
            raise
    if plan.calls:
        return  # Any name may yet come from a callback.
    for key, watched in plan.watched().items():
        if watched.metric not in names:
            near = [name for name in reversed(names) if name.endswith(f"/{watched.metric}")]
            repair = f"Did you mean {near[0]!r}?" if near else suggest(watched.metric, names)
            raise UsageError(f"the run logs no metric named {watched.metric!r}. {repair}", key)
