"""Reads a warm start's arrays by name."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from onward.checkpoint.manifest import Manifest
from onward.checkpoint.safetensors_files import read_safetensors
from onward.errors import UsageError, listing, suggest
from onward.runs.folder import find_checkpoint
from onward.runs.weights import load_weights
from onward.utils.extras import require
from onward.utils.trees import PyTree, named_leaves
from onward.warm_start.settings import WarmStart

_KEY = "warm_start.source"
_USUAL_FILE = "model.safetensors"
_HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?")
_HUB_URL = re.compile(
    r"https://huggingface\.co/(?P<repo>[^/]+/[^/?]+)/?(?:(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?]*).*)?"
)


def read_source(settings: WarmStart) -> dict[str, np.ndarray]:
    """Returns the arrays of a run folder, a safetensors file, a file on the Hub or a mapping, by name.

    Raises:
        UsageError: If the source can't be read, or a setting doesn't apply to its kind.
    """
    source = settings.source
    if not isinstance(source, Mapping) and "://" not in str(source):
        source = Path(source).expanduser()
        if _is_run(source):
            return _read_run(source, settings)
    if settings.ema or settings.checkpoint != "latest":
        key = "warm_start.ema" if settings.ema else "warm_start.checkpoint"
        raise UsageError("this setting only applies when the source is a run folder. Remove it.", key)
    if isinstance(source, Mapping):
        return {name: np.asarray(array) for name, array in named_leaves(_as_dicts(source)).items()}
    file = _download(source) if isinstance(source, str) else source
    if not file.exists():
        near = [other.name for other in file.parent.glob("*") if other.is_dir() or "safet" in other.suffix]
        repair = suggest(file.name, near) if near else "Correct the path."
        raise UsageError(
            f"{file} doesn't exist. "
            f"{repair} For a file on the Hugging Face Hub, write hf://owner/model/file.",
            _KEY,
        )
    return read_safetensors(file / _USUAL_FILE if file.is_dir() else file, _KEY)


def _is_run(source: str | Path | Mapping[str, Any]) -> bool:
    if isinstance(source, Mapping):
        return False
    folder = Path(source).expanduser()
    return folder.is_dir() and not (folder / _USUAL_FILE).is_file()


def reading_of(settings: WarmStart) -> dict[str, Any] | None:
    """Returns how the source's run read its inputs, without which its weights mean little.

    The result is None if the source isn't a run.
    """
    if not _is_run(settings.source):
        return None
    return Manifest.read(find_checkpoint(settings.source, settings.checkpoint)).data


def _as_dicts(node: PyTree) -> PyTree:
    """Turns nested mappings of any class into dicts, which JAX can flatten."""
    if isinstance(node, Mapping):
        return {name: _as_dicts(item) for name, item in node.items()}
    return node


def _read_run(folder: Path, settings: WarmStart) -> dict[str, np.ndarray]:
    try:
        return load_weights(folder, settings.checkpoint, ema=settings.ema)
    except UsageError as error:
        files = sorted(file.name for file in folder.glob("*.safetensors"))
        problem = error.problem
        if files:
            problem = f"{folder} is a folder. Name one of its files: {listing(files)}."
        raise UsageError(problem, _KEY) from None


def _download(address: str) -> Path:
    """Downloads a file into the Hub's cache, with its settings for tokens, mirrors and working offline."""
    match = _HUB_ADDRESS.fullmatch(address) or _HUB_URL.fullmatch(address)
    if match is None:
        repair = "Write hf://owner/model/file or hf://owner/model@revision/file, or download the file first."
        raise UsageError(f"{address} isn't the address of a file on the Hugging Face Hub. {repair}", _KEY)
    hub = require("huggingface_hub", "hub", "reading from the Hugging Face Hub", _KEY)
    file = unquote(match["file"] or _USUAL_FILE)
    revision = unquote(match["revision"]) if match["revision"] else None
    try:
        return Path(str(hub.hf_hub_download(match["repo"], file, revision=revision)))
    except Exception as error:  # Its own errors and its HTTP client's share no base.
        cause = " ".join(str(error).split())
        repair = "Check the name and the connection. A private or gated model needs HF_TOKEN."
        problem = f"could not download {file} from {match['repo']}."
        raise UsageError(f"{problem} {repair} ({cause})", _KEY) from None
