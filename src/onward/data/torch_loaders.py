"""Makes each pass over a PyTorch `DataLoader` a function of the seed and the pass's number."""

import contextlib
import copy
import functools
import os
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onward.data.checksums import checksum_dataset

_END = object()


def is_torch_loader(data: object) -> bool:
    """Tells by the names of its classes, which spares importing PyTorch."""
    return any(_is_torchs(kind) and kind.__name__ == "DataLoader" for kind in type(data).__mro__)


class TorchLoader:
    """Iterates over a `DataLoader`, and leaves the loader's own generators as they were.

    A loader without a generator draws its order and its workers' seeds from PyTorch's global generator, which
    the stream seeds.
    """

    def __init__(self, loader: Any) -> None:
        if loader.num_workers:
            loader = copy.copy(loader)
            loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn)
            # Lasting workers would carry their random state from pass to pass, where no resume finds it.
            vars(loader)["persistent_workers"] = False  # The loader refuses a plain assignment.
        self._loader = loader
        self._samplers = _samplers_of(loader)
        generators: list[Any] = [getattr(part, "generator", None) for part in (loader, *self._samplers)]
        self._generators = list({id(each): each for each in generators if _is_torchs(type(each))}.values())
        self._first_states = [generator.get_state() for generator in self._generators]
        self._epoch = 0

    @property
    def has_workers(self) -> bool:
        return bool(self._loader.num_workers)

    @property
    def is_shuffled(self) -> bool:
        return any("Random" in type(sampler).__name__ for sampler in self._samplers)

    @property
    def has_independent_passes(self) -> bool:
        """Whether a pass is likely to be the same if the earlier ones are left out."""
        dataset = self._loader.dataset
        orders = self._samplers
        if "IterableDataset" in {kind.__name__ for kind in type(dataset).__mro__}:
            orders = [dataset]
        if not all(_is_torchs(type(order)) or hasattr(order, "set_epoch") for order in orders):
            return False
        own_generator = random.Random | np.random.Generator | np.random.RandomState
        attributes = getattr(dataset, "__dict__", {}).values()
        return self.has_workers or not any(isinstance(each, own_generator) for each in attributes)

    def batch_sizes(self) -> set[int]:
        """The sizes that the batches have, as far as the loader's settings tell."""
        size = self._loader.batch_size
        if size is None or not hasattr(self._loader.sampler, "__len__"):
            return set()
        rest = 0 if self._loader.drop_last else len(self._loader.sampler) % size
        return {size, rest} - {0} if len(self._loader) > 1 else {rest or size}

    def checksum(self) -> str | None:
        """Of the dataset, if it can be read without running the user's code."""
        return checksum_dataset(self._loader.dataset)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        for part in (self._loader, self._loader.dataset, *self._samplers):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        states = list(self._first_states)
        with self._generators_at(states):
            for generator in self._generators if self._epoch else ():
                generator.manual_seed(zlib.crc32(generator.get_state().numpy().tobytes(), self._epoch))
            batches = iter(self._loader)
        while True:
            with self._generators_at(states):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    @contextlib.contextmanager
    def _generators_at(self, states: list[Any]) -> Iterator[None]:
        """Gives the generators these states for the block, and leaves in `states` what became of them."""
        before = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        try:
            yield
        finally:
            for place, generator in enumerate(self._generators):
                states[place] = generator.get_state()
                generator.set_state(before[place])


def _start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    # A signal to the process group is for the trainer. If it killed a worker, PyTorch would raise an error
    # in the middle of the last save.
    os.setsid()
    if then:
        then(worker)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "torch"


def _samplers_of(loader: Any) -> list[Any]:
    """The sampler that the loader iterates over, and those that it wraps."""
    samplers = []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        samplers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return samplers
