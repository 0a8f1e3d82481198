"""A conversation in the one form that Python callers and all three APIs are read into.

An agent sends its whole history with every request, so one old message that was refused would end its session for good.
Whatever a history holds therefore becomes the nearest sensible prompt.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ds4mlx.outputs import ToolCall
from ds4mlx.text.answers import AnswerFormat
from ds4mlx.text.content import FilePart, Part, plain_text, read_content
from ds4mlx.text.json_values import Json, as_list, as_object, as_text, first_given
from ds4mlx.text.tools import Tool, ToolChoice, markup_name, read_arguments, read_tools

Role = Literal["system", "user", "assistant", "tool", "latest_reminder"]

ROLES: dict[str, Role] = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("assistant", "model", "ai", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython"), "tool"),
    "latest_reminder": "latest_reminder",
}
_NO_RESULT = "[The call was interrupted, and has no result.]"

_FAILED = "[The call failed.]"
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\s*")
"""Claude Code's first line, which changes with each request and so would defeat the prefix cache."""


@dataclass
class Message:
    """One message of a conversation."""

    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str = ""  # of the call that a tool message answers
    tools: list[Tool] = field(default_factory=list)  # that a system message makes available from here on
    prefix: bool = False  # a last assistant message that the reply continues


@dataclass
class Conversation:
    """The messages, and every option that shapes the prompt."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"  # with "none", the prompt still shows any `tools`
    parallel_tool_calls: bool = True
    answer_format: AnswerFormat | None = None
    think: bool | int = True  # a number is an effort from 1 to 100


def read_role(role: Any, default: Role = "user") -> Role:
    return ROLES.get(as_text(role).lower(), default)


def read_chat_messages(items: Any) -> tuple[list[Message], list[Tool]]:
    """OpenAI-style messages, and the tools that they declare themselves."""
    messages: list[Message] = []
    tools: list[Tool] = []
    entries = [item if isinstance(item, dict) else {"content": item} for item in as_list(items)]
    # Frameworks name even their only assistant. Shown that name, the model would open its own replies with it.
    assistants = {as_text(e["name"]) for e in entries if e.get("name") and read_role(e.get("role")) == "assistant"}
    for fields in entries:
        role = read_role(fields.get("role"), _implied_role(fields))
        if role == "assistant":
            message = read_assistant_message(fields)
            if len(assistants) > 1 and any(message.parts):
                message.parts = _with_speaker(message.parts, fields.get("name"))
            messages.append(message)
        elif role == "system":
            tools += read_tools(fields.get("tools"))
            parts = read_content(fields.get("content"))
            if any(isinstance(part, FilePart) for part in parts):
                messages.append(Message(role, parts))
            elif text := BILLING_HEADER.sub("", plain_text(parts)):
                messages.append(Message(role, [text]))
        elif role == "tool":
            call_id = as_text(fields.get("tool_call_id"))
            messages.append(tool_result(fields.get("content"), call_id, is_error=fields.get("is_error") is True))
        else:
            messages.append(Message(role, _with_speaker(read_content(fields.get("content")), fields.get("name"))))
    return messages, tools


def tool_result(content: Any, call_id: str, is_error: bool = False) -> Message:
    """The result of a call. The template has no mark for a failure, so a line of text says so."""
    parts = read_content(content)
    return Message("tool", [_FAILED, *filter(None, parts)] if is_error else parts, tool_call_id=call_id)


def _with_speaker(parts: list[Part], name: Any) -> list[Part]:
    """The parts of a message, opened by its `name`, for which the template has no place of its own."""
    if not name:
        return parts
    if parts and isinstance(parts[0], str):
        return [f"{as_text(name)}: {parts[0]}", *parts[1:]]
    return [f"{as_text(name)}:", *parts]


def _implied_role(fields: Json) -> Role:
    if fields.get("tool_call_id"):
        return "tool"
    return "assistant" if fields.get("tool_calls") else "user"


def read_assistant_message(fields: Json) -> Message:
    """An assistant's message, with its reasoning and calls in OpenAI's fields or in Anthropic's blocks."""
    message = Message("assistant", prefix=fields.get("prefix") is True)
    thoughts: list[Part] = []
    for block in as_list(first_given(fields.get("content"), fields.get("refusal"))):
        kind = as_object(block).get("type")
        if kind in ("thinking", "reasoning"):
            thoughts += read_content(first_given(block.get("thinking"), block.get("text"), ""))
        elif kind == "tool_use":
            message.tool_calls.append(read_call(block))
        else:
            message.parts += read_content(block)
    given = first_given(*map(fields.get, ("reasoning_content", "reasoning", "thinking")))
    message.reasoning = plain_text(thoughts or read_content(given))
    if message.parts and isinstance(text := message.parts[0], str) and (inline := _THINK_BLOCK.match(text)):
        message.reasoning = message.reasoning or inline[1].strip("\n")  # some gateways put it there
        message.parts[:1] = filter(None, [text[inline.end() :]])
    calls = as_list(first_given(fields.get("tool_calls"), fields.get("function_call")))
    message.tool_calls += [read_call(call) for call in calls if isinstance(call, dict)]
    return message


def read_call(call: Json) -> ToolCall:
    """An earlier call, in the shape of any of the APIs."""
    fields = as_object(call.get("function") or call.get("custom")) or call
    arguments = first_given(*map(fields.get, ("arguments", "input", "action", "operation")))
    if call.get("type") in ("custom", "custom_tool_call"):
        arguments = {"input": as_text(arguments)}
    name = fields.get("name") or as_text(call.get("type")).removesuffix("_call")
    call_id = as_text(call.get("call_id") or call.get("id"))
    return ToolCall(call_id, markup_name(name, fields.get("namespace")), read_arguments(arguments))


def with_paired_results(messages: Sequence[Message]) -> list[Message]:
    """The messages with one result for each call, straight after its turn and in the order of the calls.

    A call that has no result gets a note. A result that answers no call stays where it is.
    """
    paired: list[Message] = []
    waiting: dict[str, deque[int]] = {}  # by call id, where the notes are that a result may replace
    answered: set[int] = set()
    for message in messages:
        if message.role == "tool":
            places = waiting.get(message.tool_call_id, deque())
            while places and places[0] in answered:
                places.popleft()
            if places:
                answered.add(places[0])
                paired[places[0]] = message
                continue
        paired.append(message)
        turn: dict[str, deque[int]] = {}
        for call in message.tool_calls:
            for call_id in {call.id, ""}:  # a result without an id answers the next call of the latest turn
                turn.setdefault(call_id, deque()).append(len(paired))
            paired.append(Message("tool", [_NO_RESULT]))
        waiting |= turn
    return paired
