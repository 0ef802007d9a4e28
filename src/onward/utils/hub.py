"""Loads models and tokenizers of Hugging Face Transformers, from the Hub or from a local folder."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from onward.errors import UsageError
from onward.utils.extras import require

HUB = "hf://"

_ADDRESS = re.compile(r"hf://(?P<repo>[\w.-]+(?:/[\w.-]+)?)(?:@(?P<revision>[^@]+?))?/?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NOT_FOUND = "Check the name and the connection. A private or gated model needs HF_TOKEN."


class Repository(NamedTuple):
    """A place on the Hub, or a local folder, which has no revision."""

    name: str
    revision: str | None

    @classmethod
    def at(cls, source: str, key: str) -> "Repository":
        """Reads `hf://owner/name`, `hf://owner/name@revision` or a folder's path.

        Raises:
            UsageError: It is none of these. The error names the setting `key`.
        """
        match = _ADDRESS.fullmatch(source)
        if match:
            return cls(match["repo"], match["revision"])
        folder = Path(source).expanduser()
        if "://" in source or not folder.is_dir():
            raise UsageError(
                f"{source} is neither a folder nor an address on the Hugging Face Hub. Write "
                "hf://owner/name, hf://owner/name@revision, or a folder that save_pretrained wrote.",
                key,
            )
        return cls(str(folder.absolute()), None)

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT.fullmatch(self.revision or ""))


def import_transformers(purpose: str, key: str) -> Any:
    """Returns the Transformers library, or raises a `UsageError` that names the extra to install."""
    return require("transformers", "transformers", purpose, key)


def pinned_address(address: str, key: str) -> str:
    """Returns a Hub address with the commit that it stands for now. Offline, the Hub's cache answers."""
    repository = Repository.at(address, key)
    if repository.is_pinned:
        return address
    hub = require("huggingface_hub", "hub", "reading from the Hugging Face Hub", key)
    failure = None
    for name in ("config.json", "tokenizer_config.json"):  # A repository may hold only a tokenizer.
        try:
            file = hub.hf_hub_download(repository.name, name, revision=repository.revision)
        except Exception as error:  # Its own errors and its HTTP client's share no base.
            failure = failure or error
        else:
            return (
                f"{HUB}{repository.name}@{Path(file).parent.name}"  # The cache has a folder for each commit.
            )
    raise UsageError(f"could not find {address}. {_NOT_FOUND} ({_one_line(failure)})", key)


def from_pretrained(kind: Any, source: str, key: str, trust_remote_code: bool = False, **options: Any) -> Any:
    """Calls `kind.from_pretrained`. A commit that is in the Hub's cache needs no network.

    Args:
        kind: A class of Transformers, such as `AutoTokenizer`.
        source: A Hub address or a folder.
        key: The setting that errors name.
        trust_remote_code: Whether Python code from the source may run.
        **options: Further arguments for `from_pretrained`.

    Raises:
        UsageError: The source can't be found or read, or needs its own code to run.
    """
    repository = Repository.at(source, key)
    options |= {"revision": repository.revision, "trust_remote_code": trust_remote_code}
    with quiet_transformers():
        if repository.is_pinned:
            with contextlib.suppress(Exception):  # Any other cause than a missing file shows again below.
                return kind.from_pretrained(repository.name, local_files_only=True, **options)
        try:
            return kind.from_pretrained(repository.name, **options)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UsageError(
                    f"{source} comes with its own Python code, which Onward runs only if you ask for it. "
                    "Read that code, and then add `trust_remote_code: true` beside the source.",
                    key,
                ) from None
            repair = _NOT_FOUND if source.startswith(HUB) and isinstance(error, OSError) else ""
            raise UsageError(f"could not load {source}: {_one_line(error)} {repair}".rstrip(), key) from None


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Turns off the library's progress bars and notes for a while. Onward says what matters of them."""
    logging = import_transformers("this model", "model").utils.logging
    verbosity = logging.get_verbosity()
    shows_progress = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_progress:
            logging.enable_progress_bar()


def _one_line(error: Exception | None) -> str:
    return " ".join(str(error).split())[:600]
