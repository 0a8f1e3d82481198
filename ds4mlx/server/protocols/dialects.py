"""Rewrites what real clients send into what deepseek-recipe takes.

An agent sends its whole history with every request, so one message that is refused ends its session for good.
Each function changes a body in place, and leaves whatever is malformed for the library to refuse.
"""

from __future__ import annotations

from typing import Any

from ds4mlx.errors import InputError
from ds4mlx.text.prompt import with_system_roles

Json = dict[str, Any]

_CALLS = "function_call", "custom_tool_call", "tool_search_call"
_OUTPUTS = "function_call_output", "custom_tool_call_output", "tool_search_output"
_UNREADABLE = "document", "file", "input_file", "input_audio", "item_reference", "compaction", "agent_message"


def refuse_attachments(body: Json) -> None:
    """The library would drop these, or show the model a placeholder."""
    pending = [body.get("messages") or body.get("input")]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, dict):
            if (kind := part.get("type")) in _UNREADABLE:
                raise InputError(f"ds4mlx reads text only. Send the text itself in place of the {kind}.")
            pending += [part.get("content"), part.get("output")]


def adapt_chat(body: Json) -> None:
    if not (messages := _objects(body.get("messages"))):
        return
    for message in messages:
        if message.get("role") == "assistant" and not message.get("tool_calls"):
            message.pop("tool_calls", None)
            message["content"] = message.get("content") or ""  # a reply may end inside its reasoning
    body["messages"] = with_system_roles(messages)
    if body.get("max_completion_tokens") is not None:
        body["max_tokens"] = body["max_completion_tokens"]


def adapt_messages(body: Json) -> None:
    if not (messages := _objects(body.get("messages"))):
        return
    for message in messages:  # a session that began with Claude holds thinking that only Anthropic can read
        if blocks := _objects(message.get("content")):
            message["content"] = [block for block in blocks if block.get("type") != "redacted_thinking"]
    # A reply that was only a broken call has no content, nor has a system message that only carries settings.
    body["messages"] = [message for message in messages if message.get("role") == "user" or message.get("content")]


def adapt_responses(body: Json) -> None:
    if not (items := _objects(body.get("input"))):
        return
    added = [tool for item in items if item.get("type") == "additional_tools" for tool in _objects(item.get("tools"))]
    if added and isinstance(declared := body.get("tools") or [], list):
        body["tools"] = declared + added
    body["input"] = _outputs_first(items)


def _outputs_first(items: list[Json]) -> list[Json]:
    """Codex may record a message between a call and its output. The prompt has no place there, so it waits."""
    ordered: list[Json] = []
    waiting: list[Json] = []
    unanswered = 0
    for item in items:
        kind = item.get("type")
        unanswered += (kind in _CALLS) - (kind in _OUTPUTS)
        (ordered if kind in _CALLS + _OUTPUTS else waiting).append(item)
        if unanswered <= 0:
            ordered += waiting
            waiting = []
            unanswered = 0
    return ordered + waiting


def _objects(value: Any) -> list[Json]:
    """`value` if it is a list of JSON objects, or else nothing."""
    return value if isinstance(value, list) and all(isinstance(item, dict) for item in value) else []
