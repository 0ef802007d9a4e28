"""The global generators of Python, NumPy and PyTorch, made a function of the seed for the user's own code."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := _torch_generator():
        torch.manual_seed(seed)


@contextlib.contextmanager
def borrowed_globals(seed: int, purpose: str, index: int) -> Iterator[None]:
    """Seeds the generators for the block, and then puts them back.

    A `__getitem__` that augments with `np.random` then draws the same numbers after a resume.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    words = [seed, zlib.crc32(purpose.encode()), index % 2**32]
    random.seed(str(words))
    np.random.seed(words)
    if torch := _torch_generator():
        torch_state = torch.get_state()
        torch.manual_seed(zlib.crc32(str(words).encode()))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_state(torch_state)


def globals_position() -> tuple[Any, ...]:
    """It changes whenever one of the generators is drawn from."""
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    torch = _torch_generator()
    keys = [np.asarray(part).tobytes() for part in numpy_state.values()]
    return random.getstate(), keys, torch and torch.get_state().numpy().tobytes()
