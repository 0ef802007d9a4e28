"""A row's chat as a list of messages in the form that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onward.data.text.rows import CHATS, Row, kind_of
from onward.errors import brief, listing

Message = dict[str, Any]

USER = "user"
ASSISTANT = "assistant"

_ROLES = ("system", "developer", USER, ASSISTANT, "tool", "function", "ipython")
_OTHER_SPELLINGS = {"human": USER, "gpt": ASSISTANT, "bot": ASSISTANT, "model": ASSISTANT}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_EXAMPLE = 'Write a chat as [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'


class Chat(NamedTuple):
    """A conversation.

    Attributes:
        messages: Its turns.
        tools: The descriptions of the tools that the assistant may call, if there are any.
        first_answer: The turns before this one belong to a prompt, and don't count whoever speaks.
    """

    messages: list[Message]
    tools: list[Any] | None = None
    first_answer: int = 0

    def counted(self) -> list[bool]:
        """Tells for each of the assistant's turns whether it counts in the loss."""
        return [
            index >= self.first_answer and message.get("weight", 1) != 0
            for index, message in enumerate(self.messages)
            if message["role"] == ASSISTANT
        ]


def read_chat(row: Row, columns: Sequence[str]) -> Chat:
    """Reads one column of whole chats, or a prompt's column and a completion's."""
    prompt = _read_messages(row, columns[0], USER)
    tools = _listed(row, row.values.get("tools")) or None
    if len(columns) == 1:
        return Chat(prompt, tools)
    return Chat(prompt + _read_messages(row, columns[1], ASSISTANT), tools, len(prompt))


def _read_messages(row: Row, column: str, role: str) -> list[Message]:
    """A plain text is one turn of `role`."""
    value = row.values.get(column)
    if kind_of(value) == CHATS:
        return [_read_message(row, item) for item in _listed(row, value)]
    if isinstance(value, list | dict):
        raise row.error(f"{brief(value)} as a chat", _EXAMPLE)
    text = row.text(column)
    return [{"role": role, "content": text}] if text else []


def _listed(row: Row, value: Any) -> list[Any]:
    """A CSV file holds a list as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value or "[]")
        except (ValueError, RecursionError):
            raise row.error(f"the invalid JSON {brief(value)}", "Write the cell with json.dumps.") from None
    if value is not None and not isinstance(value, list | tuple | np.ndarray):
        raise row.error(f"{brief(value)} in place of a list", "Correct that row.")
    return [] if value is None else _plain(value)


def _plain(value: Any) -> Any:
    """Parquet gives each message the keys of all the others, and pandas turns its lists into arrays."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    return [_plain(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def _read_message(row: Row, item: Any) -> Message:
    fields: Message = item if isinstance(item, dict) else {}
    message = {_SHAREGPT_KEYS.get(key, key): value for key, value in fields.items()}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise row.error(f"the message {brief(item)}, which lacks a role or a content,", _EXAMPLE)
    role = str(message["role"]).lower()
    role = _OTHER_SPELLINGS.get(role, role)
    if role not in _ROLES:
        raise row.error(f"the unknown role {brief(message['role'])}", f"Use one of {listing(_ROLES)}.")
    if message.get("weight", 1) not in (0, 1):
        raise row.error(f"a message with the weight {brief(message['weight'])}", "Use 0 or 1.")
    return message | {"role": role, "content": _read_content(row, message.get("content", ""))}


def _read_content(row: Row, content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise row.error(f"{brief(content)} as a message's content", "Give each message a text.")
    return "".join(part["text"] for part in parts)
