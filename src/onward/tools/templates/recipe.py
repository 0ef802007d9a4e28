"""What a template decides, and the `config.yaml` and `model.py` that follow from it."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from onward.data.settings import Split
from onward.tools.templates.dataset import Dataset
from onward.tools.templates.literals import as_yaml
from onward.tools.templates.project import fill
from onward.tools.templates.targets import Target

_MIN_BATCH_SIZE = 8
_MIN_STEPS = 200
_EVALUATIONS = 10
_IMPORTS = {"jax": "import jax\n", "jnp": "import jax.numpy as jnp\n", "np": "import numpy as np\n"}


class Setting(NamedTuple):
    """One key of the config, with the sentence that explains it."""

    key: str
    value: object
    comment: str = ""


class Budget(NamedTuple):
    """How much training a kind of model gets.

    Attributes:
        max_batch_size: The batch size grows with the dataset up to this.
        epochs: The number of epochs for 1,000 examples. It falls with the square root of their number.
        max_epochs: The most epochs, unless a tiny dataset needs more to reach a useful number of steps.
    """

    max_batch_size: int
    epochs: int
    max_epochs: int


@dataclass
class Recipe:
    """A template's design for one dataset.

    Attributes:
        network: Python code that defines the class `Net`.
        arguments: The arguments of `Net` that the config gives.
        target: What the network predicts, and its loss.
        size: The number of examples, before any is split off for validation.
        budget: How much to train.
        reading: The reader's options, which go under `data.train`.
        loading: Further keys of `data`.
        prepare: Python code that defines the function `prepare`, if the batches need one.
    """

    network: str
    arguments: list[Setting]
    target: Target
    size: int
    budget: Budget
    reading: list[Setting] = field(default_factory=list)
    loading: list[Setting] = field(default_factory=list)
    prepare: str = ""


def validation_split(size: int) -> Split:
    """Returns the split for this many examples. It has its own seed, so that runs can be compared."""
    if size < 10_000:
        share = 0.2
    elif size < 200_000:
        share = 0.1
    else:
        share = 0.02
    return Split.parse({"val": share, "seed": 0})


def model_text(recipe: Recipe) -> str:
    """Returns the content of `model.py`."""
    sections = [recipe.network, recipe.target.code, recipe.prepare]
    code = "\n\n\n".join(section.strip() for section in sections if section)
    imports = "".join(line for name, line in _IMPORTS.items() if re.search(rf"\b{name}\.", code))
    gap = "\n" if code.startswith("class ") else ""
    return fill("model.py", imports=imports, code=gap + code)


def config_text(recipe: Recipe, dataset: Dataset) -> str:
    """Returns the content of `config.yaml`, and adds a note about the training to the dataset's notes."""
    data, size = datasets_block(dataset, recipe.size, recipe.reading)
    batch_size, epochs = _plan(size, recipe.budget)
    data += [Setting("batch_size", batch_size), *recipe.loading]
    if recipe.prepare:
        data.append(Setting("preprocess", "model.py:prepare"))
    note_training(dataset, epochs, size, batch_size, held_out=recipe.size - size)
    return fill(
        "config.yaml",
        duration=in_epochs(epochs),
        arguments=as_block(recipe.arguments),
        loss=recipe.target.loss,
        data=as_block(data),
        every=in_epochs(math.ceil(epochs / _EVALUATIONS)),
    )


def datasets_block(dataset: Dataset, size: int, reading: list[Setting]) -> tuple[list[Setting], int]:
    """Returns the keys `train`, `split` and `eval`, and how many of `size` examples are left to train on."""
    data = [Setting("train", [*_settings(dataset.block("train")), *reading])]
    if "val" not in dataset.parts:
        split = validation_split(size)
        size -= max(1, round(split.shares["val"] * size))
        comment = "This share of the examples is held out for validation."
        data.append(Setting("split", split.shares | {"seed": split.seed}, comment))
    held_out = [Setting(part, dataset.block(part)) for part in dataset.parts if part != "train"]
    if held_out:
        data.append(Setting("eval", held_out))
    return data, size


def note_training(dataset: Dataset, epochs: int, size: int, batch_size: int, held_out: int) -> None:
    """Tells the user how long training takes, and what it is validated on."""
    validation = f"the other {held_out:,}"
    if "val" in dataset.parts:
        validation = repr(dataset.parts["val"].split or dataset.parts["val"].path.name)
    training = f"Training takes {in_epochs(epochs)} over {size:,} examples, in batches of {batch_size}"
    dataset.notes.append(f"{training}, and validates on {validation}.")


def _plan(size: int, budget: Budget) -> tuple[int, int]:
    """Returns the batch size and the number of epochs for this many training examples."""
    near_root = 2 ** round(math.log2(size) / 2)
    batch_size = min(max(near_root, _MIN_BATCH_SIZE), budget.max_batch_size, size)
    epochs = min(round(budget.epochs * math.sqrt(1000 / size)), budget.max_epochs)
    fewest_epochs = math.ceil(_MIN_STEPS / (size // batch_size))
    return batch_size, max(epochs, fewest_epochs)


def in_epochs(count: int) -> str:
    return "1 epoch" if count == 1 else f"{count} epochs"


def _settings(values: dict[str, object]) -> list[Setting]:
    return [Setting(key, value) for key, value in values.items()]


def as_block(settings: list[Setting], indent: str = "  ") -> str:
    """Spells the keys of a block. A value that is a list of settings becomes a block of its own."""
    lines = []
    for key, value, comment in settings:
        if isinstance(value, list) and isinstance(value[0], Setting):
            lines += [f"{indent}{key}:", as_block(value, indent + "  ")]
            continue
        line = f"{indent}{key}: {as_yaml(value)}"
        lines.append(f"{line:<30}  # {comment}" if comment else line)
    return "\n".join(lines)
