"""Turns some rows of each form into arrays of tokens."""

import contextlib
from collections.abc import Iterator

import numpy as np

from onward.data.text.cache import Arrays, from_rows, from_texts
from onward.data.text.forms import CHAT, COMPLETION, Form
from onward.data.text.messages import ASSISTANT, USER, Chat, read_chat
from onward.data.text.rows import Row, RowError
from onward.data.text.templates import TemplateError, shared_length
from onward.data.text.tokenizer import Tokenizer

NEVER = 2**62  # The place of the first token that counts, in an example that has none.

_Example = tuple[list[int], np.ndarray]  # The tokens, and which of them count in the loss.


def check_tokenizer(tokenizer: Tokenizer, form: Form) -> None:
    """Raises a `RowError` if a language model's data of this form can't be read with the tokenizer."""
    native = tokenizer.native
    if form.kind == CHAT and not native.chat_template:
        raise RowError(
            f"has chats, but the tokenizer {tokenizer.source} has no chat template. Use the tokenizer of an "
            "instruction-tuned model, or set `chat_template` on this one and save it in a folder."
        )
    if form.kind == CHAT and not native.is_fast:
        raise RowError(
            f"has chats, but the tokenizer {tokenizer.source} can't tell where its tokens are in a text. Use "
            "a fast tokenizer, or write the data as prompts and completions."
        )
    if form.kind != CHAT and native.eos_token_id is None:
        raise RowError(
            f"has no `target`, so it is read for a language model, but the tokenizer {tokenizer.source} has "
            "no end-of-text token. To train a classifier, set `target` to the column of the labels."
        )


def tokenize_examples(tokenizer: Tokenizer, form: Form, rows: list[Row]) -> Arrays:
    """Returns a language model's whole `tokens`, which are `counted`, and where the `first_target` is."""
    if form.kind == CHAT:
        examples = _chats(tokenizer, form, rows)
    elif form.kind == COMPLETION:
        examples = _completions(tokenizer, form, rows)
    else:
        examples = _plain_texts(tokenizer, form, rows)
    # Nothing comes before an example's first token, so that is never a target.
    firsts = [1 + counted[1:].argmax() if counted[1:].any() else NEVER for _, counted in examples]
    return {
        **from_rows("tokens", [tokens for tokens, _ in examples], np.int32),
        "counted": np.concatenate([counted for _, counted in examples]),
        "first_target": np.array(firsts, np.int64),
    }


def _started(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Returns each text's tokens after the tokenizer's start tokens, unless it begins with those itself."""
    start = tokenizer.start_tokens
    rows = tokenizer.encode(texts)["input_ids"]
    return [tokens if tokens[: len(start)] == start else start + tokens for tokens in rows]


def _ended(tokenizer: Tokenizer, tokens: list[int], first_counted: int) -> _Example:
    end = tokenizer.native.eos_token_id
    if len(tokens) <= first_counted or tokens[-1] != end:
        tokens = [*tokens, end]
    return tokens, np.arange(len(tokens)) >= first_counted


def _plain_texts(tokenizer: Tokenizer, form: Form, rows: list[Row]) -> list[_Example]:
    texts = [row.text(form.columns[0]) for row in rows]
    pairs = zip(texts, _started(tokenizer, texts), strict=True)
    return [_ended(tokenizer, tokens, 0 if text else NEVER) for text, tokens in pairs]


def _completions(tokenizer: Tokenizer, form: Form, rows: list[Row]) -> list[_Example]:
    prompts = [row.text(form.columns[0]) for row in rows]
    answers = [row.text(form.columns[1]) for row in rows]
    wholes = _started(tokenizer, [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)])
    examples = []
    for prompt, answer, whole in zip(_started(tokenizer, prompts), answers, wholes, strict=True):
        if whole[: len(prompt)] != prompt:
            # A token spans the border. When it generates, the model gets the prompt's own tokens.
            apart = prompt + tokenizer.encode([answer])["input_ids"][0]
            if tokenizer.native.decode(apart) == tokenizer.native.decode(whole):
                whole = apart
        examples.append(_ended(tokenizer, whole, shared_length(prompt, whole) if answer else NEVER))
    return examples


@contextlib.contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise row.error("a chat that doesn't fit the tokenizer's template", str(error)) from None


def _chats(tokenizer: Tokenizer, form: Form, rows: list[Row]) -> list[_Example]:
    chats = [read_chat(row, form.columns) for row in rows]
    texts = []
    for row, chat in zip(rows, chats, strict=True):
        with _blaming(row):
            texts.append(row.checked(tokenizer.template.render(chat)) if any(chat.counted()) else "")
    encoded = tokenizer.encode(texts, return_offsets_mapping=True)
    examples = []
    for index, (row, chat, text) in enumerate(zip(rows, chats, texts, strict=True)):
        counted = np.zeros(0, bool)
        if text:
            with _blaming(row):
                counted = tokenizer.template.counted_tokens(chat, text, encoded["offset_mapping"][index])
        examples.append((encoded["input_ids"][index][: len(counted)], counted))
    return examples


def tokenize_prompts(tokenizer: Tokenizer, form: Form, rows: list[Row]) -> Arrays:
    """Returns the `tokens` for a language model to continue, and the texts `prompt` and `reference`."""
    if form.kind == CHAT:
        texts, prompts, references = zip(*(_question(tokenizer, form, row) for row in rows), strict=True)
        tokens = tokenizer.encode(list(texts))["input_ids"]
    else:
        prompts = tuple(row.text(form.columns[0]) for row in rows)
        references = tuple(row.text(form.columns[1]) if form.kind == COMPLETION else "" for row in rows)
        tokens = _started(tokenizer, list(prompts))
    native = tokenizer.native
    # A model needs at least one token to go on from.
    start = [token for token in (native.bos_token_id, native.eos_token_id) if token is not None][:1]
    arrays = from_rows("tokens", [each or start for each in tokens], np.int32)
    return arrays | from_texts("prompt", prompts) | from_texts("reference", references)


def _question(tokenizer: Tokenizer, form: Form, row: Row) -> tuple[str, str, str]:
    """Returns a chat without its last answer in the template, the user's last turn, and that answer."""
    chat = read_chat(row, form.columns)
    messages = chat.messages
    reference = ""
    if messages and messages[-1]["role"] == ASSISTANT:
        reference = messages[-1]["content"]
        messages = messages[:-1]
    if not messages:
        return "", "", reference
    with _blaming(row):
        text = row.checked(tokenizer.template.render_prompt(Chat(messages, chat.tools)))
    questions = [message["content"] for message in messages if message["role"] == USER]
    return text, questions[-1] if questions else "", reference


def tokenize_inputs(tokenizer: Tokenizer, form: Form, max_length: int, rows: list[Row]) -> Arrays:
    """Returns a classifier's `tokens`, and whether each row `is_cut`. The special tokens are never cut."""
    columns = [[row.text(name) for row in rows] for name in form.columns]
    options = {"return_attention_mask": False, "verbose": False}
    tokens = tokenizer.native(*columns, **options)["input_ids"]
    is_cut = np.array([len(each) > max_length for each in tokens])
    long_rows = np.flatnonzero(is_cut).tolist()
    if long_rows:
        texts = [[column[index] for index in long_rows] for column in columns]
        cut = tokenizer.native(*texts, truncation=True, max_length=max_length, **options)["input_ids"]
        for index, each in zip(long_rows, cut, strict=True):
            tokens[index] = each
    return from_rows("tokens", tokens, np.int32) | {"is_cut": is_cut}
