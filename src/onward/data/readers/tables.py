"""A table as `x` and `y`: numbers standardised and categories one-hot, as the training rows decide."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onward.data.readers.cells import Column
from onward.data.sampler import Indices
from onward.data.settings import FileOptions
from onward.data.sources import ID, ArraySource, Encoding, Source
from onward.errors import listing, suggest

MAX_CATEGORIES = 10_000

_MOSTLY = 0.5  # A column with a greater share of numbers is taken to be meant as numbers.
_QUANTITY = re.compile(
    r"[-(]?[$€£¥]\s?-?[\d.,\s]+\)?|-?[\d.,\s]+[%$€£¥]|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?"
)


class Table(Source):
    """The cells as they were read. `encoded` gives the arrays."""

    def __init__(self, columns: dict[str, Column], options: FileOptions, key: str, label: str) -> None:
        super().__init__(len(next(iter(columns.values())).codes) if columns else 0, key, label)
        self._columns, self._options = columns, options
        if options.target:
            self._keep_labelled(options.target)
        cells = [
            (name, column.names(numeric=True).tolist()) for name, column in sorted(self._columns.items())
        ]
        self.checksum = f"{zlib.crc32(repr(cells).encode()):08x}"

    def _keep_labelled(self, targets: list[str]) -> None:
        labelled = ~np.any([self._column(name).missing for name in targets], axis=0)
        if not labelled.any():
            raise self.error(f"has no row with a value for {listing(targets)}. Check the column.")
        if not labelled.all():
            self.notes.append(f"left out {(~labelled).sum():,} rows with no {listing(targets)}")
            self._columns = {
                name: column.take(np.flatnonzero(labelled)) for name, column in self._columns.items()
            }
            self.size = int(labelled.sum())

    def _own_name(self, name: str) -> str:
        found = (
            [name]
            if name in self._columns
            else [n for n in self._columns if n.lower() == name.lower().strip()]
        )
        if not found:
            raise self.error(f"has no column {name!r}. {suggest(name, self._columns)}")
        return found[0]

    def _column(self, name: str) -> Column:
        return self._columns[self._own_name(name)]

    def field(self, name: str) -> np.ndarray:
        return self._column(name).names(numeric=False)

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        options, training = self._options, rows()
        targets, dropped, categories = (
            [self._own_name(name) for name in names or ()]
            for names in (options.target, options.drop, options.categories)
        )
        usual_id = next(
            (name for name in self._columns if name.lower() == ID and name not in categories), None
        )
        id_column = self._own_name(options.id) if options.id else usual_id
        names = [name for name in sorted(self._columns) if name not in (*targets, *dropped, id_column)]
        if not names:
            raise self.error("has no column left for `x`. Check its delimiter, `target` and `drop`.")
        # A rare class may be in none of the training rows, so the target's come from all of them.
        labels = [self._fit_column(name, np.arange(len(self)), name in categories) for name in targets]
        if len(labels) > 1 and any("categories" in label for label in labels):
            raise self.error("has several targets, which must then all be numbers. Name just one.")
        return {
            "reader": "table",
            "inputs": [self._fit_column(name, training, name in categories) for name in names],
            "targets": labels,
            "classes": labels[0].get("categories") if labels else None,
            "id": id_column,
        }

    def _fit_column(self, name: str, rows: Indices, is_category: bool) -> dict[str, Any]:
        column = self._columns[name]
        numbers, known = column.numbers(), rows[~column.missing[rows]]
        share = np.isfinite(numbers[~column.missing]).mean() if not column.missing.all() else 1
        is_target = name.lower() in map(str.lower, self._options.target or ())
        is_truth = not column.is_typed and {cell.lower() for cell in column.distinct} >= {"true", "false"}
        if share > _MOSTLY and not is_category and not (is_target and is_truth):
            values = self._numbers(name)[known] if len(known) else np.zeros(1)
            is_whole = bool((values % 1 == 0).all() and (abs(values) < 2**31).all())
            spread = float(values.std()) if values.min() < values.max() else 1.0
            return {
                "name": name,
                "mean": float(values.mean()),
                "std": spread,
                "whole": is_whole,
                "flagged": len(known) < len(rows),
            }
        found = sorted(set(column.names(numeric=share == 1)[known]), key=_in_order)
        repair = "List it under `drop`, `id` or `categories`, or convert it to numbers."
        if not is_category and found and all(map(_QUANTITY.fullmatch, found)):
            raise self.error(
                f"has dates or amounts with a sign in {name!r}, such as {column.shown(known[0])}. {repair}"
            )
        if len(found) > MAX_CATEGORIES or (not is_category and len(found) > max(50, len(known) // 2)):
            problem = f"has {len(found):,} different texts in {name!r}, like an id or free text."
            raise self.error(f"{problem} {repair} The limit for categories is {MAX_CATEGORIES:,}.")
        return {"name": name, "categories": found, "numeric": bool(share == 1)}

    def _numbers(self, name: str) -> np.ndarray:
        column = self._column(name)
        numbers = column.numbers()
        for row in np.flatnonzero(~np.isfinite(numbers) & ~column.missing)[:1]:
            repair = "Mend the cell or leave it empty, or list the column under `categories` for training."
            raise self.error(f"has numbers in {name!r}, but also {column.shown(row)}. {repair}")
        return numbers

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not encoding or encoding["reader"] != "table":
            return self.encoded(self.own_encoding(), labelled)
        known = [label["name"] for label in encoding["targets"]]
        if self._options.target and [n.lower() for n in self._options.target] != [n.lower() for n in known]:
            problem = f"has the target {listing(self._options.target)}, not {listing(known) or 'none'}."
            raise self.error(f"{problem} For another target than training had, build a new Trainer.")
        table, fields = self, dict[str, Any]()
        if labelled and (targets := encoding["targets"]):
            if not self._options.target:
                options = FileOptions(target=[label["name"] for label in targets])
                table = Table(self._columns, options, self.key, self.label)
            labels = [table._labels(label) for label in targets]
            fields["y"] = labels[0] if len(labels) == 1 else np.stack(labels, 1).astype(np.float32)
        gaps: dict[str, list[str]] = {"missing": [], "new": []}
        fields["x"] = np.hstack(
            [table._inputs(entry, gaps) for entry in encoding["inputs"]], dtype=np.float32
        )
        if encoding["id"] and encoding["id"].lower() in map(str.lower, self._columns):
            fields[ID] = table.field(encoding["id"]).astype(str)
        source = ArraySource(fields, self.key, self.label)
        rules = {
            "missing": "missing cells get the training mean, or no category",
            "new": "new categories count as none",
        }
        source.notes = [*self.notes, *(table.notes if table is not self else ())]
        source.notes += [f"{rules[kind]}: {listing(counts)}" for kind, counts in gaps.items() if counts]
        for entry in (*encoding["targets"], *encoding["inputs"]):
            if not entry.get("numeric", True) and (twins := _lookalikes(entry["categories"])):
                source.notes.append(
                    f"{twins[0]!r} and {twins[1]!r} in {entry['name']} count as two categories"
                )
        return source

    def _inputs(self, entry: Mapping[str, Any], gaps: dict[str, list[str]]) -> np.ndarray:
        name, missing = entry["name"], self._column(entry["name"]).missing
        gaps["missing"] += [f"{missing.sum():,} in {name}"] * bool(missing.any())
        if "categories" not in entry:
            standard = np.where(missing, 0, (self._numbers(name) - entry["mean"]) / entry["std"])
            return np.stack([standard, missing] if entry["flagged"] else [standard], 1)
        places = self._places(entry)
        new = (places < 0) & ~missing
        gaps["new"] += [f"{new.sum():,} in {name}, such as {self._column(name).shown(new.argmax())}"] * bool(
            new.any()
        )
        return places[:, None] == np.arange(len(entry["categories"]))  # type: ignore[no-any-return]

    def _places(self, entry: Mapping[str, Any]) -> np.ndarray:
        places = {name: place for place, name in enumerate(entry["categories"])}
        return np.array(
            [places.get(name, -1) for name in self._column(entry["name"]).names(entry["numeric"])], np.int32
        )

    def _labels(self, entry: Mapping[str, Any]) -> np.ndarray:
        if "categories" not in entry:
            numbers = self._numbers(entry["name"])
            return numbers.astype(np.int32 if entry["whole"] and (numbers % 1 == 0).all() else np.float32)
        places, column = self._places(entry), self._column(entry["name"])
        for row in np.flatnonzero(places < 0)[:1]:
            repair = suggest(column.distinct[column.codes[row]], entry["categories"])
            raise self.error(
                f"has {column.shown(row)}, which is none of the training data's classes. {repair}"
            )
        return places


def _lookalikes(names: list[str]) -> tuple[str, str] | None:
    """Two that differ only in case, spacing, width or a full stop."""
    first: dict[str, str] = {}
    for name in names:
        plain = "".join(unicodedata.normalize("NFKC", name).casefold().split()).strip(".\0")
        if first.setdefault(plain, name) != name:
            return first[plain], name
    return None


def _in_order(name: str) -> tuple[float, str]:
    return (float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf, name)
