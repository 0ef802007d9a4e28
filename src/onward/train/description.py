"""Describes a run that is about to start. A resumed run, and each process of a group, is compared by this."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from onward.data.eval_loader import count_batches
from onward.data.sources import Source
from onward.engine.step import TrainStep
from onward.runs.changes import flatten
from onward.runs.environment import describe_environment
from onward.runs.project import Project
from onward.runs.record import Record
from onward.settings import Settings
from onward.train.plan import Plan
from onward.train.tasks import EvalTask
from onward.utils.signatures import function_name


def describe_settings(train_step: TrainStep, plan: Plan, project: Project | None) -> dict[str, Any]:
    """The run's settings by dotted key, under the config file's names.

    The trainer's defaults and the switches that are off count as not set, so that a run from before a
    setting existed shows no change.
    """
    trainer = train_step.objective.settings
    chosen = {*trainer.model_dump(exclude_defaults=True), "microbatches"} - {"seed"}
    settings = {"seed": plan.data.seed, **trainer.model_dump(include=chosen), **plan.settings.recorded()}
    settings["log"]["examples"] = plan.settings.log.examples or None
    settings["data"] = plan.data.settings.recorded() | {
        "ragged": plan.data.settings.ragged or None,
        "train": _identity(plan.data.source),
        "eval": {task.set_name: _identity(task.source) for task in plan.evaluations},
    }
    settings["eval"] = {task.set_name: _describe_evaluation(task) for task in plan.evaluations}
    settings["callbacks"] = [
        f"{function_name(task.function)} every {task.every} steps" for task in plan.callbacks
    ]
    return flatten(settings) | flatten(project.settings if project else _settings_in_sight(train_step, plan))


def describe_run(
    train_step: TrainStep, plan: Plan, settings: dict[str, Any], project: Project | None
) -> Record:
    """The record that goes into `run.json`."""
    devices = train_step.placement.describe()
    record = Record(
        seed=plan.data.seed,
        total_steps=plan.total_steps,
        steps_per_epoch=plan.steps_per_epoch,
        settings=settings,
        schedule=_sample_schedule(train_step, plan),
    )
    if project:
        record.environment = describe_environment(devices, project.sources, project.folder)
        record.project = {"folder": str(project.folder), **project.notes}
    else:
        record.environment = describe_environment(devices, _code_in_sight(train_step), Path())
    return record


def _identity(source: Source) -> dict[str, object]:
    return {"(examples)": source.size, "(checksum)": source.checksum()}


def _describe_evaluation(task: EvalTask) -> dict[str, object]:
    batches = task.settings.max_batches
    if task.source.size and task.batch_size:
        batches = count_batches(task.source.size, task.batch_size, batches)
    ema = task.settings.ema or None
    return {"every": f"{task.every} steps", "batch_size": task.batch_size, "batches": batches, "ema": ema}


def _sample_schedule(train_step: TrainStep, plan: Plan) -> dict[str, float] | None:
    """The learning rate at steps a tenth apart, rounded, which is how a changed schedule is noticed."""
    if train_step.schedule is None or not train_step.schedule.varies:
        return None
    steps = []
    step = 0
    while step < plan.total_steps:
        steps.append(step)
        step += 1 + step // 10
    rates = train_step.learning_rates(steps, max(plan.data.batch_sizes, default=1))
    return {str(step): float(f"{rate:.5g}") for step, rate in rates.items()}


def _settings_in_sight(train_step: TrainStep, plan: Plan) -> dict[str, Any]:
    """Without a config: the optimizer's arguments, the loss's plain ones, and the names of the stages."""
    loss = train_step.objective.loss.function
    bound = vars(loss) if isinstance(loss, Settings) else getattr(loss, "keywords", {})
    return {
        "optimizer": train_step.optimizer.settings if train_step.optimizer else None,
        "loss": {name: value for name, value in bound.items() if isinstance(value, int | float | str)},
        "data": {stage.role: function_name(stage.function) for stage in plan.data.stages},
    }


def _code_in_sight(train_step: TrainStep) -> dict[str, bytes]:
    """The text of the loss and of the model's class, where Python still has it."""
    code = {}
    for definition in (train_step.objective.loss.function, train_step.objective.model.model_class):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            source = inspect.getsource(getattr(definition, "func", definition))
            code[function_name(definition)] = source.encode()
    return code
