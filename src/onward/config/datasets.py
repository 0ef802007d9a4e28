"""Builds a config's `data` block into datasets, and the functions that change their examples."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onward.config.data_schema import Data
from onward.config.imports import resolve
from onward.config.jobs import Job
from onward.config.objects import Code, bind, build_function, call, offer
from onward.config.values import texts
from onward.data import readers
from onward.data.dividing import dividing_among
from onward.data.load import open_source
from onward.data.mix import Mix
from onward.data.sources import Source
from onward.data.split import split_source
from onward.data.streams import WHOLE, Stream, takes_shard
from onward.logs.display import make_display
from onward.utils.distributed import ALONE, ProcessGroup
from onward.utils.seeding import seed_globals


class Datasets:
    """A config's data. Each part is built when it is first needed, inside `job.active()`."""

    def __init__(self, job: Job, group: ProcessGroup = ALONE) -> None:
        self.job = job
        self._group = group
        self.config = job.config

    def check_paths(self) -> None:
        """Finds a file that is missing, without reading any."""
        job = self.job
        config = self.config
        sets = config.data.train.unmixed("train")
        for name, data in config.data.eval.items():
            sets |= data.unmixed(f"eval.{name}")
        for key, data in sets.items():
            if data.path and "://" not in data.path:
                readers.check_path(Path(data.path), f"data.{key}")
            if data.use and config.data.dir:
                _note_own_files(job, key, data.arguments, config.data.dir)

    @functools.cached_property
    def splits(self) -> dict[str, Source]:
        """`train`, and the evaluation sets that are split from it."""
        config = self.config
        whole = self._source(config.data.train, "data.train")
        return split_source(whole, config.data.split, config.seed) if config.data.split else {"train": whole}

    @functools.cached_property
    def preprocess(self) -> Any:
        return self._function(self.config.data.preprocess, "data.preprocess")

    @functools.cached_property
    def transform(self) -> Any:
        given = self.config.data.transform
        if not isinstance(given, list):
            return self._function(given, "data.transform")
        return [
            item if isinstance(item, str) else self._function(item, f"data.transform.{number}")
            for number, item in enumerate(given)
        ]

    def for_evaluation(self) -> dict[str, Source]:
        """The evaluation sets by name, beginning with those that are split from the training data."""
        data = self.config.data
        sources = {name: self.splits[name] for name in data.split.names} if data.split else {}
        return sources | {name: self._source(each, f"data.eval.{name}") for name, each in data.eval.items()}

    def _function(self, code: Code | None, key: str) -> Any:
        return build_function(code, key) if code else None

    def _source(self, data: Data, key: str) -> Source:
        if data.parts:
            parts = {name: self._source(part, f"{key}.mix.{name}") for name, part in data.parts.items()}
            return Mix(parts, data.arguments["weights"], key)
        if data.use is None:
            with dividing_among(self._group):
                return readers.read(data.path, data.options, key)
        seed_globals(self.config.seed)  # Each set is then the same, whichever others are loaded.
        make = functools.partial(call, data.use, data.arguments, key, (), **self.offered)
        label = f"the data from {data.use.rpartition('/')[2]}"
        if takes_shard(resolve(data.use, key)) and data.arguments.keys().isdisjoint(WHOLE):
            return Stream(
                offer(bind(data.use, data.arguments, key), data.arguments, self.offered), key, label
            )
        made = make()
        return Stream(make, key, label, made) if isinstance(made, Iterator) else open_source(made, key, label)

    @property
    def offered(self) -> dict[str, str | Path]:
        """The arguments that a data function or a callback gets if it names them."""
        folder = self.config.data.dir
        if not folder:
            return {}
        return {"data_dir": folder if "://" in folder else Path(folder)}


def _note_own_files(job: Job, key: str, arguments: dict[str, Any], data_dir: str) -> None:
    """It may be a vocabulary that belongs to the project, or the sample that stands in for the real data."""
    for path, text in texts(arguments):
        is_own = Path(text).is_relative_to(job.project) and not Path(text).is_relative_to(data_dir)
        if is_own and path[-1] != "use":
            make_display(0).warn(
                f"data.{key} uses {text} from the project folder, because the data folder {data_dir} has no "
                "such path."
            )
