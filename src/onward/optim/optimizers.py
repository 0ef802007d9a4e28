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
from onward.utils.patterns import Aliases, select
from onward.utils.signatures import checked_arguments, function_name, named_parameters, requested
from onward.utils.trees import PyTree, path_name

Factory = Callable[..., optax.GradientTransformation]
Mask = Callable[[PyTree], PyTree]  # It takes the weights, and says of each whether it decays.

_ALIASES: dict[str, Factory] = {
    "momentum": functools.partial(optax.sgd, momentum=0.9),
    "nesterov": functools.partial(optax.sgd, momentum=0.9, nesterov=True),
}
HIDDEN_RATE = "a prebuilt Optax optimizer hides its learning rate"
_OWN_RATE = (
    "rprop uses the learning rate only as its initial step size, and then adapts the step size itself."
)


@dataclass(frozen=True)
class Optimizer:
    """The description of an Optax optimizer, which `onward.optimizer` returns. Pass it to `Trainer`.

    The learning rate is computed from the trainer's step, not from a counter in the optimizer state. The
    schedule therefore stays correct after a skipped step and after `reset_optimizer`.

    Attributes:
        factory: A function such as `optax.adam`, whose first argument is the learning rate.
        schedule: The learning rate schedule. It is `None` for a prebuilt Optax optimizer, whose learning rate
            Onward can't see.
        options: The other keyword arguments of `factory`.
        weight_decay: The decoupled weight decay, or `None` to use the default of `factory`.
        recipe: The `schedule`, `clip`, `groups` and `no_decay` settings, which Onward applies itself.
        settings: All of the above, in the form in which a run records it.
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
            raise UsageError(f"{HIDDEN_RATE}. Use onward.optimizer('adam', lr=...) instead.", "lr")
        if self.factory is optax.rprop:
            raise UsageError(f"{_OWN_RATE} Don't pass `lr`.", "lr")

    def for_weights(self, names: Collection[str], decaying: Collection[str], aliases: Aliases) -> Factory:
        """Returns a function that takes a learning rate and builds the Optax transformation.

        Args:
            names: The names of the trainable weights.
            decaying: The names of the weights that weight decay applies to, unless `no_decay` is set.
            aliases: The further names of tied weights.

        Raises:
            UsageError: If a name pattern in `no_decay` or `groups` has no effect.
        """
        if self.recipe.no_decay is not None:
            exempt = select(self.recipe.no_decay, names, "optimizer.no_decay", "trained weight", aliases)
            decaying = set(names) - exempt
        mask = _by_name(lambda name: name in decaying)
        if not self.recipe.groups:
            return lambda rate: self._build(rate, self.weight_decay, mask)

        labels = _group_labels(self.recipe.groups, names, aliases)
        for label, (pattern, group) in enumerate(self.recipe.groups.items(), start=1):
            if group.weight_decay and not any(labels.get(name) == label for name in decaying):
                raise UsageError(
                    f"the group {pattern!r} sets a weight decay, but all of its weights are excluded from "
                    "weight decay. To decay biases and normalization scales too, set `no_decay`.",
                    "optimizer.groups",
                )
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
    """Configures an Optax optimizer with a learning rate schedule, weight decay and gradient clipping.

    `Trainer` also accepts a prebuilt Optax optimizer such as `optax.adam(1e-3)`, but then it can't see the
    learning rate. With this function, the learning rate is logged, can follow a schedule that is given in
    epochs, and can be overridden for a single step.

    Args:
        name: The name of an optimizer in `optax` or `optax.contrib`, such as `"adamw"`. `"momentum"` and
            `"nesterov"` are SGD with a momentum of 0.9. You can also pass a function that takes the learning
            rate as its first argument and returns a `GradientTransformation`.
        lr: The learning rate. It can be a number, a dict that maps epochs (counted from 1) to learning rates,
            or a function of the number of completed steps, such as an Optax schedule.
        weight_decay: Decoupled weight decay. Each step subtracts `lr * weight_decay * w` from every weight
            `w`, except biases and normalization scales. By default, the optimizer keeps Optax's own default,
            which is 1e-4 for AdamW.
        schedule: The learning rate schedule: `"constant"`, `"linear"`, `"cosine"`, `"one_cycle"` or
            `"warmup_stable_decay"`. For warmup and other schedules, pass a dict of the settings that are
            listed under `optimizer.schedule` in `docs/reference/settings.md`.
        clip: Gradient clipping. A number clips the global norm. A dict can set `global_norm`, `tensor_norm`
            and `value`, which correspond to Keras's `global_clipnorm`, `clipnorm` and `clipvalue`.
        groups: Parameter groups: a dict that maps a name pattern to an `lr_factor` and a `weight_decay` for
            the matching weights. Each weight belongs to the first group that matches it.
        no_decay: Name patterns for the weights to exclude from weight decay. They replace the default, which
            excludes biases and normalization scales.
        **options: Further arguments for the Optax optimizer, such as `b1` or `momentum`.

    Returns:
        An object to pass to `Trainer` as its optimizer. It holds no state, so several trainers can share it.

    Raises:
        UsageError: If Optax has no such optimizer or option, a value is invalid, or you pass a prebuilt Optax
            optimizer.

    Examples:
        >>> import onward
        >>> adamw = onward.optimizer("adamw", lr=3e-4, weight_decay=0.01, b2=0.95, clip={"global_norm": 1.0})
        >>> annealed = onward.optimizer("sgd", lr=0.1, schedule={"name": "cosine", "warmup": "1 epoch"})
        >>> tuning = onward.optimizer("adam", lr={1: 2e-3, 9: 2e-4}, groups={"encoder": {"lr_factor": 0.1}})
    """
    if _is_ready_built(name):
        raise UsageError(
            f"{HIDDEN_RATE}, so it can't be given an lr, a schedule or groups. Pass it directly to Trainer, "
            "or pass its name or function here, for example 'adam' or optax.adam.",
            "optimizer",
        )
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
        raise UsageError(
            "`mask` and `no_decay` both choose the weights that decay. Remove one of them.",
            "optimizer.no_decay",
        )
    known = [key for key, _ in (*OptimizerSettings.walk(), *Recipe.walk())]
    options = checked_arguments(factory, options, key="optimizer", also=known)
    requested(functools.partial(factory, **options), "optimizer", ("learning_rate",), offered=())
    recorded = settings.model_dump() | recipe.model_dump(exclude_none=True) | options
    rate = Schedule(lr, recipe.schedule)
    if factory is optax.rprop and (rate.varies or recipe.groups):
        raise UsageError(
            f"{_OWN_RATE} Set `lr` to a number, and remove `schedule` and `groups`.", "optimizer"
        )
    return Optimizer(factory, rate, options, settings.weight_decay, recipe, recorded)


def as_optimizer(given: Optimizer | optax.GradientTransformation) -> Optimizer:
    """Returns the optimizer that was given to `Trainer`, wrapped if it is a prebuilt Optax object."""
    if isinstance(given, Optimizer):
        return given
    if _is_ready_built(given):
        return Optimizer(lambda rate: given)
    raise UsageError(
        "expected an optimizer such as onward.optimizer('adam', lr=1e-3) or optax.adam(1e-3), but got "
        f"{brief(given)}.",
        "optimizer",
    )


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
        raise UsageError(
            f"this optimizer needs more than the gradients, the weights and the loss value ({error}). "
            "Choose an optimizer that uses neither a line search nor a Hessian.",
            "optimizer",
        ) from None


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


def _group_labels(
    groups: Mapping[str, ParamGroup], names: Collection[str], aliases: Aliases
) -> dict[str, int]:
    """Returns the number of each weight's group, counted from 1. Weights in no group are left out."""
    labels: dict[str, int] = {}
    for label, pattern in enumerate(groups, start=1):
        members = select([pattern], names, "optimizer.groups", "trained weight", aliases) - labels.keys()
        if not members:
            raise UsageError(
                f"every weight that {pattern!r} matches already belongs to an earlier group. "
                "List this group before the others.",
                "optimizer.groups",
            )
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
