"""A small convolutional backbone, under one head that tells rotations or under a linear probe per layer."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import nnx

Arrays = dict[str, jax.Array]
LAYERS = [(16, 1), (32, 2), (64, 2), (64, 1), (64, 2)]  # Each one's channels and stride.
he = nnx.initializers.he_normal()  # Keeps an untrained backbone's features from fading with depth.


class Backbone(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.layers, inputs = nnx.List(), 1
        for width, stride in LAYERS:
            conv = nnx.Conv(inputs, width, (3, 3), stride, use_bias=False, kernel_init=he, rngs=rngs)
            self.layers.append(nnx.Sequential(conv, nnx.BatchNorm(width, momentum=0.9, rngs=rngs), nnx.relu))
            inputs = width

    def __call__(self, images: jax.Array) -> Arrays:
        x = images.reshape(-1, 28, 28, 1) / 255
        features = {"pixels": x}
        for number, layer in enumerate(self.layers, 1):
            features[f"layer{number}"] = x = layer(x)
        return features


class RotationNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(rngs)
        self.head = nnx.Linear(LAYERS[-1][0], 4, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        *_, last = self.backbone(images).values()
        return self.head(last.mean((1, 2)))


def rotation_loss(model: RotationNet, batch: Arrays, key: jax.Array) -> tuple[jax.Array, Arrays]:
    """Turns each image by 0 to 3 quarters, and asks by how many. It never reads a label."""
    rotations = jnp.stack([jnp.rot90(batch["x"], quarters, (1, 2)) for quarters in range(4)], axis=1)
    turns = jax.random.randint(key, (len(rotations),), 0, 4)
    logits = model(rotations[jnp.arange(len(turns)), turns])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, turns)
    return errors, {"accuracy": logits.argmax(-1) == turns}


def pooled(x: jax.Array) -> jax.Array:
    """Averaged down to at most 1,024 numbers, so that no layer's probe wins by its size."""
    side = min(x.shape[1], math.isqrt(1024 // x.shape[3]))
    return jax.image.resize(x, (x.shape[0], side, side, x.shape[3]), "linear").reshape(x.shape[0], -1)


class Probes(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.backbone = Backbone(rngs)
        self.heads = nnx.Dict()
        for name, x in nnx.eval_shape(lambda net: net(jnp.zeros((1, 28, 28))), self.backbone).items():
            size = jax.eval_shape(pooled, x).shape[1]
            # Standardising keeps a head linear, and lets one rate suit features of any scale.
            norm = nnx.BatchNorm(size, momentum=0.9, use_bias=False, use_scale=False, rngs=rngs)
            linear = nnx.Linear(size, 10, kernel_init=nnx.initializers.zeros, rngs=rngs)
            self.heads[name] = nnx.Sequential(norm, linear)

    def __call__(self, images: jax.Array) -> Arrays:
        return {name: self.heads[name](pooled(x)) for name, x in self.backbone(images).items()}


def probe_loss(model: Probes, batch: Arrays) -> tuple[jax.Array, Arrays]:
    """The heads share no weight that is trained, so their sum trains each as if it were alone."""
    loss, metrics = jnp.zeros(()), {}
    for name, logits in model(batch["x"]).items():
        loss += optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])
        hits = jax.lax.top_k(logits, 5)[1] == batch["y"][:, None]
        metrics |= {f"{name}/top1": hits[:, 0], f"{name}/top5": hits.any(-1)}
    return loss, metrics
