"""A train step's compiled programs. Compiler options go with each one, so no global setting changes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from onward.cpu.chunks import Chunk, run_chunk
from onward.cpu.parts import devices_for
from onward.engine.histograms import distribution
from onward.engine.loss import Context
from onward.engine.settings import Sharding
from onward.engine.sharding import Placement
from onward.engine.state import Controls, Report, TrainState
from onward.engine.step import TrainStep
from onward.errors import UsageError
from onward.utils.trees import Arrays, PyTree, is_key, named_leaves


class CompiledStep:
    """The programs of one `TrainStep`. The first four take `(state, batch, context, controls)`.

    Attributes:
        update: Returns the new state's fields as a dict, and a report, for a batch or a `Chunk`. It consumes
            the old state. Making a `TrainState` within the call would run Python code, where a Ctrl-C
            could strike and lose both states.
        one_update: The step for one batch, without compiler options, so that another program can call it.
        gradients: Returns the update's gradients, and changes nothing.
        finite_flags: Returns the update's `Proposal.finite`.
        init_optimizer: Returns the optimizer's initial state for some weights, by name.
        histogram: Returns an array's histogram and norm.
    """

    def __init__(self, train_step: TrainStep) -> None:
        self.train_step = train_step
        self._placement = train_step.placement
        whole = self._placement.whole
        self.update = jit(train_step, self._update, donate_argnums=0, out_shardings=(None, whole))
        self.one_update = jax.jit(train_step.within(self._one_update))
        self.gradients = jit(train_step, self._gradients)
        self.finite_flags = jit(train_step, self._finite_flags, out_shardings=whole)
        self.init_optimizer = jit(train_step, self._init_optimizer, keep_unused=True)
        self.histogram = jit(train_step, distribution, out_shardings=whole)
        self._by_parts: dict[int, CompiledStep] = {}

    def in_parts(self, parts: int) -> "CompiledStep":
        """The same step on CPU devices of its own, each of which takes one part of the batch."""
        if parts not in self._by_parts:
            placement = Placement(Sharding(), devices_for(parts))
            self._by_parts[parts] = CompiledStep(dataclasses.replace(self.train_step, placement=placement))
        return self._by_parts[parts]

    def _update(
        self, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> tuple[dict[str, Arrays], Report]:
        if not isinstance(batch, Chunk):
            state, report = self.train_step(state, batch, context, controls)
            return vars(state), report

        def update(state: TrainState, batch: PyTree) -> Any:
            # Through `jit`, so that the loss is traced once, however often the chunk looks at it.
            state, report = self.one_update(state, batch, context, controls)
            images = report.pop("images")
            return state, report, images

        state, reports, images = run_chunk(batch, state, update, lambda state: state.counters["halted"])
        return vars(self._placement.pin(state)), reports | {"images": images}

    def _one_update(self, *inputs: Any) -> tuple[TrainState, Report]:
        return self.train_step(*inputs)

    def _gradients(self, *inputs: Any) -> Arrays:
        return self.train_step.tuned_propose(*inputs).gradients

    def _finite_flags(self, *inputs: Any) -> dict[str, Arrays]:
        return self.train_step.tuned_propose(*inputs).finite

    def _init_optimizer(self, params: Arrays) -> Arrays:
        moments = named_leaves(self.train_step.init_optimizer(params))
        return self._placement.pin({name: _detached(array) for name, array in moments.items()})


def _detached(array: Any) -> jax.Array:
    """A strongly typed copy. An optimizer may start from the weights themselves, which JAX would pass on."""
    array = jnp.copy(array)
    return array if is_key(array) else jax.lax.convert_element_type(array, array.dtype)


def jit(train_step: TrainStep, function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, with the step's mesh, precision and compiler options."""
    return jax.jit(train_step.within(function), compiler_options=compiler_options(train_step), **options)


def memory_needed(compiled: jax.stages.Compiled) -> int:
    """The bytes that a program takes on one device, with its arguments, as the compiler plans it."""
    plan = compiled.memory_analysis()
    sizes = {
        kind: getattr(plan, f"{kind}_size_in_bytes", 0) for kind in ("argument", "output", "alias", "temp")
    }
    return sizes["argument"] + sizes["output"] - sizes["alias"] + sizes["temp"]


def compiler_options(train_step: TrainStep) -> dict[str, Any]:
    """What XLA is told about each of the step's programs."""
    settings = train_step.objective.settings
    options: dict[str, Any] = {}
    if settings.deterministic and train_step.placement.platform == "gpu":
        options["xla_gpu_deterministic_ops"] = True  # It also turns autotuning off, which goes by timings.
    # Each of these saves memory by means of barriers, which the compiler has to keep.
    has_barriers = bool(settings.recompute or settings.lora or settings.precision.frozen)
    return train_step.tuning.compiler_options(options | settings.compiler_options, has_barriers)


def check_compiler_options(options: Mapping[str, Any]) -> None:
    """Raises a `UsageError` if XLA refuses one of the user's options."""
    if not options:
        return
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).removeprefix("INVALID_ARGUMENT: ").rstrip(".")
        raise UsageError(
            f"XLA rejected an option: {cause}. Name the options as in XLA_FLAGS, without the leading dashes.",
            "compiler_options",
        ) from None
