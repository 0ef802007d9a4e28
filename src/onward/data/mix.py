"""Several datasets as one, each with its share of the training batches."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from onward.data.checksums import combine
from onward.data.fields import by_field
from onward.data.load import open_source
from onward.data.sampler import Indices, Ingredient
from onward.data.settings import check_mix
from onward.data.sources import Encoding, Lengths, Origin, Source, is_list, is_text, plain
from onward.errors import UsageError, listing


def mix_data(datasets: Mapping[str, Any], weights: Mapping[str, float] | None = None) -> Source:
    """Mixes several datasets, so that each supplies a chosen share of every training batch.

    This is like `interleave_datasets` in Hugging Face, or `sample_from_datasets` in `tf.data`. Each dataset
    is read in shuffled passes of its own. A small one repeats often, and a large one goes on where the last
    epoch stopped. An epoch has as many examples as all the datasets together.

    The weights apply to training only. Evaluation and prediction read every example once, in order.

    Args:
        datasets: The datasets by name. Each is any data that `fit` accepts and that has a length. They must
            have the same fields. Tables and image folders get one encoding, learned from all of them.
        weights: Each dataset's share of the training examples, by name. Only their ratios matter. By
            default, a dataset's weight is its number of examples.

    Returns:
        A dataset to pass to `fit`, `evaluate`, `predict` or `split_data`.

    Raises:
        UsageError: If a dataset is a stream or is already batched, or if `weights` doesn't give a number of
            0 or more for each dataset.

    Examples:
        >>> import numpy as np, onward
        >>> web = {"x": np.zeros((900, 4))}
        >>> code = {"x": np.ones((50, 4))}
        >>> data = onward.mix_data({"web": web, "code": code}, weights={"web": 0.8, "code": 0.2})
        >>> len(data)
        950
    """
    check_mix(datasets, weights, "datasets")
    parts = {name: open_source(data, "", f"the dataset {name!r}") for name, data in datasets.items()}
    return Mix(parts, weights, key="")


class Mix(Source):
    """The examples of several sources, end to end. The weights reach training through `mixture`."""

    uneven_repair = "Give the datasets of the mix the same fields, with the same shapes."

    def __init__(self, parts: dict[str, Source], weights: Mapping[str, float] | None, key: str) -> None:
        for name, part in parts.items():
            if part.is_batched or part.size is None:
                raise UsageError(
                    f"{name!r} is a stream or makes its own batches, so it can't be mixed. Pass a dataset "
                    "that supports len(data) and data[i].",
                    key,
                )
        self._parts = parts
        self._weights = {name: float(weights[name] if weights else len(parts[name])) for name in parts}
        self._starts = np.cumsum([0, *map(len, parts.values())])
        super().__init__(int(self._starts[-1]), key, f"the mix of {listing(parts)}")
        self.notes = [f"{name}: {note}" for name, part in parts.items() for note in part.notes]
        self.runs_user_code = any(part.runs_user_code for part in parts.values())
        self.has_tokenizer = any(part.has_tokenizer for part in parts.values())
        self.is_ready = all(part.is_ready for part in parts.values()) and self._has_even_columns

    @property
    def mixture(self) -> list[Ingredient]:
        total = sum(self._weights.values())
        ingredients = []
        for name, part in self._parts.items():
            share = self._weights[name] / total
            for inner in part.mixture or [Ingredient(name, len(part), 1.0)]:
                ingredients.append(inner._replace(share=share * inner.share))
        return ingredients

    def _by_part(self, indices: Indices) -> Iterator[tuple[Source, Indices, Indices]]:
        """Yields each source that has some of these examples, their places here, and their indices there."""
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        parts = list(self._parts.values())
        for owner in np.unique(owners).tolist():
            places = np.flatnonzero(owners == owner)
            yield parts[owner], places, indices[places] - self._starts[owner]

    @functools.cached_property
    def _has_even_columns(self) -> bool:
        """Whether the sources all hold whole arrays, and these can be joined as they are."""
        outlines = []
        for part in self._parts.values():
            columns, structure = jax.tree.flatten(part.columns(np.array([0])))
            if not columns or not all(isinstance(rows, np.ndarray) for rows in columns):
                return False
            outlines.append((structure, [rows.shape for rows in columns]))
        return all(outline == outlines[0] for outline in outlines)

    def columns(self, indices: Indices) -> Any:
        if not self._has_even_columns:
            return None
        pieces = []
        places = []
        for part, own_places, own_indices in self._by_part(indices):
            pieces.append(part.columns(own_indices))
            places.append(own_places)
        order = np.argsort(np.concatenate(places))
        return jax.tree.map(lambda *rows: np.concatenate(rows)[order], *pieces)

    def examples(self, indices: Indices) -> list[Any]:
        examples: list[Any] = [None] * len(indices)
        for part, places, own_indices in self._by_part(indices):
            for place, example in zip(places.tolist(), part.examples(own_indices), strict=True):
                examples[place] = example
        return examples

    def lengths(self, also: Collection[str]) -> Lengths | None:
        if self.runs_user_code:
            return None
        # A field is also ragged if it has one length in each source, but not the same in all.
        firsts = [_first_example(part) for part in self._parts.values()]
        names = set(also)
        for name in firsts[0]:
            if len({fields[name].shape[:1] for fields in firsts if name in fields}) > 1:
                names.add(name)
        for part in self._parts.values():
            names.update(part.lengths(also) or ())
        known = []
        for part in self._parts.values():
            lengths = part.lengths(names)
            if lengths is None or lengths.keys() != names:
                return None
            known.append(lengths)
        return {name: np.concatenate([lengths[name] for lengths in known]) for name in known[0]}

    def has_targets(self) -> np.ndarray | None:
        known = [(part.has_targets(), len(part)) for part in self._parts.values()]
        if all(each is None for each, _ in known):
            return None
        return np.concatenate([np.ones(size, bool) if each is None else each for each, size in known])

    def field(self, name: str) -> np.ndarray:
        return self._joined([part.field(name) for part in self._parts.values()])

    def labels(self) -> np.ndarray:
        return self._joined([part.labels() for part in self._parts.values()])

    def times(self, name: str) -> np.ndarray:
        return self._joined([part.times(name) for part in self._parts.values()])

    def _joined(self, values: list[np.ndarray]) -> np.ndarray:
        try:
            return np.concatenate(values)
        except (TypeError, ValueError):
            raise self.error(
                f"can't be split by a field whose shape or type differs between them. {self.uneven_repair}"
            ) from None

    def checksum(self) -> str | None:
        return combine([*self.mixture, *(part.checksum() for part in self._parts.values())])

    def origins(self, rows: Callable[[], Indices]) -> list[Origin]:
        def own_rows(start: int, end: int) -> Indices:
            chosen = rows()
            return np.asarray(chosen[(chosen >= start) & (chosen < end)] - start)

        origins = []
        for part, start in zip(self._parts.values(), self._starts.tolist(), strict=False):
            origins += part.origins(functools.partial(own_rows, start, start + len(part)))
        return origins

    def fit(self, rows: Callable[[], Indices]) -> Encoding | None:
        origins = self.origins(functools.cache(rows))
        return origins[0].source.named(self.key).fit_together(origins)

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        parts = {name: part.named(self.key).encoded(encoding, labelled) for name, part in self._parts.items()}
        self._check_fields(parts)
        mix = Mix(parts, self._weights, self.key)
        mix.notes = list(dict.fromkeys(self.notes + mix.notes))
        return mix

    def _check_fields(self, parts: dict[str, Source]) -> None:
        """Refuses now what would fail only in the first batch that draws on a rare dataset."""
        # The user's code may draw from a generator of its own, so it is left alone.
        firsts = {name: _first_example(part) for name, part in parts.items() if not part.runs_user_code}
        names = list(firsts)
        for name in names[1:]:
            one = firsts[names[0]]
            other = firsts[name]
            if one.keys() != other.keys() or not all(_are_alike(one[field], other[field]) for field in one):
                raise self.error(
                    f"has datasets that differ: {names[0]!r} has {_outline(one)}, but {name!r} has "
                    f"{_outline(other)}. Give them the same fields, with the same types and shapes."
                )


def _first_example(source: Source) -> dict[str, np.ndarray]:
    example = plain(source.examples(np.array([0]))[0])
    if is_list(example) and any(map(np.ndim, example)):
        example = tuple(example)
    return by_field(jax.tree.map(np.asarray, example, is_leaf=is_list))


def _are_alike(one: np.ndarray, other: np.ndarray) -> bool:
    """Tells whether two examples' values of a field fit into one batch, once they are padded."""
    if not one.size or not other.size:  # An empty list has neither a type nor a shape.
        return True
    if is_text(one) or is_text(other):
        return is_text(one) and is_text(other)
    has_same_shape = (one.ndim, one.shape[1:]) == (other.ndim, other.shape[1:])
    return has_same_shape and _device_type(one) == _device_type(other)


def _device_type(values: np.ndarray) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(values.dtype.newbyteorder("=")))


def _outline(fields: dict[str, np.ndarray]) -> str:
    return listing(f"{name} {values.dtype.name}{list(values.shape)}" for name, values in fields.items())
