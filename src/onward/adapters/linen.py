"""Flax Linen modules. The native model is a module that is bound to its variables."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from flax import linen as nn

from onward.adapters.base import (
    Adapted,
    Adapter,
    Anatomy,
    Mode,
    Uninitialized,
    find_kernels,
    find_matrices,
    infers_dtype,
)
from onward.errors import UsageError, brief
from onward.utils.patterns import modules_of, parent_of
from onward.utils.signatures import accepted_by, named_parameters
from onward.utils.trees import Arrays, PyTree, TreeLayout, is_floating, key_for, named_leaves

_PER_CALL_COLLECTIONS = ("losses", "intermediates")
_EVALUATION_FLAGS: dict[type[nn.Module], str] = {
    nn.BatchNorm: "use_running_average",
    nn.Dropout: "deterministic",
    nn.MultiHeadDotProductAttention: "deterministic",
}
_KEY_NAMES = {"key", "rng", "rngs"}
_EXAMPLE = "onward.linen(module, init=lambda model: model(jnp.zeros((1, 784))))"


@dataclass(frozen=True)
class Unbound(Uninitialized):
    """A Linen module that has no variables yet. `onward.linen` returns it, and the trainer initializes it.

    Attributes:
        module: The Linen module.
        init: The function that was passed to `onward.linen`.
    """

    module: nn.Module
    init: Callable[..., Any]

    def __call__(self, key: jax.Array) -> nn.Module:
        parameters = named_parameters(self.init)
        key_names = parameters.keys() & _KEY_NAMES
        if not key_names:
            return self.module.bind(self.module.init(key, method=self.init))
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        arguments = dict.fromkeys(required, self.module) | dict.fromkeys(key_names, key)
        variables = self.init(**arguments)
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise UsageError(
                "this function takes a random key, so it must return the variables from module.init, but it "
                f"returned {brief(variables)}. Return those variables, or write {_EXAMPLE}.",
                "init",
            )
        return self.module.bind(variables)


def linen(module: nn.Module, init: Callable[..., Any]) -> Unbound:
    """Wraps a Flax Linen module so that it can be a trainer's `model` or `context`.

    Like an unbuilt Keras model, a Linen module has no weights until it has seen inputs. `init` tells the
    trainer how to create them, using a random key derived from the trainer's seed. Your loss function then
    receives the module bound to its variables, so you call it as `model(x)`, without `apply`.

    Args:
        module: An instance of a Linen module.
        init: A function that takes the model and calls it once on inputs of the right shape. Alternatively, a
            function that has a parameter called `key` and returns the variables, as `module.init` does.

    Returns:
        An object to pass to `Trainer` in place of a model.

    Raises:
        UsageError: If `module` isn't an instance of a Linen module, or `init` isn't callable.

    Examples:
        >>> import flax.linen as nn, jax.numpy as jnp, onward
        >>> model = onward.linen(nn.Dense(3), init=lambda model: model(jnp.zeros((1, 4))))
        >>> same = onward.linen(nn.Dense(3), init=lambda key: nn.Dense(3).init(key, jnp.zeros((1, 4))))
    """
    if not isinstance(module, nn.Module) or not callable(init):
        problem = f"expected a Linen module and a function, but got {brief(module)} and {brief(init)}."
        raise UsageError(f"{problem} Write {_EXAMPLE}.", "model")
    return Unbound(module, init)


@dataclass(frozen=True)
class LinenAdapter(Adapter):
    """Binds a Linen module to its variables.

    Attributes:
        module: The unbound module.
        layout: The layout of the variables.
        paths: Each variable's full path, which begins with its collection.
    """

    module: nn.Module
    layout: TreeLayout
    paths: tuple[str, ...]

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> nn.Module:
        # A stream of any other name draws from `params`.
        streams = {name: key_for(name, key) for name in ("params", "dropout")}
        mutable = nn.DenyList("params" if mode.training else ("params", "batch_stats"))
        return self.module.bind(self.layout.fill(arrays), rngs=streams, mutable=mutable)

    def arrays_of(self, model: nn.Module) -> Arrays:
        leaves = named_leaves(model.variables)
        return {name: leaves[path] for name, path in zip(self.layout.names, self.paths, strict=True)}

    def own_losses(self, model: nn.Module) -> list[jax.Array]:
        return jax.tree.leaves(model.variables.get("losses"))

    def running(self, model: Any, mode: Mode) -> contextlib.AbstractContextManager[None]:
        depth = 0
        recomputing: set[str] = set()

        def intercept(call: Callable[..., Any], args: PyTree, kwargs: PyTree, context: Any) -> Any:
            nonlocal depth
            scope = context.module.scope
            # The mode holds only within this model, because a teacher beside it has a mode of its own.
            if scope is None or (depth == 0 and scope.root is not model.scope.root):
                return call(*args, **kwargs)
            depth += 1
            try:
                return _call_in_mode(mode, recomputing, call, args, kwargs, context)
            finally:
                depth -= 1

        return nn.intercept_methods(intercept)


def _call_in_mode(
    mode: Mode, recomputing: set[str], call: Callable[..., Any], args: PyTree, kwargs: PyTree, context: Any
) -> Any:
    """Calls an intercepted method as `mode` says. `recomputing` holds the paths that are inside `remat`."""
    module = context.module
    path = "/".join(module.path)
    if mode.dtype and infers_dtype(module):
        object.__setattr__(module, "dtype", mode.dtype)
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    for layer_type, flag in _EVALUATION_FLAGS.items():
        if isinstance(module, layer_type) and (not mode.training or path in mode.fixed_norms):
            object.__setattr__(module, flag, None)  # Linen refuses to be told twice.
            if layer_type is not nn.MultiHeadDotProductAttention:
                args = args[:1]  # The flag may have been given by position.
            kwargs = kwargs | {flag: True}
    if path not in mode.recomputed or path in recomputing:
        return call(*args, **kwargs)
    recomputing.add(path)  # `remat` calls a clone of the module, which comes through here too.
    try:
        return nn.remat(lambda clone: clone(*args, **kwargs))(module)
    finally:
        recomputing.remove(path)


def recognises(model: object) -> bool:
    """Returns whether `model` is a Linen module, bound or not."""
    return isinstance(model, nn.Module)


def adapt(model: nn.Module) -> Adapted:
    """Takes a bound Linen module apart."""
    if model.scope is None:
        raise UsageError(f"a Linen module has no weights until it is called. Write {_EXAMPLE}.", "model")
    module, variables = model.unbind()
    variables = {name: tree for name, tree in variables.items() if name not in _PER_CALL_COLLECTIONS}
    leaves = named_leaves(variables)
    # Without its collection, a BatchNorm's mean is named like its scale, and one pattern covers both.
    short_names = {path: path.partition("/")[2] for path in leaves}
    uses = collections.Counter(short_names.values())
    names = {}
    for path, short_name in short_names.items():
        is_ambiguous = uses[short_name] > 1 and not path.startswith("params/")
        names[path] = path if is_ambiguous else short_name
    trained = [path for path, leaf in leaves.items() if path.startswith("params/") and is_floating(leaf)]
    params = {names[path]: leaves[path] for path in trained}
    buffers = {name: leaves[path] for path, name in names.items() if name not in params}
    means = [path for path in leaves if path.startswith("batch_stats/") and path.endswith("/mean")]
    matrices = find_matrices(params)
    anatomy = Anatomy(
        matrices,
        find_kernels(matrices, params),
        sections=tuple(modules_of(short_names.values())),
        batch_norms=tuple(parent_of(short_names[path]) for path in means),
    )
    layout = TreeLayout(jax.tree.structure(variables), tuple(names.values()))
    return Adapted(LinenAdapter(module, layout, tuple(names)), params, buffers, anatomy)


def forward(
    model: nn.Module, inputs: PyTree, kwargs: Arrays, key: jax.Array, training: bool, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Calls the model, with whichever of the customary flags for training it names."""
    flags = dict.fromkeys(("train", "training", "is_train", "is_training"), training)
    flags["deterministic"] = not training
    return model(inputs, **kwargs, **accepted_by(model, flags)), state
