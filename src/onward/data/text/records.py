"""The rows of text files, a DataFrame or a list, one at a time and with their texts unchanged."""

import codecs
import functools
import gzip
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from onward.data.checksums import checksum_files, combine
from onward.data.fields import Ragged
from onward.data.readers import FileOptions, csv_files, json_lines, parquet
from onward.data.readers.csv_layout import lines_of
from onward.data.readers.files import is_gzipped
from onward.data.readers.text_files import GUESS_NOTE, MAX_COLUMNS, MAX_LINE_BYTES, decode_text, read_checked
from onward.data.text import cache
from onward.data.text.cache import Arrays
from onward.data.text.rows import STRINGS, Row, kind_of
from onward.errors import UsageError

FILE_OPTIONS = ("encoding", "columns", "delimiter", "quotes")

_CACHE_VERSION = 1  # Raise it when the same rows and tokenizer are to give other arrays.
_ROWS_AT_ONCE = 512
_BLOCK_BYTES = 2**20
_LARGE_BYTES = 2**28


class Records:
    """Rows that can be read again and again. What is computed from them is remembered.

    Attributes:
        checksum: Of the files' content and how they are parsed. Rows in memory have none.
        size: The number of rows.
        kinds: For each column, the `kind_of` its first value.
        notes: What was skipped or guessed.
    """

    def __init__(self, read: Callable[[list[str]], Iterator[Row]], checksum: str | None, key: str) -> None:
        """`read` yields the rows, and adds its notes to the list that it gets."""
        self._read = read
        self._key = key
        self._computed: dict[str, Arrays] = {}
        self.checksum = checksum
        survey = json.loads(self._remembered(["survey"], self._survey)["survey"].tobytes())
        self.size: int = survey["size"]
        self.kinds: dict[str, str] = survey["kinds"]
        self.notes: list[str] = survey["notes"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_computed": {}}  # Plain pickling would copy all that is memory-mapped.

    def _survey(self) -> Iterator[Arrays]:
        notes: list[str] = []
        kinds: dict[str, str | None] = {}
        size = 0
        for row in self._read(notes):
            size += 1
            for name, value in row.values.items():
                if kinds.get(name) is None:
                    is_blank = value is None or (isinstance(value, str) and not value)
                    kinds[name] = None if is_blank else kind_of(value)
            if len(kinds) > MAX_COLUMNS:
                problem = f"the data has over {MAX_COLUMNS:,} different keys."
                raise UsageError(f"{problem} Give every row the same keys.", self._key)
        found = {name: kind or STRINGS for name, kind in kinds.items()}
        yield cache.from_texts("survey", [json.dumps({"size": size, "kinds": found, "notes": notes})])

    def computed(
        self,
        purpose: list[object],
        convert: Callable[[list[Row]], Arrays],
        announce: Callable[[], None] = lambda: None,
    ) -> Arrays:
        """Returns what `convert` makes of all rows, a few at a time.

        Args:
            purpose: Everything but the rows that the result depends on.
            convert: The computation.
            announce: It is called first, unless the result is known already.
        """

        def chunks() -> Iterator[Arrays]:
            announce()
            rows = self._read([])
            yield from map(convert, iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), []))

        return self._remembered(purpose, chunks)

    def _remembered(self, purpose: list[object], make_chunks: Callable[[], Iterable[Arrays]]) -> Arrays:
        name = combine([_CACHE_VERSION, self.checksum, *purpose])
        if name not in self._computed:
            self._computed[name] = cache.remembered(name if self.checksum else None, make_chunks)
        return self._computed[name]

    def column(self, name: str) -> Ragged:
        """Returns a column's values as texts, which `cache.to_texts` reads."""
        arrays = self.computed(
            ["column", name], lambda rows: cache.from_texts("texts", [row.text(name) for row in rows])
        )
        return cache.to_rows(arrays, "texts")


def records_of_items(items: Iterable[Mapping[str, Any]], key: str) -> Records:
    """Returns the records of rows that are in memory."""
    return Records(functools.partial(_read_items, items), None, key)


def _read_items(items: Iterable[Mapping[str, Any]], notes: list[str]) -> Iterator[Row]:
    for index, values in enumerate(items):
        yield Row(values, f"in row {index}")


def items_of_frame(frame: Any) -> list[dict[str, Any]]:
    """Returns the rows of a pandas DataFrame, with None for each missing value."""
    cells = frame.astype(object).where(frame.notna(), None)
    names = [str(name) for name in frame.columns]
    return [dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None)]


class TextPlace(NamedTuple):
    """Some files of one of the table formats, and the file, folder or glob that stands for them."""

    path: Path
    files: list[Path]
    format: str


def records_of_files(place: TextPlace, options: FileOptions, key: str) -> Records:
    """Returns the records of JSON Lines, Parquet or CSV files."""
    root = place.path if place.path.is_dir() else place.path.parent
    # A folder's name can be a column of a Parquet file.
    names = [str(file.relative_to(root)) if file.is_relative_to(root) else file.parts for file in place.files]
    parts: list[object] = [place.format, options.model_dump(include=set(FILE_OPTIONS)), options.text, names]
    parts.append(checksum_files({str(index): file for index, file in enumerate(place.files)}))
    versions = _versions(place.files)
    if sum(size for size, _ in versions) > _LARGE_BYTES:  # The checksum reads only a sample of large files.
        parts.append(versions)
    return Records(functools.partial(_read_files, place, options, versions, key), combine(parts), key)


def _versions(files: list[Path]) -> list[tuple[int, int]]:
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]


def _read_files(
    place: TextPlace, options: FileOptions, versions: list[tuple[int, int]], key: str, notes: list[str]
) -> Iterator[Row]:
    try:
        for file in place.files:
            if place.format == "parquet":
                for index, values in enumerate(parquet.read_rows(place.path, file, key)):
                    yield Row(values, f"in row {index} of {file.name}")
                continue
            if place.format == "csv":
                rows = csv_files.read_rows(file, options, key, notes)
            else:
                rows = json_lines.read_rows(_lines(file, options.encoding, key, notes), file, key)
            for line, values in rows:
                yield Row(values, f"on line {line} of {file.name}")
        is_changed = _versions(place.files) != versions
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{place.path} can't be read: {error}. Copy or download it again.", key) from None
    if is_changed:  # The cache would keep the new content under the old one's checksum.
        raise UsageError(f"{place.path} has changed since it was opened. Load it again.", key)


def _lines(file: Path, encoding: str | None, key: str, notes: list[str]) -> Iterator[str]:
    """A file in UTF-8 is never held in memory whole."""
    if encoding or not _is_utf8(file):
        text, is_guess = decode_text(read_checked(file, key), file, encoding, key)
        if is_guess:
            notes.append(GUESS_NOTE)
        yield from lines_of(text)
        return
    with _opened(file, "rt", "utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), ""), start=1):
            if len(line) > MAX_LINE_BYTES:
                problem = f"{file}, line {number}, is over {MAX_LINE_BYTES // 2**20} MiB long."
                raise UsageError(f"{problem} Check that the file has one row on each line.", key)
            yield line


def _is_utf8(file: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _opened(file, "rb") as stream:
        try:
            # UTF-16 can be valid UTF-8 too, but with a zero in every other byte.
            blocks = iter(lambda: stream.read(_BLOCK_BYTES), b"")
            return not any("\0" in decoder.decode(block) for block in blocks) and not decoder.getstate()[0]
        except UnicodeError:
            return False


def _opened(file: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    opener: Any = gzip.open if is_gzipped(file) else open
    return opener(file, mode, encoding=encoding)  # type: ignore[no-any-return]
