"""Which examples make up batch n. It is computed from the seed and n, so a resumed run seeks there.

The shuffle uses its own integer hashes. Unlike NumPy's generators, they can't change between versions.
"""

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint64]
Indices = npt.NDArray[np.int64]

_TABLE_LIMIT = 2**16  # Up to here a shuffle is a sorted table. Beyond, each position is computed alone.
_BLOCK = 2**14  # This many positions are computed at once, to spread NumPy's cost per call.
_FEISTEL_ROUNDS = 6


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


class ShuffledOrder:
    """The order of training. Each epoch is `size // batch_size` full batches from a fresh permutation."""

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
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
        length = self._steps_per_block * self.batch_size
        positions = np.arange(block * length, min((block + 1) * length, self.size), dtype=np.uint64)
        return permute(positions, self.size, combine(self.seed, epoch))


class BucketedOrder(ShuffledOrder):
    """The same examples in each epoch, sorted into batches of one bucket, which then come in a random order.

    A bucket's last batch is filled up from the next, so no more is left out than without buckets.
    """

    def __init__(self, buckets: np.ndarray, batch_size: int, seed: int) -> None:
        super().__init__(len(buckets), batch_size, seed)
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
