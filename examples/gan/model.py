"""A small DCGAN for 28 by 28 grey images, its two losses, and a classifier that judges its samples."""

import jax
import jax.numpy as jnp
from flax import nnx

import onward

NOISE = 64


def scaled(pixels: jax.Array) -> jax.Array:
    """Turns bytes into the range of the generator's tanh, with an axis for the one channel."""
    return pixels[..., None] / 127.5 - 1


class Generator(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.project = nnx.Linear(NOISE, 7 * 7 * 2 * width, use_bias=False, rngs=rngs)
        self.norm1 = nnx.BatchNorm(2 * width, momentum=0.9, rngs=rngs)
        self.up1 = nnx.ConvTranspose(2 * width, width, (4, 4), (2, 2), use_bias=False, rngs=rngs)
        self.norm2 = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.up2 = nnx.ConvTranspose(width, 1, (4, 4), (2, 2), rngs=rngs)

    def __call__(self, noise: jax.Array) -> jax.Array:
        x = self.project(noise).reshape(noise.shape[0], 7, 7, -1)
        x = self.up1(nnx.relu(self.norm1(x)))
        x = self.up2(nnx.relu(self.norm2(x)))
        return jnp.tanh(x)


class Encoder(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.conv1 = nnx.Conv(1, width, (4, 4), (2, 2), rngs=rngs)
        self.conv2 = nnx.Conv(width, 2 * width, (4, 4), (2, 2), rngs=rngs)
        self.outputs = 7 * 7 * 2 * width

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.leaky_relu(self.conv1(images), 0.2)
        x = nnx.leaky_relu(self.conv2(x), 0.2)
        return x.reshape(x.shape[0], self.outputs)


class GAN(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.generator = Generator(width, rngs)
        encoder = Encoder(width // 2, rngs)  # A stronger critic wins so easily that the generator stalls.
        self.critic = nnx.Sequential(encoder, nnx.Linear(encoder.outputs, 1, rngs=rngs))


class Judge(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.encoder = Encoder(width, rngs)
        self.hidden = nnx.Linear(self.encoder.outputs, 64, rngs=rngs)
        self.head = nnx.Linear(64, 10, rngs=rngs)

    def features(self, pixels: jax.Array) -> jax.Array:
        return nnx.leaky_relu(self.hidden(self.encoder(scaled(pixels))), 0.2)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.head(self.features(pixels))


def draw(model: GAN, batch: dict[str, jax.Array], key: jax.Array) -> jax.Array:
    """Generates as many images as the batch has."""
    return model.generator(jax.random.normal(key, (batch["x"].shape[0], NOISE)))


def critic_loss(model: GAN, batch: dict[str, jax.Array], key: jax.Array) -> tuple[jax.Array, dict]:
    real = model.critic(scaled(batch["x"]))[:, 0]
    fake = model.critic(draw(model, batch, key))[:, 0]
    accuracy = jnp.stack([real > 0, fake < 0], axis=1)
    return nnx.softplus(-real) + nnx.softplus(fake), {"accuracy": accuracy}


def generator_loss(model: GAN, batch: dict[str, jax.Array], key: jax.Array) -> tuple[jax.Array, dict]:
    images = draw(model, batch, key)
    # Evaluation gets the same key each time, so its samples show the same noise as training goes on.
    samples = onward.images((images + 1) / 2, limit=32)
    return nnx.softplus(-model.critic(images)[:, 0]), {"samples": samples}
