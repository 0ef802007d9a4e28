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
from onward.trees import Arrays, Layout, named_leaves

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
    updates: Arrays
    optimizer: Arrays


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
        finite = jnp.stack(jax.tree.leaves(_finiteness(proposal))).all()

        counters = state["counters"]
        halted = counters["halted"] | (~finite & (counters["streak"] >= controls["skips_allowed"]))
        applied, skipped = finite & ~halted, ~finite & ~halted

        def if_applied(new: Arrays, old: Arrays) -> Arrays:
            # Select rather than branch: on the CPU, convolutions are slow inside `cond`.
            return {
                name: jnp.where(applied, jnp.asarray(new[name], old[name].dtype), old[name]) for name in old
            }

        params = optax.apply_updates(state["params"], proposal.updates)
        ema = (
            optax.incremental_update(params, state["ema"], 1 - (self.settings.ema or 0))
            if state["ema"]
            else {}
        )
        new_state = State(
            params=if_applied(params, state["params"]),
            buffers=if_applied(proposal.backward.buffers, state["buffers"]),
            optimizer=if_applied(proposal.optimizer, state["optimizer"]),
            ema=if_applied(ema, state["ema"]),
            counters={
                "seed": counters["seed"],
                "step": counters["step"] + ~halted,
                "skipped": counters["skipped"] + skipped,
                "streak": jnp.where(applied, 0, counters["streak"] + skipped),
                "halted": halted,
            },
        )
        # A finite loss with a non-finite gradient would otherwise be skipped unseen.
        metrics["loss"] = jnp.where(finite, metrics["loss"], jnp.nan)
        outcome = jnp.where(applied, APPLIED, jnp.where(skipped, SKIPPED, HALTED))
        return new_state, Report(metrics=metrics, tallies=tallies, lr=proposal.lr, outcome=outcome)

    def _propose(self, state: State, batch: Any, context: Context | None, controls: Controls) -> _Proposal:
        assert self.optimizer is not None
        nest, params, step = self.caller.adapter.nest, state["params"], state["counters"]["step"]

        def measure(params: Arrays, buffers: Arrays, batch: Any, key: jax.Array) -> Any:
            current: State = {**state, "params": params, "buffers": buffers}
            return self.caller.measure(self.loss, current, batch, context, key, training=True)

        key = derive_key(state["counters"]["seed"], Purpose.TRAIN, step)
        backward = differentiate(measure, params, state["buffers"], batch, key, self.settings.microbatches)
        weight = controls["loss_weight"]
        gradients = {name: g * weight.astype(g.dtype) for name, g in backward.gradients.items()}

        lr = controls["lr"]
        if self.optimizer.schedule is not None:
            lr = jnp.where(jnp.isnan(lr), self.optimizer.schedule(step), lr)
        optimizer_state = Layout.of(jax.eval_shape(self._init_optimizer, params)).fill(state["optimizer"])
        updates, optimizer_state = self.optimizer.at_rate(lr).update(
            nest(gradients), optimizer_state, nest(params)
        )
        return _Proposal(backward, lr, named_leaves(updates), named_leaves(optimizer_state))

    def _init_optimizer(self, params: Arrays) -> Any:
        if self.optimizer is None:
            return {}
        lr = self.optimizer.schedule(jnp.int32(0)) if self.optimizer.schedule else None
        return self.optimizer.at_rate(lr).init(self.caller.adapter.nest(params))

    def _diagnose(self, state: State, batch: Any, context: Context | None, controls: Controls) -> Any:
        return _finiteness(self._propose(state, batch, context, controls))

    def _evaluate(self, state: State, batch: Any, context: Context | None, index: int) -> dict[str, Tally]:
        key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
        return self.caller.measure(self.loss, state, batch, context, key, training=False)[0]

    def _predictor(self, function: Callable[..., Any]) -> Callable[..., Any]:
        user = UserFunction(function, "predict")

        def predict(state: State, batch: Any, context: Context | None, index: int) -> Any:
            key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
            return self.caller.call(user, state, batch, context, key, training=False)[0]

        return jax.jit(predict)


def _finiteness(proposal: _Proposal) -> dict[str, Arrays]:
    """Whether each tensor that decides if a step is applied is finite."""
    checked = {
        "loss": {"loss": ratio(proposal.backward.tallies["loss"])},
        "gradient": proposal.backward.gradients,
        # Clipping can hide a bad gradient, and an optimizer can spoil a good one, so both are checked.
        "update": proposal.updates,
    }
    return jax.tree.map(lambda array: jnp.isfinite(array).all(), checked)  # type: ignore[no-any-return]
