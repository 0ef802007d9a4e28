"""What the engine needs from a model library, and the helpers that the adapters share."""

import contextlib
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from onward.utils.patterns import leaf_name
from onward.utils.trees import Arrays, Kernel, PyTree, TreeLayout

Model = Any  # A model as its own library has it. The libraries share no base class.
HAND_STATE = "state/"  # The prefix of the names of the buffers that a loss passes by hand.
_EMBEDDING_NAME = re.compile("emb|token|^w[pt]e$")


@dataclass(frozen=True)
class Mode:
    """How a model is to run.

    Attributes:
        training: Whether dropout is on and BatchNorms update their statistics.
        dtype: What the layers compute in, or None for what they were built for.
        fixed_norms: The paths of the BatchNorms that keep to their running statistics.
        recomputed: The paths of the modules whose activations are recomputed in the backward pass.
    """

    training: bool = False
    dtype: DTypeLike | None = None
    fixed_norms: frozenset[str] = frozenset()
    recomputed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Anatomy:
    """What a model's parts are, for the settings that name them.

    Attributes:
        matrices: The parameters that are neither biases nor norm scales.
        kernels: The axes of the matrices of dense and conv layers.
        sections: The submodules that can be called.
        batch_norms: The BatchNorm layers.
        frozen: The weights that are frozen by the library's own means.
        aliases: For each further path that leads to a tied array, that array's name.
        constraints: The functions that are applied to weights after an update, as in Keras.
    """

    matrices: frozenset[str]
    kernels: Mapping[str, Kernel]
    sections: tuple[str, ...] = ()
    batch_norms: tuple[str, ...] = ()
    frozen: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    constraints: Mapping[str, Callable[[jax.Array], jax.Array]] = field(default_factory=dict)


class Uninitialized(ABC):
    """A model whose weights the trainer has yet to draw."""

    @abstractmethod
    def __call__(self, key: jax.Array) -> Model:
        """Returns the model with its weights."""


class Adapter(ABC):
    """Everything about a model except its arrays. Equal adapters can share a compiled program."""

    @abstractmethod
    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Model:
        """Returns a new native model that holds `arrays` and draws its random numbers from `key`."""

    @abstractmethod
    def arrays_of(self, model: Model) -> Arrays:
        """Returns an assembled model's arrays, after a call may have updated its buffers."""

    @abstractmethod
    def own_losses(self, model: Model) -> list[jax.Array]:
        """Returns an assembled model's regularisation losses, after a call."""

    def native(self, arrays: Arrays, key: jax.Array) -> Model:
        """Returns the model for its owner to keep, in evaluation mode."""
        return self.assemble(arrays, key, Mode())

    def nest(self, params: Arrays) -> PyTree:
        """Returns `params` in the tree that the user's Optax masks and labels expect, with the same paths."""
        return nested_dicts(params)

    def running(self, model: Model, mode: Mode) -> contextlib.AbstractContextManager[None]:
        """Surrounds the user's function, for a library whose submodules exist only while it is called."""
        return contextlib.nullcontext()

    def lowered(self, params: Arrays, dtype: DTypeLike | None) -> Arrays:
        """Returns `params` as the model needs them to compute in `dtype`."""
        return {name: cast_real(array, dtype) for name, array in params.items()}

    @property
    def is_stateful(self) -> bool:
        """Whether the model can't run without buffers that are passed by hand."""
        return False

    def state_layout(self, state: PyTree) -> TreeLayout:
        """Names the buffers that the loss passes by hand."""
        return TreeLayout.of(state, HAND_STATE)


class Adapted(NamedTuple):
    """A model taken apart. Gradients update `params`; the model itself may update `buffers`."""

    adapter: Adapter
    params: Arrays
    buffers: Arrays
    anatomy: Anatomy


def nested_dicts(params: Arrays) -> PyTree:
    """Returns `params` as dicts within dicts, with a level for each part of their names."""
    tree: dict[str, PyTree] = {}
    for name, array in params.items():
        *modules, leaf = name.split("/")
        node = tree
        for module in modules:
            node = node.setdefault(module, {})
        node[leaf] = array
    return tree


def cast_real(array: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    """Casts a real floating-point array to `dtype`, if there is one. Any other array stays as it is."""
    if dtype and jnp.issubdtype(array.dtype, np.floating):
        return array.astype(dtype)
    return array


def declared_penalties(modules: Iterable[Model]) -> list[jax.Array]:
    """Calls each module's `onward_penalty`, which serves libraries that have no regularisers of their own."""
    return [module.onward_penalty() for module in modules if hasattr(type(module), "onward_penalty")]


def infers_dtype(module: Model) -> bool:
    """Returns whether `module` is a Flax layer that wasn't told which dtype to compute in."""
    return hasattr(module, "param_dtype") and getattr(module, "dtype", False) is None


def wrap_calls(module: Model, wrapper: Callable[..., Any]) -> None:
    """Turns `module(*args)` into `wrapper(its own __call__, module, *args)`, for this instance alone."""
    object.__setattr__(module, "__class__", _wrapping_subclass(module.__class__, wrapper))


@functools.cache
def _wrapping_subclass(base: type, wrapper: Callable[..., Any]) -> type:
    @functools.wraps(base.__call__)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(base.__call__, *args, **kwargs)

    metaclass: type[type] = type(base)
    return metaclass(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def find_matrices(params: Arrays, others: Iterable[str] = ()) -> frozenset[str]:
    """Returns the parameters that have several axes, and aren't named `bias`, `scale` or one of `others`."""
    # The rank alone won't do: attention layers and stacked layers have biases and scales with several axes.
    vectors = ("bias", "scale", *others)
    return frozenset(name for name in params if np.ndim(params[name]) > 1 and leaf_name(name) not in vectors)


def find_kernels(matrices: Iterable[str], params: Arrays) -> dict[str, Kernel]:
    """Returns the axes of each of the `matrices` that isn't named like an embedding."""
    kernels = {}
    for name in sorted(matrices):
        if not _EMBEDDING_NAME.search(leaf_name(name)):
            bias = params.get(name.removesuffix(leaf_name(name)) + "bias", ())
            kernels[name] = _kernel_axes(np.shape(params[name]), np.shape(bias))
    return kernels


def _kernel_axes(shape: tuple[int, ...], bias_shape: tuple[int, ...]) -> Kernel:
    """Tells a kernel's axes apart by its bias, which has one value for each unit in each layer of a stack."""
    if len(bias_shape) < len(shape):
        for stack in range(len(bias_shape)):
            first_unit_axis = len(shape) - len(bias_shape) + stack
            if bias_shape == shape[:stack] + shape[first_unit_axis:]:
                return Kernel(tuple(range(stack, first_unit_axis)), stack)
    return Kernel(tuple(range(len(shape) - 1)))
