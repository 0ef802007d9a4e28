"""A step made of phases: several losses and optimizers, which update parts of one model in turn."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from onward.engine.loss import Context, Measurement, Objective, UserFunction
from onward.engine.settings import UNUSED_LOSS, UNUSED_OPTIMIZER, PhaseSettings
from onward.engine.state import Controls, Purpose, TrainState, derive_key
from onward.engine.step import Descent, Proposal, TrainStep, all_true, cast_like
from onward.errors import UsageError, brief
from onward.optim.optimizers import Optimizer, as_optimizer
from onward.utils.patterns import select
from onward.utils.trees import Arrays, PyTree, key_for, named_leaves


class Phase(NamedTuple):
    """One phase, with its arguments checked."""

    loss: UserFunction
    optimizer: Optimizer | None
    train_only: list[str] | None
    repeat: int


def read_phases(loss: Callable[..., Any] | None, optimizer: Any, phases: object) -> dict[str, Phase]:
    """Checks these three arguments of `Trainer`. A plain loss and optimizer count as a single phase.

    Raises:
        UsageError: One of them is invalid, is missing, or wouldn't be used.
    """
    shared_optimizer = None if optimizer is None else as_optimizer(optimizer)
    if loss is None and phases is None:
        raise UsageError(
            "expected a function of (model, batch), but got none. Pass one, or `phases`.", "loss"
        )
    if loss is None:
        return _read_named_phases(phases, shared_optimizer)
    if phases is not None:
        raise UsageError(UNUSED_LOSS, "loss")
    return {"": Phase(UserFunction(loss, "loss"), shared_optimizer, train_only=None, repeat=1)}


def _read_named_phases(given: object, shared_optimizer: Optimizer | None) -> dict[str, Phase]:
    if not isinstance(given, Mapping) or not given:
        raise UsageError(
            f"expected phases by name, as in {{critic: {{loss: ..., train_only: critic}}}}, but got "
            f"{brief(given)}.",
            "phases",
        )
    phases = {}
    for name, values in given.items():
        key = f"phases.{name}"
        if not isinstance(name, str) or name in ("", "loss") or "/" in name:
            raise UsageError(
                "a phase's name must be a string without '/', other than 'loss'. Rename it.", key
            )
        settings = PhaseSettings.parse(values, key)
        optimizer = shared_optimizer if settings.optimizer is None else as_optimizer(settings.optimizer)
        loss = UserFunction(settings.loss, f"{key}.loss")
        phases[name] = Phase(loss, optimizer, settings.train_only, settings.repeat)
    if shared_optimizer and all(values.get("optimizer") is not None for values in given.values()):
        raise UsageError(UNUSED_OPTIMIZER, "optimizer")
    lacking = [name for name, phase in phases.items() if phase.optimizer is None]
    if 0 < len(lacking) < len(phases):
        raise UsageError("required, because other phases have one. Add it.", f"phases.{lacking[0]}.optimizer")
    return phases


@dataclasses.dataclass(frozen=True)
class PhasedObjective(Objective):
    """Every phase's loss on the same weights, for evaluation. `loss` is the first phase's."""

    phases: Mapping[str, Phase]

    @functools.cached_property
    def parts(self) -> dict[str, Objective]:
        """Each phase's own objective. Its penalties are those of the weights that it trains."""
        model = self.model
        parts = {}
        for name, phase in self.phases.items():
            names = set(model.trained)
            if phase.train_only is not None:
                key = f"phases.{name}.train_only"
                names = select(phase.train_only, model.trained, key, "trainable weight", model.aliases)
            parts[name] = Objective(model.training_only(names), phase.loss, self.settings)
        return parts

    def measure(
        self,
        state: TrainState,
        batch: PyTree,
        context: Context | None,
        key: jax.Array,
        dropped: Arrays | None,
    ) -> Measurement:
        measured = {
            name: part.measure(state, batch, context, key_for(name, key), dropped)
            for name, part in self.parts.items()
        }
        return _joined(measured, state.buffers)


@dataclasses.dataclass(frozen=True)
class PhasedStep(TrainStep):
    """Each phase sees the weights that the one before has left. If any isn't finite, none of them counts.

    `optimizer` is the first phase's, whose learning rate is the one that is logged.
    """

    objective: PhasedObjective

    def propose(
        self, state: TrainState, batch: PyTree, context: Context | None, controls: Controls
    ) -> Proposal:
        key = derive_key(state.counters["seed"], Purpose.TRAIN, state.counters["step"])
        proposals: dict[str, list[Proposal]] = {name: [] for name in self._steps}
        for name, phase in self.objective.phases.items():
            for turn in range(phase.repeat):  # It is unrolled, as convolutions are slow in a CPU's loop.
                own_key = jax.random.fold_in(key_for(name, key), turn)
                proposal = self._steps[name].propose_with(own_key, state, batch, context, controls)
                state = self._after(name, state, proposal, controls)
                proposals[name].append(proposal)

        last = [turns[-1] for turns in proposals.values()]
        gradients = {name: gradient for proposal in last for name, gradient in proposal.gradients.items()}
        reached = {name for each in last for name in each.gradients if name not in each.unreached}
        measured = {name: _pooled([each.measured for each in turns]) for name, turns in proposals.items()}
        return Proposal(
            gradients=gradients,
            measured=_joined(measured, state.buffers),
            lr=last[0].lr,
            grad_norm=jnp.sqrt(sum(proposal.grad_norm**2 for proposal in last)),
            finite=_finite_in_all(proposals),
            unreached=dict.fromkeys(name for name in self.current_model.trained if name not in reached),
            descent=Descent({name: state.params[name] for name in gradients}, state.optimizer),
        )

    def init_optimizer(self, params: Arrays) -> PyTree:
        return {name: named_leaves(step.init_optimizer(params)) for name, step in self._steps.items()}

    def with_losses(self, by_role: Mapping[str, UserFunction]) -> Self:
        phases = {
            name: phase._replace(loss=by_role.get(phase.loss.role, phase.loss))
            for name, phase in self.objective.phases.items()
        }
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, phases=phases))

    @property
    def optimizers(self) -> list[Optimizer]:
        return [phase.optimizer for phase in self.objective.phases.values() if phase.optimizer]

    @property
    def losses(self) -> list[UserFunction]:
        return [phase.loss for phase in self.objective.phases.values()]

    @functools.cached_property
    def _steps(self) -> dict[str, TrainStep]:
        """An ordinary step for each phase."""
        steps = {}
        for name, objective in self.objective.parts.items():
            optimizer = self.objective.phases[name].optimizer
            steps[name] = TrainStep(**self._shared_fields(), objective=objective, optimizer=optimizer)
        return steps

    def _shared_fields(self) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(TrainStep)} - {"objective", "optimizer"}
        return {name: getattr(self, name) for name in names}

    def _after(self, phase: str, state: TrainState, proposal: Proposal, controls: Controls) -> TrainState:
        """The state that the next phase sees."""
        # Spoilt weights would make the later losses NaN, and an overflow in float16 look like divergence.
        is_finite = all_true(proposal.finite)
        gradients = {name: jnp.where(is_finite, each, 0) for name, each in proposal.gradients.items()}
        prefix = f"{phase}/"
        own_moments = {
            name.removeprefix(prefix): array
            for name, array in state.optimizer.items()
            if name.startswith(prefix)
        }
        params, moments = self._steps[phase].descend(
            state.replace(optimizer=own_moments), proposal._replace(gradients=gradients), controls
        )
        new = state.replace(
            params=state.params | params,
            buffers=state.buffers | proposal.measured.buffers,
            optimizer=state.optimizer | {prefix + name: array for name, array in moments.items()},
        )
        return cast_like(new, state)


def _pooled(turns: Sequence[Measurement]) -> Measurement:
    """A repeated phase's sums count all its turns. The rest is the last turn's."""
    # Leaf by leaf, because each turn may make a new `finish` function for a statistic.
    each_leaf = zip(*(jax.tree.leaves(turn.tallies) for turn in turns), strict=True)
    sums = [functools.reduce(jnp.add, leaves) for leaves in each_leaf]
    return turns[-1]._replace(tallies=jax.tree.unflatten(jax.tree.structure(turns[-1].tallies), sums))


def _joined(phases: Mapping[str, Measurement], buffers: Arrays) -> Measurement:
    """Puts each phase's name before its metrics. The plain `loss` is the sum of their losses."""
    joined = Measurement({}, {}, {}, buffers)
    for phase, measured in phases.items():
        joined.tallies.update({f"{phase}/{name}": tally for name, tally in measured.tallies.items()})
        joined.examples.update({f"{phase}/{name}": values for name, values in measured.examples.items()})
        joined.images.update({f"{phase}/{name}": images for name, images in measured.images.items()})
    joined.tallies["loss"] = jnp.concatenate([each.tallies["loss"] for each in phases.values()], axis=1)
    if all("loss" in each.examples for each in phases.values()):
        joined.examples["loss"] = functools.reduce(
            jnp.add, [each.examples["loss"] for each in phases.values()]
        )
    return joined


def _finite_in_all(proposals: Mapping[str, Sequence[Proposal]]) -> dict[str, Arrays]:
    """The flags of `Proposal.finite` over all turns. A scalar's name says which phase it belongs to."""
    finite: dict[str, Arrays] = {"scalars": {}, "gradients": {}, "buffers": {}}
    for phase, turns in proposals.items():
        for proposal in turns:
            for kind, flags in proposal.finite.items():
                for name, flag in flags.items():
                    label = f"{name} of the phase {phase!r}" if kind == "scalars" else name
                    finite[kind][label] = finite[kind].get(label, True) & flag
    return finite
