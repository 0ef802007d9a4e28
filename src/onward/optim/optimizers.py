"""Optax optimizers whose learning rate the trainer can see, log and override."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from onward.errors import UsageError, brief, suggest
from onward.optim.schedules import Rate, Schedule
from onward.optim.settings import OptimizerSettings, ParamGroup, Recipe
from onward.utils.patterns import select
from onward.utils.signatures import checked_arguments, function_name, named_parameters, requested
from onward.utils.trees import path_name

Factory = Callable[..., optax.GradientTransformation]

_ALIASES: dict[str, Factory] = {
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
}
HIDDEN_RATE = "a ready-built Optax optimizer hides its rate"
OWN_RATE = "rprop only starts from its rate, and then adapts its own steps."


@dataclass(frozen=True)
class Optimizer:
    """The makings of an Optax transformation.

    The rate comes from the trainer's own step and not from a count inside the optimizer's state, so it
    is right after a skipped step and after `reset_optimizer`.
    """

    factory: Factory
    schedule: Schedule | None = None  # None for a ready-built Optax object, which hides its rate.
    options: Mapping[str, Any] = field(default_factory=dict)
    weight_decay: float | None = None
    recipe: Recipe = field(default_factory=Recipe)
    settings: dict[str, Any] = field(default_factory=dict)  # As a run records them.

    def check_rate_can_change(self) -> None:
        if self.schedule is None:
            raise UsageError(f"{HIDDEN_RATE}. Use onward.optimizer('adam', lr=...).", "lr")
        if self.factory is optax.rprop:
            raise UsageError(f"{OWN_RATE} Leave `lr` out.", "lr")

    def for_weights(self, names: Collection[str], decaying: Collection[str]) -> Factory:
        """The transformation of these weights, as a function of the learning rate."""
        if self.recipe.no_decay is not None:
            decaying = set(names) - select(
                self.recipe.no_decay, names, "optimizer.no_decay", "trained weight"
            )
        mask = _by_name(decaying.__contains__)
        if not self.recipe.groups:
            return lambda rate: self._build(rate, self.weight_decay, mask)

        labels, groups = _label(self.recipe.groups, names), [ParamGroup(), *self.recipe.groups.values()]
        for label, (pattern, group) in enumerate(self.recipe.groups.items(), start=1):
            if group.weight_decay and not any(labels.get(name) == label for name in decaying):
                problem = (
                    f"decay skips every weight in {pattern!r}. To reach biases and scales, set `no_decay`."
                )
                raise UsageError(problem, "optimizer.groups")

        def build(rate: Any, group: ParamGroup) -> optax.GradientTransformation:
            decay = self.weight_decay if group.weight_decay is None else group.weight_decay
            return self._build(rate * group.lr_factor, decay, mask)

        return lambda rate: optax.partition(
            {label: build(rate, group) for label, group in enumerate(groups)},
            _by_name(lambda name: labels.get(name, 0)),
        )

    def _build(self, rate: Any, weight_decay: float | None, mask: Any) -> optax.GradientTransformation:
        # Those that take a mask place the decay themselves: LAMB's comes before its trust ratio.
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
    """An Optax optimizer whose rate is logged, and can be changed for a single step.

    >>> adamw = optimizer("adamw", lr=3e-4, weight_decay=0.01, b2=0.95, clip={"global_norm": 1.0})
    >>> annealed = optimizer("sgd", lr=0.1, momentum=0.9, schedule={"name": "cosine", "warmup": "1 epoch"})
    >>> fine_tuning = optimizer("adam", lr={1: 2e-3, 9: 2e-4}, groups={"encoder": {"lr_factor": 0.1}})

    Args:
        name: An optimizer in `optax` or `optax.contrib`, or a function like them: it takes the learning
            rate first and returns a `GradientTransformation`. `"momentum"` and `"nesterov"` are SGD with a
            momentum of 0.9.
        lr: A number, a table by epoch counted from 1, or a function of the number of steps done.
        weight_decay: Each step subtracts `lr * weight_decay * w` from the weights `w`, other than biases
            and norm scales. Left out, the optimizer keeps Optax's default, which is 1e-4 for AdamW.
        schedule: A name, or the settings listed under `optimizer.schedule` in `docs/settings.md`.
        clip: A limit on the gradient's `global_norm`, each `tensor_norm`, or each `value`.
        groups: An `lr_factor` and a `weight_decay` by pattern. A weight joins the first that matches.
        no_decay: Patterns for the weights that don't decay, in place of biases and norm scales.
        **options: The optimizer's own arguments.
    """
    if _is_ready_built(name):
        problem = f"{HIDDEN_RATE}, so it takes no lr, schedule or groups. Pass it to Trainer as it is"
        raise UsageError(f"{problem}, or give its name or factory here: 'adam' or optax.adam.", "optimizer")
    factory = name if callable(name) else _find(name)
    settings = OptimizerSettings.parse(
        {"name": function_name(name) if callable(name) else name, "lr": lr, "weight_decay": weight_decay},
        key="optimizer",
    )
    if "learning_rate" in options:
        raise UsageError("unknown key. Did you mean 'lr'?", "optimizer.learning_rate")
    given = {"schedule": schedule, "clip": clip, "groups": groups, "no_decay": no_decay}
    for key in given.keys() & named_parameters(factory).keys():  # A factory's own arguments come first.
        options |= {} if given[key] is None else {key: given[key]}
        del given[key]
    recipe = Recipe.parse(given, key="optimizer")
    if "mask" in options and recipe.no_decay is not None:
        raise UsageError("`mask` already says which weights decay. Remove one of them.", "optimizer.no_decay")
    known = [key for block in (OptimizerSettings, Recipe) for key, _ in block.walk()]
    options = checked_arguments(factory, options, key="optimizer", also=known)
    requested(functools.partial(factory, **options), "optimizer", ("learning_rate",), offered=())
    recorded = settings.model_dump() | recipe.model_dump(exclude_none=True) | options
    rate = Schedule(lr, recipe.schedule)
    if factory is optax.rprop and (rate.varies or recipe.groups):
        raise UsageError(f"{OWN_RATE} Give `lr` a number, and no schedule or groups.", "optimizer")
    return Optimizer(factory, rate, options, settings.weight_decay, recipe, recorded)


def as_optimizer(given: Optimizer | optax.GradientTransformation) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    if _is_ready_built(given):
        return Optimizer(lambda rate: given)
    raise UsageError(
        f"expected onward.optimizer('adam', lr=1e-3) or optax.adam(1e-3), say, but got {brief(given)}.",
        "optimizer",
    )


def run_update(
    transformation: optax.GradientTransformation, gradients: Any, state: Any, params: Any, loss: jax.Array
) -> Any:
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
    return _ALIASES | {
        alias: member
        for module in (optax.contrib, optax)
        for alias, member in vars(module).items()
        if inspect.isfunction(inspect.unwrap(getattr(member, "func", member)))
        and next(iter(named_parameters(member)), "").endswith("learning_rate")
        and not alias.startswith(("_", "scale_by"))
    }


def _find(name: object) -> Factory:
    known = factories()
    if str(name).lower() not in known:
        raise UsageError(
            f"Optax has no optimizer named {name!r}. {suggest(name, sorted(known))}", "optimizer.name"
        )
    return known[str(name).lower()]


def _label(groups: Mapping[str, ParamGroup], names: Collection[str]) -> dict[str, int]:
    """The number of each weight's group, from 1."""
    labels: dict[str, int] = {}
    for label, pattern in enumerate(groups, start=1):
        members = select([pattern], names, "optimizer.groups", "trained weight") - labels.keys()
        if not members:
            problem = f"earlier groups take every weight that {pattern!r} matches. List it before them."
            raise UsageError(problem, "optimizer.groups")
        labels |= dict.fromkeys(members, label)
    return labels


def _by_name(function: Callable[[str], Any]) -> Callable[[Any], Any]:
    return lambda params: jax.tree.map_with_path(lambda path, _: function(path_name(path)), params)


def _with_decay(
    inner: optax.GradientTransformation, rate: Any, weight_decay: float | None, mask: Callable[[Any], Any]
) -> optax.GradientTransformation:
    """Adds decay without adding state, so that a checkpoint fits with or without it."""
    if not weight_decay:
        return inner

    def update(gradients: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        updates, state = optax.with_extra_args_support(inner).update(gradients, state, params, **extra)
        decayed = jax.tree.map(
            lambda update, weights, decays: update - rate * weight_decay * weights if decays else update,
            updates,
            params,
            mask(params),
        )
        return decayed, state

    return optax.GradientTransformationExtraArgs(inner.init, update)
