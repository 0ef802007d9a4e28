"""A checkpoint's manifest, which lists its files with their sizes and checksums.

Orbax neither syncs what it writes nor notices a flipped byte, so the manifest is what makes a folder a
checkpoint, and what says that it is still whole.
"""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError
from onward.runs.record import FORMAT, check_format
from onward.utils.files import write_atomically
from onward.version import __version__

MANIFEST_NAME = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    step: int
    fingerprint: str
    store: str  # The subfolder that holds the arrays.
    arrays: dict[str, dict[str, Any]]  # By name: dtype and shape.
    files: dict[str, dict[str, Any]]  # By path: size and SHA-256.
    progress: dict[str, Any] | None  # None where `Trainer.save` wrote it.
    data: dict[str, Any] | None = None  # How inputs are read: ragged fields, a table's encoding, classes.
    format: int = FORMAT
    onward: str = __version__

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads the manifest, and checks that each file is there in its size."""
        try:
            sealed = json.loads((folder / MANIFEST_NAME).read_bytes())
            body, intact = sealed["checkpoint"], sealed["sha256"] == _seal(sealed["checkpoint"])
        except FileNotFoundError:
            raise damaged(folder, f"{MANIFEST_NAME} is missing") from None
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise damaged(folder, f"{MANIFEST_NAME} was altered or cut short")
        check_format(body, folder)
        manifest = cls(**body)
        manifest.verify(folder, contents=False)
        return manifest

    def write(self, folder: Path) -> None:
        sealed = {"sha256": _seal(vars(self)), "checkpoint": vars(self)}
        write_atomically(folder / MANIFEST_NAME, json.dumps(sealed).encode())

    def verify(self, folder: Path, contents: bool = True) -> None:
        for name, expected in self.files.items():
            try:
                if (size := (folder / name).stat().st_size) != expected["size"]:
                    raise damaged(folder, f"{name} has {size:,} bytes instead of {expected['size']:,}")
                if contents and describe_file(folder / name) != expected:
                    raise damaged(folder, f"{name} doesn't match its checksum")
            except FileNotFoundError:
                raise damaged(folder, f"{name} is missing") from None


def describe_file(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "size": file.tell()}


def damaged(folder: Path, how: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint {folder} is damaged: {how}.")


def _seal(body: object) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
