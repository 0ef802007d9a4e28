"""Pairs a source's arrays with a model's by name, and reports what came of it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onward.errors import UsageError, listing
from onward.optim.lora import merged
from onward.utils.patterns import Aliases, no_match, select
from onward.utils.trees import is_floating
from onward.warm_start.settings import WarmStart
from onward.warm_start.sources import read_source

# By the last part of a name in PyTorch: what Flax and Keras may call the same array.
_TORCH_LEAF_NAMES = {
    "weight": ("kernel", "scale", "gamma", "embedding", "embeddings"),
    "bias": ("beta",),
    "running_mean": ("mean", "moving_mean"),
    "running_var": ("var", "moving_variance"),
}


@dataclass(frozen=True)
class LoadReport:
    """A report of which arrays `Trainer.warm_start` loaded. Print it to see a summary.

    Attributes:
        loaded: The names of the model's arrays that were loaded from the source.
        missing: The names of the model's arrays that the source doesn't have. They keep their values.
        skipped: The names of the model's arrays that matched `skip`. They also keep their values.
        unused: The names of the source's arrays that were not loaded, as they are spelled in the source.

    Examples:
        >>> import numpy as np, onward
        >>> trainer = onward.Trainer({"body": np.zeros(2), "head": np.zeros(2)}, lambda model, batch: 0.0)
        >>> print(trainer.warm_start({"body": np.ones(2)}, verbose=0))
        Warm start: loaded 1 of the model's 2 arrays.
          1 missing from the source: head
    """

    loaded: list[str]
    missing: list[str]
    skipped: list[str]
    unused: list[str]

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.missing) + len(self.skipped)
        lines = [f"Warm start: loaded {len(self.loaded):,} of the model's {total:,} arrays."]
        rest = {"missing from the source": self.missing, "skipped": self.skipped, "unused": self.unused}
        lines += [f"  {len(names):,} {kind}: {listing(names, 6)}" for kind, names in rest.items() if names]
        return "\n".join(lines)


class Match(NamedTuple):
    """What a warm start comes to."""

    weights: dict[str, np.ndarray]  # The source's arrays, under the model's names and in its dtypes.
    report: LoadReport
    warnings: list[str]


def match_weights(settings: WarmStart, model: Mapping[str, Any], aliases: Aliases) -> Match:
    """Reads a warm start's source, and fits its arrays to a model.

    Args:
        settings: Where the source is, and how its names are read.
        model: The model's arrays by name.
        aliases: The further names of the model's tied arrays.

    Raises:
        UsageError: If the source can't be read, no name fits, or a pair differs in shape or kind of number.
    """
    source = merged(read_source(settings))
    skipped = select(settings.skip, model, "warm_start.skip", aliases=aliases)
    is_torch = settings.layout == "torch"
    own_names = {name: name for name in model} | dict(aliases)
    wanted = {path for path, name in own_names.items() if name not in skipped}
    paths = _renamed(source, settings.rename or {})
    origins = _pair_names(paths, own_names, wanted, is_torch)

    arrays: dict[str, np.ndarray] = {}
    used = set()
    discarded = set()
    warnings = []
    for path in filter(origins.__contains__, own_names):  # A tied array's own name comes first.
        name = own_names[path]
        origin = origins[path]
        array = source[origin]
        if is_torch:
            array = _from_torch_layout(array, origin, path, model[name].shape)
        if name in skipped:
            if array.shape == model[name].shape:
                discarded.add(name)
        elif name not in arrays or np.array_equal(array, arrays[name]):
            arrays[name] = array
            used.add(origin)
        else:
            warnings.append(
                f"Warm start: the model ties {path} to {name}, but the source has different values for them. "
                f"The source's {origin!r} was not loaded."
            )
    _check_forms(arrays, model)
    if discarded:
        warnings.append(
            f"Warm start: `skip` leaves these arrays untrained, although the source has them in the same "
            f"shape: {listing(sorted(discarded), 20)}. To load them, remove them from `skip`. If a config "
            "inherits that setting, write `skip: []` in its `warm_start`."
        )
    report = LoadReport(
        loaded=sorted(arrays),
        missing=sorted(model.keys() - arrays.keys() - skipped),
        skipped=sorted(skipped),
        unused=sorted(source.keys() - used),
    )
    weights = {name: array.astype(model[name].dtype, copy=False) for name, array in arrays.items()}
    return Match(weights, report, warnings)


def _pair_names(
    paths: Mapping[str, str], names: Collection[str], wanted: Collection[str], is_torch: bool
) -> dict[str, str]:
    """Maps the model's `names` to the source's. `paths` has the source's names and what they became.

    Only the `wanted` names, which aren't skipped, can raise an error.
    """
    names_by_path = {_as_path(name): name for name in names}
    origins: dict[str, str] = {}
    for origin, path in paths.items():
        candidates = _torch_translations(path) if is_torch else [path]
        name = next((names_by_path[each] for each in candidates if each in names_by_path), None)
        if name in origins and name in wanted:
            raise UsageError(
                f"{origins[name]!r} and {origin!r} would both be loaded into {name!r}. "
                "Add a rule that gives one of them a different name.",
                "warm_start.rename",
            )
        if name is not None:
            origins[name] = origin
    if origins.keys().isdisjoint(wanted):
        hint = "" if is_torch else ", and set `layout: torch` if the weights come from PyTorch"
        raise UsageError(
            "no name in the source matches a name in the model. "
            f"The source has {listing(paths.values(), 5) or 'none'}, and the model has {listing(names, 5)}. "
            f"Add rules under `rename`{hint}.",
            "warm_start",
        )
    return origins


def _as_path(name: str) -> str:
    return name.replace(".", "/").strip("/")


def _renamed(names: Collection[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Maps each of the source's names to its path after the rules.

    A rule's left side is a whole name or its first parts. Each rule sees what the ones before it made.
    """
    paths = {name: _as_path(name) for name in names}
    for old, new in rules.items():
        # The pattern has a group for each `*`, and a last one for the rest of the name.
        prefix = "(.*?)".join(map(re.escape, _as_path(old).split("*")))
        pattern = re.compile(f"{prefix}(/.*|)" if prefix else "(.*)")
        if not any(pattern.fullmatch(path) for path in paths.values()):
            raise no_match(old, list(paths.values()), "warm_start.rename", "name in the source")
        *pieces, last_piece = _as_path(new).split("*")
        for name, path in paths.items():
            match = pattern.fullmatch(path)
            if match:
                *stars, rest = match.groups()
                head = "".join(piece + star for piece, star in zip(pieces, stars, strict=False))
                paths[name] = f"{head}{last_piece}/{rest.lstrip('/')}".strip("/")
    return paths


def _torch_translations(path: str) -> list[str]:
    """Returns the names that a PyTorch array may have in JAX. Its own comes first, which is Equinox's too."""
    module, slash, leaf = path.rpartition("/")
    return [module + slash + name for name in (leaf, *_TORCH_LEAF_NAMES.get(leaf, ()))]


def _from_torch_layout(array: np.ndarray, origin: str, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Arranges the axes of PyTorch's array `origin` as those of the model's array `name`, of this `shape`."""
    if origin.endswith("weight") and name.endswith("kernel") and array.ndim > 1:
        array = array.transpose(*range(2, array.ndim), 1, 0)  # PyTorch has (outputs, inputs, *window).
    # Equinox's conv biases and Keras's depthwise kernels have axes of length 1 in other places.
    may_reshape = len(shape) > 2 or array.ndim == 1
    if may_reshape and array.squeeze().shape == tuple(length for length in shape if length != 1):
        return array.reshape(shape)
    return array


def _check_forms(arrays: Mapping[str, np.ndarray], model: Mapping[str, Any]) -> None:
    def form(array: np.ndarray) -> str:
        return f"{array.dtype}{list(array.shape)}"

    clashes = [
        f"{name} is {form(array)} in the source and {form(model[name])} in the model"
        for name, array in sorted(arrays.items())
        if array.shape != model[name].shape or is_floating(array) != is_floating(model[name])
    ]
    if clashes:
        repair = "Change the model to match, or list these arrays under `skip` to keep their initial values."
        raise UsageError(f"{listing(clashes, 3)}. {repair}", "warm_start")
