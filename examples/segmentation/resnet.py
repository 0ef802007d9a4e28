"""ResNet-18's first three stages under timm's names, and a light decoder with a logit for each pixel."""

import jax
import jax.numpy as jnp
from flax import nnx

MEAN, SPREAD = (123.7, 116.3, 103.5), (58.4, 57.1, 57.4)  # Of ImageNet's colours.


def conv(inputs: int, width: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # PyTorch pads both sides alike, and Flax's "SAME" doesn't when it strides.
    return nnx.Conv(inputs, width, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, width: int, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(inputs, width, 3, width // inputs, rngs), nnx.BatchNorm(width, rngs=rngs)
        self.conv2, self.bn2 = conv(width, width, 3, 1, rngs), nnx.BatchNorm(width, rngs=rngs)
        shortcut = (
            [conv(inputs, width, 1, 2, rngs), nnx.BatchNorm(width, rngs=rngs)] if width > inputs else []
        )
        self.downsample = nnx.List(shortcut)

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + change)


class ResNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3 = (
            nnx.List([Block(inputs, width, rngs), Block(width, width, rngs)])
            for inputs, width in [(64, 64), (64, 128), (128, 256)]
        )

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        x = nnx.relu(self.bn1(self.conv1((images - jnp.array(MEAN)) / jnp.array(SPREAD))))
        stages = [nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])]
        for first, second in (self.layer1, self.layer2, self.layer3):
            stages.append(second(first(stages[-1])))
        return stages[1:]


class Segmenter(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.backbone = ResNet(rngs)
        self.taps = nnx.List([nnx.Linear(width, 32, rngs=rngs) for width in (64, 128, 256)])
        self.head = nnx.Conv(32, 1, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        tapped = [tap(stage) for tap, stage in zip(self.taps, self.backbone(images), strict=True)]
        merged = sum(jax.image.resize(x, tapped[0].shape, "bilinear") for x in tapped)
        return jax.image.resize(self.head(nnx.relu(merged))[..., 0], images.shape[:3], "bilinear")
