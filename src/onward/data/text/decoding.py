"""A batch of tokens as text again, for a person to check."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onward.data.sources import Encoding
from onward.data.text.tokenizer import saved_tokenizer


def decode_batch(fields: Mapping[str, np.ndarray], encoding: Encoding) -> list[dict[str, Any]]:
    """Returns each example's `row`, its `label` if it has one, and its `pieces` of text.

    A piece has the `text` of some neighbouring tokens, and tells whether they are `counted` in the loss.
    """
    x = fields.get("x")
    if x is None or x.ndim != 2 or x.dtype.kind not in "iu":  # The user's own code has made other fields.
        return []
    tokenizer = saved_tokenizer(encoding).native
    y = fields.get("y")
    segments = fields.get("segments", fields.get("x_mask", np.ones_like(x))).astype(int)
    examples = []
    for row in range(len(x)):
        for segment in range(1, segments[row].max() + 1):
            is_own = segments[row] == segment
            tokens = x[row][is_own].tolist()
            counted = [False] * len(tokens)
            example: dict[str, Any] = {"row": row}
            if y is not None and y.shape == x.shape:
                tokens.append(int(y[row][is_own][-1]))
                counted = [False, *(fields.get("mask", segments)[row][is_own] != 0).tolist()]
            elif y is not None and y.ndim == 1:
                example["label"] = encoding["classes"][int(y[row])] if encoding["classes"] else f"{y[row]:g}"
            examples.append(example | {"pieces": list(_pieces(tokenizer, tokens, counted))})
    return examples


def _pieces(tokenizer: Any, tokens: list[int], counted: list[bool]) -> Iterator[dict[str, Any]]:
    end = 0
    shown = 0
    for counts, run in itertools.groupby(counted):
        end += len(list(run))
        # Decoded alone, a piece could lose the space that it begins with.
        text = tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)
        yield {"text": text[shown:], "counted": counts}
        shown = len(text)
