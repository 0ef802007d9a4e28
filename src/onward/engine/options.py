"""What the compiler is told. Options go with each program, so no global setting changes."""

import os
from typing import Any

import jax

from onward.engine.settings import TrainerSettings
from onward.errors import UsageError

_DISABLED = "xla_disable_hlo_passes"
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"


def compiler_options(settings: TrainerSettings, platform: str) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if settings.deterministic else {}
    if (
        platform == "cpu"
        and jax.__version_info__ < (0, 11)
        and _YNNPACK not in os.environ.get("XLA_FLAGS", "")
    ):
        # The default, less convolutions. This YNNPACK gives each one core, and Eigen uses them all.
        options[_YNNPACK] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    options |= settings.compiler_options
    if platform == "cpu" and settings.recompute:
        # This pass drops barriers before the CPU's schedule is made, and the memory saved with them.
        options[_DISABLED] = ",".join(filter(None, [options.get(_DISABLED), "cse_barrier_expander"]))
    return options


def check_options(settings: TrainerSettings) -> None:
    if settings.compiler_options:
        try:
            jax.jit(lambda: 0, compiler_options=settings.compiler_options).lower().compile()
        except jax.errors.JaxRuntimeError as error:
            cause = str(error).removeprefix("INVALID_ARGUMENT: ").rstrip(".")
            repair = "Write them as in XLA_FLAGS, without the dashes."
            raise UsageError(f"XLA refuses one: {cause}. {repair}", "compiler_options") from None
