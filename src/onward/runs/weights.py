"""A run's weights as NumPy arrays."""

import os

import numpy as np

from onward.checkpoint.format import MODEL, for_evaluation, list_arrays, verify_checkpoint
from onward.errors import UsageError
from onward.optim.lora import merged
from onward.runs.locate import checkpoint_at

_EMA = "ema/"


def load_weights(
    run: str | os.PathLike[str], checkpoint: str | int = "latest", *, ema: bool = False
) -> dict[str, np.ndarray]:
    """Reads a trained model's weights as NumPy arrays, without building the model.

    No code from the run is imported, and nothing is unpickled. Every file is checked against its checksum. If
    the optimizer was schedule-free, the result holds the weights that it is evaluated at. LoRA's factors are
    merged into their kernels.

    Args:
        run: A run folder, the URL of its mirror, or a folder that `Trainer.save` wrote.
        checkpoint: Which checkpoint of a run to read: `"latest"`, `"best"` or a step number.
        ema: Whether to return the EMA (exponential moving average) of each trained weight instead.

    Returns:
        A dict of the model's parameters and buffers. Each key is a path such as `encoder/kernel`.

    Raises:
        UsageError: There is no such run or checkpoint, or `ema` is set and the run keeps no EMA.
        CheckpointError: The checkpoint is damaged, or the mirror can't be reached.

    Examples:
        >>> import numpy as np, onward, optax, tempfile
        >>> model = {"w": np.ones(2, np.float32)}
        >>> trainer = onward.Trainer(model, lambda model, batch: batch["x"] @ model["w"], optax.sgd(0.1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = trainer.save(f"{folder}/saved")
        ...     onward.load_weights(f"{folder}/saved")
        {'w': array([1., 1.], dtype=float32)}
    """
    groups = (MODEL, _EMA) if ema else (MODEL,)
    with checkpoint_at(run, checkpoint) as folder:
        verify_checkpoint(folder)
        saved = for_evaluation(list_arrays(folder))
        arrays = {name: array.read() for name, array in saved.items() if name.startswith(groups)}
    if ema and not any(name.startswith(_EMA) for name in arrays):
        raise UsageError(
            f"{run} keeps no EMA (exponential moving average) of the weights. Train with the ema setting, "
            "for example ema=0.999.",
            "ema",
        )
    weights: dict[str, np.ndarray] = {}
    for group in groups:  # The averages come last, so they replace the trained weights.
        weights |= {name.removeprefix(group): arrays[name] for name in arrays if name.startswith(group)}
    return merged(weights)
