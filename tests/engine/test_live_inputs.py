"""`live_inputs` rests on JAX's `dce_jaxpr`, which is not a stable name."""

import jax
import jax.numpy as jnp

from onward.engine.flops import live_inputs


def test_dce_jaxpr_finds_the_inputs_that_the_results_depend_on():
    @jax.jit
    def program(used, discarded, ignored, returned):
        jnp.sin(discarded)
        return 2 * used, returned

    traced = jax.make_jaxpr(program)(1.0, 2.0, 3.0, 4.0)
    assert live_inputs(traced.jaxpr) == [True, False, False, True]
