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
from onward.utils.trees import named_leaves
from onward.warm_start.settings import WarmStart

_KEY = "warm_start.source"
_USUAL_FILE = "model.safetensors"
_HUB_FORMS = (
    r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?",
    r"https://huggingface\.co/(?P<repo>[^/]+/[^/?]+)/?(?:(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?]*).*)?",
)


def read_source(settings: WarmStart) -> dict[str, np.ndarray]:
    source = settings.source
    if not isinstance(source, Mapping) and "://" not in str(source):
        source = Path(source).expanduser()
        if _is_run(source):
            return _read_run(source, settings)
    if settings.ema or settings.checkpoint != "latest":
        key = "warm_start.ema" if settings.ema else "warm_start.checkpoint"
        raise UsageError("it applies to a run folder, and the source isn't one. Remove it.", key)
    if isinstance(source, Mapping):
        return {name: np.asarray(array) for name, array in named_leaves(_as_dicts(source)).items()}
    file = _download(source) if isinstance(source, str) else source
    if not file.exists():
        near = [other.name for other in file.parent.glob("*") if other.is_dir() or "safet" in other.suffix]
        repair = suggest(file.name, near) if near else "Correct the path."
        raise UsageError(f"{file} doesn't exist. {repair} A Hub file is hf://owner/model/file.", _KEY)
    return read_safetensors(file / _USUAL_FILE if file.is_dir() else file, _KEY)


def _is_run(source: Any) -> bool:
    folder = None if isinstance(source, Mapping) else Path(source).expanduser()
    return folder is not None and folder.is_dir() and not (folder / _USUAL_FILE).is_file()


def reading_of(settings: WarmStart) -> dict[str, Any] | None:
    """How the source's run read its inputs, without which its weights mean little."""
    is_run = _is_run(settings.source)
    return Manifest.read(find_checkpoint(settings.source, settings.checkpoint)).data if is_run else None


def _as_dicts(node: Any) -> Any:
    return {name: _as_dicts(item) for name, item in node.items()} if isinstance(node, Mapping) else node


def _read_run(folder: Path, settings: WarmStart) -> dict[str, np.ndarray]:
    try:
        return load_weights(folder, settings.checkpoint, ema=settings.ema)
    except UsageError as error:
        files = sorted(file.name for file in folder.glob("*.safetensors"))
        problem = (
            f"{folder} is a folder. Name one of its files: {listing(files)}." if files else error.problem
        )
        raise UsageError(problem, _KEY) from None


def _download(address: str) -> Path:
    """Into the Hub's own cache, with its own settings for tokens, mirrors and working offline."""
    match = next(filter(None, (re.fullmatch(form, address) for form in _HUB_FORMS)), None)
    if match is None:
        repair = "Write hf://owner/model/file or hf://owner/model@revision/file, or download the file first."
        raise UsageError(f"{address} isn't the address of a file on the Hugging Face Hub. {repair}", _KEY)
    hub = require("huggingface_hub", "hub", "reading from the Hub", _KEY)
    file, revision = unquote(match["file"] or _USUAL_FILE), match["revision"] and unquote(match["revision"])
    try:
        return Path(str(hub.hf_hub_download(match["repo"], file, revision=revision)))
    except Exception as error:  # Its own errors and its HTTP client's share no base.
        cause = " ".join(str(error).split())
        repair = "Check the name and the connection. A private or gated model needs HF_TOKEN."
        raise UsageError(
            f"could not download {file} from {match['repo']}. {repair} ({cause})", _KEY
        ) from None
