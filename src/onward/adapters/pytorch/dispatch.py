"""Runs PyTorch code on JAX arrays, by catching each operator that it calls.

The module's own Python code runs while JAX traces, as that of any other library does. Nothing is exported
or converted beforehand, and another shape of batch is simply another trace.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onward.adapters.pytorch.operators import RANDOM_RULES, RULES
from onward.adapters.pytorch.operators.layers import WithUpdates
from onward.adapters.pytorch.tensors import JaxTensor, Value, View, jax_dtype, to_jax, to_numpy
from onward.errors import UsageError

Operator = Any  # One overload of an ATen operator, such as `aten.add.Tensor`.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_LARGEST_CONSTANT = 2**16  # A larger one is left to JAX, since its values would be written into the program.
_IGNORED_OPTIONS = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "generator", "dtype")
_KEEP_ORDER = ("alias", "detach", "view", "_reshape_alias", "squeeze", "unsqueeze")
_WITHOUT_IN_PLACE = {"normal_": "normal_functional"}
# In mixed precision these compute in 16 bits, whatever their inputs are.
_LOWERED = (
    *(
        "linear",
        "matmul",
        "mm",
        "bmm",
        "addmm",
        "baddbmm",
        "einsum",
        "convolution",
        "scaled_dot_product_attention",
    ),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "layer_norm", "rms_norm", "group_norm"),
)
_DEPENDS_ON_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_TRACER_ERRORS = (jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError)


class RunAsJax(TorchDispatchMode):  # type: ignore[misc]
    """The state of one assembled model: its random key, its precision, and what has been written to.

    Args:
        key: What all random operators draw from, in the order of their calls.
        dtype: What products are computed in, or None to leave that to their inputs.

    Attributes:
        paths: The name of each of the model's modules, by its `id`.
        written: The tensors that were changed in place, by their `id`.
    """

    def __init__(self, key: jax.Array, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._key = key
        self._draws = 0
        self._dtype = dtype
        self._uniform: JaxTensor | None = None  # The latest result of `torch.rand`.
        self.paths: dict[int, str] = {}
        self.written: dict[int, JaxTensor] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call of the model."""
        with contextlib.ExitStack() as stack:
            # Without autograd in between, whole layers such as `lstm` arrive here, and not their pieces.
            stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.enable_grad())  # The model's own `no_grad` can then be seen.
            # Libraries skip their shortcuts that look at the data when they are being compiled.
            stack.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))
            stack.enter_context(mock.patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False))
            refusal = classmethod(lambda function, *args, **kwargs: self._refuse_custom_gradient(function))
            stack.enter_context(mock.patch.object(torch.autograd.Function, "apply", refusal))
            stack.enter_context(self)
            yield

    def __torch_dispatch__(self, func: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(func, args, kwargs or {})
        except NotImplementedError as error:
            detail = f" with {error}" if str(error) and len(str(error)) < 40 else ""
            raise self.refusal(
                f"uses the operator {func}{detail}, which Onward can't run as JAX",
                "Write that step with other operators, or do it in the loss function or in `preprocess`.",
            ) from None
        except _TRACER_ERRORS:
            raise self._depends_on_data(func) from None

    def _dispatch(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":  # This is the end of `torch.tensor(...)`.
            return JaxTensor.of(args[0]) if type(args[0]) is torch.Tensor else args[0]
        if name == "lt" and args[0] is self._uniform and isinstance(args[1], int | float) and args[1] <= 0:
            # LayerDrop branches on a random number even when it is turned off.
            return JaxTensor.of(torch.zeros_like(_outline_of(args[0]), dtype=torch.bool, device="cpu"))
        has_rule = name in RULES or name in RANDOM_RULES
        if not has_rule or _is_other_overload(func):
            with self:
                result = func.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if func._schema.is_mutable:
            return self._in_place(func, args, kwargs)
        if func.is_view and not isinstance(args[0], JaxTensor):
            return func(*args, **kwargs)  # It is a view of a constant that the module keeps as an attribute.
        if self._dtype and name in _LOWERED:
            with self:
                args = _map_tensors(
                    lambda each: each.to(self._dtype) if each.is_floating_point() else each, args
                )
        if has_rule or _is_constant(func, (args, kwargs)):
            return self._apply(func, args, kwargs)
        if func in _decompositions():
            with self:
                return _decompositions()[func](*args, **kwargs)
        if set(func.tags) & set(_DEPENDS_ON_VALUES) or "pack_padded" in name:
            raise self._depends_on_data(func)
        raise NotImplementedError

    def _apply(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an operator that has a rule or has only constants, and wraps its results."""
        values = _map_tensors(_value_of, (args, kwargs))
        is_constant = _is_constant(func, (args, kwargs))
        has_rule = func.overloadpacket.__name__ in RULES
        outlines = None
        if not is_constant or func.is_view or (has_rule and not set(func.tags) & set(_DEPENDS_ON_VALUES)):
            outlines = self._outline(func, args, kwargs)
            size = sum(each.numel() for each in _tensors_in(outlines))
            is_constant &= size <= _LARGEST_CONSTANT or not has_rule
        if outlines is None:
            return _map_tensors(JaxTensor.of, func(*values[0], **values[1]))

        results = func(*values[0], **values[1]) if is_constant else self._run_rule(func, values)
        if isinstance(results, WithUpdates):
            for place, value in results.updates.items():
                self._write(args[place], value)
            results = results.result
        if isinstance(outlines, torch.Tensor):
            return self._wrap(func, args, kwargs, outlines, results, place=None)
        pairs = enumerate(zip(outlines, results, strict=True))
        return type(outlines)(self._wrap(func, args, kwargs, *pair, place=place) for place, pair in pairs)

    def _outline(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The results without their values. PyTorch raises its usual errors here, as for unequal shapes."""
        if func.overloadpacket.__name__ in ("index", "one_hot"):  # Their shapes may follow from the values.
            shape = jax.eval_shape(
                lambda: self._run_rule(func, _map_tensors(_value_of, (args, kwargs)))
            ).shape
            return torch.empty(shape, dtype=args[0].dtype, device="meta")
        args, kwargs = _map_tensors(_outline_of, (args, kwargs))
        if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
            kwargs = kwargs | {"device": "meta"}
        if func.overloadpacket.__name__ == "index_put":
            return torch.empty_like(args[0])
        return func(*args, **kwargs)

    def _run_rule(self, func: Operator, values: Arguments) -> Any:
        name = func.overloadpacket.__name__
        # A constant mask stays in NumPy, where JAX can count its elements.
        convert = _mask_or_jax if name in ("index", "index_put") else to_jax
        args, kwargs = _map_tensors(convert, values)
        if name in ("index", "index_put"):
            args = (jax.numpy.asarray(args[0]), *args[1:])
        if kwargs.get("dtype") and args and isinstance(args[0], jax.Array):
            args = (args[0].astype(jax_dtype(kwargs["dtype"])), *args[1:])
        options = {option: value for option, value in kwargs.items() if option not in _IGNORED_OPTIONS}
        if name not in RANDOM_RULES:
            return RULES[name](*args, **options)
        self._draws += 1
        return RANDOM_RULES[name](jax.random.fold_in(self._key, self._draws), *args, **options)

    def _wrap(
        self,
        func: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        outline: torch.Tensor,
        value: Value | None,
        place: int | None,
    ) -> JaxTensor:
        """Makes the tensor for a result. `place` says which it is, if the operator has several."""
        name = func.overloadpacket.__name__
        if isinstance(value, torch.Tensor):
            value = value.contiguous()
        elif value is not None:
            assert value.shape == outline.shape, f"{func} gave {value.shape} instead of {outline.shape}."
            value = value.astype(jax_dtype(outline.dtype))
            if not torch.is_grad_enabled():
                value = jax.lax.stop_gradient(value)

        def read(base: Value) -> Value:
            if isinstance(base, torch.Tensor):
                results = func(base.contiguous(), *args[1:], **kwargs)
            else:
                results = self._run_rule(func, ((base, *args[1:]), kwargs))
            return results if place is None else results[place]

        tensor = JaxTensor(outline, value, View(args[0], read, name in _KEEP_ORDER) if func.is_view else None)
        if name == "rand":
            self._uniform = tensor
        return tensor

    def _in_place(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """Computes `x.add_(y)`, or `add(x, y, out=z)`, as `x.add(y)`, and then writes the result."""
        name = func.overloadpacket.__name__
        options = dict(kwargs)
        target = options.pop("out", args[0])
        twin = getattr(torch.ops.aten, _WITHOUT_IN_PLACE.get(name, name.removesuffix("_")), None)
        is_known = name.endswith("_") or "out" in kwargs
        changes_shape = torch.Tag.inplace_view in func.tags and name != "detach_"
        if not is_known or twin is None or changes_shape:
            raise NotImplementedError
        with self:
            result = twin(*args, **options).to(target.dtype)
        if result.shape != target.shape:
            raise NotImplementedError("a result of another shape")
        value = result.value
        if not torch.is_grad_enabled() and name != "detach_" and isinstance(_value_of(target), jax.Array):
            value = _unrecorded(target.value, to_jax(value))
        self._write(target, value)
        return target

    def _write(self, tensor: torch.Tensor, value: Value) -> None:
        if not isinstance(tensor, JaxTensor) or isinstance(tensor.root, torch.nn.Parameter):
            raise self.refusal(
                "changes a parameter, or a tensor that isn't a buffer, in place",
                "Only buffers can change while the model runs. Create the tensor with register_buffer.",
            )
        if not isinstance(value, torch.Tensor):
            value = value.astype(jax_dtype(tensor.dtype))
        tensor.assign(value)
        self.written[id(tensor.root)] = tensor.root

    def _depends_on_data(self, func: Operator) -> UsageError:
        return self.refusal(
            f"needs a tensor's values to decide what to do next, or which shape a result has ({func})",
            "A compiled step can't depend on the data in this way. Use torch.where or a mask instead of "
            "`if`, .item(), boolean indexing or packed sequences.",
        )

    def _refuse_custom_gradient(self, function: type) -> None:
        raise self.refusal(
            f"uses {function.__name__}, a torch.autograd.Function, whose backward method Onward can't run",
            "Write it with ordinary operators and .detach(). For gradient checkpointing, use `recompute`.",
        )

    def refusal(self, problem: str, repair: str) -> UsageError:
        """An error that names the innermost module that is running, and the line that it has come to."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self.paths:
            frame = frame.f_back
        if frame is None:
            return UsageError(f"the PyTorch model {problem}. {repair}", "model")
        module = frame.f_locals["self"]
        path = self.paths[id(module)]
        name = f"{path!r} ({type(module).__name__})" if path else type(module).__name__
        where = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        return UsageError(f"the PyTorch module {name} {problem}, at {where}. {repair}", "model")


@jax.custom_jvp
def _unrecorded(old: jax.Array, new: jax.Array) -> jax.Array:
    """Autograd doesn't see a change under `no_grad`, so the gradient flows as if `old` were still there."""
    return new


_unrecorded.defjvp(lambda values, tangents: (values[1], tangents[0]))


def _is_other_overload(func: Operator) -> bool:
    """A few overloads share a rule's name, but mean something else."""
    return str(func) in ("aten.where.default", "aten.split.sizes", "aten.view.dtype")


def _is_constant(func: Operator, arguments: Arguments) -> bool:
    if torch.Tag.nondeterministic_seeded in func.tags or func.overloadpacket.__name__ == "batch_norm":
        return False
    return all(isinstance(_value_of(each), torch.Tensor) for each in _tensors_in(arguments))


@functools.cache
def _decompositions() -> Mapping[Operator, Callable[..., Any]]:
    """PyTorch's own ways of writing an operator with those of its core set."""
    return torch.export.default_decompositions()  # type: ignore[no-any-return]


def _value_of(tensor: torch.Tensor) -> Value:
    return tensor.value if isinstance(tensor, JaxTensor) else tensor


def _outline_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.outline if isinstance(tensor, JaxTensor) else torch.empty_like(tensor, device="meta")


def _mask_or_jax(tensor: torch.Tensor) -> jax.Array | np.ndarray:
    return to_numpy(tensor) if tensor.dtype == torch.bool else to_jax(tensor)


def _map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    """An operator's arguments and results are tensors and plain values, in lists, tuples and dicts."""
    if isinstance(node, torch.Tensor):
        return function(node)
    if isinstance(node, list | tuple):
        items = [_map_tensors(function, item) for item in node]
        return items if isinstance(node, list) else tuple(items)
    if isinstance(node, dict):
        return {name: _map_tensors(function, item) for name, item in node.items()}
    return node


def _tensors_in(node: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _map_tensors(found.append, node)
    return found
