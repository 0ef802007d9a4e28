"""Pytrees as flat dicts, with `/`-joined paths as keys: how weights are held, saved and named."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onward.errors import UsageError

Arrays = dict[str, jax.Array]
KeyPath = tuple[Any, ...]


def path_name(path: KeyPath) -> str:
    # An NNX variable keeps its array in `.value`, which nobody counts as part of the name.
    parts = [entry for entry in path if entry != jax.tree_util.GetAttrKey("value")]
    return jax.tree_util.keystr(tuple(parts), simple=True, separator="/") or "value"


def named_leaves(tree: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of `tree` by path, in JAX's order."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = prefix + path_name(path)
        if name in leaves:
            raise UsageError(f"Two arrays are both named {name!r}. Rename the key that has a '/' in it.")
        leaves[name] = leaf
    return leaves


def named_nodes(tree: Any, path: KeyPath = ()) -> dict[str, Any]:
    """The containers in `tree` by path, with the root as `""`."""
    if jax.tree_util.all_leaves([tree]):
        return {}
    nodes = {path_name(path) if path else "": tree}
    for step, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        nodes |= named_nodes(child, (*path, *step))
    return nodes


@dataclass(frozen=True)
class TreeLayout:
    """What it takes to rebuild a tree from its named leaves."""

    structure: Any
    names: tuple[str, ...]

    @classmethod
    def of(cls, tree: Any, prefix: str = "") -> "TreeLayout":
        return cls(jax.tree.structure(tree), tuple(named_leaves(tree, prefix)))

    def name(self, tree: Any) -> dict[str, Any]:
        return dict(zip(self.names, jax.tree.leaves(tree), strict=True))

    def fill(self, leaves: Mapping[str, Any]) -> Any:
        """The tree, with `None` for each leaf that isn't given."""
        return jax.tree.unflatten(self.structure, [leaves.get(name) for name in self.names])


class Kernel(NamedTuple):
    """How a weight is a matrix of inputs by units. The units lie along the axes that aren't named here."""

    inputs: tuple[int, ...]
    stack: int = 0  # So many leading axes count layers.


def is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_raw(array: Any) -> Any:
    """A random key as its plain data, which a file can hold. Any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def from_raw(array: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like)) if is_key(like) else array


def is_floating(leaf: Any) -> bool:
    """Whether a gradient can be taken with respect to `leaf`."""
    return not is_key(leaf) and jnp.issubdtype(jnp.result_type(leaf), np.inexact)


def widened(array: Any) -> jax.Array:
    """In at least float32: a sum in bfloat16 stops counting at 256."""
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))


def squared_norm(tree: Any) -> jax.Array:
    squares = ((leaf * leaf.conj()).real.sum() for leaf in map(widened, jax.tree.leaves(tree)))
    return sum(squares, jnp.float32(0))


def count_rows(batch: Any) -> int:
    """The number of examples in a batch: the first axis of most of its arrays."""
    lengths = [np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf)]
    return max(lengths, key=lambda length: (lengths.count(length), length), default=1)
