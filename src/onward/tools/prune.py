"""Evaluates a run under one-shot magnitude pruning."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.checkpoint.safetensors_files import write_safetensors
from onward.config import trained
from onward.errors import UsageError
from onward.metrics import only_numbers
from onward.optim.lora import merged
from onward.optim.settings import Kernels
from onward.runs.weights import load_weights
from onward.utils.files import writing


def prune(
    run: str,
    overrides: Sequence[str],
    which: str,
    fractions: Sequence[float],
    choices: Mapping[str, Any],
    out: Path | None,
) -> tuple[list[str], list[dict[str, float]]]:
    """The kernels that are pruned, and a row of metrics for each fraction.

    What `choices` leaves open is as in the run's targeted dropout.
    """
    with trained.evaluating(run, overrides, which) as evaluator:
        config = evaluator.run.job.config
        core = evaluator.run.core
        trained_for = (config.targeted_dropout or Kernels()).model_dump(include=set(Kernels.model_fields))
        if "match" in choices:
            trained_for["exclude"] = []
        kernels = trained_for | dict(choices)
        files = {each: out / f"{kernels['by']}-{each:g}.safetensors" for each in fractions} if out else {}
        for file in files.values():
            if os.path.lexists(file):
                raise UsageError(
                    f"{file} already exists. Nothing was written. Remove it, or give another --out."
                )
        original = load_weights(evaluator.run.checkpoint, ema=config.eval.ema)
        rows = []
        for fraction in fractions:
            with core.starting_anew():
                core.replace_weights(original)
            try:
                names = evaluator.run.trainer.prune(fraction, **kernels)
            except UsageError as error:
                raise UsageError(f"--{error}") from None
            weights = merged(jax.device_get(core.state.weights()))
            zeros = sum(np.count_nonzero(weights[name] == 0) for name in names)
            sparsity = zeros / sum(weights[name].size for name in names)
            rows.append({"fraction": fraction, "sparsity": sparsity} | only_numbers(evaluator.metrics()))
            if out:
                with writing(files[fraction]):
                    write_safetensors(files[fraction], weights)
    return names, rows
