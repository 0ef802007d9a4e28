"""A published data file: found in the user's folder, or else downloaded once and checked."""

import hashlib
import http.client
import os
import re
import shutil
import sys
import urllib.error
import urllib.request
from pathlib import Path, PurePosixPath

from onward.data.readers import remote
from onward.errors import UsageError, brief
from onward.utils.files import appearing, cache_folder, one_at_a_time

_TIMEOUT = 60  # A download is given up after this many seconds of silence from the server.
_DATA_DIR = "`data_dir` (--data-dir on the command line)"


def fetch_data(name: str, data_dir: str | os.PathLike[str] | None, *, url: str, sha256: str) -> Path:
    """Returns the local path of a file from a public dataset, and downloads the file if needed.

    This is like `keras.utils.get_file`, but the same call also works offline if you already have the file in
    `data_dir`. If several processes start at the same time, the file is downloaded only once.

    Args:
        name: The name of the file, such as `shakespeare/input.txt`. In `data_dir`, Onward looks for this path
            first, and then for the bare file name (`input.txt`).
        data_dir: A folder or URL that already holds the file. The file is used as it is, and its checksum is
            not verified. If `None`, the file is downloaded once into `~/.cache/onward`, or into
            `$XDG_CACHE_HOME/onward` if that variable is set.
        url: The HTTP or HTTPS address to download the file from.
        sha256: The expected SHA-256 checksum of the download, as `sha256sum` prints it.

    Returns:
        The path of the file on this machine.

    Raises:
        UsageError: If the file isn't in `data_dir`, the download fails or has a different checksum, or `url`
            or `sha256` is malformed.

    Examples:
        >>> import onward, pathlib, tempfile
        >>> published = {"url": "https://example.org/input.txt", "sha256": "0" * 64}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "input.txt").write_text("To be")
        ...     onward.fetch_data("shakespeare/input.txt", folder, **published).read_text()
        'To be'
    """
    if not re.fullmatch(r"[0-9a-fA-F]{64}", str(sha256)):
        raise UsageError(f"expected 64 hex digits, as sha256sum prints, but got {brief(sha256)}.", "sha256")
    if not str(url).startswith(("http://", "https://")):
        given = brief(remote.shown(url) if isinstance(url, str) else url)
        raise UsageError(f"expected an HTTP or HTTPS address, but got {given}.", "url")
    if data_dir is None:
        return _download(PurePosixPath(name).name, url, sha256.lower())
    return _find(name, os.fspath(data_dir), url)


def _find(name: str, folder: str, url: str) -> Path:
    places = [remote.join(folder, each) for each in dict.fromkeys([name, PurePosixPath(name).name])]
    cause = ""
    for place in places:
        try:
            path = remote.cached(place, "", []) if "://" in folder else Path(place).expanduser()
        except UsageError as error:
            cause = f" {error}"
        else:
            if path.is_file():
                return path
    looked_at = " or ".join(map(remote.shown, places))
    repair = f"Save {remote.shown(url)} there. To have it downloaded instead, give no {_DATA_DIR}."
    raise UsageError(f"Could not find {looked_at}.{cause} {repair}")


def _download(name: str, url: str, sha256: str) -> Path:
    path = cache_folder() / sha256 / name
    shown = remote.shown(url)
    repair = f"Download {name} another way, and pass its folder as {_DATA_DIR}."
    if path.is_file() and _checksum(path) == sha256:
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Runs that start together would share one scratch file.
        with one_at_a_time(path.parent.with_suffix(".lock")):
            if path.is_file() and _checksum(path) == sha256:  # Another may have fetched it meanwhile.
                return path
            print(f"Downloading {shown}", file=sys.stderr)
            with appearing(path) as scratch:
                with urllib.request.urlopen(url, timeout=_TIMEOUT) as reply, scratch.open("wb") as file:
                    shutil.copyfileobj(reply, file)
                found = _checksum(scratch)
                if found != sha256:
                    raise UsageError(
                        f"{shown} has the SHA-256 checksum {found}, but {sha256} was expected. {repair}"
                    )
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()  # It holds the connection.
        cause = remote.without_secrets(str(error))
        raise UsageError(f"{shown} can't be downloaded ({cause}). {repair}") from None
    return path


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
