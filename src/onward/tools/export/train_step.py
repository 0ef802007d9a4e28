"""Forward, backward and update as one program over flat dicts of arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.checkpoint.safetensors_files import write_safetensors
from onward.config.compile_cache import keep_own_names
from onward.config.experiment import Preview
from onward.engine import state as states
from onward.engine.options import compiler_options
from onward.engine.program import Program
from onward.engine.state import APPLIED
from onward.logs.jsonl import to_json
from onward.train.inference import learner_of
from onward.utils.trees import Arrays, TreeLayout, as_raw, from_raw
from onward.version import __version__

FORMAT = 1
DESCRIPTION_NAME = "step.json"
FILE_NAMES = {
    DESCRIPTION_NAME,
    *(f"step.{kind}" for kind in ("jaxexport", "jaxpr.txt", "stablehlo.mlir", "hlo.txt")),
    *(f"{name}.safetensors" for name in ("state", "batch", "constants")),
}
_BACKENDS = {"cpu": "cpu", "cuda": "gpu", "tpu": "tpu"}


def write_train_step(preview: Preview, platform: str, folder: Path) -> list[str]:
    """Returns what there is to say of it."""
    keep_own_names()
    learner, notes = learner_of(preview.trainer), []
    placement, own = learner.placement.for_platform(_BACKENDS.get(platform, "gpu")), learner.program
    program = Program(own.objective, own.optimizer, own.horizon, placement)
    batch = jax.tree.map(jax.numpy.asarray, placement.batch(preview.feed.batch(0).fields))
    fixed = {"controls": learner.controls(), "context": learner.context}
    batch_layout, fixed_layout = TreeLayout.of(batch), TreeLayout.of(fixed)
    live = fixed_layout.name(fixed)
    # Not `program.update`, since only the outermost function may have compiler options.
    update = jax.jit(program.one_update, out_shardings=(None, placement.whole))

    def train_step(state: Arrays, batch: Arrays, constants: Arrays) -> tuple[Arrays, Arrays]:
        given = fixed_layout.fill({name: from_raw(array, live[name]) for name, array in constants.items()})
        new, report = update(
            states.unflatten(state, like=learner.state),
            batch_layout.fill(batch),
            given["context"],
            given["controls"],
        )
        about = {
            "lr": report["lr"],
            "grad_norm": report["grad_norm"],
            "applied": report["outcome"] == APPLIED,
        }
        return states.flatten(new), about | report["metrics"]

    inputs = {
        "state": learner.arrays(),
        "batch": batch_layout.name(batch),
        "constants": {name: as_raw(array) for name, array in live.items()},
    }
    step = jax.jit(train_step)
    traced = step.trace(*inputs.values())
    exported = jax.export.export(step, platforms=[platform])(*inputs.values())
    folder.mkdir()
    (folder / "step.jaxexport").write_bytes(exported.serialize())
    (folder / "step.jaxpr.txt").write_text(str(traced.jaxpr), encoding="utf-8")
    (folder / "step.stablehlo.mlir").write_text(exported.mlir_module(), encoding="utf-8")
    if placement.platform == learner.placement.platform:
        (folder / "step.hlo.txt").write_text(
            learner.trace_update(batch).lower().compile().as_text(), encoding="utf-8"
        )
    else:
        notes.append(f"There is no optimised HLO, which takes the {platform} compiler and its hardware.")
    for name, arrays in inputs.items():
        write_safetensors(folder / f"{name}.safetensors", jax.device_get(arrays))
    outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    description = {
        "format": FORMAT,
        "onward": __version__,
        "jax": jax.__version__,
        "call": "state, report = step.call(state, batch, constants)",
        "platform": platform,
        "devices": exported.nr_devices,
        "mesh": dict(placement.mesh.shape),
        "compiler_options": compiler_options(own.settings, placement.platform),
        "inputs": {name: _forms(arrays) for name, arrays in inputs.items()},
        "report": _forms(outputs[1]),
    }
    (folder / DESCRIPTION_NAME).write_text(to_json(description, indent=2) + "\n")
    if preview.feed.pipeline.padding:
        notes.append(
            "It takes the first batch's widths alone. For one width that fits all, add data.buckets=1."
        )
    return notes


def _forms(arrays: Mapping[str, Any]) -> dict[str, Any]:
    def form(array: Any) -> dict[str, Any]:
        split = list(getattr(array.sharding, "spec", ())) if isinstance(array, jax.Array) else []
        return {"shape": list(array.shape), "dtype": str(np.dtype(array.dtype))} | (
            {"sharding": split} if split else {}
        )

    return {name: form(array) for name, array in arrays.items()}
