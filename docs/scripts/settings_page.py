"""Makes the settings reference from the settings' declarations."""

import json

from pydantic.fields import FieldInfo

from onward.config.pretrained import Pretrained
from onward.config.schema import LEADING_KEYS, Config
from onward.duration import Span
from onward.engine.settings import PhaseSettings, TrainerSettings
from onward.optim.settings import Recipe

INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page. To change a row, edit the setting's declaration in the source code. -->

This page lists every key of a [config file](../guides/config.md). A dot stands for nesting, so
`checkpoint.keep` is written as `checkpoint: {keep: 3}` in a config, and as `checkpoint={"keep": 3}` in
Python.

Write a duration or an interval as `500 steps` or `10 epochs`. A number without a unit counts steps.
Checkpoint intervals can also be given in `seconds`, `minutes`, `hours` or `days`. `time_limit` takes only
these units of time.
"""

# Each section's title, and how its settings are passed in Python.
SECTIONS = {
    "Model and loss": "In Python, these are arguments of `Trainer`, except that `predict` is passed to "
    "`Trainer.predict`.",
    "Data": "In Python, `preprocess` is an argument of `Trainer`, and `split` is done with "
    "`onward.split_data`. The others are arguments of `fit`, except for `dir`, which exists only in configs.",
    "Optimizer": "In Python, these are arguments of `onward.optimizer`.",
    "Training loop": "In Python, these are arguments of `fit`.",
    "Evaluation": "In Python, these are arguments of `onward.EvalSet`.",
    "Logging": "In Python, pass these to `fit` as the dict `log`.",
    "Checkpoints": "In Python, pass these to `fit` as the dict `checkpoint`.",
    "Pretrained weights": "In Python, these are arguments of `Trainer.warm_start`.",
    "Freezing, regularization, memory and devices": "In Python, these are arguments of `Trainer`.",
    "Command line only": "These apply to the whole process, so they have no Python equivalent.",
}
SECTION_OF_KEY = {
    **dict.fromkeys(TrainerSettings.model_fields, "Freezing, regularization, memory and devices"),
    **dict.fromkeys(["seed", "model", "loss", "phases", "predict", "state", "context"], "Model and loss"),
    **dict.fromkeys(["gpu_memory", "stall_timeout"], "Command line only"),
    "data": "Data",
    "optimizer": "Optimizer",
    "eval": "Evaluation",
    "log": "Logging",
    "checkpoint": "Checkpoints",
    "warm_start": "Pretrained weights",
}


def render() -> str:
    """Returns the page as Markdown."""
    rows: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for key, field in _settings().items():
        title = SECTION_OF_KEY.get(_top_level(key), "Training loop")
        rows[title].append(f"| `{key}` | {_default(key, field)} | {field.description} |")
    lines = [INTRODUCTION]
    for title, in_python in SECTIONS.items():
        lines += [f"## {title}", "", in_python, "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
        lines += [*rows[title], ""]
    return "\n".join(lines)


def _settings() -> dict[str, FieldInfo]:
    """Every setting that holds a value and not a block of other settings, by its dotted key."""
    declared = [*Config.walk(), *Recipe.walk("optimizer."), *Pretrained.walk("model.")]
    declared += [(f"phases.NAME.{name}", field) for name, field in PhaseSettings.model_fields.items()]
    fields = {key: field for key, field in declared if key == "optimizer.use" or not key.endswith(".use")}
    blocks = {key.rpartition(".")[0] for key in fields} - {"model"}
    order = [*LEADING_KEYS, *Config.model_fields]
    keys = sorted(fields, key=lambda key: order.index(_top_level(key)))
    return {key: fields[key] for key in keys if key not in blocks}


def _top_level(key: str) -> str:
    return key.partition(".")[0]


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        # A key inside an optional block is needed only if that block is given.
        is_needed = Config.model_fields[_top_level(key)].is_required() and key != "model.source"
        return "required" if is_needed else ""
    if field.default in (None, {}, []):
        return ""
    if isinstance(field.default, str | Span):
        return f"`{field.default}`"
    return f"`{json.dumps(field.default)}`"
