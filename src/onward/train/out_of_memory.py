"""Explains an out-of-memory error, with the sizes and the settings that help."""

import contextlib
import re
from collections.abc import Iterator

import jax

from onward.engine.sharding import bytes_per_device
from onward.errors import OnwardError
from onward.logs.formatting import format_amount
from onward.train.core import TrainerCore

_SIGNS = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory")
_SHARDING = "`sharding: fsdp` divides the weights and the optimizer's state among the devices."


class OutOfMemoryError(OnwardError, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    """It is still JAX's error too, which a program may catch in order to try a smaller batch."""


@contextlib.contextmanager
def explaining_memory(core: TrainerCore | None, batch_size: int | None = None) -> Iterator[None]:
    """Surrounds work on the devices. Without a `core`, that work is building the model and its optimizer."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # An eager operation raises the latter.
        if isinstance(error, OnwardError) or not _SIGNS.search(str(error)):
            raise
        cause = str(error).splitlines()[0].rstrip(".")
        request = re.search(r"(\d+) bytes", cause)
        if request:
            cause += f" ({format_amount(int(request[1]), 'B')})"
        advice = _for_building() if core is None else _for_running(core, batch_size)
        raise OutOfMemoryError("\n".join([f"The device ran out of memory. {cause}.", *advice])) from error


def _for_building() -> list[str]:
    return [
        "The weights and the optimizer's state don't fit. `microbatches` and `recompute` won't help here.",
        f"- {_SHARDING} Pass the model as a function or a class, so that it is built in shards.",
        "- `lora` or `freeze` needs less optimizer state, and `precision: {frozen: bfloat16}` then halves "
        "the frozen weights.",
    ]


def _for_running(core: TrainerCore, batch_size: int | None) -> list[str]:
    state = core.state_in_place  # The arrays of a failed update can't be moved.
    settings = core.train_step.objective.settings
    parts = {
        "weights": bytes_per_device(state.model_arrays()),
        "optimizer state": bytes_per_device(state.optimizer),
        "EMA": bytes_per_device(state.ema),
        "gradients": bytes_per_device(state.params),
    }
    held = ", ".join(f"{format_amount(size, 'B')} of {name}" for name, size in parts.items() if size)
    limit = (core.placement.mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    capacity = f" It has {format_amount(limit, 'B')} in all." if limit else ""
    batch = f"a batch of {batch_size:,}" if batch_size else "a batch"
    return [
        f"In training, each device holds {held}, and the activations of {batch}.{capacity} To need less:",
        f"- `microbatches` (now {core.train_step.microbatches}) computes a batch in parts, and `auto` finds "
        "how many. Evaluation has its own `batch_size`.",
        "- `recompute` computes the activations of some layers again instead of storing them.",
        f"- `precision` (now {settings.precision.compute}) halves the activations if it is bfloat16.",
        f"- {_SHARDING} The run has {core.placement.describe()}.",
    ]
