"""The 1,797 handwritten digits that come with scikit-learn, 8 by 8 pixels each."""

import numpy as np
from sklearn.datasets import load_digits

SPLITS = {"train": slice(0, 1257), "val": slice(1257, 1437), "test": slice(1437, None)}


def digits(split: str) -> dict[str, np.ndarray]:
    source = load_digits()
    rows = np.random.default_rng(0).permutation(len(source.target))[SPLITS[split]]
    return {"x": source.images[rows, :, :, None].astype(np.float32) / 16, "y": source.target[rows]}
