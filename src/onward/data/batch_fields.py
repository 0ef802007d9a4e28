"""Turns a batch that the user's code has made into a pytree of NumPy arrays, and refuses what is no batch."""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from onward.data.fields import by_field, tensor_to_numpy
from onward.data.sources import LABEL_NAMES, Source, is_text
from onward.errors import listing
from onward.utils.trees import PyTree, count_rows

_VALUES_IN_CHECKSUM = 4096


def as_batch(item: object, source: Source) -> PyTree:
    """Returns a copy of `item` with arrays as its leaves, since whatever made it may fill it again.

    Raises:
        UsageError: It is a single example, or one of its fields has rows of different lengths.
    """
    try:
        batch = _converted(item)
    except ValueError:  # This is how NumPy says that the rows differ in shape.
        raise source.error(
            "has a batch with a field whose rows differ in length. Pad them where you make the batch, or "
            "pass single examples and a batch size, so that Onward pads them."
        ) from None
    fields = by_field(batch)
    single = [name for name, rows in fields.items() if not rows.ndim]
    if len(single) == len(fields) or set(single) & set(LABEL_NAMES):
        shapes = listing(f"{name}{list(rows.shape)}" for name, rows in fields.items()) or "no fields"
        setting = "`batch_size` in its evaluation settings" if "eval." in source.key else "`batch_size`"
        raise source.error(
            f"has an item with {shapes}, which looks like a single example. Without a batch size, each item "
            f"must be a whole batch. To have the examples batched, set {setting} to a number."
        )
    if not count_rows(batch):
        raise source.error("has a batch with no examples. Leave empty batches out.")
    return batch


def _converted(node: Any) -> PyTree:
    if node is None:
        return None
    if isinstance(node, Mapping):
        return {name: _converted(value) for name, value in node.items()}
    if hasattr(node, "_fields"):
        return type(node)(*map(_converted, node))
    # PyTorch collates `(x, y)` into a list, and strings into a tuple.
    if isinstance(node, list | tuple) and not _is_one_field(node):
        return tuple(map(_converted, node))
    if hasattr(node, "detach"):
        return tensor_to_numpy(node).copy()
    if not isinstance(node, list | tuple) and not jax.tree_util.all_leaves([node]):
        return jax.tree.map(_converted, node)
    return np.array(node)


def _is_one_field(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether it holds only numbers or strings, or is a list of lists that do."""
    if isinstance(items, list) and items and isinstance(items[0], list):
        return _is_one_field(items[0]) and all(isinstance(item, list) for item in items)
    return all(map(np.isscalar, items))


def examples_in(batch: PyTree, source: Source) -> list[PyTree]:
    """Takes a batch apart, for a function that takes one example."""
    rows = count_rows(batch)
    for name, field in by_field(batch).items():
        if field.shape[:1] != (rows,):
            raise source.error(
                f"has a batch of {rows} examples whose field {name!r} has shape {field.shape}, so it can't "
                "be taken apart for a function of one example. Name the function's parameter `batch`."
            )
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, example) for example in zip(*leaves, strict=True)]


def checksum_batch(batch: PyTree, checksum: int) -> int:
    """Adds a batch to a running checksum. It reads an even sample, since every batch passes through."""
    for rows in jax.tree.leaves(batch):
        if rows.dtype.kind == "O" or is_text(rows):
            continue
        stride = rows.size // _VALUES_IN_CHECKSUM | 1  # An odd stride doesn't keep to one channel or column.
        checksum = zlib.crc32(rows.reshape(-1)[::stride].tobytes(), checksum)
    return checksum
