"""Measures the quality of the GAN's samples after each epoch, and draws them."""

import argparse
import runpy
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import onward

fashion_mnist = runpy.run_path(str(Path(__file__).parent / "../pruning/data.py"))["fashion_mnist"]


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """The squared distance between two Gaussians, each fitted to rows of features."""
    one, other = np.cov(first, rowvar=False), np.cov(second, rowvar=False)
    # The trace of a matrix's square root is the sum of the roots of its eigenvalues.
    overlap = np.sqrt(np.linalg.eigvals(one @ other).real.clip(0)).sum()
    between_means = ((first.mean(0) - second.mean(0)) ** 2).sum()
    return float(between_means + one.trace() + other.trace() - 2 * overlap)


def gaussian_samples(images: np.ndarray, count: int) -> np.ndarray:
    """A baseline that has the mean and the covariance of the real pixels."""
    rows = images.reshape(len(images), -1).astype(np.float64)
    drawn = np.random.default_rng(0).multivariate_normal(rows.mean(0), np.cov(rows, rowvar=False), count)
    return drawn.clip(0, 255).reshape(count, 28, 28)


def sheet(images: np.ndarray) -> np.ndarray:
    return images[:64].reshape(8, 8, 28, 28).swapaxes(1, 2).reshape(8 * 28, 8 * 28)


def report(folder: Path, data_dir: Path | None) -> None:
    train = fashion_mnist("train", data_dir)[:]["x"]
    test = fashion_mnist("t10k", data_dir)[:]["x"]
    judge = onward.load_run(folder / "judge")

    def features_and_logits(model: Any, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = model.features(pixels)
        return features, model.head(features)

    real, _ = judge.predict(test, features_and_logits)
    rows = {
        "Training images": train[: len(test)],
        "A Gaussian fitted to the pixels": gaussian_samples(train, len(test)),
    }
    steps = sorted(int(path.name) for path in (folder / "gan/checkpoints").iterdir())
    steps_per_epoch = len(train) // 64
    for step in [step for step in steps if step % steps_per_epoch == 0]:
        drawn = onward.load_run(folder / "gan", checkpoint=step).predict({"x": test})
        rows[f"The GAN after epoch {step // steps_per_epoch}"] = (drawn[..., 0] + 1) * 127.5

    print("| Images | Fréchet distance | Rarest class |\n| --- | --- | --- |")
    for name, images in rows.items():
        features, logits = judge.predict(images.astype(np.float32), features_and_logits)
        rarest = np.bincount(logits.argmax(-1), minlength=10).min() / len(images)
        print(f"| {name} | {frechet_distance(features, real):.1f} | {rarest:.1%} |")

    figure = Figure((8, 4.4), layout="constrained")
    last = list(rows)[-1]
    for axes, name in zip(figure.subplots(1, 2), ["Training images", last], strict=True):
        axes.imshow(sheet(rows[name]), cmap="gray", vmin=0, vmax=255)
        axes.set_title(name)
        axes.set_axis_off()
    figure.savefig(folder / "results.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data-dir", type=Path)
    arguments, _ = parser.parse_known_args()  # The others are for training.
    report(arguments.folder, arguments.data_dir)
