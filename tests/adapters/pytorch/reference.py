"""Runs a PyTorch module through Onward's adapter and through PyTorch itself, and compares the two."""

import copy

import jax
import numpy as np
import torch

from onward.adapters import adapt
from onward.adapters.base import Mode


def floats_of(outputs):
    """The floating-point tensors in a module's result, in order."""
    if hasattr(outputs, "values") and not hasattr(outputs, "shape"):
        outputs = list(outputs.values()) if callable(outputs.values) else tuple(outputs)
    if isinstance(outputs, tuple | list):
        return [each for part in outputs for each in floats_of(part)]
    return [outputs] if "float" in str(getattr(outputs, "dtype", "")) else []


def probe(shape):
    """Fixed weights for an output's elements, so that no mistake can cancel in their sum."""
    return np.random.default_rng(len(shape)).normal(size=tuple(shape)).astype(np.float32)


def assert_same_as_pytorch(module, *args, training=False, tolerance=2e-5, **kwargs):
    """Compares the outputs, the gradients of the weights and of the inputs, and the new buffers."""
    adapter, params, buffers, _ = adapt(module)
    inputs = {place: each for place, each in enumerate(args) if np.asarray(each).dtype == np.float32}

    def run(params, inputs, buffers, args, kwargs):
        model = adapter.assemble(params | buffers, jax.random.key(0), Mode(training))
        outputs = floats_of(model(*(inputs.get(place, each) for place, each in enumerate(args)), **kwargs))
        return sum((each * probe(each.shape)).sum() for each in outputs), (outputs, adapter.arrays_of(model))

    differentiate = jax.jit(jax.grad(run, argnums=(0, 1), has_aux=True))
    (gradients, input_gradients), (outputs, after) = differentiate(params, inputs, buffers, args, kwargs)

    twin = copy.deepcopy(module).train(training)
    tensors = [torch.tensor(each, requires_grad=place in inputs) for place, each in enumerate(args)]
    named = {name: torch.tensor(each) for name, each in kwargs.items()}
    expected = floats_of(twin(*(each.clone() for each in tensors), **named))
    total = sum((each * torch.tensor(probe(each.shape))).sum() for each in expected)
    if total.requires_grad:
        total.backward()

    def check(name, actual, reference):
        reference = np.zeros(actual.shape) if reference is None else reference.detach().numpy()
        assert actual.shape == reference.shape, name
        scale = max(1.0, np.abs(reference).max(initial=0))
        np.testing.assert_allclose(actual, reference, rtol=0, atol=tolerance * scale, err_msg=name)

    assert len(outputs) == len(expected) > 0
    for place, (actual, reference) in enumerate(zip(outputs, expected, strict=True)):
        check(f"output {place}", actual, reference)
    for place, gradient in input_gradients.items():
        check(f"the gradient of input {place}", gradient, tensors[place].grad)
    for name, parameter in twin.named_parameters():
        check(f"the gradient of {name}", gradients[name.replace(".", "/")], parameter.grad)
    for name, buffer in twin.named_buffers():
        check(name, after[name.replace(".", "/")], buffer)
