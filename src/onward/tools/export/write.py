"""Checks where an export goes, and makes it appear there whole."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from onward.checkpoint.safetensors_files import write_safetensors
from onward.errors import UsageError
from onward.tools.export import pretrained
from onward.tools.export.predictor import write_predictor
from onward.tools.export.subjects import Subject
from onward.tools.export.train_step import DESCRIPTION_NAME, FILE_NAMES, write_train_step
from onward.utils.extras import require
from onward.utils.files import appearing, discard, scratch_path, writing

_FOR_PYTORCH = {"hub": pretrained.write_hub_folder, "adapter": pretrained.write_adapter_folder}


def export(subject: Subject, what: str, platforms: Sequence[str], out: Path, overwrite: bool) -> list[str]:
    """Returns what there is to say of it."""
    _check_free(out, what, overwrite)
    notes = (
        []
        if subject.is_run
        else [
            "The exported weights are untrained. For trained weights, export a run folder instead of a "
            "config."
        ]
    )
    if what == "weights":
        weights = subject.weights()
        with writing(out):
            write_safetensors(out, weights)
        return notes
    if what in _FOR_PYTORCH:
        with subject.predicting() as (experiment, core, _), _replacing_folder(out) as scratch:
            return notes + _FOR_PYTORCH[what](experiment, core, scratch)
    require("flatbuffers", "export", f"--what {what}")
    if what == "predict":
        with subject.predicting() as predicting, writing(out), appearing(out) as scratch:
            return notes + write_predictor(*predicting, platforms, scratch)
    with subject.training() as preview, _replacing_folder(out) as scratch:
        platform = platforms[0] if platforms else jax.export.default_export_platform()
        return notes + write_train_step(preview, platform, scratch)


@contextlib.contextmanager
def _replacing_folder(out: Path) -> Iterator[Path]:
    """An earlier export goes only when the new one is complete."""
    earlier = scratch_path(scratch_path(out))
    with writing(out):
        with appearing(out) as scratch:
            yield scratch
            discard(earlier)
            if out.exists():
                out.rename(earlier)
        discard(earlier)


def _check_free(out: Path, what: str, overwrite: bool) -> None:
    is_folder = what == "train-step" or what in _FOR_PYTORCH
    if not os.path.lexists(out) or (is_folder and out.is_dir() and not any(out.iterdir())):
        return
    if out.is_dir() and not (is_folder and _is_an_export(out)):
        kind = "a new folder" if is_folder else "a file"
        raise UsageError(
            f"--out {out} is a folder that contains other files. Give the path of {kind}, for example "
            "inside that folder."
        )
    if is_folder and not out.is_dir():
        raise UsageError(
            f"--out {out} is a file, but --what {what} is exported as a folder. Choose another name."
        )
    if not overwrite:
        raise UsageError(f"--out {out} already exists. Nothing was written. To replace it, add --overwrite.")


def _is_an_export(folder: Path) -> bool:
    names = {entry.name for entry in folder.iterdir()}
    return (DESCRIPTION_NAME in names and names <= FILE_NAMES) or pretrained.is_an_export(folder)
