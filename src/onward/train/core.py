"""What a trainer is made of."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr
from jax.typing import ArrayLike

from onward.adapters.base import HAND_STATE
from onward.checkpoint.checkpointer import Checkpointer
from onward.cpu.chunks import Chunk
from onward.cpu.parts import are_parts_allowed, count_parts, devices_for
from onward.data.schema import Schema
from onward.data.stages import Stage
from onward.engine.compiled import CompiledStep, check_compiler_options
from onward.engine.evaluation import Evaluator
from onward.engine.flops import count_flops
from onward.engine.initialization import build, initialize, split_state
from onward.engine.loss import Context, Objective
from onward.engine.model import ModelDef, split_model
from onward.engine.phases import PhasedObjective, PhasedStep, read_phases
from onward.engine.precision import SCALE_COUNTERS
from onward.engine.settings import TrainerSettings
from onward.engine.sharding import Placement, bytes_per_device
from onward.engine.state import (
    DEFAULT_CONTROLS,
    MODEL,
    MODEL_GROUPS,
    Controls,
    Report,
    TrainState,
    as_control,
    initial_counters,
)
from onward.engine.step import TrainStep
from onward.errors import UsageError, brief
from onward.logs.display import make_display
from onward.optim.ema import EMA_WEIGHT
from onward.optim.optimizers import Optimizer
from onward.train.batch_checks import BatchChecks, Call
from onward.utils.accelerators import unused_accelerator_notice
from onward.utils.trees import Arrays, PyTree, count_rows, from_raw, named_leaves, widened


class TrainerCore:
    """The parts that a trainer shares with its loop, its callbacks and the commands.

    Attributes:
        state: The arrays. Every update consumes it, so read it from here each time. If the latest update gave
            each CPU core a part of its batch, reading this copies the arrays back from those devices.
        train_step: How the state is updated. Assign another to train in another way.
        compiled: That step's programs.
        evaluator: The programs that evaluate and predict.
        placement: Where the arrays are.
        checks: What looks for mistakes in each batch before the loss gets it.
        warn: Shows a warning, at every verbosity.
        context: The arrays or second model that the loss may ask for.
        stages: The trainer's `preprocess`, if it has one.
        schema: What was learnt from the training data, once there has been any.
    """

    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any] | None,
        optimizer: Optimizer | optax.GradientTransformation | None,
        phases: object,
        settings: TrainerSettings,
        hand_state: PyTree,
        context: PyTree,
        devices: object,
        preprocess: Callable[..., Any] | None,
    ) -> None:
        check_compiler_options(settings.compiler_options)
        placement = Placement(settings.sharding, devices)
        recipe = read_phases(loss, optimizer, phases)
        first = next(iter(recipe.values()))
        takes_state = all("state" in phase.loss.wants for phase in recipe.values())
        self.warn = warn = make_display(0, placement.group.is_leader).warn
        _warn_of_unused_accelerator(placement.group.is_leader)

        def make_model() -> tuple[ModelDef, dict[str, Arrays], Placement]:
            built = build(model, settings.seed, "model")
            built_state = build(hand_state, settings.seed, "state")
            if hand_state is None:
                built, built_state = split_state(built)
            model_def, groups = split_model(built, built_state, settings, takes_state, functools.cache(warn))
            _check_trainable(built, model_def, settings, trains=first.optimizer is not None)
            arrays = groups["params"] | groups["frozen"] | groups["buffers"]
            # A rule for a kernel or its layer doesn't fit the shapes of LoRA's factors.
            own_arrays = {name: arrays[name] for name in model_def.own_names(arrays)}
            return model_def, groups, placement.for_model(own_arrays, model_def.aliases)

        def make_context() -> tuple[None, Context, Placement]:
            built = Context.of(build(context, settings.seed, "context"))
            return None, built, placement.for_model(built.params | built.buffers, strict=False)

        model_def, groups, self.placement = initialize(model, "model", make_model, placement, warn)
        train_step = TrainStep(Objective(model_def, first.loss, settings), first.optimizer, self.placement)
        if phases is not None:
            objective = PhasedObjective(model_def, first.loss, settings, recipe)
            train_step = PhasedStep(objective, first.optimizer, self.placement)
        self.compiled = CompiledStep(train_step)
        self._compiled_by_form: dict[Hashable, CompiledStep] = {}
        self.evaluator = Evaluator(train_step)
        self.checks = BatchChecks(train_step, warn)
        self.context: Context | None = None
        if context is not None:
            _, self.context, _ = initialize(context, "context", make_context, placement, warn)
        counters = initial_counters(settings.seed)
        if settings.precision.compute == "float16":
            counters |= SCALE_COUNTERS
        self.state = TrainState(**groups, optimizer={}, ema={}, counters=self.placement.own(counters))
        self.reset(optimizer=True, ema=True)
        self.stages = Stage.of(preprocess=preprocess)
        self.schema: Schema | None = None
        self._default_controls: Any = {}
        self._default_controls = self.controls(**DEFAULT_CONTROLS)
        # The host counts along, so that asking for the step doesn't wait for the device.
        self._counted = (self.state.counters["step"], 0)

    @property
    def state(self) -> TrainState:
        self._move_state(self.placement)
        return self.state_in_place

    @state.setter
    def state(self, state: TrainState) -> None:
        self._fields = vars(state)
        # Between updates that divide their batch among the cores, the state stays on those devices.
        self._holder: Placement | None = self.placement

    @property
    def state_in_place(self) -> TrainState:
        """The state on whichever devices the latest update has left it."""
        return TrainState(**self._fields)

    def _move_state(self, placement: Placement) -> None:
        if self._holder is not placement:
            self._holder = None  # An interrupted move is then made again.
            self._fields = placement.own(self._fields)
            self._holder = placement

    @property
    def train_step(self) -> TrainStep:
        return self.compiled.train_step

    @train_step.setter
    def train_step(self, train_step: TrainStep) -> None:
        old = self.train_step
        if train_step.objective is not old.objective:
            self.evaluator = Evaluator(train_step)
        if train_step.objective is not old.objective or train_step.microbatches != old.microbatches:
            self.checks = BatchChecks(train_step, self.warn)
        if train_step is not old:
            self.compiled = CompiledStep(train_step)
            self._compiled_by_form = {}

    @property
    def step(self) -> int:
        """Batches consumed, with those that the device is still working on."""
        counter, step = self._counted
        return step if counter is self._fields["counters"]["step"] else self.state.step

    def thaw(self) -> None:
        """Takes the step that trains whatever `unfreeze` has come to by now."""
        if self.train_step.thaw_steps:
            self.train_step = self.train_step.at_step(self.step)

    def use_microbatches(self, count: int) -> None:
        """Takes the step with this number for `microbatches: auto`."""
        if count != self.train_step.chosen_microbatches:
            self.train_step = dataclasses.replace(self.train_step, chosen_microbatches=count)

    def controls(self, **changed: ArrayLike) -> Controls:
        """The default controls on the devices, with these changes."""
        placed = self.placement.own({name: as_control(name, value) for name, value in changed.items()})
        return self._default_controls | placed  # type: ignore[no-any-return]

    def inputs(
        self, batch: PyTree, controls: Controls | None = None, context: Context | None = None
    ) -> tuple[TrainState, PyTree, Context | None, Controls]:
        """The arguments of `compiled`'s programs for this batch."""
        return (
            self.state,
            self.placement.batch(batch),
            context or self.context,
            controls or self._default_controls,
        )

    def loss_call(self, in_chunks: bool, context: Context | None = None) -> Call:
        """How an update calls the loss, for `checks`. A chunk's program is built from `one_update`."""
        program = self.compiled.one_update if in_chunks else self.compiled.update

        def trace(batch: PyTree) -> jax.stages.Traced:
            return program.trace(*self.inputs(batch, context=context))

        return Call(lambda: self.state, context or self.context, training=True, program=trace)

    def compiled_for(
        self, batch: PyTree, in_chunks: bool = False, context: Context | None = None
    ) -> CompiledStep:
        """The programs for a batch: `compiled`, or those that give each CPU core a part of it.

        The first batch of each form is traced for this, as `loss_call(in_chunks, context)` does it. Both of
        its programs lead to the same choice, so `in_chunks` only saves tracing one that is never run.
        """
        if isinstance(batch, Chunk) or not self.train_step.may_use_parts or not are_parts_allowed():
            return self.compiled
        leaves, structure = jax.tree.flatten((batch, context))
        form = structure, *((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
        if form not in self._compiled_by_form:
            jaxpr = self.loss_call(in_chunks, context).program(batch).jaxpr.jaxpr
            self._compiled_by_form[form] = self._choose_compiled(jaxpr, batch, context)
        return self._compiled_by_form[form]

    def _choose_compiled(self, jaxpr: Jaxpr, batch: PyTree, context: Context | None) -> CompiledStep:
        state_bytes = bytes_per_device(self.state_in_place.flatten())
        parts = count_parts(jaxpr, count_rows(batch), state_bytes, functools.partial(count_flops, jaxpr))
        if parts == 1 or not devices_for(parts):
            return self.compiled
        compiled = self.compiled.in_parts(parts)
        try:
            compiled.update.lower(*self.inputs_for(compiled, batch, context=context))
        except ValueError:  # The loss names a device of its own.
            return self.compiled
        return compiled

    def inputs_for(
        self,
        compiled: CompiledStep,
        batch: PyTree,
        controls: Controls | None = None,
        context: Context | None = None,
    ) -> tuple[TrainState, PyTree, Context | None, Controls]:
        """Like `inputs`, for the programs that `compiled_for` has returned."""
        if compiled is self.compiled:
            return self.inputs(batch, controls, context)
        placement = compiled.train_step.placement
        self._move_state(placement)
        others = placement.place((context or self.context, controls or self._default_controls))
        return self.state_in_place, placement.batch(batch), *others

    def update(
        self, batch: PyTree, controls: Controls | None = None, context: Context | None = None
    ) -> Report:
        """Starts one update, or a `Chunk` of them, and doesn't wait."""
        step = self.step + (int(batch.count) if isinstance(batch, Chunk) else 1)
        compiled = self.compiled_for(batch, context=context)
        calls = itertools.starmap(compiled.update, [self.inputs_for(compiled, batch, controls, context)])
        # The call gives the old state away. Python raises KeyboardInterrupt right after a plain call,
        # which would lose the new one too, but never between an iterator's step and its assignment.
        for self._fields, report in calls:  # noqa: B007
            self._counted = (self._fields["counters"]["step"], step)
        return report  # type: ignore[no-any-return]

    def for_user(self, report: Report) -> Report:
        """The latest update's report, on the devices that the user computes with."""
        return report if self._holder is self.placement else self.placement.own(report)

    def release_halt(self) -> None:
        """Allows updates again after a non-finite step has halted them."""
        counters = jax.device_get(self.state.counters) | {"halted": False}
        self.state = self.state.replace(counters=self.placement.own(counters))

    def reset(self, *, optimizer: bool = False, ema: bool = False) -> None:
        """Starts the optimizer's state, or the moving average, anew from the current weights."""
        params = self.state.for_evaluation().params
        # The old arrays are let go first, because the devices may have no room for both.
        if ema and self.train_step.objective.settings.ema is not None:
            self.state = self.state.replace(ema={})
            # In 16 bits, a slow average would round to no change.
            average = self.placement.take_over(jax.tree.map(widened, params))
            unweighted: dict[str, Any] = {EMA_WEIGHT: np.float32(0)}
            counters = self.state.counters | self.placement.own(unweighted)
            self.state = self.state.replace(ema=average, counters=counters)
        if optimizer:
            self.state = self.state.replace(params=params, optimizer={})
            moments = self.placement.adopt(self.compiled.init_optimizer(params))
            self.state = self.state.replace(optimizer=moments)

    @contextlib.contextmanager
    def starting_anew(self) -> Iterator[None]:
        """Frees the optimizer's state and the average for a block, and then starts them from the weights."""
        self.state = self.state.for_evaluation().replace(optimizer={}, ema={})
        try:
            yield
        finally:
            self.reset(optimizer=True, ema=True)

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes over some of the model's arrays, as saved. Call it within `starting_anew`."""
        lora = self.train_step.objective.model.lora
        if lora:
            weights = {**weights, **lora.cleared(weights, self.state.model_arrays())}
        for group in MODEL_GROUPS:
            # One array is replaced at a time, because the devices may have no room for two models.
            arrays = dict(self._fields[group])
            self.state = self.state.replace(**{group: arrays})
            for name in [name for name in arrays if name in weights]:
                placed = self.placement.own({name: from_raw(weights[name], arrays[name])})
                arrays.update(jax.block_until_ready(placed))

    def make_checkpointer(self) -> Checkpointer:
        renamed = {}
        layout = self.train_step.objective.model.hand_state
        if layout:  # Onward 0.1 numbered an Equinox state's arrays.
            places = named_leaves(layout.fill({name: name for name in layout.names}), HAND_STATE)
            renamed = {MODEL + place: MODEL + name for place, name in places.items()}
        return Checkpointer(self.placement, renamed)


@functools.cache  # Once is enough, however many trainers a process makes.
def _warn_of_unused_accelerator(is_leader: bool) -> None:
    notice = unused_accelerator_notice()
    if notice:
        make_display(0, is_leader).warn(notice)


def _check_trainable(model: object, model_def: ModelDef, settings: TrainerSettings, trains: bool) -> None:
    at_first = model_def.after_thawing(())
    if at_first.trained:
        return
    if at_first.frozen and trains:
        key = "freeze" if settings.train_only is None else "train_only"
        raise UsageError(
            "every weight is frozen. Leave some weights trainable, or pass no optimizer if you only want to "
            "evaluate.",
            key,
        )
    if not at_first.frozen and (trains or jax.tree_util.all_leaves([model])):
        problem = f"{brief(model)} has no floating-point arrays to train."
        raise UsageError(f"{problem} Pass a Flax, Equinox or Keras model, or a pytree of arrays.", "model")
