"""Files at an fsspec URL, copied into a local cache and fetched again when they have changed."""

import contextlib
import fcntl
import glob
import hashlib
import json
import posixpath
from pathlib import Path
from typing import Any

from onward.errors import UsageError
from onward.utils.extras import require
from onward.utils.files import appearing, cache_folder, write_atomically

_VERSIONS = (
    "size",
    "mtime",
    "created",
    "etag",
    "lastmodified",
    "last-modified",
    "last_modified",
    "generation",
)


def shown(url: str) -> str:
    """Without its query, which may hold a secret."""
    return url.partition("?")[0] if url.startswith("http") else url


def cached(url: str, key: str, notes: list[str]) -> Path:
    """The local file, folder or glob that stands for `url`."""
    fsspec = require("fsspec", "files", "reading from a URL", key)
    home = cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:24]
    try:
        home.mkdir(parents=True, exist_ok=True)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Runs that start together fetch once.
            system, path = fsspec.core.url_to_fs(url)
            return home / "files" / _synchronise(system, path, home)
    except Exception as error:  # Each file system has errors of its own.
        cause = f"{type(error).__name__}: {error.__cause__ or error}".replace(url, shown(url))
        with contextlib.suppress(OSError, ValueError, KeyError):
            name = json.loads((home / "index.json").read_bytes())["whole"]
            notes.append(f"can't be reached ({cause}), so its cached copy is used")
            return Path(home, "files", name)
        raise UsageError(
            f"{shown(url)} can't be fetched ({cause}). Check the address, and your access.", key
        ) from None


def _synchronise(system: Any, path: str, home: Path) -> str:
    is_web = path.startswith(("http://", "https://"))
    plain = path.partition("?")[0].rstrip("/") if is_web else path.rstrip("/")
    base = posixpath.dirname(plain)
    while glob.has_magic(base):
        base = posixpath.dirname(base)
    if glob.has_magic(plain):
        listed = system.glob(path, detail=True)
    elif (info := system.info(path))["type"] == "directory":
        listed = system.find(path, detail=True)
    else:
        listed = {plain: info | {"address": path}}
    files = {
        name.removeprefix(base).lstrip("/"): (name, info)
        for name, info in listed.items()
        if info["type"] == "file"
    }
    if not files or any(".." in name.split("/") for name in files):
        raise FileNotFoundError("it holds no file" if not files else "a file's name leads out of its folder")

    index, folder = home / "index.json", home / "files"
    known = json.loads(index.read_bytes())["versions"] if index.exists() else {}
    versions = {
        name: repr([v for k, v in sorted(info.items()) if k.lower() in _VERSIONS])
        for name, (_, info) in files.items()
    }
    for name, (address, info) in files.items():
        if known.get(name) != versions[name] or not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with appearing(folder / name) as scratch:
                system.get_file(info.get("address", address), str(scratch))
    for name in known.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
    whole = plain.removeprefix(base).lstrip("/")
    write_atomically(index, json.dumps({"whole": whole, "versions": versions}).encode())
    return whole
