"""Writes a chat in a tokenizer's template, and finds the assistant's turns in the result.

Most templates don't mark those turns, and some rewrite earlier turns as the chat goes on. So a chat is
rendered twice: as it is, and with a placeholder for each answer. What the two don't share is the answers.
"""

import datetime
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onward.data.text.messages import ASSISTANT, USER, Chat
from onward.errors import brief

Span = tuple[int, int]

# No template trims or changes these, and no text has them by chance.
_QUESTION = "Question7f3a9c1e"
_ANSWER = "Answer7f3a9c1e"

# Some templates write today's date, which would make each day's tokens different. This is Llama's default.
_TODAY = datetime.datetime(2024, 7, 26)

_UNMARKED = (
    "Put {% generation %} and {% endgeneration %} around the assistant's text and end token in the "
    "tokenizer's chat template, or write the data as prompts and completions."
)


class TemplateError(Exception):
    """The template refuses a chat, or its answers can't be found. The message ends with a repair."""


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Returns the length of the start that two sequences have in common."""
    differences = (index for index, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


@functools.lru_cache(maxsize=8)
def _with_fixed_date(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(_TODAY.strftime(match["format"])), template)


class _Turn(NamedTuple):
    """What a template writes around an answer.

    Attributes:
        header: The role's header, if the template's generation prompt leaves it out.
        opening: What stands between the generation prompt and the answer. The model must write it.
        ending: What follows the answer, up to and including the token that ends the turn.
        end_token: That token's id.
    """

    header: str
    opening: str
    ending: str
    end_token: int


class ChatTemplate:
    """The chat template of a Transformers tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._is_marked = bool(re.search(r"\{%-?\s*generation\s*-?%\}", str(tokenizer.chat_template)))

    @property
    def end_token(self) -> int | None:
        """The id of the token that ends the assistant's turn, if there is one."""
        return self._turn.end_token if self._turn else None

    def render(self, chat: Chat) -> str:
        return str(self._apply(chat, tokenize=False))

    def render_prompt(self, chat: Chat) -> str:
        """Returns the chat, followed by what makes the model answer."""
        header = self._turn.header if self._turn else ""
        return str(self._apply(chat, tokenize=False, add_generation_prompt=True)) + header

    def _apply(self, chat: Chat, **options: Any) -> Any:
        try:
            template = _with_fixed_date(self._tokenizer.get_chat_template(tools=chat.tools))
            return self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, chat_template=template, **options
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise TemplateError(f"The template says {brief(str(error), 200)}. Correct the chat.") from None

    def counted_tokens(self, chat: Chat, text: str, offsets: list[Span]) -> np.ndarray:
        """Tells which tokens are the assistant's.

        Args:
            chat: The chat.
            text: What `render` made of it.
            offsets: Where each token begins and ends in the text.
        """
        spans = self._find_answers(chat, text)
        marked = self._marked_tokens(chat) if self._is_marked else np.ones(len(offsets), bool)
        if spans is None and self._is_marked and all(chat.counted()):
            return marked
        if spans is None:
            raise TemplateError(f"Onward can't tell where the assistant's turns begin and end. {_UNMARKED}")
        starts, ends = np.reshape(offsets, (-1, 2)).T
        counted = np.zeros(len(offsets), bool)
        for (start, end), counts in zip(spans, chat.counted(), strict=True):
            inside = (ends > start) & (starts < end)
            # Marks only choose among the turns, since many of them miss the end token or go past it.
            if counts and marked[inside].any():
                counted |= inside
        return counted

    def _marked_tokens(self, chat: Chat) -> np.ndarray:
        options = {"return_dict": True, "tokenizer_kwargs": {"verbose": False}}
        return np.array(
            self._apply(chat, return_assistant_tokens_mask=True, **options)["assistant_masks"], bool
        )

    def _find_answers(self, chat: Chat, text: str) -> list[Span] | None:
        """Returns each assistant turn's place in `text`, or None if that isn't certain."""
        frames = self._frames(chat)
        if frames is None or not text.startswith(frames[0]) or not text.endswith(frames[-1]):
            return None
        spans = []
        start = len(frames[0])
        for number, frame in enumerate(frames[1:], start=2):
            end = len(text) - len(frame) if number == len(frames) else text.find(frame, start)
            if end <= start:
                return None
            spans.append((start, end))
            start = end + len(frame)
        return spans

    def _frames(self, chat: Chat) -> list[str] | None:
        """Returns the texts before, between and after the assistant's turns."""
        turn = self._turn
        if turn is None:
            return None
        placeholder = {"role": ASSISTANT, "content": _ANSWER}
        messages = [placeholder if message["role"] == ASSISTANT else message for message in chat.messages]
        try:
            *frames, last = self.render(chat._replace(messages=messages)).split(_ANSWER + turn.ending)
        except TemplateError:
            return None
        if len(frames) != len(chat.counted()):
            return None
        return [*(frame.removesuffix(turn.opening) for frame in frames), last]

    @functools.cached_property
    def _turn(self) -> _Turn | None:
        """It is learnt from a chat of one question and one answer, and is None if no token ends that."""
        question = {"role": USER, "content": _QUESTION}
        try:
            asked = self.render(Chat([question]))
            prompt = self._apply(Chat([question]), tokenize=False, add_generation_prompt=True)
            whole = self.render(Chat([question, {"role": ASSISTANT, "content": _ANSWER}]))
        except TemplateError:
            return None
        before, _, after = whole.partition(_ANSWER)
        opening = before[shared_length(prompt, before) :]
        header = ""
        if prompt == asked:  # The template has no generation prompt.
            header = opening.rstrip(" ")
        added = self._tokenizer.added_tokens_decoder
        for token in self._tokenizer(after, add_special_tokens=False)["input_ids"]:
            name = added[token].content if token in added else ""
            if name.strip() and name in after:
                return _Turn(
                    header, opening.removeprefix(header), after[: after.index(name) + len(name)], token
                )
        return None
