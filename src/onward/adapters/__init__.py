"""One file per model library. Each takes a model apart into named arrays, and puts it together again."""

from typing import Any

from onward.adapters import nnx, pytree
from onward.adapters.base import Adapted


def adapt(model: Any) -> Adapted:
    return nnx.adapt(model) if nnx.recognises(model) else pytree.adapt(model)
