"""A GPT over bytes: pre-norm blocks, learned positions, and one matrix for both embedding and output."""

import jax
from flax import nnx

BYTES = 256
small = nnx.initializers.normal(0.02)


class Block(nnx.Module):
    def __init__(self, heads: int, width: int, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int) -> nnx.Linear:
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=small, rngs=rngs)

        self.heads = heads
        self.attention_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.qkv, self.mix = linear(width, 3 * width), linear(width, width)
        self.mlp_norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], is_causal=True)
        x += self.mix(attended.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, layers: int, heads: int, width: int, context: int, rngs: nnx.Rngs) -> None:
        self.context = context
        self.tokens = nnx.Embed(BYTES, width, embedding_init=small, rngs=rngs)
        self.positions = nnx.Embed(context, width, embedding_init=small, rngs=rngs)
        self.blocks = nnx.List([Block(heads, width, rngs) for _ in range(layers)])
        self.norm = nnx.LayerNorm(width, use_bias=False, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = self.tokens(text.astype(int)) + self.positions.embedding[: text.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))
