"""The CPU's rules find operations by the names of JAX's primitives, which JAX doesn't promise to keep.

A rule whose name is gone would never apply, and training would only get slower. These tests fail instead.
"""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas
from jax.extend import core
from jax.sharding import PartitionSpec

from onward.cpu import layouts, parts, rewrite, scans


def pooling_gradient(x):
    return jax.grad(lambda images: nnx.max_pool(images, (2, 2), (2, 2)).sum())(x[None, :, :, None])


def sharded(x):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    return jax.shard_map(jnp.sin, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec())(x)


def copied_by_pallas(x):
    def kernel(source, target):
        target[...] = source[...]

    return pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


# For each name, a function of a square matrix whose trace has that primitive.
EMITTERS = {
    "conv_general_dilated": lambda x: lax.conv(x[None, None], x[None, None], (1, 1), "SAME"),
    "dot_general": lambda x: x @ x,
    "select_and_scatter_add": pooling_gradient,
    "scan": lambda x: lax.map(jnp.sin, x),
    "random_bits": lambda x: jax.random.uniform(jax.random.key(0)),
    "random_fold_in": lambda x: jax.random.fold_in(jax.random.key(0), 1),
    "random_split": lambda x: jax.random.split(jax.random.key(0)),
    "shard_map": sharded,
    "pallas_call": copied_by_pallas,
    "pure_callback": lambda x: jax.pure_callback(abs, x, x),
    "ffi_call": lambda x: jax.ffi.ffi_call("name", x)(x),
    # The rule for `scan` also looks for these in the loop's body.
    "reshape": jnp.ravel,
    "broadcast_in_dim": lambda x: jnp.broadcast_to(x, (2, 4, 4)),
    "reduce_sum": jnp.sum,
    "add_any": jax.grad(lambda x: (jnp.sin(x) * x).sum()),
    "transpose": lambda x: x.T,
}


def primitive_names(jaxpr):
    names = {equation.primitive.name for equation in jaxpr.eqns}
    for inner in core.subjaxprs(jaxpr):
        names |= primitive_names(inner)
    return names


@pytest.mark.parametrize("name", EMITTERS)
def test_jax_still_emits_the_primitive(name):
    traced = jax.make_jaxpr(EMITTERS[name])(jnp.ones((4, 4)))
    assert name in primitive_names(traced.jaxpr)


def test_the_operations_that_keep_a_layout_still_exist():
    known = {each.name for each in vars(core.primitives).values() if isinstance(each, core.Primitive)}
    known |= {each.name for each in vars(lax).values() if isinstance(each, core.Primitive)}
    if jax.__version_info__ < (0, 12):
        known.add("one_minus_square")  # Newer versions use it for the derivative of tanh.
    assert {*layouts.ELEMENTWISE, *layouts.WINDOWED, *layouts.CALLS} <= known


@pytest.mark.parametrize("activation", [lax.tanh, lax.logistic])
def test_the_gradient_of_a_gate_has_only_operations_that_are_known_as_elementwise(activation):
    def gradient(x):
        return jax.vjp(activation, x)[1](x)

    assert primitive_names(jax.make_jaxpr(gradient)(jnp.ones(4)).jaxpr) <= layouts.ELEMENTWISE


def test_every_rules_name_is_checked():
    names = {*rewrite._RULES, *rewrite._DIVIDED_RULES, *rewrite._RULES_WITHIN, *scans._LINEAR}
    names.update(parts.CALLS_OF_OTHER_CODE)
    for rules in rewrite._RULES_WITHIN.values():
        names.update(rules)
    assert names <= EMITTERS.keys()


def test_jax_still_makes_devices_for_the_parts_of_a_batch():
    devices = parts.devices_for(2)
    assert len(devices) == 2
    assert not set(devices) & set(jax.devices())
