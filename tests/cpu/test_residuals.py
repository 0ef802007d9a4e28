"""A loop that recomputes some of its residuals has the same gradients, and stores fewer arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import onward
from onward.cpu.rewrite import rewritten
from tests.support import assert_close, count_stacked, lowered_update

pytestmark = pytest.mark.real_compiler

STEPS = 11  # No other axis has this size.


def check_results(function, *arguments, tolerance=1e-5, is_divided=False):
    """Compares the results with JAX's own, and returns how many fewer arrays the loops fill."""
    tuned = jax.jit(rewritten(function, is_divided))
    plain = jax.jit(function)
    for ours, theirs in zip(*(jax.tree.leaves(each(*arguments)) for each in (tuned, plain)), strict=True):
        assert ours.dtype == theirs.dtype
        expected = np.asarray(theirs, np.float32)
        largest = np.abs(expected).max()
        assert largest > 0
        np.testing.assert_allclose(np.asarray(ours, np.float32), expected, atol=tolerance * largest)
    return count_stacked(plain.lower(*arguments), STEPS) - count_stacked(tuned.lower(*arguments), STEPS)


def gradient_of(cell, layers=1, **options):
    """`cell(weight, scale, h, x)` gives the next state. Every layer has the same weights."""

    def total(weight, scale, xs):
        def step(h, x):
            h = cell(weight, scale, h, x)
            return h, h

        for _ in range(layers):
            _, xs = lax.scan(step, xs[0], xs, **options)
        return jnp.sin(xs).sum()

    return jax.grad(total, (0, 1, 2))


def arguments_for(rng, dtype=jnp.float32):
    batch, width = rng.integers(2, 9, 2)
    shapes = [(width, width), (1, width), (STEPS, batch, width)]
    return [jnp.asarray(rng.normal(size=shape) / 2, dtype) for shape in shapes]


def gated(weight, scale, h, x):
    keep = jax.nn.sigmoid(h @ weight + x)
    return keep * h + (1 - keep) * jnp.tanh(scale * x)


UNARY = [jnp.tanh, jax.nn.sigmoid, jax.nn.relu, jax.nn.gelu, jnp.abs, jnp.sin, jnp.square, jax.nn.softmax]
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: jnp.where(a > b, a, b / 2)]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(24))
def test_a_random_cell_has_the_same_gradients_from_fewer_arrays(seed):
    def cell(weight, scale, h, x):
        choices = np.random.default_rng(seed)
        values = [h, x, scale * x, h @ weight]
        for _ in range(6):
            joined = choices.choice(BINARY)(values[-1], values[choices.integers(len(values))])
            values.append(choices.choice(UNARY)(joined))
        return jnp.tanh(values[-1] + values[2] + values[3]) * jax.nn.sigmoid(x)

    gradient = gradient_of(cell, layers=1 + (seed % 3 == 1), reverse=seed % 2 == 1)
    assert check_results(gradient, *arguments_for(np.random.default_rng(seed)), is_divided=seed % 5 == 0) > 0


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "case", ["constant", "bfloat16", "unrolled", "by example", "twice over", "in a loop"]
)
def test_other_kinds_of_loops_have_the_same_gradients(case):
    def scaled(weight, scale, h, x):
        return jnp.square(jnp.tanh(h @ weight + x) * scale)  # The square's operand needs the scale.

    def sum_of_squares(*arguments):
        return jnp.square(gradient(*arguments)[0]).sum()

    def for_each_example(weight, scale, xs):
        return lax.map(lambda x: gradient(weight, scale, x[:, None]), xs.swapaxes(0, 1))

    gradient = gradient_of(gated)
    functions = {
        "constant": gradient_of(scaled),
        "bfloat16": gradient,
        "unrolled": gradient_of(gated, unroll=3),
        "by example": lambda w, s, xs: jax.vmap(gradient, (None, None, 1))(w, s, xs[:, :, None]),
        "twice over": jax.grad(sum_of_squares, (0, 1, 2)),
        "in a loop": for_each_example,
    }
    dtype, tolerance = (jnp.bfloat16, 0.03) if case == "bfloat16" else (jnp.float32, 1e-5)
    arguments = arguments_for(np.random.default_rng(0), dtype)
    saved = check_results(functions[case], *arguments, tolerance=tolerance)
    assert saved > 0 or case == "unrolled"  # The rows of an unrolled loop have another shape.


@pytest.mark.parametrize(
    ("read", "derive", "saved"),
    [
        (jnp.add, jnp.square, 1),
        (jnp.matmul, jnp.square, 0),
        (jnp.add, jnp.cumsum, 0),
        (lambda row, mask: lax.select(mask, row, -row), lambda row: row > 0.1, 0),
    ],
    ids=["elementwise", "operand of a product", "not elementwise", "comparison"],
)
def test_only_elementwise_arithmetic_is_repeated(read, derive, saved):
    def write(x):
        row = jnp.tanh(x)
        return row, derive(row).reshape(row.shape)

    def function(xs):
        return lax.map(lambda rows: read(*rows), lax.map(write, xs))

    xs = np.random.default_rng(0).normal(size=(STEPS, 4, 4)).astype(np.float32)
    assert check_results(function, xs) == saved


# On several devices, the rule for sums also stores the gradient of the gates.
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("devices", "saved"), [(1, 6), (2, 5)])
def test_an_lstm_stores_fewer_arrays_unless_the_rewrites_are_off(devices, saved):
    batch = np.random.default_rng(0).normal(size=(32, STEPS, 3)).astype(np.float32)
    trainers = []
    for is_on in (True, False):
        model = nnx.RNN(nnx.OptimizedLSTMCell(3, 4, rngs=nnx.Rngs(0)))
        options = {"devices": devices, "cpu_rewrites": is_on}
        trainers.append(onward.Trainer(model, lambda m, b: m(b) ** 2, optax.sgd(0.1), **options))
    tuned, plain = (count_stacked(lowered_update(trainer, batch), STEPS) for trainer in trainers)
    assert plain - tuned == saved
    for trainer in trainers:
        trainer.step(batch)
    assert_close(trainers[0].model, trainers[1].model)
