"""A stream's own state, as JSON: nothing in a checkpoint is pickled."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

State = list[Any] | None  # The list holds one JSON value, so that a state that is itself None still counts.

_METHODS = (("get_state", "set_state"), ("state_dict", "load_state_dict"))


def _method_names(keeper: object) -> tuple[str, str] | None:
    """Names the methods that get and set an object's state, if it has a state to rely on."""
    for getter, setter in _METHODS:
        if hasattr(keeper, getter) and hasattr(keeper, setter) and not has_shuffle_buffer(keeper):
            return getter, setter
    return None


def has_shuffle_buffer(stream: object) -> bool:
    """Tells whether a Hugging Face stream has a shuffle buffer, whose examples its state leaves out."""
    return any("BufferShuffled" in type(stage).__name__ for stage in _stages_of(stream))


def goes_by_position(stream: object) -> bool:
    """Tells whether a Hugging Face stream picks examples by their position, as `skip` and `take` do.

    Each of its shards would count for itself, and so pick others, such as those of the validation set.
    """
    return any(
        type(stage).__name__.startswith(("Skip", "Take", "Step")) or getattr(stage, "with_indices", False)
        for stage in _stages_of(stream)
    )


def _stages_of(stream: object) -> Iterator[object]:
    """`datasets` has no public way to ask, so this walks the stream's private chain of stages.

    No other code uses those names, and `tests/data/test_private_names.py` fails when they change.
    """
    stages: list[object] = [getattr(stream, "_ex_iterable", None)]
    while stages:
        stage = stages.pop()
        if stage is not None:
            yield stage
            stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]


def is_kept(keeper: object) -> bool:
    """Tells whether a dataset or an iterator keeps a state that it can be resumed from."""
    return _method_names(keeper) is not None


def read(keeper: object) -> State:
    """Returns an object's state, or None if it has none, or one with more than plain values and arrays."""
    names = _method_names(keeper)
    if names is None:
        return None
    getter, _ = names
    state = getattr(keeper, getter)()
    try:
        return [_to_json(state)]
    except TypeError:
        return None


def write(keeper: object, state: State) -> None:
    """Restores a state that `read` returned. It does nothing without one, or if the object keeps none."""
    names = _method_names(keeper)
    if state and names:
        _, setter = names
        getattr(keeper, setter)(_from_json(state[0]))


def _to_json(value: object) -> object:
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
