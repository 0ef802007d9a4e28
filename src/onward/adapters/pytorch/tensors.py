"""A tensor that PyTorch code can compute with, but whose values are a JAX array."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch

# What doesn't depend on the weights or the data stays in PyTorch, so that the model may branch on it.
Value: TypeAlias = jax.Array | torch.Tensor


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A real tensor's values. They share its memory where they can."""
    tensor = tensor.detach().cpu().resolve_conj()
    if tensor.dtype == torch.bfloat16:  # NumPy itself has no such type.
        return np.asarray(tensor.view(torch.uint16).numpy().view(jnp.bfloat16))
    return np.asarray(tensor.numpy())


def to_torch(array: Any) -> torch.Tensor:
    """A real tensor with a copy of an array's values."""
    values = np.array(array)
    if values.dtype == jnp.bfloat16:
        return torch.from_numpy(values.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_jax(value: Value) -> jax.Array:
    if not isinstance(value, torch.Tensor):
        return value
    array = to_numpy(value)
    dtype = jax_dtype(value.dtype)
    if array.dtype != dtype and array.dtype.kind in "if":
        # Code marks what is to be ignored with a type's largest number, which must not wrap around.
        limits = np.iinfo(dtype) if array.dtype.kind == "i" else np.finfo(dtype)
        array = np.where(np.isfinite(array), array.clip(limits.min, limits.max), array)
    return jnp.asarray(array, dtype)


def jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    """JAX has no 64-bit types unless the user turns them on."""
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch."))))


def torch_dtype(dtype: Any) -> torch.dtype:
    """JAX's usual integer stands for PyTorch's, which many operators insist on."""
    name = np.dtype(dtype).name
    return torch.int64 if name == "int32" else getattr(torch, name)


class View(NamedTuple):
    """How a tensor shares the elements of another."""

    base: "JaxTensor"
    read: Callable[[Value], Value]  # It takes the value of the base.
    keeps_order: bool  # Whether it has all elements of the base, in the same order.


class JaxTensor(torch.Tensor):  # type: ignore[misc]
    """JAX's arrays can't change, so writing to this tensor replaces its value, and that of its base.

    Attributes:
        outline: A tensor without data, which has the shape, dtype and strides that PyTorch would give.
        view_of: What it shares its elements with, if anything.
    """

    outline: torch.Tensor
    view_of: View | None
    _value: Value | None
    _seen_version: int
    _writes: int

    @staticmethod
    def __new__(
        cls: type["JaxTensor"], outline: torch.Tensor, value: Value | None, view_of: View | None = None
    ) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype, device="cpu"
        )
        tensor.outline = outline
        tensor.view_of = view_of
        tensor._value = value
        tensor._writes = 0
        tensor._seen_version = tensor.root._writes
        return tensor

    def __init__(self, outline: torch.Tensor, value: Value | None, view_of: View | None = None) -> None:
        pass

    @classmethod
    def of(cls, value: Value, dtype: torch.dtype | None = None) -> Self:
        """A new tensor with these values."""
        if isinstance(value, torch.Tensor):
            return cls(torch.empty_like(value, device="meta"), value.contiguous())
        return cls(torch.empty(value.shape, dtype=dtype or torch_dtype(value.dtype), device="meta"), value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("A tensor of a model that runs as JAX was used after the model's call had ended.")

    @property
    def root(self) -> "JaxTensor":
        """The tensor that owns the elements."""
        return self.view_of.base.root if self.view_of else self

    @property
    def value(self) -> Value:
        if self.view_of and self._seen_version != self.root._writes:
            return self.view_of.read(self.view_of.base.value)
        if self._value is None:
            raise NotImplementedError("the positions of the maxima")
        return self._value

    def assign(self, value: Value) -> None:
        """Gives it new values of the same shape and dtype, as an in-place operator does."""
        if self.view_of is None:
            self._value = value
            self._writes += 1
            return
        base, read, keeps_order = self.view_of
        old = base.value
        if keeps_order:
            base.assign(value.reshape(old.shape))
        elif isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor):
            places = read(torch.arange(old.numel()).reshape(old.shape))
            base.assign(old.flatten().index_put((places,), value).reshape(old.shape))
        else:
            old = to_jax(old)
            places = read(jnp.arange(old.size).reshape(old.shape))
            base.assign(old.ravel().at[places].set(to_jax(value)).reshape(old.shape))

    def tolist(self) -> Any:
        if self.ndim == 0:
            return self.item()
        return [row.tolist() for row in self.unbind()]

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return np.array(self.tolist(), to_numpy(torch.empty(0, dtype=self.dtype)).dtype).reshape(self.shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"JaxTensor({self.dtype}{list(self.shape)})"
