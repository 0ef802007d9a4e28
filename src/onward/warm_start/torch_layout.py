"""PyTorch's names and axis orders, as Flax, Keras and Equinox have them."""

import numpy as np

_LEAVES = {
    "weight": ("kernel", "scale", "gamma", "embedding", "embeddings"),
    "bias": ("beta",),
    "running_mean": ("mean", "moving_mean"),
    "running_var": ("var", "moving_variance"),
}


def names_for(path: str) -> list[str]:
    """Its own name comes first, which is Equinox's too."""
    module, slash, leaf = path.rpartition("/")
    return [module + slash + name for name in (leaf, *_LEAVES.get(leaf, ()))]


def arranged(array: np.ndarray, origin: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if origin.endswith("weight") and name.endswith("kernel") and array.ndim > 1:
        array = array.transpose(*range(2, array.ndim), 1, 0)  # From (outputs, inputs, *window).
    # Equinox's conv biases and Keras's depthwise kernels have axes of length 1 in other places.
    fits = len(shape) > 2 or array.ndim == 1
    return (
        array.reshape(shape) if fits and array.squeeze().shape == tuple(n for n in shape if n != 1) else array
    )
