"""Each rule against JAX's own operation, on seeded random shapes."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import onward
from onward.cpu.rewrite import rewritten
from tests.support import assert_close, lowered_update

pytestmark = pytest.mark.real_compiler


def both(function, *arguments):
    return [jax.device_get(jax.jit(each)(*arguments)) for each in (rewritten(function), function)]


def lowered(function, *arguments):
    return jax.jit(rewritten(function)).lower(*arguments).as_text()


def draws(key, number):
    keys = jax.random.split(jax.random.fold_in(key, number), (2, 3))
    each = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (0, 0))(keys, jnp.array([0, 2**31 - 1]))
    return {
        "keys": jax.random.key_data(jax.vmap(jax.random.split)(each[0])),
        "by number": jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(3))),
        "masks": jax.vmap(lambda key: jax.random.bernoulli(key, 0.3, (5, 7)))(each[1]),
        "in a loop": lax.map(lambda key: jax.random.bits(key, (33,)), each[1]),
        "one": jax.random.uniform(key),
        "none": jax.random.bits(key, (0, 2)),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["typed", "raw", "rbg", "older"])
def test_random_draws_are_jaxs_own(kind):
    make = {"raw": jax.random.PRNGKey, "rbg": lambda seed: jax.random.key(seed, impl="rbg")}
    with jax.threefry_partitionable(kind != "older"):
        ours, theirs = jax.jit(rewritten(draws)), jax.jit(draws)
        for seed, number in np.random.default_rng(0).integers(2**31, size=(20, 2)).tolist():
            key = make.get(kind, jax.random.key)(seed)
            jax.tree.map(np.testing.assert_array_equal, ours(key, number), theirs(key, number))


def test_a_dropout_mask_takes_no_loop_and_narrow_draws_are_left_alone():
    key = jax.random.key(0)
    assert "while" not in lowered(lambda key: jax.random.bernoulli(jax.random.split(key)[1], 0.5, (8,)), key)
    np.testing.assert_array_equal(*both(lambda key: jax.random.bits(key, (9,), jnp.uint8), key))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seed", range(8))
def test_a_pooling_gradient_is_the_same_even_among_ties(seed):
    rng = np.random.default_rng(seed)
    window = tuple(rng.integers(1, 4, rng.integers(1, 4)).tolist())
    x = rng.integers(0, 3, (2, *rng.integers(3, 9, len(window)), 3)).astype(np.float32)
    pool = nnx.min_pool if seed % 2 else nnx.max_pool

    def gradient(strides, padding):
        def total(x):
            pooled = pool(x, window, strides, padding)
            return (pooled * jnp.arange(pooled.size).reshape(pooled.shape)).sum()

        return jax.grad(total)

    any_strides = tuple(rng.integers(1, 5, len(window)).tolist())
    uneven = [rng.integers(0, size, 2).tolist() for size in window]
    for how in [(window, "VALID"), (window, "SAME"), ((1,) * len(window), "VALID"), (any_strides, uneven)]:
        assert "select_and_scatter" not in lowered(gradient(*how), x)
        np.testing.assert_array_equal(*both(gradient(*how), x))


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("seed", range(18))
def test_a_convolution_in_any_layout_has_the_same_gradients(seed):
    rng = np.random.default_rng(seed)
    space, groups = "HWD"[: seed % 3 + 1], [1, 2, 4][seed // 3 % 3]
    examples, outputs = [(3, 8), (9, 4)][seed // 9]
    layout = tuple("".join(rng.permutation([*axes, *space])) for axes in ("NC", "IO", "NC"))
    x = rng.normal(size=[{"N": examples, "C": 4}.get(axis, 7) for axis in layout[0]])
    kernel = rng.normal(size=[{"I": 4 // groups, "O": outputs}.get(axis, 2) for axis in layout[1]])
    strides, spread, dilation = rng.integers(1, 3, (3, len(space))).tolist()
    padding = rng.integers(-1, 3, (len(space), 2)).tolist()

    def total(x, kernel):
        return jnp.sin(
            lax.conv_general_dilated(x, kernel, strides, padding, spread, dilation, layout, groups)
        ).sum()

    for ours, theirs in zip(*both(jax.grad(total, (0, 1)), x, kernel), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_depthwise_convolution_and_its_gradients_need_none_of_xlas(dtype):
    rng = np.random.default_rng(0)
    x, kernel = (rng.integers(-1, 2, shape).astype(dtype) for shape in [(4, 6, 9, 9), (6, 1, 3, 3)])

    def total(x, kernel):
        return (lax.conv_general_dilated(x, kernel, (2, 2), "SAME", feature_group_count=6) ** 2).sum()

    gradient = jax.grad(total, (0, 1))
    assert "stablehlo.convolution" not in lowered(gradient, x, kernel)
    for ours, theirs in zip(*both(gradient, x, kernel), strict=True):
        assert ours.dtype == dtype and np.array_equal(ours, theirs)  # Small whole numbers are exact.


@pytest.mark.parametrize(
    "formula", ["bti,bto->io", "abci,abcop->iop", "bt,bt->", "bti,tbo->io", "bti,bto->bio"]
)
def test_a_product_is_the_same(formula):
    rng = np.random.default_rng(0)
    sizes = dict(zip("abctiop", rng.integers(2, 6, 7), strict=True))
    pair = [rng.normal(size=[sizes[axis] for axis in each]) for each in formula.split("->")[0].split(",")]
    ours, _ = both(lambda *pair: jnp.einsum(formula, *pair), *pair)
    np.testing.assert_allclose(ours, np.einsum(formula, *pair), atol=1e-4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(12))
def test_a_product_with_a_thin_matrix_is_the_same(seed):
    rng = np.random.default_rng(seed)
    summed = rng.integers(12, 20, 1 + seed % 3).tolist()
    thin, wide = rng.integers(1, 4, 1).tolist(), rng.integers(12, 20, 1 + seed // 6).tolist()
    kept = [thin, wide] if seed % 2 else [wide, thin]
    pair = [rng.integers(-3, 4, summed + sizes).astype(np.float32) for sizes in kept]
    axes = [list(range(len(summed)))] * 2
    product = functools.partial(jnp.tensordot, axes=axes)
    assert "optimization_barrier" in lowered(product, *pair)
    np.testing.assert_array_equal(both(product, *pair)[0], np.tensordot(*pair, axes))


@pytest.mark.slow_after(4)
@pytest.mark.parametrize("is_divided", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "formula", ["tbi,tbop->iop", "tbiq,tbo->iqo", "bi,oi->bo", "bti,bio->bto", "bi,bo->io"]
)
def test_a_product_in_any_precision_is_the_same_for_a_divided_batch_too(formula, dtype, is_divided):
    rng = np.random.default_rng(len(formula))
    sizes = dict(zip("btiopq", rng.permutation(6) + 2, strict=True))
    shapes = [[sizes[axis] for axis in each] for each in formula.split("->")[0].split(",")]
    pair = [rng.integers(-2, 3, shape) for shape in shapes]  # Their sums are exact in bfloat16.
    product = jax.jit(rewritten(functools.partial(jnp.einsum, formula), is_divided))
    result = product(*(each.astype(dtype) for each in pair))
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(int), np.einsum(formula, *pair))


# With JAX 0.10, XLA fails to run some of these if they are asked for a float32 result.
@pytest.mark.slow_after(2)
@pytest.mark.parametrize("is_divided", [False, True])
@pytest.mark.parametrize("formula", ["bqhd,bkhd->bhqk", "io,bti->obt", "oi,bi->ob", "bti,oi->bto"])
def test_a_product_in_bfloat16_has_the_same_gradients_in_any_layout(formula, is_divided):
    rng = np.random.default_rng(0)
    sizes = {"b": 16, "q": 16, "k": 4, "h": 4, "d": 16, "t": 4, "i": 32, "o": 16}
    shapes = [[sizes[axis] for axis in each] for each in formula.split("->")[0].split(",")]
    pair = [rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in shapes]  # Their sums are exact.

    def total(left, right):
        return jnp.abs(jnp.einsum(formula, left, right)).T.astype(jnp.float32).sum()

    function = jax.value_and_grad(total, (0, 1))
    ours, theirs = (jax.jit(each)(*pair) for each in (rewritten(function, is_divided), function))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def products_in_loops(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile().as_text()
    return len(re.findall(r" dot\(.*while/body", program))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_recurrent_layer_has_the_same_gradients_from_fewer_products(seed):
    rng = np.random.default_rng(seed)
    kind, (batch, steps) = [nnx.OptimizedLSTMCell, nnx.LSTMCell][seed % 2], rng.integers(2, 7, 2)
    layer = nnx.RNN(kind(9, 16, rngs=nnx.Rngs(seed)), reverse=seed >= 3, unroll=1 + (seed == 2))
    graph, weights, rest = nnx.split(layer, nnx.Param, ...)

    def total(weights, x):
        return jnp.sin(nnx.merge(graph, weights, rest, copy=True)(x)).sum()

    gradient, x = jax.grad(total, (0, 1)), rng.normal(size=(batch, steps + 2, 9))
    assert_close(*both(gradient, weights, x))
    assert products_in_loops(rewritten(gradient), weights, x) < products_in_loops(gradient, weights, x)


@pytest.mark.parametrize("features", [2, 8])  # With few, the rule for thin matrices applies too.
def test_a_product_leaves_the_loop_at_any_batch_size_if_its_factors_are_kept_anyway(features):
    def total(weight, xs):
        def step(h, x):
            return jnp.tanh(h @ weight + x)[:, :features], h  # The gradient of x is that of the product.

        return (lax.scan(step, xs[0, :, :features], xs)[1] ** 2).sum()

    gradient = jax.grad(total, (0, 1))
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(features, 8)) / 3, rng.normal(size=(5, 64, 8))
    for ours, theirs in zip(*both(gradient, *arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert products_in_loops(rewritten(gradient), *arguments) < products_in_loops(gradient, *arguments)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", ["used twice", "recomputed", "twice over", "by example", "large batch"])
def test_other_loops_have_the_same_gradients(case):
    def step(weight, h, x):
        h = jnp.tanh(h @ weight + x) * jnp.sin(h) * jnp.cos(x)
        return (jnp.tanh(h @ weight.T) if case == "used twice" else h), h

    def total(weight, xs):
        body = functools.partial(jax.checkpoint(step) if case == "recomputed" else step, weight)
        return (lax.scan(body, xs[0], xs)[1] ** 2).sum()

    gradient = jax.grad(total, (0, 1))
    function = {
        "twice over": jax.grad(lambda *both: (gradient(*both)[0] ** 2).sum(), (0, 1)),
        "by example": jax.vmap(gradient, (None, 1)),
    }.get(case, gradient)
    rng = np.random.default_rng(0)
    arguments = rng.normal(size=(8, 8)) / 3, rng.normal(size=(5, 64 if case == "large batch" else 2, 8))
    for ours, theirs in zip(*both(function, *arguments), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if case == "large batch":
        assert products_in_loops(rewritten(function), *arguments) == products_in_loops(function, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5,), (2**15,), (181, 187), (3, 3, 64, 65)])
def test_the_guard_sees_every_element_of_a_gradient(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    trainer = onward.Trainer(np.zeros(shape), lambda w, batch: (w * batch[0]).sum(), optax.sgd(1.0))
    [row] = trainer.fit(values[None], batch_size=1, duration=1, verbose=0)
    assert row["grad_norm"] == pytest.approx(np.linalg.norm(values.astype(float).ravel()), rel=1e-5)

    # At zero, the loss is finite whatever the gradient is.
    trainer = onward.Trainer(np.zeros(shape), lambda w, batch: jnp.sqrt(w + batch[0]).sum(), optax.sgd(1.0))
    for place in (0, values.size // 2, values.size - 1):
        batch = np.ones((1, *shape), np.float32)
        batch.flat[place] = 0
        trainer.step(batch)
    assert trainer.steps_skipped == 3 and not np.any(trainer.model)


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(2, 4, (3, 3), rngs=rngs)
        self.kernels = nnx.Param(jnp.ones((3, 4, 4, 3, 3)))

    def __call__(self, x):
        x = self.first(x).transpose(0, 3, 1, 2)
        return lax.scan(lambda x, kernel: (lax.conv(x, kernel, (1, 1), "SAME"), None), x, self.kernels[...])[
            0
        ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"microbatches": 4}, {"recompute": "first"}, {"microbatches": 2, "devices": 2}], ids=str
)
def test_every_convolution_in_a_loop_has_the_layout_of_the_fast_kernels(options):
    trainer = onward.Trainer(Stack(nnx.Rngs(0)), lambda m, b: m(b) ** 2, optax.sgd(0.1), **options)
    program = lowered_update(trainer, np.ones((8, 5, 5, 2), np.float32)).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program)) == {"b01f_01io->b01f"}


def test_a_convolution_inside_a_shard_map_gets_the_layout_too():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("rows",)), jax.P("rows")

    def total(x, kernel):
        convolve = jax.shard_map(
            lambda x, k: lax.conv(x, k, (1, 1), "SAME"), mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows
        )
        return jnp.sin(convolve(x, kernel)).sum()

    arguments = np.random.default_rng(0).normal(size=(2, 4, 4, 3, 3))
    gradient = jax.grad(total, (0, 1))
    np.testing.assert_allclose(*both(gradient, *arguments), atol=1e-3)
    assert set(re.findall(r"dim_numbers = (.*?)x", lowered(gradient, *arguments))) == {"[b, 0, 1, f]"}


@pytest.mark.slow
def test_a_loss_can_be_debugged_without_jit():
    def train():
        trainer = onward.Trainer(
            np.ones(3), lambda w, x, key: (w * x - jax.random.uniform(key)) ** 2, optax.sgd(0.1)
        )
        trainer.fit(np.ones((4, 3)), batch_size=2, duration=2, verbose=0)
        return trainer.model

    with jax.disable_jit():
        stepwise = train()
    np.testing.assert_allclose(stepwise, train(), rtol=1e-5)
