"""Seeded, disjoint parts of one dataset."""

from typing import Any

import numpy as np

from onward.data import partitions
from onward.data.load import open_source
from onward.data.sampler import Indices, Words, combine
from onward.data.settings import Split, is_share
from onward.data.sources import Source, Subset
from onward.errors import UsageError, brief, listing

_TABLE_LIMIT = 2**22  # Up to here a part lists its examples, in their own order. Beyond, it computes them.
_PURPOSE = 2**40  # No epoch has this number, so no epoch's order is the split's.
_FEW_CLASSES = 20  # This many different values are always taken for classes.


def split_data(
    data: Any,
    *shares: float,
    by: str | None = None,
    stratify: bool | str = False,
    time: str | None = None,
    folds: int | None = None,
    fold: int | None = None,
    seed: int = 0,
) -> list[Source]:
    """Splits a dataset into a training part and one or more held-out parts.

    Keras's `validation_split` takes the last rows, whereas this function draws each part at random from the
    whole dataset, unless you split by `time`. The same seed always gives the same parts, and no examples are
    copied.

    Args:
        data: Any data that `fit` accepts and that has a length: arrays, a path, a dataset object, or the
            result of `load_data`.
        *shares: The fraction of the examples for each held-out part. The fractions must add up to less than
            1.
        by: The name of a field or column to group by. Examples with the same value, such as the same patient,
            end up in the same part. The sizes of the parts then match `shares` as closely as whole groups
            allow.
        stratify: `True` gives every part the same class proportions as the whole dataset. The class is the
            label: a table's `target`, an image's folder, or the field `y`, `label` or `target`. To stratify
            by another field or column, give its name.
        time: The name of a field or column that holds dates or numbers. The latest examples are held out,
            and the last of the `shares` is the latest. Examples with the same time stay in the same part.
        folds: The number of folds for k-fold cross-validation. The examples that the `shares` leave are
            divided into this many folds, and one of them is the validation part. With `time`, each fold
            trains only on examples from before its validation part, like scikit-learn's `TimeSeriesSplit`.
        fold: Which of the `folds` is the validation part, counted from 0. Defaults to 0.
        seed: The random seed that determines the split. Use the same seed for all folds.

    Returns:
        A list of datasets. The first is the training part. With `folds`, the second is the validation part.
        They are followed by one part for each of the `shares`.

    Raises:
        UsageError: If the data is a stream, has too few examples or groups, or lacks a field that is named,
            if the fractions leave nothing to train on, or if `time` is combined with `by`, `stratify` or
            `seed`.

    Examples:
        >>> import numpy as np, onward
        >>> data = {"x": np.arange(10), "y": np.arange(10) % 2, "writer": np.arange(10) // 2}
        >>> train, val = onward.split_data(data, 0.2, by="writer")
        >>> len(train), len(val)
        (8, 2)
        >>> train, val, test = onward.split_data(data, 0.2, folds=4, fold=3, stratify=True)
        >>> sorted(val[:]["y"].tolist())
        [0, 1]
    """
    options = {"by": by, "stratify": stratify, "time": time, "folds": folds, "fold": fold}
    for name, value in options.items():
        if is_share(value):  # In a config, this would name an evaluation dataset.
            repair = "Give fractions before the named arguments, as in split_data(data, 0.2, stratify=True)."
            raise UsageError(f"{value} is a fraction. {repair}", f"split.{name}")
    named = {f"part {number}": share for number, share in enumerate(shares, start=3 if folds else 2)}
    settings = Split.parse(named | options | {"seed": seed or None}, "split")
    return list(split_source(open_source(data, ""), settings, seed=0).values())


def split_source(source: Source, settings: Split, seed: int) -> dict[str, Source]:
    """Returns the parts by name, with `train` first. `seed` is used unless the settings have their own."""
    if source.is_batched:
        raise source.error("makes its own batches, so it can't be split. Split its dataset instead.")
    if source.size is None:
        raise source.error("is a stream, which can't be split. Pass a separate evaluation dataset instead.")
    key = combine(seed if settings.seed is None else settings.seed, _PURPOSE)
    parts = _choose_rows(source, settings, key)
    subsets: dict[str, Source] = {}
    for name in ["train", *settings.names]:
        rows = parts[name]
        if isinstance(rows, np.ndarray) or len(source) <= _TABLE_LIMIT:
            rows = np.sort(rows[np.arange(len(rows))])
        subsets[name] = Subset(source, rows, f"{source.label} ({name})")
    return subsets


def _choose_rows(source: Source, settings: Split, key: Words) -> dict[str, Any]:
    if settings.time:
        return partitions.by_time(_moments(source, settings), settings)
    if settings.by:
        groups = _groups(source, settings)
        if settings.stratify:
            return partitions.by_group_and_class(groups, _classes(source, settings), settings, key)
        return partitions.by_group(groups, settings, key)
    held_out = sum(partitions.count_of(share, len(source)) for share in settings.shares.values())
    if len(source) - held_out < (settings.folds or 1):
        fewer = "fewer folds" if settings.folds else "smaller fractions"
        raise source.error(
            f"has too few examples to split: {len(source)}. Add more examples, or use {fewer}."
        )
    if settings.stratify:
        return partitions.by_class(_classes(source, settings), settings, key)
    if source.mixture:  # Each dataset gives its share, however small it is.
        sizes = [ingredient.size for ingredient in source.mixture]
        return partitions.by_class(np.repeat(np.arange(len(sizes)), sizes), settings, key)
    return partitions.at_random(len(source), settings, key)


def _groups(source: Source, settings: Split) -> Indices:
    """Numbers each example's group."""
    assert settings.by
    values = source.field(settings.by)
    _check_one_value(values, settings.by, "split.by")
    if values.dtype.kind == "O":
        values = values.astype(str)
    return _numbered(values, settings.by, settings.part_count, "split.by")


def _moments(source: Source, settings: Split) -> Indices:
    """Numbers each example's time, from the earliest."""
    assert settings.time
    times = source.times(settings.time)
    _check_one_value(times, settings.time, "split.time")
    if times.dtype.kind not in "iufMm":
        from onward.data.readers.tables import read_times  # Only text pays for importing PyArrow.

        times = read_times(times, settings.time, source)
    is_missing = np.isnan(times)
    if is_missing.any():
        raise UsageError(
            f"{settings.time!r} is missing in {is_missing.sum():,} of the {len(times):,} examples of "
            f"{source.label}, so they can't be ordered by time. Fill it in, or remove those examples.",
            "split.time",
        )
    return _numbered(times, settings.time, settings.part_count, "split.time")


def _check_one_value(values: np.ndarray, name: str, key: str) -> None:
    if values.ndim != 1:
        raise UsageError(
            f"{name!r} has several values per example. Choose a field with one value per example.", key
        )


def _numbered(values: np.ndarray, name: str, parts: int, key: str) -> Indices:
    """Returns each value's place among the different values, of which every part needs one."""
    distinct, numbers = np.unique(values, return_inverse=True)
    if len(distinct) < parts:
        problem = f"{name!r} has {len(distinct)} different values, too few for {parts} parts."
        raise UsageError(f"{problem} Split by another field, or into fewer parts.", key)
    return numbers


def _classes(source: Source, settings: Split) -> Indices:
    """Numbers each example's class. In a one-hot or multi-label field, each different row is a class."""
    if isinstance(settings.stratify, str):
        subject = repr(settings.stratify)
        values = source.field(settings.stratify)
    else:
        subject = "the label"
        values = source.labels()
    repair = "Set `stratify` to the name of a field or column with one class per example, or remove it."
    if values.ndim not in (1, 2):
        raise UsageError(f"{subject} has the shape {values.shape[1:]}. {repair}", "split.stratify")
    if values.dtype.kind == "O":
        values = values.astype(str)
    axis = 0 if values.ndim == 2 else None
    names, classes, sizes = np.unique(values, return_inverse=True, return_counts=True, axis=axis)
    if len(names) > max(_FEW_CLASSES, len(values) // 2):
        problem = f"{subject} has {len(names):,} different values in {len(values):,} examples"
        raise UsageError(f"{problem}, so it isn't a class. {repair}", "split.stratify")
    rare = names[sizes < settings.part_count].tolist()
    note = f"some parts of the split lack a class that has too few examples: {listing(map(brief, rare))}"
    if rare and note not in source.notes:
        source.notes.append(note)
    return classes.reshape(-1)
