"""Shakespeare's plays as bytes. An example is a window of text, and its target is the window one byte on."""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import onward

COMMIT = "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
URL = f"https://raw.githubusercontent.com/karpathy/char-rnn/{COMMIT}/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def shakespeare(part: str, context: int, data_dir: Path | None = None) -> dict[str, np.ndarray]:
    """Training windows start at every byte of the first nine tenths. Those of the rest don't overlap."""
    text = np.fromfile(onward.fetch_data("shakespeare/input.txt", data_dir, url=URL, sha256=SHA256), np.uint8)
    cut = len(text) * 9 // 10
    text, stride = {"train": (text[:cut], 1), "val": (text[cut:], context)}[part]
    windows = sliding_window_view(text, context + 1)[::stride]  # A view, which takes no memory.
    return {"x": windows[:, :-1], "y": windows[:, 1:]}
