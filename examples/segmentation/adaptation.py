"""Follows one object through a video from its first mask, after Voigtlaender and Leibe (2017)."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from PIL import Image
from resnet import Segmenter
from scipy import ndimage

import onward

IGNORED = 255
Batch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Settings:
    size: int = 224  # Frames are reduced to about this on their shorter side.
    first_steps: int = 120  # On the first frame alone.
    first_lr: float = 1e-3
    online_steps: int = 5  # For each later frame. Every fifth is on that frame, and the rest on the first.
    online_lr: float = 3e-4
    online_weight: float = 0.05
    confidence: float = 0.97
    erosion: float = 0.015  # This and the next are shares of the height.
    distance: float = 0.1


def pretrained(weights: str, settings: Settings) -> onward.Trainer:
    trainer = onward.Trainer(
        Segmenter,
        onward.losses.Segmentation(hardest=0.25, ignore_label=IGNORED, metrics=[]),
        onward.optimizer("adam", settings.first_lr, groups={"backbone": {"lr_factor": 0.2}}),
        freeze=["backbone/conv1", "backbone/bn1", "backbone/layer1"],
        freeze_batchnorm=True,
    )
    trainer.warm_start(weights, rename={"": "backbone"}, layout="torch")
    return trainer


def variations(frame: np.ndarray, mask: np.ndarray) -> Iterator[Batch]:
    """The first frame, without end: flipped, turned, zoomed, shifted and lit anew."""
    rng, size = np.random.default_rng(0), np.array(mask.shape[::-1])
    while True:
        angle, zoom = rng.normal(0, 0.1), np.exp(rng.uniform(-0.35, 0.35))
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        matrix = zoom * turn * [rng.choice([1, -1]), 1]
        affine = np.c_[matrix, size * rng.uniform(0.4, 0.6, 2) - matrix @ size / 2].ravel()
        warp = tuple(size), Image.Transform.AFFINE, tuple(affine)
        x = Image.fromarray(frame).transform(*warp, Image.Resampling.BILINEAR)
        y = Image.fromarray(mask.astype(np.uint8)).transform(*warp, fillcolor=IGNORED)
        yield batch_of(255 * (np.asarray(x) / 255) ** np.exp(rng.normal(0, 0.2)), np.asarray(y))


def batch_of(frame: np.ndarray, labels: np.ndarray) -> Batch:
    return {"x": frame[None].astype(np.float32), "y": labels[None].astype(np.uint8)}


def chances(trainer: onward.Trainer, frame: np.ndarray) -> np.ndarray:
    """Each pixel's probability of being the object's."""
    return (1 + np.tanh(trainer.predict({"x": frame[None].astype(np.float32)})[0] / 2)) / 2


def fine_tune(trainer: onward.Trainer, start: Segmenter, first: Iterator[Batch], settings: Settings) -> None:
    trainer.model = start
    trainer.reset_optimizer()
    for step in range(settings.first_steps):
        trainer.step(next(first), lr=settings.first_lr * (1 - step / settings.first_steps))


def far_from(mask: np.ndarray, settings: Settings) -> np.ndarray | None:
    """The pixels far from the eroded mask, or `None` if nothing is left of it: the object is lost."""
    core = ndimage.distance_transform_edt(mask) > settings.erosion * len(mask)
    return ndimage.distance_transform_edt(~core) > settings.distance * len(mask) if core.any() else None


def adapt(
    trainer: onward.Trainer, first: Iterator[Batch], frames: np.ndarray, mask: np.ndarray, settings: Settings
) -> Iterator[np.ndarray]:
    """Yields each frame's chances, after learning from what is plain to see in that frame."""
    for frame in frames:
        chance, far = chances(trainer, frame), far_from(mask, settings)
        if far is not None:
            own = batch_of(frame, np.select([far, chance > settings.confidence], [0, 1], IGNORED))
            for step in range(settings.online_steps):
                batch, weight = (next(first), 1.0) if step % 5 else (own, settings.online_weight)
                trainer.step(batch, lr=settings.online_lr, loss_weight=weight)
            chance = chances(trainer, frame) * ~far
        mask = chance > 0.5
        yield chance
