"""The template for a table: a multilayer perceptron that predicts one column."""

import re
from pathlib import Path

import numpy as np

from onward.data.readers.cells import Column, is_number
from onward.data.readers.table_options import TABLE_FORMATS
from onward.data.readers.table_rules import FreeTextError
from onward.data.readers.tables import Table
from onward.data.sampler import Indices
from onward.data.sources import ID, ArraySource
from onward.data.split import split_source
from onward.errors import UsageError, listing, nearest
from onward.tools.templates import CLASSIFICATION, REGRESSION, targets
from onward.tools.templates.dataset import KEY, Dataset
from onward.tools.templates.project import fill
from onward.tools.templates.recipe import Budget, Recipe, Setting, validation_split
from onward.tools.templates.targets import Target

_BUDGET = Budget(max_batch_size=512, epochs=60, max_epochs=100)
_LARGE_TABLE = 20_000
_COLUMNS_LISTED = 100
_MAX_ONE_HOT_CELLS = 2**28  # As float32, this many take a gigabyte.
_MIN_ROWS_FOR_IDS = 8  # In fewer rows, any column may lack repeated values by chance.
_LONG_COUNT = 100  # A shorter run of numbers that doesn't start at 0 or 1 may be years or sizes.
_ID_NAME = re.compile(r"(?i:(^|[\W_])id($|[\W_]))|[a-z]I[dD]$")
# These names are ids only if no value repeats. `userid` is one, and `paid`, `bid` and `acid` are not.
_LIKELY_ID_NAME = re.compile(
    r"(?i)index|idx|row(.?names?)?|#|unnamed: 0|(.*[\W_])?no\.?|.*number|.{3,}[^abc]id"
)


def write_sample(folder: Path) -> tuple[Path, str | None]:
    """Writes a table of fruit, with numbers, categories and a few missing cells."""
    rng = np.random.default_rng(0)
    kinds = [
        ("apple", 170, 7.5, ["red", "green"]),
        ("lemon", 110, 5.8, ["yellow", "green"]),
        ("pear", 185, 6.3, ["yellow", "green"]),
    ]
    lines = ["id,grams,width_cm,colour,fruit"]
    for row in range(1, 401):
        fruit, grams, width, colours = kinds[rng.integers(len(kinds))]
        weight = f"{rng.normal(grams, 15):.0f}" if row % 50 else ""
        lines.append(f"{row},{weight},{rng.normal(width, 0.35):.1f},{rng.choice(colours)},{fruit}")
    path = folder / "fruit.csv"
    path.write_text("\n".join(lines) + "\n")
    return path, "fruit"


def suits(dataset: Dataset) -> bool:
    return dataset.format == "csv" or (dataset.format in TABLE_FORMATS and isinstance(dataset.source, Table))


def design(dataset: Dataset) -> Recipe:
    table, name = _read(dataset)
    reading = [Setting("target", name, "The column to predict.")]
    target, is_listed = _design_target(dataset, table, name)
    if is_listed:
        reading.append(Setting("categories", [name], "The values in these columns are labels."))
    reading += _choose_features(dataset, table, name)

    if len(dataset.parts) > 1:
        options = {setting.key: setting.value for setting in reading}
        encoding = dataset.read("train", **options).own_encoding()
        dataset.keep_usable_parts(lambda part: part.encoded(encoding))
    is_large = len(table) >= _LARGE_TABLE
    arguments = [
        Setting("width", 256 if is_large else 64, "The number of units in each hidden layer."),
        Setting("dropout", 0.1),
    ]
    network = fill("mlp.py", outputs=target.outputs, rescale=target.rescale)
    return Recipe(network, arguments, target, len(table), _BUDGET, reading)


def _read(dataset: Dataset) -> tuple[Table, str]:
    """Returns the rows that have a target, and the table's own spelling of the target's name."""
    if dataset.format not in TABLE_FORMATS:
        problem = (
            f"the table template takes a CSV, Parquet or JSON Lines file, but {dataset.name} is not one."
        )
        raise UsageError(f"{problem} Remove --template to have one chosen for this data.", KEY)
    if not dataset.target:
        problem = f"name the column of {dataset.name} to predict, for example with --target NAME."
        raise UsageError(f"{problem} {_list_columns(_column_names(dataset))}", "--target")
    try:
        table = dataset.read("train", target=dataset.target)
    except UsageError:
        names = _column_names(dataset)
        if dataset.target.lower().strip() in map(str.lower, names):
            raise
        match = nearest(dataset.target, names)
        hint = f" Did you mean {match!r}?" if match else ""
        problem = f"{dataset.name} has no column {dataset.target!r}.{hint}"
        raise UsageError(f"{problem} {_list_columns(names)}", "--target") from None
    assert isinstance(table, Table)
    if dataset.target in table.cells:
        return table, dataset.target
    return table, next(name for name in table.cells if name.lower() == dataset.target.lower().strip())


def _column_names(dataset: Dataset) -> list[str]:
    source = dataset.source
    if isinstance(source, ArraySource):  # This is a Parquet file with lists in it.
        return list(source.whole())
    if not isinstance(source, Table):
        source.own_encoding()  # The reader has put off an error, which this raises.
    assert isinstance(source, Table)
    return list(source.cells)


def _list_columns(names: list[str]) -> str:
    text = f"The columns are {listing(map(repr, names), _COLUMNS_LISTED)}."
    if any(is_number(name, ".") for name in names):
        text += " If the file has no header, add a first line that names the columns."
    return text


def _design_target(dataset: Dataset, table: Table, name: str) -> tuple[Target, bool]:
    """Returns the target, and whether the reader must be told that its values are categories."""
    subject = f"the column {name!r}"
    try:
        rule, values = table.read_target(name, is_category=False)
    except UsageError as error:
        count = len(np.unique(table.cells[name].names(numeric=False)))
        are_classes = dataset.task == CLASSIFICATION if dataset.task else targets.are_few(count, len(table))
        if not are_classes:
            repair = "If the values are classes, add --task classification."
            raise UsageError(f"{error.problem} {repair}", "--target") from None
        rule, _ = table.read_target(name, is_category=True)
        targets.announce_classes(dataset, subject, rule["categories"])
        return targets.named_classes(), True

    if "categories" in rule:
        if dataset.task == REGRESSION:
            problem = f"{subject} has values such as {rule['categories'][0]!r}, which are classes."
            raise UsageError(f"{problem} Remove --task regression, or write them as numbers.", "--target")
        targets.announce_classes(dataset, subject, rule["categories"])
        return targets.named_classes(), False
    is_amount = bool(rule["unit"]) and dataset.task != CLASSIFICATION
    if is_amount or not targets.are_classes(values, dataset.task):
        return targets.regression(dataset, subject, values, targets.PLAIN_CALL), False
    rule, _ = table.read_target(name, is_category=True)
    targets.announce_classes(dataset, subject, rule["categories"], are_numbers=True)
    return targets.named_classes(), True


def _choose_features(dataset: Dataset, table: Table, target: str) -> list[Setting]:
    """Returns the reader's `id` and `drop`, so that every column that is left is a usable feature."""
    training = split_source(table, validation_split(len(table)), seed=0)["train"]
    training_rows = training.origin(np.arange(len(training)))
    columns = {name: column for name, column in table.cells.items() if name != target}
    ids = [name for name, column in columns.items() if _is_named_like_an_id(name, column)]
    reasons = {name: _why_unusable(table, name, training_rows) for name in columns if name not in ids}
    usable = [name for name, reason in reasons.items() if not reason]
    counters = [name for name in usable if _counts_rows(columns[name])]
    if len(counters) < len(usable):  # Otherwise the count is all there is to learn from, as in x = 0, 1, 2.
        ids += counters
    if not usable:
        problem = f"{dataset.name} has no column to predict {target!r} from."
        if columns:
            problem += f" Ids and free text can't be features: {listing(map(repr, columns))}."
            problem += " To classify text, add --template text."
        raise UsageError(f"{problem} Add columns of numbers or categories.", KEY)

    settings = []
    # The reader takes a column called `id` for the id, so that one comes first.
    unique_ids = [name for name in ids if name.lower() == ID or _is_unique(columns[name])]
    carried = min(unique_ids, key=lambda name: name.lower() != ID, default=None)
    if carried:
        settings.append(Setting("id", carried, "This column is copied to the predictions."))
        dataset.notes.append(f"The column {carried!r} identifies the rows, so it is not a feature.")
    reasons |= {name: "it looks like an id or a row number" for name in ids if name != carried}
    dropped = [name for name in columns if reasons.get(name)]
    for name in dropped:
        dataset.notes.append(f"The column {name!r} is listed under `drop`, because {reasons[name]}.")
    if dropped:
        settings.append(Setting("drop", dropped, "These columns are not used."))
        dataset.notes.append("To use a dropped column, convert it to numbers or move it to `categories`.")
    return settings


def _why_unusable(table: Table, name: str, training_rows: Indices) -> str | None:
    """Returns the reason why a column can't be a feature, or None if it can."""
    column = table.cells[name]
    reason = f"it looks like ids, names or other free text, such as {column.shown(column.missing.argmin())}"
    try:
        # The reader judges by the training rows, which are all rows if the split is removed.
        table.input_rule(name, training_rows)
        rule = table.input_rule(name, np.arange(len(table)))
    except UsageError as error:
        return reason if isinstance(error.__context__, FreeTextError) else error.problem.rstrip(".")
    if "categories" not in rule:
        return None
    if len(rule["categories"]) * len(table) > _MAX_ONE_HOT_CELLS:
        return f"its {len(rule['categories']):,} categories would take too much memory"
    return reason if len(table) >= _MIN_ROWS_FOR_IDS and _is_unique(column) else None


def _is_unique(column: Column) -> bool:
    return len(np.unique(column.codes)) == len(column.codes)


def _is_named_like_an_id(name: str, column: Column) -> bool:
    if name.lower() == ID:
        return True
    is_whole = bool((column.numbers()[~column.missing] % 1 == 0).all())
    if _ID_NAME.search(name):
        is_text = bool(np.isnan(column.numbers()).all())
        return is_whole or (is_text and _is_unique(column))
    return bool(_LIKELY_ID_NAME.fullmatch(name)) and is_whole and _is_unique(column)


def _counts_rows(column: Column) -> bool:
    """Tells whether a column numbers the rows, in any order and with only a few numbers missing."""
    numbers = column.numbers()
    if len(numbers) < _MIN_ROWS_FOR_IDS or not (numbers % 1 == 0).all() or not _is_unique(column):
        return False
    is_dense = np.ptp(numbers) < 1.1 * len(numbers)
    return bool(is_dense and (numbers.min() in (0, 1) or len(numbers) >= _LONG_COUNT))
