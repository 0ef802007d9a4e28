"""Which weights the loss doesn't depend on at all, as opposed to those whose gradient happens to be zero."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from onward.trees import Arrays


def noting_reach(params: Arrays, reached: set[str]) -> Arrays:
    """`params` as they are. Tracing the backward pass adds to `reached`, and nothing to the program."""

    @jax.custom_vjp
    def identity(params: Arrays) -> Arrays:
        return params

    def forward(params: Any) -> tuple[Arrays, None]:
        return {name: primal.value for name, primal in params.items()}, None

    def backward(_: None, gradients: Any) -> tuple[Any]:
        reached.update(name for name, each in gradients.items() if not isinstance(each, SymbolicZero))
        return (gradients,)

    identity.defvjp(forward, backward, symbolic_zeros=True)
    return identity(params)
