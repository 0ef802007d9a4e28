"""A perceptron with two hidden layers. It knows nothing of targeted dropout, which is a setting."""

import jax
from flax import nnx


class MLP(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs, dropout: float = 0.0) -> None:
        self.first = nnx.Linear(28 * 28, width, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, 10, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(images.shape[0], -1) / 255
        for layer in (self.first, self.second):
            x = self.dropout(nnx.relu(layer(x)))
        return self.head(x)
