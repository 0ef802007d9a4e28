"""Loads a Transformers tokenizer, and notices when it is no longer the one that a model was trained with."""

import contextlib
import functools
import json
from pathlib import Path
from typing import Any

from onward.data.checksums import combine
from onward.data.sources import Encoding
from onward.data.text.templates import ChatTemplate
from onward.errors import UsageError
from onward.utils.extras import require
from onward.utils.hub import HUB, Repository, from_pretrained, import_transformers, pinned_address

_KEY = "tokenizer"
_NO_LIMIT = 2**31 - 1
_SETTINGS_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
)
_FAST_FILE = "tokenizer.json"
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")


class Tokenizer:
    """A tokenizer, and what Onward needs to know about it.

    Attributes:
        source: Its folder, or its Hub address with the commit.
        native: The Transformers object.
        checksum: Of its vocabulary, special tokens and chat template, which no library's update changes.
        details: A checksum of everything that may change its output.
    """

    def __init__(self, source: str, trust_remote_code: bool, key: str) -> None:
        transformers = import_transformers("reading text", key)
        self.source = source
        self.trust_remote_code = trust_remote_code
        if source.startswith(HUB):
            _complete_cache(Repository.at(source, key), key)
        self.native = native = from_pretrained(transformers.AutoTokenizer, source, key, trust_remote_code)
        vocabulary = native.get_vocab()
        if len(vocabulary) <= len(native.all_special_tokens):  # A model's config alone gives such a one.
            raise UsageError(
                f"{source} has no vocabulary. Save the tokenizer there with save_pretrained.", key
            )
        identity = [vocabulary, native.chat_template, native.bos_token_id, native.eos_token_id]
        self.checksum = combine([json.dumps(identity, sort_keys=True)])
        rules = native.backend_tokenizer.to_str() if native.is_fast else _versions(source)
        settings = [native.special_tokens_map, native.split_special_tokens, native.truncation_side]
        self.details = combine([self.checksum, rules, settings, transformers.__version__])

    @property
    def model_max_length(self) -> int:
        return int(min(self.native.model_max_length, _NO_LIMIT))

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.native)

    @functools.cached_property
    def start_tokens(self) -> list[int]:
        """The special tokens that it puts before a text."""
        encoded = self.native("a", return_special_tokens_mask=True)
        return list(encoded["input_ids"][: [*encoded["special_tokens_mask"], 0].index(0)])

    def encode(self, texts: list[str], **options: Any) -> Any:
        """Tokenizes texts as they are, without adding special tokens."""
        return self.native(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

    def check_same(self, encoding: Encoding, key: str) -> None:
        """Refuses to stand in for another tokenizer."""
        if self.checksum == encoding["checksum"]:
            return
        problem = f"{self.source} isn't the tokenizer that the model is trained with, {encoding['tokenizer']}"
        if self.source == encoding["tokenizer"]:
            problem = f"the tokenizer {self.source} has changed since the model was trained"
        repair = "Use the same tokenizer, or start a new run."
        raise UsageError(f"{problem}: its vocabulary or its chat template differs. {repair}", key)


def _complete_cache(repository: Repository, key: str) -> None:
    """Downloads the files that the Hub's cache knows nothing of.

    Transformers makes a tokenizer from whichever files are cached, even if that is only the model's config.
    """
    hub = require("huggingface_hub", "hub", "reading from the Hugging Face Hub", key)

    def fetch(name: str) -> bool:
        known = hub.try_to_load_from_cache(repository.name, name, revision=repository.revision)
        if known is None:
            with contextlib.suppress(hub.errors.HfHubHTTPError):  # Few tokenizers have all of the files.
                known = hub.hf_hub_download(repository.name, name, revision=repository.revision)
        return isinstance(known, str)

    with contextlib.suppress(hub.errors.LocalEntryNotFoundError):  # Offline, the cache has to do.
        others = () if fetch(_FAST_FILE) else _VOCABULARY_FILES
        for name in (*_SETTINGS_FILES, *others):
            fetch(name)


def open_tokenizer(source: str, trust_remote_code: bool, key: str) -> Tokenizer:
    """Returns the tokenizer at a Hub address or in a folder. All callers share it, so none may change it."""
    source = pinned_address(source, key) if source.startswith(HUB) else Repository.at(source, key).name
    try:
        return _open(source, trust_remote_code, _versions(source))
    except UsageError as error:
        raise UsageError(error.problem, key) from None


@functools.lru_cache(maxsize=4)
def _open(source: str, trust_remote_code: bool, versions: object) -> Tokenizer:
    return Tokenizer(source, trust_remote_code, _KEY)


def _versions(source: str) -> object:
    """Returns something that changes when the tokenizer's files do."""
    if source.startswith(HUB):
        return source
    stats = {file.name: file.stat() for file in sorted(Path(source).iterdir()) if file.is_file()}
    return tuple((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items())


def saved_tokenizer(encoding: Encoding, key: str = _KEY) -> Tokenizer:
    """Returns the shared tokenizer that the training data was read with."""
    tokenizer = open_tokenizer(encoding["tokenizer"], encoding["trust_remote_code"], key)
    tokenizer.check_same(encoding, key)
    return tokenizer


def load_tokenizer(encoding: Encoding) -> Any:
    """Returns the Transformers tokenizer that the training data was read with, as the caller's own copy.

    Raises:
        UsageError: It can't be loaded, or has changed since.
    """
    tokenizer = Tokenizer(encoding["tokenizer"], encoding["trust_remote_code"], _KEY)
    tokenizer.check_same(encoding, _KEY)
    return tokenizer.native


def end_token_ids(encoding: Encoding) -> list[int]:
    """Returns the ids of the tokens that end an answer: the end of text, and the end of a chat's turn."""
    tokenizer = saved_tokenizer(encoding)
    ids = [tokenizer.native.eos_token_id, tokenizer.template.end_token]
    return [token for token in dict.fromkeys(ids) if token is not None]
