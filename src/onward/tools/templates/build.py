"""Makes a project from a template, for the user's data or for the template's own sample."""

import importlib
import tempfile
from pathlib import Path
from types import ModuleType

from onward.data.readers.files import visible_files
from onward.errors import UsageError
from onward.tools.templates import TEMPLATES
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.fine_tuning import FineTuning
from onward.tools.templates.project import Project
from onward.tools.templates.recipe import config_text, model_text


def sample_project(template: str) -> Project:
    """Returns a project that includes a small dataset, which is treated just as a user's would be."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        path, target = _module(template).write_sample(folder)
        project = project_for(Dataset(str(path), folder, target, task=None), template)
        for file in visible_files(folder):
            project.files[file.relative_to(folder).as_posix()] = file.read_bytes()
    note = f"{path.name!r} is generated sample data. For your own, make a new project with --data PATH."
    project.notes.insert(0, note)
    return project


def project_for(dataset: Dataset, template: str | None) -> Project:
    """Returns a project that trains on `dataset`. Without a `template`, one is chosen that suits the data."""
    if template is None:
        template = _choose(dataset)
        dataset.notes.insert(0, f"The {template} template suits this data. To use another, add --template.")
    recipe = _module(template).design(dataset)
    if isinstance(recipe, FineTuning):
        return recipe.project(dataset)
    files = {"config.yaml": config_text(recipe, dataset).encode(), "model.py": model_text(recipe).encode()}
    outputs = "predictions.npy" if recipe.target.is_dense else "predictions.csv"
    return Project(files, dataset.inputs, outputs, dataset.notes)


def _choose(dataset: Dataset) -> str:
    for template in TEMPLATES:
        if _module(template).suits(dataset):
            return template
    problem = f"no template takes {dataset.name}, whose format is {dataset.format}."
    raise UsageError(f"{problem} Run `onward init DIR`, and set data.train in its config to this path.", KEY)


def _module(template: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{template}")
