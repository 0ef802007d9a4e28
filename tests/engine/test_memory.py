"""What the compiler reserves, which doesn't depend on the machine's load. `benchmarks/memory.py` runs it."""

import numpy as np
import optax
import pytest
from flax import nnx

import onward
from tests.support import lowered_update


class Block(nnx.Module):
    def __init__(self, kind, rngs):
        self.layer = nnx.Linear(8, 8, rngs=rngs) if kind == "dense" else nnx.Conv(8, 8, 3, rngs=rngs)
        self.again = nnx.Linear(8, 8, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return x + self.again(nnx.gelu(self.layer(nnx.gelu(x))))


@pytest.mark.slow
@pytest.mark.real_compiler
@pytest.mark.parametrize("kind", ["dense", pytest.param("conv", marks=pytest.mark.slow)])
def test_microbatches_and_recomputation_each_need_a_third_of_the_memory_or_less(kind):
    model, batch = nnx.Sequential(*(Block(kind, nnx.Rngs(i)) for i in range(16))), np.ones((64, 512, 8), "f4")

    def reserved(**options):
        trainer = onward.Trainer(model, lambda m, b: m(b) ** 2, optax.sgd(0.1), **options)
        compiled = lowered_update(trainer, batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    whole = reserved()
    assert whole >= 3 * reserved(microbatches=8)
    assert whole >= 3 * reserved(recompute="layers/*")
