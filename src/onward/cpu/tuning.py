"""Every choice that Onward makes to train faster on a CPU. `cpu_rewrites: false` turns them all off."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from onward.cpu.norms import folded_squared_norm
from onward.cpu.rewrite import rewritten
from onward.utils.trees import squared_norm

T = TypeVar("T")

_DISABLED_PASSES = "xla_disable_hlo_passes"
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"


class Tuning:
    """The plain way to run an update, which is what an accelerator gets."""

    # An accelerator works through its queue while the host goes on, and a GPU's loop waits for the host.
    uses_chunks = False

    def rewrite(self, function: Callable[..., T]) -> Callable[..., T]:
        """The same function up to rounding, with slow operations replaced."""
        return function

    def squared_norm(self, gradient: jax.Array) -> jax.Array:
        return squared_norm(gradient)

    def apply_if(self, condition: jax.Array, change: Callable[[T], T], state: T) -> T:
        """`change(state)` if the condition holds, and otherwise `state`."""
        # An accelerator selects in place, and a branch would wait for the host to read its condition.
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(state), state)  # type: ignore[no-any-return]

    def compiler_options(self, given: dict[str, Any], recomputes: bool) -> dict[str, Any]:
        """The user's options, and any that this tuning adds."""
        return given


@dataclass(frozen=True)
class _CpuTuning(Tuning):
    is_one_device: bool

    @property
    def uses_chunks(self) -> bool:  # type: ignore[override]
        return self.is_one_device

    def rewrite(self, function: Callable[..., T]) -> Callable[..., T]:
        return rewritten(function)

    def squared_norm(self, gradient: jax.Array) -> jax.Array:
        return folded_squared_norm(gradient) if self.is_one_device else squared_norm(gradient)

    def apply_if(self, condition: jax.Array, change: Callable[[T], T], state: T) -> T:
        # The CPU can't select in place, which takes over twice as long as a branch for a large model.
        return jax.lax.cond(condition, change, lambda state: state, state)  # type: ignore[no-any-return]

    def compiler_options(self, given: dict[str, Any], recomputes: bool) -> dict[str, Any]:
        options = dict(given)
        if jax.__version_info__ < (0, 11) and _YNNPACK not in os.environ.get("XLA_FLAGS", ""):
            # This is the default less convolutions, to which YNNPACK gives one core, and Eigen all.
            options.setdefault(_YNNPACK, "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE")
        if recomputes:
            # This pass drops barriers before the CPU's schedule is made, and the memory saved with them.
            earlier = options.get(_DISABLED_PASSES, "")
            options[_DISABLED_PASSES] = f"{earlier},cse_barrier_expander".removeprefix(",")
        return options


def choose_tuning(platform: str, devices: int, is_on: bool) -> Tuning:
    """The tuning for so many devices of a platform. It follows from these alone, and never from a clock."""
    if platform == "cpu" and is_on:
        return _CpuTuning(is_one_device=devices == 1)
    return Tuning()
