"""Reading chats in the forms that fine-tuning sets have: messages, ShareGPT, and a prompt with its completion."""

from collections.abc import Mapping
from typing import Any

from paring.data.tables.reading import Table
from paring.errors import ParingError
from paring.system.files import PlainData

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_KEYS = {"from": "role", "value": "content"}
"""These two map ShareGPT's names, for roles and for the keys of a message, to those that chat templates expect."""


def _message(raw_message: Mapping[str, Any]) -> PlainData:
    """Return a message with the keys and the role that chat templates expect, and its content as one text."""
    message = {_KEYS.get(key, key): value for key, value in raw_message.items() if value is not None}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError("each message needs a role and a content")
    if isinstance(message.get("content"), list):  # as in [{"type": "text", "text": "Hello"}]
        message["content"] = "".join(part["text"] for part in message["content"])
    role = message["role"].lower()
    return message | {"role": _ROLES.get(role, role)}


def _turns(cell: Any, role: str) -> list[Any]:
    """Return a cell's messages. A plain text is one message of this role."""
    if isinstance(cell, list):
        return cell
    return [{"role": role, "content": cell}] if cell else []


def _conversations(table: Table) -> list[Any] | None:
    """Return each row's messages, or None if the table holds no chats."""
    if table.typed and table.has("messages"):  # a typed table is JSON Lines or Parquet, whose cells may be lists
        return table.lists("messages")
    if table.has("text"):  # a column of plain texts takes precedence over the two forms below
        return None
    if table.typed and table.has("conversations"):
        return table.lists("conversations")
    if table.has("prompt") and table.has("completion"):
        pairs = zip(table.lists("prompt"), table.lists("completion"), strict=True)
        return [_turns(prompt, "user") + _turns(completion, "assistant") for prompt, completion in pairs]
    return None


def chats_in(table: Table, tokenizer: Any) -> list[str] | None:
    """Return each distinct conversation as the model's chat template writes it, or None if the table holds no chats."""
    conversations = _conversations(table)
    if conversations is None:
        return None
    if not tokenizer.chat_template:
        raise ParingError(f"{table.path} holds chats, but the model has no chat template; give a column `text`")
    chats = []
    for row, messages in enumerate(conversations, 1):
        try:
            if messages:
                chats.append(tokenizer.apply_chat_template(list(map(_message, messages)), tokenize=False))
        except Exception as error:  # a template raises errors of its own
            raise ParingError(
                f"row {row:,} of {table.path} is no chat that the model's template takes: {error}"
            ) from error
    return list(dict.fromkeys(chats))
