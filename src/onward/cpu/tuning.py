"""Every choice that Onward makes to train faster on a CPU. `cpu_rewrites: false` turns them all off."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from onward.cpu.norms import folded_squared_norm
from onward.cpu.rewrite import rewritten
from onward.utils.trees import PyTree, squared_norm

T = TypeVar("T")

_DISABLED_PASSES = "xla_disable_hlo_passes"
_YNNPACK = "xla_cpu_experimental_ynn_fusion_type"


@dataclass(frozen=True)
class Tuning:
    """How to run an update. When it is off, each method gives the plain way, which an accelerator gets."""

    is_on: bool
    devices: int

    @property
    def uses_chunks(self) -> bool:
        return self.is_on and self.devices == 1

    def rewrite(self, function: Callable[..., T]) -> Callable[..., T]:
        """The same function up to rounding, with slow operations replaced."""
        return rewritten(function, is_divided=self.devices > 1) if self.is_on else function

    def squared_norm(self, gradient: jax.Array) -> jax.Array:
        return folded_squared_norm(gradient) if self.is_on and self.devices == 1 else squared_norm(gradient)

    def apply_if(self, condition: jax.Array, change: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
        """`change(state)` if the condition holds, and otherwise `state`."""
        # The CPU can't select in place, which takes over twice as long as a branch for a large model. An
        # accelerator can, and there a branch would wait for the host to read its condition.
        if self.is_on:
            return jax.lax.cond(condition, change, lambda state: state, state)
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(state), state)

    def compiler_options(self, given: dict[str, Any], recomputes: bool) -> dict[str, Any]:
        """The user's options, and those that suit the CPU."""
        if not self.is_on:
            return given
        options = dict(given)
        if jax.__version_info__ < (0, 11) and _YNNPACK not in os.environ.get("XLA_FLAGS", ""):
            # This is the default less convolutions, to which YNNPACK gives one core, and Eigen all.
            options.setdefault(_YNNPACK, "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE")
        if recomputes:
            # The first pass drops barriers before the CPU's schedule is made, and the memory saved with them.
            # The second hands tiny loops to a code generator that fails on a barrier.
            passes = [options.get(_DISABLED_PASSES), "cse_barrier_expander", "small-while-loop-hoisting"]
            options[_DISABLED_PASSES] = ",".join(filter(None, passes))
        return options
