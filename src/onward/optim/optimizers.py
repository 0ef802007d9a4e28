"""Optax optimizers whose learning rate the trainer can see, log and override."""

import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import optax

from onward.errors import UsageError, brief, suggest
from onward.optim.settings import OptimizerSettings
from onward.settings import describe
from onward.signatures import checked_arguments, function_name, named_parameters, requested
from onward.trees import KeyPath, path_name

Schedule = Callable[[jax.Array], Any]


@dataclass(frozen=True)
class Optimizer:
    """An Optax transformation, as a function of the learning rate.

    The rate comes from the trainer's own step and not from a count inside the optimizer's state, so it
    is right after a skipped step and after `reset_optimizer`.
    """

    at_rate: Callable[[Any], optax.GradientTransformation]
    schedule: Schedule | None  # None for a ready-built Optax object, which hides its rate.
    settings: dict[str, Any]

    def update(self, gradients: Any, state: Any, params: Any, rate: Any, loss: jax.Array) -> Any:
        try:
            return optax.with_extra_args_support(self.at_rate(rate)).update(
                gradients, state, params, value=loss
            )
        except TypeError as error:
            if "required keyword-only" not in str(error):
                raise
            problem = f"it needs more than the gradients, the weights and the loss's value ({error})."
            raise UsageError(f"{problem} Choose one without a line search.", "optimizer") from None


def optimizer(
    name: str | Callable[..., optax.GradientTransformation],
    lr: float | Schedule = 1e-3,
    *,
    weight_decay: float | None = None,
    **options: Any,
) -> Optimizer:
    """An Optax optimizer whose rate is logged, and can be changed for a single step.

    >>> adamw = optimizer("adamw", lr=3e-4, weight_decay=0.01, b2=0.95)
    >>> annealed = optimizer("sgd", lr=optax.cosine_decay_schedule(0.1, 1000), momentum=0.9)

    Args:
        name: An optimizer in `optax` or `optax.contrib`, or a function like them: it takes the learning
            rate first and returns a `GradientTransformation`.
        lr: A number, or a function of the number of steps done.
        weight_decay: Each step subtracts `lr * weight_decay * w` from the weights `w`. Arrays named
            `bias` or `scale`, and those with fewer than two axes, don't decay. Left out, the optimizer
            keeps Optax's default, which is 1e-4 for AdamW.
        **options: The optimizer's own arguments.
    """
    factory = name if callable(name) else _find(name)
    settings = OptimizerSettings.parse(
        {"name": function_name(name) if callable(name) else name, "lr": lr, "weight_decay": weight_decay},
        key="optimizer",
    )
    if "learning_rate" in options:
        raise UsageError("unknown key. Did you mean 'lr'?", "optimizer.learning_rate")
    options = checked_arguments(factory, options, key="optimizer", also=OptimizerSettings.model_fields)
    if callable(lr):
        requested(lr, "optimizer.lr", ("step",), offered=())
    schedule = lr if callable(lr) else optax.constant_schedule(check_rate(lr, "optimizer.lr"))

    # Those that take a mask place the decay themselves: LAMB's comes before its trust ratio.
    decays_itself = {"weight_decay", "mask"} <= set(named_parameters(factory))
    arguments = dict(options)
    if decays_itself:
        arguments.setdefault("mask", _decaying)
        if weight_decay is not None:
            arguments["weight_decay"] = weight_decay

    def at_rate(rate: Any) -> optax.GradientTransformation:
        transformation = factory(rate, **arguments)
        return transformation if decays_itself else _with_decay(transformation, rate, weight_decay)

    return Optimizer(at_rate, schedule, settings.model_dump() | options)


def as_optimizer(given: Optimizer | optax.GradientTransformation) -> Optimizer:
    if isinstance(given, Optimizer):
        return given
    if callable(getattr(given, "init", None)) and callable(getattr(given, "update", None)):
        return Optimizer(lambda rate: given, schedule=None, settings={})
    raise UsageError(
        f"expected onward.optimizer('adam', lr=1e-3) or optax.adam(1e-3), say, but got {brief(given)}.",
        "optimizer",
    )


def check_rate(rate: object, key: str) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise UsageError(f"expected a number, 0 or more, but got {describe(rate)}.", key)
    return float(rate)


def _find(name: object) -> Callable[..., optax.GradientTransformation]:
    factories = {
        alias: member
        for module in (optax.contrib, optax)
        for alias, member in vars(module).items()
        if inspect.isfunction(inspect.unwrap(getattr(member, "func", member)))
        and next(iter(named_parameters(member)), None) == "learning_rate"
        and not alias.startswith(("_", "scale_by"))
    }
    if str(name).lower() not in factories:
        problem = f"Optax has no optimizer named {name!r}. {suggest(name, sorted(factories))}"
        raise UsageError(problem, "optimizer.name")
    return factories[str(name).lower()]  # type: ignore[no-any-return]


def _decaying(params: Any) -> Any:
    def decays(path: KeyPath, array: jax.Array) -> bool:
        # Attention layers and stacked layers have biases and scales with several axes.
        return array.ndim >= 2 and path_name(path).rpartition("/")[2] not in ("bias", "scale")

    return jax.tree.map_with_path(decays, params)


def _with_decay(
    inner: optax.GradientTransformation, rate: Any, weight_decay: float | None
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
            _decaying(params),
        )
        return decayed, state

    return optax.GradientTransformationExtraArgs(inner.init, update)
