"""The global generators of Python, NumPy and PyTorch, made a function of the seed for the user's own code."""

import contextlib
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def _torch_generator() -> Any:
    """Returns PyTorch's global generator, or None if nothing has imported PyTorch."""
    return getattr(sys.modules.get("torch"), "default_generator", None)


def seed_globals(seed: int) -> None:
    """Seeds the generators of Python, NumPy and, if it is imported, PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    torch_generator = _torch_generator()
    if torch_generator:
        torch_generator.manual_seed(seed)


@contextlib.contextmanager
def borrowed_globals(seed: int, purpose: str, index: int) -> Iterator[None]:
    """Seeds the generators for the block, and then puts them back.

    A `__getitem__` that augments with `np.random` then draws the same numbers after a resume.

    Args:
        seed: The run's seed.
        purpose: A name that sets this use apart from the others.
        index: Which of this purpose's blocks it is, such as a step.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    entropy = [seed, zlib.crc32(purpose.encode()), index % 2**32]
    random.seed(str(entropy))
    np.random.seed(entropy)
    torch_generator = _torch_generator()
    if torch_generator:
        torch_state = torch_generator.get_state()
        torch_generator.manual_seed(zlib.crc32(str(entropy).encode()))
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch_generator:
            torch_generator.set_state(torch_state)


def globals_position() -> tuple[object, ...]:
    """Returns a value that changes whenever one of the generators is drawn from."""
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    numpy_position = [np.asarray(part).tobytes() for part in numpy_state.values()]
    torch_generator = _torch_generator()
    torch_position = torch_generator.get_state().numpy().tobytes() if torch_generator else None
    return random.getstate(), numpy_position, torch_position
