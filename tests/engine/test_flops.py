import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onward.engine.flops import count_flops


def flops_of(function, *arguments):
    return count_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def test_products_count_as_xla_counts_them():
    rng = np.random.default_rng(0)
    for formula in ("ij,jk->ik", "bij,bjk->bik", "bij,ijk->bk", "ij,j->i"):
        sizes = dict(zip("bijk", rng.integers(2, 9, 4), strict=True))
        arrays = [
            np.ones([sizes[axis] for axis in axes], np.float32) for axes in formula.split("->")[0].split(",")
        ]
        product = jax.jit(lambda *arrays, formula=formula: jnp.einsum(formula, *arrays))
        assert flops_of(product, *arrays) == product.lower(*arrays).cost_analysis()["flops"]


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 2)])
def test_a_convolution_and_its_gradients_count_by_the_formula(stride, groups):
    def convolve(x, kernel):
        axes = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=axes, feature_group_count=groups
        ).sum()

    arrays = np.ones((5, 8, 8, 4), np.float32), np.ones((3, 3, 4 // groups, 6), np.float32)
    forward = 2 * 5 * (8 // stride) ** 2 * 6 * 9 * 4 // groups
    assert flops_of(convolve, *arrays) == forward
    assert flops_of(jax.value_and_grad(convolve, (0, 1)), *arrays) == 3 * forward


def test_a_loop_counts_each_round_a_branch_its_larger_side_and_dead_code_nothing():
    def program(x):
        x @ x
        x = jax.lax.scan(lambda x, _: (x @ x, None), x, length=7)[0]
        return jax.lax.cond(x[0, 0] > 0, lambda: x @ x @ x, lambda: x @ x)

    assert flops_of(program, np.ones((4, 4), np.float32)) == (7 + 2) * 2 * 4**3
