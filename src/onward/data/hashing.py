"""Integer hashes for the data's order. Unlike NumPy's generators, they can't change between versions."""

import numpy as np
import numpy.typing as npt

Words = npt.NDArray[np.uint64]


def scramble(words: Words) -> Words:
    """SplitMix64's output function: a one-to-one map in which every bit affects every other."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def combine(*numbers: int) -> Words:
    """One word that depends on each number and on their order."""
    word = np.zeros(1, np.uint64)
    for number in numbers:
        word = scramble(word ^ np.uint64(number))
    return word
