"""One update as a pure function. Subclass `TrainStep` to train in another way."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from onward.cpu.tuning import Tuning
from onward.duration import Horizon
from onward.engine.gradients import differentiate
from onward.engine.loss import Context, Measurement, Objective, UserFunction
from onward.engine.model import ModelDef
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
from onward.errors import UsageError
from onward.metrics import Statistic, ratio
from onward.optim.clipping import clipped
from onward.optim.ema import EMA_WEIGHT, next_weight, updated_ema
from onward.optim.optimizers import Factory, Optimizer, run_update
from onward.optim.schedules import Schedule
from onward.optim.sparsity import drop_masks
from onward.utils.trees import Arrays, PyTree, TreeLayout, count_rows, is_floating, named_leaves, path_name

T = TypeVar("T")


class Descent(NamedTuple):
    """The new values of the weights that an update changes, and of their optimizer's state."""

    params: Arrays
    moments: Arrays


class Proposal(NamedTuple):
    """An update that has been worked out, and may still be refused."""

    gradients: Arrays
    measured: Measurement
    lr: jax.Array
    grad_norm: jax.Array
    finite: dict[str, Arrays]  # A flag for each of the `scalars`, `gradients` and `buffers`.
    unreached: dict[str, None]  # Its keys name the weights that get no gradient.
    descent: Descent | None = None  # Only a step that had to make its updates already has this.


@dataclasses.dataclass(frozen=True)
class TrainStep:
    """One update: `propose` it, check that it is finite, and `apply` it. It holds no arrays.

    A subclass overrides `propose`, `apply` and `init_optimizer`. The check, the counters and the report
    stay in `__call__`, so that every kind of step skips, halts and resumes alike.

    The state holds every weight that is ever trained, so it has one structure for a whole run. When
    `unfreeze` comes to a pattern, `at_step` gives another step, which is compiled anew.
    """

    objective: Objective
    optimizer: Optimizer | None  # Without one, a trainer only evaluates and predicts.
    placement: Placement
    horizon: Horizon = dataclasses.field(default_factory=Horizon)
    thawed: frozenset[str] = frozenset()  # The patterns of `unfreeze` whose time has come.
    chosen_microbatches: int | None = None  # What `microbatches: auto` has come to.

    def __call__(
        self, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> tuple[TrainState, Report]:
        proposal = self.tuned_propose(state, batch, context, controls)
        counters = state.counters
        finite = all_true(proposal.finite)
        # In float16, a bad gradient from a good forward pass only means that the loss scale is too high.
        can_rescale = counters.get("loss_scale", jnp.zeros(())) > 1
        excused = can_rescale & all_true([proposal.finite["scalars"], proposal.finite["buffers"]])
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
        key = derive_key(state.counters["seed"], Purpose.TRAIN, state.counters["step"])
        return self.propose_with(key, state, batch, context, controls)

    def propose_with(
        self, key: jax.Array, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> Proposal:
        """`propose`, with the loss and the model drawing from `key`."""
        objective = dataclasses.replace(self.objective, model=self.current_model)
        state = state.with_frozen(objective.model.frozen | (state.params.keys() - objective.model.trained))
        counters = state.counters
        dropped = self._drop_masks(state)

        def measure(params: Arrays, buffers: Arrays, batch: PyTree, key: jax.Array) -> Measurement:
            current = state.replace(params=params, buffers=buffers)
            return objective.measure(current, batch, context, key, dropped)

        gradients, measured, reached = differentiate(
            measure, state, batch, key, self.microbatches, self.placement
        )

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
        params, moments = proposal.descent or self.descend(state, proposal, controls)
        ema = {}
        decay = self.objective.settings.ema
        if decay is not None:
            means = {name: state.ema[name] for name in params}
            ema = updated_ema(means, params, state.counters.get(EMA_WEIGHT), decay)
        new = state.replace(
            params=state.params | params,
            buffers=state.buffers | proposal.measured.buffers,
            optimizer=state.optimizer | moments,
            ema=state.ema | ema,
        )
        return cast_like(new, state)

    def descend(self, state: TrainState, proposal: Proposal, controls: Controls) -> Descent:
        """Lets the optimizer move the weights that have a gradient."""
        assert self.optimizer is not None
        model = self.current_model
        weight = controls["loss_weight"]
        # For a complex weight, JAX's gradient is the conjugate of the way uphill.
        gradients = {name: g.conj() * weight.astype(g.dtype) for name, g in proposal.gradients.items()}
        if self.optimizer.recipe.clip:
            gradients = clipped(gradients, self.optimizer.recipe.clip)
        params = {name: state.params[name] for name in gradients}
        outline = jax.eval_shape(functools.partial(self._init_moments, self.thawed), params)
        moments = TreeLayout.of(outline).fill(state.optimizer)
        loss = ratio(proposal.measured.tallies["loss"])
        nest = model.nest
        transformation = self._transformation(proposal.lr, self.thawed)
        updates, moments = run_update(transformation, nest(gradients), moments, nest(params), loss)
        params = optax.apply_updates(params, named_leaves(updates))
        params |= {name: limit(params[name]) for name, limit in model.constraints.items()}
        return Descent(params, named_leaves(moments))

    def init_optimizer(self, params: Arrays) -> PyTree:
        """The optimizer's initial state, as any nest of arrays."""
        if self.optimizer is None:
            return {}
        model = self.objective.model
        return self._init_moments(model.thawing.keys(), {name: params[name] for name in model.trained})

    def for_horizon(self, horizon: Horizon) -> Self:
        """The step for a run of this length. It is this very one, unless a setting depends on that."""
        settings = self.objective.settings
        timed = [*(optimizer.schedule for optimizer in self.optimizers), settings.targeted_dropout]
        needs_horizon = any(each and each.needs_horizon for each in timed)
        needs_horizon |= any(time.word == "epoch" for time in settings.unfreeze.values())
        if horizon != self.horizon and needs_horizon:
            return dataclasses.replace(self, horizon=horizon)
        return self

    def at_step(self, step: int) -> Self:
        """The step that follows so many earlier ones. It is this very one, unless something thaws."""
        thawed = frozenset(pattern for pattern, start in self.thaw_steps.items() if step >= start)
        return self if thawed == self.thawed else dataclasses.replace(self, thawed=thawed)

    def with_losses(self, by_role: Mapping[str, UserFunction]) -> Self:
        """The same step with some of its `losses` replaced."""
        [loss] = by_role.values()
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, loss=loss))

    def check_rate_can_change(self, key: str) -> None:
        """Raises a `UsageError` for the setting `key` if an optimizer's learning rate can't be changed."""
        try:
            for optimizer in self.optimizers:
                optimizer.check_rate_can_change()
        except UsageError as error:
            raise UsageError(error.problem, key) from None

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
    def optimizers(self) -> list[Optimizer]:
        return [self.optimizer] if self.optimizer else []

    @property
    def losses(self) -> list[UserFunction]:
        return [self.objective.loss]

    @property
    def microbatches(self) -> int:
        setting = self.objective.settings.microbatches
        if setting == "auto":
            return self.chosen_microbatches or 1
        return setting

    @property
    def awaits_microbatches(self) -> bool:
        return self.objective.settings.microbatches == "auto" and self.chosen_microbatches is None

    @functools.cached_property
    def thaw_steps(self) -> dict[str, int]:
        """For each pattern of `unfreeze`, how many steps are made before its weights train."""
        times = self.objective.settings.unfreeze
        return {pattern: self.horizon.steps(time, "unfreeze") for pattern, time in times.items()}

    @functools.cached_property
    def current_model(self) -> ModelDef:
        """The model with whatever is still frozen for this step."""
        return self.objective.model.after_thawing(self.thawed)

    @property
    def matmul_precision(self) -> str:
        chosen = self.objective.settings.precision.matmul or jax.config.values["jax_default_matmul_precision"]
        return str(chosen or "default")

    def within(self, function: Callable[..., T]) -> Callable[..., T]:
        """The function, to be traced with the step's mesh and its precision of matrix products."""
        within_mesh = self.placement.within(function)
        precision = self.objective.settings.precision.matmul
        if precision is None:
            return within_mesh

        @functools.wraps(function)
        def precise(*arguments: object) -> T:
            with jax.default_matmul_precision(precision):
                return within_mesh(*arguments)

        return precise

    @property
    def tuning(self) -> Tuning:
        is_on = self.placement.platform == "cpu" and self.objective.settings.cpu_rewrites
        return Tuning(is_on, self.placement.mesh.size)

    @functools.cached_property
    def may_use_parts(self) -> bool:
        """Whether a batch may be divided among the cores, if its update gains by that."""
        return self.tuning.is_on and self.placement.is_plain and self.microbatches == 1

    @functools.cached_property
    def tuned_propose(self) -> Callable[..., Proposal]:
        """`propose` with the tuning's rewrites. It is kept, so that all programs share one trace of it."""
        return self.tuning.rewrite(self.propose)

    @functools.cached_property
    def _factory(self) -> Factory:
        """Optax is given each step's learning rate, so an override or a skip needs no special case."""
        assert self.optimizer is not None
        model = self.objective.model
        return self.optimizer.for_weights(model.trained, model.decaying, model.aliases)

    def _transformation(self, lr: jax.Array | None, thawed: Collection[str]) -> optax.GradientTransformation:
        """Each pattern of `unfreeze` has an optimizer state of its own, which stays fresh until it thaws."""
        thawing = self.objective.model.thawing
        if not thawing:
            return self._factory(lr)
        labels: dict[str, int] = {}  # Label 0 is for the weights that are trained from the start.
        parts = {0: self._factory(lr)}
        for label, pattern in enumerate(thawing, start=1):
            if pattern in thawed:
                labels |= dict.fromkeys(thawing[pattern], label)
                parts[label] = self._factory(lr)

        def label_each(params: PyTree) -> PyTree:
            return jax.tree.map_with_path(lambda path, _: labels.get(path_name(path), 0), params)

        return optax.partition(parts, label_each)

    def _init_moments(self, thawed: Collection[str], params: Arrays) -> PyTree:
        lr = self.schedule.base_rate() if self.schedule else None
        return self._transformation(lr, thawed).init(self.objective.model.nest(params))

    def _drop_masks(self, state: TrainState) -> Arrays:
        settings = self.objective.settings.targeted_dropout
        if settings is None:
            return {}
        step = state.counters["step"]
        key = derive_key(state.counters["seed"], Purpose.TARGETED_DROPOUT, step)
        return drop_masks(settings, state.params, self.current_model.dropped, key, step, self.horizon)


@jax.jit
def finiteness(tree: PyTree) -> PyTree:
    """For each array, whether all of it is finite."""
    # The difference is NaN for what isn't finite, and the CPU sums it quicker than it combines flags.
    return jax.tree.map(lambda array: jnp.isfinite((array - array).sum()), tree)


def cast_like(new: T, old: T) -> T:
    """An optimizer may widen what it updates, but the state must keep its types."""
    return jax.tree.map(lambda array, like: jnp.asarray(array, like.dtype), new, old)  # type: ignore[no-any-return]


def all_true(flags: PyTree) -> jax.Array:
    return jnp.stack(jax.tree.leaves(flags)).all()
