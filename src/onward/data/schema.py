"""What is learnt from the training data: how to encode and pad inputs, and each field's shape and type."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from onward.data.buckets import Padding
from onward.data.sources import Encoding
from onward.utils.trees import PyTree, named_leaves


@dataclass(frozen=True)
class FieldSpec:
    """The shape and dtype of one field of a dataset. `onward.data_spec` returns one for each field.

    Attributes:
        shape: The shape of the field in one example, without the batch axis. For a variable-length field, the
            first axis is the largest padded length.
        dtype: The dtype that the field has on the device.
        classes: The class names of a label field, or `None` if the data has no class names.
        ragged: Whether the field has a variable length, and is therefore padded.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    classes: tuple[str, ...] | None = None  # The names of a label's classes, where the data has them.
    ragged: bool = False

    @classmethod
    def from_json(cls, saved: list[Any]) -> "FieldSpec":
        if len(saved) == 2:  # Early runs recorded only the shape and the type.
            saved = [*saved, None, False]
        shape, dtype, classes, ragged = saved
        return cls(tuple(shape), np.dtype(dtype), tuple(classes) if classes else None, ragged)

    def to_json(self) -> list[Any]:
        return [self.shape, str(self.dtype), self.classes, self.ragged]

    def resembles(self, other: "FieldSpec") -> bool:
        """Returns whether both fields have the same kind of dtype and shape, ignoring a variable length."""
        start = 1 if self.ragged or other.ragged else 0
        return (self.shape[start:], self.dtype.kind) == (other.shape[start:], other.dtype.kind)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Spec = Mapping[str, FieldSpec]


@dataclass(frozen=True)
class Schema:
    """How a trainer reads every input. It is saved in each checkpoint, as the weights depend on it."""

    encoding: Encoding | None  # Such as a table's categories and means, or the classes of image folders.
    padding: Padding | None
    buckets: int | list[int] | None  # The setting that the padding came from.
    pack: int | None = None  # The length of packed rows. `padding` is then for examples that aren't packed.

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> "Schema | None":
        if saved is None:
            return None
        padding = Padding(**saved["padding"]) if saved["padding"] else None
        return cls(saved["encoding"], padding, saved["buckets"], saved.get("pack"))

    def to_json(self) -> dict[str, Any]:
        padding = dataclasses.asdict(self.padding) if self.padding else None
        saved = {"encoding": self.encoding, "padding": padding, "buckets": self.buckets}
        return saved | {"pack": self.pack} if self.pack else saved

    def describe(self, batch_spec: Spec) -> Spec:
        """The spec of one batch, with what holds for all: the widest padding, and the names of classes."""
        spec = dict(batch_spec)
        padded = self.padding.widths if self.padding else {}
        if self.pack:
            padded = {name: [self.pack] for name, field in spec.items() if field.shape[:1] == (self.pack,)}
        for field, widths in padded.items():
            for name in spec.keys() & {field, f"{field}_mask"}:
                shape = (max(widths), *spec[name].shape[1:])
                spec[name] = dataclasses.replace(spec[name], shape=shape, ragged=True)
        if self.encoding and self.encoding.get("classes") and "y" in spec:
            spec["y"] = dataclasses.replace(spec["y"], classes=tuple(self.encoding["classes"]))
        return spec


def spec_of(batch: PyTree) -> Spec:
    """The fields of one batch, in the types that they have on a device."""
    return {
        name: FieldSpec(rows.shape[1:], np.dtype(jax.dtypes.canonicalize_dtype(rows.dtype)))
        for name, rows in named_leaves(batch).items()
    }


def spec_from_json(saved: Mapping[str, Any]) -> Spec:
    return {name: FieldSpec.from_json(field) for name, field in saved.items()}
