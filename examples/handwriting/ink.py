"""What happens to ink on its way to the model: `normalise` always, and the rest in training.

Ink is an array with a row for each point: x, y (upward), and 1 where the pen lifts after it.
"""

from typing import Any

import numpy as np

Example = dict[str, Any]


def normalise(example: Example) -> Example:
    """Centres the ink and gives it a height of 2, so that any tablet's coordinates will do."""
    ink = np.array(example["x"], np.float32)
    if ink.shape[1:] != (3,) or not len(ink):
        raise ValueError(f"Ink needs one or more rows of (x, y, lift), but its shape is {ink.shape}.")
    low, high = ink[:, :2].min(0), ink[:, :2].max(0)
    ink[:, :2] = (ink[:, :2] - (low + high) / 2) * 2 / ((high - low)[1] or 1)
    return example | {"x": ink}


def distort(example: Example, rng: np.random.Generator, tilt: float) -> Example:
    """Bends, stretches, slants and tilts the page."""
    points, lifts = np.hsplit(example["x"], [2])
    waves = np.sin(points[:, None] * rng.normal(0, 2, (2, 2)) + rng.uniform(0, 2 * np.pi, (2, 2)))
    points = points + (waves * rng.normal(0, 0.1, (2, 2))).sum(-1)
    points = points @ (np.eye(2) + rng.normal(0, [[0.15, tilt], [0.2, 0.07]]))
    return example | {"x": np.hstack([points, lifts], dtype=np.float32)}


def restroke(digit: Example, rng: np.random.Generator) -> Example:
    """Drops, cuts, reverses, reorders and joins strokes, since that is where writers differ most."""
    strokes = np.split(digit["x"][:, :2], np.flatnonzero(digit["x"][:-1, 2]) + 1)
    if len(strokes) > 1 and rng.random() < 0.15:
        strokes.pop(np.argmin([len(stroke) for stroke in strokes]))
    if rng.random() < 0.5:
        parts = [part for stroke in strokes for part in np.split(stroke, [rng.integers(len(stroke))])]
        strokes = [part[::-1] if rng.random() < 0.5 else part for part in parts if len(part)]
        if rng.random() < 0.5:
            rng.shuffle(strokes)
    ink = np.pad(np.concatenate(strokes), [(0, 0), (0, 1)])
    ink[np.cumsum([len(stroke) for stroke in strokes]) - 1, 2] = rng.random() < 0.7
    ink[-1, 2] = 1
    return digit | {"x": ink}


def another_hand(example: Example, rng: np.random.Generator) -> Example:
    return distort(normalise(restroke(example, rng)), rng, tilt=0.15)
