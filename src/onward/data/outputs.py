"""Writes one row for each example to a file."""

import csv
import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from onward.data.sources import ID, Encoding
from onward.errors import UsageError, listing
from onward.utils.trees import named_leaves

SUFFIXES = (".npy", ".npz", ".csv")


def name_outputs(outputs: Any) -> dict[str, np.ndarray]:
    arrays = named_leaves({"predictions": outputs} if isinstance(outputs, np.ndarray) else outputs)
    # NumPy's files have no name for bfloat16 and its kin.
    return {
        name: rows if rows.dtype.isbuiltin == 1 else rows.astype(np.float32) for name, rows in arrays.items()
    }


def as_answers(
    arrays: Mapping[str, np.ndarray], encoding: Encoding, ids: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Predictions as the training file has them: beside any id, under the target's name, as classes."""
    columns = {encoding.get("id") or ID: np.concatenate(ids)} if ids else {}
    targets, classes = [each["name"] for each in encoding.get("targets", ())], encoding.get("classes")
    if list(arrays) != ["predictions"]:
        return columns | dict(arrays)
    rows = arrays["predictions"].reshape(len(arrays["predictions"]), -1)
    if classes and (labels := _labels_of(rows, len(classes))) is not None:
        scored = classes[-rows.shape[1] :] if rows.dtype.kind == "f" else ()
        columns[targets[0] if targets else "class"] = np.array(classes)[labels]
        return columns | {f"score_{name}": rows[:, place] for place, name in enumerate(scored)}
    if not classes and rows.shape[1] == len(targets):
        return columns | dict(zip(targets, rows.T, strict=True))
    return columns | dict(arrays)


def _labels_of(rows: np.ndarray, classes: int) -> Any:
    """From a score for each class, from labels, or from the second class's logit."""
    if rows.dtype.kind == "f":
        is_logit = rows.shape[1] == 1 and classes == 2
        return (
            rows.argmax(1) if rows.shape[1] == classes else (rows[:, 0] > 0).astype(int) if is_logit else None
        )
    is_label = rows.shape[1] == 1 and rows.min() >= 0 and rows.max() < classes
    return rows[:, 0].astype(int) if is_label else None


def stacked(tables: Mapping[str, Mapping[str, np.ndarray]], label: str) -> dict[str, np.ndarray]:
    """Several tables as one, with each one's name in the column `label`."""
    names = dict.fromkeys(name for table in tables.values() for name in table)
    if label in names:
        raise UsageError(f"a table of examples has its own column {label!r}. Rename that metric.", "loss")
    lengths = {key: len(next(iter(table.values()))) for key, table in tables.items()}
    columns = {label: np.repeat(list(lengths), list(lengths.values()))}
    for name in names:
        is_text = name == ID and any(name not in t or t[name].dtype.kind in "SUTO" for t in tables.values())
        blank = "" if is_text else np.float32("nan")
        parts = [table.get(name, np.full(lengths[key], blank)) for key, table in tables.items()]
        columns[name] = np.concatenate([_as_text(part) if is_text else part for part in parts])
    return columns


def _as_text(rows: np.ndarray) -> np.ndarray:
    texts = [row.decode(errors="replace") if isinstance(row, bytes) else str(row) for row in rows.tolist()]
    return np.array(texts)


def write_outputs(file: IO[bytes], suffix: str, arrays: Mapping[str, np.ndarray]) -> None:
    if suffix == ".npy":
        if len(arrays) != 1:
            raise UsageError(
                f"An .npy holds one array, but predict returns {listing(arrays)}. Write an .npz."
            )
        np.save(file, next(iter(arrays.values())))
    elif suffix == ".npz":
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an output named `file` for its own.
            for name, rows in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, rows)
    else:
        _write_csv(file, arrays)


def _write_csv(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    header = [
        "_".join(map(str, (name, *position)))
        for name, rows in arrays.items()
        for position in np.ndindex(rows.shape[1:])
    ]
    text = io.TextIOWrapper(file, encoding="utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, header))
    for rows in zip(*arrays.values(), strict=True):
        writer.writerow(_cell(value) for row in rows for value in np.ravel(row))
    text.detach()


def _cell(value: object) -> str:
    # A spreadsheet would run text that starts like a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return "'" * is_formula + str(value)
