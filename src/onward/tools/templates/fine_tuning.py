"""What the templates for text share: a project that is only a config, for a pretrained model."""

import importlib.util
from dataclasses import dataclass

from onward.data.readers.table_options import TABLE_FORMATS
from onward.data.text.source import Texts
from onward.errors import UsageError
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.project import Project, fill
from onward.tools.templates.recipe import Setting, as_block, datasets_block, in_epochs, note_training

_LARGE_DATASET = 10_000  # From this many examples on, a single epoch is enough.
_EPOCHS = 3


@dataclass
class FineTuning:
    """A template's design for one dataset of text.

    Attributes:
        file: The name of the config's template among the `files`.
        model: The Hub address of the model and its tokenizer.
        size: The number of examples, before any is split off for validation.
        batch_size: The largest batch size.
        reading: The reader's options beside `tokenizer`.
        values: What else the config's template has placeholders for.
    """

    file: str
    model: str
    size: int
    batch_size: int
    reading: list[Setting]
    values: dict[str, str]

    def project(self, dataset: Dataset) -> Project:
        """Returns the project, and adds notes about it to the dataset's."""
        reading = [Setting("tokenizer", self.model), *self.reading]
        data, size = datasets_block(dataset, self.size, reading)
        if size < 1:
            raise UsageError(f"{dataset.name} has too few examples to validate on some. Add more.", KEY)
        batch_size = min(self.batch_size, size)
        data.append(Setting("batch_size", batch_size))
        epochs = 1 if size >= _LARGE_DATASET else _EPOCHS
        note_training(dataset, epochs, size, batch_size, held_out=self.size - size)
        dataset.notes.append(f"The first run downloads {self.model}. To use another model, edit the config.")
        if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
            dataset.notes.append("Before you train, install Onward's `transformers` extra.")
        values = {"model": self.model, "duration": in_epochs(epochs), "data": as_block(data)}
        warmup = max(1, epochs * (size // batch_size) // 10)
        config = fill(self.file, **values, **self.values, warmup=warmup)
        return Project({"config.yaml": config.encode()}, dataset.inputs, notes=dataset.notes)


def read_texts(dataset: Dataset, max_length: int) -> Texts:
    """Opens the training data as text. Nothing is tokenized, and so nothing is downloaded."""
    if dataset.format not in TABLE_FORMATS:
        problem = f"this template takes a JSON Lines, CSV or Parquet file, but {dataset.name} is not one."
        raise UsageError(f"{problem} Remove --template to have one chosen for this data.", KEY)
    target = {"target": dataset.target} if dataset.target else {}
    texts = dataset.read("train", max_length=max_length, **target)
    assert isinstance(texts, Texts)
    return texts


def length_setting(max_length: int) -> Setting:
    return Setting("max_length", max_length, "Longer examples are truncated to this many tokens.")
