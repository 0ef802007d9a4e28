"""A program and its current state. The trainer, the loop and callbacks all work through this."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from onward.adapters import adapt
from onward.engine import state as states
from onward.engine.building import build
from onward.engine.contract import Caller, Context, UserFunction
from onward.engine.keys import Purpose, derive_key
from onward.engine.program import Controls, Program, Report, finiteness
from onward.engine.settings import TrainerSettings
from onward.engine.state import HAND_STATE, State, own
from onward.errors import UsageError, brief, listing
from onward.metrics import Totals
from onward.optim.optimizers import Optimizer
from onward.trees import Arrays, Layout, count_rows, named_leaves

MAX_STEPS = 2**31 - 1


def make_controls(lr: Any = None, loss_weight: Any = 1.0, skips_allowed: int = MAX_STEPS) -> Controls:
    def scalar(value: Any) -> Any:
        return value.astype(float) if isinstance(value, jax.Array) else np.float64(value)

    rate = scalar(np.nan if lr is None else lr)
    return own(Controls(lr=rate, loss_weight=scalar(loss_weight), skips_allowed=np.int32(skips_allowed)))  # type: ignore[typeddict-item]


class Learner:
    def __init__(
        self,
        model: Any,
        loss: Callable[..., Any],
        optimizer: Optimizer | None,
        settings: TrainerSettings,
        hand_state: Any,
        context: Any,
    ) -> None:
        user_loss = UserFunction(loss, "loss")
        if hand_state is not None and "state" not in user_loss.wants:
            raise UsageError("it is given, but the loss has no `state` parameter. Add one.", "state")
        model = build(model, settings.seed, "model")
        adapter, params, buffers = adapt(model)
        if not params and (optimizer is not None or jax.tree_util.all_leaves([model])):
            problem = f"{brief(model)} has no floating-point arrays to train."
            raise UsageError(f"{problem} Pass a Flax NNX module, or a pytree of arrays.", "model")
        hand_state = build(hand_state, settings.seed, "state")
        hand_buffers = named_leaves(hand_state, HAND_STATE)
        if clashes := hand_buffers.keys() & (params | buffers).keys():
            raise UsageError(f"the model also has arrays named {listing(clashes)}. Rename them.", "state")

        caller = Caller(adapter, None if hand_state is None else Layout.of(hand_state, HAND_STATE))
        self.program = Program(caller, user_loss, optimizer, settings)
        self.context = None if context is None else own(Context.of(build(context, settings.seed, "context")))
        self.state = own(
            State(
                params=params,
                buffers=buffers | hand_buffers,
                optimizer={},
                ema={} if settings.ema is None else params,
                counters=states.new_counters(settings.seed),
            )
        )
        self.reset_optimizer()
        self.seed = settings.seed
        self.model_class = type(model)
        self._step: int | None = 0  # A copy on the host, so that reading it doesn't wait for the device.

    @property
    def step(self) -> int:
        if self._step is None:
            self._step = int(self.state["counters"]["step"])
        return self._step

    @property
    def skipped_steps(self) -> int:
        return int(self.state["counters"]["skipped"])

    def describe_devices(self) -> str:
        devices = self.state["counters"]["step"].devices()
        return f"{len(devices)} x {next(iter(devices)).device_kind}"

    def sample_schedule(self, total_steps: int) -> dict[int, float] | None:
        """The rate at steps a tenth apart, rounded, which is how a changed schedule is noticed."""
        optimizer = self.program.optimizer
        if optimizer is None or not callable(optimizer.settings.get("lr")):
            return None
        steps = [0]
        while (following := steps[-1] + 1 + steps[-1] // 10) < total_steps:
            steps.append(following)
        rates = np.asarray(jax.jit(jax.vmap(optimizer.settings["lr"]))(np.array(steps, np.int32))).tolist()
        return {step: float(f"{rate:.5g}") for step, rate in zip(steps, rates, strict=True)}

    def update(self, batch: Any, controls: Controls, context: Context | None = None) -> Report:
        """Starts one update, and doesn't wait for it."""
        step, self._step = self.step, None
        arguments = [self.state], [batch], [context or self.context], [controls]
        # The call gives the old state away. Python raises KeyboardInterrupt right after a plain call,
        # which would lose the new one too, but never between an iterator's step and its assignment.
        for self.state, report in map(self.program.update, *arguments):  # noqa: B007, B020
            self._step = step + 1
        return report  # type: ignore[no-any-return]

    def compile_update(self, batch: Any) -> list[str]:
        """Compiles the update without running it, and returns the names of its metrics."""
        lowered = self.program.update.lower(self.state, batch, self.context, make_controls())
        lowered.compile()
        return list(lowered.out_info[1]["metrics"])

    def release_halt(self) -> None:
        """Allows updates again after a non-finite step has halted them."""
        self.state["counters"]["halted"] = own(np.False_)  # type: ignore[assignment]
        self._step = None

    def diagnose(self, batch: Any) -> dict[str, list[str]]:
        """The `scalars`, `gradients` and `buffers` that are not finite in the update for `batch`."""
        finite = self.program.diagnose(self.state, batch, self.context, make_controls())
        return {kind: _failing(flags) for kind, flags in finite.items()}

    def nonfinite_weights(self) -> list[str]:
        return _failing(finiteness(self.state["params"]))

    def evaluate(self, batches: Iterable[Any], context: Context | None = None) -> dict[str, float]:
        totals = Totals()
        previous: Arrays = {}
        for index, batch in enumerate(batches):
            # Read one batch behind, so that the device works while the host adds and loads.
            current = self.program.evaluate(self.state, batch, context or self.context, index)
            totals.add(previous)
            previous = current
        totals.add(previous)
        return totals.means()

    def predict(
        self, batches: Iterable[Any], function: Callable[..., Any] | None, context: Context | None = None
    ) -> Any:
        predict = self.program.predictor(function or _call_on_x)
        outputs: list[Any] = []
        for index, batch in enumerate(batches):
            output = predict(self.state, batch, context or self.context, index)
            for name, array in named_leaves(output).items():
                if array.shape[:1] != (rows := count_rows(batch),):
                    problem = f"for a batch of {rows}, its output {name!r} has shape {array.shape}."
                    raise UsageError(f"{problem} Return one row for each example.", "predict")
            outputs[-1:] = [*jax.device_get(outputs[-1:]), output]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)

    def model(self) -> Any:
        arrays = self.state["params"] | self.state["buffers"]
        key = derive_key(np.uint32(self.seed), Purpose.EVALUATE)
        return self.program.caller.adapter.assemble(own(arrays), key, False)

    def hand_state(self) -> Any:
        layout = self.program.caller.hand_state
        return layout and own(layout.fill(self.state["buffers"]))

    def assign(self, model: Any) -> None:
        """Takes over the arrays of a model with the same structure. The optimizer's state stays."""
        adapter, params, buffers = adapt(model)
        program, hand_state = self.program, self.program.caller.hand_state
        kept = {name: self.state["buffers"][name] for name in (hand_state.names if hand_state else ())}
        params, buffers = own((params, buffers | kept))
        old, new = _shapes(self.state["params"] | self.state["buffers"]), _shapes(params | buffers)
        if old != new:
            names = sorted(name for name in old | new if old.get(name) != new.get(name))
            clashes = [
                f"{name} is {new.get(name, 'missing')}, not {old.get(name, 'absent')}" for name in names
            ]
            raise UsageError(f"{listing(clashes, 3)}. Build a new Trainer for another architecture.", "model")
        if adapter != program.caller.adapter:
            self.program = Program(
                Caller(adapter, hand_state), program.loss, program.optimizer, program.settings
            )
        self.state.update({"params": params, "buffers": buffers})
        if self.state["ema"] and self.step == 0:  # Nothing has been averaged yet.
            self.state["ema"] = own(params)

    def reset_optimizer(self) -> None:
        self.state["optimizer"] = own(self.program.initial_optimizer_state(self.state["params"]))

    def arrays(self) -> Arrays:
        """The whole state by name. The next update invalidates these arrays."""
        return states.flatten(self.state)

    def snapshot(self) -> dict[str, np.ndarray]:
        """The whole state on the host, safe from later updates.

        On the CPU these are views, and nothing is copied: XLA doesn't reuse a buffer that has one.
        """
        return jax.device_get(self.arrays())  # type: ignore[no-any-return]

    def load(self, saved: Mapping[str, np.ndarray], seed: int) -> None:
        self.state = states.unflatten({**saved, "counters/seed": np.uint32(seed)}, like=self.state)
        self.seed = seed
        self._step = None


def _failing(flags: Arrays) -> list[str]:
    return [name for name, passed in jax.device_get(flags).items() if not passed]


def _shapes(arrays: Arrays) -> dict[str, str]:
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def _call_on_x(model: Any, batch: Any) -> Any:
    if not callable(model) or not isinstance(batch, Mapping) or "x" not in batch:
        fields = listing(map(repr, named_leaves(batch)))
        reason = (
            f"the input has no field 'x', only {fields}" if callable(model) else "the model isn't callable"
        )
        problem = f"the default is model(batch['x']), but {reason}. Give a function of (model, batch)."
        raise UsageError(problem, "predict")
    return model(batch["x"])
