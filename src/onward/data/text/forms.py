"""Tells from a dataset's columns whether it has plain texts, prompts and completions, chats or labels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onward.data.text.rows import CHATS, OTHER, RowError
from onward.errors import listing, suggest

PLAIN = "plain"
COMPLETION = "completion"
CHAT = "chat"
LABELLED = "labelled"

_CHATS = [["messages"], ["conversations"], ["conversation"], ["chat"]]
_TEXTS = [["text"], ["sentence"], ["content"], ["document"]]
_COMPLETIONS = [
    ["prompt", "completion"],
    ["prompt", "response"],
    ["question", "answer"],
    ["instruction", "response"],
    ["instruction", "output"],
    ["input", "output"],
]
_PAIRS = [
    ["text", "text_pair"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question1", "question2"],
    ["question", "sentence"],
]
_LABELS = ("label", "labels", "target")
_PARTS_OF_PROMPTS = ("system", "context", "input", "instruction")


class Form(NamedTuple):
    """What the rows are, and the one or two columns that hold their text.

    Without a label, two columns are a prompt and its completion. In a chat, each of them is some turns.
    """

    kind: str
    columns: list[str]


def spelling(name: str, kinds: Mapping[str, str]) -> str | None:
    """Returns the data's spelling of a column's name, which may differ in case."""
    if name in kinds:
        return name
    return next((own for own in kinds if own.lower() == name.lower()), None)


def find_column(name: str, kinds: Mapping[str, str]) -> str:
    """Like `spelling`, but raises a `RowError` if there is no such column."""
    own = spelling(name, kinds)
    if own is None:
        raise RowError(f"has no column {name!r}. {suggest(name, kinds)}")
    return own


def named_form(names: Sequence[str], kinds: Mapping[str, str], is_labelled: bool) -> Form:
    """Returns the form of the columns that the user has named."""
    return _form_of([find_column(name, kinds) for name in names], kinds, is_labelled)


def find_form(kinds: Mapping[str, str], is_labelled: bool, known: Sequence[str] = ()) -> Form:
    """Finds the form from the usual names of columns.

    Args:
        kinds: What each column holds, apart from the label and the id.
        is_labelled: Whether the texts have a label.
        known: The columns of the training data, which come before the usual ones.

    Raises:
        RowError: No columns fit, or several do.
    """
    kinds = {name: kind for name, kind in kinds.items() if kind != OTHER or not is_labelled}
    single = [[name] for name, kind in kinds.items() if kind != OTHER]
    if is_labelled:
        choices = [_present(each, kinds) for each in ([list(known)], _PAIRS, _TEXTS)]
    else:
        pairs = [list(known)] if len(known) == 2 else []
        choices = [
            _present([list(known)], kinds),
            _present(_CHATS + _COMPLETIONS + _TEXTS, kinds),
            _without_answers(pairs, kinds),
            _without_answers(_COMPLETIONS, kinds)[:1],
        ]
    found = next(filter(None, choices), single if len(single) == 1 else [])
    if len(found) > 1:
        options = " or ".join(f"`text: {_as_option(columns)}`" for columns in found)
        raise RowError(f"has several columns that may be the text to read. Choose with {options}.")
    if not found:
        pair = "a pair of texts" if is_labelled else "a prompt and its completion"
        raise RowError(
            f"has none of the usual columns of text, only {listing(map(repr, kinds)) or 'the label'}. Name "
            f"the column with `text: NAME`, or write `text: [FIRST, SECOND]` for {pair}."
        )
    if is_labelled and len(known) > len(found[0]):
        raise RowError(f"needs the columns {listing(known)}, like the training data. Add or rename them.")
    return _form_of(found[0], kinds, is_labelled)


def _present(choices: list[list[str]], kinds: Mapping[str, str]) -> list[list[str]]:
    complete = [names for names in choices if names and all(spelling(name, kinds) for name in names)]
    return [[find_column(name, kinds) for name in names] for names in complete]


def _without_answers(pairs: list[list[str]], kinds: Mapping[str, str]) -> list[list[str]]:
    """The inputs of a prediction have only the prompt."""
    return [[find_column(prompt, kinds), answer] for prompt, answer in pairs if spelling(prompt, kinds)]


def _as_option(columns: list[str]) -> str:
    return columns[0] if len(columns) == 1 else f"[{', '.join(columns)}]"


def _form_of(columns: list[str], kinds: Mapping[str, str], is_labelled: bool) -> Form:
    if is_labelled:
        return Form(LABELLED, columns)
    if any(kinds.get(name) == CHATS for name in columns):
        return Form(CHAT, columns)
    return Form(COMPLETION if len(columns) == 2 else PLAIN, columns)


def notes_on_unused(form: Form, kinds: Mapping[str, str]) -> list[str]:
    """Returns a note on each column that a language model's data seems to need, but that isn't read."""
    notes = []
    for name in kinds:
        if form.kind == PLAIN and name.lower() in _LABELS:
            notes.append(
                f"the column {name!r} isn't used, so the model learns to continue the text. To train a "
                f"classifier, set `target: {name}`"
            )
        elif (
            form.kind in (COMPLETION, CHAT) and name.lower() in _PARTS_OF_PROMPTS and name not in form.columns
        ):
            notes.append(
                f"the column {name!r} isn't used. If the model needs it, make it a part of the prompt"
            )
    return notes
