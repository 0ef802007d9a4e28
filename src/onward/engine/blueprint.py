"""The trainer's settings, with their patterns looked up in one model."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from onward.adapters.base import HAND_STATE, Anatomy, Mode
from onward.engine.settings import TrainerSettings
from onward.errors import UsageError
from onward.optim.sparsity import choose_kernels
from onward.utils.patterns import is_within, parent_of, select
from onward.utils.trees import Kernel


@dataclass(frozen=True)
class Blueprint:
    trained: tuple[str, ...]
    frozen: frozenset[str]  # Parameters and buffers alike.
    mode: Mode  # Of an update.
    decaying: frozenset[str]  # Unless the optimizer says otherwise.
    penalised: tuple[str, ...]
    kernels: Mapping[str, Kernel]
    dropped: Mapping[str, Kernel]  # The kernels under targeted dropout.
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]]


def draw_blueprint(
    settings: TrainerSettings, anatomy: Anatomy, params: Collection[str], buffers: Collection[str]
) -> Blueprint:
    frozen, fixed_norms = _freeze(settings, anatomy, params, buffers)
    trained = tuple(name for name in params if name not in frozen)
    penalised: Collection[str] = ()
    if settings.l2 and settings.l2.strength:
        penalised = anatomy.matrices
        if settings.l2.exclude is not None:
            penalised = set(params) - select(settings.l2.exclude, params, "l2.exclude")
        if not set(penalised) & set(trained):
            problem = "it reaches no trained weight, as it skips biases, norm scales and other vectors."
            raise UsageError(f"{problem} To penalise those too, write {{strength: ..., exclude: []}}.", "l2")
    dropped = {}
    if settings.targeted_dropout:
        dropped = choose_kernels(settings.targeted_dropout, anatomy.kernels, "targeted_dropout")
        dropped = {name: axes for name, axes in dropped.items() if name not in frozen}
        if not dropped:
            raise UsageError("every kernel that it matches is frozen. Match others.", "targeted_dropout")
    compute = settings.precision.compute
    dtype = None if compute == "float32" else jnp.dtype(compute)
    return Blueprint(
        trained,
        frozenset(frozen),
        Mode(True, dtype, frozenset(fixed_norms), _outermost_sections(settings, anatomy)),
        decaying=anatomy.matrices,
        penalised=tuple(name for name in trained if name in penalised),
        kernels=anatomy.kernels,
        dropped=dropped,
        constraints={name: anatomy.constraints[name] for name in trained if name in anatomy.constraints},
    )


def _freeze(
    settings: TrainerSettings, anatomy: Anatomy, params: Collection[str], buffers: Collection[str]
) -> tuple[set[str], set[str]]:
    """The arrays that stay as they are, and the BatchNorms that keep to their running statistics."""
    names = sorted([*params, *buffers])

    def matched(patterns: list[str], key: str) -> set[str]:
        return {anatomy.aliases.get(name, name) for name in select(patterns, [*names, *anatomy.aliases], key)}

    frozen = set(anatomy.frozen) | matched(settings.freeze, "freeze")
    if settings.train_only is not None:
        chosen = matched(settings.train_only, "train_only")
        # Buffers go on changing beside a trained weight, and so does a state that the loss keeps itself.
        homes = {parent_of(name) for name in chosen}
        live = {name for name in buffers if parent_of(name) in homes or name.startswith(HAND_STATE)}
        live |= {name for norm in homes.intersection(anatomy.batch_norms) for name in _within(norm, buffers)}
        frozen |= set(names) - chosen - live
    if settings.freeze_batchnorm and not anatomy.batch_norms:
        raise UsageError("the model has no BatchNorm layer. Remove the setting.", "freeze_batchnorm")
    fixed_norms = set()
    for norm in anatomy.batch_norms:
        weights, statistics = _within(norm, params), _within(norm, buffers)
        if settings.freeze_batchnorm or any(part and part <= frozen for part in (weights, statistics)):
            fixed_norms.add(norm)
            frozen |= statistics
    return frozen, fixed_norms


def _within(module: str, names: Collection[str]) -> set[str]:
    return {name for name in names if is_within(name, module)}


def _outermost_sections(settings: TrainerSettings, anatomy: Anatomy) -> frozenset[str]:
    if settings.recompute and not anatomy.sections:
        raise UsageError("the model has no submodules. Wrap its functions in jax.checkpoint.", "recompute")
    chosen = select(settings.recompute, anatomy.sections, "recompute", "submodule")
    return frozenset(name for name in chosen if not any(is_within(name, outer) for outer in chosen))
