"""Sequence packing: rows of one length, each of which is filled with whole examples."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onward.data.fields import Ragged, by_field
from onward.data.sampler import Indices, Ingredient, scramble
from onward.data.sources import ID, Source, is_text
from onward.errors import UsageError, listing
from onward.utils.trees import PyTree

PACK = "pack"

_ADDED_FIELDS = ("segments", "positions")


@dataclass(frozen=True)
class Packing:
    """Which examples share each row. It depends only on their lengths, and is the same in every epoch.

    A row past the last one is empty, which lets an evaluation fill up its last batch.

    Attributes:
        width: The number of tokens in a row.
        rows: Each row's examples.
        filled: How many tokens each row holds.
        mixture: The rows of each dataset of a mix, and their share of the rows that training draws.
    """

    width: int
    rows: Ragged
    filled: np.ndarray
    mixture: list[Ingredient]

    @classmethod
    def of(cls, lengths: np.ndarray, width: int, source: Source) -> "Packing":
        """Packs the examples of `source`, which have these lengths.

        Raises:
            UsageError: An example is longer than a row.
        """
        if lengths.max() > width:
            [index] = source.origin(np.array([lengths.argmax()]))
            raise UsageError(
                f"{(lengths > width).sum():,} examples of {source.label} are longer than a row of {width:,} "
                f"tokens. The longest is example {index}, with {lengths.max():,}. Raise `pack`, or truncate "
                "the examples in `preprocess`.",
                PACK,
            )
        # Each dataset of a mix has rows of its own, so that training can draw them by weight.
        parts = source.mixture or [Ingredient("", len(lengths), 1.0)]
        row_numbers = []
        mixture: list[Ingredient] = []
        for part, own in zip(
            parts, np.split(lengths, np.cumsum([part.size for part in parts])), strict=False
        ):
            rows = _best_fit(own, width)
            row_numbers.append(rows + sum(each.size for each in mixture))
            count = int(rows.max(initial=-1)) + 1
            # A weight is a share of the examples, however many of them fit in a row.
            mixture.append(Ingredient(part.name, count, part.share * count / max(part.size, 1)))
        total = sum(each.share for each in mixture) or 1
        mixture = [each._replace(share=each.share / total) for each in mixture]
        row_of = np.concatenate(row_numbers)
        members = Ragged(np.argsort(row_of, kind="stable"), np.bincount(row_of))
        filled = np.bincount(row_of, lengths).astype(np.int64)
        return cls(width, members, filled, mixture if source.mixture else [])

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def fill_rate(self) -> float:
        """The share of all positions that aren't padding."""
        return float(self.filled.mean() / self.width)

    def examples_in(self, rows: Indices) -> Indices:
        """Returns the examples of these rows, end to end."""
        return np.concatenate([np.zeros(0, np.int64), *self.rows[rows[rows < len(self)]].rows()])

    def first_examples(self, rows: Indices) -> Indices:
        """Returns the example that each row begins with. An empty row gets the last row's."""
        return np.asarray(self.rows.values[self.rows.starts[np.minimum(rows, len(self) - 1)]])

    def padding_in(self, rows: Indices) -> tuple[int, int]:
        """Returns how many positions of these rows are padding, and how many there are."""
        positions = len(rows) * self.width
        return positions - int(self.filled[rows[rows < len(self)]].sum()), positions

    def fill(self, rows: Indices, examples: PyTree, source: Source) -> dict[str, np.ndarray]:
        """Lays out the stacked `examples_in` these rows. Examples beyond theirs are left out."""
        counts = [int(self.rows.lengths[row]) if row < len(self) else 0 for row in rows.tolist()]
        fields = token_fields(examples, source)
        lengths = fields["x"].lengths
        segments = np.zeros((len(rows), self.width), np.int32)
        positions = np.zeros_like(segments)
        for place, own in enumerate(np.split(lengths, np.cumsum(counts))[:-1]):
            if own.sum() > self.width:
                raise UsageError(
                    f"examples of {source.label} have become longer than when they were packed, and no "
                    "longer fit in their row. Add tokens in `preprocess` only, and not at random.",
                    PACK,
                )
            own = own[own > 0]
            segments[place, : own.sum()] = np.repeat(np.arange(len(own)) + 1, own)
            positions[place, : own.sum()] = np.arange(own.sum()) - np.repeat(np.cumsum(own) - own, own)
        is_token = segments > 0
        packed = {}
        for name, field in fields.items():
            packed[name] = np.zeros((*segments.shape, *field.values.shape[1:]), field.dtype)
            packed[name][is_token] = np.concatenate(field.rows())[: is_token.sum()]
        packed.setdefault("mask", packed.get("y_mask", is_token))
        return packed | {"segments": segments, "positions": positions}


def token_fields(examples: PyTree, source: Source, needed: Sequence[str] = ("x", "y")) -> dict[str, Ragged]:
    """Returns the fields of some stacked examples, without their texts and ids.

    Raises:
        UsageError: One that is `needed` is missing, or one doesn't have a value for each token.
    """
    numeric = {name: rows for name, rows in by_field(examples).items() if name != ID and not is_text(rows)}
    if not numeric.keys() >= set(needed) or numeric.keys() & set(_ADDED_FIELDS):
        raise UsageError(
            "packing needs token sequences in the fields 'x' and 'y', and adds 'segments' and 'positions' "
            f"itself, but {source.label} has {listing(map(repr, numeric)) or 'only text'}. Rename the "
            "fields, or give a text file a `tokenizer`.",
            PACK,
        )
    fields = {}
    for name in sorted(numeric, key=lambda name: name != "x"):
        rows = numeric[name]
        if isinstance(rows, Ragged) or rows.ndim > 1:
            fields[name] = rows if isinstance(rows, Ragged) else Ragged.of(list(rows))
        if name not in fields or not np.array_equal(fields[name].lengths, fields["x"].lengths):
            raise UsageError(
                f"the field {name!r} of {source.label} doesn't have one value for each token, so its "
                "examples can't share a row. Remove `pack`, which is for language models, or remove "
                "that field.",
                PACK,
            )
    return fields


def _best_fit(lengths: np.ndarray, width: int) -> Indices:
    """Returns each example's row. From the longest on, each goes into the fullest row that has room."""
    # A hash orders the examples of one length, so that neighbours in a sorted file don't share a row.
    order = np.lexsort((scramble(np.arange(len(lengths), dtype=np.uint64)), -lengths))
    rooms: list[int] = []  # The different amounts of room that rows have left, in order.
    rows_with: dict[int, list[int]] = {}
    chosen = []
    count = 0
    for length in lengths[order].tolist():
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room = width
            row = count
            count += 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        chosen.append(row)
        room -= length
        if not rows_with.setdefault(room, []):
            bisect.insort(rooms, room)
        rows_with[room].append(row)
    row_of = np.empty(len(lengths), np.int64)
    row_of[order] = chosen
    # Rows are numbered by their first examples, so that the first few batches aren't all of long ones.
    _, first_examples = np.unique(row_of, return_index=True)
    return np.argsort(np.argsort(first_examples))[row_of]
