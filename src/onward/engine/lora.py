"""Which kernels LoRA adapts, the factors that it adds to the state, and what they come to."""

import functools
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onward.adapters.base import Anatomy
from onward.engine.settings import ALL_LINEAR, LoraSettings
from onward.engine.state import TrainState
from onward.errors import UsageError, listing
from onward.optim.lora import A, B, describe, in_layout_of, is_lora, unit_axes
from onward.utils.patterns import Aliases, leaf_name, matching, no_match, parent_of
from onward.utils.trees import Arrays, Kernel

_OUTPUT_LAYERS = ("lm_head", "embed_out", "head", "classifier", "score")


class TrainedAdapter(NamedTuple):
    """What a LoRA run has learnt, as NumPy arrays.

    Attributes:
        factors: For each adapted kernel's name, A of shape (rank, inputs) and B of shape (units, rank). A
            convolution's inputs are flattened.
        weights: The weights that were trained in full, and the buffers that changed along with them.
        rank: The rank of the factors.
        alpha: The kernels are changed by `alpha / rank * B @ A`.
        dropout: The dropout rate on the inputs of A.
    """

    factors: dict[str, tuple[np.ndarray, np.ndarray]]
    weights: dict[str, np.ndarray]
    rank: int
    alpha: float
    dropout: float


@dataclass(frozen=True)
class Lora:
    """The kernels that are adapted, and how."""

    settings: LoraSettings
    kernels: Mapping[str, Kernel]

    @property
    def alpha(self) -> float:
        return self.settings.alpha or float(self.settings.rank)

    @property
    def scale(self) -> float:
        return self.alpha / self.settings.rank

    def description(self) -> dict[str, Any]:
        """The buffers that let a checkpoint be merged without the model."""
        return describe(self.kernels, self.scale)

    def initial_factors(self, params: Arrays, seed: int) -> dict[str, Any]:
        """As in PEFT, A is uniform within 1 / sqrt(inputs), and B is zero."""
        rank = self.settings.rank
        factors = {}
        for name, axes in self.kernels.items():
            shape = np.shape(params[name])
            inputs = math.prod(shape[axis] for axis in axes.inputs)
            units = math.prod(shape[axis] for axis in unit_axes(axes, len(shape)))
            layers = shape[: axes.stack]
            dtype = jnp.promote_types(jnp.result_type(params[name]), jnp.float32)
            # JAX's generator would compile a program for each shape.
            rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
            bound = 1 / math.sqrt(inputs)
            factors[name + A] = rng.uniform(-bound, bound, (*layers, rank, inputs)).astype(dtype)
            factors[name + B] = np.zeros((*layers, units, rank), dtype)
        return factors

    def factors_of(self, names: Collection[str]) -> set[str]:
        """The names of the factors of those among `names` that are adapted."""
        return {name + suffix for name in self.kernels if name in names for suffix in (A, B)}

    def factor_aliases(self, aliases: Aliases) -> dict[str, str]:
        """A shared kernel's factors are found under each of its paths."""
        shared = {alias: name for alias, name in aliases.items() if name in self.kernels}
        return {alias + suffix: name + suffix for alias, name in shared.items() for suffix in (A, B)}

    def merge(self, name: str, arrays: Arrays) -> jax.Array:
        """One kernel with its factors added in, in their precision."""
        return _merge(arrays[name], arrays[name + A], arrays[name + B], self.scale, self.kernels[name])  # type: ignore[no-any-return]

    def cleared(self, names: Collection[str], arrays: Arrays) -> dict[str, Any]:
        """A zero B for each of these kernels, so that it computes with exactly the values that it has."""
        factors = [name + B for name in self.kernels if name in names]
        return {name: np.zeros(arrays[name].shape, arrays[name].dtype) for name in factors}

    def check_scale(self, saved: float, repair: str) -> None:
        """Raises a `UsageError` if a checkpoint's factors were trained for another scale."""
        if saved != float(np.float32(self.scale)):
            raise UsageError(
                f"the checkpoint was trained with an alpha of {saved * self.settings.rank:g}, but this "
                f"trainer's is {self.alpha:g}. {repair}",
                "lora.alpha",
            )

    def trained_adapter(self, state: TrainState) -> TrainedAdapter:
        """Reads what was trained from a state, such as `state_to_evaluate(core, ema)`."""
        arrays = {name: np.asarray(array) for name, array in state.replace(frozen={}).weights().items()}
        factors = {name: (arrays[name + A], arrays[name + B]) for name in self.kernels}
        weights = {name: array for name, array in arrays.items() if not is_lora(name)}
        return TrainedAdapter(factors, weights, self.settings.rank, self.alpha, self.settings.dropout)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _merge(kernel: jax.Array, a: jax.Array, b: jax.Array, scale: float, axes: Kernel) -> jax.Array:
    product = jnp.matmul(scale * b, a, precision="highest")
    return kernel + in_layout_of(product, kernel.shape, axes)


def choose_targets(
    settings: LoraSettings, anatomy: Anatomy, params: Arrays, excluded: Collection[str]
) -> Lora:
    """Finds the kernels that `lora.targets` names, except for those that other settings have claimed.

    Raises:
        UsageError: A pattern matches no kernel, or no kernel is left.
    """
    kernels = {name: axes for name, axes in anatomy.kernels.items() if not jnp.iscomplexobj(params[name])}
    attention = _attention_kernels(kernels, params)
    kernels |= attention
    dense = {name for name, axes in kernels.items() if len(axes.inputs) == 1 or name in attention}
    chosen: set[str] = set()
    for pattern in settings.targets:
        if pattern == ALL_LINEAR:
            found = _hidden_layers(dense, kernels)
        else:
            found = _find_target(pattern, kernels, anatomy.aliases)
        if found.issubset(excluded):
            raise UsageError(
                f"every kernel that {pattern!r} matches is in `train_only`, which trains it in full, or in "
                "`freeze`, which leaves it as it is. Narrow those settings, or change the targets.",
                "lora.targets",
            )
        chosen |= found.difference(excluded)
    return Lora(settings, {name: kernels[name] for name in params if name in chosen})


def _attention_kernels(kernels: Collection[str], params: Arrays) -> dict[str, Kernel]:
    """The axes of the dense layers within an attention layer of Flax or Keras.

    They have an axis for the heads, so by their shapes alone they would be taken for convolutions.
    """
    found: dict[str, Kernel] = {}
    for name in kernels:
        if leaf_name(parent_of(name)) not in ("out", "attention_output"):
            continue
        attention = parent_of(name).removesuffix(leaf_name(parent_of(name)))
        projections = [f"{attention}{layer}/kernel" for layer in ("query", "key", "value")]
        stack = np.ndim(params[name]) - 3
        if stack < 0 or not all(projection in kernels for projection in projections):
            continue
        # The query's kernel is (inputs, heads, width), and the output's is (heads, width, units).
        if np.shape(params[projections[0]])[stack + 1 :] == np.shape(params[name])[stack:-1]:
            found |= dict.fromkeys(projections, Kernel((stack,), stack))
            found[name] = Kernel((stack, stack + 1), stack)
    return found


def _hidden_layers(dense: set[str], kernels: Collection[str]) -> set[str]:
    hidden = {name for name in dense if leaf_name(parent_of(name)) not in _OUTPUT_LAYERS}
    if not hidden:
        repair = f"Name the kernels to adapt, from {listing(kernels, 20)}." if kernels else "Remove `lora`."
        raise UsageError(f"the model has no dense layer before its output layer. {repair}", "lora.targets")
    return hidden


def _find_target(pattern: str, kernels: Collection[str], aliases: Aliases) -> set[str]:
    found: set[str] = set()
    # As in PEFT, a target may be just the end of a layer's path, and may be written with dots.
    for path in (pattern, pattern.replace(".", "/")):
        found |= matching(path, kernels, aliases) | matching(f"*/{path}", kernels, aliases)
    if found:
        return found
    layers = dict.fromkeys(leaf_name(parent_of(name)) or name for name in kernels)
    # Numbered layers are told apart only by their whole paths.
    is_short = "/" not in pattern and not any(layer.isdigit() for layer in layers)
    raise no_match(pattern, layers if is_short else kernels, "lora.targets", "dense or convolution layer")
