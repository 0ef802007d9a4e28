"""What the engine needs from a model library."""

from typing import Any, NamedTuple, Protocol

import jax

from onward.trees import Arrays


class Adapter(Protocol):
    """Everything about a model except its arrays. Equal adapters can share a compiled program."""

    def assemble(self, arrays: Arrays, key: jax.Array, training: bool) -> Any:
        """A new native model that holds `arrays` and draws its random numbers from `key`."""

    def arrays_of(self, model: Any) -> Arrays:
        """An assembled model's arrays, after a call may have updated its buffers."""

    def nest(self, params: Arrays) -> Any:
        """`params` in the tree that the user's Optax masks and labels expect, under the same paths."""


class Adapted(NamedTuple):
    """A model taken apart. Gradients update `params`; the model itself may update `buffers`."""

    adapter: Adapter
    params: Arrays
    buffers: Arrays
