"""What the readers share: listing a folder or a glob, and reading files that may be gzipped."""

import glob
import gzip
import os
import unicodedata
import zlib
from pathlib import Path

from onward.errors import UsageError, listing

_GZIP_START = b"\x1f\x8b\x08"
_LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def visible_files(folder: Path) -> list[Path]:
    """Lists the files below `folder` in order, without what systems and editors leave behind."""
    files = []
    for root, folders, names in os.walk(folder, followlinks=True):
        # A link back to an ancestor would make the walk endless.
        ancestors = {os.path.realpath(parent) for parent in (Path(root), *Path(root).parents)}
        shown = filter(_is_visible, folders)
        folders[:] = [name for name in shown if os.path.realpath(Path(root, name)) not in ancestors]
        files += [Path(root, name) for name in names if _is_visible(name)]
    return sorted(files, key=lambda file: [normal_name(part) for part in file.parts])


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def nearest_folder(path: Path) -> Path:
    """Returns `path` if it is a folder, and otherwise the folder that this file or glob starts in."""
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def common_folder(files: list[Path]) -> Path:
    """Returns the deepest folder that holds all these files."""
    return Path(os.path.commonpath(list({os.path.dirname(file) for file in files})))


def expand_glob(path: Path) -> list[Path]:
    """Returns `path` itself if it exists, and otherwise whatever it matches as a glob."""
    if path.exists():
        return [path]
    # Only the parts that don't exist are a pattern: a project's folder may have brackets in its name.
    base = nearest_folder(path)
    for pattern in readings_of(str(path.relative_to(base))):
        names = glob.glob(pattern, root_dir=base, recursive=True)
        if names:
            return sorted(base / name for name in names)
    return []


def readings_of(pattern: str) -> list[str]:
    """Returns the globs to try in turn. Brackets are a part of a name, if anything has such a name."""
    return list(dict.fromkeys([pattern.replace("[", "[[]"), pattern]))


def normal_name(name: str) -> str:
    """Spells a file's name the same on every system. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)


def only_file(place: Path | str, files: list[Path], key: str, kind: str = "files of this kind") -> Path:
    """Returns the one file that `place` stands for, or raises a `UsageError` if there are more or none."""
    if len(files) != 1:
        names = listing(file.name for file in files)
        raise UsageError(f"{place} holds {len(files)} {kind}: {names}. Give the path of one of them.", key)
    return files[0]


def is_gzipped(path: Path) -> bool:
    """Tells by the file's first bytes, whatever it is named."""
    with path.open("rb") as file:
        return file.read(len(_GZIP_START)) == _GZIP_START


def read_whole(path: Path, key: str) -> bytes:
    """Returns a file's content, which is unpacked if it is gzipped."""
    try:
        return gzip.decompress(path.read_bytes()) if is_gzipped(path) else path.read_bytes()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is damaged: {error}. Copy or download it again.", key) from None
