"""Optax optimizers whose learning rate the trainer can see, log and override."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from onward.errors import UsageError, brief, suggest
from onward.optim.schedules import Rate, Schedule
from onward.optim.settings import OptimizerSettings, ParamGroup, Recipe
from onward.utils.patterns import select
from onward.utils.signatures import checked_arguments, function_name, named_parameters, requested
from onward.utils.trees import PyTree, path_name

Factory = Callable[..., optax.GradientTransformation]
Mask = Callable[[PyTree], PyTree]  # It takes the weights, and says of each whether it decays.

_ALIASES: dict[str, Factory] = {
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
}
HIDDEN_RATE = "a ready-built Optax optimizer hides its rate"
_OWN_RATE = "rprop only starts from its rate, and then adapts its own steps."


@dataclass(frozen=True)
class Optimizer:
    """What `onward.optimizer` returns: all it takes to build an Optax transformation for a learning rate.

    The rate comes from the trainer's own step and not from a count inside the optimizer's state, so it
    is right after a skipped step and after `reset_optimizer`.

    Attributes:
        factory: A function such as `optax.adam`, which takes the learning rate first.
        schedule: The learning rate by step. It is None for a ready-built Optax object, which hides its rate.
        options: The factory's other arguments.
        weight_decay: The decoupled weight decay, or None for the factory's default.
        recipe: What Onward adds around the optimizer.
        settings: All of this in the form that a run records.
    """

    factory: Factory
    schedule: Schedule | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    weight_decay: float | None = None
    recipe: Recipe = field(default_factory=Recipe)
    settings: dict[str, Any] = field(default_factory=dict)

    def check_rate_can_change(self) -> None:
        """Raises a `UsageError` if the learning rate can't be overridden for a step."""
        if self.schedule is None:
            raise UsageError(f"{HIDDEN_RATE}. Use onward.optimizer('adam', lr=...).", "lr")
        if self.factory is optax.rprop:
            raise UsageError(f"{_OWN_RATE} Leave `lr` out.", "lr")

    def for_weights(self, names: Collection[str], decaying: Collection[str]) -> Factory:
        """Returns a function that takes the learning rate, and builds the transformation of some weights.

        Args:
            names: The trained weights.
            decaying: Those that weight decay applies to, unless the recipe has `no_decay`.

        Raises:
            UsageError: If a pattern in `no_decay` or `groups` has no effect.
        """
        if self.recipe.no_decay is not None:
            exempt = select(self.recipe.no_decay, names, "optimizer.no_decay", "trained weight")
            decaying = set(names) - exempt
        mask = _by_name(lambda name: name in decaying)
        if not self.recipe.groups:
            return lambda rate: self._build(rate, self.weight_decay, mask)

        labels = _group_labels(self.recipe.groups, names)
        for label, (pattern, group) in enumerate(self.recipe.groups.items(), start=1):
            if group.weight_decay and not any(labels.get(name) == label for name in decaying):
                problem = f"decay skips every weight in {pattern!r}."
                raise UsageError(f"{problem} To reach biases and scales, set `no_decay`.", "optimizer.groups")
        groups = [ParamGroup(), *self.recipe.groups.values()]  # Group 0 has the weights that are left.

        def build_groups(rate: ArrayLike) -> optax.GradientTransformation:
            transformations = {}
            for label, group in enumerate(groups):
                decay = self.weight_decay if group.weight_decay is None else group.weight_decay
                transformations[label] = self._build(rate * group.lr_factor, decay, mask)
            return optax.partition(transformations, _by_name(lambda name: labels.get(name, 0)))

        return build_groups

    def _build(self, rate: ArrayLike, weight_decay: float | None, mask: Mask) -> optax.GradientTransformation:
        # Optimizers that take a mask place the decay themselves: LAMB's comes before its trust ratio.
        if {"weight_decay", "mask"} <= set(named_parameters(self.factory)):
            decay = {} if weight_decay is None else {"weight_decay": weight_decay}
            return self.factory(rate, **{"mask": mask, **decay, **self.options})
        return _with_decay(self.factory(rate, **self.options), rate, weight_decay, mask)


def optimizer(
    name: str | Factory,
    lr: Rate = 1e-3,
    *,
    weight_decay: float | None = None,
    schedule: str | Mapping[str, Any] | None = None,
    clip: float | Mapping[str, float] | None = None,
    groups: Mapping[str, Mapping[str, float]] | None = None,
    no_decay: str | Sequence[str] | None = None,
    **options: Any,
) -> Optimizer:
    """Describes an Optax optimizer with its learning rate, weight decay and gradient clipping.

    `Trainer` also takes a ready-built optimizer such as `optax.adam(1e-3)`, but can't see its learning
    rate. With this function the rate is logged, can follow a schedule in epochs, and can be changed for a
    single step.

    Args:
        name: The name of an optimizer in `optax` or `optax.contrib`, or a function like them: it takes the
            learning rate first and returns a `GradientTransformation`. `"momentum"` and `"nesterov"` are SGD
            with a momentum of 0.9.
        lr: The learning rate: a number, a table by epoch counted from 1, or a function of the number of
            steps done.
        weight_decay: Each step subtracts `lr * weight_decay * w` from the weights `w`, other than biases
            and norm scales. Left out, the optimizer keeps Optax's default, which is 1e-4 for AdamW.
        schedule: `"constant"`, `"linear"` or `"cosine"`, or a mapping with the settings that are listed
            under `optimizer.schedule` in `docs/settings.md`.
        clip: A mapping of limits on the gradient's `global_norm`, each `tensor_norm`, or each `value`. They
            are Keras's `global_clipnorm`, `clipnorm` and `clipvalue`. A number limits the global norm.
        groups: An `lr_factor` and a `weight_decay` by pattern. A weight joins the first group that matches.
        no_decay: Patterns for the weights that don't decay, in place of biases and norm scales.
        **options: The optimizer's own arguments, under Optax's names, such as `b1` or `momentum`.

    Returns:
        An object to pass to `Trainer` as its optimizer. It has no state, so trainers can share it.

    Raises:
        UsageError: If the name or an option is unknown, a value is invalid, or `name` is a ready-built
            optimizer.

    Examples:
        >>> adamw = optimizer("adamw", lr=3e-4, weight_decay=0.01, b2=0.95, clip={"global_norm": 1.0})
        >>> annealed = optimizer("sgd", lr=0.1, schedule={"name": "cosine", "warmup": "1 epoch"})
        >>> fine_tuning = optimizer("adam", lr={1: 2e-3, 9: 2e-4}, groups={"encoder": {"lr_factor": 0.1}})
    """
    if _is_ready_built(name):
        problem = f"{HIDDEN_RATE}, so it takes no lr, schedule or groups. Pass it to Trainer as it is"
        raise UsageError(f"{problem}, or give its name or factory here: 'adam' or optax.adam.", "optimizer")
    factory = name if callable(name) else _find(name)
    recorded_name = function_name(name) if callable(name) else name
    basics = {"name": recorded_name, "lr": lr, "weight_decay": weight_decay}
    settings = OptimizerSettings.parse(basics, key="optimizer")
    if "learning_rate" in options:
        raise UsageError("unknown key. Did you mean 'lr'?", "optimizer.learning_rate")
    given = {"schedule": schedule, "clip": clip, "groups": groups, "no_decay": no_decay}
    for key in given.keys() & named_parameters(factory).keys():  # A factory's own arguments come first.
        value = given.pop(key)
        if value is not None:
            options[key] = value
    recipe = Recipe.parse(given, key="optimizer")
    if "mask" in options and recipe.no_decay is not None:
        raise UsageError("`mask` already says which weights decay. Remove one of them.", "optimizer.no_decay")
    known = [key for key, _ in (*OptimizerSettings.walk(), *Recipe.walk())]
    options = checked_arguments(factory, options, key="optimizer", also=known)
    requested(functools.partial(factory, **options), "optimizer", ("learning_rate",), offered=())
    recorded = settings.model_dump() | recipe.model_dump(exclude_none=True) | options
    rate = Schedule(lr, recipe.schedule)
    if factory is optax.rprop and (rate.varies or recipe.groups):
        raise UsageError(f"{_OWN_RATE} Give `lr` a number, and no schedule or groups.", "optimizer")
    return Optimizer(factory, rate, options, settings.weight_decay, recipe, recorded)


def as_optimizer(given: Optimizer | optax.GradientTransformation) -> Optimizer:
    """Returns the optimizer that was given to `Trainer`, wrapped if it is a ready-built Optax object."""
    if isinstance(given, Optimizer):
        return given
    if _is_ready_built(given):
        return Optimizer(lambda rate: given)
    problem = f"expected onward.optimizer('adam', lr=1e-3) or optax.adam(1e-3), say, but got {brief(given)}."
    raise UsageError(problem, "optimizer")


def run_update(
    transformation: optax.GradientTransformation,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
    loss: jax.Array,
) -> Any:
    """Calls `transformation.update`, with the loss's value on offer. Returns the updates and the new state.

    Raises:
        UsageError: If the optimizer needs further arguments, as for a line search.
    """
    try:
        return optax.with_extra_args_support(transformation).update(gradients, state, params, value=loss)
    except (TypeError, ValueError) as error:
        if "required keyword-only" not in str(error) and "obj_fn" not in str(error):
            raise
        problem = f"it needs more than the gradients, the weights and the loss's value ({error})."
        raise UsageError(f"{problem} Choose one without a line search or a Hessian.", "optimizer") from None


def _is_ready_built(given: object) -> bool:
    return callable(getattr(given, "init", None)) and callable(getattr(given, "update", None))


def factories() -> dict[str, Factory]:
    """Returns every optimizer that can be named: Optax's functions that take a learning rate first."""
    found = dict(_ALIASES)
    for name, member in [*vars(optax.contrib).items(), *vars(optax).items()]:
        is_function = inspect.isfunction(inspect.unwrap(getattr(member, "func", member)))
        if is_function and not name.startswith(("_", "scale_by")):
            first_parameter = next(iter(named_parameters(member)), "")
            if first_parameter.endswith("learning_rate"):
                found[name] = member
    return found


def _find(name: object) -> Factory:
    known = factories()
    if str(name).lower() not in known:
        problem = f"Optax has no optimizer named {name!r}. {suggest(name, sorted(known))}"
        raise UsageError(problem, "optimizer.name")
    return known[str(name).lower()]


def _group_labels(groups: Mapping[str, ParamGroup], names: Collection[str]) -> dict[str, int]:
    """Returns the number of each weight's group, counted from 1. Weights in no group are left out."""
    labels: dict[str, int] = {}
    for label, pattern in enumerate(groups, start=1):
        members = select([pattern], names, "optimizer.groups", "trained weight") - labels.keys()
        if not members:
            problem = f"earlier groups take every weight that {pattern!r} matches. List it before them."
            raise UsageError(problem, "optimizer.groups")
        labels |= dict.fromkeys(members, label)
    return labels


def _by_name(function: Callable[[str], object]) -> Callable[[PyTree], PyTree]:
    """Turns a function of a weight's name into a function of all weights, as Optax takes for a mask."""
    return lambda params: jax.tree.map_with_path(lambda path, _: function(path_name(path)), params)


def _with_decay(
    inner: optax.GradientTransformation, rate: ArrayLike, weight_decay: float | None, mask: Mask
) -> optax.GradientTransformation:
    """Adds decay without adding state, so that a checkpoint fits with or without it."""
    if not weight_decay:
        return inner

    def decay(update: jax.Array, weights: jax.Array, decays: bool) -> jax.Array:
        return update - rate * weight_decay * weights if decays else update

    def update(gradients: PyTree, state: PyTree, params: PyTree, **extra: Any) -> tuple[PyTree, PyTree]:
        updates, state = optax.with_extra_args_support(inner).update(gradients, state, params, **extra)
        return jax.tree.map(decay, updates, params, mask(params)), state

    return optax.GradientTransformationExtraArgs(inner.init, update)
