"""What the engine needs from a model library."""

import contextlib
import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onward.utils.trees import Arrays, Kernel, TreeLayout

HAND_STATE = "state/"  # Starts the names of the buffers that a loss passes by hand.


@dataclass(frozen=True)
class Mode:
    """How a model is to run. Modules are named by path."""

    training: bool = False
    dtype: Any = None  # What its layers compute in, if not what they were built for.
    fixed_norms: frozenset[str] = frozenset()  # BatchNorms that keep to their running statistics.
    recomputed: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Anatomy:
    """What a model's parts are, for the settings that name them."""

    matrices: frozenset[str]  # The parameters that are neither biases nor norm scales.
    kernels: Mapping[str, Kernel]  # Those of dense and conv layers.
    sections: tuple[str, ...] = ()  # The submodules that can be called.
    batch_norms: tuple[str, ...] = ()
    frozen: frozenset[str] = frozenset()  # By the library's own means.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Other paths that lead to a tied array.
    constraints: Mapping[str, Callable[[jax.Array], Any]] = field(default_factory=dict)


class Adapter(ABC):
    """Everything about a model except its arrays. Equal adapters can share a compiled program."""

    @abstractmethod
    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        """A new native model that holds `arrays` and draws its random numbers from `key`."""

    @abstractmethod
    def arrays_of(self, model: Any) -> Arrays:
        """An assembled model's arrays, after a call may have updated its buffers."""

    @abstractmethod
    def own_losses(self, model: Any) -> list[Any]:
        """An assembled model's regularisation losses, after a call."""

    def nest(self, params: Arrays) -> Any:
        """`params` in the tree that the user's Optax masks and labels expect, under the same paths."""
        tree: dict[str, Any] = {}
        for name, array in params.items():
            *modules, last = name.split("/")
            functools.reduce(lambda node, part: node.setdefault(part, {}), modules, tree)[last] = array
        return tree

    def running(self, model: Any, mode: Mode) -> contextlib.AbstractContextManager[None]:
        """Surrounds the user's function, for a library whose submodules exist only while it is called."""
        return contextlib.nullcontext()

    def lowered(self, params: Arrays, dtype: Any) -> Arrays:
        """`params` as the model needs them to compute in `dtype`."""
        return {name: cast_real(array, dtype) for name, array in params.items()}

    @property
    def is_stateful(self) -> bool:
        """Whether the model can't run without buffers that are passed by hand."""
        return False

    def state_layout(self, state: Any) -> TreeLayout:
        """Names the buffers that the loss passes by hand."""
        return TreeLayout.of(state, HAND_STATE)


class Adapted(NamedTuple):
    """A model taken apart. Gradients update `params`; the model itself may update `buffers`."""

    adapter: Adapter
    params: Arrays
    buffers: Arrays
    anatomy: Anatomy


def cast_real(array: Any, dtype: Any) -> Any:
    return array.astype(dtype) if dtype and jnp.issubdtype(array.dtype, np.floating) else array


def key_for(name: str, key: jax.Array) -> jax.Array:
    """Derived from the path, so that adding a layer leaves the others' draws alone."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def declared_penalties(modules: Iterable[Any]) -> list[Any]:
    """For the libraries that have no convention of their own."""
    return [module.onward_penalty() for module in modules if hasattr(type(module), "onward_penalty")]


def wrap_calls(module: Any, wrapper: Callable[..., Any]) -> None:
    """Turns `module(*args)` into `wrapper(its own __call__, module, *args)`, for this instance alone."""
    object.__setattr__(module, "__class__", _subclass(module.__class__, wrapper))


@functools.cache
def _subclass(kind: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(kind.__call__)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(kind.__call__, *args, **kwargs)

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
