"""Writes one row for each example to a file."""

import csv
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO

import numpy as np

from onward.data.sources import ID, Encoding
from onward.errors import UsageError, listing
from onward.utils.trees import named_leaves

SUFFIXES = (".npy", ".npz", ".csv", ".jsonl")


def name_outputs(outputs: object) -> dict[str, np.ndarray]:
    """Flattens what `predict` returned into arrays by name. A bare array is named `predictions`."""
    arrays = named_leaves({"predictions": outputs} if isinstance(outputs, np.ndarray) else outputs)
    for name, rows in arrays.items():
        if rows.dtype.isbuiltin != 1:  # NumPy's files have no name for bfloat16 and its kin.
            arrays[name] = rows.astype(np.float32)
    return arrays


def as_answers(
    arrays: Mapping[str, np.ndarray], encoding: Encoding, ids: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Lays out predictions like the training file: beside any id, under the target's name, and as classes.

    Args:
        arrays: What `name_outputs` returned. Outputs that don't fit the targets are kept as they are.
        encoding: How the training data was read.
        ids: The examples' ids, batch by batch. It is empty if they have none.
    """
    columns = id_column(encoding, ids)
    if list(arrays) != ["predictions"]:
        return columns | dict(arrays)
    rows = arrays["predictions"].reshape(len(arrays["predictions"]), -1)
    targets = [target["name"] for target in encoding.get("targets", ())]
    classes = encoding.get("classes") or []
    if not classes and rows.shape[1] == len(targets):
        return columns | dict(zip(targets, rows.T, strict=True))
    labels = _labels_of(rows, len(classes)) if classes else None
    if labels is None:
        return columns | dict(arrays)
    columns[targets[0] if targets else "class"] = np.array(classes)[labels]
    if rows.dtype.kind == "f":
        for name, scores in zip(classes[-rows.shape[1] :], rows.T, strict=True):
            columns[f"score_{name}"] = scores
    return columns


def id_column(encoding: Encoding, ids: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the ids of all batches under their name in the training data, or nothing if there are none."""
    return {encoding.get("id") or ID: np.concatenate(ids)} if ids else {}


def with_columns(columns: Mapping[str, np.ndarray], added: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Appends columns. One whose name is taken, as by a target called `class`, becomes `predicted_class`."""
    joined = dict(columns)
    for name, rows in added.items():
        while name.lower() in map(str.lower, columns) or name in joined:  # SQL and Excel ignore case.
            name = f"predicted_{name}"
        joined[name] = rows
    return joined


def _labels_of(rows: np.ndarray, class_count: int) -> np.ndarray | None:
    """Reads labels from a score for each class, from the second class's logit, or from whole numbers."""
    are_scores = rows.dtype.kind == "f"
    if are_scores and rows.shape[1] == class_count:
        return np.asarray(rows.argmax(1))
    if are_scores and rows.shape[1] == 1 and class_count == 2:
        return (rows[:, 0] > 0).astype(int)
    if not are_scores and rows.shape[1] == 1 and rows.min() >= 0 and rows.max() < class_count:
        return rows[:, 0].astype(int)
    return None


def stacked(tables: Mapping[str, Mapping[str, np.ndarray]], label: str) -> dict[str, np.ndarray]:
    """Joins tables end to end, with each one's name in the column `label`, and blanks where one has gaps."""
    names = dict.fromkeys(name for table in tables.values() for name in table)
    if label in names:
        raise UsageError(
            f"the per-example results already have a column named {label!r}. "
            "Rename the metric with that name.",
            "loss",
        )
    lengths = {key: len(next(iter(table.values()))) for key, table in tables.items()}
    columns = {label: np.repeat(list(lengths), list(lengths.values()))}
    ids_are_text = any(ID not in table or table[ID].dtype.kind in "SUTO" for table in tables.values())
    for name in names:
        is_text = name == ID and ids_are_text
        blank = "" if is_text else np.float32("nan")
        parts = [table.get(name, np.full(lengths[key], blank)) for key, table in tables.items()]
        columns[name] = np.concatenate([_as_text(part) if is_text else part for part in parts])
    return columns


def _as_text(rows: np.ndarray) -> np.ndarray:
    texts = [row.decode(errors="replace") if isinstance(row, bytes) else str(row) for row in rows.tolist()]
    return np.array(texts)


def write_outputs(file: IO[bytes], suffix: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays with one row for each example to `file`, in the format of one of the `SUFFIXES`."""
    if suffix == ".npy":
        if len(arrays) != 1:
            raise UsageError(
                f"An .npy file holds only one array, but predict returns {listing(arrays)}. "
                "Write to an .npz file instead."
            )
        np.save(file, next(iter(arrays.values())))
    elif suffix == ".npz":
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output named `file` for its own.
            for name, rows in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, rows)
    elif suffix == ".jsonl":
        _write_json_lines(file, arrays)
    else:
        _write_csv(file, arrays)


def _write_json_lines(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    for values in zip(*map(_as_json, arrays.values()), strict=True):
        row = dict(zip(arrays, values, strict=True))
        file.write(json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n")


def _as_json(rows: np.ndarray) -> list[object]:
    if rows.dtype.kind == "f":  # JSON has no NaN.
        rows = np.where(np.isfinite(rows), rows.astype(object), np.array(None))
    return list(rows.tolist())


def _write_csv(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    header = []
    for name, array in arrays.items():
        for position in np.ndindex(array.shape[1:]):
            header.append("_".join(map(str, (name, *position))))
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, header))
    for rows in zip(*arrays.values(), strict=True):
        writer.writerow(_cell(value) for row in rows for value in np.ravel(row))
    text.detach()


def _cell(value: object) -> str:
    # A spreadsheet would run text that starts like a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" + str(value) if is_formula else str(value)
