"""Decides which examples go into which part of a split. It works on arrays, and knows no dataset.

Each function returns the held-out parts by name, and the remaining examples under `train`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onward.data.sampler import Indices, Words, permute
from onward.data.settings import VALIDATION, Split


@dataclass
class Stretch:
    """`count` positions in a permutation of `size` examples. It is indexed like an array.

    The positions begin at `start`, and are consecutive but for those in `gap`.
    """

    size: int
    key: Words
    start: int
    count: int
    gap: range = range(0)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, indices: Indices) -> Indices:
        positions = indices + self.start
        positions = np.where(positions >= self.gap.start, positions + len(self.gap), positions)
        return permute(positions.astype(np.uint64), self.size, self.key)


def count_of(share: float, size: int) -> int:
    """Returns how many of `size` examples a held-out share gets."""
    return max(1, round(share * size))


def at_random(size: int, split: Split, key: Words) -> dict[str, Stretch]:
    """Cuts one permutation into the parts, without listing their examples."""
    parts = {}
    start = 0
    for name, share in split.shares.items():
        parts[name] = Stretch(size, key, start, count_of(share, size))
        start += len(parts[name])
    rest = size - start
    fold = range(0)
    if split.folds:
        first = start + rest * split.held_out_fold // split.folds
        end = start + rest * (split.held_out_fold + 1) // split.folds
        fold = range(first, end)
        parts[VALIDATION] = Stretch(size, key, first, len(fold))
    parts["train"] = Stretch(size, key, start, rest - len(fold), gap=fold)
    return parts


def by_class(classes: Indices, split: Split, key: Words) -> dict[str, Indices]:
    """Lines the examples up class by class, and takes each part at even intervals along that line."""
    shuffled = _shuffled(len(classes), key)
    line = shuffled[np.argsort(classes[shuffled], kind="stable")]
    parts = {}
    for name, share in split.shares.items():
        count = count_of(share, len(classes))
        places = (2 * np.arange(count) + 1) * len(line) // (2 * count)
        parts[name] = line[places]
        line = np.delete(line, places)
    if split.folds:
        fold = slice(split.held_out_fold, None, split.folds)
        parts[VALIDATION] = line[fold]
        line = np.delete(line, fold)
    parts["train"] = line
    return parts


def by_group(groups: Indices, split: Split, key: Words) -> dict[str, Indices]:
    """Fills the parts with whole groups, which come in a random order."""
    sizes = np.bincount(groups)
    line = _shuffled(len(sizes), key)
    parts, folds = _cut(line, sizes, split.shares, blocks=split.folds or 1)
    if split.folds:
        parts[VALIDATION] = folds.pop(split.held_out_fold)
    parts["train"] = np.concatenate(folds)
    return _members(parts, groups)


def by_time(moments: Indices, split: Split) -> dict[str, Indices]:
    """Holds out the latest examples. `moments` numbers the different times, from the earliest.

    With folds, the remaining examples make one block more than there are folds. A fold validates on one
    block, and trains on all the earlier ones.
    """
    sizes = np.bincount(moments)
    latest_first = np.arange(len(sizes))[::-1]
    shares = dict(reversed(split.shares.items()))
    parts, blocks = _cut(latest_first, sizes, shares, blocks=(split.folds or 0) + 1)
    blocks.reverse()
    if split.folds:
        parts[VALIDATION] = blocks[split.held_out_fold + 1]
    parts["train"] = np.concatenate(blocks[: split.held_out_fold + 1])
    return _members(parts, moments)


def _cut(
    line: Indices, sizes: Indices, shares: dict[str, float], blocks: int
) -> tuple[dict[str, Indices], list[Indices]]:
    """Cuts a line of groups into a part for each share, and then what is left into equal blocks."""

    def take(line: Indices, wanted: float, later_parts: int) -> list[Indices]:
        # A part takes as many whole groups as come nearest to its size, but leaves one for each later part.
        totals = np.cumsum(sizes[line[:-later_parts]])
        return np.split(line, [1 + np.abs(totals - wanted).argmin()])

    parts: dict[str, Indices] = {}
    for name, share in shares.items():
        later_shares = len(shares) - len(parts) - 1
        parts[name], line = take(line, share * sizes.sum(), later_shares + blocks)
    equal_blocks = []
    for blocks_left in range(blocks, 1, -1):
        block, line = take(line, sizes[line].sum() / blocks_left, blocks_left - 1)
        equal_blocks.append(block)
    return parts, [*equal_blocks, line]


def by_group_and_class(groups: Indices, classes: Indices, split: Split, key: Words) -> dict[str, Indices]:
    """Gives each group to the part that is furthest short of that group's classes."""
    folds = split.folds or 1
    fold_share = (1 - sum(split.shares.values())) / folds
    targets = np.array([*split.shares.values(), *[fold_share] * folds])
    owners = _assign_groups(groups, classes, targets, key)[groups]
    parts = {name: np.flatnonzero(owners == number) for number, name in enumerate(split.shares)}
    is_training = owners >= len(split.shares)
    if split.folds:
        parts[VALIDATION] = np.flatnonzero(owners == len(split.shares) + split.held_out_fold)
        is_training[parts[VALIDATION]] = False
    parts["train"] = np.flatnonzero(is_training)
    return parts


def _assign_groups(groups: Indices, classes: Indices, targets: np.ndarray, key: Words) -> Indices:
    """Returns each group's part. A part should get the fraction `targets[part]` of every class."""
    class_sizes = np.bincount(classes)
    pairs, counts = np.unique(groups * len(class_sizes) + classes, return_counts=True)
    pair_groups, pair_classes = np.divmod(pairs, len(class_sizes))
    fractions = counts / class_sizes[pair_classes]
    group_count = int(groups.max()) + 1
    starts = np.searchsorted(pair_groups, np.arange(group_count + 1))

    # Heavy groups go first, so that light ones can even the parts out. Similar ones keep a random order.
    _, magnitudes = np.frexp(np.bincount(pair_groups, fractions))
    shuffled = _shuffled(group_count, key)
    line = shuffled[np.argsort(-magnitudes[shuffled], kind="stable")]

    held = np.zeros((len(class_sizes), len(targets)))
    owners = np.zeros(group_count, np.int64)
    empty_parts = set(range(len(targets)))
    for placed, group in enumerate(line.tolist()):
        own_classes = pair_classes[starts[group] : starts[group + 1]]
        added = fractions[starts[group] : starts[group + 1]]
        # This is how much the sum of (held - target)**2 / target would grow, but for a constant.
        costs = added @ (2 * held[own_classes] + added[:, None]) / targets
        part = int(costs.argmin())
        if group_count - placed == len(empty_parts):
            part = min(empty_parts)
        empty_parts.discard(part)
        held[own_classes, part] += added
        owners[group] = part
    return owners


def _shuffled(size: int, key: Words) -> Indices:
    return permute(np.arange(size, dtype=np.uint64), size, key)


def _members(parts: dict[str, Any], groups: Indices) -> dict[str, Indices]:
    """Turns parts that list groups into parts that list examples."""
    return {name: np.flatnonzero(np.isin(groups, chosen)) for name, chosen in parts.items()}
