"""Which examples make up batch n. It is computed from the seed and n, so a resumed run seeks there.

The shuffle uses its own integer hashes. Unlike NumPy's generators, they can't change between versions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint64]
Indices = npt.NDArray[np.int64]

_TABLE_LIMIT = 2**16  # Up to here a shuffle is a sorted table. Beyond, each position is computed alone.
_BLOCK = 2**14  # This many positions are computed at once, to spread NumPy's cost per call.
_FEISTEL_ROUNDS = 6
_MIXING = 2  # It sets the keys of a mix apart from those of an epoch and of its buckets.


def scramble(words: Words) -> Words:
    """Applies SplitMix64's output function: a one-to-one map in which every bit affects every other."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def combine(*numbers: int) -> Words:
    """Hashes numbers into a key for `permute`, which depends on each of them and on their order."""
    word = np.zeros(1, np.uint64)
    for number in numbers:
        word = scramble(word ^ np.uint64(number))
    return word


class Ingredient(NamedTuple):
    """One dataset of a mix. Its examples follow those of the one before."""

    name: str
    size: int
    share: float  # Of the training examples.


class ShuffledOrder:
    """The order of training. Each epoch is `size // batch_size` full batches from a fresh permutation.

    With a `mixture`, an epoch is as long, but each ingredient goes through permutations at its own pace.
    """

    def __init__(self, size: int, batch_size: int, seed: int, mixture: Sequence[Ingredient] = ()) -> None:
        self.mixture = mixture
        self.size = size
        self.batch_size = batch_size
        self.seed = seed
        self.steps_per_epoch = size // batch_size
        self._steps_per_block = self.steps_per_epoch if size <= _TABLE_LIMIT else max(1, _BLOCK // batch_size)
        self._cache: dict[tuple[int, int], Indices] = {}  # It holds only the latest block.

    def indices(self, step: int) -> Indices:
        """Returns the examples in the batch that follows `step` earlier ones."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        block, offset = divmod(batch, self._steps_per_block)
        if (epoch, block) not in self._cache:
            self._cache = {(epoch, block): self._compute_block(epoch, block)}
        return self._cache[epoch, block][offset * self.batch_size : (offset + 1) * self.batch_size]

    def _compute_block(self, epoch: int, block: int) -> Indices:
        """Returns the examples of a run of consecutive batches."""
        if self.mixture:
            first_step = epoch * self.steps_per_epoch + block * self._steps_per_block
            return self._draw_mixed(first_step + np.arange(self._steps_per_block + 1))
        length = self._steps_per_block * self.batch_size
        positions = np.arange(block * length, min((block + 1) * length, self.size), dtype=np.uint64)
        return permute(positions, self.size, combine(self.seed, epoch))

    def _draw_mixed(self, steps: Indices) -> Indices:
        """Returns the examples of the batches from the first of `steps` up to the last, which is left out."""
        drawn_before = _apportion(steps * self.batch_size, [each.share for each in self.mixture])
        examples = []
        batches = []
        start = 0
        for number, (ingredient, drawn) in enumerate(zip(self.mixture, drawn_before, strict=True)):
            draws = range(int(drawn[0]), int(drawn[-1]))
            examples.append(start + _in_passes(draws, ingredient.size, self.seed, number))
            batches.append(np.repeat(steps[:-1], np.diff(drawn)))
            start += ingredient.size
        all_examples = np.concatenate(examples)
        all_batches = np.concatenate(batches)
        # A batch is shuffled within, so that each device and each microbatch gets a mixture too.
        lots = scramble(scramble(all_batches.astype(np.uint64)) ^ all_examples.astype(np.uint64))
        return all_examples[np.lexsort((lots, all_batches))]


def _apportion(totals: Indices, shares: list[float]) -> list[Indices]:
    """Divides each total by the shares, in such a way that no count falls as the total rises."""
    counts = {}
    remaining = sorted(range(len(shares)), key=lambda number: shares[number])
    while len(remaining) > 1:
        # The smallest takes at most half of what is left, so rounding can't make the rest fall.
        fraction = shares[remaining[0]] / sum(shares[number] for number in remaining)
        count = np.floor(totals * fraction + 0.5).astype(np.int64)
        counts[remaining.pop(0)] = count
        totals = totals - count
    counts[remaining[0]] = totals
    return [counts[number] for number in range(len(shares))]


def _in_passes(draws: range, size: int, seed: int, ingredient: int) -> Indices:
    """Returns the examples at these places in an endless row of permutations of `range(size)`."""
    pieces = [np.zeros(0, np.int64)]
    for number in range(draws.start // size, (draws.stop - 1) // size + 1):
        first = max(draws.start - number * size, 0)
        end = min(draws.stop - number * size, size)
        key = combine(seed, number, _MIXING, ingredient)
        pieces.append(permute(np.arange(first, end, dtype=np.uint64), size, key))
    return np.concatenate(pieces)


class BucketedOrder(ShuffledOrder):
    """The same examples in each epoch, sorted into batches of one bucket, which then come in a random order.

    A bucket's last batch is filled up from the next, so no more is left out than without buckets.
    """

    def __init__(
        self, buckets: np.ndarray, batch_size: int, seed: int, mixture: Sequence[Ingredient] = ()
    ) -> None:
        super().__init__(len(buckets), batch_size, seed, mixture)
        self._buckets = buckets
        self._steps_per_block = self.steps_per_epoch  # Sorting needs the whole epoch at once.

    def _compute_block(self, epoch: int, block: int) -> Indices:
        shuffled = super()._compute_block(epoch, block)
        steps = self.steps_per_epoch
        batches = shuffled[np.argsort(self._buckets[shuffled], kind="stable")].reshape(steps, self.batch_size)
        batch_order = permute(np.arange(steps, dtype=np.uint64), steps, combine(self.seed, epoch, 1))
        return batches[batch_order].ravel()


def permute(positions: Words, size: int, key: Words) -> Indices:
    """Returns what stands at `positions` in the permutation of `range(size)` that `key` chooses."""
    if size <= _TABLE_LIMIT:
        return np.argsort(scramble(np.arange(size, dtype=np.uint64) ^ key))[positions]
    # The cipher permutes a larger range. Repeating it until a value lands inside `size` permutes that.
    half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    values = _feistel(positions, half_bits, key)
    while (values >= size).any():
        outside = np.flatnonzero(values >= size)
        values[outside] = _feistel(values[outside], half_bits, key)
    return values.astype(np.int64)


def _feistel(values: Words, half_bits: np.uint64, key: Words) -> Words:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & mask
    for _ in range(_FEISTEL_ROUNDS):
        key = scramble(key)
        left, right = right, left ^ (scramble(right ^ key) & mask)
    joined: Words = (left << half_bits) | right
    return joined
