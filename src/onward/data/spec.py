"""The shapes and types of a data set's fields."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np

from onward.data.sources import Source
from onward.errors import UsageError, listing
from onward.utils.trees import named_leaves


@dataclass(frozen=True)
class FieldSpec:
    """One field of a single example, without the batch axis. A ragged one has its widest bucket's length."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    classes: tuple[str, ...] | None = None  # The names of a label's classes, where the data has them.
    ragged: bool = False

    @classmethod
    def from_saved(cls, saved: list[Any]) -> "FieldSpec":
        shape, dtype, classes, ragged = saved if len(saved) > 2 else cast(Any, [*saved, None, False])
        return cls(tuple(shape), np.dtype(dtype), classes and tuple(classes), ragged)

    def saved(self) -> list[Any]:
        return [self.shape, str(self.dtype), self.classes, self.ragged]

    def resembles(self, other: "FieldSpec") -> bool:
        start = self.ragged or other.ragged
        return (self.shape[start:], self.dtype.kind) == (other.shape[start:], other.dtype.kind)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Spec = Mapping[str, FieldSpec]


def spec_of(batch: Any) -> dict[str, FieldSpec]:
    canonical = jax.dtypes.canonicalize_dtype
    return {
        name: FieldSpec(rows.shape[1:], np.dtype(canonical(rows.dtype)))
        for name, rows in named_leaves(batch).items()
    }


@contextlib.contextmanager
def explaining_differences(source: Source, find_own: Callable[[], Spec], training: Spec) -> Iterator[None]:
    """Where code that works on the training data fails on this data, says how the two differ.

    Differing isn't wrong in itself: inputs need no labels, and evaluation may use longer sequences.
    """
    try:
        yield
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        own: Spec = training
        with contextlib.suppress(Exception):  # If reading is what failed, the first error says so.
            own = find_own()
        missing = [name for name in training if name not in own]
        if isinstance(error, KeyError) and error.args and error.args[0] in missing:
            problem = f"has no field {error.args[0]!r}, only {listing(map(repr, own))}."
            raise source.error(f"{problem} Name its fields like the training data's.") from error
        for name, field in own.items():
            if isinstance(error, TypeError | ValueError) and not field.resembles(training.get(name, field)):
                problem = f"has {name!r} as {field} per example, but the training data has {training[name]}."
                cause = f"That fails with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
                raise source.error(f"{problem} Prepare both alike. {cause}") from error
        raise
