"""PyTorch modules, alone or in a dict. They run as JAX, on any device that JAX has."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torch import nn

from onward.adapters.base import Adapted, Adapter, Anatomy, Mode, find_matrices
from onward.adapters.pytorch.dispatch import RunAsJax
from onward.adapters.pytorch.proxy import ModuleProxy, array_of, module_of, recompute
from onward.adapters.pytorch.tensors import JaxTensor, jax_dtype, to_numpy, to_torch, torch_dtype
from onward.adapters.pytorch.transformers import call_transformer, is_transformer
from onward.errors import UsageError
from onward.utils.distributed import whole
from onward.utils.patterns import parent_of
from onward.utils.trees import Arrays, Kernel, is_floating

__all__ = ["adapt", "call_transformer", "is_transformer", "recognises"]

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


@dataclass(frozen=True)
class TorchAdapter(Adapter):
    """Makes a fresh copy of a PyTorch module for each call.

    Attributes:
        structure: Each submodule's path, class and plain attributes.
        is_dict: Whether the user gave a dict of modules.
        template: A copy of the module, whose tensors have no data.
    """

    structure: tuple[tuple[str, type, str], ...]
    is_dict: bool
    template: nn.Module = field(compare=False)

    def assemble(self, arrays: Arrays, key: jax.Array, mode: Mode) -> ModuleProxy:
        def as_jax(name: str, like: torch.Tensor) -> torch.Tensor:
            array = jnp.asarray(arrays[name])
            is_lowered = array.dtype != jax_dtype(like.dtype)
            tensor = JaxTensor.of(array, None if is_lowered else like.dtype)
            tensor._is_param = isinstance(like, nn.Parameter)  # This is what `isinstance` asks.
            return tensor

        with torch.inference_mode():
            module = _copy_with(self.template, as_jax)
        module.train(mode.training)
        runner = RunAsJax(key, torch_dtype(mode.dtype) if mode.dtype else None)
        for path, submodule in _modules(module).items():
            runner.paths[id(submodule)] = path
            if path in mode.fixed_norms:
                submodule.eval()
            if path in mode.recomputed:
                recompute(submodule, runner)
            if is_transformer(submodule) and hasattr(submodule.config, "use_cache"):
                submodule.config.use_cache = False  # A key-value cache is of no use to a loss.
        return ModuleProxy(module, runner)

    def native(self, arrays: Arrays, key: jax.Array) -> Any:
        def as_torch(name: str, like: torch.Tensor) -> torch.Tensor:
            return _in_role_of(like, to_torch(whole(arrays[name])).to(like.dtype))

        module = _copy_with(self.template, as_torch).eval()
        return dict(module.named_children()) if self.is_dict else module

    def arrays_of(self, model: ModuleProxy) -> Arrays:
        return {
            name: array_of(tensor) for name, tensor in _buffers(module_of(model), every_name=True).items()
        }

    def own_losses(self, model: ModuleProxy) -> list[jax.Array]:
        return [
            each.onward_penalty() for each in model.modules() if hasattr(module_of(each), "onward_penalty")
        ]


def _slashed(name: str) -> str:
    return name.replace(".", "/")


def _modules(module: nn.Module) -> dict[str, nn.Module]:
    return {_slashed(path): each for path, each in module.named_modules()}


def _parameters(module: nn.Module, every_name: bool = False) -> dict[str, torch.Tensor]:
    return {_slashed(name): each for name, each in module.named_parameters(remove_duplicate=not every_name)}


def _buffers(module: nn.Module, every_name: bool = False) -> dict[str, torch.Tensor]:
    return {_slashed(name): each for name, each in module.named_buffers(remove_duplicate=not every_name)}


def _in_role_of(like: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(tensor, like.requires_grad) if isinstance(like, nn.Parameter) else tensor


def _copy_with(module: nn.Module, replace: Callable[[str, torch.Tensor], torch.Tensor]) -> nn.Module:
    """A deep copy with other parameters and buffers. What is tied stays tied."""
    memo: dict[int, Any] = {}
    for submodule in module.modules():
        for value in vars(submodule).values():
            if isinstance(value, torch.Tensor):  # A result of autograd's can't be copied.
                memo[id(value)] = value.detach().cpu()
    for name, tensor in (_parameters(module) | _buffers(module)).items():
        memo[id(tensor)] = replace(name, tensor)
    return copy.deepcopy(module, memo)


def recognises(model: object) -> bool:
    """Returns whether `model` is a PyTorch module, or a dict of them."""
    if isinstance(model, dict):
        return bool(model) and all(isinstance(each, nn.Module) for each in model.values())
    return isinstance(model, nn.Module | ModuleProxy)


def adapt(model: nn.Module | Mapping[str, nn.Module]) -> Adapted:
    """Takes a PyTorch module apart, and leaves the module itself as it is."""
    module = model if isinstance(model, nn.Module) else nn.ModuleDict(model)
    module = getattr(module, "_orig_mod", module)  # `torch.compile` wraps it.
    tensors = _parameters(module) | _buffers(module)
    for name, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UsageError(
                f"the PyTorch model's {name!r} has no values yet. Call a lazy module once, or load its "
                "weights, before you pass it.",
                "model",
            )
    arrays: dict[str, Any] = {name: to_numpy(tensor) for name, tensor in tensors.items()}
    params = {name: arrays[name] for name in _parameters(module) if is_floating(arrays[name])}
    buffers = {name: array for name, array in arrays.items() if name not in params}

    modules = _modules(module)
    names_by_id = {id(tensor): name for name, tensor in tensors.items()}
    all_names = _parameters(module, every_name=True) | _buffers(module, every_name=True)
    matrices = find_matrices(params)
    anatomy = Anatomy(
        matrices,
        _kernels(matrices, params, modules),
        sections=tuple(
            path for path, each in modules.items() if path and type(each).forward != nn.Module.forward
        ),
        batch_norms=tuple(path for path, each in modules.items() if isinstance(each, _BATCH_NORMS)),
        frozen=frozenset(name for name in params if not tensors[name].requires_grad),
        aliases={name: names_by_id[id(each)] for name, each in all_names.items() if name not in tensors},
    )
    template = _copy_with(module, lambda _, like: _in_role_of(like, torch.empty_like(like, device="meta")))
    structure = tuple((path, type(each), _plain_attributes(each)) for path, each in modules.items())
    return Adapted(TorchAdapter(structure, isinstance(model, dict), template), params, buffers, anatomy)


def _kernels(matrices: frozenset[str], params: Arrays, modules: Mapping[str, nn.Module]) -> dict[str, Kernel]:
    """Finds the weights of dense, recurrent, attention and convolution layers, and their input axes."""
    kernels = {}
    for name in sorted(matrices):
        layer = modules[parent_of(name)]
        rank = params[name].ndim
        if isinstance(layer, (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, *_CONVOLUTIONS)):
            kernels[name] = Kernel(tuple(range(1, rank)))
        elif (
            isinstance(layer, _TRANSPOSED) or type(layer).__name__ == "Conv1D"
        ):  # That is GPT-2's dense layer.
            kernels[name] = Kernel((0, *range(2, rank)))
    return kernels


def _plain_attributes(module: nn.Module) -> str:
    plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}
    return repr({name: value for name, value in plain.items() if name != "training" and name[0] != "_"})
