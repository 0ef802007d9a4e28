"""Tells what kind of data the user has given."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from onward.data import readers
from onward.data.readers import FileOptions
from onward.data.readers.tables import read_frame
from onward.data.sources import ArraySource, Encoding, IndexedSource, Source
from onward.data.streams import Stream
from onward.errors import UsageError


def load_data(path: Any, **options: Any) -> Source:
    """Opens a dataset that is stored in files, or reads a pandas frame as a table.

    It reads NumPy files, CSV and Parquet tables, folders of images, TFRecords and MNIST's IDX files. A
    trainer takes a bare path too, so you need this function only to give options, or to look at the data.

    What is learnt from the training data, such as the classes or a column's mean, is saved with each
    checkpoint. The trainer reads evaluation data and inputs in the same way, so those need no options.
    Images, TFRecords, Parquet and URLs need the `files` extra. `docs/files.md` describes each format.

    Args:
        path: A file, a folder, a glob, an fsspec URL such as `s3://bucket/train.csv`, or a pandas frame.
            What is at a URL is copied into a local cache.
        **options: The options below. A format refuses those that it has no use for.

    Keyword Args:
        format: `"npz"`, `"npy"`, `"csv"`, `"parquet"`, `"tfrecord"`, `"idx"` or `"images"`. By default the
            names of the files decide.
        target: For tables, the column that becomes `y`, or a list of numeric ones. Text becomes classes that
            count from 0 in sorted order. Rows without a target are left out. The other columns become `x`,
            with numbers standardised and text one-hot.
        id: For tables, a column that is carried along as `id` and left out of `x`. The default is a column
            named `id`.
        drop: For tables, the columns to leave out.
        categories: For tables, the columns whose numbers are categories, such as a postcode or a class.
        delimiter: For CSV, the character between cells. By default it is told from the file.
        decimal: For CSV, the decimal mark: `"."` or `","`. By default it is told from the file.
        size: For images and TFRecords, the `(height, width)` that each image is stretched to, or one number
            for both. By default images keep their sizes.
        channels: For images and TFRecords, 3 for RGB, which is the default, or 1 for grey.
        masks: For images, a folder of segmentation masks that are named like their images. They become `y`.
            Without masks, `y` is the class that an image's top folder names.
        binary: For masks, whether every value above 0 is read as 1. By default it is, if a sample of the
            masks holds only 0 and 255, or if an image has a mask for each object.
        rename: For TFRecords, the field that each feature becomes, such as `{"image/encoded": "x"}`.
        labels: For IDX, the file of labels. The default is the file beside it that is named as MNIST's is.

    Returns:
        A dataset for `fit`, `evaluate`, `predict` and `split_data`. It has a length, `data[0]` is one
        example, and `data[:100]` holds the first hundred rows of each field.

    Raises:
        UsageError: The data is missing, damaged or in no known format, or an option is wrong for it.

    Example:
        >>> import onward, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "birds.csv")
        ...     _ = file.write_text("bird,grams\\nowl,900\\nwren,10\\n")
        ...     birds = onward.load_data(file, target="bird")
        >>> birds[:]["x"].tolist(), birds[:]["y"].tolist()
        ([[1.0], [-1.0]], [0, 1])
    """
    file_options = FileOptions.parse(options)
    if hasattr(path, "columns"):
        return read_frame(path, file_options, key="")
    return readers.read(path, file_options, key="")


def open_source(data: Any, key: str, label: str = "the data") -> Source:
    """Wraps any kind of data that `fit` takes in the `Source` that suits it.

    Args:
        data: Arrays, a path, a frame, a dataset with a length, an iterable, or a function that returns one.
        key: The argument or config key that errors are blamed on.
        label: How messages refer to the data, unless it has a name of its own.

    Raises:
        UsageError: It is none of these, or it is empty.
    """
    if isinstance(data, Source):
        return data.named(key)
    if isinstance(data, str | os.PathLike):
        return readers.read(data, FileOptions(), key)
    kinds = {kind.__name__ for kind in type(data).__mro__}  # Names spare importing the optional libraries.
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
        return Stream(data.to_iter_dataset(), key, label)  # Grain gives an endless dataset that length.
    if not kinds & {"bytes", "set"}:
        # A stream of PyTorch's or Hugging Face's has a `__getitem__` too.
        if hasattr(data, "__len__") and hasattr(data, "__getitem__") and "IterableDataset" not in kinds:
            return IndexedSource(data, key, label)
        if isinstance(data, Iterable) or callable(data):
            return Stream(data, key, label)
    raise UsageError(
        f"{label} is a {type(data).__name__}. Give a dict of arrays, such as {{'x': inputs, 'y': labels}}, "
        "a path, an object with len(data) whose data[i] is one example, or an iterable of examples.",
        key,
    )


class _Frame(ArraySource):
    """A pandas frame. Each column is a field, unless the trainer was trained on a table."""

    def __init__(self, frame: Any, key: str, label: str) -> None:
        super().__init__({str(name): _cells(frame[name]) for name in frame.columns}, key, label)
        self._frame = frame

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "table":
            return self
        return read_frame(self._frame, FileOptions(), self.key).encoded(encoding, labelled)


def _cells(column: Any) -> np.ndarray:
    values = np.asarray(column.to_numpy())
    return values.astype(str) if values.dtype.kind in "Mm" else values  # Dates stay on the host, like text.
