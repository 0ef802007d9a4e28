"""A stream's own state, as JSON: nothing in a checkpoint is pickled."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def _methods(keeper: Any) -> tuple[Any, Any] | None:
    if not _drops_examples(getattr(keeper, "_ex_iterable", None)):
        for names in _METHODS:
            if all(hasattr(keeper, name) for name in names):
                return getattr(keeper, names[0]), getattr(keeper, names[1])
    return None


def _drops_examples(stage: Any) -> bool:
    """The state of a Hugging Face stream leaves out what its shuffle buffer holds."""
    if stage is None:
        return False
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(map(_drops_examples, inner))


def is_kept(keeper: Any) -> bool:
    return _methods(keeper) is not None


def read(keeper: Any) -> list[Any] | None:
    """None if there is no state, or if it holds more than plain values and arrays."""
    methods = _methods(keeper)
    state = methods[0]() if methods else None
    try:
        return [_to_json(state)] if methods else None
    except TypeError:
        return None


def write(keeper: Any, state: Any) -> None:
    if methods := _methods(keeper):
        methods[1](_from_json(state[0]))


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        return _to_json(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_to_json, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(_to_json, value))}
    if isinstance(value, Mapping):
        return {"dict": [[_to_json(name), _to_json(item)] for name, item in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"array": [value.dtype.str, list(value.shape), _to_json(value.tobytes())]}
    raise TypeError(type(value))


def _from_json(value: Any) -> Any:
    match value:
        case list():
            return list(map(_from_json, value))
        case {"tuple": items}:
            return tuple(map(_from_json, items))
        case {"dict": pairs}:
            return dict(map(_from_json, pairs))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"array": [dtype, shape, content]}:
            return np.frombuffer(_from_json(content), dtype).reshape(shape).copy()
    return value
