"""PyTorch's ATen operators, written in JAX. Nothing in this package imports PyTorch.

A rule has the name and the arguments of its operator, in all of that operator's overloads. It gets JAX arrays
for tensors, and its results are then cast to the dtypes that PyTorch would give. If the operator has a
`dtype` argument, the first tensor has been cast to that already. An operator without a rule is taken apart
by PyTorch's own decompositions.
"""

from onward.adapters.pytorch.operators import arithmetic, indexing, layers, recurrent, sampling, shapes

RULES = arithmetic.RULES | indexing.RULES | layers.RULES | shapes.RULES
# These take a random key before the operator's own arguments.
RANDOM_RULES = sampling.RULES | layers.RANDOM_RULES | recurrent.RANDOM_RULES
