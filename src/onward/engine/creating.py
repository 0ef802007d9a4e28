"""Runs a model's builder so that each device only ever holds its own part of the arrays."""

import gc
import types
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from onward.engine.building import is_builder
from onward.engine.sharding import Placement
from onward.errors import UsageError
from onward.utils.trees import is_key

T = TypeVar("T")

# Builds, and returns what holds no arrays, the arrays in flat dicts, and where those go.
Make = Callable[[], tuple[T, Any, Placement]]


def create(
    given: Any, role: str, make: Make[T], placement: Placement, notes: list[str]
) -> tuple[T, Any, Placement]:
    if placement.splits_state and is_builder(given):
        try:
            return _compiled(make, placement, role)
        except UsageError:
            raise
        except Exception as error:  # A real mistake is raised again below, without the trace around it.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            notes.append(
                f"The {role} can't be built under jit, so it was built whole and then split. {cause}"
            )
    static, arrays, placement = make()
    _check_same(arrays, placement, role)
    return static, placement.own(arrays), placement


def _compiled(make: Make[T], placement: Placement, role: str) -> tuple[T, Any, Placement]:
    aside: list[Any] = []

    def drawn() -> Any:
        static, arrays, fitted = make()
        # Arrays that were loaded stay out of the program, where they would be constants.
        aside.extend([static, jax.tree.map(lambda leaf: None if _is_traced(leaf) else leaf, arrays), fitted])
        traced = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype) if _is_traced(leaf) else None, arrays)
        return fitted.pin(traced)

    lowered = jax.jit(placement.within(drawn)).lower()
    static, loaded, fitted = aside
    if _reaches_a_tracer([static, loaded]):
        raise ValueError("it keeps an array that it computes outside its weights and buffers.")
    _check_same(loaded, fitted, role)
    arrays = jax.tree.map(
        lambda one, other: other if one is None else one,
        lowered.compile()(),
        loaded,
        is_leaf=lambda x: x is None,
    )
    return static, fitted.own(arrays), fitted


def _is_traced(value: Any) -> bool:
    return issubclass(type(value), jax.core.Tracer)


def _reaches_a_tracer(pending: list[Any]) -> bool:
    """Such as one in a closure, or in a Linen module's attribute."""
    seen = {}
    while pending:
        if _is_traced(value := pending.pop()):
            return True
        if id(value) not in seen and not issubclass(type(value), type | types.ModuleType):
            seen[id(value)] = value
            is_function = type(value) is types.FunctionType  # Its globals lead everywhere.
            pending += [value.__closure__, value.__defaults__] if is_function else gc.get_referents(value)
    return False


def _check_same(arrays: Any, placement: Placement, role: str) -> None:
    if placement.group.size > 1:
        checksums = {
            f"the checksum of the {role}'s {path[-1].key}": zlib.crc32(np.asarray(leaf).tobytes())
            for path, leaf in jax.tree.leaves_with_path(arrays)
            if not is_key(leaf) and getattr(leaf, "is_fully_addressable", True)
        }
        placement.group.check_same(checksums, "Draw its weights from `rngs` or `key`, or from a fixed seed.")
