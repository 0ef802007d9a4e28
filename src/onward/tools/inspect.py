"""What a config would train on and with, found without training."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from onward.config.experiment import Preview, build
from onward.config.jobs import Job
from onward.data.pipeline import Batch
from onward.data.text.encoding import is_of_text
from onward.engine.compiled import memory_needed
from onward.engine.flops import count_flops
from onward.errors import UsageError
from onward.logs.formatting import natural_order
from onward.train.core import TrainerCore
from onward.utils.files import writing
from onward.utils.images import images, to_png
from onward.utils.trees import is_floating, is_key, named_leaves

BATCHES = 3
_VALUES = 5
_RATES = 49
_IMAGES = 32
_LEAST_SIDE = 8
_BATCHES_FOR_PADDING = 100


def inspect(job: Job, pictures: Path | None) -> dict[str, Any]:
    with build(job) as experiment:
        preview = experiment.preview()
        plan = preview.plan
        core = preview.core
        batches = [preview.loader.batch(step) for step in range(min(BATCHES, plan.total_steps))]
        batch_size = len(batches[0].identity["index"])
        problem = core.placement.misfit(batch_size)
        if problem and core.placement.is_chosen and plan.batch_size:
            raise UsageError(problem, "batch_size")
        for batch in batches:
            core.checks.warn_of_mistakes(core.loss_call(in_chunks=False), batch)
        files = _draw(batches, pictures) if pictures else []
        traced = core.compiled.update.trace(*core.inputs(batches[0].fields))
        steps = np.unique(np.linspace(0, plan.total_steps - 1, _RATES).round().astype(int)).tolist()
        return {
            "examples": plan.data.source.size,
            "batch_size": batch_size,
            "total_steps": plan.total_steps,
            "devices": core.placement.describe(),
            "batches": [_describe_batch(step, batch) for step, batch in enumerate(batches, start=1)],
            "text": _as_text(batches[0], preview),
            "pictures": list(map(str, files)),
            "parameters": _parameters(core, batches, traced.out_info[1]["unreached"]),
            "learning_rate": [
                {"step": done + 1, "lr": float(f"{rate:.7g}")}
                for done, rate in core.train_step.learning_rates(steps, batch_size).items()
            ],
            "buckets": _buckets(preview),
            "packing": _packing(preview),
            "update": _cost(traced, core),
        }


def _as_on_the_device(batch: Batch) -> dict[str, np.ndarray]:
    fields = {name: np.asarray(rows) for name, rows in named_leaves(batch.fields).items()}
    with np.errstate(over="ignore"):
        return {name: rows.astype(jax.dtypes.canonicalize_dtype(rows.dtype)) for name, rows in fields.items()}


def _describe_batch(step: int, batch: Batch) -> dict[str, Any]:
    fields = []
    for name, rows in _as_on_the_device(batch).items():
        values = np.abs(rows) if rows.dtype.kind == "c" else rows
        values = values.astype(np.float64) if is_floating(values) else values.astype(np.int64)
        finite = values[np.isfinite(values)]
        fields.append(
            {
                "field": name,
                "shape": list(rows.shape),
                "dtype": str(rows.dtype),
                "min": finite.min().item() if finite.size else None,
                "max": finite.max().item() if finite.size else None,
                "mean": finite.mean().item() if finite.size else None,
                "nan": int(np.isnan(values).sum()),
                "infinite": int(np.isinf(values).sum()),
                "values": values.ravel()[:_VALUES].tolist(),
            }
        )
    return {
        "step": step,
        **{name: column.tolist() for name, column in batch.identity.items()},
        "fields": fields,
    }


def _as_text(batch: Batch, preview: Preview) -> list[dict[str, Any]]:
    encoding = preview.loader.schema.encoding
    if not is_of_text(encoding):
        return []
    from onward.data.text.decoding import decode_batch  # Only text pays for importing PyArrow.

    return decode_batch(_as_on_the_device(batch), encoding)


def _draw(batches: list[Batch], folder: Path) -> list[Path]:
    sheets = {}
    for step, batch in enumerate(batches, start=1):
        for name, rows in _as_on_the_device(batch).items():
            rows = rows[..., None] if rows.ndim == 3 else rows
            if rows.ndim == 4 and rows.shape[3] in (1, 3, 4) and min(rows.shape[1:3]) >= _LEAST_SIDE:
                file = folder / ("-".join(["batch", str(step), *re.findall(r"\w+", name)]) + ".png")
                sheets[file] = to_png(images(rows, _IMAGES))
    if not sheets:
        shapes = ", ".join(
            f"{name} is {list(rows.shape)}" for name, rows in _as_on_the_device(batches[0]).items()
        )
        needed = (
            f"An image must be at least {_LEAST_SIDE} x {_LEAST_SIDE}, with a last axis of 1, 3 or 4 "
            "channels or with no channel axis"
        )
        raise UsageError(f"--pictures: no field contains images: {shapes}. {needed}.")
    for file, content in sheets.items():
        with writing(file):
            file.write_bytes(content)
    return list(sheets)


def _parameters(core: TrainerCore, batches: list[Batch], unreached: dict[str, None]) -> list[dict[str, Any]]:
    """Every batch's gradient is taken at the initial weights."""
    norms: dict[str, list[float]] = {}
    for batch in batches:
        for name, gradient in core.compiled.gradients(*core.inputs(batch.fields)).items():
            norms.setdefault(name, []).append(float(core.compiled.histogram(gradient).norm))

    def gradient_of(name: str) -> dict[str, Any]:
        if name not in norms:
            return {"gradient": None, "gradient_norm": None}
        if name in unreached:
            verdict = "none"
        elif not np.isfinite(norms[name]).all():
            verdict = "not finite"
        else:
            verdict = "ok" if any(norms[name]) else "zero"
        return {"gradient": verdict, "gradient_norm": norms[name][0]}

    state = core.state
    waiting = core.train_step.current_model.frozen  # It includes what `unfreeze` trains only later.
    trained = {name: array for name, array in state.params.items() if name not in waiting}
    frozen = state.frozen | {name: array for name, array in state.params.items() if name in waiting}
    kinds = {"trained": trained, "frozen": frozen, "buffer": state.buffers}
    rows = [
        {
            "name": name,
            "shape": list(array.shape),
            "dtype": str(array.dtype),
            "size": array.size,
            "kind": kind,
            "sharding": _split_of(array),
            **gradient_of(name),
        }
        for kind, arrays in kinds.items()
        for name, array in arrays.items()
        if not is_key(array)
    ]
    return sorted(rows, key=lambda row: natural_order(row["name"]))


def _split_of(array: jax.Array) -> list[str | None] | None:
    """The mesh's axes that divide each of its own, or None where every device has all of it."""
    if array.sharding.is_fully_replicated:
        return None
    spec = [*getattr(array.sharding, "spec", ()), *[None] * array.ndim][: array.ndim]
    return ["+".join(axes) if isinstance(axes, tuple) else axes for axes in spec]


def _buckets(preview: Preview) -> dict[str, Any] | None:
    plan = preview.plan
    padding = preview.loader.schema.padding
    if padding is None or plan.data.packing:
        return None
    count = min(plan.total_steps, plan.steps_per_epoch, _BATCHES_FOR_PADDING)
    batches: Counter[Any] = Counter()
    cells: dict[Any, np.ndarray] = {}
    for batch in map(preview.loader.batch, range(count)):
        widths = tuple(padding.widths_for(batch.longest).items())
        batches[widths] += 1
        cells[widths] = cells.get(widths, 0) + np.array(batch.padding)
    padded, total = np.sum(list(cells.values()), axis=0).tolist()
    return {
        "widths": {name: list(widths) for name, widths in padding.widths.items()},
        "batches": count,
        "padding": padded / total,
        "used": [
            {"widths": dict(widths), "batches": batches[widths], "padding": float(np.divide(*cells[widths]))}
            for widths in sorted(batches)
        ],
    }


def _packing(preview: Preview) -> dict[str, Any] | None:
    packing = preview.plan.data.packing
    if packing is None:
        return None
    return {"length": packing.width, "rows": len(packing), "fill_rate": packing.fill_rate}


def _cost(traced: Any, core: TrainerCore) -> dict[str, Any]:
    """Of the first batch. Memory is one device's, as the compiler plans it."""
    compiled = traced.lower().compile()
    held = sum(array.addressable_shards[0].data.nbytes for array in core.state.flatten().values())
    return {
        "flops": count_flops(traced.jaxpr.jaxpr),
        "state_bytes": held,
        "working_bytes": getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0),
        "total_bytes": memory_needed(compiled),
    }
