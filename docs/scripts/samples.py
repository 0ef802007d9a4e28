"""Finds the code samples in a Markdown page."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/getting-started/tutorial.md"

_RUNNABLE_BLOCK = re.compile(r"^```(python|yaml|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_FILE_NAME_COMMENT = re.compile(r"# (\w+\.\w+)\n")


@dataclass(frozen=True)
class Sample:
    """A code block to run, or to save as a file if its first line is a comment with a file name."""

    language: str
    code: str

    @property
    def file_name(self) -> str | None:
        match = _FILE_NAME_COMMENT.match(self.code)
        return match[1] if match else None


def split_page(page: Path) -> Iterator[str | Sample]:
    """Yields the page's samples, and the text between them. A `console` block counts as text."""
    text = page.read_text()
    position = 0
    for block in _RUNNABLE_BLOCK.finditer(text):
        yield text[position : block.start()]
        yield Sample(language=block[1], code=block[2])
        position = block.end()
    yield text[position:]


def samples_of(page: Path) -> list[Sample]:
    """Returns the page's samples in order."""
    return [part for part in split_page(page) if isinstance(part, Sample)]
