"""A dataset of texts or chats, which a tokenizer turns into the fields that a model takes."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onward.data.checksums import checksum_array, combine
from onward.data.fields import Ragged
from onward.data.readers import FileOptions
from onward.data.readers.text_files import GUESS_NOTE, Provisional
from onward.data.sampler import Indices
from onward.data.sources import ID, Encoding, Origin, Source
from onward.data.text import forms, tokenizing
from onward.data.text.cache import Arrays, to_rows, to_texts
from onward.data.text.encoding import TEXT, is_of_text, max_length_of
from onward.data.text.forms import CHAT, COMPLETION, LABELLED, PLAIN, Form
from onward.data.text.labels import find_classes, read_labels
from onward.data.text.records import FILE_OPTIONS, Records
from onward.data.text.rows import RowError
from onward.data.text.tokenizer import Tokenizer, open_tokenizer, saved_tokenizer
from onward.data.text.tokens import Tokens
from onward.errors import UsageError

_ROWS_WORTH_A_NOTICE = 10_000
_LACKING = {PLAIN: "no text", COMPLETION: "no completion", CHAT: "no answer of the assistant"}


class Texts(Source, Provisional):
    """Rows of text. Every row stays an example, and `has_targets` tells which ones training skips.

    Without a `tokenizer` of its own, it can only be read as some training data was.
    """

    def __init__(self, records: Records, options: FileOptions, key: str, label: str) -> None:
        super().__init__(records.size, key, label)
        self._records = records
        self._options = options
        self._tokenizer_source: str | None = None
        self.notes = list(records.notes)
        self.has_tokenizer = options.tokenizer is not None
        if options.target and len(options.target) > 1:
            raise self.error("can have only one `target`, the column of the labels. Remove the others.")
        with self._reporting():
            self._target = self._column(options.target[0]) if options.target else None
            self._id = self._column(options.id) if options.id else forms.spelling(ID, records.kinds)
        if options.tokenizer:
            # From here on, neither the working folder nor a new commit on the Hub changes what is meant.
            self._tokenizer_source = self._open_tokenizer(options.tokenizer).source

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise self.error(str(error)) from None

    def _column(self, name: str) -> str:
        return forms.find_column(name, self._records.kinds)

    def _open_tokenizer(self, source: str | None) -> Tokenizer:
        if source is None:
            raise self.error("is read as text, which needs a `tokenizer`. Add one, such as hf://owner/name.")
        trusts = bool(self._options.trust_remote_code)
        return open_tokenizer(source, trusts, f"{self.key}.tokenizer".lstrip("."))

    def confirm(self) -> None:
        if GUESS_NOTE in self.notes:
            self.notes.remove(GUESS_NOTE)
            print(f"{self.label}: {GUESS_NOTE}.", file=sys.stderr)
        if self.has_tokenizer:
            self.encoded(self.own_encoding())

    def field(self, name: str) -> np.ndarray:
        with self._reporting():
            return np.array(to_texts(self._records.column(self._column(name))), object)

    def labels(self) -> np.ndarray:
        if not self._target:
            raise self.error("has no label to stratify by. Set `target`, or name a column as `stratify`.")
        labels = self.field(self._target).tolist()
        with self._reporting():
            classes = find_classes(labels, self._target)
            y, is_known = read_labels(labels, classes, self._target)
        return np.where(is_known, np.array(classes)[y], "") if classes else y

    def checksum(self) -> str | None:
        if not self.has_tokenizer:
            return self._records.checksum
        encoding = self.own_encoding()
        assert encoding
        tokenizer = self._open_tokenizer(self._tokenizer_source)
        form = Form(encoding["form"], encoding["columns"])
        with self._reporting():
            if self._target:
                arrays = self._inputs(tokenizer, form, max_length_of(encoding))
                labels = self._records.column(self._target)
                arrays = arrays | {"labels": labels.values, "labels_lengths": labels.lengths}
            else:
                arrays = self._tokenized(tokenizing.tokenize_examples, tokenizer, form)
        contents = [checksum_array(arrays[name]) for name in sorted(arrays)]
        return combine([tokenizer.checksum, encoding["max_length"], *contents])

    def fit(self, rows: Callable[[], Indices]) -> Encoding:
        return self._fit([self])

    def fit_together(self, origins: list[Origin]) -> Encoding | None:
        parts = [source for source, _ in origins if isinstance(source, Texts)]
        if len(parts) < len(origins):
            raise self.error(
                "is text, so it can only be mixed with other text. Give each part a `tokenizer`."
            )
        return self._fit(parts)

    def _fit(self, parts: list["Texts"]) -> Encoding:
        """Each part of a mix may have its own form and `max_length`. The first one's are saved."""
        tokenizer = self._open_tokenizer(self._tokenizer_source)
        with self._reporting():
            form = self.form()
            classes = None
            if self._target:
                labels = [label for part in parts if part._target for label in part.field(part._target)]
                classes = find_classes(labels, self._target)
        for part in parts:
            if bool(part._target) != bool(self._target):
                raise self.error(
                    f"can't be mixed with {part.label}, because only one of them has a `target`."
                )
        return {
            "reader": TEXT,
            "tokenizer": tokenizer.source,
            "trust_remote_code": tokenizer.trust_remote_code,
            "checksum": tokenizer.checksum,
            "form": form.kind,
            "columns": form.columns,
            "options": self._options.model_dump(include=set(FILE_OPTIONS), exclude_none=True),
            "targets": [{"name": self._target}] if self._target else [],
            "classes": classes,
            "id": self._id if all(part._id for part in parts) else None,
            "max_length": self._options.max_length,
            "model_max_length": tokenizer.model_max_length,
        }

    @property
    def column_names(self) -> list[str]:
        return list(self._records.kinds)

    def form(self) -> Form:
        """Returns what the rows are, and where their text is. It needs no tokenizer."""
        with self._reporting():
            return self._find_form(self._target)

    def _find_form(self, target: str | None, training: Form | None = None) -> Form:
        kinds = self._records.kinds
        if self._options.text:
            form = forms.named_form(self._options.text, kinds, bool(target))
        else:
            others = {name: kind for name, kind in kinds.items() if name not in (target, self._id)}
            form = forms.find_form(others, bool(target), training.columns if training else ())
        # A model that was trained on chats needs its template around a bare question too.
        is_question = training and (form.kind == COMPLETION or form.columns == training.columns)
        if training and training.kind == CHAT and is_question and not self.has_tokenizer:
            return form._replace(kind=CHAT)
        return form

    def encoded(self, encoding: Encoding | None, labelled: bool = True) -> Source:
        if not is_of_text(encoding):
            return self.encoded(self.own_encoding(), labelled)
        if self.as_text and not self.has_tokenizer:  # Its file may need the training file's options.
            return self.as_text(self.key, encoding).encoded(encoding, labelled)
        if self._target and not encoding["targets"]:
            raise self.error("has a `target`, but the training data has none. Remove it, or start a new run.")
        if self.has_tokenizer:
            tokenizer = self._open_tokenizer(self._tokenizer_source)
            tokenizer.check_same(encoding, self.key)
        else:
            tokenizer = saved_tokenizer(encoding, self.key)
        max_length = max_length_of(
            encoding | {"max_length": self._options.max_length or encoding["max_length"]}
        )
        target = self._target
        if encoding["targets"] and not target:
            name = encoding["targets"][0]["name"]
            target = forms.spelling(name, self._records.kinds) or name
        with self._reporting():
            form = self._find_form(target, Form(encoding["form"], encoding["columns"]))
            texts = self._ids(encoding)
            if form.kind == LABELLED:
                target = target if labelled else None
                return self._for_classifier(tokenizer, form, max_length, texts, target, encoding["classes"])
            tokenizing.check_tokenizer(tokenizer, form)
            if labelled:
                return self._for_language_model(tokenizer, form, max_length, texts)
            return self._for_generation(tokenizer, form, max_length, texts)

    def _ids(self, encoding: Encoding) -> dict[str, Ragged]:
        if not encoding["id"] and self.has_tokenizer:  # Another part of a mix may have none.
            return {}
        column = self._id or forms.spelling(encoding["id"] or ID, self._records.kinds)
        return {ID: self._records.column(column)} if column else {}

    def _tokenized(self, tokenize: Callable[..., Arrays], tokenizer: Tokenizer, *arguments: Any) -> Arrays:
        def announce() -> None:
            if len(self) >= _ROWS_WORTH_A_NOTICE:
                print(f"Tokenizing the {len(self):,} examples of {self.label}", file=sys.stderr)

        purpose = [tokenize.__name__, tokenizer.details, *arguments]
        return self._records.computed(purpose, functools.partial(tokenize, tokenizer, *arguments), announce)

    def _inputs(self, tokenizer: Tokenizer, form: Form, max_length: int) -> Arrays:
        special = tokenizer.native.num_special_tokens_to_add(pair=len(form.columns) == 2)
        if max_length < special + len(form.columns):
            problem = f"{max_length} leaves no room for text beside the {special} special tokens. Raise it."
            raise UsageError(problem, f"{self.key}.max_length".lstrip("."))
        return self._tokenized(tokenizing.tokenize_inputs, tokenizer, form, max_length)

    def _for_classifier(
        self,
        tokenizer: Tokenizer,
        form: Form,
        max_length: int,
        texts: dict[str, Ragged],
        target: str | None,
        classes: list[str] | None,
    ) -> Source:
        arrays = self._inputs(tokenizer, form, max_length)
        fields: dict[str, Ragged | np.ndarray] = {"x": to_rows(arrays, "tokens")}
        notes = self._note_on_cut(arrays["is_cut"], f"cut to {max_length:,} tokens")
        has_label = None
        if target:
            fields["y"], has_label = read_labels(self.field(target).tolist(), classes, target)
            notes += self._note_on_skipped(~has_label, f"no {target}")
        return self._tokens(fields, texts, has_label, notes)

    def _for_language_model(
        self, tokenizer: Tokenizer, form: Form, max_length: int, texts: dict[str, Ragged]
    ) -> Source:
        arrays = self._tokenized(tokenizing.tokenize_examples, tokenizer, form)
        whole = to_rows(arrays, "tokens")
        lengths = np.clip(whole.lengths - 1, 0, max_length)
        fields: dict[str, Ragged | np.ndarray] = {
            "x": Ragged(whole.values, lengths, whole.starts),
            "y": Ragged(whole.values[1:], lengths, whole.starts),
            "mask": Ragged(arrays["counted"][1:], lengths, whole.starts),
        }
        has_targets = arrays["first_target"] <= max_length
        is_empty = arrays["first_target"] == tokenizing.NEVER
        notes = self._note_on_cut(
            (whole.lengths - 1 > max_length) & ~is_empty, f"cut to {max_length:,} tokens"
        )
        notes += self._note_on_skipped(~has_targets & ~is_empty, "nothing left to learn after the cut")
        notes += self._note_on_skipped(is_empty, _LACKING[form.kind])
        if not self._options.text:
            notes += forms.notes_on_unused(form, self._records.kinds)
        return self._tokens(fields, texts, has_targets, notes)

    def _for_generation(
        self, tokenizer: Tokenizer, form: Form, max_length: int, texts: dict[str, Ragged]
    ) -> Source:
        arrays = self._tokenized(tokenizing.tokenize_prompts, tokenizer, form)
        whole = to_rows(arrays, "tokens")
        lengths = np.minimum(whole.lengths, max_length)
        # The model answers to the end of a prompt, so that is what must stay.
        end = "first" if form.kind == PLAIN else "last"
        starts = whole.starts if form.kind == PLAIN else whole.starts + whole.lengths - lengths
        notes = self._note_on_cut(
            whole.lengths > max_length, f"cut to the {end} {max_length:,} tokens as prompts"
        )
        texts = texts | {name: to_rows(arrays, name) for name in ("prompt", "reference")}
        return self._tokens({"x": Ragged(whole.values, lengths, starts)}, texts, None, notes)

    def _tokens(
        self,
        fields: dict[str, Ragged | np.ndarray],
        texts: dict[str, Ragged],
        has_targets: np.ndarray | None,
        notes: list[str],
    ) -> Source:
        source = Tokens(fields, texts, has_targets, self.key, self.label)
        source.notes = self.notes + notes
        return source

    def _note_on_cut(self, is_cut: np.ndarray, how: str) -> list[str]:
        if not is_cut.any():
            return []
        return [
            f"{is_cut.sum():,} of {len(self):,} examples are {how}. `max_length` and `pack` set the limit"
        ]

    def _note_on_skipped(self, is_skipped: np.ndarray, lack: str) -> list[str]:
        if not is_skipped.any():
            return []
        return [f"{is_skipped.sum():,} of {len(self):,} examples have {lack}, so they are skipped"]
