"""A run's weights as NumPy arrays."""

import os

import numpy as np

from onward.checkpoint.format import MODEL, read_checkpoint
from onward.errors import UsageError
from onward.runs.locate import checkpoint_at

_EMA = "ema/"


def load_weights(
    run: str | os.PathLike[str], checkpoint: str | int = "latest", *, ema: bool = False
) -> dict[str, np.ndarray]:
    """The model's parameters and buffers, by `/`-joined path. No code from the run is imported.

    Args:
        run: A run folder, the URL of its mirror, or a folder that `Trainer.save` wrote.
        checkpoint: `"latest"`, `"best"` or a step.
        ema: Gives the moving average in place of each trained weight.
    """
    groups = (MODEL, _EMA) if ema else (MODEL,)
    with checkpoint_at(run, checkpoint) as folder:
        arrays = read_checkpoint(folder, lambda name: name.startswith(groups))
    if ema and not any(name.startswith(_EMA) for name in arrays):
        raise UsageError(f"{run} keeps no moving average. Train with ema=0.999, say.", "ema")
    return {
        name.removeprefix(group): arrays[name]
        for group in groups
        for name in arrays
        if name.startswith(group)
    }
