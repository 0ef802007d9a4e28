"""A U-Net (Ronneberger et al. 2015) that gives one logit for each pixel, and may be guided by clicks."""

import jax
import jax.numpy as jnp
from flax import nnx


class Section(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List(
            [nnx.Conv(n, width, (3, 3), use_bias=False, rngs=rngs) for n in (inputs, width)]
        )
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.95, rngs=rngs) for _ in self.convs])

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return x


class UNet(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs, inputs: int = 4) -> None:
        widths = [width, 2 * width, 4 * width]
        self.down = nnx.List([Section(n, w, rngs) for n, w in zip([inputs, *widths], widths, strict=False)])
        self.narrow = nnx.List([nnx.Linear(2 * w, w, rngs=rngs) for w in widths[1::-1]])
        self.up = nnx.List([Section(w, w, rngs) for w in widths[1::-1]])
        self.head = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for section in self.down[:-1]:
            skips.append(section(x))
            x = nnx.avg_pool(skips[-1], (2, 2), (2, 2))
        x = self.down[-1](x)
        for narrow, section in zip(self.narrow, self.up, strict=True):
            x = section(skips.pop() + jnp.repeat(jnp.repeat(narrow(x), 2, axis=1), 2, axis=2))
        return self.head(x)[..., 0]
