"""Reads a warm start's arrays by name."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np

from onward.checkpoint.manifest import Manifest
from onward.checkpoint.safetensors_files import read_index, read_safetensors, read_shards
from onward.errors import UsageError, listing, suggest
from onward.runs.locate import find_checkpoint
from onward.runs.weights import load_weights
from onward.utils.extras import require
from onward.utils.trees import PyTree, named_leaves
from onward.warm_start.settings import WarmStart

_KEY = "warm_start.source"
_USUAL_FILE = "model.safetensors"
_USUAL_INDEX = "model.safetensors.index.json"
_HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?")
_HUB_URL = re.compile(
    r"https://huggingface\.co/(?P<repo>[^/]+/[^/?]+)/?(?:(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?]*).*)?"
)


def read_source(settings: WarmStart) -> dict[str, np.ndarray]:
    """Returns the arrays of a run folder, safetensors files here or on the Hub, or a mapping, by name.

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
    file = _weights_in(file) or file
    return read_shards(file, _KEY) if _is_index(file) else read_safetensors(file, _KEY)


def _weights_in(folder: Path) -> Path | None:
    """Returns a model folder's weights, or the index of their shards. Transformers prefers the former too."""
    return next(filter(Path.is_file, [folder / _USUAL_FILE, folder / _USUAL_INDEX]), None)


def _is_index(file: Path) -> bool:
    return file.suffix == ".json"


def _is_run(source: str | Path | Mapping[str, Any]) -> bool:
    if isinstance(source, Mapping):
        return False
    folder = Path(source).expanduser()
    return folder.is_dir() and _weights_in(folder) is None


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
        indices = sorted(file.name for file in folder.glob("*.safetensors.index.json"))
        files = indices or sorted(file.name for file in folder.glob("*.safetensors"))
        problem = error.problem
        if files:
            problem = f"{folder} is a folder. Name one of its files: {listing(files)}."
        raise UsageError(problem, _KEY) from None


def _download(address: str) -> Path:
    """Downloads a safetensors file, or an index with its shards, and returns where that file is."""
    match = _HUB_ADDRESS.fullmatch(address) or _HUB_URL.fullmatch(address)
    if match is None:
        repair = "Write hf://owner/model/file or hf://owner/model@revision/file, or download the file first."
        raise UsageError(f"{address} isn't the address of a file on the Hugging Face Hub. {repair}", _KEY)
    repo = match["repo"]
    revision = unquote(match["revision"]) if match["revision"] else None
    names = [unquote(match["file"])] if match["file"] else [_USUAL_FILE, _USUAL_INDEX]
    file = _download_first(repo, revision, names)
    if not _is_index(file):
        return file
    folder = PurePosixPath(names[0]).parent
    for shard in sorted(set(read_index(file, _KEY).values())):
        # The cache has a folder for each commit.
        if _download_first(repo, revision, [str(folder / shard)]) != file.parent / shard:
            problem = f"{repo} was changed while its shards were being downloaded."
            raise UsageError(f"{problem} Try again, or give a commit hash as the revision.", _KEY)
    return file


def _download_first(repo: str, revision: str | None, names: list[str]) -> Path:
    """Downloads the first of these files that a repository has into the Hub's cache.

    The Hub's settings for tokens, mirrors and working offline apply.
    """
    hub = require("huggingface_hub", "hub", "reading from the Hugging Face Hub", _KEY)
    tried = []
    for name in names:
        tried.append(name)
        try:
            return Path(str(hub.hf_hub_download(repo, name, revision=revision)))
        except Exception as error:  # Its own errors and its HTTP client's share no base.
            cause = " ".join(str(error).split())
            if not isinstance(error, hub.errors.EntryNotFoundError):
                break
    repair = "Check the name and the connection. A private or gated model needs HF_TOKEN."
    raise UsageError(f"could not download {' or '.join(tried)} from {repo}. {repair} ({cause})", _KEY)
