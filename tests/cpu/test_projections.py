"""A loop that multiplies its own narrow inputs gives the same results as one that is handed the products."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from onward.cpu.rewrite import rewritten

pytestmark = pytest.mark.real_compiler

WIDTH = 48


def layer(project, **options):
    """Returns the outputs and gradients of a recurrent layer, whose loop runs over `project`'s result."""

    def total(weights, xs):
        def step(h, inputs):
            gate, projected = inputs
            h = jnp.tanh(projected + h @ weights["hidden"]) * gate
            return h, h.sum(-1)

        projected = project(weights, xs)
        gates = jnp.linspace(0.5, 1, len(projected), dtype=projected.dtype)
        last, sums = lax.scan(
            step, jnp.zeros(projected.shape[1:], gates.dtype), (gates, projected), **options
        )
        return (last**2).sum() + jnp.sin(sums).sum(), last

    return jax.value_and_grad(total, (0, 1), has_aux=True)


def arguments_for(rng, shape):
    shapes = {"input": (shape[-1], WIDTH), "bias": (WIDTH,), "hidden": (WIDTH, WIDTH)}
    weights = {name: rng.normal(size=each).astype(np.float32) / 8 for name, each in shapes.items()}
    return weights, rng.normal(size=shape).astype(np.float32)


def check_results(function, *arguments, is_divided=False):
    """Compares the results with JAX's own, and returns how many of the products are left before the loop."""
    programs = [jax.jit(each) for each in (rewritten(function, is_divided), function)]
    ours, theirs = (jax.tree.leaves(each(*arguments)) for each in programs)
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max())
    lines = re.findall(r" dot\(.*", programs[0].lower(*arguments).compile().as_text())
    return sum("jvp(projection)" in line and "transpose(" not in line for line in lines)


@jax.named_scope("projection")
def with_bias(weights, xs):
    return xs @ weights["input"] + weights["bias"]


@jax.named_scope("projection")
def transposed_without_bias(weights, xs):
    return lax.dot_general(xs, weights["input"].T, (((xs.ndim - 1,), (1,)), ((), ())))


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(8))
def test_a_narrow_product_moves_into_the_loop(seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(2, 7, 1 + seed % 3), rng.integers(2, 4))
    project = [with_bias, transposed_without_bias][seed % 2]
    function = layer(project, reverse=seed >= 4, unroll=1 + (seed == 2))
    assert check_results(function, *arguments_for(rng, shape), is_divided=seed % 4 == 1) == 0


def test_a_wide_product_stays_before_the_loop():
    assert check_results(layer(with_bias), *arguments_for(np.random.default_rng(0), (5, 6, 4))) == 1


OTHER_PROJECTIONS = {
    "a bias for each step": lambda w, xs: xs @ w["input"] + jnp.arange(3.0)[:, None, None],
    "a bias for each example": lambda w, xs: xs @ w["input"] + jnp.arange(3.0)[:, None],
    "a number as the bias": lambda w, xs: xs @ w["input"] + 1,
    "a bias that adds examples": lambda w, xs: xs[:, :1] @ w["input"] + jnp.arange(3.0)[:, None],
    "a sum over the steps": lambda w, xs: jnp.tensordot(xs, w["input"], (0, 0)),
    "weights for each step": lambda w, xs: xs @ (w["input"] * xs[:, :, :1]),
    "one input for all steps": lambda w, xs: jnp.tensordot(xs[0, 0], w["input"] * xs[:, :, :1], (0, 1)),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", OTHER_PROJECTIONS)
def test_other_products_give_the_same_results(name):
    # Equal sizes let a mix-up of axes pass unnoticed by the shapes, so that only the values show it.
    check_results(layer(OTHER_PROJECTIONS[name]), *arguments_for(np.random.default_rng(0), (3, 3, 3)))
