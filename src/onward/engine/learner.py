"""A program and its current state. The trainer, the loop and callbacks all work through this."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from onward.adapters.base import HAND_STATE, Mode
from onward.cpu.chunks import Chunk
from onward.duration import Horizon
from onward.engine import state as states
from onward.engine.building import build, build_with_state, split_state
from onward.engine.contract import Context, UserFunction
from onward.engine.creating import create
from onward.engine.objective import Objective
from onward.engine.options import check_options
from onward.engine.precision import SCALE_COUNTERS
from onward.engine.program import Controls, Program, finiteness
from onward.engine.settings import TrainerSettings
from onward.engine.setup import check_trainable, take_apart
from onward.engine.sharding import Placement
from onward.engine.state import MODEL, MODEL_GROUPS, Purpose, Report, State, derive_key, model_arrays
from onward.errors import UsageError, listing
from onward.optim.optimizers import Optimizer
from onward.utils.distributed import whole
from onward.utils.trees import Arrays, named_leaves, widened

MAX_STEPS = 2**31 - 1
_COPYING_THREADS = 4


def make_controls(lr: Any = None, loss_weight: Any = 1.0, skips_allowed: int = MAX_STEPS) -> Controls:
    for key, value in {"lr": lr, "loss_weight": loss_weight}.items():
        if np.ndim(value):
            repair = "To weight examples, return onward.mean(errors, where=weights) from the loss."
            raise UsageError(f"expected one number, but got shape {np.shape(value)}. {repair}", key)

    def scalar(value: Any) -> Any:
        return value.astype(float) if isinstance(value, jax.Array) else np.float64(value)

    rate = scalar(np.nan if lr is None else lr)
    return Controls(lr=rate, loss_weight=scalar(loss_weight), skips_allowed=np.int32(skips_allowed))  # type: ignore[typeddict-item]


class Learner:
    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        optimizer: Optimizer | None,
        settings: TrainerSettings,
        hand_state: Any,
        context: Any,
        devices: Any,
    ) -> None:
        check_options(settings)
        self.notes: list[str] = []
        placement, user_loss = Placement(settings.sharding, devices), UserFunction(loss, "loss")

        def make_model() -> tuple[Objective, Any, Placement]:
            built, hand = build_with_state(model, hand_state, settings.seed)
            objective, groups = take_apart(built, hand, user_loss, settings)
            check_trainable(built, groups, settings, trains=optimizer is not None)
            self.model_class = type(built)
            return objective, groups, placement.for_model(model_arrays(groups))  # type: ignore[arg-type]

        def make_context() -> tuple[None, Context, Placement]:
            built = Context.of(build(context, settings.seed, "context"))
            return None, built, placement.for_model(built.params | built.buffers, strict=False)

        objective, groups, self.placement = create(model, "model", make_model, placement, self.notes)
        self.program = Program(objective, optimizer, Horizon(), self.placement)
        self.context: Context | None = None
        if context is not None:
            self.context = create(context, "context", make_context, placement, self.notes)[1]
        scale = SCALE_COUNTERS if settings.precision.compute == "float16" else {}
        counters = self.placement.own(states.new_counters(settings.seed) | scale)
        self.state: State = {**groups, "optimizer": {}, "ema": {}, "counters": counters}  # type: ignore[typeddict-item]
        self._reset_average()
        self.reset_optimizer()
        self.seed = settings.seed
        self._step: int | None = 0  # A copy on the host, so that reading it doesn't wait for the device.

    @property
    def step(self) -> int:
        if self._step is None:
            self._step = int(self.state["counters"]["step"])
        return self._step

    @property
    def skipped_steps(self) -> int:
        return int(self.state["counters"]["skipped"])

    @property
    def loss_scale(self) -> float | None:
        scale = self.state["counters"].get("loss_scale")
        return None if scale is None else float(scale)

    def controls(self, lr: Any = None, loss_weight: Any = 1.0, skips_allowed: int = MAX_STEPS) -> Controls:
        return self.placement.own(make_controls(lr, loss_weight, skips_allowed))

    def context_of(self, given: Any) -> Context | None:
        """One that is given for a single call, or else the trainer's own."""
        if given is None:
            return self.context
        context = Context.of(given)
        if self.placement.splits_state:
            return self.placement.for_model(context.params | context.buffers, strict=False).place(context)
        return self.placement.place(context)

    def plan_for(self, horizon: Horizon) -> None:
        """Compiles anew only if a schedule or a ramp depends on the run's length."""
        program = self.program
        timed = [program.optimizer and program.optimizer.schedule, program.settings.targeted_dropout]
        if horizon != program.horizon and any(each and each.needs_horizon for each in timed):
            self.program = Program(program.objective, program.optimizer, horizon, self.placement)

    def sample_schedule(self, total_steps: int, batch_size: int) -> dict[int, float] | None:
        """The rate at steps a tenth apart, rounded, which is how a changed schedule is noticed."""
        schedule = self.program.optimizer.schedule if self.program.optimizer else None
        if schedule is None or not schedule.varies:
            return None
        steps = [0]
        while (following := steps[-1] + 1 + steps[-1] // 10) < total_steps:
            steps.append(following)
        return {step: float(f"{rate:.5g}") for step, rate in self.rates(steps, batch_size).items()}

    def rates(self, steps: list[int], batch_size: int) -> dict[int, float]:
        """Of the updates that follow so many steps. Empty if the optimizer keeps its rate to itself."""
        if self.program.optimizer is None or (schedule := self.program.optimizer.schedule) is None:
            return {}
        sample = jax.vmap(lambda step: schedule.rate(step, self.program.horizon, batch_size))
        return dict(zip(steps, np.asarray(jax.jit(sample)(np.array(steps, np.int32))).tolist(), strict=True))

    def update(self, batch: Any, controls: Controls, context: Context | None) -> Report:
        """Starts one update, or a `Chunk` of them, and doesn't wait."""
        step, self._step = self.step + (int(batch.count) if isinstance(batch, Chunk) else 1), None
        arguments = [self.state], [self.placement.batch(batch)], [context], [controls]
        # The call gives the old state away. Python raises KeyboardInterrupt right after a plain call,
        # which would lose the new one too, but never between an iterator's step and its assignment.
        for self.state, report in map(self.program.update, *arguments):  # noqa: B007, B020
            self._step = step
        return report  # type: ignore[no-any-return]

    def trace_update(self, batch: Any) -> Any:
        """Runs nothing. `.lower().compile()` of it is what `update` then uses."""
        return self.program.update.trace(
            self.state, self.placement.batch(batch), self.context, self.controls()
        )

    def outline_report(self, batch: Any) -> Any:
        arguments = self.state, self.placement.batch(batch), self.context, self.controls()
        return self.program.one_update.eval_shape(*arguments)[1]

    def gradients(self, batch: Any) -> Arrays:
        """Those of the next update, from a program of their own, which changes nothing."""
        arguments = self.state, self.placement.batch(batch), self.context, self.controls()
        return self.program.gradients(*arguments)  # type: ignore[no-any-return]

    def release_halt(self) -> None:
        """Allows updates again after a non-finite step has halted them."""
        self.state["counters"]["halted"] = self.placement.own(np.False_)  # type: ignore[assignment]
        self._step = None

    def diagnose(self, batch: Any) -> dict[str, list[str]]:
        """The `scalars`, `gradients` and `buffers` that are not finite in the update for `batch`."""
        finite = self.program.diagnose(self.state, self.placement.batch(batch), self.context, self.controls())
        return {kind: _failing(flags) for kind, flags in finite.items()}

    def nonfinite_weights(self) -> list[str]:
        return _failing(finiteness(self.state["params"]))

    def seen_as(self, ema: bool) -> State:
        """The state, with either the weights or their moving average."""
        if ema and self.program.settings.ema is None:
            raise UsageError("the trainer keeps no moving average. Train with ema=0.999, say.", "ema")
        return states.averaged(self.state) if ema else self.state

    def model(self, ema: bool = False) -> Any:
        key = derive_key(np.uint32(self.seed), Purpose.EVALUATE)
        return self.program.objective.caller.adapter.assemble(
            self.placement.own(model_arrays(self.seen_as(ema))), key, Mode()
        )

    def hand_state(self) -> Any:
        layout = self.program.objective.caller.hand_state
        return layout and layout.fill(
            self.placement.own({name: model_arrays(self.state)[name] for name in layout.names})
        )

    def assign(self, model: Any) -> None:
        """Takes over the arrays of a model with the same structure. The optimizer's state stays."""
        program = self.program
        model, hand_state = split_state(model) if program.objective.caller.hand_state else (model, None)
        hand_state = self.hand_state() if hand_state is None else hand_state
        objective, groups = take_apart(model, hand_state, program.objective.loss, program.settings)
        groups = self.placement.own(groups)
        old, new = _outline(self.state), _outline(groups)
        if old != new:
            names = sorted(name for name in old | new if old.get(name) != new.get(name))
            clashes = [
                f"{name} is {new.get(name, 'missing')}, not {old.get(name, 'absent')}" for name in names
            ]
            raise UsageError(f"{listing(clashes, 3)}. Build a new Trainer for another architecture.", "model")
        if objective.caller != program.objective.caller:
            self.program = Program(objective, program.optimizer, program.horizon, self.placement)
        self.state.update(groups)  # type: ignore[typeddict-item]
        if self.step == 0:  # Nothing has been averaged yet.
            self._reset_average()

    def weights(self) -> Arrays:
        """The model's arrays by name, as saved. The next update invalidates them."""
        return {name[len(MODEL) :]: array for name, array in self.arrays().items() if name.startswith(MODEL)}

    def replace_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes over some of the model's arrays, as saved. The optimizer and the average start anew."""
        named = {MODEL + name: array for name, array in weights.items()}
        self.state = self.placement.own(states.unflatten(self.arrays() | named, like=self.state))
        self._reset_average()
        self.reset_optimizer()

    def _reset_average(self) -> None:
        if self.program.settings.ema is not None:  # In 16 bits, a slow average would round to no change.
            self.state["ema"] = self.placement.own(jax.tree.map(widened, self.state["params"]))

    def reset_optimizer(self) -> None:
        self.state["optimizer"] = self.placement.own(
            self.program.initial_optimizer_state(self.state["params"])
        )

    def arrays(self) -> Arrays:
        """The whole state by name. The next update invalidates these arrays."""
        return states.flatten(self.state)

    def snapshot(self, room: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
        """The whole state on the host, safe from later updates. The CPU keeps reusing a `room` for it.

        In a group every process takes part, and the leader alone keeps the result.
        """
        group = self.placement.group
        if self.placement.is_one_cpu:
            return _copied(self.arrays(), {} if room is None else room)
        if group.size == 1:
            return jax.device_get(self.arrays())  # type: ignore[no-any-return]
        gathered: dict[str, np.ndarray] = {}
        for name, array in self.arrays().items():  # One at a time, since each is whole on every device.
            with group.in_step():
                array = whole(array).block_until_ready()
            gathered |= {name: np.array(array)} if group.is_leader else {}
        return gathered

    def conformed(self, saved: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """A checkpoint's arrays, rid of the differences from this state that are none of substance."""
        current, layout = self.arrays(), self.program.objective.caller.hand_state
        # Onward 0.1 numbered an Equinox state's arrays, and averaged in the weights' own type.
        places = (
            named_leaves(layout.fill({name: name for name in layout.names}), HAND_STATE) if layout else {}
        )
        numbered = {MODEL + place: MODEL + name for place, name in places.items()}
        arrays = {
            name if name in current else numbered.get(name, name): array for name, array in saved.items()
        }
        arrays |= {
            n: arrays[n].astype(current[n].dtype) for n in current if n.startswith("ema/") and n in arrays
        }
        for counter, initial in SCALE_COUNTERS.items():  # They come and go with float16.
            value = arrays.pop(name := f"counters/{counter}", np.asarray(initial))
            arrays |= {name: value} if name in current else {}
        return arrays

    def load(self, saved: Mapping[str, np.ndarray], seed: int) -> None:
        arrays = {**saved, "counters/seed": np.uint32(seed)}
        self.state = self.placement.own(states.unflatten(arrays, like=self.state))
        self.seed = seed
        self._step = None


def _copied(arrays: Arrays, room: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Views would cost more: XLA would then copy their buffers itself, on one thread and into new pages."""
    room |= {name: np.empty(each.shape, each.dtype) for name, each in arrays.items() if name not in room}
    with ThreadPoolExecutor(_COPYING_THREADS) as pool:
        list(pool.map(lambda name: np.copyto(room[name], np.asarray(arrays[name])), arrays))
    return dict(room)


def _failing(flags: Arrays) -> list[str]:
    return [name for name, passed in jax.device_get(flags).items() if not passed]


def _outline(groups: Any) -> dict[str, str]:
    return {
        name: f"{array.dtype}{list(array.shape)}{' and frozen' * (group == 'frozen')}"
        for group in MODEL_GROUPS
        for name, array in groups[group].items()
    }
