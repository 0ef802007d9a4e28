"""Tells what kind of data the user has given."""

import functools
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from onward.data import readers
from onward.data.batches import BatchStream, KerasBatches
from onward.data.readers import FileOptions
from onward.data.readers.text_files import Provisional
from onward.data.sources import ArraySource, Encoding, IndexedSource, Source
from onward.data.streams import Stream, makes_batches
from onward.data.text.encoding import is_of_text
from onward.errors import UsageError


def load_data(path: Any, **options: Any) -> Source:
    """Opens a dataset that is stored in files, or reads a pandas DataFrame as a table.

    The supported formats are NumPy files, tables (CSV, Parquet and JSON Lines), folders of images, TFRecords
    and MNIST's IDX files. `fit`, `evaluate` and `predict` also accept a plain path, so you only need this
    function to pass options or to look at the data. With a `tokenizer`, the rows of a table are read as text
    or chats, which `docs/guides/text.md` describes.

    Anything that is learned from the training data, such as the class names or the mean of a column, is saved
    with each checkpoint. The trainer applies it to evaluation data and prediction inputs too, so you don't
    have to repeat the options for them.

    Images, TFRecords and URLs need the `files` extra. `docs/guides/files.md` describes each format.

    Args:
        path: A file, a folder, a glob pattern, an fsspec URL such as `s3://bucket/train.csv`, or a pandas
            DataFrame. Files at a URL are copied into a local cache. With a `tokenizer`, it may also be a
            list of strings, chats or dicts.
        **options: The options below. An option that doesn't apply to the format raises an error.

    Keyword Args:
        format: `"npz"`, `"npy"`, `"csv"`, `"parquet"`, `"jsonl"`, `"tfrecord"`, `"idx"` or `"images"`. By
            default, the format is inferred from the file names.
        target: For tables, the column to use as `y`, or a list of numeric columns. Text values become
            classes, numbered from 0 in sorted order. Rows without a target are skipped. The other columns
            become `x`: numbers and amounts are standardized, text is one-hot encoded, and dates become
            several features. For text, the column of labels: words and whole numbers become classes, and
            numbers with fractions are targets for regression.
        id: For tables, a column to keep as the `id` field instead of including it in `x`. Defaults to the
            column named `id`, or else to a text column that has a different value in each row.
        weight: For tables, the column of sample weights. It becomes the field `sample_weight`, by which the
            built-in losses weight the training loss, and is left out of `x`. Evaluation and prediction files
            may lack it. `False` turns off the notice about a feature that is named like a weight.
        drop: For tables, the columns to ignore.
        categories: For tables, columns to treat as categorical even if they look like numbers, dates or ids.
        missing: For tables, the values that count as missing besides an empty cell, such as `["?", -999]`.
            Pass `[]` to keep every value of a text column. By default, `NA`, `?`, `-` and the like are
            missing.
        decimal: For tables, the decimal mark: `"."` or `","`. By default, it is detected from the cells.
        date_order: For tables, how to read a date such as 01/02/2024: `"dmy"`, `"mdy"` or `"ymd"`. By
            default, it is detected from the cells.
        encoding: For CSV and JSON Lines, the text encoding, such as `"cp1251"` or `"shift_jis"`. By default,
            the file is read as Unicode, or else as Windows-1252 with a notice.
        columns: For CSV, the names of the columns in a file that has no header.
        delimiter: For CSV, the character that separates cells. By default, it is detected from the file.
        quotes: For CSV, whether double quotes enclose cells (`True`) or are ordinary characters (`False`).
            By default, it is detected from the file.
        footer: For CSV, whether to skip notes and totals under the table. The default is `True`.
        tokenizer: For text, a Hugging Face tokenizer: `hf://owner/name`, `hf://owner/name@commit` or a
            folder. It needs the `transformers` extra. Without a `target`, the examples are for a language
            model: `x` has the tokens, `y[t]` is the token after `x[t]`, and `mask` marks those that count in
            the loss, such as the assistant's turns of a chat.
        text: For text, the column of texts or chats, or a list of two columns. These are a prompt and its
            completion, or with a `target`, a pair of texts. By default, the columns are found by their usual
            names, such as `text`, `messages`, or `prompt` and `completion`.
        max_length: For text, the most tokens in `x`. Longer examples are truncated. The default is the `pack`
            of `fit`, or else 1,024, but never more than the tokenizer's `model_max_length`.
        trust_remote_code: For text, whether Python code that comes with the tokenizer may run.
        size: For images and TFRecords, the `(height, width)` to resize each image to, or one number for both.
            By default, images keep their size.
        resize: For images and TFRecords, how an image gets to `size`. `"stretch"`, the default, changes its
            aspect ratio. `"crop"` keeps the ratio and cuts off the edges, and `"pad"` keeps it and adds black
            borders. A padded mask comes with the field `y_mask`, which is false on the borders.
        channels: For images and TFRecords, 3 for RGB (the default) or 1 for grayscale.
        pixel_range: For images and TFRecords, the two values that become 0 and 255 in a 16-bit or
            floating-point image, such as `(0, 4095)`. Values outside of the range are clipped. By default,
            the range of 16-bit images is learned from the training data.
        masks: For images, a folder of segmentation masks that have the same names as their images. The masks
            become `y`. Without masks, `y` is the class given by each image's subfolder.
        binary: For masks, `True` reads every value above 0 as 1, and `False` reads the values as class
            numbers. By default, masks are binary if they are black and white, with or without soft edges, or
            if an image has a separate mask for each object.
        threshold: For masks, the value above which a pixel is read as 1. All other pixels are read as 0.
        rename: For TFRecords, a dict that maps feature names to field names, such as
            `{"image/encoded": "x"}`.
        lists: For TFRecords, the features to read as variable-length lists, even if the records that Onward
            looks at have one value each.
        labels: For IDX, the labels file. Defaults to the file in the same folder that follows MNIST's naming,
            with `labels` in place of `images` and `idx1` in place of `idx3`.
        split: For a folder or glob that holds several splits, the one to read: `"train"`, `"val"` or
            `"test"`. Splits are recognized by the names of subfolders and files, such as `Training/` or
            `validation-00000-of-00001.parquet`. Such a folder needs this option. `"all"` reads every file
            as one dataset.

    Returns:
        A dataset to pass to `fit`, `evaluate`, `predict` or `split_data`. `len(data)` is the number of
        examples, `data[0]` is one example, and `data[:100]` holds the first 100 rows of each field.

    Raises:
        UsageError: If the data is missing, damaged or in an unknown format, if an option is invalid for it,
            or if it holds several splits and `split` isn't given.

    Examples:
        >>> import onward, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     file = pathlib.Path(folder, "birds.csv")
        ...     _ = file.write_text("bird,grams\\nowl,900\\nwren,10\\n")
        ...     birds = onward.load_data(file, target="bird")
        >>> birds[:]["x"].tolist(), birds[:]["y"].tolist()
        ([[1.0], [-1.0]], [0, 1])
    """
    file_options = FileOptions.parse(options)
    if file_options.is_for_text and not isinstance(path, str | os.PathLike):
        source = _read_text(path, file_options, "", None)
    elif hasattr(path, "columns"):
        source = _read_frame(path, file_options, key="")
    else:
        source = readers.read(path, file_options, key="")
    if isinstance(source, Provisional):
        source.confirm()
    return source


def _read_frame(frame: Any, options: FileOptions, key: str) -> Source:
    from onward.data.readers.tables import read_frame  # Only tables pay for importing PyArrow.

    table = read_frame(frame, options, key)
    table.as_text = functools.partial(_read_text, frame, options)
    return table


def _read_text(data: Any, options: FileOptions, key: str, training: Encoding | None) -> Source:
    from onward.data.text.opening import read_items

    return read_items(data, options, key, training)


def open_source(data: Any, key: str, label: str = "the data") -> Source:
    """Wraps any kind of data that `fit` takes in the `Source` that suits it.

    Args:
        data: Arrays, a path, a frame, a dataset with a length, an iterable, a function that returns one,
            or a `DataLoader`.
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
    if "PyDataset" in kinds:
        return BatchStream(KerasBatches(data), key, label)
    if makes_batches(data):
        return BatchStream(data, key, label)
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
        f"{label} is a {type(data).__name__}. Pass a dict of arrays such as {{'x': inputs, 'y': labels}}, a "
        "path, an object that supports len(data) and data[i], or an iterable of examples.",
        key,
    )


class _Frame(ArraySource):
    """A pandas frame. Each column is a field, unless the trainer was trained on a table or on text."""

    def __init__(self, frame: Any, key: str, label: str) -> None:
        super().__init__({str(name): _cells(frame[name]) for name in frame.columns}, key, label)
        self._frame = frame

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if is_of_text(encoding):
            return _read_text(self._frame, FileOptions(), self.key, encoding).encoded(encoding, labelled)
        if not encoding or encoding["reader"] != "table":
            return self
        return _read_frame(self._frame, FileOptions(), self.key).encoded(encoding, labelled)


def _cells(column: Any) -> np.ndarray:
    values = np.asarray(column.to_numpy())
    return values.astype(str) if values.dtype.kind in "Mm" else values  # Dates stay on the host, like text.
