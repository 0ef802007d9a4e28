"""Writes predictions to a file."""

import csv
import io
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from onward.errors import UsageError, listing
from onward.trees import named_leaves

SUFFIXES = (".npy", ".npz", ".csv")


def name_outputs(outputs: Any) -> dict[str, np.ndarray]:
    arrays = named_leaves({"predictions": outputs} if isinstance(outputs, np.ndarray) else outputs)
    # NumPy's files have no name for bfloat16 and its kin.
    return {
        name: rows if rows.dtype.isbuiltin == 1 else rows.astype(np.float32) for name, rows in arrays.items()
    }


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
    # A spreadsheet would run a name that starts like a formula.
    writer.writerow(
        f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name for name in header
    )
    for rows in zip(*arrays.values(), strict=True):
        writer.writerow(str(value) for row in rows for value in np.ravel(row))
    text.detach()
