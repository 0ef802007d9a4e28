"""Tables in text files. A later file that lacks the training file's options is read again with them.

An evaluation file is opened before the training data's encoding is known, so its first reading may be wrong,
or may fail. `encoded` then borrows what the file needs.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onward.data.checksums import checksum_files
from onward.data.dividing import read_divided
from onward.data.readers import FileOptions
from onward.data.readers.cells import Column, is_number
from onward.data.readers.tables import Table, is_format_2
from onward.data.readers.text_files import GUESS_NOTE, MAX_LINES, Provisional, decode_text, read_checked
from onward.data.sampler import Indices
from onward.data.sources import Encoding, Source
from onward.errors import UsageError

NO_HEADER_REPAIR = "If the file has no header, name its columns with the `columns` option."


@dataclass
class Parsed:
    """What a parser found in a text.

    Attributes:
        columns: The columns by name.
        notes: What was skipped.
        delimiter: What separates the cells, if it is a CSV file.
        has_bare_quotes: Whether quotes were found to be ordinary characters.
        has_footer: Whether rows at the end were skipped.
    """

    columns: dict[str, Column]
    notes: list[str] = field(default_factory=list)
    delimiter: str | None = None
    has_bare_quotes: bool = False
    has_footer: bool = False


@dataclass
class TextFiles:
    """Some text files, and how to read them.

    Attributes:
        files: The files.
        parse: It gets this object, and reads its `texts`. It returns a source if they hold no table.
        options: What the user has said, and what has been borrowed from the training file.
        key: The argument or config key that the data was passed as.
        label: The name that messages use for the data.
        optional: The columns that a file without a header may lack.
        is_guess: Whether a file was found not to be Unicode.
    """

    files: list[Path]
    parse: Callable[["TextFiles"], Parsed | Source]
    options: FileOptions
    key: str
    label: str
    optional: list[str] = field(default_factory=list)
    is_guess: bool = False

    def texts(self) -> Iterator[str]:
        """Yields the text of each file."""
        contents = read_divided(functools.partial(read_checked, key=self.key), self.files, self.key)
        for file in self.files:
            was_guess = self.is_guess
            self.is_guess = True  # It stays so if the file is in no usual encoding.
            text, is_guess = decode_text(next(contents), file, self.options.encoding, self.key)
            self.is_guess = was_guess or is_guess
            yield text

    def open(self) -> Source:
        """Returns the table. Without a `target`, this may not be training data, so an error is put off."""
        try:
            parsed = self.parse(self)
            return _TextTable(self, parsed) if isinstance(parsed, Parsed) else parsed
        except UsageError as error:
            if self.options.target or self.options.columns:
                raise
            return _Unread(self, error)

    def reopened(self, encoding: Encoding | None, names: list[str] | None, labelled: bool) -> Source | None:
        """Returns the table as read with one of the training file's options, or None if none is needed.

        Args:
            encoding: What was learned from the training data.
            names: The columns that the last reading found, or None if it failed.
            labelled: Whether the labels are needed.
        """
        if not encoding:
            return None
        saved = encoding.get("options", {})
        found = {name.lower() for name in names or ()}
        wanted = {rule["name"].lower() for rule in encoding.get("inputs", ())}
        # A row of data may hold a number that is also a column's name.
        has_header = wanted <= found or any(not is_number(name, ".") for name in wanted & found)
        is_needed = {
            "encoding": self.is_guess,
            "delimiter": not has_header,
            "columns": not has_header,
            "quotes": True,
            "footer": True,
        }
        for name, value in saved.items():
            if is_needed[name] and getattr(self.options, name) is None:
                options = self.options.model_copy(update={name: value})
                optional = _optional_columns(encoding, labelled)
                return replace(self, options=options, optional=optional, is_guess=False).open()
        return None


def _optional_columns(encoding: Encoding, labelled: bool) -> list[str]:
    """Returns the training file's columns that a later file without a header may leave out together."""
    targets = [rule["name"] for rule in encoding["targets"]]
    if "weight" not in encoding:
        return targets
    return [encoding["weight"]] if labelled else [*targets, encoding["weight"]]


class _TextTable(Table, Provisional):
    """A table that was read from text files."""

    def __init__(self, files: TextFiles, parsed: Parsed) -> None:
        self._files = files
        self._has_bare_quotes = parsed.has_bare_quotes
        self._has_footer = parsed.has_footer
        super().__init__(parsed.columns, files.options, files.key, files.label, parsed.delimiter)
        self.notes = parsed.notes + self.notes
        if files.is_guess:
            self.notes.insert(0, GUESS_NOTE)

    def confirm(self) -> None:
        if GUESS_NOTE in self.notes:
            self.notes.remove(GUESS_NOTE)
            print(f"{self.label}: {GUESS_NOTE}.", file=sys.stderr)

    def _no_column(self, name: str) -> UsageError:
        error = super()._no_column(name)
        if self._files.is_guess and not name.isascii():
            return self.error(f"has no column {name!r}. Note that {GUESS_NOTE}.")
        if self._delimiter and not self._options.columns:
            return UsageError(f"{error.problem} {NO_HEADER_REPAIR}", self.key)
        return error

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        if self._delimiter and not self._options.columns and self._has_data_for_a_header():
            raise self.error(f"begins with a row that looks like data, not like a header. {NO_HEADER_REPAIR}")
        return super().fit(rows) | {"options": self.file_options()}

    def file_options(self) -> dict[str, Any]:
        names = {"encoding", "delimiter", "columns", "quotes", "footer"}
        options = self._options.model_dump(include=names, exclude_none=True)
        if self._has_bare_quotes:
            options["quotes"] = False
        return options

    def _has_data_for_a_header(self) -> bool:
        """Tells whether the header has numbers, and each of its texts is a value of the column below."""
        texts = [name for name in self._columns if not is_number(name, ".")]
        if not texts or len(texts) == len(self._columns):
            return False
        return all(name in self._columns[name].cells.texts() for name in texts)

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        text = self.reread_as_text(encoding, labelled)
        if text:
            return text
        if encoding and self._options.target and is_format_2(encoding):
            self._check_rows_of_format_2()
        is_own = encoding is self._fitted
        reopened = None if is_own else self._files.reopened(encoding, list(self._columns), labelled)
        if reopened:
            return reopened.named(self.key).encoded(encoding, labelled)
        return super().encoded(encoding, labelled)

    def _check_rows_of_format_2(self) -> None:
        """Refuses a file that had other rows in a run of format 2, since its split would differ."""
        if self._has_bare_quotes and self._options.quotes is None:
            option, value = "quotes", True
        elif self._has_footer and self._options.footer is None:
            option, value = "footer", False
        else:
            return
        try:
            before = replace(self._files, options=self._options.model_copy(update={option: value})).open()
        except UsageError:
            return  # No such run can have used this file.
        if len(before) != len(self):
            raise self.error(
                f"has {len(self):,} rows, but had {len(before):,} as this run read it. To read it in that "
                f"way, set `{option}: {str(value).lower()}`. To correct the rows, start a new run."
            )


class _Unread(Source, Provisional):
    """Text files that can't be read, unless the training data has options that help."""

    def __init__(self, files: TextFiles, error: UsageError) -> None:
        # The size is unknown. A small one would get the batch size blamed before the real error is raised.
        super().__init__(MAX_LINES, files.key, files.label)
        self._files = files
        self._error = error

    def confirm(self) -> None:
        raise self._error

    def checksum(self) -> str | None:
        return checksum_files({str(index): file for index, file in enumerate(self._files.files)})

    def field(self, name: str) -> np.ndarray:
        raise self._error

    def labels(self) -> np.ndarray:
        raise self._error

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        raise self._error

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        text = self.reread_as_text(encoding, labelled)
        if text:
            return text
        reopened = self._files.reopened(encoding, None, labelled)
        if not reopened:
            raise self._error
        return reopened.encoded(encoding, labelled)
