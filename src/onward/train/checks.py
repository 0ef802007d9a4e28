"""Finds mistakes before training, by a dry run, and explains a divergence afterwards."""

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.data.lengths import quietly
from onward.data.loader import Loader
from onward.data.schema import Spec
from onward.data.streams import Working
from onward.engine.compiled import CompiledStep
from onward.engine.state import Controls, Report
from onward.engine.step import finiteness
from onward.errors import NonFiniteError, UsageError, listing, suggest
from onward.logs.display import Display
from onward.train.chunking import Chunking
from onward.train.class_weights import settle_class_weights
from onward.train.core import TrainerCore
from onward.train.inference import example_table
from onward.train.microbatches import settle_microbatches
from onward.train.plan import Plan
from onward.utils.distributed import whole
from onward.utils.trees import Arrays, count_rows, is_floating, named_leaves

_LONGEST_TEXT = 300_000  # TensorBoard takes seconds to show more.


def check_plan(core: TrainerCore, plan: Plan, display: Display) -> None:
    """Finds what needs neither data nor a compiler."""
    if plan.batch_size:
        _check_devices(core, plan.batch_size, display)
    sizes = plan.data.batch_sizes
    microbatches = core.train_step.objective.settings.microbatches
    # This would only show at the end of the first epoch.
    if len(sizes) > 1 and microbatches != "auto" and min(sizes) % microbatches:
        raise UsageError(
            f"the DataLoader's last batch has {min(sizes)} examples, which can't be split into "
            f"{microbatches} equal microbatches. Create the DataLoader with drop_last=True.",
            "microbatches",
        )
    for pattern, step in core.train_step.thaw_steps.items():
        if step >= plan.total_steps:
            display.warn(
                f"The run ends at step {plan.total_steps:,}, so {pattern!r} stays frozen: `unfreeze` would "
                f"only train it after step {step:,}."
            )
    for tracker in plan.settings.log.trackers:
        tracker.check_installed()


def _check_devices(core: TrainerCore, batch_size: int, display: Display) -> None:
    problem = core.placement.misfit(batch_size)
    if problem and core.placement.is_chosen:
        raise UsageError(problem, "batch_size")
    if problem:  # Nobody asked for these devices, so a program that ran on one of them must still run.
        display.warn(f"{problem} Until then, every device computes the whole batch.")


def adapt_to_data(
    core: TrainerCore, loader: Loader, known: Mapping[str, Any], working: Working = quietly
) -> dict[str, Any]:
    """Settles the parts of the step that depend on the training data or on the machine.

    Returns:
        What that took time to find. A resumed run passes it as `known`, and so makes the same choices.
    """
    core.thaw()
    counts = settle_class_weights(core, loader, known.get("label_counts", {}), working)
    settle_microbatches(core, loader, known.get("microbatches"))
    findings = {"label_counts": counts, "microbatches": core.train_step.chosen_microbatches}
    return {name: found for name, found in findings.items() if found}


@dataclass(frozen=True)
class DryRun:
    """What trying out the first update has shown."""

    lowered: jax.stages.Lowered
    compile_seconds: float
    updates_per_dispatch: int
    batch_parts: int

    @property
    def report(self) -> Report:
        """The outline of an update's report."""
        return self.lowered.out_info[1]  # type: ignore[no-any-return]

    def program_text(self) -> str:
        text = self.lowered.compiler_ir().operation.get_asm(large_elements_limit=16)  # type: ignore[union-attr]
        if len(text) > _LONGEST_TEXT:
            return (
                f"{text[:_LONGEST_TEXT]}\n... To get the full program, run `onward export --what train-step`."
            )
        return str(text)


def dry_run(core: TrainerCore, plan: Plan, chunking: Chunking, loader: Loader, display: Display) -> DryRun:
    """Tries out everything that the run will do, so that a mistake shows at the start and changes nothing.

    Nothing compiled here is compiled again. Other buckets are compiled as they come.
    """
    display.detail("compiling")
    batch = loader.batch(core.step)
    began = time.monotonic()
    if plan.batch_size is None:
        # A resumed run may begin with an epoch's short last batch, which is no reason to refuse it.
        problem = core.placement.misfit(max(plan.data.batch_sizes, default=count_rows(batch.fields)))
        if problem:
            display.warn(f"{problem} Every device computes the whole of such a batch.")
    try:
        lowered = chunking.trace(batch.fields).lower()
    except (TypeError, ValueError) as error:
        if plan.batch_size and plan.data.source.may_hold_batches and _may_be_batches(loader.spec):
            error.add_note(
                f"Onward stacked {plan.batch_size} items of the data into a batch. If each item is already a "
                "batch, pass batch_size=None."
            )
        raise
    core.checks.check(core.loss_call(chunking.is_usual), batch, skips=plan.settings.skips_allowed > 0)
    _, report = lowered.out_info

    def compile_update() -> float:
        lowered.compile()
        return time.monotonic() - began

    # XLA compiles without Python's lock, so the evaluation data can be read and traced meanwhile. That is
    # only for a lone CPU: a GPU times its kernels as it compiles, and a group must compile in one order.
    with ThreadPoolExecutor(1, "onward-compile") as pool:
        compiling = pool.submit(compile_update)
        if core.placement.platform != "cpu" or core.placement.group.size > 1:
            compiling.result()
        logged = [task.dry_run(core, report, loader.spec) for task in plan.tasks]
    trial = DryRun(lowered, compiling.result(), chunking.capacity(batch.fields), chunking.parts(batch.fields))
    if plan.settings.log.examples:
        example_table(batch.identity, report["examples"])
    if None not in logged:
        _check_watched(plan, [name for names in logged for name in names or ()])
    unreached = report["unreached"]
    last_step = core.train_step.at_step(plan.total_steps - 1)
    if last_step is not core.train_step:  # A part whose gradient fails must not wait until it thaws.
        unreached = CompiledStep(last_step).one_update.eval_shape(*core.inputs(batch.fields))[1]["unreached"]
    if unreached:
        problem = f"These weights get no gradient, so they can't learn: {listing(unreached)}."
        display.warn(f"{problem} Use them in the loss, or list them in `freeze`.")
    return trial


def _may_be_batches(spec: Spec) -> bool:
    """Whether all fields of an example have the same first axis, as those of a batch do."""
    first_axes = {field.shape[:1] for field in spec.values()}
    return len(first_axes) == 1 and () not in first_axes


def _check_watched(plan: Plan, logged: list[str]) -> None:
    prefixes = tuple(name for name in logged if name.endswith("/"))
    names = [name for name in logged if name not in prefixes]
    for key, watched in plan.settings.watched.items():
        if watched.metric not in names and not watched.metric.startswith(prefixes):
            near = [name for name in names if name.endswith(f"/{watched.metric}")]
            repair = f"Did you mean {near[-1]!r}?" if near else suggest(watched.metric, names)
            group, _, metric = watched.metric.partition("/")
            if group == "train" and any(name.endswith(f"/{metric}") for name in names):
                repair = f"It needs all predictions at once, so only evaluation computes it. {repair}"
            raise UsageError(f"the run logs no metric named {watched.metric!r}. {repair}", key)


class WeightCheck:
    """The update refuses a bad loss or gradient, but an optimizer can spoil a good one, as by 0 / 0.

    Looking for that at each step would cost a copy of the state, so it is looked for before each save.
    """

    def __init__(self, core: TrainerCore) -> None:
        self._core = core
        self._intended = set(_failing(finiteness(core.state.params)))  # Such as a mask of -inf.

    def __call__(self) -> None:
        spoilt = [
            name for name in _failing(finiteness(self._core.state.params)) if name not in self._intended
        ]
        if spoilt:
            raise NonFiniteError(
                f"Training diverged by step {self._core.step}. The gradients were finite, but the optimizer "
                f"made these weights NaN or infinite: {listing(spoilt, 5)}.\nThey were not saved. Lower the "
                "learning rate, raise the optimizer's eps, or keep the weights in float32."
            )


def explain_divergence(core: TrainerCore, loader: Loader, controls: Controls) -> NonFiniteError:
    """Works out the halted update again, from the state that it left untouched.

    Raises:
        LabelError: A label is the cause.
    """
    step = core.step
    loader.close()  # Its workers have gone past this step.
    batch = loader.batch(step)
    core.checks.explain_nan(core.loss_call(in_chunks=False), batch)
    indices = batch.identity["index"]
    flags = core.compiled.finite_flags(*core.inputs(batch.fields, controls))
    tensors = _failing(flags["scalars"])
    gradients = _failing(flags["gradients"])
    buffers = _failing(flags["buffers"])
    if gradients:
        tensors.append(f"the gradient of {listing(gradients, 5)}")
    elif buffers:
        tensors.append(f"the new value of {listing(buffers, 5)}")
    skips_allowed = int(controls["skips_allowed"])
    after = f", after {skips_allowed} skipped steps in a row" if skips_allowed else ""
    lines = [
        f"Training diverged at step {step + 1}{after}. NaN or infinite values were found in "
        f"{', and '.join(tensors)}."
    ]
    for name, rows in jax.device_get(jax.tree.map(whole, named_leaves(batch.fields))).items():
        if is_floating(rows) and rows.shape[:1] == indices.shape and not np.isfinite(rows).all():
            spoilt = indices[~np.isfinite(rows).reshape(len(indices), -1).all(1)]
            lines.append(
                f"The field {name!r} is NaN or infinite in these examples: {listing(np.sort(spoilt), 20)}."
            )
    if len(lines) == 1 and tensors == ["the loss"]:
        lines.append("Check the labels: JAX returns NaN for an index that is out of range.")
    lines.append(f"The batch contains the examples with these indices: {listing(np.sort(indices), 256)}.")
    skipping = "raise nonfinite_limit" if skips_allowed else "set nonfinite to 'skip'"
    lines.append(
        f"The weights are still those of step {step}. Fix the data, lower the learning rate, or {skipping}."
    )
    return NonFiniteError("\n".join(lines))


def _failing(flags: Arrays) -> list[str]:
    return [name for name, passed in jax.device_get(flags).items() if not passed]
