"""Flax Linen modules. The native model is a module that is bound to its variables."""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from flax import linen as nn

from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, key_for
from onward.adapters.kernels import find_kernels, find_matrices
from onward.errors import UsageError, brief
from onward.utils.patterns import modules_of, parent_of
from onward.utils.signatures import named_parameters
from onward.utils.trees import Arrays, TreeLayout, is_floating, named_leaves

_PER_CALL = ("losses", "intermediates")
_SWITCHES: dict[Any, str] = {
    nn.BatchNorm: "use_running_average",
    nn.Dropout: "deterministic",
    nn.MultiHeadDotProductAttention: "deterministic",
}
_KEY_NAMES = {"key", "rng", "rngs"}
_EXAMPLE = "onward.linen(module, init=lambda model: model(jnp.zeros((1, 784))))"


@dataclass(frozen=True)
class Unbound:
    """A module that gets its variables once the trainer's seed is known."""

    module: nn.Module
    init: Callable[..., Any]

    def __call__(self, key: jax.Array) -> nn.Module:
        parameters = named_parameters(self.init)
        keyed = parameters.keys() & _KEY_NAMES
        if not keyed:
            return self.module.bind(self.module.init(key, method=self.init))
        needed = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        variables = self.init(**dict.fromkeys(needed, self.module) | dict.fromkeys(keyed, key))
        if not isinstance(variables, collections.abc.Mapping) or "params" not in variables:
            problem = f"it takes a key, so it must return what module.init does, not {brief(variables)}."
            raise UsageError(f"{problem} Or write {_EXAMPLE}.", "init")
        return self.module.bind(variables)


def linen(module: nn.Module, init: Callable[..., Any]) -> Unbound:
    """A Flax Linen module, as a trainer's model or context. The loss gets it bound to its variables.

    >>> import jax.numpy as jnp
    >>> model = linen(nn.Dense(3), init=lambda model: model(jnp.zeros((1, 4))))
    >>> same = linen(nn.Dense(3), init=lambda key: nn.Dense(3).init(key, jnp.zeros((1, 4))))

    Args:
        module: An instance of a Linen module.
        init: A function that calls the model once, on inputs of the right shape. Or one that names `key`,
            and returns the variables.
    """
    if not isinstance(module, nn.Module) or not callable(init):
        problem = f"expected a Linen module and a function, but got {brief(module)} and {brief(init)}."
        raise UsageError(f"{problem} Write {_EXAMPLE}.", "model")
    return Unbound(module, init)


@dataclass(frozen=True)
class LinenAdapter(Adapter):
    module: nn.Module
    layout: TreeLayout  # Of the variables.
    paths: tuple[str, ...]  # Each one's full path, with its collection.

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> Any:
        # A stream of any other name draws from `params`.
        streams = {name: key_for(name, key) for name in ("params", "dropout")}
        fixed = nn.DenyList("params" if mode.training else ("params", "batch_stats"))
        return self.module.bind(self.layout.fill(arrays), rngs=streams, mutable=fixed)

    def arrays_of(self, model: Any) -> Arrays:
        leaves = named_leaves(model.variables)
        return {name: leaves[path] for name, path in zip(self.layout.names, self.paths, strict=True)}

    def own_losses(self, model: Any) -> list[Any]:
        return jax.tree.leaves(model.variables.get("losses"))

    def running(self, model: Any, mode: Mode) -> contextlib.AbstractContextManager[None]:
        depth, recomputing = 0, set[str]()

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            """Only within this model: a teacher beside it has a mode of its own."""
            nonlocal depth
            scope = context.module.scope
            if scope is None or not (depth or scope.root is model.scope.root):
                return call(*args, **kwargs)
            depth += 1
            try:
                return _call_in_mode(mode, recomputing, call, args, kwargs, context)
            finally:
                depth -= 1

        return nn.intercept_methods(intercept)


def _call_in_mode(
    mode: Mode, recomputing: set[str], call: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    module = context.module
    path = "/".join(module.path)
    if mode.dtype and hasattr(module, "param_dtype") and getattr(module, "dtype", False) is None:
        object.__setattr__(module, "dtype", mode.dtype)
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    for kind, switch in _SWITCHES.items():
        if isinstance(module, kind) and (not mode.training or path in mode.fixed_norms):
            object.__setattr__(module, switch, None)  # Linen refuses to be told twice.
            args = args if kind is nn.MultiHeadDotProductAttention else args[:1]
            kwargs = kwargs | {switch: True}
    if path not in mode.recomputed - recomputing:
        return call(*args, **kwargs)
    recomputing.add(path)  # `remat` calls a clone of the module, which comes through here too.
    try:
        return nn.remat(lambda clone: clone(*args, **kwargs))(module)
    finally:
        recomputing.remove(path)


def recognises(model: Any) -> bool:
    return isinstance(model, nn.Module)


def adapt(model: nn.Module) -> Adapted:
    if model.scope is None:
        raise UsageError(f"a Linen module has no weights until it is called. Write {_EXAMPLE}.", "model")
    module, variables = model.unbind()
    variables = {name: tree for name, tree in variables.items() if name not in _PER_CALL}
    leaves = named_leaves(variables)
    # Without its collection, a BatchNorm's mean is named like its scale, and one pattern covers both.
    short = {path: path.partition("/")[2] for path in leaves}
    uses = collections.Counter(short.values())
    names = {
        path: name if uses[name] == 1 or path.startswith("params/") else path for path, name in short.items()
    }
    trained = [path for path, leaf in leaves.items() if path.startswith("params/") and is_floating(leaf)]
    params = {names[path]: leaves[path] for path in trained}
    buffers = {name: leaves[path] for path, name in names.items() if name not in params}
    means = [path for path in leaves if path.startswith("batch_stats/") and path.endswith("/mean")]
    matrices = find_matrices(params)
    anatomy = Anatomy(
        matrices,
        find_kernels(matrices, params),
        sections=tuple(modules_of(short.values())),
        batch_norms=tuple(parent_of(short[path]) for path in means),
    )
    layout = TreeLayout(jax.tree.structure(variables), tuple(names.values()))
    return Adapted(LinenAdapter(module, layout, tuple(names)), params, buffers, anatomy)


def forward(model: Any, inputs: Any, padding: Arrays, key: jax.Array, training: bool, state: Any) -> Any:
    flags = dict.fromkeys(("train", "training", "is_train", "is_training"), training)
    flags["deterministic"] = not training
    named = {name: flags[name] for name in flags.keys() & named_parameters(model).keys()}
    return model(inputs, **padding, **named), state
