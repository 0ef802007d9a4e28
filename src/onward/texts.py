"""A file's text, however it was saved."""

import json

from onward.errors import UsageError


def decode(content: bytes, shown: str) -> str:
    # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without a mark. YAML has the same rule.
    for encoding in (json.detect_encoding(content), "cp1252"):
        try:
            return content.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
        except UnicodeDecodeError:
            continue
    raise UsageError(f"{shown} isn't text in a known encoding. Save it as UTF-8.")
