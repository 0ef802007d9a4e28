"""The compiled programs: one update, and the evaluation and diagnosis that run beside it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import optax

from onward.cpu.chunks import Chunk, work_through
from onward.cpu.norms import folded_squared_norm
from onward.cpu.rewrite import rewritten
from onward.duration import Horizon
from onward.engine.contract import Context, UserFunction
from onward.engine.gradients import Measurement, differentiate
from onward.engine.histograms import distribution
from onward.engine.objective import Objective
from onward.engine.options import compiler_options
from onward.engine.precision import next_scale
from onward.engine.sharding import Placement
from onward.engine.state import APPLIED, HALTED, OVERFLOWED, SKIPPED, Purpose, Report, State, derive_key
from onward.metrics import Statistic, ratio
from onward.optim.clipping import clipped
from onward.optim.optimizers import Optimizer, run_update
from onward.optim.sparsity import drop_masks
from onward.utils.trees import (
    Arrays,
    TreeLayout,
    count_rows,
    is_floating,
    named_leaves,
    squared_norm,
    widened,
)


class Controls(TypedDict):
    """What may differ from one update to the next without compiling again."""

    lr: jax.Array  # NaN leaves the rate to the schedule.
    loss_weight: jax.Array
    skips_allowed: jax.Array  # Non-finite steps in a row


class _Proposal(NamedTuple):
    gradients: Arrays
    measured: Measurement
    lr: jax.Array
    grad_norm: jax.Array
    finite: dict[str, Arrays]  # For each tensor that decides whether the step is applied, by kind.
    unreached: dict[str, None]


class Program:
    """Holds no arrays: each method is a pure function of its arguments."""

    def __init__(
        self, objective: Objective, optimizer: Optimizer | None, horizon: Horizon, placement: Placement
    ) -> None:
        self.objective = objective
        self.optimizer = optimizer
        self.horizon = horizon
        self.placement = placement
        self.settings = objective.settings
        if optimizer is not None:
            self._at_rate = optimizer.for_weights(objective.blueprint.trained, objective.blueprint.decaying)
        whole = placement.whole
        self._propose = rewritten(self._proposal) if placement.platform == "cpu" else self._proposal
        self.update = self._jit(self._update, donate_argnums=0, out_shardings=(None, whole))
        # Traced once, however often it is used.
        self.one_update = jax.jit(placement.within(self._one_update))
        self.diagnose = self._jit(self._diagnose, out_shardings=whole)
        self.gradients = self._jit(self._gradients)
        self.distribution = self._jit(distribution, out_shardings=whole)
        self.evaluate = self._jit(self._evaluate, out_shardings=whole)
        self.initial_optimizer_state = self._jit(
            lambda params: placement.pin(named_leaves(self._init_optimizer(params)))
        )
        # Bounded, since a caller may pass a new lambda each time.
        self.predictor = functools.lru_cache(maxsize=8)(self._predictor)

    def _jit(self, function: Callable[..., Any], **how: Any) -> Any:
        return jax.jit(
            self.placement.within(function),
            compiler_options=compiler_options(self.settings, self.placement.platform),
            **how,
        )

    def _update(
        self, state: State, batch: Any, context: Context | None, controls: Controls
    ) -> tuple[State, Report]:
        """For a batch, or for each of a `Chunk`."""
        if not isinstance(batch, Chunk):
            return self._one_update(state, batch, context, controls)
        state, report = work_through(
            batch, state, lambda state, batch: self.one_update(state, batch, context, controls)
        )
        return self.placement.pin(state), report

    def _one_update(
        self, state: State, batch: Any, context: Context | None, controls: Controls
    ) -> tuple[State, Report]:
        proposal = self._propose(state, batch, context, controls)
        counters, (tallies, examples, images, _) = state["counters"], proposal.measured
        finite = _all(proposal.finite)
        # In float16, a bad gradient from a good forward pass only means that the loss scale is too high.
        can_rescale = counters.get("loss_scale", jnp.zeros(())) > 1
        excused = can_rescale & _all([proposal.finite["scalars"], proposal.finite["buffers"]])
        diverged = ~finite & ~excused
        halted = counters["halted"] | (diverged & (counters["streak"] >= controls["skips_allowed"]))
        applied, skipped, overflowed = (case & ~halted for case in (finite, diverged, ~finite & excused))

        changing: State = {**state, "frozen": {}}
        apply = functools.partial(self._apply, proposal=proposal, controls=controls)
        new_state = _only_if(applied, apply, changing, self.placement.platform)
        new_state["frozen"] = state["frozen"]
        new_state["counters"] = next_scale(counters, applied, overflowed) | {
            "seed": counters["seed"],
            "step": counters["step"] + ~halted,
            "skipped": counters["skipped"] + (skipped | overflowed),
            "streak": jnp.where(applied, 0, counters["streak"] + skipped),
            "halted": halted,
        }
        metrics = {name: ratio(tally) for name, tally in tallies.items() if not isinstance(tally, Statistic)}
        # A finite loss with a non-finite gradient would otherwise be skipped unseen.
        metrics["loss"] = jnp.where(diverged, jnp.nan, metrics["loss"])
        return self.placement.pin(new_state), Report(
            metrics=metrics,
            tallies=tallies,
            examples=examples,
            images=images,
            unreached=proposal.unreached,
            lr=proposal.lr,
            grad_norm=proposal.grad_norm,
            outcome=jnp.select([applied, skipped, overflowed], [APPLIED, SKIPPED, OVERFLOWED], HALTED),
        )

    def _proposal(self, state: State, batch: Any, context: Context | None, controls: Controls) -> _Proposal:
        assert self.optimizer is not None
        params, counters, dropped = state["params"], state["counters"], self._drop_masks(state)

        def measure(params: Arrays, buffers: Arrays, batch: Any, key: jax.Array) -> Measurement:
            current: State = {**state, "params": params, "buffers": buffers}
            return self.objective.measure(current, batch, context, key, dropped)

        key = derive_key(counters["seed"], Purpose.TRAIN, counters["step"])
        reached: set[str] = set()
        gradients, measured = differentiate(
            measure,
            params,
            state["buffers"],
            batch,
            key,
            self.settings.microbatches,
            self.placement,
            counters.get("loss_scale"),
            reached,
        )
        scalars = {"the loss": ratio(measured.tallies["loss"]) * controls["loss_weight"]}
        lr = controls["lr"]
        if self.optimizer.schedule is not None:
            scheduled = self.optimizer.schedule.rate(counters["step"], self.horizon, count_rows(batch))
            lr = scalars["the learning rate"] = jnp.where(jnp.isnan(lr), scheduled, lr)
        # One pass gives the norm and shows what isn't finite, and is quicker than `isfinite` alone.
        sum_squares = folded_squared_norm if self.placement.is_one_cpu else squared_norm
        squares = {name: sum_squares(gradient) for name, gradient in gradients.items()}
        finite = finiteness({"scalars": scalars, "gradients": squares})
        finite["buffers"] = {  # One may be infinite on purpose, as a running minimum is at first.
            name: (jnp.isfinite(measured.buffers[name]) | ~jnp.isfinite(old)).all()
            for name, old in state["buffers"].items()
            if is_floating(old)
        }
        unreached = dict.fromkeys(params.keys() - reached)
        return _Proposal(gradients, measured, lr, jnp.sqrt(sum(squares.values())), finite, unreached)

    def _drop_masks(self, state: State) -> Arrays:
        if self.settings.targeted_dropout is None:
            return {}
        step, kernels = state["counters"]["step"], self.objective.blueprint.dropped
        key = derive_key(state["counters"]["seed"], Purpose.TARGETED_DROPOUT, step)
        return drop_masks(self.settings.targeted_dropout, state["params"], kernels, key, step, self.horizon)

    def _apply(self, state: State, proposal: _Proposal, controls: Controls) -> State:
        assert self.optimizer is not None
        nest, params, weight = self.objective.caller.adapter.nest, state["params"], controls["loss_weight"]
        # For a complex weight, JAX's gradient is the conjugate of the way uphill.
        gradients = {name: g.conj() * weight.astype(g.dtype) for name, g in proposal.gradients.items()}
        if self.optimizer.recipe.clip:
            gradients = clipped(gradients, self.optimizer.recipe.clip)
        moments = TreeLayout.of(jax.eval_shape(self._init_optimizer, params)).fill(state["optimizer"])
        loss = ratio(proposal.measured.tallies["loss"])
        updates, moments = run_update(
            self._at_rate(proposal.lr), nest(gradients), moments, nest(params), loss
        )
        params, ema = optax.apply_updates(params, named_leaves(updates)), state["ema"]
        params |= {name: limit(params[name]) for name, limit in self.objective.blueprint.constraints.items()}
        if self.settings.ema is not None:
            ema = optax.incremental_update(jax.tree.map(widened, params), ema, 1 - self.settings.ema)
        changed = {"params": params, "buffers": proposal.measured.buffers, "optimizer": named_leaves(moments)}
        new = {**state, **changed, "ema": ema}
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new, state)  # type: ignore[no-any-return]

    def _init_optimizer(self, params: Arrays) -> Any:
        if self.optimizer is None:
            return {}
        lr = self.optimizer.schedule.base_rate() if self.optimizer.schedule else None
        return self._at_rate(lr).init(self.objective.caller.adapter.nest(params))

    def _diagnose(self, state: State, batch: Any, context: Context | None, controls: Controls) -> Any:
        return self._propose(state, batch, context, controls).finite

    def _gradients(self, state: State, batch: Any, context: Context | None, controls: Controls) -> Arrays:
        return self._propose(state, batch, context, controls).gradients

    def _evaluate(self, state: State, batch: Any, context: Context | None, index: int) -> Any:
        key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
        return self.objective.measure(state, batch, context, key, dropped=None)[:3]

    def _predictor(self, function: Callable[..., Any]) -> Callable[..., Any]:
        user, caller = UserFunction(function, "predict"), self.objective.caller

        def predict(state: State, batch: Any, context: Context | None, index: int) -> Any:
            key = derive_key(state["counters"]["seed"], Purpose.EVALUATE, index)
            outputs = caller.call(user, state, batch, context, key, training=False)[0]
            lowered = caller.mode.dtype  # NumPy and most files have no bfloat16.
            return jax.tree.map(lambda y: widened(y) if lowered and y.dtype == lowered else y, outputs)

        return self._jit(predict, out_shardings=self.placement.whole)  # type: ignore[no-any-return]


@jax.jit
def finiteness(tree: Any) -> Any:
    # The difference is NaN for what isn't finite, and the CPU sums it quicker than it combines flags.
    return jax.tree.map(lambda array: jnp.isfinite((array - array).sum()), tree)


def _all(flags: Any) -> jax.Array:
    return jnp.stack(jax.tree.leaves(flags)).all()


def _only_if(condition: jax.Array, change: Callable[[State], State], state: State, platform: str) -> Any:
    # The CPU can't select in place, which takes over twice as long as a branch for a large model. An
    # accelerator can, and there a branch would wait for the host to read its condition.
    if platform == "cpu":
        return jax.lax.cond(condition, change, lambda state: state, state)
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), change(state), state)
