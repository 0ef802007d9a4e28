"""One module per model library. Each takes a model apart into named arrays, and puts it together again.

Every such module has `adapt`, and all but `pytree`, which is the fallback, have `recognises`. Where a library
needs them, it also has `forward`, `gives_probabilities`, `split_state` and `call_transformer`.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import jax

from onward.adapters import pytree
from onward.adapters.base import Adapted, Model
from onward.errors import UsageError
from onward.utils.signatures import accepted_by
from onward.utils.trees import Arrays, PyTree, named_leaves

_LIBRARIES = {
    "keras": "keras",
    "flax.linen": "linen",
    "flax.nnx": "nnx",
    "equinox": "equinox",
    "torch": "pytorch",
}


def library_of(model: Model) -> ModuleType:
    """Returns the module of this package that handles `model`. No library is imported just to ask."""
    for library, name in _LIBRARIES.items():
        if library in sys.modules:
            module = importlib.import_module(f"{__name__}.{name}")
            if module.recognises(model):
                return module
    return pytree


def is_module(node: object) -> bool:
    """Returns whether `node` is itself a module of a model library, and not a container of modules."""
    return not isinstance(node, dict | list | tuple) and library_of(node) is not pytree


def adapt(model: Model, role: str = "model") -> Adapted:
    """Takes a model of any supported library apart.

    Args:
        model: A built model, or a pytree of arrays.
        role: The argument that the model was given as, which error messages name.

    Raises:
        UsageError: If the model has no weights yet, or is a container that holds a Keras or Linen model.
    """
    library = library_of(model)
    if library is pytree and not jax.tree_util.all_leaves([model]):
        for name, leaf in named_leaves(model).items():
            if library_of(leaf) is not pytree:  # Such a leaf would be taken for a constant.
                raise UsageError(
                    f"{name!r} is a Keras or Linen model, which can't be part of a dict or list. "
                    "Pass it on its own, or make it a submodule of one Keras or Linen model.",
                    role,
                )
    return library.adapt(model)  # type: ignore[no-any-return]


def gives_probabilities(model: Model) -> bool:
    """Returns whether the model ends in a softmax or sigmoid, or False if its library can't tell."""
    library = library_of(model)
    return hasattr(library, "gives_probabilities") and library.gives_probabilities(model)


def forward(
    model: Model, inputs: PyTree, about: Arrays, key: jax.Array, training: bool, state: PyTree
) -> tuple[Any, PyTree]:
    """Calls a model on a batch of inputs in its library's usual way.

    Args:
        model: An assembled model.
        inputs: The model's first argument.
        about: Any of `mask`, which marks the inputs that aren't padding, and the `segments` and `positions`
            of packed rows. The model gets those that it has parameters for.
        key: The random key, for a model that takes one.
        training: Whether this is a training step, for a model that takes such a flag.
        state: The buffers that are passed by hand, or None.

    Returns:
        The outputs and the new state.

    Raises:
        UsageError: The model can't be called, or would let the examples of a packed row see each other.
    """
    if not callable(model):
        raise UsageError(
            "the model isn't callable. "
            "Set `forward` to a function of (model, batch) that returns the outputs.",
            "loss.forward",
        )
    library = library_of(model)
    if hasattr(library, "is_transformer") and library.is_transformer(model):
        return library.call_transformer(model, inputs, about), state
    call: Model = getattr(model, "call", model)  # A Keras model names its parameters in `call`.
    kwargs = accepted_by(call, about) if about else {}
    if "segments" in about and "segments" not in kwargs:
        raise UsageError(
            "the rows are packed, but the model has no parameter called `segments`, so their examples would "
            "see each other. Add that parameter and attend only within a segment, or remove `pack`.",
            "model",
        )
    if hasattr(library, "forward"):
        return library.forward(model, inputs, kwargs, key, training, state)  # type: ignore[no-any-return]
    return model(inputs, **kwargs), state  # Keras and NNX models got their key and mode when assembled.
