"""One file per model library. Each takes a model apart into named arrays, and puts it together again."""

import importlib
import sys
from types import ModuleType
from typing import Any

import jax

from onward.adapters import pytree
from onward.adapters.base import Adapted
from onward.errors import UsageError
from onward.utils.signatures import named_parameters
from onward.utils.trees import named_leaves

_LIBRARIES = {"keras": "keras", "flax.linen": "linen", "flax.nnx": "nnx", "equinox": "equinox"}


def library_of(model: Any) -> ModuleType:
    """The file of this package that handles `model`. No library is imported just to ask."""
    for library, name in _LIBRARIES.items():
        if library in sys.modules and (module := importlib.import_module(f"{__name__}.{name}")).recognises(
            model
        ):
            return module
    return pytree


def is_module(node: Any) -> bool:
    return not isinstance(node, dict | list | tuple) and library_of(node) is not pytree


def adapt(model: Any, role: str = "model") -> Adapted:
    library = library_of(model)
    if library is pytree and not jax.tree_util.all_leaves([model]):
        for name, leaf in named_leaves(model).items():  # It would be taken for a constant.
            if library_of(leaf) is not pytree:
                problem = f"{name!r} is a Keras or Linen model, which can't be part of a dict or list."
                raise UsageError(f"{problem} Pass it alone, or inside one model of its library.", role)
    return library.adapt(model)  # type: ignore[no-any-return]


def gives_probabilities(model: Any) -> bool:
    """Where the library can tell."""
    ask = getattr(library_of(model), "gives_probabilities", None)
    return bool(ask and ask(model))


def forward(
    model: Any, inputs: Any, mask: Any, key: jax.Array, training: bool, state: Any
) -> tuple[Any, Any]:
    """Calls a model on a batch of inputs in its library's usual way. Returns the outputs and the state."""
    if not callable(model):
        raise UsageError("the model isn't callable. Give a function of (model, batch).", "loss.forward")
    padding = (
        {"mask": mask}
        if mask is not None and "mask" in named_parameters(getattr(model, "call", model))
        else {}
    )
    return library_of(model).forward(model, inputs, padding, key, training, state)  # type: ignore[no-any-return]
