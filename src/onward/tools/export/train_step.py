"""Forward, backward and update as one program over flat dicts of arrays."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.checkpoint.safetensors_files import write_safetensors
from onward.config.compile_cache import keep_own_names
from onward.config.experiment import Preview
from onward.engine.compiled import CompiledStep, compiler_options
from onward.engine.state import APPLIED
from onward.logs.jsonl import to_json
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
    core = preview.core
    notes = []
    placement = core.placement.for_platform(_BACKENDS.get(platform, "gpu"))
    target = dataclasses.replace(core.train_step, placement=placement)
    state, batch, context, controls = core.inputs(preview.loader.batch(0).fields)
    batch = jax.tree.map(jax.numpy.asarray, batch)
    # Only a run's tasks scale the learning rate, so an export has no input for that.
    fixed = {
        "controls": {name: value for name, value in controls.items() if name != "lr_scale"},
        "context": context,
    }
    batch_layout = TreeLayout.of(batch)
    fixed_layout = TreeLayout.of(fixed)
    live = fixed_layout.name(fixed)
    update = jax.jit(CompiledStep(target).one_update, out_shardings=(None, placement.whole))

    def train_step(arrays: Arrays, batch: Arrays, constants: Arrays) -> tuple[Arrays, Arrays]:
        given = fixed_layout.fill({name: from_raw(array, live[name]) for name, array in constants.items()})
        controls = given["controls"] | {"lr_scale": 1.0}
        new, report = update(state.unflatten(arrays), batch_layout.fill(batch), given["context"], controls)
        about = {
            "lr": report["lr"],
            "grad_norm": report["grad_norm"],
            "applied": report["outcome"] == APPLIED,
        }
        return new.flatten(), about | report["metrics"]

    inputs = {
        "state": state.flatten(),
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
    if placement.platform == core.placement.platform:
        optimised = core.compiled.update.lower(*core.inputs(batch)).compile().as_text()
        (folder / "step.hlo.txt").write_text(optimised, encoding="utf-8")
    else:
        notes.append(
            "The optimized HLO (step.hlo.txt) was not written, because that needs a machine with the "
            f"{platform} compiler and hardware."
        )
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
        "compiler_options": compiler_options(target),
        "inputs": {name: _forms(arrays) for name, arrays in inputs.items()},
        "report": _forms(outputs[1]),
    }
    (folder / DESCRIPTION_NAME).write_text(to_json(description, indent=2) + "\n")
    if preview.loader.schema.padding:
        notes.append(
            "The exported step only accepts the padded lengths of the first batch. To pad all batches to "
            "the same length, add data.buckets=1."
        )
    return notes


def _forms(arrays: Mapping[str, Any]) -> dict[str, Any]:
    forms: dict[str, Any] = {}
    for name, array in arrays.items():
        forms[name] = {"shape": list(array.shape), "dtype": str(np.dtype(array.dtype))}
        if isinstance(array, jax.Array) and len(getattr(array.sharding, "spec", ())):
            forms[name]["sharding"] = list(array.sharding.spec)  # type: ignore[attr-defined]
    return forms
