"""The compiled programs: one update, and the evaluation and diagnosis that run beside it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax

from onward.engine.contract import Caller, Context, UserFunction
from onward.engine.gradients import Backward, differentiate
from onward.engine.keys import Purpose, derive_key
from onward.engine.settings import TrainerSettings
from onward.engine.state import State
from onward.metrics import Tally, ratio
from onward.optim.optimizers import Optimizer
from onward.trees import Arrays, Layout, is_floating, named_leaves

APPLIED, SKIPPED, HALTED = range(3)


class Controls(TypedDict):
    """What may differ from one update to the next without compiling again."""

    lr: jax.Array  # NaN leaves the rate to the schedule.
    loss_weight: jax.Array
    skips_allowed: jax.Array  # Non-finite steps in a row


class Report(TypedDict):
    """What an update tells the host, whenever the host cares to look."""

    metrics: Arrays
    tallies: dict[str, Tally]
    lr: jax.Array
    outcome: jax.Array  # APPLIED, SKIPPED or HALTED


class _Proposal(NamedTuple):
    backward: Backward
    lr: jax.Array
    finite: dict[str, Arrays]  # For each tensor that decides whether the step is applied, by kind.


class Program:
    """Holds no arrays: each method is a pure function of its arguments."""

    def __init__(
        self, caller: Caller, loss: UserFunction, optimizer: Optimizer | None, settings: TrainerSettings
    ) -> None:
        self.caller = caller
        self.loss = loss
        self.optimizer = optimizer
        self.settings = settings
        self.update = jax.jit(self._update, donate_argnums=0)
        self.evaluate = jax.jit(self._evaluate)
        self.diagnose = jax.jit(self._diagnose)
        self.initial_optimizer_state = jax.jit(lambda params: named_leaves(self._init_optimizer(params)))
        # Bounded, since a caller may pass a new lambda each time.
        self.predictor = functools.lru_cache(maxsize=8)(self._predictor)

    def _update(
        self, state: State, batch: Any, context: Context | None, controls: Controls
    ) -> tuple[State, Report]:
        proposal = self._propose(state, batch, context, controls)
        tallies = proposal.backward.tallies
        metrics = {name: ratio(tally) for name, tally in tallies.items()}
        finite = jnp.stack(jax.tree.leaves(proposal.finite)).all()

        counters = state["counters"]
        halted = counters["halted"] | (~finite & (counters["streak"] >= controls["skips_allowed"]))
        applied, skipped = finite & ~halted, ~finite & ~halted
        new_state = _only_if(applied, lambda state: self._apply(state, proposal, controls), state)
        new_state["counters"] = {
            "seed": counters["seed"],
            "step": counters["step"] + ~halted,
            "skipped": counters["skipped"] + skipped,
            "streak": jnp.where(applied, 0, counters["streak"] + skipped),
            "halted": halted,
        }
        # A finite loss with a non-finite gradient would otherwise be skipped unseen.
        metrics["loss"] = jnp.where(finite, metrics["loss"], jnp.nan)
        outcome = jnp.where(applied, APPLIED, jnp.where(skipped, SKIPPED, HALTED))
        return new_state, Report(metrics=metrics, tallies=tallies, lr=proposal.lr, outcome=outcome)

    def _propose(self, state: State, batch: Any, context: Context | None, controls: Controls) -> _Proposal:
        assert self.optimizer is not None
        params, step = state["params"], state["counters"]["step"]

        def measure(params: Arrays, buffers: Arrays, batch: Any, key: jax.Array) -> Any:
            current: State = {**state, "params": params, "buffers": buffers}
            return self.caller.measure(self.loss, current, batch, context, key, training=True)

        key = derive_key(state["counters"]["seed"], Purpose.TRAIN, step)
        backward = differentiate(measure, params, state["buffers"], batch, key, self.settings.microbatches)
        scalars = {"the loss": ratio(backward.tallies["loss"]) * controls["loss_weight"]}
        lr = controls["lr"]
        if self.optimizer.schedule is not None:
            lr = scalars["the learning rate"] = jnp.where(jnp.isnan(lr), self.optimizer.schedule(step), lr)
        finite = finiteness({"scalars": scalars, "gradients": backward.gradients})
        finite["buffers"] = {  # One may be infinite on purpose, as a running minimum is at first.
            name: (jnp.isfinite(backward.buffers[name]) | ~jnp.isfinite(old)).all()
            for name, old in state["buffers"].items()
            if is_floating(old)
        }
        return _Proposal(backward, lr, finite)

    def _apply(self, state: State, proposal: _Proposal, controls: Controls) -> State:
        assert self.optimizer is not None
        nest, params, weight = self.caller.adapter.nest, state["params"], controls["loss_weight"]
        # For a complex weight, JAX's gradient is the conjugate of the way uphill.
        gradients = {
            name: g.conj() * weight.astype(g.dtype) for name, g in proposal.backward.gradients.items()
        }
        moments = Layout.of(jax.eval_shape(self._init_optimizer, params)).fill(state["optimizer"])
        updates, moments = self.optimizer.update(
            nest(gradients), moments, nest(params), proposal.lr, ratio(proposal.backward.tallies["loss"])
        )
        params, ema = optax.apply_updates(params, named_leaves(updates)), state["ema"]
        if self.settings.ema is not None:
            ema = optax.incremental_update(params, ema, 1 - self.settings.ema)
        new = State(
            params=params,
            buffers=proposal.backward.buffers,
            optimizer=named_leaves(moments),
            ema=ema,
            counters=state["counters"],
        )
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new, state)  # type: ignore[no-any-return]

    def _init_optimizer(self, params: Arrays) -> Any:
        if self.optimizer is None:
            return {}
        lr = self.optimizer.schedule(jnp.int32(0)) if self.optimizer.schedule else None
        return self.optimizer.at_rate(lr).init(self.caller.adapter.nest(params))

    def _diagnose(self, state: State, batch: Any, context: Context | None, controls: Controls) -> Any:
        return self._propose(state, batch, context, controls).finite

    def _evaluate(self, state: State, batch: Any, context: Context | None, index: int) -> dict[str, Tally]:
        key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
        return self.caller.measure(self.loss, state, batch, context, key, training=False)[0]

    def _predictor(self, function: Callable[..., Any]) -> Callable[..., Any]:
        user = UserFunction(function, "predict")

        def predict(state: State, batch: Any, context: Context | None, index: int) -> Any:
            key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
            return self.caller.call(user, state, batch, context, key, training=False)[0]

        return jax.jit(predict)


@jax.jit
def finiteness(tree: Any) -> Any:
    return jax.tree.map(lambda array: jnp.isfinite(array).all(), tree)


def _only_if(condition: jax.Array, change: Callable[[State], State], state: State) -> Any:
    # The CPU can't select in place, which takes over twice as long as a branch for a large model. An
    # accelerator can, and there a branch would wait for the host to read its condition.
    if jax.default_backend() == "cpu":
        return jax.lax.cond(condition, change, lambda state: state, state)
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(state), state)
