"""The command that writes a starter project: `init`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli.common import as_argument, print_note
from onward.errors import UsageError, listing, suggest
from onward.tools.templates import TASKS, TEMPLATES

if TYPE_CHECKING:
    from onward.tools.templates.project import Project


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write the project to.")],
    template: Annotated[
        str | None,
        typer.Option(metavar="|".join(TEMPLATES), help="The kind of project. By default, --data decides."),
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Your own file or folder. It is not copied or changed.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of a table, or the array, to predict.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(TASKS), help="What to predict. By default, the target's values decide."
        ),
    ] = None,
) -> None:
    """Write a starter project that is ready to train.

    With --data, the model and the config are made for your own table, images or sequences. For labelled
    text and for chats, the config fine-tunes a pretrained model. With only --template, the project comes with
    a small sample dataset of that kind. With neither, it classifies points on three spirals. No existing file
    is ever overwritten.

    \b
    Example:
      onward init churn --data customers.csv --target left
    """
    if template is not None and template not in TEMPLATES:
        raise UsageError(f"{template!r} is unknown. {suggest(template, TEMPLATES)}", "--template")
    if task is not None and task not in TASKS:
        raise UsageError(f"{task!r} is unknown. {suggest(task, TASKS)}", "--task")
    if data == "":
        raise UsageError("the path is empty. Give the file or folder that has your data.", "--data")
    if data is None and (target is not None or task is not None):
        raise UsageError("--target and --task describe your own data. Add --data PATH, or remove them.")

    project = _make_project(folder, template, data, target, task)
    project.write(folder)
    print_note(f"Wrote {listing(project.names)} to {folder}.")
    for note in project.notes:
        print_note(f"- {note}")
    print_note("\nNext, train the model, evaluate it and make predictions:")
    for command in _next_commands(folder, project):
        print_note(f"  {shlex.join(command)}")


def _make_project(
    folder: Path, template: str | None, data: str | None, target: str | None, task: str | None
) -> "Project":
    if template is None and data is None:
        from onward.tools.templates.project import default_project

        return default_project()

    from onward.tools.templates.build import project_for, sample_project
    from onward.tools.templates.dataset import Dataset

    if data is not None:
        return project_for(Dataset(data, folder, target, task), template)
    return sample_project(str(template))


def _next_commands(folder: Path, project: "Project") -> list[list[str]]:
    from onward.config.jobs import run_name

    config = folder / "config.yaml"
    run = f"runs/{run_name(config)}"
    inputs = project.inputs if "://" in project.inputs else as_argument(folder / project.inputs)
    return [
        ["onward", "train", as_argument(config)],
        ["onward", "eval", run, "--checkpoint", "best"],
        ["onward", "predict", run, inputs, "--checkpoint", "best", "--out", project.outputs],
    ]
