"""From examples to the arrays that a device takes: stacked, padded, and without text."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from onward.data.buckets import Padding
from onward.data.fields import Ragged, by_field, field_name, named_tuple, names_in
from onward.data.sampler import Indices
from onward.data.sources import ID, Source, is_list, is_text, plain
from onward.errors import UsageError, listing
from onward.utils.trees import KeyPath, PyTree, named_leaves, path_name


def collate(examples: Sequence[Any], indices: Indices, source: Source) -> PyTree:
    """A nest of arrays, with a `Ragged` where the lengths differ."""
    flat = [_flatten(example, index, source) for example, index in zip(examples, indices, strict=True)]

    def uneven(position: int) -> UsageError:
        one = f"example {indices[0]} has {_outline(*flat[0])}"
        other = f"example {indices[position]} has {_outline(*flat[position])}"
        return source.error(
            f"has examples that can't be stacked into a batch: {one}, but {other}. {source.uneven_repair}"
        )

    for position, (_, structure) in enumerate(flat):
        if structure != flat[0][1]:
            raise uneven(position)

    def stack(rows: Sequence[np.ndarray]) -> np.ndarray | Ragged:
        odd = [position for position, row in enumerate(rows) if row.shape != rows[0].shape]
        try:
            return Ragged.of(rows) if odd else np.stack(rows)
        except ValueError:
            misshapen = [position for position in odd if rows[position].shape[1:] != rows[0].shape[1:]]
            raise uneven((misshapen or odd)[0]) from None

    return jax.tree.unflatten(flat[0][1], map(stack, zip(*(leaves for leaves, _ in flat), strict=True)))


def _flatten(example: PyTree, index: int, source: Source) -> tuple[list[np.ndarray], Any]:
    fields = plain(tuple(example) if _lists_fields(example) else example)
    leaves, structure = jax.tree.flatten(fields, lambda node: node is None or is_list(node))
    try:
        return [np.asarray(leaf) for leaf in leaves], structure
    except (ValueError, TypeError, RuntimeError) as error:
        raise source.error(
            f"has a field in example {index} that can't be converted to an array: {error} Give each field a "
            "regular shape, using `preprocess` if needed."
        ) from None


def _lists_fields(example: PyTree) -> bool:
    """Whether it is `[x, y]`, and not one vector."""
    # Types first: asking NumPy about each of a thousand tokens would cost more than stacking them.
    if not is_list(example) or all(map(np.isscalar, {type(item): item for item in example}.values())):
        return False
    return any(np.ndim(item) for item in example)


def _outline(leaves: list[np.ndarray], structure: Any) -> str:
    fields = named_leaves(jax.tree.unflatten(structure, leaves))
    return listing(f"{name}{list(leaf.shape)}" for name, leaf in fields.items())


def lengths_in(fields: PyTree) -> dict[str, np.ndarray]:
    """Each example's length, in the fields that hold numbers and have one."""
    return {
        name: rows.lengths if isinstance(rows, Ragged) else np.full(len(rows), rows.shape[1])
        for name, rows in by_field(fields).items()
        if not is_text(rows) and (isinstance(rows, Ragged) or rows.ndim > 1)
    }


def has_ragged(fields: PyTree) -> bool:
    """Whether a field of numbers needs padding."""
    return any(isinstance(rows, Ragged) and not is_text(rows) for rows in jax.tree.leaves(fields))


def pad(
    fields: PyTree, padding: Padding | None, source: Source
) -> tuple[PyTree, tuple[int, int], dict[str, int]]:
    """The fields with their masks, how many positions are padding out of how many, and the longest rows."""
    if padding is None and not any(isinstance(leaf, Ragged) for leaf in jax.tree.leaves(fields)):
        return fields, (0, 0), {}
    leaves = by_field(fields)
    ragged = padding.widths if padding else {}
    lengths = {name: each for name, each in lengths_in(fields).items() if name in ragged}
    longest = {name: int(each.max()) for name, each in lengths.items()}
    widths = padding.widths_for(longest) if padding else {}
    # A mask of the user's own is padded along with its field, and takes the place of Onward's.
    own_masks = {f"{name}_mask": widths[name] for name in widths if f"{name}_mask" in leaves}
    masks = {}

    def fill(path: KeyPath, rows: np.ndarray | Ragged) -> Any:
        name = field_name(path)
        width = own_masks.get(name) or widths.get(name)
        if width:
            rows = rows if isinstance(rows, Ragged) else Ragged.of(list(rows))
            if padding and name in padding.blanks and not rows.lengths.any():
                dtype, shape = padding.blanks[name]
                rows = Ragged(np.empty((0, *shape), dtype), rows.lengths)
            rows, mask = rows.padded(width)
            if name not in own_masks and f"{name}_mask" not in own_masks:
                masks[path] = mask
        elif isinstance(rows, Ragged) and not is_text(rows):
            raise UsageError(
                f"{source.label} has a variable-length field: the lengths of {name!r} range from "
                f"{rows.lengths.min()} to {rows.lengths.max()}. That field had a fixed length when training "
                f"began. To pad and mask it, train with `ragged: [{name}]`, which goes next to `batch_size`.",
                source.key,
            )
        return None if isinstance(rows, Ragged) else rows

    fields = jax.tree.map_with_path(fill, fields)
    for path, mask in masks.items():
        fields = _with_mask(fields, path, mask)
    total = sum(len(each) * widths[name] for name, each in lengths.items())
    real = sum(int(each.sum()) for each in lengths.values())
    return fields, (total - real, total), longest


def _with_mask(node: PyTree, path: KeyPath, mask: np.ndarray) -> Any:
    if not path:
        return {"x": node, "x_mask": mask}
    if isinstance(node, dict):
        name = path[0].key
        if len(path) == 1:
            return node | {f"{name}_mask": mask}
        return node | {name: _with_mask(node[name], path[1:], mask)}
    names = names_in(node)
    place = getattr(path[0], "idx", None)
    name = path[0].name if place is None else names[place]
    fields = _with_mask(dict(zip(names, node, strict=True)), (jax.tree_util.DictKey(name), *path[1:]), mask)
    return named_tuple(tuple(fields), tuple(fields.values()))


def for_device(fields: PyTree, source: Source) -> PyTree:
    """A device holds only numbers, so ids and file names reach the loss as `None`."""

    def keep(path: KeyPath, rows: np.ndarray) -> np.ndarray | None:
        if rows.dtype.kind in "biufc":
            return rows if rows.dtype.isnative else rows.astype(rows.dtype.newbyteorder("="))
        if is_text(rows):
            return None
        if rows.dtype.kind in "OMm" or rows.dtype.names:
            problem = f"has values of type {rows.dtype} in its field {path_name(path)!r}."
            raise source.error(f"{problem} Convert them to arrays of numbers, all of one shape.")
        return rows

    numeric = jax.tree.map_with_path(keep, fields)
    if not jax.tree.leaves(numeric):
        raise source.error("has no numeric field. Encode its text as numbers first.")
    return numeric


def ids_in(fields: PyTree) -> dict[str, np.ndarray]:
    """The `id` field by name, or nothing if there is none."""
    ids = fields.get(ID) if isinstance(fields, dict) else None
    return {ID: ids} if ids is not None and hasattr(ids, "shape") else {}


def split_ids(batch: PyTree) -> tuple[PyTree, dict[str, Any]]:
    """A batch of the user's own as a device can take it, and its `id` field if it has one."""
    ids = batch.get(ID) if isinstance(batch, dict) else None
    if ids is None:
        return batch, {}
    if not isinstance(ids, jax.Array) and np.asarray(ids).dtype.kind in "SUTO":
        batch = batch | {ID: None}
    return batch, {ID: ids}
