"""The dry run before training, and the search for what is not finite after a divergence."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.data.intake import Reader
from onward.data.loader import Feed
from onward.engine import evaluation as passes
from onward.engine.learner import Learner
from onward.engine.state import Report
from onward.errors import NonFiniteError, UsageError, listing, suggest
from onward.metrics import Statistic, Totals
from onward.train.inference import beside
from onward.train.plan import Plan
from onward.train.queue import Chunking
from onward.utils.distributed import whole
from onward.utils.trees import is_floating, named_leaves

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


class WeightCheck:
    """The update refuses a bad loss or gradient, but an optimizer can spoil a good one, as by 0 / 0.

    Looking for that at each step would cost a copy of the state, so it is looked for before each save.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._intended = set(learner.nonfinite_weights())  # Such as a mask of -inf.

    def __call__(self) -> None:
        if spoilt := [name for name in self._learner.nonfinite_weights() if name not in self._intended]:
            raise NonFiniteError(
                f"Training diverged by step {self._learner.step}. From finite gradients, the optimizer made "
                f"weights that are not finite: {listing(spoilt, 5)}.\n"
                "They were not saved. Lower the rate, raise the optimizer's eps, or keep weights in float32."
            )


def explain_divergence(learner: Learner, feed: Feed, skips_allowed: int) -> NonFiniteError:
    """Works out the halted update again, from the state that it left untouched."""
    step = learner.step
    feed.close()
    batch, identity, *_ = feed.batch(step)
    indices = identity["index"]
    bad = learner.diagnose(batch)
    tensors = bad["scalars"]
    if bad["gradients"]:
        tensors.append(f"the gradient of {listing(bad['gradients'], 5)}")
    elif bad["buffers"]:
        tensors.append(f"the new value of {listing(bad['buffers'], 5)}")
    after = f", after {skips_allowed} skipped steps in a row" if skips_allowed else ""
    lines = [f"Training diverged at step {step + 1}{after}. Not finite: {', and '.join(tensors)}."]
    for name, rows in jax.device_get(jax.tree.map(whole, named_leaves(batch))).items():
        if is_floating(rows) and (spoilt := ~np.isfinite(rows).reshape(len(indices), -1).all(1)).any():
            examples = listing(np.sort(indices[spoilt]), 20)
            lines.append(f"The field {name!r} is not finite in these examples: {examples}.")
    if len(lines) == 1 and tensors == ["the loss"]:
        lines.append("Check the labels: JAX answers an index that is out of range with NaN.")
    lines.append(f"The batch holds these examples: {listing(np.sort(indices), 256)}.")
    skipping = "raise nonfinite_limit" if skips_allowed else "set nonfinite to 'skip'"
    lines.append(f"The weights are those of step {step}. Mend the data, lower the rate, or {skipping}.")
    return NonFiniteError("\n".join(lines))
