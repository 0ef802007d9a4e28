"""One update as a pure function. Subclass `TrainStep` to train in another way."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onward.cpu.tuning import Tuning
from onward.duration import Horizon
from onward.engine.gradients import differentiate
from onward.engine.loss import Context, Measurement, Objective
from onward.engine.precision import next_scale
from onward.engine.sharding import Placement
from onward.engine.state import (
    APPLIED,
    HALTED,
    OVERFLOWED,
    SKIPPED,
    Controls,
    Purpose,
    Report,
    TrainState,
    derive_key,
)
from onward.metrics import Statistic, ratio
from onward.optim.clipping import clipped
from onward.optim.ema import EMA_WEIGHT, next_weight, updated_ema
from onward.optim.optimizers import Optimizer, run_update
from onward.optim.schedules import Schedule
from onward.optim.sparsity import drop_masks
from onward.utils.trees import Arrays, PyTree, TreeLayout, count_rows, is_floating, named_leaves


class Proposal(NamedTuple):
    """An update that has been worked out, and may still be refused."""

    gradients: Arrays
    measured: Measurement
    lr: jax.Array
    grad_norm: jax.Array
    finite: dict[str, Arrays]  # A flag for each of the `scalars`, `gradients` and `buffers`.
    unreached: dict[str, None]  # Its keys name the weights that get no gradient.


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """One update: `propose` it, check that it is finite, and `apply` it. It holds no arrays.

    A subclass overrides `propose`, `apply` and `init_optimizer`. The check, the counters and the report
    stay in `__call__`, so that every kind of step skips, halts and resumes alike.
    """

    objective: Objective
    optimizer: Optimizer | None  # Without one, a trainer only evaluates and predicts.
    placement: Placement
    horizon: Horizon = dataclasses.field(default_factory=Horizon)

    def __call__(
        self, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> tuple[TrainState, Report]:
        proposal = self.tuned_propose(state, batch, context, controls)
        counters = state.counters
        finite = _all(proposal.finite)
        # In float16, a bad gradient from a good forward pass only means that the loss scale is too high.
        can_rescale = counters.get("loss_scale", jnp.zeros(())) > 1
        excused = can_rescale & _all([proposal.finite["scalars"], proposal.finite["buffers"]])
        diverged = ~finite & ~excused
        halted = counters["halted"] | (diverged & (counters["streak"] >= controls["skips_allowed"]))
        overflowed = ~finite & excused & ~halted
        applied = finite & ~halted
        skipped = diverged & ~halted

        # The frozen arrays go around the choice, which might otherwise copy them.
        apply = functools.partial(self.apply, proposal=proposal, controls=controls)
        changed = self.tuning.apply_if(applied, apply, state.replace(frozen={}))
        new_counters = next_scale(counters, applied, overflowed) | {
            "seed": counters["seed"],
            "step": counters["step"] + ~halted,
            "skipped": counters["skipped"] + (skipped | overflowed),
            "streak": jnp.where(applied, 0, counters["streak"] + skipped),
            "halted": halted,
        }
        decay = self.objective.settings.ema
        if decay is not None and EMA_WEIGHT in counters:
            weight = counters[EMA_WEIGHT]
            new_counters[EMA_WEIGHT] = jnp.where(applied, next_weight(weight, decay), weight)
        new_state = changed.replace(frozen=state.frozen, counters=new_counters)

        tallies = proposal.measured.tallies
        metrics = {name: ratio(tally) for name, tally in tallies.items() if not isinstance(tally, Statistic)}
        # A finite loss with a non-finite gradient would otherwise be skipped unseen.
        metrics["loss"] = jnp.where(diverged, jnp.nan, metrics["loss"])
        return self.placement.pin(new_state), Report(
            metrics=metrics,
            tallies=tallies,
            examples=proposal.measured.examples,
            images=proposal.measured.images,
            unreached=proposal.unreached,
            lr=proposal.lr,
            grad_norm=proposal.grad_norm,
            outcome=jnp.select([applied, skipped, overflowed], [APPLIED, SKIPPED, OVERFLOWED], HALTED),
        )

    def propose(
        self, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> Proposal:
        """Works out the gradients and the learning rate, and which of them are finite."""
        counters = state.counters
        dropped = self._drop_masks(state)

        def measure(params: Arrays, buffers: Arrays, batch: PyTree, key: jax.Array) -> Measurement:
            current = state.replace(params=params, buffers=buffers)
            return self.objective.measure(current, batch, context, key, dropped)

        key = derive_key(counters["seed"], Purpose.TRAIN, counters["step"])
        microbatches = self.objective.settings.microbatches
        gradients, measured, reached = differentiate(measure, state, batch, key, microbatches, self.placement)

        scalars = {"the loss": ratio(measured.tallies["loss"]) * controls["loss_weight"]}
        lr = controls["lr"]
        if self.schedule is not None:
            scheduled = self.schedule.rate(counters["step"], self.horizon, count_rows(batch))
            lr = jnp.where(jnp.isnan(lr), scheduled, lr) * controls["lr_scale"]
            scalars["the learning rate"] = lr
        # One pass gives the norm and shows what isn't finite, and is quicker than `isfinite` alone.
        squares = {name: self.tuning.squared_norm(gradient) for name, gradient in gradients.items()}
        finite = finiteness({"scalars": scalars, "gradients": squares})
        finite["buffers"] = {  # One may be infinite on purpose, as a running minimum is at first.
            name: (jnp.isfinite(measured.buffers[name]) | ~jnp.isfinite(old)).all()
            for name, old in state.buffers.items()
            if is_floating(old)
        }
        unreached = dict.fromkeys(state.params.keys() - reached)
        return Proposal(gradients, measured, lr, jnp.sqrt(sum(squares.values())), finite, unreached)

    def apply(self, state: TrainState, proposal: Proposal, controls: Controls) -> TrainState:
        """The state after a finite proposal. It gets no frozen arrays, and leaves the counters alone."""
        assert self.optimizer is not None
        model = self.objective.model
        weight = controls["loss_weight"]
        # For a complex weight, JAX's gradient is the conjugate of the way uphill.
        gradients = {name: g.conj() * weight.astype(g.dtype) for name, g in proposal.gradients.items()}
        if self.optimizer.recipe.clip:
            gradients = clipped(gradients, self.optimizer.recipe.clip)
        moments = TreeLayout.of(jax.eval_shape(self.init_optimizer, state.params)).fill(state.optimizer)
        loss = ratio(proposal.measured.tallies["loss"])
        nest = model.adapter.nest
        transformation = self._transformation(proposal.lr)
        updates, moments = run_update(transformation, nest(gradients), moments, nest(state.params), loss)
        params = optax.apply_updates(state.params, named_leaves(updates))
        params |= {name: limit(params[name]) for name, limit in model.constraints.items()}
        ema = state.ema
        decay = self.objective.settings.ema
        if decay is not None:
            ema = updated_ema(ema, params, state.counters.get(EMA_WEIGHT), decay)
        buffers = proposal.measured.buffers
        new = state.replace(params=params, buffers=buffers, optimizer=named_leaves(moments), ema=ema)
        return jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), new, state)  # type: ignore[no-any-return]

    def init_optimizer(self, params: Arrays) -> PyTree:
        """The optimizer's initial state, as any nest of arrays."""
        if self.optimizer is None:
            return {}
        lr = self.schedule.base_rate() if self.schedule else None
        return self._transformation(lr).init(self.objective.model.adapter.nest(params))

    def for_horizon(self, horizon: Horizon) -> Self:
        """The step for a run of this length. It is this very one, unless a schedule or a ramp needs that."""
        timed = [self.schedule, self.objective.settings.targeted_dropout]
        if horizon != self.horizon and any(each and each.needs_horizon for each in timed):
            return dataclasses.replace(self, horizon=horizon)
        return self

    def learning_rates(self, steps: list[int], batch_size: int) -> dict[int, float]:
        """Those of the updates that follow so many steps. Empty if the optimizer keeps them to itself."""
        if self.schedule is None:
            return {}
        rate = functools.partial(self.schedule.rate, horizon=self.horizon, batch_size=batch_size)
        rates = jax.jit(jax.vmap(rate))(np.array(steps, np.int32))
        return dict(zip(steps, np.asarray(rates).tolist(), strict=True))

    @property
    def schedule(self) -> Schedule | None:
        return self.optimizer.schedule if self.optimizer else None

    @property
    def tuning(self) -> Tuning:
        is_on = self.placement.platform == "cpu" and self.objective.settings.cpu_rewrites
        return Tuning(is_on, self.placement.mesh.size)

    @functools.cached_property
    def tuned_propose(self) -> Callable[..., Proposal]:
        """`propose` with the tuning's rewrites. It is kept, so that all programs share one trace of it."""
        return self.tuning.rewrite(self.propose)

    @functools.cached_property
    def _transformation(self) -> Callable[[jax.Array | None], optax.GradientTransformation]:
        """Optax is given each step's learning rate, so an override or a skip needs no special case."""
        assert self.optimizer is not None
        model = self.objective.model
        return self.optimizer.for_weights(model.trained, model.decaying, model.aliases)

    def _drop_masks(self, state: TrainState) -> Arrays:
        settings = self.objective.settings.targeted_dropout
        if settings is None:
            return {}
        step = state.counters["step"]
        key = derive_key(state.counters["seed"], Purpose.TARGETED_DROPOUT, step)
        return drop_masks(settings, state.params, self.objective.model.dropped, key, step, self.horizon)


@jax.jit
def finiteness(tree: PyTree) -> PyTree:
    """For each array, whether all of it is finite."""
    # The difference is NaN for what isn't finite, and the CPU sums it quicker than it combines flags.
    return jax.tree.map(lambda array: jnp.isfinite((array - array).sum()), tree)


def _all(flags: PyTree) -> jax.Array:
    return jnp.stack(jax.tree.leaves(flags)).all()
