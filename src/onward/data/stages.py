"""The functions that change examples and batches: `preprocess`, and each step of `transform`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onward.data.augmentation import Augmentation, count_classes, is_layer, layers_in
from onward.data.settings import PREPROCESS
from onward.data.sources import Encoding, Source
from onward.errors import UsageError, listing
from onward.utils.signatures import function_name, named_parameters, requested
from onward.utils.trees import PyTree

TRANSFORM = "transform"


class Stage:
    """One function. It takes a whole batch if its first parameter is named `batch`.

    Args:
        function: The function.
        role: The setting that it was given as: `preprocess`, `transform`, or an item such as `transform.1`.
        position: Its place in a list of transforms, which gives it random numbers of its own.
    """

    def __init__(self, function: Callable[..., Any], role: str, position: int = 0) -> None:
        requested(function, role, ("example",) if role == PREPROCESS else ("example", "rng"), offered=())
        self.function = function
        self.role = role
        self.position = position
        self.takes_batch = next(iter(named_parameters(function)), "") == "batch"

    @classmethod
    def of(cls, preprocess: Callable[..., Any] | None = None, transform: Any = None) -> tuple["Stage", ...]:
        """The stages of the functions that are given. `transform` may also be a Keras layer, or a list."""
        stages = [] if preprocess is None else [cls(preprocess, PREPROCESS)]
        if not isinstance(transform, list | tuple) and not is_layer(transform):
            return tuple(stages if transform is None else [*stages, cls(transform, TRANSFORM)])
        for position, step in enumerate(_steps_in(transform)):
            role = f"{TRANSFORM}.{position}"
            if is_layer(step):
                step = Augmentation(step, role)
            elif isinstance(step, str) and step == PREPROCESS:
                step = _place_of_preprocess
            stages.append(cls(step, role, position))
        return tuple(stages)

    def __call__(self, value: PyTree, seeds: list[int], indices: Any, source: Source) -> PyTree:
        if self.position:
            seeds = [*seeds, self.position]
        rng = [] if self.role == PREPROCESS else [np.random.default_rng(seeds)]
        try:
            result = self.function(value, *rng)
        except Exception as error:
            which = f"examples {listing(indices, 256)}" if self.takes_batch else f"example {indices}"
            error.add_note(f"Onward was applying `{self.role}` to {which} of {source.key}.")
            raise
        if result is None:
            kind = "batch" if self.takes_batch else "example"
            raise UsageError(f"{function_name(self.function)} returned None. Return the {kind}.", self.role)
        return result


def _steps_in(transform: Any) -> list[Any]:
    if isinstance(transform, list | tuple):
        return [step for item in transform for step in _steps_in(item)]
    return layers_in(transform) if is_layer(transform) else [transform]


def _place_of_preprocess(example: PyTree, rng: np.random.Generator) -> PyTree:
    """Stands for the word `preprocess` in a list of transforms, until `for_training` puts that there."""
    return example


def for_training(stages: tuple[Stage, ...], source: Source, encoding: Encoding | None) -> tuple[Stage, ...]:
    """Returns the stages in the order that they run in, with what they need to know about the data."""
    ready = []
    for stage in _in_order(stages):
        if isinstance(stage.function, Augmentation) and stage.function.mixes_examples:
            augmentation = stage.function.with_classes(count_classes(source, encoding))
            stage = Stage(augmentation, stage.role, stage.position)
        ready.append(stage)
    return tuple(ready)


def _in_order(stages: tuple[Stage, ...]) -> list[Stage]:
    places = [stage for stage in stages if stage.function is _place_of_preprocess]
    if not places:
        return list(stages)
    preprocess, *transforms = stages
    if preprocess.role != PREPROCESS:
        problem = "this places `preprocess` among the transforms, but there is no such function."
        raise UsageError(f"{problem} Set `preprocess`, or remove this item.", places[0].role)
    if len(places) > 1:
        raise UsageError("`preprocess` is listed twice. Remove one.", places[1].role)
    return [preprocess if stage is places[0] else stage for stage in transforms]
