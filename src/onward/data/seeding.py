"""Python's and NumPy's global generators, made a function of the seed for the user's own code."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def borrowed_globals(seed: int, purpose: str, index: int) -> Iterator[None]:
    """Seeds both generators for the block, and then puts them back.

    A `__getitem__` that augments with `np.random` then draws the same numbers after a resume.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    words = [seed, zlib.crc32(purpose.encode()), index]
    random.seed(str(words))
    np.random.seed(words)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
