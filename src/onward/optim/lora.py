"""LoRA's arrays (Hu et al. 2021) as a checkpoint holds them, and how they are merged into their kernels.

Beside each adapted kernel lie its factors `<kernel>.lora_a`, of shape (rank, inputs), and `<kernel>.lora_b`,
of shape (units, rank). The factors of a stack of layers have the stack's axes before these. Two further
arrays say the rest, so that merging needs neither the model nor the settings.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from onward.utils.trees import Kernel

Array = TypeVar("Array", bound=Any)  # NumPy's or JAX's.

A = ".lora_a"
B = ".lora_b"
SCALE = "lora.scale"  # This is alpha / rank.
INPUT_AXES = "lora.input_axes"  # For each kernel, in the order of their names, a bit for each input axis.


def is_lora(name: str) -> bool:
    """Returns whether an array of a trainer's state is LoRA's, and so no part of the model itself."""
    return name.endswith((A, B)) or name in (SCALE, INPUT_AXES)


def describe(kernels: Mapping[str, Kernel], scale: float) -> dict[str, Any]:
    """Returns the arrays that `merged` needs besides the factors."""
    masks = [sum(1 << axis for axis in kernels[name].inputs) for name in sorted(kernels)]
    return {SCALE: np.float32(scale), INPUT_AXES: np.array(masks, np.int32)}


def unit_axes(axes: Kernel, ndim: int) -> list[int]:
    """Returns the axes of a kernel that its units lie along."""
    return [axis for axis in range(axes.stack, ndim) if axis not in axes.inputs]


def in_layout_of(matrix: Array, shape: tuple[int, ...], axes: Kernel) -> Array:
    """Rearranges a matrix of (layers..., units, inputs) as a kernel of this shape."""
    order = [*range(axes.stack), *unit_axes(axes, len(shape)), *axes.inputs]
    unflattened = matrix.reshape([shape[axis] for axis in order])
    return unflattened.transpose(np.argsort(order).tolist())  # type: ignore[no-any-return]


def merged(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns a model's own arrays, with LoRA's factors added into their kernels.

    Args:
        weights: A run's weights by name, as they are saved. Without LoRA, they are returned as they are.

    Returns:
        The arrays under the model's names. An adapted kernel has at least float32, even if it was held in
        16 bits, which would round much of what was learnt away.
    """
    if SCALE not in weights:
        return dict(weights)
    own = {name: array for name, array in weights.items() if not is_lora(name)}
    adapted = sorted(name for name in own if name + A in weights)
    for name, mask in zip(adapted, weights[INPUT_AXES], strict=True):
        kernel = own[name]
        product = weights[SCALE] * weights[name + B] @ weights[name + A]
        inputs = tuple(axis for axis in range(kernel.ndim) if mask >> axis & 1)
        update = in_layout_of(product, kernel.shape, Kernel(inputs, stack=product.ndim - 2))
        own[name] = np.add(kernel.astype(update.dtype, copy=False), update, order="C")
    return own
