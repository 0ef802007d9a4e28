"""Builds a model from the function that the user gave, so that each device holds only its own part."""

import gc
import types
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from onward.adapters import library_of, pytree
from onward.adapters.base import Uninitialized
from onward.engine.sharding import Placement
from onward.engine.state import Purpose, derive_key
from onward.errors import UsageError
from onward.utils.seeding import borrowed_globals, globals_position
from onward.utils.signatures import requested
from onward.utils.trees import PyTree, is_key

T = TypeVar("T")

# It builds, and returns what holds no arrays, the arrays in flat dicts, and where those go.
Make = Callable[[], tuple[T, PyTree, Placement]]

_ROLES = ("model", "state", "context")
_BYTES_WORTH_COLLECTING = 2**20


def is_builder(given: object) -> bool:
    # A callable model is told from a function by belonging to a library, or by being a tree of arrays.
    return callable(given) and library_of(given) is pytree and jax.tree_util.all_leaves([given])


def build(given: Any, seed: int, role: str) -> Any:
    """`given` itself, or what it returns if it is a function or a class. It gets the keys that it names."""
    if not is_builder(given):
        return given
    key = derive_key(np.uint32(seed), Purpose.BUILD, _ROLES.index(role))
    wanted = requested(given, role, (), ("key", "rngs"))
    arguments: dict[str, Any] = {}
    if "key" in wanted:
        arguments["key"] = key
    if "rngs" in wanted:
        from flax import nnx  # Importing it takes time, which a model of another library need not spend.

        arguments["rngs"] = nnx.Rngs(jax.random.fold_in(key, 2**31))
    position = globals_position()
    built = given(**arguments)
    library = library_of(built).__name__.rpartition(".")[2]
    # These take no key, and draw from global generators, which other builders are left in charge of.
    if library == "keras" or (library == "pytorch" and globals_position() != position):
        del built  # It may be large.
        with borrowed_globals(seed, role, 0):
            return given(**arguments)
    return built(key) if isinstance(built, Uninitialized) else built


def split_state(model: Any) -> tuple[Any, Any]:
    """The model and the buffers that the loss passes by hand, which Equinox makes in one call."""
    split = getattr(library_of(model), "split_state", None)
    return split(model) if split else (model, None)


def initialize(
    given: object, role: str, make: Make[T], placement: Placement, warn: Callable[[str], None]
) -> tuple[T, PyTree, Placement]:
    """Calls `make`, and returns its result with the arrays on their devices.

    If the state is split among devices and `given` is a function, `make` runs under `jit`. The whole model
    then never has to fit on one device.
    """
    failure = None
    if placement.splits_state and is_builder(given):
        try:
            return _make_under_jit(make, placement, role)
        except UsageError:
            raise
        except Exception as error:  # A real mistake is raised again below, without the trace around it.
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
    with jax.default_device(placement.mesh.local_devices[0]):  # The user may have left device 0 to others.
        static, arrays, placement = make()
    _check_same_in_all_processes(arrays, placement, role)
    if failure:
        warn(
            f"The {role} can't be built under jit, so it was built in full on one device and then sharded. "
            f"The cause was {failure}"
        )
    on_device = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array))
    if is_builder(given) and on_device > _BYTES_WORTH_COLLECTING:
        gc.collect()  # The model that was built may refer to itself, and would keep its arrays alive.
    return static, placement.take_over(arrays), placement


def _make_under_jit(make: Make[T], placement: Placement, role: str) -> tuple[T, PyTree, Placement]:
    untraced: list[Any] = []

    def drawn() -> PyTree:
        static, arrays, fitted = make()
        # Arrays that were loaded stay out of the program, where they would be constants.
        loaded = jax.tree.map(lambda leaf: None if _is_traced(leaf) else leaf, arrays)
        untraced.extend([static, loaded, fitted])
        traced = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if _is_traced(leaf) else None, arrays)
        return fitted.pin(traced)

    lowered = jax.jit(placement.within(drawn)).lower()
    static, loaded, fitted = untraced
    if _reaches_a_tracer([static, loaded]):
        raise ValueError("it computes an array and stores it outside its weights and buffers.")
    _check_same_in_all_processes(loaded, fitted, role)
    computed = lowered.compile()()
    arrays = jax.tree.map(lambda a, b: b if a is None else a, computed, loaded, is_leaf=lambda x: x is None)
    del computed
    return static, fitted.take_over(arrays), fitted


def _is_traced(value: object) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _reaches_a_tracer(pending: list[Any]) -> bool:
    """Whether a tracer has leaked into these objects, as into a closure or a Linen module's attribute."""
    seen = {}
    while pending:
        value = pending.pop()
        if _is_traced(value):
            return True
        if id(value) in seen or issubclass(type(value), type | types.ModuleType):
            continue
        seen[id(value)] = value
        if type(value) is types.FunctionType:  # Its globals lead everywhere.
            pending += [value.__closure__, value.__defaults__]
        else:
            pending += gc.get_referents(value)
    return False


def _check_same_in_all_processes(arrays: PyTree, placement: Placement, role: str) -> None:
    if placement.group.size > 1:
        checksums = {
            f"the checksum of the {role}'s {path[-1].key}": zlib.crc32(np.asarray(leaf).tobytes())
            for path, leaf in jax.tree.leaves_with_path(arrays)
            if not is_key(leaf) and getattr(leaf, "is_fully_addressable", True)
        }
        placement.group.check_same(
            checksums, "Initialize the weights from the `rngs` or `key` argument, or from a fixed seed."
        )
