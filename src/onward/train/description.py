"""Describes a run that is about to start. A resumed run, and each process of a group, is compared by this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onward.data.eval_loader import count_batches
from onward.data.sources import Source
from onward.engine.loss import UserFunction
from onward.engine.phases import PhasedStep
from onward.engine.step import TrainStep
from onward.optim.optimizers import Optimizer
from onward.runs.changes import CHECKSUM, flatten
from onward.runs.environment import describe_environment
from onward.runs.project import Project
from onward.runs.record import Record
from onward.settings import Settings
from onward.train.plan import Plan
from onward.train.tasks import EvalTask
from onward.utils.signatures import function_name
from onward.utils.user_code import Definition, bound_arguments, constants_of, find_definitions, texts_of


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
    # The order of a mapping isn't compared, but here it decides the result.
    if isinstance(train_step, PhasedStep):
        settings["phases"] = {"(order)": list(train_step.objective.phases)}
    if len(trainer.unfreeze) > 1:
        settings["unfreeze"]["(order)"] = list(trainer.unfreeze)
    return flatten(settings) | flatten(project.settings if project else _settings_in_sight(train_step, plan))


def describe_run(
    train_step: TrainStep,
    plan: Plan,
    settings: dict[str, Any],
    project: Project | None,
    model_code: Sequence[Definition],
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
    device = train_step.placement.mesh.local_devices[0]
    if project:
        record.environment = describe_environment(devices, device, project.sources, project.folder)
        record.project = {"folder": str(project.folder), **project.notes}
    else:
        code = _code_in_sight(train_step, plan, model_code)
        record.environment = describe_environment(devices, device, code, Path())
    record.environment["deterministic"] = train_step.objective.settings.deterministic
    record.environment["matmul_precision"] = train_step.matmul_precision
    return record


def format_2_checksums(plan: Plan) -> dict[str, str | None]:
    """What format 2 would have recorded of the plan's datasets, by the keys of the settings."""
    sources = {"data.train": plan.data.source}
    sources |= {f"data.eval.{task.set_name}": task.source for task in plan.evaluations}
    return {f"{key}.{CHECKSUM}": source.format_2_checksum() for key, source in sources.items()}


def _identity(source: Source) -> dict[str, object]:
    return {"(examples)": source.size, CHECKSUM: source.checksum()}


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
    rates = train_step.learning_rates(steps, plan.largest_batch)
    return {str(step): float(f"{rate:.5g}") for step, rate in rates.items()}


def _settings_in_sight(train_step: TrainStep, plan: Plan) -> dict[str, Any]:
    """Without a config: the optimizer's arguments, the loss's plain ones, and the names of the stages."""
    settings: dict[str, Any] = {
        "data": {stage.role: function_name(stage.function) for stage in plan.data.stages}
    }
    if not isinstance(train_step, PhasedStep):
        return _describe_update(train_step.objective.loss, train_step.optimizer) | settings
    phases = train_step.objective.phases
    settings["phases"] = {
        name: _describe_update(phase.loss, phase.optimizer)
        | {"train_only": phase.train_only, "repeat": phase.repeat}
        for name, phase in phases.items()
    }
    return settings


def _describe_update(loss: UserFunction, optimizer: Optimizer | None) -> dict[str, Any]:
    function = loss.function
    bound = vars(function) if isinstance(function, Settings) else getattr(function, "keywords", {})
    plain = {name: value for name, value in bound.items() if isinstance(value, int | float | str)}
    if isinstance(function, Settings):
        plain["class_weight"] = bound.get("class_weight")
    return {"optimizer": optimizer.settings if optimizer else None, "loss": plain}


def _code_in_sight(train_step: TrainStep, plan: Plan, model_code: Sequence[Definition]) -> dict[str, bytes]:
    """Without a config: the text of the user's code that training can reach."""
    functions = {f"the {loss.role}": loss.function for loss in train_step.losses}
    functions |= {stage.role: stage.function for stage in plan.data.stages}
    training = find_definitions([*functions.values(), *model_code, plan.data.source])
    # A callback's constants often differ from start to start, such as the time at which it began.
    callbacks = find_definitions(task.function for task in plan.callbacks)
    code = texts_of([*training, *callbacks]) | constants_of(training)
    for role, function in functions.items():
        # A built-in loss is compared as a setting.
        arguments = b"" if isinstance(function, Settings) else bound_arguments(function)
        if arguments:
            code[f"the arguments of {role}"] = arguments
    return code
