"""The loss contract: what the user's functions may ask for, and what a loss may return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from onward.adapters import adapt
from onward.adapters.base import Adapter
from onward.engine.state import HAND_STATE, State
from onward.errors import UsageError, brief
from onward.metrics import Tally, as_mean
from onward.signatures import function_name, requested
from onward.trees import Arrays, Layout, count_rows, named_leaves

_OFFERED = ("key", "step", "training", "ema", "context", "state")
_REPAIRS = {"ema": "ema=0.999", "context": "context=...", "state": "state=..."}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Arrays or a second model, taken apart so that they pass through `jit` as arguments."""

    arrays: Arrays
    adapter: Adapter = field(metadata={"static": True})

    @classmethod
    def of(cls, value: Any) -> "Context":
        # As arrays, Python's numbers can change from step to step without compiling again.
        value = jax.tree.map(
            lambda leaf: np.asarray(leaf) if isinstance(leaf, int | float | np.generic) else leaf,
            value,
            is_leaf=lambda node: isinstance(node, nnx.Module),
        )
        adapter, params, buffers = adapt(value)
        return cls(params | buffers, adapter)


class UserFunction:
    """A loss or a predict function, and the extra arguments that its signature names."""

    def __init__(self, function: Callable[..., Any], role: str) -> None:
        self.wants = requested(function, role, ("model", "batch"), _OFFERED)
        self.function = function
        self.role = role

    def arguments(self, available: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        for name, required in self.wants.items():
            if required and name not in available:
                asks = f"{function_name(self.function)} asks for {name!r}, but the trainer has none."
                raise UsageError(f"{asks} Give it one with {_REPAIRS[name]}", self.role)
        return {name: available[name]() for name in self.wants if name in available}


@dataclass(frozen=True)
class Caller:
    """Calls the user's functions on a native model, inside a trace."""

    adapter: Adapter
    hand_state: Layout | None

    def call(
        self,
        user: UserFunction,
        state: State,
        batch: Any,
        context: Context | None,
        key: jax.Array,
        training: bool,
    ) -> tuple[Any, Any]:
        """Returns the function's result, and the model as the call left it."""
        assemble, buffers, hand_state = self.adapter.assemble, state["buffers"], self.hand_state
        model_key, user_key, ema_key, context_key = jax.random.split(key, 4)
        available: dict[str, Callable[[], Any]] = {
            "key": lambda: user_key,
            "step": lambda: state["counters"]["step"],
            "training": lambda: training,
        }
        if state["ema"]:
            available["ema"] = lambda: assemble(state["ema"] | buffers, ema_key, False)
        if context is not None:
            available["context"] = lambda: context.adapter.assemble(context.arrays, context_key, False)
        if hand_state is not None:
            available["state"] = lambda: hand_state.fill(buffers)
        model = assemble(state["params"] | buffers, model_key, training)
        return user.function(model, batch, **user.arguments(available)), model

    def measure(
        self,
        loss: UserFunction,
        state: State,
        batch: Any,
        context: Context | None,
        key: jax.Array,
        training: bool,
    ) -> tuple[dict[str, Tally], Arrays]:
        """Returns a tally for the loss and for each metric, and the buffers after the call."""
        result, model = self.call(loss, state, batch, context, key, training)
        values, hand_state = self._unpack(result)
        tallies = {}
        for name, value in values.items():
            try:
                tallies[name] = as_mean(value).tally(count_rows(batch))
            except UsageError as error:
                raise UsageError(f"as its {name!r}, {error.problem}", "loss") from None
        after = self.adapter.arrays_of(model) | hand_state
        return tallies, {name: _like(old, after[name], name) for name, old in state["buffers"].items()}

    def _unpack(self, result: Any) -> tuple[dict[str, Any], Arrays]:
        parts = result if isinstance(result, tuple) else (result, {})
        if self.hand_state is None:
            fits, forms = len(parts) == 2, "a value, or (value, {name: metric})"
        else:
            fits, forms = len(parts) == 3, "(value, {name: metric}, state), since it takes a state"
        if not fits or not isinstance(parts[1], Mapping):
            got = ", ".join("array" if isinstance(p, jax.Array) else type(p).__name__ for p in parts)
            got = f"({got})" if isinstance(result, tuple) else "a single value"
            raise UsageError(f"it must return {forms}, but it returned {got}.", "loss")
        for name in parts[1]:
            if not isinstance(name, str) or name in ("loss", ""):
                problem = f"it returned a metric named {brief(name)}. Use text other than 'loss'"
                raise UsageError(f"{problem}: the value itself is logged under that name.", "loss")
        hand_state = named_leaves(parts[2], HAND_STATE) if self.hand_state else {}
        if self.hand_state and tuple(hand_state) != self.hand_state.names:
            problem = f"it was given {list(self.hand_state.names)} but returned {list(hand_state)}."
            raise UsageError(f"{problem} Return a state with the same structure.", "loss")
        return {"loss": parts[0], **parts[1]}, hand_state


def _like(old: jax.Array, new: Any, name: str) -> jax.Array:
    if jnp.shape(new) != old.shape:
        problem = f"it changed the shape of the buffer {name!r} from {old.shape} to {jnp.shape(new)}."
        raise UsageError(f"{problem} Create the buffer in the shape that it will keep.", "loss")
    return jnp.asarray(new, old.dtype)
