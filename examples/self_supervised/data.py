"""Fashion-MNIST: 60,000 training and 10,000 test images of clothes, 28 by 28 grey pixels each."""

import math
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import onward

COMMIT = "b2617bb6d3ffa2e429640350f613e3291e10b141"
URL = f"https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/{COMMIT}/data/fashion"
SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


def fashion_mnist(part: str, share: float = 1.0, data_dir: Path | None = None) -> dict[str, np.ndarray]:
    """`val` is the last tenth of the training file. A `share` below 1 keeps as many of each class."""
    images, labels = (
        onward.fetch_data(f"fashion-mnist/{name}", data_dir, url=f"{URL}/{name}", sha256=SHA256[name])
        for name in SHA256
        if name.startswith("t10k" if part == "test" else "train")
    )
    data = onward.load_data(images, labels=labels)
    cut = len(data) * 9 // 10
    fields = data[{"train": slice(cut), "val": slice(cut, None), "test": slice(None)}[part]]
    if share < 1:
        each = math.ceil(share * len(fields["y"]) / 10)
        rows = np.concatenate([np.flatnonzero(fields["y"] == label)[:each] for label in range(10)])
        return {name: array[rows] for name, array in fields.items()}
    return fields


def jitter(batch: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Shifts each image by up to 2 pixels, and mirrors half of them. The labels stay behind."""
    count = len(batch["x"])
    windows = sliding_window_view(np.pad(batch["x"], [(0, 0), (2, 2), (2, 2)]), (28, 28), axis=(1, 2))
    x = windows[np.arange(count), *rng.integers(5, size=(2, count))]
    return {"x": np.where(rng.random((count, 1, 1)) < 0.5, x, x[:, :, ::-1])}
