"""Programs with channels first give the same results with their channels moved last."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from onward.cpu.rewrite import rewritten

pytestmark = pytest.mark.real_compiler


def convolve(x, kernel):
    return lax.conv(x, kernel, (1,) * (x.ndim - 2), "SAME")


def pool(x, start, combine):
    ones = (1,) * (x.ndim - 3)
    return lax.reduce_window(x, start, combine, (1, 1, 3, *ones), (1, 1, 2, *ones), "SAME")


def normalize(x):
    axes = (0, *range(2, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1)


# The first ones keep the moved layout, and the others need the model's own.
LAYERS = [
    lambda x, kernel: convolve(x, kernel) + x,
    lambda x, kernel: jax.nn.relu(x),
    lambda x, kernel: jax.nn.gelu(x) * jax.nn.sigmoid(x.sum(2, keepdims=True)),
    lambda x, kernel: normalize(x),
    lambda x, kernel: pool(x, -np.inf, lax.max),
    lambda x, kernel: pool(x, 0.0, lax.add),
    lambda x, kernel: x + jnp.sin(x.sum(0)),
    lambda x, kernel: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, x.shape), x, 0),
    lambda x, kernel: x * jnp.arange(x.size).reshape(x.shape) / x.size,
    lambda x, kernel: jnp.concatenate([x[:, 2:], x[:, :2]], 1),
    lambda x, kernel: jax.nn.softmax(x, 1),
    lambda x, kernel: jax.checkpoint(lambda x: jnp.tanh(convolve(x, kernel)))(x),
    lambda x, kernel: lax.scan(lambda x, _: (jnp.tanh(convolve(x, kernel)), None), x, length=2)[0],
]


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_has_the_same_outputs_and_gradients(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    # Equal sizes let a mix-up of axes pass unnoticed by the shapes, so that only the values show it.
    sizes = [4] * (rank + 2) if seed % 2 else [2, 4, *rng.integers(5, 8, rank)]
    x = rng.normal(size=sizes).astype(np.float32)
    kernel = rng.normal(size=(4, 4, *[2] * rank)).astype(np.float32) / 2**rank
    chosen = rng.permutation(len(LAYERS))[:7]

    def total(x, kernel):
        for index in chosen:
            x = LAYERS[index](convolve(x, kernel), kernel)
        return jnp.sin(x + 1).sum(), x  # Without the 1, the terms of a normalized x would cancel.

    function = jax.value_and_grad(total, (0, 1), has_aux=True)
    ours, theirs = (jax.tree.leaves(jax.jit(each)(x, kernel)) for each in (rewritten(function), function))
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4 * np.abs(other).max())


def test_images_are_transposed_only_at_the_ends_of_a_network():
    def network(x, kernel):
        for _ in range(4):
            x = convolve(x, kernel)
            x = pool(jax.nn.relu(normalize(x)) + x, -np.inf, lax.max)
        return x

    text = (
        jax.jit(rewritten(network)).lower(np.ones((2, 5, 32, 7), "f"), np.ones((5, 5, 3, 3), "f")).as_text()
    )
    transposed = re.findall(r"transpose.*\(tensor<(2x\w+)xf32>\)", text)
    assert transposed == ["2x5x32x7", "2x2x7x5"]
