"""Tells kernels from biases, scales and embeddings by their names and shapes."""

import re
from collections.abc import Iterable

import numpy as np

from onward.utils.trees import Arrays, Kernel


def leaf_name(name: str) -> str:
    return name.rpartition("/")[2]


def find_matrices(params: Arrays, others: Iterable[str] = ()) -> frozenset[str]:
    # Attention layers and stacked layers have biases and scales with several axes.
    vectors = ("bias", "scale", *others)
    return frozenset(name for name in params if np.ndim(params[name]) > 1 and leaf_name(name) not in vectors)


def find_kernels(matrices: Iterable[str], params: Arrays) -> dict[str, Kernel]:
    names = (name for name in sorted(matrices) if not re.search("emb|token|^w[pt]e$", leaf_name(name)))
    biases = {name: params.get(name.removesuffix(leaf_name(name)) + "bias", ()) for name in names}
    return {name: _axes(np.shape(params[name]), np.shape(bias)) for name, bias in biases.items()}


def _axes(shape: tuple[int, ...], bias: tuple[int, ...]) -> Kernel:
    """A bias has one value for each unit, in each layer of a stack."""
    for stack in range(len(bias) if len(bias) < len(shape) else 0):
        first_unit = len(shape) - len(bias) + stack
        if bias == shape[:stack] + shape[first_unit:]:
            return Kernel(tuple(range(stack, first_unit)), stack)
    return Kernel(tuple(range(len(shape) - 1)))
