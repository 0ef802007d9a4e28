"""A run's weights as NumPy arrays."""

import os

import numpy as np

from onward.runs.checkpoint import MODEL, read_checkpoint
from onward.runs.folder import find_checkpoint


def load_weights(run: str | os.PathLike[str], checkpoint: str | int = "latest") -> dict[str, np.ndarray]:
    """The model's parameters and buffers, by `/`-joined path. No code from the run is imported.

    Args:
        run: A run folder, or a folder that `Trainer.save` wrote.
        checkpoint: `"latest"`, `"best"` or a step.
    """
    arrays = read_checkpoint(find_checkpoint(run, checkpoint), lambda name: name.startswith(MODEL))
    return {name.removeprefix(MODEL): array for name, array in arrays.items()}
