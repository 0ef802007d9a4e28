"""What is saved with the weights about how text was read.

The encoding has these keys beside `reader`:

- `tokenizer`, a folder or a Hub address with its commit, and `trust_remote_code`.
- `checksum`, of the tokenizer's vocabulary, special tokens and chat template.
- `form` and `columns`, which are those of a `Form`, and the `options` that the file was parsed with.
- `targets`, which has the label's column, and its `classes`. Both are empty for a language model.
- `id`, the column that is the `id` field.
- `max_length` as the user gave it, the tokenizer's `model_max_length`, and `pack` if rows were packed.
"""

from typing import Any, TypeGuard

TEXT = "text"
DEFAULT_MAX_LENGTH = 1024


def is_of_text(encoding: dict[str, Any] | None) -> TypeGuard[dict[str, Any]]:
    """Tells whether the training data was read with a tokenizer."""
    return encoding is not None and encoding.get("reader") == TEXT


def max_length_of(encoding: dict[str, Any]) -> int:
    """Returns the most tokens that an example's `x` may have."""
    pack = encoding.get("pack")
    length: int = encoding["max_length"] or min(pack or DEFAULT_MAX_LENGTH, encoding["model_max_length"])
    return min(length, pack or length)
