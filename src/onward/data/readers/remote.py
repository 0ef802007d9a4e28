"""Files at an fsspec URL, copied into a local cache and fetched again when they have changed."""

import contextlib
import glob
import hashlib
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from onward.data.readers.files import readings_of
from onward.errors import UsageError
from onward.utils.extras import require
from onward.utils.files import appearing, cache_folder, one_at_a_time, write_atomically

# These of a file's details change with its content. Each file system has its own names for them.
_VERSION_DETAILS = re.compile(r"size|mtime|created|etag|last[-_]?modified|generation")

_WEB_ADDRESS = re.compile(r"https?://")
_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*")


def shown(url: str) -> str:
    """Returns a URL for a message: without its password and its query, which may hold a secret."""
    return without_secrets(_split_query(url)[0])


def without_secrets(message: str) -> str:
    """Removes the passwords and queries from the URLs that a library's message quotes."""
    return _SECRETS.sub("", message)


def join(folder: str, name: str) -> str:
    """Returns the path or URL of a file in a folder. A URL's query stays at its end."""
    address, query = _split_query(folder)
    return posixpath.join(address, name) + query


def _split_query(url: str) -> tuple[str, str]:
    """Outside of a web address, a question mark belongs to a name or to a glob."""
    if not _WEB_ADDRESS.search(url):
        return url, ""
    address, mark, query = url.partition("?")
    return address, mark + query


def cached(url: str, key: str, notes: list[str]) -> Path:
    """Brings the cached copy of `url` up to date, and returns the local file, folder or glob.

    If `url` can't be reached, an earlier copy is returned, and `notes` gets a remark that says so.

    Raises:
        UsageError: It can't be reached, and there is no copy. The error is blamed on `key`.
    """
    fsspec = require("fsspec", "files", "reading from a URL", key)
    home = cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:24]
    try:
        home.mkdir(parents=True, exist_ok=True)
        with one_at_a_time(home / "lock"):  # Runs that start together fetch once.
            system, path = fsspec.core.url_to_fs(url)
            return home / "files" / _synchronise(system, path, home)
    except Exception as error:  # Each file system has errors of its own.
        cause = f"{type(error).__name__}: {error.__cause__ or error}"
        cause = without_secrets(cause.replace(url, shown(url)))
        with contextlib.suppress(OSError, ValueError, KeyError):
            name = json.loads((home / "index.json").read_bytes())["whole"]
            notes.append(f"the URL can't be reached ({cause}), so its cached copy is used")
            return Path(home, "files", name)
        repair = "Check the address and your access permissions."
        raise UsageError(f"{shown(url)} can't be fetched ({cause}). {repair}", key) from None


def _synchronise(system: Any, path: str, home: Path) -> str:
    """Makes `home/files` a copy of what `path` names, and returns the name that `path` has in there."""
    without_query = _split_query(path)[0].rstrip("/")
    base = posixpath.dirname(without_query)
    while glob.has_magic(base):
        base = posixpath.dirname(base)
    files = {}
    for address, details in _list(system, path, without_query).items():
        if details["type"] == "file":
            name = address.removeprefix(base).lstrip("/")
            files[name] = {"address": address} | details
    if not files:
        raise FileNotFoundError("no files were found there")
    if any(".." in name.split("/") for name in files):
        raise FileNotFoundError("a file name points outside its folder")

    index = home / "index.json"
    known = json.loads(index.read_bytes())["versions"] if index.exists() else {}
    versions = {name: _version(details) for name, details in files.items()}
    for name, details in files.items():
        copy = home / "files" / name
        if known.get(name) != versions[name] or not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with appearing(copy) as scratch:
                system.get_file(details["address"], str(scratch))
    for name in known.keys() - files.keys():
        (home / "files" / name).unlink(missing_ok=True)
    whole = without_query.removeprefix(base).lstrip("/")
    write_atomically(index, json.dumps({"whole": whole, "versions": versions}).encode())
    return whole


def _list(system: Any, path: str, without_query: str) -> Any:
    """Returns fsspec's details of everything in a glob, a folder or a single file, by path."""
    # A web server may answer whatever it is asked for, so a star always means a glob.
    if "*" in without_query or (glob.has_magic(without_query) and not system.exists(path)):
        return _glob(system, path)
    details = system.info(path)
    if details["type"] == "directory":
        return system.find(path, detail=True)
    return {without_query: details | {"address": path}}


def _glob(system: Any, path: str) -> Any:
    # Only the parts that don't exist are a pattern: a folder may have brackets in its name.
    folder = posixpath.dirname(path.partition("*")[0])
    while glob.has_magic(folder) and not system.exists(folder):
        folder = posixpath.dirname(folder)
    for pattern in readings_of(path.removeprefix(folder)):
        found = system.glob(glob.escape(folder) + pattern, detail=True)
        if found:
            return found
    return {}


def _version(details: dict[str, Any]) -> str:
    return repr([details[name] for name in sorted(details) if _VERSION_DETAILS.fullmatch(name.lower())])
