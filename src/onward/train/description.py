"""The record of a run that is about to start, which a resumed run is compared by."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from onward.data.intake import Intake
from onward.engine.learner import Learner
from onward.runs.changes import flatten
from onward.runs.destination import Project
from onward.runs.environment import describe_environment
from onward.runs.record import Record
from onward.settings import Settings
from onward.train.plan import Plan
from onward.utils.signatures import function_name


def describe_run(learner: Learner, intake: Intake, plan: Plan, project: Project | None) -> Record:
    # Defaults are left out, so that a run from before a setting existed shows no change.
    trainer = learner.program.settings
    given = trainer.model_dump(include=set(trainer.model_dump(exclude_defaults=True)) | {"microbatches"})
    settings = flatten({"seed": None} | given | plan.describe() | {"seed": learner.seed})
    settings |= flatten(project.settings if project else _settings_in_sight(learner))
    stages = [] if project else [*intake.stages, *filter(None, [plan.transform])]
    settings |= {f"data.{stage.role}": function_name(stage.function) for stage in stages}
    code, folder = (project.sources, project.folder) if project else (_code_in_sight(learner), Path())
    return Record(
        seed=learner.seed,
        total_steps=plan.total_steps,
        steps_per_epoch=plan.steps_per_epoch,
        environment=describe_environment(learner.placement.describe(), code, folder),
        settings=settings,
        schedule=flatten(learner.sample_schedule(plan.total_steps, plan.batch_size) or {}) or None,
        project={"folder": str(project.folder), **project.notes} if project else None,
    )


def _settings_in_sight(learner: Learner) -> dict[str, Any]:
    """Without a config: the optimizer's arguments, and the plain ones of a ready loss or a `partial`."""
    optimizer, loss = learner.program.optimizer, learner.program.objective.loss.function
    bound = vars(loss) if isinstance(loss, Settings) else getattr(loss, "keywords", {})
    plain = {name: value for name, value in bound.items() if isinstance(value, int | float | str)}
    return {"optimizer": optimizer and optimizer.settings, "loss": plain}


def _code_in_sight(learner: Learner) -> dict[str, bytes]:
    """The text of the loss and of the model's class, where Python still has it."""
    code = {}
    for definition in (learner.program.objective.loss.function, learner.model_class):
        with contextlib.suppress(OSError, TypeError, SyntaxError):
            source = inspect.getsource(getattr(definition, "func", definition))
            code[function_name(definition)] = source.encode()
    return code
