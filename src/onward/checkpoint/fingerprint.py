"""A checksum of a model's arrays, by which two runs are compared."""

import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onward.checkpoint.orbax_store import Index

Shape = tuple[int, ...]


class Digests(NamedTuple):
    """Stands for an array that is split among processes, so that none has to see all of it.

    Attributes:
        dtype: The array's dtype.
        shape: The shape of the whole array.
        shards: The SHA-256 of each shard, by its `region`.
    """

    dtype: np.dtype
    shape: Shape
    shards: Mapping[str, str]


def fingerprint(model: Mapping[str, np.ndarray | Digests], frozen: str | None = None) -> str:
    """Returns a SHA-256 of the name, type, shape and content of each array, in order of name.

    The name of a `frozen` store, which is such a hash itself, stands for the arrays that it holds.
    """
    digest = hashlib.sha256(f"frozen {frozen}\n".encode() if frozen else b"")
    for name in sorted(model):
        array = model[name]
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode())
        if isinstance(array, Digests):
            digest.update(json.dumps(array.shards, sort_keys=True).encode())
        else:
            digest.update(_content(array))
    return digest.hexdigest()


def region(index: Index, shape: Shape) -> str:
    """Names a part of an array, as in `0:64,0:8`."""
    ranges = [range(length)[part] for part, length in zip(index, shape, strict=True)]
    return ",".join(f"{each.start}:{each.stop}" for each in ranges)


def digest_shard(shard: np.ndarray) -> str:
    return hashlib.sha256(_content(shard)).hexdigest()


def _content(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
