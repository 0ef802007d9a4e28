"""The template for texts with a label: DistilBERT, with a new head."""

import contextlib
import itertools
from pathlib import Path

import numpy as np

from onward.data.readers.table_options import TABLE_FORMATS
from onward.data.readers.tables import Table
from onward.data.sources import ID
from onward.data.text.labels import find_classes
from onward.data.text.rows import RowError
from onward.errors import UsageError, listing
from onward.tools.templates import CLASSIFICATION, REGRESSION, targets
from onward.tools.templates.dataset import Dataset
from onward.tools.templates.fine_tuning import FineTuning, length_setting, read_texts
from onward.tools.templates.recipe import Setting

_MODEL = "hf://distilbert/distilbert-base-uncased"
_MAX_LENGTH = 256
_BATCH_SIZE = 16
_MAX_COLUMNS = 4  # These are a pair of texts, their label and an id.
_WORDS_IN_PROSE = 4  # Names and categories usually have fewer.


def write_sample(folder: Path) -> tuple[Path, str | None]:
    """Writes short reviews, each of which is positive or negative."""
    subjects = ["The film", "Our dinner", "This book", "The concert", "Their service"]
    degrees = ["really", "rather", "simply", "on the whole"]
    verdicts = {
        "positive": ["wonderful", "a delight", "excellent", "worth every penny", "charming"],
        "negative": ["dreadful", "a bore", "disappointing", "a waste of money", "tiresome"],
    }
    rows = []
    for label, words in verdicts.items():
        for subject, degree, word in itertools.product(subjects, degrees, words):
            rows.append(f"{subject} was {degree} {word}.,{label}")
    path = folder / "reviews.csv"
    path.write_text("\n".join(["text,sentiment", *np.random.default_rng(0).permutation(rows)]) + "\n")
    return path, "sentiment"


def suits(dataset: Dataset) -> bool:
    """A table suits if it has nothing but prose to predict its target from."""
    if not dataset.target or dataset.format not in TABLE_FORMATS:
        return False
    with contextlib.suppress(UsageError):
        if not isinstance(dataset.source, Table) or len(dataset.source.cells) > _MAX_COLUMNS:
            return False
        texts = read_texts(dataset, _MAX_LENGTH)
        columns = texts.form().columns
        used = {name.lower() for name in [*columns, dataset.target, ID]}
        words = [len(text.split()) for text in texts.field(columns[0])]
        return {name.lower() for name in texts.column_names} <= used and bool(
            np.median(words) >= _WORDS_IN_PROSE
        )
    return False


def design(dataset: Dataset) -> FineTuning:
    texts = read_texts(dataset, _MAX_LENGTH)
    if not dataset.target:
        problem = f"name the column of {dataset.name} that has the labels, for example with --target NAME."
        raise UsageError(f"{problem} The columns are {listing(map(repr, texts.column_names))}.", "--target")
    dataset.notes.append(f"The text is in {listing(map(repr, texts.form().columns))}.")
    try:
        classes = find_classes(texts.field(dataset.target).tolist(), dataset.target)
    except RowError as error:
        raise texts.error(str(error)) from None
    if dataset.task not in (None, CLASSIFICATION if classes else REGRESSION):
        raise UsageError(
            "for text, words and whole numbers are classes, and numbers with fractions are for regression. "
            "Remove --task, or rewrite the labels.",
            "--task",
        )
    if classes:
        targets.announce_classes(dataset, f"the column {dataset.target!r}", classes)
    reading = [Setting("target", dataset.target, "The column to predict."), length_setting(_MAX_LENGTH)]
    loss = "Classification" if classes else "Regression"
    return FineTuning("text.yaml", _MODEL, len(texts), _BATCH_SIZE, reading, {"loss": loss})
