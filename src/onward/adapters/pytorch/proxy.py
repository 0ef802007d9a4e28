"""The model that a loss gets in place of a PyTorch module. It takes and returns JAX arrays."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from onward.adapters.pytorch.dispatch import RunAsJax
from onward.adapters.pytorch.tensors import JaxTensor, to_jax


@jax.tree_util.register_pytree_with_keys_class
class Outputs(dict[str, Any]):
    """A model's named outputs. As in Transformers, they can be read by attribute, by key or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The model's outputs have no {name!r}, only {list(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> "Outputs":
        return cls(zip(names, values, strict=True))


class ModuleProxy:
    """Stands for a module. Its submodules and methods run as JAX too, and its tensors are JAX arrays."""

    def __init__(self, module: torch.nn.Module, runner: RunAsJax) -> None:
        vars(self).update(_module=module, _runner=runner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._module.forward)

    def __getattr__(self, name: str) -> Any:
        with self._runner.running():  # A property may compute, as a parametrized weight does.
            found = getattr(self._module, name)
        if inspect.ismethod(found):
            return functools.wraps(found)(functools.partial(self._run, found))
        return self._outward(found)

    def __setattr__(self, name: str, value: Any) -> None:
        with self._runner.running():
            setattr(self._module, name, _inward(value))

    def __getitem__(self, key: Any) -> Any:
        return self._run(self._module.__getitem__, key)

    def __iter__(self) -> Iterator[Any]:
        yield from self._run(list, self._module)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return repr(self._module)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._runner.running():
            result = function(*_inward(args), **_inward(kwargs))
            if isinstance(result, types.GeneratorType):  # Such as `parameters()`.
                result = list(result)
        return self._outward(result)

    def _outward(self, node: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.nn.Module):
                return ModuleProxy(leaf, self._runner)
            return array_of(leaf) if isinstance(leaf, torch.Tensor) else leaf

        return map_leaves(convert, node, for_jax=True)


def module_of(proxy: ModuleProxy) -> torch.nn.Module:
    return vars(proxy)["_module"]


def array_of(tensor: torch.Tensor) -> jax.Array:
    return to_jax(tensor.value if isinstance(tensor, JaxTensor) else tensor)


def _inward(node: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, ModuleProxy):
            return module_of(leaf)
        return JaxTensor.of(jnp.asarray(leaf)) if isinstance(leaf, jax.Array | np.ndarray) else leaf

    with torch.utils._python_dispatch._disable_current_modes():
        return map_leaves(convert, node)


def map_leaves(function: Callable[[Any], Any], node: Any, for_jax: bool = False) -> Any:
    """Maps over tuples, lists, dicts and dataclasses. `for_jax` makes only containers that JAX sees into."""
    again = functools.partial(map_leaves, function, for_jax=for_jax)
    if isinstance(node, torch.Size):
        return node
    if isinstance(node, tuple | list):
        items = [again(item) for item in node]
        if hasattr(node, "_fields"):
            return type(node)(*items)
        return items if isinstance(node, list) else tuple(items)
    if isinstance(node, Mapping) and (type(node) is dict or dataclasses.is_dataclass(node) or for_jax):
        named = {name: again(item) for name, item in node.items()}
        if type(node) is dict:
            return named
        return Outputs(named) if for_jax else type(node)(**named)
    if isinstance(node, Outputs):
        return Outputs({name: again(item) for name, item in node.items()})
    if dataclasses.is_dataclass(node) and any(isinstance(each, torch.Tensor) for each in vars(node).values()):
        named = {name: again(item) for name, item in vars(node).items()}
        return Outputs(named) if for_jax else dataclasses.replace(node, **named)  # type: ignore[type-var]
    return function(node)


def recompute(module: torch.nn.Module, runner: RunAsJax) -> None:
    """Puts the module's `forward` inside `jax.checkpoint`."""
    forward = module.forward

    @functools.wraps(forward)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        earlier = runner.written
        runner.written = {}
        buffers = [(owner, dict(owner._buffers)) for owner in module.modules()]
        tensors: dict[int, JaxTensor] = {}
        results = []

        def note(leaf: Any) -> Any:
            if isinstance(leaf, JaxTensor):
                tensors[id(leaf.root)] = leaf.root
            return leaf

        def section() -> list[Any]:
            results.append(map_leaves(note, forward(*args, **kwargs)))
            # Whatever the call leaves behind must come out of the checkpoint as a result.
            for owner, before in buffers:
                for name, buffer in owner._buffers.items():
                    if buffer is not before.get(name):
                        note(buffer)
            tensors.update(runner.written)
            return [each.value if isinstance(each.value, jax.Array) else None for each in tensors.values()]

        values = jax.checkpoint(section)()
        for tensor, value in zip(tensors.values(), values, strict=True):
            tensor.assign(tensor.value if value is None else value)
        runner.written |= earlier
        return results[0]

    module.forward = recomputed
