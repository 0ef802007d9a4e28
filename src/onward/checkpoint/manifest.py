"""A checkpoint's manifest, which lists its files with their sizes and checksums.

Orbax neither syncs what it writes nor notices a flipped byte, so the manifest is what makes a folder a
checkpoint, and what says that it is still whole.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onward.errors import CheckpointError, UsageError
from onward.utils.files import write_atomically
from onward.version import __version__

FORMAT = 4  # The run format, which a run's record, its checkpoints and its mirror all state.
MANIFEST_NAME = "manifest.json"
OWN_DATABASE = "ocdbt.process_"  # Orbax puts what a process writes into this folder, plus its number.

MakeError = Callable[[Path, str], CheckpointError]


def writer_of(file: str) -> int:
    """Returns the process that wrote a file, given its path in the checkpoint."""
    found = re.search(rf"/{re.escape(OWN_DATABASE)}(\d+)/", file)
    return int(found[1]) if found else 0


def damaged(folder: Path, how: str) -> CheckpointError:
    """Makes the error for a damaged checkpoint."""
    return CheckpointError(f"The checkpoint {folder} is damaged: {how}.")


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint's `manifest.json` holds.

    Attributes:
        step: The number of updates before the save.
        fingerprint: A checksum of the model's arrays.
        store: The subfolder that holds the arrays.
        arrays: Each array's `dtype` and `shape`, by name.
        files: Each file's `size` and `sha256`, by path.
        progress: What `fit` needs in order to resume. It is None where `Trainer.save` wrote the checkpoint.
        data: How inputs are read: the ragged fields, a table's encoding, and the classes.
        frozen: The name of the frozen store that has the rest of the model's arrays, if there is one.
        format: The version of the checkpoint's layout.
        onward: The version of Onward that wrote it.
    """

    step: int
    fingerprint: str
    store: str
    arrays: dict[str, dict[str, Any]]
    files: dict[str, dict[str, Any]]
    progress: dict[str, Any] | None
    data: dict[str, Any] | None = None
    frozen: str | None = None
    format: int = FORMAT
    onward: str = __version__

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Reads a checkpoint's manifest, and checks that each file is there in its size.

        Raises:
            CheckpointError: The manifest or one of the files is missing, altered or cut short.
        """
        manifest = cls.parse(folder)
        manifest.verify(folder, contents=False)
        return manifest

    @classmethod
    def parse(cls, folder: Path, make_error: MakeError = damaged) -> "Manifest":
        """Like `read`, but looks at no other file."""
        try:
            sealed = json.loads((folder / MANIFEST_NAME).read_bytes())
            body = sealed["checkpoint"]
            intact = sealed["sha256"] == _seal(body)
        except FileNotFoundError:
            raise make_error(folder, f"{MANIFEST_NAME} is missing") from None
        except (ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise make_error(folder, f"{MANIFEST_NAME} was altered or truncated")
        check_format(body, folder)
        return cls(**body)

    def write(self, folder: Path) -> None:
        """Replaces the folder's manifest in one step, together with a checksum of its own."""
        sealed = {"sha256": _seal(vars(self)), "checkpoint": vars(self)}
        write_atomically(folder / MANIFEST_NAME, json.dumps(sealed).encode())

    def share(self, process: int, processes: int) -> "Manifest":
        """Returns the manifest with only one process's files. As far as can be, it wrote them itself."""
        own = {name: file for name, file in self.files.items() if writer_of(name) % processes == process}
        return replace(self, files=own)

    def verify(self, folder: Path, contents: bool = True, make_error: MakeError = damaged) -> None:
        """Raises a `CheckpointError` unless each file has its size, and with `contents` its checksum too."""
        for name, expected in self.files.items():
            try:
                size = (folder / name).stat().st_size
                if size != expected["size"]:
                    raise make_error(folder, f"{name} has {size:,} bytes instead of {expected['size']:,}")
                if contents and describe_file(folder / name) != expected:
                    raise make_error(folder, f"{name} doesn't match its checksum")
            except FileNotFoundError:
                raise make_error(folder, f"{name} is missing") from None


def check_format(values: dict[str, Any], path: Path | str) -> None:
    """Refuses a file that a newer Onward wrote."""
    if values["format"] not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has run format {values['format']}, from Onward {values['onward']}, but Onward "
            f"{__version__} knows formats up to {FORMAT}. Upgrade Onward to open it."
        )


def describe_file(path: Path) -> dict[str, Any]:
    """Returns a file's entry for `Manifest.files`."""
    with path.open("rb") as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "size": file.tell()}


def _seal(body: object) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
