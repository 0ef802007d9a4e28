"""Splits a model into its arrays and a `ModelDef`, with the settings' patterns looked up once."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters import adapt
from onward.adapters.base import HAND_STATE, Adapter, Anatomy, Mode, nested_dicts
from onward.engine.lora import Lora, choose_targets
from onward.engine.settings import TrainerSettings
from onward.engine.state import TrainState
from onward.engine.unmerged import run_unmerged, stand_in_p
from onward.errors import UsageError, listing
from onward.optim.lora import A, B, is_lora
from onward.optim.sparsity import choose_kernels
from onward.utils.integers import check_integers
from onward.utils.patterns import Aliases, is_within, leaf_name, matching, parent_of, select
from onward.utils.trees import Arrays, Kernel, PyTree, TreeLayout

T = TypeVar("T")


class Norm(NamedTuple):
    """The names of a BatchNorm layer's arrays."""

    weights: set[str]
    statistics: set[str]

    def is_fixed(self, frozen: Set[str]) -> bool:
        """Whether it keeps to its running statistics while these arrays are frozen."""
        return any(part and part <= frozen for part in self)


@dataclass(frozen=True)
class ModelDef:
    """Everything about a model except its arrays. Two that are equal can share a compiled program."""

    adapter: Adapter
    hand_state: TreeLayout | None  # The buffers that the loss takes as `state`, and returns.
    mode: Mode  # How the model runs in an update.
    buffers: frozenset[str]  # Frozen or not.
    trained: tuple[str, ...] = field(compare=False)
    frozen: frozenset[str] = field(compare=False)
    thawing: Mapping[str, frozenset[str]] = field(compare=False)  # The arrays of each pattern of `unfreeze`.
    norms: Mapping[str, Norm] = field(compare=False)
    decaying: frozenset[str] = field(compare=False)  # Unless the optimizer says otherwise.
    penalised: tuple[str, ...] = field(compare=False)  # The weights under the L2 penalty.
    kernels: Mapping[str, Kernel] = field(compare=False)
    dropped: Mapping[str, Kernel] = field(compare=False)  # The kernels under targeted dropout.
    aliases: Aliases = field(compare=False)
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]] = field(compare=False)
    lora: Lora | None = field(compare=False)
    narrowed: Mapping[str, np.dtype[Any]] = field(hash=False)  # The own dtypes of what is held in 16 bits.
    warn: Callable[[str], None] = field(compare=False)

    def assemble(self, state: TrainState, key: jax.Array, mode: Mode) -> Any:
        """A native model that holds the state's arrays, with its weights in the precision of `mode`.

        Call it within `run`.
        """
        held = state.params | state.frozen
        arrays = {name: self._stand_in(name, held, mode) for name in self.own_names(held)}
        weights = self.adapter.lowered(arrays, mode.dtype)
        # Statistics keep their precision, frozen or not.
        statistics = {name: arrays[name] for name in state.frozen if name in self.buffers}
        return self.adapter.assemble(weights | statistics | state.buffers, key, mode)

    def run(self, function: Callable[[], T], key: jax.Array, training: bool) -> T:
        """Calls a function that assembles the model and returns arrays. LoRA's dropout draws from `key`."""
        if not self.lora and not self.narrowed:
            return function()
        result, merged = run_unmerged(function, key)
        if merged and training:
            self.warn(
                f"LoRA has to form these kernels and their gradients in full: {listing(merged, 5)}. The "
                f"model or the loss uses them in {listing(dict.fromkeys(merged.values()))}, which is neither "
                "a matrix product nor an ungrouped convolution. That takes more time and memory, and "
                "`lora.dropout` doesn't apply there. To avoid it, leave them out of `lora.targets`."
            )
        return result

    def own_names(self, arrays: Collection[str]) -> list[str]:
        """The names that the model itself has, which are all but LoRA's."""
        return [name for name in arrays if not (self.lora and is_lora(name))]

    def own_array(self, name: str, arrays: Arrays) -> jax.Array:
        """One array as the model's owner knows it: in its own dtype, with any factors merged in."""
        array = arrays[name]
        dtype = self.narrowed.get(name, array.dtype)
        if self.lora and name in self.lora.kernels:
            array = self.lora.merge(name, arrays)
        return array if array.dtype == dtype else array.astype(dtype)

    def nest(self, params: Arrays) -> PyTree:
        """`params` in the tree that Optax gets. The model's own tree has no place for LoRA's factors."""
        return nested_dicts(params) if self.lora else self.adapter.nest(params)

    def _stand_in(self, name: str, arrays: Arrays, mode: Mode) -> Any:
        array = arrays[name]
        dtype = self.narrowed.get(name, array.dtype)
        if self.lora and name in self.lora.kernels:
            return stand_in_p.bind(
                array,
                arrays[name + A],
                arrays[name + B],
                dtype=dtype,
                name=name,
                axes=self.lora.kernels[name],
                scale=self.lora.scale,
                dropout=self.lora.settings.dropout if mode.training else 0.0,
            )
        return stand_in_p.bind(array, dtype=dtype) if name in self.narrowed else array

    def training_only(self, names: Collection[str]) -> Self:
        """The model as an update of just these weights sees it. All of its layers run as before."""
        return replace(
            self,
            trained=tuple(name for name in self.trained if name in names),
            penalised=tuple(name for name in self.penalised if name in names),
            dropped={name: axes for name, axes in self.dropped.items() if name in names},
            constraints={name: limit for name, limit in self.constraints.items() if name in names},
        )

    def after_thawing(self, patterns: Collection[str]) -> Self:
        """The model while only these patterns of `unfreeze` have started to train."""
        waiting = [names for pattern, names in self.thawing.items() if pattern not in patterns]
        if not waiting:
            return self
        frozen = self.frozen.union(*waiting)
        fixed_norms = {path for path, norm in self.norms.items() if norm.is_fixed(frozen)}
        frozen = frozen.union(*(self.norms[path].statistics for path in fixed_norms))
        mode = replace(self.mode, fixed_norms=self.mode.fixed_norms | fixed_norms)
        return replace(self.training_only(set(self.trained) - frozen), frozen=frozen, mode=mode)


def split_model(
    model: Any,
    hand_state: Any,
    settings: TrainerSettings,
    loss_takes_state: bool,
    warn: Callable[[str], None],
) -> tuple[ModelDef, dict[str, Arrays]]:
    """Takes a model apart, and sorts its arrays by what training does to them.

    Returns:
        The model's definition, and the groups `params`, `frozen` and `buffers` of a `TrainState`.

    Raises:
        UsageError: A setting's pattern matches nothing, or the loss and the model disagree about a state.
    """
    adapter, params, buffers, anatomy = adapt(model)
    layout = None
    if hand_state is not None:
        if not loss_takes_state:
            raise UsageError(
                "the trainer has a state, but the loss function has no `state` parameter. "
                "Add that parameter.",
                "state",
            )
        layout = adapter.state_layout(hand_state)
        clashes = set(layout.names) & (params | buffers).keys()
        if clashes:
            raise UsageError(
                f"the state and the model both have arrays named {listing(clashes)}. "
                "Rename them in the state.",
                "state",
            )
        buffers = buffers | layout.name(hand_state)
    elif adapter.is_stateful and loss_takes_state:
        raise UsageError("the model has stateful layers. Pass their state too: state=trainer.state.", "state")

    check_integers(buffers, "model")
    frozen = _find_frozen(settings, anatomy, params, buffers)
    lora = _find_lora(settings, anatomy, params, buffers)
    can_thaw = frozen
    if lora:
        factors = lora.initial_factors(params, settings.seed)
        in_full = _matching_any(settings.train_only or (), [*params, *buffers], anatomy.aliases)
        # A kernel's factors wait for `unfreeze` in its place.
        frozen |= lora.factors_of(_matching_any(settings.freeze, params, anatomy.aliases))
        can_thaw = frozen & {*factors, *in_full}
        params = params | factors
        aliases = {**anatomy.aliases, **lora.factor_aliases(anatomy.aliases)}
        anatomy = replace(anatomy, matrices=anatomy.matrices.union(factors), aliases=aliases)
    thawing = _find_thawing(settings, anatomy, params, can_thaw, lora)
    frozen = frozen.difference(*thawing.values())
    norms = {path: Norm(_within(path, params), _within(path, buffers)) for path in anatomy.batch_norms}
    if settings.freeze_batchnorm and not norms:
        raise UsageError("the model has no BatchNorm layer. Remove the setting.", "freeze_batchnorm")
    fixed_norms = {path for path, norm in norms.items() if settings.freeze_batchnorm or norm.is_fixed(frozen)}
    frozen = frozen.union(*(norms[path].statistics for path in fixed_norms))
    trained = tuple(name for name in params if name not in frozen)
    narrowed = _find_narrowed(settings, anatomy, params, buffers, frozen)
    compute = settings.precision.compute
    dtype = None if compute == "float32" else jnp.dtype(compute)
    model_def = ModelDef(
        adapter=adapter,
        hand_state=layout,
        buffers=frozenset(buffers),
        trained=trained,
        frozen=frozenset(frozen),
        thawing=thawing,
        norms=norms,
        decaying=anatomy.matrices,
        penalised=_find_penalised(settings, anatomy, params, trained),
        kernels=anatomy.kernels,
        aliases=anatomy.aliases,
        dropped=_find_dropped(settings, anatomy, frozen),
        constraints={name: anatomy.constraints[name] for name in trained if name in anatomy.constraints},
        mode=Mode(True, dtype, frozenset(fixed_norms), _find_recomputed(settings, anatomy)),
        lora=lora,
        narrowed=narrowed,
        warn=warn,
    )
    groups = {
        "params": {name: params[name] for name in trained},
        "frozen": {name: array for name, array in (params | buffers).items() if name in frozen},
        "buffers": {name: array for name, array in buffers.items() if name not in frozen},
    }
    for name in narrowed:
        array = groups["frozen"][name]
        groups["frozen"][name] = (array if isinstance(array, jax.Array) else np.asarray(array)).astype(
            jnp.bfloat16
        )
    if lora:
        groups["buffers"] |= lora.description()
    return model_def, groups


def _find_frozen(
    settings: TrainerSettings, anatomy: Anatomy, params: Collection[str], buffers: Collection[str]
) -> set[str]:
    """The arrays that the model or the settings freeze at the start of a run."""
    names = sorted([*params, *buffers])
    frozen = set(anatomy.frozen) | select(settings.freeze, names, "freeze", aliases=anatomy.aliases)
    if settings.train_only is not None or settings.lora:
        chosen = select(settings.train_only or (), names, "train_only", aliases=anatomy.aliases)
        # Buffers go on changing beside a trained weight, and so does a state that the loss keeps itself.
        modules = {parent_of(name) for name in chosen}
        live = {name for name in buffers if parent_of(name) in modules or name.startswith(HAND_STATE)}
        for norm in modules.intersection(anatomy.batch_norms):
            live |= _within(norm, buffers)
        frozen |= set(names) - chosen - live
    return frozen


def _find_lora(
    settings: TrainerSettings, anatomy: Anatomy, params: Arrays, buffers: Collection[str]
) -> Lora | None:
    if settings.lora is None:
        return None
    reserved = [name for name in [*params, *buffers] if is_lora(name)]
    if reserved:
        raise UsageError(
            f"LoRA needs the names {listing(reserved)} for itself. Rename them in the model.", "lora"
        )
    in_full = _matching_any(settings.train_only or (), params, anatomy.aliases)
    frozen = _matching_any(settings.freeze, params, anatomy.aliases)
    thawing = _matching_any(settings.unfreeze, params, anatomy.aliases)
    return choose_targets(settings.lora, anatomy, params, excluded=in_full | (frozen - thawing))


def _find_narrowed(
    settings: TrainerSettings, anatomy: Anatomy, params: Arrays, buffers: Arrays, frozen: set[str]
) -> dict[str, np.dtype[Any]]:
    """The frozen weights that `precision.frozen` holds in 16 bits, with their own dtypes."""
    if settings.precision.frozen is None:
        return {}
    # Keras counts a frozen layer's weights as buffers. Its statistics are vectors.
    matrices = {
        name: array for name, array in buffers.items() if name in anatomy.frozen and np.ndim(array) > 1
    }
    dtypes = {name: jnp.result_type(array) for name, array in (params | matrices).items() if name in frozen}
    if not dtypes:
        raise UsageError(
            "no weight stays frozen for the whole run. Use `freeze`, `train_only` or `lora`, or remove the "
            "setting.",
            "precision.frozen",
        )
    return {name: dtype for name, dtype in dtypes.items() if dtype in (np.float32, np.float64)}


def _matching_any(patterns: Iterable[str], names: Collection[str], aliases: Aliases) -> set[str]:
    return {name for pattern in patterns for name in matching(pattern, names, aliases)}


def _find_thawing(
    settings: TrainerSettings, anatomy: Anatomy, params: Collection[str], frozen: set[str], lora: Lora | None
) -> dict[str, frozenset[str]]:
    """The frozen arrays of each pattern of `unfreeze`. An array belongs to the first that matches it."""
    thawing: dict[str, frozenset[str]] = {}
    for pattern in settings.unfreeze:
        if matching(pattern, anatomy.frozen.difference(params), anatomy.aliases):
            raise UsageError(
                f"{pattern!r} matches a layer that the model itself freezes, as with trainable=False in "
                "Keras, and such a layer can't be unfrozen. Leave it trainable, and list it in `freeze`.",
                "unfreeze",
            )
        weights = select([pattern], params, "unfreeze", aliases=anatomy.aliases)
        repair = "List them in `freeze` too."
        if lora:
            weights |= lora.factors_of(weights)
            repair += " With `lora`, only its targets and the weights in `train_only` can be unfrozen."
        if weights.isdisjoint(frozen):
            raise UsageError(f"no weight that {pattern!r} matches is frozen. {repair}", "unfreeze")
        arrays = matching(pattern, frozen, anatomy.aliases) | (weights & frozen)
        arrays = arrays.difference(*thawing.values())
        if weights.isdisjoint(arrays):
            raise UsageError(
                f"every frozen weight that {pattern!r} matches already belongs to an earlier pattern. "
                "List this pattern before the others.",
                "unfreeze",
            )
        thawing[pattern] = frozenset(arrays)
    return thawing


def _within(module: str, names: Collection[str]) -> set[str]:
    return {name for name in names if is_within(name, module)}


def _find_penalised(
    settings: TrainerSettings, anatomy: Anatomy, params: Collection[str], trained: tuple[str, ...]
) -> tuple[str, ...]:
    if settings.l2 is None or not settings.l2.strength:
        return ()
    chosen = set(anatomy.matrices)
    if settings.l2.exclude is not None:
        chosen = set(params) - select(settings.l2.exclude, params, "l2.exclude", aliases=anatomy.aliases)
    if chosen.isdisjoint(trained):
        raise UsageError(
            "the L2 penalty applies to no trained weight, because it skips biases, normalization scales and "
            "other vectors. To penalize those too, write {strength: ..., exclude: []}.",
            "l2",
        )
    return tuple(name for name in trained if name in chosen)


def _find_dropped(settings: TrainerSettings, anatomy: Anatomy, frozen: set[str]) -> dict[str, Kernel]:
    if settings.targeted_dropout is None:
        return {}
    kernels = choose_kernels(settings.targeted_dropout, anatomy.kernels, anatomy.aliases, "targeted_dropout")
    if frozen.issuperset(kernels):
        raise UsageError(
            "every matching kernel is frozen. Set `match` to kernels that are trained.", "targeted_dropout"
        )
    return {name: axes for name, axes in kernels.items() if name not in frozen}


def _find_recomputed(settings: TrainerSettings, anatomy: Anatomy) -> frozenset[str]:
    """The outermost of the submodules that `recompute` matches."""
    if settings.recompute and not anatomy.sections:
        raise UsageError(
            "the model has no submodules to apply gradient checkpointing to. "
            "Wrap its functions in jax.checkpoint instead.",
            "recompute",
        )
    chosen = select(settings.recompute, anatomy.sections, "recompute", "submodule", _shared_modules(anatomy))
    return frozenset(name for name in chosen if not any(is_within(name, outer) for outer in chosen))


def _shared_modules(anatomy: Anatomy) -> Aliases:
    """The further paths of submodules. A module that only has a tied array is a section in its own right."""
    shared = {}
    for alias, name in anatomy.aliases.items():
        while leaf_name(alias) == leaf_name(name) and parent_of(alias) not in ("", *anatomy.sections):
            alias = parent_of(alias)
            name = parent_of(name)
            shared[alias] = name
    return shared
