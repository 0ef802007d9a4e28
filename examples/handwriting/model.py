"""A stack of LSTMs over pen points, with one label for a digit or three for each point of a line."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import onward

Arrays = dict[str, jax.Array]


def features(ink: jax.Array) -> jax.Array:
    """Each point's x, y and lift, whether the pen was up before, the move to it, and its direction."""
    before = jnp.concatenate([ink[:, :1].at[..., 2].set(1), ink[:, :-1]], axis=1)
    move = ink[..., :2] - before[..., :2]
    direction = move / (jnp.linalg.norm(move, axis=-1, keepdims=True) + 0.02)
    return jnp.concatenate([ink, before[..., 2:], 3 * move, direction], axis=-1)


class Encoder(nnx.Module):
    def __init__(self, width: int, layers: int, directions: int, rngs: nnx.Rngs) -> None:
        def layer(inputs: int) -> nnx.Module:
            lstms = [nnx.RNN(nnx.OptimizedLSTMCell(inputs, width, rngs=rngs)) for _ in range(directions)]
            return nnx.Bidirectional(*lstms) if directions == 2 else lstms[0]

        self.layers = nnx.List([layer(directions * width if depth else 8) for depth in range(layers)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        for layer in self.layers:
            # With the lengths, the backward LSTM starts at the last real point, and not in the padding.
            x = self.dropout(layer(x, seq_lengths=mask.sum(1)))
        return x


class DigitReader(nnx.Module):
    def __init__(self, width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(width, layers, 2, rngs)
        self.head = nnx.Linear(2 * width, 10, rngs=rngs)

    def __call__(self, ink: jax.Array, mask: jax.Array) -> jax.Array:
        return self.head(self.encoder(features(ink), mask).mean(1, where=mask[..., None]))


class LineReader(nnx.Module):
    """Logits for each point: its `character`, whether that `end`s there, and whether a `word` begins."""

    def __init__(self, width: int, layers: int, directions: int, words: bool, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(width, layers, directions, rngs)
        self.character = nnx.Linear(directions * width, 10, rngs=rngs)
        flags = ("end", "word") if words else ("end",)
        self.flags = nnx.Dict({name: nnx.Linear(directions * width, 1, rngs=rngs) for name in flags})

    def __call__(self, ink: jax.Array, mask: jax.Array) -> Arrays:
        # Each x is counted from the right edge of the ink before it, so lines may be of any length.
        edge = jax.lax.cummax(jnp.concatenate([ink[:, :1, 0], ink[:, :-1, 0]], axis=1), axis=1)
        x = self.encoder(features(ink).at[..., 0].subtract(edge), mask)
        return {"character": self.character(x)} | {name: head(x)[..., 0] for name, head in self.flags.items()}


def read_line(model: LineReader, batch: Arrays) -> Arrays:
    return model(batch["x"], batch["x_mask"]) | {"length": batch["x_mask"].sum(1)}


def line_loss(model: LineReader, batch: Arrays) -> tuple[object, dict[str, object]]:
    real = batch["x_mask"]
    logits = model(batch["x"], real)
    characters = logits.pop("character")
    loss = onward.mean(optax.softmax_cross_entropy_with_integer_labels(characters, batch["character"]), real)
    metrics = {"character_accuracy": onward.mean(characters.argmax(-1) == batch["character"], real)}
    for name, logit in logits.items():
        loss += 5 * onward.mean(
            optax.sigmoid_binary_cross_entropy(logit, batch[name]), real
        )  # They are rare.
        found, wanted = (logit > 0) & real, batch[name] & real
        metrics[f"{name}_iou"] = onward.mean(found & wanted, found | wanted)
    return loss, metrics
