"""Pytrees as flat dicts, with `/`-joined paths as keys: how weights are held, saved and named."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onward.errors import UsageError

PyTree = Any  # Any nest of containers that JAX can flatten.
Arrays = dict[str, jax.Array]
KeyPath = tuple[Any, ...]


def path_name(path: KeyPath) -> str:
    """Returns a path of JAX's as a name such as `layers/0/kernel`. A bare array is named `value`."""
    # An NNX variable keeps its array in `.value`, which nobody counts as part of the name.
    parts = [entry for entry in path if entry != jax.tree_util.GetAttrKey("value")]
    return jax.tree_util.keystr(tuple(parts), simple=True, separator="/") or "value"


def named_leaves(tree: PyTree, prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of `tree` by `prefix` and path, in JAX's order.

    Raises:
        UsageError: If two leaves would have the same name.
    """
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = prefix + path_name(path)
        if name in leaves:
            raise UsageError(f"Two arrays are both named {name!r}. Rename the key that has a '/' in it.")
        leaves[name] = leaf
    return leaves


def named_nodes(tree: PyTree, path: KeyPath = ()) -> dict[str, Any]:
    """Returns the containers in `tree` by path, with the root as `""`."""
    if jax.tree_util.all_leaves([tree]):
        return {}
    name = path_name(path) if path else ""
    nodes = {name: tree}
    for step, child in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree):
        nodes |= named_nodes(child, (*path, *step))
    return nodes


@dataclass(frozen=True)
class TreeLayout:
    """What it takes to rebuild a tree from its named leaves."""

    structure: Any
    names: tuple[str, ...]

    @classmethod
    def of(cls, tree: PyTree, prefix: str = "") -> "TreeLayout":
        """Returns the layout of `tree`, with `prefix` before each name."""
        return cls(jax.tree.structure(tree), tuple(named_leaves(tree, prefix)))

    def name(self, tree: PyTree) -> dict[str, Any]:
        """Returns the leaves of a tree that has this layout, by name."""
        return dict(zip(self.names, jax.tree.leaves(tree), strict=True))

    def fill(self, leaves: Mapping[str, Any]) -> PyTree:
        """Builds the tree from its named leaves, with `None` for each leaf that isn't given."""
        return jax.tree.unflatten(self.structure, [leaves.get(name) for name in self.names])


class Kernel(NamedTuple):
    """How a weight is seen as a matrix of inputs by units.

    Attributes:
        inputs: The axes that a unit's inputs lie along.
        stack: How many leading axes count layers. The units lie along all remaining axes.
    """

    inputs: tuple[int, ...]
    stack: int = 0


def key_for(name: str, key: jax.Array) -> jax.Array:
    """Derives a random key from a path, so that adding a layer leaves the other layers' draws alone."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()))


def is_key(array: object) -> bool:
    """Returns whether `array` holds typed random keys, as from `jax.random.key`."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_raw(array: Any) -> Any:
    """Returns a random key as its plain data, which a file can hold, and any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def from_raw(array: Any, like: Any) -> Any:
    """Undoes `as_raw`: if `like` is a random key, returns `array` as a key of the same kind."""
    if is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array


def is_floating(leaf: ArrayLike) -> bool:
    """Returns whether `leaf` is real or complex floating-point, so that it can have a gradient."""
    return not is_key(leaf) and jnp.issubdtype(jnp.result_type(leaf), np.inexact)


def widened(array: ArrayLike) -> jax.Array:
    """Returns `array` in at least float32, because a sum in bfloat16 stops counting at 256."""
    return jnp.asarray(array, jnp.promote_types(jnp.result_type(array), jnp.float32))


def squared_norm(tree: PyTree) -> jax.Array:
    """Returns the sum of the squared magnitudes of all elements, in at least float32."""
    total: jax.Array = jnp.float32(0)
    for leaf in map(widened, jax.tree.leaves(tree)):
        total = total + (leaf * leaf.conj()).real.sum()
    return total


def count_rows(batch: PyTree) -> int:
    """Returns the number of examples in a batch: the most common first axis, and the longer in a tie."""
    lengths = [np.shape(leaf)[0] for leaf in jax.tree.leaves(batch) if np.ndim(leaf)]
    return max(lengths, key=lambda length: (lengths.count(length), length), default=1)
