"""Tells what kind of data the user has given."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from onward.data import readers
from onward.data.settings import FileOptions
from onward.data.sources import ArraySource, Encoding, IndexedSource, Source
from onward.data.streams import Stream
from onward.errors import UsageError


def load_data(path: Any, **options: Any) -> Source:
    """A file, folder, glob or URL, or a pandas frame as a table, with the options that `docs/files.md` lists.

    A trainer takes a bare path too. It reads evaluation data and inputs as it read its training data.
    """
    return readers.read(path, FileOptions.parse(options), key="")


def open_source(data: Any, key: str, label: str = "the data") -> Source:
    if isinstance(data, Source):
        return data.named(key)
    if isinstance(data, str | os.PathLike):
        return readers.read(data, FileOptions(), key)
    kinds = {kind.__name__ for kind in type(data).__mro__}
    if kinds & {"DatasetDict", "IterableDatasetDict"}:
        raise UsageError(f"{label} holds several splits. Choose one, as in data[{next(iter(data))!r}].", key)
    if "DataLoader" in kinds:
        repair = "Onward batches and shuffles by itself, so that it can resume. Give the loader's data set."
        raise UsageError(f"{label} is a DataLoader. {repair}", key)
    if "DataFrame" in kinds:
        return _Frame(data, key, label)
    if isinstance(data, Mapping | tuple | np.ndarray | jax.Array):
        return ArraySource(data, key, label)
    if "Series" in kinds:
        return ArraySource(_cells(data), key, label)
    if hasattr(data, "to_iter_dataset") and hasattr(data, "__len__") and len(data) == sys.maxsize:
        return Stream(data.to_iter_dataset(), key, label)  # Grain's way of being endless.
    # A stream of PyTorch's or Hugging Face's has a `__getitem__` too.
    is_stream = bool(kinds & {"IterableDataset", "bytes", "set"})
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream:
        return IndexedSource(data, key, label)
    if not kinds & {"bytes", "set"} and (isinstance(data, Iterable) or callable(data)):
        return Stream(data, key, label)
    raise UsageError(
        f"{label} is a {type(data).__name__}. Give a dict of arrays, such as {{'x': inputs, 'y': labels}}, "
        "a path, an object with len(data) whose data[i] is one example, or an iterable of examples.",
        key,
    )


class _Frame(ArraySource):
    """A field for each column, unless the trainer was trained on a table."""

    def __init__(self, frame: Any, key: str, label: str) -> None:
        super().__init__({str(name): _cells(frame[name]) for name in frame.columns}, key, label)
        self._frame = frame

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "table":
            return self
        return readers.read(self._frame, FileOptions(), self.key).encoded(encoding, labelled)


def _cells(column: Any) -> np.ndarray:
    values = np.asarray(column.to_numpy())
    return values.astype(str) if values.dtype.kind in "Mm" else values  # Dates stay on the host, like text.
