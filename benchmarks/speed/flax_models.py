"""The models in Flax NNX, for the hand-written loops and for Onward."""

import jax
from flax import nnx

from benchmarks.speed.jobs import DROPOUT
from examples.language_model.model import GPT


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden, self.head = nnx.Linear(784, 256, rngs=rngs), nnx.Linear(256, 10, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.hidden(images.reshape(-1, 784) / 255))))


class ConvNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        sizes = [(1, 32), (32, 64), (64, 64)]
        self.convs = nnx.List([nnx.Conv(*size, (3, 3), use_bias=False, rngs=rngs) for size in sizes])
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.9, rngs=rngs) for _, width in sizes])
        self.head = nnx.Linear(7 * 7 * 64, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.reshape(-1, 28, 28, 1) / 255
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
            x = nnx.max_pool(x, (2, 2), (2, 2)) if x.shape[1] > 7 else x
        return self.head(x.reshape(len(x), -1))


class BiLSTM(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.lstm = nnx.Bidirectional(*(nnx.RNN(nnx.OptimizedLSTMCell(3, 128, rngs=rngs)) for _ in range(2)))
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, ink: jax.Array, mask: jax.Array) -> jax.Array:
        return self.head(self.lstm(ink, seq_lengths=mask.sum(1)).mean(1, where=mask[..., None]))


def build(name: str) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return (
        GPT(4, 4, 128, 64, rngs)
        if name == "gpt"
        else {"mlp": MLP, "conv": ConvNet, "lstm": BiLSTM}[name](rngs)
    )
